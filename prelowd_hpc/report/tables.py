"""The paper's tables: one per dataset, a row per rollout and sample size, a column per configuration."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd

from prelowd_hpc.report.frames import DATASET

MISSING = "-"
LEGEND = (
    "Relative L2 error on the validation set in percent, the mean over seeds, with the change against C0 on the same "
    f"seeds. {MISSING} marks a cell without a result, and [k/n] one with k of its n seeds."
)


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    best: list[int | None]  # the column of each row's lowest error


def percent(value: float) -> str:
    """Two decimals as in the paper, and more where those would show fewer than two digits."""
    return ">100" if value > 100 else f"{value:.2f}" if value >= 0.0995 else f"{value:#.2g}"


def cell_text(cell: Any) -> str:
    if cell.seeds == 0:
        return MISSING
    text = percent(math.inf if cell.diverged else cell.error_percent)
    if text != ">100" and not math.isnan(cell.change_vs_c0_percent):
        text += f" ({cell.change_vs_c0_percent:+.1f}%)"
    return text if cell.seeds == cell.planned_seeds else f"{text} [{cell.seeds}/{cell.planned_seeds}]"


def tables(summary: pd.DataFrame) -> Iterator[Table]:
    configs = list(dict.fromkeys(summary["config"]))
    for (pde, coefficient), part in summary.groupby(DATASET, sort=False):
        lines: dict[tuple[Any, Any], dict[Any, Any]] = {}
        for cell in part.itertuples():
            lines.setdefault((cell.rollout, cell.samples), {})[cell.config] = cell
        rows, best = [], []
        for (rollout, samples), cells in sorted(lines.items()):
            scored = [cell for cell in cells.values() if cell.seeds]
            texts = [cell_text(cells[config]) if config in cells else "" for config in configs]
            rows.append(
                [str(rollout), str(samples), *texts, percent(scored[0].no_change_percent) if scored else MISSING]
            )
            winner = min((c for c in scored if c.error_percent <= 100), key=lambda c: c.error_percent, default=None)
            best.append(2 + configs.index(winner.config) if winner else None)
        yield Table(f"{pde}, coefficient {coefficient:g}", ["rollout", "samples", *configs, "no change"], rows, best)


def _emphasised(table: Table, rows: list[list[str]], pattern: str) -> list[list[str]]:
    return [
        [pattern % text if column == best else text for column, text in enumerate(row)]
        for row, best in zip(rows, table.best, strict=True)
    ]


def _markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_<>&|\[\]])", r"\\\1", " ".join(text.split()))


def markdown(name: str, parts: list[Table]) -> str:
    lines = [f"# {_markdown_text(name)}", "", _markdown_text(LEGEND)]
    for table in parts:
        rows = [[_markdown_text(text) for text in table.header], ["---:"] * len(table.header)]
        rows += _emphasised(table, table.rows, "**%s**")
        lines += ["", f"## {_markdown_text(table.title)}", "", *(f"| {' | '.join(row)} |" for row in rows)]
    return "\n".join(lines) + "\n"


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
        rows, keys = [table.header, *table.rows], 2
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
