"""With many results, commands visit only what has changed, and give what a fresh look would."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import flip_byte, invoke, prelowd, snapshot
from made_up import entry, made_up, rows

from prelowd_hpc.io.records import read_record, write_record

COUNTING = """
import atexit, sys
from prelowd_hpc.cli.main import main
visits = []
def hear(event, given):
    if event in ("open", "os.listdir") and "/tasks/" in str(given[0]):
        visits.append(given[0])
sys.addaudithook(hear)
atexit.register(lambda: print(len(visits)))
main()
"""


@pytest.fixture
def large():
    return made_up(
        lambda run, eval_spec, n: entry([1 + run.seed / 100] * n), f"grid.seeds={[*range(520)]}", "grid.configs=C0"
    )


def visits(*command):
    done = subprocess.run([sys.executable, "-c", COUNTING, *command], capture_output=True, text=True, check=True)
    return int(done.stdout.split()[-1])


def done():
    return json.loads(invoke("status", "out", "--json", expect=None).stdout)["counts"]["done"]


def tables():
    return {path.name: path.read_bytes() for path in Path("out/tables").iterdir()}


def test_status_visits_few_of_the_runs_that_it_has_seen_finished(large):
    assert visits("status", "out") >= 2 * 520
    assert visits("status", "out") <= 16
    fresh = shutil.copytree("out", "fresh", ignore=shutil.ignore_patterns("cache"))
    listed, looked = (invoke("status", root, "--json").stdout for root in ("out", fresh))
    assert listed == looked.replace("/fresh/", "/out/")


def test_status_notices_a_deleted_folder_a_purge_and_whatever_collate_has_found(large):
    assert done() == 521
    shutil.rmtree(large.folder(large.runs[0]))
    assert done() == 519  # and the data, which nothing needed, is wanted again
    prelowd("collate", "out")
    flip_byte(large.folder(large.runs[1]) / "result.json", 40)
    assert "is damaged" in prelowd("collate", "out", expect=1).stderr
    assert done() == 518
    for path in Path("out").glob("tasks/*/result.json"):
        path.unlink()
    assert done() == 0


def test_collate_reads_only_changed_results_and_writes_what_it_would_from_scratch(large):
    prelowd("collate", "out")
    before = snapshot("out/tables")
    assert visits("collate", "out") == 0
    assert snapshot("out/tables") == before
    path = large.folder(large.runs[7]) / "result.json"
    write_record(path, read_record(path) | {"errors": {"1": entry([33]), "2": entry([33, 1 / 3])}})
    shutil.rmtree(large.folder(large.runs[300]))
    assert visits("collate", "out") == 2
    assert [row["value"] for row in rows("steps", seed=7, metric="nrmse", step=1)] == ["0.33"]
    warm = tables()
    Path("out/tables/steps.csv").write_text("edited")
    Path("out/tables/summary.csv").unlink()
    flip_byte(Path("out/cache/digests.memo"), -20)
    prelowd("collate", "out", "--overwrite")
    assert tables() == warm
    shutil.rmtree("out/cache")
    prelowd("collate", "out")
    assert tables() == warm


def test_report_draws_again_only_the_figures_of_changed_results():
    workspace = made_up(lambda run, eval_spec, length: entry([2] * length), "grid.sample_sizes=[2, 4]")

    def drawn(*options):
        before = snapshot("out/report", "*.png")
        invoke("report", "out", *options)
        return {path.stem for path, time in snapshot("out/report", "*.png").items() if before.get(path) != time}

    everything = drawn()
    assert everything == {"errors-diffusion", "rollout", "cost"}
    assert drawn() == set()
    shutil.rmtree(workspace.folder(next(run for run in workspace.runs if run.samples == 2)))
    assert drawn() == {"errors-diffusion"}  # the others show four samples
    assert drawn("--style", "grayscale") == everything
