"""Initial conditions and solvers on the periodic unit cube, sampled at cell centres, in any dimension."""

import functools
import importlib
import linecache
import sys
import types
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from prelowd_hpc.errors import InputError
from prelowd_hpc.pde.initial import draw, draw_cut
from prelowd_hpc.pde.problem import Array, Field, Problem
from prelowd_hpc.study.equations import EQUATIONS
from prelowd_hpc.study.tasks import Generation


def trajectory(data: Generation, index: int) -> NDArray[np.float32]:
    """One trajectory of a dataset: (snapshots, channels, *grid)."""
    step = data.solver_dt or data.dt
    problem = Problem(data.coefficient, data.grid, data.dt, data.snapshots, step, data.refinement or 1)
    initial = draw_cut(data.seed, data.lines_of, index) if data.lines_of else draw(data.seed, data.dims, index)
    values = np.asarray(_solver(data.pde, data.solver)(initial, problem))
    if values.shape != (data.snapshots, *data.grid) or values.dtype.kind != "f":
        raise InputError(
            f"solve of {data.pde} returned {values.dtype} {values.shape}. "
            f"It must return real (snapshots, *grid) = {(data.snapshots, *data.grid)}, the first at time 0."
        )
    with np.errstate(over="ignore"):  # the caller reports a solution that is not finite
        return values.astype(np.float32)[:, None]


@functools.cache
def _solver(pde: str, code: str | None) -> Callable[[Field, Problem], Array]:
    if code is None:
        return importlib.import_module(EQUATIONS[pde].module).solve
    name = f"solver of {pde}"
    linecache.cache[name] = (len(code), None, code.splitlines(keepends=True), name)  # for tracebacks
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(code, name, "exec"), vars(module))
    return module.solve
