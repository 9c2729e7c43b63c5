"""Writing a study's tables."""

from prelowd_hpc.experiments.study.tasks import short_hash
from prelowd_hpc.experiments.task_state import MANY, stamp
from prelowd_hpc.io.outputs import OutputFolder
from prelowd_hpc.io.records import FORMAT_VERSION
from prelowd_hpc.report import tuned
from prelowd_hpc.report.destinations import TABLES, TUNED
from prelowd_hpc.report.frames import Results
from prelowd_hpc.report.markup import latex, markdown
from prelowd_hpc.report.sheets import csv_text
from prelowd_hpc.report.steps import write_steps
from prelowd_hpc.report.tables import tables


def write_tables(results: Results, folder: OutputFolder) -> None:
    """Into the folder that `tables_folder` gave. Files that are up to date are left alone."""
    study = results.workspace.study
    memo = results.reader.memo("tables")

    def state() -> dict[str, object]:
        stamps = {name: stamp(folder.folder / name) for name in (*TABLES, TUNED) if name != "steps.csv"}
        return {"results": short_hash(results.reader.stamps), **stamps}

    write_steps(results, folder)  # first, so that each result is read once
    if memo.read() == state():
        return
    for stem, frame in (("results", results.runs), ("summary", results.summary)):
        folder.write_text(f"{stem}.csv", csv_text(frame))
        rows = frame.to_json(orient="records", double_precision=15)
        folder.write_text(f"{stem}.json", f'{{"format_version": {FORMAT_VERSION}, "rows": {rows}}}\n')
    if study.sweep:
        folder.write_text(TUNED, csv_text(results.summarised(tuned.cells(results))))
    else:
        folder.remove([TUNED])
    parts = list(tables(results))
    folder.write_text("tables.md", markdown(study.name, parts))
    folder.write_text("tables.tex", latex(study.name, parts))
    if len(results.digests) >= MANY:
        memo.write(state())
