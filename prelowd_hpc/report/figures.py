"""Which figures a report has, and what they are called."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from prelowd_hpc.experiments.study.tasks import short_hash
from prelowd_hpc.report import drawing, error_figures, learned, run_figures
from prelowd_hpc.report.answers import FEW, CaseSummary
from prelowd_hpc.report.frames import Results
from prelowd_hpc.report.views import Looks, View, fields_alone, with_fields

FILE_TYPES = ("png", "pdf")

_PER_FIGURE = 6
_CAPTIONS = {  # by section, with which a figure's name starts
    "errors": "Means over seeds; the spread is from the lowest to the highest seed. Errors above both 100% and twice "
    f"no change's are left out, and so are sizes below {FEW} samples if there are two larger ones. The tables have "
    "them all.",
    "sweep": "Validation error against each swept setting, the mean over seeds. Any others are at their best. "
    "Points are marked as in the tables.",
    "parameters": "Each validation trajectory's rollout error against its parameters, the mean over seeds.",
    "rollout": "Error at each step of a rollout, the mean over seeds. A line that leaves at the top goes on rising.",
    "loss": "Training loss of the first seed, the mean of 20 steps.",
    "validation": "Error on a few validation snapshots while the first seed trained. It did not steer the training.",
    "examples": "The first validation trajectory, as the best configuration's first seed predicts it.",
    "spectra": "The first validation trajectory at the end of a rollout: the truth, and each first seed's prediction.",
    "learned": "The first seed's rate on its lines, beside the equation's where that is known. The reaction is the "
    "rate of a constant field, with the other channels at their means. Speed and diffusivity are those of small waves "
    "on the mean state, one curve for each kind of wave.",
    "weights": "|after - before| / |before| of each group of weights, in percent. Blank groups were frozen.",
    "cost": "Next-step error against what was trained, and against the time that training took.",
}


def _section(name: str) -> str:
    return name.partition("-")[0]


def figure_files(folder: Path) -> list[Path]:
    return [path for kind in FILE_TYPES for path in folder.glob(f"*.{kind}") if _section(path.stem) in _CAPTIONS]


@dataclass(frozen=True)
class Sketch:
    """A figure before it is drawn, which is to happen inside `styles.house_style`."""

    name: str
    draw: Callable[[], Figure]
    sources: str  # a hash of the files that it shows

    @property
    def section(self) -> str:
        return _section(self.name)

    @property
    def files(self) -> list[str]:
        return [f"{self.name}.{kind}" for kind in FILE_TYPES]

    @property
    def caption(self) -> str:
        return _CAPTIONS[self.section]


def sketches(results: Results, outcomes: list[CaseSummary]) -> Iterator[Sketch]:
    looks = {name: drawing.styled(look) for name, look in drawing.looks(results.places["config"]).items()}
    for name, items, draw in _plan(results, outcomes):
        for number, group in enumerate(_groups(items), start=1):
            sources = short_hash([_sources(results, _section(name), item[0], item) for item in group])
            yield Sketch(name if number == 1 else f"{name}-{number}", functools.partial(draw, group, looks), sources)


def _sources(results: Results, section: str, outcome: Any, item: Any) -> Any:
    if section == "learned":
        return repr(item)
    if not isinstance(outcome, CaseSummary):
        return [item.title, item.setting, results.reader.stamps]
    runs = outcome.runs if section == "errors" else [run for runs in outcome.few_runs.values() for run in runs]
    parent = outcome.pretraining and outcome.pretraining.id
    return [outcome.title, outcome.few, item[1], parent, [results.reader.stamps[run.id] for run in runs]]


def _plan(
    results: Results, outcomes: list[CaseSummary]
) -> Iterator[tuple[str, list[Any], Callable[[Any, Looks], Figure]]]:
    by_equation: dict[str, list[CaseSummary]] = {}
    for outcome in outcomes:
        pde = outcome.cells["pde"].iloc[0]
        by_equation.setdefault("own-data" if pd.isna(pde) else pde, []).append(outcome)
    for pde, group in by_equation.items():
        yield f"errors-{pde}", with_fields(group), error_figures.against_samples
    wholes, fields = [View(outcome) for outcome in outcomes], fields_alone(outcomes)
    parameters = [(outcome, name) for outcome in outcomes for name in outcome.runs[0].domain.parameters]
    yield "sweep", error_figures.slices(results), error_figures.against_settings
    yield "parameters", parameters, error_figures.against_parameters
    yield "rollout", with_fields(outcomes) if results.rollouts[-1] > 1 else [], error_figures.against_time
    yield "loss", wholes, run_figures.losses
    yield "loss-pretraining", wholes, run_figures.source_losses
    yield "validation", wholes, run_figures.validations
    yield "examples", fields, run_figures.examples
    yield "spectra", fields, run_figures.spectra
    for number, one in enumerate(learned.learned(results.workspace), start=1):
        yield f"learned-{number}", [one], learned.draw
    yield "weights", wholes, run_figures.weights
    yield "cost", wholes, error_figures.against_cost


def _groups(items: list[Any]) -> Iterator[list[Any]]:
    """A figure's worth at a time. Neighbours with the same first member, as a case's fields are, stay together."""
    group: list[Any] = []
    for _, same in itertools.groupby(items, key=lambda item: id(item[0])):
        if len(group) + len(together := list(same)) > _PER_FIGURE and group:
            yield group
            group = []
        group += together
        while len(group) > _PER_FIGURE:
            yield group[:_PER_FIGURE]
            group = group[_PER_FIGURE:]
    if group:
        yield group
