"""Solve the equations that scripts/discovery_targets.py measures on, with exponax and rkstiff.

    python -m venv ~/peers && ~/peers/bin/pip install exponax==0.2.0 rkstiff==1.0.2 pysindy==2.1.0
    ~/peers/bin/python scripts/discovery_data.py FOLDER [NAME ...]

It needs JAX and not this package, and skips the files that are there. Each equation gets NAME.npz with `u`, of shape
(trajectories, snapshots, fields, *grid), `length`, `dt`, and the true coefficients as JSON in `truth`. An equation that
is lifted also gets NAME-2d.npz. All are periodic, solved in double precision and stored in single precision.
DRAW in the environment seeds the initial fields: the method was developed with 0, and is reported with the default.
"""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import exponax
import jax
import jax.numpy as jnp
import numpy as np
from rkstiff.etd4 import ETD4

jax.config.update("jax_enable_x64", True)

SEEDS, LINES = 5, 32
DRAW = int(os.getenv("DRAW", 100))


class Problem(NamedTuple):
    """u_t = L u + N(u). Both are functions of `d`, the symbols of the first derivatives, of shape (axes, *modes)."""

    truth: dict[str, dict[str, float]]  # by field and term, as the product writes them
    linear: Callable[[Any], list[Any]]  # each field's symbol
    nonlinear: Callable[..., list[Any]]  # of d, the forward transform and the fields: each field's coefficients
    length: float
    points: int
    dt: float
    substeps: int
    snapshots: int
    modes: float  # the width of the initial spectrum
    size: float  # the initial standard deviation
    mean: tuple[float, ...] = (0.0,)
    lifted: bool = False


def laplace(d: Any) -> Any:
    return (d**2).sum(0)


def burgers_flux(d: Any, fft: Any, u: Any) -> list[Any]:
    return [-0.5 * d.sum(0) * fft(u**2)]


BURGERS = {"u": {"(u^2)_x": -0.5, "u_xx": 0.1}}, lambda d: [0.1 * laplace(d)], burgers_flux
PROBLEMS = {
    "burgers": Problem(*BURGERS, 16, 256, 0.1, 10, 101, 4, 0.5),
    "kdv": Problem(
        {"u": {"(u^2)_x": -0.5, "u_xxx": -1}}, lambda d: [-(d[0] ** 3)], burgers_flux, 50, 256, 0.1, 20, 201, 5, 1
    ),
    "kuramoto-sivashinsky": Problem(
        {"u": {"(u^2)_x": -0.5, "u_xx": -1, "u_xxxx": -1}},
        lambda d: [-laplace(d) - laplace(d) ** 2],
        burgers_flux,
        *(32 * np.pi, 256, 0.4, 16, 251, 8, 1),
    ),
    "allen-cahn": Problem(
        {"u": {"u": 1, "u^3": -1, "u_xx": 0.02}},
        lambda d: [1 + 0.02 * laplace(d)],
        lambda d, fft, u: [-fft(u**3)],
        *(16, 256, 0.05, 2, 101, 8, 0.3),
    ),
    "schroedinger": Problem(
        {"u": {"v_xx": -0.5, "u^2 v": -1, "v^3": -1}, "v": {"u_xx": 0.5, "u^3": 1, "u v^2": 1}},
        lambda d: [0 * d[0]] * 2,
        lambda d, fft, u, v: [
            -0.5 * laplace(d) * fft(v) - fft((u**2 + v**2) * v),
            0.5 * laplace(d) * fft(u) + fft((u**2 + v**2) * u),
        ],
        *(30, 256, 0.05, 20, 201, 4, 0.5, (0, 0)),
    ),
    "lift-burgers": Problem(*BURGERS, 16, 128, 0.05, 4, 101, 3, 0.4, lifted=True),
    "lift-fitzhugh-nagumo": Problem(
        {"u": {"u": 1, "u^3": -1, "v": -1, "u_xx": 0.05}, "v": {"1": 0.02, "u": 0.3, "v": -0.15, "v_xx": 0.2}},
        lambda d: [1 + 0.05 * laplace(d), -0.15 + 0.2 * laplace(d)],
        lambda d, fft, u, v: [-fft(u**3 + v), fft(0.3 * u + 0.02)],
        *(16, 128, 0.1, 3, 101, 5, 0.5, (0, 0), True),
    ),
    "lift-cahn-hilliard": Problem(
        {"u": {"u_xx": -1, "(u^3)_xx": 1, "u_xxxx": -1}},
        lambda d: [-laplace(d) - laplace(d) ** 2],
        lambda d, fft, u: [laplace(d) * fft(u**3)],
        *(48, 128, 0.2, 10, 101, 7, 0.4, (0,), True),
    ),
    "lift-swift-hohenberg": Problem(
        {"u": {"u": -0.7, "u^3": -1, "u_xx": -2, "u_xxxx": -1}},
        lambda d: [0.3 - (1 + laplace(d)) ** 2],
        lambda d, fft, u: [-fft(u**3)],
        *(48, 128, 0.2, 5, 101, 9, 0.4, (0,), True),
    ),
    "kawahara": Problem(
        {"u": {"(u^2)_x": -0.5, "u_xxx": -1, "u_xxxxx": 1}},
        lambda d: [-(d[0] ** 3) + d[0] ** 5],
        burgers_flux,
        *(60, 256, 0.1, 40, 201, 6, 1),
    ),
    "porous-fisher": Problem(
        {"u": {"(u^2)_xx": 0.05, "u": 1, "u^2": -1}},
        lambda d: [1 + 0 * d[0]],
        lambda d, fft, u: [(0.05 * laplace(d) - 1) * fft(u**2)],
        *(16, 256, 0.03, 8, 101, 8, 0.1, (0.4,)),
    ),
    "brusselator": Problem(
        {"u": {"1": 1, "u": -4, "u^2 v": 1, "u_xx": 0.02}, "v": {"u": 3, "u^2 v": -1, "v_xx": 0.1}},
        lambda d: [-4 + 0.02 * laplace(d), 0.1 * laplace(d)],
        lambda d, fft, u, v: [fft(1 + u**2 * v), fft(3 * u - u**2 * v)],
        *(16, 256, 0.05, 10, 201, 6, 0.25, (1, 3)),
    ),
    # These three are kept aside: they were first solved once the method was fixed.
    "nikolaevskiy": Problem(
        {"u": {"(u^2)_x": -0.5, "u_xx": 0.75, "u_xxxx": 2, "u_xxxxxx": 1}},
        lambda d: [-laplace(d) * (0.25 - (1 + laplace(d)) ** 2)],
        burgers_flux,
        *(100, 256, 0.4, 16, 251, 16, 0.5),
    ),
    "ginzburg-landau": Problem(
        {
            "u": {"u": 1, "u_xx": 1, "v_xx": -2, "u^3": -1, "u v^2": -1, "u^2 v": -1, "v^3": -1},
            "v": {"v": 1, "v_xx": 1, "u_xx": 2, "v^3": -1, "u^2 v": -1, "u v^2": 1, "u^3": 1},
        },
        lambda d: [1 + laplace(d)] * 2,
        lambda d, fft, u, v: [
            -2 * laplace(d) * fft(v) - fft((u**2 + v**2) * (u + v)),
            2 * laplace(d) * fft(u) - fft((u**2 + v**2) * (v - u)),
        ],
        *(100, 256, 0.1, 20, 201, 10, 0.5, (0, 0)),
    ),
    "keller-segel": Problem(
        {"u": {"u": 1, "u^2": -1, "u_xx": 1, "(u v_x)_x": -5}, "v": {"u": 1, "v": -1, "v_xx": 1}},
        lambda d: [1 + laplace(d), -1 + laplace(d)],
        lambda d, fft, u, v: [-fft(u**2) - 5 * d[0] * fft(u * jnp.fft.irfft(d[0] * fft(v))), fft(u)],
        *(40, 256, 0.1, 20, 201, 6, 0.15, (1, 1)),
    ),
}


def random_fields(shape: tuple[int, ...], modes: float, seed: int) -> Any:
    """(trajectories, fields, *grid) with a Gaussian spectrum, no mean, and a standard deviation of 1."""
    axes = tuple(range(2, len(shape)))
    squares = sum(k**2 for k in np.meshgrid(*[np.fft.fftfreq(n, 1 / n) for n in shape[2:]], indexing="ij"))
    white = np.fft.fftn(np.random.default_rng(DRAW + seed).normal(size=shape), axes=axes)
    u = np.fft.ifftn(white * np.exp(-squares / modes**2) * (squares > 0), axes=axes).real
    return u / u.std(axes, keepdims=True)


def trajectories(step: Callable[[Any], Any], starts: Any, substeps: int, snapshots: int) -> Any:
    """`step` takes Fourier coefficients."""
    dims, points = starts.ndim - 2, starts.shape[-1]

    def snapshot(u: Any) -> Any:
        modes = exponax.repeat(step, substeps)(exponax.fft(u, num_spatial_dims=dims))
        return exponax.ifft(modes, num_spatial_dims=dims, num_points=points)

    return jax.jit(jax.vmap(exponax.rollout(snapshot, snapshots - 1, include_init=True)))(starts)


def solve(problem: Problem, dims: int, count: int) -> Any:
    d = exponax.spectral.build_derivative_operator(dims, problem.length, problem.points)

    def nonlinear(modes: Any) -> Any:
        fields = exponax.ifft(modes, num_spatial_dims=dims, num_points=problem.points)
        return jnp.stack(problem.nonlinear(d, jnp.fft.rfftn, *fields))

    starts = random_fields((count, len(problem.mean), *[problem.points] * dims), problem.modes, dims)
    starts = problem.size * starts + np.reshape(problem.mean, (-1, *[1] * dims))
    if (linear := jnp.stack(problem.linear(d))).imag.any():
        return [dispersive(problem, np.asarray(d), start) for start in starts]
    integrator = exponax.etdrk.ETDRK4(problem.dt / problem.substeps, linear, nonlinear)
    return trajectories(integrator.step_fourier, starts, problem.substeps, problem.snapshots)


def dispersive(problem: Problem, d: Any, start: Any) -> Any:
    """One scalar on a line, with rkstiff. exponax drops the imaginary part of ETDRK's weights, and so its order."""
    solver = ETD4(problem.linear(d)[0], lambda modes: problem.nonlinear(d, np.fft.rfft, np.fft.irfft(modes))[0])
    modes, snapshots = np.fft.rfft(start[0]), [start]
    for _ in range(problem.snapshots - 1):
        for _ in range(problem.substeps):
            modes = solver.step(modes, problem.dt / problem.substeps)
        snapshots.append(np.fft.irfft(modes)[None])
    return snapshots


def save(path: Path, make: Callable[[], Any], **about: Any) -> None:
    if not path.exists():
        values = np.asarray(make(), np.float32)
        assert np.isfinite(values).all(), f"{path.stem} blew up"
        np.savez(partial := path.with_suffix(".partial.npz"), u=values, **about)
        partial.rename(path)
        print(path, values.shape, flush=True)


def navier_stokes() -> Any:
    """Four runs of decaying 2D flow at Re = 400, solved for the vorticity and stored as the velocity."""
    stepper = exponax.stepper.NavierStokesVorticity(2, 2 * np.pi, 96, 0.02, diffusivity=1 / 400, order=4)
    modes = np.fft.rfft2(trajectories(stepper.step_fourier, random_fields((4, 1, 96, 96), 4, 0), 5, 61)[:, :, 0])
    d = np.asarray(exponax.spectral.build_derivative_operator(2, 2 * np.pi, 96))
    stream = modes / np.where(laplace(d) == 0, 1, laplace(d))
    return np.fft.irfft2(np.stack([d[1] * stream, -d[0] * stream], 2))


def taylor_green() -> Any:
    """The vortex on 64^3 points at Re = 400, until t = 10."""
    stepper = exponax.stepper.NavierStokesVelocity(3, 2 * np.pi, 64, 0.05, diffusivity=1 / 400, order=4)
    x, y, z = np.meshgrid(*[2 * np.pi * np.arange(64) / 64] * 3, indexing="ij")
    start = np.stack([np.sin(x) * np.cos(y) * np.cos(z), -np.cos(x) * np.sin(y) * np.cos(z), 0 * x])
    return trajectories(stepper.step_fourier, start[None], 10, 21)


FLOWS = {"navier-stokes": (navier_stokes, 0.1), "taylor-green": (taylor_green, 0.5)}


def write(folder: Path, name: str) -> None:
    if name in FLOWS:
        save(folder / f"{name}.npz", FLOWS[name][0], dt=FLOWS[name][1])
        return
    problem = PROBLEMS[name]
    about = {"length": problem.length, "dt": problem.dt, "truth": json.dumps(problem.truth)}
    save(folder / f"{name}.npz", lambda: solve(problem, 1, SEEDS * (LINES if problem.lifted else 1)), **about)
    if problem.lifted:
        save(folder / f"{name}-2d.npz", lambda: solve(problem, 2, 1), **about)


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    for one in sys.argv[2:] or [*PROBLEMS, *FLOWS]:
        write(Path(sys.argv[1]), one)
