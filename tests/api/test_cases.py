"""From files as people have them to a 2D forecast, by the two commands and in Python. The answers are exact."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from exact_cases import cases, runs, write_case
from helpers import invoke

import prelowd_hpc as pl


@pytest.fixture(scope="module")
def fitted():
    """Models by how they were made and by the content of their file, since several cases have the same lines."""
    return {}


def assert_reproduces(forecast, truth):
    assert list(forecast) == list(truth)
    for name, field in truth.items():
        assert forecast[name].dims == field.dims
        assert np.abs(forecast[name].values - field.values).max() < 1e-3 * field.values.std()
    for name, coordinate in truth.coords.items():
        np.testing.assert_allclose(forecast[name], coordinate, rtol=1e-12)
        assert forecast[name].units == coordinate.units


@pytest.mark.parametrize("name", cases())
def test_the_two_commands_reproduce_the_truth(name, fitted, tmp_path):
    lines, truth = write_case(name, tmp_path)
    if (key := ("fit", hashlib.sha256(lines.read_bytes()).digest())) not in fitted:
        invoke("fit", lines, "-o", "model.safetensors")
        fitted[key] = tmp_path / "model.safetensors"
    errors = invoke("predict", fitted[key], truth, "--steps", 20, "-o", "forecast.nc").stdout
    assert_reproduces(xr.load_dataset("forecast.nc"), xr.load_dataset(truth))
    assert float(errors.splitlines()[-1].split()[1]) < 0.1


@pytest.mark.parametrize("name", cases())
def test_python_reproduces_the_truth_from_one_snapshot(name, fitted, tmp_path):
    lines, path = write_case(name, tmp_path)
    if (key := ("discover", hashlib.sha256(lines.read_bytes()).digest())) not in fitted:
        fitted[key] = pl.discover(pl.read(lines))
    truth = xr.load_dataset(path)
    assert_reproduces(pl.rollout(fitted[key], truth.isel(time=0), steps=20, dt=float(truth.time[1])), truth)
    assert pl.evaluate(fitted[key], path)["error"].max() < 1e-3


def test_fit_says_what_it_read_and_decided_and_scores_beside_persistence(tmp_path):
    lines, _ = write_case("one-run-in-matlab", tmp_path)
    printed = invoke("fit", lines, "-o", "model.safetensors").stdout
    assert "1 trajectory of 101 snapshots, 0.01 apart" in printed
    assert "x is periodic: decided from the data" in printed
    u = pl.read(lines)["u"].transpose("time", "x").values[-21:]
    persistence = np.mean(np.linalg.norm(u[1:] - u[0], axis=1) / np.linalg.norm(u[1:], axis=1))
    assert f"(persistence {100 * persistence:.3g}%), on the last 20 of 101 snapshots" in printed
    assert "None is left" in invoke("score", "model.safetensors", lines, expect=2).stderr
    assert pl.evaluate("model.safetensors", lines, snapshots="80:")["persistence"].mean() == pytest.approx(persistence)


def test_fit_trains_on_2d_data_alone_and_fine_tunes_what_it_wrote():
    np.save("u.npy", runs(2).values)
    reading = ["u.npy", "--spacing", "1/32", "--dt", 0.05, "--set", "iterations=2"]
    invoke(
        "fit", *reading, "--method", "ffno", "--set", "width=4", "--set", "learning_rate=1e-3", "-o", "a.safetensors"
    )
    invoke("fit", *reading, "--from", "a.safetensors", "--validation", 1, "-o", "b.safetensors")
    model = pl.load_model("b.safetensors")
    assert (model.domain.grid, model.options["width"]) == ((32, 32), 4)
    assert (model.data_info.spacing, model.data_info.dt) == ((1 / 32, 1 / 32), 0.05)


def test_fit_warns_of_a_model_that_is_no_better_than_persistence():
    runs(1, t=1e-4 * np.arange(6), count=5).to_netcdf("u.nc")
    untrained = ["--set", "iterations=1", "--set", "width=4", "--set", "predicts=state"]
    assert "no better than" in invoke("fit", "u.nc", "--method", "fno", *untrained, "-o", "a.safetensors").stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-o a.pt", ".safetensors"),
        ("--dt 0,05", "a number with a point"),
        ("--boundaries wal", "Did you mean 'wall'"),
        ("--method fnno", "Did you mean"),
        ("--method ffno --set iterations", "KEY=VALUE"),
        ("--method ffno --set widht=3", "Did you mean 'width'"),
        ("--validation 9", "from 0 to 4"),
        ("--map u=v", "needs a model"),
        ("--from old.safetensors -o old.safetensors --overwrite", "would change an input"),
    ],
)
def test_fit_refuses_bad_flags_and_writes_nothing(flags, words):
    runs(1, count=5).to_netcdf("u.nc")
    shutil.copy("u.nc", "old.safetensors")
    assert words in invoke("fit", "u.nc", "-o", "a.safetensors", *flags.split(), expect=2).stderr
    assert not list(Path().glob("*a.*"))


def test_fit_discovers_from_2d_data_alone():
    runs(2).to_netcdf("u.nc")
    invoke("fit", "u.nc", "-o", "model.safetensors")
    assert pl.evaluate("model.safetensors", runs(2, seed=1))["error"].max() < 1e-3
