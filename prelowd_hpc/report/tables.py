"""The paper's tables: one per dataset, a row per rollout and sample size, a column per configuration."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from prelowd_hpc.report.frames import Results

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
    keys: int  # how many columns, from the left, say which row it is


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


def dataset_title(cell: Any) -> str:
    generated = cell.dataset == f"{cell.pde}-{cell.coefficient:g}"
    return f"{cell.pde}, coefficient {cell.coefficient:g}" if generated else cell.dataset


def setting_text(value: object) -> str:
    """As a study file would have it."""
    return f"{value:g}" if isinstance(value, float) else str(value).lower()


def swept_texts(names: Iterable[str], values: Iterable[object]) -> list[str]:
    """A point of the sweep, as in a title."""
    return [f"{name} {setting_text(value)}" for name, value in zip(names, values, strict=True)]


def tables(results: Results) -> Iterator[Table]:
    keys = [*results.case[1:], "rollout", "samples"]
    for _, part in results.summary.groupby("dataset", sort=False):
        configs = list(dict.fromkeys(part["config"]))
        lines: dict[tuple[Any, ...], dict[Any, Any]] = {}
        for key, cell in zip(part[keys].itertuples(index=False, name=None), part.itertuples(), strict=True):
            lines.setdefault(key, {})[cell.config] = cell
        rows, best = [], []
        for key, cells in sorted(lines.items()):
            scored = [cell for cell in cells.values() if cell.seeds]
            texts = [cell_text(cells[config]) if config in cells else "" for config in configs]
            rows.append([*map(setting_text, key), *texts, percent(scored[0].no_change_percent) if scored else MISSING])
            winner = min((c for c in scored if c.error_percent <= 100), key=lambda c: c.error_percent, default=None)
            best.append(len(keys) + configs.index(winner.config) if winner else None)
        yield Table(dataset_title(cell), [*keys, *configs, "no change"], rows, best, len(keys))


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
