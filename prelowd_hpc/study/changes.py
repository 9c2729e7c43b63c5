"""A study beside the one that its workspace holds."""

import logging
from collections.abc import Iterator
from typing import Any

from prelowd_hpc.specs.code import Code
from prelowd_hpc.study.files import Supplied
from prelowd_hpc.study.schema import Study

log = logging.getLogger(__name__)

_NUMERICAL_SECTIONS = ("data", "source", "target", "model", "training", "pretraining", "split", "rate")
_TAKEN = {"compile", "test"}  # neither changes a trained model


def differences(old: Study, new: Study) -> Iterator[str]:
    """The settings by which their numbers would differ."""
    for section in _NUMERICAL_SECTIONS:
        for (key, before), (_, now) in zip(getattr(old, section), getattr(new, section), strict=True):
            if key not in _TAKEN and _comparable(before) != _comparable(now):
                yield f"{section}.{key}: {_comparable(before)} there, {_comparable(now)} now"


def _comparable(value: Any) -> Any:
    return f"text {value.sha256[:8]}" if isinstance(value, Code) else value


def continued(old: Study, new: Study) -> Study:
    """Format 1 took no vectors or boundaries from files. Work that it began goes on that way, and keeps its ids."""
    paths = {one.path: one.known for family in old.datasets for one in family.files.values() if one.is_of_format_1}
    plain = {files.known for family in old.datasets for files in family.files.values() if files.is_of_format_1}
    families = []
    for family in new.datasets:
        for role, files in family.files.items():
            facts = files.supplied or Supplied()
            if (before := paths.get(files.path)) and before != files.known:
                log.warning(
                    "%s gives other values than when this workspace began, so its runs are made anew. If it is the "
                    "same file, its dimensions are now read by name; `axes: ntxy` or the like would keep the old runs.",
                    files.path[0],
                )
            if (
                files.known in plain
                and (facts.vectors or facts.boundaries)
                and not (family.vectors or family.boundaries)
            ):
                log.warning(
                    "%s states vectors or boundaries, which this workspace's runs were made without. "
                    "To use them, give --out another folder.",
                    files.path[0],
                )
                family = family.model_copy(update={role: files.model_copy(update={"supplied": None})})
        families.append(family)
    return new.model_copy(update={"datasets": tuple(families)})
