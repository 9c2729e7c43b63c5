"""From scores to means over folds and seeds, and from a row per field to columns beside the whole.

A long frame has a row for each `split` and `channel`; that of all the channels together has the channel WHOLE. Errors
are in percent, and infinite where they overflowed. `ours` and `still` are the pair that decides whether the model
beats no change: see `entries.by_field`.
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
_MEANS = {name: (name, "mean") for name in ("error_percent", "no_change_percent", "ours", "still", "useful_steps")}
_AGGREGATES = _MEANS | {"diverged": ("diverged", "any"), "epochs": ("epochs", "min")}


def mean_over_folds(scores: pd.DataFrame, places: pd.DataFrame, case: list[str]) -> pd.DataFrame:
    """Means over the folds of leave-one-out, for the seeds that have them all."""
    run = [*case, "config", "samples", "seed"]
    seeds = scores.groupby([*run, "rollout", *SERIES_KEYS], sort=False).agg(**_AGGREGATES, folds=("diverged", "size"))
    return seeds.reset_index().merge(places.groupby(run).size().rename("folds").reset_index(), on=[*run, "folds"])


def mean_over_seeds(seeds: pd.DataFrame, planned: pd.DataFrame, case: list[str]) -> pd.DataFrame:
    """The rows of `planned` with their means. The change against C0 compares the same seeds only."""
    keys, is_baseline = [*case, *CELL_KEYS, *SERIES_KEYS], seeds["config"] == baseline().name
    pairing = [*case, "samples", "rollout", *SERIES_KEYS]
    scratch = seeds.loc[is_baseline, [*pairing, "seed", "error_percent"]].rename(
        columns={"error_percent": "of_baseline"}
    )
    seeds = seeds.merge(scratch, on=[*pairing, "seed"], how="left")
    seeds["paired"] = seeds["error_percent"].where(seeds["of_baseline"].notna())
    spread = {f"{name}_percent": ("error_percent", name) for name in ("std", "min", "max")}
    sums = {"seeds": ("seed", "size"), "paired": ("paired", "sum"), "of_baseline": ("of_baseline", "sum")}
    means = seeds.groupby(keys, sort=False).agg(**_AGGREGATES, **spread, **sums).reset_index()
    cells = planned.merge(means, on=keys, how="left")
    cells["seeds"] = cells["seeds"].fillna(0).astype(int)
    cells["diverged"] = cells["diverged"].eq(True)
    cells = compare_with_persistence(cells, [*case, *CELL_KEYS])

    is_baseline = cells["config"] == baseline().name
    comparable = ~is_baseline & np.isfinite(cells["paired"] + cells["of_baseline"]) & (cells["of_baseline"] > 0)
    cells["change_vs_c0_percent"] = (100 * (cells["paired"] / cells["of_baseline"] - 1)).where(comparable)
    cells["marked"] = (cells["seeds"] > 0) & (cells["diverged"] | ~cells["beats_no_change"])
    cells = cells.merge(cells.loc[is_baseline, [*pairing, "marked"]], on=pairing, how="left", suffixes=("", "_c0"))
    # A change against a broken baseline, or of a broken model, says nothing about transfer.
    cells["shown_change"] = cells["change_vs_c0_percent"].mask(cells["marked"] | cells["marked_c0"].eq(True))
    return cells


def compare_with_persistence(long: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """With `beats_no_change`, which the whole has only if every field has it too."""
    is_field = long["channel"] != ALL_FIELDS
    stays_exact = (long["still"] <= _EXACT) & (long["ours"] <= _EXACT)
    own = (long["ours"] < long["still"]) | (is_field & (stays_exact | long["still"].isna()))
    every = own.groupby([long[key] for key in (*keys, "split")], sort=False).transform("all")
    return long.assign(beats_no_change=own.where(is_field, every).astype(bool))


def to_wide(long: pd.DataFrame, keys: list[str], only_channel: Mapping[str, str], of_test: list[str]) -> pd.DataFrame:
    """The rows of the whole on the validation set, with the worst field and the test set's columns `of_test`.

    `only_channel` names that of each dataset which has just one. An overflow leaves its errors empty.
    """
    is_field, own = long["channel"] != ALL_FIELDS, ["channel", "error_percent", "no_change_percent"]
    fields = long[is_field].dropna(subset="error_percent").sort_values("error_percent", ascending=False, kind="stable")
    worst = fields.drop_duplicates([*keys, "split"])[[*keys, "split", *own]]
    whole = long[~is_field].merge(worst.rename(columns=dict(zip(own, WORST_FIELD_COLUMNS, strict=True))), how="left")
    whole["channel"] = whole["dataset"].map(only_channel).astype(object)
    is_single = whole["channel"].notna() & whole["error_percent"].notna()
    whole["worst_channel"] = whole["worst_channel"].astype(object)
    for name, source in zip(WORST_FIELD_COLUMNS, own, strict=True):
        whole[name] = whole[name].mask(is_single, whole[source])
    whole["beats_no_change"] = whole["beats_no_change"].astype("boolean").where(whole["error_percent"].notna())
    whole.loc[np.isinf(whole["error_percent"]), whole.columns.intersection(_ERRORS)] = np.nan
    whole["worst_channel_percent"] = whole["worst_channel_percent"].replace(np.inf, np.nan)

    test = whole[whole["split"] == TEST].astype({"diverged": "boolean"})[[*keys, *of_test]]
    test = test.rename(columns={name: f"test_{name}" for name in of_test})
    return whole[whole["split"] == VALIDATION].merge(test, on=keys, how="left")


def rank_cells(cells: pd.DataFrame, case: list[str]) -> pd.DataFrame:
    """The finished cells of the whole on the validation set, best first, with the `worst` of their fields' errors.

    Those with all their seeds lead, then those that exploded at no rollout length, then the lowest `worst`.
    """
    keys = [*case, *CELL_KEYS]
    cells = cells[(cells["split"] == VALIDATION) & (cells["seeds"] > 0)]
    cells = cells.assign(
        short=cells["seeds"] < cells["planned_seeds"],
        exploded=cells.groupby([*case, "config", "samples"])["diverged"].transform("any"),
        worst=cells.groupby(keys)["error_percent"].transform("max"),
    )
    return cells[cells["channel"] == ALL_FIELDS].sort_values(["short", "exploded", "worst"], kind="stable")
