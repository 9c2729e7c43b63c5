"""Initial conditions and solvers on the periodic unit cube, sampled at cell centres, in any dimension."""

import importlib

import numpy as np
from numpy.typing import NDArray

from prelowd_hpc.pde.initial import draw
from prelowd_hpc.pde.problem import Problem
from prelowd_hpc.study.equations import EQUATIONS
from prelowd_hpc.study.tasks import Generation


def trajectory(data: Generation, index: int) -> NDArray[np.float32]:
    """One trajectory of a dataset: (snapshots, channels, *grid)."""
    problem = Problem(data.coefficient, data.grid, data.dt, data.snapshots, data.solver_dt or data.dt)
    solve = importlib.import_module(EQUATIONS[data.pde].module).solve
    return np.asarray(solve(draw(data.seed, data.dims, index), problem), dtype=np.float32)[:, None]
