"""Loading a user's study, with a look at all the files that it names: their contents are part of its identity."""

import importlib.util
from collections.abc import Iterable
from pathlib import Path

from prelowd_hpc.config.settings import Conflict, validate
from prelowd_hpc.config.yaml_file import Document, Mistake
from prelowd_hpc.errors import InputError
from prelowd_hpc.loading.completion import complete
from prelowd_hpc.loading.own_parts import read_parts
from prelowd_hpc.specs.metric import Metric
from prelowd_hpc.study import chosen
from prelowd_hpc.study.loading import checked, read_document
from prelowd_hpc.study.schema import Study
from prelowd_hpc.study.sections import Evaluation


def load_study(study: str | Path, overrides: Iterable[str] = ()) -> Study:
    """Read a study file, or a shipped study by name. Overrides read like `training.iterations=200`."""
    overrides = [overrides] if isinstance(overrides, str) else [*overrides]
    try:
        return _loaded(study, overrides)
    except Mistake as mistake:
        if mistake.place.startswith("--set "):
            raise
        # An override can make a line wrong through any number of other settings. Only loading without it shows that.
        for count in reversed(range(len(overrides))):
            if _is_sound(study, overrides[:count]):
                raise Mistake(f"--set {overrides[count]}", mistake.text) from None
        raise


def _is_sound(study: str | Path, overrides: list[str]) -> bool:
    try:
        _loaded(study, overrides)
    except InputError:
        return False
    return True


def _loaded(study: str | Path, overrides: list[str]) -> Study:
    complete(document := read_document(study, overrides))
    return checked(document, _vet)


def _vet(study: Study) -> None:
    if study.tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise Conflict("tensorboard is not installed.\nRun `pip install 'prelowd-hpc[tensorboard]'`.", "tensorboard")
    # Most studies need neither numpy nor h5py to load.
    if any(family.has_files or family.pretrained for family in study.datasets):
        from prelowd_hpc.loading.vetting import vet

        vet(study)


def load_metrics(names: list[str]) -> tuple[Metric, ...]:
    """As a study's `evaluation.metrics` would give them."""
    document = Document({"evaluation": {"metrics": [name.strip() for name in names]}}, {(): "--metrics"})
    read_parts(document)
    try:
        return chosen.metrics(validate(Evaluation, document, ("evaluation",)))
    except Conflict as conflict:
        raise conflict.located(document) from None
