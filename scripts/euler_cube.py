"""Measure the memory and the cost per cell of a 3D forecast: a blast in a periodic cube, streamed to a file.

    python scripts/euler_cube.py runs/bench-forecast/euler-equation.safetensors 64 256

The model is the one that `prelowd bench forecast --problem euler` fits. Every grid takes as many time steps.
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import xarray as xr

import prelowd_hpc as pl


def blast(cells: int) -> xr.Dataset:
    x = (np.arange(cells) + 0.5) / cells
    squares = np.square(x - 0.5, dtype=np.float32)
    inside = squares + squares[:, None] + squares[:, None, None] < 0.04
    fields = {name: np.zeros(inside.shape, np.float32) for name in ("rho", "m", "m_y", "m_z", "E")}
    fields["rho"][:], fields["E"][:] = 0.5, np.where(inside, 2, 0.5)
    attributes = {"boundaries": "periodic periodic periodic", "vectors": "m m_y m_z"}
    return xr.Dataset({name: (list("xyz"), one) for name, one in fields.items()}, dict.fromkeys("xyz", x), attributes)


def main(path: str, *sizes: str) -> None:
    model = pl.load_model(path)
    pl.rollout(model, blast(8), 1)  # compiles
    for cells in sorted(map(int, sizes)):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            start, before = blast(cells), time.process_time()
            pl.rollout(model, start, 3, dt=1.2 / cells, out=Path(folder, "forecast.nc"))
        seconds, peak = time.process_time() - before, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(f"{cells}^3: {1e9 * seconds / cells**3:.0f} ns of processor time per cell, at most {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main(*sys.argv[1:])
