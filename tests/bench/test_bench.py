import json
from types import SimpleNamespace

import pytest
import torch
from helpers import TINY, prelowd, results, tiny
from torch.utils._python_dispatch import TorchDispatchMode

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


def test_a_workload_is_timed_per_unit_and_without_its_first_call(monkeypatch):
    clock, costs = [0.0], iter([100, 1, 2, 6, 50])

    def call():
        clock[0] += next(costs)

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    workload = timing.Workload(call, units=4)
    assert timing.warm_up(workload) == 100
    assert timing.mean_seconds(workload, seconds=5) == (1 + 2 + 6) / 3 / 4


class Operations(TorchDispatchMode):
    """What torch really computes: whether it takes FFTs, and in which types it multiplies matrices."""

    def __init__(self):
        super().__init__()
        self.has_fft, self.types = False, set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.has_fft |= "_fft_" in str(operation)
        if str(operation).split(".")[1] in ("mm", "addmm", "bmm"):
            self.types.add(result.dtype)
        return result


def test_each_row_times_the_work_that_it_names_against_the_textbook_ffno(tmp_path, monkeypatch):
    """Each workload runs, and its "time" is a serial number by which a row is traced to the operations behind it."""
    traces = {}

    def trace(builders, threads, seconds):
        for build in builders:
            workload = build()
            with Operations() as operations:
                workload.call()
            traces[len(traces) + 1] = operations, getattr(workload.call, "__self__", None)
            yield timing.Timing(len(traces), len(traces), workload.mode(), 0)

    monkeypatch.setattr(suite, "time_interleaved", lambda *given: list(trace(*given)))
    monkeypatch.setattr(suite, "supports_precision", lambda precision, device: precision == "bf16")
    bench = suite.Suite(tiny(tmp_path).study, threads=1, budget=0, steps_to_stall=10)
    rows = {row.what: row for name in ("steps", "precision", "evaluation", "frozen") for row in bench.section(name)}

    for what in ("1D step, fp32, eager", "2D step, own loop around model(u)", "2D evaluation, per trajectory"):
        (ours, _), (baseline, _) = traces[rows[what].value], traces[rows[what].baseline]
        assert (baseline.has_fft, baseline.types - {torch.complex64}) == (True, {torch.float32})
        assert not ours.has_fft or "evaluation" in what  # the spectral metric takes FFTs
        assert torch.complex64 in baseline.types - ours.types
    half = rows["2D step, bf16, eager"]
    assert torch.bfloat16 in traces[half.value][0].types - traces[half.baseline][0].types

    def trains_everything(seconds):
        return all(weight.requires_grad for weight in traces[seconds][1].model.parameters())

    frozen = rows["2D step of C8, against C1"]
    assert (trains_everything(frozen.value), trains_everything(frozen.baseline)) == (False, True)

    # The tiny study takes 20 steps and scores 4 trajectories.
    step, scoring = rows["2D step, auto"], rows["2D evaluation, per trajectory"]
    for row, steps in zip(bench.section("run"), (20, 10), strict=True):
        assert 3600 * row.value == pytest.approx(steps * step.value + 4 * scoring.value)
        assert 3600 * row.baseline == pytest.approx(20 * step.baseline + 4 * scoring.baseline)


@pytest.mark.slow
def test_time_to_accuracy_compares_whole_runs_with_the_goal_of_their_own_seed():
    small = ["data={samples: 6, validation: 4}", "grid={sample_sizes: 2, seeds: 0}", "training.iterations=3"]
    small += ["datasets={pde: diffusion, coefficients: 0.004}", "target.resolution=16", "model.width=4"]
    trial = whole_runs.TimeToAccuracy(small, threads=1)
    ((reached,),) = trial.shortest_runs().values()
    (papers,) = results("runs/bench-accuracy").values()
    assert papers["settings"]["training"]["schedule"] == "plateau"
    assert reached.target_error == papers["errors"]["1"]["error_percent"] > 50  # three steps from random weights
    assert (reached.steps, reached.error < 50) == (3, True)  # a model of the change starts from persistence
    assert all(0 < share < 0.5 for share in trial.stride_sensitivity(2))
