"""The base class and the field types of all settings, and the messages that name a mistake in them."""

import contextlib
import difflib
import enum
import functools
import math
import operator
import re
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from prelowd_hpc.settings.yaml_file import Document, Key, SettingError

T = TypeVar("T")
S = TypeVar("S", bound="Settings")

_DECIMAL_COMMA = "Write decimals with a point, as in 0.001, and thousands with no separator."


class SettingsConflict(ValueError):
    """A mistake that involves these keys, given as dotted names relative to the section that raises it."""

    def __init__(self, message: str, *keys: str | Key) -> None:
        super().__init__(message)
        self.keys: list[Key] = [tuple(key.split(".")) if isinstance(key, str) else key for key in keys]

    def located(self, document: Document, section: Key = ()) -> SettingError:
        """The same message, with the file and line at which the keys were typed."""
        name = _dotted(section)
        place = document.place(*[section + key for key in self.keys])
        return SettingError(place, f"in {name}, {self}" if name else str(self))


def did_you_mean(word: str, valid: Iterable[str]) -> str:
    """A hint for a misspelt word: the closest valid one, if any is close, and the list of all."""
    names = {name.lower(): name for name in valid}
    close = difflib.get_close_matches(word.lower(), names, n=1)
    return (f"Did you mean {names[close[0]]!r}? " if close else "") + f"Valid: {', '.join(names.values())}."


class Hashed(enum.Enum):
    """Marks, in a setting's `Annotated`, that it cannot change a number and so stays out of task ids."""

    NEVER = enum.auto()


class Settings(BaseModel):
    """A section of settings. It is immutable, refuses unknown keys, and takes an empty value for the default."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    short_form: ClassVar[str | None] = None  # the key that a plain value in place of the section stands for

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return {cls.short_form: values} if cls.short_form and not isinstance(values, cls) else values
        for key in (key for key in values if key not in cls.model_fields):
            hint = _DECIMAL_COMMA if key.isdigit() else did_you_mean(key, cls.model_fields)
            raise SettingsConflict(f"unknown key {key!r}.\n{hint}", (key,))
        return {key: value for key, value in values.items() if value is not None}

    def identity(self) -> dict[str, Any]:
        """The settings of this section that can change a number, by name."""
        fields = type(self).model_fields
        return {name: getattr(self, name) for name, field in fields.items() if Hashed.NEVER not in field.metadata}


class AtPath(Settings):
    """A section that may be written as just its path."""

    short_form: ClassVar[str | None] = "path"


def one_of(*names: str) -> BeforeValidator:
    """A validator that accepts these words in any letter case, with _ or -, and returns them as spelt here."""

    def match(value: Any) -> str:
        for name in names:
            if str(value).strip().lower().replace("_", "-") == name.lower().replace("_", "-"):
                return name
        raise ValueError(did_you_mean(str(value), names))

    return BeforeValidator(match)


def _number(value: Any) -> Any:
    """Refuse a decimal comma with a hint, and leave the conversion to pydantic."""
    if isinstance(value, str) and re.fullmatch(r"\s*[-+]?\d+(,\d+)+\s*", value):
        raise ValueError(_DECIMAL_COMMA)
    return value


def _whole(value: Any) -> Any:
    """Also accept a whole number that is written like `1e4`."""
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d*)?[eE]\+?\d{1,2}", value):
        return float(value)
    return _number(value)


def as_typed(value: Any) -> Any:
    """Convert the texts that spell a number or a truth value, in a plugin's options, for which there is no schema."""
    if isinstance(value, dict):
        return {key: as_typed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_typed(item) for item in value]
    if not isinstance(_number(value), str):
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    for kind in (int, float):
        with contextlib.suppress(ValueError, OverflowError):
            if math.isfinite(kind(value)):
                return kind(value)
    return value


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def filled_list(value: Any) -> Any:
    """A list of at least one value, from a list or a single value."""
    items = as_list(value)
    if not items:
        raise ValueError("Give at least one value.")
    # In brackets YAML reads 0,001 as two items.
    if any(isinstance(item, str) and re.fullmatch(r"0\d+", item) for item in items[1:]):
        raise ValueError(_DECIMAL_COMMA)
    return items


Real = Annotated[float, BeforeValidator(_number)]
Positive = Annotated[Real, Field(gt=0)]
Whole = Annotated[int, Field(ge=0, le=10**9), BeforeValidator(_whole)]
Count = Annotated[int, Field(ge=1, le=10**9), BeforeValidator(_whole)]
Options = Annotated[dict[str, Any], AfterValidator(as_typed)]
# One value or several, in any order and with repeats.
SetOf = Annotated[tuple[T, ...], BeforeValidator(filled_list), AfterValidator(lambda items: tuple(sorted(set(items))))]


def inherit(values: Any, section: str, base: str) -> Any:
    """Return `values` with the keys of the section `base` as the defaults of `section`."""
    if not isinstance(values, dict):
        return values
    parent, own = values.get(base) or {}, values.get(section) or {}
    if isinstance(parent, Settings):
        parent = parent.model_dump()
    if isinstance(parent, dict) and isinstance(own, dict):
        return values | {section: parent | {key: value for key, value in own.items() if value is not None}}
    return values


def _dotted(key: Key) -> str:
    return ".".join(part for part in key if isinstance(part, str))


def validate(schema: type[S], document: Document, section: Key = ()) -> S:
    """Build the settings `schema` from a document or one `section` of it.

    Raises:
        SettingError: For the first mistake, with where it was typed.
    """
    try:
        return schema.model_validate(functools.reduce(operator.getitem, section, document.values))
    except ValidationError as errors:
        error = errors.errors()[0]
    key, cause = (*section, *error["loc"]), error.get("ctx", {}).get("error")
    name = _dotted(key)
    if isinstance(cause, SettingsConflict):
        raise cause.located(document, key)
    if error["type"] == "missing":
        raise SettingError(document.place(key), f"{name} is missing. Add it; `prelowd init paper` writes an example.")
    raise SettingError(document.place(key), f"{name} is {str(error['input'])[:80]!r}.\n{advice(error)}")


def advice(error: ErrorDetails) -> str:
    """Word one of pydantic's errors as what the user should type."""
    if error["type"] in ("model_type", "dict_type"):
        return "It is a section: give it keys, as in {key: value}."
    return str(error.get("ctx", {}).get("error") or error["msg"].replace("Input should", "It should") + ".")
