"""Inside single runs, mostly from the small files that they leave beside their results."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from prelowd_hpc.errors import check_format
from prelowd_hpc.experiments.study.tasks import Task
from prelowd_hpc.experiments.workspace import EXAMPLE, HISTORY
from prelowd_hpc.io.records import FORMAT_VERSION
from prelowd_hpc.plugins.architecture import GROUPS
from prelowd_hpc.report import drawing
from prelowd_hpc.report.fields import draw_comparison
from prelowd_hpc.report.views import Looks, View

_GREY = "#777777"
_SPECTRUM_RANGE = 1e-14  # below this share of the largest energy lies the rounding of float32


def losses(views: list[View], looks: Looks) -> Figure:
    figure, panels = drawing.panels([view.few_title for view in views])
    for axes, view in zip(panels, views, strict=True):
        for number, (config, runs) in enumerate(view.outcome.few_runs.items()):
            _plot_loss(axes, _arrays(view, runs[0], HISTORY), looks[config] | drawing.sparse_markers(number, 400))
        _label_steps(axes, "loss (%)")
    drawing.add_legend(figure)
    return figure


def source_losses(views: list[View], looks: Looks) -> Figure:
    figure, panels = drawing.panels([f"{view.outcome.title}\npretraining" for view in views])
    for axes, view in zip(panels, views, strict=True):
        if parent := view.outcome.pretraining:
            _plot_loss(axes, _arrays(view, parent, HISTORY), {"color": _GREY})
        _label_steps(axes, "loss (%)")
    return figure


def validations(views: list[View], looks: Looks) -> Figure:
    figure, panels = drawing.panels([view.few_title for view in views])
    for axes, view in zip(panels, views, strict=True):
        for number, (config, runs) in enumerate(view.outcome.few_runs.items()):
            if len(errors := (history := _arrays(view, runs[0], HISTORY)).get("validation", ())):
                look = looks[config] | drawing.sparse_markers(number, len(errors))
                axes.plot(history["validation_step"], 100 * errors, **look)
        _label_steps(axes, "next-step validation error (%)")
    drawing.add_legend(figure)
    return figure


def _plot_loss(axes: Axes, history: dict[str, Any], look: dict[str, Any]) -> None:
    if history:
        smooth = 100 * pd.Series(history["loss"]).rolling(20, min_periods=1).mean().to_numpy()
        every = max(1, len(smooth) // 400)
        axes.plot(np.arange(1, len(smooth) + 1)[::every], smooth[::every], **look)


def _label_steps(axes: Axes, label: str) -> None:
    if axes.has_data():
        axes.set_xlabel("step")
        drawing.error_axis(axes, np.inf, label)


def examples(views: list[View], looks: Looks) -> Figure:
    found = []
    for view in views:
        outcome = view.outcome
        if not (best := outcome.best(outcome.few)):
            continue
        run = outcome.few_runs[best.config][0]
        example, place = _arrays(view, run, EXAMPLE), run.domain.channels.index(view.channel)
        if "fields" in example or (example and place == 0):  # format 1 kept only the first channel
            pair = example["fields"][1:, place] if "fields" in example else (example["truth"], example["prediction"])
            title = view.title(f"{best.config} with {best.samples} samples, after {example['steps']} steps")
            found.append((title.replace("\n", ": "), pair))
    figure = Figure(figsize=(9, 2.7 * max(len(found), 1)))
    for row, (title, pair) in zip(figure.subfigures(max(len(found), 1), squeeze=False).flat, found, strict=False):
        row.suptitle(title)
        draw_comparison(row.subplots(1, 3), *pair)
    return figure


def spectra(views: list[View], looks: Looks) -> Figure:
    figure, panels = drawing.panels([view.few_title for view in views])
    for axes, view in zip(panels, views, strict=True):
        first = None
        for number, (config, runs) in enumerate(view.outcome.few_runs.items()):
            if (stored := _arrays(view, runs[0], EXAMPLE).get("spectra")) is not None:
                three = stored[:, runs[0].domain.channels.index(view.channel), 1:].astype(float)
                waves, first = np.arange(1, three.shape[1] + 1), three if first is None else first
                axes.plot(waves, three[2], **looks[config], **drawing.sparse_markers(number, len(waves)))
        if first is None:
            continue
        axes.plot(waves, first[0], **drawing.NO_CHANGE)
        axes.plot(waves, first[1], color=_GREY, linewidth=4, alpha=0.45, zorder=1.5, label="truth")
        axes.set(xlabel="waves across the longest axis", ylabel="energy")
        axes.locator_params(axis="x", integer=True)
        if (low := axes.dataLim.minposy) < np.inf:
            peak = first[:2].max() or axes.dataLim.y1
            axes.set_yscale("log")
            axes.set_ylim(max(low, _SPECTRUM_RANGE * peak) / 3, 3 * min(axes.dataLim.y1, 1e4 * peak))
            axes.yaxis.set_major_formatter("{x:.0e}")
            axes.tick_params(axis="y", which="minor", labelleft=False)
    drawing.add_legend(figure)
    return figure


def weights(views: list[View], looks: Looks) -> Figure:
    figure, panels = drawing.panels([f"{view.outcome.title}\n{view.outcome.few} samples" for view in views])
    for axes, view in zip(panels, views, strict=True):
        changes = {
            config: pd.DataFrame([view.outcome.results.record(run)["weight_change"] for run in runs]).mean()
            for config, runs in view.outcome.few_runs.items()
        }
        names = _in_order(list(dict.fromkeys(name for change in changes.values() for name in change.index)))
        table = 100 * pd.DataFrame(changes, dtype=float).reindex(names).T.dropna(how="all")
        if table.empty:
            continue
        values = table.where(table > 0).to_numpy()
        axes.imshow(np.log10(values), cmap="Blues", vmin=-1, vmax=4, aspect="auto")
        for row, column in np.argwhere(np.isfinite(values)):
            value = values[row, column]
            text, colour = f"{value:.{0 if value >= 9.5 else 1}f}", "white" if value > 300 else "black"
            axes.text(column, row, text, ha="center", va="center", size=7, color=colour, in_layout=False)
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right")
        axes.set_yticks(range(len(table)), list(table.index))
        axes.grid(visible=False)
    return figure


def _in_order(names: list[str]) -> list[str]:
    """As the network has them, but with the layers' groups together and from first to last."""
    layers, others = [name for name in GROUPS if name in names], [name for name in names if name not in GROUPS]
    start = min(map(names.index, layers), default=0)
    return [*others[:start], *layers, *others[start:]]


def _arrays(view: View, task: Task, name: str) -> dict[str, Any]:
    """A missing or damaged file costs only its picture."""
    path: Path = view.outcome.results.workspace.folder(task) / name
    try:
        with np.load(path) as file:
            arrays = dict(file)
        version = int(arrays["format_version"])
    except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile):
        return {}
    check_format(version, FORMAT_VERSION, path)
    return arrays
