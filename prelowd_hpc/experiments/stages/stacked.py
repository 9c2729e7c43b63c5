"""Training several runs in one process, step for step. Each keeps its own seed, schedule, checkpoint and ending."""

import contextlib
import functools
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from prelowd_hpc.experiments.stages.run import check_held_out, saved_model
from prelowd_hpc.experiments.stages.train import RunTraining
from prelowd_hpc.experiments.study.tasks import Run
from prelowd_hpc.experiments.workspace import Workspace
from prelowd_hpc.hardware.devices import default_device, exact_float32
from prelowd_hpc.training.checkpoints import CheckpointPolicy
from prelowd_hpc.training.fit import isolated_randomness
from prelowd_hpc.training.stack import Batch, shape_of, stacked_losses
from prelowd_hpc.training.trainer import Trainer

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Member:
    run: Run
    seconds: float = 0  # of its own work, and its share of the common
    shape: Hashable = None
    training: RunTraining | None = None

    @property
    def trainer(self) -> Trainer:
        assert self.training
        assert self.training.fit.trainer
        return self.training.fit.trainer


class StackedTraining:
    """Trains several runs in one process, and stacks the steps of those with the same shape.

    The callback `attend` is told which run is being worked on. `failed` is told of each run that raised, which then
    takes no further part.
    """

    def __init__(
        self,
        workspace: Workspace,
        keep_going: Callable[[Run, float], bool],
        attend: Callable[[Run], None],
        failed: Callable[[Run, Exception], None],
    ) -> None:
        self._workspace, self._keep_going, self._attend, self._failed = workspace, keep_going, attend, failed
        self._members: list[_Member] = []

    def train(self, runs: Sequence[Run]) -> None:
        """Train all the runs to their ends, and save the model of each one that does not fail."""
        self._members = [_Member(run) for run in runs]
        with exact_float32(), isolated_randomness(default_device()):
            for member in list(self._members):
                with self._turn(member):
                    self._begin(member, len(runs))
            while self._members:
                stacks = defaultdict(list)
                for member in self._members:
                    stacks[member.shape].append(member)
                for stack in stacks.values():
                    self._step(stack)

    @contextlib.contextmanager
    def _turn(self, member: _Member) -> Iterator[None]:
        started = time.monotonic()
        self._attend(member.run)
        try:
            yield
        except Exception as error:
            self._leave(member)
            self._failed(member.run, error)
        member.seconds += time.monotonic() - started

    def _leave(self, member: _Member) -> None:
        self._members.remove(member)
        if member.training:
            member.training.close()

    def _begin(self, member: _Member, count: int) -> None:
        check_held_out(self._workspace, member.run)
        if saved_model(self._workspace, member.run):
            self._leave(member)
            return
        policy = CheckpointPolicy(
            functools.partial(self._keep_going, member.run), self._workspace.study.checkpoint_seconds
        )
        member.training = RunTraining(
            self._workspace, member.run, default_device(), policy, stack_size=count, clock=lambda: member.seconds
        )
        member.shape = shape_of(member.trainer)
        self._finish_if_over(member, member.training)

    def _finish_if_over(self, member: _Member, training: RunTraining) -> None:
        if training.fit.is_over():
            training.finish()
            self._leave(member)

    def _step(self, stack: list[_Member]) -> None:
        batches: dict[_Member, Batch] = {}
        for member in stack:
            with self._turn(member):
                batches[member] = member.trainer.next_batch()
        losses = self._stacked(batches) if len(batches) > 1 else None
        for place, (member, batch) in enumerate(batches.items()):
            with self._turn(member):
                assert member.training
                trainer = member.trainer
                if losses is None:
                    trainer.reseed()
                else:
                    member.training.metadata.engine = "stacked"
                trainer.update(trainer.loss_of(*batch) if losses is None else losses[place])
                member.training.fit.after_step()
                self._finish_if_over(member, member.training)

    def _stacked(self, batches: dict[_Member, Batch]) -> Tensor | None:
        started = time.monotonic()
        try:
            losses = stacked_losses([one.trainer for one in batches], list(batches.values()))
        except Exception as error:
            reason = (str(error).strip() or type(error).__name__).splitlines()[0]
            log.warning("These runs cannot be stacked, so they take turns: %s", reason)
            for member in batches:
                member.shape = member
            return None
        for member in batches:
            member.seconds += (time.monotonic() - started) / len(batches)
        return losses
