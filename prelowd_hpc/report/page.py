"""The report: one HTML page that holds every table and figure, and no absolute path."""

import datetime
import re
from collections import Counter
from collections.abc import Iterable
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from prelowd_hpc.experiments.status import StudyStatus
from prelowd_hpc.experiments.study.documents import dump
from prelowd_hpc.experiments.study.tasks import STAGES
from prelowd_hpc.experiments.workspace import Workspace
from prelowd_hpc.io.outputs import OutputFolder
from prelowd_hpc.report import paper, tables
from prelowd_hpc.report.collate import COMPARISON_FILES, PAGE_FILE
from prelowd_hpc.report.drawing import figure_style, read_style
from prelowd_hpc.report.figures import plan_figures, save_figures
from prelowd_hpc.report.formats import Table, markdown_table, to_csv
from prelowd_hpc.report.learned import read_curves
from prelowd_hpc.report.results import Results, undertrained_warning
from prelowd_hpc.report.tables import MARKS, all_tables, legend
from prelowd_hpc.version import __version__

# The folders of a path. Only quotes tell where one with spaces ends.
_FOLDERS = re.compile(r"""(?<=['"])/(?:[^/'"\n\\]+/)+(?=[^/'"\n]*['"])|(?<![^\s'"`(\[{<=,:])/(?:[^\s/'"]+/)+""")


class PathScrubber:
    """Cuts the absolute paths in a text down to file names, or to their part inside the workspace."""

    def __init__(self, workspace: Workspace) -> None:
        named: list[Path] = []

        def file_name(path: str) -> str:
            named.append(Path(path))
            return named[-1].name

        settings = dump(workspace.study, file_name)
        folders = {workspace.root, workspace.root.parent, *(path.parent for path in named)}
        known = sorted((str(folder) for folder in folders if len(folder.parts) > 1), key=len, reverse=True)
        self._known = re.compile(rf"(?<![\w.])(?:{'|'.join(map(re.escape, known)) or '(?!)'})/")
        self.settings = self(settings)

    def __call__(self, text: str) -> str:
        """Return `text` with its absolute paths shortened."""
        return _FOLDERS.sub("", self._known.sub("", text))


_LISTED = 200  # unfinished tasks


def write_report(
    results: Results, folder: OutputFolder, compare: bool, styles: Iterable[str] = ()
) -> tuple[Path, list[paper.Comparison]]:
    """Write index.html, and each figure as PNG and PDF.

    Args:
        results: The study's results.
        folder: The folder from `report_folder`.
        compare: Also compare the results with the paper, on the page and in comparison.md and comparison.csv.
        styles: Names of Matplotlib styles, or paths of .mplstyle files. Later ones win.

    Returns:
        The page's path, and the comparison with the paper at each point of the sweep.
    """
    study = results.workspace.study
    chosen, scrub = [read_style(style) for style in styles], PathScrubber(results.workspace)
    cases, study_status = tables.case_summaries(results), StudyStatus(results.workspace, results.reader.task_states())
    comparisons = list(paper.compare(results)) if compare else []
    differences = paper.differences(study) if compare else None
    texts = _comparison_files(comparisons, differences) if differences else {}
    with figure_style(chosen):
        figures = [*plan_figures(results, cases)]
        folder.check([PAGE_FILE, *texts, *(name for figure in figures for name in figure.files)])
        pictures = save_figures(results, figures, folder)
    folder.remove(name for name in COMPARISON_FILES if name not in texts)
    for name, content in texts.items():
        folder.write_text(name, content)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    page = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8")).render(
        study=study,
        study_text=scrub.settings,
        made=f"{datetime.date.today()} by prelowd {__version__}",
        cautions=[*map(scrub, results.warnings()), *undertrained_warning(results.runs)],
        leaks=results.reader.leaks,
        notes=results.notes(),
        tuned=list(tables.tuned_tables(results, few_shot_only=True)),
        headline=tables.best_table(results, cases),
        by_size=[tables.best_table_by_size(outcome) for outcome in cases if len(outcome.sizes) > 1],
        figures=pictures,
        equations=[one for one in read_curves(results.workspace) if "equation" in one.record],
        tables=list(all_tables(results)),
        legend=legend(),
        marks=MARKS,
        comparisons=comparisons,
        differences=differences,
        other_differences=paper.other_differences(study),
        **_progress(study_status, scrub),
    )
    folder.write_text(PAGE_FILE, page)
    return folder.folder / PAGE_FILE, comparisons


def _comparison_files(comparisons: list[paper.Comparison], differences: Table) -> dict[str, str]:
    """Return the text of comparison.md and comparison.csv, by file name."""
    parts = [differences]
    for comparison in comparisons:
        rows = [[str(v.number), v.claim, v.rule, v.outcome, v.evidence] for v in comparison.verdicts]
        header = ["", "claim", "rule", "outcome", "evidence"]
        parts += [Table(f"Claims {comparison.title}", header, rows, [3] * len(rows), 5), *comparison.tables]
    texts = {"comparison.md": "# Against the paper\n" + "".join(map(markdown_table, parts))}
    if comparisons:
        texts["comparison.csv"] = to_csv(pd.concat([one.cells for one in comparisons]))
    return texts


def _progress(study_status: StudyStatus, scrub: PathScrubber) -> dict[str, Any]:
    """Return the page's variables on cost and progress: the hours by stage, and the unfinished tasks."""
    rows = []
    for stage in STAGES:
        statuses = [status for status in study_status.statuses.values() if status.task.stage == stage]
        records = [status.stored.record for status in statuses if status.stored.record]
        hardware = Counter(
            f"{r['device_name']}, {r['threads']} threads, {r['precision']}" for r in records if r.get("steps")
        )
        hours = sum(record["wall_seconds"] for record in records) / 3600
        rows.append([stage, f"{len(records):,} of {len(statuses):,}", f"{hours:,.3f}", "; ".join(hardware)])
    unfinished = sorted(
        (s for s in study_status.statuses.values() if s.state != "done"), key=lambda s: s.state != "failed"
    )
    listed = [[status.task.id, status.state, scrub(status.reason or "")] for status in unfinished[:_LISTED]]
    return {
        "cost": Table("", ["stage", "finished", "hours, summed over tasks", "ran on"], rows, [None] * len(rows), 1),
        "unfinished": Table("", ["task", "state", "reason"], listed, [None] * len(listed), 3),
        "states": Counter(status.state for status in unfinished),
    }
