"""What a study says, case by case: the best configuration, its gain, and what pretraining is worth in samples."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from prelowd_hpc.experiments.study.tasks import ModelImport, Run
from prelowd_hpc.plugins.method import baseline
from prelowd_hpc.report import means
from prelowd_hpc.report.entries import WHOLE, channel_label
from prelowd_hpc.report.frames import Results
from prelowd_hpc.report.means import TEST, VALIDATION
from prelowd_hpc.report.texts import MISSING, Table, cell_text, dataset_title, gain_text, no_change_text, swept_texts

FEW = 4  # samples: the smallest size in the paper's figures

_HEADER = ["samples", "best", "its error", "C0's error", "gain over C0", "samples for C0 to match C1", "no change"]


def few_of(samples: Iterable[int]) -> int:
    """The sample size that stands for the others where there is room for only one."""
    sizes = sorted(set(samples))
    return next((size for size in sizes if size >= FEW), sizes[-1])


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
        return few_of(self.sizes)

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
        ranked = means.by_merit(self.cells, self.results.case).query("rollout == 1")
        return list(ranked.sort_values(["exploded", "marked", "worst"], kind="stable").itertuples())

    def cell(self, config: str, samples: int, channel: str = WHOLE, rollout: int = 1, split: str = VALIDATION) -> Any:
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

    def row(self, samples: int, channel: str = WHOLE) -> list[str]:
        """Under `header(results)`."""
        if (best := self.best(samples)) is None:
            return [f"{samples:,}", *[MISSING] * (len(header(self.results)) - 1)]
        cell, scratch = self.cell(best.config, best.samples, channel), self.cell(baseline().name, samples, channel)
        change = cell.shown_change if cell else math.nan
        if best.samples == 0 and cell and scratch and not (cell.marked or scratch.marked) and scratch.error_percent:
            change = 100 * (cell.error_percent / scratch.error_percent - 1)  # no C0 has its size, to pair seeds with
        row = [f"{samples:,}", best.config, _text(cell), _text(scratch), gain_text(change)]
        row += [self.samples_to_match(samples, channel), no_change_text(cell)]
        for rollout, split in _further(self.results):
            other = self.cell(best.config, best.samples, channel, rollout, split)
            row += [_text(other), no_change_text(other)]
        return row


def _text(cell: Any) -> str:
    return cell_text(cell, spread=True, change=False)


def _further(results: Results) -> list[tuple[int, str]]:
    splits = (VALIDATION, TEST) if results.has_test else (VALIDATION,)
    return [(rollout, split) for split in splits for rollout in results.rollouts][1:]


def header(results: Results) -> list[str]:
    further = [f"{'test, ' * (split == TEST)}rollout {rollout}" for rollout, split in _further(results)]
    return [*_HEADER, *(text for name in further for text in (name, "no change"))]


def outcomes(results: Results) -> list[CaseSummary]:
    finished = results.places.loc[results.scores["place"].unique()]
    places, found = {key: part.index for key, part in finished.groupby(results.case)}, []
    for key, cells in results.cells[results.cells["seeds"] > 0].groupby(results.case, sort=False):
        title = ", ".join([dataset_title(next(cells.itertuples())), *swept_texts(results.case[1:], key[1:])])
        found.append(CaseSummary(results, title, cells, [results.workspace.runs[place] for place in places[key]]))
    return found


def headline(results: Results, found: list[CaseSummary]) -> Table:
    return _table(results, "With few samples", [(outcome, outcome.few) for outcome in found], titled=True)


def by_size(outcome: CaseSummary) -> Table:
    return _table(outcome.results, outcome.title, [(outcome, size) for size in outcome.sizes], titled=False)


def _table(results: Results, title: str, places: list[tuple[CaseSummary, int]], *, titled: bool) -> Table:
    named = any(len(results.lines(outcome.dataset)) > 1 for outcome, _ in places)
    rows, best = [], []
    for outcome, samples in places:
        winner, channels = outcome.best(samples), results.lines(outcome.dataset)
        for channel in channels:
            start = [outcome.title] * titled + [channel_label(channel, channels)] * named
            rows.append([*start, *outcome.row(samples, channel)])
            is_sound = winner and channel == WHOLE and not (winner.marked or winner.exploded)
            best.append(len(start) + 1 if is_sound else None)
    return Table(title, ["dataset"] * titled + ["field"] * named + header(results), rows, best, max(titled + named, 1))
