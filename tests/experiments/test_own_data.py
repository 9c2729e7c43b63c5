"""Studies on the user's files and saved models, `best` and `predict`."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from helpers import DATA, PRELOWD, blocks_of, folder_of, invoke, results, run_in_process, snapshot, waves

import prelowd_hpc as pl
from prelowd_hpc.architectures.ffno.paper_checkpoints import load_state_dict
from prelowd_hpc.errors import InputError
from prelowd_hpc.experiments.workspace import Workspace
from prelowd_hpc.training.gradients import Gradients

SMALL = "model: {width: 6, layers: 2}\ntraining: {iterations: 6, batch_size: 4, relative_noise: 0}\n"


@pytest.fixture(autouse=True)
def files():
    Path("my data").mkdir()
    np.save("my data/lines.npy", waves(20, grid=(16,))[:, :, 0])
    np.save("my data/fields.npy", waves(4, 4, (8, 10))[:, :, 0])
    np.save("my data/other.npy", waves(3, 4, (8, 10), seed=1)[:, :, 0])


def study(dataset="source: lines.npy, target: fields.npy", *overrides):
    Path("my data/mine.yaml").write_text(f"datasets: [{{{dataset}}}]\n{SMALL}")
    return Workspace(pl.load_study("my data/mine.yaml", ["grid={configs: [C0, C1], seeds: 0}", *overrides]), "out")


def ids(workspace):
    return [task.id for task in workspace.tasks]


@pytest.mark.slow
def test_the_tutorial_runs_from_two_npy_files_to_a_prediction(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(PRELOWD[0]).parent), prepend=os.pathsep)
    exec(blocks_of("docs/tutorials/study.md", "python")[0], {})
    Path("mine.yaml").write_text(blocks_of("docs/tutorials/study.md", "yaml")[0])
    script = "\n".join(blocks_of("docs/tutorials/study.md", "sh")[:3])
    done = subprocess.run(["bash", "-e", "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "chosen on the validation data" in done.stderr
    truth, forecast = np.load("fields.npy"), np.load("forecast.npy")[:, :, 0]
    assert np.linalg.norm(forecast[:, 3] - truth[:, 3]) < 0.5 * np.linalg.norm(truth[:, 0] - truth[:, 3])
    assert Path("forecast.gif").read_bytes().startswith(b"GIF8")


def test_defaults_come_from_the_data():
    settings = study().study
    assert (settings.datasets[0].validation, settings.datasets[0].sample_sizes) == ("leave-one-out", (1, 2, 3))
    assert (settings.model.modes, settings.evaluation.rollout) == (5, 3)
    many = study("target: lines.npy").study.datasets[0]
    assert (many.validation, many.sample_sizes) == (4, (1, 2, 4, 8, 16))
    assert study("target: lines.npy", "data.validation=10").study.datasets[0].sample_sizes[-1] == 10


def test_without_a_source_plan_says_that_only_c0_can_run():
    study("name: mine, target: fields.npy")
    done = invoke("plan", "my data/mine.yaml", "--json")
    assert json.loads(done.stdout)["tasks"] == {"generate": 1, "pretrain": 0, "finetune": 3 * 3 * 4}
    assert "Only C0 can run where a dataset has no source" in done.stderr


@pytest.mark.parametrize(
    ("validation", "held"), [("leave-one-out", [[0], [1], [2], [3]]), (1, [[0]]), ("other.npy", [[]])]
)
def test_a_run_trains_on_all_that_it_does_not_hold_out_and_is_scored_on_the_rest(validation, held, monkeypatch):
    fields, original, seen = np.load("my data/fields.npy"), Gradients.__call__, {}

    def spy(self, inputs, targets, scale):
        seen.setdefault(self, set()).update(one.numpy().tobytes() for one in inputs)
        return original(self, inputs, targets, scale)

    monkeypatch.setattr(Gradients, "__call__", spy)
    workspace = run_in_process(study(f"target: fields.npy, validation: {validation}, sample_sizes: {4 - len(held[0])}"))
    assert [[i for i in range(4) if fields[i, 0].tobytes() not in one] for one in seen.values()] == held
    errors = []
    for run, rows in zip(workspace.runs, held, strict=True):
        u = torch.from_numpy(fields[rows] if rows else np.load("my data/other.npy"))
        predicted = pl.load_model(workspace.folder(run) / "model.safetensors")(u[:, :-1].flatten(0, 1)[:, None])
        truth = u[:, 1:].flatten(0, 1).flatten(1)
        errors.append(100 * ((predicted.flatten(1) - truth).norm(dim=1) / truth.norm(dim=1)).mean().item())
    pl.collate("out")
    row = json.loads(Path("out/tables/summary.json").read_text())["rows"][0]
    assert (row["error_percent"], row["seeds"], row["dataset"]) == (
        pytest.approx(np.mean(errors), rel=1e-5),
        1,
        "fields",
    )

    shutil.rmtree(workspace.folder(workspace.runs[0]))
    pl.collate("out")
    assert json.loads(Path("out/tables/summary.json").read_text())["rows"][0]["seeds"] == 0


def test_tasks_follow_the_values_of_files_and_not_their_names_or_format():
    before = ids(study())
    invoke("data", "import", "my data/fields.npy", "-o", "my data/shards")
    Path("my data/lines.npy").rename("my data/moved.npy")
    workspace = study("name: new, source: moved.npy, target: shards")
    assert ids(workspace) == before
    run_in_process(workspace, workspace.tasks[:2])
    assert (folder_of("out", "2d") / "shard-00000.h5").samefile("my data/shards/shard-00000.h5")
    kept = {path: path.read_bytes() for path in Path("my data/shards").iterdir()}
    invoke("clean", "out", "--data", "--yes")
    assert {path: path.read_bytes() for path in Path("my data/shards").iterdir()} == kept

    np.save("my data/fields.npy", np.load("my data/fields.npy") * 1.001)
    changed = ids(study("source: moved.npy, target: fields.npy"))
    assert {name.split("-")[2] for name in set(changed) & set(before)} == {"1d", "pretrain"}


def test_validation_files_are_read_like_the_target():
    for name in ("fields", "other"):
        u = np.load(f"my data/{name}.npy")
        np.savez(f"my data/{name}.npz", Vx=u, density=u + 100)
    target = "target: {path: fields.npz, fields: [Vx, density], time_stride: 2}"
    spelt_out = "{path: other.npz, fields: [Vx, density], time_stride: 2}"
    assert ids(study(f"{target}, validation: other.npz")) == ids(study(f"{target}, validation: {spelt_out}"))


def test_a_file_that_changes_after_the_study_was_read_is_not_imported():
    workspace = study()
    np.save("my data/fields.npy", np.load("my data/fields.npy") * 2)
    with pytest.raises(InputError, match=r"fields\.npy has changed"):
        run_in_process(workspace)
    assert not results("out")


def test_a_workspace_opens_and_grows_after_its_files_have_gone():
    run_in_process(study("source: lines.npy, target: fields.npy, validation: 1, sample_sizes: 3"))
    shutil.rmtree("my data")
    run_in_process(Workspace(pl.load_study("out/study.yaml", ["grid.seeds=0,1"]), "out"))
    assert len(pl.collate("out")) == 2 * 2 * 2


def test_files_and_generated_data_mix_and_patterns_match_in_natural_order():
    for number, values in zip((2, 10), np.split(np.load("my data/fields.npy"), 2), strict=True):
        Path(f"my data/run{number}").mkdir()
        np.save(f"my data/run{number}/u.npy", values)
    assert ids(study("source: lines.npy, target: run*/u.npy")) == ids(study())
    sizes = "data={samples: 12, validation: 2, snapshots: 4}", "source.resolution=16", "target.resolution=16"
    for side in ("source: lines.npy", "target: fields.npy"):
        workspace = study(
            f"pde: diffusion, coefficients: 0.004, {side}", *sizes, "grid.sample_sizes=2", "evaluation.rollout=2"
        )
        run_in_process(workspace)
        assert sorted(task.id.split("-")[0] for task in workspace.tasks[:2]) == ["diffusion", "imported"]
        assert all(task.id in results("out") for task in workspace.runs)


@pytest.mark.parametrize(
    ("dataset", "words"),
    [
        ("target: nan.npy", "nan.npy, trajectory 2, snapshot 1: NaN"),
        ("target: nowhere.npy", "nowhere.npy cannot be read"),
        ("source: lines.npy, target: {path: two.npy, axes: ntcxy}", "has 1 channels, and the target 2"),
        ("source: fields.npy, target: lines.npy", "only move up"),
        ("source: fields.npy, target: fields.npy", "validation data would be trained on"),
        ("target: [fields.npy, other.npy], validation: other.npy", "validation data would be trained on"),
        ("target: fields.npy, pretrained: m.safetensors", "is 1D with 3 channels"),
        ("target: fields.npy, validation: lines.npy", "Make them equal"),
        ("target: fields.npy, validation: 4", "leave 0 to train on"),
        ("target: fields.npy, validation: 0.2", "number of trajectories"),
        ("target: {path: fields.npy, stride: 2}", "Did you mean 'time_stride'"),
        ("source: lines.npy", "neither pde nor target"),
    ],
)
def test_a_bad_dataset_is_refused_before_anything_is_written(dataset, words):
    broken = np.load("my data/fields.npy")
    broken[2, 1, 0, 0] = np.nan
    np.save("my data/nan.npy", broken)
    np.save("my data/two.npy", waves(4, 4, (8, 8), channels=2))
    pl.save_model(pl.FFNO(width=6, layers=2, modes=3, channels=3), "my data/m.safetensors")
    Path("my data/bad.yaml").write_text(f"{SMALL}datasets:\n  - {{{dataset}}}\n")
    message = invoke("run", "my data/bad.yaml", expect=2).stderr
    assert words in message
    assert "bad.yaml, line" in message
    assert not Path("runs").exists()


def test_channel_scales_are_fitted_on_training_data_alone_and_travel_with_the_model():
    u = waves(6, 4, (8, 8), channels=2) * np.array([1e4, 1e-3]).reshape(2, 1, 1)
    u[:2] *= 50
    np.save("my data/two.npy", u)
    dataset = "target: {path: two.npy, axes: ntcxy}, validation: 2, sample_sizes: 4"
    run_in_process(study(dataset, "model.scale=channels", "training={iterations: 150, learning_rate: 0.01}"))
    model = pl.load_model(folder_of("out", "C0") / "model.safetensors")
    np.testing.assert_allclose(model.channel_mean, u[2:].mean(axis=(0, 1, 3, 4)), rtol=1e-5)
    np.testing.assert_allclose(model.channel_std, u[2:].std(axis=(0, 1, 3, 4)), rtol=1e-5)
    error = model(torch.from_numpy(u[2:, 0]).float()).detach().numpy() - u[2:, 1]
    assert np.all(error.std(axis=(0, 2, 3)) < 0.05 * u[2:, 1].std(axis=(0, 2, 3)))  # in the small channel too


def authors_state_dict(name):
    arrays = {key: torch.from_numpy(value).float() for key, value in np.load(DATA / "ffno" / f"{name}.npz").items()}
    renames = {
        "weights/": "",
        "lift": "projector.in_projector.u",
        "readout": "projector.out_projector.u",
        "fourier": "fourier_weight",
        "ff1": "feedforward.layers.0",
        "ff2": "feedforward.layers.2",
    }
    state = {key: value for key, value in arrays.items() if key.startswith("weights/")}
    for old, new in renames.items():
        state = {key.replace(old, new): value for key, value in state.items()}
    torch.save(state, "my data/theirs.pt")
    return arrays


@pytest.mark.parametrize("name", ["1d", "2d-per-axis-odd"])
def test_a_state_dict_of_the_authors_code_gives_their_output(name):
    arrays = authors_state_dict(name)
    output = load_state_dict(Path("my data/theirs.pt"))(arrays["input"])
    torch.testing.assert_close(output, arrays["output"], rtol=0, atol=1e-5)


def test_a_pickled_model_is_not_run():
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("trapped",)

    torch.save(Trap(), "my data/theirs.pt")
    with pytest.raises(InputError, match=r"model\.state_dict\(\)"):
        run_in_process(study("pretrained: theirs.pt, target: fields.npy"))
    assert not Path("trapped").exists()


def test_a_study_starts_from_a_saved_model_and_takes_its_architecture():
    saved = pl.FFNO(1, width=6, layers=2, modes=3, readout="branch")
    pl.save_model(saved, "my data/m.safetensors")
    dataset = "pretrained: m.safetensors, target: fields.npy, validation: 1, sample_sizes: 2"
    run_in_process(study(dataset, "grid.configs=C0,C4", "model.share_axes=false"))
    tuned, scratch = (pl.load_model(folder_of("out", name) / "model.safetensors") for name in ("C4", "C0"))
    assert torch.equal(tuned.state_dict()["layers.0.fourier.1"], saved.state_dict()["layers.0.fourier.0"])
    assert (tuned.options, tuned.scale, tuned.domain.dims) == (scratch.options, scratch.scale, scratch.domain.dims)
    assert "All done" in invoke("status", "out").stdout
    with pytest.raises(InputError, match=r"Set model: \{width: 6\}"):
        run_in_process(study(dataset, "model.width=7"))


def test_best_prints_the_model_with_the_lowest_error(finished):
    errors = {name: r["errors"]["1"]["error_percent"] for name, r in results(finished).items() if r["config"]}
    done = invoke("best", finished)
    assert done.stdout == f"{finished / 'tasks' / min(errors, key=errors.get) / 'model.safetensors'}\n"
    assert "chosen on the validation data" in done.stderr
    assert "-C0-n2-s1-" in invoke("best", finished, "--only", "config=C0", "--only", "seed=1").stdout
    invoke("clean", finished, "--weights", "--yes")
    assert "weights were not kept" in invoke("best", finished, expect=2).stderr


def test_predict_rolls_forward_at_another_resolution_and_prints_the_errors(finished):
    path, u = folder_of(finished, "C1-n2-s0") / "model.safetensors", waves(3, 4, (9, 20))
    np.save("u.npy", np.moveaxis(u, 2, -1))
    done = invoke("predict", path, "u.npy", "--steps", 4, "--start", 1, "-o", "p.h5", "--picture", "p.png")
    states = [torch.from_numpy(u[:, 1])]
    for _ in range(4):
        states.append(pl.load_model(path)(states[-1]).detach())
    with h5py.File("p.h5") as file:
        np.testing.assert_allclose(file["u"][:], torch.stack(states, 1), atol=1e-5)
    error = 100 * np.mean(
        [np.linalg.norm(p - t) / np.linalg.norm(t) for p, t in zip(states[2].numpy(), u[:, 3], strict=True)]
    )
    rows = [line.split() for line in done.stdout.splitlines()[1:]]
    assert [row[0] for row in rows] == ["1", "2", "mean"]
    assert [float(value) for value in rows[1][1:]] == pytest.approx([error, 100 * (1 / 0.81 - 1)], abs=0.01)
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")

    np.save("one.npy", u[0, 1, 0])
    assert not invoke("predict", path, "one.npy", "--steps", 4, "-o", "p.npy").stdout
    np.testing.assert_allclose(np.load("p.npy")[0], torch.stack(states, 1)[0], atol=1e-5)


@pytest.mark.parametrize(
    ("grid", "out", "words"),
    [
        ((6, 12), "p.npy", "at least 8 points"),
        ((12,), "p.npy", "txy: 2 snapshots"),
        ((12, 12), "u.npy", "would change an input"),
        ((12, 12), "p.csv", ".npy"),
    ],
)
def test_predict_refuses_what_does_not_fit(finished, tmp_path, grid, out, words):
    np.save("u.npy", waves(2, 3, grid)[:, :, 0])
    before, path = snapshot(tmp_path), folder_of(finished, "C1-n2-s0") / "model.safetensors"
    assert words in invoke("predict", path, "u.npy", "--steps", 1, "-o", out, expect=2).stderr
    assert snapshot(tmp_path) == before
