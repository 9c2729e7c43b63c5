"""A study cut into cases: each is one dataset at one point of the sweep."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from prelowd_hpc.study.configs import WITHOUT_SOURCE
from prelowd_hpc.study.datasets import LEAVE_ONE_OUT, Family, Files
from prelowd_hpc.study.schema import Study
from prelowd_hpc.study.sections import Source, Target
from prelowd_hpc.study.tasks import Data, Generation, Import


@dataclass(frozen=True, eq=False)
class Case:
    study: Study  # with the swept values in place
    swept: dict[str, Any]
    family: Family
    coefficient: float | None

    @property
    def name(self) -> str:
        family = self.family
        if family.target:
            return family.name or Path(family.target.path[0]).stem
        if family.name and len(family.coefficients or ()) == 1:
            return family.name
        return f"{family.name or family.pde}-{self.coefficient:g}"

    @cached_property
    def labels(self) -> dict[str, Any]:
        return {"pde": self.family.pde, "coefficient": self.coefficient, "dataset": self.name, **self.swept}

    @property
    def obstacle(self) -> str | None:
        """Why no weights can be moved to the target."""
        if self.study.model.kind == "fno":
            return "model.kind is fno, whose weights cannot move between dimensions"
        return None if self.family.has_source else f"a dataset has no source, as with {self.name!r}"

    @property
    def configs(self) -> list[str]:
        return [name for name in self.study.grid.configs if name in WITHOUT_SOURCE or not self.obstacle]

    @property
    def sample_sizes(self) -> tuple[int, ...]:
        return self.family.sample_sizes or self.study.grid.sample_sizes

    @cached_property
    def target(self) -> Data:
        if self.family.target is None:
            return self._generated(self.study.target, self.coefficient, self.study.data.samples)
        apart = [self.family.validation] if isinstance(self.family.validation, Files) else []
        return Import(*apart, self.family.target)

    @property
    def validation(self) -> int:
        """The target's trajectories that a run holds out."""
        given = self.family.validation or self.study.data.validation
        return given.known.shape[0] if isinstance(given, Files) else given if isinstance(given, int) else 1

    @property
    def folds(self) -> range | list[None]:
        return range(self.target.samples) if self.family.validation == LEAVE_ONE_OUT else [None]

    @property
    def transfers(self) -> bool:
        return not set(self.configs) <= set(WITHOUT_SOURCE)

    @cached_property
    def source(self) -> Data | None:
        """The data to pretrain on, if any is needed."""
        if not self.transfers or self.family.pretrained:
            return None
        if self.family.source:
            return Import(self.family.source)
        side = self.study.source
        coefficient = self.coefficient if side.coefficient is None else side.coefficient
        lines_of = self.target.dims if side.initial == "lines" else None
        return self._generated(side, coefficient, side.samples or self.study.data.samples, lines_of)

    @property
    def source_validation(self) -> int:
        """A pretraining's error is only for the log, so the user's source files give up just a tenth for it."""
        files = self.family.source
        return min(max(files.known.shape[0] // 10, 1), 2000) if files else self.study.data.validation

    def _generated(
        self, side: Source | Target, coefficient: float | None, samples: int, lines_of: int | None = None
    ) -> Generation:
        data, family = self.study.data, self.family
        assert family.pde
        assert coefficient is not None
        return Generation(
            family.pde,
            coefficient,
            side.dims,
            side.resolution,
            samples,
            data.snapshots,
            data.dt,
            solver_dt=data.solver_dt if family.equation.stepped else None,
            seed=data.seed,
            refinement=data.refinement if family.equation.refined else None,
            lines_of=lines_of,
            solver=family.solver.code if family.solver else None,
        )


def cases(study: Study) -> Iterator[Case]:
    for family in study.datasets:
        coefficients: tuple[float | None, ...] = family.coefficients or (None,)
        for coefficient, *values in itertools.product(coefficients, *study.sweep.values()):
            swept = dict(zip(study.sweep, values, strict=True))
            yield Case(_with(study, swept), swept, family, coefficient)


def omissions(study: Study) -> list[str]:
    """What the grid lists and cannot have."""
    cut = [case for case in cases(study) if len(case.configs) < len(study.grid.configs)]
    return list(dict.fromkeys(f"Only {' and '.join(case.configs)} can run where {case.obstacle}." for case in cut))


def _with(study: Study, values: dict[str, Any]) -> Study:
    for key, value in values.items():
        section, _, name = key.partition(".")
        study = study.model_copy(update={section: getattr(study, section).model_copy(update={name: value})})
    return study
