"""The plots of the report. Each function takes what its panels show and the line styles, and returns a figure."""

import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from prelowd_hpc.errors import check_format
from prelowd_hpc.experiments.study.tasks import Task
from prelowd_hpc.experiments.workspace import EXAMPLE, HISTORY
from prelowd_hpc.io.records import FORMAT_VERSION
from prelowd_hpc.plugins.architecture import GROUPS
from prelowd_hpc.report import aggregation, drawing, tables
from prelowd_hpc.report.drawing import LineStyles, draw_comparison
from prelowd_hpc.report.reading import ALL_FIELDS, NRMSE, VALIDATION, all_fields_curve, channel_label, error_curves
from prelowd_hpc.report.results import Results
from prelowd_hpc.report.tables import (
    FEW_SAMPLES,
    CaseSummary,
    dataset_title,
    few_shot_size,
    mark,
    setting_text,
    sweep_labels,
)


class Panel(NamedTuple):
    outcome: CaseSummary
    channel: str = ALL_FIELDS

    def title(self, detail: str) -> str:
        """The channel is named where there are several."""
        channels = self.outcome.results.channels[self.outcome.dataset]
        name = self.channel or channel_label(ALL_FIELDS, channels).replace(" fields", "") + " fields"
        return f"{self.outcome.title}\n{f'{name}, ' * (len(channels) > 1)}{detail}"

    @property
    def few_title(self) -> str:
        return self.title(f"{self.outcome.few} samples")

    def cells(self, rollout: int) -> pd.DataFrame:
        cells = self.outcome.cells
        return cells[
            (cells["channel"] == self.channel) & (cells["rollout"] == rollout) & (cells["split"] == VALIDATION)
        ]


def panels_with_fields(outcomes: list[CaseSummary]) -> list[Panel]:
    """The whole of each, and its fields if it has several and any run was scored by field."""
    return [Panel(outcome, channel) for outcome in outcomes for channel in outcome.cells["channel"].unique()]


def panels_of_fields(outcomes: list[CaseSummary]) -> list[Panel]:
    return [Panel(outcome, channel) for outcome in outcomes for channel in outcome.results.channels[outcome.dataset]]


_OFF_THE_TOP = 1e9  # where an overflow is drawn, so that its line is seen to leave


def error_vs_samples(views: list[Panel], looks: LineStyles) -> Figure:
    rollouts = views[0].outcome.results.rollouts
    places = [(view, rollout) for view in views for rollout in rollouts]
    figure, panels = drawing.panels([view.title(f"rollout {n}") for view, n in places], len(rollouts), height=3.2)
    for axes, (view, rollout) in zip(panels, places, strict=True):
        cells, sizes = view.cells(rollout).copy(), view.outcome.sizes
        top, large = drawing.error_ceiling(cells["no_change_percent"]), [size for size in sizes if size >= FEW_SAMPLES]
        cells.loc[cells["error_percent"] > top, ["error_percent", "min_percent", "max_percent"]] = np.nan
        cells["max_percent"] = cells["max_percent"].clip(upper=top)
        if len(sizes) > 1:
            _plot_lines(axes, cells, large if len(large) > 1 else sizes, looks)
        else:
            _plot_dots(axes, cells, looks)
            axes.set_xlabel(f"configuration, with {view.outcome.few} samples")
        _persistence_line(axes, cells["no_change_percent"].mean())
        drawing.error_axis(axes, top)
    drawing.add_legend(figure)
    return figure


def _persistence_line(axes: Axes, level: float) -> None:
    if level > 0:
        axes.axhline(level, **drawing.PERSISTENCE_STYLE)


def _plot_lines(axes: Axes, cells: pd.DataFrame, sizes: list[int], looks: LineStyles) -> None:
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


def _plot_dots(axes: Axes, cells: pd.DataFrame, looks: LineStyles) -> None:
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


def error_vs_step(views: list[Panel], looks: LineStyles) -> Figure:
    figure, panels = drawing.panels([view.few_title for view in views])
    for axes, (outcome, channel) in zip(panels, views, strict=True):
        results, still = outcome.results, None
        length, channels = results.rollouts[-1], results.channels[outcome.dataset]
        steps = np.arange(1, length + 1)
        for number, (config, runs) in enumerate(outcome.few_runs.items()):
            entries = [entry for run in runs if (entry := results.entry(run, length))]
            found = [
                error_curves(one, channels, NRMSE).get(channel) if channel else all_fields_curve(one) for one in entries
            ]
            if any(found):
                ours, theirs = 100 * np.array([one for one in found if one], dtype=float).swapaxes(0, 1)
                errors = np.where(np.isnan(ours) & ~np.isnan(theirs), np.inf, ours).mean(axis=0).clip(max=_OFF_THE_TOP)
                axes.plot(steps, errors, **looks[config], **drawing.sparse_markers(number, length))
                still = theirs.mean(axis=0)
        if still is not None:
            axes.plot(steps, still, **drawing.PERSISTENCE_STYLE)
            axes.set_xlabel("step")
            axes.locator_params(axis="x", integer=True)
            drawing.error_axis(axes, drawing.error_ceiling(still))
    drawing.add_legend(figure)
    return figure


class SweepSlice(NamedTuple):
    """One swept setting of one dataset, with few samples."""

    results: Results
    setting: str
    title: str
    cells: pd.DataFrame  # best first


def sweep_slices(results: Results) -> list[SweepSlice]:
    found, ranked = [], aggregation.rank_cells(results.cells, results.case)
    for setting in (key for key, values in results.workspace.study.sweep.items() if len(values) > 1):
        apart = [key for key in tables.untuned_keys(results) if key != setting]
        for key, cells in ranked.groupby(apart):
            few = few_shot_size(cells["samples"])
            title = ", ".join([dataset_title(next(cells.itertuples())), *sweep_labels(apart[1:], key[1:])])
            cells = cells[cells["samples"].isin([0, few])].drop_duplicates(["config", "rollout", setting])
            found.append(SweepSlice(results, setting, f"{title}\n{few} samples", cells))
    return found


def error_vs_setting(group: list[SweepSlice], looks: LineStyles) -> Figure:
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
            _persistence_line(axes, cells["no_change_percent"].mean())
        _name_ticks(axes, [setting_text(value) for value in values])
        axes.set_xlabel(setting)
        label = drawing.ERROR_LABEL if is_single else "error of the worst field (%)"
        drawing.error_axis(axes, drawing.error_ceiling(cells["no_change_percent"]), label)
    drawing.add_legend(figure)
    return figure


def error_vs_parameter(places: list[tuple[CaseSummary, str]], looks: LineStyles) -> Figure:
    length = places[0][0].results.rollouts[-1]
    figure, panels = drawing.panels([Panel(outcome).few_title + f", rollout {length}" for outcome, _ in places])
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
            axes.plot(still.index, still, **drawing.PERSISTENCE_STYLE)
            axes.set_xlabel(parameter)
            axes.locator_params(axis="x", nbins=5)
            if 0 < 30 * still.index.min() < still.index.max():
                drawing.log_axis(axes, "x")
            drawing.error_axis(axes, drawing.error_ceiling(still))
    drawing.add_legend(figure)
    return figure


def error_vs_cost(views: list[Panel], looks: LineStyles) -> Figure:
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
            _persistence_line(axes, still.mean())
            axes.set_xlabel(measures[key])
            if axes.dataLim.minposx < np.inf:
                drawing.log_axis(axes, "x")
            drawing.error_axis(axes, drawing.error_ceiling(still))
    drawing.add_legend(figure)
    return figure


_GREY = "#777777"
_SPECTRUM_RANGE = 1e-14  # below this share of the largest energy lies the rounding of float32


def training_losses(views: list[Panel], looks: LineStyles) -> Figure:
    figure, panels = drawing.panels([view.few_title for view in views])
    for axes, view in zip(panels, views, strict=True):
        for number, (config, runs) in enumerate(view.outcome.few_runs.items()):
            _plot_loss(axes, _load_arrays(view, runs[0], HISTORY), looks[config] | drawing.sparse_markers(number, 400))
        _label_steps(axes, "loss (%)")
    drawing.add_legend(figure)
    return figure


def pretraining_losses(views: list[Panel], looks: LineStyles) -> Figure:
    figure, panels = drawing.panels([f"{view.outcome.title}\npretraining" for view in views])
    for axes, view in zip(panels, views, strict=True):
        if parent := view.outcome.pretraining:
            _plot_loss(axes, _load_arrays(view, parent, HISTORY), {"color": _GREY})
        _label_steps(axes, "loss (%)")
    return figure


def validation_curves(views: list[Panel], looks: LineStyles) -> Figure:
    figure, panels = drawing.panels([view.few_title for view in views])
    for axes, view in zip(panels, views, strict=True):
        for number, (config, runs) in enumerate(view.outcome.few_runs.items()):
            if len(errors := (history := _load_arrays(view, runs[0], HISTORY)).get("validation", ())):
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


def example_predictions(views: list[Panel], looks: LineStyles) -> Figure:
    found = []
    for view in views:
        outcome = view.outcome
        if not (best := outcome.best(outcome.few)):
            continue
        run = outcome.few_runs[best.config][0]
        example, place = _load_arrays(view, run, EXAMPLE), run.domain.channels.index(view.channel)
        if "fields" in example or (example and place == 0):  # format 1 kept only the first channel
            pair = example["fields"][1:, place] if "fields" in example else (example["truth"], example["prediction"])
            title = view.title(f"{best.config} with {best.samples} samples, after {example['steps']} steps")
            found.append((title.replace("\n", ": "), pair))
    figure = Figure(figsize=(9, 2.7 * max(len(found), 1)))
    for row, (title, pair) in zip(figure.subfigures(max(len(found), 1), squeeze=False).flat, found, strict=False):
        row.suptitle(title)
        draw_comparison(row.subplots(1, 3), *pair)
    return figure


def energy_spectra(views: list[Panel], looks: LineStyles) -> Figure:
    figure, panels = drawing.panels([view.few_title for view in views])
    for axes, view in zip(panels, views, strict=True):
        first = None
        for number, (config, runs) in enumerate(view.outcome.few_runs.items()):
            if (stored := _load_arrays(view, runs[0], EXAMPLE).get("spectra")) is not None:
                three = stored[:, runs[0].domain.channels.index(view.channel), 1:].astype(float)
                waves, first = np.arange(1, three.shape[1] + 1), three if first is None else first
                axes.plot(waves, three[2], **looks[config], **drawing.sparse_markers(number, len(waves)))
        if first is None:
            continue
        axes.plot(waves, first[0], **drawing.PERSISTENCE_STYLE)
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


def weight_changes(views: list[Panel], looks: LineStyles) -> Figure:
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


def _load_arrays(view: Panel, task: Task, name: str) -> dict[str, Any]:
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
