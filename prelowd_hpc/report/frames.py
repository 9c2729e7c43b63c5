"""Result files as tidy data frames."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from prelowd_hpc.study.configs import SCRATCH
from prelowd_hpc.workspace.layout import Workspace
from prelowd_hpc.workspace.state import Stored, look

DATASET = ["pde", "coefficient"]
CELL = [*DATASET, "config", "samples", "rollout"]
_DETAILS = [
    "steps",
    "stopped_when_stalled",
    "trainable_parameters",
    "wall_seconds",
    "precision",
    "compile",
    "device",
    "code",
]
_COLUMNS = [
    *DATASET,
    "config",
    "samples",
    "seed",
    "rollout",
    "error_percent",
    "diverged",
    "no_change_percent",
    *_DETAILS,
    "id",
]


@dataclass
class Results:
    """The fine-tunings of a study, finished or not."""

    workspace: Workspace

    @cached_property
    def stored(self) -> list[Stored]:
        return [look(self.workspace, task) for task in self.workspace.tasks if task.stage == "finetune"]

    @property
    def rollouts(self) -> list[int]:
        return sorted({1, self.workspace.study.evaluation.rollout})

    @cached_property
    def runs(self) -> pd.DataFrame:
        """One row per finished run and rollout length. A rollout that overflowed has no error, and `diverged`."""
        rows: list[dict[str, Any]] = [
            stored.record | stored.record["errors"][str(rollout)] | {"rollout": rollout}
            for stored in self.stored
            for rollout in self.rollouts
            if stored.record and str(rollout) in stored.record["errors"]
        ]
        types = {"coefficient": float, "error_percent": float, "no_change_percent": float, "diverged": bool}
        frame = pd.DataFrame([[row[name] for name in _COLUMNS] for row in rows], columns=_COLUMNS)
        return frame.astype(types | dict.fromkeys(("samples", "seed", "rollout"), int))

    @cached_property
    def summary(self) -> pd.DataFrame:
        """One row per cell of the grid, with `seeds` 0 where nothing has finished."""
        planned = pd.DataFrame([stored.task.coordinates for stored in self.stored])
        planned = planned.merge(pd.DataFrame({"rollout": self.rollouts}), how="cross")
        cells = planned.groupby(CELL, sort=False).size().rename("planned_seeds").reset_index()
        summary = cells.merge(summarise(self.runs), on=CELL, how="left")
        summary["seeds"] = summary["seeds"].fillna(0).astype(int)
        summary["diverged"] = summary["diverged"].eq(True)
        return summary[[*summary.columns.drop("planned_seeds"), "planned_seeds"]]

    @property
    def damaged(self) -> list[str]:
        return [stored.damage for stored in self.stored if stored.damage]

    def warnings(self) -> list[str]:
        """What a reader must know before trusting the tables."""
        notes = [f"{damage} It is left out; `prelowd resume` rebuilds it." for damage in self.damaged]
        if missing := sum(not stored.finished for stored in self.stored):
            notes.append(f"{missing} of {len(self.stored)} runs have no result yet.")
        records = [stored.record for stored in self.stored if stored.record]
        for key, plural in (("precision", "precisions"), ("code", "versions of the code")):
            counts = Counter(value for record in records for value in record[key].split("+"))
            if len(counts) > 1:
                listed = ", ".join(f"{value} ({count} runs)" for value, count in counts.most_common())
                notes.append(f"The tables mix {plural}: {listed}. See the `{key}` column of results.csv.")
        return notes


def summarise(runs: pd.DataFrame) -> pd.DataFrame:
    """Means over seeds. An overflow counts as infinite, and the change against C0 compares the same seeds only."""
    runs = runs.assign(error=runs["error_percent"].fillna(np.inf))
    pairing = [*DATASET, "samples", "rollout", "seed"]
    scratch = runs.loc[runs["config"] == SCRATCH, [*pairing, "error"]].rename(columns={"error": "scratch"})
    runs = runs.merge(scratch, on=pairing, how="left")
    runs["paired"] = runs["error"].where(runs["scratch"].notna())
    cells = (
        runs.groupby(CELL, sort=False)
        .agg(
            error_percent=("error_percent", "mean"),
            std_percent=("error_percent", "std"),
            seeds=("seed", "size"),
            paired=("paired", "sum"),
            scratch=("scratch", "sum"),
            diverged=("diverged", "any"),
            no_change_percent=("no_change_percent", "mean"),
        )
        .reset_index()
    )
    comparable = (cells["config"] != SCRATCH) & np.isfinite(cells["paired"] + cells["scratch"]) & (cells["scratch"] > 0)
    change = (100 * (cells.pop("paired") / cells.pop("scratch") - 1)).where(comparable)
    cells.insert(len(CELL) + 3, "change_vs_c0_percent", change)
    cells.loc[cells["diverged"], ["error_percent", "std_percent"]] = np.nan
    return cells
