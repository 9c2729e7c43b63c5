"""Which run is best. Only the validation set is asked."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import pandas as pd

from prelowd_hpc.errors import InputError, counted
from prelowd_hpc.report.aggregation import compare_with_persistence
from prelowd_hpc.report.reading import (
    ALL_FIELDS,
    NRMSE,
    TEST,
    VALIDATION,
    StoredErrors,
    all_fields_curve,
    error_curves,
    metric_names,
)
from prelowd_hpc.report.results import Results
from prelowd_hpc.report.tables import percent, sweep_labels
from prelowd_hpc.settings.validation import did_you_mean

_SCORE_AGAIN = "List evaluation.metrics and run the study again: that scores them without training."


@dataclass(frozen=True)
class Criterion:
    """Without a horizon it is about the next step, from every snapshot."""

    metric: str | None = None
    horizon: int | None = None
    channel: str | None = None


class Ranking:
    """Of the runs with these ids, which are of one dataset, and of which at least one has finished.

    Under leave-one-out each run has another validation trajectory, so the mean over a run's folds ranks first.
    """

    def __init__(self, results: Results, ids: Collection[str], criterion: Criterion) -> None:
        self.results, self.criterion, self.rollout = results, criterion, results.rollouts[-1]
        self.metric = criterion.metric or NRMSE
        scores = results.scores[results.scores["id"].isin(ids)]
        if len(datasets := scores["dataset"].unique()) > 1:
            raise InputError(f"There are several datasets. Choose one with --only dataset=NAME: {', '.join(datasets)}.")
        self.channels = results.channels[datasets[0]]
        self.scores = compare_with_persistence(scores, ["place", "rollout"])
        runs = results.places.loc[scores["place"].unique()].drop_duplicates("id")
        length = self.rollout if criterion.horizon else 1
        found = {place: results.entry(results.workspace.runs[place], length) for place in runs.index}
        entries = {place: entry for place, entry in found.items() if entry}
        self._check(list(entries.values()))
        # Runs are compared on one footing: if any lacks its fields' errors, all go by the error of the whole.
        has_fields = all(metric_names(entry, self.channels) for entry in entries.values())
        self.by_whole = criterion.metric is None and criterion.channel is None and not has_fields
        self.is_pooled = any(
            ALL_FIELDS in error_curves(entry, self.channels, self.metric) for entry in entries.values()
        )
        if self.is_pooled and criterion.channel:
            raise InputError(f"{self.metric} has one value for all the channels together. Leave out --channel.")
        runs["value"] = pd.Series({place: self._value(entry) for place, entry in entries.items()}, dtype=float)
        self.left_out = int(runs["value"].isna().sum())
        self.runs = self._sorted(runs.dropna(subset="value"))
        if self.runs.empty:
            raise InputError(
                f"No run has a finite {self._basis()}: it overflowed, or is undefined as for a field that is zero. "
                "Try another --metric, --channel or --horizon."
            )
        self.winner: Any = self.runs.iloc[0]

    def _check(self, entries: list[StoredErrors]) -> None:
        metric, horizon, channel = self.criterion.metric, self.criterion.horizon, self.criterion.channel
        if horizon and horizon > self.rollout:
            raise InputError(
                f"--horizon is {horizon}, but the study scored rollouts of {counted(self.rollout, 'step')}. "
                "Lower it, or raise evaluation.rollout and run the study again."
            )
        if not entries:
            raise InputError(f"No run is scored over {counted(self.rollout, 'step')} yet. Run the study again.")
        if channel is not None and channel not in self.channels:
            raise InputError(
                f"--channel is {channel!r}, which is not predicted. {did_you_mean(channel, self.channels)}"
            )
        stored = list(dict.fromkeys(name for entry in entries for name in metric_names(entry, self.channels)))
        if not stored and (metric or channel):
            raise InputError(f"These runs have no errors by metric or channel. {_SCORE_AGAIN}")
        if metric is not None and metric not in stored:
            raise InputError(
                f"--metric is {metric!r}, which these runs do not have. {did_you_mean(metric, stored)} "
                "To add one, list it "
                "in evaluation.metrics and run the study again: that trains nothing."
            )

    def _value(self, entry: StoredErrors) -> float:
        """As a fraction; NaN if the run lacks it."""
        horizon, channel = self.criterion.horizon, self.criterion.channel
        if self.by_whole or (len(self.channels) == 1 and self.metric == NRMSE):
            if horizon:
                return all_fields_curve(entry).mean(horizon)[0]
            return math.inf if entry["error_percent"] is None else entry["error_percent"] / 100
        found = error_curves(entry, self.channels, self.metric)
        values = [curve.mean(horizon)[0] for name, curve in found.items() if channel in (None, name)]
        return max((value for value in values if not math.isnan(value)), default=math.nan)

    def _sorted(self, runs: pd.DataFrame) -> pd.DataFrame:
        rollouts = self.scores[(self.scores["split"] == VALIDATION) & (self.scores["rollout"] == self.rollout)]
        error, place = rollouts["error_percent"], rollouts["place"]
        lost = rollouts["diverged"] | ((error > 100) & (error > rollouts["no_change_percent"]))
        lost &= self.criterion == Criterion()
        runs = runs.assign(lost=runs.index.isin(place[lost]), rollout_error=error.groupby(place).max())
        folds = runs.groupby([*self.results.case, "config", "samples", "seed"])
        runs = runs.assign(
            mean=folds["value"].transform("mean"),
            fewer_folds=-folds["value"].transform("size"),
            lost=folds["lost"].transform("any"),
        )
        runs["lost_by"] = folds["rollout_error"].transform("mean").where(runs["lost"], 0)
        order = ["lost", "fewer_folds", "lost_by", "mean", "value"]
        return runs[runs["mean"] < math.inf].sort_values(order, kind="stable")

    def _basis(self) -> str:
        metric, horizon, channel = self.criterion.metric, self.criterion.horizon, self.criterion.channel
        name = metric or "error"
        basis = f"next-step {name}" if horizon is None else f"mean {name} over steps 1 to {horizon}"
        if channel is not None:
            return f"{basis} of {channel}"
        if len(self.channels) == 1:
            return basis
        return f"{basis} of {'all fields together' if self.by_whole or self.is_pooled else 'the worst field'}"

    def _rows(self, split: str) -> pd.DataFrame:
        return self.scores[(self.scores["place"] == self.winner.name) & (self.scores["split"] == split)]

    def account(self) -> list[str]:
        """What won, by what, and how it does over a rollout and on the test set."""
        winner, swept = self.winner, self.results.case[1:]
        who = [f"{winner['config']} with {counted(winner['samples'], 'sample')}", f"seed {winner['seed']}"]
        who += sweep_labels(swept, winner[swept])
        value = f"{winner['mean']:.4g}" if self.criterion.metric else _in_full(100 * winner["mean"])
        rank, behind = f"the lowest of {len(self.runs)}", int(self.runs["lost"].sum())
        if winner["lost"]:
            rank = f"and the lowest rollout error of {len(self.runs)}, which all exploded or went above 100%"
        elif behind:
            rank = f"the lowest of {len(self.runs) - behind}, ahead of {behind} that exploded or went above 100%"
        lines = [f"{', '.join(who)}: {value} {self._basis()}, {rank}."]
        for split in (VALIDATION, TEST):
            for length, rows in self._rows(split).groupby("rollout"):
                if split == TEST or length == self.rollout:
                    errors = ", ".join(
                        f"{row.channel}{' ' if row.channel else ''}{_in_full(row.error_percent)} "
                        f"(no change {_in_full(row.no_change_percent)})"
                        for row in list[Any](rows.itertuples())
                    )
                    lines.append(f"{split.capitalize()} error, rollout {length}: {errors}.")
        way_out = ": test it on other data" if self._rows(TEST).empty else "; the test set had no part in the choice"
        return [*lines, f"It was chosen on the validation data, so its errors there are optimistic{way_out}."]

    def warnings(self) -> list[str]:
        notes = []
        for split in (VALIDATION, TEST):
            rows = self._rows(split)
            if rows["diverged"].any():
                step = "" if pd.isna(first := rows["exploded_at"].min()) else f" at step {first:.0f}"
                notes.append(f"Its rollout exploded{step} on the {split} set. Do not trust it over many steps.")
            if not (failed := rows[~rows["beats_no_change"]]).empty:
                fields = ", ".join(name for name in failed["channel"].unique() if name != ALL_FIELDS)
                lengths = " and ".join(map(str, sorted(set(failed["rollout"]))))
                notes.append(
                    f"It does not beat no change{fields and f' in {fields}'} ({split} set, rollout {lengths})."
                )
        if self.by_whole:
            notes.append(f"Some runs have no errors by field, so a bad field may be hidden. {_SCORE_AGAIN}")
        if self.left_out:
            notes.append(f"Left out for lack of a {self._basis()}: {counted(self.left_out, 'run')}. {_SCORE_AGAIN}")
        return notes


def _in_full(value: float) -> str:
    """A percentage that tells errors above 100 apart, as tables do not."""
    if not math.isfinite(value):
        return "undefined" if math.isnan(value) else "infinite"
    return f"{percent(value)}%" if value <= 100 else f"{value:,.0f}%" if value < 1e6 else f"{value:.2g}%"
