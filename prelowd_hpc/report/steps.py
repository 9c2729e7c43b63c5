"""Errors by channel, step and metric, as tidy CSV: of a whole study, or of one model."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from io import BytesIO
from pathlib import Path

from prelowd_hpc.experiments.study.schema import Evaluation
from prelowd_hpc.experiments.study.tasks import Run
from prelowd_hpc.experiments.task_state import MANY, stamp
from prelowd_hpc.io.outputs import OutputFile, OutputFolder
from prelowd_hpc.plugins.code import Code
from prelowd_hpc.plugins.metric import has_diverged
from prelowd_hpc.report.digests import split_of
from prelowd_hpc.report.entries import Curve, Entry, channel_label, curves, metric_names, useful_steps
from prelowd_hpc.report.frames import Results
from prelowd_hpc.report.sheets import csv_cell, csv_cells

USEFUL = "useful"  # derived, and never stored: 1 while a rollout is useful, then 0

_COLUMNS = "channel,step,metric,value,no_change"


def write_steps(results: Results, folder: OutputFolder) -> None:
    """The rollouts of every finished run, on the validation set and on the test set.

    The lines of a result that has not changed are copied from the file that is there.
    """
    path = folder.folder / "steps.csv"
    runs, memo, about = results.workspace.runs, results.reader.memo("steps"), ["samples", "seed", "fold", *results.case]
    stamps, before = [results.reader.stamps.get(run.id) for run in runs], memo.read()
    before = before if before.get("file", "") == stamp(path) else {}
    if before.get("stamps") == stamps:
        return
    places = [*results.places[["id", "config", *about]].astype(object).itertuples(index=False, name=None)]
    kept = {number for number, one in enumerate(before.get("stamps", ())) if one == stamps[number]}
    new = [number for number in range(len(runs)) if number not in kept]
    texts = results.reader.through(
        [runs[number].id for number in new], lambda i: "".join(_of_run(results, runs[new[i]], places[new[i]])).encode()
    )
    with (
        folder.writing(path.name) as temporary,
        temporary.open("wb") as file,
        path.open("rb") if kept else BytesIO() as old,
    ):
        ends = [file.write(f"id,config,{_COLUMNS},split,diverged,{csv_cells(about)}\n".encode())]
        for number in range(len(runs)):
            lines = old.read(before["ends"][number + 1] - old.seek(before["ends"][number])) if number in kept else None
            ends.append(ends[-1] + file.write(next(texts) if lines is None else lines))
        file.flush()
        written = stamp(temporary)
    if len(runs) >= MANY:
        memo.write({"file": written, "stamps": stamps, "ends": ends})


def _of_run(results: Results, run: Run, place: tuple[object, ...]) -> Iterator[str]:
    evaluation, channels = results.workspace.study.evaluation, run.domain.predicted
    listed = [Path(one.path).stem if isinstance(one, Code) else one for one in evaluation.metrics]
    for exam in run.exams:
        if entry := results.entry(run, exam.rollout, exam):
            metrics = _among(entry, channels, listed) if listed else metric_names(entry, channels)
            before, after = (
                f"{csv_cells(place[:2])},",
                f",{split_of(exam)},{has_diverged(entry)},{csv_cells(place[2:])}",
            )
            yield from _lines(entry, channels, metrics, None if listed else evaluation.useful_below, before, after)


def _among(entry: Entry, channels: Sequence[str], listed: Collection[str]) -> list[str]:
    """The stored names of these metrics. One with several values, such as `spectral`, is stored as `spectral_low`..."""
    scored = {re.sub(r"-[0-9a-f]{12}$", "", key) for key in entry.get("scored_with", ())} | set(listed)

    def owner(name: str) -> str:
        return max((one for one in scored if f"{name}_".startswith(f"{one}_")), key=len, default=name)

    return [name for name in metric_names(entry, channels) if owner(name) in listed]


def one_model(entry: Entry, channels: Sequence[str], out: OutputFile | None) -> tuple[list[str], list[list[str]]]:
    """A header and rows to print: one for each channel and metric. `out` gets every step."""
    below, metrics = Evaluation().useful_below, metric_names(entry, channels)
    if out:
        with out.writing() as temporary:
            temporary.write_text(f"{_COLUMNS}\n" + "".join(_lines(entry, channels, metrics, below)), encoding="utf-8")
    useful = [useful_steps(entry, channels, below, of_no_change=side) for side in (False, True)]
    rows: dict[str, list[list[str]]] = {channel: [] for channel in channels}
    for metric in metrics:
        for channel, curve in curves(entry, channels, metric).items():
            last = Curve(curve.model[-1:], curve.no_change[-1:])
            values = [_shown(value) for pair in (curve.mean(1), curve.mean(), last.mean()) for value in pair]
            steps = ["" if rows.get(channel) else str(side.get(channel, "")) for side in useful]
            rows.setdefault(channel, []).append([channel_label(channel, channels), metric, *values, *steps])
    headings = ["step 1", "mean", f"step {len(entry['by_step_percent'])}", "useful steps"]
    header = ["channel", "metric", *(text for heading in headings for text in (heading, "no change"))]
    return header, [row for group in rows.values() for row in group]


def _shown(value: float) -> str:
    return "undefined" if math.isnan(value) else "overflow" if math.isinf(value) else f"{value:.4g}"


def _lines(
    entry: Entry, channels: Sequence[str], metrics: list[str], below: float | None, before: str = "", after: str = ""
) -> Iterator[str]:
    """With `below` they end in the derived metric. `before` and `after` are further cells, with their commas."""
    found = {metric: curves(entry, channels, metric) for metric in metrics}
    if below is not None and USEFUL not in found:
        length = len(entry["by_step_percent"])
        ours, still = (useful_steps(entry, channels, below, of_no_change=side) for side in (False, True))
        found[USEFUL] = {
            channel: Curve(*([1] * steps + [0] * (length - steps) for steps in (ours[channel], still[channel])))
            for channel in ours
        }
    for metric, by_channel in found.items():
        name = csv_cell(metric)
        for channel, curve in by_channel.items():
            start = before + csv_cell(channel_label(channel, channels))
            yield from [
                f"{start},{step},{name},{'' if ours is None else ours},{'' if still is None else still}{after}\n"
                for step, (ours, still) in enumerate(zip(*curve, strict=True), start=1)
            ]
