"""Expanding a study into its tasks, and selecting some of them as `--only` does."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from prelowd_hpc.errors import InputError
from prelowd_hpc.experiments.study import cases
from prelowd_hpc.experiments.study.cases import Case, cases_of
from prelowd_hpc.experiments.study.plane_waves import sample_sizes_of, uses_plane_waves, waves_of, zero_shot
from prelowd_hpc.experiments.study.schema import Study
from prelowd_hpc.experiments.study.spacing import grid_scaling_of
from prelowd_hpc.experiments.study.tasks import EvalSpec, ModelImport, Run, Task
from prelowd_hpc.plugins.method import MethodConfig
from prelowd_hpc.plugins.metric import ALWAYS_SCORED, Metric
from prelowd_hpc.settings.validation import did_you_mean


def grid_runs(study: Study) -> list[Run]:
    """A fine-tuning for each point of the grid.

    Neighbours share data and frozen weights, so that a worker can reuse its compiled code. Where a swept setting has no
    effect on a run, several points have the same id.
    """
    return [run for case in cases_of(study) for run in _finetunings(case)]


def tasks_for(runs: Iterable[Run]) -> list[Task]:
    """These runs with the datasets and pretrainings that they need: each id once, stage by stage."""
    datasets: dict[str, Task] = {}
    parents: dict[str, Task] = {}
    unique: dict[str, Task] = {}
    for run in runs:
        unique.setdefault(run.id, run)
        datasets |= {data.id: data for data in run.datasets}
        for parent in run.parents:
            parents[parent.id] = parent
            datasets |= {data.id: data for data in parent.inputs}
    return [*sorted(datasets.values(), key=lambda data: data.id), *parents.values(), *unique.values()]


def expand(study: Study) -> list[Task]:
    """All the tasks of a study, each after its inputs."""
    return tasks_for(grid_runs(study))


def _parents(case: Case, config: MethodConfig, seed: int) -> dict[str, Any]:
    """The pretrainings that a configuration starts from, as keyword arguments of `Run`."""
    if not config.method.traits.source:
        return {"parent": None}
    if config.method.pretrains:
        first, *others = (_pretraining(term, config, seed) for term in case.terms)
        return {"parent": first, "others": tuple(others), "grid_scalings": tuple(map(grid_scaling_of, case.terms))}
    if case.dataset.pretrained:
        return {"parent": ModelImport(case.dataset.pretrained, case.model, case.source_domain)}
    parent = _pretraining(case, config, seed)
    if uses_plane_waves(case, config):
        eval_spec = dataclasses.replace(parent.eval_specs[0], data=case.target, rows=range(case.validation))
        on_target: dict[str, Any] = {
            "data": case.target,
            "domain": case.domain,
            "samples": 0,
            "eval_specs": (eval_spec,),
        }
        parent = dataclasses.replace(parent, **on_target, waves=waves_of(case))
    return {"parent": parent, "waves": parent.waves}


def _pretraining(case: Case, config: MethodConfig, seed: int) -> Run:
    assert case.source
    assert case.source_domain
    return Run(
        data=case.source,
        domain=case.source_domain,
        model=case.model,
        training=case.study.pretraining,
        config=config.pretraining,
        samples=case.source.samples - case.source_validation,
        seed=seed,
        parent=None,
        eval_specs=(EvalSpec(case.source, range(case.source_validation), 1, tuple(map(Metric.find, ALWAYS_SCORED))),),
        stage="pretrain",
    )


def _eval_specs(case: Case, fold: int | None) -> tuple[EvalSpec, ...]:
    evaluation, first = case.study.evaluation, fold or 0
    metrics = cases.metrics_of(evaluation)
    required = frozenset(metric.key for metric in metrics if evaluation.metrics)
    rows = range(first, first + case.validation)
    from_first = evaluation.starts == "first"
    starts = case.target.snapshots - (1 if from_first else evaluation.rollout)
    stride = max(1, min(evaluation.stride, starts))
    validation = EvalSpec(case.target, rows, evaluation.rollout, metrics, required, from_first, stride=stride)
    if case.test is None:
        return (validation,)
    return validation, dataclasses.replace(validation, data=case.test[0], rows=case.test[1], is_test=True)


def _finetunings(case: Case) -> Iterator[Run]:
    study = case.study
    if (start := case.dataset.start) and not start.steps:
        start = start.model_copy(update={"steps": study.evaluation.rollout})
    eval_specs = {fold: _eval_specs(case, fold) for fold in case.folds}
    shared: dict[object, dict[int, dict[str, Any]]] = {}  # so that each parent's id is hashed once
    for config in case.configs:
        sizes, without_samples = sample_sizes_of(case, config), zero_shot(config)
        pretraining = config.pretraining if config.method.traits.source else None, uses_plane_waves(case, config)
        if pretraining not in shared:
            shared[pretraining] = {seed: _parents(case, config, seed) for seed in study.grid.seeds}
        for seed, samples, fold in itertools.product(study.grid.seeds, sizes, case.folds):
            yield Run(
                data=case.target,
                domain=case.domain,
                model=case.model,
                training=study.training,
                config=config if samples else without_samples,
                samples=samples,
                seed=seed,
                eval_specs=eval_specs[fold],
                fold=fold,
                labels=case.labels,
                start=start,
                **shared[pretraining][seed],
            )


_PLURALS = {
    "configs": "config",
    "seeds": "seed",
    "coefficients": "coefficient",
    "sample_sizes": "samples",
    "datasets": "dataset",
}


def select(runs: Sequence[Run], only: Iterable[str]) -> list[Task]:
    """The runs that match these filters, with the tasks that they need.

    A filter reads like `config=C0,C1`. A run must have one of the listed values for every key that is named.
    """
    wanted: dict[str, set[object]] = {}
    for text in only:
        key, values = _parse(text, runs)
        wanted.setdefault(key, set()).update(values)
    chosen = [run for run in runs if all(run.coordinates.get(key) in values for key, values in wanted.items())]
    if not chosen:
        raise InputError("No run matches all the --only filters at once. Drop or change one.")
    return tasks_for(chosen)


def with_inputs(tasks: Sequence[Task], ids: Iterable[str]) -> list[Task]:
    """The tasks with these ids and all that they descend from, in the order of `tasks`."""
    needed = set(ids)
    for task in reversed(tasks):
        if task.id in needed:
            needed.update(parent.id for parent in task.inputs)
    return [task for task in tasks if task.id in needed]


def _parse(text: str, runs: Sequence[Run]) -> tuple[str, list[object]]:
    """Split one filter into its key and its values, as the runs' coordinates spell them."""
    name, _, listed = text.partition("=")
    key = _PLURALS.get(name.strip().lower(), name.strip().lower())
    words = [word.strip(" '\"") for word in listed.strip().strip("[]").split(",") if word.strip()]
    if not words:
        raise InputError(f"--only {text}: expected KEY=VALUE[,VALUE...], as in --only config=C0,C1.")
    places = [run.coordinates for run in runs]
    keys = dict.fromkeys(name for place in places for name in place)
    if key not in keys:
        raise InputError(f"--only {text}: unknown key {key!r}. {did_you_mean(key, keys)}")
    present = {_comparable(value): value for value in dict.fromkeys(place.get(key) for place in places)}
    for word in words:
        if _comparable(word) not in present:
            raise InputError(
                f"--only {text}: the study has no {key} {word!r}. {did_you_mean(word, map(str, present.values()))}"
            )
    return key, [present[_comparable(word)] for word in words]


def _comparable(value: object) -> float | str:
    try:
        return float(str(value))
    except ValueError:
        return str(value).lower()
