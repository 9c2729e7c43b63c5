import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import TINY, folder_of, log_of, prelowd, results, run_in_process, statuses, tiny
from same import assert_equal_to_rounding
from torch._dynamo.utils import counters

import prelowd_hpc as pl
from prelowd_hpc.experiments.stages.stacked import StackedTraining
from prelowd_hpc.experiments.stages.train import execution_for
from prelowd_hpc.training.trainer import Trainer


def product_types(step):
    """The operand type of every matrix product that a call runs."""
    with torch.profiler.profile(record_shapes=True) as profile:
        step()
    events = profile.profiler.kineto_results.events()
    return [event.dtypes()[0] for event in events if event.name() in ("aten::bmm", "aten::mm", "aten::addmm")]


@pytest.mark.slow
def test_all_nine_configurations_learn_compiled_and_in_bf16_in_one_process(tmp_path):
    settings = [
        "training={compile: true, precision: bf16, iterations: 60, patience: 100, learning_rate: 0.01}",
        "pretraining={compile: false, precision: fp32, iterations: 300}",
        "grid={configs: [C0, C1, C2, C3, C4, C5, C6, C7, C8], seeds: 0, sample_sizes: [2, 4]}",
        "model.width=8",
    ]
    torch._dynamo.reset()
    counters.clear()
    workspace = run_in_process(tiny(tmp_path, *settings))
    runs = [result for result in results(tmp_path).values() if result["config"]]
    assert len(runs) == 18
    assert {(run["compile"], run["precision"]) for run in runs} == {("compiled", "bf16")}
    assert max(run["errors"]["1"]["error_percent"] for run in runs) < 50  # an untrained model is at 100 or more
    # One graph per frozen set, and none more for the second sample size. C0 shares C1's, and C7 shares C4's,
    # because the first Fourier weights are folded into the lift, which always trains.
    assert counters["stats"]["unique_graphs"] == 7
    assert not counters["graph_break"]

    run = workspace.tasks[4]
    model, u = pl.FFNO(2, width=8, modes=5, layers=3), torch.randn(2, 7, 1, 12, 12)
    trainer = Trainer(model, u, run.training, 0, execution_for(run, u.device))
    types = product_types(trainer.step)
    assert counters["stats"]["unique_graphs"] == 7
    # Two layers' transform, mixing and inverse on two axes, and four FF products: once forward, at least once back.
    assert types.count("c10::BFloat16") >= 2 * (2 * 2 * 3 + 4)


@pytest.mark.slow
def test_a_compiled_stack_gives_the_eager_numbers_and_keeps_its_code_once(pretrained, expected, monkeypatch):
    for name in ("PRELOWD_CACHE", "TORCHINDUCTOR_CACHE_DIR"):
        monkeypatch.setenv(name, str(Path("compiled").resolve()))
    workspace, failures = tiny(pretrained, "training.compile=true"), []
    runs = [run for run in workspace.runs if run.stage == "finetune"]
    StackedTraining(workspace, lambda *_: True, lambda run: None, lambda *both: failures.append(both)).train(runs)
    assert not failures
    run_in_process(workspace)
    found = [results(pretrained)[run.id] for run in runs]
    assert [(one["engine"], one["compile"]) for one in found] == [("stacked", "compiled")] * 4
    assert_equal_to_rounding(pretrained, expected)
    assert len(list(pretrained.glob("cache/*/*.zip"))) == 1


@pytest.mark.slow
def test_two_compiled_ranks_give_the_numbers_of_one_eager_process(pretrained, expected):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    command = ["-m", "prelowd_hpc", "run", TINY, "--out", pretrained, "--threads", "1"]
    command += ["--only", "seed=0", "--only", "config=C1", "--set", "training.compile=true"]
    done = subprocess.run([*launcher, "--local-addr", "127.0.0.1", *command], capture_output=True, timeout=900)
    assert done.returncode == 0, done.stderr.decode()
    (result,) = [one for one in results(pretrained).values() if one["config"]]
    assert (result["engine"], result["compile"]) == ("2 ranks", "compiled")
    assert_equal_to_rounding(pretrained, expected)


@pytest.mark.slow
def test_without_a_compiler_true_fails_and_auto_falls_back_with_a_warning(pretrained, monkeypatch, faults):
    monkeypatch.setenv("CXX", "/nowhere/c++")
    only = ["--out", pretrained, "--only", "config=C0", "--only", "seed=0", "--threads", 1]
    prelowd("run", TINY, *only, "--set", "training.compile=true", expect=1)
    assert "Install a C++ compiler" in statuses(pretrained)["C0-n2-s0"]["reason"]

    shutil.rmtree(folder_of(pretrained, "C0"))
    monkeypatch.setenv("ALWAYS_WORTH_COMPILING", "1")
    assert "eager mode" in prelowd("run", TINY, *only).stderr
    assert "eager mode" in log_of(pretrained, "C0")
    assert results(pretrained)[folder_of(pretrained, "C0").name]["compile"] == "eager"
