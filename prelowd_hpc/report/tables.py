"""The paper's tables: one per dataset, a row per rollout and sample size, a column per configuration."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from prelowd_hpc.report.frames import Results

MISSING = "-"
LEGEND = (
    "Relative L2 error on the validation set in percent, the mean over seeds, with the change against C0 on the same "
    f"seeds. {MISSING} marks a cell without a result, and [k/n] one with k of its n seeds."
)


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    best: list[int | None]  # the column of each row's lowest error
    keys: int  # how many columns, from the left, say which row it is


def percent(value: float) -> str:
    """Two decimals as in the paper, and more where those would show fewer than two digits."""
    return ">100" if value > 100 else f"{value:.2f}" if value >= 0.0995 else f"{value:#.2g}"


def cell_text(cell: Any) -> str:
    if cell.seeds == 0:
        return MISSING
    text = percent(math.inf if cell.diverged else cell.error_percent)
    if text != ">100" and not math.isnan(cell.change_vs_c0_percent):
        text += f" ({cell.change_vs_c0_percent:+.1f}%)"
    return text if cell.seeds == cell.planned_seeds else f"{text} [{cell.seeds}/{cell.planned_seeds}]"


def dataset_title(cell: Any) -> str:
    generated = cell.dataset == f"{cell.pde}-{cell.coefficient:g}"
    return f"{cell.pde}, coefficient {cell.coefficient:g}" if generated else cell.dataset


def setting_text(value: object) -> str:
    """As a study file would have it."""
    return f"{value:g}" if isinstance(value, float) else str(value).lower()


def swept_texts(names: Iterable[str], values: Iterable[object]) -> list[str]:
    """A point of the sweep, as in a title."""
    return [f"{name} {setting_text(value)}" for name, value in zip(names, values, strict=True)]


def tables(results: Results) -> Iterator[Table]:
    keys = [*results.case[1:], "rollout", "samples"]
    for _, part in results.summary.groupby("dataset", sort=False):
        configs = list(dict.fromkeys(part["config"]))
        lines: dict[tuple[Any, ...], dict[Any, Any]] = {}
        for key, cell in zip(part[keys].itertuples(index=False, name=None), part.itertuples(), strict=True):
            lines.setdefault(key, {})[cell.config] = cell
        rows, best = [], []
        for key, cells in sorted(lines.items()):
            scored = [cell for cell in cells.values() if cell.seeds]
            texts = [cell_text(cells[config]) if config in cells else "" for config in configs]
            rows.append([*map(setting_text, key), *texts, percent(scored[0].no_change_percent) if scored else MISSING])
            winner = min((c for c in scored if c.error_percent <= 100), key=lambda c: c.error_percent, default=None)
            best.append(len(keys) + configs.index(winner.config) if winner else None)
        yield Table(dataset_title(cell), [*keys, *configs, "no change"], rows, best, len(keys))
