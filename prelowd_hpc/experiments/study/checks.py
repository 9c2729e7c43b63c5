"""Conflicts between the sections of a study, which are refused, and its limitations, which are warned of."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

from prelowd_hpc.experiments.study import cases
from prelowd_hpc.experiments.study.cases import Case, cases_of
from prelowd_hpc.experiments.study.datasets import LEAVE_ONE_OUT
from prelowd_hpc.experiments.study.files import SavedModel
from prelowd_hpc.experiments.study.plane_waves import (
    check_plane_waves,
    check_zero_shot,
    plane_wave_cautions,
    uses_plane_waves,
)
from prelowd_hpc.experiments.study.schema import Study
from prelowd_hpc.experiments.study.spacing import grid_scaling_of, is_assumed, source_difference, steps_of
from prelowd_hpc.experiments.study.tasks import DataImport, DataTask, Generation
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.plugins.architecture import SHARED_SETTINGS
from prelowd_hpc.plugins.equation import COEFFICIENT
from prelowd_hpc.plugins.method import MethodConfig, built_in_configs
from prelowd_hpc.settings.validation import SettingsConflict, did_you_mean
from prelowd_hpc.training.settings import RECIPES, Model, Training

MAX_TASKS = 1_000_000
_MOST_SOLVER_STEPS = 1e12


def check(study: Study) -> None:
    """Raise a SettingsConflict for the first combination of settings that cannot work."""
    _check_count(study)
    cases.metrics_of(study.evaluation)
    for key in study.sweep:
        if key.startswith("methods.") and (name := key.split(".")[1]) not in study.methods:
            raise SettingsConflict(
                f"{key} is swept, but methods has no {name!r}.\n{did_you_mean(name, study.methods)}", "sweep"
            )
    named: dict[str, object] = {}
    for case in (every := list(cases_of(study))):
        if named.setdefault(case.name, (case.dataset, case.coefficient)) != (case.dataset, case.coefficient):
            raise SettingsConflict(f"two datasets are called {case.name!r}.\nGive each its own `name`.", "datasets")
        try:
            _check_case(case)
        except SettingsConflict as conflict:
            if swept := [key for key in case.swept if tuple(key.split(".")) in conflict.keys]:
                conflict.keys = [("sweep", swept[0]), ("sweep", *swept[0].split("."))]
            raise
    check_zero_shot(every)


def _check_count(study: Study) -> None:
    """Refuse a grid of too many tasks. They are counted by arithmetic, since listing them could take too long."""
    grid, tasks = study.grid, 0
    for dataset in study.datasets:
        folds = dataset.target.known.shape[0] if dataset.target and dataset.validation == LEAVE_ONE_OUT else 1
        runs = len(grid.configs) * len(dataset.sample_sizes or grid.sample_sizes) * folds
        tasks += len(dataset.coefficients or [0]) * (2 + len(grid.seeds) * (1 + runs))
    tasks *= math.prod(map(len, study.sweep.values()))
    if tasks > MAX_TASKS:
        raise SettingsConflict(
            f"the grid has {tasks:,} tasks, and the limit is {MAX_TASKS:,}.\nSplit it into several studies.",
            "grid",
            "sweep",
        )


def _check_case(case: Case) -> None:
    if not case.configs:
        names = [name for name, config in built_in_configs().items() if not case.obstacle(config)]
        able = " and ".join(", ".join(names).rsplit(", ", 1))
        raise SettingsConflict(
            f"only {able} can run where {case.first_obstacle}.\nAdd one to grid.configs.", "grid.configs"
        )
    if case.model.scale == "rms" and (
        case.domain.fixed_values or not (case.dataset.linear or case.dataset.traits.linear)
    ):
        raise SettingsConflict(
            f"model.scale is rms, which is valid only for linear equations with no fixed value but 0, and "
            f"{case.name} is not known to be one.\n"
            "Use none or channels. If your own equation or data is linear, add `linear: true` to its dataset.",
            "model.scale",
        )
    _check_data(case, case.target, case.domain, "target")
    if case.test and case.test[0].grid != case.target.grid:
        _check_data(case, case.test[0], dataclasses.replace(case.domain, grid=case.test[0].grid), "test")
        for config in (config for config in case.configs if not config.method.traits.any_grid):
            raise SettingsConflict(
                f"{config.name} works only on the grid that it is fitted on, and the test files have another.\n"
                "Leave it out, or bring them to that grid with space_stride.",
                "datasets",
            )
    _check_sizes(case)
    if any(config.variant.steps for config in case.configs):
        _check_unroll(case.study.training, case.target, "training")
    for one in (case, *case.terms):
        if one.source and one.source_domain:
            _check_source(one, one.source)
            _check_data(one, one.source, one.source_domain, "source")
        _check_files(one)
    check_plane_waves(case)
    if case.source:
        _check_unroll(case.study.pretraining, case.source, "pretraining")
    if case.dataset.pretrained and case.needs_source:
        _check_saved_model(case, case.dataset.pretrained)
    for config in case.configs:
        for one in case.terms if config.method.pretrains else [case]:
            config.method.check(config, one.source_domain, case.domain)
        if config.method.traits.custom or (config.variant.trains and config.method.traits.source):
            case.model.architecture.check_groups(config.name, config.variant.trains)
    for term in case.terms:
        if case.dataset.rates and case.study.source.coefficient is not None:
            raise SettingsConflict(
                "source.coefficient would override those in `rates`.\nRemove it.", "source.coefficient"
            )
        if drawn := [name for name in term.dataset.varying if name not in case.domain.parameters]:
            raise SettingsConflict(
                f"an entry of `rates` draws {drawn[0]}, and its dataset does not.\nGive it one value.", "datasets"
            )
        grid_scaling_of(term)


def _check_unroll(training: Training, data: DataTask, section: str) -> None:
    if training.unroll >= data.snapshots:
        raise SettingsConflict(
            f"{section}.unroll is {training.unroll}, but {data.snapshots} snapshots allow at most "
            f"{data.snapshots - 1} steps.\nLower it.",
            f"{section}.unroll",
            "training.unroll",
        )


def _check_data(case: Case, data: DataTask, domain: Domain, side: str) -> None:
    if isinstance(data, Generation):
        _check_equation(data, case.domain)
    traits = case.model.architecture.traits
    modes, points = case.study.model.modes, min(domain.padded_shape(domain.grid))
    if case.uses_architecture and not case.within and "modes" in traits.settings and modes > points // 2 + 1:
        finer = f"raise {side}.resolution" if isinstance(data, Generation) else f"use finer {side} data"
        raise SettingsConflict(
            f"model.modes is {modes}, but a grid of {min(domain.grid)} points holds at most {points // 2 + 1}.\n"
            f"Lower model.modes or {finer}.",
            "model.modes",
            f"{side}.resolution",
        )


def _check_channels(data: Generation, target: Domain) -> None:
    """Refuse channels and vectors that differ from a built-in solver's, or walls would mirror the wrong ones."""
    traits = data.equation.traits
    found = target.reduced(0, [name for name in target.channels if name not in target.parameters])
    stated = Domain((), traits.channels or ("u",), vectors=traits.vectors)
    own = stated.reduced(0, stated.along(max(map(len, found.vectors), default=target.dims)))
    if len(own.channels) != len(found.channels) or own.renamed(found.channels).vectors != found.vectors:
        raise SettingsConflict(
            f"{data.pde} has {_described(own)}, but its dataset has {_described(found)}.\n"
            "Keep their number and order: check the dataset's `channels`, `vectors` and `static`, and its `fields`.",
            "datasets",
        )


def _described(domain: Domain) -> str:
    vectors = " and ".join(f"the vector [{', '.join(vector)}]" for vector in domain.vectors)
    return f"the channels [{', '.join(domain.channels)}] with {vectors or 'no vector'}"


def _check_equation(data: Generation, target: Domain) -> None:
    traits = data.equation.traits
    if data.equation.module:
        _check_channels(data, target)
    for kind in set(data.domain.boundaries) - set(traits.boundaries):
        raise SettingsConflict(
            f"{data.pde} cannot be solved with {kind} boundaries.\nUse {' or '.join(traits.boundaries)}, or files.",
            "datasets",
        )
    if data.coefficient is None and COEFFICIENT not in data.parameters and data.equation.module:
        raise SettingsConflict(f"{data.pde} has no coefficient.\nAdd `coefficients` to its dataset.", "datasets")
    if data.coefficient is not None and COEFFICIENT in data.parameters:
        raise SettingsConflict(
            "source.coefficient is set, but the coefficient is drawn.\nRemove it.", "source.coefficient"
        )
    if data.solver_dt:
        steps = data.dt / data.solver_dt
        if steps >= _MOST_SOLVER_STEPS:
            raise SettingsConflict(
                f"data.solver_dt is {data.solver_dt:g}, so that each snapshot would take {steps:.2g} steps of the "
                f"solver, which would never end.\nRaise it, for instance to {data.dt / 50:g}.",
                "data.solver_dt",
                "data.dt",
            )
        if not (steps > 1e-9 and math.isclose(steps, round(steps), rel_tol=1e-9)):
            raise SettingsConflict(
                f"data.solver_dt is {data.solver_dt:g}, which does not divide data.dt, {data.dt:g}.\n"
                f"Use a whole fraction of it, such as {data.dt / 50:g}.",
                "data.solver_dt",
                "data.dt",
            )


def _check_sizes(case: Case) -> None:
    target, rollout, files = case.target, case.study.evaluation.rollout, case.dataset.target
    left = max(target.samples - case.validation - case.reserved, 0)
    if case.sample_sizes[-1] * any(config.variant.samples for config in case.configs) > left:
        way_out = (
            f"Set sample_sizes or validation (a count, a file or {LEAVE_ONE_OUT}) in the dataset {case.name!r}."
            if files
            else "Lower grid.sample_sizes or data.validation, or raise data.samples."
        )
        raise SettingsConflict(
            f"the sample sizes go up to {case.sample_sizes[-1]}, but {target.samples} trajectories less "
            f"{case.validation} for validation{f' and {case.reserved} for the test' * bool(case.reserved)} "
            f"leave {left} to train on.\n{way_out}",
            *(["datasets"] if files else ["grid.sample_sizes", "data.samples", "data.validation"]),
        )
    if case.validation + case.reserved > target.samples:
        raise SettingsConflict(
            f"{target.samples} trajectories are too few for {case.validation} of validation and {case.reserved} of "
            "test.\nHold out fewer, or give more.",
            *(["datasets"] if files else ["data.samples", "data.validation"]),
        )
    if rollout >= (snapshots := min(target.snapshots, case.test[0].snapshots if case.test else math.inf)):
        raise SettingsConflict(
            f"evaluation.rollout is {rollout}, but {snapshots} snapshots allow at most {snapshots - 1} "
            f"steps.\nLower evaluation.rollout{'' if files else ' or raise data.snapshots'}.",
            "evaluation.rollout",
            "data.snapshots",
        )


def _check_source(case: Case, source: DataTask) -> None:
    target, keys = case.target, ["datasets"] if isinstance(source, DataImport) else ["source.dims", "target.dims"]
    if (dims := source.dims if isinstance(source, DataImport) else case.study.source.dims) > target.dims:
        raise SettingsConflict(
            f"the source has {dims} dimensions, and the target {target.dims}.\n"
            "Weights only move up in dimension: lower source.dims.",
            *keys,
        )
    needing = [config for config in case.configs if config.method.traits.source]
    holds_out = case.within or not all(uses_plane_waves(case, config) for config in needing)
    if holds_out and source.samples <= case.source_validation:
        raise SettingsConflict(
            f"the source has {source.samples} trajectories, and validation takes {case.source_validation}.\n"
            "Give it more.",
            "datasets" if isinstance(source, DataImport) else "source.samples",
        )
    if isinstance(source, Generation):
        if case.study.source.coefficient is not None:
            source.equation.check_coefficient(case.study.source.coefficient, "source.coefficient")
        if source.lines_of and (source.dims > 1 or source.lines_of == 1):
            raise SettingsConflict(
                "source.initial is lines, which needs a 1D source and a target of more dimensions.\nUse standard.",
                "source.initial",
                *keys,
            )


def _check_saved_model(case: Case, saved: SavedModel) -> None:
    target = case.domain
    if saved.dims and (saved.dims > target.dims or case.source_domain is None):
        raise SettingsConflict(
            f"{saved.path} is {saved.dims}D with {saved.channels} channels, but this needs at most {target.dims}D "
            f"with {len(target.channels)}.\nGive another model, pick its channels with `fields`, or match the "
            "dataset's `vectors`, `parameters` and `static` to it.",
            "datasets",
        )


def _check_files(case: Case) -> None:
    named = case.dataset.files
    for (role, one), (other_role, other) in itertools.combinations(named.items(), 2):
        shared = set(one.path) & set(other.path)
        apart = one.fields and other.fields and set(one.fields).isdisjoint(other.fields)
        if (shared and not apart) or one.known == other.known:
            raise SettingsConflict(
                f"{role} and {other_role} both hold the values of {min(shared or one.path)}, so "
                f"{'test' if other_role == 'test' else 'validation'} data would be "
                f"{'selected' if role == 'validation' else 'trained'} on.\nName different files.",
                "datasets",
            )
    if "validation" in named and named["validation"].known.shape[1:] != named["target"].known.shape[1:]:
        shapes = " and ".join(
            f"{named[role].known.shape[1:]} in {named[role].path[0]}" for role in ("target", "validation")
        )
        raise SettingsConflict(
            f"trajectories are (snapshots, channels, *grid) = {shapes}.\nMake them equal, with strides if need be.",
            "datasets",
        )
    if "test" in named:
        kinds = [(named[role].known.shape[2], len(named[role].known.shape) - 3) for role in ("target", "test")]
        if kinds[0] != kinds[1]:
            raise SettingsConflict(
                f"the target has (channels, axes) = {kinds[0]}, and {named['test'].path[0]} {kinds[1]}.\n"
                "Only their grids and lengths may differ.",
                "datasets",
            )


def limitations(study: Study) -> list[str]:
    """Warnings of configurations that are listed but cannot run, and of assumptions that may not hold for the data."""
    notes = []
    for case in cases_of(study):
        if len(case.configs) < len(study.grid.configs):
            notes.append(
                f"Only {' and '.join(config.name for config in case.configs)} can run where {case.first_obstacle}."
            )
        if (
            case.uses_architecture
            and case.domain.vectors
            and case.domain.dims > 1
            and case.model.options.get("share_axes")
        ):
            notes.append(
                f"On {case.name}, one set of weights for all axes cannot tell a vector's component along an axis from "
                "one across it. Set model.share_axes to false."
            )
        notes += _ignored(case)
        limits: dict[str, list[str]] = {}
        for config in case.configs:
            for caution in dict.fromkeys(_cautions(case, config)):
                limits.setdefault(caution, []).append(config.name)
        notes += [f"On {case.name}, {', '.join(names)} {caution}" for caution, names in limits.items()]
    return list(dict.fromkeys(notes))


def _cautions(case: Case, config: MethodConfig) -> Iterator[str]:
    """What a configuration's method assumes or cannot do here, each as a phrase that follows its name."""
    method, domain = config.method, case.domain
    if uses_plane_waves(case, config):
        yield from plane_wave_cautions(case)
        return
    is_open = case.dataset.vectors is None and not (domain.vectors or case.dataset.traits.channels)
    if method.traits.vectors and is_open and len(domain.predicted) > 1 and domain.dims > 1:
        yield "will take every channel for a scalar. List the dataset's `vectors`, or write `vectors: []` for none."
    for one in case.terms if method.pretrains else [case] * method.traits.source:
        if one.source_domain:
            yield from method.cautions(one.source_domain, case.domain)
        if method.pretrains and is_assumed(one):
            yield (
                "will take the source and the target to have one spacing, though their sizes differ. If they have "
                "not, state the `spacing` of both."
            )
    if method.pretrains and case.test and case.test[0].grid != case.target.grid:
        yield "will take the test files for a domain of another size, with the target's spacing."
    if method.traits.source and not method.pretrains:
        ours, theirs = steps_of(case.target), steps_of(case.source or case.target)
        why = source_difference(case)
        if not (why or ours.knows_dt or theirs.knows_dt) and ours.dt != theirs.dt:
            why = f"the target has a time stride of {ours.dt:g}, and the source of {theirs.dt:g}"
        if why:
            yield f"will start from a model of another time step or box: {why}. R0 and R1 allow for that."


def _ignored(case: Case) -> list[str]:
    """Warn of keys such as `model.width` that are set, but do not reach that argument of a user's `build`."""
    part, model = case.model.architecture, case.study.model
    paper = RECIPES["paper"]["model"]
    return [
        f"model.{key} has no effect on {part.name}. Set model.options.{key}."
        for key in SHARED_SETTINGS
        if key in part.signature.names and key not in (*part.traits.settings, *model.options)
        if f"model.{key}" in case.swept or getattr(model, key) not in (getattr(Model(), key), paper.get(key))
    ]
