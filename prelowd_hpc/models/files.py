"""Tensors in safetensors files, with a versioned description and a checksum. Nothing is ever unpickled."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from prelowd_hpc.errors import DamagedError, InputError
from prelowd_hpc.models.kinds import KINDS, from_weights
from prelowd_hpc.models.operator import Operator
from prelowd_hpc.workspace.files import atomic
from prelowd_hpc.workspace.records import seal, unseal


def save_tensors(path: Path, tensors: Mapping[str, Tensor], about: dict[str, Any]) -> None:
    stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    content = safetensors.torch.save(stored, {"prelowd": seal(about | {"sha256": _digest(stored)})})
    with atomic(path) as temporary:
        temporary.write_bytes(content)


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            description = (file.metadata() or {}).get("prelowd")
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
    except safetensors.SafetensorError as error:
        raise DamagedError(f"{path} is damaged, or is not a safetensors file: {error}.") from error
    if description is None:
        raise DamagedError(f"{path} is damaged, or was not saved by prelowd: it has no description.")
    about = unseal(description, path)
    if about.pop("sha256") != _digest(tensors):
        raise DamagedError(f"{path} is damaged: its tensors do not match their checksum.")
    return tensors, about


def save_model(model: Operator, path: str | Path) -> None:
    """Write a file from which `load_model` rebuilds the model."""
    save_with_history(model, Path(path), None)


def load_model(path: str | Path) -> Operator:
    """The model in a `model.safetensors` file, on the CPU."""
    if not Path(path).is_file():
        raise InputError(f"{path} is not a file. Give the path of a model.safetensors.")
    return load_with_history(Path(path))[0]


def save_with_history(model: Operator, path: Path, training: dict[str, Any] | None) -> None:
    save_tensors(path, model.state_dict(), {"kind": model.kind, "arguments": model.arguments, "training": training})


def load_with_history(path: Path) -> tuple[Operator, dict[str, Any]]:
    tensors, about = load_tensors(path)
    if about.get("kind") not in KINDS:
        raise InputError(f"{path} is not a model that this release knows. Give the path of a model.safetensors.")
    return from_weights(about["kind"], about["arguments"], tensors), about["training"]


def _digest(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
