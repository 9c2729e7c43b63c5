"""Averaging errors over cross-validation folds and seeds, and comparing them with persistence and with C0.

A *case* is one dataset at one point of the sweep, and `case_keys` are the columns that identify it. A *cell* is one
configuration, sample size and rollout length of a case. C0 is the configuration that trains from scratch.

A *long* frame has a row for each `split` (validation or test) and `channel` (a field, or `ALL_FIELDS`). Errors are in
percent, and infinite where they overflowed. `model_score` and `persistence_score` are the two errors that decide
whether the model beats persistence: see `reading.field_means`.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from prelowd_hpc.plugins.method import baseline
from prelowd_hpc.report.reading import ALL_FIELDS, TEST, VALIDATION

CELL_KEYS = ["config", "samples", "rollout"]
SERIES_KEYS = ["split", "channel"]
WORST_FIELD_COLUMNS = ["worst_channel", "worst_channel_percent", "worst_channel_no_change_percent"]

_EXACT = 1e-6  # what rounding to float32 leaves of a relative error of zero
_ERRORS = ["error_percent", "std_percent", "min_percent", "max_percent"]
_MEANS = {
    name: (name, "mean")
    for name in ("error_percent", "no_change_percent", "model_score", "persistence_score", "useful_steps")
}
_AGGREGATES = _MEANS | {"diverged": ("diverged", "any"), "epochs": ("epochs", "min")}


def mean_over_folds(scores: pd.DataFrame, coordinates: pd.DataFrame, case_keys: list[str]) -> pd.DataFrame:
    """Average over the folds of leave-one-out cross-validation. A run without folds stays as it is.

    Args:
        scores: A long frame with rows for each finished run and rollout length.
        coordinates: A row for each planned run, which gives the number of folds.
        case_keys: The columns that identify a case.

    Returns:
        A long frame with rows for each cell and seed. A seed with an unfinished fold is left out.
    """
    run = [*case_keys, "config", "samples", "seed"]
    seeds = scores.groupby([*run, "rollout", *SERIES_KEYS], sort=False).agg(**_AGGREGATES, folds=("diverged", "size"))
    return seeds.reset_index().merge(coordinates.groupby(run).size().rename("folds").reset_index(), on=[*run, "folds"])


def mean_over_seeds(seeds: pd.DataFrame, planned: pd.DataFrame, case_keys: list[str]) -> pd.DataFrame:
    """Average each cell over its seeds, and compare it with persistence and with C0.

    Args:
        seeds: The result of `mean_over_folds`.
        planned: A long frame of the cells to return, finished or not.
        case_keys: The columns in which a cell and its C0 must agree, besides sample size and rollout length.

    Returns:
        `planned` with the mean errors, their standard deviation and range, and the number of `seeds`.
            `change_vs_c0_percent` is 100 (error / C0's error - 1), over the seeds that both have. A cell is `marked` if
            it exploded or does not beat persistence. `shown_change` is the change, or NaN if either cell is marked.
    """
    keys, is_baseline = [*case_keys, *CELL_KEYS, *SERIES_KEYS], seeds["config"] == baseline().name
    pairing = [*case_keys, "samples", "rollout", *SERIES_KEYS]
    scratch = seeds.loc[is_baseline, [*pairing, "seed", "error_percent"]].rename(
        columns={"error_percent": "baseline_error"}
    )
    seeds = seeds.merge(scratch, on=[*pairing, "seed"], how="left")
    seeds["paired_error"] = seeds["error_percent"].where(seeds["baseline_error"].notna())
    spread = {f"{name}_percent": ("error_percent", name) for name in ("std", "min", "max")}
    sums = {
        "seeds": ("seed", "size"),
        "paired_error": ("paired_error", "sum"),
        "baseline_error": ("baseline_error", "sum"),
    }
    means = seeds.groupby(keys, sort=False).agg(**_AGGREGATES, **spread, **sums).reset_index()
    cells = planned.merge(means, on=keys, how="left")
    cells["seeds"] = cells["seeds"].fillna(0).astype(int)
    cells["diverged"] = cells["diverged"].eq(True)
    cells = compare_with_persistence(cells, [*case_keys, *CELL_KEYS])

    is_baseline = cells["config"] == baseline().name
    comparable = (
        ~is_baseline & np.isfinite(cells["paired_error"] + cells["baseline_error"]) & (cells["baseline_error"] > 0)
    )
    cells["change_vs_c0_percent"] = (100 * (cells["paired_error"] / cells["baseline_error"] - 1)).where(comparable)
    cells["marked"] = (cells["seeds"] > 0) & (cells["diverged"] | ~cells["beats_no_change"])
    cells = cells.merge(cells.loc[is_baseline, [*pairing, "marked"]], on=pairing, how="left", suffixes=("", "_c0"))
    # A change against a broken baseline, or of a broken model, says nothing about transfer.
    cells["shown_change"] = cells["change_vs_c0_percent"].mask(cells["marked"] | cells["marked_c0"].eq(True))
    return cells


def compare_with_persistence(long: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Add the column `beats_no_change` to a long frame: whether the error is below that of persistence.

    A field that never changes passes if it is predicted exactly. The `ALL_FIELDS` row passes only if every field with
    the same `keys` and split does too.
    """
    is_field = long["channel"] != ALL_FIELDS
    stays_exact = (long["persistence_score"] <= _EXACT) & (long["model_score"] <= _EXACT)
    beats = (long["model_score"] < long["persistence_score"]) | (
        is_field & (stays_exact | long["persistence_score"].isna())
    )
    all_beat = beats.groupby([long[key] for key in (*keys, "split")], sort=False).transform("all")
    return long.assign(beats_no_change=beats.where(is_field, all_beat).astype(bool))


def to_wide(
    long: pd.DataFrame, keys: list[str], only_channel: Mapping[str, str], test_columns: list[str]
) -> pd.DataFrame:
    """Turn a long frame into one row for each value of `keys`, as in results.csv and summary.csv.

    Args:
        long: A long frame with `beats_no_change`.
        keys: The columns that identify a row of the result.
        only_channel: The field's name, for each dataset that has a single field.
        test_columns: The columns to add for the test set, with the prefix `test_`.

    Returns:
        The validation errors of all fields together, with the name and errors of the worst field. An error that
            overflowed is NaN.
    """
    is_field, columns = long["channel"] != ALL_FIELDS, ["channel", "error_percent", "no_change_percent"]
    fields = long[is_field].dropna(subset="error_percent").sort_values("error_percent", ascending=False, kind="stable")
    worst = fields.drop_duplicates([*keys, "split"])[[*keys, "split", *columns]]
    overall = long[~is_field].merge(
        worst.rename(columns=dict(zip(columns, WORST_FIELD_COLUMNS, strict=True))), how="left"
    )
    overall["channel"] = overall["dataset"].map(only_channel).astype(object)
    is_single = overall["channel"].notna() & overall["error_percent"].notna()
    overall["worst_channel"] = overall["worst_channel"].astype(object)
    for name, source in zip(WORST_FIELD_COLUMNS, columns, strict=True):
        overall[name] = overall[name].mask(is_single, overall[source])
    overall["beats_no_change"] = overall["beats_no_change"].astype("boolean").where(overall["error_percent"].notna())
    overall.loc[np.isinf(overall["error_percent"]), overall.columns.intersection(_ERRORS)] = np.nan
    overall["worst_channel_percent"] = overall["worst_channel_percent"].replace(np.inf, np.nan)

    test = overall[overall["split"] == TEST].astype({"diverged": "boolean"})[[*keys, *test_columns]]
    test = test.rename(columns={name: f"test_{name}" for name in test_columns})
    return overall[overall["split"] == VALIDATION].merge(test, on=keys, how="left")


def rank_cells(cells: pd.DataFrame, case_keys: list[str]) -> pd.DataFrame:
    """Sort the finished cells by their validation error, best first.

    Cells with all their seeds come first, then those that exploded at no rollout length, then the lowest error of the
    worst field.

    Returns:
        The `ALL_FIELDS` rows, with those three criteria as the columns `short`, `exploded` and `worst`.
    """
    keys = [*case_keys, *CELL_KEYS]
    cells = cells[(cells["split"] == VALIDATION) & (cells["seeds"] > 0)]
    cells = cells.assign(
        short=cells["seeds"] < cells["planned_seeds"],
        exploded=cells.groupby([*case_keys, "config", "samples"])["diverged"].transform("any"),
        worst=cells.groupby(keys)["error_percent"].transform("max"),
    )
    return cells[cells["channel"] == ALL_FIELDS].sort_values(["short", "exploded", "worst"], kind="stable")
