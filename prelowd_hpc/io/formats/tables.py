"""Tables of text, such as CSV: a row for each point and time, or a matrix with or without coordinates."""

import csv
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import charset_normalizer
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from prelowd_hpc.errors import InputError
from prelowd_hpc.io.axes import coordinate_letter
from prelowd_hpc.io.formats.containers import NAMELESS, unnamed_dims

Rows = list[tuple[int, list[str]]]  # the cells of each line, with its number

_DELIMITERS = "\t;|, "
_HEADING = re.compile(r"(?P<name>.*?)\s*(?:[(\[](?P<units>.*)[)\]])?", re.DOTALL)
_NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)([ed][-+]?\d+)?|nan|inf)", re.IGNORECASE)
_COMMENT = re.compile(r"\s*(%|#(?!N/A|\S+[!?]))")  # #DIV/0! is a cell of a spreadsheet
_SAMPLE = re.compile("(sample|run|traj|trajectory|member|case|sim|simulation)?[ _]?(id)?", re.IGNORECASE)


def open_table(path: Path) -> xr.Dataset | None:
    """The table as a Dataset, or None if the file is no table of numbers.

    The heading is the first line that names a coordinate, as in `x,t,u` or `# time (s); x [m]; T`. Lines above it,
    empty lines and comments are skipped.
    """
    with path.open("rb") as file:
        if charset_normalizer.is_binary(file.read(2**16).rpartition(b"\n")[0]):
            return None
    return parse_table(path, str(charset_normalizer.from_path(path).best() or ""))


def parse_table(path: Path | str, text: str) -> xr.Dataset | None:
    """As `open_table`, from the text. `path` names it in messages."""
    lines = list(enumerate(text.splitlines(), 1))
    for number, line in lines[:100]:
        for delimiter in _DELIMITERS:
            cells = _split(line.lstrip("\ufeff#% "), delimiter)
            if len(cells) < 2 or not any(coordinate_letter(_name(cell)) for cell in cells):
                continue
            rows = _rows(lines[number:], delimiter)
            if rows and _are_units(rows[0][1], cells):
                units = itertools.chain((cell.strip("()[]") for cell in rows.pop(0)[1]), itertools.repeat(""))
                cells = [f"{cell} ({unit})" for cell, unit in zip(cells, units, strict=False)]
            if rows and rows[0][1][1:] and any(map(_NUMBER.fullmatch, rows[0][1])) and _is_last(lines, number, rows):
                is_matrix = all(map(_NUMBER.fullmatch, cells[1:]))
                return (_matrix if is_matrix else _long_form)(path, (number, cells), rows)
    for delimiter in _DELIMITERS:
        rows = _rows(lines, delimiter)
        if rows and len(rows[0][1]) > 1 and all(map(_NUMBER.fullmatch, rows[0][1])):
            values = np.stack([_numbers(path, rows, place, "") for place in range(_width(path, rows, rows[0][1]))], 1)
            return xr.Dataset({NAMELESS: (unnamed_dims(NAMELESS, 2), values)})
    return None


def _split(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return [cell.strip('"') for cell in re.findall(r'"[^"]*"|\S+(?:\s+[(\[][^)\]]*[)\]])?', line)]
    cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _rows(lines: Sequence[tuple[int, str]], delimiter: str) -> Rows:
    kept = ((number, line) for number, line in lines if not _COMMENT.match(line))
    return [(number, cells) for number, line in kept if (cells := _split(line.replace("\u2212", "-"), delimiter))]


def _are_units(cells: list[str], heading: list[str]) -> bool:
    """Whether a row under the heading holds the columns' units."""
    is_text = not any(_NUMBER.fullmatch(cell) or coordinate_letter(_name(cell)) for cell in cells)
    return is_text and len(cells) <= len(heading)


def _is_last(lines: Sequence[tuple[int, str]], number: int, rows: Rows) -> bool:
    """Whether no later comment before the first row names a coordinate: of several, the last is the heading."""
    between = (line for _, line in lines[number : rows[0][0] - 1])
    return not any(coordinate_letter(word) for line in between for word in re.findall(r"\w+", line))


def _name(heading: str) -> str:
    return _parts(heading)[0]


def _parts(heading: str) -> tuple[str, dict[str, str]]:
    """The name and attributes in a heading such as "time (s)". The arguments in "u(x,t)" are no units."""
    found = _HEADING.fullmatch(heading)
    assert found
    is_units = found["units"] and not all(coordinate_letter(word.strip()) for word in found["units"].split(","))
    return found["name"], {"units": found["units"].strip()} if is_units else {}


def _width(path: Path | str, rows: Rows, heading: list[str]) -> int:
    for number, cells in rows:
        if len(cells) > len(heading):
            raise InputError(
                f"{path}, line {number}: there are {len(cells)} cells under {len(heading)} columns. If commas both "
                "separate the cells and mark the decimals, save the table with semicolons."
            )
    return len(heading)


def _numbers(path: Path | str, rows: Rows, place: int, name: str) -> NDArray[np.float64]:
    """A column, whose decimals are marked by points throughout or by commas throughout."""
    cells = [row[place] if place < len(row) else "" for _, row in rows]
    has_points = any("." in cell for cell in cells)
    for (number, _), cell in zip(rows, cells, strict=True):
        if not _NUMBER.fullmatch(cell) or (has_points and "," in cell):
            raise InputError(
                f"{path}, line {number}: {name or f'column {place + 1}'} is {repr(cell) if cell else 'empty'}, where "
                "a plain number is needed, with one decimal mark and no separator of thousands. Mend the cell, or "
                "delete the line."
            )
    return np.array([cell.replace(",", ".").lower().replace("d", "e") for cell in cells], dtype=np.float64)


def _matrix(path: Path | str, heading: tuple[int, list[str]], rows: Rows) -> xr.Dataset:
    """The first column holds the coordinate that the corner names, and the heading holds the other."""
    name, attrs = _parts(heading[1][0])
    other = "x" if coordinate_letter(name) == "t" else "time"
    columns = [_numbers(path, rows, place, "") for place in range(_width(path, rows, heading[1]))]
    across = _numbers(path, [(heading[0], [cell]) for cell in heading[1][1:]], 0, other)
    return xr.Dataset(
        {NAMELESS: ((name, other), np.stack(columns[1:], 1))}, {name: (name, columns[0], attrs), other: across}
    )


def _long_form(path: Path | str, heading: tuple[int, list[str]], rows: Rows) -> xr.Dataset:
    """A row for each point of the grid and each time, in any order."""
    rows = [row for row in rows if row[1] != heading[1]]  # tables that were appended repeat it
    _width(path, rows, heading[1])
    columns: dict[str, NDArray[Any]] = {}
    attrs, letters = {}, {}
    headings = list(map(_parts, heading[1]))
    has_other_time = any(name != "T" and coordinate_letter(name) == "t" for name, _ in headings)
    for place, (name, own) in enumerate(headings):
        if name in columns:
            raise InputError(f"{path}, line {heading[0]}: two columns are called {name!r}. Rename one.")
        cells = [row[place] if place < len(row) else "" for _, row in rows]
        letter = "n" if name and _SAMPLE.fullmatch(name) else coordinate_letter(name)
        is_numeric = any(map(_NUMBER.fullmatch, cells))
        if name.lower() in ("", "index", "unnamed: 0") or not (is_numeric or letter):  # row numbers, or remarks
            continue
        if letter and letter not in letters and not (name == "T" and has_other_time):
            letters[letter] = name
        if is_numeric or letter not in ("n", "t"):
            columns[name], attrs[name] = _numbers(path, rows, place, name), own
        else:
            columns[name], attrs[name] = (np.array(cells) if letter == "n" else _dates(path, name, cells)), {}

    if letters.get("t") == "T" and len(letters) > 1:
        points = set(zip(*(columns[name] for name in letters.values() if name != "T"), strict=True))
        if len(points) == len(rows) and len(set(columns["T"])) > 1:  # one snapshot of a temperature
            del letters["t"]
    coords: dict[str, Any] = {}
    flat = np.zeros(len(rows), np.int64)  # each row's place in the array
    for letter in sorted(letters, key="ntxyz".index):
        if letter in "yz" and set(letters) & set("xyz"[: "xyz".index(letter)]) and len(np.unique(flat)) == len(rows):
            break  # the rows are told apart already, so this is a field called y or z
        name = letters[letter]
        if columns[name].dtype.kind == "f" and (odd := np.flatnonzero(~np.isfinite(columns[name]))).size:
            raise InputError(f"{path}, line {rows[odd[0]][0]}: {name} is {columns[name][odd[0]]}. Mend the cell.")
        values, places = _distinct(columns.pop(name))
        coords[name], flat = (name, values, attrs[name]), flat * len(values) + places
    if not columns:
        raise InputError(
            f"{path} has the coordinates {', '.join(coords)}, and no column with a field's values. Add one."
        )
    _check_complete(path, rows, flat, {name: values for name, (_, values, _) in coords.items()})

    shape, order = [len(values) for _, values, _ in coords.values()], np.argsort(flat)
    dataset = xr.Dataset(
        {name: (list(coords), one[order].reshape(shape), attrs[name]) for name, one in columns.items()}, coords
    )
    if time := letters.get("t"):
        dataset = _constants_reduced(dataset, time, [name for name in coords if name != letters.get("n")])
    return dataset.rename({letters["n"]: "sample"}) if letters.get("n", "sample") != "sample" else dataset


def _dates(path: Path | str, name: str, cells: list[str]) -> NDArray[np.datetime64]:
    try:
        return np.array(cells, "datetime64[ns]")
    except ValueError as error:
        raise InputError(
            f"{path}: {name} holds neither numbers nor dates such as 2024-01-31 12:00 ({error})."
        ) from None


def _distinct(column: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """The ascending values of a coordinate, and each row's place among them. 0.1 + 0.2 counts as 0.3."""
    keys = np.round(column / (np.abs(column).max() or 1), 13) if column.dtype.kind == "f" else column
    _, first, places = np.unique(keys, return_index=True, return_inverse=True)
    return column[first], places


def _check_complete(path: Path | str, rows: Rows, flat: NDArray[np.int64], coords: dict[str, NDArray[Any]]) -> None:
    shape = [len(values) for values in coords.values()]

    def point(place: Any) -> str:
        at = zip(coords.items(), np.unravel_index(place, shape), strict=True)
        return ", ".join(f"{name} = {values[index]}" for (name, values), index in at)

    taken, counts = np.unique(flat, return_counts=True)
    if (counts > 1).any():
        one, other = np.flatnonzero(flat == taken[counts.argmax()])[:2]
        raise InputError(
            f"{path}: lines {rows[one][0]} and {rows[other][0]} both hold {point(flat[one])}. Delete one, or tell "
            "them apart by a column called t, x, y, z or sample."
        )
    if len(taken) < np.prod(shape, dtype=float):
        missing = np.flatnonzero(np.append(taken, -1) != np.arange(len(taken) + 1))[0]
        raise InputError(
            f"{path} has no row for {point(missing)}. Its {len(rows):,} rows must fill a grid of "
            f"{' x '.join(f'{size:,}' for size in shape)} ({', '.join(coords)}). Add the rows that are missing, or "
            "interpolate to one grid for all times."
        )


def _constants_reduced(dataset: xr.Dataset, time: str, time_and_space: list[str]) -> xr.Dataset:
    """Drop the time dimension of columns that are constant in time, and space too if they are also uniform.

    These are static fields and parameters. If every column is constant in time, nothing is dropped.
    """
    constant = [name for name, one in dataset.items() if (one == one.isel({time: 0}, drop=True)).all()]
    for name in constant if len(constant) < len(dataset) else ():
        corner = dataset[name].isel(dict.fromkeys(time_and_space, 0), drop=True)
        dataset[name] = corner if (dataset[name] == corner).all() else dataset[name].isel({time: 0}, drop=True)
    return dataset
