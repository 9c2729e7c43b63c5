"""Metrics, long rollouts, held-out sets, and the settings for stable training."""

import itertools
import shutil
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import folder_of, invoke, numbers, papers_training, results, run_in_process, tiny, waves

import prelowd_hpc as pl
from prelowd_hpc.errors import InputError
from prelowd_hpc.evaluation.rollouts import RolloutScores
from prelowd_hpc.experiments.stages import score
from prelowd_hpc.experiments.workspace import Workspace
from prelowd_hpc.io.shards import ShardedDataset
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.plugins.metric import Metric
from prelowd_hpc.training.batches import batches
from prelowd_hpc.training.execution import Execution
from prelowd_hpc.training.gradients import Gradients
from prelowd_hpc.training.trainer import Trainer

EAGER = Execution(torch.device("cpu"), "fp32", False, False)


def measure(name, prediction, truth):
    return Metric.find(name).load().measure(prediction, truth, Domain.plain(truth.ndim - 2, truth.shape[1]))


@pytest.mark.parametrize("grid", [(50,), (20, 27), (9, 10, 11)], ids=len)
def test_the_metrics_equal_the_wells(grid):
    from the_well.benchmark.metrics import NRMSE, VRMSE, LInfinity, binned_spectral_mse

    prediction, truth = 3 + torch.randn(2, 4, 2, *grid, generator=torch.Generator().manual_seed(0))
    theirs = prediction.movedim(1, -1), truth.movedim(1, -1), SimpleNamespace(n_spatial_dims=len(grid))
    for name, metric in (("nrmse", NRMSE), ("vrmse", VRMSE), ("max", LInfinity)):
        torch.testing.assert_close(measure(name, prediction, truth), metric.eval(*theirs))
    bands = binned_spectral_mse.eval(*theirs)
    for number, ours in enumerate(measure("spectral", prediction, truth).values()):
        squares = ours**2 * truth.flatten(2).square().mean(2)
        torch.testing.assert_close(squares, bands[f"spectral_error_mse_per_bin_{number}"])


def test_the_metrics_equal_exponaxs():
    """The figures are those of exponax 0.2.0's nRMSE, and of its fourier_RMSE of mode 0 over the truth's RMS."""
    x, y = np.meshgrid(*[np.arange(24) / 24] * 2, indexing="ij")
    truth = np.stack([1 + np.sin(2 * np.pi * x) * np.cos(4 * np.pi * y), np.exp(np.cos(2 * np.pi * (x - y)))])
    prediction = 0.9 * truth + 0.2 * np.cos(14 * np.pi * x) ** 3 + 0.3 * x * y
    pair = torch.from_numpy(prediction)[None], torch.from_numpy(truth)[None]
    assert measure("nrmse", *pair)[0].tolist() == pytest.approx([0.122093674355, 0.10179192665], rel=1e-8)
    assert measure("drift", *pair)[0].tolist() == pytest.approx([0.027834387845, 0.038233705939], rel=1e-8)


def scored(step, u, rollout, at_once=99, **options):
    scores = RolloutScores(Domain.plain(u.ndim - 3, u.shape[2]), rollout, [Metric.find("nrmse")], **options)
    scores.add(step, lambda times: u[:, times], range(u.shape[1] - 1), at_once)
    return scores.errors()[rollout]


@pytest.mark.parametrize("at_once", [1, 2, 99])
@pytest.mark.parametrize("from_first", [False, True])
def test_each_channels_error_at_each_step_is_that_of_a_plain_loop(at_once, from_first):
    u = torch.rand(2, 8, 2, 5, generator=torch.Generator().manual_seed(0)) + torch.tensor([[100], [0]])
    found = scored(lambda v: 0.9 * v, u, 3, at_once, from_first=from_first)["metrics"]["nrmse"]
    for channel, step in itertools.product(range(2), range(1, 4)):
        pairs = [(one[t, channel], one[t + step, channel]) for one in u for t in range(1 if from_first else 5)]
        for side, factor in (("model", 0.9**step), ("no_change", 1)):
            errors = [(factor * start - truth).norm() / truth.norm() for start, truth in pairs]
            assert found[side][channel][step - 1] == pytest.approx(np.mean(errors), rel=1e-5)


def test_rounding_in_a_field_that_has_all_but_vanished_is_no_explosion():
    u = torch.ones(2, 4, 3, 4) * torch.tensor([[1], [1e-12], [1]])
    assert not scored(lambda v: v + 1e-7, u, 3)["diverged"]


def test_a_small_field_that_explodes_in_one_trajectory_is_flagged_at_its_step_and_a_zero_field_is_undefined():
    u = torch.ones(50, 9, 3, 4) * torch.tensor([[1e6], [1], [0]])
    u[7, :, 1] = -1
    entry = scored(lambda v: torch.where(v < 0, 2 * v, v), u, 8)
    assert (entry["diverged"], entry["exploded_at"]) == (True, 4)  # 2^4 is the first above 10
    assert entry["error_percent"] < 0.01
    assert entry["metrics"]["nrmse"]["model"][2] == [None] * 8
    assert not scored(lambda v: 1.3 * v, u, 8)["diverged"]


@pytest.mark.parametrize("snapshots", [51, 1])
def test_predict_fails_on_a_rollout_that_explodes_with_or_without_a_truth_and_keeps_its_file(snapshots):
    model = pl.FFNO(1, width=2, modes=2, layers=1)
    with torch.no_grad():
        for weight in model.parameters():
            weight.zero_()
        model.lift.weight[0], model.readout.weight[0, 0] = 1, 2
    pl.save_model(model, "m.safetensors")
    np.save("u.npy", np.ones((2, snapshots, 8)))
    done = invoke("predict", "m.safetensors", "u.npy", "--axes", "ntx", "--steps", 50, "-o", "p.npy", expect=1)
    assert f"exploded in 2 of 2 trajectories, first at step {4 if snapshots > 1 else 7}" in done.stderr
    assert np.load("p.npy")[0, 50, 0, 0] == 2.0**50


def test_scoring_100_steps_at_160_by_160_holds_a_few_snapshots(tmp_path, monkeypatch):
    sizes = "data={samples: 2, validation: 1, snapshots: 104}", "target.resolution=160", "model={width: 2, layers: 1}"
    settings = [
        *sizes,
        "grid={configs: C0, seeds: 0, sample_sizes: 1}",
        "training.iterations=1",
        "model.predicts=change",
    ]
    run_in_process(tiny(tmp_path, *settings, "evaluation={rollout: 1, metrics: nrmse}"))
    batches, forward = [], pl.FFNO.advance
    monkeypatch.setattr(pl.FFNO, "advance", lambda self, x: batches.append(len(x)) or forward(self, x))
    tracemalloc.start()  # it sees what is read, which is NumPy's, and the batches show the rest
    workspace = run_in_process(tiny(tmp_path, *settings, "evaluation={rollout: 100, metrics: nrmse}"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40 * 160 * 160 * 4
    assert max(batches) <= 5
    u = ShardedDataset(workspace.folder(workspace.tasks[0])).read([0])[0]
    still = np.mean([np.linalg.norm(u[t] - u[t + 100]) / np.linalg.norm(u[t + 100]) for t in range(4)])
    (result,) = results(tmp_path).values()
    assert result["errors"]["100"]["no_change_by_step_percent"][-1] == pytest.approx(100 * still, rel=1e-5)


def test_reading_in_pieces_gives_the_errors_of_reading_whole(pretrained, expected, monkeypatch):
    monkeypatch.setitem(score._WHOLE, "cpu", 0)
    monkeypatch.setitem(score._AT_ONCE, "cpu", 300)
    for name, (errors, *_) in numbers(run_in_process(tiny(pretrained)).root).items():
        for length, entry in errors.items():
            assert entry["by_step_percent"] == pytest.approx(expected[name][0][length]["by_step_percent"], rel=1e-5)


def test_a_generated_test_set_is_new_data_and_adding_it_trains_nothing(finished, monkeypatch):
    before = results(finished)
    monkeypatch.setattr(Trainer, "step", None)
    workspace = tiny(finished, "data.test=3")
    workspace.check_compatible()
    run = run_in_process(workspace).runs[0]
    assert results(finished).keys() == before.keys()
    test, others = (ShardedDataset(workspace.folder(data)).read(range(data.samples)) for data in run.datasets[::-1])
    assert not np.isin(test[:, 0, 0, 5, 5], others).any()
    u = torch.from_numpy(test)
    state, truth = pl.load_model(workspace.folder(run) / "model.safetensors")(u[:, :-1].flatten(0, 1)), u[:, 1:]
    error = ((state - truth.flatten(0, 1)).flatten(1).norm(dim=1) / truth.flatten(0, 1).flatten(1).norm(dim=1)).mean()
    row = pl.collate(finished).set_index(["id", "rollout"]).loc[run.id, 1]
    assert row["test_error_percent"] == pytest.approx(100 * error.item(), rel=1e-4)
    assert row["error_percent"] == before[run.id]["errors"]["1"]["error_percent"]


@pytest.fixture
def study():
    for seed, name in enumerate("abc"):
        np.save(name, waves(4 - (seed > 0), 7, (8,), seed=seed)[:, :, 0])

    def load(dataset, out="out"):
        text = (
            "model: {width: 4, layers: 1}\ntraining: {iterations: 10, relative_noise: 0}\ngrid: {configs: C0, seeds: 0}"
        )
        Path("s.yaml").write_text(f"datasets: [{{target: a.npy, sample_sizes: 2, {dataset}}}]\n{text}")
        return Workspace(pl.load_study("s.yaml"), out)

    return load


def test_another_validation_file_trains_nothing_and_gives_what_training_again_would(study, monkeypatch):
    run_in_process(study("validation: b.npy"))
    (expected,) = numbers(run_in_process(study("validation: c.npy", "fresh")).root).values()
    monkeypatch.setattr(Trainer, "step", None)
    workspace = run_in_process(study("validation: c.npy"))
    assert numbers("out")[workspace.runs[0].id] == expected
    assert "loss" in np.load(workspace.folder(workspace.runs[0]) / "history.npz")


def test_a_test_count_takes_the_last_trajectories_out_of_training_and_of_the_folds(study, monkeypatch):
    seen, original = set(), Gradients.__call__
    monkeypatch.setattr(
        Gradients, "__call__", lambda self, u, *rest: seen.update(u[:, 0, 0].tolist()) or original(self, u, *rest)
    )
    workspace = run_in_process(study("test: 1"))
    assert [run.fold for run in workspace.runs] == [0, 1, 2]
    assert [first in seen for first in np.load("a.npy")[:, 0, 0].tolist()] == [True, True, True, False]


@pytest.mark.parametrize("role", ["validation", "test"])
@pytest.mark.parametrize("shift", [0, 2, -2])
def test_a_held_out_file_that_repeats_a_training_trajectory_is_refused(study, role, shift):
    long, held = waves(4, 11, (8,))[:, :, 0], np.load("b.npy").astype(float)
    np.save("a", long[:, 2:9])
    held[1] = long[3, 2 + shift : 9 + shift]
    np.save("b", held)
    with pytest.raises(InputError, match=f"trajectory 1 of the {role} file .* trajectory 3 of the target"):
        study(f"{role}: b.npy")


def test_score_gives_a_saved_models_errors_on_other_data(finished):
    path, u = folder_of(finished, "C1-n2-s0") / "model.safetensors", waves(2, 4, (12, 12))
    np.save("u.npy", u[:, :, 0])
    invoke("score", path, "u.npy", "--metrics", "max", "-o", "s.csv")
    model = pl.load_model(path)
    state = model(model(torch.from_numpy(u[:, 0]))).detach().numpy()
    row = pd.read_csv("s.csv").set_index(["metric", "step"]).loc["max", 2]
    expected = [np.abs(one - u[:, 2]).max(axis=(1, 2, 3)).mean() for one in (state, u[:, 0])]
    assert [row["value"], row["no_change"]] == pytest.approx(expected, rel=1e-4)


def test_a_stored_study_holds_no_absolute_path_and_finds_its_files_however_it_is_moved(study, tmp_path):
    workspace = study("validation: b.npy")
    workspace = Workspace(workspace.study.model_copy(update={"store": str(tmp_path / "store")}), "deep/out")
    workspace.remember([])
    assert str(tmp_path) not in Path("deep/out/study.yaml").read_text()
    shutil.copytree("deep/out", "elsewhere")
    assert Workspace.open("deep/out").study == Workspace.open("elsewhere").study == workspace.study


def plain_loss(name, state, target, spread):
    error = (state - target) / (1 if name == "relative" else spread)
    if name == "relative":
        return error.flatten(1).norm(dim=1) / target.flatten(1).norm(dim=1)
    if name == "channels":
        return ((state - target).square().mean(2).sqrt() / target.std(2, correction=0)).mean(1)
    if name == "rmse":
        return error.square().mean(2).sqrt().mean(1)
    return (error.square() if name == "mse" else error.abs()).mean((1, 2))


@pytest.mark.parametrize(
    ("loss", "unroll", "clip"),
    [("relative", 3, 0), ("channels", 2, 0.01), ("rmse", 2, 0), ("mse", 1, 0.01), ("mae", 2, 0)],
)
def test_unrolling_clipping_and_each_loss_follow_a_plain_loop(loss, unroll, clip):
    torch.manual_seed(0)
    model, u = pl.FFNO(1, width=6, modes=3, layers=2, channels=2), torch.randn(3, 5, 2, 8) * torch.tensor([[1], [9]])
    plain, spread = pl.transfer(model, 1), u.std((0, 1, 3), correction=0)[:, None]
    trainer = Trainer(
        model, u, papers_training(iterations=6, batch_size=4, loss=loss, unroll=unroll, clip=clip), 5, EAGER
    )
    optimizer = torch.optim.AdamW(plain.parameters(), lr=1e-3, weight_decay=0.01)
    for state, targets in itertools.islice(batches(u, 4, 5, unroll), 6):
        trainer.step()
        optimizer.zero_grad()
        total = sum(plain_loss(loss, state := plain(state), one, spread).mean() for one in targets.unbind(1)) / unroll
        total.backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), clip or torch.inf)
        optimizer.step()
        assert trainer.losses[trainer.steps - 1] == pytest.approx(total.item(), rel=1e-4)
        torch.testing.assert_close(model.lift.weight.grad, plain.lift.weight.grad, rtol=1e-3, atol=1e-6)


def test_a_window_is_consecutive_snapshots_of_one_trajectory():
    inputs, targets = next(batches(torch.arange(15).view(3, 5, 1, 1), 99, 0, unroll=3))
    assert sorted(inputs.flatten().tolist()) == [0, 1, 5, 6, 10, 11]
    assert torch.equal(targets.flatten(1), inputs.flatten(1) + torch.tensor([1, 2, 3]))


def test_noise_has_its_share_of_each_channels_spread_and_spares_parameters():
    u = torch.ones(2, 2, 3, 4000) * torch.tensor([-1, 1]).view(2, 1, 1, 1) * torch.tensor([[1], [50], [3]])
    model, seen = pl.FFNO(Domain(("periodic",), ("a", "b", "c"), parameters=("c",)), width=4, modes=3), []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    Trainer(model, u, papers_training(noise=0.1), 0, EAGER).step()
    assert seen[0].std(2).mean(0).tolist() == pytest.approx([0.1, 5, 0], rel=0.05)


@pytest.mark.parametrize("kind", ["ffno", "fno", "attention", "resnet"])
@pytest.mark.parametrize("scale", ["none", "rms", "channels"])
def test_a_model_of_the_change_starts_at_no_change(kind, scale, tmp_path):
    settings = (
        f"model={{kind: {kind}, scale: {scale}, predicts: change}}",
        "training={iterations: 1, learning_rate: 1e-9}",
    )
    (result,) = results(run_in_process(tiny(tmp_path, *settings, "grid={configs: C0, seeds: 0}")).root).values()
    errors = result["errors"]["1"]
    assert errors["error_percent"] != errors["no_change_percent"] == pytest.approx(errors["error_percent"], rel=0.02)


def test_a_test_file_changes_no_default_and_one_that_cannot_be_scored_is_refused_before_training(study):
    before = study("validation: 1").runs[0].id
    np.save("fine", waves(2, 9, (16,), seed=5)[:, :, 0])
    np.save("coarse", waves(2, 9, (6,), seed=5)[:, :, 0])
    assert run_in_process(study("validation: 1, test: fine.npy")).runs[0].id == before
    with pytest.raises(InputError, match="LS works only on the grid"):
        pl.load_study("s.yaml", "grid.configs=LS")
    with pytest.raises(InputError, match="finer test data"):
        study("validation: 1, test: coarse.npy")


def test_with_a_stride_trajectories_take_turns_in_their_starts_and_no_id_changes(finished):
    whole, thinned = tiny(finished, "evaluation.rollout=2"), tiny(finished, "evaluation={rollout: 2, stride: 2}")
    run = thinned.runs[-1]
    (thinned.folder(run) / "result.json").unlink()
    errors = results(run_in_process(thinned, [run]).root)[run.id]["errors"]
    model = pl.load_model(thinned.folder(run) / "model.safetensors")
    u = torch.from_numpy(ShardedDataset(thinned.folder(run.data)).read(range(4)))
    pairs = [(u[row, time], u[row, time + 1]) for row in range(4) for time in range(row % 2, 6, 2)]
    plain = [((model(start[None])[0] - truth).norm() / truth.norm()).item() for start, truth in pairs]
    assert errors["1"]["error_percent"] == pytest.approx(100 * np.mean(plain), rel=1e-5)
    assert run.id == whole.runs[-1].id
    assert not whole.runs[-1].eval_specs[0].is_in(errors)  # asking for all starts scores it again
