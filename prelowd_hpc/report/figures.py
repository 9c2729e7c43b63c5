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
from prelowd_hpc.report.tables import FEW_SAMPLES, CaseSummary

log = logging.getLogger(__name__)


FILE_TYPES = ("png", "pdf")

_PER_FIGURE = 6
_CAPTIONS = {  # by section, with which a figure's name starts
    "errors": "Means over seeds; the spread is from the lowest to the highest seed. Errors above both 100% and "
    f"twice no change's are left out, and so are sizes below {FEW_SAMPLES} samples if there are two larger ones. "
    "The tables have them all.",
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


def _figure_files(folder: Path) -> list[Path]:
    return [path for kind in FILE_TYPES for path in folder.glob(f"*.{kind}") if _section(path.stem) in _CAPTIONS]


@dataclass(frozen=True)
class PlannedFigure:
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


def plan_figures(results: Results, outcomes: list[CaseSummary]) -> Iterator[PlannedFigure]:
    looks = {
        name: drawing.in_current_style(look) for name, look in drawing.line_styles(results.places["config"]).items()
    }
    for name, items, draw in _figure_contents(results, outcomes):
        for number, group in enumerate(_groups(items), start=1):
            sources = short_hash([_sources(results, _section(name), item[0], item) for item in group])
            yield PlannedFigure(
                name if number == 1 else f"{name}-{number}", functools.partial(draw, group, looks), sources
            )


def _sources(results: Results, section: str, outcome: Any, item: Any) -> Any:
    if section == "learned":
        return repr(item)
    if not isinstance(outcome, CaseSummary):
        return [item.title, item.setting, results.reader.stamps]
    runs = outcome.runs if section == "errors" else [run for runs in outcome.few_runs.values() for run in runs]
    parent = outcome.pretraining and outcome.pretraining.id
    return [outcome.title, outcome.few, item[1], parent, [results.reader.stamps[run.id] for run in runs]]


def _figure_contents(
    results: Results, outcomes: list[CaseSummary]
) -> Iterator[tuple[str, list[Any], Callable[[Any, LineStyles], Figure]]]:
    by_equation: dict[str, list[CaseSummary]] = {}
    for outcome in outcomes:
        pde = outcome.cells["pde"].iloc[0]
        by_equation.setdefault("own-data" if pd.isna(pde) else pde, []).append(outcome)
    for pde, group in by_equation.items():
        yield f"errors-{pde}", panels_with_fields(group), plots.error_vs_samples
    wholes, fields = [Panel(outcome) for outcome in outcomes], panels_of_fields(outcomes)
    parameters = [(outcome, name) for outcome in outcomes for name in outcome.runs[0].domain.parameters]
    yield "sweep", plots.sweep_slices(results), plots.error_vs_setting
    yield "parameters", parameters, plots.error_vs_parameter
    yield "rollout", panels_with_fields(outcomes) if results.rollouts[-1] > 1 else [], plots.error_vs_step
    yield "loss", wholes, plots.training_losses
    yield "loss-pretraining", wholes, plots.pretraining_losses
    yield "validation", wholes, plots.validation_curves
    yield "examples", fields, plots.example_predictions
    yield "spectra", fields, plots.energy_spectra
    for number, one in enumerate(learned.learned(results.workspace), start=1):
        yield f"learned-{number}", [one], learned.draw
    yield "weights", wholes, plots.weight_changes
    yield "cost", wholes, plots.error_vs_cost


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


def save_figures(
    results: Results, sketches: Sequence[PlannedFigure], folder: OutputFolder
) -> dict[str, list[dict[str, str]]]:
    """Inside `styles.house_style`. Returns what the page shows of them, by section."""
    memo = results.reader.memo("figures")
    style = short_hash(
        [matplotlib.__version__, sorted(repr(one) for one in dict.items(matplotlib.rcParams) if one[0] != "backend")]
    )

    def paths(sketch: PlannedFigure) -> list[Path]:
        return [folder.folder / name for name in sketch.files]

    def state(sketch: PlannedFigure) -> list[str | None]:
        return [style, sketch.sources, *map(stamp, paths(sketch))]

    before = memo.read()
    due = [sketch for sketch in sketches if before.get(sketch.name, [None])[:-1] != state(sketch)]
    lacking = {sketch.name: before[sketch.name][-1] for sketch in sketches if sketch not in due}
    current = {name for one in sketches if one not in due for name in one.files}
    folder.remove(path.name for path in _figure_files(folder.folder) if path.name not in current)
    lacking |= zip([one.name for one in due], parallel_map(lambda one: _save(one, folder), due, 2), strict=True)
    memo.write({sketch.name: [*state(sketch), lacking[sketch.name]] for sketch in sketches})
    if letters := "".join(sorted({*"".join(lacking.values())})):
        log.warning(
            "No font on this machine has %s, so the figures show boxes for these; the page's text has them. Put a "
            "font that does, such as Noto Sans CJK, into ~/.fonts, and delete Matplotlib's list of fonts in %s.",
            letters[:20],
            matplotlib.get_cachedir(),
        )
    sections: dict[str, list[dict[str, str]]] = {}
    for sketch in sketches:
        if folder.is_ours((picture := paths(sketch)[0]).name):
            png = base64.b64encode(picture.read_bytes()).decode()
            sections.setdefault(sketch.section, []).append({"name": sketch.name, "caption": sketch.caption, "png": png})
    return sections


def _save(sketch: PlannedFigure, folder: OutputFolder) -> str:
    """Unless it is empty. Returns the letters that no font has."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        figure = sketch.draw()
        if any(axes.has_data() for axes in figure.axes):
            # Laying out takes longer than drawing, and holds for every type.
            if engine := figure.get_layout_engine():
                engine.execute(figure)
            for name in sketch.files:
                with matplotlib.rc_context({"figure.constrained_layout.use": False}), folder.writing(name) as temporary:
                    figure.set_layout_engine(None)
                    figure.savefig(temporary, format=Path(name).suffix[1:])
    letters = set()
    for message in dict.fromkeys(str(one.message) for one in caught if one.category is UserWarning):
        if glyph := re.match(r"Glyph (\d+)", message):
            letters.add(chr(int(glyph[1])))
        else:
            log.warning("Of the figure %s, Matplotlib says: %s", sketch.name, message)
    return "".join(letters)
