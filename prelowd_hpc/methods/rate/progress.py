"""A fit as a list of stages, so that one that is stopped goes on after the last that it finished."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prelowd_hpc.methods.rate.line import Form
from prelowd_hpc.methods.rate.summed import Summed
from prelowd_hpc.models.start import Checkpoint

log = logging.getLogger(__name__)

BUDGET = 200.0  # of a fit with effort 1, in the unit of `work_of`
# Errors, as shares of the change: one that no further term is worth its time for, and one that no network is.
EXACT, CLOSE = 1e-4, 2e-3
CLEARLY = 0.8  # the share of the error to which something dearer must bring it


class Snapshot(NamedTuple):
    weights: dict[str, Tensor]
    forms: list[Form]
    cross_width: int


def snapshot(model: Summed) -> Snapshot:
    weights = {name: value.clone() for name, value in model.state_dict().items()}
    return Snapshot(weights, [rate.form for rate in model.each_rate], model.cross.width if model.cross else 0)


def restore(model: Summed, saved: Snapshot) -> None:
    device = model.each_rate[0].shift.device
    for rate, form in zip(model.each_rate, saved.forms, strict=True):
        if form.width != rate.form.width:
            rate.add_networks(form.width) if form.width else rate.drop_networks()
        rate.form = form
    if model.cross and model.cross.width != saved.cross_width:
        model.cross.set_network(saved.cross_width)
    model.to(device).load_state_dict(saved.weights)


class Progress:
    """`budget` and `spent` are in the unit of `work_of`."""

    def __init__(self, model: Summed, checkpoint: Checkpoint, budget: float, seed: int) -> None:
        self.model, self.budget, self.spent = model, budget, 0.0
        self._checkpoint, self._seed = checkpoint, seed
        self._safe: tuple[dict[str, Tensor], dict[str, Any]] = ({}, {})

    def spend(self, work: float) -> None:
        self.spent += work
        self._checkpoint.offer(min(self.spent / self.budget, 1), *self._safe)

    def has_used(self, share: float) -> bool:
        return self.spent > share * self.budget

    @contextlib.contextmanager
    def beyond_budget(self, used: float) -> Iterator[None]:
        """The block starts as if this share were used, and takes nothing from what follows."""
        spent, self.spent = self.spent, used * self.budget
        try:
            yield
        finally:
            self.spent = spent

    def run(self, stages: Sequence[Callable[[], None]]) -> None:
        weights, about = self._checkpoint.saved
        if about:
            restore(self.model, Snapshot(weights, [Form.of(form) for form in about["forms"]], about["cross_width"]))
            self.spent = about["spent"]
            log.info("Going on after stage %d of %d.", about["done"], len(stages))
        for done in range(about.get("done", 0), len(stages)):
            weights, forms, cross_width = snapshot(self.model)
            stated = [dataclasses.asdict(form) for form in forms]
            self._safe = weights, {"done": done, "spent": self.spent, "forms": stated, "cross_width": cross_width}
            torch.default_generator.manual_seed(self._seed * 1_000_003 + done)
            stages[done]()
