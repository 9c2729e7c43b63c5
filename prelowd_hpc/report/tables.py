"""The tables of a study: errors by configuration, the best configuration, and the best setting of a sweep.

A `cell` argument is a row of `Results.cells`, as `itertuples` gives it. C0 is the configuration that trains from
scratch, and C1 fine-tunes every weight of the pretrained model.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from prelowd_hpc.errors import counted
from prelowd_hpc.experiments.study.data_notes import data_rows
from prelowd_hpc.experiments.study.tasks import ModelImport, Run
from prelowd_hpc.plugins.method import baseline
from prelowd_hpc.report import aggregation
from prelowd_hpc.report.aggregation import CELL_KEYS
from prelowd_hpc.report.formats import Table
from prelowd_hpc.report.reading import ALL_FIELDS, TEST, VALIDATION, channel_label
from prelowd_hpc.report.results import Results

MISSING = "-"
NOT_BETTER, EXPLODED = "!", "!!"
MARKS = (
    f"{NOT_BETTER} marks an entry that does not beat persistence (the forecast that nothing changes), over all fields "
    f"or in any one, and {EXPLODED} one whose rollout exploded; neither is compared with C0."
)


def legend(*, spread: bool = True) -> str:
    """Explain the notation of the error tables. With `spread` they show the standard deviation over seeds."""
    return (
        "Relative L2 error in percent, on the validation set unless the test set is named: the mean over seeds"
        f"{' ± their standard deviation' * spread}, with the change against C0 (trained from scratch) on the same "
        f"seeds. {MISSING} marks a cell without a result, and [k/n] one with k of its n seeds. {MARKS}"
    )


def percent(value: float) -> str:
    """Format a percentage with two decimals, as the paper does, or with two significant digits if that is more."""
    if math.isnan(value):
        return "undefined"
    return ">100" if value > 100 else f"{value:.2f}" if value >= 0.0995 else f"{value:#.2g}"


def mark(cell: Any) -> str:
    """Return " !!" for a cell that exploded, " !" for one that does not beat persistence, and otherwise ""."""
    return f" {EXPLODED}" if cell.diverged else "" if cell.beats_no_change else f" {NOT_BETTER}"


def cell_text(cell: Any, *, spread: bool, change: bool = True) -> str:
    """Format a cell as in "1.00 ± 0.71 (-75.0%) [2/3]", or as "-" if it is None or has no result.

    `spread` adds the standard deviation over seeds, and `change` the change against C0.
    """
    if cell is None or cell.seeds == 0:
        return MISSING
    text = percent(cell.error_percent)
    if cell.error_percent <= 100:
        if spread and not math.isnan(cell.std_percent):
            text += f" ± {percent(cell.std_percent) if cell.std_percent else 0}"
        if change and not math.isnan(cell.shown_change):
            text += f" ({cell.shown_change:+.1f}%)"
    return text + mark(cell) + ("" if cell.seeds == cell.planned_seeds else f" [{cell.seeds}/{cell.planned_seeds}]")


def persistence_text(cell: Any) -> str:
    """Format the error of persistence on a cell's data, or "-" if the cell has no result."""
    return percent(cell.no_change_percent) if cell is not None and cell.seeds else MISSING


def config_label(cell: Any) -> str:
    """Name a cell's configuration, and say so if it was scored without training on any target sample."""
    return cell.config if cell.samples else f"{cell.config} (zero-shot)"


def samples_text(samples: int) -> str:
    """Describe a number of training samples for a title: "4 samples", or "zero-shot" for none."""
    return counted(samples, "sample") if samples else "zero-shot"


def gain_text(change: float) -> str:
    """Format the gain over C0, 1 - error / C0's error, given the change against C0 in percent."""
    return MISSING if math.isnan(change) else f"{round(-change)}%"


def dataset_title(cell: Any) -> str:
    """Name a cell's dataset: by its equation and coefficient, unless the study gives it a name."""
    generated = cell.dataset == f"{cell.pde}-{cell.coefficient:g}"
    return f"{cell.pde}, coefficient {cell.coefficient:g}" if generated else cell.dataset


def setting_text(value: object) -> str:
    """Format a setting's value as a study file spells it."""
    return value if isinstance(value, str) else f"{value:g}" if isinstance(value, float) else str(value).lower()


def sweep_labels(names: Iterable[str], values: Iterable[object]) -> list[str]:
    """Label a point of the sweep for a title, with one "name value" for each swept setting."""
    return [f"{name} {setting_text(value)}" for name, value in zip(names, values, strict=True)]


FEW_SHOT_SAMPLES = 4  # the smallest sample size in the paper's figures

_BEST_HEADER = [
    "samples",
    "best",
    "its error",
    "C0's error",
    "gain over C0",
    "samples for C0 to match C1",
    "persistence",
]


def few_shot_size(samples: Iterable[int]) -> int:
    """Choose the sample size to show where there is room for one: the smallest from 4 up, or else the largest."""
    sizes = sorted(set(samples))
    return next((size for size in sizes if size >= FEW_SHOT_SAMPLES), sizes[-1])


@dataclass
class CaseSummary:
    """The finished cells and runs of one dataset at one point of the sweep."""

    results: Results
    title: str
    cells: pd.DataFrame  # of `results.cells`
    runs: list[Run]

    @property
    def dataset(self) -> str:
        """The dataset's name."""
        return self.runs[0].labels["dataset"]

    @property
    def pretraining(self) -> Run | ModelImport | None:
        """The first pretraining or imported model from which a run of this case takes its weights, if any."""
        return next((run.parent for run in self.runs if run.parent and not run.grid_scalings), None)

    @cached_property
    def sizes(self) -> list[int]:
        """The numbers of training samples that have results, ascending. 0 is listed only if there is no other."""
        return sorted(set(self.cells["samples"]) - {0}) or [0]

    @property
    def few_shot(self) -> int:
        """The sample size that figures show if they have room for only one."""
        return few_shot_size(self.sizes)

    @cached_property
    def few_shot_runs(self) -> dict[str, list[Run]]:
        """By configuration, its runs with `few_shot` samples, or its zero-shot runs if it has none of those."""
        found: dict[str, list[Run]] = {}
        fine_tuned = {run.config.name for run in self.runs if run.samples == self.few_shot}
        for run in self.runs:
            if run.samples == (self.few_shot if run.config.name in fine_tuned else 0):
                found.setdefault(run.config.name, []).append(run)
        return found

    @cached_property
    def _cells_by_key(self) -> dict[tuple[Any, ...], Any]:
        return {(c.config, c.samples, c.channel, c.rollout, c.split): c for c in self.cells.itertuples()}

    @cached_property
    def _ranked_cells(self) -> list[Any]:
        ranked = aggregation.rank_cells(self.cells, self.results.case_keys).query("rollout == 1")
        return list(ranked.sort_values(["exploded", "marked", "worst"], kind="stable").itertuples())

    def cell(
        self, config: str, samples: int, channel: str = ALL_FIELDS, rollout: int = 1, split: str = VALIDATION
    ) -> Any:
        """Look up a row of `cells`. Returns None if that cell has no result."""
        return self._cells_by_key.get((config, samples, channel, rollout, split))

    def best(self, samples: int) -> Any:
        """Find the cell with the lowest next-step validation error in its worst field, or None.

        Cells with this many `samples` and zero-shot cells compete. Those that exploded or do not beat persistence come
        last.
        """
        return next((cell for cell in self._ranked_cells if cell.samples in (0, samples)), None)

    def samples_to_match(self, samples: int, channel: str) -> str:
        """Format the fewest samples with which C0's next-step error is as low as C1's with `samples`."""
        goal = self.cell("C1", samples, channel)
        tried = [cell for size in self.sizes if (cell := self.cell(baseline().name, size, channel))]
        if goal is None or goal.marked or not tried or math.isnan(goal.error_percent):
            return MISSING
        matching = (cell for cell in tried if cell.error_percent <= goal.error_percent and not cell.marked)
        return next((f"{cell.samples:,}" for cell in matching), f"more than {tried[-1].samples:,}")

    def row(self, samples: int, channel: str = ALL_FIELDS) -> list[str]:
        """Format the row of `best_table` for one sample size and field: the best configuration beside C0."""
        if (best := self.best(samples)) is None:
            return [f"{samples:,}", *[MISSING] * (len(_best_header(self.results)) - 1)]
        cell, from_scratch = self.cell(best.config, best.samples, channel), self.cell(baseline().name, samples, channel)
        change = cell.shown_change if cell else math.nan
        both_sound = cell and from_scratch and not (cell.marked or from_scratch.marked)
        if best.samples == 0 and both_sound and from_scratch.error_percent:
            # C0 has no zero-shot runs to pair seeds with, so the means are compared.
            change = 100 * (cell.error_percent / from_scratch.error_percent - 1)
        row = [f"{samples:,}", config_label(best), _error_text(cell), _error_text(from_scratch), gain_text(change)]
        row += [self.samples_to_match(samples, channel), persistence_text(cell)]
        for rollout, split in _other_rollouts(self.results):
            other = self.cell(best.config, best.samples, channel, rollout, split)
            row += [_error_text(other), persistence_text(other)]
        return row


def _error_text(cell: Any) -> str:
    return cell_text(cell, spread=True, change=False)


def _other_rollouts(results: Results) -> list[tuple[int, str]]:
    """List the (rollout length, split) pairs besides the next step on the validation set."""
    splits = (VALIDATION, TEST) if results.has_test else (VALIDATION,)
    return [(rollout, split) for split in splits for rollout in results.rollouts][1:]


def _best_header(results: Results) -> list[str]:
    further = [f"{'test, ' * (split == TEST)}rollout {rollout}" for rollout, split in _other_rollouts(results)]
    return [*_BEST_HEADER, *(text for name in further for text in (name, "persistence"))]


def case_summaries(results: Results) -> list[CaseSummary]:
    """Group the finished cells and runs by dataset and point of the sweep."""
    finished = results.coordinates.loc[results.scores["run_index"].unique()]
    selection, found = {key: part.index for key, part in finished.groupby(results.case_keys)}, []
    for key, cells in results.cells[results.cells["seeds"] > 0].groupby(results.case_keys, sort=False):
        title = ", ".join([dataset_title(next(cells.itertuples())), *sweep_labels(results.case_keys[1:], key[1:])])
        found.append(CaseSummary(results, title, cells, [results.workspace.runs[place] for place in selection[key]]))
    return found


def best_table(results: Results, found: list[CaseSummary]) -> Table:
    """Tabulate the best configuration of each case at its few-shot sample size."""
    return _best_table(results, "Best few-shot configuration", [(case, case.few_shot) for case in found], titled=True)


def best_table_by_size(case: CaseSummary) -> Table:
    """Tabulate the best configuration of one case at each sample size."""
    return _best_table(case.results, case.title, [(case, size) for size in case.sizes], titled=False)


def _best_table(results: Results, title: str, selection: list[tuple[CaseSummary, int]], *, titled: bool) -> Table:
    named = any(len(results.row_channels(case.dataset)) > 1 for case, _ in selection)
    rows, best = [], []
    for case, samples in selection:
        winner, channels = case.best(samples), results.row_channels(case.dataset)
        for channel in channels:
            start = [case.title] * titled + [channel_label(channel, channels)] * named
            rows.append([*start, *case.row(samples, channel)])
            is_sound = winner and channel == ALL_FIELDS and not (winner.marked or winner.exploded)
            best.append(len(start) + 1 if is_sound else None)
    return Table(
        title, ["dataset"] * titled + ["field"] * named + _best_header(results), rows, best, max(titled + named, 1)
    )


def all_tables(results: Results, *, spread: bool = True) -> Iterator[Table]:
    """Yield how the data files were read, the errors on each held-out set, and those at the best swept settings.

    With `spread` the entries show the standard deviation over seeds.
    """
    yield from data_tables(results)
    for (dataset, split), cells in results.cells.groupby(["dataset", "split"], sort=False):
        yield _error_table(results, str(dataset), str(split), cells, spread)
    yield from tuned_tables(results, spread=spread)


def data_tables(results: Results) -> Iterator[Table]:
    """Yield a table for each dataset that has files of the user's: their grid, time step, boundaries and fields.

    Its note says what was decided in reading them, such as inferred boundaries, a dropped end point or resampling.
    """
    by_dataset: dict[str, list[dict[str, str]]] = {}
    for row in data_rows(results.workspace.study):
        by_dataset.setdefault(row["dataset"], []).append(row)
    columns = ["role", "file", "grid", "spacing", "time_step", "boundaries", "fields"]
    for dataset, files in by_dataset.items():
        header, rows = [name.replace("_", " ") for name in columns], [[row[name] for name in columns] for row in files]
        note = " ".join(dict.fromkeys(f"{row['file']}: {row['decided']}" for row in files if row["decided"]))
        yield Table(f"{dataset}: how its files were read", header, rows, [None] * len(rows), 2, note)


def _error_table(results: Results, dataset: str, split: str, part: pd.DataFrame, spread: bool) -> Table:
    """Tabulate one dataset's cells on one split, with a column for each configuration and one for persistence."""
    keys, channels = [*results.case_keys[1:], "rollout", "samples"], results.row_channels(dataset)
    configs, named = list(dict.fromkeys(part["config"])), len(channels) > 1
    lines: dict[tuple[Any, ...], dict[Any, Any]] = {}
    for key, cell in zip(part[keys].itertuples(index=False, name=None), part.itertuples(), strict=True):
        lines.setdefault((*key, channels.index(cell.channel)), {})[cell.config] = cell
    rows, best = [], []
    for (*values, line), cells in sorted(lines.items()):
        scored = [cell for cell in cells.values() if cell.seeds]
        start = [*map(setting_text, values), *[channel_label(channels[line], channels)] * named]
        texts = [cell_text(cells[config], spread=spread) if config in cells else "" for config in configs]
        rows.append([*start, *texts, persistence_text(next(iter(scored), None))])
        # Bold type selects a winner, and nothing may be selected on the test set.
        sound = [cell for cell in scored if cell.error_percent <= 100 and not cell.marked and split != TEST]
        winner = min(sound, key=lambda cell: cell.error_percent, default=None)
        best.append(len(start) + configs.index(winner.config) if winner else None)
    title = dataset_title(cell) + f": {split} set" * (TEST in results.splits(dataset))
    return Table(
        title,
        [*keys, *["field"] * named, *configs, "persistence"],
        rows,
        best,
        len(keys) + named,
        " ".join(filter(None, [_leak_note(results, dataset), results.misread.get(dataset)])),
    )


def _leak_note(results: Results, dataset: str) -> str:
    """Say how many of a dataset's results are left out, so that the table explains its gaps when it is passed on."""
    ids = results.coordinates.loc[results.coordinates["dataset"] == dataset, "id"]
    count = len(results.reader.leaks.keys() & set(ids))
    cause = "held-out trajectories leaked into training or model selection"
    return f"Left out, because {cause}: the results of {counted(count, 'run')}." if count else ""


_KIND = "model.kind"  # a swept architecture gets a row of its own, and is not tuned like a setting

_CHOSEN = (
    "Each configuration is at the swept setting with its lowest validation error{}, and the gain is against C0 at "
    "its own best setting. "
)
_WITH_TEST_SET = "The test set had no part in the choice."
_OPTIMISTIC = "The validation errors made the choice, so they are optimistic. A test set gives figures that are not."


def untuned_keys(results: Results) -> list[str]:
    """List the case keys over which no best value is chosen: the dataset, and the architecture if it is swept."""
    return [key for key in results.case_keys if key in ("dataset", _KIND)]


def tuned_cells(results: Results) -> pd.DataFrame:
    """Select each cell at the swept setting with its lowest validation error.

    Returns:
        A long frame like `Results.cells`, in which the change against C0 refers to C0 at its own best setting.
    """
    keys, fixed = [*results.case_keys, *CELL_KEYS], untuned_keys(results)
    chosen = aggregation.rank_cells(results.cells, results.case_keys).drop_duplicates([*fixed, *CELL_KEYS])[keys]
    return aggregation.mean_over_seeds(results.seeds.merge(chosen), results.planned.merge(chosen), fixed)


def tuned_tables(results: Results, *, spread: bool = True, few_shot_only: bool = False) -> Iterator[Table]:
    """Yield a table of `tuned_cells` for each dataset, if the study has a sweep.

    With `few_shot_only` a table has only the few-shot sample size and the zero-shot rows.
    """
    for dataset, part in tuned_cells(results).groupby("dataset", sort=False) if results.case_keys[1:] else ():
        shown = part[part["samples"].isin([0, few_shot_size(part["samples"])])] if few_shot_only else part
        yield _tuned_table(results, str(dataset), shown, spread)


def _tuned_table(results: Results, dataset: str, part: pd.DataFrame, spread: bool) -> Table:
    kinds, channels, splits = untuned_keys(results)[1:], results.row_channels(dataset), results.splits(dataset)
    settings, named = [key for key in results.case_keys[1:] if key not in kinds], len(channels) > 1
    keys, without_effect = (
        ["rollout", "samples", "config", *kinds],
        _settings_without_effect(results, dataset, settings),
    )
    part = part.sort_values(keys, kind="stable")
    lines: dict[tuple[Any, ...], dict[Any, Any]] = {}
    values = part[[*keys, *settings]].itertuples(index=False, name=None)
    for key, cell in zip(values, part.itertuples(), strict=True):
        lines.setdefault((*key, cell.channel), {})[cell.split] = cell
    rows = []
    for (*place, channel), by_split in lines.items():
        run = tuple(place[2 : len(keys)])
        chosen = zip(settings, place[len(keys) :], strict=True)
        row = [*map(setting_text, place[: len(keys)]), *[channel_label(channel, channels)] * named]
        row += ["any" if (key, *run) in without_effect else setting_text(value) for key, value in chosen]
        for one in (by_split[split] for split in splits):
            row += [cell_text(one, spread=spread, change=False), gain_text(one.shown_change), persistence_text(one)]
        rows.append(row)
    header = [*keys, *["field"] * named, *settings]
    for split in splits:
        header += (
            [split, "gain over C0", "persistence"] if split == VALIDATION else [split, "test gain", "test persistence"]
        )
    note = _CHOSEN.format(" in its worst field" * named) + (_WITH_TEST_SET if TEST in splits else _OPTIMISTIC)
    title = f"{dataset_title(cell)}: each at its best setting"
    return Table(title, header, rows, [None] * len(rows), len(keys) + named, note)


def _settings_without_effect(results: Results, dataset: str, settings: list[str]) -> set[tuple[Any, ...]]:
    """Find the swept settings whose values all give the same runs of a configuration.

    Returns:
        Tuples of the setting, the configuration, and the architecture if that is swept.
    """
    selection = results.coordinates[results.coordinates["dataset"] == dataset]
    return {
        (setting, *key)
        for key, runs in selection.groupby(["config", *untuned_keys(results)[1:]])
        for setting in settings
        if runs[setting].nunique() > 1 and runs["id"].nunique() == runs.groupby(setting)["id"].nunique().min()
    }
