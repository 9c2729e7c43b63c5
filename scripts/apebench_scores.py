"""APEBench's score on the test sets, as a Markdown table, from workspaces or folders of results/.

    python scripts/apebench_scores.py results/apebench-baselines

The score is the geometric mean, over steps 1 to 100, of the nRMSE summed over the channels. Each cell has the median
over the seeds, as APEBench reports it, with the lowest and the highest.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from prelowd_hpc.io.records import read_record


def score(by_channel: list[list[float | None]]) -> float:
    """An error that overflowed is infinite."""
    errors = np.nan_to_num(np.array(by_channel, dtype=float), nan=np.inf, posinf=np.inf)
    return float(np.exp(np.log(errors.sum(0)[:100]).mean()))


def records(folder: Path) -> Iterator[dict[str, Any]]:
    if (kept := folder / "records.jsonl").exists():
        yield from map(json.loads, kept.read_text().splitlines())
    yield from map(read_record, sorted(folder.glob("tasks/*/result.json")))


def scores(folder: Path) -> Iterator[tuple[str, str, float]]:
    for record in records(folder):
        for key, entry in record["errors"].items():
            if key.startswith("100 ") and " test " in key:
                kind = record["settings"]["model"]
                name = "ResNet" if isinstance(kind, dict) and kind.get("kind") == "resnet" else record["config"]
                name += ", zero-shot" * (name == "C1" and not record["samples"])
                yield record["dataset"], "no change", score(entry["metrics"]["nrmse"]["no_change"])
                yield record["dataset"], name, score(entry["metrics"]["nrmse"]["model"])


def cell(values: "pd.Series[float]") -> str:
    spread = f" ({values.min():.2g}-{values.max():.2g})" if values.nunique() > 1 else ""
    return f"{values.median():.2g}{spread}"


if __name__ == "__main__":
    rows = pd.DataFrame([row for name in sys.argv[1:] for row in scores(Path(name))], columns=["", "config", "score"])
    table = rows.groupby(["", "config"], sort=False)["score"].agg(cell).unstack(sort=False).fillna("-").reset_index()
    lines: list[list[str]] = [list(table.columns), ["---"] * table.shape[1], *table.to_numpy().tolist()]
    for line in lines:
        print("|", " | ".join(line), "|")
