"""Finding the validation and test trajectories that a study's runs, or their sources, train on."""

import contextlib
import json
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from prelowd_hpc.errors import DamagedError, InputError
from prelowd_hpc.experiments.study.contents import examine
from prelowd_hpc.experiments.study.tasks import DataImport, DataTask, EvalSpec, Generation, ModelImport, Run
from prelowd_hpc.experiments.task_state import read_state
from prelowd_hpc.experiments.workspace import MODEL, Workspace
from prelowd_hpc.io.digests import Digests, Hashes, TrainingData, hash_snapshots
from prelowd_hpc.io.files import atomic
from prelowd_hpc.io.model_description import read_description
from prelowd_hpc.io.shards import ShardedDataset

_VALUES_AT_ONCE = 2**22


def seed_digests(data: Generation, rows: Sequence[int]) -> Digests:
    """Identify generated trajectories by their equation and random numbers, whatever their grid and time step."""
    problem = [data.pde, data.coefficient, data.parameters, data.domain.boundaries, data.domain.fixed_values]
    name = json.dumps([*problem, data.seed, data.lines_of, data.for_test], sort_keys=True).encode()
    offset = hash_snapshots(np.frombuffer(name, np.uint8)[None, None])
    return Digests(offset + 2 * np.array(rows, np.uint64)[:, None] + np.arange(2, dtype=np.uint64))


def recorded_in(model: Path) -> TrainingData | None:
    """What a model's file says that it has trained on, or None if the file cannot be read."""
    try:
        with safetensors.safe_open(model, "numpy") as file:
            return TrainingData.from_json(read_description(file.metadata(), model).get("trained_on"))
    except (OSError, DamagedError, safetensors.SafetensorError):
        return None


class Leaks:
    """Compares held-out trajectories with all that a run could draw, so that the verdict does not depend on its seed.

    Data is read from the workspace's shards, else from the user's files. What is in neither place is not compared.
    """

    def __init__(self, workspace: Workspace | None = None) -> None:
        self._workspace = workspace
        self._digests: dict[str, Digests | None] = {}

    def among(self, runs: Iterable[Run]) -> dict[str, str]:
        """Describe the first leak of each run that has one, by the run's id."""
        verdicts: dict[tuple[Any, ...], str | None] = {}
        found = {}
        for run in filter(could_leak, runs):
            sources = [one.id if isinstance(one, ModelImport) else (one.data.id, one.held_out) for one in run.parents]
            key = (*((spec.data.id, spec.rows) for spec in run.eval_specs), *sources, run.samples > 0)
            if key not in verdicts:
                verdicts[key] = next(self._of(run), None)
            if verdict := verdicts[key]:
                found[run.id] = verdict
        return found

    def repeats(self, spec: EvalSpec, data: DataTask, rows: Sequence[int]) -> dict[int, int]:
        """For each of the held-out trajectories that is among these rows of `data`, the row that it repeats."""
        if data.dims != spec.data.dims or not rows:
            return {}
        if (held_out := self._digests_of(spec.data)) is None or (used := self._digests_of(data)) is None:
            return {}
        return {spec.rows[one]: rows[other] for one, other in used[rows].repeated_in(held_out[spec.rows]).items()}

    def _of(self, run: Run) -> Iterator[str]:
        used = [("target", run.data, training_rows(run))] if run.samples else []
        used += [("source", one.data, training_rows(one)) for one in run.parents if isinstance(one, Run)]
        for spec in run.eval_specs:
            purpose = "the test" if spec.is_test else "validation"
            role = "test" if spec.data is not run.data else "target"
            for other_role, data, rows in [*used, *[("target", run.data, run.held_out)] * spec.is_test]:
                if repeats := self.repeats(spec, data, rows):
                    row, other = next(iter(repeats.items()))
                    yield (
                        f"{_named(spec.data, row, role)} repeats snapshots of {_named(data, other, other_role)}, so "
                        f"its error would be too low. That holds for {len(repeats)} of the {len(spec.rows)} held out "
                        f"for {purpose}.\nTake the repeats out of one of them."
                    )
            for saved in (one for one in run.parents if isinstance(one, ModelImport)):
                if trained := self._trained_on(saved, run, spec):
                    yield (
                        f"{saved.file.path} has trained on {_named(spec.data, trained[0], role)}, so its error would "
                        f"be too low. That holds for {len(trained)} of the {len(spec.rows)} held out for {purpose}.\n"
                        f"Hold out other {'data: change data.seed' if isinstance(spec.data, Generation) else 'files'}."
                    )

    def _trained_on(self, saved: ModelImport, run: Run, spec: EvalSpec) -> list[int]:
        if saved.file.dims != spec.data.dims:
            return []
        # The copy in the workspace counts, since the user's file may have changed. The run's model inherits from it.
        paths = [self._workspace.folder(task) / MODEL for task in (saved, run)] if self._workspace else []
        record = next(filter(None, map(recorded_in, paths or [Path(saved.file.path)])), TrainingData())
        rows = record.rows_in(seed_digests(spec.data, spec.rows)) if isinstance(spec.data, Generation) else []
        if record.datasets and (digests := self._digests_of(spec.data)):
            rows += record.rows_in(digests[spec.rows])
        return [spec.rows[row] for row in sorted(set(rows))]

    def _digests_of(self, data: DataTask) -> Digests | None:
        if data.id not in self._digests:
            hashes = self._from_shards(data) or (_from_files(data) if isinstance(data, DataImport) else [])
            self._digests[data.id] = Digests.from_hashes(np.concatenate(hashes)) if hashes else None
        return self._digests[data.id]

    def _from_shards(self, data: DataTask) -> list[Hashes]:
        if not (self._workspace and read_state(self._workspace, data).usable):
            return []
        dataset, cache = ShardedDataset(self._workspace.folder(data)), self._workspace.root / "cache" / "digests"
        return [_of_shard(dataset, entry, cache / f"{entry['sha256']}.npz") for entry in dataset.manifest["shards"]]


def training_rows(run: Run) -> list[int]:
    """The trajectories of the run's data that it draws its samples from."""
    if not run.samples:
        return []
    return [row for row in range(run.data.samples - run.reserved) if row not in run.held_out]


def could_leak(run: Run) -> bool:
    """Whether a run's held-out data might be trained on: it or its source uses a user's files, model or solver.

    Built-in equations are safe. Each trajectory has its own random numbers, and a source holds out its target's.
    """
    tasks = [*run.inputs, *(data for parent in run.parents for data in parent.inputs)]
    return any(one.equation.digest if isinstance(one, Generation) else not isinstance(one, Run) for one in tasks)


def _of_shard(dataset: ShardedDataset, entry: dict[str, Any], cached: Path) -> Hashes:
    with contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(cached) as kept:
        return kept["hashes"]
    hashes = np.empty((entry["count"], dataset.shape[1]), np.uint64)
    at_once = max(1, _VALUES_AT_ONCE // int(np.prod(dataset.shape[2:])))
    for row, into in enumerate(hashes, entry["first"]):
        with dataset.opened(row) as read:
            for times in (slice(start, start + at_once) for start in range(0, len(into), at_once)):
                into[times] = hash_snapshots(read(times))
    with contextlib.suppress(OSError), atomic(cached) as temporary, temporary.open("wb") as file:
        np.savez(file, hashes=hashes)
    return hashes


def _from_files(data: DataImport) -> list[Hashes]:
    """The hashes of each file's snapshots, or an empty list if a file has gone or has changed."""
    with contextlib.suppress(InputError):
        found = [examine(part) for part in data.parts if part.are_there]
        if [one.content for one in found] == [part.known for part in data.parts]:
            return [one.findings.hashes for one in found]
    return []


def _named(data: DataTask, row: int, role: str) -> str:
    if isinstance(data, Generation):
        return f"trajectory {row} of the generated {role} data"
    files = data.parts[-1]
    if row < (before := data.samples - files.known.shape[0]):
        files, role, before = data.parts[0], "validation", 0
    more = f" and the {len(files.path) - 1} after it" if len(files.path) > 1 else ""
    return f"trajectory {row - before} of the {role} file {files.path[0]}{more}"
