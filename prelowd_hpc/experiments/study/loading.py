"""`load_study`: reading a study together with the data, models and plugins that it names.

Their contents are part of the task ids, and some defaults depend on the data.
"""

import hashlib
import importlib.util
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors

from prelowd_hpc.errors import InputError
from prelowd_hpc.experiments.study import cases
from prelowd_hpc.experiments.study.datasets import LEAVE_ONE_OUT, DatasetConfig, equation_name
from prelowd_hpc.experiments.study.documents import StudySource, checked, is_name, read_document
from prelowd_hpc.experiments.study.files import Files, SavedModel
from prelowd_hpc.experiments.study.schema import Data, Evaluation, RunGrid, Study
from prelowd_hpc.io.model_description import ModelDescription, read_description
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.plugins.architecture import Architecture
from prelowd_hpc.plugins.code import Code
from prelowd_hpc.plugins.equation import Equation
from prelowd_hpc.plugins.method import Method, built_in_configs
from prelowd_hpc.plugins.metric import Metric
from prelowd_hpc.plugins.plugin import Plugin
from prelowd_hpc.settings.validation import SettingsConflict, as_list, validate
from prelowd_hpc.settings.yaml_file import Document, Key, SettingError, from_python
from prelowd_hpc.training.settings import RECIPES, Model


def read_plugins(document: Document) -> None:
    """Replace each plugin's path in a document by its checked source text. Malformed entries are left to validation."""
    values = document.values
    _add_installed(values)
    places: list[tuple[type[Plugin], Key]] = [(Architecture, ("model", "file"))]
    places += [(Equation, ("datasets", index, "solver")) for index in range(len(values.get("datasets") or ()))]
    for name, entry in _section(values, "methods").items():
        places.append((Method, ("methods", name, "file") if isinstance(entry, dict) else ("methods", name)))
    listed = _section(values, "evaluation").get("metrics") or ()
    places += [(Metric, ("evaluation", "metrics", index)) for index, one in enumerate(listed) if not is_name(one)]
    for kind, key in places:
        parent: Any = values
        for step in key[:-1]:
            parent = parent[step] if isinstance(step, int) else _section(parent, step, (dict, list))
        if isinstance(key[-1], int) or (isinstance(parent, dict) and parent.get(key[-1])):
            given = validate(Code, document, key)
            try:
                # The text that a stored study carries stands in for a file that has gone.
                code = Code.read(given.path, given.package) if not given.code or Path(given.path).exists() else given
                kind("", code).check_text()
            except InputError as error:
                raise SettingError(document.place(key), error) from error
            parent[key[-1]] = code


def _section(values: Any, key: str, kinds: tuple[type, ...] = (dict,)) -> Any:
    return values[key] if isinstance(values, dict) and isinstance(values.get(key), kinds) else {}


def _add_installed(values: dict[str, Any]) -> None:
    """Give a plugin's file to each name that is not built in and that an installed package offers as an entry point."""

    def installed(kind: type[Plugin], name: Any) -> Code | None:
        return kind.installed(name) if isinstance(name, str) and name.lower() not in kind.built_in() else None

    model, sweep = _section(values, "model"), _section(values, "sweep")
    swept = sweep.get("model.kind") or _section(sweep, "model").get("kind") or ()
    for kind in () if model.get("file") else (model.get("kind"), *as_list(swept)):
        if code := installed(Architecture, kind):
            values["model"] = model | {"kind": model.get("kind") or kind, "file": code}
    for entry in values.get("datasets") or ():
        if isinstance(entry, dict) and isinstance(entry.get("pde"), str) and not entry.get("solver"):
            entry["solver"] = installed(Equation, equation_name(entry["pde"]))
    for name in as_list(_section(values, "grid").get("configs") or ()):
        entry = _section(values, "methods").get(str(name)) or {}
        known = str(name).upper() in built_in_configs() or str(name) in _section(values, "configurations")
        if not known and isinstance(entry, dict) and not entry.get("file") and (code := installed(Method, name)):
            values["methods"] = _section(values, "methods") | {name: entry | {"file": code}}
    if listed := (evaluation := _section(values, "evaluation")).get("metrics"):
        evaluation["metrics"] = [(is_name(one) and installed(Metric, one)) or one for one in listed]


def describe_model(path: str) -> tuple[SavedModel, dict[str, Any]]:
    """Read a saved model's header. Returns its description, and the settings of a study's `model` that it implies."""
    try:
        digest = hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Paths are relative to the study file.") from error
    try:
        with safetensors.safe_open(path, "numpy") as file:
            found = ModelDescription.of(about := read_description(file.metadata(), Path(path)), Path(path))
    except safetensors.SafetensorError:
        # The authors' files have no header.
        return SavedModel(path=path, sha256=digest), RECIPES["paper"]["model"] | {"readout": "branch"}
    if found.source or (found.kind in Method.built_in() and not found.code):
        raise InputError(f"{path} holds a model of kind {found.kind}, which cannot be fine-tuned. Give its source.")
    shared = {key: value for key, value in found.options.items() if key in Model.model_fields and not found.code}
    own = {key: value for key, value in found.options.items() if key not in shared}
    model = {"kind": found.kind, "scale": found.scale, "predicts": found.predicts, "options": own, **shared}
    model["conserve"] = found.conserve
    domain, count = found.domain, len(found.domain.channels)
    stated_domain = None if domain == Domain.plain(domain.dims, count, domain.grid) else domain
    fitted = {"info": about["data_info"], "grid": domain.grid} if about.get("data_info") else {}
    return SavedModel(path=path, sha256=digest, dims=domain.dims, channels=count, domain=stated_domain, **fitted), model


_FEW = 10  # trajectories, below which each takes its turn as the validation set


def complete(document: Document) -> None:
    """Add to a document, in place, what its files hold and the defaults that depend on that."""
    values = document.values
    if not values.get("datasets"):
        return
    values["datasets"] = list(as_list(values["datasets"]))
    read_plugins(document)
    datasets = [_completed(document, index) for index in range(len(values["datasets"]))]
    if any(dataset.vectors or dataset.traits.vectors for dataset in datasets):
        _suggest(values, "model", share_axes=False)
    shapes = [files.known.shape for dataset in datasets for files in (dataset.source, dataset.target) if files]
    if shapes:
        _suggest(values, "model", modes=min(Model().modes, *(min(shape[3:]) // 2 + 1 for shape in shapes)))
    if all(dataset.only_forecasts for dataset in datasets):
        _suggest(values, "grid", configs=["R0"], seeds=[0])
    if lengths := [dataset.scored_on.known.shape[1] for dataset in datasets if dataset.scored_on]:
        _suggest(values, "evaluation", rollout=min(Evaluation().rollout, min(lengths) - 1))


def _completed(document: Document, index: int) -> DatasetConfig:
    """Describe the files and the saved model of one entry of `datasets`, in place, and return the validated entry."""
    entries, key = document.values["datasets"], ("datasets", index)
    dataset = validate(DatasetConfig, document, key)
    if dataset.pretrained:
        try:
            entries[index] = entries[index] | {"pretrained": _described_model(dataset.pretrained, document.values)}
        except InputError as error:
            raise SettingError(document.place((*key, "pretrained")), error) from error
    if dataset.has_files:
        from prelowd_hpc.experiments.study.describing import described_files

        entries[index] = entries[index] | described_files(dataset, document, key)
    dataset = validate(DatasetConfig, document, key)
    if dataset.target:
        entries[index] |= _sizes(dataset, dataset.target.known.shape[0], document)
    return validate(DatasetConfig, document, key)


def _described_model(saved: SavedModel, study: dict[str, Any]) -> SavedModel:
    if saved.sha256 and not Path(saved.path).exists():
        return saved
    saved, implied = describe_model(saved.path)
    _suggest(study, "model", **implied)
    return saved


def _sizes(dataset: DatasetConfig, trajectories: int, document: Document) -> dict[str, Any]:
    """The `validation` and `sample_sizes` of a dataset of files: its own, else the study's, else ones that suit it."""

    def is_set(section: str, key: str) -> bool:
        return isinstance(given := document.values.get(section), dict) and given.get(key) is not None

    reserved = dataset.test or (validate(Data, document, ("data",)).test if is_set("data", "test") else 0)
    trajectories -= reserved if isinstance(reserved, int) else 0
    validation = dataset.validation
    if validation is None and is_set("data", "validation"):
        validation = validate(Data, document, ("data",)).validation
    elif validation is None:
        validation = LEAVE_ONE_OUT if trajectories < _FEW else min(trajectories // 5, Data().validation)
    if dataset.sample_sizes or is_set("grid", "sample_sizes"):
        return {"validation": validation}
    held = 0 if isinstance(validation, Files) else validation if isinstance(validation, int) else 1
    return {
        "validation": validation,
        "sample_sizes": [min(size, max(trajectories - held, 1)) for size in RunGrid().sample_sizes],
    }


def _suggest(study: dict[str, Any], section: str, **defaults: Any) -> None:
    """Set these keys of a section, unless the user has."""
    if isinstance(given := study.get(section) or {}, dict):
        study[section] = defaults | {key: value for key, value in given.items() if value is not None}


def load_study(study: StudySource, overrides: Iterable[str] | Mapping[str, Any] = ()) -> Study:
    """Read and check a study, with the data files, models and plugins that it names. Nothing is run or written.

    Args:
        study: The path of a YAML file, the name of a shipped study such as `"quick"`, or a dict with the keys of such
            a file. A dict may have `extends`, and its paths are relative to the current folder.
        overrides: Changes by dotted key, as `{"training.iterations": 200}` or `["training.iterations=200"]`.

    Returns:
        The study with every default filled in, for `run`. It cannot be changed.

    Raises:
        PrelowdError: With the key and line of the first mistake, and how to mend it.
    """
    if isinstance(overrides, Mapping):
        typed = from_python(overrides, "the overrides").values
        overrides = [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in typed.items()]
    overrides = [overrides] if isinstance(overrides, str) else [*map(str, overrides)]
    try:
        return _loaded(study, overrides)
    except SettingError as mistake:
        if mistake.place.startswith("--set "):
            raise
        # An override can make a line wrong through any number of other settings. Only loading without it shows that.
        for count in reversed(range(len(overrides))):
            if _loads(study, overrides[:count]):
                raise SettingError(f"--set {overrides[count]}", mistake.text) from None
        raise


def _loads(study: StudySource, overrides: list[str]) -> bool:
    try:
        _loaded(study, overrides)
    except InputError:
        return False
    return True


def _loaded(study: StudySource, overrides: list[str]) -> Study:
    complete(document := read_document(study, overrides))
    return checked(document, _check_environment_and_data)


def _check_environment_and_data(study: Study) -> None:
    if study.tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise SettingsConflict(
            "tensorboard is not installed.\nRun `pip install 'prelowd-hpc[tensorboard]'`.", "tensorboard"
        )
    # Most studies need neither numpy nor h5py to load.
    if any(dataset.has_files or dataset.pretrained for dataset in study.datasets):
        from prelowd_hpc.experiments.study.data_checks import check_data

        check_data(study)


def load_metrics(names: list[str]) -> tuple[Metric, ...]:
    """The metrics of these names or plugin files, with those that are always scored."""
    document = Document({"evaluation": {"metrics": [name.strip() for name in names]}}, {(): "--metrics"})
    read_plugins(document)
    try:
        return cases.metrics_of(validate(Evaluation, document, ("evaluation",)))
    except SettingsConflict as conflict:
        raise conflict.located(document) from None
