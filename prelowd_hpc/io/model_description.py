"""The header of a model's file, which describes the model well enough to build it again and holds no code."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from prelowd_hpc.errors import DamagedError, InputError
from prelowd_hpc.io.records import unseal
from prelowd_hpc.migrations.models import upgrade_model_header
from prelowd_hpc.numerics.domain import Domain

FORMAT_VERSION = 3  # of models and checkpoints


def read_description(metadata: dict[str, str] | None, path: Path) -> dict[str, Any]:
    """Check and parse the header in the metadata of the safetensors file `path`, and upgrade it if it is old."""
    if "prelowd" not in (metadata := metadata or {}):
        raise DamagedError(f"{path} is damaged, or was not saved by prelowd: it has no description.")
    return upgrade_model_header(*unseal(metadata["prelowd"], path, FORMAT_VERSION))


@dataclass(frozen=True)
class ModelDescription:
    """All that is needed to build a model again, apart from its weights.

    Attributes:
        kind: The name of its architecture, or of a method that has a model of its own.
        domain: Its channels, boundary conditions and training grid.
        options: The arguments of that plugin's `build`.
        scale: How its inputs are normalised, as in a study's `model.scale`.
        predicts: `state`, or `change` for the difference from its input.
        code: For a user's plugin, the kind, name and digest of its file.
        source: The model that a method's own is built around, such as the 1D model of a splitting.
        conserve: Whether fields keep their mean where the training data does.
    """

    kind: str
    domain: Domain
    options: dict[str, Any]
    scale: str = "none"
    predicts: str = "state"
    code: dict[str, str] | None = None
    source: "ModelDescription | None" = None
    conserve: bool = False

    def stored(self) -> dict[str, Any]:
        """Its part of the header."""
        return {"model": dataclasses.asdict(self)}

    @classmethod
    def of(cls, about: dict[str, Any], path: Path) -> "ModelDescription":
        """The description in the header of the file `path`."""
        if "model" not in about:
            raise InputError(f"{path} is not a model that this release knows. Give the path of a model.safetensors.")
        return TypeAdapter(cls).validate_python(about["model"])
