"""How a study names data files and saved models, and spells their channels, boundaries and parameters."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, model_validator

from prelowd_hpc.numerics.data_info import DataInfo
from prelowd_hpc.numerics.domain import BOUNDARIES, Domain, checked_letters
from prelowd_hpc.settings.validation import AtPath, Count, Positive, Real, Settings, as_list, filled_list, one_of


def _names(value: Any) -> Any:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else as_list(value)


def _distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(names)) < len(names) or not all(names):
        raise ValueError("Give each a name of its own.")
    return names


def _vectors(value: Any) -> Any:
    """One vector needs no brackets of its own."""
    return [value] if value and all(isinstance(item, str) for item in as_list(value)) else value


Names = Annotated[tuple[str, ...], BeforeValidator(_names), AfterValidator(_distinct)]
Vectors = Annotated[tuple[Names, ...], BeforeValidator(_vectors)]
Ends = tuple[Real, Real]


def _ends(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _ends(item) for name, item in value.items()}
    try:
        return TypeAdapter(Ends).validate_python(value if isinstance(value, list | tuple) else (value, value))
    except ValueError:
        raise ValueError("Give one number, or the two ends' as in [0, 1], or either for each channel.") from None


class Fixed(Settings):
    """A Dirichlet boundary in a study, with its values at the two ends: for all fields, or by field."""

    fixed: Annotated[Ends | dict[str, Ends], BeforeValidator(_ends)]


def _boundary(value: Any) -> str | Fixed:
    if isinstance(value, dict | Fixed):
        return Fixed.model_validate(value)
    word: str = one_of(*BOUNDARIES).func(value)  # type: ignore[call-arg]
    return word


Boundaries = Annotated[tuple[Annotated[str | Fixed, BeforeValidator(_boundary)], ...], BeforeValidator(filled_list)]


class Span(Settings):
    """The range from which each trajectory draws a parameter, uniformly or with `log` log-uniformly."""

    low: Real
    high: Real
    log: bool = False

    @model_validator(mode="after")
    def _ordered(self) -> "Span":
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("Give the lower end first, and with `log` keep it above 0.")
        return self


def _parameter(value: Any) -> float | Span | None:
    if isinstance(value, list | tuple):
        if len(value) != 2:
            raise ValueError("Give one number, or a range as in [0.001, 0.01].")
        value = dict(zip(("low", "high"), filled_list(value), strict=True))
    return Span.model_validate(value) if isinstance(value, dict | Span) else _NUMBER.validate_python(value)


def _parameters(value: Any) -> Any:
    """Bare names are those of parameters that files hold."""
    return value if isinstance(value, dict) else dict.fromkeys(map(str, _names(value)))


_NUMBER: TypeAdapter[float | None] = TypeAdapter(Real | None, config={"allow_inf_nan": False, "defer_build": True})
Parameters = Annotated[
    dict[str, Annotated[float | Span | None, BeforeValidator(_parameter)]], BeforeValidator(_parameters)
]


def _span(text: Any) -> str:
    if not (found := re.fullmatch(r"(?:(-?\d*):)?(-?\d*)", str(text).replace(" ", ""))):
        raise ValueError("Give START:STOP as in Python, such as 10: or :50.")
    return f"{found[1] or ''}:{found[2]}"


# The keys that say how values are read, each with an option of the same name.
READING = (
    *("fields", "axes", "space_stride", "time_stride", "snapshots", "offset"),
    *("drop_end_point", "uneven_times", "file_per_snapshot"),
)


class Content(Settings):
    """The SHA-256 and the shape, (trajectories, snapshots, channels, *grid), of files when the study was read."""

    sha256: str  # of the shape and the float32 values
    shape: tuple[Count, ...]  # (trajectories, snapshots, channels, *grid)


class Supplied(Settings):
    """What files say of their own channels and grid, and what was decided in reading them."""

    channels: tuple[str, ...] = ()
    vectors: tuple[tuple[int, ...], ...] = ()  # by the places of their components
    static: tuple[str, ...] = ()  # these two are the channels that have no time, and no grid
    parameters: tuple[str, ...] = ()
    boundaries: tuple[str, ...] = ()  # for each axis, perhaps "unknown"
    fixed_values: tuple[tuple[int, int, float, float], ...] = ()  # as in `Domain`, with channels by their places
    info: DataInfo = DataInfo()
    decisions: tuple[str, ...] = ()  # these two are sentences
    warnings: tuple[str, ...] = ()


class Wanted(Settings):
    """What a study asks of its files. It is the `like` of `Trajectories.of`.

    Attributes:
        domain: Their channels by their own names, in the order that is wanted, with the study's vectors and inputs.
        states_boundaries: Whether the domain's boundaries hold. Otherwise they only settle what the data leaves open.
        units: The units to convert each channel to.
    """

    domain: Domain
    states_boundaries: bool = False
    units: tuple[str | None, ...] = ()

    @property
    def data_info(self) -> DataInfo:
        return DataInfo(field_units=self.units)


class Files(AtPath):
    """The user's data files, and how to read them. The keys from `inputs` on are filled in when a study is loaded."""

    path: Annotated[tuple[str, ...], BeforeValidator(as_list), Field(min_length=1)]
    fields: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    axes: Annotated[str, AfterValidator(checked_letters)] | None = None
    space_stride: Count = 1
    time_stride: Count = 1
    snapshots: Annotated[str, BeforeValidator(_span)] | None = None  # before the stride
    offset: Annotated[tuple[Real, ...], BeforeValidator(as_list)] = ()
    drop_end_point: bool = False
    uneven_times: bool = False
    file_per_snapshot: bool = False
    channels: Names | None = None  # these two for a source that differs from its target
    boundaries: Boundaries | None = None
    spacing: Annotated[tuple[Positive, ...], BeforeValidator(filled_list)] | None = None  # these two before strides
    dt: Positive | None = None
    inputs: tuple[str, ...] = ()  # arrays that become further channels, where the files have them
    names: tuple[str, ...] = ()  # of the channels, to find among several arrays those that are meant
    counts: tuple[Count, ...] = ()  # of channels that the dataset's names allow, to settle an array's axes
    wanted: Wanted | None = None
    windows: Count | None = None  # into how many spans of time a single trajectory is cut
    as_stored: bool | None = None  # whether coordinates are ignored, and the values are taken in their stored order
    content: Content | None = None
    supplied: Supplied | None = None

    @property
    def are_there(self) -> bool:
        return all(Path(path).exists() for path in self.path)

    @property
    def reading(self) -> "Files":
        """A copy without the keys that cannot change the values read. It identifies the data in caches."""
        return self.model_copy(update=dict.fromkeys(("channels", "boundaries", "content", "supplied")))

    @property
    def known(self) -> Content:
        """`content`, which is always set once the study has been loaded."""
        assert self.content, "load_study describes every file"
        return self.content

    @property
    def own(self) -> Supplied:
        """`supplied`, or an empty one if it was not recorded."""
        return self.supplied or Supplied()


class Start(Files):
    """Where each run of a dataset forecasts from. `dt` is the forecast's time step, as in `pl.rollout`."""

    steps: Count | None = None  # by default `evaluation.rollout`
    sha256: str = ""  # of the files' bytes

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of `pl.rollout` that are set."""
        stated = self.model_dump(mode="json", include={*READING, "boundaries", "spacing", "dt"})
        return {key: value for key, value in stated.items() if value}


class SavedModel(AtPath):
    """A dataset's `pretrained` model: its path, and what its file held when the study was read."""

    path: str
    sha256: str = ""
    dims: Count | None = None  # these two if the file's header states them
    channels: Count | None = None
    domain: Domain | None = None  # if it has names or boundaries of its own
    info: DataInfo | None = None  # these two of the data that it was fitted to, if it knows them
    grid: tuple[Count, ...] | None = None
