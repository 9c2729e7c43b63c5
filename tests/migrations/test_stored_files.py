"""Data files that format 2 read without their coordinates, from data/format-2-files.tar.xz.

Release 0.1.0 imported `warm` with an offset of 300, and ran `study.yaml` into `run/`. It took `slow` for having its
source's time step, and `walls` for periodic. `weather` is (lat, lon) with a descending latitude, and has no source.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import yaml
from helpers import DATA, invoke, run_in_process, snapshot

import prelowd_hpc as pl
from prelowd_hpc.experiments.task_state import read_state
from prelowd_hpc.experiments.workspace import Workspace
from prelowd_hpc.io.shards import ShardedDataset


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    shutil.unpack_archive(DATA / "format-2-files.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path / "format-2-files")


def unfinished(workspace):
    runs = [run for run in workspace.runs if not read_state(workspace, run).finished]
    return {(run.labels["dataset"], run.config.name) for run in runs}


def test_only_the_runs_that_were_wrong_are_made_again():
    assert not unfinished(Workspace.open("run"))
    workspace = Workspace.of(pl.load_study("study.yaml"), "run")
    assert unfinished(workspace) == {("slow", "R0"), ("walls", "C0")}
    workspace.remember([])
    assert unfinished(Workspace.of(pl.load_study("study.yaml"), "run")) == {("slow", "R0"), ("walls", "C0")}
    assert "Do not trust" not in invoke("collate", "run").stderr


def test_until_then_the_tables_say_which_errors_were_wrong():
    before = snapshot("run/tasks")
    for said in (invoke("collate", "run").stderr, Path("run/tables/tables.md").read_text()):
        doubted = [name for name in ("right", "slow", "walls", "weather", "warm") if f"the errors on {name}:" in said]
        assert doubted == ["slow", "walls"]
        assert "reflecting walls" in said
    assert snapshot("run/tasks") == before


def test_lost_shards_of_a_stored_study_are_imported_again_as_they_were():
    workspace = Workspace.open("run")
    tasks = [task for task in workspace.tasks if task.stage == "generate"]
    before = [ShardedDataset(workspace.folder(task)).read(range(task.samples)) for task in tasks]
    shutil.rmtree("run/data")
    run_in_process(workspace, tasks)
    for task, values in zip(tasks, before, strict=True):
        np.testing.assert_array_equal(ShardedDataset(workspace.folder(task)).read(range(task.samples)), values)


def test_an_imported_folder_gets_its_offset_back():
    stored = ShardedDataset(Path("warm")).read(range(3))[:, :, 0]
    np.testing.assert_array_equal(pl.read("warm")["u"], stored.astype(float) + 300)


def test_work_that_format_1_began_without_a_files_vectors_keeps_its_ids():
    u = xr.load_dataset("right.nc")["u"]
    xr.Dataset({"hu": u, "hv": -u}, attrs={"vectors": "hu hv"}).to_netcdf("flow.nc")

    def study(root, **words):
        dataset = {"target": "flow.nc", "validation": 1, "sample_sizes": 1} | words
        settings = {
            "datasets": [dataset],
            "model": {"scale": "channels", "share_axes": True},
            "grid": {"configs": "C0"},
        }
        return Workspace.of(pl.load_study(settings), root)

    (plain := study("first", vectors=[])).remember([])
    stored = yaml.safe_load(Path("first/study.yaml").read_text()) | {"format_version": 1}
    files = {key: stored["datasets"][0]["target"][key] for key in ("path", "content")}
    stored["datasets"] = [{"target": files, "validation": 1, "sample_sizes": 1}]
    Path("first/study.yaml").write_text(yaml.safe_dump(stored))
    study("first").remember([])
    assert study("first").runs[0].id == plain.runs[0].id != study("other").runs[0].id
