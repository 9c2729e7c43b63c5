"""From a study to its tasks."""

import itertools
from collections.abc import Iterable, Iterator

from prelowd_hpc.study.cases import Case, cases
from prelowd_hpc.study.configs import CONFIGS, GROUPS, SPLIT, TUNED_SPLIT, WITHOUT_SOURCE
from prelowd_hpc.study.schema import Study
from prelowd_hpc.study.tasks import Adoption, Run, Task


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
        datasets[run.data.id] = run.data
        if run.parent:
            parents[run.parent.id] = run.parent
            datasets |= {data.id: data for data in run.parent.inputs}
    return [*sorted(datasets.values(), key=lambda data: data.id), *parents.values(), *unique.values()]


def expand(study: Study) -> list[Task]:
    return tasks_for(grid_runs(study))


def _parent(case: Case, seed: int) -> Run | Adoption | None:
    if case.family.pretrained:
        return Adoption(case.family.pretrained, case.study.model)
    if case.source is None:
        return None
    return Run(
        data=case.source,
        validation=case.source_validation,
        model=case.study.model,
        training=case.study.pretraining,
        config=None,
        trainable=GROUPS,
        samples=case.source.samples - case.source_validation,
        seed=seed,
        parent=None,
        rollout=1,
    )


def _finetunings(case: Case) -> Iterator[Run]:
    study = case.study
    parents = {seed: _parent(case, seed) for seed in study.grid.seeds}
    trainable = CONFIGS | study.configurations
    splits = {
        SPLIT: study.split.model_copy(update={"correction_width": 0, "tune_source": False}),
        TUNED_SPLIT: study.split,
    }
    for config in case.configs:
        sizes = (0,) if config == SPLIT else case.sample_sizes
        for seed, samples, fold in itertools.product(study.grid.seeds, sizes, case.folds):
            yield Run(
                data=case.target,
                validation=case.validation,
                model=study.model,
                training=study.training,
                config=config,
                trainable=trainable.get(config, ()),
                samples=samples,
                seed=seed,
                parent=None if config in WITHOUT_SOURCE else parents[seed],
                rollout=study.evaluation.rollout,
                split=splits.get(config),
                fold=fold,
                labels=case.labels,
            )
