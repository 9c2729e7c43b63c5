"""Small pieces of output."""

import json
import logging
import os
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

import click

log = logging.getLogger("prelowd_hpc")


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"


def size(gigabytes: float) -> str:
    return f"{gigabytes:,.1f} GB" if gigabytes >= 1 else f"{gigabytes * 1000:,.1f} MB"


def argument(path: Path) -> str:
    """The path as the user would type it."""
    relative = os.path.relpath(path)
    return shlex.quote(str(path) if relative.startswith("..") else relative)


def print_json(values: object) -> None:
    click.echo(json.dumps(values, allow_nan=False))


def print_rows(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A table whose first column is aligned left and whose others are aligned right."""
    texts = [[f"{v:,}" if isinstance(v, int) else str(v) for v in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    for first, *rest in texts:
        cells = [first.ljust(widths[0]), *(text.rjust(width) for text, width in zip(rest, widths[1:], strict=True))]
        click.echo("  ".join(cells).rstrip())
