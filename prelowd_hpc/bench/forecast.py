"""`prelowd bench forecast`: error against wall time, for models fitted to lines and for the classical solvers.

Both sides run on the same cores, one after the other, from the same starts. Our time is all of `pl.rollout`.
"""

import contextlib
import dataclasses
import functools
import json
import logging
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import torch
import xarray as xr
from threadpoolctl import threadpool_limits

from prelowd_hpc.api.discover import discover
from prelowd_hpc.api.rollout import rollout
from prelowd_hpc.api.train import train
from prelowd_hpc.bench import classical
from prelowd_hpc.bench.classical import PROBLEMS, Array
from prelowd_hpc.discovery.model import EquationModel
from prelowd_hpc.errors import InputError, PrelowdError
from prelowd_hpc.io.files import atomic
from prelowd_hpc.operators.model_files import load_model, save_model
from prelowd_hpc.operators.operator import Operator

log = logging.getLogger(__name__)

EQUATION, NETWORK = "our equation", "our network"

_TOLERANCES = (3e-3, 1e-2, 0.1, 0.5)  # beside the default
_SAME_ERROR = 1.01  # where both sides have the error of one grid, rounding must not decide who reaches it
_NETWORK: dict[str, Any] = {"width": 24, "iterations": 1000, "relative_noise": 0.3}
_NETWORK_STRIDES = {
    "euler": 10,
    "dam-break": 1,
    "diffusion-reaction": 1,
    "burgers-2d": 2,
    "burgers-3d": 4,
    "gray-scott": 10,
}


def measure(name: str, folder: Path, peers: str, threads: int) -> pd.DataFrame:
    """Measure one problem.

    Args:
        name: One of `PROBLEMS`.
        folder: Keeps the problem's data and fitted models, which are made if they are not there.
        peers: The Python of an environment with the classical solvers.
        threads: The cores that each side may use.

    Returns:
        A row for each `solver`, `setting` and `case`, with the columns of `classical.measured`. `usual` marks each
        solver's default setting.
    """
    path = (folder / f"{name}.npz").absolute()
    with _on_cores(threads), _quiet():
        if not path.exists():
            log.info("Solving the lines and references of %s with %s.", name, PROBLEMS[name].peer)
            with atomic(path) as temporary:
                _run_peer(peers, "data", name, temporary)
        data = dict(np.load(path))
        models = _models(name, data["lines"], folder)
        # An empty cache, so that the time of compiling shows.
        with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, XDG_CACHE_HOME=cache):
            records = [record for solver, model in models.items() for record in _ours(name, data, solver, model)]
        records += map(json.loads, _run_peer(peers, "time", name, path).splitlines())
    return pd.DataFrame([{"problem": name} | record for record in records])


@contextlib.contextmanager
def _on_cores(count: int) -> Iterator[None]:
    """JAX takes every core that it may run on, so the affinity is what limits it."""
    cores, threads = os.sched_getaffinity(0), torch.get_num_threads()
    os.sched_setaffinity(0, sorted(cores)[-count:])
    torch.set_num_threads(count)
    try:
        with threadpool_limits(count, "blas"):  # threads that exist already keep their own affinity
            yield
    finally:
        os.sched_setaffinity(0, cores)
        torch.set_num_threads(threads)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Without the notes that each fit and each forecast logs."""
    loggers = [logging.getLogger(f"prelowd_hpc.{package}") for package in ("api", "discovery", "training")]
    levels = [one.level for one in loggers]
    try:
        for one in loggers:
            one.setLevel(logging.ERROR)
        yield
    finally:
        for one, level in zip(loggers, levels, strict=True):
            one.setLevel(level)


def _run_peer(python: str, action: str, name: str, path: Path) -> str:
    command = [os.path.abspath(python), classical.__file__, action, name, str(path)]
    with tempfile.TemporaryDirectory() as scratch:  # PyClaw writes a log
        done = subprocess.run(
            command, capture_output=True, text=True, cwd=scratch, env=os.environ | {"JAX_PLATFORMS": "cpu"}
        )
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise PrelowdError(
            f"{PROBLEMS[name].peer} did not run ({cause}). Give --peers the Python "
            "of an environment with `pip install clawpack exponax scipy`, which needs gfortran."
        )
    for line in done.stderr.splitlines():
        log.info("%s", line)
    return "\n".join(line for line in done.stdout.splitlines() if line.startswith("{"))


def _dataset(name: str, u: Array, dt: float) -> xr.Dataset:
    """From (samples, snapshots, fields, *grid)."""
    problem, axes = PROBLEMS[name], "xyz"[: u.ndim - 3]
    vector = [f"{problem.vector}{suffix}" for suffix in ("", "_y", "_z")[: len(axes)]]
    names = [one for field in problem.fields for one in (vector if field == problem.vector else [field])]
    x = problem.length * (np.arange(u.shape[3]) + 0.5) / u.shape[3]
    return xr.Dataset(
        {field: (("sample", "time", *axes), u[:, :, place]) for place, field in enumerate(names)},
        {"time": dt * np.arange(u.shape[1], dtype=float)} | dict.fromkeys(axes, x),
        {"boundaries": " ".join([problem.boundaries] * len(axes))}
        | ({"vectors": " ".join(vector)} if problem.vector else {}),
    )


def _models(name: str, lines: Array, folder: Path) -> dict[str, Operator]:
    """Kuramoto-Sivashinsky is a sum over the axes here. The lift is told so, and no network is trained for it."""
    problem = PROBLEMS[name]
    if problem.boundaries == "periodic":  # lines that are all flat at their ends could seem to repeat a point there
        shift = lines.shape[-1] // problem.cells * (problem.cells // 7)
        lines = np.stack([np.roll(line, number * shift, -1) for number, line in enumerate(lines)])

    def equation() -> Operator:
        return discover(_dataset(name, lines, problem.line_dt), lift="axes" if name == "kuramoto" else "isotropic")

    def network() -> Operator:
        stride = _NETWORK_STRIDES[name]
        coarse = classical.resampled(lines[:, ::stride], problem.cells, 1, on_nodes=problem.peer == "exponax")
        return train(_dataset(name, coarse, stride * problem.line_dt), dims=problem.dims, isotropic=True, **_NETWORK)

    fits: dict[str, Callable[[], Operator]] = {EQUATION: equation} | (
        {NETWORK: network} if name in _NETWORK_STRIDES else {}
    )
    models = {}
    for solver, fit in fits.items():
        path = folder / f"{name}-{solver.split()[1]}.safetensors"
        try:
            if not path.exists():
                log.info("Fitting %s to the lines of %s.", solver, name)
                save_model(fit(), path)
            models[solver] = load_model(path)
        except InputError as error:
            log.warning("%s is left out of %s: %s", solver.capitalize(), name, error)
    return models


def _ours(name: str, data: dict[str, Array], solver: str, model: Operator) -> Iterator[dict[str, Any]]:
    problem = PROBLEMS[name]
    settings = [(f"cells {problem.cells}", problem.cells, model)]
    if isinstance(model, EquationModel):
        settings += [(f"cells {cells}", cells, model) for cells in problem.grids if cells != problem.cells]
        settings += [
            (f"tolerance {one:g}", problem.cells, model.with_tolerance(one)) for one in _TOLERANCES if not problem.grids
        ]
    for number, (setting, cells, variant) in enumerate(settings):
        for case in range(len(data["starts"])):
            start = _dataset(name, classical.start_on(name, data, case, cells)[None, None], 1).isel(
                sample=0, time=0, drop=True
            )
            solve = functools.partial(_forecast, problem, variant, start)
            record = {"solver": solver, "setting": setting, "usual": number == 0, "case": case}
            yield record | classical.measured(name, data, case, solve, compiles=solver == EQUATION)


def _forecast(problem: classical.Problem, model: Operator, start: xr.Dataset) -> Any:
    return _Stacked(rollout(model, start, problem.steps, dt=problem.dt), list(start))


@dataclasses.dataclass
class _Stacked:
    """A forecast as an array, (snapshots, fields, *grid), which is put together only once the clock has stopped."""

    forecast: xr.Dataset
    fields: list[Any]

    def __getitem__(self, key: Any) -> Array:
        return np.stack([self.forecast[field].to_numpy() for field in self.fields], 1)[key]


def medians(records: pd.DataFrame) -> pd.DataFrame:
    """Over the cases, for each problem, solver and setting. A failed run counts as infinitely wrong."""
    groups = records.fillna({"error": np.inf, "departure": np.inf}).groupby(
        ["problem", "solver", "setting", "usual"], sort=False
    )
    table = groups[["seconds", "cpu_seconds", "error", "departure"]].median()
    return table.assign(compile_seconds=groups["compile_seconds"].max()).reset_index()


def frontier(runs: pd.DataFrame) -> pd.DataFrame:
    """One solver's runs that no other beats in both `seconds` and `error`, the fastest first."""
    runs = runs[np.isfinite(runs["error"])].sort_values(["seconds", "error"])
    return runs[runs["error"] < runs["error"].cummin().shift(fill_value=np.inf)]


def seconds_to_reach(runs: pd.DataFrame, error: float) -> float | None:
    """The least time in which a solver is as exact as `error`, or None if no run is.

    Between two runs of its frontier, the logarithms of time and error are interpolated.
    """
    best = frontier(runs)[::-1]
    if not (best["error"] <= error).any():
        return None
    return float(np.exp(np.interp(np.log(error), np.log(best["error"]), np.log(best["seconds"]))))


def comparisons(table: pd.DataFrame) -> Iterator[tuple[str, float | None, float | None, str]]:
    """From one problem's `medians`: what is compared, our seconds, the peer's seconds, and a note."""
    ours, theirs = table[table["solver"] == EQUATION], table[~table["solver"].isin([EQUATION, NETWORK])]
    usual = theirs[theirs["usual"]].iloc[0]
    for _, run in table[table["usual"] & table["solver"].isin([EQUATION, NETWORK])].iterrows():
        note = f"errors {run['error']:.2g} and {usual['error']:.2g}"
        yield f"{run['solver']}, defaults", run["seconds"], usual["seconds"], note
    least = max(ours["error"].min(), theirs["error"].min())
    for what, error in (("usual", usual["error"]), ("least", least)):
        goal = error * _SAME_ERROR
        compiling = f"{ours['compile_seconds'].max():.1f} and {theirs['compile_seconds'].max():.1f} s to compile"
        yield (
            f"at the {what} error",
            seconds_to_reach(ours, goal),
            seconds_to_reach(theirs, goal),
            f"{error:.2g}; {compiling}",
        )


def draw(table: pd.DataFrame, path: Path, threads: int) -> None:
    """Save a panel of error against time for each problem of a table from `medians`."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    problems = list(table.groupby("problem", sort=False))
    columns = min(len(problems), 4)
    rows = -(-len(problems) // columns)
    figure = Figure((3.4 * columns, 3.2 * rows), layout="constrained")
    for place, (name, runs) in enumerate(problems, start=1):
        axes = figure.add_subplot(rows, columns, place, xscale="log", yscale="log", title=PROBLEMS[str(name)].title)
        for solver, own in runs.groupby("solver", sort=False):
            colour, marker = {EQUATION: ("C0", "o"), NETWORK: ("C2", "^")}.get(str(solver), ("C1", "s"))
            label, best, compiling = str(solver), frontier(own), own["compile_seconds"].max()
            label += f" (+{compiling:.1f} s to compile)" if compiling else " (explodes)" * best.empty
            axes.plot(best["seconds"], best["error"], color=colour)
            axes.plot(own["seconds"], own["error"], marker, color=colour, fillstyle="none", label=label)
            axes.plot(*own.loc[own["usual"], ["seconds", "error"]].to_numpy().T, marker, color=colour)
        axes.set_ylim(top=min(axes.get_ylim()[1], 10) * 3)
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:g}", minor_formatter=NullFormatter())
        axes.legend(fontsize="x-small", frameon=False)
    figure.supxlabel(f"seconds on {threads} core{'s' * (threads > 1)}; filled marks are each solver's defaults")
    figure.supylabel("error against a finer grid")
    with atomic(path) as temporary:
        figure.savefig(temporary, format="png", dpi=110)
