"""What a panel of a figure is about: one channel of one case."""

from typing import Any, NamedTuple

import pandas as pd

from prelowd_hpc.report.answers import CaseSummary
from prelowd_hpc.report.entries import WHOLE, channel_label
from prelowd_hpc.report.means import VALIDATION

Looks = dict[str, dict[str, Any]]


class View(NamedTuple):
    outcome: CaseSummary
    channel: str = WHOLE

    def title(self, detail: str) -> str:
        """The channel is named where there are several."""
        channels = self.outcome.results.channels[self.outcome.dataset]
        name = self.channel or channel_label(WHOLE, channels).replace(" fields", "") + " fields"
        return f"{self.outcome.title}\n{f'{name}, ' * (len(channels) > 1)}{detail}"

    @property
    def few_title(self) -> str:
        return self.title(f"{self.outcome.few} samples")

    def cells(self, rollout: int) -> pd.DataFrame:
        cells = self.outcome.cells
        return cells[
            (cells["channel"] == self.channel) & (cells["rollout"] == rollout) & (cells["split"] == VALIDATION)
        ]


def with_fields(outcomes: list[CaseSummary]) -> list[View]:
    """The whole of each, and its fields if it has several and any run was scored by field."""
    return [View(outcome, channel) for outcome in outcomes for channel in outcome.cells["channel"].unique()]


def fields_alone(outcomes: list[CaseSummary]) -> list[View]:
    return [View(outcome, channel) for outcome in outcomes for channel in outcome.results.channels[outcome.dataset]]
