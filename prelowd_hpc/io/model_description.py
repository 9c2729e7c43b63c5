"""What a model's file says of the model: all that rebuilds it, and no code."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from prelowd_hpc.errors import DamagedError, InputError
from prelowd_hpc.io.records import unseal
from prelowd_hpc.migrations.models import upgrade_model_header
from prelowd_hpc.numerics.domain import Domain

FORMAT_VERSION = 3  # of files of tensors


def read_description(metadata: dict[str, str] | None, path: Path) -> dict[str, Any]:
    """From a safetensors file's metadata."""
    if "prelowd" not in (metadata := metadata or {}):
        raise DamagedError(f"{path} is damaged, or was not saved by prelowd: it has no description.")
    return upgrade_model_header(*unseal(metadata["prelowd"], path, FORMAT_VERSION))


@dataclass(frozen=True)
class ModelDescription:
    kind: str  # an architecture, or a method that has a model of its own
    domain: Domain
    options: dict[str, Any]  # of its `build`
    scale: str = "none"
    predicts: str = "state"
    code: dict[str, str] | None = None  # of the user's part: its `mark`
    source: "ModelDescription | None" = None  # of the model that a method's own is built around

    def stored(self) -> dict[str, Any]:
        return {"model": dataclasses.asdict(self)}

    @classmethod
    def of(cls, about: dict[str, Any], path: Path) -> "ModelDescription":
        """The description in the header of the file `path`."""
        if "model" not in about:
            raise InputError(f"{path} is not a model that this release knows. Give the path of a model.safetensors.")
        return TypeAdapter(cls).validate_python(about["model"])
