"""Every kind of model that format 2 could store, from data/format-2-models.tar.xz.

Release 0.1.0 made it from the studies `NAME.yaml` in it, each with its workspace `NAME/`, and recorded its own
predictions and task ids. Of `plain` and `own` it ran only a part. The models `saved/rate-all-terms-*` are R1 models in
which every term was then given a small random weight.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import DATA, invoke, results, run_in_process, snapshot

import prelowd_hpc as pl
from prelowd_hpc.experiments.task_state import read_states
from prelowd_hpc.experiments.workspace import Workspace
from prelowd_hpc.migrations import studies

WORKSPACES = ("plain", "rms", "own", "files", "adopted", "rates")


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    shutil.unpack_archive(DATA / "format-2-models.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path / "format-2-models")
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("folder", [*WORKSPACES, "saved"])
def test_a_stored_model_predicts_what_it_did_also_after_it_is_saved_again(recorded, folder):
    outputs = {path: pair for path, pair in np.load("outputs.npz").items() if path.startswith(folder)}
    assert set(outputs) == set(map(str, Path(folder).rglob("*.safetensors")))
    for path, (u, expected) in outputs.items():
        pl.save_model(stored := pl.load_model(path, code=["mine.py", "blend.py"]), "again.safetensors")
        for model in (stored, pl.load_model("again.safetensors", code=["mine.py", "blend.py"])):
            with torch.no_grad():
                found = model(torch.from_numpy(u))
            np.testing.assert_allclose(found, expected, atol=1e-6 + 1e-4 * abs(expected - u).max(), err_msg=path)


@pytest.mark.parametrize("name", WORKSPACES)
def test_the_stored_study_and_the_users_own_file_both_find_the_finished_runs(recorded, name):
    for workspace in (Workspace.open(name), Workspace.of(pl.load_study(f"{name}.yaml"), name)):
        workspace.check_compatible()
        assert sorted(task.id for task in workspace.tasks) == recorded["task_ids"][name]
        assert all(state.usable for state in read_states(workspace, workspace.asked()).values())
    workspace.remember([])  # stores it in the current format
    for workspace in (Workspace.open(name), Workspace.of(pl.load_study(f"{name}.yaml"), name)):
        assert sorted(task.id for task in workspace.tasks) == recorded["task_ids"][name]
    invoke("collate", name)


@pytest.mark.parametrize("name", WORKSPACES)
def test_one_line_gives_a_new_workspace_the_tasks_of_the_release(recorded, name):
    def ids(*overrides):
        return sorted(task.id for task in Workspace.of(pl.load_study(f"{name}.yaml", overrides), "new").tasks)

    assert ids("recipe=paper") == recorded["task_ids"][name]


def test_a_changed_default_holds_for_a_new_workspace_and_not_for_an_old_one(recorded, monkeypatch, caplog):
    """It is made to look as if the default weight decay had been 0.5 when the workspace began."""
    monkeypatch.setitem(studies._FORMER_DEFAULTS["training"], "weight_decay", 0.5)
    stored = Path("plain/study.yaml")
    stored.write_text(stored.read_text().replace("weight_decay: 0.01", "weight_decay: 0.5"))
    caplog.set_level("INFO", "prelowd_hpc")
    for _ in range(2):  # the second time, the stored study is in the current format
        workspace = Workspace.of(pl.load_study("plain.yaml"), "plain")
        assert (workspace.study.training.weight_decay, workspace.study.pretraining.weight_decay) == (0.5, 0.5)
        workspace.check_compatible()
        workspace.remember([])
    assert "training.weight_decay: 0.5" in caplog.text
    assert Workspace.of(pl.load_study("plain.yaml"), "new").study.training.weight_decay != 0.5
    with pytest.raises(pl.PrelowdError, match=r"weight_decay: 0\.5 there, 0\.01 now"):
        Workspace.of(pl.load_study("plain.yaml", ["training.weight_decay=0.01"]), "plain").check_compatible()


@pytest.mark.parametrize("name", ["plain", "own"])
def test_the_rest_of_a_study_gives_what_the_release_would_have_given(recorded, name):
    """`own` has a copy of that release's vector_burgers.py as its solver. The files of its plugins are gone."""
    for path in Path().glob("*.py"):
        path.unlink()
    before = snapshot(name, "*/*-*/*")
    run_in_process(Workspace.open(name))
    assert before.items() < snapshot(name, "*/*-*/*").items()
    for task, expected in recorded["remaining_errors"][name].items():
        found = results(name)[task]["errors"]["2"]["error_percent"]
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-3), task
