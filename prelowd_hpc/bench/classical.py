"""The problems of `prelowd bench forecast`, and their solution by PyClaw, exponax and SciPy.

It imports nothing of this package, since it also runs as a script in the environment that has those solvers:

    python classical.py data PROBLEM FILE    # writes the lines, starts and references
    python classical.py time PROBLEM FILE    # prints a line of JSON for each setting of the solver and each case
"""

import functools
import itertools
import json
import logging
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.integrate
import scipy.ndimage
import scipy.sparse
from numpy.typing import NDArray

Array = NDArray[Any]
Solve = Callable[[Array], Array]  # from a start, (fields, *grid), to it and its snapshots, (snapshots, fields, *grid)

_GAMMA, _LINES = 1.4, 24


@dataclass(frozen=True)
class Problem:
    """A benchmark on a square or cube.

    Attributes:
        peer: The classical solver.
        fields: Their names on a line. The further components of the `vector` follow its first.
        length: Of each axis.
        cells: Along each axis of the benchmark's own grid, on which errors are taken.
        fine: Those of the reference.
        steps: The snapshots after the start, which are `dt` apart.
        line_dt: The time between the snapshots of the lines.
        grids: The cells with which both sides solve it, if they vary those.
    """

    title: str
    peer: str
    fields: tuple[str, ...]
    vector: str | None
    boundaries: str
    length: float
    cells: int
    fine: int
    steps: int
    dt: float
    line_dt: float
    dims: int = 2
    cases: int = 1
    grids: tuple[int, ...] = ()


_GRIDS = (64, 96, 128, 192)
PROBLEMS = {
    "euler": Problem(
        "Euler, four quadrants", "PyClaw", ("rho", "m", "E"), "m", "periodic", 1, 128, 384, 1, 0.7, 0.0035, 2, 5, _GRIDS
    ),
    "dam-break": Problem(
        "Radial dam break", "PyClaw", ("h", "m"), "m", "open", 5, 128, 384, 100, 0.01, 0.01, 2, 3, _GRIDS
    ),
    "diffusion-reaction": Problem(
        "Diffusion-reaction", "SciPy", ("u", "v"), None, "wall", 2, 128, 256, 100, 0.05, 0.05
    ),
    "burgers-2d": Problem("Burgers 160²", "exponax", ("u",), "u", "periodic", 160, 160, 320, 100, 1, 0.5),
    "burgers-3d": Problem("Burgers 32³", "exponax", ("u",), "u", "periodic", 32, 32, 64, 50, 1, 0.25, dims=3),
    "gray-scott": Problem("Gray-Scott 160²", "exponax", ("u", "v"), None, "periodic", 2.5, 160, 320, 50, 10, 1),
    "kuramoto": Problem("Kuramoto-Sivashinsky 160²", "exponax", ("u",), None, "periodic", 160, 160, 320, 100, 1, 1),
}


def resampled(u: Array, cells: int, dims: int, *, on_nodes: bool = False) -> Array:
    """On another grid: by every nth node, by averages of whole cells, or else by linear interpolation."""
    for axis in range(u.ndim - dims, u.ndim):
        whole, rest = divmod(u.shape[axis], cells)
        if rest:
            positions = ((np.arange(cells) + 0.5) * u.shape[axis] / cells - 0.5).clip(0, u.shape[axis] - 1)
            weights = np.maximum(1 - abs(positions[:, None] - np.arange(u.shape[axis])), 0)
            u = np.moveaxis(np.moveaxis(u, axis, -1) @ weights.T, -1, axis)
        else:
            u = u.reshape(*u.shape[:axis], cells, whole, *u.shape[axis + 1 :])
            u = u.take(0, axis + 1) if on_nodes else u.mean(axis + 1)
    return u


def error(name: str, u: Array, truth: Array) -> float:
    """A forecast's error against `truth`, both (snapshots, fields, *grid), on the grid of the latter.

    For Euler it is the relative L1 error at the end, as the mean over density, velocity and pressure. Otherwise it is
    the relative L2 error, as the mean over the snapshots and fields. For the dam break only the depth counts.
    """
    kept = slice(1 if name == "dam-break" else None)
    u, truth = resampled(u[1:, kept].astype(float), truth.shape[-1], truth.ndim - 2), truth[1:, kept].astype(float)
    if name != "euler":
        space = tuple(range(2, truth.ndim))
        return float(np.sqrt(np.square(u - truth).sum(space) / np.square(truth).sum(space)).mean())

    def primitive(q: Array) -> list[Array]:
        return [q[0], q[1:3] / q[0], (_GAMMA - 1) * (q[3] - np.square(q[1:3]).sum(0) / q[0] / 2)]

    pairs = zip(primitive(u[-1]), primitive(truth[-1]), strict=True)
    return float(np.mean([np.abs(ours - theirs).sum() / np.abs(theirs).sum() for ours, theirs in pairs]))


def measured(name: str, data: Any, case: int, solve: Callable[[], Array], *, compiles: bool) -> dict[str, float]:
    """Time a forecast, by the best of up to four calls, and take its errors.

    Returns:
        `seconds` of wall time and `cpu_seconds`; `compile_seconds`, which is what the first call took more; the `error`
        against the reference; and the `departure` from the classical solver's usual run.
    """
    calls: list[tuple[float, float]] = []
    while len(calls) < 1 + compiles or (len(calls) < 4 and sum(one[0] for one in calls[compiles:]) < 0.7):
        wall, cpu = time.perf_counter(), time.process_time()
        u = solve()
        calls.append((time.perf_counter() - wall, time.process_time() - cpu))
    seconds, cpu_seconds = np.min(calls, 0).tolist()
    with np.errstate(all="ignore"):
        errors = {"error": error(name, u, data["truth"][case]), "departure": error(name, u, data["usual"][case])}
    return {
        "seconds": seconds,
        "cpu_seconds": cpu_seconds,
        "compile_seconds": (calls[0][0] - seconds) * compiles,
    } | errors


def start_on(name: str, data: Any, case: int, cells: int) -> Array:
    """A case's start on a grid of so many cells, (fields, *grid)."""
    problem = PROBLEMS[name]
    return resampled(data["starts"][case], cells, problem.dims, on_nodes=problem.peer == "exponax")


# The solvers


def pyclaw(name: str, dt: float, steps: int, *, split: bool = True) -> Solve:
    """Its classic solver with the Fortran kernels: Roe's flux, the MC limiter, and a Courant number of 0.9."""
    from clawpack import pyclaw, riemann

    logging.disable(logging.INFO)
    is_gas, problem = name == "euler", PROBLEMS[name]

    def solve(u: Array) -> Array:
        if u.ndim == 2:
            solver = pyclaw.ClawSolver1D(riemann.euler_with_efix_1D if is_gas else riemann.shallow_roe_with_efix_1D)
        else:
            solver = pyclaw.ClawSolver2D(riemann.euler_4wave_2D if is_gas else riemann.shallow_roe_with_efix_2D)
            solver.dimensional_split, solver.transverse_waves = split, 2
        solver.limiters, solver.max_steps = pyclaw.limiters.tvd.MC, 10**6
        solver.all_bcs = pyclaw.BC.periodic if problem.boundaries == "periodic" else pyclaw.BC.extrap
        axes = [pyclaw.Dimension(0, problem.length, u.shape[1], name=axis) for axis in "xy"[: u.ndim - 1]]
        state = pyclaw.State(domain := pyclaw.Domain(axes), len(u))
        state.problem_data.update(gamma=_GAMMA, gamma1=_GAMMA - 1, grav=1, dry_tolerance=1e-3, sea_level=0, efix=True)
        state.q[...] = u
        solution, states = pyclaw.Solution(state, domain), [u]
        solver.setup(solution)
        solver.dt = solver.dt_initial = min(0.3 * problem.length / u.shape[1], dt)
        for number in range(1, steps + 1):
            solver.evolve_to_time(solution, number * dt)
            states.append(solution.state.q.copy())
        return np.array(states)

    return solve


def exponax(name: str, dt: float, steps: int, *, order: int = 2, substeps: int = 1, dealias: bool = True) -> Solve:
    """A whole rollout of its ETDRK stepper in float32, compiled by JAX for each grid."""
    import exponax as ex
    import jax

    problem = PROBLEMS[name]
    if name == "gray-scott":
        kind, options = ex.stepper.reaction.GrayScott, dict[str, Any]()
    elif name == "kuramoto":
        kind = ex.stepper.KuramotoSivashinsky
        options = {"gradient_norm_scale": 3.0, "second_order_scale": 0.3, "fourth_order_scale": 15 / 16}
    else:
        kind = ex.stepper.Burgers
        options = {"diffusivity": 0.75 / problem.dims, "convection_scale": 1.5 / problem.dims, "conservative": True}
    options |= {"order": order} | ({} if dealias else {"dealiasing_fraction": 1.0})

    @functools.cache
    def rollout(dims: int, cells: int) -> Any:
        stepper = kind(dims, problem.length, cells, dt / substeps, **options)
        return jax.jit(ex.rollout(ex.RepeatedStepper(stepper, substeps), steps, include_init=True))

    return lambda u: np.asarray(rollout(u.ndim - 1, u.shape[1])(u.astype(np.float32)))


def fitzhugh_nagumo(name: str, dt: float, steps: int, *, method: str = "RK45", rtol: float = 1e-3) -> Solve:
    """The method of lines with a sparse five-point Laplacian, through `solve_ivp`."""

    def solve(u: Array) -> Array:
        cells = u.shape[1]
        line = scipy.sparse.diags([1.0, np.r_[-1, [-2.0] * (cells - 2), -1], 1.0], [-1, 0, 1], (cells, cells))
        laplacian = (scipy.sparse.kronsum(line, line) if u.ndim == 3 else line) * (cells / PROBLEMS[name].length) ** 2
        diffusion = scipy.sparse.block_diag([1e-3 * laplacian, 5e-3 * laplacian], "csr")

        def rate(_: float, y: Array) -> Array:
            a, b = y.reshape(2, -1)
            return diffusion @ y + np.concatenate([a - a * a * a - 5e-3 - b, a - b])

        times = dt * np.arange(steps + 1)
        run = scipy.integrate.solve_ivp(rate, times[[0, -1]], u.ravel(), method, times, rtol=rtol, atol=1e-3 * rtol)
        return run.y.T.reshape(-1, *u.shape)

    return solve


_SOLVERS: dict[str, Callable[..., Solve]] = {"PyClaw": pyclaw, "exponax": exponax, "SciPy": fitzhugh_nagumo}


def _settings(name: str) -> list[tuple[int, dict[str, Any]]]:
    """The cells and the options of each run of the peer. The first is its usual one."""
    problem = PROBLEMS[name]
    if problem.peer == "PyClaw":
        others = [(cells, {"split": True}) for cells in problem.grids if cells != problem.cells]
        return [(problem.cells, {"split": True}), (problem.cells, {"split": False}), *others]
    if problem.peer == "SciPy":
        pairs = [("RK45", 1e-3), ("RK23", 1e-2), ("RK23", 1e-3)]
        return [(problem.cells, {"method": method, "rtol": rtol}) for method, rtol in pairs]
    usual, steppers = (10, [(2, 5), (3, 2), (3, 3), (4, 2), (4, 4)]) if name == "gray-scott" else (1, _STEPPERS)
    runs = [(2, usual, True), *((*pair, False) for pair in steppers)]
    return [(problem.cells, dict(zip(("order", "substeps", "dealias"), run, strict=True))) for run in runs]


_STEPPERS = [(1, 1), (2, 1), (3, 1), (4, 1), (4, 2)]  # the order and the substeps


def _exact_options(name: str) -> dict[str, Any]:
    substeps = 10 if name == "gray-scott" else 2
    options: dict[str, dict[str, Any]] = {"SciPy": {"rtol": 1e-5}, "exponax": {"order": 4, "substeps": substeps}}
    return options.get(PROBLEMS[name].peer, {})


# The data


def _gas(density: Array, velocity: Array, pressure: Array) -> Array:
    energy = pressure / (_GAMMA - 1) + density * np.square(velocity).sum(0) / 2
    return np.stack([density, *density * velocity, energy])


def _start(name: str, dims: int, seed: tuple[int, int]) -> Array:
    """On the reference's grid. Lines with shocks are tubes of four random states, and have 512 cells."""
    problem, rng = PROBLEMS[name], np.random.default_rng(seed)
    cells = problem.fine
    x = np.stack(np.meshgrid(*[np.arange(cells) / cells] * dims, indexing="ij"))
    if name == "euler":
        shape = (4,) if dims == 1 else (2, 2)
        states = _gas(rng.uniform(0.1, 1, shape), rng.uniform(-1, 1, (dims, *shape)), rng.uniform(0.1, 1, shape))
        return states.repeat(128, 1) if dims == 1 else states.repeat(cells // 2, 1).repeat(cells // 2, 2)
    if name == "dam-break" and dims == 1:
        return (rng.uniform(0.5, 2, 4) * np.stack([np.ones(4), rng.uniform(-0.5, 0.5, 4)])).repeat(128, 1)
    if name == "dam-break":
        fine = (np.arange(4 * cells) + 0.5) / (4 * cells) * 5 - 2.5
        depth = resampled(1.0 + (np.hypot(fine, fine[:, None]) < rng.uniform(0.3, 0.7)), cells, 2)
        return np.stack([depth, 0 * depth, 0 * depth])
    if name == "diffusion-reaction":
        noise = rng.normal(size=(2, *[problem.cells] * dims))
        return noise if dims == 1 else noise.repeat(2, 1).repeat(2, 2)
    if name == "gray-scott":
        centres, widths = rng.uniform(0.3, 0.7, (2, dims, *[1] * dims)), rng.uniform(0.03, 0.06, (2, *[1] * dims))
        blobs = np.exp(-np.square(x - centres).sum(1) / (2 * widths**2))
        return np.stack([1 - 0.5 * blobs.sum(0), 0.25 * blobs.sum(0)])
    modes = np.zeros((dims if problem.vector else 1, *[cells] * dims), complex)
    modes[np.ix_(np.arange(len(modes)), *[np.arange(-5, 6)] * dims)] = rng.normal(
        size=(len(modes), *[11] * dims, 2)
    ) @ [1, 1j]
    waves = np.fft.ifftn(modes, axes=range(1, dims + 1)).real
    return (waves - waves.mean(tuple(range(1, dims + 1)), keepdims=True)) / np.abs(waves).max()


def _solved(name: str, dims: int, count: int, solve: Solve) -> Iterator[Array]:
    """The first runs that the peer can solve. PyClaw ends in NaN at strong rarefactions."""
    settle = exponax(name, 300, 1, substeps=300) if name == "kuramoto" else None  # into chaos
    for number in range(3 * count):
        start = _start(name, dims, (dims, number))
        if np.isfinite(run := solve(settle(start)[-1] if settle else start)).all():
            yield run
            if not (count := count - 1):
                return
        else:
            print(f"{PROBLEMS[name].peer} fails on draw {number} in {dims}D, which is left out.", file=sys.stderr)


def write_data(name: str, path: str) -> None:
    """Write `lines`, and for each case its fine start, its `truth` and the peer's `usual` run, as an .npz file."""
    problem, arrays = PROBLEMS[name], dict[str, list[Array]](starts=[], truth=[], usual=[])
    solver, exact = _SOLVERS[problem.peer], _exact_options(name)
    arrays["lines"] = list(_solved(name, 1, _LINES, solver(name, problem.line_dt, 100, **exact)))
    usual = solver(name, problem.dt, problem.steps, **_settings(name)[0][1])
    reference = solver(name, problem.dt, problem.steps, **exact)
    coarsened = functools.partial(resampled, cells=problem.cells, dims=problem.dims, on_nodes=problem.peer == "exponax")

    def both(start: Array) -> Array:
        """The coarse run comes first, since it fails sooner."""
        if not np.isfinite(coarse := usual(coarsened(start))).all():
            return coarse
        if np.isfinite(fine := reference(start)).all():
            arrays["usual"].append(coarse)
        return fine

    for run in _solved(name, problem.dims, problem.cases, both):
        arrays["starts"].append(run[0].copy())
        arrays["truth"].append(coarsened(run))
    with open(path, "wb") as file:
        np.savez(file, allow_pickle=False, **{key: np.array(values, np.float32) for key, values in arrays.items()})


def print_times(name: str, path: str) -> None:
    problem, data = PROBLEMS[name], dict(np.load(path))
    for (number, (cells, options)), case in itertools.product(enumerate(_settings(name)), range(len(data["starts"]))):
        solve = _SOLVERS[problem.peer](name, problem.dt, problem.steps, **options)
        run = functools.partial(solve, start_on(name, data, case, cells).astype(float))
        setting = ", ".join(f"{key} {value}" for key, value in ({"cells": cells} | options).items())
        record = {"solver": problem.peer, "setting": setting, "usual": number == 0, "case": case}
        print(json.dumps(record | measured(name, data, case, run, compiles=problem.peer == "exponax")), flush=True)


if __name__ == "__main__":
    {"data": write_data, "time": print_times}[sys.argv[1]](*sys.argv[2:])
