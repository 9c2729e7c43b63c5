"""From a study to its tasks."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from prelowd_hpc.specs.method import Config
from prelowd_hpc.specs.metric import ALWAYS_SCORED, Metric
from prelowd_hpc.study import chosen
from prelowd_hpc.study.cases import Case, cases
from prelowd_hpc.study.schema import Study
from prelowd_hpc.study.spacing import fit_of
from prelowd_hpc.study.tasks import Adoption, Exam, Run, Task


def grid_runs(study: Study) -> list[Run]:
    """A run for each place in the grid. Neighbours share data and frozen weights, so that packs reuse compiled code.

    Where a swept setting has no effect on a run, several places hold the same id.
    """
    return [run for case in cases(study) for run in _finetunings(case)]


def tasks_for(runs: Iterable[Run]) -> list[Task]:
    """These runs with all that they descend from: each id once, stage by stage."""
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
    return tasks_for(grid_runs(study))


def _parents(case: Case, config: Config, seed: int) -> dict[str, Any]:
    """As fields of a run."""
    if not config.method.facts.source:
        return {"parent": None}
    if config.method.pretrains:
        first, *others = (_pretraining(term, config, seed) for term in case.terms)
        return {"parent": first, "others": tuple(others), "fits": tuple(map(fit_of, case.terms))}
    if case.family.pretrained:
        return {"parent": Adoption(case.family.pretrained, case.model, case.source_domain)}
    return {"parent": _pretraining(case, config, seed)}


def _pretraining(case: Case, config: Config, seed: int) -> Run:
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
        exams=(Exam(case.source, range(case.source_validation), 1, tuple(map(Metric.find, ALWAYS_SCORED))),),
        stage="pretrain",
    )


def _exams(case: Case, fold: int | None) -> tuple[Exam, ...]:
    evaluation, first = case.study.evaluation, fold or 0
    metrics = chosen.metrics(evaluation)
    required = frozenset(metric.key for metric in metrics if evaluation.metrics)
    rows = range(first, first + case.validation)
    from_first = evaluation.starts == "first"
    starts = case.target.snapshots - (1 if from_first else evaluation.rollout)
    stride = max(1, min(evaluation.stride, starts))
    validation = Exam(case.target, rows, evaluation.rollout, metrics, required, from_first, stride=stride)
    if case.test is None:
        return (validation,)
    return validation, dataclasses.replace(validation, data=case.test[0], rows=case.test[1], is_test=True)


def _finetunings(case: Case) -> Iterator[Run]:
    study = case.study
    exams = {fold: _exams(case, fold) for fold in case.folds}
    shared: dict[Config | None, dict[int, dict[str, Any]]] = {}  # so that each parent's id is hashed once
    for config in case.configs:
        sizes = case.sample_sizes if config.variant.samples else (0,)
        if (pretraining := config.pretraining if config.method.facts.source else None) not in shared:
            shared[pretraining] = {seed: _parents(case, config, seed) for seed in study.grid.seeds}
        for seed, samples, fold in itertools.product(study.grid.seeds, sizes, case.folds):
            yield Run(
                data=case.target,
                domain=case.domain,
                model=case.model,
                training=study.training,
                config=config,
                samples=samples,
                seed=seed,
                exams=exams[fold],
                fold=fold,
                labels=case.labels,
                **shared[pretraining][seed],
            )
