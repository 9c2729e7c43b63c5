"""Lets a test catch a real worker at a known point. Python imports this file when its folder is on PYTHONPATH.

A fault is a file `*.fault` in $FAULTS, with a pattern for the task, a position such as `step 7`, and an action. The
worker marks its arrival with `<fault>.<pid>.reached`.
"""

import json
import os
import re
import sys
import time
from pathlib import Path


def act(path, action, keep_going):
    path.with_suffix(f".{os.getpid()}.reached").touch()
    if action == "raise":
        raise ValueError("a planted bug")
    if action == "gpu memory":
        raise RuntimeError("CUDA error: out of memory")
    if action == "allocate":
        ballast = b"x" * 900_000_000
        time.sleep(6)
        del ballast
    deadline = time.monotonic() + 300
    while action in ("hold", "hang") and path.exists() and time.monotonic() < deadline:
        if action == "hold" and not keep_going():
            break
        time.sleep(0.1)


def install():
    sys.path.insert(0, os.getcwd())  # as `python -m` is about to
    from prelowd_hpc.training.checkpoints import CheckpointPolicy

    original = CheckpointPolicy.between_steps

    def between_steps(self, share, save, position):
        task = os.readlink("/proc/self/fd/1")
        for path in Path(os.environ["FAULTS"]).glob("*.fault"):
            try:
                pattern, at, action = json.loads(path.read_text())
            except FileNotFoundError:
                continue
            if at == position and re.search(pattern, task):
                act(path, action, lambda: self._keep_going(share))
        original(self, share, save, position)

    CheckpointPolicy.between_steps = between_steps


if {"prelowd_hpc.experiments.local.worker", "prelowd_hpc.experiments.slurm.element"} & {
    *sys.orig_argv
} or "RANK" in os.environ:
    install()
    if os.environ.get("PRETEND_THE_GPU_WORKS") and "prelowd_hpc.experiments.local.worker" in sys.orig_argv:
        from prelowd_hpc.hardware import devices

        devices.why_gpu_is_unusable = lambda: None
    if os.environ.get("ALWAYS_WORTH_COMPILING"):
        from prelowd_hpc.training import execution

        execution._FLOPS_WORTH_COMPILING = 0
        execution.form_for = lambda *_, **__: "plain"  # `auto` leaves the kernels' form eager
