import json

import pytest
from helpers import TINY, prelowd, results, tiny

from prelowd_hpc.bench import suite, timing, whole_runs


@pytest.mark.slow
def test_bench_measures_both_sides_in_real_processes_and_cleans_up(tmp_path):
    command = ["bench", "evaluation", "overhead", "--study", TINY, "--seconds", 0, "--threads", 1, "--json"]
    evaluation, _, memory, fixed = json.loads(prelowd(*command).stdout)["rows"]
    assert evaluation["what"] == "2D evaluation, per trajectory"
    assert 0 < evaluation["value"] != evaluation["baseline"] > 0  # two measurements, and not one twice
    assert (memory["unit"], fixed["unit"]) == ("GB", "s")
    assert 0.05 < memory["value"] < 8  # a process with torch
    assert not list(tmp_path.glob("prelowd-bench-*"))


def test_every_section_of_steps_pairs_its_rows_with_the_right_baseline(tmp_path, monkeypatch):
    def by_name(sides, threads, seconds):
        """The workloads run, and get a time that tells them apart."""
        for side in sides:
            if "compiled=True" not in repr(side) and "compile=True" not in repr(side):
                assert timing.mean_seconds(side(), 0) > 0
        return [
            timing.Timing(8 if "baseline" in repr(side).replace("baseline=False", "") else 2, 2, "") for side in sides
        ]

    monkeypatch.setattr(suite, "time_interleaved", by_name)
    monkeypatch.setattr(suite, "supports_precision", lambda precision, device: precision == "bf16")
    bench = suite.Suite(tiny(tmp_path).study, 1, 0, 10)
    rows = [row for name in ("steps", "frozen", "run", "precision", "compile") for row in bench.section(name)]
    speedups = {row.what: row.speedup for row in rows}
    assert speedups["2D step, fp32, eager"] == speedups["1D step, bf16, eager"] == speedups["2D step, auto"] == 4
    assert speedups["2D step of C8, against C1"] == speedups["2D step of the baseline, compiled"] == 1
    assert speedups["1D step, own loop around model(u)"] == 4
    whole, stopped = (speedup for what, speedup in speedups.items() if what.startswith("whole run"))
    assert whole == pytest.approx(4)
    assert stopped > whole


@pytest.mark.slow
def test_time_to_accuracy_compares_whole_runs_with_the_goal_of_their_own_seed():
    small = ["data={samples: 6, validation: 4}", "grid={sample_sizes: 2, seeds: 0}", "training.iterations=3"]
    small += ["datasets={pde: diffusion, coefficients: 0.004}", "target.resolution=16", "model.width=4"]
    trial = whole_runs.TimeToAccuracy(small, threads=1)
    ((reached,),) = trial.reached().values()
    (papers,) = results("runs/bench-accuracy").values()
    assert papers["settings"]["training"]["schedule"] == "plateau"
    assert reached.goal == papers["errors"]["1"]["error_percent"] > 50  # three steps from random weights
    assert (reached.steps, reached.error < 50) == (3, True)  # a model of the change starts from no change
    assert all(0 < share < 0.5 for share in trial.thinned(2))
