import json

import pytest
from helpers import TINY, prelowd


def test_bench_reports_both_sides_and_their_ratio(tmp_path):
    command = ["bench", "evaluation", "overhead", "--study", TINY, "--seconds", 0, "--threads", 1, "--json"]
    evaluation, memory, fixed = json.loads(prelowd(*command).stdout)["rows"]
    assert evaluation["speedup"] == pytest.approx(evaluation["baseline"] / evaluation["value"])
    assert (memory["unit"], fixed["unit"]) == ("GB", "s")
    assert 0.05 < memory["value"] < 8  # a process with torch
    assert not list(tmp_path.glob("prelowd-bench-*"))


def test_every_timer_runs(tmp_path):
    from helpers import tiny

    from prelowd_hpc.bench import timers

    run = tiny(tmp_path).tasks[-1]
    assert timers.fast_step(run, 0).mode == "fp32, eager"
    assert timers.baseline_step(run, 0).seconds > 0
    assert timers.matrix_rate("fp32", 0) > 0
