"""The kinds of model that a file may hold. The names are stored, so none may change."""

from typing import Any

import torch
from torch import Tensor

from prelowd_hpc.models.ffno import FFNO
from prelowd_hpc.models.fno import FNO
from prelowd_hpc.models.multipliers import Multipliers
from prelowd_hpc.models.operator import Operator
from prelowd_hpc.models.split import Split

KINDS: dict[str, type[Operator]] = {model.kind: model for model in (FFNO, FNO, Split, Multipliers)}


def from_weights(kind: str, arguments: dict[str, Any], weights: dict[str, Tensor]) -> Operator:
    """A model that owns `weights`. It draws no random numbers."""
    with torch.device("meta"):
        model = KINDS[kind](**arguments)
    model.load_state_dict(weights, assign=True)
    return model
