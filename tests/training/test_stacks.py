"""Several runs in one process, with their weights stacked."""

import signal
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY, folder_of, log_of, prelowd, results, run_in_process, start, states, tiny
from same import assert_equal_to_rounding

from prelowd_hpc.experiments.stages.stacked import StackedTraining

STACKED = ["--workers", 1, "--threads", 1, "--stack", 4]


def losses(workspace, run):
    return np.load(workspace.folder(run) / "history.npz")["loss"]


@pytest.mark.parametrize(
    "change",
    [
        "grid={configs: [C0, C1, C4, C8], sample_sizes: [1, 3]}",  # frozen weights, and batches that are not full
        "training={unroll: 2, noise: 0.1, clip: 0.5, loss: channels, schedule: one-cycle}",
        "model={kind: resnet, scale: channels, predicts: change}",
        "sweep.training.learning_rate=[0.001, 0.02]",
    ],
)
def test_each_run_of_a_stack_takes_the_steps_of_its_solo_run(change):
    settings = [change, "training.iterations=6"]
    solo, stacked, failures = run_in_process(tiny("solo", *settings)), tiny("stacked", *settings, "store=solo"), []
    StackedTraining(stacked, lambda run, share: True, lambda run: None, lambda *both: failures.append(both)).train(
        stacked.runs
    )
    assert not failures
    run_in_process(stacked)
    assert {result["engine"] for result in results("stacked").values()} == {"stacked"}
    for run in stacked.runs:
        np.testing.assert_allclose(losses(stacked, run), losses(solo, run), rtol=2e-4)


def test_one_that_diverges_harms_no_other(pretrained, expected):
    sweep = ["--set", "sweep.training.learning_rate=[0.02, 1e30]", "--only", "seed=0"]
    done = prelowd("run", TINY, "--out", pretrained, *sweep, *STACKED, expect=1)
    assert "2 of 8 runs diverged in training" in done.stderr
    assert "4 of 8 runs have no result yet" in done.stderr
    assert "Lower training.learning_rate, or set training.clip." in done.stderr  # and nothing of fp32, which it is
    assert [one["engine"] for one in results(pretrained).values() if one["config"]] == ["stacked"] * 2
    assert_equal_to_rounding(pretrained, expected)


def test_each_saves_its_own_checkpoint_and_can_go_on_alone(pretrained, faults, expected):
    faults.plant("C0-n2-s0", "step 7", "hold")
    process = start("run", TINY, "--out", pretrained, *STACKED)
    faults.wait()
    assert list(states(pretrained).values())[4:] == ["running"] * 4
    process.send_signal(signal.SIGINT)
    process.communicate()
    faults.clear()
    assert Path(folder_of(pretrained, "C1-n2-s1"), "checkpoint.safetensors").exists()
    prelowd("resume", pretrained, "--workers", 1, "--threads", 1)
    assert "from step 7" in log_of(pretrained, "C1-n2-s1")
    assert_equal_to_rounding(pretrained, expected)
