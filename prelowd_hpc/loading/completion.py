"""Writing into a study what its files hold, and from that the settings that it leaves open."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prelowd_hpc.config.settings import as_list, validate
from prelowd_hpc.config.yaml_file import Document, Key, Mistake
from prelowd_hpc.errors import InputError
from prelowd_hpc.loading.own_parts import read_parts
from prelowd_hpc.study.datasets import LEAVE_ONE_OUT, Family, Lines
from prelowd_hpc.study.files import READING, Files, SavedModel
from prelowd_hpc.study.sections import Data, Evaluation, Grid, Model

_FEW = 10  # trajectories, below which each takes its turn as the validation set


def complete(document: Document) -> None:
    values = document.values
    if not values.get("datasets"):
        return
    values["datasets"] = list(as_list(values["datasets"]))
    read_parts(document)
    families = [_completed(document, index) for index in range(len(values["datasets"]))]
    if any(family.vectors or family.facts.vectors for family in families):
        _suggest(values, "model", share_axes=False)
    shapes = [files.known.shape for family in families for files in (family.source, family.target) if files]
    if shapes:
        _suggest(values, "model", modes=min(Model().modes, *(min(shape[3:]) // 2 + 1 for shape in shapes)))
    if lengths := [family.target.known.shape[1] for family in families if family.target]:
        _suggest(values, "evaluation", rollout=min(Evaluation().rollout, min(lengths) - 1))


def _completed(document: Document, index: int) -> Family:
    entries, key = document.values["datasets"], ("datasets", index)
    family = validate(Family, document, key)
    for role, value in family:
        described: Files | SavedModel | None = None
        try:
            if isinstance(value, Files):
                described = _described_files(value, family, role)
            elif isinstance(value, SavedModel):
                described = _described_model(value, document.values)
        except InputError as error:
            raise Mistake(document.place((*key, role)), error) from error
        if described:
            entries[index] = entries[index] | {role: described}
    if family.rates:
        entries[index] = entries[index] | {"rates": list(_described_rates(family, document, key))}
    family = validate(Family, document, key)
    if family.target:
        entries[index] |= _sizes(family, family.target.known.shape[0], document)
    return validate(Family, document, key)


def _described_rates(family: Family, document: Document, key: Key) -> Iterator[Lines]:
    for number, lines in enumerate(family.rates or ()):
        try:
            described = lines.source and _described_files(lines.source, family, "source")
        except InputError as error:
            raise Mistake(document.place((*key, "rates", number)), error) from error
        yield lines.model_copy(update={"source": described}) if described else lines


def _described_files(files: Files, family: Family, role: str) -> Files | None:
    """A description that a stored study carries stands in for files that have gone."""
    from prelowd_hpc.data.outside.content import examine
    from prelowd_hpc.data.outside.opening import matches

    if role != "source" and (files.channels or files.boundaries):
        raise InputError(f"channels and boundaries belong to the dataset, not to its {role}. Move them up a level.")
    if role in ("validation", "test") and (files.spacing or files.dt):
        raise InputError(f"the {role} files have the target's spacing and dt. State them there.")
    if role in ("validation", "test") and family.target:
        files = _read_like(files, family.target)
    inputs = (*(family.static or ()), *family.varying)
    in_order = dict.fromkeys([*(name for name in files.channels or family.channels or () if name in inputs), *inputs])
    files = files.model_copy(
        update={
            "path": tuple(match for path in files.path for match in matches(path)),
            "inputs": tuple(in_order),
            "names": files.channels or family.channels or (),
            "counts": _counts(files, family, role),
        }
    )
    if files.content and not files.are_there:
        return None
    content, supplied, *_ = examine(files, aloud=True)
    of_format_1 = files.is_of_format_1 and files.content == content
    return files.model_copy(update={"content": content, "supplied": None if of_format_1 else supplied})


def _counts(files: Files, family: Family, role: str) -> tuple[int, ...]:
    """A source that does not name its channels may lack one or two components of each vector, and so may an
    equation's channels, which are those of 3D.
    """
    if not (names := files.channels or family.channels or family.facts.channels):
        return ()
    is_open = not files.channels and (role == "source" or not family.channels)
    lacking, vectors = range(3 if is_open else 1), family.vectors or family.facts.vectors
    counts = {len({*names, *family.varying, *(family.static or ())}) - k * len(vectors) for k in lacking}
    return tuple(sorted(count for count in counts if count > 0))


def _described_model(saved: SavedModel, study: dict[str, Any]) -> SavedModel | None:
    from prelowd_hpc.loading.saved_models import describe_model

    if saved.sha256 and not Path(saved.path).exists():
        return None
    saved, implied = describe_model(saved.path)
    _suggest(study, "model", **implied)
    return saved


def _read_like(files: Files, model: Files) -> Files:
    """With the reading options of `model` that it does not set itself. An imported folder has been read already."""
    from prelowd_hpc.data.outside.reader import is_imported

    keys = set(READING) - files.model_fields_set
    return files if is_imported(Path(files.path[0])) else files.model_copy(update={k: getattr(model, k) for k in keys})


def _sizes(family: Family, trajectories: int, document: Document) -> dict[str, Any]:
    """A dataset's validation and sample sizes: its own, else those that the study sets, else what suits the data."""

    def is_set(section: str, key: str) -> bool:
        return isinstance(given := document.values.get(section), dict) and given.get(key) is not None

    reserved = family.test or (validate(Data, document, ("data",)).test if is_set("data", "test") else 0)
    trajectories -= reserved if isinstance(reserved, int) else 0
    validation = family.validation
    if validation is None and is_set("data", "validation"):
        validation = validate(Data, document, ("data",)).validation
    elif validation is None:
        validation = LEAVE_ONE_OUT if trajectories < _FEW else min(trajectories // 5, Data().validation)
    if family.sample_sizes or is_set("grid", "sample_sizes"):
        return {"validation": validation}
    held = 0 if isinstance(validation, Files) else validation if isinstance(validation, int) else 1
    return {
        "validation": validation,
        "sample_sizes": [min(size, max(trajectories - held, 1)) for size in Grid().sample_sizes],
    }


def _suggest(study: dict[str, Any], section: str, **defaults: Any) -> None:
    if isinstance(given := study.get(section) or {}, dict):
        study[section] = defaults | {key: value for key, value in given.items() if value is not None}
