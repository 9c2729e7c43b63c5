"""The errors of a model and of persistence at each step of a rollout, and the test for a blow-up.

Persistence is the forecast that stays at the initial condition. Stored results call it `no_change`.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from prelowd_hpc.errors import InputError
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.operators.scaling import max_over_components
from prelowd_hpc.plugins.metric import Metric, has_diverged

EXPLODED = 10  # times the largest true value so far
_ROUNDING = 5e-7  # of the largest channel


def relative_error(prediction: Tensor, target: Tensor) -> Tensor:
    """Compute the relative L2 error |prediction - target| / |target|, over all channels and points together.

    Args:
        prediction: (batch, channels, *grid).
        target: The truth, of the same shape.

    Returns:
        A fraction for each sample, (batch,). It is not finite where the target is zero.
    """
    norm = torch.linalg.vector_norm
    return norm((prediction - target).flatten(1), dim=1) / norm(target.flatten(1), dim=1)


def predicted_channels(u: Tensor, domain: Domain) -> Tensor:
    """Select from (batch, channels, *grid) the channels that evolve in time. Only those are scored."""
    return u if domain.predicted == domain.channels else u[:, domain.indices(domain.predicted)]


def max_magnitudes(u: Tensor, domain: Domain) -> Tensor:
    """The maximum norm of each channel of (batch, channels, *grid), as (batch, channels).

    The components of a vector all get the largest among them.
    """
    return max_over_components(_max_norms(u), domain)


def _max_norms(u: Tensor) -> Tensor:
    values = u.flatten(2)
    return torch.maximum(values.amax(2), -values.amin(2))


def explosion_bounds(largest: Tensor) -> Tensor:
    """The magnitudes beyond which a prediction has blown up: `EXPLODED` times the `largest` true ones so far.

    Both are (batch, channels), with one value for all components of a vector, as `max_magnitudes` gives. A channel that
    has been zero, up to rounding, is bounded by the largest of the others.
    """
    top, finite = largest.amax(-1, keepdim=True), torch.finfo(largest.dtype).max
    bounds = EXPLODED * largest.where(largest > _ROUNDING * top, top)
    return bounds.where(bounds > 0, finite).clamp(max=finite)


def has_exploded(state: Tensor, bounds: Tensor) -> Tensor:
    """For each sample of (batch, channels, *grid), whether a channel is NaN or exceeds its `explosion_bounds`."""
    return ~(_max_norms(state) <= bounds).all(1)


class ErrorAccumulator:
    """Running sums of the errors of a model and of persistence, for each step of rollouts of one length.

    Args:
        steps: The length of the rollouts.
        domain: The channels and the grid of the states.
        metrics: What to measure beside the relative L2 error.
    """

    def __init__(self, steps: int, domain: Domain, metrics: Sequence[Metric]) -> None:
        self.steps, self.domain, self.metrics = steps, domain, metrics
        self._scored = domain.reduced(domain.dims, domain.predicted, domain.grid)
        # By name: (steps, 3, ...) for the model's sum, persistence's sum, and how many samples they are of.
        self.sums: dict[str, Tensor] = {}

    def add(self, step: int, state: Tensor, truth: Tensor, start: Tensor, exploded: Tensor) -> Tensor:
        """Add one step of a batch of rollouts.

        Args:
            step: Its number, from 1.
            state: The prediction, (batch, channels, *grid).
            truth: The true state, of the same shape.
            start: The initial condition, which is persistence's prediction, of the same shape.
            exploded: From `has_exploded`, (batch,).

        Returns:
            The relative L2 errors of the model and of persistence as fractions, (2, batch).
        """
        state, truth, start = (predicted_channels(u, self.domain) for u in (state, truth, start))
        whole = torch.stack([relative_error(state, truth), relative_error(start, truth)])
        self._add("/whole", step, *whole)
        self._add("/exploded", step, exploded, torch.zeros_like(exploded))
        for metric in self.metrics:
            of_model, persistence = (self._measured(metric, u, truth) for u in (state, start))
            for name, values in of_model.items():
                self._add(name, step, values, persistence[name])
        return whole

    def _measured(self, metric: Metric, state: Tensor, truth: Tensor) -> dict[str, Tensor]:
        found = metric.load().measure(state, truth, self._scored)
        named = {f"{metric.name}_{k}": v for k, v in found.items()} if isinstance(found, dict) else {metric.name: found}
        for values in named.values():
            if not isinstance(values, Tensor) or values.shape not in (state.shape[:2], state.shape[:1]):
                raise InputError(
                    f"measure of {metric.name} must return a tensor (batch, channels) = {tuple(state.shape[:2])}, "
                    "or (batch,) for all the channels together, or a dict of such."
                )
        return named

    def _add(self, name: str, step: int, of_model: Tensor, persistence: Tensor) -> None:
        """Add a batch's errors to the sums of `name`.

        A sample is left out where even persistence has no finite error, as for a truth of zero.
        """
        defined = persistence.isfinite()
        sums = torch.stack([of_model.double(), persistence.double(), defined.double()]).where(defined, 0).sum(1)
        if name not in self.sums:
            self.sums[name] = sums.new_zeros(self.steps, *sums.shape)
        self.sums[name] = self.sums[name].to(sums.device)
        self.sums[name][step - 1] += sums

    def means(self, name: str) -> Tensor:
        """Average the metric `name` over the samples.

        Returns:
            The model's and persistence's means, (2, steps, channels), or (2, steps) for a metric of all channels
            together. An overflow is infinite, and a step without a defined error is NaN.
        """
        sums = self.sums[name].cpu().transpose(0, 1)
        return sums[:2].nan_to_num(math.inf, math.inf, -math.inf) / sums[2]

    def entry(self) -> dict[str, Any]:
        """Summarise the errors as one entry of `errors` in result.json. A value that is not finite becomes None."""
        model, persistence = 100 * self.means("/whole")
        exploded = self.sums["/exploded"][:, 0].nonzero().flatten().tolist()
        entry = {
            "error_percent": _finite(model.nanmean().item()),
            "diverged": bool(exploded),
            "exploded_at": exploded[0] + 1 if exploded else None,
            "by_step_percent": _listed(model),
            "no_change_percent": _finite(persistence.nanmean().item()),
            "no_change_by_step_percent": _listed(persistence),
            "scored_with": [metric.key for metric in self.metrics],
            "metrics": {name: self._by_channel(name) for name in self.sums if not name.startswith("/")},
        }
        return entry | {"diverged": has_diverged(entry)}

    def _by_channel(self, name: str) -> dict[str, Any]:
        means = self.means(name)
        lines = means.mT if means.ndim == 3 else means[:, None]
        rounded = [[[x and float(f"{x:.8g}") for x in _listed(line)] for line in side] for side in lines]
        return {"model": rounded[0], "no_change": rounded[1], **({} if means.ndim == 3 else {"pooled": True})}

    def state(self) -> dict[str, Any]:
        """The sums as JSON, for a checkpoint or another rank. Hexadecimal floats keep every bit, and infinity."""
        return {
            name: {"shape": sums.shape, "values": [value.hex() for value in sums.flatten().tolist()]}
            for name, sums in self.sums.items()
        }

    def take_in(self, state: dict[str, Any]) -> None:
        """Add the sums that another accumulator's `state` returned."""
        for name, saved in state.items():
            values = [float.fromhex(value) for value in saved["values"]]
            self.sums[name] = torch.tensor(values, dtype=torch.float64).view(saved["shape"]) + self.sums.get(name, 0)


def _listed(values: Tensor) -> list[float | None]:
    return [_finite(value) for value in values.tolist()]


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
