"""Submitting to real Slurm daemons."""

import json
import re
import shutil
from pathlib import Path

import pytest
from helpers import (
    PRELOWD,
    REPOSITORY,
    TINY,
    completions,
    folder_of,
    numbers,
    prelowd,
    results,
    site,
    snapshot,
    start,
    states,
    statuses,
    wait_for,
)


def peak(intervals):
    return max(sum(first <= moment < last for first, last in intervals) for moment, _ in intervals)


def test_a_submitted_study_runs_as_frozen_within_its_limits_and_gives_the_local_table(
    slurm, finished, tmp_path, monkeypatch
):
    slurm.start("--max-array-size", 2)
    clock = f"echo $(date +%s.%N) >> '{tmp_path}'/clock-$SLURM_JOB_ID"
    profile = site(
        pack=1,
        max_parallel=2,
        generate={"ranks": 2},
        setup=[clock, f'trap "{clock.replace("$", "@")}" EXIT'.replace("@", "\\$")],
    )
    out = tmp_path / "a b'c\"é#$(x)"
    shutil.copy(TINY, "tiny.yaml")
    # `python -m` runs this copy. Files come and go in __pycache__ while other tests import modules.
    shutil.copytree(REPOSITORY / "prelowd_hpc", "prelowd_hpc", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setenv("SBATCH_TIMELIMIT", "never")

    dry = prelowd("submit", "tiny.yaml", *profile, "--out", out, "--dry-run").stdout
    assert not slurm.queue()
    prelowd("submit", "tiny.yaml", *profile, "--out", out)
    sent = "\n".join(path.read_text() for path in sorted(out.glob("slurm/*/*_submission.sh"))) + "\n"
    assert re.sub("--dependency=.*", "", sent) == re.sub("--dependency=.*", "", dry)
    assert set(states(out).values()) <= {"queued", "running", "done"}

    Path("tiny.yaml").write_text("broken")
    shutil.rmtree("prelowd_hpc/training")
    slurm.drain()
    shutil.rmtree("prelowd_hpc")
    assert numbers(out) == numbers(finished)
    prelowd("collate", finished)
    assert (out / "tables" / "summary.csv").read_text() == (finished / "tables" / "summary.csv").read_text()
    assert json.loads((folder_of(out, "2d") / "manifest.json").read_text())["ranks"] == 2
    intervals = [tuple(map(float, path.read_text().split())) for path in tmp_path.glob("clock-*")]
    assert (len(intervals), peak(intervals)) == (9, 2)

    before = snapshot(out, "tasks/*/*")
    assert "Nothing to submit" in prelowd("submit", TINY, *profile, "--out", out).stdout
    assert "Everything" in prelowd("run", TINY, "--out", out).stderr
    assert (slurm.queue(), snapshot(out, "tasks/*/*")) == ([], before)


def test_two_resumes_and_a_run_at_once_do_nothing_twice(slurm, pretrained, expected):
    slurm.start()
    profile = site(pack=4)
    commands = [["resume", pretrained, "--all", *profile]] * 2 + [
        ["run", TINY, "--out", pretrained, "--workers", 1, "--threads", 1]
    ]
    processes = [start(*command) for command in commands]
    outputs = [process.communicate() for process in processes]
    slurm.drain()
    assert [process.returncode for process in processes] == [0, 0, 0], outputs
    assert len(list(pretrained.glob("slurm/*/job.json"))) <= 2
    assert completions(pretrained) == [1] * 4
    assert numbers(pretrained) == expected


def test_cancel_spares_other_jobs_and_the_study_can_be_finished_locally(slurm, pretrained, tmp_path, expected):
    slurm.start()
    other = slurm.call("sbatch", "--parsable", "--hold", "--wrap", "true").strip()
    prelowd("submit", TINY, *site(sbatch={"begin": "now+1hour"}, pack=1), "--out", pretrained)
    queued = slurm.queue()
    assert "Left alone: 4" in prelowd("resume", pretrained).stderr
    prelowd("cancel", shutil.copytree(pretrained, tmp_path / "copy"))
    assert slurm.queue() == queued

    calls = slurm.folder / "calls"
    for tool in ("squeue", "sacct", "scontrol"):
        slurm.wrap(tool, f'echo {tool} >> {calls}; exec $real "$@"')
    prelowd("cancel", pretrained)
    assert slurm.queue() == [other]
    calls.unlink()
    assert [task["cause"] for task in statuses(pretrained).values()][4:] == ["cancelled"] * 4
    assert calls.read_text().split() == ["squeue", "sacct"]

    assert "--watch does not retry" in prelowd("resume", pretrained, "--watch", expect=1).stderr
    assert slurm.queue() == [other]
    prelowd("resume", pretrained, "--local", "--workers", 1, "--threads", 1)
    assert numbers(pretrained) == expected


@pytest.mark.slow
def test_runs_share_a_gpu_at_once(slurm, pretrained, faults, expected, monkeypatch):
    monkeypatch.setenv("PRETEND_THE_GPU_WORKS", "1")
    slurm.start("--gpus", 2)
    other = slurm.call("sbatch", "--parsable", "--gres=gpu:1", "--wrap", "sleep 600").strip()
    wait_for(lambda: slurm.queue("--states=RUNNING"))
    faults.plant("C0", "step 2", "hold")
    prelowd("submit", TINY, *site(train={"gpus": 1, "cpus": 2, "runs_at_once": 2, "stack": 1}), "--out", pretrained)
    for pid in faults.wait(count=2):
        assert b"CUDA_VISIBLE_DEVICES=1\0" in Path(f"/proc/{pid}/environ").read_bytes()  # card 0 is the other job's
    slurm.call("scancel", other)
    assert list(states(pretrained).values())[4:] == ["running", "running", "queued", "queued"]
    assert len(slurm.queue("--states=RUNNING")) == 1
    faults.clear()
    slurm.drain()
    assert numbers(pretrained) == expected


@pytest.mark.slow
def test_doctor_finds_what_a_profile_gets_wrong_and_the_probe_times_a_good_one(slurm, tmp_path):
    slurm.start(PartitionName="main Nodes=node1 Default=YES State=UP MaxTime=100")
    bad = site(
        generate={"ranks": 2, "mpi": "pmi9"}, train={"gpus": 1}, pretrain={"minutes": 500}, collate={"partition": "x"}
    )
    report = prelowd("doctor", *bad, "--probe", expect=1).stdout
    for words in ("main allows 1:40:00", "finetune: sbatch failed", "no partition 'x'", "but srun offers"):
        assert words in report
    assert not slurm.queue("--states=all")

    good = site(generate={"ranks": 2})
    report = prelowd("doctor", *good, "--probe", "--study", TINY).stdout
    assert "2 ranks connected" in report
    assert "torch.compile works" in report
    plan = json.loads(prelowd("plan", TINY, *good, "--json").stdout)
    assert plan["hours"]["finetune"] > 0
    assert "probe" in plan["estimated_from"]["finetune"]
    assert not list(tmp_path.glob("prelowd-probe-*"))


@pytest.mark.slow
def test_the_plain_sbatch_examples_run_a_study(slurm, monkeypatch, expected):
    slurm.start()
    monkeypatch.setenv("PATH", str(Path(PRELOWD[0]).parent), prepend=":")
    slurm.call("sbatch", "--ntasks=2", REPOSITORY / "slurm" / "generate.sbatch", TINY)
    slurm.drain()
    assert json.loads((folder_of("runs/tiny", "1d") / "manifest.json").read_text())["ranks"] == 2
    assert not results("runs/tiny")
    slurm.call("sbatch", REPOSITORY / "slurm" / "run.sbatch", TINY, "--workers", 1, "--threads", 1)
    slurm.drain()
    assert numbers("runs/tiny") == expected
