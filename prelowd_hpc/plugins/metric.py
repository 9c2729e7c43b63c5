"""What is known of a metric without torch, and when a stored rollout counts as diverged."""

from collections.abc import Mapping
from typing import Any

from prelowd_hpc.plugins.plugin import Plugin

ALWAYS_SCORED = ("nrmse", "vrmse")  # the tables, and the step at which a rollout stops being useful, rest on them


class Metric(Plugin):
    """A plugin whose `measure` compares a prediction with the truth."""

    package = "evaluation.metrics"
    folder, function, example = "metrics", "measure", "measure(prediction, truth, domain)"

    @property
    def key(self) -> str:
        """Its name in a result, with a user's digest: a result that lacks this key must be scored again."""
        return f"{self.name}-{self.digest[:12]}" if self.digest else self.name


def has_diverged(entry: Mapping[str, Any]) -> bool:
    """Whether a rollout exploded, overflowed, or had an error above both 1,000% and twice that of persistence.

    Args:
        entry: One of the `errors` of result.json.
    """
    pairs = zip(entry["by_step_percent"], entry["no_change_by_step_percent"], strict=True)
    defined = [(error, persistence) for error, persistence in pairs if persistence is not None]
    return entry["diverged"] or any(error is None or error > max(1000, 2 * baseline) for error, baseline in defined)
