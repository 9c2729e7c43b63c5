"""A study's words against the values in its files."""

import itertools
import logging

import numpy as np
from numpy.typing import NDArray

from prelowd_hpc.config.settings import Conflict
from prelowd_hpc.data.outside import seams
from prelowd_hpc.data.outside.content import Examined, examine
from prelowd_hpc.data.outside.findings import Findings
from prelowd_hpc.specs.domain import Domain
from prelowd_hpc.study.cases import Case, cases
from prelowd_hpc.study.datasets import LEAVE_ONE_OUT
from prelowd_hpc.study.files import Files
from prelowd_hpc.study.schema import Study

log = logging.getLogger(__name__)


def vet(study: Study) -> None:
    """Raises a Conflict, or warns."""
    notes: list[str] = []
    distinct = {id(case.family): case for case in cases(study)}.values()
    for case in (one for whole in distinct for one in (whole, *whole.terms)):
        findings_of = {}
        for role, files in case.family.files.items():
            domain = case.source_domain if role == "source" else case.domain
            if domain and files.are_there and (found := examine(files)).findings:
                findings_of[role] = found.findings
                notes += _check_channels(files, role, found.findings, domain) + _edge_notes(files, found, domain)
        _check_apart(case, findings_of)
        notes += _repeats_within(case, findings_of["target"]) if "target" in findings_of else []
    for note in dict.fromkeys(notes):
        log.warning("%s", note)


def _check_channels(files: Files, role: str, findings: Findings, domain: Domain) -> list[str]:
    notes, own = [], files.supplied.channels if files.supplied else ()
    if own != domain.channels and sorted(own) == sorted(domain.channels):
        notes.append(
            f"{files.path[0]} is read as {', '.join(own)}, which are taken for {', '.join(domain.channels)}, in that "
            "order. If that is not meant, reorder its `fields`."
        )
    for name, changes, varies in zip(domain.channels, findings.changes, findings.varies, strict=True):
        if name not in domain.predicted and changes:
            raise Conflict(
                f"{name} changes in time in {files.path[0]}.\nTake it out of `static` and `parameters`, or check the "
                "order of `channels`.",
                "datasets",
            )
        if name in domain.parameters and varies:
            raise Conflict(f"the parameter {name} varies over the grid.\nList it under `static` instead.", "datasets")
        if changes or name not in domain.predicted:
            continue
        if len(domain.siblings(name)) == 1:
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


def _edge_notes(files: Files, found: Examined, domain: Domain) -> list[str]:
    assert found.findings
    if domain.is_periodic and not found.periodic:
        return [f"{files.path[0]} holds problems that are not periodic. {seams.NOT_PERIODIC}"]
    return [f"{files.path[0]} {words}" for words in [seams.misfit(found.findings.sample, domain)] if words]


def _check_apart(case: Case, findings_of: dict[str, Findings]) -> None:
    for (role, one), (held, other) in itertools.combinations(findings_of.items(), 2):
        if held != "target" and (pair := _first_shared(other.steps(), one.steps())):
            paths = [case.family.files[name].path[0] for name in (held, role)]
            raise Conflict(
                f"trajectory {pair[0]} of the {held} file {paths[0]} repeats snapshots of trajectory {pair[1]} of the "
                f"{role} file {paths[1]}, so its error would be too low.\nTake the repeats out of one of them.",
                "datasets",
            )


def _repeats_within(case: Case, findings: Findings) -> list[str]:
    """Only a warning: which trajectories a run draws depends on its seed."""
    steps, validation = findings.steps(), case.family.validation
    rows = np.arange(len(steps))
    held = [rows[len(rows) - case.reserved :]]
    if validation == LEAVE_ONE_OUT:
        held += list(rows[:, None])
    elif not isinstance(validation, Files):
        held.append(rows[: case.validation])
    for these in held:
        others = np.delete(rows, these)
        if pair := _first_shared(steps[these], steps[others]):
            return [
                f"In the dataset {case.name}, trajectory {these[pair[0]]} is held out and repeats snapshots of "
                f"trajectory {others[pair[1]]}, so its error may be too low. Take one of them out."
            ]
    return []


def _first_shared(ours: NDArray[np.uint64], theirs: NDArray[np.uint64]) -> tuple[int, int] | None:
    """The rows of a trajectory that starts within another. Ones that only end alike, as in a steady state, do not."""
    for flip, (starts, whole) in enumerate(((ours, theirs), (theirs, ours))):
        first = starts[np.arange(len(starts)), (starts != 0).argmax(axis=1)]
        for row in np.flatnonzero(np.isin(first, whole) & (first != 0)):
            pair = int(row), int(np.argwhere(whole == first[row])[0, 0])
            return pair[::-1] if flip else pair
    return None
