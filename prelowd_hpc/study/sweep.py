"""`sweep`: settings as further axes of the grid."""

from typing import Any

from pydantic import ValidationError

from prelowd_hpc.study.sections import Model, Source, Splitting, Training
from prelowd_hpc.study.settings import Conflict, Settings, advice, filled_list, nearest

_SECTIONS: dict[str, type[Settings]] = {
    "model": Model,
    "training": Training,
    "pretraining": Training,
    "source": Source,
    "split": Splitting,
}


def typed_sweep(values: Any) -> dict[str, tuple[Any, ...]]:
    """From `model.width: [...]` or `model: {width: [...]}` to sorted keys with sorted values of the settings' types."""
    if not isinstance(values, dict):
        raise ValueError("It is a section: give it keys, as in {model.width: [32, 64]}.")
    # Compiling changes no task's identity, so its two values would be one run.
    valid = [f"{name}.{key}" for name, section in _SECTIONS.items() for key in section.model_fields if key != "compile"]
    sweep = {}
    for first, given in values.items():
        entries = (
            {(first, key): inner for key, inner in given.items()} if isinstance(given, dict) else {(first,): given}
        )
        for place, listed in entries.items():
            if (key := ".".join(place)) not in valid:
                raise Conflict(f"{key!r} cannot be swept.\n{nearest(key, valid)}", place)
            if listed is not None:
                sweep[key] = _typed(key, listed, place)
    return dict(sorted(sweep.items()))


def _typed(key: str, listed: Any, place: tuple[str, ...]) -> tuple[Any, ...]:
    section, _, name = key.partition(".")
    try:
        typed = {getattr(_SECTIONS[section].model_validate({name: value}), name) for value in filled_list(listed)}
    except ValidationError as errors:
        error = errors.errors()[0]
        raise Conflict(f"{key} has the value {str(error['input'])[:80]!r}.\n{advice(error)}", place) from None
    except ValueError as error:
        raise Conflict(f"{key} is {str(listed)[:80]!r}.\n{error}", place) from None
    if None in typed:
        raise Conflict(f"{key} has an empty value.\nRemove it.", place)
    return tuple(sorted(typed))
