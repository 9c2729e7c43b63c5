"""Reading a dataset's files when a study is loaded: the target as the study states it, and the others to match it."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prelowd_hpc.errors import InputError
from prelowd_hpc.experiments.study import domains
from prelowd_hpc.experiments.study.contents import described, digest_of_bytes, outline
from prelowd_hpc.experiments.study.datasets import DatasetConfig
from prelowd_hpc.experiments.study.files import READING, Files, Start, Wanted
from prelowd_hpc.experiments.study.schema import Target
from prelowd_hpc.io.records import MANIFEST
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.settings.validation import SettingsConflict, validate
from prelowd_hpc.settings.yaml_file import Document, Key, SettingError

_WINDOWS = 5  # that a source of one trajectory is cut into, so that one can be held out


def described_files(dataset: DatasetConfig, document: Document, key: Key) -> dict[str, Any]:
    """Read and check the files of the dataset at `key`.

    Returns:
        Its keys that name files, with what these hold. A description that a stored study carries stands in for files
        that have gone.
    """

    @contextlib.contextmanager
    def blaming(*place: str | int) -> Iterator[None]:
        try:
            yield
        except SettingsConflict as conflict:
            raise conflict.located(document) from None
        except InputError as error:
            raise SettingError(document.place((*key, *place)), error) from error

    found: dict[str, Any] = {}
    typed = dataset
    if dataset.start:
        with blaming("start"):
            found["start"] = _start(dataset.start)
    if dataset.source and dataset.only_forecasts:
        with blaming("source"):
            return found | {"source": _target(dataset, dataset.source, "source")}
    if dataset.target:
        with blaming("target"):
            found["target"] = _target(dataset, dataset.target)
        dataset = dataset.model_copy(update=found)
    with blaming():
        side = validate(Target, document, ("target",)) if document.values.get("target") else Target()
        grid = dataset.target.known.shape[3:] if dataset.target else (side.resolution,) * side.dims
        target = domains.target_domain(dataset, grid)
    for role, files in typed.files.items():
        with blaming(role):
            if role == "source":
                found[role] = _source(dataset, files, target)
            elif role != "target":
                found[role] = _held_out(dataset, files, role, target)
    for number, lines in enumerate(dataset.rates or ()):
        with blaming("rates", number):
            turned = target.turned(lines.axes[0]) if lines.axes and lines.axes[0] < target.dims else target
            source = lines.source and _source(dataset, lines.source, turned)
        found.setdefault("rates", []).append(lines.model_copy(update={"source": source}))
    return found


def _start(start: Start) -> Start:
    from prelowd_hpc.io.read import matches, open_file

    if start.channels:
        raise InputError("a start's fields are matched to the model's by name. Remove `channels`, or use `fields`.")
    if start.sha256 and not start.are_there:
        return start
    start = start.model_copy(update={"path": tuple(match for path in start.path for match in matches(path))})
    for path in start.path:
        open_file(Path(path))
    return start.model_copy(update={"sha256": digest_of_bytes(start)})


def _target(dataset: DatasetConfig, files: Files, role: str = "target") -> Files:
    """Read and describe the target's files, or the source's if the dataset has no target."""
    if files.channels or files.boundaries:
        raise InputError(f"channels and boundaries belong to the dataset, not to its {role}. Move them up a level.")
    if not (found := _outline(dataset, files, role)):
        return files
    domain = domains.target_domain(dataset.model_copy(update={role: found}), found.known.shape[3:])
    return _read_as(found, domain, states_boundaries=bool(dataset.boundaries))


def _held_out(dataset: DatasetConfig, files: Files, role: str, target: Domain) -> Files:
    """Read and describe validation or test files.

    They get the target's channels, units and boundaries, and by default its reading options.
    """
    assert dataset.target
    if files.spacing or files.dt:
        raise InputError(f"the {role} files have the target's spacing and dt. State them there.")
    if not _is_imported(files):
        files = files.model_copy(update={k: getattr(dataset.target, k) for k in set(READING) - files.model_fields_set})
    if not (found := _outline(dataset, files, role)):
        return files
    own, theirs = found.own.channels, dataset.target.own.channels
    if (len(own), len(found.known.shape) - 3) != (len(target.channels), target.dims):
        return described(found)  # the study's checks say what differs
    spare = (name for name in own if name not in theirs)
    order = tuple(name if name in own else next(spare) for name in theirs) if theirs else own
    domain = dataclasses.replace(target, grid=()).renamed(order)
    wanted = Wanted(domain=domain, states_boundaries=True, units=dataset.target.own.info.field_units)
    return described(found.model_copy(update={"wanted": wanted}))


def _source(dataset: DatasetConfig, files: Files, target: Domain) -> Files:
    if not (found := _outline(dataset, files, "source")):
        return files
    # The study's words for the target hold for its source too, unless the file has its own. An import only inferred.
    inherits = bool(dataset.boundaries) and (_is_imported(found) or not found.own.boundaries)
    if inherits:
        found = found.model_copy(update={"supplied": found.own.model_copy(update={"boundaries": ()})})
    try:
        domain = domains.source_domain(found, target, dataset.target.supplied if dataset.target else None)
    except SettingsConflict:
        domain = None
    if domain is None or len(found.known.shape[3:]) > target.dims:
        return described(found)  # the study's checks say what differs, if any of its methods needs the source
    info = dataset.target.own.info if dataset.target else None
    places = target.indices(domain.channels)
    units = tuple(map(info.units_of, places)) if info else ()
    return _read_as(found, domain, states_boundaries=inherits or bool(found.boundaries), units=units)


def _read_as(files: Files, domain: Domain, **wanted: Any) -> Files:
    own = dataclasses.replace(domain, grid=()).renamed(files.own.channels)
    return described(files.model_copy(update={"wanted": Wanted(domain=own, **wanted)}))


def _outline(dataset: DatasetConfig, files: Files, role: str) -> Files | None:
    """The files' names and stored shape, or None if they have gone and were described before."""
    from prelowd_hpc.io.read import matches

    if role != "source" and (files.channels or files.boundaries):
        raise InputError(f"channels and boundaries belong to the dataset, not to its {role}. Move them up a level.")
    if files.content and not files.are_there:
        return None
    inputs, names = (*(dataset.static or ()), *dataset.varying), files.channels or dataset.channels or ()
    update = {
        "path": tuple(match for path in files.path for match in matches(path)),
        "inputs": tuple(dict.fromkeys([*(name for name in names if name in inputs), *inputs])),
        "names": names or (dataset.target.own.channels if dataset.target and role in ("validation", "test") else ()),
        "counts": _counts(files, dataset, role),
    }
    found = outline(files.model_copy(update=update | dict.fromkeys(("wanted", "windows", "as_stored"))))
    count, snapshots = found.known.shape[:2]
    is_cut = role == "source" and count == 1 and snapshots > 2
    return found.model_copy(update={"windows": min(_WINDOWS, snapshots - 1)}) if is_cut else found


def _counts(files: Files, dataset: DatasetConfig, role: str) -> tuple[int, ...]:
    """The numbers of channels that an array may have.

    A source that does not name its channels may lack one or two components of each vector, and so may an equation's
    channels, which are those of 3D. Inputs may be channels, or arrays of their own.
    """
    if not (names := files.channels or dataset.channels or dataset.traits.channels):
        return ()
    is_open = not files.channels and (role == "source" or not dataset.channels)
    lacking, vectors = range(3 if is_open else 1), dataset.vectors or dataset.traits.vectors
    inputs = {*dataset.varying, *(dataset.static or ())}
    counts = {len({*names, *inputs}) - k * len(vectors) - apart for k in lacking for apart in range(len(inputs) + 1)}
    return tuple(sorted(count for count in counts if count > 0))


def _is_imported(files: Files) -> bool:
    return Path(files.path[0], MANIFEST).is_file()
