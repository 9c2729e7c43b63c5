"""Results that an earlier release scored on training data are left out everywhere, and stay on disk."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import flip_byte, invoke, run_in_process, snapshot, waves
from made_up import Page, rows

import prelowd_hpc as pl
from prelowd_hpc.experiments.study.leaks import Leaks
from prelowd_hpc.experiments.workspace import Workspace


@pytest.fixture
def workspace(monkeypatch):
    """C1's source holds the validation trajectory, and C0 has no source. Nothing was checked, as in format 2."""
    u = waves(6, 7, (8,))[:, :, 0]
    np.save("target", u[:3])
    np.save("source", u[[3, 4, 5, 0]])
    study = {
        "datasets": [{"source": "source.npy", "target": "target.npy", "validation": 1, "sample_sizes": 2}],
        "grid": {"configs": ["C0", "C1"], "seeds": 0},
        "model": {"width": 4, "layers": 1},
        "training": {"iterations": 2},
    }
    Path("s.yaml").write_text(json.dumps(study))
    with monkeypatch.context() as unchecked:
        unchecked.setattr(Leaks, "among", lambda self, runs: {})
        made = run_in_process(Workspace(pl.load_study("s.yaml"), "out"))
        invoke("collate", "out")
    assert rows("results", config="C1")
    return made


def test_leaked_errors_are_in_no_table_ranking_or_report_and_nothing_stored_is_touched(workspace):
    stored = snapshot("out/tasks")
    assert "All done" in invoke("status", "out").stdout
    said = invoke("collate", "out").stderr
    assert "the errors of 1 run" in said
    assert "Take the repeats out" in said
    assert "no result yet" not in said
    assert all("the results of 1 run" in Path("out/tables", name).read_text() for name in ("tables.md", "tables.tex"))
    assert {row["config"] for name in ("results", "steps") for row in rows(name)} == {"C0"}
    assert {(row["error_percent"], row["seeds"]) for row in rows("summary", config="C1")} == {("", "0")}
    assert set(pl.collate("out")["config"]) == {"C0"}

    best = invoke("best", "out")
    assert "-C0-" in best.stdout
    assert " of 1" in best.stderr
    assert "leaked" in best.stderr
    assert "Take the repeats out" in invoke("best", "out", "--only", "config=C1", expect=2).stderr

    invoke("report", "out")
    assert "the errors of 1 run" in Page("out").text
    assert str(Path.cwd()) not in Page("out").text
    assert snapshot("out/tasks") == stored


def test_a_leak_is_found_beside_a_damaged_shard_and_remembered_once_the_data_is_gone(workspace):
    shutil.rmtree("out/cache", ignore_errors=True)
    folders = [workspace.folder(task) for task in workspace.tasks if task.stage == "generate"]
    for folder in folders:
        flip_byte(next(folder.glob("*.h5")), 0)
    assert "leaked" in invoke("collate", "out").stderr
    for folder in folders:
        shutil.rmtree(folder)
    Path("source.npy").unlink()
    assert "leaked" in invoke("collate", "out").stderr
    assert not rows("results", config="C1")
