"""Which axis is which, by the names that a file gives its dimensions."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from prelowd_hpc.experiments.outside import axes
from prelowd_hpc.experiments.outside.axes import SMALLEST_GRID, SPACE

ANY_SPACE = "s"
_WORDS = {
    "t": "t|time|timestep|step|snapshot|frame|iteration|date|timedelta",
    "n": "n|sample|trajectory|trajectorie|traj|member|ensemble|ens|reali[sz]ation|number|batch|run|case|sim"
    "|simulation|seed",
    "c": "c|channel|component|comp|variable|var|field|specie",
    "x": "n?x[ct]?",
    "y": "n?y[ct]?",
    "z": "n?z[ct]?",
    ANY_SPACE: "r?lat|r?lon|latitude|longitude|level|p?lev|depth|height|altitude|r|radius|theta|phi|i|j|k|row|col"
    "|column",
}


def letter_of(name: str, attributes: Mapping[str, Any] | None = None) -> str | None:
    """By the one word of the name that says it, as in valid_time or x-coordinate; or by the conventions of CF."""
    words = re.findall("[a-z]+", name.rpartition("/")[2].lower())
    words = words if len(words) == 1 else [word for word in words if word != "n"]
    found = {letter for letter, known in _WORDS.items() for word in words if re.fullmatch(f"({known})s?", word)}
    if len(found) == 1:
        return found.pop()
    axis, units = (text((attributes or {}).get(key, "")) for key in ("axis", "units"))
    return "t" if axis == "T" or " since " in units else ANY_SPACE if axis in ("X", "Y", "Z") else None


def text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def readings(shape: tuple[int, ...], known: Sequence[str | None], wanted: tuple[int, int] | None) -> list[str]:
    """All orders of axes that agree with what is known of each. A space axis of one point is dropped, as `-`."""
    options = [
        ["-"] if size == 1 and letter not in ("n", "t", "c") else [letter] if letter else _possible(size)
        for size, letter in zip(shape, known, strict=True)
    ]
    if sum(letter == "t" for letter in known) > 1:  # as in a forecast's start and its lead time
        options = [["t", "n"] if own == ["t"] else own for own in options]
    found = []
    for letters in itertools.product(*options):
        space = [letter for letter in letters if letter in (*SPACE, ANY_SPACE)]
        lacks_time = "t" not in letters and not wanted and None in known
        guessed = [letter for letter, given in zip(letters, known, strict=True) if given is None]
        repeats = any(letters.count(letter) > 1 for letter in ("t", *(set(guessed) & {"n", "c"})))
        if 1 <= len(space) <= len(SPACE) and not (lacks_time or repeats):
            ranks = sorted(range(len(space)), key=lambda i: 0 if ANY_SPACE in space else SPACE.index(space[i]))
            names = (SPACE[ranks.index(i)] for i in range(len(space)))
            found.append("".join(next(names) if letter in (*SPACE, ANY_SPACE) else letter for letter in letters))
    return (axes.fitting(found, shape, wanted) if wanted else []) or found


def _possible(size: int) -> list[str]:
    return ["n", "t", "c" if size < SMALLEST_GRID else ANY_SPACE]
