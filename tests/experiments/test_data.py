import hashlib
import json
import os
import signal
import tracemalloc

import h5py
import numpy as np
import pytest
from helpers import TINY, flip_last_value, folder_of, prelowd, snapshot, start, tiny, wait_for

from prelowd_hpc.errors import DamagedError
from prelowd_hpc.experiments.stages.generate import generate, trajectory
from prelowd_hpc.experiments.stages.mpi import MPIWorld
from prelowd_hpc.io.shards import ShardedDataset


def shard_digests(root):
    paths = root.glob("data/*/shard-*.h5")
    return {path.relative_to(root): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


def test_shards_have_the_documented_layout_and_checksums(finished):
    folder, task = folder_of(finished, "2d"), tiny(finished).tasks[1]
    manifest = json.loads((folder / "manifest.json").read_text())
    arrays = []
    for entry in manifest["shards"]:
        assert hashlib.sha256((folder / entry["file"]).read_bytes()).hexdigest() == entry["sha256"]
        with h5py.File(folder / entry["file"]) as file:
            arrays.append(file["u"][:])
    u = np.concatenate(arrays)
    assert (u.shape, u.dtype, manifest["format_version"]) == ((24, 7, 1, 12, 12), np.float32, 1)
    np.testing.assert_array_equal(u[17], trajectory(task, 17))
    np.testing.assert_array_equal(ShardedDataset(folder).read([23, 0, 4, 3]), u[[23, 0, 4, 3]])


@pytest.mark.parametrize("ranks", [2, 3])
def test_any_number_of_ranks_writes_the_same_bytes(finished, tmp_path, ranks):
    prelowd("generate", TINY, "--ranks", ranks, "--out", "ranks")
    assert json.loads((folder_of("ranks", "2d") / "manifest.json").read_text())["ranks"] == ranks
    assert shard_digests(tmp_path / "ranks") == shard_digests(finished) != {}


def test_one_rank_needs_no_mpi_library_and_two_say_that_they_do(monkeypatch):
    monkeypatch.setenv("MPI4PY_LIBMPI", "/nowhere/libmpi.so")
    prelowd("generate", TINY)
    assert "pip install 'mpich<5'" in prelowd("generate", TINY, "--ranks", 2, "--out", "two", expect=2).stderr


def test_a_failing_rank_ends_all_ranks_and_leaves_its_reason(finished):
    folder = folder_of(finished, "2d")
    (folder / "shard-00001.h5").unlink()
    (folder / "manifest.json").unlink()
    (folder / "shard-00001.h5").mkdir()
    assert prelowd("generate", TINY, "--ranks", 2, "--out", finished, expect=None, errors_allowed=True).returncode
    assert "rank 1: " in (folder / "attempt-001.json").read_text()


def test_a_killed_generation_keeps_its_finished_shards(tmp_path):
    command = ["generate", TINY, "--only", "config=C0", "--out"]
    workspace = tiny(tmp_path / "killed")
    folder = workspace.folder(workspace.tasks[1])
    folder.mkdir(parents=True)
    os.mkfifo(folder / "shard-00003.h5")  # opening it blocks, so the generation cannot outrun the kill
    process = start(*command, "killed")
    wait_for((folder / "shard-00002.h5").exists)
    os.kill(process.pid, signal.SIGKILL)
    process.communicate()
    (folder / "shard-00003.h5").unlink()
    kept = snapshot(folder, "shard-*.h5")
    assert len(kept) == 3
    prelowd(*command, "killed")
    prelowd(*command, "whole")
    assert kept.items() <= snapshot(tmp_path).items()
    assert shard_digests(tmp_path / "killed") == shard_digests(tmp_path / "whole")


def test_memory_does_not_grow_with_the_sample_count(tmp_path):
    peaks = []
    for samples in (24, 24, 800, 800):
        task = tiny(tmp_path, f"data.samples={samples}", "target.resolution=64").tasks[1]
        tracemalloc.start()
        generate(task, tmp_path / str(len(peaks)), MPIWorld(), lambda share: True)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # The data grows by 89 MB, and a shard by 11 MB. Python may resize a table of its own in one of two runs, not both.
    assert min(peaks[2:]) < peaks[1] + 2e6


def test_a_flipped_bit_is_caught_when_read_and_only_that_shard_is_made_again(finished):
    folder, before = folder_of(finished, "2d"), shard_digests(finished)
    flip_last_value(folder / "shard-00002.h5")
    with pytest.raises(DamagedError, match=r"shard-00002.h5 is damaged: trajectory 8"):
        ShardedDataset(folder).read(range(24))
    others = snapshot(folder, "shard-*.h5")
    prelowd("generate", TINY, "--out", finished)
    assert shard_digests(finished) == before
    assert others.items() < snapshot(folder).items()


def test_verify_names_damaged_and_missing_shards(finished):
    assert prelowd("data", "verify", finished).stdout.count(": ok") == 2
    folder = folder_of(finished, "1d")
    os.truncate(folder / "shard-00001.h5", 1000)
    (folder / "shard-00005.h5").unlink()
    report = prelowd("data", "verify", folder, expect=1).stdout
    assert "shard-00001.h5: damaged" in report
    assert "shard-00005.h5: missing" in report
