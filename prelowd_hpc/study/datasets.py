"""An entry of a study's `datasets`: an equation with its coefficients, the user's files, or some of each."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, model_validator

from prelowd_hpc.study.equations import EQUATIONS, Equation
from prelowd_hpc.study.settings import Conflict, Count, Real, SetOf, Settings, as_list, nearest

LEAVE_ONE_OUT: Literal["leave-one-out"] = "leave-one-out"


def _axes(text: str) -> str:
    letters = re.sub(r"[\s,]", "", text.lower())
    if not re.fullmatch("[ntcxyz]+", letters) or len(set(letters)) < len(letters) or not set(letters) & set("xyz"):
        raise ValueError(
            "Give one letter per axis, as in ntxyc: n for trajectories, t for time, c for channels, x, y, z for space."
        )
    return letters


class _AtPath(Settings):
    """A section that may be written as just its path."""

    short_form: ClassVar[str | None] = "path"


class Content(Settings):
    """What files held when the study was read."""

    sha256: str  # of the shape and the float32 values
    shape: tuple[Count, ...]  # (trajectories, snapshots, channels, *grid)


class Files(_AtPath):
    """Outside data, and how to read it."""

    path: Annotated[tuple[str, ...], BeforeValidator(as_list), Field(min_length=1)]
    fields: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    axes: Annotated[str, AfterValidator(_axes)] | None = None
    space_stride: Count = 1
    time_stride: Count = 1
    content: Content | None = None

    @property
    def known(self) -> Content:
        assert self.content, "load_study describes every file"
        return self.content


class Solver(_AtPath):
    """The user's module with `solve`. Its text travels in the study, so queued jobs and other nodes need no file."""

    path: str
    code: str = ""


class SavedModel(_AtPath):
    path: str
    sha256: str = ""
    dims: Count | None = None  # these two if the file's header states them
    channels: Count | None = None


def is_count_or_rule(validation: Any) -> bool:
    """Whether a dataset's `validation` is something other than files."""
    return bool(re.fullmatch(r"[-+]?[\d.,]+%?|leave.one.out", str(validation).strip().lower()))


def _validation(value: Any) -> Any:
    if not is_count_or_rule(value):
        return Files.model_validate(value)
    try:
        return LEAVE_ONE_OUT if "one" in str(value).lower() else TypeAdapter(Count).validate_python(value)
    except ValueError:
        raise ValueError(f"Give a number of trajectories, a file, or {LEAVE_ONE_OUT}.") from None


class Family(Settings):
    """A side that names no files is generated from `pde`."""

    name: Annotated[str, Field(min_length=1)] | None = None
    pde: Annotated[str, AfterValidator(lambda word: re.sub("[ _]", "-", word.strip().lower()))] | None = None
    coefficients: SetOf[Real] | None = None
    solver: Solver | None = None
    linear: bool = False
    source: Files | None = None
    target: Files | None = None
    pretrained: SavedModel | None = None
    validation: Annotated[int | Literal["leave-one-out"] | Files, BeforeValidator(_validation)] | None = None
    sample_sizes: SetOf[Count] | None = None

    @property
    def equation(self) -> Equation:
        """A built-in equation's facts, or what the user says of their own equation or data."""
        return EQUATIONS.get(self.pde or "") or Equation("", stepped=True, signed=True, linear=self.linear)

    @property
    def has_source(self) -> bool:
        return bool(self.pde or self.source or self.pretrained)

    @model_validator(mode="after")
    def _complete(self) -> "Family":
        if not (self.pde or self.target):
            raise Conflict("there is neither pde nor target.\nName an equation, or the files to fine-tune on.", ())
        if bool(self.pde) != bool(self.coefficients) or (self.solver and not self.pde):
            raise Conflict("pde and coefficients go together, as in {pde: diffusion, coefficients: 0.004}.", ())
        if self.source and self.pretrained:
            raise Conflict("pretrained takes the place of pretraining on source.\nRemove one.", "pretrained", "source")
        if self.validation and not self.target:
            raise Conflict(
                "validation here is for target files.\nFor generated data set data.validation.", "validation"
            )
        if self.target and len(self.coefficients or ()) > 1:
            raise Conflict("target files have one coefficient.\nGive each its own entry.", "coefficients")
        if self.pde:
            self._check_equation(self.pde)
        return self

    def _check_equation(self, pde: str) -> None:
        if not self.solver and pde not in EQUATIONS:
            raise Conflict(f"pde is {pde!r}.\n{nearest(pde, EQUATIONS)} Your own equation needs a `solver`.", "pde")
        if self.solver and (pde in EQUATIONS or not re.fullmatch(r"[a-z][a-z0-9-]{0,39}", pde)):
            raise Conflict(f"pde is {pde!r}.\nGive your equation a new name, of letters, digits and hyphens.", "pde")
        for value in self.coefficients or ():
            self.equation.check_coefficient(pde, value, "coefficients")


def merged(families: tuple[Family, ...]) -> tuple[Family, ...]:
    """The entries in a fixed order, those that differ only in coefficients made one."""
    groups: dict[Family, set[float]] = {}
    for family in families:
        key = family if family.target else family.model_copy(update={"coefficients": None})
        groups.setdefault(key, set()).update(family.coefficients or ())
    whole = [key.model_copy(update={"coefficients": tuple(sorted(values)) or None}) for key, values in groups.items()]
    rank = {pde: position for position, pde in enumerate(EQUATIONS)}
    return tuple(sorted(whole, key=lambda family: (rank.get(family.pde or "", len(rank)), family.model_dump_json())))
