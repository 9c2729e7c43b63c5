"""Writing a study's tables."""

from pathlib import Path

from prelowd_hpc.report import tuned
from prelowd_hpc.report.frames import Results
from prelowd_hpc.report.markup import latex, markdown
from prelowd_hpc.report.sheets import csv_text
from prelowd_hpc.report.steps import write_steps
from prelowd_hpc.report.tables import tables
from prelowd_hpc.storage.files import write_text
from prelowd_hpc.storage.records import FORMAT_VERSION
from prelowd_hpc.study.tasks import short_hash
from prelowd_hpc.workspace.memo import MANY, stamp

_FILES = ("results.csv", "results.json", "summary.csv", "summary.json", "tuned.csv", "tables.md", "tables.tex")


def write_tables(results: Results, folder: Path | None = None) -> None:
    """Into the workspace, unless another folder is given. Files that are up to date are left alone."""
    folder, study = folder or results.workspace.root / "tables", results.workspace.study
    memo = results.reader.memo("tables")

    def state() -> dict[str, object]:
        return {"results": short_hash(results.reader.stamps), **{name: stamp(folder / name) for name in _FILES}}

    write_steps(results, folder / "steps.csv")  # first, so that each result is read once
    if memo.read() == state():
        return
    for stem, frame in (("results", results.runs), ("summary", results.summary)):
        write_text(folder / f"{stem}.csv", csv_text(frame))
        rows = frame.to_json(orient="records", double_precision=15)
        write_text(folder / f"{stem}.json", f'{{"format_version": {FORMAT_VERSION}, "rows": {rows}}}\n')
    if study.sweep:
        write_text(folder / "tuned.csv", csv_text(results.summarised(tuned.cells(results))))
    else:
        (folder / "tuned.csv").unlink(missing_ok=True)
    parts = list(tables(results))
    write_text(folder / "tables.md", markdown(study.name, parts))
    write_text(folder / "tables.tex", latex(study.name, parts))
    if len(results.digests) >= MANY:
        memo.write(state())
