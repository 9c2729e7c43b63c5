"""The tables and reports of formats 1 and 2, which kept no record of the files that they wrote."""

import html
import re
from pathlib import Path

_TABLES = "results.csv results.json summary.csv summary.json steps.csv tables.md tables.tex"


def unrecorded_tables(folder: Path, has_sweep: bool) -> list[str]:
    """Name the files that an earlier release may have written to tables/, if its results.json is there."""
    if not _text(folder / "results.json").startswith('{"format_version": 1, "rows":'):
        return []
    return [*_TABLES.split(), *["tuned.csv"] * has_sweep]


def unrecorded_report(folder: Path) -> list[str]:
    """Name the files that an earlier release wrote to report/, from the figures that its page lists."""
    if ": PreLowD report</title>" not in (page := _text(folder / "index.html")):
        return []
    figures = [html.unescape(name) for name in re.findall(r"<code>([^</]+)\.pdf</code></figcaption>", page)]
    compared = _text(folder / "comparison.md").startswith("# Against the paper")
    return [
        "index.html",
        *(f"{name}.{kind}" for name in figures for kind in ("png", "pdf")),
        *["comparison.md", "comparison.csv"] * compared,
    ]


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
