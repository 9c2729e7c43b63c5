"""`run`, `status`, `resume`, `logs` and `clean` on this machine, with real worker processes."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from helpers import (
    EVERY_STEP,
    ONE,
    TINY,
    completions,
    folder_of,
    log_of,
    numbers,
    prelowd,
    results,
    snapshot,
    start,
    states,
    statuses,
    tiny,
    wait_for,
)

import prelowd_hpc as pl
from prelowd_hpc.experiments import task_state
from prelowd_hpc.experiments.claims import Cause, Outcome, claim, read_attempts
from prelowd_hpc.experiments.local import resources
from prelowd_hpc.experiments.local.pool import Pool, ProgressListener
from prelowd_hpc.experiments.local.resources import Resources, divide_resources
from prelowd_hpc.experiments.status import StudyStatus


def test_run_does_everything_prints_the_table_and_then_has_nothing_to_do(expected):
    done = prelowd("run", TINY, "--workers", 2, "--threads", 1)
    assert "diffusion, coefficient 0.004" in done.stdout
    assert "[8/8]" in done.stderr
    assert numbers("runs/tiny") == expected
    before = snapshot("runs/tiny", "[dt]a[ts][ak]*/*/*")
    assert prelowd("run", TINY).stdout == done.stdout
    assert snapshot("runs/tiny", "[dt]a[ts][ak]*/*/*") == before != {}
    assert set(states("runs/tiny").values()) == {"done"}


def test_the_python_interface_runs_and_collates(pretrained, expected):
    pl.run(pl.load_study(TINY), pretrained, workers=1, threads=1)
    frame = pl.collate(pretrained)
    assert numbers(pretrained) == expected
    assert list(frame.columns[:7]) == ["pde", "coefficient", "config", "samples", "seed", "rollout", "error_percent"]
    assert len(frame) == 8


def test_workers_share_the_cores_without_oversubscribing(monkeypatch, tmp_path):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(resources, "available_cores", lambda: 9)
    tasks = tiny(tmp_path).tasks
    assert divide_resources(tasks) == Resources(workers=4, threads=2)
    assert divide_resources(tasks, workers=2) == Resources(2, 4)
    assert divide_resources(tasks, threads=3) == Resources(3, 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,3")
    assert divide_resources(tasks) == Resources(2, 4)


def test_resume_after_a_pilot_finishes_the_pilot_and_only_all_starts_the_rest(pretrained, expected):
    prelowd("run", TINY, "--out", pretrained, "--only", "config=C1", "--only", "seed=0", *ONE)
    before = states(pretrained)
    assert [name for name, state in before.items() if state == "todo"] == ["C0-n2-s0", "C0-n2-s1", "C1-n2-s1"]
    prelowd("resume", pretrained)
    assert states(pretrained) == before
    assert "--all" in prelowd("resume", pretrained, "--only", "config=C0", expect=2).stderr
    prelowd("resume", pretrained, "--all")
    assert numbers(pretrained) == expected


def test_other_numbers_are_refused_with_the_differences_and_replace_deletes_nothing(finished):
    before = snapshot(finished)
    changed = ["run", TINY, "--out", finished, "--set", "training.iterations=5", "--only", "config=C0", *ONE]
    refusal = prelowd(*changed, expect=2).stderr
    assert "training.iterations: 20 there, 5 now" in refusal
    assert "--replace" in refusal
    assert snapshot(finished) == before
    prelowd(*changed, "--replace")
    assert before.keys() <= snapshot(finished).keys()
    assert set(pl.collate(finished)["steps"]) == {5}
    prelowd("clean", finished, "--stale", "--yes")
    assert (len(results(finished)), len(list(finished.glob("tasks/*/model.safetensors")))) == (8, 2)


def test_ctrl_c_saves_and_leaves_no_process_and_resume_continues(pretrained, faults, expected):
    faults.plant("C1-n2-s0", "step 7", "hold")
    process = start("run", TINY, "--out", pretrained, *ONE)
    (worker,) = faults.wait()
    assert states(pretrained)["C1-n2-s0"] == "running"
    process.send_signal(signal.SIGINT)
    assert "Stopped" in process.communicate()[1]
    assert process.returncode == 130
    assert not psutil.pid_exists(worker)
    task = statuses(pretrained)["C1-n2-s0"]
    assert (task["state"], task["reason"]) == ("todo", "interrupted: saved at step 7")
    prelowd("resume", pretrained)
    assert "from step 7" in log_of(pretrained, "C1-n2-s0")
    assert numbers(pretrained) == expected


def test_a_stop_signal_does_not_kill_a_worker_that_is_still_starting(pretrained):
    class Signaller(ProgressListener):
        def advanced(self, task, share):
            if not stops:  # Slurm signals every process of the job
                stops.append(signal.SIGUSR2)
                for child in set(psutil.Process().children()) - others:
                    child.send_signal(signal.SIGUSR2)

    workspace, stops, others = tiny(pretrained), [], set(psutil.Process().children())
    pool = Pool(workspace, Resources(1, 1), Signaller(), {})
    pool.run(workspace.tasks[-1:], stops, 300)
    assert [ending.cause for ending in pool.endings.values()] == [Cause.INTERRUPTED]
    assert pool.progressed


def test_kill_9_of_the_pool_ends_its_workers_and_resume_uses_the_periodic_checkpoint(pretrained, faults, expected):
    faults.plant("C0-n2-s1", "step 7", "hang")
    process = start("run", TINY, "--out", pretrained, *ONE, *EVERY_STEP)
    worker = psutil.Process(faults.wait()[0])
    process.kill()
    process.communicate()
    with contextlib.suppress(psutil.NoSuchProcess):  # init may reap it at any moment
        wait_for(lambda: worker.status() == psutil.STATUS_ZOMBIE)
    faults.clear()
    assert statuses(pretrained)["C0-n2-s1"]["cause"] == "killed"
    prelowd("resume", pretrained)
    assert "from step 6" in log_of(pretrained, "C0-n2-s1")
    assert numbers(pretrained) == expected


def test_a_killed_worker_fails_only_its_task_and_watch_retries_it(pretrained, faults, expected):
    faults.plant("C0-n2-s0", "step 3", "hang")
    process = start("resume", pretrained, "--all", "--watch", *ONE)
    os.kill(faults.wait()[0], signal.SIGKILL)
    faults.clear()
    assert "killed: the process died of signal 9" in process.communicate()[1]
    assert process.returncode == 0
    assert [task["attempts"] for task in statuses(pretrained).values()][4:] == [2, 1, 1, 1]
    assert numbers(pretrained) == expected


def test_a_diverged_parent_blocks_only_its_children_and_watch_does_not_repeat_it():
    prelowd("run", TINY, "--set", "pretraining.learning_rate=1e30", *ONE, expect=1)
    tasks = statuses("runs/tiny")
    assert [task["state"] for task in tasks.values()] == ["done"] * 2 + ["failed"] * 2 + ["done"] * 2 + ["blocked"] * 2
    assert tasks["C1-n2-s1"]["reason"] == f"blocked by a parent: {tasks['pretrain-s1']['id']}"
    assert "2 tasks: diverged: the loss is" in prelowd("logs", "runs/tiny", "--failed").stdout
    assert "Lower training.learning_rate" in prelowd("logs", "runs/tiny", "pretrain-s1").stdout
    assert "diffusion-0.004 #  b" in prelowd("status", "runs/tiny", expect=1).stdout
    prelowd("resume", "runs/tiny", "--watch", expect=1)
    assert statuses("runs/tiny") == tasks


def test_two_runs_at_once_share_the_work_and_do_nothing_twice(expected):
    processes = [start("run", TINY, *ONE) for _ in range(2)]
    assert [process.communicate() and process.returncode for process in processes] == [0, 0]
    assert completions("runs/tiny") == [1] * 6
    assert numbers("runs/tiny") == expected


def finish_during_a_look(monkeypatch, folder):
    """Make a finished task run again, and end between the listing of its folder and the reading of its attempts."""
    result = (folder / "result.json").rename(folder / "hidden")
    held = claim(folder)

    def finish_and_read(path, names):
        if path == folder and result.exists():
            result.rename(folder / "result.json")
            held.end(Outcome(Cause.DONE))
        return read_attempts(path, names)

    monkeypatch.setattr(task_state, "read_attempts", finish_and_read)


def test_a_task_that_finishes_during_a_survey_is_done(finished, monkeypatch):
    workspace = tiny(finished)
    finish_during_a_look(monkeypatch, workspace.folder(workspace.tasks[-1]))
    assert {status.state for status in StudyStatus(workspace).statuses.values()} == {"done"}


def test_a_parent_that_another_process_finishes_during_a_look_blocks_nothing(pretrained, monkeypatch):
    workspace = tiny(pretrained)
    child, pool = workspace.tasks[-1], Pool(workspace, Resources(1, 1), ProgressListener(), {})
    finish_during_a_look(monkeypatch, folder_of(pretrained, "pretrain-s1"))
    pool.run([child], [], 0)
    assert pool.endings == {child.id: Outcome(Cause.DONE)}


def test_clean_shows_first_keeps_results_and_purged_data_returns_only_when_needed(finished, expected):
    before = snapshot(finished)
    assert "Nothing was deleted" in prelowd("clean", finished).stdout
    assert "--yes" in prelowd("clean", finished, "--data", expect=2).stderr
    assert snapshot(finished) == before
    prelowd("clean", finished, "--data", "--weights", "--yes")
    assert [path.parent.name.split("-")[2] for path in finished.glob("tasks/*/model.safetensors")] == ["pretrain"] * 2
    prelowd("run", TINY, "--out", finished)
    assert not list(finished.glob("data/*/*.h5"))
    assert numbers(finished) == expected
    assert (
        "kept no weights" in prelowd("run", TINY, "--out", finished, "--set", "evaluation.rollout=6", expect=2).stderr
    )
    prelowd("run", TINY, "--out", finished, "--set", "grid.configs=C0,C1,C2", *ONE)
    assert {path.parent.name.split("-")[2] for path in finished.glob("data/*/*.h5")} == {"2d"}
    assert len(results(finished)) == 8


def test_studies_share_data_and_pretrainings_through_a_store(pretrained, tmp_path, expected):
    before = snapshot(pretrained)
    prelowd("run", TINY, "--set", f"store={pretrained}", "--set", "keep_weights=false", "--out", "second", *ONE)
    assert snapshot(pretrained) == before
    assert not list(tmp_path.glob("second/data/*")) + list(tmp_path.glob("second/tasks/*/*.safetensors"))
    assert numbers("second") == {name: values for name, values in expected.items() if "pretrain" not in name}
    prelowd("clean", "second", "--data", "--stale", "--yes")
    assert snapshot(pretrained) == before


def test_plan_estimates_from_finished_tasks_and_warns_of_a_pack_that_cannot_fit(finished, tmp_path):
    (tmp_path / "site.yaml").write_text("pack: 5000\ntrain: {minutes: 1}")
    more = ["--set", f"grid.seeds={list(range(3000))}", "--site", "site.yaml", "--json"]
    plan = json.loads(prelowd("plan", TINY, "--out", finished, *more).stdout)
    seconds = [result["wall_seconds"] for result in results(finished).values() if result["config"]]
    assert plan["hours"]["finetune"] == pytest.approx(5996 * sum(seconds) / 4 / 3600)
    assert any("lower pack" in warning for warning in plan["warnings"])


@pytest.mark.parametrize(
    "command",
    [
        "--help",
        "plan paper",
        "status DIR",
        "logs DIR",
        "resume DIR",
        "cancel DIR",
        "collate DIR",
        "report DIR",
        "best DIR",
        "submit quick --site cpu --dry-run",
    ],
)
def test_login_node_commands_import_neither_torch_nor_mpi(finished, command):
    arguments = command.replace("DIR", str(finished)).split()
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "prelowd_hpc", *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "click" in imported
    assert not imported & {"torch", "mpi4py", "h5py"}


def test_a_folder_that_is_no_workspace_gets_the_likely_one(finished, tmp_path):
    shutil.move(finished, tmp_path / "runs" / "tiny")
    assert "Did you mean runs/tiny?" in prelowd("status", "tiny", expect=2).stderr
    assert "Traceback" in prelowd("status", "tiny", "--debug", expect=1, errors_allowed=True).stderr
