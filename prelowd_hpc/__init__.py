"""Learn a PDE from 1D data and forecast in 2D or 3D, from a notebook or as a whole study on Slurm.

The names in `__all__` are the public interface; the submodules are not. They load on first use, so that importing
the package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from prelowd_hpc.version import __version__

if TYPE_CHECKING:
    from prelowd_hpc.api.discover import discover
    from prelowd_hpc.api.rollout import evaluate, rollout
    from prelowd_hpc.api.train import train
    from prelowd_hpc.architectures.ffno.ffno import FFNO
    from prelowd_hpc.errors import PrelowdError
    from prelowd_hpc.experiments.study.loading import load_study
    from prelowd_hpc.io.read import read
    from prelowd_hpc.operators.model_files import load_model, save_model
    from prelowd_hpc.operators.transfer import transfer
    from prelowd_hpc.study_api import collate, run

__all__ = [
    "FFNO",
    "PrelowdError",
    "__version__",
    "collate",
    "discover",
    "evaluate",
    "load_model",
    "load_study",
    "read",
    "rollout",
    "run",
    "save_model",
    "train",
    "transfer",
]

_HOMES = {
    "FFNO": "architectures.ffno.ffno",
    "PrelowdError": "errors",
    "collate": "study_api",
    "discover": "api.discover",
    "evaluate": "api.rollout",
    "load_model": "operators.model_files",
    "load_study": "experiments.study.loading",
    "read": "io.read",
    "rollout": "api.rollout",
    "run": "study_api",
    "save_model": "operators.model_files",
    "train": "api.train",
    "transfer": "operators.transfer",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
