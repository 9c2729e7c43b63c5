"""The rows of `prelowd bench`. Both sides of every ratio are measured in the same call, with the same threads."""

import dataclasses
import importlib.util
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from prelowd_hpc.bench import timers, whole_runs
from prelowd_hpc.errors import PrelowdError
from prelowd_hpc.study.configs import CONFIGS
from prelowd_hpc.study.cost import step_flops
from prelowd_hpc.study.expansion import expand
from prelowd_hpc.study.schema import Study
from prelowd_hpc.study.tasks import Run
from prelowd_hpc.training.execution import DTYPES, default_device, device_name, has_units_for
from prelowd_hpc.version import __version__, numerical_code

T = TypeVar("T")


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
        runs = {task.stage: task for task in expand(study) if isinstance(task, Run)}
        self.sides = [_variant(run, precision="fp32", compile=False) for run in runs.values()]
        self.target = self.sides[-1]
        self._measured: dict[str, Any] = {}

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
        for precision in DTYPES:
            yield Row(f"matrix product, {precision}", self._alone(timers.matrix_rate, precision), "GFLOP/s")
        for run in self.sides:
            yield self._step(run, "fp32, eager", run)
        for run in self.sides:
            auto = _variant(run, precision="auto", compile="auto")
            yield self._step(auto, "auto", run)

    def frozen(self) -> Iterator[Row]:
        whole = self._alone(timers.fast_step, self.target).seconds
        for config in ("C8", "C4"):
            seconds = self._alone(timers.fast_step, dataclasses.replace(self.target, trainable=CONFIGS[config])).seconds
            yield Row(f"{_label(self.target)} step of {config}, against C1", seconds, baseline=whole)

    def evaluation(self) -> Iterator[Row]:
        fast, usual = (self._alone(timers.evaluation, self.target, baseline=side).seconds for side in (False, True))
        yield Row(f"{_label(self.target)} evaluation, per trajectory", fast, baseline=usual)

    def run(self) -> Iterator[Row]:
        run, auto = self.target, _variant(self.target, precision="auto", compile="auto")
        fast, usual = (
            self._alone(timers.evaluation, run, baseline=side).seconds * run.validation for side in (False, True)
        )
        step, total = self._alone(timers.fast_step, auto), run.training.iterations
        baseline = (total * self._alone(timers.baseline_step, run).seconds + usual) / 3600
        for steps in sorted({total, min(total, self.steps_to_stall)}, reverse=True):
            hours = (step.first_seconds + (steps - 1) * step.seconds + fast) / 3600
            what = f"whole run, {'all' if steps == total else 'stalling after'} {steps:,} steps"
            yield Row(what, hours, "h", baseline, note="extrapolated")

    def overhead(self) -> Iterator[Row]:
        peak, data = whole_runs.peak_memory(self.study, self.threads)
        yield Row("peak memory of a run, less its trajectories", (peak - data) / 1e9, "GB")
        yield Row("each further run of a pack", whole_runs.fixed_cost(self.study, self.threads))

    def precision(self) -> Iterator[Row]:
        for precision in ("bf16", "fp16"):
            for run in self.sides:
                if has_units_for(precision, default_device()):
                    yield self._step(_variant(run, precision=precision), f"{precision}, eager", run)
                else:
                    yield Row(f"{_label(run)} step, {precision}", note=f"not measured: no {precision} units")

    def compile(self) -> Iterator[Row]:
        for run in self.sides:
            yield self._step(_variant(run, compile=True), "fp32, compiled", run)
            timing = self._alone(timers.baseline_step, run, compiled=True)
            usual = self._alone(timers.baseline_step, run).seconds
            yield Row(f"{_label(run)} step of the baseline, compiled", timing.seconds, baseline=usual)

    def fno(self) -> Iterator[Row]:
        for run in self.sides:
            what = f"{_label(run)} step of neuraloperator's FNO"
            if importlib.util.find_spec("neuralop") is None:
                yield Row(what, note="not measured: install the `bench` extra")
            else:
                seconds = self._alone(timers.neuraloperator_step, run).seconds
                yield Row(
                    what, seconds, baseline=self._alone(timers.baseline_step, run).seconds, note="a different model"
                )

    def generation(self) -> Iterator[Row]:
        one, _ = whole_runs.generation(self.study, 1)
        two, peak = whole_runs.generation(self.study, 2)
        yield Row("all datasets on two ranks, against one", two, baseline=one)
        yield Row("peak memory of a rank", peak / 1e9, "GB")

    def _step(self, run: Run, name: str, plain: Run) -> Row:
        timing = self._alone(timers.fast_step, run)
        flops = run.training.batch_size * step_flops(run.model, run.data.grid)
        notes = [timing.mode] if timing.mode != name else []
        notes += [f"first step {timing.first_seconds:.0f} s"] if "compiled" in timing.mode else []
        baseline = self._alone(timers.baseline_step, plain).seconds
        return Row(
            f"{_label(run)} step, {name}", timing.seconds, "s", baseline, flops / timing.seconds / 1e9, "; ".join(notes)
        )

    def _alone(self, timer: Callable[..., T], subject: object, **options: bool) -> T:
        """Measure in a new process, so that no side inherits another's memory or allocator settings."""
        key = repr((timer.__name__, subject, options))
        if key not in self._measured:
            context = multiprocessing.get_context("spawn")
            with ProcessPoolExecutor(1, context, torch.set_num_threads, (self.threads,)) as process:
                self._measured[key] = process.submit(timer, subject, self.budget, **options).result()
        return self._measured[key]


def _variant(run: Run, **training: object) -> Run:
    return dataclasses.replace(run, trainable=CONFIGS["C1"], training=run.training.model_copy(update=training))


def _label(run: Run) -> str:
    return f"{run.data.dims}D"
