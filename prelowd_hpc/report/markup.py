"""Tables as Markdown, LaTeX and plain text."""

import re

from prelowd_hpc.report.tables import LEGEND, Table


def _emphasised(table: Table, rows: list[list[str]], pattern: str) -> list[list[str]]:
    return [
        [pattern % text if column == best else text for column, text in enumerate(row)]
        for row, best in zip(rows, table.best, strict=True)
    ]


def _markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_<>&|\[\]])", r"\\\1", " ".join(text.split()))


def markdown(name: str, parts: list[Table]) -> str:
    return f"# {_markdown_text(name)}\n\n{_markdown_text(LEGEND)}\n" + "".join(map(markdown_table, parts))


def markdown_table(table: Table) -> str:
    """Only the title can hold the user's text."""
    rows = [table.header, ["---" if column < table.keys else "---:" for column in range(len(table.header))]]
    rows += _emphasised(table, table.rows, "**%s**")
    return f"\n## {_markdown_text(table.title)}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)


_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": "$<$",
    ">": "$>$",
    "|": "$|$",
}


def _latex_text(text: str) -> str:
    return re.sub(r"[\\~^<>|&%$#_{}]", lambda found: _LATEX.get(found[0], "\\" + found[0]), " ".join(text.split()))


def latex(name: str, parts: list[Table]) -> str:
    lines = [r"% Needs \usepackage{booktabs,graphicx}."]
    for table in parts:
        header, *rows = [[_latex_text(text) for text in row] for row in (table.header, *table.rows)]
        lines += [
            r"\begin{table}",
            rf"\caption{{{_latex_text(f'{name}: {table.title}. {LEGEND}')}}}",
            r"\resizebox{\linewidth}{!}{%",
            rf"\begin{{tabular}}{{{'r' * len(header)}}}",
            r"\toprule",
            " & ".join(header) + r" \\",
            r"\midrule",
            *(" & ".join(row) + r" \\" for row in _emphasised(table, rows, r"\textbf{%s}")),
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
        blocks.append(table.title + "\n" + "\n\n".join(pieces))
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
