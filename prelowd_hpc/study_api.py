"""`pl.run` and `pl.collate`: running a study from Python, and reading its results."""

import logging
from collections.abc import Iterable
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING

from prelowd_hpc.errors import InputError, PrelowdError, counted
from prelowd_hpc.experiments.launch import LaunchRequest, run_locally
from prelowd_hpc.experiments.local.resources import divide_resources
from prelowd_hpc.experiments.study.documents import StudySource
from prelowd_hpc.experiments.study.expansion import select
from prelowd_hpc.experiments.study.loading import load_study
from prelowd_hpc.experiments.study.schema import Study
from prelowd_hpc.experiments.workspace import Workspace
from prelowd_hpc.io.files import why_closed
from prelowd_hpc.io.outputs import InTheWayError

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)


def run(
    study: Study | StudySource,
    out: str | Path | None = None,
    *,
    only: Iterable[str] = (),
    workers: int | None = None,
    threads: int | None = None,
    replace: bool = False,
    stack: int | None = None,
) -> "pd.DataFrame":
    """Run a study on this machine, as `prelowd run` does. Finished tasks are kept, and interrupted ones continue.

    Args:
        study: From `load_study`, or anything that it takes.
        out: The workspace's folder. By default `runs/<name>`.
        only: Filters on the grid, such as `"config=C0,C1"`. The runs that match all of them are done.
        workers: The processes that take tasks. By default one per GPU, or as many as cores and memory allow.
        threads: The threads of each worker. By default the cores are divided among them.
        replace: Accept a workspace that holds a study with other settings. Nothing is deleted.
        stack: How many runs a worker trains together. By default several small ones on a GPU, and one on a CPU.

    Returns:
        The rows of results.csv, as from `collate`.

    Raises:
        PrelowdError: If the study is refused, or after all the other tasks if one failed.
    """
    for name, count in (("workers", workers), ("threads", threads), ("stack", stack)):
        if count is not None and not (isinstance(count, Integral) and count >= 1):
            raise InputError(f"{name} is {count!r}. Give a whole number of at least 1, or leave it out.")
    workspace = Workspace.of(study if isinstance(study, Study) else load_study(study), out)
    workspace.check_vacant()
    tasks = select(workspace.runs, [only] if isinstance(only, str) else only)
    _, endings = run_locally(
        LaunchRequest(workspace, tasks, replace=replace), divide_resources(tasks, workers, threads, stack)
    )
    frame = collate(workspace.root)
    if failed := [f"{name}: {ending}" for name, ending in endings.items() if ending.cause.is_failure]:
        raise PrelowdError(f"{counted(len(failed), 'task')} failed, and the others are kept. The first was {failed[0]}")
    return frame


def collate(workspace: str | Path, *, overwrite: bool = False) -> "pd.DataFrame":
    """Write a workspace's tables to its folder `tables`, as `prelowd collate` does.

    Args:
        workspace: The folder that `run` made.
        overwrite: Also replace files there that are yours, or that you edited. Otherwise they are kept, with a warning.

    Returns:
        The rows of results.csv: one for each run and rollout length, with errors in percent beside persistence's.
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
