"""State dicts of the FFNO in the paper's own code (BaratiLab/PreLowD)."""

import pickle
import re
from pathlib import Path

import torch
from torch import Tensor

from prelowd_hpc.architectures.ffno.ffno import FFNO
from prelowd_hpc.errors import InputError
from prelowd_hpc.operators.building import build_with_weights
from prelowd_hpc.operators.operator import Operator

_RENAMED = {"fourier_weight": "fourier", "feedforward.layers.0": "ff1", "feedforward.layers.2": "ff2"}


def load_state_dict(path: Path) -> Operator:
    """Build an FFNO from the authors' state dict at `path`. Its sizes are read from the weights' shapes."""
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, IndexError, KeyError) as error:
        raise InputError(
            f"{path} is not a model.safetensors or a whole state dict. A pickled model is never loaded: where its code "
            "runs, write torch.save(model.state_dict(), FILE)."
        ) from error
    try:
        weights = _renamed(state)
        (width, _, modes, _), channels = weights["layers.0.fourier.0"].shape, weights["lift.weight"].shape[1]
        axes = sum(name.startswith("layers.0.fourier.") for name in weights)
        layers = sum(name.endswith("ff1.bias") for name in weights)
        sizes = {"width": width, "modes": modes, "layers": layers, "channels": channels, "share_axes": axes == 1}
        return build_with_weights(lambda: FFNO(axes, readout="branch", **sizes), weights, built_in=True)  # type: ignore[arg-type]
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is not a state dict of the authors' FFNO with two feed-forward layers of factor 2 and the same "
            "variables in and out. Give such a one, or a model.safetensors."
        ) from error


def _renamed(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert a state dict of the PreLowD authors' code to this package's `FFNO`, in float32.

    Their code has a lifting layer and a readout per variable, and sums the lifted features. Here the variables are
    channels, so the weights are concatenated and the lifting layers' biases summed.
    """
    names = [found[1] for key in state if (found := re.fullmatch(r"projector\.in_projector\.(.+)\.weight", key))]

    def ends(side: str, part: str) -> list[Tensor]:
        return [state[f"projector.{side}_projector.{name}.{part}"] for name in names]

    weights = {
        "lift.weight": torch.cat(ends("in", "weight"), 1),
        "lift.bias": torch.stack(ends("in", "bias")).sum(0),
        "readout.weight": torch.cat(ends("out", "weight")),
        "readout.bias": torch.cat(ends("out", "bias")),
    }
    for key, value in state.items():
        if not key.startswith("projector."):
            weights[re.sub("|".join(map(re.escape, _RENAMED)), lambda old: _RENAMED[old[0]], key)] = value
    return {name: weight.float().clone() for name, weight in weights.items()}
