"""How a study's files were read, for its tables and its report. No file is opened."""

from collections.abc import Iterator
from pathlib import Path

from prelowd_hpc.experiments.study.cases import Case, cases_of
from prelowd_hpc.experiments.study.files import Files
from prelowd_hpc.experiments.study.schema import Study
from prelowd_hpc.experiments.study.spacing import info_of, steps_of
from prelowd_hpc.experiments.study.tasks import DataImport
from prelowd_hpc.numerics.data_info import quantity
from prelowd_hpc.numerics.domain import Domain

_AS_STORED = "The values were taken as they are stored: no coordinate was read, and no boundary was inferred."


def data_rows(study: Study) -> list[dict[str, str]]:
    """A row of text for each use of a file.

    Returns:
        Rows with the keys dataset, role, file, grid, spacing, time_step, boundaries, fields and decided.
    """
    distinct = {id(case.dataset): case for case in cases_of(study)}.values()
    rows = [row for whole in distinct for case in (whole, *whole.terms) for row in _rows_of(case, whole.name)]
    return list({tuple(row.values()): row for row in rows}.values())


def _rows_of(case: Case, dataset: str) -> Iterator[dict[str, str]]:
    for role, files in case.dataset.files.items():
        if domain := case.source_domain if role == "source" else case.domain:
            yield {"dataset": dataset, "role": role} | _described(files, domain)


def _described(files: Files, domain: Domain) -> dict[str, str]:
    steps, info = steps_of(DataImport(files)), info_of(DataImport(files))
    spacing = [quantity(one, info.spacing_of(axis)[1]) for axis, one in enumerate(steps.spacing)]
    fields = []
    for place, name in enumerate(domain.channels):
        remarks = [info.units_of(place), info.offset_of(place) and f"less {info.offset_of(place):.15g}"]
        fields.append(f"{name} ({', '.join(map(str, said))})" if (said := list(filter(None, remarks))) else name)
    return {
        "file": Path(files.path[0]).name + (f" and {len(files.path) - 1:,} more" if files.path[1:] else ""),
        "grid": " x ".join(map(str, files.known.shape[3:])),
        "spacing": " x ".join(spacing) if steps.knows_spacing else "not stated",
        "time_step": quantity(steps.dt, info.time_units) if steps.knows_dt else "not stated",
        "boundaries": ", ".join(domain.boundaries),
        "fields": ", ".join(fields),
        "decided": _AS_STORED if files.as_stored else " ".join([*files.own.decisions, *files.own.warnings]),
    }
