"""A study beside the published one.

paper-tables.csv holds Tables 2 to 7 of Hemmasian and Barati Farimani, "Pretraining a Neural Operator in Lower
Dimensions".
"""

import csv
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from prelowd_hpc.experiments.study.cases import Case, cases_of
from prelowd_hpc.experiments.study.documents import STUDY, read_study
from prelowd_hpc.experiments.study.schema import Study
from prelowd_hpc.plugins.code import Code
from prelowd_hpc.report.claims import Cell, Place, Verdict, judge
from prelowd_hpc.report.entries import WHOLE
from prelowd_hpc.report.frames import Results
from prelowd_hpc.report.means import VALIDATION
from prelowd_hpc.report.privacy import short_names
from prelowd_hpc.report.texts import Table, mark, percent, setting_text, swept_texts

_ALWAYS = [
    "The data is drawn anew. The authors' 2D fields are velocities from a PDEBench flow file, at every second point.",
    "Advection is exact here. Theirs is a numerical solution in 1D, and in 2D a bilinear interpolation that is wrong "
    "at the seam.",
]
_HALF = "Runs may train in half precision, as results.csv records; theirs were in fp32."
_STALLS = "Runs stop once the schedule has stalled; theirs took all 5,000 steps."
_SECTIONS = ("data", "source", "target", "model", "training", "pretraining")
_NOT_LISTED = ("training.compile", "training.precision", "data.test")  # no effect on the cells, or told in words


@dataclass(frozen=True)
class Comparison:
    """Of one point of the sweep."""

    title: str
    verdicts: list[Verdict]
    tables: list[Table]
    cells: pd.DataFrame


def published() -> dict[Place, Cell]:
    with Path(__file__).with_name("paper-tables.csv").open(newline="") as file:
        return {
            Place(row["pde"], float(row["coefficient"]), row["config"], int(row["samples"]), int(row["rollout"])): Cell(
                math.inf if row["error_percent"] == ">100" else float(row["error_percent"])
            )
            for row in csv.DictReader(file)
        }


def compare(results: Results) -> Iterator[Comparison]:
    theirs, swept = published(), results.case[1:]
    names = {case.name for case in cases_of(results.workspace.study) if _is_theirs(case)}
    summary = results.cells[results.cells["dataset"].isin(names)]
    summary = summary[(summary["split"] == VALIDATION) & (summary["channel"] == WHOLE)]
    for key, part in summary.groupby(swept, sort=False) if swept else [((), summary)]:
        cells: list[Any] = [
            cell for cell in part.itertuples() if cell.seeds and cell.dataset == f"{cell.pde}-{cell.coefficient:g}"
        ]
        places = {Place(cell.pde, cell.coefficient, cell.config, cell.samples, cell.rollout): cell for cell in cells}
        ours = {place: Cell(cell.error_percent, cell.epochs, cell.marked) for place, cell in places.items()}
        whole = {place: ours[place] for place, cell in places.items() if cell.seeds == cell.planned_seeds}
        both = {place: (cell.error, theirs[place].error) for place, cell in ours.items() if place in theirs}
        frame = pd.DataFrame(
            [(*place, *pair) for place, pair in both.items()],
            columns=[*Place._fields, "error_percent", "paper_percent"],
        )
        settings: dict[str, Any] = dict(zip(swept, key, strict=True))
        title = ", ".join(swept_texts(swept, key))
        texts = {place: f"{percent(a)}{mark(places[place])} / {percent(b)}" for place, (a, b) in both.items()}
        yield Comparison(title, judge(whole), list(_tables(texts)), frame.assign(**settings))


def _is_theirs(case: Case) -> bool:
    """An equation's name and coefficient make the paper's dataset only if nothing else is said of it."""
    family = case.family
    return not (family.target or family.solver or family.parameters) and case.domain.is_periodic


def _tables(both: dict[Place, str]) -> Iterator[Table]:
    for pde, coefficient in dict.fromkeys(place[:2] for place in both):
        texts = {place[2:]: text for place, text in both.items() if place[:2] == (pde, coefficient)}
        configs = sorted({config for config, _, _ in texts})
        lines = sorted({(rollout, samples) for _, samples, rollout in texts})
        rows = [[str(r), str(n), *(texts.get((config, n, r), "") for config in configs)] for r, n in lines]
        title = f"{pde}, coefficient {coefficient:g}: ours / published"
        yield Table(title, ["rollout", "samples", *configs], rows, [None] * len(rows), 2)


def differences(study: Study) -> Table:
    """The settings in which the study departs from the paper's text or from the authors' released code."""
    studies = [study, *(read_study(STUDY.shipped()[name]) for name in ("paper", "paper-released"))]
    columns = [_settings(one) for one in studies]
    rows = [[name, *(column.get(name, "none") for column in columns)] for name in columns[0]]
    rows = [row for row in rows if len(set(row[1:])) > 1]
    return Table(
        "Settings that differ", ["setting", "this study", "paper's text", "released code"], rows, [None] * len(rows), 1
    )


def _settings(study: Study) -> dict[str, str]:
    values = {f"{section}.{key}": value for section in _SECTIONS for key, value in getattr(study, section)}
    values |= {f"model.options.{name}": value for name, value in values.pop("model.options").items()}
    values |= {"grid.seeds": len(study.grid.seeds), "evaluation.starts": study.evaluation.starts}
    listed = {name: (value,) for name, value in values.items()} | study.sweep
    return {name: _listed(one) for name, one in listed.items() if not name.endswith(_NOT_LISTED)}


def _listed(values: tuple[Any, ...]) -> str:
    texts = [Path(value.path).name if isinstance(value, Code) else setting_text(value) for value in values]
    names = short_names(texts)
    return ", ".join(names.get(text, text) for text in texts)


def other_differences(study: Study) -> list[str]:
    studies = [case.study for case in cases_of(study)]
    recipes = [recipe for one in studies for recipe in (one.training, one.pretraining)]
    stalls = any(recipe.stop_when_stalled and recipe.schedule == "plateau" for recipe in recipes)
    may_be_half = any(recipe.precision != "fp32" for recipe in recipes)
    return [*_ALWAYS, *([_STALLS] if stalls else []), *([_HALF] if may_be_half else [])]
