"""The rows of `prelowd bench`. Both sides of every ratio are measured in the same call, with the same threads."""

import dataclasses
import importlib.util
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from prelowd_hpc.bench import whole_runs, workloads
from prelowd_hpc.bench.race import Timing, Workload, race
from prelowd_hpc.errors import InputError, PrelowdError
from prelowd_hpc.models.machine import default_device, device_name, has_units_for
from prelowd_hpc.specs.method import baseline, built_in_configs
from prelowd_hpc.study.schema import Study
from prelowd_hpc.study.tasks import Run
from prelowd_hpc.training.execution import DTYPES, execution_for
from prelowd_hpc.version import __version__, numerical_code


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

    def __init__(self, study: Study, threads: int, budget: float, steps_to_stall: int) -> None:
        self.study, self.threads, self.budget, self.steps_to_stall = study, threads, budget, steps_to_stall
        if not (runs := workloads.runs_to_time(study)):
            raise InputError("No configuration of this study trains its architecture. Add C0 or C1 to grid.configs.")
        self.sides = [_variant(run, precision="fp32", compile=False) for run in runs.values()]
        self.target = self.sides[-1]
        self._measured: dict[str, list[Timing]] = {}

    def machine(self) -> dict[str, Any]:
        return {
            "device": device_name(default_device()),
            "instructions": torch.backends.cpu.get_cpu_capability(),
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
        timings = self._race(*(partial(workloads.matrix_product, precision) for precision in DTYPES))
        for precision, timing in zip(DTYPES, timings, strict=True):
            yield Row(f"matrix product, {precision}", 1 / timing.seconds, "GFLOP/s")
        for run in self.sides:
            usual, eager, auto = self._usual_eager_and_auto(run)
            yield _step(run, "fp32, eager", eager, usual)
            yield _step(run, "auto", auto, usual)

    def frozen(self) -> Iterator[Row]:
        configs = ("C1", "C8", "C4")
        if not self.target.model.architecture.defines("groups"):
            raise PrelowdError("the architecture has no `groups`")
        runs = [dataclasses.replace(self.target, config=built_in_configs()[name]) for name in configs]
        whole, *parts = self._race(*map(_fast, runs))
        for config, part in zip(configs[1:], parts, strict=True):
            yield Row(f"{_label(self.target)} step of {config}, against C1", part.seconds, baseline=whole.seconds)

    def evaluation(self) -> Iterator[Row]:
        usual, fast = self._evaluations()
        yield Row(f"{_label(self.target)} evaluation, per trajectory", fast.seconds, baseline=usual.seconds)

    def run(self) -> Iterator[Row]:
        usual, fast = (timing.seconds * len(self.target.held_out) for timing in self._evaluations())
        usual_step, _, step = self._usual_eager_and_auto(self.target)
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
        native = [precision for precision in ("bf16", "fp16") if has_units_for(precision, default_device())]
        for precision in sorted({"bf16", "fp16"}.difference(native)):
            yield Row(f"steps in {precision}", note=f"not measured: no {precision} units")
        for run in self.sides if native else ():
            usual, *halves = self._race(_usual(run), *(_fast(_variant(run, precision=name)) for name in native))
            for precision, timing in zip(native, halves, strict=True):
                yield _step(run, f"{precision}, eager", timing, usual)

    def compile(self) -> Iterator[Row]:
        for run in self.sides:
            usual, compiled, ours = self._race(
                _usual(run), partial(workloads.baseline_step, run, compiled=True), _fast(_variant(run, compile=True))
            )
            yield _step(run, "fp32, compiled", ours, usual)
            yield Row(f"{_label(run)} step of the baseline, compiled", compiled.seconds, baseline=usual.seconds)

    def fno(self) -> Iterator[Row]:
        for run in self.sides:
            what = f"{_label(run)} step of neuraloperator's FNO"
            if importlib.util.find_spec("neuralop") is None:
                yield Row(what, note="not measured: install the `bench` extra")
            else:
                usual, theirs = self._race(_usual(run), partial(workloads.neuraloperator_step, run))
                yield Row(what, theirs.seconds, baseline=usual.seconds, note="a different model")

    def generation(self) -> Iterator[Row]:
        one, _ = whole_runs.generation(self.study, 1)
        two, peak = whole_runs.generation(self.study, 2)
        yield Row("all datasets on two ranks, against one", two, baseline=one)
        yield Row("peak memory of a rank", peak / 1e9, "GB")

    def _usual_eager_and_auto(self, run: Run) -> tuple[Timing, Timing, Timing]:
        auto = _variant(run, precision="auto", compile="auto")
        chosen = execution_for(auto, default_device())
        differs = chosen.compile or chosen.precision != "fp32"
        timings = self._race(_usual(run), _fast(run), *([_fast(auto)] if differs else []))
        return timings[0], timings[1], timings[-1]

    def _evaluations(self) -> list[Timing]:
        return self._race(*(partial(workloads.evaluation, self.target, baseline=side) for side in (True, False)))

    def _race(self, *sides: Callable[[], Workload]) -> list[Timing]:
        if (key := repr(sides)) not in self._measured:
            self._measured[key] = race(sides, self.threads, self.budget)
        return self._measured[key]


def _usual(run: Run) -> Callable[[], Workload]:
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
