"""Pictures of fields: a prediction beside the truth, and a whole rollout as a strip or an animation."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.animation import PillowWriter
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from prelowd_hpc.io.outputs import OutputFile
from prelowd_hpc.report.styles import house_style

Values = NDArray[Any]


def _limits(values: Values) -> tuple[float, float]:
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    return (low, high) if high > low else (low - 1, high + 1)


def _draw(axes: Axes, title: str, field: Values, limits: tuple[float, float], colours: str = "viridis") -> None:
    """A line, an image, or the middle plane of a volume."""
    axes.set_title(title)
    if field.ndim == 1:
        axes.plot((np.arange(len(field)) + 0.5) / len(field), field, color="#0072B2")
        margin = 0.05 * (limits[1] - limits[0])
        axes.set(xlabel="x", ylim=(limits[0] - margin, limits[1] + margin))
        return
    plane = field[len(field) // 2] if field.ndim == 3 else field
    image = axes.imshow(plane.T, origin="lower", cmap=colours, vmin=limits[0], vmax=limits[1], extent=(0, 1, 0, 1))
    axes.set(xticks=[], yticks=[])
    axes.figure.colorbar(image, ax=axes, shrink=0.85)


def draw_comparison(
    panels: Sequence[Axes] | Values, truth: Values, prediction: Values, whole: tuple[Values, Values] | None = None
) -> None:
    """On three panels. `whole` is a series of (truths, predictions) that sets the colour scales."""
    truths, predictions = whole or (truth, prediction)
    largest = max(map(abs, _limits(predictions - truths)))
    _draw(panels[0], "truth", truth, _limits(truths))
    _draw(panels[1], "prediction", prediction, _limits(truths))
    _draw(panels[2], "difference", prediction - truth, (-largest, largest), "RdBu_r")


def save_rollout(out: OutputFile, predictions: Values, truths: Values | None) -> None:
    """Of (steps + 1, *grid): an animation for .gif, and otherwise up to five steps, one under another."""
    last = len(predictions) - 1

    def draw_step(row: Any, step: int) -> None:
        row.suptitle(f"step {step}")
        if truths is not None and step < len(truths):
            draw_comparison(row.subplots(1, 3), truths[step], predictions[step], (truths, predictions[: len(truths)]))
        else:
            _draw(row.subplots(), "prediction", predictions[step], _limits(predictions))

    width, kind = 4.0 if truths is None else 9.0, out.suffix[1:]
    with house_style(), out.writing() as temporary:
        if kind == "gif":
            figure, writer = Figure(figsize=(width, 2.9)), PillowWriter(fps=4)
            with tempfile.TemporaryDirectory() as folder:  # Pillow goes by the name's suffix
                writer.setup(figure, draft := Path(folder, "rollout.gif"), dpi=90)
                for step in _spread(last, 200):
                    figure.clear()
                    draw_step(figure, step)
                    writer.grab_frame()
                writer.finish()
                temporary.write_bytes(draft.read_bytes())
        else:
            steps = _spread(last, 5)
            figure = Figure(figsize=(width, 2.7 * len(steps)))
            for row, step in zip(figure.subfigures(len(steps), squeeze=False).flat, steps, strict=True):
                draw_step(row, step)
            figure.savefig(temporary, format=kind)


def _spread(last: int, count: int) -> list[int]:
    return sorted({round(step) for step in np.linspace(0, last, count)})
