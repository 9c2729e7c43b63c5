"""The default recipe: scaling, conserved means, noise, and the choice among checkpoints."""

import numpy as np
import pytest
import torch
from helpers import run_in_process, waves

import prelowd_hpc as pl
from prelowd_hpc.experiments.workspace import Workspace
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.operators.scaling import conserves_mean
from prelowd_hpc.training.execution import Execution
from prelowd_hpc.training.selection import CheckpointSelection
from prelowd_hpc.training.settings import Training
from prelowd_hpc.training.trainer import Trainer

CPU = Execution(torch.device("cpu"), "fp32", False, False)


def moving_and_decaying():
    """Two fields, of which the first keeps its mean."""
    u = waves(6, channels=2)
    u[:, :, 0] = np.stack([np.roll(u[:, 0, 0], time, -1) for time in range(7)], 1)
    return u


@pytest.mark.parametrize("method", ["ffno", "fno", "attention", "resnet"])
def test_only_a_mean_that_the_data_conserves_is_conserved(method, tmp_path):
    u = moving_and_decaying()
    options = {"width": 4, "layers": 1, "iterations": 30, "learning_rate": 0.05, "conserve": True}
    pl.save_model(pl.train(u, axes="ntcx", boundaries="periodic", method=method, **options), tmp_path / "m.safetensors")
    start = u[:, 0] + np.random.default_rng(0).normal(0.2, 0.1, u[:, 0].shape)
    drift = (pl.load_model(tmp_path / "m.safetensors")(start) - start).mean(2)
    assert np.abs(drift[:, 0]).max() < 1e-6
    assert drift[:, 1].max() < -0.02


@pytest.mark.parametrize("method", ["ffno", "fno", "attention", "resnet"])
def test_even_a_bad_model_of_advection_cannot_explode(method, tmp_path):
    # The shortest wave has two points per period, so the variance on the grid wavers.
    x = 2 * np.pi * (np.arange(12) / 12 - 0.06 * np.arange(7)[:, None] + np.random.default_rng(0).random((6, 1, 1)))
    u = (np.cos(x) + 0.5 * np.cos(2 * x) + 0.1 * np.cos(6 * x))[:, :, None]
    options = {"width": 4, "layers": 1, "iterations": 5, "learning_rate": 0.3}
    pl.save_model(pl.train(u, axes="ntcx", boundaries="periodic", method=method, **options), tmp_path / "m.safetensors")
    model, state = pl.load_model(tmp_path / "m.safetensors"), u[:, 0]
    for _ in range(100):
        state = model(state)
    assert (state.std(2) < 1.0001 * u[:, 0].std(2)).all()


def test_a_variance_that_grows_in_any_training_data_is_free_to_grow():
    decaying = (u := waves(6)) - u.mean(3, keepdims=True)
    options = {"axes": "ntcx", "boundaries": "periodic", "iterations": 40, "learning_rate": 0.02}
    model = pl.train(decaying[:, ::-1], width=8, layers=1, **options)
    tuned = pl.train(decaying, model=model, **options | {"iterations": 1, "learning_rate": 1e-6})
    for one in (model, tuned):
        assert (one(decaying[:, 3]).std(2) > 1.05 * decaying[:, 3].std(2)).all()


def sound_in_air(count):
    """Waves of p_t = -rho c^2 u_x, u_t = -p_x / rho about 1e5 Pa, in SI units: (count, 9, p u, 16)."""
    rng, x, t = np.random.default_rng(0), np.arange(16) / 16, 0.02 * np.arange(9)[:, None]
    right, left = (
        sum(
            rng.normal(0, 0.3, (count, 1, 1)) * np.sin(2 * np.pi * k * (x - way * t + rng.random((count, 1, 1))))
            for k in (1, 2)
        )
        for way in (1, -1)
    )
    return np.stack([1e5 + 408 * (right + left), right - left], 2)


@pytest.mark.parametrize("door", ["train", "study"])
def test_by_default_a_pressure_of_1e5_does_not_drown_a_velocity_of_1(door):
    u, brief = sound_in_air(40), {"iterations": 200, "batch_size": 16}
    if door == "train":
        model = pl.train(u[:32], axes="ntcx", boundaries="periodic", width=16, **brief)
    else:
        np.save("air.npy", u[:32])
        dataset = {"target": {"path": "air.npy", "axes": "ntcx"}, "validation": 2, "sample_sizes": 30}
        study = {"datasets": dataset, "model": {"width": 16}, "training": brief, "grid": {"configs": "C0", "seeds": 0}}
        workspace = run_in_process(Workspace(pl.load_study(study), "out"))
        model = pl.load_model(workspace.folder(workspace.runs[0]) / "model.safetensors")
    error, change = (np.linalg.norm(one - u[32:, 1], axis=(0, 2)) for one in (model(u[32:, 0]), u[32:, 0]))
    assert (error < 0.15 * change).all()


def test_a_vector_is_conserved_only_as_a_whole():
    u = torch.from_numpy(moving_and_decaying())
    assert conserves_mean(u, Domain.plain(1, 2)).tolist() == [True, False]
    assert not conserves_mean(u, Domain(("wall",), ("u", "v"), vectors=(("u", "v"),))).any()


def test_relative_noise_follows_each_field_s_own_change_up_to_a_limit():
    u = torch.ones(1, 2, 2, 4096)
    u[..., ::2] = -1
    u[:, 1] *= torch.tensor([[1.001], [-1]])  # the second field changes by more than a tenth of its spread
    training = Training(relative_noise=0.1, noise=0, select=False)
    inputs, _ = Trainer(pl.FFNO(1, width=2, channels=2), u, training, 0, CPU).next_batch()
    torch.testing.assert_close((inputs - u[:, 0])[0].std(1), torch.tensor([1e-4, 0.01]), rtol=0.05, atol=0)


def test_trajectories_that_choose_the_checkpoint_are_in_no_batch():
    u = torch.arange(16.0).view(-1, 1, 1, 1).expand(-1, 3, 1, 8)
    training = Training(select=True, batch_size=64, relative_noise=0)
    trainer = Trainer(pl.FFNO(1, width=2, modes=2), u, training, 0, CPU)
    assert trainer.next_batch()[0].unique().tolist() == list(range(14))
    assert [some.unique().tolist() for _, some in trainer._rollouts()] == [[14, 15]]


def test_the_checkpoint_with_the_best_rollout_is_kept():
    class Growth(pl.FFNO):
        def advance(self, x):
            return x * self.readout.bias

    model, truth = Growth(1, width=2), torch.from_numpy(waves(2))  # which decays by 0.9 in a step
    selection = CheckpointSelection({"factor": model.readout.bias}, lambda: [(model, truth)], torch.ones(1), 10)
    for step, factor in {5: 0.5, 6: 0.9, 7: 0.89, 8: 1e30, 9: 0.95, 10: float("nan")}.items():
        model.readout.bias.data.fill_(factor)
        selection.after(step)
    selection.finish(10)
    assert (selection.step, model.readout.bias.item()) == (7, pytest.approx(0.89))
