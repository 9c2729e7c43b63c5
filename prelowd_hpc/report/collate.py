"""Writing a study's tables as CSV, JSON, Markdown and LaTeX files, without replacing any file of the user's."""

import math
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from io import BytesIO
from pathlib import Path

from prelowd_hpc.experiments.study.schema import Evaluation
from prelowd_hpc.experiments.study.tasks import Run, short_hash
from prelowd_hpc.experiments.task_state import MANY, stamp
from prelowd_hpc.experiments.workspace import Workspace
from prelowd_hpc.io.outputs import OutputFile, OutputFolder
from prelowd_hpc.io.records import FORMAT_VERSION
from prelowd_hpc.migrations.outputs import unrecorded_report, unrecorded_tables
from prelowd_hpc.plugins.code import Code
from prelowd_hpc.report import tables
from prelowd_hpc.report.formats import csv_cell, csv_cells, to_csv, to_latex, to_markdown
from prelowd_hpc.report.reading import (
    ErrorCurve,
    StoredErrors,
    channel_label,
    error_curves,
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
    """Open the folder for the tables: `out`, or tables/ in the workspace.

    Raises:
        InTheWayError: A table would replace a file that prelowd did not write, and `overwrite` is false.
    """
    has_sweep = bool(workspace.study.sweep)
    folder = _open_folder(workspace, "tables", out, overwrite, partial(unrecorded_tables, has_sweep=has_sweep))
    folder.check([*TABLE_FILES, TUNED_FILE] if has_sweep else TABLE_FILES)
    return folder


def report_folder(workspace: Workspace, out: Path | None = None, overwrite: bool = False) -> OutputFolder:
    """Open the folder for the report: `out`, or report/ in the workspace.

    Raises:
        InTheWayError: The page would replace a file that prelowd did not write, and `overwrite` is false. The figures'
            names are not known yet, so `write_report` checks those.
    """
    folder = _open_folder(workspace, "report", out, overwrite, unrecorded_report)
    folder.check([PAGE_FILE])
    return folder


def _open_folder(
    workspace: Workspace, name: str, out: Path | None, overwrite: bool, unrecorded: Callable[[Path], list[str]]
) -> OutputFolder:
    """Open `out`, or the workspace's folder `name`, whose record of written files moves along with the workspace.

    If there is no record, `unrecorded` names the files that prelowd left there. Nothing tells whether the user has
    edited those, so each is copied to earlier/ before it counts as prelowd's.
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


def write_tables(results: Results, folder: OutputFolder) -> None:
    """Write all table files into a folder from `tables_folder`. Files that are up to date are left alone."""
    study = results.workspace.study
    cache = results.reader.cache("tables")

    def state() -> dict[str, object]:
        stamps = {name: stamp(folder.folder / name) for name in (*TABLE_FILES, TUNED_FILE) if name != "steps.csv"}
        return {"results": short_hash([results.reader.stamps, sorted(results.reader.leaks)]), **stamps}

    write_steps(results, folder)  # first, so that each result is read once
    if cache.read() == state():
        return
    for stem, frame in (("results", results.runs), ("summary", results.summary)):
        folder.write_text(f"{stem}.csv", to_csv(frame))
        rows = frame.to_json(orient="records", double_precision=15)
        folder.write_text(f"{stem}.json", f'{{"format_version": {FORMAT_VERSION}, "rows": {rows}}}\n')
    if study.sweep:
        folder.write_text(TUNED_FILE, to_csv(results.to_summary(tables.tuned_cells(results))))
    else:
        folder.remove([TUNED_FILE])
    parts = list(all_tables(results))
    folder.write_text("tables.md", to_markdown(study.name, legend(), parts))
    folder.write_text("tables.tex", to_latex(study.name, legend(), parts))
    if len(results.run_summaries) >= MANY:
        cache.write(state())


_USEFUL = "useful"  # derived, and never stored: 1 while a rollout is useful, then 0

_STEP_COLUMNS = "channel,step,metric,value,no_change"


def write_steps(results: Results, folder: OutputFolder) -> None:
    """Write steps.csv: every metric at each step of each finished run's rollouts, on each held-out set.

    In a large study the lines of an unchanged result are copied from the existing file, by their cached byte offsets.
    """
    path = folder.folder / "steps.csv"
    runs, cache, extra_columns = (
        results.workspace.runs,
        results.reader.cache("steps"),
        ["samples", "seed", "fold", *results.case_keys],
    )
    stamps, before = [results.reader.stamps.get(run.id) for run in runs], cache.read()
    before = before if before.get("file", "") == stamp(path) else {}
    if before.get("stamps") == stamps:
        return
    coordinates = [
        *results.coordinates[["id", "config", *extra_columns]].astype(object).itertuples(index=False, name=None)
    ]
    kept = {number for number, one in enumerate(before.get("stamps", ())) if one == stamps[number]}
    new = [number for number in range(len(runs)) if number not in kept]
    texts = results.reader.read_each(
        [runs[number].id for number in new],
        lambda i: "".join(_run_lines(results, runs[new[i]], coordinates[new[i]])).encode(),
    )
    with (
        folder.writing(path.name) as temporary,
        temporary.open("wb") as file,
        path.open("rb") if kept else BytesIO() as old,
    ):
        ends = [file.write(f"id,config,{_STEP_COLUMNS},split,diverged,{csv_cells(extra_columns)}\n".encode())]
        for number in range(len(runs)):
            lines = old.read(before["ends"][number + 1] - old.seek(before["ends"][number])) if number in kept else None
            ends.append(ends[-1] + file.write(next(texts) if lines is None else lines))
        file.flush()
        written = stamp(temporary)
    if len(runs) >= MANY:
        cache.write({"file": written, "stamps": stamps, "ends": ends})


def _run_lines(results: Results, run: Run, coordinates: tuple[object, ...]) -> Iterator[str]:
    """Yield a run's lines of steps.csv. `coordinates` are its id, its configuration and the last columns."""
    evaluation, channels = results.workspace.study.evaluation, run.domain.predicted
    listed = [Path(one.path).stem if isinstance(one, Code) else one for one in evaluation.metrics]
    for spec in run.eval_specs:
        if entry := results.errors_of(run, spec.rollout, spec):
            metrics = _stored_names(entry, listed) if listed else list(entry["metrics"])
            before, after = (
                f"{csv_cells(coordinates[:2])},",
                f",{split_of(spec)},{entry['diverged']},{csv_cells(coordinates[2:])}",
            )
            yield from _step_lines(entry, channels, metrics, None if listed else evaluation.useful_below, before, after)


def _stored_names(entry: StoredErrors, listed: Collection[str]) -> list[str]:
    """Find the names under which an entry stores the `listed` metrics.

    A metric with several values has several names: `spectral` is stored as `spectral_low`, `spectral_mid` and so on.
    """
    scored = {re.sub(r"-[0-9a-f]{12}$", "", key) for key in entry["scored_with"]} | set(listed)

    def owner(name: str) -> str:
        return max((one for one in scored if f"{name}_".startswith(f"{one}_")), key=len, default=name)

    return [name for name in entry["metrics"] if owner(name) in listed]


def score_table(
    entry: StoredErrors, channels: Sequence[str], out: OutputFile | None
) -> tuple[list[str], list[list[str]]]:
    """Tabulate one model's errors for `prelowd score`.

    Args:
        entry: The errors of its rollouts, as a run would store them.
        channels: The names of the predicted fields.
        out: A CSV file that gets the errors of every step, or None.

    Returns:
        The header, and a row for each field and metric: the error at the first step, its mean, the error at the last
            step and the number of useful steps, each beside that of persistence.
    """
    threshold, metrics = Evaluation().useful_below, list(entry["metrics"])
    if out:
        with out.writing() as temporary:
            temporary.write_text(
                f"{_STEP_COLUMNS}\n" + "".join(_step_lines(entry, channels, metrics, threshold)), encoding="utf-8"
            )
    useful = [useful_steps(entry, channels, threshold, of_persistence=side) for side in (False, True)]
    rows: dict[str, list[list[str]]] = {channel: [] for channel in channels}
    for metric in metrics:
        for channel, curve in error_curves(entry, channels, metric).items():
            last = ErrorCurve(curve.model[-1:], curve.persistence[-1:])
            values = [_number_text(value) for pair in (curve.mean(1), curve.mean(), last.mean()) for value in pair]
            steps = ["" if rows.get(channel) else str(side.get(channel, "")) for side in useful]
            rows.setdefault(channel, []).append([channel_label(channel, channels), metric, *values, *steps])
    headings = ["step 1", "mean", f"step {len(entry['by_step_percent'])}", "useful steps"]
    header = ["channel", "metric", *(text for heading in headings for text in (heading, "persistence"))]
    return header, [row for group in rows.values() for row in group]


def _number_text(value: float) -> str:
    return "undefined" if math.isnan(value) else "overflow" if math.isinf(value) else f"{value:.4g}"


def _step_lines(
    entry: StoredErrors,
    channels: Sequence[str],
    metrics: list[str],
    threshold: float | None,
    before: str = "",
    after: str = "",
) -> Iterator[str]:
    """Yield a CSV line for each metric, field and step of an entry.

    With a `threshold`, the derived metric `useful` follows the others. `before` and `after` are the constant start and
    end of each line, with their commas.
    """
    found = {metric: error_curves(entry, channels, metric) for metric in metrics}
    if threshold is not None and _USEFUL not in found:
        length = len(entry["by_step_percent"])
        sides = [useful_steps(entry, channels, threshold, of_persistence=side) for side in (False, True)]
        found[_USEFUL] = {
            channel: ErrorCurve(*([1] * side[channel] + [0] * (length - side[channel]) for side in sides))
            for channel in sides[0]
        }
    for metric, by_channel in found.items():
        name = csv_cell(metric)
        for channel, curve in by_channel.items():
            start = before + csv_cell(channel_label(channel, channels))
            yield from [
                f"{start},{step},{name},{'' if error is None else error},{'' if level is None else level}{after}\n"
                for step, (error, level) in enumerate(zip(*curve, strict=True), start=1)
            ]
