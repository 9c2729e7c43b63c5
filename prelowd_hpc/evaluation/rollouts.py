"""The rollout loop, and next-step and rollout errors on trajectories. All of it is in float32."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prelowd_hpc.evaluation.errors import ErrorAccumulator, explosion_bounds, has_exploded, max_magnitudes
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.operators.fast_paths import fold_all, form_for, holding, micro_batch_size
from prelowd_hpc.operators.operator import Operator
from prelowd_hpc.plugins.metric import Metric

Predictor = Callable[[Tensor], Tensor]
Snapshots = Callable[[slice], Tensor]  # these times of some trajectories: (trajectories, times, channels, *grid)

_MOST_LISTED = 256  # trajectories whose parameters and errors a result lists


def predictor(model: Operator, grid: Sequence[int]) -> Predictor:
    """Prepare a model for inference on `grid`, the number of points along each axis.

    Its linear maps are multiplied out once (see `fast_paths`), and large batches are split into micro-batches.

    Returns:
        A function from snapshots, (batch, channels, *grid), to the next ones, which records no gradients.
    """
    device = next(model.parameters(), torch.empty(0)).device
    form = form_for(device)
    with torch.no_grad():
        folded = fold_all(model, form, None, model.padded_shape(grid))
    piece = micro_batch_size(model.footprint(grid, form == "native" and bool(folded)), device)
    model.eval()

    @torch.no_grad()
    def predict(u: Tensor) -> Tensor:
        nonlocal piece
        while True:
            try:
                with holding(folded):
                    return model(u) if len(u) <= piece else torch.cat([model(part) for part in u.split(piece)])
            except torch.OutOfMemoryError:
                if piece == 1:
                    raise
                piece //= 2

    return predict


class Step(NamedTuple):
    """One step of a batch of rollouts."""

    state: Tensor  # (batch, channels, *grid)
    truth: Tensor | None  # likewise
    largest: Tensor  # the magnitude of each channel that the data has reached so far, (batch, channels)
    exploded: Tensor  # whether each state has blown up (see `has_exploded`), (batch,)


def roll(
    predict: Predictor,
    state: Tensor,
    truths: Iterable[Tensor | None],
    largest: Tensor,
    domain: Domain,
    blowup_factor: float = 1,
) -> Iterator[Step]:
    """Roll a model out autoregressively, and yield a `Step` after each time step. All forecasts and scores use this.

    Args:
        predict: From a batch of snapshots to the next.
        state: The initial condition, (batch, channels, *grid).
        truths: One entry for each step to take: the true state after it, or None where that is not known.
        largest: The reference magnitudes of `explosion_bounds`, (batch, channels). They are kept as a running maximum
            with those of the true states.
        domain: The channels and boundaries of the states.
        blowup_factor: The factor on the blow-up threshold at steps without a true state.
    """
    without_truth = None
    for truth in truths:
        state = predict(state)
        if truth is not None:
            largest, without_truth = torch.maximum(largest, max_magnitudes(truth, domain)), None
            bounds = explosion_bounds(largest)
        elif without_truth is None:
            bounds = without_truth = explosion_bounds(largest * blowup_factor)
        yield Step(state, truth, largest, has_exploded(state, bounds))


class RolloutScores:
    """The errors of the trajectories added so far: of single steps, and of rollouts.

    Args:
        domain: The channels and boundaries of the trajectories.
        rollout: The length of the rollouts, in steps.
        metrics: What to measure beside the relative L2 error.
        from_first: Whether rollouts start only from the first snapshot, and not from every one.
    """

    def __init__(self, domain: Domain, rollout: int, metrics: Sequence[Metric], from_first: bool = False) -> None:
        self.domain, self.rollout, self.from_first, self.count = domain, rollout, from_first and rollout > 1, 0
        self.accumulators = {length: ErrorAccumulator(length, domain, metrics) for length in sorted({1, rollout})}
        # For each trajectory: its parameters, its rollouts' error, and persistence's.
        self.by_trajectory: list[list[float | None]] = []

    def add(self, predict: Predictor, read: Snapshots, starts: range, at_once: int) -> None:
        """Score some trajectories.

        Args:
            predict: From a batch of snapshots to the next.
            read: Gives their snapshots at a slice of times.
            starts: The snapshots to predict from. Its stop is the index of the last snapshot.
            at_once: How many starts of each trajectory are predicted together, which bounds the memory.
        """
        windows = range(1) if self.from_first else range(starts.start, starts.stop + 1 - self.rollout, starts.step)
        total: Any = 0
        if windows[0] not in starts:
            total = self._from(predict, read, windows, 1, counts_alone=False)
        for first in range(0, len(starts), at_once):
            these = starts[first : first + at_once]
            total = total + self._from(predict, read, these, sum(start in windows for start in these))
        if self.domain.parameters:
            values = read(slice(0, 1))[:, 0, self.domain.indices(self.domain.parameters)].flatten(2)[..., 0]
            rows = torch.cat([values.double(), 100 * total.T / (len(windows) * self.rollout)], 1).tolist()
            self.by_trajectory += [[x if math.isfinite(x) else None for x in row] for row in rows]
            del self.by_trajectory[_MOST_LISTED:]
        self.count += total.shape[1]

    def _from(
        self, predict: Predictor, read: Snapshots, starts: range, rolled: int, counts_alone: bool = True
    ) -> Tensor | int:
        """Take one step from each of `starts`, and a whole rollout from the first `rolled` of them.

        Returns:
            The relative L2 errors of the model and of persistence, summed over the rollouts' steps, (2, trajectories).
            0 if there was no rollout.
        """

        def at(step: int, count: int) -> Tensor:
            return read(slice(starts[0] + step, starts[count - 1] + step + 1, starts.step)).flatten(0, 1)

        def first(u: Tensor) -> Tensor:
            return u.unflatten(0, (-1, len(starts)))[:, :rolled].flatten(0, 1)

        start, truth = at(0, len(starts)), at(1, len(starts))
        (one,) = roll(predict, start, [truth], max_magnitudes(start, self.domain), self.domain)
        if self.rollout > 1 and counts_alone:
            self.accumulators[1].add(1, one.state, truth, start, one.exploded)
        if not rolled:
            return 0
        start, one = first(start), Step(*map(first, (one.state, truth, one.largest, one.exploded)))
        truths = (at(number, rolled) for number in range(2, self.rollout + 1))
        later = roll(predict, one.state, truths, one.largest, self.domain)
        total: Any = 0
        for number, step in enumerate(itertools.chain([one], later), start=1):
            assert step.truth is not None
            total = (
                total
                + self.accumulators[self.rollout].add(number, step.state, step.truth, start, step.exploded).double()
            )
        return total.unflatten(1, (-1, rolled)).sum(2)

    def errors(self) -> dict[int, dict[str, Any]]:
        """The `ErrorAccumulator.entry` of each rollout length: 1 and `rollout`."""
        entries = {length: accumulator.entry() for length, accumulator in self.accumulators.items()}
        if self.by_trajectory:
            entries[self.rollout]["by_trajectory"] = self.by_trajectory
        return entries

    def state(self) -> dict[str, Any]:
        """All that has been added so far as JSON, for a checkpoint or another rank."""
        return {
            "count": self.count,
            "points": self.by_trajectory,
            "tallies": [one.state() for one in self.accumulators.values()],
        }

    def take_in(self, state: dict[str, Any]) -> None:
        """Add the scores that another instance's `state` returned."""
        self.count += state["count"]
        self.by_trajectory = [*self.by_trajectory, *state["points"]][:_MOST_LISTED]
        for accumulator, saved in zip(self.accumulators.values(), state["tallies"], strict=True):
            accumulator.take_in(saved)
