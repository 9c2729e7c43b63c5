"""The folders of `collate` and `report`, and which files in them are prelowd's to replace."""

import html
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from prelowd_hpc.experiments.workspace import Workspace
from prelowd_hpc.io.outputs import OutputFolder

TABLES = ("results.csv", "results.json", "summary.csv", "summary.json", "steps.csv", "tables.md", "tables.tex")
TUNED = "tuned.csv"
PAGE = "index.html"
COMPARISONS = ("comparison.md", "comparison.csv")


def tables_folder(workspace: Workspace, out: Path | None = None, overwrite: bool = False) -> OutputFolder:
    """Where the tables go. Raises InTheWayError if they would replace a file of the user's."""
    names = [*TABLES, TUNED] if workspace.study.sweep else [*TABLES]

    def unrecorded(folder: Path) -> list[str]:
        return names if re.match(r'\{"format_version": 1, "rows":', _text(folder / "results.json")) else []

    folder = _open(workspace, "tables", out, overwrite, unrecorded)
    folder.check(names)
    return folder


def report_folder(workspace: Workspace, out: Path | None = None, overwrite: bool = False) -> OutputFolder:
    """Where the report goes. The names of its figures are not known yet, so only the page is checked."""

    def unrecorded(folder: Path) -> list[str]:
        if ": PreLowD report</title>" not in (page := _text(folder / PAGE)):
            return []
        figures = [html.unescape(name) for name in re.findall(r"<code>([^</]+)\.pdf</code></figcaption>", page)]
        compared = _text(folder / COMPARISONS[0]).startswith("# Against the paper")
        return [PAGE, *(f"{name}.{kind}" for name in figures for kind in ("png", "pdf")), *COMPARISONS * compared]

    folder = _open(workspace, "report", out, overwrite, unrecorded)
    folder.check([PAGE])
    return folder


def _open(
    workspace: Workspace, name: str, out: Path | None, overwrite: bool, unrecorded: Callable[[Path], list[str]]
) -> OutputFolder:
    """The record of a workspace's own folder lies in the workspace, so that it moves along.

    Formats 1 and 2 kept no record, and `unrecorded` names the files that they left. Nothing tells whether the user
    has edited those, so a copy of each goes to earlier/ before it counts as prelowd's.
    """
    own = workspace.root / name
    if out and out.resolve() != own.resolve():
        return OutputFolder(out, overwrite, contents=name)
    folder = OutputFolder(own, overwrite, record=workspace.root / "written" / f"{name}.sha256")
    if not folder.record.exists():
        paths = [path for file in unrecorded(own) if (path := own / file).is_file() and not path.is_symlink()]
        if paths:
            newest = max(path.stat().st_mtime_ns for path in paths)
            (kept := workspace.root / "earlier" / f"{name}-{newest // 10**9}").mkdir(parents=True, exist_ok=True)
            for path in paths:
                shutil.copy(path, kept)
            for path in paths:
                folder.note(path.name, path)
    return folder


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
