import csv
import json
import shutil
from pathlib import Path

import pytest
from helpers import folder_of, invoke, prelowd, tiny
from made_up import entry, made_up, rows, unpadded

from prelowd_hpc.io.records import read_record, write_record
from prelowd_hpc.report.tables import percent


def rewrite(root, name, error=None, **values):
    path = folder_of(root, name) / "result.json"
    record = read_record(path) | values
    record["errors"]["5"] |= {"error_percent": error, "diverged": error is None}
    write_record(path, record)


@pytest.fixture
def known(finished):
    for name, error in {"C0-n2-s0": 2, "C0-n2-s1": 6, "C1-n2-s0": 0.5, "C1-n2-s1": 1.5}.items():
        rewrite(finished, name, error)
    return finished


def cell(root, config):
    with (root / "tables" / "summary.csv").open() as file:
        return next(row for row in csv.DictReader(file) if (row["config"], row["rollout"]) == (config, "5"))


def test_a_cell_is_the_mean_over_seeds_with_its_change_against_c0(known):
    assert "1.00 (-75.0%)" in prelowd("collate", known).stdout
    row = cell(known, "C1")
    assert list(row)[
        :9
    ] == "pde,coefficient,config,samples,rollout,error_percent,std_percent,seeds,change_vs_c0_percent".split(",")
    assert [float(value) for value in list(row.values())[5:9]] == pytest.approx([1, 0.5**0.5, 2, -75])
    assert "| 4.00 ± 2.83 | **1.00 ± 0.71 (-75.0%)** |" in unpadded((known / "tables" / "tables.md").read_text())
    assert (
        r"4.00 $\pm$ 2.83 & \textbf{1.00 $\pm$ 0.71 (-75.0\%)}" in prelowd("collate", known, "--format", "latex").stdout
    )
    assert len(json.loads((known / "tables" / "results.json").read_text())["rows"]) == 8


@pytest.mark.parametrize(("missing", "text"), [("C1-n2-s1", "0.50 (-75.0%) [1/2]"), ("C0-n2-s1", "1.00 (-75.0%)")])
def test_a_change_compares_the_same_seeds_only(known, missing, text):
    shutil.rmtree(folder_of(known, missing))
    done = prelowd("collate", known)
    assert text in done.stdout
    assert "1 of 4 runs have no result" in done.stderr


def test_one_overflowing_seed_makes_its_cell_over_100(known):
    rewrite(known, "C1-n2-s0", None)
    assert "| **4.00 ± 2.83** | >100 !! |" in unpadded(prelowd("collate", known, "--format", "markdown").stdout)
    row = cell(known, "C1")
    assert (row["error_percent"], row["change_vs_c0_percent"], row["diverged"], row["seeds"]) == ("", "", "True", "2")


def test_an_exploded_rollout_keeps_its_error_and_is_flagged_everywhere():
    def errors(run, eval_spec, length):
        if run.config.name == "C0" or length == 1:
            return entry([8] * length)
        of_format_1 = {key: value for key, value in entry([1, 1e17]).items() if key not in ("metrics", "exploded_at")}
        return [entry([1, 3], exploded_at=2), of_format_1][run.seed]  # which had no flag for it

    made_up(errors)
    done = invoke("collate", "out", "--format", "markdown")
    assert "| 2 | 2 | **8.00 ± 0** | >100 !! |" in unpadded(done.stdout)
    assert "The rollout exploded in 2 of 4 runs" in done.stderr
    found = [*rows("results", config="C1", rollout=2), *rows("summary", config="C1", rollout=2)]
    assert [row["diverged"] for row in found] == ["True"] * 3
    assert [float(row["error_percent"]) for row in found] == pytest.approx([2, 5e16, 2.5e16])
    assert {(row["config"], row["diverged"]) for row in rows("steps")} == {("C0", "False"), ("C1", "True")}


@pytest.mark.parametrize(
    ("scratch", "tuned", "line"),
    [(13, 4, "| 13.00 ! | **4.00** |"), (13, 7, "| 13.00 ! | 7.00 ! |"), (4, 13, "| **4.00** | 13.00 ! |")],
)
def test_no_gain_is_shown_for_or_over_a_model_that_does_not_beat_persistence(scratch, tuned, line):
    made_up(lambda run, eval_spec, length: entry([tuned if run.parent else scratch] * length, 7), "grid.seeds=0")
    assert line in unpadded(invoke("collate", "out", "--format", "markdown").stdout)
    (row,) = rows("summary", config="C1", rollout=1)
    assert float(row["change_vs_c0_percent"]) == pytest.approx(100 * (tuned / scratch - 1))


def test_swept_words_stay_text_and_swept_paths_lose_their_folders():
    Path("mine.py").write_text("def build(domain, kind, weights): ...")
    sweep = "sweep.model.options={kind: ['=GELU|*x*', '[a_]'], weights: [/home/me/a/w.pt, /home/me/b/w.pt]}"
    made_up(lambda run, eval_spec, length: entry([1] * length), "model.file=mine.py", sweep)
    assert "Only C0 can run where model.kind is mine" in invoke("collate", "out").stderr
    assert r"| =GELU\|\*x\* | a/w.pt | 1 |" in unpadded(Path("out/tables/tables.md").read_text())
    assert "\n{}[a\\_] & b/w.pt & 1 &" in Path("out/tables/tables.tex").read_text()
    for name in ("results", "summary", "steps", "tuned"):
        assert rows(name)[0]["model.options.kind"] == "'=GELU|*x*"
    assert [path.name for path in Path("out/tables").iterdir() if "/home" in path.read_text()] == []


def test_a_study_with_no_result_collates_to_empty_cells(tmp_path):
    tiny(tmp_path).remember([])
    assert ["5", "2", "-", "-", "-"] in [line.split() for line in invoke("collate", tmp_path).stdout.splitlines()]
    assert cell(tmp_path, "C0")["seeds"] == "0"


def test_mixed_precisions_and_code_are_pointed_out(known):
    assert "mix" not in prelowd("collate", known).stderr
    rewrite(known, "C1-n2-s0", 1, precision="bf16", code="other")
    warnings = prelowd("collate", known).stderr
    assert "mix precisions: fp32 (3 runs), bf16 (1 runs)" in warnings
    assert "mix versions of the code" in warnings


def test_a_studys_name_stays_text(finished):
    tiny(finished, "name=\\input{x} 5% <b>_").remember([])
    assert r"\textbackslash{}input\{x\} 5\% $<$b$>$\_" in prelowd("collate", finished, "--format", "latex").stdout
    assert r"# \\input{x} 5% \<b\>\_" in (finished / "tables" / "tables.md").read_text()


@pytest.mark.parametrize(("value", "text"), [(15.424, "15.42"), (0.31, "0.31"), (0.0421, "0.042"), (100.1, ">100")])
def test_errors_are_printed_as_in_the_paper(value, text):
    assert percent(value) == text
