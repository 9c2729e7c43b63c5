"""Write APEBench's test sets, and lines from its solvers, as the files that the apebench-* studies read.

    python -m venv ~/apebench-env && ~/apebench-env/bin/pip install apebench==0.1.1
    ~/apebench-env/bin/python scripts/apebench_data.py write apebench [SCENARIO ...]
    ~/apebench-env/bin/python scripts/apebench_data.py score FORECAST.npy TRUTH.npy

It needs JAX and not this package. Each scenario gets a folder of these, as (trajectories, snapshots, channels, *grid):

    test.npy         APEBench's own test set, up to the last step that its score counts
    train.npy        the first of its training trajectories, run for as long, so for twice its 50 steps
    validation.npy   further trajectories, from a seed of their own
    lines.npy        runs of the same stepper on fields that vary along the first axis alone

To solve less, set any of these in the environment: TEST_TRAJECTORIES=3 for the first three of each test set,
LINE_COUNT=32 for that many lines, and ROLES=lines,test for those files alone.
`score` prints the score of a forecast as APEBench's own code computes it.
"""

import copy
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import apebench
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from exponax import build_ic_set, repeat, rollout
from numpy.typing import NDArray

Values = NDArray[np.float32]

PLANE, CUBE = {"num_spatial_dims": 2}, {"num_spatial_dims": 3, "num_points": 32, "num_test_samples": 10}
SCENARIOS = {
    "burgers-3d": ("diff_burgers", CUBE),
    "burgers-2d": ("diff_burgers", PLANE),
    "gray-scott-3d": ("phy_gs_type", CUBE),
    "gray-scott-2d": ("phy_gs_type", PLANE),
    "anisotropic": ("phy_aniso_diff", PLANE),
    "kuramoto": ("diff_ks", PLANE),
    "kolmogorov": ("phy_kolm_flow", PLANE),
}
TURNED = ("kolmogorov",)  # its force varies along the second axis, so only lines along that one stay lines
SCORED_STEPS, TRAINING, VALIDATION, LINES = 100, 4, 2, int(os.getenv("LINE_COUNT", 256))
VALIDATION_SEED, LINES_SEED = 1, 2  # APEBench trains on seed 0 and tests on 773


def starts(scenario: Any, count: int, seed: int, kept: int | None = None) -> Any:
    """The first `kept` of APEBench's `count` fields, after its warm-up."""
    fields = build_ic_set(
        scenario.get_ic_generator(), num_points=scenario.num_points, num_samples=count, key=jax.random.PRNGKey(seed)
    )
    return jax.lax.map(repeat(scenario.get_ref_stepper(), scenario.num_warmup_steps), fields[:kept])


def solved(stepper: Any, fields: Any, steps: int) -> Values:
    return np.asarray(jax.lax.map(rollout(stepper, steps, include_init=True), fields))


def lines(name: str, scenario: Any) -> Values:
    """Each starts as a line cut from one of some further fields, more often where these vary more."""
    count, many, steps = (32, 1, 10) if name in TURNED else (LINES, 16, scenario.train_temporal_horizon)
    fields, dims = np.asarray(starts(scenario, many, LINES_SEED)), scenario.num_spatial_dims
    axis = 2 if name in TURNED else 1  # of a snapshot
    every = np.moveaxis(fields, (1, axis + 1), (-2, -1)).reshape(-1, *fields.shape[1:3])
    spread = every.std(2).sum(1).astype(float)
    cut = every[np.random.default_rng(LINES_SEED).choice(len(every), count, replace=False, p=spread / spread.sum())]
    run = rollout(scenario.get_ref_stepper(), steps, include_init=True)

    def on_whole_grid(line: Any) -> Any:
        field = jnp.broadcast_to(line.reshape(*line.shape, *[1] * (dims - 1)), fields.shape[1:])
        return jnp.swapaxes(run(jnp.swapaxes(field, 1, axis)), 2, axis + 1)[(..., *[0] * (dims - 1))]

    if not name.startswith("gray-scott"):
        return np.asarray(jax.lax.map(on_whole_grid, jnp.asarray(cut)))
    # The same stepper in 1D, which the scenario does not offer, is thousands of times cheaper.
    flat = copy.copy(scenario)
    object.__setattr__(flat, "num_spatial_dims", 1)
    found = solved(flat.get_ref_stepper(), jnp.asarray(cut), steps)
    np.testing.assert_allclose(found[0, :10], on_whole_grid(cut[0])[:10], atol=1e-3)
    return found


def trajectories(name: str, scenario: Any, role: str) -> Values:
    count, seed, kept = {
        "train": (scenario.num_train_samples, scenario.train_seed, TRAINING),
        "validation": (VALIDATION, VALIDATION_SEED, None),
        "test": (scenario.num_test_samples, scenario.test_seed, int(os.getenv("TEST_TRAJECTORIES", 0)) or None),
    }[role]
    found = solved(scenario.get_ref_stepper(), starts(scenario, count, seed, kept), SCORED_STEPS)
    return found.swapaxes(-1, -2) if name in TURNED else found


def write(folder: str, *names: str) -> None:
    """Skips the files that are there."""
    for role in os.getenv("ROLES", "lines,train,validation,test").split(","):
        for name in names or SCENARIOS:
            if (path := Path(folder, name, f"{role}.npy")).exists():
                continue
            key, settings = SCENARIOS[name]
            scenario, started = apebench.scenarios.scenario_dict[key](**settings), time.process_time()
            values = lines(name, scenario) if role == "lines" else trajectories(name, scenario, role)
            path.parent.mkdir(parents=True, exist_ok=True)
            np.save(partial := path.with_suffix(".partial.npy"), np.ascontiguousarray(values))
            partial.rename(path)
            print(f"{path}: {values.shape}, {time.process_time() - started:.0f} s of processor time")


def score(forecast: str, truth: str) -> None:
    metric = apebench.components.metric_dict["mean_nRMSE"]("mean_nRMSE")
    ours, theirs = (np.load(path, mmap_mode="r") for path in (forecast, truth))
    rows = [(0, step, float(metric(ours[:, step], theirs[:, step]))) for step in range(1, ours.shape[1])]
    table = pd.DataFrame(rows, columns=["seed", "time_step", "mean_nRMSE"])
    print(apebench.aggregate_gmean(table, grouping_cols=["seed"])["gmean_mean_nRMSE"].item())


if __name__ == "__main__":
    commands: dict[str, Callable[..., None]] = {"write": write, "score": score}
    commands[sys.argv[1]](*sys.argv[2:])
