"""Matplotlib helpers: the style of the figures, their axes and legends, and pictures of fields."""

import contextlib
import itertools
import math
import re
import tempfile
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import matplotlib.rcsetup
import matplotlib.style
import numpy as np
from matplotlib import ticker
from matplotlib.animation import PillowWriter
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike, NDArray

from prelowd_hpc.errors import InputError
from prelowd_hpc.io.outputs import OutputFile
from prelowd_hpc.plugins.method import built_in_configs
from prelowd_hpc.settings.validation import did_you_mean

# Okabe and Ito's palette for colour-blind readers, its pale yellow replaced by some of Paul Tol's colours.
PALETTE = [
    *["#000000", "#D55E00", "#0072B2", "#009E73", "#999933", "#56B4E9"],
    *["#E69F00", "#CC79A7", "#332288", "#882255", "#44AA99", "#777777"],
]

Style = str | dict[Any, Any]

_DEFAULT_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.titley": 1.0,  # finding a title's place takes a tenth of the drawing
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.prop_cycle": matplotlib.rcsetup.cycler(color=PALETTE),
    "grid.alpha": 0.25,
    "lines.linewidth": 1.3,
    "lines.markersize": 5,
    "pdf.fonttype": 42,
    "savefig.dpi": 140,
}
# No style changes these. A user's names stay text, and legends outside the panels need this layout.
_FORCED_STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "figure.autolayout": False,
    "figure.constrained_layout.use": True,
}


@contextlib.contextmanager
def figure_style(styles: Iterable[Style] = ()) -> Iterator[None]:
    """Draw inside this context with the report's Matplotlib settings, overridden by `styles` in turn.

    No style can turn on TeX or mathtext, because a user's names must stay text.
    """
    with matplotlib.style.context([_DEFAULT_STYLE, *styles, _FORCED_STYLE]):
        yield


def read_style(given: str) -> Style:
    """Resolve a value of --style: the name of a Matplotlib style, or the path of a .mplstyle file.

    Raises:
        InputError: There is no such style, or the file has a line that Matplotlib does not understand.
    """
    names, path = ["default", *matplotlib.style.available], Path(given).expanduser()
    if given in names:
        return given
    if not path.is_file():
        raise InputError(
            f"--style {given} is neither a file nor one of Matplotlib's styles. {did_you_mean(given, names)}"
        )
    way_out = "Give each line a setting of Matplotlib's, as in `font.size: 11`."
    try:
        # Matplotlib would only log a line that it cannot place, and draw on without it.
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), start=1):
            found = re.match(r"\s*(?:#|$|([\w.]+)\s*:)", line)
            if not found or (found[1] and found[1] not in matplotlib.rcParams):
                raise InputError(f"--style {given}, line {number}: {line.strip()[:60]!r} is unknown. {way_out}")
        return dict(matplotlib.rc_params_from_file(path.resolve(), fail_on_error=True, use_default_template=False))
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"--style {given} cannot be read: {str(error).rstrip('.')}. {way_out}") from error


PERSISTENCE_STYLE: dict[str, Any] = {
    "color": "#888888",
    "linestyle": (0, (1, 1.5)),
    "linewidth": 1.8,
    "label": "persistence",
}
ERROR_LABEL = "relative L2 error (%)"

LineStyles = dict[str, dict[str, Any]]
_LineStyle = tuple[int, str, Any]  # an index into the palette, a marker, and a dash pattern

# Figures that are published show these in the first line styles, so the order stays whatever else is built in.
_FIRST = ("C0", "C1", "C2", "C3", "C4", "C5", "C6", "C7", "C8", "S0", "S1", "LS")
_MARKERS = "os^vDPX<*>hp"
_DASHES = ("-", "-", "-", "--", ":", "-.", "--", "-.", "--", "-", "-", "-.")


def _distinct_styles() -> Iterator[_LineStyle]:
    """Yield line styles without end. No two have the same marker and dashes, so they differ in greyscale too."""
    yield from zip(itertools.count(), _MARKERS, _DASHES)
    for number in itertools.count():
        lap, place = divmod(number, len(_MARKERS))
        # Eleven colours against twelve markers: a pair comes back only after 132, for figures that have no lines.
        yield 1 + (number + 1) % 11, _MARKERS[place], (0, (5, 1.5, *(1, 1.5) * (lap + 2)))


def _built_in() -> list[str]:
    return list(dict.fromkeys([*_FIRST, *built_in_configs()]))


def line_styles(configs: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Give each configuration its keyword arguments for `Axes.plot`. A built-in one looks alike in every study."""
    present, fixed = list(dict.fromkeys(configs)), dict(zip(_built_in(), _distinct_styles(), strict=False))
    chosen = {name: fixed[name] for name in present if name in fixed}
    spare = (style for style in itertools.islice(_distinct_styles(), 1, None) if style not in chosen.values())
    chosen |= dict(zip([name for name in present if name not in chosen], spare, strict=False))
    return {
        name: {"color": PALETTE[colour], "marker": marker, "linestyle": dashes, "label": name}
        | {"markersize": 7.5 if marker == "*" else 5}
        for name, (colour, marker, dashes) in ((name, chosen[name]) for name in present)
    }


def in_current_style(style: dict[str, Any]) -> dict[str, Any]:
    """Adapt one of `line_styles` to the colour cycle and marker size of the active Matplotlib style."""
    colours = matplotlib.rcParams["axes.prop_cycle"].by_key().get("color", PALETTE)
    size = style["markersize"] * matplotlib.rcParams["lines.markersize"] / 5
    return style | {"color": colours[PALETTE.index(style["color"]) % len(colours)], "markersize": size}


def sparse_markers(number: int, points: int) -> dict[str, Any]:
    """Return the `Axes.plot` arguments that thin out the markers on a line of many `points`.

    They are staggered by the line's `number` in its panel, so that coinciding lines stay visible.
    """
    return {"markevery": (0.03 * (number % 10), 0.3)} if points > 12 else {}


def subplots(titles: Sequence[str], columns: int = 3, height: float = 2.9) -> tuple[Figure, list[Axes]]:
    """Make a figure with a panel for each title, in at most `columns` columns of rows `height` inches high."""
    columns = 2 if (columns, len(titles)) == (3, 4) else min(columns, len(titles))
    rows = math.ceil(len(titles) / columns)
    figure = Figure(figsize=(max(3.3 * columns, 6.0 if columns == 1 else 8.4), rows * height + 0.6))
    axes = [figure.add_subplot(rows, columns, number + 1) for number in range(len(titles))]
    for one, title in zip(axes, titles, strict=True):
        one.set_title("\n".join(textwrap.fill(line, 44) for line in title.splitlines()))
    return figure, axes


def log_axis(axes: Axes, which: str = "y") -> None:
    """Make the axis "x" or "y" logarithmic, with plain numbers as tick labels. Call it after plotting.

    A short range also gets ticks between the powers of ten.
    """
    getattr(axes, f"set_{which}scale")("log")
    axis = getattr(axes, f"{which}axis")
    low, high = axis.get_view_interval()
    steps = (1.0,) if high > 300 * low else (1.0, 2.0, 5.0) if high > 5 * low else None
    axis.set_major_locator(ticker.LogLocator(subs=steps) if steps else ticker.MaxNLocator(4))
    axis.set_major_formatter(ticker.EngFormatter(sep="") if high > 3000 else ticker.StrMethodFormatter("{x:g}"))
    axis.set_minor_locator(ticker.NullLocator())


def error_ceiling(persistence: ArrayLike) -> float:
    """Return the upper limit of an error axis in percent: twice the largest `persistence` error, and at least 100.

    Showing larger errors would squeeze all the others into a line.
    """
    values = np.asarray(persistence, dtype=float)
    return 2 * float(values[np.isfinite(values)].max(initial=50))


def error_axis(axes: Axes, top: float, label: str = ERROR_LABEL) -> None:
    """Label the y axis, make it logarithmic, and cut it off at `top`. Call it after plotting."""
    axes.set_ylabel(label)
    if (low := axes.dataLim.minposy) == math.inf:
        if axes.dataLim.y1 < 0:
            axes.text(0.5, 0.5, "no finite error", ha="center", transform=axes.transAxes)
        return
    axes.set_yscale("log")
    if axes.dataLim.y1 > top > low:
        axes.set_ylim(0.8 * low, top)
    log_axis(axes)


def add_legend(figure: Figure) -> None:
    """Put one legend for all panels above the figure, with the built-in configurations first."""
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    names = sorted(entries, key=lambda name: (name not in _built_in(), name))
    width = max(0.95, 0.35 + 0.065 * max(map(len, names), default=0)) * matplotlib.rcParams["font.size"] / 9
    rows = math.ceil(len(names) / max(1, int(figure.get_figwidth() / width)))
    if names:
        columns = math.ceil(len(names) / rows)
        figure.legend(
            [entries[name] for name in names],
            names,
            loc="outside upper center",
            ncols=columns,
            frameon=False,
            handlelength=3,
            columnspacing=1.2,
        )


Values = NDArray[Any]


def _limits(values: Values) -> tuple[float, float]:
    """Return the range of the finite values, widened if they are all equal."""
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    return (low, high) if high > low else (low - 1, high + 1)


def _draw_field(axes: Axes, title: str, field: Values, limits: tuple[float, float], colours: str = "viridis") -> None:
    """Draw a 1D field as a line, a 2D field as an image, and a 3D field as its middle plane in x."""
    axes.set_title(title)
    if field.ndim == 1:
        axes.plot((np.arange(len(field)) + 0.5) / len(field), field, color="#0072B2")
        margin = 0.05 * (limits[1] - limits[0])
        axes.set(xlabel="x", ylim=(limits[0] - margin, limits[1] + margin))
        return
    plane = field[len(field) // 2] if field.ndim == 3 else field
    image = axes.imshow(plane.T, origin="lower", cmap=colours, vmin=limits[0], vmax=limits[1], extent=(0, 1, 0, 1))
    axes.set(xticks=[], yticks=[])
    axes.figure.colorbar(image, ax=axes, shrink=0.85)


def draw_comparison(
    axes: Sequence[Axes] | Values, truth: Values, prediction: Values, series: tuple[Values, Values] | None = None
) -> None:
    """Draw a field's truth, its prediction and their difference side by side.

    Args:
        axes: The three panels.
        truth: The true field, (*grid).
        prediction: The predicted field, (*grid).
        series: Truths and predictions, each (steps, *grid), that set the colour scales, so that several steps share
            them. By default this step's own.
    """
    truths, predictions = series or (truth, prediction)
    largest = max(map(abs, _limits(predictions - truths)))
    _draw_field(axes[0], "truth", truth, _limits(truths))
    _draw_field(axes[1], "prediction", prediction, _limits(truths))
    _draw_field(axes[2], "difference", prediction - truth, (-largest, largest), "RdBu_r")


def save_rollout(out: OutputFile, predictions: Values, truths: Values | None) -> None:
    """Draw a rollout of one field: as an animation for a .gif file, and otherwise up to five of its steps.

    Args:
        out: The file to write, whose suffix gives the format.
        predictions: The initial condition and the predicted steps, (steps + 1, *grid).
        truths: The true fields for the first of those steps, (at most steps + 1, *grid), or None.
    """
    last = len(predictions) - 1

    def draw_step(row: Any, step: int) -> None:
        row.suptitle(f"step {step}")
        if truths is not None and step < len(truths):
            draw_comparison(row.subplots(1, 3), truths[step], predictions[step], (truths, predictions[: len(truths)]))
        else:
            _draw_field(row.subplots(), "prediction", predictions[step], _limits(predictions))

    width, kind = 4.0 if truths is None else 9.0, out.suffix[1:]
    with figure_style(), out.writing() as temporary:
        if kind == "gif":
            figure, writer = Figure(figsize=(width, 2.9)), PillowWriter(fps=4)
            with tempfile.TemporaryDirectory() as folder:  # Pillow goes by the name's suffix
                writer.setup(figure, draft := Path(folder, "rollout.gif"), dpi=90)
                for step in _evenly_spaced(last, 200):
                    figure.clear()
                    draw_step(figure, step)
                    writer.grab_frame()
                writer.finish()
                temporary.write_bytes(draft.read_bytes())
        else:
            steps = _evenly_spaced(last, 5)
            figure = Figure(figsize=(width, 2.7 * len(steps)))
            for row, step in zip(figure.subfigures(len(steps), squeeze=False).flat, steps, strict=True):
                draw_step(row, step)
            figure.savefig(temporary, format=kind)


def _evenly_spaced(last: int, count: int) -> list[int]:
    """Choose up to `count` evenly spaced steps from 0 to `last`, both included."""
    return sorted({round(step) for step in np.linspace(0, last, count)})
