"""What can be checked of the GPU's path without a GPU.

The `meta` device stands in for one: reading its values raises, and `HostTraffic` sees what reaches it from the host.
Fake CUDA tensors cannot, since in torch's CPU build they have neither indexing nor autograd.
"""

import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
from helpers import REPOSITORY, tiny
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from prelowd_hpc.evaluation.rollouts import predictor
from prelowd_hpc.hardware.devices import exact_float32
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.operators.building import build_operator
from prelowd_hpc.training.execution import Execution
from prelowd_hpc.training.stack import stacked_losses
from prelowd_hpc.training.trainer import Trainer

META = torch.device("meta")


class HostTraffic(TorchDispatchMode):
    """Lists where an operation has arrays on both sides. On a GPU that is an error, or a copy that the host awaits."""

    def __init__(self):
        super().__init__()
        self.places = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        tensors = [one for one in tree_leaves((args, kwargs, result)) if isinstance(one, torch.Tensor)]
        if any(one.is_meta for one in tensors) and any(one.is_cpu and one.ndim for one in tensors):
            ours = [frame for frame in traceback.extract_stack() if "prelowd_hpc" in frame.filename]
            self.places.add(f"{operation} in {ours[-1].filename}:{ours[-1].lineno}" if ours else str(operation))
        return result


def test_host_traffic_is_seen():
    with HostTraffic() as traffic:
        torch.zeros(3, device=META)[torch.arange(2)]
    assert traffic.places == {"aten.index.Tensor"}


DOMAINS = {
    "periodic": Domain.plain(2, grid=(12, 12)),
    "plate": Domain(("fixed", "open"), ("T", "k"), (12, 12), static=("k",), fixed_values=((0, "T", 1.0, 3.0),)),
    "basin": Domain(("wall", "wall"), ("h", "hu", "hv"), (12, 12), (("hu", "hv"),)),
}


@pytest.mark.parametrize("domain", DOMAINS.values(), ids=DOMAINS)
@pytest.mark.parametrize("kind", ["ffno", "fno", "resnet", "attention"])
def test_steps_stacks_and_predictions_stay_on_the_device(kind, domain, monkeypatch):
    monkeypatch.setattr(sys.modules[torch.optim.Adam.__module__], "_device_dtype_check_for_fused", lambda weight: None)
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *tensors, **options: None)  # it has no meta kernel
    run = tiny(
        "w",
        f"model={{kind: {kind}, width: 8, layers: 2, scale: channels, predicts: change}}",
        "training={unroll: 2, noise: 0.1, clip: 1, loss: channels}",
    ).runs[-1]
    u = torch.zeros(1, 7, len(domain.channels), *domain.grid, device=META)
    execution = Execution(META, "fp32", False, False)
    trainers = [
        Trainer(build_operator(run.model, domain).to(META), u, run.training, seed, execution) for seed in range(2)
    ]
    for one in trainers:
        one.step()  # the first copies the order of many epochs
    with HostTraffic() as traffic:
        trainers[0].step()
        for one, loss in zip(trainers, stacked_losses(trainers, [one.next_batch() for one in trainers]), strict=True):
            one.update(loss)
        assert predictor(trainers[0].operator, domain.grid)(u[0]).shape == u[0].shape
    assert not traffic.places


@pytest.mark.parametrize(("tests", "benchmark"), [(0, 0), (1, 0), (0, 1)])
def test_make_gpu_writes_the_benchmark_and_fails_if_anything_did(tests, benchmark):
    Path("bin").mkdir()
    for name, body in {"python": "", "pytest": f"exit {tests}", "prelowd": f"echo timed; exit {benchmark}"}.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{body}\n")
        Path("bin", name).chmod(0o755)
    done = subprocess.run(["make", "-f", REPOSITORY / "Makefile", "--old-file=install", "gpu", "VENV=."])
    assert Path("results/gpu/bench.json").read_text() == "timed\n"
    assert (done.returncode == 0) == (tests == benchmark == 0)


def test_float32_is_exact_whatever_tf32_setting_the_user_has_made():
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        with exact_float32():
            assert matmul.fp32_precision == "ieee"
        assert matmul.fp32_precision == "tf32"
    finally:
        matmul.fp32_precision = before
