"""Jobs that real Slurm daemons accept and never start: what the commands say, and that their advice works."""

import json

import pytest
from cluster import USER
from helpers import TINY, invoke, numbers, site, wait_for

from prelowd_hpc.experiments.slurm.queries import QueueEntry
from prelowd_hpc.experiments.slurm.stuck import StuckJobDetector

SHORT = "main Nodes=node1 Default=YES State=UP MaxTime=30"
LATER = {"begin": "now+1hour"}


def report(root):
    return json.loads(invoke("status", root, "--json", expect=None).stdout)


def stuck_jobs(root):
    return wait_for(lambda: report(root)["stuck_jobs"], seconds=60)


def test_a_job_beyond_the_partitions_time_is_stuck_until_a_changed_profile_replaces_it(slurm, pretrained, expected):
    slurm.start(PartitionName=SHORT)
    invoke("submit", TINY, *site(train={"minutes": 45}), "--out", pretrained)
    (job,) = stuck_jobs(pretrained)
    assert (job["slurm_reason"], job["stage"], job["tasks"]) == ("PartitionTimeLimit", "finetune", 4)
    assert [task["state"] for task in report(pretrained)["tasks"]][4:] == ["stuck"] * 4

    queue = slurm.queue()
    for command in (["status"], ["status", "--watch"], ["resume"], ["resume", "--watch", "--interval", 1]):
        said = invoke(*command, pretrained, expect=1).output
        assert "asks for 45 min, more than partition main allows (PartitionTimeLimit: 30:00)" in said
        assert "lower train.minutes" in said
        assert "Time left" not in said
    assert "lower train.minutes" in invoke("logs", pretrained, "--failed").output
    assert slurm.queue() == queue

    invoke("resume", pretrained, *site(train={"minutes": 30}), "--watch", "--interval", 1)
    slurm.drain()
    assert numbers(pretrained) == expected
    assert "All done" in invoke("status", pretrained).output


def test_jobs_that_wait_for_a_stuck_one_are_stuck_and_replaced_with_it(slurm, tmp_path):
    slurm.start(PartitionName=SHORT)
    invoke("submit", TINY, *site(generate={"minutes": 31}), "--out", "w")
    assert "lower generate.minutes" in stuck_jobs("w")[0]["advice"]
    assert {task["state"] for task in report("w")["tasks"]} == {"stuck"}
    old = slurm.queue()
    invoke("resume", "w", *site(sbatch=LATER, train={"minutes": 30}))
    assert set(old).isdisjoint(slurm.queue())
    assert {task["state"] for task in report("w")["tasks"]} == {"queued"}
    assert not list(tmp_path.glob("w/slurm/*/*_log.out"))  # none was released by the end of another


def test_a_stuck_last_job_is_reported_although_every_run_is_done(slurm, pretrained):
    slurm.start(PartitionName=SHORT)
    profile = {"train": {"minutes": 30}}
    invoke("submit", TINY, *site(**profile, collate={"minutes": 31}), "--out", pretrained)
    wait_for(lambda: len(slurm.queue()) == 1)
    assert "lower collate.minutes" in stuck_jobs(pretrained)[0]["advice"]
    assert "All done" not in invoke("status", pretrained, expect=1).output
    invoke("resume", pretrained, *site(**profile))
    slurm.drain()
    assert (pretrained / "tables" / "summary.csv").exists()


def test_a_job_that_another_of_its_partitions_will_take_is_only_queued(slurm, pretrained):
    slurm.start("--set", "PartitionName=long Nodes=node1 State=DOWN", PartitionName=SHORT)
    invoke("submit", TINY, *site(partition="long,main"), "--out", pretrained)
    wait_for(lambda: "Partition" in slurm.call("squeue", "--format=%r"))
    assert report(pretrained)["counts"]["queued"] == 4
    slurm.call("scontrol", "update", "PartitionName=long", "MaxTime=40", "State=UP")
    assert "40:00" in stuck_jobs(pretrained)[0]["reason"]


def test_a_job_whose_partition_is_down_is_only_queued(slurm, pretrained):
    slurm.start()
    slurm.call("scontrol", "update", "PartitionName=main", "State=DOWN")
    invoke("submit", TINY, *site(pack=4), "--out", pretrained)
    assert wait_for(lambda: "Queued: 4 (Slurm: Partition" in invoke("status", pretrained).output, seconds=60)


def test_a_hold_is_reported_and_never_bypassed(slurm, pretrained):
    slurm.start()
    invoke("submit", TINY, *site(sbatch=LATER), "--out", pretrained)
    array = report(pretrained)["tasks"][-1]["job_id"].partition("_")[0]
    slurm.call("scontrol", "hold", array)
    assert f"`scontrol release {array}`" in stuck_jobs(pretrained)[0]["advice"]
    queue = slurm.queue()
    invoke("resume", pretrained, *site(sbatch=LATER, pack=2), expect=1)
    assert slurm.queue() == queue
    slurm.call("scontrol", "release", array)
    assert "Queued: 4" in invoke("status", pretrained).output


def test_the_probe_does_not_wait_for_ever(slurm):
    slurm.start(PartitionName=SHORT)
    slurm.wrap("sbatch", 'exec $real --hold "$@"')  # as a site's filter may
    said = invoke("doctor", *site(train={"minutes": 30}), "--probe", "--study", TINY, expect=None).output
    assert "can never start: Slurm says JobHeld" in said
    assert not slurm.queue()


@pytest.mark.slow
def test_each_limit_of_a_qos_names_the_key_to_change(slurm, pretrained):
    slurm.start("--gpus", 2, "--user", USER, 9, 9, AccountingStorageEnforce="limits,qos")
    invoke("submit", TINY, *site(sbatch=LATER), "--out", pretrained)
    limits = {
        "MaxWall=30": ("QOSMaxWallDurationPerJobLimit", "lower train.minutes"),
        "MaxTRESPerJob=cpu=1": ("QOSMaxCpuPerJobLimit", "lower train.cpus"),
        "MaxTRESPerJob=mem=4G": ("QOSMaxMemoryPerJob", "lower train.memory_gb"),
        "MaxTRESPerJob=gres/gpu=1": ("QOSMaxGRESPerJob", "lower train.gpus"),
        "MaxTRESPerUser=gres/gpu=1": ("QOSMaxGRESPerUser", "lower the cores, memory or GPUs of train"),
        "GrpTRES=mem=9G": ("QOSGrpMemLimit", "lower the cores, memory or GPUs of train"),
    }
    for number, (limit, (reason, advice)) in enumerate(limits.items()):
        slurm.call("sacctmgr", "--immediate", "add", "qos", qos := f"q{number}", limit)
        slurm.call("sacctmgr", "--immediate", "modify", "user", "root", "set", f"qos+={qos}")
        wait_for(lambda qos=qos: qos in slurm.call("scontrol", "show", "assoc_mgr", "flags=qos"))
        if not number:
            invoke("cancel", pretrained)
        invoke("resume", pretrained, *site(train={"qos": qos, "cpus": 2, "gpus": 2}))
        (job,) = stuck_jobs(pretrained)
        assert (job["slurm_reason"], advice in job["advice"]) == (reason, True)

    slurm.call("sbatch", f"--qos={qos}", "--mem=6G", "--wrap", "sleep 600")
    wait_for(lambda: slurm.queue("--states=RUNNING"))
    invoke("resume", pretrained, *site(train={"qos": qos, "memory_gb": 8.5}))
    wait_for(lambda: "QOSGrpMemLimit" in invoke("status", pretrained).output, seconds=60)
    assert report(pretrained)["counts"]["queued"] == 4  # it fits once the other job has ended


def test_reasons_that_pass_by_themselves_are_told_from_those_that_last(monkeypatch):
    """The names are those of libslurm."""
    monkeypatch.setenv("PATH", "")  # nothing further can be asked
    passing = """None Priority Resources Dependency BeginTime JobArrayTaskLimit PartitionDown ReqNodeNotAvail Licenses
        AssocMaxJobsLimit QOSMaxJobsPerUserLimit QOSMaxSubmitJobPerUserLimit QOSMaxGRESPerUser QOSMaxNodePerUserLimit
        AssocGrpCpuLimit AssocGrpCPURunMinutesLimit QOSGrpGRESRunMinutes"""
    lasting = """PartitionNodeLimit PartitionConfig BadConstraints MaxMemPerLimit InvalidAccount InvalidQOS
        QOSNotAllowed AccountNotAllowed AssocMaxWallDurationPerJobLimit AssocMaxCpuMinutesPerJobLimit QOSMinGRES
        AssocMaxNodePerJobLimit QOSMaxBillingPerNode AssocGrpBillingMinutes QOSGrpWallLimit JobHoldMaxRequeue
        DependencyNeverSatisfied"""
    lasting = [*lasting.split(), "launch failed requeued held", "job requeued in held state"]
    entries = [QueueEntry("x", "1", 0, "PENDING", reason) for reason in [*passing.split(), *lasting]]
    assert [entry.reason for entry in entries if StuckJobDetector().of(entry, 60)] == lasting
