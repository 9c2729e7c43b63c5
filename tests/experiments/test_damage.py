"""Stored files that are cut short or have a flipped bit."""

import contextlib
import shutil

import pytest
import torch
from helpers import (
    ONE,
    TINY,
    flip_byte,
    flip_last_value,
    folder_of,
    invoke,
    log_of,
    numbers,
    prelowd,
    snapshot,
    statuses,
    tiny,
)

import prelowd_hpc as pl
from prelowd_hpc.errors import StopRequested
from prelowd_hpc.experiments.stages.run import execute


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip(path):
    if path.suffix == ".h5":
        flip_last_value(path)
    else:
        flip_byte(path, path.read_bytes().index(b'"id": "') + 8 if path.suffix == ".json" else -10)


@pytest.mark.parametrize("damage", [cut, flip])
def test_each_damaged_piece_is_named_and_resume_rebuilds_just_that(finished, expected, damage):
    workspace = tiny(finished)
    scored, trained, paused = (folder_of(finished, name) for name in ("C0-n2-s0", "C0-n2-s1", "C1-n2-s1"))
    (trained / "result.json").unlink()
    shutil.rmtree(paused)
    with contextlib.suppress(StopRequested):
        execute(workspace, workspace.tasks[-1], lambda share: share < 0.5)
    shard = folder_of(finished, "2d") / "shard-00000.h5"
    pieces = [scored / "result.json", trained / "model.safetensors", paused / "checkpoint.safetensors", shard]
    for path in pieces:
        damage(path)
    sound = (
        snapshot(finished, "data/*/*.h5") | snapshot(finished, "tasks/*/model.*") | snapshot(finished, "*/*/result.*")
    )

    assert "result.json is damaged" in invoke("collate", finished, expect=1).stderr
    assert len(pl.collate(finished)) == 2
    assert statuses(finished)["C0-n2-s0"]["cause"] == "damaged"
    said = prelowd("resume", finished, "--watch", *ONE).stderr
    assert [path.name for path in pieces[1:] if f"{path} is damaged" not in said] == []
    assert numbers(finished) == expected
    assert "Training on" not in log_of(finished, "C0-n2-s0")
    now = snapshot(finished)
    assert {path for path in sound if now[path] != sound[path]} == {pieces[0], pieces[1], shard}


def test_a_damaged_pretraining_is_named_and_made_again(pretrained, expected):
    flip(folder_of(pretrained, "pretrain-s0") / "model.safetensors")
    assert "model.safetensors is damaged" in prelowd("run", TINY, "--out", pretrained, *ONE, expect=1).stderr
    prelowd("resume", pretrained)
    assert numbers(pretrained) == expected


def test_a_damaged_request_is_named_until_it_is_repeated(finished):
    cut(next(finished.glob("requests/*.json")))
    assert "repeat that `run`" in invoke("status", finished).stderr
    invoke("run", TINY, "--out", finished)
    assert invoke("status", finished).stderr == ""


def test_no_flipped_bit_or_cut_in_a_model_file_gives_another_model(tmp_path):
    path, model = tmp_path / "model.safetensors", pl.FFNO(1, width=1, modes=1, layers=1)
    pl.save_model(model, path)
    whole = path.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :] for at in range(len(whole))]
    refused = 0
    for content in [*flipped, *(whole[:size] for size in range(0, len(whole), 7))]:
        path.write_bytes(content)
        try:
            loaded = pl.load_model(path)
        except pl.PrelowdError:
            refused += 1
        else:
            assert loaded.description == model.description
            torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert refused > len(whole)
