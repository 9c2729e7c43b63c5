"""The functions of the Python interface that span several parts of the package."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from prelowd_hpc.errors import PrelowdError, counted
from prelowd_hpc.experiments.launch import Request, start_here
from prelowd_hpc.experiments.local.resources import divide_resources
from prelowd_hpc.experiments.study.expansion import select
from prelowd_hpc.experiments.study.schema import Study
from prelowd_hpc.experiments.vacancy import check_vacant
from prelowd_hpc.experiments.workspace import Workspace
from prelowd_hpc.io.files import why_closed
from prelowd_hpc.io.outputs import InTheWayError

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)


def run(
    study: Study,
    out: str | Path | None = None,
    *,
    only: Iterable[str] = (),
    workers: int | None = None,
    threads: int | None = None,
    replace: bool = False,
    stack: int | None = None,
) -> "pd.DataFrame":
    """Do what `prelowd run` does, and return `collate(out)`. Raises PrelowdError if a task failed."""
    workspace = Workspace.of(study, out)
    check_vacant(workspace)
    tasks = select(workspace.runs, [only] if isinstance(only, str) else only)
    _, endings = start_here(
        Request(workspace, tasks, replace=replace), divide_resources(tasks, workers, threads, stack)
    )
    frame = collate(workspace.root)
    if failed := [f"{name}: {ending}" for name, ending in endings.items() if ending.cause.is_failure]:
        raise PrelowdError(f"{counted(len(failed), 'task')} failed, and the others are kept. The first was {failed[0]}")
    return frame


def collate(workspace: str | Path, *, overwrite: bool = False) -> "pd.DataFrame":
    """Write the workspace's tables, and return the rows of results.csv.

    If the tables would replace a file that is yours, or that you edited, they are written only with `overwrite`.
    """
    from prelowd_hpc.report.collate import tables_folder, write_tables
    from prelowd_hpc.report.results import Results

    results = Results(Workspace.open(workspace))
    if reason := why_closed(results.workspace.root / "tables"):
        log.warning("The tables were not written: %s", reason)
    else:
        try:
            write_tables(results, tables_folder(results.workspace, overwrite=overwrite))
        except InTheWayError as error:
            log.warning("The tables were not written. %s", error)
    for warning in results.warnings():
        log.warning("%s", warning)
    return results.runs
