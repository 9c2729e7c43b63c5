"""`pl.train` and `pl.discover` on data in memory. The data are exact solutions of advection and diffusion."""

import itertools
import logging
from pathlib import Path

import numpy as np
import pytest
import torch
from exact_cases import runs
from helpers import run_in_process, tiny

import prelowd_hpc as pl
from prelowd_hpc.api import fitting
from prelowd_hpc.api.inputs import Options
from prelowd_hpc.io.digests import Digests
from prelowd_hpc.io.shards import ShardedDataset
from prelowd_hpc.operators.model_files import training_data
from prelowd_hpc.training.batches import training_indices

SMALL = {"width": 8, "modes": 8, "layers": 2}
SHORT = {"iterations": 10, "batch_size": 8}


def same_weights(one, other):
    return all(torch.equal(a, b) for a, b in zip(one.state_dict().values(), other.state_dict().values(), strict=True))


def test_train_gives_the_weights_of_a_studys_task(tmp_path):
    workspace = tiny(tmp_path / "w")
    run = next(run for run in workspace.runs if run.config.name == "C0")
    run_in_process(workspace, [run.data, run])
    rows = training_indices(run.data.samples, run.held_out, run.samples, run.seed)
    samples = ShardedDataset(workspace.folder(run.data)).read(rows)
    settings = workspace.study.model.model_dump(exclude={"kind", "file"}) | run.training.model_dump()
    net = pl.train(samples, axes="ntcxy", boundaries="periodic", validation=0, seed=run.seed, **settings)
    assert same_weights(net, pl.load_model(workspace.folder(run) / "model.safetensors"))
    assert net.held_out is None


def test_a_trained_network_beats_persistence_on_the_held_out_trajectories():
    data = runs(1)
    recipe = {"schedule": "one-cycle", "learning_rate": 0.01, "predicts": "change", "batch_size": 16}
    net = pl.train(data, iterations=300, **SMALL, **recipe)
    truth = torch.from_numpy(data.values[-4:]).float()
    states = [truth[:, :1]]
    for _ in range(20):
        states.append(net(states[-1]).detach())

    def error(forecast):
        return ((forecast - truth).norm(dim=2) / truth.norm(dim=2))[:, 1:].mean().item()

    assert net.held_out["description"] == "the last 4 of 24 trajectories"
    assert net.held_out["error"] == pytest.approx(error(torch.cat(states, 1)), rel=1e-3)
    assert net.held_out["persistence"] == pytest.approx(error(truth[:, :1]), rel=1e-3)
    assert net.held_out["error"] < 0.3 * net.held_out["persistence"]


@pytest.mark.parametrize(("count", "held_out"), [(10, np.s_[8:]), (1, np.s_[:, 17:])])
def test_held_out_data_does_not_reach_the_weights(count, held_out):
    data = runs(1, count=count).values
    other = data.copy()
    other[held_out] *= 1.5
    nets = [pl.train(u, axes="ntx", boundaries="periodic", scale="channels", **SMALL, **SHORT) for u in (data, other)]
    assert same_weights(*nets)


def test_a_held_out_repeat_of_the_training_data_is_not_scored(caplog):
    data = runs(1, count=10)
    honest = pl.train(data[:9], validation=1, **SMALL, **SHORT)
    data[9] = data[0]
    with caplog.at_level(logging.WARNING):
        repeated = pl.train(data, **SMALL, **SHORT)
    assert repeated.held_out["error"] == honest.held_out["error"]
    assert "1 of the 2 held-out trajectories repeat" in caplog.text


@pytest.mark.parametrize("kind", [np.float16, np.float64, torch.tensor])
def test_arrays_and_tensors_of_any_type_are_taken_with_their_steps(kind):
    net = pl.train(kind(runs(1, count=5).values), spacing=1 / 32, dt=0.05, **SMALL, **SHORT)
    assert (net.data_info.spacing, net.data_info.dt) == (pytest.approx((1 / 32,)), pytest.approx(0.05))


def test_fine_tuning_moves_a_copy_to_2d_and_trains_only_the_configurations_weights():
    line = pl.train(runs(1), **SMALL, **SHORT)
    start = pl.transfer(line, dims=2).state_dict()
    net = pl.train(runs(2), model=line, config="C2", **SHORT)
    changed = {name for name, weight in net.named_parameters() if not torch.equal(weight, start[name])}
    assert {name for name in changed if name.startswith("layers")} == {
        f"layers.{layer}.fourier.{axis}" for layer in (0, 1) for axis in (0, 1)
    }
    assert torch.equal(line.readout.weight, start["readout.weight"])


def test_a_network_without_transfer_is_fine_tuned_in_its_own_dimension_and_remembers_both_datasets():
    first, second = runs(1, count=5), runs(1, count=5, seed=1)
    net = pl.train(first, method="fno", **SMALL, **SHORT)
    tuned = pl.train(second, model=net, iterations=1, learning_rate=1e-9)
    torch.testing.assert_close(tuned.state_dict(), net.state_dict())
    for data in (first, second):
        assert training_data(tuned).rows_in(Digests.of(data.values[:, :, None])) == [0, 1, 2, 3]


def test_a_fit_leaves_the_callers_random_numbers_alone():
    torch.manual_seed(1)
    expected = torch.rand(3)
    torch.manual_seed(1)
    pl.train(runs(1, count=5), **SMALL, **SHORT)
    assert torch.equal(torch.rand(3), expected)


@pytest.mark.parametrize("count", [1, 10])
def test_data_beyond_the_memory_is_mapped_from_a_file_and_loses_no_step(count, monkeypatch):
    data = runs(1, t=0.01 * np.arange(101), count=count)
    given = Options("pl.train", {})
    monkeypatch.setattr(fitting, "available_memory", lambda: 40_000)
    mapped = []
    monkeypatch.setattr(np, "memmap", lambda *a, real=np.memmap, **k: mapped.append(real(*a, **k)) or mapped[-1])
    training, held_out, _ = fitting.split_data(given.trajectories(data), None, given)
    values = data.values.astype(np.float32)
    kept, rest = (values[:, :81], values[:, 80:]) if count == 1 else (values[:8], values[8:])

    def pairs(u):
        return {(a.tobytes(), b.tobytes()) for one in u for a, b in itertools.pairwise(one)}

    assert training.data_ptr() == mapped[0].ctypes.data
    assert training.shape[1] < 10
    assert pairs(training.numpy()) == pairs(kept)
    np.testing.assert_array_equal(held_out[:, :, 0], rest)
    assert not list(Path("cache").rglob("tmp*"))


def test_discover_finds_an_equation_from_one_trajectory():
    pde = pl.discover(runs(1, np.arange(128) / 128, 0.01 * np.arange(101), count=1))
    assert pde.held_out["description"] == "the last 20 of 101 snapshots"
    assert pde.held_out["error"] < 1e-3 * pde.held_out["persistence"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"widht": 3}, "Did you mean 'width'"),
        ({"width": 0}, "width is '0'"),
        ({"method": "fnno"}, "Did you mean"),
        ({"validation": 24}, "from 0 to 23"),
        ({"validation": 0.2}, "a number of trajectories"),
        ({"validation": runs(1, t=0.1 * np.arange(21), seed=1)}, "another grid, time step"),
        ({"model": torch.nn.Identity()}, "model is a Identity"),
        ({"model": pl.FFNO(1, **SMALL), "width": 4}, "keeps its width"),
        ({"model": pl.FFNO(1, **SMALL), "config": "C9"}, "config is 'C9'"),
        ({"unroll": 21}, "21 snapshots are left"),
    ],
)
def test_a_bad_option_is_named(options, words):
    with pytest.raises(pl.PrelowdError, match=words):
        pl.train(runs(1), **options)
