"""Checking what a study states about its data against the values in its files."""

import logging
from pathlib import Path

from prelowd_hpc.experiments.study.cases import Case, cases_of
from prelowd_hpc.experiments.study.contents import Findings, examine
from prelowd_hpc.experiments.study.expansion import grid_runs
from prelowd_hpc.experiments.study.files import Files
from prelowd_hpc.experiments.study.leaks import Leaks, recorded_in
from prelowd_hpc.experiments.study.schema import Study
from prelowd_hpc.experiments.study.spacing import check_steps
from prelowd_hpc.numerics.domain import Domain, default_names
from prelowd_hpc.settings.validation import SettingsConflict

log = logging.getLogger(__name__)


def check_data(study: Study) -> None:
    """Check the channels, steps and held-out data of a study's files. Raises a SettingsConflict, or logs warnings."""
    notes: list[str] = []
    distinct = {id(case.dataset): case for case in cases_of(study)}.values()
    for case in (one for whole in distinct for one in (whole, *whole.terms)):
        for role, files in case.dataset.files.items():
            domain = case.source_domain if role == "source" else case.domain
            if domain and files.are_there:
                notes += [*_check_channels(files, role, examine(files).findings, domain), *files.own.warnings]
        _check_names(case)
        check_steps(case)
        if (saved := case.dataset.pretrained) and saved.dims == case.target.dims:
            record = recorded_in(Path(saved.path))
            if record and not record.complete:
                notes.append(
                    f"{saved.path} does not record all that it has trained on, so that cannot be compared with the "
                    "validation and test data. Make sure that they differ."
                )
    for leak in Leaks().among(grid_runs(study)).values():
        raise SettingsConflict(leak, "datasets")
    for note in dict.fromkeys(notes):
        log.warning("%s", note)


def _check_channels(files: Files, role: str, findings: Findings, domain: Domain) -> list[str]:
    notes = []
    for name, changes, varies in zip(domain.channels, findings.changes, findings.varies, strict=True):
        if name not in domain.predicted and changes:
            raise SettingsConflict(
                f"{name} changes in time in {files.path[0]}.\nTake it out of `static` and `parameters`, or check the "
                "order of `channels`.",
                "datasets",
            )
        if name in domain.parameters and varies:
            raise SettingsConflict(
                f"the parameter {name} varies over the grid.\nList it under `static` instead.", "datasets"
            )
        if changes or name not in domain.predicted:
            continue
        if len(domain.vector_of(name)) == 1:
            notes.append(
                f"{name} never changes in {files.path[0]}, yet it will be predicted and scored. If it is an input, "
                f"list it under `{'static' if varies else 'parameters'}`; if a component, under `vectors`."
            )
        elif role == "source":
            notes.append(
                f"{name} never changes in {files.path[0]}, so the source does not show how the flow carries it. Start "
                "those runs with all of the vector's components, as from lines cut out of later snapshots, or let R1 "
                "or C1 learn that from samples."
            )
    return notes


def _check_names(case: Case) -> None:
    """Refuse to match fields by their order where both files have names of their own, and these differ."""
    dataset, target = case.dataset, case.dataset.target
    for role, files in dataset.files.items() if target and not (dataset.channels or dataset.pde) else ():
        assert target
        ours, theirs = files.own.channels, target.own.channels
        if files.channels or files.fields or default_names(len(ours)) == ours or default_names(len(theirs)) == theirs:
            continue
        if len(set(ours) - set(theirs)) > 1 and (role != "source" or case.needs_source):
            way_out = (
                f"Give the target's name for each, as in `source: {{path: ..., channels: [{', '.join(theirs)}]}}`."
                if role == "source"
                else "List its `fields` in the target's order."
            )
            raise SettingsConflict(
                f"{files.path[0]} has the fields {', '.join(ours)}, and the target {', '.join(theirs)}, so which is "
                f"which cannot be known.\n{way_out}",
                "datasets",
            )
