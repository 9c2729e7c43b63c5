"""`best`, and the tables of a sweep: what is chosen, and by what."""

from pathlib import Path

import pytest
from helpers import invoke
from made_up import TWO_FIELDS, Page, entry, made_up, rows, unpadded

from prelowd_hpc.report import page


def best(*options):
    done = invoke("best", "out", *options)
    return "-".join(Path(done.stdout).parent.name.split("-")[-4:-1]).replace("-n2", ""), done.stderr


def by_run(table):
    """From {"C0-s0": (the next step's entry, the rollout's)}."""
    return lambda run, eval_spec, length: table.get(f"{run.config.name}-s{run.seed}", (None, None))[length - 1]


def test_rollouts_that_were_lost_go_behind_and_the_least_bad_of_them_leads():
    table = {
        "C0-s0": (entry([1]), entry([1, 2511], exploded_at=2)),
        "C0-s1": (entry([4]), entry([4, 430])),
        "C1-s0": (entry([0.5]), entry([0.5, None], exploded_at=2)),
        "C1-s1": (entry([9]), entry([9, 31])),
    }
    made_up(by_run(table))
    winner, said = best()
    assert winner == "C1-s1"
    assert "9.00% next-step error, the lowest of 1, ahead of 3" in said
    assert "Warning" not in said
    winner, said = best("--only", "config=C0")
    assert winner == "C0-s1"
    assert "rollout 2: 217% (persistence 50.00%)" in said
    assert "does not beat persistence (validation set, rollout 2)" in said
    assert best("--only", "seed=0")[0] == "C0-s0"
    winner, said = best("--horizon", 1)
    assert winner == "C1-s0"
    assert "exploded at step 2" in said
    assert best("--horizon", 2)[0] == "C1-s1"


def test_an_error_above_100_percent_is_no_fault_where_persistence_has_more():
    table = {"C0-s0": (entry([1]), entry([1, 239], 300)), "C0-s1": (entry([2]), entry([2, 4], 300))}
    made_up(by_run(table))
    assert best()[0] == "C0-s0"


@pytest.fixture
def two_fields():
    def errors(run, eval_spec, length):
        whole, h, hu = {"C0-s0": (1, 0.5, 30), "C0-s1": (2, 3, 9), "C1-s0": (3, 8, 7)}[
            f"C{run.seed // 2}-s{run.seed % 2}"
        ]
        if eval_spec.is_test:
            whole, h, hu = 40 / whole, 20 / h, 40 / hu
        made = entry([whole] * length, h=[h] * length, hu=[hu, 20 / whole][:length])
        made["metrics"]["peak"] = {"model": [[abs(whole - 2.1)] * length], "no_change": [[9] * length], "pooled": True}
        return made

    made_up(errors, TWO_FIELDS % ", test: 2", "grid.configs=C0", "grid.seeds=0,1,2")


@pytest.mark.usefixtures("two_fields")
@pytest.mark.parametrize(
    ("options", "seed", "words"),
    [
        ([], 2, "8.00% next-step error of the worst field"),
        (["--channel", "h"], 0, "0.50% next-step error of h,"),
        (["--channel", "hu", "--horizon", 2], 2, "6.83% mean error over steps 1 to 2 of hu"),
        (["--metric", "peak"], 1, "0.1 next-step peak of all fields together"),
    ],
)
def test_best_goes_by_the_worst_field_or_by_what_is_asked_and_never_by_the_test_set(options, seed, words):
    winner, said = best(*options)
    assert winner == f"C0-s{seed}"
    assert words in said
    assert f"Test error, rollout 1: {40 / (seed + 1):.2f}%" in said
    assert "chosen on the validation data" in said


@pytest.mark.usefixtures("two_fields")
def test_best_refuses_what_the_runs_do_not_have():
    for options, words in [
        (["--metric", "nrmes"], "Did you mean 'nrmse'? Valid: nrmse, peak."),
        (["--channel", "hv"], "Valid: h, hu."),
        (["--horizon", 3], "rollouts of 2 steps"),
        (["--horizon", 0], "--horizon"),
        (["--metric", "peak", "--channel", "h"], "Leave out --channel"),
    ]:
        assert words in invoke("best", "out", *options, expect=2).stderr


def test_results_without_fields_are_ranked_by_the_whole_with_a_warning():
    def errors(run, eval_spec, length):
        made = entry([3 - run.seed] * length)
        return {key: value for key, value in made.items() if key not in ("metrics", "scored_with", "exploded_at")}

    made_up(errors, TWO_FIELDS % "")
    winner, said = best()
    assert winner == "C0-s1"
    assert "a bad field may be hidden" in said
    assert "without training" in invoke("best", "out", "--channel", "h", expect=2).stderr
    assert "all fields together is stored for 2 runs" in invoke("collate", "out").stderr
    assert rows("steps") == []
    assert {(row["worst_channel"], row["beats_no_change"]) for row in rows("results")} == {("", "True")}


RATES = "sweep.training.learning_rate=0.001,0.01,0.1"


def test_each_configuration_is_compared_at_its_own_best_setting(monkeypatch):
    validation = {"C0": {0.001: 20, 0.01: 8, 0.1: 10}, "C1": {0.001: 6, 0.01: 9, 0.1: 12}}

    def errors(run, eval_spec, length):
        error = validation[run.config.name][run.training.learning_rate]
        return entry([120 / error if eval_spec.is_test else error + 2 * run.seed - 1] * length)

    made_up(errors, RATES, "data.test=2")
    table = unpadded(invoke("collate", "out", "--format", "markdown").stdout)
    assert "| 1 | 2 | C0 | 0.01 | 8.00 ± 1.41 | - | 50.00 | 15.00 ± 0 | - | 50.00 |" in table
    assert "| 1 | 2 | C1 | 0.001 | 6.00 ± 1.41 | 25% | 50.00 | 20.00 ± 0 | -33% | 50.00 |" in table
    assert "optimistic" not in table
    (row,) = rows("tuned", config="C1", rollout=2)
    columns = "training.learning_rate", "error_percent", "change_vs_c0_percent", "test_error_percent"
    assert [float(row[name]) for name in columns] == [0.001, 6, -25, 20]
    assert "**" not in table.partition(": test set")[2]

    monkeypatch.setattr(page, "plan_figures", lambda *_: ())
    invoke("report", "out")
    text = Page("out").text
    assert text.index("each at its best setting") < text.index("samples for C0 to match C1")


def test_a_setting_that_lacks_a_seed_or_exploded_is_chosen_last_and_the_worst_field_decides():
    def errors(run, eval_spec, length):
        rate = run.training.learning_rate
        whole, hu = {0.001: (1, 1), 0.01: (2, 2), 0.1: (3, 30), 0.2: (4, 9)}[rate]
        exploded_at = 2 if (rate, run.seed, length) == (0.01, 0, 2) else None
        made = entry([whole] * length, 50, exploded_at, h=[whole] * length, hu=[hu] * length)
        return None if (rate, run.seed) == (0.001, 1) else made

    made_up(errors, TWO_FIELDS % "", f"{RATES},0.2")
    assert "they are optimistic" in " ".join(invoke("collate", "out").stdout.split())
    assert [row["training.learning_rate"] for row in rows("tuned")] == ["0.2", "0.2"]


def test_architectures_keep_their_own_rows_and_a_setting_without_effect_is_not_called_best():
    def errors(run, eval_spec, length):
        return entry(
            [(run.labels["source.resolution"] / 8 if run.parent else 5) + (run.labels["model.kind"] == "fno")] * length
        )

    made_up(errors, "sweep={model.kind: [ffno, fno], source.resolution: [16, 32]}", "grid.seeds=0")
    table = unpadded(invoke("collate", "out", "--format", "markdown").stdout)
    assert "| 1 | 2 | C0 | fno | any | 6.00 | - |" in table
    assert "| 1 | 2 | C1 | ffno | 16 | 2.00 | 60% |" in table
    made_up(lambda *_: None)
    invoke("collate", "out")
    assert not Path("out/tables/tuned.csv").exists()
