"""A dataset's domains: as the study states them, or else as its files or its equation do."""

import dataclasses
from collections.abc import Sequence

from prelowd_hpc.experiments.study.datasets import DatasetConfig
from prelowd_hpc.experiments.study.files import Files, Fixed, Supplied
from prelowd_hpc.numerics.domain import Domain, default_names
from prelowd_hpc.settings.validation import SettingsConflict, did_you_mean


def target_domain(dataset: DatasetConfig, grid: Sequence[int]) -> Domain:
    """The channels, vectors and boundary conditions of a dataset's target, with `grid` points along the axes."""
    traits, dims, files = dataset.traits, len(grid), dataset.scored_on
    supplied = files.own if files else Supplied()
    static, varying = traits.static if dataset.static is None else dataset.static, dataset.varying
    own = Domain((), traits.channels, vectors=traits.vectors)
    channels = dataset.channels or own.along(dims)
    if dataset.channels and traits.channels:
        if len(dataset.channels) not in (len(own.along(dims)), len(own.along(dims)) + len(dataset.varying)):
            raise _conflict(
                f"{dataset.pde} has the channels {_listed(own.along(dims))}.\nName as many, or leave it out."
            )
        own = own.reduced(0, own.along(dims)).renamed(dataset.channels[: len(own.along(dims))])
    if files:
        inputs = (*varying, *static, *supplied.static, *supplied.parameters)
        channels = _named(files, channels or supplied.channels, inputs)
        pairs = zip(supplied.channels, channels, strict=False)
        unlisted = {own: name for own, name in pairs if name not in (*varying, *static)}
        static += tuple(unlisted[own] for own in supplied.static if own in unlisted)
        varying += tuple(unlisted[own] for own in supplied.parameters if own in unlisted)
    else:
        channels = _with(channels or default_names(1), (*static, *dataset.varying))
    vectors = dataset.vectors
    if vectors is None:
        vectors = tuple(tuple(channels[place] for place in vector) for vector in supplied.vectors)
        vectors = vectors or tuple(vector[:dims] for vector in own.vectors)
    domain = Domain(("periodic",) * dims, channels, tuple(grid), vectors, varying, static)
    _check_names(domain)
    return _bounded(domain, dataset.boundaries) if dataset.boundaries else _as_supplied(domain, supplied)


def source_domain(files: Files, target: Domain, targets_own: Supplied | None) -> Domain:
    """The domain of a source's files, with the target's names for the channels.

    Args:
        files: The source, already described.
        target: The target's domain.
        targets_own: What the target's files state, if it has any. Their own channel names are matched too.

    Raises:
        SettingsConflict: If the channels cannot be matched to the target's.
    """
    count, grid = files.known.shape[2], files.known.shape[3:]
    inputs = (*target.parameters, *target.static)
    renamed = (
        dict(zip(targets_own.channels, target.channels, strict=True)) if targets_own and targets_own.channels else {}
    )
    own = files.own.channels
    own = () if own == default_names(count) else tuple(renamed.get(name, name) for name in own)
    channels = _named(files, files.channels, inputs) if files.channels else _matched(own, count, len(grid), target)
    if channels is None:
        along = target.along(len(grid))
        likely = _listed(along if len(along) == count else target.channels[:count])
        raise _conflict(
            f"the source ({files.path[0]}) has {count} channels, and the target {len(target.channels)}: "
            f"{_listed(target.channels)}.\nSay which the source has, as in `source: {{path: ..., channels: "
            f"[{likely}]}}`, and list the target's `vectors`."
        )
    for name in channels:
        if name not in target.channels:
            raise _conflict(f"the source has {name!r}, and the target does not.\n{did_you_mean(name, target.channels)}")
        if not set((vector := target.vector_of(name))[: vector.index(name)]) <= set(channels):
            raise _conflict(f"the source has {name} without {vector[0]}.\nIts line is the target's first axis.")
    domain = target.reduced(len(grid), channels, grid)
    return _bounded(domain, files.boundaries) if files.boundaries else _as_supplied(domain, files.own)


def saved_domain(saved: Domain, target: Domain) -> Domain | None:
    """A saved model's domain with the target's names for its channels, or None if they do not match."""
    count = len(saved.channels)
    names = _matched(() if saved.channels == default_names(count) else saved.channels, count, saved.dims, target)
    if names is None or saved.dims > target.dims:
        return None
    domain = dataclasses.replace(saved.renamed(names), vectors=target.reduced(saved.dims, names).vectors)
    return domain if domain.predicted == tuple(name for name in names if name in target.predicted) else None


def _matched(own: tuple[str, ...], count: int, dims: int, target: Domain) -> tuple[str, ...] | None:
    """Give the target's name for each of a source's `count` channels, or None if they do not match.

    They are matched by name, with at most one by elimination. Failing that, they are all the target's channels in
    order, or all but the vector components along axes that the source lacks.
    """
    if own and set(own) <= set(target.channels):
        return own
    for names in (target.channels, target.along(dims)):
        if len(own) == len(names) and len(spare := set(names) - set(own)) == 1:
            return tuple(name if name in names else min(spare) for name in own)
    return next((names for names in (target.channels, target.along(dims)) if len(names) == count), None)


def _named(files: Files, names: tuple[str, ...], inputs: Sequence[str]) -> tuple[str, ...]:
    count = files.known.shape[2]
    if not names:
        return default_names(count)
    appended = [name for name in files.own.channels if name in inputs]
    whole = names if len(names) == count else _with(names, appended)
    if len(whole) != count:
        raise _conflict(
            f"channels has {len(names)} names, {_listed(names)}, but {files.path[0]} is read with {count} channels.\n"
            "Name each, in stored order. `prelowd data inspect` shows how a file is read."
        )
    for name in appended:
        if files.supplied and whole.index(name) != files.supplied.channels.index(name):
            order = _listed(files.supplied.channels)
            raise _conflict(f"{files.path[0]} is read as {order}.\nPut {name} in that place of `channels`.")
    return whole


def _with(names: Sequence[str], further: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*names, *further]))


def _check_names(domain: Domain) -> None:
    components = [name for vector in domain.vectors for name in vector]
    for key, names in (("vectors", components), ("parameters", domain.parameters), ("static", domain.static)):
        for name in names:
            if name not in domain.channels:
                also = "" if key == "vectors" else " or an array of the files"
                raise _conflict(
                    f"{key} has {name!r}, which is no channel{also}.\n{did_you_mean(name, domain.channels)}"
                )
    if len(set(components)) < len(components):
        raise _conflict("a channel is in two vectors.\nList each component once.")
    for vector in domain.vectors:
        if not domain.dims <= len(vector) <= 3:
            raise _conflict(
                f"the vector [{_listed(vector)}] has {len(vector)} components, and the target {domain.dims} axes.\n"
                "List one component per axis, in the order of the axes."
            )
    if not domain.predicted:
        raise _conflict("every channel is static or a parameter.\nLeave one to predict.")


def _as_supplied(domain: Domain, supplied: Supplied) -> Domain:
    """Return `domain` with the boundary conditions that its files state, or that were inferred from them."""
    pairs = list(zip(domain.boundaries, supplied.boundaries or ["unknown"] * domain.dims, strict=False))
    values = [entry for entry in domain.fixed_values if pairs[entry[0]][1] == "unknown"]
    values += [(axis, domain.channels[place], low, high) for axis, place, low, high in supplied.fixed_values]
    kinds = tuple(ours if theirs == "unknown" else theirs for ours, theirs in pairs)
    return dataclasses.replace(domain, boundaries=kinds, fixed_values=tuple(values))


def _bounded(domain: Domain, given: Sequence[str | Fixed]) -> Domain:
    """Return `domain` with the boundary conditions that a study states: one entry, or one for each axis."""
    if len(given) not in (1, domain.dims):
        raise _conflict(f"boundaries has {len(given)} entries for {domain.dims} axes.\nGive one, or one per axis.")
    entries, values = [*given] * (domain.dims // len(given)), []
    for axis, entry in enumerate(entries):
        if isinstance(entry, Fixed):
            ends = entry.fixed if isinstance(entry.fixed, dict) else dict.fromkeys(domain.predicted, entry.fixed)
            for name in ends.keys() - set(domain.predicted):
                raise _conflict(f"a fixed value is given for {name!r}.\n{did_you_mean(name, domain.predicted)}")
            values += [(axis, name, *pair) for name, pair in ends.items() if any(pair)]
    kinds = tuple("fixed" if isinstance(entry, Fixed) else entry for entry in entries)
    return dataclasses.replace(domain, boundaries=kinds, fixed_values=tuple(values))


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names)


def _conflict(message: str) -> SettingsConflict:
    return SettingsConflict(message, "datasets")
