"""Every command that writes or deletes, with a stranger's files in the way; and outputs that cannot be finished."""

import resource
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import invoke, prelowd, start, wait_for, waves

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
