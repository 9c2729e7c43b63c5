"""The rows of `prelowd bench`. Both sides of every ratio are measured in the same call, with the same threads."""

import dataclasses
import importlib.util
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from prelowd_hpc import kernels
from prelowd_hpc.bench import whole_runs, workloads
from prelowd_hpc.bench.timing import Timing, Workload, in_own_process, time_interleaved
from prelowd_hpc.errors import InputError, PrelowdError
from prelowd_hpc.experiments.stages.train import execution_for
from prelowd_hpc.experiments.study.loading import load_study
from prelowd_hpc.experiments.study.schema import Study
from prelowd_hpc.experiments.study.tasks import Run
from prelowd_hpc.experiments.workspace import MODEL, Workspace
from prelowd_hpc.hardware.devices import default_device, device_name, supports_precision
from prelowd_hpc.io.shards import ShardedDataset
from prelowd_hpc.plugins.method import baseline, built_in_configs
from prelowd_hpc.version import PACKAGE, __version__, numerical_code

_EAGER, _STRIDE = {"precision": "fp32", "compile": False}, 4
_CUBE = ["target={dims: 3, resolution: 32}", "training.batch_size=2"]
_WALLS = ["datasets={pde: shallow-water, boundaries: wall}", "training.batch_size=8"]
_DISCOVERY = [
    "data={samples: 1, validation: 1, snapshots: 11}",
    "evaluation.rollout=1",
    "rate={substeps: 1, effort: 0.2}",
]
_GRID = ["quick", "--set", "training.precision=fp32"]


@dataclass(frozen=True)
class Row:
    what: str
    value: float | None = None
    unit: str = "s"
    baseline: float | None = None
    gflops: float | None = None
    note: str = ""

    @property
    def speedup(self) -> float | None:
        return self.baseline / self.value if self.baseline and self.value else None


class Suite:
    """A section is the method of its name. Measurements are made once, and shared between sections."""

    def __init__(
        self,
        study: Study,
        threads: int,
        budget: float,
        steps_to_stall: int,
        overrides: Sequence[str] = (),
        against: Path | None = None,
    ) -> None:
        self.overrides, self.against = [*overrides], against
        self.study, self.threads, self.budget, self.steps_to_stall = study, threads, budget, steps_to_stall
        if not (runs := workloads.runs_to_time(study)):
            raise InputError("No configuration of this study trains its architecture. Add C0 or C1 to grid.configs.")
        self.sides = [_variant(run, **_EAGER) for run in runs.values()]
        self.target = self.sides[-1]
        self._measured: dict[str, list[Timing]] = {}

    def machine(self) -> dict[str, Any]:
        return {
            "device": device_name(default_device()),
            "instructions": torch.backends.cpu.get_cpu_capability(),
            "kernels": built.name if (built := kernels.library()) else "none",
            "threads": self.threads,
            "torch": str(torch.__version__),
            "prelowd": __version__,
            "code": numerical_code(),
        }

    def section(self, name: str) -> Iterator[Row]:
        """A section's rows. One that cannot be measured here says why, and does not cost the others."""
        try:
            yield from getattr(self, name)()
        except (PrelowdError, torch.OutOfMemoryError, BrokenExecutor) as error:
            yield Row(name, note=f"not measured: {str(error).splitlines()[0]}")

    def steps(self) -> Iterator[Row]:
        on_cpu = default_device().type == "cpu"
        others = ["NumPy", *["oneDNN"] * torch.backends.mkldnn.is_available()] if on_cpu else []
        kinds = [("fp32", library) for library in others] + [(name, "torch") for name in ("fp32", *_half_precisions())]
        rates = [1 / one.seconds for one in self._race(*(partial(workloads.matrix_product, *kind) for kind in kinds))]
        yield from (
            Row(f"matrix product, {a}, {b}", rate, "GFLOP/s") for (a, b), rate in zip(kinds, rates, strict=True)
        )
        for run in self.sides:
            usual, eager, own, auto = self._usual_eager_own_and_auto(run)
            yield (row := _step(run, "fp32, eager", eager, usual))
            share = 100 * (row.gflops or 0) / max(rates[: len(others) + 1])
            yield Row(f"{_label(run)} step, of the best fp32 product's rate", share, "%")
            yield _step(run, "auto", auto, usual)
            yield Row(f"{_label(run)} step, own loop around model(u)", own.seconds, baseline=usual.seconds)

    def shapes(self) -> Iterator[Row]:
        cases = {"3D step, 32 points an axis": _CUBE, "2D step, 3 fields and walls": _WALLS}
        for what, changes in cases.items():
            run = _variant(workloads.runs_to_time(load_study("paper", changes))["finetune"], **_EAGER)
            usual, fast = self._race(_baseline(run), _fast(run))
            yield Row(what, fast.seconds, baseline=usual.seconds, note=f"batch {run.training.batch_size}")
        usual, fast = self._race(*(partial(workloads.rollout, self.target, baseline=side) for side in (True, False)))
        yield Row(f"{_label(self.target)} rollout of one field, per step", fast.seconds, baseline=usual.seconds)
        with tempfile.TemporaryDirectory() as folder:
            workspace = Workspace(load_study("rates", _DISCOVERY), folder)
            whole_runs.run_to_completion(workspace, workspace.runs, self.threads)
            path, data = workspace.folder(workspace.runs[0]) / MODEL, workspace.folder(workspace.runs[0].data)
            step = partial(workloads.saved_model_step, path, torch.from_numpy(ShardedDataset(data).read([0])[:, 0]))
            usual, fast = time_interleaved(
                [partial(step, baseline=side) for side in (True, False)], self.threads, self.budget
            )
        yield Row("3D step of R0 on Burgers", fast.seconds, baseline=usual.seconds, note="against torch alone")

    def grid(self) -> Iterator[Row]:
        ours = whole_runs.runs_per_hour(_GRID, self.threads, PACKAGE.parent)
        theirs = 3600 / whole_runs.runs_per_hour(_GRID, self.threads, self.against) if self.against else None
        yield Row(
            "a small model's run, over a whole grid", 3600 / ours, baseline=theirs, note=f"{ours:,.0f} runs an hour"
        )

    def accuracy(self) -> Iterator[Row]:
        trial = whole_runs.TimeToAccuracy(self.overrides, self.threads)
        usual = in_own_process(partial(whole_runs.baseline_seconds, trial.papers.runs[0]), self.threads)
        has_theirs = importlib.util.find_spec("neuralop") is not None
        for recipe, changes in {
            "fast": [],
            **({"their FNO": whole_runs.NEURALOPERATOR_FNO} if has_theirs else {}),
        }.items():
            for dataset, seeds in trial.reached(*changes).items():
                times = sorted(one.seconds if one.error <= one.goal else math.inf for one in seeds)
                note = "; ".join(f"{one.error:.3g}% for {one.goal:.3g}% in {one.steps} steps" for one in seeds)
                median = times[len(times) // 2]
                what = f"to the paper's error, {dataset}, {recipe}"
                yield Row(what, median if median < math.inf else None, baseline=usual, note=note)
        yield Row(f"most that a stride of {_STRIDE} moves an error", 100 * max(trial.thinned(_STRIDE)), "%")

    def frozen(self) -> Iterator[Row]:
        configs = ("C1", "C8", "C4")
        if not self.target.model.architecture.defines("groups"):
            raise PrelowdError("the architecture has no `groups`")
        runs = [dataclasses.replace(self.target, config=built_in_configs()[name]) for name in configs]
        whole, *parts = self._race(*map(_fast, runs))
        for config, part in zip(configs[1:], parts, strict=True):
            yield Row(f"{_label(self.target)} step of {config}, against C1", part.seconds, baseline=whole.seconds)

    def evaluation(self) -> Iterator[Row]:
        usual, *ours = self._evaluations()
        for timing, what in zip(ours, ("per trajectory", f"with a stride of {_STRIDE}"), strict=True):
            yield Row(f"{_label(self.target)} evaluation, {what}", timing.seconds, baseline=usual.seconds)

    def run(self) -> Iterator[Row]:
        usual, fast, _ = (timing.seconds * len(self.target.held_out) for timing in self._evaluations())
        usual_step, *_, step = self._usual_eager_own_and_auto(self.target)
        total = self.target.training.iterations
        whole = (total * usual_step.seconds + usual) / 3600
        for steps in sorted({total, min(total, self.steps_to_stall)}, reverse=True):
            hours = (step.first_seconds + (steps - 1) * step.seconds + fast) / 3600
            what = f"whole run, {'all' if steps == total else 'stalling after'} {steps:,} steps"
            yield Row(what, hours, "h", whole, note="extrapolated")

    def overhead(self) -> Iterator[Row]:
        peak, data = whole_runs.peak_memory(self.study, self.threads)
        yield Row("peak memory of a run, less its trajectories", (peak - data) / 1e9, "GB")
        yield Row("each further run of a pack", whole_runs.fixed_cost(self.study, self.threads))

    def precision(self) -> Iterator[Row]:
        native = _half_precisions()
        for precision in sorted({"bf16", "fp16"}.difference(native)):
            yield Row(f"steps in {precision}", note=f"not measured: no {precision} units")
        for run in self.sides if native else ():
            usual, *halves = self._race(_baseline(run), *(_fast(_variant(run, precision=name)) for name in native))
            for precision, timing in zip(native, halves, strict=True):
                yield _step(run, f"{precision}, eager", timing, usual)

    def compile(self) -> Iterator[Row]:
        for run in self.sides:
            usual, compiled, ours = self._race(
                _baseline(run), partial(workloads.baseline_step, run, compiled=True), _fast(_variant(run, compile=True))
            )
            yield _step(run, "fp32, compiled", ours, usual)
            yield Row(f"{_label(run)} step of the baseline, compiled", compiled.seconds, baseline=usual.seconds)

    def fno(self) -> Iterator[Row]:
        for run in self.sides:
            what = f"{_label(run)} step of neuraloperator's FNO"
            if importlib.util.find_spec("neuralop") is None:
                yield Row(what, note="not measured: install the `bench` extra")
            else:
                usual, theirs = self._race(_baseline(run), partial(workloads.neuraloperator_step, run))
                yield Row(what, theirs.seconds, baseline=usual.seconds, note="a different model")

    def generation(self) -> Iterator[Row]:
        one, _ = whole_runs.generation(self.study, 1)
        two, peak = whole_runs.generation(self.study, 2)
        yield Row("all datasets on two ranks, against one", two, baseline=one)
        yield Row("peak memory of a rank", peak / 1e9, "GB")

    def _usual_eager_own_and_auto(self, run: Run) -> list[Timing]:
        auto = _variant(run, precision="auto", compile="auto")
        chosen = execution_for(auto, default_device())
        differs = chosen.compile or chosen.precision != "fp32"
        timings = self._race(_baseline(run), _fast(run), partial(workloads.own_loop, run), *[_fast(auto)] * differs)
        return timings if differs else [*timings, timings[1]]

    def _evaluations(self) -> list[Timing]:
        side = partial(workloads.evaluation, self.target)
        ours = partial(side, baseline=False)
        return self._race(partial(side, baseline=True), ours, partial(ours, stride=_STRIDE))

    def _race(self, *sides: Callable[[], Workload]) -> list[Timing]:
        if (key := repr(sides)) not in self._measured:
            self._measured[key] = time_interleaved(sides, self.threads, self.budget)
        return self._measured[key]


def _half_precisions() -> list[str]:
    return [precision for precision in ("bf16", "fp16") if supports_precision(precision, default_device())]


def _baseline(run: Run) -> Callable[[], Workload]:
    return partial(workloads.baseline_step, run)


def _fast(run: Run) -> Callable[[], Workload]:
    return partial(workloads.fast_step, run)


def _step(run: Run, name: str, timing: Timing, usual: Timing) -> Row:
    gflops = run.training.batch_size * run.model.cost(run.domain).step / timing.seconds / 1e9
    notes = [timing.mode] if timing.mode != name else []
    notes += [f"first step {timing.first_seconds:.0f} s"] if "compiled" in timing.mode else []
    return Row(f"{_label(run)} step, {name}", timing.seconds, "s", usual.seconds, gflops, "; ".join(notes))


def _variant(run: Run, **training: object) -> Run:
    return dataclasses.replace(run, config=baseline(), training=run.training.model_copy(update=training))


def _label(run: Run) -> str:
    return f"{run.data.dims}D"
