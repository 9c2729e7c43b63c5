"""Which variable of a Dataset is which channel of a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from prelowd_hpc.errors import InputError
from prelowd_hpc.numerics.domain import Domain, default_names

FieldMapping = Mapping[str, str] | Literal["order"]

_NEXT_COMPONENT = dict(zip("uvxyUVXY012", "vwyzVWYZ123", strict=True))


@dataclass(frozen=True)
class Match:
    """The channels of some data, in a model's order and by its names.

    Attributes:
        variables: The data's name for each channel.
        vectors: With the components that they gain in more dimensions.
        notes: Sentences on what had to be decided.
    """

    variables: dict[str, str]
    vectors: tuple[tuple[str, ...], ...]
    notes: tuple[str, ...] = ()


def match_fields(data: Domain, model: Domain, mapping: FieldMapping | None, where: str) -> Match:
    """Match by name. Order decides only if the data has no names, or if it is asked for.

    Args:
        data: The data's own names, vectors and inputs.
        model: The model's.
        mapping: The data's name for some of the model's fields, or "order" if the data has them in the model's order.
        where: The data, for messages.

    Raises:
        InputError: If a field is missing, or if names differ and it cannot be known which is which.
    """
    inputs = {*data.static, *data.parameters, *model.static, *model.parameters}
    fields = tuple(name for name in data.channels if name not in inputs)
    by_order = mapping == "order" or (not mapping and fields == default_names(len(fields)) and len(fields) > 1)
    # Data of fewer dimensions may lack the components across it.
    optional = set(model.channels) - set(model.along(data.dims)) if data.dims < model.dims else set()
    if by_order and not (set(fields) == set(model.predicted) and data.dims == model.dims):
        return _by_order(data, model, optional, where)
    found = {name: name for name in model.channels if name in data.channels}
    if isinstance(mapping, Mapping):
        for ours, theirs in mapping.items():
            for name, valid, owner in ((ours, model.channels, "The model"), (theirs, data.channels, where)):
                if name not in valid:
                    raise InputError(f"{ours}={theirs}: {owner} has no field {name}. It has {', '.join(valid)}.")
        found = {name: name for name in found if name not in mapping.values()} | dict(mapping)
        if len(set(found.values())) < len(found):
            raise InputError(f"The mapping gives two of the model's fields the same one of {where}. Give each its own.")
    missing = [name for name in model.channels if name not in found and name not in optional]
    spare = [name for name in fields if name not in found.values()]
    if len(missing) == 1 and missing[0] in model.predicted:
        further = {name for vector in data.vectors for name in vector[1:]}
        if len(candidates := [name for name in spare if name not in further or data.dims <= model.dims]) == 1:
            found[missing.pop()] = candidates[0]
    if missing:
        raise InputError(_missing(missing, spare, data, model, where))
    return _with_components({name: found[name] for name in model.channels if name in found}, data, model, where)


def _missing(missing: Sequence[str], spare: Sequence[str], data: Domain, model: Domain, where: str) -> str:
    lacks = f"{where} has {', '.join(data.channels)}, and the model needs {', '.join(model.channels)}."
    if inputs := [name for name in missing if name not in model.predicted]:
        return (
            f"{lacks} It needs {', '.join(inputs)}: as arrays of those names, or from --parameter (in Python, "
            "`parameters`)."
        )
    if len(spare) < len(missing):
        return f"{lacks} Check --axes and --fields."
    pairs = dict(zip(missing, spare, strict=False))
    flag = ",".join(f"{ours}={theirs}" for ours, theirs in pairs.items())
    return f"{lacks} Say which is which, the model's name first, as in --map {flag} (in Python, mapping={pairs})."


def _by_order(data: Domain, model: Domain, optional: set[str], where: str) -> Match:
    """Match the channels by their order, except static fields and parameters that the data has by name.

    A vector's new components follow its last.
    """
    named = {name: name for name in model.channels if name not in model.predicted and name in data.channels}
    rest = [name for name in data.channels if name not in named]
    vectors = [
        [*vector, *(f"{vector[0]}_{axis}" for axis in "xyz"[len(vector) : data.dims])] for vector in model.vectors
    ]
    gained = {old[-1]: new[len(old) :] for old, new in zip(model.vectors, vectors, strict=True)}
    channels = [one for name in model.channels for one in (name, *gained.get(name, ()))]
    if len(rest) + len(named) < len(channels):
        channels = [name for name in channels if name not in optional]
    if len(wanted := [name for name in channels if name not in named]) != len(rest):
        inputs = [name for name in wanted if name in (*model.static, *model.parameters)]
        also = f" It needs {', '.join(inputs)}: as arrays of those names, or from --parameter." if inputs else ""
        raise InputError(
            f"{where} is read as {data.dims}D with {len(data.channels)} channels, but the model takes "
            f"{len(channels)} there: {', '.join(channels)}. Check --axes and --fields.{also}"
        )
    found = named | dict(zip(wanted, rest, strict=True))
    kept = tuple(tuple(name for name in vector if name in found) for vector in vectors)
    notes = (f"The fields are taken in the model's order: {', '.join(wanted)}.",) if wanted != rest else ()
    return Match({name: found[name] for name in channels}, kept, notes)


def _with_components(found: dict[str, str], data: Domain, model: Domain, where: str) -> Match:
    """Give each vector a component for every axis: the one that the data states, or else the next by name."""
    notes = [f"{theirs} is taken for the model's {ours}." for ours, theirs in found.items() if ours != theirs]
    vectors = [[name for name in vector if name in found] for vector in model.vectors]
    names = {theirs: ours for ours, theirs in found.items()}
    if data.dims > model.dims:  # on a line, nothing need have been called a vector
        stated = ([names[name] for name in vector if name in names] for vector in data.vectors if vector[0] in names)
        vectors += [vector for vector in stated if all(model.vector_of(name) == (name,) for name in vector)]
        vectors = list({vector[0]: vector for vector in reversed(vectors)}.values())[::-1]
    for vector in vectors:
        while len(vector) < data.dims:
            spare = [name for name in data.channels if name not in found.values()]
            own = data.vector_of(found[vector[0]])[len(vector) :] or _next_components(found[vector[-1]])
            if (new := next((name for name in own if name in spare), None)) is None:
                raise InputError(
                    f"{where} is {data.dims}D, so the model's vector {vector[0]} needs {data.dims} components. Name "
                    f"them in the order of the axes with --vectors (`vectors`). It has {', '.join(data.channels)}."
                )
            vector.append(f"{new}_{'xyz'[len(vector)]}" if new in found else new)
            found[vector[-1]] = new
    if unused := [name for name in data.predicted if name not in found.values()]:
        pairs = [(first, name) for first in found.values() for name in unused if name in _next_components(first)]
        if pairs and data.dims > model.dims:
            raise InputError(
                f"{where} has {pairs[0][1]}, which the model lacks. If it is a component of a vector, say so with "
                f"--vectors {','.join(pairs[0])} (`vectors`). Otherwise leave it out with --fields (`fields`)."
            )
        notes.append(f"The model has no {', '.join(unused)}, which is left out.")
    if data.dims > model.dims and not vectors and len(model.predicted) > 1:
        notes.append("All fields are taken for scalars. If some are a vector's components, name its `vectors`.")
    return Match(found, tuple(map(tuple, vectors)), tuple(notes))


def _next_components(name: str) -> list[str]:
    """Likely names for the next component of a vector: hv after hu, Vy after Vx, or v0 after u0."""
    return [
        name[:i] + _NEXT_COMPONENT[name[i]] + name[i + 1 :] for i in (len(name) - 1, 0) if name[i] in _NEXT_COMPONENT
    ]
