import base64
import csv
import dataclasses
import itertools
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import folder_of, invoke, tiny
from made_up import Page, entry, made_up
from PIL import Image

from prelowd_hpc import load_study
from prelowd_hpc.experiments.workspace import Workspace
from prelowd_hpc.io.records import read_record, write_record
from prelowd_hpc.report import drawing, figures, learned, tables
from prelowd_hpc.report.page import PathScrubber
from prelowd_hpc.report.paper import Cell, compare, differences, judge_claims, other_differences, published
from prelowd_hpc.report.results import Results


def outcomes(cells):
    return [verdict.outcome for verdict in judge_claims(cells)]


def test_all_six_claims_hold_on_the_published_table():
    assert len(published()) == 6 * 9 * 11 * 2
    assert outcomes(published()) == ["holds"] * 6


@pytest.mark.parametrize(
    ("claim", "factor", "where"),
    [
        (1, 7, {"pde": "diffusion", "config": "C1", "samples": 4, "coefficient": 0.002, "rollout": 1}),
        (2, 0.5, {"config": "C1", "samples": 1024, "coefficient": 0.001}),
        (2, 1.2, {"config": "C1", "samples": 1024, "rollout": 5}),
        (3, 0.5, {"pde": "diffusion", "config": "C7"}),
        (3, 0.6, {"pde": "advection", "config": "C8"}),
        (4, 2, {"config": "C1", "samples": 8, "coefficient": 0.004, "rollout": 5}),
        (5, 2, {"pde": "advection", "config": "C0"}),
        (6, 0.1, {"config": "C1", "samples": 2, "coefficient": 0.004}),
    ],
)
def test_doctoring_the_cells_of_one_claim_breaks_that_claim_alone(claim, factor, where):
    cells = {
        place: Cell(cell.error * (factor if where.items() <= place._asdict().items() else 1))
        for place, cell in published().items()
    }
    assert outcomes(cells) == ["does not hold" if number == claim else "holds" for number in range(1, 7)]


def test_a_claim_is_not_tested_without_its_cells_or_with_undertrained_ones():
    assert outcomes({}) == ["not tested"] * 6
    short = {place: Cell(cell.error, 1.9 if place.samples > 64 else 2) for place, cell in published().items()}
    assert outcomes(short) == ["holds", "not tested", "holds", "not tested", "holds", "holds"]


def test_the_page_holds_every_figure_needs_nothing_else_and_keeps_names_as_text(finished):
    name = "=<script>$\\bad{$ 5%"
    tiny(finished, f"name={name}", f"datasets={{name: '{name}', pde: diffusion, coefficients: 0.004}}").remember([])
    assert invoke("report", finished).stdout == "finished/report/index.html\n"
    page = Page(finished)
    stems = ["errors-diffusion", "rollout", "loss", "loss-pretraining", "validation", "examples", "spectra"]
    stems += ["weights", "cost"]
    pictures = [base64.b64decode(link.partition(",")[2]) for link in page.links if not link.startswith("#")]
    assert pictures == [(finished / "report" / f"{stem}.png").read_bytes() for stem in stems]
    assert all((finished / "report" / f"{stem}.pdf").read_bytes().startswith(b"%PDF") for stem in stems)
    assert "script" not in page.tags
    assert name in page.text
    assert "No run is missing" in page.text
    invoke("collate", finished)
    with (finished / "tables" / "results.csv").open() as file:
        assert {row["dataset"] for row in csv.DictReader(file)} == {f"'{name}"}


def test_a_report_of_nothing_or_of_damaged_runs_says_what_is_missing(finished, tmp_path):
    tiny(tmp_path / "empty").remember([])
    assert invoke("report", "empty", "--compare-paper").stdout.count("not tested") == 6
    assert "No run has finished yet" in Page("empty").text

    (folder_of(finished, "C0-n2-s0") / "result.json").write_text("{")
    shutil.rmtree(folder_of(finished, "C0-n2-s1"))
    for path in finished.glob("tasks/*/*.npz"):
        path.write_bytes(path.read_bytes()[:100])
    invoke("report", finished, expect=1)
    assert "1 failed, 1 todo" in Page(finished).text
    assert "result.json is damaged" in Page(finished).text
    assert str(tmp_path) not in Page(finished).text
    assert not (finished / "report" / "loss.png").exists()


@pytest.fixture
def as_published(finished, tmp_path):
    """The paper's diffusion study with one seed, whose results are the published errors."""
    template, cells = read_record(folder_of(finished, "C1-n2-s0") / "result.json"), published()
    study = load_study("paper", ["grid.seeds=0", "datasets={pde: diffusion, coefficients: [0.001, 0.002, 0.004]}"])
    workspace = Workspace(study, tmp_path / "published")
    workspace.remember([])
    for run in workspace.runs:
        place = "diffusion", run.data.coefficient, run.config.name, run.samples
        errors = {str(length): entry([cells[(*place, length)].error] * length, 99) for length in (1, 5)}
        write_record(workspace.folder(run) / "result.json", template | {"id": run.id, "errors": errors, "steps": 640})
    return workspace


def test_the_answers_for_the_published_errors_are_the_papers(as_published):
    outcome = tables.case_summaries(Results(as_published))[2]
    assert outcome.row(4)[:6] == ["4", "C8", "0.29", "1.69", "83%", "64"]
    assert outcome.row(8)[5] == "more than 1,024"


def test_compare_paper_sets_cells_side_by_side_and_judges_by_epochs(as_published):
    lines = invoke("report", as_published.root, "--compare-paper").stdout
    assert re.findall(r"(?m)^\d\. ([a-z ]+):", lines) == [
        "holds",
        "holds",
        "not tested",
        "holds",
        "not tested",
        "holds",
    ]
    text = Page(as_published.root).text
    assert "0.64 / 0.64" in text
    assert "training.patience 100 100 50" in text
    assert "model.width" not in text

    path = folder_of(as_published.root, "0.001-C0-n1024") / "result.json"
    write_record(path, read_record(path) | {"steps": 639})  # 1,024 x 20 pairs are 320 batches
    (comparison,) = compare(Results(as_published))
    assert [verdict.outcome for verdict in comparison.verdicts][:4] == ["holds", "not tested", "not tested", "holds"]


def test_no_verdict_and_no_gain_rests_on_a_cell_that_is_no_better_than_persistence(as_published):
    path = folder_of(as_published.root, "0.004-C0-n4") / "result.json"
    record = read_record(path)
    record["errors"]["1"]["no_change_percent"] = 1.5
    write_record(path, record)
    (comparison,) = compare(Results(as_published))
    assert [verdict.outcome for verdict in comparison.verdicts][:2] == ["not tested", "holds"]
    assert (
        "no better than persistence: 1, such as C0 with 4 samples on diffusion 0.004" in comparison.verdicts[0].evidence
    )
    assert tables.case_summaries(Results(as_published))[2].row(4)[2:5] == ["0.29", "1.69 !", "-"]


@pytest.mark.parametrize(
    ("more", "count"), [("", 1), (", boundaries: periodic", 1), (", boundaries: wall", 0), (", solver: mine.py", 0)]
)
def test_an_equation_with_other_edges_or_another_solver_is_not_the_papers(more, count):
    Path("mine.py").write_text("def solve(*given, **more): ...")
    dataset = f"datasets={{pde: diffusion, coefficients: 0.004{more}}}"
    (comparison,) = compare(Results(made_up(lambda run, eval_spec, length: entry([1] * length), dataset)))
    assert len(comparison.tables) == count


def test_only_settings_that_depart_are_differences_and_a_model_file_goes_by_its_name():
    Path("mine.py").write_text("def build(domain, depth=1): ...")
    before = differences(load_study("paper")).rows
    assert {row[1] == row[2] for row in before} == {True}
    changes = ["model={kind: mine, file: mine.py}", "sweep.model.options.depth=2,3", "evaluation.starts=first"]
    assert [row[:3] for row in differences(load_study("paper", changes)).rows if row not in before] == [
        ["model.kind", "mine", "ffno"],
        ["model.file", "mine.py", "none"],
        ["evaluation.starts", "first", "all"],
        ["model.options.depth", "2, 3", "none"],
    ]


def test_a_style_overrides_the_house_style_names_stay_text_and_no_torch_or_path_is_involved(tmp_path):
    Path("my data").mkdir()
    Path("my data/mine.py").write_text("def build(domain): ...  # after /home/me/notes/model.py")
    Path("big.mplstyle").write_text("# mine\nsavefig.dpi: 50\ntext.usetex: True\ntext.parse_math: True\n")
    dataset = "datasets=[{name: '$\\bad{$', target: {path: pond.npy, axes: ntcxy}, validation: 2}]"
    made_up(
        lambda run, eval_spec, length: entry([1], u0=[1], u1=[2]),
        dataset,
        "model.file=my data/mine.py",
        "store=kept",
        "evaluation.rollout=1",
    )
    code = "import sys; sys.modules['torch'] = None; from prelowd_hpc.cli.main import main; main()"
    options = ["--compare-paper", "--style", "dark_background", "--style", "big.mplstyle"]
    subprocess.run([sys.executable, "-c", code, "report", "out", *options], check=True)
    with Image.open("out/report/errors-own-data.png") as picture:
        assert (picture.getpixel((0, 0))[:3], round(picture.info["dpi"][0])) == ((0, 0, 0), 50)
    text = Page("out").text
    assert "pond.npy" in text
    assert "Only C0 can run" in text
    assert [word for word in (str(tmp_path.parent), "my data", "/home") if word in text] == []


def test_paths_in_a_reason_are_cut_to_names_and_other_slashes_stay(tmp_path):
    scrub = PathScrubber(tiny(tmp_path / "my runs"))
    text = f'See {tmp_path}/my runs/tasks/a/log.txt. File "/home/a b/x.py", in /usr/lib/y.so; 1/2 / 3 https://a.org/b/c'
    assert scrub(text) == 'See tasks/a/log.txt. File "x.py", in y.so; 1/2 / 3 https://a.org/b/c'


@pytest.mark.parametrize(
    ("style", "text", "words"),
    [
        ("gglpot", "", "Did you mean 'ggplot'?"),
        ("a.mplstyle", "font.size: 9\nfont.sise: 9", "line 2: 'font.sise: 9' is unknown"),
        ("a.mplstyle", "font.size: huge", "a.mplstyle cannot be read"),
    ],
)
def test_a_bad_style_is_refused_before_anything_is_written(style, text, words):
    Path("a.mplstyle").write_text(text)
    tiny("out").remember([])
    assert words in invoke("report", "out", "--style", style, expect=2).stderr
    assert not Path("out/report").exists()


def test_the_weights_figure_has_the_groups_that_the_records_hold():
    workspace = made_up(lambda run, eval_spec, length: entry([1] * length))
    for run in workspace.runs:
        path = workspace.folder(run) / "result.json"
        write_record(path, read_record(path) | {"weight_change": {"stem": 0.5, "last.ff": 0.25, "head": 1}})
    results = Results(workspace)
    (axes,) = (
        next(one for one in figures.plan_figures(results, tables.case_summaries(results)) if one.name == "weights")
        .draw()
        .axes
    )
    assert [label.get_text() for label in axes.get_xticklabels()] == ["stem", "last.ff", "head"]
    assert [text.get_text() for text in axes.texts] == ["50", "25", "100"] * 2


def test_any_two_lines_differ_in_more_than_colour():
    first = [*(f"C{number}" for number in range(9)), "S0", "S1", "LS"]
    looks = drawing.line_styles([*(f"mine{number}" for number in range(60)), *sorted(first)])
    assert "".join(looks[name]["marker"] for name in first) == "os^vDPX<*>hp"
    for one, other in itertools.combinations(looks.values(), 2):
        assert (one["marker"], one["linestyle"]) != (other["marker"], other["linestyle"])
    assert len({looks[name]["color"] for name in first}) == len(first)


@pytest.mark.parametrize(
    ("changes", "words", "listed"),
    [
        (["training.precision=fp32"], "half precision", False),
        (["training.precision=fp32", "sweep={training.precision: [fp32, bf16]}"], "half precision", True),
        ([], "stalled", True),
        (["training.schedule=one-cycle"], "stalled", False),
    ],
)
def test_a_difference_from_the_paper_is_listed_if_any_run_has_it(changes, words, listed):
    assert (words in " ".join(other_differences(load_study("paper", changes)))) == listed


def test_zero_shot_runs_are_shown_apart_from_the_fine_tuned_runs_of_their_configuration():
    workspace = made_up(
        lambda run, eval_spec, n: entry([10 / run.samples if run.parent else 9] * n), "grid.sample_sizes=2,4"
    )
    for run in [run for run in workspace.runs if run.config.name == "C1" and run.samples == 2]:
        workspace.runs.append(zero_shot := dataclasses.replace(run, samples=0))
        errors = {"1": entry([3]), "2": entry([3, 3])}
        record = read_record(workspace.folder(run) / "result.json") | {"id": zero_shot.id, "errors": errors}
        write_record(workspace.folder(zero_shot) / "result.json", record)
    results = Results(workspace)
    (case,) = tables.case_summaries(results)
    assert [case.row(samples)[1] for samples in (2, 4)] == ["C1 (zero-shot)", "C1"]
    drawn = {one.name: one for one in figures.plan_figures(results, [case])}

    def lines(name):
        return {line.get_label(): list(line.get_ydata()) for line in drawn[name].draw().axes[0].lines}

    assert (lines("errors-diffusion")["C1"], lines("errors-diffusion")["C1 (zero-shot)"]) == ([5, 2.5], [3, 3])
    assert lines("rollout")["C1"] == [2.5, 2.5]


def test_the_learned_right_hand_side_is_found_behind_a_network_that_pretrained_on_the_same_data():
    workspace = tiny("out", "grid.configs=C1,R0")
    network, *others = [task for task in workspace.tasks if task.stage == "pretrain"]
    equations = [task for task in others if task.config.name != network.config.name]
    for task in equations:
        write_record(workspace.folder(task) / "learned.json", {"summary": f"seed {task.seed}"})
    assert [found.record["summary"] for found in learned.read_curves(workspace)] == ["seed 0"]
