"""The sections of `prelowd bench`. A time and its baseline are measured together, with the same threads."""

import dataclasses
import importlib.util
import math
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from prelowd_hpc import kernels
from prelowd_hpc.bench import forecast, whole_runs, workloads
from prelowd_hpc.bench.timing import Timing, Workload, in_own_process, time_interleaved
from prelowd_hpc.errors import InputError, PrelowdError
from prelowd_hpc.experiments.stages.train import execution_for
from prelowd_hpc.experiments.study.loading import load_study
from prelowd_hpc.experiments.study.schema import Study
from prelowd_hpc.experiments.study.tasks import Run
from prelowd_hpc.experiments.workspace import MODEL, Workspace
from prelowd_hpc.hardware.devices import default_device, device_name, supports_precision
from prelowd_hpc.io.files import write_text
from prelowd_hpc.io.shards import ShardedDataset
from prelowd_hpc.plugins.method import baseline, built_in_configs
from prelowd_hpc.version import PACKAGE, __version__, numerical_code

_EAGER, _STRIDE = {"precision": "fp32", "compile": False}, 4
_3D_CASE = ["target={dims: 3, resolution: 32}", "training.batch_size=2"]
_WALLS_CASE = ["datasets={pde: shallow-water, boundaries: wall}", "training.batch_size=8"]
_DISCOVERY = [
    "data={samples: 1, validation: 1, snapshots: 11}",
    "evaluation.rollout=1",
    "rate={substeps: 1, effort: 0.2}",
]
_GRID = ["quick", "--set", "training.precision=fp32"]


@dataclass(frozen=True)
class Row:
    """One line of the benchmark's output.

    Attributes:
        what: What was measured.
        value: The measurement, or None if it could not be made.
        unit: The unit of `value` and `baseline`.
        baseline: The baseline's value for the same work.
        gflops: The rate of the matrix products that were executed, in GFLOP/s.
        note: A remark, such as why nothing was measured.
    """

    what: str
    value: float | None = None
    unit: str = "s"
    baseline: float | None = None
    gflops: float | None = None
    note: str = ""

    @property
    def speedup(self) -> float | None:
        """`baseline` / `value`, if both were measured."""
        return self.baseline / self.value if self.baseline and self.value else None


class Suite:
    """The benchmark. Each section is the method of its name, and sections share the timings that they repeat.

    Args:
        study: The study whose model, grid and batch size are timed.
        threads: The threads of every timed process.
        budget: Seconds to spend on each timing.
        steps_to_stall: The assumed number of optimiser steps of a run that stops early.
        overrides: Changes to the study of the section `accuracy`, as for --set.
        against: A checkout of another release, as the baseline of the section `grid`.
        peers: The Python that has the classical solvers of the section `forecast`.
        problems: Those of that section.
    """

    def __init__(
        self,
        study: Study,
        threads: int,
        budget: float,
        steps_to_stall: int,
        overrides: Sequence[str] = (),
        against: Path | None = None,
        peers: str = sys.executable,
        problems: Sequence[str] = (),
    ) -> None:
        self.overrides, self.against, self.peers, self.problems = [*overrides], against, peers, problems
        self.study, self.threads, self.budget, self.steps_to_stall = study, threads, budget, steps_to_stall
        if not (runs := workloads.runs_to_time(study)):
            raise InputError("No configuration of this study trains its architecture. Add C0 or C1 to grid.configs.")
        self.runs = [_variant(run, **_EAGER) for run in runs.values()]
        self.target = self.runs[-1]
        self._measured: dict[str, list[Timing]] = {}

    def machine(self) -> dict[str, Any]:
        """Describe the hardware and the software versions that the timings belong to."""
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
        """Yield a section's rows. If it cannot be measured here, yield one row that says why."""
        try:
            yield from getattr(self, name)()
        except (PrelowdError, torch.OutOfMemoryError, BrokenExecutor) as error:
            yield Row(name, note=f"not measured: {str(error).splitlines()[0]}")

    def forecast(self) -> Iterator[Row]:
        """Time the discovered equation against a classical solver at equal error, and draw the error against time.

        A problem's rows are at the error of the peer's usual settings, and at the least that both sides reach.
        """
        folder, records = Path("runs", "bench-forecast"), []
        for name in self.problems:
            try:
                records.append(forecast.measure(name, folder, self.peers, self.threads))
            except PrelowdError as error:
                yield Row(name, note=f"not measured: {error}")
                continue
            for what, ours, theirs, note in forecast.comparisons(forecast.medians(records[-1])):
                yield Row(f"{name}, {what}", ours, baseline=theirs, note=note)
        if records:
            write_text(folder / "records.csv", pd.concat(records).to_csv(index=False, float_format="%.4g"))
            forecast.draw(forecast.medians(pd.concat(records)), folder / "forecast.png", self.threads)
            yield Row("error against time", note=f"{folder / 'forecast.png'}, from records.csv beside it")

    def steps(self) -> Iterator[Row]:
        """Time matrix products, and then a training step of each stage against the baseline's.

        A stage has four rows: eager fp32, that step's share of the fastest fp32 product's GFLOP/s, the automatic
        settings, and a user's own loop around the model.
        """
        on_cpu = default_device().type == "cpu"
        others = ["NumPy", *["oneDNN"] * torch.backends.mkldnn.is_available()] if on_cpu else []
        kinds = [("fp32", library) for library in others] + [(name, "torch") for name in ("fp32", *_half_precisions())]
        rates = [1 / one.seconds for one in self._time(*(partial(workloads.matrix_product, *kind) for kind in kinds))]
        yield from (
            Row(f"matrix product, {a}, {b}", rate, "GFLOP/s") for (a, b), rate in zip(kinds, rates, strict=True)
        )
        for run in self.runs:
            reference, eager, own, auto = self._step_timings(run)
            yield (row := _step(run, "fp32, eager", eager, reference))
            share = 100 * (row.gflops or 0) / max(rates[: len(others) + 1])
            yield Row(f"{_label(run)} step, of the best fp32 product's rate", share, "%")
            yield _step(run, "auto", auto, reference)
            yield Row(f"{_label(run)} step, own loop around model(u)", own.seconds, baseline=reference.seconds)

    def shapes(self) -> Iterator[Row]:
        """Time other problems: training in 3D and on three fields with walls, a rollout, and a discovered PDE."""
        cases = {"3D step, 32 points an axis": _3D_CASE, "2D step, 3 fields and walls": _WALLS_CASE}
        for what, changes in cases.items():
            run = _variant(workloads.runs_to_time(load_study("paper", changes))["finetune"], **_EAGER)
            reference, ours = self._time(_baseline(run), _fast(run))
            note = f"batch {run.training.batch_size}"
            yield dataclasses.replace(_step(run, ours.mode, ours, reference), what=what, note=note)
        reference, ours = self._time(
            *(partial(workloads.rollout, self.target, baseline=side) for side in (True, False))
        )
        what, gflops = f"{_label(self.target)} rollout of one field, per step", ours.operations / ours.seconds / 1e9
        yield Row(what, ours.seconds, baseline=reference.seconds, gflops=gflops or None)
        with tempfile.TemporaryDirectory() as folder:
            workspace = Workspace(load_study("rates", _DISCOVERY), folder)
            whole_runs.run_to_completion(workspace, workspace.runs, self.threads)
            path, data = workspace.folder(workspace.runs[0]) / MODEL, workspace.folder(workspace.runs[0].data)
            step = partial(workloads.saved_model_step, path, torch.from_numpy(ShardedDataset(data).read([0])[:, 0]))
            reference, ours = time_interleaved(
                [partial(step, baseline=side) for side in (True, False)], self.threads, self.budget
            )
        yield Row("3D step of R0 on Burgers", ours.seconds, baseline=reference.seconds, note="against torch alone")

    def grid(self) -> Iterator[Row]:
        """Time `prelowd run quick` from start to end, per run."""
        ours = whole_runs.runs_per_hour(_GRID, self.threads, PACKAGE.parent)
        theirs = 3600 / whole_runs.runs_per_hour(_GRID, self.threads, self.against) if self.against else None
        yield Row(
            "a small model's run, over a whole grid", 3600 / ours, baseline=theirs, note=f"{ours:,.0f} runs an hour"
        )

    def accuracy(self) -> Iterator[Row]:
        """Time how long the fast recipe trains to reach the error of the paper's recipe: the median over seeds."""
        measurement = whole_runs.TimeToAccuracy(self.overrides, self.threads)
        reference = in_own_process(partial(whole_runs.baseline_seconds, measurement.paper_recipe.runs[0]), self.threads)
        has_neuraloperator = importlib.util.find_spec("neuralop") is not None
        for recipe, changes in {
            "fast": [],
            **({"neuraloperator's FNO": whole_runs.NEURALOPERATOR_FNO} if has_neuraloperator else {}),
        }.items():
            for dataset, seeds in measurement.shortest_runs(*changes).items():
                times = sorted(one.seconds if one.error <= one.target_error else math.inf for one in seeds)
                note = "; ".join(f"{one.error:.3g}% for {one.target_error:.3g}% in {one.steps} steps" for one in seeds)
                median = times[len(times) // 2]
                what = f"to the paper's error, {dataset}, {recipe}"
                yield Row(what, median if median < math.inf else None, baseline=reference, note=note)
        yield Row(
            f"largest change of an error with a stride of {_STRIDE}",
            100 * max(measurement.stride_sensitivity(_STRIDE)),
            "%",
        )

    def frozen(self) -> Iterator[Row]:
        """Time a training step with frozen weights (C8 and C4) against one that trains them all (C1)."""
        configs = ("C1", "C8", "C4")
        if not self.target.model.architecture.defines("groups"):
            raise PrelowdError("the architecture has no `groups`")
        runs = [dataclasses.replace(self.target, config=built_in_configs()[name]) for name in configs]
        full, *parts = self._time(*map(_fast, runs))
        for config, part in zip(configs[1:], parts, strict=True):
            yield Row(f"{_label(self.target)} step of {config}, against C1", part.seconds, baseline=full.seconds)

    def evaluation(self) -> Iterator[Row]:
        """Time the scoring of one trajectory, with rollouts from every snapshot and from every fourth."""
        reference, *ours = self._evaluations()
        for timing, what in zip(ours, ("per trajectory", f"with a stride of {_STRIDE}"), strict=True):
            yield Row(f"{_label(self.target)} evaluation, {what}", timing.seconds, baseline=reference.seconds)

    def run(self) -> Iterator[Row]:
        """Extrapolate the hours of a whole run from the times of a step and of the evaluation."""
        reference, ours, _ = (timing.seconds * len(self.target.held_out) for timing in self._evaluations())
        reference_step, *_, step = self._step_timings(self.target)
        total = self.target.training.iterations
        full = (total * reference_step.seconds + reference) / 3600
        for steps in sorted({total, min(total, self.steps_to_stall)}, reverse=True):
            hours = (step.first_seconds + (steps - 1) * step.seconds + ours) / 3600
            what = f"whole run, {'all' if steps == total else 'stalling after'} {steps:,} steps"
            yield Row(what, hours, "h", full, note="extrapolated")

    def overhead(self) -> Iterator[Row]:
        """Measure a worker's peak memory, and the time that a run costs apart from training and scoring."""
        peak, data = whole_runs.peak_memory(self.study, self.threads)
        yield Row("peak memory of a run, less its trajectories", (peak - data) / 1e9, "GB")
        yield Row("overhead of each further run in a worker", whole_runs.overhead_per_run(self.study, self.threads))

    def precision(self) -> Iterator[Row]:
        """Time a training step in each half precision that the hardware supports."""
        native = _half_precisions()
        for precision in sorted({"bf16", "fp16"}.difference(native)):
            yield Row(f"steps in {precision}", note=f"not measured: no {precision} units")
        for run in self.runs if native else ():
            reference, *halves = self._time(_baseline(run), *(_fast(_variant(run, precision=name)) for name in native))
            for precision, timing in zip(native, halves, strict=True):
                yield _step(run, f"{precision}, eager", timing, reference)

    def compile(self) -> Iterator[Row]:
        """Time a training step under `torch.compile`, of the trainer and of the baseline."""
        for run in self.runs:
            reference, compiled, ours = self._time(
                _baseline(run), partial(workloads.baseline_step, run, compiled=True), _fast(_variant(run, compile=True))
            )
            yield _step(run, "fp32, compiled", ours, reference)
            yield Row(f"{_label(run)} step of the baseline, compiled", compiled.seconds, baseline=reference.seconds)

    def fno(self) -> Iterator[Row]:
        """Time a training step of the FNO of `neuraloperator`, with the same width, modes and layers."""
        for run in self.runs:
            what = f"{_label(run)} step of neuraloperator's FNO"
            if importlib.util.find_spec("neuralop") is None:
                yield Row(what, note="not measured: install the `bench` extra")
            else:
                reference, theirs = self._time(_baseline(run), partial(workloads.neuraloperator_step, run))
                yield Row(what, theirs.seconds, baseline=reference.seconds, note="a different model")

    def generation(self) -> Iterator[Row]:
        """Time the generation of the study's data on two MPI ranks against one."""
        one, _ = whole_runs.generation(self.study, 1)
        two, peak = whole_runs.generation(self.study, 2)
        yield Row("all datasets on two ranks, against one", two, baseline=one)
        yield Row("peak memory of a rank", peak / 1e9, "GB")

    def _step_timings(self, run: Run) -> list[Timing]:
        """Time four training steps: the baseline, eager fp32, a user's own loop, and the automatic settings."""
        auto = _variant(run, precision="auto", compile="auto")
        chosen = execution_for(auto, default_device())
        differs = chosen.compile or chosen.precision != "fp32"
        timings = self._time(
            _baseline(run), _fast(run), partial(workloads.user_loop_step, run), *[_fast(auto)] * differs
        )
        return timings if differs else [*timings, timings[1]]

    def _evaluations(self) -> list[Timing]:
        """Time three evaluations: the baseline, ours, and ours with a stride."""
        side = partial(workloads.evaluation, self.target)
        ours = partial(side, baseline=False)
        return self._time(partial(side, baseline=True), ours, partial(ours, stride=_STRIDE))

    def _time(self, *builders: Callable[[], Workload]) -> list[Timing]:
        """Time the workloads of these builders in turns, unless the same ones have been timed already."""
        if (key := repr(builders)) not in self._measured:
            self._measured[key] = time_interleaved(builders, self.threads, self.budget)
        return self._measured[key]


def _half_precisions() -> list[str]:
    return [precision for precision in ("bf16", "fp16") if supports_precision(precision, default_device())]


def _baseline(run: Run) -> Callable[[], Workload]:
    return partial(workloads.baseline_step, run)


def _fast(run: Run) -> Callable[[], Workload]:
    return partial(workloads.fast_step, run)


def _step(run: Run, name: str, timing: Timing, reference: Timing) -> Row:
    gflops = (timing.operations or run.training.batch_size * run.model.cost(run.domain).step) / timing.seconds / 1e9
    notes = [timing.mode] if timing.mode != name else []
    notes += [f"first step {timing.first_seconds:.0f} s"] if "compiled" in timing.mode else []
    return Row(f"{_label(run)} step, {name}", timing.seconds, "s", reference.seconds, gflops, "; ".join(notes))


def _variant(run: Run, **training: object) -> Run:
    """Return the run with all weights trainable, and these training settings changed."""
    return dataclasses.replace(run, config=baseline(), training=run.training.model_copy(update=training))


def _label(run: Run) -> str:
    return f"{run.data.dims}D"
