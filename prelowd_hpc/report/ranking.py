"""Model selection for `prelowd best`. The ranking uses the validation set alone."""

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
)
from prelowd_hpc.report.results import Results
from prelowd_hpc.report.tables import percent, sweep_labels
from prelowd_hpc.settings.validation import did_you_mean

_SCORE_AGAIN = "List evaluation.metrics and run the study again: that scores them without training."


@dataclass(frozen=True)
class Criterion:
    """The error by which runs are ranked. Lower is better.

    Attributes:
        metric: The name of a stored metric. By default the relative L2 error.
        horizon: Average over steps 1 to `horizon` of the rollout. By default the next-step error, over all snapshots.
        channel: The field whose error counts. By default each run's worst field.
    """

    metric: str | None = None
    horizon: int | None = None
    channel: str | None = None


class Ranking:
    """The finished runs of one dataset, sorted by a criterion.

    With the default criterion, unstable runs come last: those whose rollout exploded, or has an error above both 100%
    and that of persistence. Under leave-one-out each fold has another validation trajectory, so runs are ranked by the
    mean over their folds first.

    Args:
        results: The study's results.
        ids: The ids of the competing runs, at least one of which has finished.
        criterion: The error to rank by.

    Attributes:
        runs: Rows of `Results.coordinates`, best first, with the criterion's `value` and its `mean` over folds.
        winner: The first of those rows.

    Raises:
        InputError: The runs are of several datasets, or none has a finite value of the criterion.
    """

    def __init__(self, results: Results, ids: Collection[str], criterion: Criterion) -> None:
        self.results, self.criterion, self.rollout = results, criterion, results.rollouts[-1]
        self.metric = criterion.metric or NRMSE
        scores = results.scores[results.scores["id"].isin(ids)]
        if len(datasets := scores["dataset"].unique()) > 1:
            raise InputError(f"There are several datasets. Choose one with --only dataset=NAME: {', '.join(datasets)}.")
        self.channels = results.channels[datasets[0]]
        self.scores = compare_with_persistence(scores, ["run_index", "rollout"])
        runs = results.coordinates.loc[scores["run_index"].unique()].drop_duplicates("id")
        length = self.rollout if criterion.horizon else 1
        found = {run_index: results.errors_of(results.workspace.runs[run_index], length) for run_index in runs.index}
        entries = {run_index: entry for run_index, entry in found.items() if entry}
        self._check(list(entries.values()))
        # If any run lacks errors by field, all are ranked by the error of all fields together.
        has_fields = all(entry["metrics"] for entry in entries.values())
        self.uses_all_fields = criterion.metric is None and criterion.channel is None and not has_fields
        self.is_pooled = any(
            ALL_FIELDS in error_curves(entry, self.channels, self.metric) for entry in entries.values()
        )
        if self.is_pooled and criterion.channel:
            raise InputError(f"{self.metric} has one value for all the channels together. Leave out --channel.")
        runs["value"] = pd.Series({run_index: self._value(entry) for run_index, entry in entries.items()}, dtype=float)
        self.left_out = int(runs["value"].isna().sum())
        self.runs = self._sorted(runs.dropna(subset="value"))
        if self.runs.empty:
            raise InputError(
                f"No run has a finite {self._criterion_text()}: it overflowed, or is undefined as for a field that "
                "is zero. Try another --metric, --channel or --horizon."
            )
        self.winner: Any = self.runs.iloc[0]

    def _check(self, entries: list[StoredErrors]) -> None:
        """Refuse a criterion that the stored errors cannot answer."""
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
        stored = list(dict.fromkeys(name for entry in entries for name in entry["metrics"]))
        if not stored and (metric or channel):
            raise InputError(f"These runs have no errors by metric or channel. {_SCORE_AGAIN}")
        if metric is not None and metric not in stored:
            raise InputError(
                f"--metric is {metric!r}, which these runs do not have. {did_you_mean(metric, stored)} "
                "To add one, list it in evaluation.metrics and run the study again: that trains nothing."
            )

    def _value(self, entry: StoredErrors) -> float:
        """Evaluate the criterion on one run's errors. A relative error is a fraction, and a missing one NaN."""
        horizon, channel = self.criterion.horizon, self.criterion.channel
        if self.uses_all_fields or (len(self.channels) == 1 and self.metric == NRMSE):
            if horizon:
                return all_fields_curve(entry).mean(horizon)[0]
            return math.inf if entry["error_percent"] is None else entry["error_percent"] / 100
        found = error_curves(entry, self.channels, self.metric)
        values = [curve.mean(horizon)[0] for name, curve in found.items() if channel in (None, name)]
        return max((value for value in values if not math.isnan(value)), default=math.nan)

    def _sorted(self, runs: pd.DataFrame) -> pd.DataFrame:
        rollouts = self.scores[(self.scores["split"] == VALIDATION) & (self.scores["rollout"] == self.rollout)]
        error, run_index = rollouts["error_percent"], rollouts["run_index"]
        unstable = rollouts["diverged"] | ((error > 100) & (error > rollouts["no_change_percent"]))
        unstable &= self.criterion == Criterion()
        runs = runs.assign(unstable=runs.index.isin(run_index[unstable]), rollout_error=error.groupby(run_index).max())
        folds = runs.groupby([*self.results.case_keys, "config", "samples", "seed"])
        runs = runs.assign(
            mean=folds["value"].transform("mean"),
            fewer_folds=-folds["value"].transform("size"),
            unstable=folds["unstable"].transform("any"),
        )
        runs["unstable_error"] = folds["rollout_error"].transform("mean").where(runs["unstable"], 0)
        order = ["unstable", "fewer_folds", "unstable_error", "mean", "value"]
        return runs[runs["mean"] < math.inf].sort_values(order, kind="stable")

    def _criterion_text(self) -> str:
        """Describe the criterion, as in "next-step error of the worst field"."""
        metric, horizon, channel = self.criterion.metric, self.criterion.horizon, self.criterion.channel
        name = metric or "error"
        basis = f"next-step {name}" if horizon is None else f"mean {name} over steps 1 to {horizon}"
        if channel is not None:
            return f"{basis} of {channel}"
        if len(self.channels) == 1:
            return basis
        return f"{basis} of {'all fields together' if self.uses_all_fields or self.is_pooled else 'the worst field'}"

    def _rows(self, split: str) -> pd.DataFrame:
        """Select the winner's scores on one split."""
        return self.scores[(self.scores["run_index"] == self.winner.name) & (self.scores["split"] == split)]

    def explain(self) -> list[str]:
        """Say which run won and by which error, and give its errors over a rollout and on the test set."""
        winner, swept = self.winner, self.results.case_keys[1:]
        trained = f"with {counted(winner['samples'], 'sample')}" if winner["samples"] else "(zero-shot)"
        who = [f"{winner['config']} {trained}", f"seed {winner['seed']}"]
        who += sweep_labels(swept, winner[swept])
        value = f"{winner['mean']:.4g}" if self.criterion.metric else _uncapped_percent(100 * winner["mean"])
        rank, behind = f"the lowest of {len(self.runs)}", int(self.runs["unstable"].sum())
        if winner["unstable"]:
            rank = f"and the lowest rollout error of {len(self.runs)}, which all exploded or went above 100%"
        elif behind:
            rank = f"the lowest of {len(self.runs) - behind}, ahead of {behind} that exploded or went above 100%"
        lines = [f"{', '.join(who)}: {value} {self._criterion_text()}, {rank}."]
        for split in (VALIDATION, TEST):
            for length, rows in self._rows(split).groupby("rollout"):
                if split == TEST or length == self.rollout:
                    errors = ", ".join(
                        f"{row.channel}{' ' if row.channel else ''}{_uncapped_percent(row.error_percent)} "
                        f"(persistence {_uncapped_percent(row.no_change_percent)})"
                        for row in list[Any](rows.itertuples())
                    )
                    lines.append(f"{split.capitalize()} error, rollout {length}: {errors}.")
        advice = ": test it on other data" if self._rows(TEST).empty else "; the test set had no part in the choice"
        return [*lines, f"It was chosen on the validation data, so its errors there are optimistic{advice}."]

    def warnings(self) -> list[str]:
        """List the reasons to distrust the winner, such as an exploded rollout, and the runs that were left out."""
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
                    f"It does not beat persistence{fields and f' in {fields}'} ({split} set, rollout {lengths})."
                )
        if self.uses_all_fields:
            notes.append(f"Some runs have no errors by field, so a bad field may be hidden. {_SCORE_AGAIN}")
        if self.left_out:
            notes.append(
                f"Left out for lack of a {self._criterion_text()}: {counted(self.left_out, 'run')}. {_SCORE_AGAIN}"
            )
        return notes


def _uncapped_percent(value: float) -> str:
    """Format a percentage like `percent`, but with its value where that would print ">100"."""
    if not math.isfinite(value):
        return "undefined" if math.isnan(value) else "infinite"
    return f"{percent(value)}%" if value <= 100 else f"{value:,.0f}%" if value < 1e6 else f"{value:.2g}%"
