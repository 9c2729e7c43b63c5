"""No trajectory that a model or its source has trained on counts as held out."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import folder_of, invoke, results, run_in_process, tiny, waves

import prelowd_hpc as pl
from prelowd_hpc.errors import InputError
from prelowd_hpc.experiments.study.leaks import Leaks
from prelowd_hpc.experiments.study.tasks import Run
from prelowd_hpc.experiments.workspace import Workspace
from prelowd_hpc.io.digests import Digests, TrainingData
from prelowd_hpc.io.shards import ShardedDataset
from prelowd_hpc.operators.model_files import load_tensors, save_tensors


def noise(count, snapshots=40):
    return np.random.default_rng(0).normal(size=(count, snapshots, 2, 4))


@pytest.mark.parametrize(
    ("trained", "held_out"),
    [
        (np.s_[:], np.s_[:]),
        (np.s_[:], np.s_[7:9]),
        (np.s_[7:9], np.s_[:]),
        (np.s_[:20], np.s_[18:]),
        (np.s_[:], np.s_[3::5]),
        (np.s_[::2], np.s_[1::3]),
        (np.s_[:], np.s_[:, ::-1]),
    ],
)
def test_a_trajectory_is_found_in_any_window_stride_precision_and_order_of_channels(trained, held_out):
    u = noise(5)
    ours, theirs = Digests.of(one[trained] for one in u[:3].astype("f4")), Digests.of(one[held_out] for one in u[2:])
    assert ours.repeated_in(theirs) == {0: 2}


@pytest.mark.parametrize(
    "shared", ["start", "rest", "steady state", "start and steady state", "attractor", "end point"]
)
def test_different_trajectories_may_share_snapshots(shared):
    u = noise(2)
    if "start" in shared:
        u[1, 0] = u[0, 0]
    if "steady" in shared:
        u[0, 30:] = u[1, 25:] = u[0, -1]
    if shared == "rest":
        u[:, :3] = u[:, -3:] = 0
    if shared == "attractor":
        u[1, 10:30] = u[0, 20:]
    if shared == "end point":
        u[1, 0] = u[0, -1]
    digests = Digests.of(u)
    assert digests.repeated_in(digests) == {0: 0, 1: 1}


def test_the_record_of_a_large_dataset_is_small_and_still_finds_a_window():
    hashes = np.random.default_rng(0).integers(1, 2**63, (1001, 2000), dtype=np.uint64)
    text = json.dumps(TrainingData((Digests.from_hashes(hashes[:1000]),)).to_json())
    assert len(text) < 3e6
    assert TrainingData.from_json(json.loads(text)).rows_in(Digests.from_hashes(hashes[999:, 101:131])) == [0]


def study(out="out", configs="C0", **dataset):
    sections = {"model": {"width": 4, "layers": 1}, "training": {"iterations": 2}}
    grid = {"configs": configs, "seeds": 0}
    Path("s.yaml").write_text(json.dumps({"datasets": [{"sample_sizes": 2} | dataset], "grid": grid, **sections}))
    return Workspace(pl.load_study("s.yaml"), out)


def model_of(workspace):
    return str(workspace.folder(workspace.runs[0]) / "model.safetensors")


@pytest.fixture
def files():
    """Three files of three trajectories each."""
    u = waves(9, 7, (8,))[:, :, 0]
    for name, values in zip("abc", np.split(u, 3), strict=True):
        np.save(name, values)
    return u


@pytest.mark.parametrize(
    ("target", "held_out", "named"),
    [
        ("abb", {"validation": 2, "test": 2}, "7 of the target .* 4 of the target"),
        ("aba", {"validation": 2}, "0 of the target .* 6 of the target"),
        ("aba", {"validation": 3, "test": 3}, "6 of the target .* 0 of the target"),
        ("aba", {"validation": "leave-one-out"}, "0 of the target .* 6 of the target"),
    ],
)
def test_a_target_that_repeats_its_held_out_trajectories_is_refused(files, target, held_out, named):
    with pytest.raises(InputError, match=named):
        study(target=[f"{name}.npy" for name in target], **held_out)


def test_repeats_among_the_training_trajectories_alone_are_accepted(files):
    assert study(target=["a.npy", "b.npy", "b.npy"], validation=3).runs[0].held_out == range(3)


@pytest.mark.parametrize(("configs", "key"), [("C1", "source"), ("R0", "rates")])
@pytest.mark.parametrize(("row", "held_out"), [(0, {"validation": 1}), (2, {"validation": "b.npy", "test": 1})])
def test_a_source_that_holds_a_held_out_trajectory_is_refused(files, configs, key, row, held_out):
    np.save("source", files[[6, 7, row], 1::2].astype(float))
    source = "source.npy" if key == "source" else ["c.npy", "source.npy"]
    with pytest.raises(InputError, match=f"trajectory {row} of the target .* trajectory 2 of the source"):
        study(configs=configs, target="a.npy", **held_out, **{key: source})


def test_a_pretraining_leaves_its_repeats_out_of_its_own_error(files):
    lines = waves(20, 7, (8,), seed=1)
    lines[0] = lines[5]
    np.save("source", lines[:, :, 0])
    workspace = run_in_process(study(configs="C1", source="source.npy", target="a.npy", validation=1))
    parent = workspace.runs[0].parent
    u, result = torch.from_numpy(lines[1]), results("out")[parent.id]
    errors = pl.load_model(workspace.folder(parent) / "model.safetensors")(u[:-1]) - u[1:]
    assert result["left_out"] == [0]
    expected = 100 * (errors.norm(dim=2) / u[1:].norm(dim=2)).mean().item()
    assert result["errors"]["1"]["error_percent"] == pytest.approx(expected, rel=1e-4)


def test_a_file_of_generated_trajectories_that_the_source_trains_on_fails_before_training(finished):
    np.save("u", ShardedDataset(folder_of(finished, "1d")).read([10, 11, 12])[:, :, 0])
    dataset = "datasets={pde: diffusion, coefficients: 0.004, target: u.npy, validation: 1}"
    with pytest.raises(InputError, match=r"trajectory 0 of the target file .* 10 of the generated source"):
        run_in_process(workspace := tiny(finished, dataset, "grid={configs: C1, seeds: 0}"))
    assert not Path(model_of(workspace)).exists()


def test_a_chain_of_saved_models_remembers_what_its_first_trained_on(files):
    first = run_in_process(study("first", target="a.npy", validation=1))
    second = run_in_process(study("second", "C1", target="b.npy", validation=1, pretrained=model_of(first)))
    pl.save_model(pl.load_model(model_of(second)), "saved.safetensors")
    np.save("held", files[[0, 3, 2]])  # only the last was trained on
    with pytest.raises(InputError, match=r"has trained on trajectory 2 of the test file .* 1 of the 3"):
        study("third", "C1", target="c.npy", validation=1, test="held.npy", pretrained="saved.safetensors")


def test_a_saved_model_knows_its_generated_trajectories_on_another_grid(finished):
    model = folder_of(finished, "pretrain-s0") / "model.safetensors"
    changes = [f"datasets={{pde: diffusion, coefficients: 0.004, pretrained: {model}}}", "target.dims=1"]
    tiny("honest", *changes)
    tiny("honest", *changes, "data={validation: 6, seed: 1}")
    with pytest.raises(InputError, match=r"trained on trajectory 4 of the generated target .* 2 of the 6"):
        tiny("leaking", *changes, "data.validation=6")


def test_a_generated_source_of_the_targets_dimension_holds_out_the_same_trajectories(tmp_path):
    changes = "source={dims: 2, resolution: 12, samples: 30}", "grid={configs: C1, seeds: 0}"
    workspace = run_in_process(tiny(tmp_path, *changes))
    run = workspace.runs[0]
    record = TrainingData.from_json(load_tensors(Path(model_of(workspace)))[1]["trained_on"])
    assert record.rows_in(Digests.of(ShardedDataset(workspace.folder(run.data)).read(range(24)))) == [*range(4, 24)]


def test_a_saved_model_without_a_record_is_not_taken_for_checked(files, caplog):
    path = Path(model_of(run_in_process(study(target="a.npy", validation=1))))
    tensors, about = load_tensors(path)
    del about["trained_on"]
    save_tensors(path, tensors, about)
    study("next", "C1", target="b.npy", validation=1, pretrained=str(path))
    assert "does not record all that it has trained on" in caplog.text


def test_score_leaves_out_what_the_source_trained_on_and_predict_names_it(files):
    model = model_of(run_in_process(study(configs="C1", source="b.npy", target="a.npy", validation=1)))
    np.save("mixed", files[[0, 1, 5, 6], 2:].astype(float))
    np.save("honest", files[[0, 6], 2:])
    np.save("trained", files[1:3])
    mixed, honest = (invoke("score", model, f"{name}.npy", "-o", f"{name}.csv") for name in ("mixed", "honest"))
    pd.testing.assert_frame_equal(pd.read_csv("mixed.csv"), pd.read_csv("honest.csv"), rtol=1e-4, atol=1e-6)
    assert "trained on 2 of the 4 trajectories: number 1, 2." in mixed.stderr
    assert "trained on" not in honest.stderr
    assert "None is left to score" in invoke("score", model, "trained.npy", expect=2).stderr
    predict = "predict", model, "mixed.npy", "--start", -1, "--steps", 1
    assert "number 1, 2." in invoke(*predict, "-o", "all.npy").stderr
    assert "trained on" not in invoke(*predict, "-o", "one.npy", "--trajectory", 3).stderr


def test_a_leak_in_stored_work_is_found_without_its_files(files, monkeypatch):
    with monkeypatch.context() as unchecked:
        unchecked.setattr(Leaks, "among", lambda self, runs: {})
        run_in_process(study(target=["a.npy", "a.npy"], validation=1))
    Path("a.npy").unlink()
    workspace = Workspace.open("out")
    assert list(Leaks(workspace).among(workspace.runs)) == [one.id for one in workspace.tasks if isinstance(one, Run)]
