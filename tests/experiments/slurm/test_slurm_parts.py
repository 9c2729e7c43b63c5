"""What needs no cluster: parsers, the grouping into arrays, scripts and the retry policy."""

import shlex

import pytest
from helpers import TINY, prelowd, tiny
from hypothesis import given
from hypothesis import strategies as st

from prelowd_hpc.experiments.claims import Allocation, Cause, Outcome, claim
from prelowd_hpc.experiments.policy import RetryPolicy, choose, resources
from prelowd_hpc.experiments.site import Limits, Site
from prelowd_hpc.experiments.slurm.arrays import waves
from prelowd_hpc.experiments.slurm.cluster import STARTED, QueueSnapshot
from prelowd_hpc.experiments.slurm.jobs import ArrayRequest, Job, Submission
from prelowd_hpc.experiments.slurm.queries import QueueEntry, parse_history, parse_indices, parse_queue
from prelowd_hpc.experiments.slurm.sbatch import BatchScript
from prelowd_hpc.experiments.status import StudyStatus


@pytest.mark.parametrize(
    ("text", "indices"),
    [("7", [7]), ("N/A", [0]), ("[2-4,6,8-9%2]", [2, 3, 4, 6, 8, 9]), ("[0-6:2]", [0, 2, 4, 6]), ("", [])],
)
def test_array_indices_as_slurm_prints_them(text, indices):
    assert parse_indices(text) == indices


@given(st.lists(st.tuples(st.integers(0, 999), st.integers(0, 20), st.integers(1, 4)), min_size=1, max_size=5))
def test_any_set_of_ranges_is_expanded(ranges):
    text = ",".join(f"{first}-{first + span}:{step}" for first, span, step in ranges)
    assert parse_indices(f"[{text}%3]") == [
        i for first, span, step in ranges for i in range(first, first + span + 1, step)
    ]


def test_replies_of_squeue_and_sacct():
    queue = (
        "CLUSTER: a\nx|12|3|PENDING|ReqNodeNotAvail, Reserved|y|a,b|afterany:7_*(unfulfilled),afterany:9\n"
        "z|13|N/A|COMPLETING|None|a|(null)\nx|12|4|TIMEOUT|TimeLimit|a|(null)\n"
    )
    assert [(e.partition, e.after) for e in parse_queue(queue)] == [("a,b", ("7", "9")), ("a", ()), ("a", ())]
    assert [(e.job_id, e.element, e.alive) for e in parse_queue(queue)] == [
        ("12", 3, True),
        ("13", 0, True),
        ("12", 4, False),
    ]
    history = "12_[0-1%2]|x|CANCELLED by 0\n12_2|x|FAILED\n12_2.batch|batch|FAILED\n12_2.0|python|OUT_OF_MEMORY\n"
    assert list(parse_history(history)) == [
        QueueEntry("x", "12", 0, "CANCELLED"),
        QueueEntry("x", "12", 1, "CANCELLED"),
        QueueEntry("x", "12", 2, "FAILED"),
        QueueEntry("python", "12", 2, "OUT_OF_MEMORY"),
    ]


STATES = st.sampled_from(["PENDING", "RUNNING", "COMPLETED", "NODE_FAIL", "A_LATER_STATE"])
FIELDS = st.tuples(st.just("a-1"), st.integers(1, 2**32).map(str), st.integers(0, 4 * 10**6), STATES)
ENTRIES = st.lists(FIELDS.map(lambda fields: QueueEntry(*fields)))
NOISE = st.sampled_from(["", "\n", "CLUSTER: big\n", "Maintenance on Friday | see the wiki\n"])


@given(ENTRIES, NOISE, st.text("abc (),|:[]-", max_size=20).map(str.strip))
def test_any_reply_gives_back_its_jobs_whatever_else_a_site_prints(entries, noise, reason):
    queue = "".join(f"{noise}{e.name}|{e.job_id}|{e.element}|{e.state}|{reason}||\n" for e in entries)
    assert list(parse_queue(queue)) == [entry._replace(reason=reason) for entry in entries]
    lines = [f"{e.job_id}_{e.element}{step}|{e.name}|{e.state} by 7\n" for e in entries for step in ("", ".extern")]
    assert list(parse_history(noise.join(lines))) == entries


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("slurmstepd: error: Detected 1 oom-kill event(s) in StepId=5.0.", Cause.OUT_OF_MEMORY),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=5.0.", Cause.OUT_OF_MEMORY),
        ("*** JOB 5 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***", Cause.TIME_LIMIT),
        ("*** JOB 5 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO PREEMPTION ***", Cause.PREEMPTED),
        ("*** JOB 5 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO NODE FAILURE, SEE SLURMCTLD LOG", Cause.NODE_FAILURE),
        ("*** JOB 5 ON n1 CANCELLED AT 2026-01-01T00:00:00 ***", Cause.CANCELLED),
        ("*** JOB 5 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE to SIGNAL Terminated ***", Cause.CANCELLED),
    ],
)
def test_a_purged_jobs_cause_is_read_from_the_last_start_in_its_log(tmp_path, monkeypatch, line, cause):
    monkeypatch.setenv("PATH", "")
    job = Job.new(tmp_path, 1, ArrayRequest("finetune", 5, 2, [["a"]]), Submission(1, {"name": "x"}, {}, "", {}))
    job.job_id = "5"
    job.save()
    job.log(0).write_text(f"{STARTED}\nExceeded job memory limit\n{STARTED}\n{line}\n")
    assert QueueSnapshot(tmp_path).outcome_from_slurm(job, 0).cause is cause


@given(
    sizes=st.lists(st.integers(1, 300), min_size=3, max_size=5),
    limit=st.integers(1, 120),
    cap=st.none() | st.integers(1, 200),
)
def test_waves_hold_every_element_once_in_stage_order_within_both_limits(sizes, limit, cap):
    stages = ["generate", "pretrain", "finetune", "finetune", "finetune"]
    batches = [ArrayRequest(stages[b], b, 1, [[f"{b}.{i}"] for i in range(size)]) for b, size in enumerate(sizes)]
    plan = waves(batches, limit, cap)
    assert [e for wave in plan for array in wave for e in array.batch.elements] == [
        e for b in batches for e in b.elements
    ]
    for wave in plan:
        assert len({array.batch.stage for array in wave}) == 1
        assert all(1 <= array.throttle <= len(array.batch.elements) <= limit for array in wave)
        elements = sum(len(array.batch.elements) for array in wave)
        assert sum(array.throttle for array in wave) == min(cap or elements, elements)


def test_a_dry_run_writes_nothing_and_shows_options_as_typed_and_text_as_text(tmp_path):
    (tmp_path / "site.yaml").write_text(
        "account: 0123\nsetup: [module load a]\nsbatch: {comment: $(touch x) 'q', exclusive: yes, --mail_type: END}\n"
        "train: {minutes: 1:30:00, gpus: 1, qos: high, constraint: a|b}\n"
    )
    scripts = prelowd(
        "submit", TINY, "--site", "site.yaml", "--set", "name=a\n$(b)", "--out", "a b;c", "--dry-run"
    ).stdout
    assert [path.name for path in tmp_path.iterdir()] == ["site.yaml"]
    lines = scripts.split("#!/bin/bash")[-1].splitlines()
    options = {word for line in lines if line.startswith("#SBATCH") for word in shlex.split(line[8:])}
    assert {"--account=0123", "--time=1:30:00", "--comment=$(touch x) 'q'", "--exclusive", "--mail-type=END"} < options
    assert {"--gres=gpu:1", "--qos=high", "--constraint=a|b"} < options
    assert "module load a" in lines
    assert "$(b)" not in scripts
    assert scripts.count("--gres") == 2


def test_free_options_for_other_resources_keep_the_gpus_and_grow_with_the_memory(tmp_path):
    stage = Site(train={"gpus": 2, "memory_gb": 8}, sbatch={"gres": "lscratch:10", "mem-per-cpu": "3G"}).stage(
        "finetune"
    )
    text = BatchScript(tmp_path, "name", stage, "true", tmp_path).ask_for(60, 16).text
    assert "--gres=lscratch:10,gpu:2\n" in text
    assert "--mem-per-cpu=6G\n" in text
    assert "--mem=" not in text


def test_the_warning_signal_is_ours_whatever_submitit_is_set_to(monkeypatch):
    monkeypatch.setenv("SUBMITIT_PREEMPT_SIGNAL", "USR1")
    scripts = prelowd("submit", TINY, "--site", "cpu", "--dry-run").stdout
    assert "--signal=USR2@" in scripts
    assert "USR1" not in scripts


@pytest.mark.parametrize("option", ["parsable", "quiet", "test-only"])
def test_an_option_that_would_hide_the_job_id_is_refused(tmp_path, option):
    (tmp_path / "site.yaml").write_text(f"sbatch: {{{option}: true}}")
    assert f"cannot set --{option}" in prelowd("plan", TINY, "--site", "site.yaml", expect=2).stderr


def test_a_path_that_slurm_would_expand_is_refused(tmp_path):
    assert "'%'" in prelowd("submit", TINY, "--site", "cpu", "--out", "100%j", expect=2).stderr
    assert not list(tmp_path.iterdir())


def fail(workspace, task, cause, minutes=60, memory=16):
    claim(workspace.folder(task), Allocation("gone", "1_0", minutes, memory)).end(Outcome(cause))


def test_resources_double_for_what_ran_out_up_to_the_caps_and_stay_raised(pretrained):
    workspace, site = tiny(pretrained), Site(limits=Limits(minutes=100, memory_gb=128))
    a, b, c, _ = workspace.tasks[4:]
    fail(workspace, a, Cause.OUT_OF_MEMORY)
    fail(workspace, a, Cause.NODE_FAILURE, memory=32)
    fail(workspace, b, Cause.TIME_LIMIT)
    fail(workspace, c, Cause.GPU_OUT_OF_MEMORY)
    assert [resources(status, site) for status in StudyStatus(workspace).of([a, b, c])] == [
        (60, 32),
        (100, 16),
        (60, 16),
    ]


def test_attempts_are_bounded_and_a_watch_leaves_what_needs_a_person(pretrained):
    workspace = tiny(pretrained)
    a, b, c, d = workspace.tasks[4:]
    for cause in (Cause.PREEMPTED, Cause.KILLED):
        fail(workspace, a, cause)
    for cause in (Cause.INTERRUPTED, Cause.CANCELLED, Cause.CANCELLED):
        fail(workspace, b, cause)
    fail(workspace, c, Cause.OUT_OF_MEMORY, memory=128)
    fail(workspace, d, Cause.NODE_FAILURE)

    def chosen(retries):
        return [status.task for status in choose(StudyStatus(workspace), workspace.tasks, retries).chosen]

    assert chosen(RetryPolicy()) == [a, b, c, d]
    assert chosen(RetryPolicy(Limits(attempts=2))) == [b, c, d]
    assert chosen(RetryPolicy(Limits(attempts=2), unattended=True)) == [d]
