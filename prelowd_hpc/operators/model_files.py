"""Tensors in safetensors files, with a versioned description and a checksum. Nothing is ever unpickled."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from prelowd_hpc.errors import DamagedError, InputError
from prelowd_hpc.io.digests import TrainingData
from prelowd_hpc.io.files import atomic
from prelowd_hpc.io.model_description import FORMAT_VERSION, ModelDescription, read_description
from prelowd_hpc.io.outputs import OutputFile
from prelowd_hpc.io.records import seal
from prelowd_hpc.numerics.data_info import DataInfo
from prelowd_hpc.operators.building import build_method_model, build_operator, build_with_weights, plugin_of, weights_of
from prelowd_hpc.operators.operator import Operator
from prelowd_hpc.plugins.architecture import Architecture, ModelSpec
from prelowd_hpc.plugins.code import Code, trusted_code
from prelowd_hpc.plugins.method import Method

log = logging.getLogger(__name__)

FindPlugin = Callable[[ModelDescription], Architecture | Method]

_FINDINGS = ("held_out", "fields_with_sources")  # attributes of a model that are saved with it


def save_tensors(path: Path, tensors: Mapping[str, Tensor], about: dict[str, Any]) -> None:
    """Write tensors by name, with the JSON header `about` and a checksum, atomically.

    Complex tensors are stored as real ones with a last axis of two.
    """
    stored, seen = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        tensor = tensor.clone() if tensor.untyped_storage().data_ptr() in seen else tensor  # tied weights
        seen.add(tensor.untyped_storage().data_ptr())
        stored[name] = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    about = about | {"complex": [name for name, tensor in tensors.items() if tensor.is_complex()]}
    content = safetensors.torch.save(stored, {"prelowd": seal(about | {"sha256": _digest(stored)}, FORMAT_VERSION)})
    with atomic(path) as temporary:
        temporary.write_bytes(content)


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Read the tensors and the header that `save_tensors` wrote. Raises DamagedError if the checksum differs."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            about = read_description(file.metadata(), path)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
    except safetensors.SafetensorError as error:
        raise DamagedError(f"{path} is damaged, or is not a safetensors file: {error}.") from error
    if about.pop("sha256") != _digest(tensors):
        raise DamagedError(f"{path} is damaged: its tensors do not match their checksum.")
    return tensors | {name: torch.view_as_complex(tensors[name]) for name in about.pop("complex", ())}, about


def save_model(model: nn.Module, path: str | Path, *, overwrite: bool = False) -> None:
    """Write a model to a safetensors file, with its grid, time step, units and the digests of its training data.

    Args:
        model: One that `load_model` would rebuild as it is. Any other is refused.
        path: Where to write. A file that this function wrote there before is replaced.
        overwrite: Whether to replace any other file, a run's trained model included.
    """
    model = getattr(model, "_orig_mod", model)  # of torch.compile
    with OutputFile(Path(path), overwrite).writing() as temporary:
        save_with_history(check_storable(model), temporary, None)


def load_model(path: str | Path, code: str | Path | Iterable[str | Path] = ()) -> Operator:
    """Load a saved model, on the CPU. Nothing is unpickled, and no code is run that you have not named.

    Args:
        path: A file from `save_model` or `prelowd fit`, or a run's `model.safetensors`.
        code: The Python files of a model that is not built in. They are needless for one in a workspace that you ran.

    Returns:
        A `torch.nn.Module` from (batch, channels, *grid) to the next snapshot, in the data's own units.
    """
    return open_model(path, code)[0]


def open_model(path: str | Path, code: str | Path | Iterable[str | Path]) -> tuple[Operator, dict[str, Any]]:
    """As `load_model`, with the record of its training."""
    if not Path(path).is_file():
        raise InputError(f"{path} is not a file. Give the path of a model.safetensors.")
    named = [Code.read(one) for one in ([code] if isinstance(code, str | Path) else code)]
    model, history = load_with_history(Path(path), named)
    model.adds_offsets, model.largest = True, history.get("largest") or ()
    return model, history


def training_data(model: Operator) -> TrainingData:
    """What the model and its sources have trained on, as far as that was recorded. It is saved with the model."""
    return vars(model).get("trained_on", TrainingData(complete=False))


def set_training_data(model: Operator, record: TrainingData) -> None:
    """Attach the record that `training_data` returns."""
    vars(model)["trained_on"] = record


def save_with_history(model: Operator, path: Path, training: dict[str, Any] | None) -> None:
    """Write a model with the record of its `training`. Unlike `save_model`, this replaces any file at `path`."""
    about = {"kind": model.kind, **model.description.stored(), "training": training}
    about |= {"data_info": dataclasses.asdict(model.data_info)} if model.data_info else {}
    about |= {"findings": json.dumps({name: getattr(model, name) for name in _FINDINGS})}  # as text, for infinity
    save_tensors(path, weights_of(model), about | {"trained_on": training_data(model).to_json()})


def load_with_history(path: Path, named: Iterable[Code] = ()) -> tuple[Operator, dict[str, Any]]:
    """Read a model and the record of its training. `named` holds the plugin files that may be run.

    The model takes values less its offsets, as in training. `open_model` gives one for physical values.
    """
    tensors, about = load_tensors(path)
    model = _rebuild(
        ModelDescription.of(about, path), tensors, lambda described: _plugin_for(described, path, list(named))
    )
    set_training_data(model, TrainingData.from_json(about.get("trained_on")))
    model.data_info = DataInfo.from_dict(about["data_info"]) if about.get("data_info") else None
    findings = json.loads(about.get("findings", "{}"))
    vars(model).update({name: findings.get(name) for name in _FINDINGS})
    return model.eval(), about["training"] or {}


def _rebuild(description: ModelDescription, weights: Mapping[str, Tensor] | None, find: FindPlugin) -> Operator:
    def make(one: ModelDescription) -> Operator:
        if isinstance(plugin := find(one), Method):
            return build_method_model(plugin, one.domain, make(one.source) if one.source else None, one.options)
        return build_operator(
            ModelSpec(plugin, one.options, one.scale, one.predicts, conserve=one.conserve), one.domain
        )

    built_in = not (description.code or (description.source and description.source.code))
    return build_with_weights(lambda: make(description), weights, built_in=built_in)


def _plugin_for(described: ModelDescription, path: Path, named: list[Code]) -> Architecture | Method:
    if described.code is None:
        if found := Architecture.built_in().get(described.kind) or Method.built_in().get(described.kind):
            return found
        raise InputError(f"{path} holds a {described.kind}, which this release does not know. Upgrade prelowd-hpc.")
    kind = Method if described.code["folder"] == Method.folder else Architecture
    digest, name = described.code["sha256"], described.code["file"]
    code = next((one for one in named if one.sha256 == digest), None)
    if code is None and (alike := [one for one in named if Path(one.path).name == name]):
        log.warning("%s is not the text that %s was trained with, so its numbers may differ.", alike[0].path, path)
        code = alike[0]
    if code is None and (remembered := trusted_code(path, digest)):
        code = Code(**remembered)
    if (code := code or kind.installed(described.kind)) is None:
        raise InputError(
            f"{path} needs the code of {name}, and opening a model runs none that you have not named.\n"
            f"Read that file, then name it: --code {name}, or load_model(path, code={name!r})."
        )
    return kind(described.kind, code)


def check_storable(model: nn.Module) -> Operator:
    """Return the model, or raise an InputError if `load_model` would not rebuild the same one from its file."""
    way_out = "Put it into a file with build(domain) and name that as model.file, or use torch.save on its state_dict."
    if not isinstance(model, Operator):
        raise InputError(f"A {type(model).__name__} is no model that load_model could rebuild. {way_out}")
    plugins = {one.kind: plugin_of(one) for one in (model, model.source) if one}
    blank = _rebuild(model.description, None, lambda described: plugins[described.kind])
    inherited = (
        type(model).__mro__[: type(model).__mro__.index(type(blank))] if isinstance(model, type(blank)) else None
    )
    overridden = [
        name for cls in inherited or () for name in vars(cls) if not name.startswith("__") and hasattr(blank, name)
    ]
    changed = sorted({str(entry[0]) for entry in _structure(model) ^ _structure(blank)})
    if inherited is None or overridden or changed or "forward" in vars(model):
        what = ", ".join([*overridden, *changed][:3]) or "forward"
        raise InputError(f"This {type(model).__name__} differs in {what} from what load_model would rebuild. {way_out}")
    return model


def _structure(model: nn.Module) -> set[tuple[object, ...]]:
    modules = {(name, type(one), "forward" in vars(one)) for name, one in model.named_modules() if name}
    return {*modules, *((name, value.shape) for name, value in weights_of(model).items())}


def _digest(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
