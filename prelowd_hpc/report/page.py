"""The report: figures as files, and one HTML page that holds everything."""

import datetime
from collections import Counter
from collections.abc import Iterable
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from prelowd_hpc.experiments.status import StudyStatus
from prelowd_hpc.experiments.study.tasks import STAGES
from prelowd_hpc.io.outputs import OutputFolder
from prelowd_hpc.report import answers, cautions, paper, tuned
from prelowd_hpc.report.destinations import COMPARISONS, PAGE
from prelowd_hpc.report.figures import sketches
from prelowd_hpc.report.frames import Results
from prelowd_hpc.report.markup import markdown_table
from prelowd_hpc.report.pictures import save_figures
from prelowd_hpc.report.privacy import Scrubber
from prelowd_hpc.report.sheets import csv_text
from prelowd_hpc.report.styles import house_style, read_style
from prelowd_hpc.report.tables import tables
from prelowd_hpc.report.texts import MARKS, Table, legend
from prelowd_hpc.version import __version__

_LISTED = 200  # unfinished tasks


def write_report(
    results: Results, folder: OutputFolder, compare: bool, styles: Iterable[str] = ()
) -> tuple[Path, list[paper.Comparison]]:
    """Returns the page's path, and what was found against the paper."""
    study = results.workspace.study
    chosen, scrub = [read_style(style) for style in styles], Scrubber(results.workspace)
    outcomes, survey = answers.outcomes(results), StudyStatus(results.workspace, results.reader.as_stored())
    comparisons = list(paper.compare(results)) if compare else []
    differences = paper.differences(study) if compare else None
    texts = _comparison_files(comparisons, differences) if differences else {}
    with house_style(chosen, str(study.model_dump())):
        figures = [*sketches(results, outcomes)]
        folder.check([PAGE, *texts, *(name for figure in figures for name in figure.files)])
        pictures = save_figures(results, figures, folder)
    folder.remove(name for name in COMPARISONS if name not in texts)
    for name, content in texts.items():
        folder.write_text(name, content)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    page = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8")).render(
        study=study,
        study_text=scrub.settings,
        made=f"{datetime.date.today()} by prelowd {__version__}",
        cautions=[*map(scrub, results.warnings()), *cautions.undertrained(results.runs)],
        leaks=results.reader.leaks,
        notes=results.notes(),
        tuned=list(tuned.tables(results, only_few=True)),
        headline=answers.headline(results, outcomes),
        by_size=[answers.by_size(outcome) for outcome in outcomes if len(outcome.sizes) > 1],
        figures=pictures,
        tables=list(tables(results)),
        legend=legend(),
        marks=MARKS,
        comparisons=comparisons,
        differences=differences,
        other_differences=paper.other_differences(study),
        **_progress(survey, scrub),
    )
    folder.write_text(PAGE, page)
    return folder.folder / PAGE, comparisons


def _comparison_files(comparisons: list[paper.Comparison], differences: Table) -> dict[str, str]:
    parts = [differences]
    for comparison in comparisons:
        rows = [[str(v.number), v.claim, v.rule, v.outcome, v.evidence] for v in comparison.verdicts]
        header = ["", "claim", "rule", "outcome", "evidence"]
        parts += [Table(f"Claims {comparison.title}", header, rows, [3] * len(rows), 5), *comparison.tables]
    texts = {"comparison.md": "# Against the paper\n" + "".join(map(markdown_table, parts))}
    if comparisons:
        texts["comparison.csv"] = csv_text(pd.concat([one.cells for one in comparisons]))
    return texts


def _progress(survey: StudyStatus, scrub: Scrubber) -> dict[str, Any]:
    """What the study has cost, and what it lacks."""
    rows = []
    for stage in STAGES:
        statuses = [status for status in survey.statuses.values() if status.task.stage == stage]
        records = [status.stored.record for status in statuses if status.stored.record]
        hardware = Counter(
            f"{r['device_name']}, {r['threads']} threads, {r['precision']}" for r in records if r.get("steps")
        )
        hours = sum(record["wall_seconds"] for record in records) / 3600
        rows.append([stage, f"{len(records):,} of {len(statuses):,}", f"{hours:,.3f}", "; ".join(hardware)])
    unfinished = sorted((s for s in survey.statuses.values() if s.state != "done"), key=lambda s: s.state != "failed")
    listed = [[status.task.id, status.state, scrub(status.reason or "")] for status in unfinished[:_LISTED]]
    return {
        "cost": Table("", ["stage", "finished", "hours, summed over tasks", "ran on"], rows, [None] * len(rows), 1),
        "unfinished": Table("", ["task", "state", "reason"], listed, [None] * len(listed), 3),
        "states": Counter(status.state for status in unfinished),
    }
