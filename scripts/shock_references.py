"""Solve the problems of scripts/shock_targets.py with PyClaw, which needs an environment of its own.

    python -m venv ~/claw && ~/claw/bin/pip install clawpack==5.14.0    # it needs gfortran
    ~/claw/bin/python scripts/shock_references.py FOLDER

Each run is a file in FOLDER with its snapshots and its CPU seconds, and those that are there are skipped. The solver
is PyClaw's classic one with its Fortran kernels: Roe's solver, the MC limiter, and a Courant number of 0.9. It ends
in NaN at strong rarefactions. Such a tube is drawn again, and such quadrants get no reference.
"""

import itertools
import logging
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

GAMMA, DRAWS, RADII = 1.4, 6, (0.35, 0.5, 0.65)
GRIDS, FINE, LINE_CELLS, LINES = (64, 128), 384, 512, 20
LENGTH, END = {"euler": 1.0, "water": 5.0}, {"euler": 0.7, "water": 1.0}
CASES = [("water", n) for n in range(len(RADII))] + [("euler", n) for n in range(DRAWS)]
SNAPSHOTS = {"euler": 1, "water": 10}  # after the start


def conserved(density: Any, velocity: list[Any], pressure: Any) -> Any:
    energy = pressure / (GAMMA - 1) + density * sum(np.square(velocity)) / 2
    return np.stack([density, *(density * one for one in velocity), energy])


def coarsened(u: Any, cells: int) -> Any:
    """Averages over the cells of a coarser square grid."""
    return u.reshape(*u.shape[:-2], cells, u.shape[-1] // cells, cells, -1).mean((-3, -1))


def start(problem: str, number: int, cells: int) -> Any:
    """CE-RP's four random quadrants, or PDEBench's radial dam break, as cell averages (fields, cells, cells)."""
    if problem == "euler":
        low, high = np.array([[0.1, -1, -1, 0.1], [1, 1, 1, 1]])[..., None, None]
        density, u, v, pressure = np.random.default_rng(number).uniform(low, high, (4, 2, 2))
        return conserved(density, [u, v], pressure).repeat(cells // 2, 1).repeat(cells // 2, 2)
    x = (np.arange(1536) + 0.5) / 1536 * 5 - 2.5
    return coarsened(1.0 + (np.hypot(x, x[:, None]) < RADII[number]), cells) * np.array([1, 0, 0])[:, None, None]


def line_start(problem: str, number: int) -> Any:
    """A periodic tube of four random states, with no velocity across it."""
    rng = np.random.default_rng([1, number])
    if problem == "euler":
        states = conserved(rng.uniform(0.1, 1, 4), [rng.uniform(-1, 1, 4)], rng.uniform(0.1, 1, 4))
    else:
        states = rng.uniform(0.5, 2, 4) * np.stack([np.ones(4), rng.uniform(-0.5, 0.5, 4)])
    return states.repeat(LINE_CELLS // 4, 1)


def solve(problem: str, u: Any, end: float, snapshots: int, split: bool = True) -> tuple[Any, float]:
    from clawpack import pyclaw, riemann

    logging.disable(logging.INFO)
    if u.ndim == 2:
        rules = riemann.euler_with_efix_1D if problem == "euler" else riemann.shallow_roe_with_efix_1D
        solver = pyclaw.ClawSolver1D(rules)
    else:
        solver = pyclaw.ClawSolver2D(riemann.euler_4wave_2D if problem == "euler" else riemann.shallow_roe_with_efix_2D)
        solver.dimensional_split, solver.transverse_waves = split, 2
    solver.limiters, solver.max_steps, solver.dt_initial = pyclaw.limiters.tvd.MC, 10**6, 0.2 / u.shape[1]
    solver.all_bcs = pyclaw.BC.extrap if problem == "water" and u.ndim == 3 else pyclaw.BC.periodic
    axes = [pyclaw.Dimension(0, LENGTH[problem], cells, name=name) for name, cells in zip("xy", u.shape[1:])]  # noqa: B905
    domain = pyclaw.Domain(axes)
    state = pyclaw.State(domain, len(u))
    state.problem_data.update(gamma=GAMMA, gamma1=GAMMA - 1, grav=1.0, dry_tolerance=1e-3, sea_level=0.0, efix=True)
    state.q[...] = u
    solution, states = pyclaw.Solution(state, domain), [u]
    solver.setup(solution)
    solver.dt, started = solver.dt_initial, time.process_time()
    for number in range(1, snapshots + 1):
        solver.evolve_to_time(solution, end * number / snapshots)
        states.append(solution.state.q.copy())
    return np.array(states), time.process_time() - started


def path_of(folder: Path, problem: str, number: int, cells: int, split: bool = True) -> Path:
    return folder / f"{problem}-{number}-{cells}-{'split' if split else 'unsplit'}.npz"


def save(path: Path, u: Any, seconds: float) -> None:
    np.savez(path.with_name("partial.npz"), u=u.astype(np.float32), seconds=seconds)
    path.with_name("partial.npz").replace(path)
    print(path.name, f"{seconds:.2f} s", "" if np.isfinite(u).all() else "failed", flush=True)


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)  # PyClaw writes a log
    for problem in LENGTH:
        if not (path := Path(f"{problem}-lines.npz")).exists():
            runs = (solve(problem, line_start(problem, n), 0.3 * LENGTH[problem], 100)[0] for n in itertools.count())
            save(path, np.array(list(itertools.islice((u for u in runs if np.isfinite(u).all()), LINES))), 0.0)
    for problem, number in CASES:
        for cells, split in [*itertools.product(GRIDS, (True, False)), (FINE, True)]:
            if not (path := path_of(Path(), problem, number, cells, split)).exists():
                u, seconds = solve(problem, start(problem, number, cells), END[problem], SNAPSHOTS[problem], split)
                save(path, u, seconds)
            if split and not np.isfinite(np.load(path)["u"]).all():
                break


if __name__ == "__main__":
    main(Path(sys.argv[1]))
