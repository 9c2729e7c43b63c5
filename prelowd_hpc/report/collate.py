"""Writing a study's tables as files, without replacing any of the user's."""

import html
import math
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from io import BytesIO
from pathlib import Path

from prelowd_hpc.experiments.study.schema import Evaluation
from prelowd_hpc.experiments.study.tasks import Run, short_hash
from prelowd_hpc.experiments.task_state import MANY, stamp
from prelowd_hpc.experiments.workspace import Workspace
from prelowd_hpc.io.outputs import OutputFile, OutputFolder
from prelowd_hpc.io.records import FORMAT_VERSION
from prelowd_hpc.plugins.code import Code
from prelowd_hpc.plugins.metric import has_diverged
from prelowd_hpc.report import tables
from prelowd_hpc.report.formats import csv_cell, csv_cells, to_csv, to_latex, to_markdown
from prelowd_hpc.report.reading import (
    ErrorCurve,
    StoredErrors,
    channel_label,
    error_curves,
    metric_names,
    split_of,
    useful_steps,
)
from prelowd_hpc.report.results import Results
from prelowd_hpc.report.tables import all_tables, legend

TABLE_FILES = ("results.csv", "results.json", "summary.csv", "summary.json", "steps.csv", "tables.md", "tables.tex")
TUNED_FILE = "tuned.csv"
PAGE_FILE = "index.html"
COMPARISON_FILES = ("comparison.md", "comparison.csv")


def tables_folder(workspace: Workspace, out: Path | None = None, overwrite: bool = False) -> OutputFolder:
    """Where the tables go. Raises InTheWayError if they would replace a file of the user's."""
    names = [*TABLE_FILES, TUNED_FILE] if workspace.study.sweep else [*TABLE_FILES]

    def unrecorded(folder: Path) -> list[str]:
        return names if re.match(r'\{"format_version": 1, "rows":', _read_text(folder / "results.json")) else []

    folder = _open_folder(workspace, "tables", out, overwrite, unrecorded)
    folder.check(names)
    return folder


def report_folder(workspace: Workspace, out: Path | None = None, overwrite: bool = False) -> OutputFolder:
    """Where the report goes. The names of its figures are not known yet, so only the page is checked."""

    def unrecorded(folder: Path) -> list[str]:
        if ": PreLowD report</title>" not in (page := _read_text(folder / PAGE_FILE)):
            return []
        figures = [html.unescape(name) for name in re.findall(r"<code>([^</]+)\.pdf</code></figcaption>", page)]
        compared = _read_text(folder / COMPARISON_FILES[0]).startswith("# Against the paper")
        return [
            PAGE_FILE,
            *(f"{name}.{kind}" for name in figures for kind in ("png", "pdf")),
            *COMPARISON_FILES * compared,
        ]

    folder = _open_folder(workspace, "report", out, overwrite, unrecorded)
    folder.check([PAGE_FILE])
    return folder


def _open_folder(
    workspace: Workspace, name: str, out: Path | None, overwrite: bool, unrecorded: Callable[[Path], list[str]]
) -> OutputFolder:
    """The record of a workspace's own folder lies in the workspace, so that it moves along.

    Formats 1 and 2 kept no record, and `unrecorded` names the files that they left. Nothing tells whether the user
    has edited those, so a copy of each goes to earlier/ before it counts as prelowd's.
    """
    own = workspace.root / name
    if out and out.resolve() != own.resolve():
        return OutputFolder(out, overwrite, contents=name)
    folder = OutputFolder(own, overwrite, record=workspace.root / "written" / f"{name}.sha256")
    if not folder.record.exists():
        paths = [path for file in unrecorded(own) if (path := own / file).is_file() and not path.is_symlink()]
        if paths:
            newest = max(path.stat().st_mtime_ns for path in paths)
            (kept := workspace.root / "earlier" / f"{name}-{newest // 10**9}").mkdir(parents=True, exist_ok=True)
            for path in paths:
                shutil.copy(path, kept)
            for path in paths:
                folder.note(path.name, path)
    return folder


def _read_text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""


def write_tables(results: Results, folder: OutputFolder) -> None:
    """Into the folder that `tables_folder` gave. Files that are up to date are left alone."""
    study = results.workspace.study
    memo = results.reader.memo("tables")

    def state() -> dict[str, object]:
        stamps = {name: stamp(folder.folder / name) for name in (*TABLE_FILES, TUNED_FILE) if name != "steps.csv"}
        return {"results": short_hash(results.reader.stamps), **stamps}

    write_steps(results, folder)  # first, so that each result is read once
    if memo.read() == state():
        return
    for stem, frame in (("results", results.runs), ("summary", results.summary)):
        folder.write_text(f"{stem}.csv", to_csv(frame))
        rows = frame.to_json(orient="records", double_precision=15)
        folder.write_text(f"{stem}.json", f'{{"format_version": {FORMAT_VERSION}, "rows": {rows}}}\n')
    if study.sweep:
        folder.write_text(TUNED_FILE, to_csv(results.summarised(tables.tuned_cells(results))))
    else:
        folder.remove([TUNED_FILE])
    parts = list(all_tables(results))
    folder.write_text("tables.md", to_markdown(study.name, legend(), parts))
    folder.write_text("tables.tex", to_latex(study.name, legend(), parts))
    if len(results.digests) >= MANY:
        memo.write(state())


_USEFUL = "useful"  # derived, and never stored: 1 while a rollout is useful, then 0

_STEP_COLUMNS = "channel,step,metric,value,no_change"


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
        [runs[number].id for number in new],
        lambda i: "".join(_run_lines(results, runs[new[i]], places[new[i]])).encode(),
    )
    with (
        folder.writing(path.name) as temporary,
        temporary.open("wb") as file,
        path.open("rb") if kept else BytesIO() as old,
    ):
        ends = [file.write(f"id,config,{_STEP_COLUMNS},split,diverged,{csv_cells(about)}\n".encode())]
        for number in range(len(runs)):
            lines = old.read(before["ends"][number + 1] - old.seek(before["ends"][number])) if number in kept else None
            ends.append(ends[-1] + file.write(next(texts) if lines is None else lines))
        file.flush()
        written = stamp(temporary)
    if len(runs) >= MANY:
        memo.write({"file": written, "stamps": stamps, "ends": ends})


def _run_lines(results: Results, run: Run, place: tuple[object, ...]) -> Iterator[str]:
    evaluation, channels = results.workspace.study.evaluation, run.domain.predicted
    listed = [Path(one.path).stem if isinstance(one, Code) else one for one in evaluation.metrics]
    for exam in run.exams:
        if entry := results.entry(run, exam.rollout, exam):
            metrics = _stored_names(entry, channels, listed) if listed else metric_names(entry, channels)
            before, after = (
                f"{csv_cells(place[:2])},",
                f",{split_of(exam)},{has_diverged(entry)},{csv_cells(place[2:])}",
            )
            yield from _step_lines(entry, channels, metrics, None if listed else evaluation.useful_below, before, after)


def _stored_names(entry: StoredErrors, channels: Sequence[str], listed: Collection[str]) -> list[str]:
    """The stored names of these metrics. One with several values, such as `spectral`, is stored as `spectral_low`..."""
    scored = {re.sub(r"-[0-9a-f]{12}$", "", key) for key in entry.get("scored_with", ())} | set(listed)

    def owner(name: str) -> str:
        return max((one for one in scored if f"{name}_".startswith(f"{one}_")), key=len, default=name)

    return [name for name in metric_names(entry, channels) if owner(name) in listed]


def score_table(
    entry: StoredErrors, channels: Sequence[str], out: OutputFile | None
) -> tuple[list[str], list[list[str]]]:
    """A header and rows to print: one for each channel and metric. `out` gets every step."""
    below, metrics = Evaluation().useful_below, metric_names(entry, channels)
    if out:
        with out.writing() as temporary:
            temporary.write_text(
                f"{_STEP_COLUMNS}\n" + "".join(_step_lines(entry, channels, metrics, below)), encoding="utf-8"
            )
    useful = [useful_steps(entry, channels, below, of_no_change=side) for side in (False, True)]
    rows: dict[str, list[list[str]]] = {channel: [] for channel in channels}
    for metric in metrics:
        for channel, curve in error_curves(entry, channels, metric).items():
            last = ErrorCurve(curve.model[-1:], curve.no_change[-1:])
            values = [_number_text(value) for pair in (curve.mean(1), curve.mean(), last.mean()) for value in pair]
            steps = ["" if rows.get(channel) else str(side.get(channel, "")) for side in useful]
            rows.setdefault(channel, []).append([channel_label(channel, channels), metric, *values, *steps])
    headings = ["step 1", "mean", f"step {len(entry['by_step_percent'])}", "useful steps"]
    header = ["channel", "metric", *(text for heading in headings for text in (heading, "no change"))]
    return header, [row for group in rows.values() for row in group]


def _number_text(value: float) -> str:
    return "undefined" if math.isnan(value) else "overflow" if math.isinf(value) else f"{value:.4g}"


def _step_lines(
    entry: StoredErrors,
    channels: Sequence[str],
    metrics: list[str],
    below: float | None,
    before: str = "",
    after: str = "",
) -> Iterator[str]:
    """With `below` they end in the derived metric. `before` and `after` are further cells, with their commas."""
    found = {metric: error_curves(entry, channels, metric) for metric in metrics}
    if below is not None and _USEFUL not in found:
        length = len(entry["by_step_percent"])
        ours, still = (useful_steps(entry, channels, below, of_no_change=side) for side in (False, True))
        found[_USEFUL] = {
            channel: ErrorCurve(*([1] * steps + [0] * (length - steps) for steps in (ours[channel], still[channel])))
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
