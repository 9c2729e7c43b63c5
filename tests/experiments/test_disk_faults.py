"""A full or read-only disk. Both are real file systems, mounted where only the test's own commands see them."""

import os
import subprocess
from pathlib import Path

import pytest
from helpers import PRELOWD, TINY, cannot_run, numbers


@pytest.fixture
def privately():
    command = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else []), "bash", "-ec"]
    if subprocess.run([*command, "mount -t tmpfs none ."], capture_output=True).returncode:
        cannot_run("needs the right to mount a file system in a namespace")

    def run(script):
        shell = f'prelowd() {{ timeout 150 {" ".join(PRELOWD)} "$@"; }}\n{script}'
        done = subprocess.run([*command, shell], capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stdout + done.stderr
        assert "This is a bug" not in done.stderr
        return done

    return run


@pytest.mark.parametrize("kilobytes", [200, 330])
def test_a_disk_that_fills_is_named_and_costs_no_finished_work(privately, kilobytes, expected, tmp_path):
    done = privately(f"""
        mkdir disk; mount -t tmpfs -o size={kilobytes}k none disk
        prelowd run {TINY} --out disk/w --workers 1 --threads 1 && exit 1
        cp -a disk/w full
        mount --options-mode ignore -o remount,size=20m disk
        prelowd resume disk/w 2>/dev/null
        cp -a disk/w after
    """)
    assert "No space left on device" in done.stderr
    assert "died of signal" not in done.stderr
    assert numbers("after") == expected
    finished = [*tmp_path.glob("full/data/*/*.h5"), *tmp_path.glob("full/tasks/*/result.json")]
    assert finished
    for path in finished:
        assert (tmp_path / "after" / path.relative_to(tmp_path / "full")).stat().st_mtime_ns == path.stat().st_mtime_ns


def test_a_read_only_workspace_can_be_looked_at_and_says_why_nothing_runs(privately, finished):
    done = privately(f"""
        mount --bind -o ro {finished} {finished}
        prelowd status {finished}
        prelowd collate {finished}
        prelowd collate {finished} --out tables
        prelowd report {finished} && exit 1
        prelowd report {finished} --out report
        prelowd run {TINY} --out {finished} --set grid.seeds=5 && exit 1
        true
    """)
    assert "All done" in done.stdout
    assert "persistence" in done.stdout
    assert done.stderr.count(f"you cannot write to {finished}.") == done.stderr.count("--out") == 2
    assert done.stderr.count("Read-only file system") == 1
    assert Path("tables/summary.csv").read_text().count("\n") == 5
    assert "data:image/png" in Path("report/index.html").read_text()
