"""Reading a study from YAML or a dict, and writing it. Its paths are absolute in memory, and relative when stored."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from prelowd_hpc.errors import DamagedError, InputError
from prelowd_hpc.experiments.study.checks import check
from prelowd_hpc.experiments.study.datasets import ROLES, is_count_or_rule
from prelowd_hpc.experiments.study.schema import FORMAT_VERSION, Study
from prelowd_hpc.io.records import read_record
from prelowd_hpc.migrations.studies import upgrade_study
from prelowd_hpc.settings.documents import DocumentType, merge, override
from prelowd_hpc.settings.validation import SettingsConflict, as_list, validate
from prelowd_hpc.settings.yaml_file import Document, from_python


def change_paths(values: dict[str, Any], change: Callable[[str], str]) -> None:
    """Replace every path among a study's values by `change(path)`, in place. The values need not be valid yet."""

    def changed(value: Any) -> Any:
        if isinstance(value, dict):
            return value | {"path": changed(value["path"])} if "path" in value else value
        if isinstance(value, list):
            return [changed(item) for item in value]
        return change(value) if isinstance(value, str) and value else value

    def section(parent: dict[str, Any], key: str) -> dict[str, Any]:
        return parent[key] if isinstance(parent.get(key), dict) else {}

    methods = section(values, "methods")
    places = [(values, "store"), (section(values, "model"), "file")]
    places += [(entry, "file") if isinstance(entry, dict) else (methods, name) for name, entry in methods.items()]
    for entry in filter(lambda entry: isinstance(entry, dict), as_list(values.get("datasets"))):
        counts = [key for key in ("validation", "test") if is_count_or_rule(entry.get(key))]
        places += [(entry, key) for key in (*ROLES, "start", "solver", "pretrained") if key not in counts]
        if entry.get("rates"):
            entry["rates"] = [one if isinstance(one, dict) else {"source": one} for one in as_list(entry["rates"])]
            places += [(one, "source") for one in entry["rates"]]
    for parent, key in places:
        if parent.get(key):
            parent[key] = changed(parent[key])
    if listed := (evaluation := section(values, "evaluation")).get("metrics"):
        evaluation["metrics"] = [one if is_name(one) else changed(one) for one in as_list(listed)]


def is_name(metric: Any) -> bool:
    """Whether an entry of `evaluation.metrics` is a metric's name, rather than a plugin's file."""
    return isinstance(metric, str) and not metric.endswith(".py")


def anchor(values: dict[str, Any], folder: Path, earlier: Path | None = None) -> None:
    """Make the paths among a study's values absolute, in place.

    Args:
        values: The study before validation.
        folder: What its paths are relative to.
        earlier: Where a workspace was when it stored them. Files that did not move with it are looked for from there.
    """

    def absolute(path: str) -> str:
        here = (folder / Path(path).expanduser()).resolve()
        if earlier is None:
            return str(here)
        before = (earlier / path).resolve()
        moved_along = here.exists() and (before.is_relative_to(earlier) or not before.exists())
        return str(here if moved_along else before)

    change_paths(values, absolute)


def relative_to(folder: Path) -> Callable[[str], str]:
    """A function that makes paths relative to `folder`. A bare name gets ./, or a file `4` would be a count."""
    return lambda path: near if os.sep in (near := os.path.relpath(path, folder)) else os.path.join(os.curdir, near)


ORIGIN = "origin.json"  # beside a stored study: the folder that its relative paths were written for


def _anchor(values: dict[str, Any], file: Path) -> None:
    earlier = None
    if file.name == "study.yaml":
        with contextlib.suppress(OSError, DamagedError):
            earlier = Path(read_record(file.with_name(ORIGIN))["folder"])
    anchor(values, file.parent, earlier)


STUDY = DocumentType("study", ("jobs/*.yaml", "results/*/job.yaml"), FORMAT_VERSION, _anchor, upgrade_study)


StudySource = str | os.PathLike[str] | Mapping[str, Any]


def read_document(study: StudySource, overrides: Iterable[str] = ()) -> Document:
    """Read a study's file, shipped name or dict, and apply `extends` and the overrides. Nothing is validated yet."""
    if isinstance(study, Mapping):
        path = Path("study")  # its default name, and its paths are relative to the current folder
        document = STUDY.resolve(from_python(study, "the study"), path)
    elif isinstance(study, str | os.PathLike):
        document = STUDY.read(path := STUDY.locate(os.fspath(study)))
    else:
        raise InputError(
            f"A study is a YAML file's path, a shipped study's name, or a dict, and not a {type(study).__name__}."
        )
    document.values["name"] = document.values.get("name") or path.stem
    for text in overrides:
        change = override(text, lists=("grid", "sweep", "evaluation.metrics"), texts=("name", "store"))
        anchor(change.values, Path.cwd())
        document = merge(document, change)
    return document


def checked(document: Document, *further: Callable[[Study], None]) -> Study:
    """Validate a document as a study, and run `checks.check` and any `further` checks on it.

    Raises:
        SettingError: For the first mistake, with its line.
    """
    study = validate(Study, document)
    try:
        for one in (check, *further):
            one(study)
    except SettingsConflict as conflict:
        raise conflict.located(document) from None
    return study


def read_study(study: str | Path) -> Study:
    """Read a stored study without opening its data files, whose shapes and digests it has recorded."""
    return checked(read_document(study))


def dump(study: Study, change_path: Callable[[str], str] = str) -> str:
    """The study as YAML with every default written out, and with `change_path` applied to its paths."""
    values = study.model_dump(mode="json", exclude_none=True)
    change_paths(values, change_path)
    return STUDY.text(values)
