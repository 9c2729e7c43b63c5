"""The house style of figures, and a user's Matplotlib styles on top of it."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import matplotlib
import matplotlib.rcsetup
import matplotlib.style
from matplotlib import font_manager

from prelowd_hpc.errors import InputError
from prelowd_hpc.settings.validation import did_you_mean

# Okabe and Ito's palette for colour-blind readers, its pale yellow replaced by some of Paul Tol's colours.
PALETTE = [
    *["#000000", "#D55E00", "#0072B2", "#009E73", "#999933", "#56B4E9"],
    *["#E69F00", "#CC79A7", "#332288", "#882255", "#44AA99", "#777777"],
]

Style = str | dict[Any, Any]

_HOUSE: dict[Any, Any] = {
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
_FIXED: dict[Any, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "figure.autolayout": False,
    "figure.constrained_layout.use": True,
}


@contextlib.contextmanager
def house_style(styles: Iterable[Style] = (), names: str = "") -> Iterator[None]:
    """Fonts are added for those letters of `names` that the style's own lacks."""
    with matplotlib.style.context([_HOUSE, *styles, _FIXED]):
        matplotlib.rcParams["font.family"] = [*matplotlib.rcParams["font.family"], *_fonts_for(names)]
        yield


def _fonts_for(text: str) -> Iterator[str]:
    def missing_in(path: str, letters: set[str]) -> set[str]:
        return {letter for letter in letters if not font_manager.get_font(path).get_char_index(ord(letter))}

    letters = missing_in(font_manager.findfont(font_manager.FontProperties()), set(filter(str.isprintable, text)))
    upright = (
        font for font in font_manager.fontManager.ttflist if font.style == "normal" and "Last Resort" not in font.name
    )
    for font in sorted(upright, key=lambda font: (font.weight not in (400, "normal"), font.name)) if letters else ():
        with contextlib.suppress(OSError, RuntimeError):  # one that has gone, or cannot be scaled
            if (left := missing_in(font.fname, letters)) != letters:
                letters = left
                yield font.name


def read_style(given: str) -> Style:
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
