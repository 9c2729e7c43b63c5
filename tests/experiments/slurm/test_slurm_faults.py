"""Things going wrong on real Slurm daemons. Each study ends with the numbers of an undisturbed one.

Clusters have no accounting unless a test asks for it.
"""

import os
import shutil
import signal

import psutil
import pytest
from helpers import (
    EVERY_STEP,
    TINY,
    causes,
    completions,
    folder_of,
    log_of,
    numbers,
    prelowd,
    site,
    start,
    states,
    statuses,
    wait_for,
)


@pytest.fixture
def resume(slurm, pretrained, expected):
    def finish(*options):
        prelowd("resume", pretrained, *options)
        slurm.drain()
        assert numbers(pretrained) == expected
        assert set(completions(pretrained)) == {1}
        assert not list(pretrained.glob("tasks/*/checkpoint*"))

    return finish


def submit(root, *options, **profile):
    return prelowd("submit", TINY, *site(**profile), "--out", root, *options)


@pytest.mark.slow
def test_a_run_longer_than_the_time_limit_finishes_through_requeues_in_training_and_evaluation(
    slurm, pretrained, faults, expected
):
    slurm.start()
    faults.plant("C0-n2-s0", "step 5", "hold", "training")
    faults.plant("C1-n2-s0", "validation trajectory 4", "hold", "evaluation")
    submit(pretrained, pack=2, train={"minutes": 1})
    slurm.drain()
    assert "interrupted: saved at step 5" in log_of(pretrained, "C0-n2-s0")
    assert "interrupted: saved at validation trajectory 4" in log_of(pretrained, "C1-n2-s0")
    assert numbers(pretrained) == expected
    assert len(list(pretrained.glob("slurm/*/job.json"))) == 2


@pytest.mark.slow
def test_a_run_that_saves_nothing_within_the_limit_fails_and_gets_more_time(slurm, pretrained, faults, resume):
    slurm.start()
    faults.plant("C0-n2-s0", "step 5", "hang")
    submit(pretrained, train={"minutes": 1})
    slurm.drain()
    faults.clear()
    assert causes(pretrained) == {"C0-n2-s0": "time_limit"}
    resume()
    assert "--time=2\n" in "".join(path.read_text() for path in pretrained.glob("slurm/*/*_submission.sh"))


def test_kill_9_of_a_worker_or_an_exception_spares_the_pack_and_of_a_job_fails_one_run(
    slurm, pretrained, faults, resume
):
    slurm.start()
    faults.plant("C0-n2-s0", "step 5", "hang", "worker")
    faults.plant("C0-n2-s1", "step 5", "raise", "bug")
    faults.plant("C1-n2-s0", "step 5", "hang", "job")
    submit(pretrained, *EVERY_STEP)
    os.kill(faults.wait("worker")[0], signal.SIGKILL)
    psutil.Process(faults.wait("job")[0]).parent().kill()
    slurm.drain()
    faults.clear()
    assert causes(pretrained) == {"C0-n2-s0": "killed", "C0-n2-s1": "exception", "C1-n2-s0": "killed"}
    assert states(pretrained)["C1-n2-s1"] == "todo"
    assert "1 task: exception: ValueError: a planted bug" in prelowd("logs", pretrained, "--failed").stdout
    resume()
    assert "from step 4" in log_of(pretrained, "C1-n2-s0")


@pytest.mark.slow
def test_scontrol_requeue_continues_by_itself_and_scancel_waits_for_resume(slurm, pretrained, faults, resume):
    slurm.start()
    faults.plant("C0-n2-s0", "step 5", "hold", "requeue")
    faults.plant("C1-n2-s0", "step 9", "hold", "cancel")
    submit(pretrained)
    faults.wait("requeue")
    job = statuses(pretrained)["C0-n2-s0"]["job_id"]
    slurm.call("scontrol", "requeue", job)
    faults.wait("cancel")
    slurm.call("scancel", job)
    slurm.drain()
    assert causes(pretrained) == {"C1-n2-s0": "cancelled", "C1-n2-s1": "cancelled"}
    resume()
    assert "from step 5" in log_of(pretrained, "C0-n2-s0")
    assert "from step 9" in log_of(pretrained, "C1-n2-s0")


@pytest.mark.slow
def test_a_job_that_is_preempted_with_a_grace_time_saves_and_continues_by_itself(slurm, pretrained, faults, expected):
    slurm.start(
        "--cpus",
        1,
        "--set",
        "PartitionName=main Nodes=node1 Default=YES State=UP PriorityTier=1 GraceTime=60",
        "--set",
        "PartitionName=urgent Nodes=node1 State=UP PriorityTier=2",
        PreemptType="preempt/partition_prio",
        PreemptMode="REQUEUE",
    )
    faults.plant("C0-n2-s1", "step 5", "hold")
    submit(pretrained)
    faults.wait()
    slurm.call("sbatch", "--partition=urgent", "--exclusive", "--wrap", "true")
    slurm.drain()
    assert "from step 5" in log_of(pretrained, "C0-n2-s1")
    assert numbers(pretrained) == expected


@pytest.mark.slow
def test_a_memory_limit_is_named_and_watch_doubles_it_for_that_run_alone(slurm, pretrained, faults, resume):
    slurm.start(
        JobAcctGatherType="jobacct_gather/linux", JobAcctGatherParams="OverMemoryKill", JobAcctGatherFrequency=1
    )
    faults.plant("C1-n2-s0", "step 5", "allocate")
    submit(pretrained, train={"memory_gb": 1})
    slurm.drain()
    assert statuses(pretrained)["C1-n2-s0"]["reason"] == "out of memory (host): the job had 1 GB"
    resume("--watch", "--interval", 2)
    for name, memory in (("C1-n2-s0", 2), ("C1-n2-s1", 1)):
        assert f'"memory_gb": {memory}.0' in max(folder_of(pretrained, name).glob("attempt-*")).read_text()


@pytest.mark.slow
def test_a_node_failure_is_named_from_accounting(slurm, pretrained, faults, resume):
    slurm.start("--accounting", MinJobAge=2)
    faults.plant("C1-n2-s1", "step 5", "hang")
    submit(pretrained, sbatch={"no-requeue": True})
    faults.wait()
    slurm.call("scontrol", "update", "NodeName=node1", "State=DOWN", "Reason=test")
    wait_for(lambda: causes(pretrained) == {"C1-n2-s1": "node_failure"})
    faults.clear()
    slurm.call("sh", "-c", "scontrol update NodeName=node1 State=RESUME || true")  # it may be back by itself
    resume()


def test_a_failed_parent_stops_only_its_children_and_resume_frees_them(slurm, pretrained, faults, resume):
    slurm.start()
    shutil.rmtree(folder_of(pretrained, "pretrain-s1"))
    faults.plant("pretrain-s1", "step 5", "raise")
    submit(pretrained)
    slurm.drain()
    faults.clear()
    assert causes(pretrained) == {"pretrain-s1": "exception", "C1-n2-s1": "blocked"}
    assert list(states(pretrained).values()).count("done") == 6
    resume()


@pytest.mark.slow
def test_ranks_that_do_not_connect_or_fail_are_named_and_attempts_are_bounded(slurm, pretrained, resume):
    slurm.start()
    data = folder_of(pretrained, "2d")
    shutil.rmtree(data)
    submit(pretrained, generate={"ranks": 2, "mpi": "none"}, limits={"attempts": 2})
    slurm.drain()
    assert "2 ranks were started, but MPI connected 1" in statuses(pretrained)["2d"]["reason"]

    (data / "shard-00001.h5").mkdir(parents=True)
    prelowd("resume", pretrained, *site(generate={"ranks": 2}, limits={"attempts": 2}))
    slurm.drain()
    assert statuses(pretrained)["2d"]["reason"].startswith("file system error: rank 1: ")
    assert list(states(pretrained).values())[4:] == ["blocked"] * 4

    (data / "shard-00001.h5").rmdir()
    assert "failed 2 times" in prelowd("resume", pretrained, expect=1).stderr
    resume(*site(generate={"ranks": 2}))


@pytest.mark.slow
def test_a_ranks_error_is_named_although_srun_kills_a_rank_that_starts_later(slurm, pretrained, tmp_path):
    slurm.start()
    shutil.rmtree(folder_of(pretrained, "2d"))
    (tmp_path / "sitecustomize.py").write_text("import os, time\ntime.sleep(100 * int(os.getenv('SLURM_PROCID', 0)))")
    setup = [f"export PYTHONPATH={tmp_path}:$PYTHONPATH"]
    submit(pretrained, generate={"ranks": 2, "mpi": "none", "setup": setup}, limits={"attempts": 1})
    slurm.drain()
    assert "2 ranks were started, but MPI connected 1" in statuses(pretrained)["2d"]["reason"]


@pytest.mark.slow
def test_under_a_submit_limit_a_small_job_feeds_the_rest(slurm, pretrained, expected):
    slurm.start("--accounting", AccountingStorageEnforce="associations,limits")
    slurm.call("sacctmgr", "--immediate", "modify", "user", "root", "set", "MaxSubmitJobs=3")
    wait_for(lambda: "MaxSubmitJobs=3" in slurm.call("scontrol", "show", "assoc_mgr"))
    assert "will send 2 more tasks" in submit(pretrained, pack=1).stderr
    assert "Nothing to submit" in prelowd("resume", pretrained).stdout
    slurm.drain()
    assert numbers(pretrained) == expected
    assert completions(pretrained) == [1] * 4
    assert (pretrained / "tables" / "results.csv").read_text().count("\n") == 9


@pytest.mark.slow
def test_a_feeding_job_that_finds_no_room_at_all_tries_again(slurm, pretrained, expected):
    slurm.start()
    calls = slurm.folder / "calls"
    refuse = "echo 'sbatch: error: AssocGrpSubmitJobsLimit' >&2; exit 1"
    # The calls are for the closing job, the pretraining, the fine-tunings, and the next closing job.
    slurm.wrap("sbatch", f'echo >> {calls}; case $(wc -l < {calls}) in 3|4) {refuse};; esac; $real "$@"')
    shutil.rmtree(folder_of(pretrained, "pretrain-s1"))
    assert "will send 4 more tasks" in submit(pretrained).stderr
    slurm.drain()
    assert "no room under the submit limit: requeueing" in "".join(
        p.read_text() for p in pretrained.glob("slurm/0001/*.out")
    )
    assert numbers(pretrained) == expected


@pytest.mark.slow
def test_a_submitter_killed_before_it_noted_a_job_leaves_no_double_and_no_orphan(slurm, pretrained, faults, resume):
    slurm.start("--max-array-size", 2)
    faults.plant("C0", "step 2", "hold")
    wrapper = slurm.wrap("sbatch", '$real "$@"; if grep -q array "$1"; then kill -9 $PPID; fi')
    prelowd("submit", TINY, *site(pack=1), "--out", pretrained, expect=-signal.SIGKILL)
    wrapper.unlink()
    assert [state == "todo" for state in states(pretrained).values()][4:] == [False, False, True, True]
    assert "Submitted 2 tasks" in prelowd("resume", pretrained).stdout
    faults.clear()
    resume()
    assert [task["attempts"] for task in statuses(pretrained).values()][4:] == [1] * 4


@pytest.mark.slow
def test_with_the_controller_stopped_nothing_is_submitted_and_status_still_answers(slurm, pretrained, resume):
    slurm.start(MessageTimeout=3)
    submit(pretrained, "--only", "config=C0", sbatch={"begin": "now+1hour"})
    os.kill(slurm.pid("slurmctld"), signal.SIGSTOP)
    try:
        assert "nothing was submitted" in prelowd("resume", pretrained, "--all", expect=1).stderr
        assert list(states(pretrained).values())[4:] == ["queued", "queued", "todo", "todo"]
    finally:
        os.kill(slurm.pid("slurmctld"), signal.SIGCONT)
    assert len(list(pretrained.glob("slurm/*/job.json"))) == 2
    prelowd("cancel", pretrained)
    slurm.drain()
    resume("--all", *site(pack=4))


@pytest.mark.slow
def test_a_controller_that_stalls_during_sbatch_is_waited_for_and_gets_each_job_once(slurm, pretrained, resume):
    slurm.start(MessageTimeout=3)
    controller, once = slurm.pid("slurmctld"), slurm.folder / "once"
    slurm.wrap(
        "sbatch",
        f'if grep -q array "$1" && mkdir {once} 2>/dev/null; then kill -STOP {controller}; '
        f'trap "kill -CONT {controller}" EXIT; fi; $real "$@"',
    )
    process = start("submit", TINY, *site(pack=4), "--out", pretrained)
    assert "Slurm is busy" in process.communicate()[1]
    assert process.returncode == 0
    assert len(slurm.queue("--states=all")) == 2
    resume()
