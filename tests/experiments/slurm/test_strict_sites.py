"""Clusters as they are, on real daemons: several nodes, an ordinary user, limits, and options that are refused."""

import json
import os
import pwd
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest
from cluster import USER
from helpers import (
    EVERY_STEP,
    REPOSITORY,
    TINY,
    causes,
    completions,
    folder_of,
    log_of,
    numbers,
    prelowd,
    results,
    site,
    start,
    states,
    statuses,
    wait_for,
)
from same import assert_equal_to_rounding

LATER = {"begin": "now+1hour"}


@pytest.mark.slow
def test_an_ordinary_user_under_limits_loses_a_node_and_the_controller_and_pays_once(slurm, faults, expected):
    slurm.start_strict(SlurmdTimeout=10)
    faults.move_to(slurm.folder / "faults")
    faults.plant("C0-n2-s1", "step 5", "hang")
    profile = site(pack=1, generate={"ranks": 3, "nodes": 3}, train={"memory_gb": 2})
    slurm.prelowd("submit", TINY, *profile, "--out", "w", *EVERY_STEP)
    worker = psutil.Process(faults.wait()[0])
    assert worker.username() == USER
    node = worker.environ()["SLURMD_NODENAME"]
    for process in (psutil.Process(slurm.pid(node)), worker.parent(), worker):
        process.kill()
    faults.clear()
    os.kill(slurm.pid("slurmctld"), signal.SIGTERM)
    slurm.revive("slurmctld")
    wait_for(lambda: "down" in slurm.call("sh", "-c", f"sinfo --noheader --nodes={node} --format=%T || true"))
    slurm.revive(node)
    slurm.drain()
    slurm.prelowd("resume", "w")
    slurm.drain()
    assert numbers("w") == expected
    assert completions("w") == [1] * 6
    assert "from step 4" in log_of("w", "C0-n2-s1")
    assert json.loads((folder_of("w", "2d") / "manifest.json").read_text())["ranks"] == 3
    assert {path.stat().st_uid for path in Path("w").rglob("*")} == {pwd.getpwnam(USER).pw_uid}
    assert "node[1-3]" in slurm.call("sacct", "--allusers", "--noheader", "--parsable2", "--format=NodeList")
    assert any(json.loads(path.read_text())["backlog"] for path in Path("w").glob("slurm/*/job.json"))


@pytest.mark.slow
def test_a_run_on_two_nodes_equals_one_process_and_goes_on_with_three_ranks(slurm, pretrained, faults, expected):
    slurm.start("--nodes", 3, "--cpus", 1)
    faults.plant("C1-n2-s0", "step 7", "hold")
    two = site(train={"ranks": 2, "nodes": 2, "memory_gb": 2})
    prelowd("submit", TINY, *two, "--out", pretrained, "--only", "seed=0")
    faults.wait()
    assert slurm.queue("--states=RUNNING", "--format=%N") == ["node[1-2]"]
    prelowd("cancel", pretrained)
    slurm.drain()
    faults.clear()
    prelowd("resume", pretrained, *site(train={"ranks": 3, "nodes": 3, "memory_gb": 2}))
    slurm.drain()
    assert "from step 7" in log_of(pretrained, "C1-n2-s0")
    assert [one["engine"] for one in results(pretrained).values() if one["config"]] == ["2 ranks", "2 ranks+3 ranks"]
    assert_equal_to_rounding(pretrained, expected)


@pytest.mark.slow
def test_a_controller_that_rejects_options_takes_a_profile_that_omits_them(slurm, pretrained, expected):
    slurm.start("--cpus", 2)  # it has no GPUs to ask for, and 32 GB
    refused = prelowd("submit", TINY, *site(train={"memory_gb": 64}), "--out", pretrained, expect=1).stderr
    assert "Memory specification can not be satisfied" in refused
    prelowd("submit", TINY, *site(train={"gpus": 1}), "--out", pretrained, expect=1)
    omitting = {"memory_gb": "omit", "sbatch": {"gres": "omit", "mem-per-cpu": False, "nodes": "omit"}}
    prelowd("submit", TINY, *site(train={"gpus": 1, **omitting}), "--out", pretrained)
    script = max(pretrained.glob("slurm/*/*_submission.sh")).read_text()
    assert [option for option in ("--mem", "--gres", "--nodes", "false") if option in script] == []
    slurm.drain()
    # The job was to train on a GPU, and has none.
    assert set(causes(pretrained).values()) == {"exception"}
    assert "The job asked for a GPU, but torch " in statuses(pretrained)["C0-n2-s0"]["reason"]
    assert "Training on" not in log_of(pretrained, "C0-n2-s0")
    prelowd("resume", pretrained, *site(train=omitting))
    slurm.drain()
    assert numbers(pretrained) == expected


@pytest.mark.slow
def test_the_plain_script_takes_no_gpu_that_is_not_its_own(slurm, pretrained, faults, monkeypatch):
    slurm.start("--gpus", 2)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    faults.plant("C0-n2-s0", "step 2", "hold")
    slurm.call("sbatch", REPOSITORY / "slurm" / "run.sbatch", TINY, "--out", pretrained, "--workers", 1, "--threads", 1)
    assert psutil.Process(faults.wait()[0]).environ()["CUDA_VISIBLE_DEVICES"] == ""


@pytest.mark.slow
def test_a_full_cluster_is_named_at_once_and_gets_the_rest_as_room_appears(slurm, pretrained, expected):
    slurm.start(MaxJobCount=5, MinJobAge=2)
    for _ in range(2):
        slurm.call("sbatch", "--hold", "--wrap", "true")
    others = slurm.queue()
    assert "MaxJobCount" in prelowd("submit", TINY, *site(pack=1), "--out", pretrained).stderr
    slurm.call("scancel", *others)
    slurm.drain()
    assert numbers(pretrained) == expected
    assert completions(pretrained) == [1] * 4


def test_queries_name_their_cluster_and_their_user(slurm, pretrained, monkeypatch):
    slurm.start()
    calls = slurm.folder / "calls"
    for tool in ("sbatch", "scontrol", "squeue", "sacct", "scancel"):
        slurm.wrap(tool, f'echo {tool} "on=$SLURM_CLUSTERS" "$@" >> {calls}; unset SLURM_CLUSTERS; exec $real "$@"')
    with monkeypatch.context() as patch:
        patch.setenv("SLURM_CLUSTERS", "far")
        prelowd("submit", TINY, *site(sbatch=LATER), "--out", pretrained)
    prelowd("cancel", pretrained)
    assert set(causes(pretrained).values()) == {"cancelled"}
    lines = [line.split() for line in calls.read_text().splitlines()]
    assert {line[0] for line in lines} == {"sbatch", "scontrol", "squeue", "sacct", "scancel"}
    for tool, *words in lines:
        assert "--clusters=far" in words if tool == "sacct" else words[0] == "on=far"
        assert tool != "squeue" or f"--user={os.getuid()}" in words


def test_the_jobs_of_a_moved_workspace_are_found_and_those_of_a_copy_are_placed(slurm, pretrained, tmp_path):
    slurm.start()
    prelowd("submit", TINY, *site(sbatch=LATER, pack=2), "--out", pretrained)
    copy = shutil.copytree(pretrained, tmp_path / "copy")
    for command in ("status", "cancel"):
        assert f"belong to {pretrained}" in prelowd(command, copy).stderr
    assert len(slurm.queue()) == 3
    moved = pretrained.rename(tmp_path / "moved")
    assert f"moved from {pretrained}" in prelowd("status", moved).stderr
    assert causes(moved) == {}
    assert "Cancelled 2 jobs" in prelowd("cancel", moved).stdout
    assert not slurm.queue()


def test_a_twin_array_is_cancelled_by_submit_or_else_by_cancel(slurm, pretrained):
    slurm.start()
    wrapper = slurm.wrap("sbatch", 'if grep -q array "$1"; then $real "$@" > /dev/null; fi; $real "$@"')
    prelowd("submit", TINY, *site(sbatch=LATER, pack=4), "--out", pretrained)
    assert len(slurm.queue()) == 2
    wrapper.unlink()
    slurm.call("sbatch", max(pretrained.glob("slurm/*/*_submission.sh")))  # one that the controller took in late
    assert "Cancelled 3 jobs" in prelowd("cancel", pretrained).stdout
    assert not slurm.queue()


@pytest.mark.slow
def test_a_controller_that_freezes_for_longer_than_a_retry_leaves_one_array(slurm, pretrained):
    slurm.start(MessageTimeout=3)
    controller, once = slurm.pid("slurmctld"), slurm.folder / "once"
    thaw = f"(sleep 13; kill -CONT {controller}) &>/dev/null &"
    slurm.wrap("sbatch", f'if grep -q array "$1" && mkdir {once}; then kill -STOP {controller}; {thaw} fi; $real "$@"')
    process = start("submit", TINY, *site(sbatch=LATER, pack=4), "--out", pretrained)
    assert "Slurm is busy" in process.communicate()[1]
    assert (process.returncode, len(slurm.queue())) == (0, 2)


def test_a_stage_that_slurm_refuses_takes_the_whole_submission_back(slurm):
    slurm.start()
    said = prelowd("submit", TINY, *site(train={"partition": "x"}, sbatch=LATER), "--out", "w", expect=1).stderr
    assert "invalid partition" in said.lower()
    assert "taken back" in said
    assert not slurm.queue()
    assert set(states("w").values()) == {"todo"}
