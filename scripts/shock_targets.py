"""Measure the finite-volume forecasts against PyClaw, on the runs of scripts/shock_references.py.

    python scripts/shock_targets.py FOLDER RECORDS

The fluxes are discovered from the 1D tubes, with the defaults of `pl.discover`. Each measurement is a line of JSON in
RECORDS. Those that are there are skipped, and so are those whose reference is not there yet. It ends by printing the
medians. Times are CPU seconds on one thread, without compiling, which is recorded apart.
"""

import functools
import itertools
import json
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shock_references as peer
import torch
import xarray as xr

import prelowd_hpc as pl

FIELDS = {"euler": ("rho", "m", "m_y", "E"), "water": ("h", "m", "m_y")}
OUR_GRIDS, CUBES = (*peer.GRIDS, 256), (64, 256)


def dataset(problem: str, u: Any, dt: float, boundaries: str) -> Any:
    """From (samples, snapshots, fields, *grid), in PyClaw's order of the fields."""
    axes = "xyz"[: u.ndim - 3]
    vector = ["m", "m_y", "m_z"][: len(axes)]
    names = [FIELDS[problem][0], *vector, *FIELDS[problem][3:]]
    x = peer.LENGTH[problem] * (np.arange(u.shape[3]) + 0.5) / u.shape[3]
    fields = {name: (("sample", "time", *axes), u[:, :, place]) for place, name in enumerate(names)}
    coords = {"time": dt * np.arange(u.shape[1])} | dict.fromkeys(axes, x)
    return pl.read(xr.Dataset(fields, coords), boundaries=boundaries, vectors=[vector])


def timed(function: Callable[[], Any]) -> tuple[Any, float]:
    """Its result, and the CPU seconds of this process and the compiler."""
    started = sum(os.times()[2:4]) + time.process_time()
    return function(), sum(os.times()[2:4]) + time.process_time() - started


@functools.cache
def discovered(folder: Path, problem: str, noise: float = 0.0) -> tuple[Any, float]:
    u = np.load(folder / f"{problem}-lines.npz")["u"]
    u = u + noise * u.std((0, 1, 3), keepdims=True) * np.random.default_rng(0).normal(size=u.shape)
    return timed(lambda: pl.discover(dataset(problem, u, 0.003 * peer.LENGTH[problem], "periodic")))


def error(problem: str, u: Any, fine: Any) -> float:
    """Against the fine run, on 128^2 cells. A coarser result is interpolated there.

    For Euler it is the relative L1 error at the end, as the mean over density, velocity and pressure. For the dam
    break it is the nRMSE of the depth, as the mean over the snapshots.
    """
    u, truth = u.astype(float), peer.coarsened(fine.astype(float), 128)
    if u.shape[-1] < 128:
        u = torch.nn.functional.interpolate(torch.from_numpy(u), size=(128, 128), mode="bilinear").numpy()
    u = peer.coarsened(u, 128)
    if problem == "water":
        return float(
            np.mean(np.linalg.norm((u - truth)[1:, 0], axis=(1, 2)) / np.linalg.norm(truth[1:, 0], axis=(1, 2)))
        )

    def primitive(q: Any) -> list[Any]:
        return [q[0], q[1:3] / q[0], (peer.GAMMA - 1) * (q[3] - np.square(q[1:3]).sum(0) / q[0] / 2)]

    pairs = zip(primitive(u[-1]), primitive(truth[-1]), strict=True)
    return float(np.mean([np.abs(ours - theirs).sum() / np.abs(theirs).sum() for ours, theirs in pairs]))


def forecast(folder: Path, problem: str, number: int, cells: int, noise: float) -> dict[str, Any]:
    """The time is that of all of `pl.rollout`, and the least of three."""
    model, steps = discovered(folder, problem, noise)[0], peer.SNAPSHOTS[problem]
    boundaries = "open" if problem == "water" else "periodic"
    start = dataset(problem, peer.start(problem, number, cells)[None, None], 1.0, boundaries).isel(time=0, drop=True)
    solve = functools.partial(pl.rollout, model, start, steps=steps, dt=peer.END[problem] / steps)
    runs = [timed(solve) for _ in range(3 if cells <= 128 else 1)]
    u = np.stack([runs[0][0][name].squeeze().to_numpy() for name in FIELDS[problem]], 1)
    result = {"seconds": min(seconds for _, seconds in runs), "lowest": float(u[:, 0].min())}
    if (path := peer.path_of(folder, problem, number, peer.FINE)).exists():
        result["error"] = error(problem, u, np.load(path)["u"])
    return result


def of_peer(folder: Path, problem: str, number: int, cells: int, split: bool) -> dict[str, Any]:
    run, fine = (np.load(peer.path_of(folder, problem, number, *one)) for one in ((cells, split), (peer.FINE,)))
    return {"seconds": float(run["seconds"]), "error": error(problem, run["u"], fine["u"])}


def cube(folder: Path, cells: int) -> dict[str, Any]:
    """A blast in 3D, for as many steps on each grid. The memory is the peak of this whole process so far."""
    x = np.square((np.arange(cells, dtype=np.float32) + 0.5) / cells - 0.5)
    u = np.zeros((1, 1, 5, *[cells] * 3), np.float32)
    u[:, :, 0], u[:, :, 4] = 0.5, np.where(x + x[:, None] + x[:, None, None] < 0.04, 2.5, 0.5)
    start, model = dataset("euler", u, 1.0, "wall").isel(time=0, drop=True), discovered(folder, "euler")[0]
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        pl.rollout(model, start.isel(x=slice(8), y=slice(8), z=slice(8)), steps=1)  # compiles
        out = Path(scratch, "forecast.nc")
        _, seconds = timed(lambda: pl.rollout(model, start, steps=2, dt=2 / cells, out=out))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {"seconds": seconds, "ns per cell": 1e9 * seconds / cells**3, "peak GB": peak / 1e9}


def fit(folder: Path, problem: str, noise: float) -> dict[str, Any]:
    model, seconds = discovered(folder, problem, noise)
    return {"seconds": seconds, "equation": str(model.equation()), "scheme": model.equation().scheme}


def measurements(folder: Path) -> Iterator[tuple[tuple[str, str, int, int], Callable[[], dict[str, Any]]]]:
    """By problem, solver, cells and number."""
    solvers = {"ours": 0.0, "ours, 2% of noise": 0.02}
    for problem, (solver, noise) in itertools.product(FIELDS, solvers.items()):
        yield (f"{problem} fit", solver, peer.LINE_CELLS, 0), functools.partial(fit, folder, problem, noise)
    for problem, number in peer.CASES:
        if (coarse := peer.path_of(folder, problem, number, 128)).exists() and np.isfinite(np.load(coarse)["u"]).all():
            fine = peer.path_of(folder, problem, number, peer.FINE)
            if not fine.exists():
                continue
            if np.isfinite(np.load(fine)["u"]).all():
                for cells, split in itertools.product(peer.GRIDS, (True, False)):
                    name = "PyClaw, split" if split else "PyClaw, unsplit"
                    yield (
                        (problem, name, cells, number),
                        functools.partial(of_peer, folder, problem, number, cells, split),
                    )
                for cells, (solver, noise) in itertools.product(OUR_GRIDS, solvers.items()):
                    if cells == 128 or not noise:
                        measure = functools.partial(forecast, folder, problem, number, cells, noise)
                        yield (problem, solver, cells, number), measure
                continue
        if peer.path_of(folder, problem, number, peer.GRIDS[0]).exists():
            yield (
                (f"{problem}, where PyClaw fails", "ours", 128, number),
                functools.partial(forecast, folder, problem, number, 128, 0.0),
            )
    for cells in CUBES:
        yield ("euler 3D", "ours", cells, 0), functools.partial(cube, folder, cells)


def main(folder: Path, path: Path) -> None:
    torch.set_num_threads(1)
    keys = ["problem", "solver", "cells", "number"]
    records = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    done = {tuple(record[key] for key in keys) for record in records}
    for key, measure in measurements(folder):
        if key not in done:
            records.append(dict(zip(keys, key, strict=True)) | measure())
            with path.open("a") as file:
                print(json.dumps(records[-1]), file=file)
    groups = pd.DataFrame(records).drop(columns="number").groupby(keys[:3])
    print(
        groups.median(numeric_only=True).assign(runs=groups.size()).to_string(na_rep="", float_format="{:.4g}".format)
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
