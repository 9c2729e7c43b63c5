"""Taking a saved model into the workspace, in place of a pretraining."""

import time
from pathlib import Path

from prelowd_hpc.data.shards import sha256
from prelowd_hpc.errors import InputError
from prelowd_hpc.models.authors import load_state_dict
from prelowd_hpc.models.files import load_model, save_with_history
from prelowd_hpc.study.tasks import Adoption
from prelowd_hpc.workspace.layout import MODEL, RESULT
from prelowd_hpc.workspace.records import write_record


def adopt(task: Adoption, folder: Path) -> None:
    started, path = time.monotonic(), Path(task.file.path)
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    model = load_model(path) if is_safetensors else load_state_dict(path)
    if sha256(path) != task.file.sha256:
        raise InputError(f"{path} has changed since the study was read. Run or submit the study again.")
    # C0 is built from the study's settings, and a comparison with another architecture would mislead.
    wanted = task.model.model_dump(exclude={"kind", *(["share_axes"] if model.arguments["dims"] == 1 else [])})
    if differing := [f"{key}: {model.arguments[key]}" for key in wanted if model.arguments[key] != wanted[key]]:
        raise InputError(f"{path} differs from the study's model. Set model: {{{', '.join(differing)}}}.")
    save_with_history(model, folder / MODEL, {"id": task.id})
    record = {"id": task.id, "stage": task.stage, **task.coordinates, "settings": task.settings, "file": str(path)}
    write_record(folder / RESULT, record | {"errors": {}, "wall_seconds": time.monotonic() - started})
