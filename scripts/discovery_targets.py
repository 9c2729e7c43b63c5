"""Measure `pl.discover`, with its defaults, on the data of scripts/discovery_data.py and scripts/apebench_data.py.

    python scripts/discovery_targets.py FOLDER RECORDS [coefficients further aside lift taylor-green apebench]
    ~/peers/bin/python scripts/discovery_targets.py FOLDER RECORDS pysindy

Each measurement is a line of JSON in RECORDS, and those that are there are skipped. It ends by printing the medians
over the seeds. A seed picks the trajectories, the noise and the fit's own draws. Noise is Gaussian and white, in
percent of each field's standard deviation. APEBench's files are looked for in FOLDER/apebench.
SEEDS=1 in the environment takes the first seed alone.
"""

import functools
import itertools
import json
import math
import os
import statistics
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

Coefficients = dict[str, dict[str, float]]  # by field and term
Measurements = Iterator[tuple[tuple[str, float, int], Callable[[], dict[str, Any]]]]  # by problem, noise and seed

SEEDS, LINES = range(int(os.getenv("SEEDS", 5))), 32
EQUATIONS = ("burgers", "kdv", "kuramoto-sivashinsky", "allen-cahn", "schroedinger")
FURTHER = ("kawahara", "porous-fisher", "brusselator")
KEPT_ASIDE = ("nikolaevskiy", "ginzburg-landau", "keller-segel")
LIFTED = ("burgers", "fitzhugh-nagumo", "cahn-hilliard", "swift-hohenberg")
APEBENCH = ("burgers-3d", "burgers-2d", "gray-scott-3d", "gray-scott-2d", "anisotropic", "kuramoto", "kolmogorov")


def noisy(u: Any, percent: float, seed: int) -> Any:
    spread = u.std((0, 1, *range(3, u.ndim)), keepdims=True)
    return (u + percent / 100 * spread * np.random.default_rng(seed).normal(size=u.shape)).astype(np.float32)


def dataset(u: Any, length: float, dt: float, vector: bool = False) -> Any:
    """Periodic trajectories (samples, snapshots, fields, *grid), as `pl.read` gives them."""
    import xarray as xr

    import prelowd_hpc as pl

    axes, names = "xyz"[: u.ndim - 3], "uvw"[: u.shape[2]]
    coords = {"time": dt * np.arange(u.shape[1])} | {a: length * np.arange(u.shape[3]) / u.shape[3] for a in axes}
    fields = {name: (("sample", "time", *axes), u[:, :, place]) for place, name in enumerate(names)}
    return pl.read(xr.Dataset(fields, coords), boundaries="periodic", vectors=[list(names)] * vector)


def discovered(data: Any, seed: int, **options: Any) -> tuple[Any, dict[str, Any]]:
    import prelowd_hpc as pl

    started = time.process_time()
    model: Any = pl.discover(data, seed=seed, **options)
    return model, {"seconds": time.process_time() - started, "equation": str(model.equation())}


def forecast(model: Any, truth: Any, length: float, dt: float, vector: bool = False) -> Any:
    """From the first snapshot of `truth`, and shaped like it."""
    import prelowd_hpc as pl

    found = pl.rollout(model, dataset(truth[:, :1], length, dt, vector), truth.shape[1] - 1, dt=dt)
    return np.stack([found[name].values.reshape(truth[:, :, 0].shape) for name in "uvw"[: truth.shape[2]]], 2)


def coefficient_error(found: Coefficients, truth: Coefficients) -> float:
    """The largest relative error in percent. It is infinite unless the terms are exactly the true ones."""
    if any(found.get(field, {}).keys() != terms.keys() for field, terms in truth.items()):
        return math.inf
    return 100 * max(abs(found[field][term] / c - 1) for field, terms in truth.items() for term, c in terms.items())


def coefficients(folder: Path, names: tuple[str, ...] = EQUATIONS) -> Measurements:
    def measure(name: str, noise: float, seed: int) -> dict[str, Any]:
        data = np.load(folder / f"{name}.npz")
        model, record = discovered(dataset(noisy(data["u"][[seed]], noise, seed), data["length"], data["dt"]), seed)
        rows = model.equation().table().groupby("field")
        found = {field: dict(zip(one["term"], one["coefficient"], strict=True)) for field, one in rows}
        return record | {"error": coefficient_error(found, json.loads(str(data["truth"])))}

    return ((key, functools.partial(measure, *key)) for key in itertools.product(names, (0, 1, 10), SEEDS))


def lift(folder: Path) -> Measurements:
    def measure(name: str, noise: float, seed: int) -> dict[str, Any]:
        data, truth = np.load(folder / f"lift-{name}.npz"), np.load(folder / f"lift-{name}-2d.npz")["u"]
        lines = noisy(data["u"][LINES * seed : LINES * (seed + 1)], noise, seed)
        model, record = discovered(dataset(lines, data["length"], data["dt"]), seed)

        def error(u: Any) -> float:
            return 100 * float(
                max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(u, truth[0, -1], strict=True))
            )

        last = forecast(model, truth, data["length"], float(data["dt"]))[0, -1]
        return record | {"error": error(last), "persistence": error(truth[0, 0])}

    return ((key, functools.partial(measure, *key)) for key in itertools.product(LIFTED, (0, 1, 5), SEEDS))


def taylor_green(folder: Path) -> Measurements:
    """The largest relative error of the kinetic energy until t = 10, in percent."""

    def measure(seed: int) -> dict[str, Any]:
        import prelowd_hpc as pl

        runs, truth = np.load(folder / "navier-stokes.npz"), np.load(folder / "taylor-green.npz")
        model, record = discovered(dataset(noisy(runs["u"], 1, seed), 2 * np.pi, runs["dt"], vector=True), seed)
        start = dataset(truth["u"][:, :1], 2 * np.pi, truth["dt"], vector=True)
        found = pl.rollout(model, start, truth["u"].shape[1] - 1, dt=float(truth["dt"]))
        energy = np.square(found.to_array().values.astype(float)).mean((-3, -2, -1)).sum(0).ravel()
        wanted = np.square(truth["u"][0].astype(float)).mean((2, 3, 4)).sum(1)
        errors = {"error": energy / wanted, "persistence": wanted[0] / wanted}
        return record | {key: 100 * float(abs(ratio - 1).max()) for key, ratio in errors.items()}

    return ((("taylor-green", 1, seed), functools.partial(measure, seed)) for seed in SEEDS)


def apebench(folder: Path) -> Measurements:
    """Its score: the geometric mean over 100 steps of the nRMSE, summed over the fields."""

    def score(u: Any, truth: Any) -> float:
        grid = tuple(range(3, truth.ndim))
        errors = np.sqrt(np.square(u - truth).mean(grid) / np.square(truth).mean(grid)).sum(2).mean(0)
        return float(np.exp(np.log(np.nan_to_num(errors[1:], nan=np.inf)).mean()))

    def measure(name: str, samples: int, seed: int) -> dict[str, Any]:
        def load(role: str, count: int | None = None) -> Any:
            return dataset(np.load(folder / "apebench" / name / f"{role}.npy")[:count], 1, 1, vector)

        vector, truth = name.startswith("burgers"), np.load(folder / "apebench" / name / "test.npy")
        model, record = (None, {}) if name == "kolmogorov" else discovered(load("lines"), seed)
        if samples:
            model, record = discovered(load("train", samples), seed, model=model)
        errors = {
            "error": score(forecast(model, truth, 1, 1, vector), truth),
            "persistence": score(truth[:, :1], truth),
        }
        return record | errors | {"test trajectories": len(truth)}

    samples = {"anisotropic": (0, 1), "kuramoto": (0, 1), "kolmogorov": (4,)}
    for seed, name in itertools.product(SEEDS, APEBENCH):
        for count in samples.get(name, (0,)) * (folder / "apebench" / name / "test.npy").exists():
            yield (f"{name}, {count} samples", 0, seed), functools.partial(measure, name, count, seed)


def pysindy(folder: Path) -> Measurements:
    """Its weak form, tuned with knowledge of the truth: each fit counts with its best test functions and sparsity."""
    import pysindy as ps

    def ours(name: str) -> str:
        """PySINDy's u^2_11 is (u^2)_xx."""
        base, _, order = name.partition("_")
        return f"{f'({base})' if '^' in base else base}_{'x' * len(order)}" if order else base

    def supports(columns: Any, target: Any) -> Iterator[Any]:
        """All that STLSQ reaches with any of 12 thresholds, and all on the path of SSR."""
        scaled, unit = columns / np.linalg.norm(columns, axis=0), target / np.linalg.norm(target)
        for threshold in np.geomspace(1e-3, 1, 12):
            yield np.flatnonzero(ps.STLSQ(threshold, alpha=1e-8).fit(scaled, unit).coef_)
        yield from map(np.flatnonzero, ps.SSR(alpha=1e-8, criteria="model_residual").fit(scaled, unit).history_)

    def measure(name: str, noise: float, seed: int) -> dict[str, Any]:
        data, started, errors = np.load(folder / f"{name}.npz"), time.process_time(), []
        u, truth = (
            noisy(data["u"][[seed]], noise, seed)[0].astype(float).transpose(2, 0, 1),
            json.loads(str(data["truth"])),
        )
        x, t = data["length"] * np.arange(len(u)) / len(u), data["dt"] * np.arange(u.shape[1])
        # A lone field's powers go in as fields, so that their derivatives are moved onto the test functions too.
        # PySINDy's own u u_x takes finite differences, and is 0.6% off on clean data.
        fields = list(truth) if len(truth) > 1 else ["u", "u^2", "u^3"]
        u = u if len(truth) > 1 else u ** np.arange(1, 4)
        for share_x, share_t in ((0.04, 0.1), (0.08, 0.15), (0.16, 0.25)):  # half widths, of the domain
            np.random.seed(seed)
            library = ps.WeakPDELibrary(
                ps.PolynomialLibrary(3 if len(truth) > 1 else 1, include_bias=False),
                derivative_order=4 if len(truth) == 1 else 2,
                spatiotemporal_grid=np.stack(np.meshgrid(x, t, indexing="ij"), -1),
                include_interaction=False,
                K=200,
                H_xt=[share_x * x[-1], share_t * t[-1]],
                p=8,
            )
            columns, targets = np.asarray(library.fit_transform([u])[0]), library.convert_u_dot_integral(u)
            names, worst = library.get_feature_names(fields), 0.0
            for (field, terms), target in zip(truth.items(), targets.T, strict=False):
                fits = [
                    dict(zip([ours(names[k]) for k in kept], np.linalg.lstsq(columns[:, kept], target)[0], strict=True))
                    for kept in supports(columns, target)
                    if len(kept) == len(terms)
                ]
                each = [coefficient_error({field: fit}, {field: terms}) for fit in fits]
                worst = max(worst, min(each, default=math.inf))
            errors.append(worst)
        return {"seconds": time.process_time() - started, "error": min(errors), "by width": errors}

    warnings.simplefilter("ignore")  # of thresholds that leave no term
    return ((key, functools.partial(measure, *key)) for key in itertools.product(EQUATIONS, (0, 1, 10), SEEDS))


SECTIONS: dict[str, Callable[[Path], Measurements]] = {
    "coefficients": coefficients,
    "further": functools.partial(coefficients, names=FURTHER),
    "aside": functools.partial(coefficients, names=KEPT_ASIDE),
    "lift": lift,
    "taylor-green": taylor_green,
    "apebench": apebench,
    "pysindy": pysindy,
}


def read(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def main(folder: Path, path: Path, sections: list[str]) -> None:
    keys = ("section", "problem", "noise", "seed")
    done = {tuple(record[key] for key in keys) for record in read(path)}
    for section in sections:
        for key, measure in SECTIONS[section](folder):
            if (section, *key) not in done:
                record: dict[str, Any] = dict(zip(keys, (section, *key), strict=True)) | measure()
                with path.open("a") as file:
                    print(json.dumps(record), file=file)
    groups: dict[tuple[Any, ...], list[dict[str, Any]]] = defaultdict(list)
    for record in read(path):
        groups[tuple(record[key] for key in keys[:3])].append(record)
    for (section, problem, noise), records in groups.items():
        errors, seconds = ([record[key] for record in records] for key in ("error", "seconds"))
        print(
            f"{section:<13}{problem:<26}{noise:>3}% of noise: median {statistics.median(errors):<9.2g}worst "
            f"{max(errors):<9.2g}of {len(errors)} seeds, {statistics.median(seconds):.1f} s"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
