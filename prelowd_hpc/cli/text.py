"""Terminal output that the commands share: durations, sizes, paths, JSON and tables."""

from __future__ import annotations

import json
import logging
import os
import shlex
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from prelowd_hpc.report.formats import Table

log = logging.getLogger("prelowd_hpc")


def duration(seconds: float) -> str:
    """Format a time in seconds, minutes or hours, as in "12 min"."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"


def size(gigabytes: float) -> str:
    """Format a size in GB, or in MB if it is under 1 GB."""
    return f"{gigabytes:,.1f} GB" if gigabytes >= 1 else f"{gigabytes * 1000:,.1f} MB"


def argument(path: Path) -> str:
    """Format a path for a command that the user can paste: quoted, and relative if it is under the current folder."""
    relative = os.path.relpath(path)
    return shlex.quote(str(path) if relative.startswith("..") else relative)


def print_json(values: object) -> None:
    """Print one line of strict JSON, which has no NaN or infinity."""
    click.echo(json.dumps(values, allow_nan=False))


def print_rows(header: Sequence[str], rows: Iterable[Sequence[object]], *, left: int = 1, gap: int = 2) -> None:
    """Print a table with one line per row, however narrow the terminal is, so that no number is cut or wrapped.

    Args:
        header: The column headings.
        rows: The entries. A `rich.text.Text` keeps its style on a terminal. No other entry is read as markup.
        left: How many columns, from the first, are aligned left. The others are aligned right.
        gap: Spaces between two columns.
    """
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, padding=(0, gap, 0, 0), pad_edge=False)
    for column, heading in enumerate(header):
        table.add_column(Text(heading), justify="left" if column < left else "right", no_wrap=True)
    for row in rows:
        table.add_row(*(v if isinstance(v, Text) else Text(f"{v:,}" if isinstance(v, int) else str(v)) for v in row))
    console = Console(width=100_000, force_jupyter=False)
    with console.capture() as captured:
        console.print(table)
    for line in captured.get().splitlines():
        click.echo(line.rstrip())


def print_table(table: Table, width: int) -> None:
    """Print a table of results under its title, with each row's best entry in bold.

    A table wider than `width` characters is transposed if it has fewer rows than columns. If it is still too wide, it
    is printed in groups of columns, each of which repeats the key columns.
    """
    from rich.text import Text

    rows = [
        [Text(entry, "bold" if column == best else "") for column, entry in enumerate(row)]
        for row, best in zip([table.header, *table.rows], [None, *table.best], strict=True)
    ]

    def widths() -> list[int]:
        return [2 + max(entry.cell_len for entry in column) for column in zip(*rows, strict=True)]

    keys = table.keys
    if sum(widths()) > width and len(rows) < len(table.header):
        rows, keys = [list(column) for column in zip(*rows, strict=True)], 1
    needed, groups = widths(), [list(range(keys))]
    for column in range(keys, len(needed)):
        if len(groups[-1]) > keys and sum(needed[one] for one in (*groups[-1], column)) > width:
            groups.append(list(range(keys)))
        groups[-1].append(column)
    click.echo("\n".join([table.title, *textwrap.wrap(table.note, width)]))
    for group in groups:
        header, *body = ([row[column] for column in group] for row in rows)
        print_rows([heading.plain for heading in header], body, left=keys)
        click.echo()
