"""The figure of a learned right-hand side, from the curves that a method stores when it pretrains by itself."""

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


class LearnedCurves(NamedTuple):
    """The curves that one pretraining stored.

    Attributes:
        title: The name of its training data.
        steps: The grid spacing and time step of that data, where known.
        record: A `summary`, and `panels` of curves in units of grid cells and snapshots.
    """

    title: str
    steps: GridSteps
    record: dict[str, Any]


def read_curves(workspace: Workspace) -> Iterator[LearnedCurves]:
    """Read, for each source dataset, the curves of the first pretraining that has readable ones."""
    shown = set()
    for run in workspace.tasks:
        if not isinstance(run, Run) or run.stage != "pretrain" or run.data.id in shown:
            continue
        with contextlib.suppress(FileNotFoundError, DamagedError):  # a neural operator's pretraining stores none
            record = read_record(workspace.folder(run) / LEARNED)
            shown.add(run.data.id)
            name = run.data.parts[0].path[0].rpartition("/")[2] if isinstance(run.data, DataImport) else run.data.name
            yield LearnedCurves(name, steps_of(run.data), record)


def plot_curves(found: list[LearnedCurves], styles: LineStyles) -> Figure:
    """Plot the one item of `found`: each learned curve beside the true one, in the data's units where known."""
    ((title, steps, record),) = found
    figure, all_axes = drawing.subplots([""] * len(record["panels"]))
    figure.supxlabel(textwrap.fill(f"Learned from {title}. {record['summary']}", 110), size="medium")
    for axes, panel in zip(all_axes, record["panels"], strict=True):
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
    """Label a quantity of dimension length^`length` time^`time`.

    Returns:
        The label, and the factor that converts the quantity from grid cells and snapshots to the data's units.
    """
    counted = ["cells"] * bool(length and not steps.knows_spacing) + ["snapshots"] * bool(time and not steps.knows_dt)
    factor = steps.spacing[0] ** (length * steps.knows_spacing) * steps.dt ** (time * steps.knows_dt)
    return f"{name} (in {' and '.join(counted)})" if counted else name, factor
