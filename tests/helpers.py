"""Driving the product as a user does, and reading what it leaves behind."""

import json
import logging
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
from click.testing import CliRunner

from prelowd_hpc.cli.main import main
from prelowd_hpc.experiments.stages.generate import generate
from prelowd_hpc.experiments.stages.mpi import MPIWorld
from prelowd_hpc.experiments.study.loading import load_study
from prelowd_hpc.experiments.study.tasks import ModelImport
from prelowd_hpc.experiments.task_state import read_state
from prelowd_hpc.experiments.workspace import Workspace
from prelowd_hpc.io.shards import ShardedDataset
from prelowd_hpc.plugins.method import built_in_configs
from prelowd_hpc.training.settings import RECIPES, Training

REPOSITORY = Path(__file__).resolve().parents[1]
DATA = REPOSITORY / "tests" / "data"
TINY = DATA / "tiny.yaml"
PRELOWD = [sys.executable, "-m", "prelowd_hpc"]
ONE = ["--workers", 1, "--threads", 1]
EVERY_STEP = ["--set", "checkpoint_seconds=1e-6"]


def cannot_run(reason):
    """Skip a test that this machine lacks something for. CI must lack nothing."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def prelowd(*arguments, expect=0, errors_allowed=False, **options):
    done = subprocess.run(
        [*PRELOWD, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=600,
        stdin=subprocess.DEVNULL,
        **options,
    )
    assert expect is None or done.returncode == expect, done.stdout + done.stderr
    assert errors_allowed or not re.search(r"Traceback|\.py:\d+: \w*Warning", done.stderr), done.stderr
    return done


def invoke(*arguments, expect=0):
    """A command in this process, for tests that need no workers."""
    result = CliRunner().invoke(main, [*map(str, arguments)])
    log = logging.getLogger("prelowd_hpc")
    log.handlers, log.propagate = [], True
    assert expect in (None, result.exit_code), result.output
    return result


def imported(*arguments):
    invoke("data", "import", *arguments, "-o", "out")
    dataset = ShardedDataset(Path("out"))
    assert not list(dataset.problems())
    return dataset.read(range(dataset.shape[0]))


def blocks_of(page, language):
    """The fenced code blocks of a page of the manual."""
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (REPOSITORY / page).read_text())


def waves(count, snapshots=7, grid=(12,), channels=1, seed=0):
    """Decaying periodic fields, (count, snapshots, channels, *grid), for tests that bring their own data."""
    rng, x = np.random.default_rng(seed), np.meshgrid(*[np.arange(n) / n for n in grid], indexing="ij")
    shape = (count, 1, channels, *[1] * len(grid))
    field = 1 + sum(rng.uniform(0.5, 1, shape) * np.sin(2 * np.pi * (axis + rng.uniform(size=shape))) for axis in x)
    return (field * 0.9 ** np.arange(snapshots).reshape(-1, 1, *[1] * len(grid))).astype(np.float32)


def gradients_of(model, inputs, targets, batch_size, compiled=False):
    """The trainer's loss for one step ahead, with `.grad` set."""
    from prelowd_hpc.training.execution import Execution
    from prelowd_hpc.training.gradients import Gradients
    from prelowd_hpc.training.losses import Objective

    execution = Execution(inputs.device, "fp32", compiled, False)
    gradients = Gradients(model, inputs.shape[2:], batch_size, execution, Objective())
    return gradients(inputs, targets[:, None], lambda loss: loss)


def papers_training(**changes):
    return Training(**RECIPES["paper"]["training"] | changes)


def trains(config):
    return built_in_configs()[config].variant.trains


def start(*arguments):
    return subprocess.Popen([*PRELOWD, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def statuses(root):
    """The tasks of `status --json`, by their readable names."""
    tasks = json.loads(prelowd("status", root, "--json", expect=None).stdout)["tasks"]
    return {task["id"].rpartition("-")[0].removeprefix("diffusion-0.004-"): task for task in tasks}


def states(root):
    return {name: task["state"] for name, task in statuses(root).items()}


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)
    return value


def tiny(root, *overrides):
    return Workspace(load_study(TINY, overrides), root)


def run_in_process(workspace, tasks=None):
    """What a pool does, without its processes."""
    from prelowd_hpc.experiments.stages.run import execute, import_model

    workspace.remember(tasks or workspace.tasks)
    for task in tasks or workspace.tasks:
        if read_state(workspace, task).usable:
            continue
        if task.stage == "generate":
            generate(task, workspace.folder(task), MPIWorld(), lambda share: True)
        elif isinstance(task, ModelImport):
            import_model(task, workspace.folder(task))
        else:
            execute(workspace, task)
    return workspace


def results(root):
    return {path.parent.name: json.loads(path.read_text()) for path in sorted(Path(root).glob("tasks/*/result.json"))}


def numbers(root):
    """All that must be equal, to the bit, between a disturbed study and an undisturbed one."""
    keys = ("errors", "steps", "final_loss", "weight_change")
    return {name: [result[key] for key in keys] for name, result in results(root).items()}


def folder_of(root, name):
    (folder,) = Path(root).glob(f"*/*-{name}-*")
    return folder


def log_of(root, name):
    return (folder_of(root, name) / "log.txt").read_text()


def completions(root):
    """How often each run wrote its result."""
    return [path.read_text().count("Wrote the result") for path in Path(root).glob("tasks/*/log.txt")]


def snapshot(root, pattern="**/*"):
    return {path: path.stat().st_mtime_ns for path in Path(root).glob(pattern) if path.is_file()}


def flip_byte(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


def flip_last_value(shard):
    with h5py.File(shard) as file:
        end = file["u"].id.get_offset() + file["u"].nbytes
    flip_byte(shard, end - 1)


class Faults:
    """The test's side of faults/sitecustomize.py."""

    def __init__(self, folder):
        self.folder = folder

    def move_to(self, folder):
        """Where another user can write."""
        self.folder = folder
        folder.mkdir()
        folder.chmod(0o777)
        os.environ["FAULTS"] = str(folder)

    def plant(self, task, position, action, name="one"):
        draft = self.folder / "draft"
        draft.write_text(json.dumps([task, position, action]))
        draft.replace(self.folder / f"{name}.fault")

    def wait(self, name="one", count=1):
        """The ids of the processes that have reached the fault."""
        wait_for(lambda: len(list(self.folder.glob(f"{name}.*.reached"))) >= count)
        return [int(path.name.split(".")[1]) for path in self.folder.glob(f"{name}.*.reached")]

    def clear(self):
        for path in self.folder.glob("*.fault"):
            path.unlink()


def site(text="", **values):
    """Write a profile, and return the options that name it."""
    Path("site.yaml").write_text(text or json.dumps(values))
    return ["--site", "site.yaml"]


def causes(root):
    return {name: task["cause"] for name, task in statuses(root).items() if task["state"] in ("failed", "blocked")}
