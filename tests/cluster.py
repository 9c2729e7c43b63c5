"""A test's handle on a real Slurm cluster of its own, started by slurm/local-slurm."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from helpers import PRELOWD, REPOSITORY, cannot_run, wait_for

SCRIPT = REPOSITORY / "slurm" / "local-slurm"
USER = "daemon"


def require(accounting):
    tools = ["slurmctld", "slurmd", "munged", "sbatch"] + (["slurmdbd", "mariadbd"] if accounting else [])
    missing = [tool for tool in tools if not shutil.which(tool, path=os.environ["PATH"] + ":/usr/sbin")]
    if missing or os.geteuid():
        cannot_run(f"a test cluster needs {', '.join(missing) or 'root'}; see docs/contributing.md")


class Cluster:
    def __init__(self, monkeypatch):
        self.monkeypatch, self.folder = monkeypatch, None

    def start(self, *options, **settings):
        require("--accounting" in options)
        self.folder = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))  # socket paths must be short
        lines = [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
        subprocess.run([SCRIPT, "up", self.folder, *map(str, options), *lines], check=True)
        self.monkeypatch.setenv("SLURM_CONF", str(self.folder / "etc" / "slurm.conf"))

    def start_strict(self, **settings):
        """Three nodes of one core, and an ordinary user with limits, in whose home the test then is."""
        ours = [REPOSITORY / name for name in ("prelowd_hpc", "jobs", "slurm", "tests")]  # the checkout may be closed
        seen = [word for path in (sys.base_prefix, sys.prefix, *ours) for word in ("--reveal", path)]
        self.start("--nodes", 3, "--cpus", 1, "--user", USER, 2, 5, *seen, **settings)
        (home := self.folder / "home").mkdir()
        shutil.chown(home, USER)
        self.monkeypatch.chdir(home)
        self.monkeypatch.delenv("XDG_CACHE_HOME")

    def prelowd(self, *arguments):
        """As that user."""
        return self.call(SCRIPT, "as", self.folder, USER, *PRELOWD, *arguments)

    def revive(self, daemon):
        self.call(SCRIPT, "revive", self.folder, daemon)

    def stop(self):
        if self.folder:
            subprocess.run([SCRIPT, "down", self.folder], check=True)
            shutil.rmtree(self.folder)

    def call(self, *command):
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def queue(self, *options):
        return self.call("squeue", "--noheader", "--array", "--format=%i", *options).split()

    def drain(self):
        wait_for(lambda: not self.queue(), seconds=500)

    def pid(self, daemon):
        return int((self.folder / "run" / f"{daemon}.pid").read_text())

    def wrap(self, tool, script):
        """Put a shell script in front of one of Slurm's commands, which it can call as $real."""
        path = self.folder / "wrappers" / tool
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/bash\nreal={shutil.which(tool)}\n{script}\n")
        path.chmod(0o755)
        self.monkeypatch.setenv("PATH", str(path.parent), prepend=os.pathsep)
        return path
