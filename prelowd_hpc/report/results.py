"""A study's results as tidy data frames, and the warnings that go with them.

`aggregation` defines the terms case, cell and long frame.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import Any

import pandas as pd

from prelowd_hpc.errors import counted
from prelowd_hpc.experiments.study.checks import limitations
from prelowd_hpc.experiments.study.rereading import misread
from prelowd_hpc.experiments.study.tasks import EvalSpec, Run
from prelowd_hpc.experiments.workspace import Workspace
from prelowd_hpc.plugins.method import Diagnosis, MethodConfig
from prelowd_hpc.report import aggregation
from prelowd_hpc.report.aggregation import CELL_KEYS, WORST_FIELD_COLUMNS
from prelowd_hpc.report.reading import (
    ALL_FIELDS,
    RECORD_COLUMNS,
    TEST,
    VALIDATION,
    ResultReader,
    RunSummary,
    StoredErrors,
    split_of,
)

_COST_COLUMNS = [
    *["steps", "epochs", "stopped_when_stalled", "trainable_parameters", "train_seconds", "wall_seconds"],
    *["precision", "compile", "device", "code"],
]
_COMPARISON_COLUMNS = ["beats_no_change", *WORST_FIELD_COLUMNS, "useful_steps"]
_RUN_COLUMNS = [
    *["pde", "coefficient", "config", "samples", "seed", "rollout", "error_percent", "diverged", "no_change_percent"],
    *[*_COST_COLUMNS, "id", "fold", *_COMPARISON_COLUMNS, "exploded_at"],
]
_SUMMARY_COLUMNS = [
    *["pde", "coefficient", *CELL_KEYS, "error_percent", "std_percent", "seeds", "change_vs_c0_percent", "diverged"],
    *["no_change_percent", "min_percent", "max_percent", "epochs", "planned_seeds", *_COMPARISON_COLUMNS],
]
_RUN_TEST_COLUMNS = ["error_percent", "no_change_percent", "diverged", *_COMPARISON_COLUMNS]
_SUMMARY_TEST_COLUMNS = [*_RUN_TEST_COLUMNS, "std_percent", "seeds", "change_vs_c0_percent"]
_SCORE_TYPES: dict[str, Any] = (
    {"run_index": int, "rollout": int, "split": object, "channel": object}
    | dict.fromkeys(("error_percent", "no_change_percent", "model_score", "persistence_score", "useful_steps"), float)
    | {"diverged": bool, "exploded_at": float, "epochs": float}
)


@dataclass
class Results:
    """The results of a study's grid of runs, finished or not. Each frame is computed when it is first used."""

    workspace: Workspace

    @cached_property
    def reader(self) -> ResultReader:
        """The reader of the stored results."""
        return ResultReader(self.workspace)

    @property
    def run_summaries(self) -> dict[str, RunSummary]:
        """The summary of every run, by id."""
        return self.reader.run_summaries

    def record(self, run: Run) -> dict[str, Any]:
        """Return the contents of a run's result.json, or an empty dict if it has no usable result."""
        return self.reader.state(run.id).record or {}

    @cached_property
    def rollouts(self) -> list[int]:
        """The rollout lengths that the study scores: 1 and `evaluation.rollout`."""
        return sorted({1, self.workspace.study.evaluation.rollout})

    @property
    def case_keys(self) -> list[str]:
        """The columns that identify a case: `dataset`, then the swept settings."""
        return ["dataset", *self.workspace.study.sweep]

    @cached_property
    def _first_runs(self) -> dict[str, Run]:
        return {run.labels["dataset"]: run for run in reversed(self.workspace.runs)}

    @cached_property
    def channels(self) -> dict[str, tuple[str, ...]]:
        """The names of the predicted fields, by dataset."""
        return {name: run.domain.predicted for name, run in self._first_runs.items()}

    def row_channels(self, dataset: str) -> tuple[str, ...]:
        """List what gets a table row or a panel: `ALL_FIELDS`, then each field if the dataset has several."""
        return (ALL_FIELDS, *channels) if len(channels := self.channels[dataset]) > 1 else (ALL_FIELDS,)

    def splits(self, dataset: str) -> list[str]:
        """List a dataset's held-out sets: "validation", and "test" if it has one."""
        return [split_of(spec) for spec in self._first_runs[dataset].eval_specs]

    @property
    def has_test(self) -> bool:
        """Whether any dataset has a test set."""
        return any(TEST in self.splits(dataset) for dataset in self.channels)

    def errors_of(self, run: Run, length: int, spec: EvalSpec | None = None) -> StoredErrors | None:
        """Return a run's stored errors for rollouts of `length` steps, or None if it has none.

        They are those of the validation set, unless `spec` is another of the run's evaluations.
        """
        return self.record(run).get("errors", {}).get((spec or run.eval_specs[0]).key(length))

    @cached_property
    def coordinates(self) -> pd.DataFrame:
        """A row for each of `workspace.runs`, in order: id, case, configuration, samples, seed and fold."""
        frame = pd.DataFrame([{"fold": None, "id": run.id} | run.coordinates for run in self.workspace.runs])
        for key, values in self.workspace.study.sweep.items():
            if names := shorten_paths(values):
                frame[key] = frame[key].replace(names)
        return frame.astype({"coefficient": float, "fold": "Int64"})

    @cached_property
    def scores(self) -> pd.DataFrame:
        """A long frame of the finished runs' errors. `run_index` is a run's position in `workspace.runs`."""
        rows = [
            (run_index, length, split, run.domain.predicted[field] if field != ALL_FIELDS else ALL_FIELDS, *rest)
            for run_index, run in enumerate(self.workspace.runs)
            for length, split, field, *rest in self.run_summaries[run.id].scores
        ]
        scores = pd.DataFrame(rows, columns=list(_SCORE_TYPES)).astype(_SCORE_TYPES)
        return scores.join(self.coordinates, on="run_index")

    @cached_property
    def runs(self) -> pd.DataFrame:
        """The rows of results.csv: one for each finished run and rollout length.

        A rollout that overflowed has NaN for its error, and `diverged` is true.
        """
        keys, test_columns = ["run_index", "rollout"], _RUN_TEST_COLUMNS if self.has_test else []
        runs = aggregation.to_wide(
            aggregation.compare_with_persistence(self.scores, keys), keys, self._only_channels, test_columns
        )
        runs = runs.join(
            pd.DataFrame([self.run_summaries[name].values for name in runs["id"]], runs.index, RECORD_COLUMNS)
        )
        counts = runs.columns.intersection(["useful_steps", "test_useful_steps", "exploded_at"])
        runs = runs.astype({"beats_no_change": bool} | dict.fromkeys(counts, "Int64"))
        return runs[[*_RUN_COLUMNS, *(f"test_{name}" for name in test_columns), *self.case_keys]]

    @cached_property
    def planned(self) -> pd.DataFrame:
        """A long frame of every cell of the grid, with its number of `planned_seeds` and no errors."""
        cells = self.coordinates.groupby([*self.case_keys, "config", "samples"], sort=False).agg(
            pde=("pde", "first"), coefficient=("coefficient", "first"), planned_seeds=("seed", "nunique")
        )
        lines = [
            (dataset, rollout, split, channel)
            for dataset in self.channels
            for rollout in self.rollouts
            for split in self.splits(dataset)
            for channel in self.row_channels(dataset)
        ]
        frame = pd.DataFrame(lines, columns=["dataset", "rollout", *aggregation.SERIES_KEYS])
        return cells.reset_index().merge(frame.astype(dict.fromkeys(aggregation.SERIES_KEYS, object)), on="dataset")

    @cached_property
    def seeds(self) -> pd.DataFrame:
        """A long frame of each cell's errors by seed, averaged over cross-validation folds."""
        return aggregation.mean_over_folds(self.scores, self.coordinates, self.case_keys)

    @cached_property
    def cells(self) -> pd.DataFrame:
        """A long frame of each cell's mean over seeds. `seeds` is 0 where nothing has finished."""
        return aggregation.mean_over_seeds(self.seeds, self.planned, self.case_keys)

    @cached_property
    def summary(self) -> pd.DataFrame:
        """The rows of summary.csv: one for each cell of the grid."""
        return self.to_summary(self.cells)

    def to_summary(self, cells: pd.DataFrame) -> pd.DataFrame:
        """Give rows of `cells` the layout of summary.csv."""
        test_columns = _SUMMARY_TEST_COLUMNS if self.has_test else []
        summary = aggregation.to_wide(cells, [*self.case_keys, *CELL_KEYS], self._only_channels, test_columns)
        summary = summary.astype({"test_seeds": "Int64"} if test_columns else {})
        return summary[[*_SUMMARY_COLUMNS, *(f"test_{name}" for name in test_columns), *self.case_keys]]

    @property
    def _only_channels(self) -> dict[str, str]:
        return {dataset: channels[0] for dataset, channels in self.channels.items() if len(channels) == 1}

    @property
    def damaged(self) -> list[str]:
        """An error message for each stored result that is corrupt."""
        return [one.damage for one in self.run_summaries.values() if one.damage]

    @cached_property
    def _diagnoses(self) -> list[Diagnosis]:
        configs = {run.config.name: run.config for run in self.workspace.runs}
        return list(_method_diagnoses(self.scores, configs, self.case_keys))

    def notes(self) -> list[str]:
        """List the methods' diagnoses of their own results, except those that are warnings."""
        return [message for message, is_warning in self._diagnoses if not is_warning]

    def leak_warning(self, ids: Collection[str] | None = None) -> str | None:
        """Say which results, among these runs or all, are left out for having been scored on training data."""
        leaks = {name: leak for name, leak in self.reader.leaks.items() if ids is None or name in ids}
        if not leaks:
            return None
        name, leak = next(iter(leaks.items()))
        return (
            f"Left out, because held-out trajectories leaked into training or model selection: the errors of "
            f"{counted(len(leaks), 'run')}, such as {name}. There, {' '.join(leak.splitlines())} "
            "Then run the study again. The stored results and models are kept."
        )

    @cached_property
    def misread(self) -> dict[str, str]:
        """By dataset, a warning if its stored runs took its files wrongly, for want of their coordinates."""
        return misread(self.workspace.study, self.workspace.root / "study.yaml")

    def warnings(self) -> list[str]:
        """List what a reader must know before trusting the tables, such as missing or exploded runs."""
        notes = [f"{damage} It is left out; `prelowd resume` rebuilds it." for damage in self.damaged]
        notes[:0] = filter(None, [self.leak_warning(), *self.misread.values()])
        total, diverged = len(self.run_summaries), sum(one.diverged for one in self.run_summaries.values())
        if diverged:
            notes.append(f"{diverged} of {total} runs diverged in training. `prelowd logs --failed` has the way out.")
        if missing := sum(not (one.finished or one.diverged) for one in self.run_summaries.values()) - len(
            self.reader.leaks
        ):
            notes.append(f"{missing} of {total} runs have no result yet.")
        records = [one.record for one in self.run_summaries.values() if one.values]
        return [
            *notes,
            *_explosion_warning(self.scores, total),
            *(message for message, is_warning in self._diagnoses if is_warning),
            *_missing_fields_warning(self.scores, self.channels),
            *_mixed_warnings(records, self.case_keys),
            *limitations(self.workspace.study),
        ]


def shorten_paths(values: Sequence[object]) -> dict[str, str]:
    """Map each absolute path among `values` to as few of its last components as keep all values distinct."""
    paths = {value: PurePath(value).parts[1:] for value in values if isinstance(value, str) and value.startswith("/")}
    for count in range(1, max(map(len, paths.values()), default=0) + 1):
        names = {value: "/".join(parts[-count:]) for value, parts in paths.items()}
        if len({names.get(str(value), value) for value in values}) == len(values):
            return names
    return {value: f".{value}" for value in paths}


MIN_EPOCHS = 2


def _explosion_warning(scores: pd.DataFrame, total: int) -> Iterator[str]:
    """Warn of exploded rollouts among `total` runs, and name the one that exploded earliest."""
    if not (runs := scores[scores["diverged"]].sort_values("exploded_at", kind="stable").drop_duplicates("id")).empty:
        first = runs.iloc[0]
        step = "" if pd.isna(first["exploded_at"]) else f" at step {first['exploded_at']:.0f}"
        yield (
            f"The rollout exploded in {len(runs):,} of {counted(total, 'run')}, such as {first['id']}{step} on the "
            f"{first['split']} set. The tables mark them with !!."
            + " Training with training.unroll or training.noise may prevent it."
            * bool(runs["epochs"].notna().any())
        )


def _method_diagnoses(
    scores: pd.DataFrame, configs: Mapping[str, MethodConfig], case_keys: list[str]
) -> Iterator[Diagnosis]:
    """Ask each method that pretrains by itself whether its assumptions hold on each dataset.

    It is given the skill score 1 - error / persistence error of one step, for the worst field at the best point of the
    sweep.
    """
    pretraining = [name for name, config in configs.items() if config.method.pretrains]
    steps = scores[scores["config"].isin(pretraining) & (scores["rollout"] == 1) & (scores["split"] == VALIDATION)]
    for (dataset, name), rows in steps[steps["persistence_score"] > 0].groupby(["dataset", "config"], sort=False):
        fields = rows[rows["channel"] != ALL_FIELDS] if (rows["channel"] != ALL_FIELDS).any() else rows
        means = (
            fields.fillna({"model_score": math.inf})
            .groupby([*case_keys, "channel"], dropna=False)[["model_score", "persistence_score"]]
            .mean()
        )
        shares = (
            (1 - means["model_score"] / means["persistence_score"]).rename("share").reset_index().sort_values("share")
        )
        best = shares.drop_duplicates(case_keys).iloc[-1]
        config, several = configs[str(name)], fields["channel"].nunique() > 1
        if found := config.method.verdict(config, best["share"], best["channel"] if several else None):
            yield found._replace(words=f"On {dataset}, {found.words}")


def _missing_fields_warning(scores: pd.DataFrame, channels: Mapping[str, Sequence[str]]) -> Iterator[str]:
    """Warn of runs on several fields whose results hold no errors by field."""
    several = scores[scores["dataset"].isin([name for name, names in channels.items() if len(names) > 1])]
    if lacking := set(several["id"]) - set(several.loc[several["channel"] != ALL_FIELDS, "id"]):
        yield (
            f"Only the error of all fields together is stored for {counted(len(lacking), 'run')}, which can hide a "
            "bad field. List evaluation.metrics, as in [nrmse, vrmse], and run the study again: that scores each "
            "field without training."
        )


def _mixed_warnings(records: list[dict[str, Any]], case_keys: list[str]) -> Iterator[str]:
    """Warn if the results come from several versions of the code, or from precisions that are not swept."""
    trained = [] if "training.precision" in case_keys else [record for record in records if record["steps"]]
    for key, plural, among in (("precision", "precisions", trained), ("code", "versions of the code", records)):
        counts = Counter(value for record in among for value in record[key].split("+"))
        if len(counts) > 1:
            listed = ", ".join(f"{value} ({count} runs)" for value, count in counts.most_common())
            yield f"The tables mix {plural}: {listed}. See the `{key}` column of results.csv."


def undertrained_warning(runs: pd.DataFrame) -> Iterator[str]:
    """Warn of the rows of `Results.runs` that trained for fewer than `MIN_EPOCHS` epochs."""
    if not (short := runs[(runs["epochs"] < MIN_EPOCHS) & (runs["rollout"] == 1)]).empty:
        yield (
            f"{len(short):,} runs with {short['samples'].min():,} or more samples trained for fewer than two epochs. "
            "Their errors are limited by training.iterations, and do not show what more samples are worth."
        )
