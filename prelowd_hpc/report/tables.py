"""The tables of a study: errors by configuration, the best configuration, and the best setting of a sweep."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from prelowd_hpc.experiments.study.tasks import ModelImport, Run
from prelowd_hpc.plugins.method import baseline
from prelowd_hpc.report import aggregation
from prelowd_hpc.report.aggregation import CELL_KEYS
from prelowd_hpc.report.formats import Table
from prelowd_hpc.report.reading import ALL_FIELDS, TEST, VALIDATION, channel_label
from prelowd_hpc.report.results import Results

MISSING = "-"
NO_BETTER, EXPLODED = "!", "!!"
MARKS = (
    f"{NO_BETTER} marks an entry that does not beat predicting no change, in the whole or in any field, and {EXPLODED} "
    "one whose rollout exploded; neither is compared with C0."
)


def legend(*, spread: bool = True) -> str:
    return (
        "Relative L2 error in percent, on the validation set unless the test set is named: the mean over seeds"
        f"{' ± their standard deviation' * spread}, with the change against C0 on the same seeds. {MISSING} marks a "
        f"cell without a result, and [k/n] one with k of its n seeds. {MARKS}"
    )


def percent(value: float) -> str:
    """Two decimals as in the paper, and more where those would show fewer than two digits."""
    if math.isnan(value):
        return "undefined"
    return ">100" if value > 100 else f"{value:.2f}" if value >= 0.0995 else f"{value:#.2g}"


def mark(cell: Any) -> str:
    return f" {EXPLODED}" if cell.diverged else "" if cell.beats_no_change else f" {NO_BETTER}"


def cell_text(cell: Any, *, spread: bool, change: bool = True) -> str:
    """Of a row of `Results.cells`."""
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
    return percent(cell.no_change_percent) if cell is not None and cell.seeds else MISSING


def gain_text(change: float) -> str:
    return MISSING if math.isnan(change) else f"{round(-change)}%"


def dataset_title(cell: Any) -> str:
    generated = cell.dataset == f"{cell.pde}-{cell.coefficient:g}"
    return f"{cell.pde}, coefficient {cell.coefficient:g}" if generated else cell.dataset


def setting_text(value: object) -> str:
    """As a study file would have it."""
    return value if isinstance(value, str) else f"{value:g}" if isinstance(value, float) else str(value).lower()


def sweep_labels(names: Iterable[str], values: Iterable[object]) -> list[str]:
    """A point of the sweep, as in a title."""
    return [f"{name} {setting_text(value)}" for name, value in zip(names, values, strict=True)]


FEW_SAMPLES = 4  # samples: the smallest size in the paper's figures

_BEST_HEADER = ["samples", "best", "its error", "C0's error", "gain over C0", "samples for C0 to match C1", "no change"]


def few_shot_size(samples: Iterable[int]) -> int:
    """The sample size that stands for the others where there is room for only one."""
    sizes = sorted(set(samples))
    return next((size for size in sizes if size >= FEW_SAMPLES), sizes[-1])


@dataclass
class CaseSummary:
    """The finished cells and runs of one dataset at one point of the sweep."""

    results: Results
    title: str
    cells: pd.DataFrame  # of `results.cells`
    runs: list[Run]

    @property
    def dataset(self) -> str:
        return self.runs[0].labels["dataset"]

    @property
    def pretraining(self) -> Run | ModelImport | None:
        """The first whose network a run starts from."""
        return next((run.parent for run in self.runs if run.parent and not run.fits), None)

    @cached_property
    def sizes(self) -> list[int]:
        return sorted(set(self.cells["samples"]) - {0}) or [0]

    @property
    def few(self) -> int:
        return few_shot_size(self.sizes)

    @cached_property
    def few_runs(self) -> dict[str, list[Run]]:
        """By configuration, seed by seed. One that needs no samples is always among them."""
        found: dict[str, list[Run]] = {}
        for run in self.runs:
            if run.samples in (0, self.few):
                found.setdefault(run.config.name, []).append(run)
        return found

    @cached_property
    def _by_place(self) -> dict[tuple[Any, ...], Any]:
        return {(c.config, c.samples, c.channel, c.rollout, c.split): c for c in self.cells.itertuples()}

    @cached_property
    def _by_merit(self) -> list[Any]:
        ranked = aggregation.rank_cells(self.cells, self.results.case).query("rollout == 1")
        return list(ranked.sort_values(["exploded", "marked", "worst"], kind="stable").itertuples())

    def cell(
        self, config: str, samples: int, channel: str = ALL_FIELDS, rollout: int = 1, split: str = VALIDATION
    ) -> Any:
        """None if it has no result."""
        return self._by_place.get((config, samples, channel, rollout, split))

    def best(self, samples: int) -> Any:
        """The cell with the lowest next-step error in its worst field, or None. Marked ones come last."""
        return next((cell for cell in self._by_merit if cell.samples in (0, samples)), None)

    def samples_to_match(self, samples: int, channel: str) -> str:
        """The smallest size of the grid at which C0 is as good as C1 is with `samples`."""
        goal = self.cell("C1", samples, channel)
        tried = [cell for size in self.sizes if (cell := self.cell(baseline().name, size, channel))]
        if goal is None or goal.marked or not tried or math.isnan(goal.error_percent):
            return MISSING
        matching = (cell for cell in tried if cell.error_percent <= goal.error_percent and not cell.marked)
        return next((f"{cell.samples:,}" for cell in matching), f"more than {tried[-1].samples:,}")

    def row(self, samples: int, channel: str = ALL_FIELDS) -> list[str]:
        """Under `header(results)`."""
        if (best := self.best(samples)) is None:
            return [f"{samples:,}", *[MISSING] * (len(_best_header(self.results)) - 1)]
        cell, scratch = self.cell(best.config, best.samples, channel), self.cell(baseline().name, samples, channel)
        change = cell.shown_change if cell else math.nan
        if best.samples == 0 and cell and scratch and not (cell.marked or scratch.marked) and scratch.error_percent:
            change = 100 * (cell.error_percent / scratch.error_percent - 1)  # no C0 has its size, to pair seeds with
        row = [f"{samples:,}", best.config, _error_text(cell), _error_text(scratch), gain_text(change)]
        row += [self.samples_to_match(samples, channel), persistence_text(cell)]
        for rollout, split in _other_rollouts(self.results):
            other = self.cell(best.config, best.samples, channel, rollout, split)
            row += [_error_text(other), persistence_text(other)]
        return row


def _error_text(cell: Any) -> str:
    return cell_text(cell, spread=True, change=False)


def _other_rollouts(results: Results) -> list[tuple[int, str]]:
    splits = (VALIDATION, TEST) if results.has_test else (VALIDATION,)
    return [(rollout, split) for split in splits for rollout in results.rollouts][1:]


def _best_header(results: Results) -> list[str]:
    further = [f"{'test, ' * (split == TEST)}rollout {rollout}" for rollout, split in _other_rollouts(results)]
    return [*_BEST_HEADER, *(text for name in further for text in (name, "no change"))]


def case_summaries(results: Results) -> list[CaseSummary]:
    finished = results.places.loc[results.scores["place"].unique()]
    places, found = {key: part.index for key, part in finished.groupby(results.case)}, []
    for key, cells in results.cells[results.cells["seeds"] > 0].groupby(results.case, sort=False):
        title = ", ".join([dataset_title(next(cells.itertuples())), *sweep_labels(results.case[1:], key[1:])])
        found.append(CaseSummary(results, title, cells, [results.workspace.runs[place] for place in places[key]]))
    return found


def best_table(results: Results, found: list[CaseSummary]) -> Table:
    return _best_table(results, "With few samples", [(outcome, outcome.few) for outcome in found], titled=True)


def best_table_by_size(outcome: CaseSummary) -> Table:
    return _best_table(outcome.results, outcome.title, [(outcome, size) for size in outcome.sizes], titled=False)


def _best_table(results: Results, title: str, places: list[tuple[CaseSummary, int]], *, titled: bool) -> Table:
    named = any(len(results.lines(outcome.dataset)) > 1 for outcome, _ in places)
    rows, best = [], []
    for outcome, samples in places:
        winner, channels = outcome.best(samples), results.lines(outcome.dataset)
        for channel in channels:
            start = [outcome.title] * titled + [channel_label(channel, channels)] * named
            rows.append([*start, *outcome.row(samples, channel)])
            is_sound = winner and channel == ALL_FIELDS and not (winner.marked or winner.exploded)
            best.append(len(start) + 1 if is_sound else None)
    return Table(
        title, ["dataset"] * titled + ["field"] * named + _best_header(results), rows, best, max(titled + named, 1)
    )


def all_tables(results: Results, *, spread: bool = True) -> Iterator[Table]:
    """Every table of a study: on the validation set, on the test set, and at the best swept settings."""
    for (dataset, split), cells in results.cells.groupby(["dataset", "split"], sort=False):
        yield _error_table(results, str(dataset), str(split), cells, spread)
    yield from tuned_tables(results, spread=spread)


def _error_table(results: Results, dataset: str, split: str, part: pd.DataFrame, spread: bool) -> Table:
    keys, channels = [*results.case[1:], "rollout", "samples"], results.lines(dataset)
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
        # Emphasis is a choice, and nothing is chosen by test errors.
        sound = [cell for cell in scored if cell.error_percent <= 100 and not cell.marked and split != TEST]
        winner = min(sound, key=lambda cell: cell.error_percent, default=None)
        best.append(len(start) + configs.index(winner.config) if winner else None)
    title = dataset_title(cell) + f": {split} set" * (TEST in results.splits(dataset))
    return Table(title, [*keys, *["field"] * named, *configs, "no change"], rows, best, len(keys) + named)


_KIND = "model.kind"  # architectures are compared with each other, and not chosen among

_CHOSEN = (
    "Each configuration is at the swept setting with its lowest validation error{}, and the gain is against C0 at "
    "its own best setting. "
)
_WITH_TEST_SET = "The test set had no part in the choice."
_OPTIMISTIC = "The validation errors made the choice, so they are optimistic. A test set gives figures that are not."


def untuned_keys(results: Results) -> list[str]:
    """The columns of `results.case` among whose values nothing is chosen."""
    return [key for key in results.case if key in ("dataset", _KIND)]


def tuned_cells(results: Results) -> pd.DataFrame:
    """The chosen rows of `results.cells`, with changes against C0 at its own choice."""
    keys, fixed = [*results.case, *CELL_KEYS], untuned_keys(results)
    chosen = aggregation.rank_cells(results.cells, results.case).drop_duplicates([*fixed, *CELL_KEYS])[keys]
    return aggregation.mean_over_seeds(results.seeds.merge(chosen), results.planned.merge(chosen), fixed)


def tuned_tables(results: Results, *, spread: bool = True, only_few: bool = False) -> Iterator[Table]:
    """One per dataset, if the study has a sweep. With `only_few` each has one sample size."""
    for dataset, part in tuned_cells(results).groupby("dataset", sort=False) if results.case[1:] else ():
        shown = part[part["samples"].isin([0, few_shot_size(part["samples"])])] if only_few else part
        yield _tuned_table(results, str(dataset), shown, spread)


def _tuned_table(results: Results, dataset: str, part: pd.DataFrame, spread: bool) -> Table:
    kinds, channels, splits = untuned_keys(results)[1:], results.lines(dataset), results.splits(dataset)
    settings, named = [key for key in results.case[1:] if key not in kinds], len(channels) > 1
    keys, idle = ["rollout", "samples", "config", *kinds], _settings_without_effect(results, dataset, settings)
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
        row += ["any" if (key, *run) in idle else setting_text(value) for key, value in chosen]
        for one in (by_split[split] for split in splits):
            row += [cell_text(one, spread=spread, change=False), gain_text(one.shown_change), persistence_text(one)]
        rows.append(row)
    header = [*keys, *["field"] * named, *settings]
    for split in splits:
        header += (
            [split, "gain over C0", "no change"] if split == VALIDATION else [split, "test gain", "test no change"]
        )
    note = _CHOSEN.format(" in its worst field" * named) + (_WITH_TEST_SET if TEST in splits else _OPTIMISTIC)
    title = f"{dataset_title(cell)}: each at its best setting"
    return Table(title, header, rows, [None] * len(rows), len(keys) + named, note)


def _settings_without_effect(results: Results, dataset: str, settings: list[str]) -> set[tuple[Any, ...]]:
    """(setting, configuration, and kind if that is swept) where all the setting's values are the same runs."""
    places = results.places[results.places["dataset"] == dataset]
    return {
        (setting, *key)
        for key, runs in places.groupby(["config", *untuned_keys(results)[1:]])
        for setting in settings
        if runs[setting].nunique() > 1 and runs["id"].nunique() == runs.groupby(setting)["id"].nunique().min()
    }
