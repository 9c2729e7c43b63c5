"""Validation errors against samples, time, swept settings, parameters and cost. Figures are of one list each."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from prelowd_hpc.report import drawing, means, tuned
from prelowd_hpc.report.answers import FEW, CaseSummary, few_of
from prelowd_hpc.report.entries import RELATIVE, curves, whole_curve
from prelowd_hpc.report.frames import Results
from prelowd_hpc.report.texts import dataset_title, mark, setting_text, swept_texts
from prelowd_hpc.report.views import Looks, View

_OFF_THE_TOP = 1e9  # where an overflow is drawn, so that its line is seen to leave


def against_samples(views: list[View], looks: Looks) -> Figure:
    rollouts = views[0].outcome.results.rollouts
    places = [(view, rollout) for view in views for rollout in rollouts]
    figure, panels = drawing.panels([view.title(f"rollout {n}") for view, n in places], len(rollouts), height=3.2)
    for axes, (view, rollout) in zip(panels, places, strict=True):
        cells, sizes = view.cells(rollout).copy(), view.outcome.sizes
        top, large = drawing.ceiling(cells["no_change_percent"]), [size for size in sizes if size >= FEW]
        cells.loc[cells["error_percent"] > top, ["error_percent", "min_percent", "max_percent"]] = np.nan
        cells["max_percent"] = cells["max_percent"].clip(upper=top)
        if len(sizes) > 1:
            _lines(axes, cells, large if len(large) > 1 else sizes, looks)
        else:
            _dots(axes, cells, looks)
            axes.set_xlabel(f"configuration, with {view.outcome.few} samples")
        _no_change_level(axes, cells["no_change_percent"].mean())
        drawing.error_axis(axes, top)
    drawing.add_legend(figure)
    return figure


def _no_change_level(axes: Axes, level: float) -> None:
    if level > 0:
        axes.axhline(level, **drawing.NO_CHANGE)


def _lines(axes: Axes, cells: pd.DataFrame, sizes: list[int], looks: Looks) -> None:
    for config, line in cells.groupby("config", sort=False):
        by_size = line.set_index("samples")
        by_size = by_size.reindex([0] * len(sizes) if 0 in by_size.index else sizes)  # level, if it needs no samples
        look = looks[str(config)]
        axes.plot(sizes, by_size["error_percent"], **look)
        low, high = by_size["min_percent"], by_size["max_percent"]
        axes.fill_between(sizes, low, high, color=look["color"], alpha=0.12, linewidth=0)
    axes.set_xscale("log", base=2)
    axes.set_xticks(sizes, [str(size) for size in sizes])
    axes.set_xticks([], minor=True)
    axes.set_xlabel("training samples")


def _dots(axes: Axes, cells: pd.DataFrame, looks: Looks) -> None:
    rows: list[Any] = list(cells.itertuples())
    for position, cell in enumerate(rows):
        look: dict[str, Any] = looks[cell.config] | {"linestyle": "", "label": ""}
        axes.plot([position], [cell.error_percent], **look)
        axes.vlines(position, cell.min_percent, cell.max_percent, color=look["color"])
    _name_ticks(axes, [cell.config + mark(cell) for cell in rows])


def _name_ticks(axes: Axes, names: list[str]) -> None:
    is_crowded = len(names) * max(map(len, names), default=0) > 40
    axes.set_xticks(range(len(names)), names, rotation=45 * is_crowded, ha="right" if is_crowded else "center")
    axes.set_xlim(-0.5, max(len(names), 1) - 0.5)


def against_time(views: list[View], looks: Looks) -> Figure:
    figure, panels = drawing.panels([view.few_title for view in views])
    for axes, (outcome, channel) in zip(panels, views, strict=True):
        results, still = outcome.results, None
        length, channels = results.rollouts[-1], results.channels[outcome.dataset]
        steps = np.arange(1, length + 1)
        for number, (config, runs) in enumerate(outcome.few_runs.items()):
            entries = [entry for run in runs if (entry := results.entry(run, length))]
            found = [curves(one, channels, RELATIVE).get(channel) if channel else whole_curve(one) for one in entries]
            if any(found):
                ours, theirs = 100 * np.array([one for one in found if one], dtype=float).swapaxes(0, 1)
                errors = np.where(np.isnan(ours) & ~np.isnan(theirs), np.inf, ours).mean(axis=0).clip(max=_OFF_THE_TOP)
                axes.plot(steps, errors, **looks[config], **drawing.sparse_markers(number, length))
                still = theirs.mean(axis=0)
        if still is not None:
            axes.plot(steps, still, **drawing.NO_CHANGE)
            axes.set_xlabel("step")
            axes.locator_params(axis="x", integer=True)
            drawing.error_axis(axes, drawing.ceiling(still))
    drawing.add_legend(figure)
    return figure


class Slice(NamedTuple):
    """One swept setting of one dataset, with few samples."""

    results: Results
    setting: str
    title: str
    cells: pd.DataFrame  # best first


def slices(results: Results) -> list[Slice]:
    found, ranked = [], means.by_merit(results.cells, results.case)
    for setting in (key for key, values in results.workspace.study.sweep.items() if len(values) > 1):
        apart = [key for key in tuned.apart(results) if key != setting]
        for key, cells in ranked.groupby(apart):
            few = few_of(cells["samples"])
            title = ", ".join([dataset_title(next(cells.itertuples())), *swept_texts(apart[1:], key[1:])])
            cells = cells[cells["samples"].isin([0, few])].drop_duplicates(["config", "rollout", setting])
            found.append(Slice(results, setting, f"{title}\n{few} samples", cells))
    return found


def against_settings(group: list[Slice], looks: Looks) -> Figure:
    rollouts = group[0].results.rollouts
    places = [(one, rollout) for one in group for rollout in rollouts]
    figure, panels = drawing.panels([f"{one.title}, rollout {n}" for one, n in places], len(rollouts), height=3.2)
    for axes, ((results, setting, _, ranked), rollout) in zip(panels, places, strict=True):
        cells, values = ranked[ranked["rollout"] == rollout], list(results.places[setting].unique())
        for config, line in cells.groupby("config"):
            errors = line.set_index(setting)["worst"].reindex(values).clip(upper=_OFF_THE_TOP)
            axes.plot(range(len(values)), errors, **looks[str(config)])
            for cell, value, worst in zip(line.itertuples(), line[setting], line["worst"], strict=True):
                if mark(cell) and np.isfinite(worst):
                    axes.annotate(mark(cell), (values.index(value), worst), (3, 0), textcoords="offset points")
        is_single = len(results.channels[ranked["dataset"].iloc[0]]) == 1
        if is_single:  # the worst field, and with it no change's error, may differ from point to point
            _no_change_level(axes, cells["no_change_percent"].mean())
        _name_ticks(axes, [setting_text(value) for value in values])
        axes.set_xlabel(setting)
        label = drawing.ERROR if is_single else "error of the worst field (%)"
        drawing.error_axis(axes, drawing.ceiling(cells["no_change_percent"]), label)
    drawing.add_legend(figure)
    return figure


def against_parameters(places: list[tuple[CaseSummary, str]], looks: Looks) -> Figure:
    length = places[0][0].results.rollouts[-1]
    figure, panels = drawing.panels([View(outcome).few_title + f", rollout {length}" for outcome, _ in places])
    for axes, (outcome, parameter) in zip(panels, places, strict=True):
        count, still = len(names := outcome.runs[0].domain.parameters), None
        for config, runs in outcome.few_runs.items():
            rows = [row for run in runs for row in (outcome.results.entry(run, length) or {}).get("by_trajectory", ())]
            if rows:
                points = pd.DataFrame(rows, dtype=float).fillna({count: np.inf}).groupby(names.index(parameter)).mean()
                look: dict[str, Any] = looks[config] | {"linestyle": "", "alpha": 0.8}
                axes.plot(points.index, points[count].clip(upper=_OFF_THE_TOP), **look)
                still = points[count + 1]
        if still is not None:
            axes.plot(still.index, still, **drawing.NO_CHANGE)
            axes.set_xlabel(parameter)
            axes.locator_params(axis="x", nbins=5)
            if 0 < 30 * still.index.min() < still.index.max():
                drawing.logarithmic(axes, "x")
            drawing.error_axis(axes, drawing.ceiling(still))
    drawing.add_legend(figure)
    return figure


def against_cost(views: list[View], looks: Looks) -> Figure:
    measures = {"trainable_parameters": "trainable parameters", "train_seconds": "training time (s)"}
    places = [(view, key) for view in views for key in measures]
    figure, panels = drawing.panels([view.few_title for view, _ in places], 2, 2.6)
    for axes, (view, key) in zip(panels, places, strict=True):
        outcome, still = view.outcome, view.cells(1)["no_change_percent"]
        for config, runs in outcome.few_runs.items():
            records = [outcome.results.digests[run.id].record for run in runs]
            if records[0]["trainable_parameters"] and (cell := outcome.cell(config, runs[0].samples)):
                look: dict[str, Any] = looks[config] | {"linestyle": ""}
                axes.plot([np.mean([record[key] for record in records])], [cell.error_percent], **look)
        if axes.has_data():
            _no_change_level(axes, still.mean())
            axes.set_xlabel(measures[key])
            if axes.dataLim.minposx < np.inf:
                drawing.logarithmic(axes, "x")
            drawing.error_axis(axes, drawing.ceiling(still))
    drawing.add_legend(figure)
    return figure
