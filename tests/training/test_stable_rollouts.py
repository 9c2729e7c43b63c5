"""Conserved means, noise, and the choice among checkpoints."""

import numpy as np
import pytest
import torch
from helpers import waves

import prelowd_hpc as pl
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


def test_a_vector_is_conserved_only_as_a_whole():
    u = torch.from_numpy(moving_and_decaying())
    assert conserves_mean(u, Domain.plain(1, 2)).tolist() == [True, False]
    assert not conserves_mean(u, Domain(("wall",), ("u", "v"), vectors=(("u", "v"),))).any()


def test_relative_noise_follows_each_field_s_own_change():
    u = torch.zeros(1, 2, 2, 4096)
    u[:, 1] = torch.tensor([[1e-3], [10.0]])
    training = Training(relative_noise=0.1, noise=0, select=False)
    inputs, _ = Trainer(pl.FFNO(1, width=2, channels=2), u, training, 0, CPU).next_batch()
    torch.testing.assert_close(inputs[0].std(1), torch.tensor([1e-4, 1.0]), rtol=0.05, atol=0)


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
