"""One of a result's `errors`, read field by field. Values are fractions, as they are stored."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from prelowd_hpc.plugins.metric import ALWAYS_SCORED

Entry = Mapping[str, Any]
Series = Sequence[float | None]

WHOLE = ""  # in place of a channel's name: all the predicted ones together
RELATIVE, BY_VARIANCE = ALWAYS_SCORED


class Curve(NamedTuple):
    """By step. The model's None is an overflow where no change has a value, and otherwise undefined."""

    model: Series
    no_change: Series

    def mean(self, steps: int | None = None) -> tuple[float, float]:
        """The model's and no change's, over those of the first steps that are defined."""
        model, no_change, count = 0.0, 0.0, 0
        for ours, still in zip(self.model[:steps], self.no_change, strict=False):
            if still is not None:
                model, no_change, count = model + (math.inf if ours is None else ours), no_change + still, count + 1
        return (model / count, no_change / count) if count else (math.nan, math.nan)

    def steps_within(self, limit: float) -> int:
        """How many steps pass before the model first exceeds the limit."""
        for step, (ours, still) in enumerate(zip(self.model, self.no_change, strict=True)):
            if still is not None if ours is None else ours > limit:
                return step
        return len(self.model)


def whole_curve(entry: Entry) -> Curve:
    """The relative L2 error of all the predicted channels together."""
    sides = entry["by_step_percent"], entry["no_change_by_step_percent"]
    return Curve(*([None if value is None else value / 100 for value in side] for side in sides))


def metric_names(entry: Entry, channels: Sequence[str]) -> list[str]:
    """Results of format 1 have only the error of the whole, which is the nRMSE of a single channel."""
    return list(entry.get("metrics") or ([RELATIVE] if len(channels) == 1 else []))


def curves(entry: Entry, channels: Sequence[str], metric: str) -> dict[str, Curve]:
    """By channel, or under WHOLE for a metric that pools them. Empty if the entry lacks the metric."""
    if stored := entry.get("metrics", {}).get(metric):
        names = [WHOLE] if stored.get("pooled") else channels
        return dict(zip(names, map(Curve, stored["model"], stored["no_change"]), strict=True))
    return {channels[0]: whole_curve(entry)} if metric == RELATIVE and len(channels) == 1 else {}


def useful_steps(entry: Entry, channels: Sequence[str], below: float, *, of_no_change: bool = False) -> dict[str, int]:
    """By channel: the steps before its nRMSE or its VRMSE first exceeds `below`."""
    found: dict[str, int] = {}
    for metric in ALWAYS_SCORED:
        for channel, curve in curves(entry, channels, metric).items():
            steps = (Curve(curve.no_change, curve.no_change) if of_no_change else curve).steps_within(below)
            found[channel] = min(steps, found.get(channel, steps))
    return found


def by_field(entry: Entry, channels: Sequence[str]) -> Iterator[tuple[str, float, float, float, float]]:
    """Each field's mean nRMSE and no change's, then the same pair in the metric that decides which of them is better.

    That is the nRMSE, or the VRMSE for a field that is zero throughout and so has none.
    """
    for channel, curve in curves(entry, channels, RELATIVE).items():
        means = curve.mean()
        fallback = curves(entry, channels, BY_VARIANCE).get(channel) if math.isnan(means[1]) else None
        yield channel, *means, *(fallback.mean() if fallback else means)


def channel_label(channel: str, channels: Sequence[str] = ()) -> str:
    return channel or ("all fields" if "all" in channels else "all")
