"""The files that a study names: where they are, what they hold, and the defaults that follow from them."""

import glob
import hashlib
import importlib.util
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from prelowd_hpc.errors import InputError
from prelowd_hpc.study.datasets import LEAVE_ONE_OUT, Content, Family, Files, SavedModel, Solver, is_count_or_rule
from prelowd_hpc.study.sections import Data, Evaluation, Grid, Model
from prelowd_hpc.study.settings import as_list, validate
from prelowd_hpc.study.yaml_file import Document

Describe = Callable[[Files], Content]

_FEW = 10  # trajectories, below which each takes its turn as the validation set


def anchor(values: dict[str, Any], folder: Path) -> None:
    """Make a study's paths absolute, so that they mean the same from wherever a command runs."""

    def absolute(value: Any) -> Any:
        if isinstance(value, dict):
            return value | {"path": absolute(value.get("path"))}
        if isinstance(value, list):
            return [absolute(item) for item in value]
        return str((folder / Path(value).expanduser()).resolve()) if isinstance(value, str) and value else value

    if isinstance(values.get("store"), str):
        values["store"] = absolute(values["store"])
    for entry in as_list(values.get("datasets")):
        for key in ("source", "target", "validation", "solver", "pretrained") if isinstance(entry, dict) else ():
            if entry.get(key) and not (key == "validation" and is_count_or_rule(entry[key])):
                entry[key] = absolute(entry[key])


def complete(document: Document, describe: Describe) -> None:
    """Write into the study what its files hold, and from that the settings that it leaves open."""
    values = document.values
    if not values.get("datasets"):
        return
    values["datasets"] = list(as_list(values["datasets"]))
    for index in range(len(values["datasets"])):
        family = validate(Family, document, ("datasets", index))
        for role, value in family:
            if role == "validation" and isinstance(value, Files) and family.target:
                value = _read_like(value, family.target)
            try:
                if described := _described(value, describe, values):
                    values["datasets"][index] = values["datasets"][index] | {role: described}
            except InputError as error:
                raise InputError(f"{document.place(('datasets', index, role))}: {error}") from error
        family = validate(Family, document, ("datasets", index))
        if family.target:
            values["datasets"][index] |= _sizes(family, family.target.known.shape[0], document)
    families = [validate(Family, document, ("datasets", index)) for index in range(len(values["datasets"]))]
    shapes = [files.known.shape for family in families for files in (family.source, family.target) if files]
    if shapes:
        _suggest(values, "model", modes=min(Model().modes, *(min(shape[3:]) // 2 + 1 for shape in shapes)))
    if lengths := [family.target.known.shape[1] for family in families if family.target]:
        _suggest(values, "evaluation", rollout=min(Evaluation().rollout, min(lengths) - 1))


def _described(value: object, describe: Describe, study: dict[str, Any]) -> Files | Solver | SavedModel | None:
    """A description that a stored study carries stands in for a file that has gone."""
    if isinstance(value, Files):
        files = value.model_copy(update={"path": tuple(match for path in value.path for match in _matches(path))})
        if files.content and not all(Path(path).exists() for path in files.path):
            return None
        return files.model_copy(update={"content": describe(files)})
    if isinstance(value, Solver) and (not value.code or Path(value.path).exists()):
        return Solver(path=value.path, code=_solver_code(Path(value.path)))
    if isinstance(value, SavedModel) and (not value.sha256 or Path(value.path).exists()):
        content = _read(Path(value.path))
        given = _architecture(content, value.path)
        _suggest(study, "model", **{key: given[key] for key in Model.model_fields if key in given})
        digest = hashlib.sha256(content).hexdigest()
        return SavedModel(path=value.path, sha256=digest, dims=given.get("dims"), channels=given.get("channels"))
    return None


def _read_like(files: Files, model: Files) -> Files:
    """With the reading options of `model` that it does not set itself. An imported folder has been read already."""
    keys = {"fields", "axes", "space_stride", "time_stride"} - files.model_fields_set
    return files if Path(files.path[0]).is_dir() else files.model_copy(update={k: getattr(model, k) for k in keys})


def _matches(path: str) -> list[str]:
    """The files of a pattern such as run*.h5, with run2 before run10."""
    folder = next(place for place in Path(path).parents if place.exists())
    found = [] if Path(path).exists() else glob.glob(str(Path(path).relative_to(folder)), root_dir=folder)
    return [
        str(folder / name) for name in sorted(found, key=lambda n: re.sub(r"\d+", lambda d: d[0].zfill(20), n))
    ] or [path]


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Paths are relative to the study file.") from error


def _solver_code(path: Path) -> str:
    """The text is checked and not run: only tasks run it."""
    try:
        code = importlib.util.decode_source(_read(path))
        names = compile(code, path, "exec").co_names
    except (SyntaxError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid Python: {error}.") from error
    if "solve" not in names:
        raise InputError(f"{path} does not define solve(initial, problem). docs/equations.md has an example.")
    return code


def _architecture(content: bytes, path: str) -> dict[str, Any]:
    """The model's arguments that a file's header states, read without torch. The authors' files have no header."""
    try:
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        about = json.loads(header["__metadata__"]["prelowd"])
        kind, arguments = about["kind"], about["arguments"]
    except (ValueError, KeyError, TypeError):
        return {"readout": "branch"}
    if kind != "ffno":
        raise InputError(f"{path} holds a model of kind {kind}, and only an FFNO can be fine-tuned. Give one.")
    return arguments


def _sizes(family: Family, trajectories: int, document: Document) -> dict[str, Any]:
    """A dataset's validation and sample sizes: its own, else those that the study sets, else what suits the data."""

    def is_set(section: str, key: str) -> bool:
        return isinstance(given := document.values.get(section), dict) and given.get(key) is not None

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
