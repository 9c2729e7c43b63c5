"""What later releases must keep: task ids, stored work, and the programs that follow their manuals."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import DATA, REPOSITORY, TINY, folder_of, invoke, log_of, numbers, prelowd, results, states

import prelowd_hpc as pl
from prelowd_hpc.experiments.study.expansion import expand
from prelowd_hpc.experiments.study.tasks import short_hash
from prelowd_hpc.experiments.task_state import read_state
from prelowd_hpc.experiments.workspace import Workspace
from prelowd_hpc.io.records import read_record, write_record

DIGESTS = {
    "beyond": "526f0a62148b",
    "beyond-3d": "ddac199cd8fb",
    "beyond-allen-cahn": "24ca497704f4",
    "beyond-burgers": "a0ef9134dfa7",
    "paper": "514d0b9538e2",
    "paper-cell": "d429f9cb0e68",
    "paper-long": "c69560ce885b",
    "paper-released": "28cbb17a5fd3",
    "paper-small": "75b33212f2a5",
    "paper-variants": "a2996d93a399",
    "quick": "c80e113b0f65",
}
ADDED = {
    "apebench": "8ae320850f4e",
    "apebench-baselines": "0cdcfa21f005",
    "apebench-baselines-3d": "a177a4ef38f9",
    "architectures": "c4030e716e51",
    "basin": "82c963aed3d2",
    "basin-stability": "26ba277418b5",
    "compose": "e67bab6cd7e1",
    "fast": "1a4348d3bbbd",
    "rates": "81ba767956c8",
    "rates-allen-cahn": "421430b79c25",
    "rates-basin": "d58c73c55bd2",
    "starter": "f674a320c9a9",
}


def task_ids(name):
    """A study on outside files is known by its kept copy, which says what those held."""
    kept = REPOSITORY / "results" / name / "study.yaml"
    return sorted(task.id for task in expand(pl.load_study(kept if name.startswith("apebench") else name)))


@pytest.mark.parametrize("name", DIGESTS | ADDED)
def test_the_shipped_studies_keep_their_task_ids(name):
    assert short_hash(task_ids(name)) == (DIGESTS | ADDED)[name]


@pytest.mark.parametrize("name", sorted(path.parent.name for path in REPOSITORY.glob("results/*/records.jsonl")))
def test_the_kept_results_are_those_of_the_shipped_study(name):
    kept = {
        json.loads(line)["id"] for line in (REPOSITORY / "results" / name / "records.jsonl").read_text().splitlines()
    }
    assert kept
    assert kept <= set(task_ids(name))


def test_a_program_from_the_manual_of_format_2_still_works(finished):
    """It uses each name that was public then, with every argument that the manual showed."""
    study = pl.load_study(TINY, ["keep_weights=true"])
    returned = pl.run(study, finished, only=["config=C0,C1"], workers=1, threads=1, stack=1, replace=False)
    frame, written = pl.collate(finished), pd.read_csv(finished / "tables" / "results.csv")
    assert list(returned["id"]) == list(frame["id"]) == list(written["id"])
    assert set(frame["id"]) == {name for name, result in results(finished).items() if result["config"]}

    model = pl.FFNO(dims=1, width=8, modes=4, layers=2, channels=1, share_axes=True, readout="residual")
    pl.save_model(model2d := pl.transfer(model, dims=2), "model.safetensors")
    loaded, u = pl.load_model("model.safetensors", code=[]), torch.randn(2, 1, 8, 10)
    torch.testing.assert_close(loaded(u), model2d(u), rtol=0, atol=0)
    assert (loaded(u).shape, loaded.domain.channels, loaded.domain.boundaries) == (u.shape, ("u",), ("periodic",) * 2)
    with pytest.raises(pl.PrelowdError):
        pl.load_study("no such study")


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(DATA / "format-1.tar.xz", tmp_path)
    return tmp_path / "format-1"


def test_a_workspace_of_format_1_opens_and_continues_from_its_checkpoint(stored):
    expected, before = json.loads((stored / "undisturbed.json").read_text()), numbers(stored)
    invoke("data", "verify", stored)
    invoke("report", stored)
    for path in stored.glob("tasks/*/model.safetensors"):
        model = pl.load_model(path)
        assert model(torch.ones(1, 1, *[12] * model.domain.dims)).isfinite().all()
    prelowd("resume", stored, "--local")
    assert "from step 7" in log_of(stored, "C1-n2")
    assert before.items() < numbers(stored).items()
    errors = {
        name: result["errors"]["5"]["error_percent"] for name, result in results(stored).items() if result["config"]
    }
    assert errors == pytest.approx(expected, rel=1e-2, abs=1e-3)  # processors round differently


@pytest.mark.parametrize(("last", "diverged"), [(116.0, False), (1500.0, True), (None, True)])
def test_a_result_of_format_1_gets_its_nrmse_and_todays_test_of_divergence(stored, last, diverged):
    record = read_record(path := folder_of(stored, "C0") / "result.json")
    record["errors"]["5"]["by_step_percent"] = [10.0, 20.0, 30.0, 40.0, last]
    write_record(path, record)
    workspace = Workspace.open(stored)
    entry = read_state(workspace, next(run for run in workspace.runs if run.id == record["id"])).record["errors"]["5"]
    assert entry["metrics"]["nrmse"]["model"] == [[0.1, 0.2, 0.3, 0.4, last and last / 100]]
    assert entry["diverged"] is diverged


@pytest.fixture
def second(tmp_path):
    """Walls, vectors, imported files, a method of the user's own, and every architecture."""
    shutil.unpack_archive(DATA / "format-2.tar.xz", tmp_path)
    return tmp_path / "format-2"


def test_the_models_of_format_2_give_the_outputs_that_they_gave(second):
    kinds = set()
    for name, (u, expected) in np.load(second / "outputs.npz").items():
        model = pl.load_model(second / "run" / "tasks" / name / "model.safetensors")
        np.testing.assert_allclose(model(torch.from_numpy(u)[None])[0].detach(), expected, atol=1e-5, err_msg=name)
        kinds.add(model.kind)
    assert kinds == {"ffno", "fno", "attention", "resnet", "rate"}


def test_a_workspace_of_format_2_opens_and_continues_from_its_checkpoints(second):
    before = numbers(root := second / "run")
    invoke("data", "verify", root)
    invoke("collate", root)
    prelowd("resume", root, "--local")
    assert set(states(root).values()) == {"done"}
    logs = [path.read_text() for path in root.glob("tasks/*/log.txt")]
    assert [sum(words in log for log in logs) for words in ("from step 7", "Wrote the")] == [1, 4]
    assert before.items() < numbers(root).items()
    for name, expected in json.loads((second / "undisturbed.json").read_text()).items():
        assert results(root)[name]["errors"]["5"]["error_percent"] == pytest.approx(expected, rel=1e-2)
    assert Workspace.open(root).site().train.ranks == 2


@pytest.mark.parametrize("name", ["study.yaml", "result.json", "manifest.json"])
def test_a_format_from_a_newer_release_is_refused_by_name(stored, name):
    path = {"study.yaml": stored, "result.json": folder_of(stored, "C0"), "manifest.json": folder_of(stored, "2d")}[
        name
    ] / name
    path.write_text(
        path.read_text().replace("format_version: 1", "format_version: 9").replace('version": 1', 'version": 9')
    )
    assert f"{name} has format version 9" in invoke("status", stored, expect=2).stderr
