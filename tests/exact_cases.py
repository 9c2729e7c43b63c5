"""Small files as people have them, each with its exact answer.

A case has 1D runs to fit a model to, and 2D runs of the same equation, which a forecast from their first snapshot must
reproduce. Periodic ones solve u_t = nu lap(u) - c (u_x + u_y); those with walls, u_t = nu lap(u). None states its
boundaries.
"""

import functools
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import scipy.io
import xarray as xr

CELLS = (np.arange(32) + 0.5) / 32
NODES = np.linspace(0, 1, 33)
CHEBYSHEV = (1 - np.cos(np.pi * NODES)) / 2
TIMES = 0.05 * np.arange(21)


def runs(
    dims: int,
    x: np.ndarray = CELLS,
    t: np.ndarray = TIMES,
    *,
    count: int = 0,
    length: float = 1.0,
    walls: str = "",
    nu: float = 0.002,
    c: float = 0.2,
    seed: int = 0,
) -> xr.DataArray:
    """Sums of 24 random modes on a box of side `length`. `walls` is "", "neumann" or "dirichlet"."""
    rng = np.random.default_rng([seed, dims])
    count = count or (24 if dims == 1 else 3)
    time, *grid = np.meshgrid(t, *[x] * dims, indexing="ij", sparse=True)
    u = np.zeros((count, len(t), *[len(x)] * dims))
    for run in u:
        for _ in range(24):
            if walls:
                k = np.pi / length * rng.integers(1, 9, dims)
                wave = np.cos if walls == "neumann" else np.sin
                mode = math.prod(wave(ka * xa) for ka, xa in zip(k, grid, strict=True))
            else:
                k = 2 * np.pi / length * rng.integers(-6, 7, dims)
                mode = np.cos(
                    sum(ka * (xa - c * time) for ka, xa in zip(k, grid, strict=True)) + rng.uniform(0, 2 * np.pi)
                )
            run += rng.normal() / 5 * np.exp(-nu * (k @ k) * time) * mode
    axes = "xyz"[:dims]
    coords = {"time": ("time", t, {"units": "s"})} | {a: (a, x, {"units": "m"}) for a in axes}
    return xr.DataArray(u, dims=("sample", "time", *axes), coords=coords, name="u")


def in_milliseconds(u: xr.DataArray) -> xr.DataArray:
    return u.assign_coords(time=("time", 1000 * u.time.values, {"units": "ms"}))


def two_fields(dims: int) -> xr.Dataset:
    return xr.Dataset({"salt": runs(dims, nu=0.001), "heat": runs(dims, nu=0.004, seed=1)})


def one_long_run() -> xr.DataArray:
    return runs(1, np.arange(128) / 128, 0.01 * np.arange(101), count=1).isel(sample=0)


def write_matlab(folder: Path) -> None:
    """Space comes first, the vectors are 2D, and an inverse FFT has left an imaginary part."""
    u = one_long_run()
    scipy.io.savemat(
        folder / "lines.mat", {"u": u.values.T + 1e-15j, "x": u.x.values[None], "tt": u.time.values[:, None]}
    )


def write_table(folder: Path) -> None:
    one_long_run().rename(time="t").to_dataframe().reset_index()[["x", "t", "u"]].to_csv(
        folder / "lines.csv", index=False
    )


def write_unsigned(folder: Path) -> None:
    """Classic NetCDF has no unsigned types, so CF's `_Unsigned` says that the shorts are."""
    u = runs(1)
    low, step = float(u.min()), float(u.max() - u.min()) / 65000
    packed = u.copy(data=np.round((u.values - low) / step).astype("u2").view("i2"))
    packed.assign_attrs(_Unsigned="true", scale_factor=step, add_offset=low).to_netcdf(
        folder / "lines.nc", format="NETCDF4_CLASSIC"
    )


Data = xr.DataArray | xr.Dataset


@functools.cache
def cases() -> dict[str, tuple[Data | Callable[[Path], None], Data]]:
    """For each case: the lines, or what writes them, and the truth."""
    return {
        "clean": (runs(1), runs(2)),
        "other-time-step": (runs(1), runs(2, t=1.08 * TIMES)),
        "other-time-unit": (runs(1), in_milliseconds(runs(2, t=2 * TIMES))),
        "longer-box": (runs(1), runs(2, 1.06 * CELLS, length=1.06)),
        "descending-y": (runs(1), runs(2).isel(y=slice(None, None, -1)).transpose("sample", "time", "y", "x")),
        "repeated-end-point": (runs(1, NODES), runs(2, NODES)),
        "walls": (runs(1, walls="neumann"), runs(2, walls="neumann")),
        "nodes-on-walls": (runs(1, NODES, walls="neumann"), runs(2, NODES, walls="neumann")),
        "nodes-held-at-zero": (runs(1, NODES, walls="dirichlet"), runs(2, NODES, walls="dirichlet")),
        "chebyshev": (runs(1, CHEBYSHEV, walls="neumann"), runs(2, walls="neumann")),
        "fields-in-another-order": (two_fields(1), two_fields(2)[["heat", "salt"]]),
        "one-run-in-matlab": (write_matlab, runs(2)),
        "one-run-in-a-table": (write_table, runs(2)),
        "unsigned": (write_unsigned, runs(2)),
    }


def write_case(name, folder):
    """Returns the paths of the lines and of the truth."""
    lines, truth = cases()[name]
    if callable(lines):
        lines(folder)
    else:
        lines.to_netcdf(folder / "lines.nc")
    truth.to_netcdf(folder / "truth.nc")
    return next(folder.glob("lines.*")), folder / "truth.nc"
