"""What the methods that pretrain by themselves have learned, from the curves that they leave."""

import contextlib
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from prelowd_hpc.errors import DamagedError
from prelowd_hpc.experiments.study.spacing import GridSteps, steps_of
from prelowd_hpc.experiments.study.tasks import DataImport, Run
from prelowd_hpc.experiments.workspace import LEARNED, Workspace
from prelowd_hpc.io.records import read_record
from prelowd_hpc.report import drawing
from prelowd_hpc.report.drawing import LineStyles

_TRUTH: dict[str, Any] = {"color": "#777777", "linewidth": 4, "alpha": 0.45, "zorder": 1.5, "label": "truth"}


class Learned(NamedTuple):
    title: str
    steps: GridSteps
    record: dict[str, Any]


def learned(workspace: Workspace) -> Iterator[Learned]:
    """The first pretraining on each set of lines. A missing or damaged file costs only its picture."""
    first = {task.data.id: task for task in reversed(workspace.tasks) if isinstance(task, Run) and not task.fits}
    for run in (run for run in reversed(first.values()) if run.stage == "pretrain"):
        name = run.data.parts[0].path[0].rpartition("/")[2] if isinstance(run.data, DataImport) else run.data.name
        with contextlib.suppress(FileNotFoundError, DamagedError):
            yield Learned(name, steps_of(run.data), read_record(workspace.folder(run) / LEARNED))


def draw(found: list[Learned], looks: LineStyles) -> Figure:
    ((title, steps, record),) = found
    figure, panels = drawing.panels([""] * len(record["panels"]))
    figure.supxlabel(textwrap.fill(f"Lines of {title}. {record['summary']}", 110), size="medium")
    for axes, panel in zip(panels, record["panels"], strict=True):
        (x_label, x_unit), (y_label, y_unit) = (_axis(steps, *panel[side]) for side in "xy")
        x, names = x_unit * np.array(panel["at"]), panel["names"]
        for number, curve in enumerate(panel["model"]):
            label, colour = (f"learned, {names[number]}", f"C{number + 1}") if len(names) > 1 else ("learned", "C0")
            axes.plot(x, y_unit * np.array(curve), label=label, color=colour)
        for curve in panel.get("truth", ()):
            axes.plot(x, y_unit * np.array(curve), **_TRUTH)
        axes.axhline(0, color="black", linewidth=0.5)
        axes.set(xlabel=x_label, ylabel=y_label)
    drawing.add_legend(figure)
    return figure


def _axis(steps: GridSteps, name: str, length: int, time: int) -> tuple[str, float]:
    """Its label, and the factor from cells and snapshots, for a quantity with these powers of length and time."""
    counted = ["cells"] * bool(length and not steps.knows_spacing) + ["snapshots"] * bool(time and not steps.knows_dt)
    factor = steps.spacing[0] ** (length * steps.knows_spacing) * steps.dt ** (time * steps.knows_dt)
    return f"{name} (in {' and '.join(counted)})" if counted else name, factor
