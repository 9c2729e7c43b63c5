"""What the compiler is given: whole graphs, few of them, and no moving tensor at a fixed address.

The graphs run through AOTAutograd without code generation, which test_compile.py covers.
"""

import copy
import functools
import subprocess
import sys

import pytest
import torch
from helpers import papers_training, results, run_in_process, tiny, trains
from torch._dynamo.backends.debugging import aot_eager

import prelowd_hpc as pl
from prelowd_hpc.architectures.ffno.reference import reference_forward
from prelowd_hpc.errors import PrelowdError
from prelowd_hpc.experiments.stages.stacked import StackedTraining
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.operators.transfer import freeze
from prelowd_hpc.training import compiling
from prelowd_hpc.training.execution import Execution
from prelowd_hpc.training.stack import stacked_losses
from prelowd_hpc.training.trainer import Trainer

CPU = torch.device("cpu")


class Recorder:
    """A backend that keeps, for each call of each graph, the inputs that a CUDA graph would take as static."""

    def __init__(self):
        self.graphs, self.error = [], None

    def __call__(self, graph, examples):
        if self.error:
            raise self.error
        inputs = graph.graph.find_nodes(op="placeholder")
        static = [i for i, node in enumerate(inputs) if node.meta["tensor_dict"].get("_dynamo_static_input_type")]
        compiled, calls = aot_eager(graph, examples), []
        self.graphs.append(calls)

        def run(*tensors):
            calls.append([tensors[i] for i in static])  # kept alive, so that no address is used twice
            return compiled(*tensors)

        return run

    def moved(self):
        """How many static inputs have had more than one address."""
        columns = [column for calls in self.graphs for column in zip(*calls, strict=True)]
        return sum(len({tensor.data_ptr() for tensor in column}) > 1 for column in columns)


@pytest.fixture
def recorder(monkeypatch):
    backend = Recorder()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    compiling.as_one_graph.cache_clear()
    yield backend
    compiling.as_one_graph.cache_clear()
    torch._dynamo.reset()


def trainer_of(seed=0, dims=2, config="C1", precision="fp32", may_fall_back=False):
    torch.manual_seed(seed)
    model, u = pl.FFNO(dims, width=4, modes=3, layers=2), torch.randn(1, 7, 1, *[6] * dims)
    freeze(model, trains(config))
    return Trainer(model, u, papers_training(batch_size=4), seed, Execution(CPU, precision, True, may_fall_back))


def assert_has_the_fft_models_gradients(trainer, batch, loss, tolerance=1e-4):
    model, (inputs, targets) = copy.deepcopy(trainer.model), batch
    model.zero_grad()
    error = (reference_forward(model, inputs) - targets[:, 0]).flatten(1).norm(dim=1)
    expected = (error / targets.flatten(1).norm(dim=1)).mean()
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=tolerance)
    found, wanted = ([weight.grad for weight in one.parameters()] for one in (trainer.model, model))
    torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tolerance / 10)


@pytest.mark.parametrize("dims", [1, 2])
def test_no_static_input_moves_between_steps_or_pieces(recorder, dims):
    for seed in range(2):  # the second run finds its graph made
        trainer = trainer_of(seed, dims)
        trainer.gradients.piece = 2
        for _ in range(3):
            batch = trainer.next_batch()
            loss = trainer.loss_of(*batch)
            assert_has_the_fft_models_gradients(trainer, batch, loss)
            trainer.update(loss)
        (calls,) = recorder.graphs
        assert len(calls) == 5
        assert calls[0]  # the parameters that need no folding
        assert recorder.moved() == 0
        calls.clear()


@pytest.mark.parametrize(("dims", "precision", "tolerance"), [(1, "fp32", 1e-4), (2, "bf16", 0.1)])
def test_one_graph_serves_a_stack_through_short_batches_and_frozen_sets(recorder, dims, precision, tolerance):
    trainers = [trainer_of(seed, dims, config, precision) for seed, config in enumerate(["C1", "C4", "C8", "C5"])]
    for stack in (trainers, trainers[1:], trainers[:0:-1]):
        batches = [one.next_batch() for one in stack]
        for one, batch, loss in zip(stack, batches, stacked_losses(stack, batches), strict=True):
            assert_has_the_fft_models_gradients(one, batch, loss, tolerance)
            one.update(loss)
    assert [len(calls) for calls in recorder.graphs] == [3]
    assert recorder.moved() == 0


def test_a_nan_stays_in_its_own_run_of_a_compiled_stack(recorder):
    trainers = [trainer_of(seed) for seed in range(3)]
    trainers[0].model.lift.bias.data.fill_(torch.nan)
    batches = [one.next_batch() for one in trainers]
    losses = stacked_losses(trainers, batches)
    assert losses[0].isnan()
    for place in (1, 2):
        assert_has_the_fft_models_gradients(trainers[place], batches[place], losses[place])


def test_a_stack_with_boundaries_and_an_input_channel_compiles(recorder):
    domain = Domain(("fixed", "open"), ("T", "k"), (6, 6), static=("k",), fixed_values=((0, "T", 1.0, 3.0),))
    torch.manual_seed(0)
    u, models = torch.randn(1, 7, 2, 6, 6), [pl.FFNO(domain, width=4, modes=3, layers=1, scale="rms") for _ in "ab"]
    stacked, alone = (
        [
            Trainer(copy.deepcopy(one), u, papers_training(batch_size=4), 0, Execution(CPU, "fp32", on, False))
            for one in models
        ]
        for on in (True, False)
    )
    stacked_losses(stacked, [one.next_batch() for one in stacked])
    for one in alone:
        one.loss_of(*one.next_batch())
    assert len(recorder.graphs) == 1
    found, expected = ([weight.grad for one in side for weight in one.model.parameters()] for side in (stacked, alone))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    "change",
    [
        "training={unroll: 2, noise: 0.1, loss: channels}",
        "model={kind: resnet, scale: channels, predicts: change}",
        "model={kind: fno, scale: rms}",
        "model={kind: attention, width: 8}",
    ],
)
def test_stacked_runs_are_compiled_and_end_like_eager_ones(recorder, change):
    settings = [change, "training.iterations=3", "model.layers=1", "grid.configs=C0"]
    eager, failures = run_in_process(tiny("eager", *settings)), []
    stacked = tiny("stacked", *settings, "training.compile=true", "store=eager")
    StackedTraining(stacked, lambda *_: True, lambda run: None, lambda *both: failures.append(both)).train(stacked.runs)
    assert not failures
    run_in_process(stacked)
    assert {(one["engine"], one["compile"]) for one in results("stacked").values()} == {("stacked", "compiled")}
    assert [len(calls) for calls in recorder.graphs] == [3]
    found, expected = (sorted(one["final_loss"] for one in results(each.root).values()) for each in (stacked, eager))
    assert found == pytest.approx(expected, rel=2e-4)


def test_a_stack_that_does_not_compile_goes_on_eagerly_under_auto(recorder, caplog):
    recorder.error = RuntimeError("no compiler")
    trainers = [trainer_of(seed, may_fall_back=True) for seed in range(2)]
    batches = [one.next_batch() for one in trainers]
    for one, batch, loss in zip(trainers, batches, stacked_losses(trainers, batches), strict=True):
        assert_has_the_fft_models_gradients(one, batch, loss)
        assert not one.gradients.compiled
    assert "eager mode" in caplog.text


TWO_RANKS = """
import functools, sys
import torch
import prelowd_hpc as pl
from prelowd_hpc.architectures.ffno.reference import reference_forward
from prelowd_hpc.hardware.process_group import ProcessGroup
from prelowd_hpc.training.settings import Training
from prelowd_hpc.training import gradients
from prelowd_hpc.training.execution import Execution
from prelowd_hpc.training.trainer import Trainer

rank = int(sys.argv[1])
torch.set_num_threads(1)
torch.compile = functools.partial(torch.compile, backend="aot_eager")
torch.distributed.init_process_group("gloo", "file://" + sys.argv[2], world_size=2, rank=rank)
torch.manual_seed(0)
model, u = pl.FFNO(1, width=4, modes=3, layers=2), torch.randn(1, 9, 1, 6)
model.register_buffer("broadcast_at_each_step", torch.zeros(3))
training = Training(batch_size=7, schedule="plateau", loss="relative", relative_noise=0, select=False)
trainer = Trainer(model, u, training, 0, Execution(u.device, "fp32", True, True), ProcessGroup(rank, 2))
trainer.gradients.piece = 2
for step in range(5):  # batches of 7 and 1, so a rank has two pieces or one, and at times no sample
    if step == 3 and rank:
        gradients._compiled_loss = None  # one rank alone has to fall back
    inputs, targets = trainer.next_batch()
    errors = (reference_forward(model, inputs) - targets[:, 0]).flatten(1).norm(dim=1) / targets.flatten(1).norm(dim=1)
    expected = torch.autograd.grad(errors.mean(), list(model.parameters()))
    loss = trainer.loss_of(inputs, targets)
    torch.testing.assert_close([loss, *(weight.grad for weight in model.parameters())], [errors.mean(), *expected])
    assert trainer.gradients.compiled == (step < 3 or not rank)
    trainer.update(loss)
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_two_compiled_ranks_get_the_whole_batchs_gradients_even_if_one_falls_back(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ranks = [subprocess.Popen([sys.executable, "-c", TWO_RANKS, rank, tmp_path / "meet"]) for rank in "01"]
    try:
        assert [rank.wait(timeout=200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def test_a_compiler_is_advised_only_when_code_generation_failed(recorder):
    recorder.error = RuntimeError("no compiler")
    with pytest.raises(PrelowdError, match=r"Install a C\+\+ compiler, or set training.compile"):
        trainer_of().step()
    trainer = trainer_of()
    trainer.model.register_forward_hook(lambda model, given, output: output if output.sum() > 0 else -output)
    torch._dynamo.reset()
    with pytest.raises(PrelowdError, match="The model does not compile as one graph"):
        trainer.step()
