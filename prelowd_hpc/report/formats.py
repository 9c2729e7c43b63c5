"""Tables as Markdown, LaTeX and CSV. A user's text stays text in each."""

import functools
import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass

import pandas as pd


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    best: list[int | None]  # the column of each row that is emphasised
    keys: int  # how many columns, from the left, say which row it is
    note: str = ""  # what the legend does not say of it


# What would be markup, unless it is a cell's own notation or an underscore inside a word.
_MARKDOWN = re.compile(r"(^>100\b|(?<= )>100\b|\[\d+/\d+\]$|(?<=[^\W_])_(?=[^\W_]))|[\\`*_<>&|\[\]~$]")


def _emphasised(table: Table, rows: list[list[str]], pattern: str) -> list[list[str]]:
    return [
        [pattern % text if column == best else text for column, text in enumerate(row)]
        for row, best in zip(rows, table.best, strict=True)
    ]


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _markdown_text(text: str) -> str:
    return _MARKDOWN.sub(lambda found: found[1] or "\\" + found[0], _one_line(text))


def to_markdown(name: str, legend: str, parts: list[Table]) -> str:
    return f"# {_markdown_text(name)}\n\n{_markdown_text(legend)}\n" + "".join(map(markdown_table, parts))


def markdown_table(table: Table) -> str:
    header, *body = [[_markdown_text(text) for text in row] for row in (table.header, *table.rows)]
    rows = [header, ["---" if column < table.keys else "---:" for column in range(len(header))]]
    rows += _emphasised(table, body, "**%s**")
    note = f"{_markdown_text(table.note)}\n\n" if table.note else ""
    return f"\n## {_markdown_text(table.title)}\n\n{note}" + "".join(f"| {' | '.join(row)} |\n" for row in rows)


_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": "$<$",
    ">": "$>$",
    "|": "$|$",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
}


def _latex_text(text: str) -> str:
    return re.sub(r"[\\~^<>|`±&%$#_{}]", lambda found: _LATEX.get(found[0], "\\" + found[0]), _one_line(text))


def _latex_row(row: list[str]) -> str:
    """The command before a row would take a leading [ or * for its argument."""
    return "{}" * row[0].startswith(("[", "*")) + " & ".join(row) + r" \\"


def to_latex(name: str, legend: str, parts: list[Table]) -> str:
    lines = [r"% Needs \usepackage{booktabs,graphicx}."]
    for table in parts:
        header, *rows = [[_latex_text(text) for text in row] for row in (table.header, *table.rows)]
        lines += [
            r"\begin{table}",
            rf"\caption{{{_latex_text(f'{name}: {table.title}. {table.note} {legend}')}}}",
            r"\resizebox{\linewidth}{!}{%",
            rf"\begin{{tabular}}{{{'r' * len(header)}}}",
            r"\toprule",
            _latex_row(header),
            r"\midrule",
            *map(_latex_row, _emphasised(table, rows, r"\textbf{%s}")),
            r"\bottomrule",
            r"\end{tabular}}",
            r"\end{table}",
            "",
        ]
    return "\n".join(lines)


def plain(parts: list[Table], width: int) -> str:
    """For a terminal of `width` columns. A table that is too wide is turned, or cut into groups of columns."""
    blocks = []
    for table in parts:
        rows, keys = [table.header, *table.rows], table.keys
        if _width(rows) > width and len(rows) < len(table.header):
            rows, keys = [list(column) for column in zip(*rows, strict=True)], 1
        start, pieces = keys, []
        while start < len(rows[0]):
            stop = start + 1
            while stop < len(rows[0]) and _width([row[:keys] + row[start : stop + 1] for row in rows]) <= width:
                stop += 1
            pieces.append(_aligned([row[:keys] + row[start:stop] for row in rows]))
            start = stop
        note = textwrap.wrap(table.note, width)
        blocks.append("\n".join([table.title, *note, "\n\n".join(pieces)]))
    return "\n\n".join(blocks)


def _widths(rows: list[list[str]]) -> list[int]:
    return [max(map(len, column)) for column in zip(*rows, strict=True)]


def _width(rows: list[list[str]]) -> int:
    return sum(size + 2 for size in _widths(rows))


def _aligned(rows: list[list[str]]) -> str:
    widths = _widths(rows)
    return "\n".join(
        "".join(f"  {text:<{size}}" for text, size in zip(row, widths, strict=True)).rstrip() for row in rows
    )


def _without_formula(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]", value) else value


def to_csv(frame: pd.DataFrame) -> str:
    texts = [name for name in frame.columns if not pd.api.types.is_numeric_dtype(frame[name])]
    risky = {name: {value: _without_formula(value) for value in frame[name].unique()} for name in texts}
    changes = {name: {a: b for a, b in values.items() if a is not b} for name, values in risky.items()}
    return frame.assign(**{name: frame[name].replace(one) for name, one in changes.items() if one}).to_csv(index=False)


@functools.lru_cache(maxsize=4096, typed=True)
def csv_cell(value: object) -> str:
    """For files of millions of rows, which are written faster line by line than through a data frame."""
    text = "" if value is None or value is pd.NA else str(_without_formula(value))
    return '"' + text.replace('"', '""') + '"' if re.search(r'[",\r\n]', text) else text


def csv_cells(values: Iterable[object]) -> str:
    return ",".join(map(csv_cell, values))
