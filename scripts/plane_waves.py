"""Measure neural operators that were trained on plane waves, beside the paper's pretraining and training from scratch.

    python scripts/plane_waves.py results/plane-waves/errors.csv --equations diffusion --seeds 7 --samples 0 1

Every model comes from `pl.train` with its defaults. Each adds a row to the file, and rows that are there are not
computed again. The methods are

    waves                      pretraining on plane waves, then fine-tuning on the samples, if any
    lines                      the paper's pretraining in 1D, then fine-tuning of every weight (C1)
    scratch                    the FFNO on the samples alone (C0)
    scratch-long               the same for 8,000 steps, which take as long as pretraining on plane waves
    fno, attention, resnet     those architectures on the samples alone

The equations are cases of

    u_t + (speed + steepening u) sum_a u_{x_a} = nu laplace(u) + growth u - cubic u^3 - band (1 + laplace / 600)^2 u

on the periodic unit square or cube, with 32 points per axis and a snapshot every 0.05.
"""

import argparse
import csv
import functools
import itertools
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.fft
import torch

import prelowd_hpc as pl
from prelowd_hpc.evaluation.rollouts import predictor
from prelowd_hpc.numerics.directions import rotation_in_sequence
from prelowd_hpc.numerics.etdrk import etdrk_stepper
from prelowd_hpc.operators.operator import Operator

POINTS, SNAPSHOTS, DT, LINES, DIRECTIONS, LONG = 32, 21, 0.05, 512, 64, 200
LINE_DATA, SAMPLES, TUNING, TEST = range(4)  # separate random streams. The defaults were chosen on TUNING
PRETRAINED = ["waves", "lines"]
FROM_SCRATCH: dict[str, dict[str, Any]] = {"scratch": {}, "scratch-long": {"iterations": 8000}}
FROM_SCRATCH |= {name: {"method": name} for name in ("fno", "attention", "resnet")}


class Equation(NamedTuple):
    speed: float = 0
    steepening: float = 0
    nu: float = 0
    growth: float = 0
    cubic: float = 0
    band: float = 0

    @property
    def is_isotropic(self) -> bool:
        return not (self.speed or self.steepening)


EQUATIONS = {
    "advection": Equation(speed=0.4),
    "diffusion": Equation(nu=0.004),
    "burgers": Equation(steepening=0.15, nu=0.004),
    "allen-cahn": Equation(nu=0.002, growth=3, cubic=3),
    "swift-hohenberg": Equation(growth=1.5, cubic=2, band=3),
}


def initial_values(rng: np.random.Generator, x: np.ndarray) -> np.ndarray:
    """A random field at the points x, (dims, ...): all wavenumbers of 1 to 4 per axis, in half of them a window."""
    waves = np.array([-4, -3, -2, -1, 1, 2, 3, 4])
    size = functools.reduce(np.add.outer, [waves**2] * len(x)) ** -0.25
    u = (size * np.exp(2j * np.pi * rng.uniform(size=size.shape)) / np.linalg.norm(size))[..., None]
    for along in x.reshape(len(x), -1):
        u = (u * np.exp(2j * np.pi * np.outer(waves, along))).sum(-2)
    u = 0.78 * np.sqrt(rng.uniform(0.1, 1)) * u.imag.reshape(x.shape[1:])
    if rng.uniform() < 0.5:
        for along in x:
            u = u / (1 + np.exp(-12 * np.sin(2 * np.pi * (along - rng.uniform()))))
    return u


def solve(equation: Equation, u: np.ndarray, k: list[np.ndarray]) -> np.ndarray:
    """From (trajectories, *grid) to (trajectories, snapshots, *grid). `k` has the modes' wavenumbers, by axis."""
    axes, along, squared = range(1, u.ndim), 2j * np.pi * sum(k), sum((2 * np.pi * one) ** 2 for one in k)
    modes, values = (functools.partial(one, axes=axes) for one in (scipy.fft.fftn, scipy.fft.ifftn))
    linear = equation.growth - equation.speed * along - equation.nu * squared - equation.band * (1 - squared / 600) ** 2

    def nonlinear(v: np.ndarray) -> np.ndarray:
        w = values(v).real
        return -equation.cubic * modes(w * w * w) if equation.cubic else -equation.steepening / 2 * along * modes(w * w)

    is_linear = not (equation.cubic or equation.steepening)
    step = (lambda v: v * np.exp(linear * DT)) if is_linear else etdrk_stepper(linear.real, nonlinear, 4, DT, np)
    snapshots, v = [u], modes(u)
    for _ in range(SNAPSHOTS - 1):
        v = step(v)
        snapshots.append(values(v).real)
    return np.stack(snapshots, 1).astype(np.float32)


@functools.lru_cache(maxsize=2)
def fields(name: str, dims: int, count: int, stream: int, seed: int = 0) -> np.ndarray:
    rng, x = np.random.default_rng([stream, seed]), np.indices([POINTS] * dims) / POINTS
    k = np.meshgrid(*[np.fft.fftfreq(POINTS, 1 / POINTS)] * dims, indexing="ij", sparse=True)
    return solve(EQUATIONS[name], np.stack([initial_values(rng, x) for _ in range(count)]), list(k))


def lines(name: str, dims: int, directions: np.ndarray, seed: int) -> np.ndarray:
    """Runs from cuts through such fields, half of them along a diagonal, as plane waves of these directions."""
    rng, s = np.random.default_rng([LINE_DATA, seed]), np.arange(POINTS) / POINTS
    slopes = [np.array([1, rng.integers(2), 0])[:dims] for _ in directions]
    starts = [initial_values(rng, rng.uniform(size=(dims, 1)) + np.outer(slope, s)) for slope in slopes]
    return solve(
        EQUATIONS[name], np.stack(starts), [np.outer(n, np.fft.fftfreq(POINTS, 1 / POINTS)) for n in directions.T]
    )


def train(data: np.ndarray, seed: int, **options: Any) -> Operator:
    axes = "nt" + "xyz"[: data.ndim - 2]
    return pl.train(data, axes=axes, boundaries="periodic", validation=0, seed=seed, **options)


def pretrained(name: str, dims: int, method: str, seed: int, **options: Any) -> Operator:
    along_x = np.eye(dims)[[0] * LINES]
    if method == "lines":
        return train(lines(name, dims, along_x, seed), seed, **options)
    if EQUATIONS[name].is_isotropic:
        return train(lines(name, dims, along_x, seed), seed, dims=dims, isotropic=True, **options)
    directions = np.stack([rotation_in_sequence(dims, row % DIRECTIONS)[:, 0] for row in range(LINES)])
    return train(lines(name, dims, directions, seed), seed, dims=dims, directions=directions, **options)


def scores(model: Operator, truth: np.ndarray) -> dict[str, float]:
    """The L2 error at three steps, in percent of persistence's, and the peak within 200 steps over the data's."""
    true = torch.from_numpy(truth)[:, :, None]
    predict, state, found, largest = predictor(model, truth.shape[2:]), true[:, 0], {}, []
    for step in range(1, LONG + 1):
        state = predict(state)
        largest.append(state.abs().max())
        if step in (1, 5, 20):
            found[f"step_{step}"] = 100 * ((state - true[:, step]).norm() / (true[:, 0] - true[:, step]).norm()).item()
        if step == 20:
            state = state[: max(1, len(state) // 4)]
    return found | {"largest_in_200_steps": (torch.stack(largest).max() / true.abs().max()).item()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("--equations", nargs="+", default=list(EQUATIONS), choices=EQUATIONS)
    parser.add_argument("--dims", type=int, default=2, choices=[2, 3])
    parser.add_argument("--methods", nargs="+", default=[*PRETRAINED, "scratch"], choices=[*PRETRAINED, *FROM_SCRATCH])
    parser.add_argument("--samples", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--seeds", nargs="+", type=int, default=[7, 8, 9])
    parser.add_argument("--models", type=Path, default=Path("plane-wave-models"), help="keeps the pretrained models")
    given = parser.parse_args()
    given.models.mkdir(exist_ok=True)
    rows = list(csv.DictReader(given.table.read_text().splitlines())) if given.table.exists() else []
    for seed, name, method, samples in itertools.product(given.seeds, given.equations, given.methods, given.samples):
        key = {"equation": name, "dims": given.dims, "method": method, "samples": samples, "seed": seed}
        is_done = any(all(row[k] == str(v) for k, v in key.items()) for row in rows)
        if is_done or not (samples or method in PRETRAINED):
            continue
        model, path = None, given.models / f"{name}-{given.dims}d-{method}-{seed}.safetensors"
        started, trains = time.process_time(), samples or not path.exists()
        if method in PRETRAINED:
            if not path.exists():
                pl.save_model(pretrained(name, given.dims, method, seed), path)
            model = pl.load_model(path)
        if samples:
            data, started = fields(name, given.dims, samples, SAMPLES, seed), time.process_time()
            model = train(data, seed, model=model, **FROM_SCRATCH.get(method, {}))
        seconds = time.process_time() - started if trains else np.nan
        assert model
        model = pl.transfer(model, given.dims) if (method, samples) == ("lines", 0) else model
        found = scores(model, fields(name, given.dims, {2: 32, 3: 4}[given.dims], TEST)) | {"cpu_seconds": seconds}
        rows.append({k: str(v) for k, v in key.items()} | {k: f"{v:.4g}" for k, v in found.items()})
        given.table.write_text("".join(",".join(row) + "\n" for row in [rows[0], *(one.values() for one in rows)]))
        print(*rows[-1].values(), flush=True)


if __name__ == "__main__":
    main()
