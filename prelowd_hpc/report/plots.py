"""The plots of the report.

Each public plotting function takes a list of what its panels show and the line style of each configuration, and returns
a figure. Errors are in percent, on the validation set. A figure with room for one sample size shows the few-shot size
(`tables.few_shot_size`).
"""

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
    FEW_SHOT_SAMPLES,
    CaseSummary,
    config_label,
    dataset_title,
    few_shot_size,
    mark,
    samples_text,
    setting_text,
    sweep_labels,
)


class Panel(NamedTuple):
    """What one panel shows: a dataset at one point of the sweep, and one of its fields or all together."""

    case: CaseSummary
    channel: str = ALL_FIELDS

    def title(self, detail: str) -> str:
        """Make a title of two lines: the case, then the field (if there are several) and `detail`."""
        channels = self.case.results.channels[self.case.dataset]
        name = self.channel or channel_label(ALL_FIELDS, channels).replace(" fields", "") + " fields"
        return f"{self.case.title}\n{f'{name}, ' * (len(channels) > 1)}{detail}"

    @property
    def few_shot_title(self) -> str:
        """The title of a panel that shows the few-shot sample size."""
        return self.title(samples_text(self.case.few_shot))

    def cells(self, rollout: int) -> pd.DataFrame:
        """Select the panel's rows of `Results.cells` on the validation set, for one rollout length."""
        cells = self.case.cells
        return cells[
            (cells["channel"] == self.channel) & (cells["rollout"] == rollout) & (cells["split"] == VALIDATION)
        ]


def panels_with_fields(cases: list[CaseSummary]) -> list[Panel]:
    """Give each case a panel for all fields together, and one for each field if it has errors for several."""
    return [Panel(case, channel) for case in cases for channel in case.cells["channel"].unique()]


def panels_of_fields(cases: list[CaseSummary]) -> list[Panel]:
    """Give each case a panel for each field."""
    return [Panel(case, channel) for case in cases for channel in case.results.channels[case.dataset]]


_OFF_THE_TOP = 1e9  # where an overflow is drawn, so that its line is seen to leave


def error_vs_samples(panels: list[Panel], styles: LineStyles) -> Figure:
    """Plot the error against the number of training samples, with a column for each rollout length."""
    rollouts = panels[0].case.results.rollouts
    items = [(panel, rollout) for panel in panels for rollout in rollouts]
    figure, all_axes = drawing.subplots([panel.title(f"rollout {n}") for panel, n in items], len(rollouts), height=3.2)
    for axes, (panel, rollout) in zip(all_axes, items, strict=True):
        cells, sizes = panel.cells(rollout).copy(), panel.case.sizes
        top = drawing.error_ceiling(cells["no_change_percent"])
        large = [size for size in sizes if size >= FEW_SHOT_SAMPLES]
        cells.loc[cells["error_percent"] > top, ["error_percent", "min_percent", "max_percent"]] = np.nan
        cells["max_percent"] = cells["max_percent"].clip(upper=top)
        if len(sizes) > 1:
            _plot_lines(axes, cells, large if len(large) > 1 else sizes, styles)
        else:
            _plot_dots(axes, cells, styles)
            axes.set_xlabel(f"configuration ({samples_text(panel.case.few_shot)})")
        _persistence_line(axes, cells["no_change_percent"].mean())
        drawing.error_axis(axes, top)
    drawing.add_legend(figure)
    return figure


def _style(styles: LineStyles, config: str, is_zero_shot: bool) -> dict[str, Any]:
    """Return a configuration's line style, with open markers and its own label if its runs are zero-shot."""
    return styles[config] | ({"label": f"{config} (zero-shot)", "markerfacecolor": "none"} if is_zero_shot else {})


def _persistence_line(axes: Axes, level: float) -> None:
    if level > 0:
        axes.axhline(level, **drawing.PERSISTENCE_STYLE)


def _plot_lines(axes: Axes, cells: pd.DataFrame, sizes: list[int], styles: LineStyles) -> None:
    """Plot a line over the sample sizes for each configuration, in a band from its lowest to its highest seed."""
    for (config, is_zero_shot), line in cells.groupby(["config", cells["samples"] == 0], sort=False):
        by_size = line.set_index("samples").reindex([0] * len(sizes) if is_zero_shot else sizes)
        style = _style(styles, str(config), bool(is_zero_shot))
        axes.plot(sizes, by_size["error_percent"], **style)
        low, high = by_size["min_percent"], by_size["max_percent"]
        axes.fill_between(sizes, low, high, color=style["color"], alpha=0.12, linewidth=0)
    axes.set_xscale("log", base=2)
    axes.set_xticks(sizes, [str(size) for size in sizes])
    axes.set_xticks([], minor=True)
    axes.set_xlabel("training samples")


def _plot_dots(axes: Axes, cells: pd.DataFrame, styles: LineStyles) -> None:
    """Plot a dot for each configuration at a single sample size, with a bar from its lowest to its highest seed."""
    rows: list[Any] = list(cells.itertuples())
    for position, cell in enumerate(rows):
        style: dict[str, Any] = styles[cell.config] | {"linestyle": "", "label": ""}
        axes.plot([position], [cell.error_percent], **style)
        axes.vlines(position, cell.min_percent, cell.max_percent, color=style["color"])
    _name_ticks(axes, [config_label(cell) + mark(cell) for cell in rows])


def _name_ticks(axes: Axes, names: list[str]) -> None:
    is_crowded = len(names) * max(map(len, names), default=0) > 40
    axes.set_xticks(range(len(names)), names, rotation=45 * is_crowded, ha="right" if is_crowded else "center")
    axes.set_xlim(-0.5, max(len(names), 1) - 0.5)


def error_vs_step(panels: list[Panel], styles: LineStyles) -> Figure:
    """Plot the error at each step of a rollout, averaged over seeds, beside that of persistence."""
    figure, all_axes = drawing.subplots([panel.few_shot_title for panel in panels])
    for axes, (case, channel) in zip(all_axes, panels, strict=True):
        results, persistence = case.results, None
        length, channels = results.rollouts[-1], results.channels[case.dataset]
        steps = np.arange(1, length + 1)
        for number, (config, runs) in enumerate(case.few_shot_runs.items()):
            entries = [entry for run in runs if (entry := results.errors_of(run, length))]
            found = [
                error_curves(one, channels, NRMSE).get(channel) if channel else all_fields_curve(one) for one in entries
            ]
            if any(found):
                model, reference = 100 * np.array([one for one in found if one], dtype=float).swapaxes(0, 1)
                errors = (
                    np.where(np.isnan(model) & ~np.isnan(reference), np.inf, model).mean(axis=0).clip(max=_OFF_THE_TOP)
                )
                style = _style(styles, config, runs[0].samples == 0)
                axes.plot(steps, errors, **style, **drawing.sparse_markers(number, length))
                persistence = reference.mean(axis=0)
        if persistence is not None:
            axes.plot(steps, persistence, **drawing.PERSISTENCE_STYLE)
            axes.set_xlabel("rollout step")
            axes.locator_params(axis="x", integer=True)
            drawing.error_axis(axes, drawing.error_ceiling(persistence))
    drawing.add_legend(figure)
    return figure


class SweepSlice(NamedTuple):
    """One dataset's few-shot errors along one swept setting, with the other settings at their best values."""

    results: Results
    setting: str
    title: str
    cells: pd.DataFrame  # best first


def sweep_slices(results: Results) -> list[SweepSlice]:
    """Make a slice for each dataset and each swept setting that has several values."""
    found, ranked = [], aggregation.rank_cells(results.cells, results.case_keys)
    for setting in (key for key, values in results.workspace.study.sweep.items() if len(values) > 1):
        untuned = [key for key in tables.untuned_keys(results) if key != setting]
        for key, cells in ranked.groupby(untuned):
            few_shot = few_shot_size(cells["samples"])
            title = ", ".join([dataset_title(next(cells.itertuples())), *sweep_labels(untuned[1:], key[1:])])
            is_fine_tuned = cells["config"].isin(cells.loc[cells["samples"] == few_shot, "config"])
            shown = cells[cells["samples"] == is_fine_tuned * few_shot]  # the other configurations are zero-shot
            cells = shown.drop_duplicates(["config", "rollout", setting])
            found.append(SweepSlice(results, setting, f"{title}\n{samples_text(few_shot)}", cells))
    return found


def error_vs_setting(group: list[SweepSlice], styles: LineStyles) -> Figure:
    """Plot the worst field's error against a swept setting, with a column for each rollout length."""
    rollouts = group[0].results.rollouts
    items = [(one, rollout) for one in group for rollout in rollouts]
    figure, all_axes = drawing.subplots([f"{one.title}, rollout {n}" for one, n in items], len(rollouts), height=3.2)
    for axes, ((results, setting, _, ranked), rollout) in zip(all_axes, items, strict=True):
        cells, values = ranked[ranked["rollout"] == rollout], list(results.coordinates[setting].unique())
        for config, line in cells.groupby("config"):
            errors = line.set_index(setting)["worst"].reindex(values).clip(upper=_OFF_THE_TOP)
            axes.plot(range(len(values)), errors, **_style(styles, str(config), not line["samples"].any()))
            for cell, value, worst in zip(line.itertuples(), line[setting], line["worst"], strict=True):
                if mark(cell) and np.isfinite(worst):
                    axes.annotate(mark(cell), (values.index(value), worst), (3, 0), textcoords="offset points")
        is_single = len(results.channels[ranked["dataset"].iloc[0]]) == 1
        if is_single:  # the worst field, and with it the persistence error, may differ from point to point
            _persistence_line(axes, cells["no_change_percent"].mean())
        _name_ticks(axes, [setting_text(value) for value in values])
        axes.set_xlabel(setting)
        label = drawing.ERROR_LABEL if is_single else "error of the worst field (%)"
        drawing.error_axis(axes, drawing.error_ceiling(cells["no_change_percent"]), label)
    drawing.add_legend(figure)
    return figure


def error_vs_parameter(items: list[tuple[CaseSummary, str]], styles: LineStyles) -> Figure:
    """Plot each validation trajectory's rollout error against a PDE parameter, for (case, parameter) pairs."""
    length = items[0][0].results.rollouts[-1]
    figure, all_axes = drawing.subplots([Panel(case).few_shot_title + f", rollout {length}" for case, _ in items])
    for axes, (case, parameter) in zip(all_axes, items, strict=True):
        count, persistence = len(names := case.runs[0].domain.parameters), None
        for config, runs in case.few_shot_runs.items():
            rows = [row for run in runs for row in (case.results.errors_of(run, length) or {}).get("by_trajectory", ())]
            if rows:
                points = pd.DataFrame(rows, dtype=float).fillna({count: np.inf}).groupby(names.index(parameter)).mean()
                style: dict[str, Any] = _style(styles, config, runs[0].samples == 0) | {"linestyle": "", "alpha": 0.8}
                axes.plot(points.index, points[count].clip(upper=_OFF_THE_TOP), **style)
                persistence = points[count + 1]
        if persistence is not None:
            axes.plot(persistence.index, persistence, **drawing.PERSISTENCE_STYLE)
            axes.set_xlabel(parameter)
            axes.locator_params(axis="x", nbins=5)
            if 0 < 30 * persistence.index.min() < persistence.index.max():
                drawing.log_axis(axes, "x")
            drawing.error_axis(axes, drawing.error_ceiling(persistence))
    drawing.add_legend(figure)
    return figure


def error_vs_cost(panels: list[Panel], styles: LineStyles) -> Figure:
    """Plot the next-step error against the number of trainable parameters, and against the training time."""
    measures = {"trainable_parameters": "trainable parameters", "train_seconds": "training time (s)"}
    items = [(panel, key) for panel in panels for key in measures]
    figure, all_axes = drawing.subplots([panel.few_shot_title for panel, _ in items], 2, 2.6)
    for axes, (panel, key) in zip(all_axes, items, strict=True):
        case, persistence = panel.case, panel.cells(1)["no_change_percent"]
        for config, runs in case.few_shot_runs.items():
            records = [case.results.run_summaries[run.id].record for run in runs]
            if records[0]["trainable_parameters"] and (cell := case.cell(config, runs[0].samples)):
                style: dict[str, Any] = styles[config] | {"linestyle": ""}
                axes.plot([np.mean([record[key] for record in records])], [cell.error_percent], **style)
        if axes.has_data():
            _persistence_line(axes, persistence.mean())
            axes.set_xlabel(measures[key])
            if axes.dataLim.minposx < np.inf:
                drawing.log_axis(axes, "x")
            drawing.error_axis(axes, drawing.error_ceiling(persistence))
    drawing.add_legend(figure)
    return figure


_GREY = "#777777"
_SPECTRUM_RANGE = 1e-14  # below this fraction of the largest energy lies the rounding of float32


def training_losses(panels: list[Panel], styles: LineStyles) -> Figure:
    """Plot the training loss of each configuration's first seed."""
    figure, all_axes = drawing.subplots([panel.few_shot_title for panel in panels])
    for axes, panel in zip(all_axes, panels, strict=True):
        for number, (config, runs) in enumerate(panel.case.few_shot_runs.items()):
            _plot_loss(
                axes, _load_arrays(panel, runs[0], HISTORY), styles[config] | drawing.sparse_markers(number, 400)
            )
        _label_steps(axes, "loss (%)")
    drawing.add_legend(figure)
    return figure


def pretraining_losses(panels: list[Panel], styles: LineStyles) -> Figure:
    """Plot the training loss of each case's first pretraining."""
    figure, all_axes = drawing.subplots([f"{panel.case.title}\npretraining" for panel in panels])
    for axes, panel in zip(all_axes, panels, strict=True):
        if parent := panel.case.pretraining:
            _plot_loss(axes, _load_arrays(panel, parent, HISTORY), {"color": _GREY})
        _label_steps(axes, "loss (%)")
    return figure


def validation_curves(panels: list[Panel], styles: LineStyles) -> Figure:
    """Plot the next-step validation error during training, of each configuration's first seed."""
    figure, all_axes = drawing.subplots([panel.few_shot_title for panel in panels])
    for axes, panel in zip(all_axes, panels, strict=True):
        for number, (config, runs) in enumerate(panel.case.few_shot_runs.items()):
            if len(errors := (history := _load_arrays(panel, runs[0], HISTORY)).get("validation", ())):
                style = styles[config] | drawing.sparse_markers(number, len(errors))
                axes.plot(history["validation_step"], 100 * errors, **style)
        _label_steps(axes, "next-step validation error (%)")
    drawing.add_legend(figure)
    return figure


def _plot_loss(axes: Axes, history: dict[str, Any], style: dict[str, Any]) -> None:
    """Plot the moving average of a loss over 20 steps, at about 400 points."""
    if history:
        smooth = 100 * pd.Series(history["loss"]).rolling(20, min_periods=1).mean().to_numpy()
        every = max(1, len(smooth) // 400)
        axes.plot(np.arange(1, len(smooth) + 1)[::every], smooth[::every], **style)


def _label_steps(axes: Axes, label: str) -> None:
    if axes.has_data():
        axes.set_xlabel("optimiser step")
        drawing.error_axis(axes, np.inf, label)


def example_predictions(panels: list[Panel], styles: LineStyles) -> Figure:
    """Show the truth, the best configuration's prediction and their difference at the end of one rollout."""
    found = []
    for panel in panels:
        case = panel.case
        if not (best := case.best(case.few_shot)):
            continue
        run = next(run for run in case.runs if (run.config.name, run.samples) == (best.config, best.samples))
        example, index = _load_arrays(panel, run, EXAMPLE), run.domain.channels.index(panel.channel)
        if "fields" in example or (example and index == 0):  # without `fields` it has only the first channel
            pair = example["fields"][1:, index] if "fields" in example else (example["truth"], example["prediction"])
            title = panel.title(f"{best.config}, {samples_text(best.samples)}, after {example['steps']} steps")
            found.append((title.replace("\n", ": "), pair))
    figure = Figure(figsize=(9, 2.7 * max(len(found), 1)))
    for row, (title, pair) in zip(figure.subfigures(max(len(found), 1), squeeze=False).flat, found, strict=False):
        row.suptitle(title)
        draw_comparison(row.subplots(1, 3), *pair)
    return figure


def energy_spectra(panels: list[Panel], styles: LineStyles) -> Figure:
    """Plot the energy by wavenumber at the end of one rollout: the truth, persistence and each prediction."""
    figure, all_axes = drawing.subplots([panel.few_shot_title for panel in panels])
    for axes, panel in zip(all_axes, panels, strict=True):
        first = None
        for number, (config, runs) in enumerate(panel.case.few_shot_runs.items()):
            if (stored := _load_arrays(panel, runs[0], EXAMPLE).get("spectra")) is not None:
                spectra = stored[:, runs[0].domain.channels.index(panel.channel), 1:].astype(float)
                wavenumbers, first = np.arange(1, spectra.shape[1] + 1), spectra if first is None else first
                style = _style(styles, config, runs[0].samples == 0)
                axes.plot(wavenumbers, spectra[2], **style, **drawing.sparse_markers(number, len(wavenumbers)))
        if first is None:
            continue
        axes.plot(wavenumbers, first[0], **drawing.PERSISTENCE_STYLE)
        axes.plot(wavenumbers, first[1], color=_GREY, linewidth=4, alpha=0.45, zorder=1.5, label="truth")
        axes.set(xlabel="wavenumber (periods along the longest axis)", ylabel="energy")
        axes.locator_params(axis="x", integer=True)
        if (low := axes.dataLim.minposy) < np.inf:
            peak = first[:2].max() or axes.dataLim.y1
            axes.set_yscale("log")
            axes.set_ylim(max(low, _SPECTRUM_RANGE * peak) / 3, 3 * min(axes.dataLim.y1, 1e4 * peak))
            axes.yaxis.set_major_formatter("{x:.0e}")
            axes.tick_params(axis="y", which="minor", labelleft=False)
    drawing.add_legend(figure)
    return figure


def weight_changes(panels: list[Panel], styles: LineStyles) -> Figure:
    """Show the relative change of each group of weights in training, as a heat map by configuration."""
    figure, all_axes = drawing.subplots(
        [f"{panel.case.title}\n{samples_text(panel.case.few_shot)}" for panel in panels]
    )
    for axes, panel in zip(all_axes, panels, strict=True):
        changes = {
            config: pd.DataFrame([panel.case.results.record(run)["weight_change"] for run in runs]).mean()
            for config, runs in panel.case.few_shot_runs.items()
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
    """Sort groups of weights in the network's order, with the layers' groups together from first to last."""
    layers, others = [name for name in GROUPS if name in names], [name for name in names if name not in GROUPS]
    start = min(map(names.index, layers), default=0)
    return [*others[:start], *layers, *others[start:]]


def _load_arrays(panel: Panel, task: Task, name: str) -> dict[str, Any]:
    """Load an .npz file of a task. A missing or damaged one gives an empty dict, so only its figure is lost."""
    path: Path = panel.case.results.workspace.folder(task) / name
    try:
        with np.load(path) as file:
            arrays = dict(file)
        version = int(arrays["format_version"])
    except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile):
        return {}
    check_format(version, FORMAT_VERSION, path)
    return arrays
