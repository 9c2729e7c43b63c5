"""The progress of a local run: a bar on a terminal, and a line for each task that ends."""

import contextlib
import time
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from prelowd_hpc.cli import text
from prelowd_hpc.experiments.claims import Cause, Outcome
from prelowd_hpc.experiments.local.pool import ProgressListener
from prelowd_hpc.experiments.local.resources import Resources
from prelowd_hpc.experiments.plan import Estimator
from prelowd_hpc.experiments.policy import Selection
from prelowd_hpc.experiments.status import StudyStatus
from prelowd_hpc.experiments.study.tasks import Task


class _ProgressListener(ProgressListener):
    """Updates the bar and the estimate of the time left as the local pool's tasks advance and end."""

    def __init__(self, study_status: StudyStatus, selection: Selection, workers: int, bar: Progress) -> None:
        self.bar, self.workers, self.total = bar, workers, len(selection.chosen)
        self.row = bar.add_task("", total=self.total)
        self.estimator = Estimator(study_status)
        self.left = {status.task.id: status.task for status in selection.chosen}
        self.started: dict[str, float] = {}
        self.last_report: dict[str, tuple[float, float]] = {}  # by running task: the time, and the fraction done
        self.eta_text, self.estimated = "", 0.0

    def advanced(self, task: Task, fraction: float) -> None:
        now = time.monotonic()
        self.started.setdefault(task.id, now)
        then, before = self.last_report.get(task.id, (now, 0))
        if before:  # the first report includes start-up, or a checkpoint's head start
            self.estimator.add(task, now - then, fraction - before)
        self.last_report[task.id] = now, fraction
        self._refresh()

    def ended(self, task: Task, outcome: Outcome) -> None:
        del self.left[task.id]
        now = time.monotonic()
        then, before = self.last_report.pop(task.id, (now, 0))
        if outcome.cause is Cause.DONE and task.id in self.started:
            self.estimator.add(task, now - then, 1 - before)
        self._refresh()
        self.bar.advance(self.row)
        took = f" in {text.duration(now - self.started[task.id])}" if task.id in self.started else ""
        message = f"done{took}{self.eta_text if self.left else ''}" if outcome.cause is Cause.DONE else str(outcome)
        text.log.info("[%d/%d] %s: %s", self.total - len(self.left), self.total, task.id, message)

    def stopping(self, seconds: float) -> None:
        text.log.info("Stopping: the runs have %s to save. Press Ctrl-C again not to wait.", text.duration(seconds))

    def _refresh(self) -> None:
        if time.monotonic() - self.estimated < 1:
            return
        self.estimated = time.monotonic()
        if seconds := self.estimator.total(self.left.values()):
            seconds -= sum(
                fraction * (self.estimator.seconds(self.left[name]) or 0)
                for name, (_, fraction) in self.last_report.items()
            )
            self.eta_text = f"; about {text.duration(seconds / min(self.workers, len(self.left)))} left"
        self.bar.update(self.row, description=f"{len(self.last_report)} running{self.eta_text}")


@contextlib.contextmanager
def show_progress(allocation: Resources, study_status: StudyStatus, selection: Selection) -> Iterator[ProgressListener]:
    """Show the progress of the tasks in `selection`. The context's value is the listener to give to the pool."""
    text.log.info(
        "Tasks to run: %d. At once: %d. Threads of each: %d.",
        len(selection.chosen),
        allocation.workers,
        allocation.threads,
    )
    console = Console(stderr=True)
    columns = [BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}")]
    with Progress(
        *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
    ) as bar:
        yield _ProgressListener(study_status, selection, allocation.workers, bar)
