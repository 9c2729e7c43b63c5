"""Conflicts between the sections of a study. Each raises a Conflict that names the keys and the way out."""

import itertools
import math

from prelowd_hpc.study.cases import Case, cases
from prelowd_hpc.study.configs import BUILT_IN, SPLIT, TUNED_SPLIT
from prelowd_hpc.study.datasets import LEAVE_ONE_OUT, Files, SavedModel
from prelowd_hpc.study.schema import Study
from prelowd_hpc.study.settings import Conflict, nearest
from prelowd_hpc.study.tasks import Data, Generation, Import

MAX_TASKS = 1_000_000


def check(study: Study) -> None:
    _check_count(study)
    valid = [*BUILT_IN, *study.configurations]
    for name in study.grid.configs:
        if name not in valid:
            raise Conflict(f"grid.configs has {name!r}.\n{nearest(name, valid)}", "grid.configs")
    named: dict[str, object] = {}
    for case in cases(study):
        if named.setdefault(case.name, (case.family, case.coefficient)) != (case.family, case.coefficient):
            raise Conflict(f"two datasets are called {case.name!r}.\nGive each its own `name`.", "datasets")
        try:
            _check_case(case)
        except Conflict as conflict:
            if swept := [key for key in case.swept if tuple(key.split(".")) in conflict.keys]:
                conflict.keys = [("sweep", swept[0]), ("sweep", *swept[0].split("."))]
            raise


def _check_count(study: Study) -> None:
    """By arithmetic, since listing the tasks is what could take too long."""
    grid, tasks = study.grid, 0
    for family in study.datasets:
        folds = family.target.known.shape[0] if family.target and family.validation == LEAVE_ONE_OUT else 1
        runs = len(grid.configs) * len(family.sample_sizes or grid.sample_sizes) * folds
        tasks += len(family.coefficients or [0]) * (2 + len(grid.seeds) * (1 + runs))
    tasks *= math.prod(map(len, study.sweep.values()))
    if tasks > MAX_TASKS:
        raise Conflict(
            f"the grid has {tasks:,} tasks, and the limit is {MAX_TASKS:,}.\nSplit it into several studies.",
            "grid",
            "sweep",
        )


def _check_case(case: Case) -> None:
    if not case.configs:
        raise Conflict(f"only C0 and LS can run where {case.obstacle}.\nAdd one to grid.configs.", "grid.configs")
    if case.study.model.scale == "rms" and not case.family.equation.linear:
        raise Conflict(
            f"model.scale is rms, which is valid only for linear equations, and {case.name} is not known to be one.\n"
            "Use none or channels. If your own equation or data is linear, add `linear: true` to its dataset.",
            "model.scale",
        )
    _check_data(case, case.target, "target")
    _check_sizes(case)
    if case.source:
        _check_data(case, case.source, "source")
        _check_source(case, case.source)
    _check_files(case)
    if case.family.pretrained and case.transfers:
        _check_saved_model(case, case.family.pretrained)
    split = case.study.split
    if TUNED_SPLIT in case.configs and not (split.correction_width or split.tune_source):
        raise Conflict(
            "S1 has nothing to train.\nRaise split.correction_width, or set split.tune_source.",
            "split.correction_width",
        )


def _check_data(case: Case, data: Data, side: str) -> None:
    modes, points = case.study.model.modes, min(data.grid)
    if modes > points // 2 + 1:
        finer = f"raise {side}.resolution" if isinstance(data, Generation) else f"use finer {side} data"
        raise Conflict(
            f"model.modes is {modes}, but a grid of {points} points holds at most {points // 2 + 1}.\n"
            f"Lower model.modes or {finer}.",
            "model.modes",
            f"{side}.resolution",
        )
    if isinstance(data, Generation) and data.solver_dt:
        steps = data.dt / data.solver_dt
        if not (1e-9 < steps < 1e12 and math.isclose(steps, round(steps), rel_tol=1e-9)):
            raise Conflict(
                f"data.solver_dt is {data.solver_dt:g}, which does not divide data.dt, {data.dt:g}.\n"
                f"Use a whole fraction of it, such as {data.dt / 50:g}.",
                "data.solver_dt",
                "data.dt",
            )


def _check_sizes(case: Case) -> None:
    target, rollout, files = case.target, case.study.evaluation.rollout, case.family.target
    left = max(target.samples - case.validation, 0)
    if case.sample_sizes[-1] > left:
        way_out = (
            f"Set sample_sizes or validation (a count, a file or {LEAVE_ONE_OUT}) in the dataset {case.name!r}."
            if files
            else "Lower grid.sample_sizes or data.validation, or raise data.samples."
        )
        raise Conflict(
            f"the sample sizes go up to {case.sample_sizes[-1]}, but {target.samples} trajectories less "
            f"{case.validation} for validation leave {left} to train on.\n{way_out}",
            *(["datasets"] if files else ["grid.sample_sizes", "data.samples", "data.validation"]),
        )
    if rollout >= target.snapshots:
        raise Conflict(
            f"evaluation.rollout is {rollout}, but {target.snapshots} snapshots allow at most {target.snapshots - 1} "
            f"steps.\nLower evaluation.rollout{'' if files else ' or raise data.snapshots'}.",
            "evaluation.rollout",
            "data.snapshots",
        )


def _check_source(case: Case, source: Data) -> None:
    target, keys = case.target, ["datasets"] if isinstance(source, Import) else ["source.dims", "target.dims"]
    if source.dims > target.dims:
        raise Conflict(
            f"the source has {source.dims} dimensions, and the target {target.dims}.\n"
            "Weights only move up in dimension: lower source.dims.",
            *keys,
        )
    if source.dims > 1 and {SPLIT, TUNED_SPLIT} & set(case.configs):
        raise Conflict(f"S0 and S1 split a 1D model, but the source is {source.dims}D.\nUse a 1D source.", *keys)
    if source.samples <= case.source_validation:
        raise Conflict(
            f"the source has {source.samples} trajectories, and validation takes {case.source_validation}.\n"
            "Give it more.",
            "datasets" if isinstance(source, Import) else "source.samples",
        )
    if isinstance(source, Generation):
        case.family.equation.check_coefficient(source.pde, source.coefficient, "source.coefficient")
        if source.lines_of and (source.dims > 1 or source.lines_of == 1):
            raise Conflict(
                "source.initial is lines, which needs a 1D source and a target of more dimensions.\nUse standard.",
                "source.initial",
                *keys,
            )


def _check_saved_model(case: Case, saved: SavedModel) -> None:
    target = case.target
    most = 1 if {SPLIT, TUNED_SPLIT} & set(case.configs) else target.dims
    if saved.dims and (saved.dims > most or saved.channels != target.channels):
        raise Conflict(
            f"{saved.path} is {saved.dims}D with {saved.channels} channels, but this needs at most {most}D with "
            f"{target.channels}.\nGive another model, or pick its channels with `fields`.",
            "datasets",
        )


def _check_files(case: Case) -> None:
    family = case.family
    named = {
        role: files for role in ("source", "target", "validation") if isinstance(files := getattr(family, role), Files)
    }
    if case.source and case.source.channels != case.target.channels:
        origins = {role: named[role].path[0] if role in named else "generated" for role in ("source", "target")}
        raise Conflict(
            f"the source ({origins['source']}) has {case.source.channels} channels, and the target "
            f"({origins['target']}) {case.target.channels}.\nPick the same fields of both with `fields`.",
            "datasets",
        )
    for (role, one), (other_role, other) in itertools.combinations(named.items(), 2):
        shared = set(one.path) & set(other.path)
        apart = one.fields and other.fields and set(one.fields).isdisjoint(other.fields)
        if (shared and not apart) or one.known == other.known:
            raise Conflict(
                f"{role} and {other_role} both hold the values of {min(shared or one.path)}, so validation data would "
                "be trained on.\nName different files.",
                "datasets",
            )
    if "validation" in named and named["validation"].known.shape[1:] != named["target"].known.shape[1:]:
        shapes = " and ".join(
            f"{named[role].known.shape[1:]} in {named[role].path[0]}" for role in ("target", "validation")
        )
        raise Conflict(
            f"trajectories are (snapshots, channels, *grid) = {shapes}.\nMake them equal, with strides if need be.",
            "datasets",
        )
