"""Stored studies whose files were read without their coordinates (`as_stored`): which of their runs remain valid."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prelowd_hpc.errors import InputError
from prelowd_hpc.experiments.study.cases import cases_of
from prelowd_hpc.experiments.study.contents import examine
from prelowd_hpc.experiments.study.datasets import DatasetConfig
from prelowd_hpc.experiments.study.documents import checked, read_document
from prelowd_hpc.experiments.study.expansion import grid_runs
from prelowd_hpc.experiments.study.files import READING, Files
from prelowd_hpc.experiments.study.loading import complete
from prelowd_hpc.experiments.study.schema import Study
from prelowd_hpc.experiments.study.spacing import check_steps
from prelowd_hpc.migrations.files import continued_dataset
from prelowd_hpc.settings.validation import SettingsConflict


def continued(old: Study, new: Study) -> Study:
    """Adapt the study `new` to the workspace that stores `old`, so that finished runs which are valid are kept."""
    datasets = []
    for dataset in new.datasets:
        before = next((one for one in old.datasets if _has_same_files(one, dataset)), None)
        entries = [one.model_dump(mode="json", exclude_none=True) for one in (before or dataset, dataset)]
        if (entry := continued_dataset(*entries)) and _are_unchanged(kept := DatasetConfig.model_validate(entry)):
            dataset = kept
        datasets.append(dataset)
    return new.model_copy(update={"datasets": tuple(datasets)})


def _has_same_files(old: DatasetConfig, new: DatasetConfig) -> bool:
    def options(dataset: DatasetConfig) -> dict[str, Any]:
        return {role: [getattr(files, key) for key in ("path", *READING)] for role, files in dataset.files.items()}

    return options(old) == options(new)


def _are_unchanged(dataset: DatasetConfig) -> bool:
    try:
        return all(examine(one).content == one.known for one in _files_of(dataset) if one.are_there)
    except InputError:
        return False


def misread(study: Study, stored_at: Path) -> dict[str, str]:
    """Find the datasets that an earlier release read without coordinates and boundaries, where that affects runs.

    Only files that are still there and unchanged can be checked.

    Returns:
        A warning for each such dataset, by its name.
    """
    doubtful = [one for one in study.datasets if any(files.as_stored and files.are_there for files in _files_of(one))]
    found = {}
    for dataset in filter(_are_unchanged, doubtful):
        old = study.model_copy(update={"datasets": (dataset,)})
        name = next(cases_of(old)).name
        if why := _why_others(old, stored_at):
            found[name] = (
                f"Do not trust the errors on {name}: its files were read without their coordinates and boundaries. "
                f"{' '.join(why.splitlines())} Run the study again, which keeps the runs that are not affected."
            )
    return found


def _why_others(old: Study, stored_at: Path) -> str | None:
    document = read_document(stored_at)
    document.values["datasets"] = [one.model_dump(mode="json", exclude_none=True) for one in old.datasets]
    try:
        complete(document)
        new = continued(old, checked(document))
        for case in cases_of(new):
            check_steps(case)
    except (InputError, SettingsConflict) as refusal:
        said = str(getattr(refusal, "text", refusal))
        for path in (path for files in _files_of(old.datasets[0]) for path in files.path):
            said = said.replace(path, Path(path).name)  # tables are passed on
        return f"They are now refused: {said}"
    ids = [{run.id for run in grid_runs(one)} for one in (old, new)]
    if not (others := ids[0] - ids[1]):
        return None
    read = [files for dataset in new.datasets for files in _files_of(dataset)]
    decided = [f"{Path(files.path[0]).name}: {one}" for files in read for one in files.own.decisions]
    return " ".join([f"That changes {len(others):,} of its {len(ids[0]):,} runs.", *decided])


def _files_of(dataset: DatasetConfig) -> Iterator[Files]:
    yield from dataset.files.values()
    yield from (lines.source for lines in dataset.rates or () if lines.source)
