"""Tabulate what scripts/plane_waves.py measured, and draw the README's figure of error against target samples.

python scripts/draw_plane_waves.py results/plane-waves/errors.csv results/plane-waves/samples.png
"""

import statistics
import sys

import pandas as pd
from matplotlib.figure import Figure

LABELS = {
    "scratch": "from scratch (C0)",
    "scratch-long": "the same, eight times as long",
    "lines": "the paper's pretraining (C1)",
    "waves": "plane waves",
}
COLOURS = {"scratch": "#777777", "scratch-long": "#000000", "lines": "#d95f02", "waves": "#1f5fa8"}


def cell(errors: "pd.Series[float]") -> str:
    """The mean over the seeds, with the lowest and the highest."""
    return f"{errors.mean():.3g}" + f" ({errors.min():.3g}-{errors.max():.3g})" * (len(errors) > 1)


def curves(rows: pd.DataFrame) -> pd.DataFrame:
    """The geometric mean over all the equations in 2D of the mean over the seeds, by samples and method."""
    rows = rows[(rows["dims"] == 2) & rows["method"].isin(LABELS)]
    groups = rows.groupby(["samples", "method", "equation"])["step_20"].mean().groupby(["samples", "method"])
    return groups.agg(statistics.geometric_mean)[groups.size() == rows["equation"].nunique()].unstack()


def draw(errors: pd.DataFrame, path: str) -> None:
    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    for method in errors.columns:
        axes.plot(errors[method].dropna(), "o-", color=COLOURS[method], label=LABELS[method])
    axes.set_xscale("symlog", linthresh=1, linscale=0.4)
    axes.set(yscale="log", xlabel="2D trajectories trained on", ylabel="error at step 20, % of persistence's")
    axes.set_xticks(errors.index, map(str, errors.index))
    axes.set_yticks(ticks := [1, 3, 10, 30, 100], map(str, ticks))
    axes.set(xlim=(-0.2, 1.3 * errors.index.max()), ylim=(0.5, 100))
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=150)


if __name__ == "__main__":
    table = pd.read_csv(sys.argv[1])
    table = table.fillna(dict.fromkeys(["step_20", "largest_in_200_steps"], float("inf")))  # it overflowed
    for column in ("step_20", "largest_in_200_steps", "cpu_seconds"):
        cells = table.groupby(["dims", "method", "samples", "equation"])[column].agg(cell).unstack(fill_value="")
        print(column, cells.to_markdown(), sep="\n")
    print(by_samples := curves(table))
    draw(by_samples, sys.argv[2])
