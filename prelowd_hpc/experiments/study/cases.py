"""A study cut into cases: each is one dataset at one point of the sweep, with the plugins that it names."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from prelowd_hpc.experiments.study import domains
from prelowd_hpc.experiments.study.datasets import LEAVE_ONE_OUT, DatasetConfig, TermSource
from prelowd_hpc.experiments.study.files import Files, Span
from prelowd_hpc.experiments.study.schema import Evaluation, Study, with_value
from prelowd_hpc.experiments.study.tasks import DataImport, DataTask, Generation
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.plugins.architecture import SHARED_SETTINGS, Architecture, ModelSpec
from prelowd_hpc.plugins.code import Code
from prelowd_hpc.plugins.equation import COEFFICIENT, Range
from prelowd_hpc.plugins.method import Method, MethodConfig, built_in_configs, custom
from prelowd_hpc.plugins.metric import ALWAYS_SCORED, Metric
from prelowd_hpc.settings.validation import SettingsConflict, did_you_mean
from prelowd_hpc.training.settings import Model


def architectures_of(study: Study) -> dict[str, Architecture]:
    """The study's architectures by kind.

    `model.file` defines the one kind that is not built in, or the kind that the file is named after.
    """
    file, built_in = study.model.file, Architecture.built_in()
    kinds = study.sweep.get("model.kind", (study.model.kind,))
    own = [kind for kind in kinds if kind not in built_in or (file and kind == Path(file.path).stem)]
    for kind in own[1 if file else 0 :]:
        hint = f"{did_you_mean(kind, built_in)} Your own architecture needs model.file, and a study has one."
        raise SettingsConflict(f"model.kind is {kind!r}.\n{hint}", "model.kind", ("sweep", "model.kind"))
    if file and not own and study.model.kind in built_in and study.model.kind != Path(file.path).stem:
        raise SettingsConflict(
            f"model.kind is {study.model.kind}, which is built in, so model.file would not be used.\n"
            "Give your architecture a name of its own, or remove model.file.",
            "model.kind",
            "model.file",
        )
    return {kind: Architecture.find(kind, file if kind in own else None) for kind in kinds}


def model_spec_of(study: Study, model: Model) -> ModelSpec:
    """Resolve `model`, the study's section at one point of the sweep, into an architecture with its options.

    Each swept kind takes only the options that it has.
    """
    every = architectures_of(study)
    architecture, shared = every[model.kind], {key: getattr(model, key) for key in SHARED_SETTINGS}
    wanted = architecture.traits.settings
    for key in shared.keys() - set(wanted):  # sweeping a setting that has no effect must not make further tasks
        if swept := study.sweep.get(f"model.{key}"):
            shared[key] = getattr(study.model, key) if getattr(study.model, key) in swept else swept[0]
    for key in model.options.keys() & set(wanted):
        raise SettingsConflict(f"{model.kind} takes its {key} from model.{key}.\nSet it there.", "model.options")
    given = {
        name: value
        for name, value in model.options.items()
        if architecture.takes(name) or not any(other.takes(name) for other in every.values())
    }
    options = architecture.options(given | {key: shared[key] for key in wanted}, "model.options")
    return ModelSpec(architecture, options, model.scale, model.predicts, shared, model.conserve)


def method_config_of(study: Study, name: str) -> MethodConfig:
    """Look up a configuration such as C1 or R0 by name, with the options that the study gives it."""
    if name in study.configurations:
        return custom(name, study.configurations[name])
    if own := study.methods.get(name):
        method = Method.find(name, own.file)
        return MethodConfig(name, method, method.traits, method.options(own.options, f"methods.{name}.options"))
    if name not in built_in_configs():
        valid = [*built_in_configs(), *study.configurations, *study.methods]
        raise SettingsConflict(f"grid.configs has {name!r}.\n{did_you_mean(name, valid)}", "grid.configs")
    found = built_in_configs()[name]
    section = found.method.traits.section
    return dataclasses.replace(found, options=getattr(study, section).identity() | found.options) if section else found


def metrics_of(evaluation: Evaluation) -> tuple[Metric, ...]:
    """The metrics to score: those that are always needed, and the listed ones, or else all that are built in."""
    listed = [*ALWAYS_SCORED, *(evaluation.metrics or Metric.built_in())]
    found = [Metric.find(Path(one.path).stem, one) if isinstance(one, Code) else Metric.find(one) for one in listed]
    named: dict[str, Metric] = {}
    for metric in found:
        if named.setdefault(metric.name, metric) != metric:
            raise SettingsConflict(f"two metrics are called {metric.name}.\nRename your file.", "evaluation.metrics")
    return tuple(named.values())


@dataclass(frozen=True, eq=False)
class Case:
    """One dataset of a study, at one coefficient and one point of the sweep.

    Attributes:
        whole: The study, before the swept values are put in.
        swept: Those values, by dotted key.
        dataset: The entry of `datasets`.
    """

    whole: Study
    swept: dict[str, Any]
    dataset: DatasetConfig
    coefficient: float | None  # one of the dataset's `coefficients`
    within: "Case | None" = None  # if this is one of that case's `terms`
    axes: tuple[int, ...] | None = None  # that such a term is for

    @cached_property
    def study(self) -> Study:
        """With the swept values in place."""
        return functools.reduce(lambda study, item: with_value(study, *item), self.swept.items(), self.whole)

    @property
    def name(self) -> str:
        """The dataset's name in tables and filters, such as "diffusion-0.004"."""
        dataset = self.dataset
        if files := dataset.start if dataset.only_forecasts else dataset.target:
            return dataset.name or Path(files.path[0]).stem
        if self.coefficient is None or (dataset.name and len(dataset.coefficients or ()) == 1):
            return dataset.name or str(dataset.pde)
        return f"{dataset.name or dataset.pde}-{self.coefficient:g}"

    @cached_property
    def labels(self) -> dict[str, Any]:
        """The columns that identify the case in the tables."""
        return {"pde": self.dataset.pde, "coefficient": self.coefficient, "dataset": self.name, **self.swept}

    @cached_property
    def model(self) -> ModelSpec:
        return model_spec_of(self.whole, self.study.model)

    def obstacle(self, config: MethodConfig) -> str | None:
        """Why this configuration cannot run on the case, as a phrase for the user. None if it can."""
        dataset, method = self.dataset, config.method
        if dataset.only_forecasts and (config.variant.samples or not method.traits.source):
            return f"a dataset has no target, as with {self.name!r}"
        if not method.traits.source:
            return None
        if not (method.pretrains or self.model.architecture.moves):
            return f"model.kind is {self.model.architecture.name}, which has no `transfer` between dimensions"
        has_source = dataset.pde or dataset.source or (dataset.rates if method.pretrains else dataset.pretrained)
        return None if has_source else f"a dataset has no source, as with {self.name!r}"

    @cached_property
    def listed(self) -> list[MethodConfig]:
        """The configurations of `grid.configs`, whether they can run here or not."""
        return [method_config_of(self.study, name) for name in self.study.grid.configs]

    @cached_property
    def configs(self) -> list[MethodConfig]:
        """The listed configurations that can run here."""
        return [config for config in self.listed if not self.obstacle(config)]

    @property
    def uses_architecture(self) -> bool:
        return any(config.method.traits.architecture for config in self.configs)

    @property
    def first_obstacle(self) -> str | None:
        return next(filter(None, map(self.obstacle, self.listed)), None)

    @property
    def needs_source(self) -> bool:
        """Whether the case needs source data of its own.

        It does if a configuration starts from a pretrained network, or if the case is one of another's `terms`.
        """
        needing = [config.method.pretrains for config in self.configs if config.method.traits.source]
        return self.within is not None or not all(needing)

    @cached_property
    def terms(self) -> list["Case"]:
        """The cases on whose 1D data a method with its own `pretrain`, such as equation discovery, is fitted.

        There is one for each entry of the dataset's `rates`, or else one for its source. Without such a method, none.
        """
        if not any(config.method.pretrains for config in self.configs):
            return []
        terms = []
        for lines in self.dataset.rates or [TermSource(source=self.dataset.source)]:
            is_ours = lines.coefficient is None and lines.pde in (None, self.dataset.pde)
            coefficient = self.coefficient if is_ours else lines.coefficient
            terms.append(Case(self.whole, self.swept, self.dataset.with_only(lines), coefficient, self, lines.axes))
        return terms

    @property
    def sample_sizes(self) -> tuple[int, ...]:
        return self.dataset.sample_sizes or self.study.grid.sample_sizes

    @cached_property
    def domain(self) -> Domain:
        """The target's grid, boundary conditions and channels."""
        if self.within:
            return self.within.domain
        files, side = self.dataset.scored_on, self.study.target
        return domains.target_domain(self.dataset, files.known.shape[3:] if files else (side.resolution,) * side.dims)

    @cached_property
    def target(self) -> DataTask:
        """The task that makes the target's data. A validation file's trajectories come first in it."""
        if self.within:
            return self.within.target
        if (files := self.dataset.scored_on) is None:
            return self._generated(self.domain, self.coefficient, self.study.data.samples)
        apart = [self.dataset.validation] if isinstance(self.dataset.validation, Files) else []
        return DataImport(*apart, files)

    @property
    def validation(self) -> int:
        """The number of the target's trajectories that a run holds out for validation."""
        if self.dataset.only_forecasts:
            return self.source_validation
        given = self.dataset.validation or self.study.data.validation
        return given.known.shape[0] if isinstance(given, Files) else given if isinstance(given, int) else 1

    @cached_property
    def test(self) -> tuple[DataTask, range] | None:
        """The test set's dataset and the indices of its trajectories, or None if there is no test set.

        A generated one is a dataset of its own, so that asking for it later trains nothing again.
        """
        given, target = self.dataset.test or self.study.data.test, self.target
        if self.dataset.only_forecasts:
            return None
        if isinstance(given, Files):
            return DataImport(given), range(given.known.shape[0])
        if given and isinstance(target, Generation):
            return dataclasses.replace(target, samples=given, for_test=True), range(given)
        return (target, range(target.samples - given, target.samples)) if given else None

    @property
    def reserved(self) -> int:
        """How many trajectories at the end of the target are the test set."""
        return len(self.test[1]) if self.test and self.test[0] is self.target else 0

    @property
    def folds(self) -> range | list[None]:
        """The index of each fold's validation trajectory under leave-one-out, and otherwise [None]."""
        return range(self.target.samples - self.reserved) if self.dataset.validation == LEAVE_ONE_OUT else [None]

    @cached_property
    def source_domain(self) -> Domain | None:
        """The source's grid, boundaries and channels.

        None without a source, or if a saved model does not state them.
        """
        dataset, side, target = self.dataset, self.study.source, self.domain
        if not self.needs_source:
            return None
        if dataset.only_forecasts:
            return target
        if self.axes and self.axes[0] < target.dims:
            target = target.turned(self.axes[0])
        if saved := dataset.pretrained:
            plain = Domain.plain(saved.dims, saved.channels) if saved.dims and saved.channels else None
            return domains.saved_domain(known, target) if (known := saved.domain or plain) else None
        if dataset.source:
            return domains.source_domain(dataset.source, target, dataset.target.supplied if dataset.target else None)
        names = target.channels if side.components == "all" else target.along(side.dims)
        names = tuple(name for name in names if name not in target.parameters or name in dataset.varying)
        return target.reduced(side.dims, names, (side.resolution,) * side.dims)

    @cached_property
    def source(self) -> DataTask | None:
        """The data to pretrain on, if any is needed."""
        if self.dataset.pretrained or self.source_domain is None:
            return None
        if self.dataset.source:
            return DataImport(self.dataset.source)
        side = self.study.source
        coefficient = self.coefficient if side.coefficient is None else side.coefficient
        lines_of = self.target.dims if side.initial == "lines" else None
        return self._generated(self.source_domain, coefficient, side.samples or self.study.data.samples, lines_of)

    @property
    def source_validation(self) -> int:
        """The number of source trajectories that a pretraining holds out.

        Its error is only for the log, so the user's files give up just a tenth.
        """
        files = self.dataset.source
        return min(max(files.known.shape[0] // 10, 1), 2000) if files else self.study.data.validation

    def _generated(
        self, domain: Domain, coefficient: float | None, samples: int, lines_of: int | None = None
    ) -> Generation:
        data, equation = self.study.data, self.dataset.equation
        assert equation
        parameters: dict[str, float | Range] = dict(equation.traits.parameters)
        for name, value in (self.dataset.parameters or {}).items():
            assert value is not None
            parameters[name] = Range(value.low, value.high, value.log) if isinstance(value, Span) else value
        if isinstance(fixed := parameters.get(COEFFICIENT), float):
            del parameters[COEFFICIENT]
            coefficient = fixed if coefficient is None else coefficient
        return Generation(
            equation,
            coefficient,
            domain,
            samples,
            data.snapshots,
            data.dt,
            solver_dt=data.solver_dt if equation.traits.stepped else None,
            seed=data.seed,
            refinement=data.refinement if equation.traits.refined else None,
            lines_of=lines_of,
            parameters=parameters,
        )


def cases_of(study: Study) -> Iterator[Case]:
    """Yield a case for each dataset, coefficient and point of the sweep."""
    for dataset in study.datasets:
        coefficients: tuple[float | None, ...] = dataset.coefficients or (None,)
        for coefficient, *values in itertools.product(coefficients, *study.sweep.values()):
            yield Case(study, dict(zip(study.sweep, values, strict=True)), dataset, coefficient)
