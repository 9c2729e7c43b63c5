"""Tables as Markdown, LaTeX and CSV. pandas lays them out, and the escaping here keeps a user's text as text."""

import csv
import functools
import io
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import pandas as pd


@dataclass(frozen=True)
class Table:
    """A table whose entries are already formatted as text.

    Attributes:
        title: The heading or caption.
        header: The column headings, which may repeat.
        rows: The entries, row by row.
        best: For each row the index of the column that is set in bold, or None.
        keys: How many columns, from the left, identify the row. They are aligned left, and the values right.
        note: A remark on this table alone, shown under the title.
    """

    title: str
    header: list[str]
    rows: list[list[str]]
    best: list[int | None]
    keys: int
    note: str = ""


def _escaped_frame(table: Table, escape: Callable[[str], str], bold: str) -> pd.DataFrame:
    """Escape every heading and entry, and put each row's best entry into the %-template `bold`."""
    rows = [
        [bold % escape(text) if column == best else escape(text) for column, text in enumerate(row)]
        for row, best in zip(table.rows, table.best, strict=True)
    ]
    return pd.DataFrame(rows, columns=[escape(text) for text in table.header], dtype=object)


# Group 1 is left alone: the tables' own notation (>100, [2/3]), and an underscore inside a word.
_MARKDOWN_SPECIALS = re.compile(r"(^>100\b|(?<= )>100\b|\[\d+/\d+\]$|(?<=[^\W_])_(?=[^\W_]))|[\\`*_<>&|\[\]~$]")


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIALS.sub(lambda found: found[1] or "\\" + found[0], " ".join(text.split()))


def markdown_table(table: Table) -> str:
    """Return a Markdown section: the table's title as a heading, its note, and the table."""
    alignment = ["left" if column < table.keys else "right" for column in range(len(table.header))]
    body = _escaped_frame(table, _escape_markdown, "**%s**").to_markdown(
        index=False, disable_numparse=True, colalign=alignment
    )
    note = f"{_escape_markdown(table.note)}\n\n" if table.note else ""
    return f"\n## {_escape_markdown(table.title)}\n\n{note}{body}\n"


def to_markdown(name: str, legend: str, tables: list[Table]) -> str:
    """Return a Markdown document with the title `name`, the legend, and a section for each table."""
    return f"# {_escape_markdown(name)}\n\n{_escape_markdown(legend)}\n" + "".join(map(markdown_table, tables))


# pandas' own escaping leaves < > | and `, which LaTeX's default font prints as other characters, and skips captions.
_LATEX_SPECIALS = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: f"${character}$" for character in "<>|"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"`": r"\textasciigrave{}", "±": r"$\pm$"}
)
_LATEX_FLOAT = "\\begin{table}\n\\caption{%s}\n\\resizebox{\\linewidth}{!}{%%\n%s}\n\\end{table}\n\n"


def _escape_latex(text: str) -> str:
    # At the start of a row, the \\ before it would take a leading [ or * for its argument.
    return re.sub(r"^(?=[\[*])", "{}", " ".join(text.split()).translate(_LATEX_SPECIALS))


def to_latex(name: str, legend: str, tables: list[Table]) -> str:
    """Return a booktabs float for each table, scaled to the line width, with `name` and `legend` in its caption."""
    text = "% Needs \\usepackage{booktabs,graphicx}.\n"
    for table in tables:
        frame = _escaped_frame(table, _escape_latex, r"\textbf{%s}")
        tabular = frame.style.hide(axis="index").to_latex(hrules=True, column_format="r" * len(table.header))
        text += _LATEX_FLOAT % (_escape_latex(f"{name}: {table.title}. {table.note} {legend}"), tabular.rstrip())
    return text


def _escape_formula(value: object) -> object:
    """Put an apostrophe before text that a spreadsheet would evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]", value) else value


def to_csv(frame: pd.DataFrame) -> str:
    """Return the frame as CSV without its index, in which no text can be taken for a spreadsheet formula."""
    escaped = {}
    for name, column in frame.select_dtypes(exclude=["number", "bool"]).items():
        if changes := {value: safe for value in column.unique() if (safe := _escape_formula(value)) is not value}:
            escaped[str(name)] = column.replace(changes)
    return frame.assign(**escaped).to_csv(index=False)


def csv_cells(values: Iterable[object]) -> str:
    """Return part of a CSV line, without its line end, escaped as by `to_csv`.

    steps.csv has millions of lines that differ in a few numbers. Formatting the rest of a line once per run takes a
    third of the time of a data frame.
    """
    line = io.StringIO()
    csv.writer(line).writerow(None if value is pd.NA else _escape_formula(value) for value in values)
    return line.getvalue().removesuffix("\r\n")


@functools.lru_cache(maxsize=256)
def csv_cell(name: str) -> str:
    """Return a field's or a metric's name as one CSV cell."""
    return csv_cells([name])
