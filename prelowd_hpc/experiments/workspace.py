"""The workspace: the folder that holds a study with its data, models and results."""

import contextlib
import logging
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from prelowd_hpc.errors import DamagedError, InputError
from prelowd_hpc.experiments.site import Site, dump_site, load_site
from prelowd_hpc.experiments.study.documents import ORIGIN, dump, read_study, relative_to
from prelowd_hpc.experiments.study.expansion import grid_runs, tasks_for, with_inputs
from prelowd_hpc.experiments.study.schema import Study, with_value
from prelowd_hpc.experiments.study.tasks import Run, Task, short_hash
from prelowd_hpc.io.files import write_text
from prelowd_hpc.io.records import read_record, write_record
from prelowd_hpc.migrations.studies import former_defaults
from prelowd_hpc.plugins.code import Code, trust_code

log = logging.getLogger(__name__)


_NUMERICAL_SECTIONS = ("data", "source", "target", "model", "training", "pretraining", "split", "rate")
_HARMLESS = {"compile", "test"}  # neither changes a trained model


def differences(old: Study, new: Study) -> Iterator[str]:
    """Describe each setting that differs between two studies and would change their data or trained models."""
    for section in _NUMERICAL_SECTIONS:
        for (key, before), (_, now) in zip(getattr(old, section), getattr(new, section), strict=True):
            if key not in _HARMLESS and _comparable(before) != _comparable(now):
                yield f"{section}.{key}: {_comparable(before)} there, {_comparable(now)} now"


def _comparable(value: Any) -> Any:
    return f"text {value.sha256[:8]}" if isinstance(value, Code) else value


def _with_former_defaults(study: Study, stored: Study, root: Path) -> Study:
    """Keep the workspace's value of each setting that the study leaves to a default that has changed since."""
    kept = []
    for name, key, former in former_defaults(root):
        section, value = getattr(study, name), getattr(getattr(stored, name), key)
        if key not in section.model_fields_set and getattr(section, key) not in (former, value):
            study = with_value(study, f"{name}.{key}", value)
            kept.append(f"{name}.{key}: {value}")
    if kept:
        log.info("%s keeps the settings that it began with, whose defaults have changed: %s.", root, ", ".join(kept))
    return study


RESULT = "result.json"
MODEL = "model.safetensors"
CHECKPOINT = "checkpoint.safetensors"
SCORING = "checkpoint-evaluation.json"
HISTORY = "history.npz"
EXAMPLE = "example.npz"
FORECAST = "forecast.nc"
LEARNED = "learned.json"
LOG = "log.txt"
BOARD = "tensorboard"


class Workspace:
    """A study and its folder. Making one writes nothing.

    Args:
        study: What to compute.
        root: The folder. By default `runs/<name>`.
    """

    def __init__(self, study: Study, root: str | Path | None = None) -> None:
        if root is None:
            name = unicodedata.normalize("NFC", study.name)
            root = Path("runs", re.sub(r"[^\w.-]+", "-", name).strip(".-")[:100] or "study")
        self.study = study
        self.root = Path(root).expanduser().resolve()
        self._folders: dict[str, Path] = {}

    @classmethod
    def open(cls, root: str | Path) -> "Workspace":
        """The workspace in an existing folder, with the study that is stored there."""
        path = Path(root).expanduser() / "study.yaml"
        if not path.is_file():
            hint = f"Did you mean runs/{root}?" if Path("runs", root, "study.yaml").is_file() else ""
            hint = hint or "Give the folder that `prelowd run` or `submit` made, by default runs/<name>."
            raise InputError(f"{root} is not a workspace: it has no study.yaml. {hint}")
        return cls(read_study(path), root)

    @classmethod
    def of(cls, study: Study, root: str | Path | None = None) -> "Workspace":
        """The workspace of a study that was just loaded, and that an earlier release may have begun in `root`."""
        new = cls(study, root)
        try:
            stored = cls.open(new.root).study
        except InputError:
            return new
        if any(dataset.files for dataset in study.datasets):
            from prelowd_hpc.experiments.study.rereading import continued

            study = continued(stored, study)
        return cls(_with_former_defaults(study, stored, new.root), new.root)

    @cached_property
    def runs(self) -> list[Run]:
        """A run for each point of the grid. Where a swept setting has no effect, several have the same id."""
        return grid_runs(self.study)

    @cached_property
    def tasks(self) -> list[Task]:
        """Every dataset, pretraining and fine-tuning of the study, once each and after its inputs."""
        return tasks_for(self.runs)

    def folder(self, task: Task) -> Path:
        """A task's folder. Datasets and pretrainings lie in the study's `store`, unless the workspace has them."""
        if task.id not in self._folders:
            kind = "data" if task.stage == "generate" else "tasks"
            folder = self.root.joinpath(kind, task.id)
            if self.study.store and task.stage != "finetune" and not folder.exists():
                folder = Path(self.study.store, kind, task.id)
            self._folders[task.id] = folder
        return self._folders[task.id]

    def check_vacant(self) -> None:
        """Refuse a folder that is no workspace yet, if it has a study.yaml or site.yaml that would be replaced."""
        theirs = [name for name in ("study.yaml", "site.yaml") if os.path.lexists(self.root / name)]
        if theirs and not self._has_begun():
            raise InputError(
                f"{self.root} is not a workspace, and making it one would replace its {' and '.join(theirs)}.\n"
                "Give --out another folder, such as a new one inside it."
            )

    def _has_begun(self) -> bool:
        root = self.root
        if any(any(root.glob(f"{kind}/*{'[0-9a-f]' * 12}*")) for kind in ("requests", "data", "tasks")):
            return True
        with contextlib.suppress(InputError, FileNotFoundError):  # a first command may have stored just the study
            return (root / "study.yaml").read_bytes() == dump(Workspace.open(root).study, relative_to(root)).encode()
        return False

    def check_compatible(self, *, replace: bool = False) -> None:
        """Refuse a study whose numbers would differ from those of the study that is here already."""
        if self.root.exists() and not self.root.is_dir():
            raise InputError(f"{self.root} is a file. Give --out a folder.")
        if replace or not (self.root / "study.yaml").exists():
            return
        if changes := list(differences(Workspace.open(self.root).study, self.study)):
            raise InputError(
                f"{self.root} holds a study with other settings:\n  " + "\n  ".join(changes) + "\n"
                "Use --out for another folder, or --replace to change this one's study; that deletes nothing."
            )

    def remember(self, tasks: Iterable[Task]) -> None:
        """Store the study, and add these tasks to those that `resume` will finish.

        A stored study that differs is kept in `earlier/`.
        """
        path, text = self.root / "study.yaml", dump(self.study, relative_to(self.root))
        old = path.read_text(encoding="utf-8") if path.exists() else None
        if old != text:
            if old:
                write_text(self.root / "earlier" / f"study-{short_hash(old)}.yaml", old)
            if text != dump(self.study):
                write_record(self.root / ORIGIN, {"folder": str(self.root)})
            write_text(path, text)
        for code in filter(None, (self.study.model.file, *(method.file for method in self.study.methods.values()))):
            for folder in {self.root, Path(self.study.store or self.root)}:
                trust_code(folder, code.sha256, code.model_dump())
        # One file per request: two commands at once cannot lose each other's.
        ids = sorted(task.id for task in tasks)
        request = self.root / "requests" / f"{short_hash(ids)}.json"
        if not (request.exists() and _requested(request) == ids):
            write_record(request, {"tasks": ids})

    def asked(self, among: list[Task] | None = None) -> list[Task]:
        """The tasks that any command has requested, with their inputs. `among` limits them to these fine-tunings."""
        ids = {name for path in self.root.glob("requests/*.json") for name in _requested(path)}
        if among is not None:
            ids &= {task.id for task in among if task.stage == "finetune"}
        return with_inputs(self.tasks, ids)

    def remember_site(self, site: Site) -> None:
        """Store the site profile for `resume`. A stored one that differs is kept in `earlier/`."""
        path, text = self.root / "site.yaml", dump_site(site)
        if path.exists() and (old := path.read_text(encoding="utf-8")) != text:
            write_text(self.root / "earlier" / f"site-{short_hash(old)}.yaml", old)
        write_text(path, text)

    def site(self) -> Site | None:
        """The site profile of the last submission, if there was one."""
        return load_site(self.root / "site.yaml") if (self.root / "site.yaml").exists() else None


def _requested(path: Path) -> list[str]:
    try:
        return read_record(path)["tasks"]
    except DamagedError as error:
        log.warning("%s It said what to run: repeat that `run` or `submit`, or use `resume --all`.", error)
        return []
