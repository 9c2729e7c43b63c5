"""The evaluation half of a run: held-out trajectories block by block, continued from a checkpoint."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from prelowd_hpc.errors import DamagedError
from prelowd_hpc.evaluation.rollouts import Predictor, RolloutScores, Snapshots, predictor
from prelowd_hpc.experiments.study.tasks import EvalSpec
from prelowd_hpc.hardware.process_group import SINGLE_PROCESS, ProcessGroup
from prelowd_hpc.io.files import atomic
from prelowd_hpc.io.records import FORMAT_VERSION, read_record, write_record
from prelowd_hpc.io.shards import ShardedDataset
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.numerics.spectral import shell_spectrum
from prelowd_hpc.operators.operator import Operator

# Values of a trajectory up to which it is read whole, and values that are predicted at once from a longer one.
_WHOLE, _AT_ONCE = {"cpu": 2**20, "cuda": 2**26}, {"cpu": 2**17, "cuda": 2**24}

Between = Callable[[float, Callable[[], None], str], None]  # hears the share that is done, how to save, and where it is


class Evaluator:
    """Scores one model on one validation or test set."""

    def __init__(
        self,
        model: Operator,
        domain: Domain,
        eval_spec: EvalSpec,
        dataset: ShardedDataset,
        device: torch.device,
        left_out: Collection[int] = (),
    ) -> None:
        self.rows = tuple(row for row in eval_spec.rows if row not in left_out)
        self.domain, self.eval_spec, self.dataset, self.device = domain, eval_spec, dataset, device
        self.predict: Predictor = predictor(model.to(device), eval_spec.data.grid)
        self._snapshot = eval_spec.data.channels * math.prod(eval_spec.data.grid)
        self._is_small = eval_spec.data.snapshots * self._snapshot <= _WHOLE[device.type]

    def score(
        self, checkpoint: Path, flops: float, between: Between, process_group: ProcessGroup = SINGLE_PROCESS
    ) -> tuple[dict[str, Any], float]:
        """Score all the trajectories, going on from a checkpoint if there is one.

        Args:
            checkpoint: The file that holds the partial sums.
            flops: The floating-point operations of one prediction, which size the blocks.
            between: Is called between two blocks, where the work may be saved and stopped.
            process_group: The ranks that divide the blocks among them.

        Returns:
            The entries of `errors` in result.json by their keys, and the seconds of all attempts together.
        """
        eval_spec, started, scores, saved = self.eval_spec, time.monotonic(), self._blank(), {}
        name = [
            eval_spec.key(eval_spec.rollout),
            *(metric.key for metric in eval_spec.metrics),
            *[eval_spec.stride] * (eval_spec.stride > 1),
        ]
        name += [f"{len(self.rows)} rows"] * (len(self.rows) < len(eval_spec.rows))
        with contextlib.suppress(FileNotFoundError, DamagedError):
            saved = read_record(checkpoint)
        if saved := process_group.broadcast(saved if saved.get("exam") == name else {}):
            scores.take_in(saved)
        earlier = saved.get("seconds", 0.0)

        def save() -> None:
            if process_group.is_root:
                seconds = earlier + time.monotonic() - started
                write_record(checkpoint, {"exam": name, "seconds": seconds} | scores.state())

        blocks = list(self._blocks(self._block_size(flops), scores.count))
        for first in range(0, len(blocks), process_group.size):
            own = scores if process_group.size == 1 else self._blank()
            for places in blocks[first + process_group.rank : first + process_group.rank + 1]:
                self._add(own, places)
            for state in process_group.all_gather(own.state()) if process_group.size > 1 else ():
                scores.take_in(state)
            role = "test" if eval_spec.is_test else "validation"
            between(scores.count / len(self.rows), save, f"{role} trajectory {scores.count}")
        thinned = {"stride": eval_spec.stride} if eval_spec.stride > 1 else {}
        errors = {eval_spec.key(length): entry | thinned for length, entry in scores.errors().items()}
        return errors, earlier + time.monotonic() - started

    def _blank(self) -> RolloutScores:
        return RolloutScores(self.domain, self.eval_spec.rollout, self.eval_spec.metrics, self.eval_spec.from_first)

    def _blocks(self, size: int, done: int) -> Iterator[range]:
        """Yield the indices into `rows` from `done` on, in blocks of at most `size` that share their start times."""
        for turn in range(self.eval_spec.stride):
            places = range(turn, len(self.rows), self.eval_spec.stride)
            yield from (places[first : first + size] for first in range(done, len(places), size))
            done = max(0, done - len(places))

    def _add(self, scores: RolloutScores, places: range) -> None:
        snapshots, stride = self.eval_spec.data.snapshots, self.eval_spec.stride
        at_once = snapshots if self._is_small else max(1, _AT_ONCE[self.device.type] // self._snapshot)
        with self._reading(places) as read:
            scores.add(self.predict, read, range(places.start % stride, snapshots - 1, stride), at_once)

    def _block_size(self, flops: float) -> int:
        """Trajectories between two chances to stop: about a second's work, and little memory."""
        work, values = (2e11, 2**24) if self.device.type == "cuda" else (2e8, 2**21)
        by_memory = values // (self.eval_spec.data.snapshots * self._snapshot) if self._is_small else 1
        return max(1, min(int(work / flops), by_memory, 64))

    @contextlib.contextmanager
    def _reading(self, places: range) -> Iterator[Snapshots]:
        picked = slice(places.start, places.stop, places.step)
        rows = self.rows[picked]
        if not self._is_small:
            with self.dataset.opened(rows[0]) as trajectory:
                yield lambda times: torch.from_numpy(trajectory(times))[None].to(self.device)
            return
        held = _held_on_gpu(self.dataset.folder, self.rows) if self.device.type == "cuda" else None
        block = torch.from_numpy(self.dataset.read(rows)).to(self.device) if held is None else held[picked]
        yield lambda times: block[:, times]

    def save_example(self, path: Path) -> None:
        """Write the first trajectory's initial condition, truth and prediction after a rollout, with their spectra.

        Of 3D fields only the middle plane in x is kept.
        """
        steps = self.eval_spec.rollout
        with self._reading(range(1)) as read:
            start, truth = (read(slice(time, time + 1))[0] for time in (0, steps))
        state = functools.reduce(lambda u, _: self.predict(u), range(steps), start)
        three = torch.cat([start, truth, state])
        fields = (three[:, :, three.shape[2] // 2] if three.ndim == 5 else three).cpu().numpy()
        first = dict(zip(("start", "truth", "prediction"), fields[:, 0], strict=True))
        spectra = shell_spectrum(three, self.domain).cpu().numpy()
        further: dict[str, Any] = {"fields": fields} if fields.shape[1] > 1 else {}
        with atomic(path) as temporary, temporary.open("wb") as file:
            np.savez(file, format_version=FORMAT_VERSION, steps=steps, spectra=spectra, **first, **further)


@functools.lru_cache(maxsize=2)
def _held_on_gpu(folder: Path, indices: tuple[int, ...]) -> torch.Tensor | None:
    """The trajectories, kept for the next runs of a pack if they take a small part of the free memory."""
    dataset = ShardedDataset(folder)
    if 4 * len(indices) * math.prod(dataset.shape[1:]) > torch.cuda.mem_get_info()[0] / 8:
        return None
    return torch.from_numpy(dataset.read(indices)).cuda()
