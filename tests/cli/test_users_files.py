"""Every command that writes or deletes, with a stranger's files in the way; and outputs that cannot be finished."""

import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY, folder_of, invoke, prelowd, run_in_process, start, tiny, wait_for, waves
from made_up import entry, made_up

import prelowd_hpc as pl


def contents(folder="."):
    """Of all files but the user's cache."""
    paths = [path for path in Path(folder).rglob("*") if path.is_file() and path.parts[0] != "cache"]
    return {path: path.read_bytes() for path in paths}


@pytest.fixture
def given():
    pl.save_model(pl.FFNO(dims=2, width=4, modes=3, layers=1), "model.safetensors")
    np.save("u.npy", waves(2, grid=(12, 12)))
    return ["model.safetensors", "u.npy", "--axes", "ntcxy"]


@pytest.fixture
def collected():
    """A workspace in out/ with results, and no training."""
    return made_up(lambda run, eval_spec, length: entry([2] * length), "grid.sample_sizes=[2, 4]").root


def plant(folder, *names):
    for name in names:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(f"my own {name}")
    return {Path(folder, name): f"my own {name}".encode() for name in names}


MODEL = "model.safetensors u.npy --axes ntcxy"
BYSTANDERS = ("loss-from-my-thesis.pdf", "errors-experiment.png", "comparison.md", "tuned.csv", "notes.txt")


@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("collate out", "out/tables/summary.csv"),
        ("collate out --out mine", "mine/steps.csv"),
        ("report out", "out/report/index.html"),
        ("report out --out mine", "mine/cost.pdf"),
        ("report out --out mine --compare-paper", "mine/comparison.md"),
        (
            "fit u.npy --axes ntcxy --method ffno --set iterations=1 --set width=4 -o mine/a.safetensors",
            "mine/a.safetensors",
        ),
        (f"predict {MODEL} --steps 2 -o mine/a.npy", "mine/a.npy"),
        (f"predict {MODEL} --steps 2 -o mine/a.nc", "mine/a.nc"),
        (f"predict {MODEL} --steps 2 -o a.h5 --picture mine/a.gif", "mine/a.gif"),
        (f"score {MODEL} -o mine/a.csv", "mine/a.csv"),
        pytest.param("export model.safetensors --grid 8 -o mine/a.pt2", "mine/a.pt2", marks=pytest.mark.slow),
    ],
)
def test_a_command_replaces_its_own_output_and_no_one_elses(given, collected, command, output):
    words, output = command.split(), Path(output)
    theirs = plant(output.parent, output.name, *BYSTANDERS)
    before = contents()
    refusal = invoke(*words, expect=2).stderr
    assert output.name in refusal
    assert "--overwrite" in refusal
    assert contents() == before

    invoke(*words, "--overwrite")
    assert output.read_bytes() != theirs.pop(output)
    invoke(*words)
    assert theirs.items() <= contents().items()
    assert not list(output.parent.glob(".*"))

    output.write_bytes(output.read_bytes() + b"edited")
    before = contents()
    invoke(*words, expect=2)
    assert contents() == before


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("init starter mine/study.yaml", "study.yaml"),
        ("data import u.npy --axes ntcxy -o mine", "notes.txt"),
        ("data verify mine", "manifest.json"),
        (f"run {TINY} --out mine", "site.yaml"),
        (f"generate {TINY} --out mine --replace", "study.yaml"),
        (f"submit {TINY} --out mine --site mine/site.yaml", "site.yaml"),
    ],
)
def test_the_other_commands_leave_a_strangers_folder_as_it_is(given, command, name):
    plant("mine", name)
    before = contents()
    refusal = invoke(*command.split(), expect=1 if "verify" in command else 2).stderr
    assert any(words in refusal for words in ("exists already", "would replace", "damaged"))
    assert contents() == before


def test_the_folder_of_a_hand_written_study_is_not_taken_for_its_workspace():
    shutil.copy(TINY, "study.yaml")
    for command in (["run", "study.yaml", "--out", "."], ["resume", ".", "--all"]):
        assert "not a workspace" in invoke(*command, expect=2).stderr
    with pytest.raises(pl.PrelowdError, match="not a workspace"):
        pl.run(pl.load_study("study.yaml"), ".")
    assert contents() == {Path("study.yaml"): TINY.read_bytes()}


def test_an_edited_table_outlives_run_and_pythons_collate(finished):
    pl.collate(finished)
    (table := finished / "tables" / "tables.tex").write_text("edited")
    assert "in the way" in invoke("run", TINY, "--out", finished).stderr
    assert len(pl.collate(finished)) == 8
    assert table.read_text() == "edited"
    pl.collate(finished, overwrite=True)
    assert "tabular" in table.read_text()


def test_a_report_removes_its_own_outdated_files_but_not_a_picture_of_predict(given, collected):
    invoke("predict", *given, "--steps", 1, "-o", "a.npy", "--picture", "mine/rollout-mine.png")
    invoke("report", "out", "--out", "mine", "--compare-paper")
    invoke("report", "out", "--out", "mine")
    assert Path("mine/rollout-mine.png").exists()
    assert not list(Path("mine").glob("comparison.*"))


def test_a_workspace_that_has_moved_or_kept_no_record_needs_no_flag_and_loses_nothing(collected):
    for command in ("collate", "report"):
        invoke(command, "out")
    moved = collected.rename("moved")
    for command in ("collate", "report"):
        invoke(command, moved)
    assert not (moved / "earlier").exists()

    shutil.rmtree(moved / "written")  # as formats 1 and 2 leave it
    (moved / "tables" / "tables.tex").write_text("edited")
    theirs = plant(moved / "report", *BYSTANDERS)
    for command in ("collate", "report"):
        invoke(command, moved)
    assert theirs.items() <= contents().items()
    assert [path.read_text() for path in moved.glob("earlier/*/tables.tex")] == ["edited"]


def test_save_model_replaces_only_what_it_saved():
    theirs, model = plant(".", "m.safetensors"), pl.FFNO(width=4, modes=3)
    with pytest.raises(pl.PrelowdError, match="overwrite=True"):
        pl.save_model(model, "m.safetensors")
    assert contents() == theirs
    pl.save_model(model, "m.safetensors", overwrite=True)
    pl.save_model(pl.FFNO(width=6, modes=3), "m.safetensors")
    assert pl.load_model("m.safetensors").options["width"] == 6


def own_study(*overrides):
    np.save("fields.npy", waves(12, grid=(12, 12)))
    target = "datasets={target: {path: fields.npy, axes: ntcxy}}"
    return run_in_process(tiny("w", target, "grid={configs: C0, seeds: 0}", *overrides))


@pytest.mark.parametrize("fate", ["gone", "changed", "garbled"])
def test_clean_keeps_the_last_copy_of_imported_data(fate):
    root = own_study().root
    shards = contents(root / "data")
    Path("fields.npy").unlink()
    if fate == "changed":
        np.save("fields.npy", waves(12, grid=(12, 12), seed=1))
    elif fate == "garbled":
        Path("fields.npy").write_text("no array")
    assert "They are kept" in invoke("clean", root, "--data", "--stale", "--yes").stdout
    assert contents(root / "data") == shards
    invoke("clean", root, "--data", "--yes", "--overwrite")
    assert not list(root.glob("data/*/*.h5"))


def test_clean_deletes_a_copy_of_unchanged_files_but_no_model_that_has_lost_its_data():
    root = own_study().root
    invoke("clean", root, "--data", "--yes")
    assert not list(root.glob("data/*/*.h5"))
    Path("fields.npy").unlink()
    invoke("clean", root, "--weights", "--yes")
    assert len(list(root.glob("tasks/*/model.safetensors"))) == 1


def test_clean_keeps_imports_of_an_earlier_study_and_what_the_user_put_in_the_workspace(given):
    root = own_study().root
    invoke("data", "import", "u.npy", "--axes", "ntcxy", "-o", root / "data" / "mine")
    plant(root, "tasks/mine/model.safetensors", "tasks/saved-model-0123456789ab/model.safetensors")
    plant(folder_of(root, "C0"), "shard-mine.h5", ".notes.tmp", "thesis.damaged")
    tiny("w").remember([])
    before = contents(root)
    invoke("clean", root, "--data", "--weights", "--stale", "--yes")
    assert before.keys() - contents(root).keys() == {folder_of(root, "C0") / "model.safetensors"}


def test_an_input_is_not_replaced_even_on_request_or_through_a_link(given):
    Path("link.npy").symlink_to("u.npy")
    before = contents()
    for name in ("u.npy", "link.npy"):
        assert "an input" in invoke("predict", *given, "--steps", 1, "-o", name, "--overwrite", expect=2).stderr
    assert contents() == before


def test_a_link_is_the_users_and_what_it_points_to_is_never_replaced(given):
    invoke("predict", *given, "--steps", 1, "-o", "first.npy")
    Path("latest.npy").symlink_to("first.npy")
    invoke("predict", *given, "--steps", 2, "-o", "latest.npy", expect=2)
    invoke("predict", *given, "--steps", 2, "-o", "latest.npy", "--overwrite")
    assert [np.load(name).shape[1] for name in ("first.npy", "latest.npy")] == [2, 3]


def test_a_command_can_be_repeated_without_a_cache(given, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("u.npy").resolve()))
    for steps in (1, 2):
        invoke("predict", *given, "--steps", steps, "-o", "out.npy")


@pytest.mark.parametrize("steps", [10**13, 10**30])
def test_a_prediction_that_cannot_fit_is_refused_before_it_starts(given, steps):
    before = contents()
    assert "GB free" in invoke("predict", *given, "--steps", steps, "-o", "out.nc", expect=2).stderr
    assert contents() == before


@pytest.mark.parametrize(
    ("name", "limit", "words"),
    [("a.nc", 1000, "ulimit -f"), ("a.nc", 5000, "File too large"), ("a.h5", 5000, "File too large")],
)
def test_a_limit_on_file_size_is_named_and_leaves_nothing(given, name, limit, words):
    """The values take 4,608 bytes, so under the higher limit it is the writing that fails."""
    before = contents()

    def lower_limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    done = prelowd("predict", *given, "--steps", 3, "-o", name, expect=None, preexec_fn=lower_limit)
    assert done.returncode in (1, 2)
    assert words in done.stderr
    assert contents() == before


def test_sigterm_leaves_no_temporary_file(given):
    before, process = contents(), start("predict", *given, "--steps", 200_000, "-o", "out.nc")
    wait_for(lambda: any(path.stat().st_size > 50_000 for path in Path().glob(".out.nc.*")))
    process.terminate()
    assert process.communicate(timeout=120)[1].count("Traceback") == 0
    assert process.returncode == 128 + signal.SIGTERM
    assert contents() == before


def test_a_model_maps_an_empty_batch_to_an_empty_batch_with_zero_gradients():
    model = pl.FFNO(dims=2, width=4, modes=3, layers=1, scale="rms")
    found = model(torch.empty(0, 1, 8, 8))
    assert found.shape == (0, 1, 8, 8)
    found.sum().backward()
    assert not any(weight.grad.any() for weight in model.parameters())
