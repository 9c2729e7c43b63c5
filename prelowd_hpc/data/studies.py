"""Loading a user's study. It lives here because the data files that a study names are part of its identity."""

from collections.abc import Iterable
from pathlib import Path

from prelowd_hpc.study.datasets import Content, Files
from prelowd_hpc.study.loading import read_study
from prelowd_hpc.study.schema import Study


def load_study(study: str | Path, overrides: Iterable[str] = ()) -> Study:
    """Read a study file, or a shipped study by name. Overrides read like `training.iterations=200`."""
    return read_study(study, [overrides] if isinstance(overrides, str) else overrides, _describe)


def _describe(files: Files) -> Content:
    from prelowd_hpc.data.outside.content import describe  # most studies need neither numpy nor h5py to load

    return describe(files)
