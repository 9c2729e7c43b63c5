import contextlib
import itertools
import json
import shutil
import sys

import h5py
import numpy as np
import pytest
import torch
from helpers import folder_of, gradients_of, numbers, papers_training, results, run_in_process, tiny, trains
from torch.utils.flop_counter import FlopCounterMode

import prelowd_hpc as pl
from prelowd_hpc import kernels
from prelowd_hpc.architectures.ffno import folded
from prelowd_hpc.architectures.ffno.reference import reference_forward
from prelowd_hpc.errors import DivergedError, StopRequested
from prelowd_hpc.evaluation.rollouts import RolloutScores
from prelowd_hpc.experiments.stages.run import execute
from prelowd_hpc.experiments.stages.train import execution_for
from prelowd_hpc.hardware import devices
from prelowd_hpc.io.shards import ShardedDataset
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.operators.transfer import freeze
from prelowd_hpc.plugins.architecture import Architecture
from prelowd_hpc.training import fit
from prelowd_hpc.training.batches import batches, training_indices
from prelowd_hpc.training.execution import Execution
from prelowd_hpc.training.gradients import Gradients
from prelowd_hpc.training.losses import Objective
from prelowd_hpc.training.schedule import Plateau
from prelowd_hpc.training.trainer import Trainer

CPU = torch.device("cpu")
EAGER = Execution(CPU, "fp32", False, False)

# The paper's table. Columns: Fourier and FF of the first, the middle and the last layers.
TRAINS = {
    "C1": "xxxxxx",
    "C2": "x.x.x.",
    "C3": ".x.x.x",
    "C4": ".....x",
    "C5": "x.....",
    "C6": "xx....",
    "C7": "x....x",
    "C8": "....xx",
}


def relative(prediction, target):
    return (prediction - target).flatten(1).norm(dim=1) / target.flatten(1).norm(dim=1)


def test_each_configuration_changes_exactly_its_own_weights(tmp_path):
    run_in_process(
        tiny(tmp_path, f"grid.configs={','.join(TRAINS)}", "grid.seeds=0", "model.layers=4", "model.width=12")
    )
    source = pl.load_model(folder_of(tmp_path, "pretrain") / "model.safetensors").state_dict()
    for config, marks in TRAINS.items():
        for name, weight in pl.load_model(folder_of(tmp_path, config) / "model.safetensors").state_dict().items():
            parts = name.split(".")
            trains = parts[0] != "layers" or marks[[0, 2, 2, 4][int(parts[1])] + (parts[2] != "fourier")] == "x"
            assert torch.equal(weight, source[name]) != trains, (config, name)


def test_no_validation_trajectory_is_ever_trained_on(tmp_path, monkeypatch):
    seen, original = set(), Gradients.__call__

    def spy(self, inputs, targets, scale):
        seen.update(snapshot.numpy().tobytes() for snapshot in (*inputs, *targets))
        return original(self, inputs, targets, scale)

    monkeypatch.setattr(Gradients, "__call__", spy)
    run_in_process(tiny(tmp_path, "grid.sample_sizes=20", "training.batch_size=30"))
    for name in ("1d", "2d"):
        u = ShardedDataset(folder_of(tmp_path, name)).read(range(24))
        used = [[snapshot.tobytes() in seen for snapshot in trajectory] for trajectory in u]
        assert not np.any(used[:4])
        assert np.all(used[4:])


def test_subsets_are_nested_and_depend_on_the_seed():
    assert training_indices(100, range(20), 64, seed=1)[:8] == training_indices(100, range(20), 8, seed=1)
    assert training_indices(100, range(20), 8, seed=1) != training_indices(100, range(20), 8, seed=2)


def test_an_epoch_holds_every_pair_once_and_ends_with_a_smaller_batch():
    stream = batches(torch.arange(4 * 21).view(4, 21, 1, 1), batch_size=64, seed=0)
    epochs = [list(itertools.islice(stream, 2)) for _ in range(2)]
    for epoch in epochs:
        inputs, targets = (torch.cat(side).flatten() for side in zip(*epoch, strict=True))
        assert [len(batch[0]) for batch in epoch] == [64, 16]
        assert sorted(inputs.tolist()) == [i for i in range(84) if i % 21 != 20]
        assert torch.equal(targets, inputs + 1)
    assert not torch.equal(epochs[0][0][0], epochs[1][0][0])


@pytest.mark.parametrize("stop", [False, True])
def test_the_schedule_is_pytorchs_plateau_rule_on_the_mean_of_ten_losses(stop):
    losses = 1 / torch.arange(1.0, 400).clamp(max=150) + 0.002 * torch.rand(399, generator=torch.manual_seed(0))
    ours = Plateau(papers_training(patience=7, stop_when_stalled=stop), CPU)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-3)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.2, patience=7)
    for step in range(1, 400):
        ours.update(losses[:step])
        theirs.step(np.mean(losses[:step].tolist()[-10:]))
        rate = optimizer.param_groups[0]["lr"]
        assert ours.rate.item() == (0 if stop and rate < 1e-7 else rate)
    assert rate < 1e-8


def test_training_follows_a_plain_loop_over_the_fft_model():
    torch.manual_seed(0)
    model, u = pl.FFNO(2, width=6, modes=3, layers=3), torch.randn(3, 4, 1, 8, 9)
    plain = pl.transfer(model, 2)
    trainer = Trainer(model, u, papers_training(iterations=12, batch_size=4), 5, EAGER)
    optimizer = torch.optim.AdamW(plain.parameters(), lr=1e-3, weight_decay=0.01)
    for inputs, targets in itertools.islice(batches(u, 4, 5), 12):
        trainer.step()
        optimizer.zero_grad()
        relative(reference_forward(plain, inputs), targets[:, 0]).mean().backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-5)


def test_reported_errors_equal_a_plain_loop_over_the_validation_windows(finished):
    folder = folder_of(finished, "C1-n2-s1")
    model, errors = (
        pl.load_model(folder / "model.safetensors"),
        json.loads((folder / "result.json").read_text())["errors"],
    )
    shards = sorted(folder_of(finished, "2d").glob("shard-*.h5"))
    u = torch.from_numpy(np.concatenate([h5py.File(path)["u"][:] for path in shards]))[:4]
    for rollout in (1, 5):
        ours, still = [], []
        for start in range(7 - rollout):
            state = u[:, start]
            for step in range(1, rollout + 1):
                state = reference_forward(model, state)
                ours.append(relative(state, u[:, start + step]))
                still.append(relative(u[:, start], u[:, start + step]))
        assert errors[str(rollout)]["error_percent"] == pytest.approx(100 * torch.cat(ours).mean().item(), rel=1e-5)
        assert errors[str(rollout)]["no_change_percent"] == pytest.approx(
            100 * torch.cat(still).mean().item(), rel=1e-5
        )


def test_a_rollout_that_overflows_is_null_and_diverged():
    scores = RolloutScores(Domain.plain(1), 5, [])
    scores.add(lambda u: u * 1e12, lambda times: torch.ones(1, 7, 1, 4)[:, times], range(6), 7)
    errors = json.loads(json.dumps(scores.errors(), allow_nan=False))
    assert (errors["5"]["error_percent"], errors["5"]["diverged"]) == (None, True)
    assert (errors["1"]["error_percent"], errors["1"]["diverged"]) == (pytest.approx(1e14), True)


def test_a_nan_loss_is_a_failure_and_never_a_result(tmp_path):
    with pytest.raises(DivergedError, match=r"the loss is (nan|inf) at step 2"):
        run_in_process(tiny(tmp_path, "training.learning_rate=1e30"))
    assert not list(tmp_path.glob("tasks/*/*"))


def test_numbers_do_not_depend_on_what_ran_before(tmp_path, expected):
    torch.manual_seed(123)
    np.random.seed(4)
    run_in_process(tiny(tmp_path / "other", "model.width=4", "training.precision=bf16"))
    workspace = tiny(tmp_path / "again")
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad():
            run_in_process(workspace, workspace.tasks[:4] + workspace.tasks[:3:-1])
    finally:
        torch.set_default_dtype(torch.float32)
    assert numbers(workspace.root) == expected


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_run_that_is_stopped_at_every_chance_ends_bit_for_bit_like_one_that_is_not(tmp_path, precision):
    settings = [f"training.precision={precision}", "grid={configs: C8, seeds: 0}", "data={samples: 72, validation: 70}"]
    settings += ["training={iterations: 40, learning_rate: 0.1, patience: 1, stop_when_stalled: false}"]
    whole, broken = run_in_process(tiny(tmp_path / "a", *settings)), tiny(tmp_path / "b", *settings)
    run_in_process(broken, broken.tasks[:-1])
    stops = []
    while len(results(broken.root)) < 2:
        try:
            execute(broken, broken.tasks[-1], lambda share: False)
        except StopRequested as stop:
            stops.append(str(stop))
    assert stops[-3:] == ["saved at step 40", "saved at validation trajectory 64", "saved at validation trajectory 70"]
    assert numbers(broken.root) == numbers(whole.root)
    folders = [folder_of(workspace.root, "C8") for workspace in (whole, broken)]
    torch.testing.assert_close(*(pl.load_model(f / "model.safetensors").state_dict() for f in folders), rtol=0, atol=0)
    assert len(set(np.load(folders[1] / "history.npz")["learning_rate"])) > 1  # the schedule's state mattered
    assert not list(folders[1].glob("checkpoint*"))


def test_a_stalled_run_stops_says_so_and_is_the_same_however_late_the_host_looks(tmp_path, monkeypatch):
    settings = ["training={iterations: 400, patience: 1}", "grid={configs: C0, seeds: 0}"]
    (result,) = results(run_in_process(tiny(tmp_path / "a", *settings)).root).values()
    rates = np.load(folder_of(tmp_path / "a", "C0") / "history.npz")["learning_rate"]
    assert result["stopped_when_stalled"]
    assert result["steps"] == len(rates) < 350
    assert rates[-1] == pytest.approx(0.02 * 0.2**5)
    monkeypatch.setitem(fit.STEPS_PER_SYNC, "cpu", 49)
    assert numbers(run_in_process(tiny(tmp_path / "b", *settings)).root) == numbers(tmp_path / "a")


def test_a_longer_rollout_scores_the_saved_model_without_training_or_its_parent(finished, monkeypatch):
    before = results(finished)
    shutil.rmtree(folder_of(finished, "pretrain-s1"))
    monkeypatch.setattr(Trainer, "step", None)
    workspace = tiny(finished, "evaluation.rollout=6")
    execute(workspace, workspace.tasks[-1])
    errors = results(finished)[workspace.tasks[-1].id]["errors"]
    assert errors.pop("6")["error_percent"] > 0
    assert errors == before[workspace.tasks[-1].id]["errors"]


class WithoutHooks(contextlib.nullcontext):
    """The counter's hooks on all modules would make the fast path step aside."""

    parents = ("Global",)


def count_flops(dims, config):
    model, u = pl.FFNO(dims, width=64), torch.randn(4, 1, *[(1024,), (64, 64)][dims - 1])
    freeze(model, trains(config))
    in_place = dict.fromkeys(
        [torch.ops.aten.addmm_, torch.ops.aten.baddbmm_], lambda total, left, right, **_: 2 * np.prod(left) * right[-1]
    )
    forward, step = (FlopCounterMode(display=False, custom_mapping=in_place) for _ in range(2))
    forward.mod_tracker = step.mod_tracker = WithoutHooks()
    with forward:
        model(u)
    with step:
        gradients_of(model, u, u, 4)
    return u.shape[2:], forward.get_total_flops() / 4, step.get_total_flops() / 4


@pytest.mark.parametrize("dims", [1, 2])
def test_the_cost_model_agrees_with_pytorchs_count(dims):
    grid, forward, step = count_flops(dims, "C1")
    cost = Architecture.find("ffno").cost(pl.FFNO(width=64).options, Domain.plain(dims, grid=grid))
    assert forward == pytest.approx(cost.forward, rel=0.05)
    assert step == pytest.approx(cost.step, rel=0.05)


@pytest.mark.parametrize("config", ["C4", "C8"])
def test_frozen_weights_get_no_gradient_products(config):
    assert count_flops(2, config)[2] < 0.85 * count_flops(2, "C1")[2]


@pytest.mark.parametrize("dims", [1, 2])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_step_never_reads_the_device_or_mixes_in_host_tensors(dims, precision, monkeypatch):
    monkeypatch.setattr(sys.modules[torch.optim.Adam.__module__], "_device_dtype_check_for_fused", lambda weight: None)
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *tensors, **options: None)  # it has no meta kernel
    meta = torch.device("meta")
    u = torch.zeros(2, 21, 1, *[32] * dims, device=meta)
    trainer = Trainer(
        pl.FFNO(dims, width=8).to(meta), u, papers_training(), 0, Execution(meta, precision, False, False)
    )
    for _ in range(2):
        trainer.step()
    assert {tensor.device for tensor in trainer.state().values()} == {meta}


@pytest.mark.parametrize(
    ("device", "flags", "change", "precision"),
    [
        ("cpu", "avx2", "name=a", "fp32"),
        ("cpu", "avx512f", "name=a", "fp32"),
        ("cpu", "avx512f avx512_bf16", "name=a", "bf16"),
        ("cpu", "avx512f amx_bf16", "name=a", "bf16"),
        ("cuda", "", "name=a", "fp16"),
        ("cuda", "", "training.schedule=one-cycle", "fp32"),
        ("cuda", "", "training.unroll=2", "fp32"),
        ("cuda", "", "model.kind=resnet", "fp32"),
        ("cuda", "", "model.predicts=change", "fp32"),
        ("cuda", "", "datasets={pde: burgers, coefficients: 0.01}", "fp32"),
    ],
)
def test_auto_takes_half_precision_only_with_units_for_it_and_where_it_was_measured(
    device, flags, change, precision, monkeypatch
):
    monkeypatch.setattr(devices, "_cpuinfo_field", lambda name: flags)
    build = "amx" if "amx" in flags else "bf16" if "bf16" in flags else "avx512"
    monkeypatch.setattr(kernels, "library", lambda: kernels.Library(build, 16, None))
    run = tiny("w", "training.precision=auto", change).tasks[-1]
    assert execution_for(run, torch.device(device)).precision == precision


def test_a_batch_is_split_when_gpu_memory_is_short(monkeypatch):
    model, u, original = pl.FFNO(1, width=4, modes=3), torch.randn(16, 1, 8), folded.forward

    def small_card(weights, u):
        if len(u) > 5:
            raise torch.OutOfMemoryError
        return original(weights, u)

    whole = relative(model(u), u).mean()
    monkeypatch.setattr(folded, "forward", small_card)
    monkeypatch.setattr(kernels, "library", lambda: None)
    gradients = Gradients(model, [8], 16, EAGER, Objective())
    assert gradients(u, u[:, None], lambda loss: loss).item() == pytest.approx(whole.item(), rel=1e-6)
    assert gradients.piece == 4
