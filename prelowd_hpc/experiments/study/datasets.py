"""An entry of a study's `datasets`: an equation with its coefficients, the user's files, or some of each."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, model_validator

from prelowd_hpc.experiments.study.files import Boundaries, Files, Names, Parameters, SavedModel, Span, Start, Vectors
from prelowd_hpc.plugins.code import Code
from prelowd_hpc.plugins.equation import COEFFICIENT, Equation, EquationTraits
from prelowd_hpc.settings.validation import Count, Real, SetOf, Settings, SettingsConflict, Whole, as_list, did_you_mean

LEAVE_ONE_OUT: Literal["leave-one-out"] = "leave-one-out"
ROLES = ("source", "target", "validation", "test")  # the keys that may name data files


def is_count_or_rule(held_out: Any) -> bool:
    """Whether a dataset's `validation` or `test` is something other than files."""
    return bool(re.fullmatch(r"[-+]?[\d.,]+%?|leave.one.out", str(held_out).strip().lower()))


def _test(value: Any, or_else: str = " or a file") -> Any:
    if not is_count_or_rule(value):
        return Files.model_validate(value)
    try:
        return TypeAdapter(Count).validate_python(value)
    except ValueError:
        raise ValueError(f"Give a number of trajectories{or_else}.") from None


def _validation(value: Any) -> Any:
    is_rule = is_count_or_rule(value) and "one" in str(value).lower()
    return LEAVE_ONE_OUT if is_rule else _test(value, f", a file, or {LEAVE_ONE_OUT}")


def equation_name(word: str) -> str:
    """Normalise an equation's name as typed: "Allen Cahn" and "allen_cahn" become "allen-cahn"."""
    return re.sub("[ _]", "-", word.strip().lower())


class TermSource(Settings):
    """An entry of `rates`: the 1D data on which some terms of the equation are learned.

    It names files or an equation. If it names neither, the dataset's own equation is used.
    """

    short_form = "source"

    source: Files | None = None
    pde: Annotated[str, AfterValidator(equation_name)] | None = None
    coefficient: Real | None = None
    parameters: Parameters | None = None
    axes: SetOf[Whole] | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> "TermSource":
        if self.source and (self.pde or self.parameters or self.coefficient is not None):
            raise SettingsConflict("a rate is learned on files or on an equation.\nRemove one.", "source")
        return self


class DatasetConfig(Settings):
    """An entry of a study's `datasets`. A source or a target that names no files is generated from `pde`."""

    name: Annotated[str, Field(min_length=1)] | None = None
    pde: Annotated[str, AfterValidator(equation_name)] | None = None
    coefficients: SetOf[Real] | None = None
    solver: Code | None = None
    linear: bool = False
    source: Files | None = None
    target: Files | None = None
    start: Start | None = None
    pretrained: SavedModel | None = None
    validation: Annotated[int | Literal["leave-one-out"] | Files, BeforeValidator(_validation)] | None = None
    sample_sizes: SetOf[Whole] | None = None
    test: Annotated[int | Files, BeforeValidator(lambda value: _test(value))] | None = None
    channels: Names | None = None
    vectors: Vectors | None = None
    boundaries: Boundaries | None = None
    parameters: Parameters | None = None
    static: Names | None = None
    rates: Annotated[tuple[TermSource, ...], BeforeValidator(as_list)] | None = None
    isotropic: bool = False

    def with_only(self, lines: TermSource) -> "DatasetConfig":
        """A copy of the dataset whose only source is this entry of `rates`."""
        changes: dict[str, Any] = {"rates": None, "pretrained": None, "source": lines.source}
        if lines.pde not in (None, self.pde):
            changes |= {"pde": lines.pde, "solver": None, "coefficients": None, "parameters": None}
        if lines.parameters:
            changes["parameters"] = (changes.get("parameters", self.parameters) or {}) | lines.parameters
        if lines.coefficient is not None:
            changes["coefficients"] = (lines.coefficient,)
        return self.model_copy(update=changes)

    @property
    def equation(self) -> Equation | None:
        return Equation.find(self.pde, self.solver) if self.pde else None

    @property
    def traits(self) -> EquationTraits:
        """What the equation's file states in its `PRELOWD`, or the defaults if the dataset has no equation."""
        return equation.traits if (equation := self.equation) else EquationTraits()

    @property
    def files(self) -> dict[str, Files]:
        """The files that the dataset names, by their role, such as "source" or "target"."""
        return {role: files for role in ROLES if isinstance(files := getattr(self, role), Files)}

    @property
    def only_forecasts(self) -> bool:
        """Whether it has a start but no target. Its models are then scored on what the source holds out."""
        return bool(self.start and self.source and not (self.target or self.pde or self.rates))

    @property
    def scored_on(self) -> Files | None:
        """The files on which models are scored: the target's, or the source's if the dataset `only_forecasts`."""
        return self.source if self.only_forecasts else self.target

    @property
    def has_files(self) -> bool:
        return bool(self.files or self.start) or any(lines.source for lines in self.rates or ())

    @property
    def varying(self) -> tuple[str, ...]:
        """The names of the parameters whose value differs from trajectory to trajectory."""
        return tuple(name for name, value in (self.parameters or {}).items() if not isinstance(value, float))

    @model_validator(mode="after")
    def _complete(self) -> "DatasetConfig":
        if not (self.pde or self.scored_on):
            raise SettingsConflict(
                "there is neither pde nor target.\nName an equation, the files to fine-tune on, or a source and a "
                "start to forecast from.",
                (),
            )
        if (self.coefficients or self.solver) and not self.pde:
            raise SettingsConflict(_TOGETHER, ())
        if self.source and self.pretrained:
            raise SettingsConflict(
                "pretrained takes the place of pretraining on source.\nRemove one.", "pretrained", "source"
            )
        for key in ("validation", "test"):
            if getattr(self, key) and not self.target:
                raise SettingsConflict(f"{key} here is for target files.\nFor generated data set data.{key}.", key)
        if self.target and len(self.coefficients or ()) > 1:
            raise SettingsConflict("target files have one coefficient.\nGive each its own entry.", "coefficients")
        if self.pde:
            self._check_name(self.pde)
        elif any(value is not None for value in (self.parameters or {}).values()):
            raise SettingsConflict(
                "parameters has values, but no pde to solve with them.\nFor files list just their names, as in [nu].",
                "parameters",
            )
        if (equation := self.equation) and equation.code.code:  # a solver's text is read after the first look
            self._check_parameters(equation)
        for alone in (self.with_only(lines) for lines in self.rates or () if not lines.source):
            if not alone.pde:
                raise SettingsConflict("a rate has neither source nor pde.\nName the lines to learn it on.", "rates")
            alone._check_name(alone.pde)
            if (equation := alone.equation) and equation.code.code:
                alone._check_parameters(equation)
        return self

    def _check_name(self, pde: str) -> None:
        if not self.solver and pde not in Equation.built_in():
            hint = did_you_mean(pde, Equation.built_in())
            raise SettingsConflict(f"pde is {pde!r}.\n{hint} Your own equation needs a `solver`.", "pde")
        if not re.fullmatch(r"[a-z][a-z0-9-]{0,39}", pde):
            raise SettingsConflict(f"pde is {pde!r}.\nGive your equation a name of letters, digits and hyphens.", "pde")

    def _check_parameters(self, equation: Equation) -> None:
        given, known = self.parameters or {}, {COEFFICIENT, *equation.traits.parameters}
        for name, value in given.items():
            if name not in known and equation.module:
                raise SettingsConflict(
                    f"{self.pde} has no parameter {name!r}.\n{did_you_mean(name, sorted(known))}", "parameters"
                )
            if value is None:
                raise SettingsConflict(
                    f"{name} has no value.\nGive a number, or a range as in [0.001, 0.01].", "parameters"
                )
        if self.coefficients and COEFFICIENT in given:
            raise SettingsConflict("coefficients and parameters both set the coefficient.\nRemove one.", "coefficients")
        if not (self.coefficients or given or COEFFICIENT in equation.traits.parameters):
            raise SettingsConflict(_TOGETHER, ())
        for value in self.coefficients or ():
            equation.check_coefficient(value, "coefficients")
        for name, one in given.items() if not equation.traits.signed else ():
            low = one.low if isinstance(one, Span) else one or 0
            if low < 0 or (low == 0 and name == COEFFICIENT):
                raise SettingsConflict(f"{name} of {self.pde} is {low:g}.\nUse a number above 0.", "parameters")


_TOGETHER = "pde and coefficients go together, as in {pde: diffusion, coefficients: 0.004}."


def merged(datasets: tuple[DatasetConfig, ...]) -> tuple[DatasetConfig, ...]:
    """Sort the datasets into a fixed order, and join those that differ only in their coefficients."""
    groups: dict[str, DatasetConfig] = {}
    for dataset in datasets:
        key = dataset.model_dump_json(exclude={"coefficients"} if dataset.coefficients and not dataset.target else None)
        values = {*(groups.get(key, dataset).coefficients or ()), *(dataset.coefficients or ())}
        groups[key] = dataset.model_copy(update={"coefficients": tuple(sorted(values)) or None})
    return tuple(sorted(groups.values(), key=lambda dataset: (dataset.traits.rank, dataset.model_dump_json())))
