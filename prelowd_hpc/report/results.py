"""A study's results as tidy data frames, and the warnings that go with them."""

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

_OF_RECORD = [
    *["steps", "epochs", "stopped_when_stalled", "trainable_parameters", "train_seconds", "wall_seconds"],
    *["precision", "compile", "device", "code"],
]
_COMPARISON_COLUMNS = ["beats_no_change", *WORST_FIELD_COLUMNS, "useful_steps"]
_RUN_COLUMNS = [
    *["pde", "coefficient", "config", "samples", "seed", "rollout", "error_percent", "diverged", "no_change_percent"],
    *[*_OF_RECORD, "id", "fold", *_COMPARISON_COLUMNS, "exploded_at"],
]
_SUMMARY_COLUMNS = [
    *["pde", "coefficient", *CELL_KEYS, "error_percent", "std_percent", "seeds", "change_vs_c0_percent", "diverged"],
    *["no_change_percent", "min_percent", "max_percent", "epochs", "planned_seeds", *_COMPARISON_COLUMNS],
]
_RUN_TEST_COLUMNS = ["error_percent", "no_change_percent", "diverged", *_COMPARISON_COLUMNS]
_SUMMARY_TEST_COLUMNS = [*_RUN_TEST_COLUMNS, "std_percent", "seeds", "change_vs_c0_percent"]
_SCORE_TYPES: dict[str, Any] = (
    {"place": int, "rollout": int, "split": object, "channel": object}
    | dict.fromkeys(("error_percent", "no_change_percent", "ours", "still", "useful_steps"), float)
    | {"diverged": bool, "exploded_at": float, "epochs": float}
)


@dataclass
class Results:
    """The fine-tunings of a study, finished or not."""

    workspace: Workspace

    @cached_property
    def reader(self) -> ResultReader:
        return ResultReader(self.workspace)

    @property
    def digests(self) -> dict[str, RunSummary]:
        return self.reader.digests

    def record(self, run: Run) -> dict[str, Any]:
        """Its whole result, or nothing."""
        return self.reader.look(run.id).record or {}

    @cached_property
    def rollouts(self) -> list[int]:
        return sorted({1, self.workspace.study.evaluation.rollout})

    @property
    def case(self) -> list[str]:
        """The columns that tell one dataset at one point of the sweep from another."""
        return ["dataset", *self.workspace.study.sweep]

    @cached_property
    def _first_runs(self) -> dict[str, Run]:
        return {run.labels["dataset"]: run for run in reversed(self.workspace.runs)}

    @cached_property
    def channels(self) -> dict[str, tuple[str, ...]]:
        """By dataset, those that are predicted."""
        return {name: run.domain.predicted for name, run in self._first_runs.items()}

    def lines(self, dataset: str) -> tuple[str, ...]:
        """The channels that get a row or a panel: the whole, and its fields if there are several."""
        return (ALL_FIELDS, *channels) if len(channels := self.channels[dataset]) > 1 else (ALL_FIELDS,)

    def splits(self, dataset: str) -> list[str]:
        return [split_of(exam) for exam in self._first_runs[dataset].exams]

    @property
    def has_test(self) -> bool:
        return any(TEST in self.splits(dataset) for dataset in self.channels)

    def entry(self, run: Run, length: int, exam: EvalSpec | None = None) -> StoredErrors | None:
        """On the validation set, unless another exam is given."""
        return self.record(run).get("errors", {}).get((exam or run.exams[0]).key(length))

    @cached_property
    def places(self) -> pd.DataFrame:
        """The coordinates of `workspace.runs`, in their order."""
        frame = pd.DataFrame([{"fold": None, "id": run.id} | run.coordinates for run in self.workspace.runs])
        for key, values in self.workspace.study.sweep.items():
            if names := shorten_paths(values):
                frame[key] = frame[key].replace(names)
        return frame.astype({"coefficient": float, "fold": "Int64"})

    @cached_property
    def scores(self) -> pd.DataFrame:
        """A long frame (see `means`) of the finished runs. `place` is a run's position in `workspace.runs`."""
        rows = [
            (place, length, split, run.domain.predicted[field] if field != ALL_FIELDS else ALL_FIELDS, *rest)
            for place, run in enumerate(self.workspace.runs)
            for length, split, field, *rest in self.digests[run.id].scores
        ]
        scores = pd.DataFrame(rows, columns=list(_SCORE_TYPES)).astype(_SCORE_TYPES)
        return scores.join(self.places, on="place")

    @cached_property
    def runs(self) -> pd.DataFrame:
        """One row per finished run and rollout length. A rollout that overflowed has no error, and `diverged`."""
        keys, of_test = ["place", "rollout"], _RUN_TEST_COLUMNS if self.has_test else []
        runs = aggregation.to_wide(
            aggregation.compare_with_persistence(self.scores, keys), keys, self._only_channels, of_test
        )
        runs = runs.join(pd.DataFrame([self.digests[name].values for name in runs["id"]], runs.index, RECORD_COLUMNS))
        counts = runs.columns.intersection(["useful_steps", "test_useful_steps", "exploded_at"])
        runs = runs.astype({"beats_no_change": bool} | dict.fromkeys(counts, "Int64"))
        return runs[[*_RUN_COLUMNS, *(f"test_{name}" for name in of_test), *self.case]]

    @cached_property
    def planned(self) -> pd.DataFrame:
        """A long frame of every cell of the grid, without values."""
        cells = self.places.groupby([*self.case, "config", "samples"], sort=False).agg(
            pde=("pde", "first"), coefficient=("coefficient", "first"), planned_seeds=("seed", "nunique")
        )
        lines = [
            (dataset, rollout, split, channel)
            for dataset in self.channels
            for rollout in self.rollouts
            for split in self.splits(dataset)
            for channel in self.lines(dataset)
        ]
        frame = pd.DataFrame(lines, columns=["dataset", "rollout", *aggregation.SERIES_KEYS])
        return cells.reset_index().merge(frame.astype(dict.fromkeys(aggregation.SERIES_KEYS, object)), on="dataset")

    @cached_property
    def seeds(self) -> pd.DataFrame:
        return aggregation.mean_over_folds(self.scores, self.places, self.case)

    @cached_property
    def cells(self) -> pd.DataFrame:
        """A long frame of the means over seeds, with `seeds` 0 where nothing has finished."""
        return aggregation.mean_over_seeds(self.seeds, self.planned, self.case)

    @cached_property
    def summary(self) -> pd.DataFrame:
        """One row per cell of the grid."""
        return self.summarised(self.cells)

    def summarised(self, cells: pd.DataFrame) -> pd.DataFrame:
        of_test = _SUMMARY_TEST_COLUMNS if self.has_test else []
        summary = aggregation.to_wide(cells, [*self.case, *CELL_KEYS], self._only_channels, of_test)
        summary = summary.astype({"test_seeds": "Int64"} if of_test else {})
        return summary[[*_SUMMARY_COLUMNS, *(f"test_{name}" for name in of_test), *self.case]]

    @property
    def _only_channels(self) -> dict[str, str]:
        return {dataset: channels[0] for dataset, channels in self.channels.items() if len(channels) == 1}

    @property
    def damaged(self) -> list[str]:
        return [one.damage for one in self.digests.values() if one.damage]

    @cached_property
    def _verdicts(self) -> list[Diagnosis]:
        configs = {run.config.name: run.config for run in self.workspace.runs}
        return list(_method_diagnoses(self.scores, configs, self.case))

    def notes(self) -> list[str]:
        """What the methods say of their results, where that is no warning."""
        return [words for words, is_warning in self._verdicts if not is_warning]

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

    def warnings(self) -> list[str]:
        """What a reader must know before trusting the tables."""
        notes = [f"{damage} It is left out; `prelowd resume` rebuilds it." for damage in self.damaged]
        notes[:0] = filter(None, [self.leak_warning()])
        total, diverged = len(self.digests), sum(one.diverged for one in self.digests.values())
        if diverged:
            notes.append(f"{diverged} of {total} runs diverged in training. `prelowd logs --failed` has the way out.")
        if missing := sum(not (one.finished or one.diverged) for one in self.digests.values()) - len(self.reader.leaks):
            notes.append(f"{missing} of {total} runs have no result yet.")
        records = [one.record for one in self.digests.values() if one.values]
        return [
            *notes,
            *_explosion_warning(self.scores, total),
            *(words for words, is_warning in self._verdicts if is_warning),
            *_missing_fields_warning(self.scores, self.channels),
            *_mixed_warnings(records, self.case),
            *limitations(self.workspace.study),
        ]


def shorten_paths(values: Sequence[object]) -> dict[str, str]:
    """For those of a sweep's values that are absolute paths: as few of their last parts as keep the values apart."""
    paths = {value: PurePath(value).parts[1:] for value in values if isinstance(value, str) and value.startswith("/")}
    for count in range(1, max(map(len, paths.values()), default=0) + 1):
        names = {value: "/".join(parts[-count:]) for value, parts in paths.items()}
        if len({names.get(str(value), value) for value in values}) == len(values):
            return names
    return {value: f".{value}" for value in paths}


MIN_EPOCHS = 2


def _explosion_warning(scores: pd.DataFrame, total: int) -> Iterator[str]:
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
    scores: pd.DataFrame, configs: Mapping[str, MethodConfig], case: list[str]
) -> Iterator[Diagnosis]:
    """On the share of a step's change that a model explains, at a dataset's best point of the sweep."""
    own = [name for name, config in configs.items() if config.method.pretrains]
    steps = scores[scores["config"].isin(own) & (scores["rollout"] == 1) & (scores["split"] == VALIDATION)]
    for (dataset, name), rows in steps[steps["still"] > 0].groupby(["dataset", "config"], sort=False):
        fields = rows[rows["channel"] != ALL_FIELDS] if (rows["channel"] != ALL_FIELDS).any() else rows
        means = fields.fillna({"ours": math.inf}).groupby([*case, "channel"], dropna=False)[["ours", "still"]].mean()
        shares = (1 - means["ours"] / means["still"]).rename("share").reset_index().sort_values("share")
        best = shares.drop_duplicates(case).iloc[-1]
        config, several = configs[str(name)], fields["channel"].nunique() > 1
        if found := config.method.verdict(config, best["share"], best["channel"] if several else None):
            yield found._replace(words=f"On {dataset}, {found.words}")


def _missing_fields_warning(scores: pd.DataFrame, channels: Mapping[str, Sequence[str]]) -> Iterator[str]:
    several = scores[scores["dataset"].isin([name for name, names in channels.items() if len(names) > 1])]
    if lacking := set(several["id"]) - set(several.loc[several["channel"] != ALL_FIELDS, "id"]):
        yield (
            f"An earlier release scored {counted(len(lacking), 'run')} on all channels together, which can hide a "
            "bad field. List evaluation.metrics, as in [nrmse, vrmse], and run the study again: that scores each "
            "field without training."
        )


def _mixed_warnings(records: list[dict[str, Any]], case: list[str]) -> Iterator[str]:
    trained = [] if "training.precision" in case else [record for record in records if record["steps"]]
    for key, plural, among in (("precision", "precisions", trained), ("code", "versions of the code", records)):
        counts = Counter(value for record in among for value in record[key].split("+"))
        if len(counts) > 1:
            listed = ", ".join(f"{value} ({count} runs)" for value, count in counts.most_common())
            yield f"The tables mix {plural}: {listed}. See the `{key}` column of results.csv."


def undertrained_warning(runs: pd.DataFrame) -> Iterator[str]:
    if not (short := runs[(runs["epochs"] < MIN_EPOCHS) & (runs["rollout"] == 1)]).empty:
        yield (
            f"{len(short):,} runs with {short['samples'].min():,} or more samples saw their data less than twice. "
            "Their errors show the limit on steps, and not what more samples are worth."
        )
