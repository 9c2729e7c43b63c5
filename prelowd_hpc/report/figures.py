"""Which figures a report has, and saving them. A figure whose results are unchanged is not drawn again."""

import base64
import functools
import itertools
import logging
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from prelowd_hpc.experiments.study.tasks import short_hash
from prelowd_hpc.experiments.task_state import stamp
from prelowd_hpc.io.outputs import OutputFolder
from prelowd_hpc.report import drawing, learned, plots
from prelowd_hpc.report.drawing import LineStyles
from prelowd_hpc.report.plots import Panel, panels_of_fields, panels_with_fields
from prelowd_hpc.report.reading import parallel_map
from prelowd_hpc.report.results import Results
from prelowd_hpc.report.tables import FEW_SHOT_SAMPLES, CaseSummary

log = logging.getLogger(__name__)


FILE_TYPES = ("png", "pdf")

_PER_FIGURE = 6
_CAPTIONS = {  # by section, which is the first word of a figure's name
    "errors": "Validation error against the number of training samples: the mean over seeds, and the range from the "
    "lowest to the highest seed. Errors above both 100% and twice that of persistence are left out, and so are sizes "
    f"below {FEW_SHOT_SAMPLES} samples if there are two larger ones. The tables have them all.",
    "sweep": "Validation error against each swept setting, the mean over seeds. Other swept settings are at their best "
    "values. Points are marked as in the tables.",
    "parameters": "Each validation trajectory's rollout error against its parameters, the mean over seeds.",
    "rollout": "Error at each step of a rollout, the mean over seeds. A line that leaves at the top goes on rising.",
    "loss": "Training loss of the first seed, as a moving average over 20 optimiser steps.",
    "validation": "Error on a few validation snapshots while the first seed trained. It did not steer the training.",
    "examples": "The first validation trajectory, as the best configuration's first seed predicts it.",
    "spectra": "Energy spectra of the first validation trajectory at the end of a rollout: the truth, and the "
    "prediction of each configuration's first seed.",
    "learned": "The right-hand side that the first seed learned from the 1D data, beside the true one where that is "
    "known. The reaction term is the right-hand side of a constant field, with the other fields at mid-range. Speed "
    "and diffusivity come from the linearisation about the mid-range state, with one curve for each wave family.",
    "weights": "The relative change |after - before| / |before| of each group of weights in training, in percent. "
    "Blank groups were frozen.",
    "cost": "Next-step error against the number of trainable parameters, and against the training time.",
}


def _section(name: str) -> str:
    return name.partition("-")[0]


def _figure_files(folder: Path) -> list[Path]:
    return [path for kind in FILE_TYPES for path in folder.glob(f"*.{kind}") if _section(path.stem) in _CAPTIONS]


@dataclass(frozen=True)
class PlannedFigure:
    """A figure that has not been drawn yet.

    Attributes:
        name: The stem of its files.
        draw: Draws it. Call this inside `drawing.figure_style`.
        sources: A hash of the results that it shows, which tells whether it must be drawn again.
    """

    name: str
    draw: Callable[[], Figure]
    sources: str

    @property
    def section(self) -> str:
        """The section of the page that shows it."""
        return _section(self.name)

    @property
    def files(self) -> list[str]:
        """The names of its PNG and PDF files."""
        return [f"{self.name}.{kind}" for kind in FILE_TYPES]

    @property
    def caption(self) -> str:
        """The text under it on the page."""
        return _CAPTIONS[self.section]


def plan_figures(results: Results, cases: list[CaseSummary]) -> Iterator[PlannedFigure]:
    """Plan every figure of the report for these cases, without drawing any."""
    styles = {
        name: drawing.in_current_style(style)
        for name, style in drawing.line_styles(results.coordinates["config"]).items()
    }
    for name, items, draw in _figure_contents(results, cases):
        for number, group in enumerate(_groups(items), start=1):
            sources = short_hash([_sources(results, _section(name), item[0], item) for item in group])
            yield PlannedFigure(
                name if number == 1 else f"{name}-{number}", functools.partial(draw, group, styles), sources
            )


def _sources(results: Results, section: str, case: Any, item: Any) -> Any:
    """Collect what one item of a figure depends on: its labels, and the stamps of the result files that it shows."""
    if section == "learned":
        return repr(item)
    if not isinstance(case, CaseSummary):
        return [item.title, item.setting, results.reader.stamps]
    runs = [run for run in case.runs if section == "errors" or run.samples in (0, case.few_shot)]
    parent = case.pretraining and case.pretraining.id
    return [case.title, case.few_shot, item[1], parent, [results.reader.stamps[run.id] for run in runs]]


def _figure_contents(
    results: Results, cases: list[CaseSummary]
) -> Iterator[tuple[str, list[Any], Callable[[Any, LineStyles], Figure]]]:
    """Yield for each kind of figure its name, the items to show, and the function that plots a list of them."""
    by_equation: dict[str, list[CaseSummary]] = {}
    for case in cases:
        pde = case.cells["pde"].iloc[0]
        by_equation.setdefault("own-data" if pd.isna(pde) else pde, []).append(case)
    for pde, group in by_equation.items():
        yield f"errors-{pde}", panels_with_fields(group), plots.error_vs_samples
    overall, fields = [Panel(case) for case in cases], panels_of_fields(cases)
    parameters = [(case, name) for case in cases for name in case.runs[0].domain.parameters]
    yield "sweep", plots.sweep_slices(results), plots.error_vs_setting
    yield "parameters", parameters, plots.error_vs_parameter
    yield "rollout", panels_with_fields(cases) if results.rollouts[-1] > 1 else [], plots.error_vs_step
    yield "loss", overall, plots.training_losses
    yield "loss-pretraining", overall, plots.pretraining_losses
    yield "validation", overall, plots.validation_curves
    yield "examples", fields, plots.example_predictions
    yield "spectra", fields, plots.energy_spectra
    for number, one in enumerate(learned.read_curves(results.workspace), start=1):
        if one.record["panels"]:
            yield f"learned-{number}", [one], learned.plot_curves
    yield "weights", overall, plots.weight_changes
    yield "cost", overall, plots.error_vs_cost


def _groups(items: list[Any]) -> Iterator[list[Any]]:
    """Split items into groups that fit one figure. The fields of one case stay together where they can."""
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


def save_figures(
    results: Results, plan: Sequence[PlannedFigure], folder: OutputFolder
) -> dict[str, list[dict[str, str]]]:
    """Draw and write the figures that are out of date, and remove those that the report no longer has.

    Call this inside `drawing.figure_style`.

    Returns:
        By section of the page, each figure's `name`, `caption` and base64-encoded `png`.
    """
    cache = results.reader.cache("figures")
    style = short_hash(
        [matplotlib.__version__, sorted(repr(one) for one in dict.items(matplotlib.rcParams) if one[0] != "backend")]
    )

    def paths(planned: PlannedFigure) -> list[Path]:
        return [folder.folder / name for name in planned.files]

    def state(planned: PlannedFigure) -> list[str | None]:
        return [style, planned.sources, *map(stamp, paths(planned))]

    before = cache.read()
    outdated = [planned for planned in plan if before.get(planned.name, [None])[:-1] != state(planned)]
    missing_glyphs = {planned.name: before[planned.name][-1] for planned in plan if planned not in outdated}
    current = {name for one in plan if one not in outdated for name in one.files}
    folder.remove(path.name for path in _figure_files(folder.folder) if path.name not in current)
    missing_glyphs |= zip(
        [one.name for one in outdated], parallel_map(lambda one: _save(one, folder), outdated, 2), strict=True
    )
    cache.write({planned.name: [*state(planned), missing_glyphs[planned.name]] for planned in plan})
    if letters := "".join(sorted({*"".join(missing_glyphs.values())})):
        log.warning(
            "The figures' font lacks %s, so they show boxes for these; the page's text has them. Name an installed "
            "font that has them in a file for --style, as in `font.family: DejaVu Sans, Noto Sans CJK SC`.",
            letters[:20],
        )
    sections: dict[str, list[dict[str, str]]] = {}
    for planned in plan:
        if folder.is_ours((picture := paths(planned)[0]).name):
            png = base64.b64encode(picture.read_bytes()).decode()
            sections.setdefault(planned.section, []).append(
                {"name": planned.name, "caption": planned.caption, "png": png}
            )
    return sections


def _save(planned: PlannedFigure, folder: OutputFolder) -> str:
    """Draw a figure and write its files, unless it has no data. Returns the characters that its font lacks."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        figure = planned.draw()
        if any(axes.has_data() for axes in figure.axes):
            # Laying out takes longer than drawing, and holds for every type.
            if engine := figure.get_layout_engine():
                engine.execute(figure)
            for name in planned.files:
                with matplotlib.rc_context({"figure.constrained_layout.use": False}), folder.writing(name) as temporary:
                    figure.set_layout_engine(None)
                    figure.savefig(temporary, format=Path(name).suffix[1:])
    letters = set()
    for message in dict.fromkeys(str(one.message) for one in caught if one.category is UserWarning):
        if glyph := re.match(r"Glyph (\d+)", message):
            letters.add(chr(int(glyph[1])))
        else:
            log.warning("Matplotlib warns of the figure %s: %s", planned.name, message)
    return "".join(letters)
