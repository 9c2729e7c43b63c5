"""How figures look. Each configuration differs from the others in colour, and in marker or dashes as well."""

import itertools
import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from prelowd_hpc.plugins.method import built_in_configs
from prelowd_hpc.report.styles import PALETTE

NO_CHANGE: dict[str, Any] = {"color": "#888888", "linestyle": (0, (1, 1.5)), "linewidth": 1.8, "label": "no change"}
ERROR = "relative L2 error (%)"

_Look = tuple[int, str, Any]  # a place in the palette, a marker, and dashes

# Figures that are published show these with the first looks, so the order stays whatever else is built in.
_FIRST = ("C0", "C1", "C2", "C3", "C4", "C5", "C6", "C7", "C8", "S0", "S1", "LS")
_MARKERS = "os^vDPX<*>hp"
_DASHES = ("-", "-", "-", "--", ":", "-.", "--", "-.", "--", "-", "-", "-.")


def _all_looks() -> Iterator[_Look]:
    """Without end, and no two with the same marker and dashes."""
    yield from zip(itertools.count(), _MARKERS, _DASHES)
    for number in itertools.count():
        lap, place = divmod(number, len(_MARKERS))
        # Eleven colours against twelve markers: a pair comes back only after 132, for figures that have no lines.
        yield 1 + (number + 1) % 11, _MARKERS[place], (0, (5, 1.5, *(1, 1.5) * (lap + 2)))


def _built_in() -> list[str]:
    return list(dict.fromkeys([*_FIRST, *built_in_configs()]))


def looks(configs: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Arguments of `plot`. A built-in configuration looks the same in every study."""
    present, fixed = list(dict.fromkeys(configs)), dict(zip(_built_in(), _all_looks(), strict=False))
    chosen = {name: fixed[name] for name in present if name in fixed}
    spare = (look for look in itertools.islice(_all_looks(), 1, None) if look not in chosen.values())
    chosen |= dict(zip([name for name in present if name not in chosen], spare, strict=False))
    return {
        name: {"color": PALETTE[colour], "marker": marker, "linestyle": dashes, "label": name}
        | {"markersize": 7.5 if marker == "*" else 5}
        for name, (colour, marker, dashes) in ((name, chosen[name]) for name in present)
    }


def styled(look: dict[str, Any]) -> dict[str, Any]:
    """With the colours and the size of markers of the style that is in force."""
    colours = matplotlib.rcParams["axes.prop_cycle"].by_key().get("color", PALETTE)
    size = look["markersize"] * matplotlib.rcParams["lines.markersize"] / 5
    return look | {"color": colours[PALETTE.index(look["color"]) % len(colours)], "markersize": size}


def sparse_markers(number: int, points: int) -> dict[str, Any]:
    """For the line of this number among those of one panel, where a marker on every point would hide them."""
    return {"markevery": (0.03 * (number % 10), 0.3)} if points > 12 else {}


def panels(titles: Sequence[str], columns: int = 3, height: float = 2.9) -> tuple[Figure, list[Axes]]:
    columns = 2 if (columns, len(titles)) == (3, 4) else min(columns, len(titles))
    rows = math.ceil(len(titles) / columns)
    figure = Figure(figsize=(max(3.3 * columns, 6.0 if columns == 1 else 8.4), rows * height + 0.6))
    axes = [figure.add_subplot(rows, columns, number + 1) for number in range(len(titles))]
    for one, title in zip(axes, titles, strict=True):
        one.set_title("\n".join(textwrap.fill(line, 44) for line in title.splitlines()))
    return figure, axes


def logarithmic(axes: Axes, which: str = "y") -> None:
    """With plain numbers, also between the powers of ten where there are few of those. Call it after plotting."""
    getattr(axes, f"set_{which}scale")("log")
    axis = getattr(axes, f"{which}axis")
    low, high = axis.get_view_interval()
    steps = (1.0,) if high > 300 * low else (1.0, 2.0, 5.0) if high > 5 * low else None
    axis.set_major_locator(ticker.LogLocator(subs=steps) if steps else ticker.MaxNLocator(4))
    axis.set_major_formatter(ticker.EngFormatter(sep="") if high > 3000 else ticker.StrMethodFormatter("{x:g}"))
    axis.set_minor_locator(ticker.NullLocator())


def ceiling(no_change: ArrayLike) -> float:
    """In percent. Errors above it would squeeze all the others into a line."""
    values = np.asarray(no_change, dtype=float)
    return 2 * float(values[np.isfinite(values)].max(initial=50))


def error_axis(axes: Axes, top: float, label: str = ERROR) -> None:
    """Call it after plotting. Lines that exceed `top` leave the panel there."""
    axes.set_ylabel(label)
    if (low := axes.dataLim.minposy) == math.inf:
        if axes.dataLim.y1 < 0:
            axes.text(0.5, 0.5, "no finite error", ha="center", transform=axes.transAxes)
        return
    axes.set_yscale("log")
    if axes.dataLim.y1 > top > low:
        axes.set_ylim(0.8 * low, top)
    logarithmic(axes)


def add_legend(figure: Figure) -> None:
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
