"""The files that people in the field have: each gives its right value, or is refused with the way to it."""

import json
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray
from helpers import imported, invoke, results, run_in_process, tiny
from layouts import LAYOUTS, waves

import prelowd_hpc as pl
from prelowd_hpc.io.shards import ShardedDataset

REFUSED = {  # what the message must hold, and the options that it leads to
    "pdebench_device_axis_npy": (["--axes", "ntxy"], ["--axes", "nntx"]),
    "time_last": (["nxyt"], ["--axes", "nxyt"]),
    "time_last_oblong": (["--axes", "ntxy"], ["--axes", "nxyt"]),
    "apebench_2d": (["ntcxy"], ["--axes", "ntcxy"]),
    "uneven_times": (["--uneven-times"], ["--uneven-times"]),
    "large_offset": (["--offset"], ["--offset", "1e5"]),
    "file_per_snapshot": (["--file-per-snapshot"], ["--file-per-snapshot"]),
}


@pytest.mark.parametrize("name", sorted(LAYOUTS.keys() - {"blosc"}))
def test_a_layout_gives_its_values_or_a_refusal_that_leads_to_them(name, tmp_path):
    path, truth = LAYOUTS[name](tmp_path)
    words, options = REFUSED.get(name, ([], []))
    if options:
        said = invoke("data", "import", path, "-o", "out", expect=2).stderr
        assert [word for word in words if word not in said] == []
    np.testing.assert_array_equal(imported(path, *options), np.float32(truth - 1e5 * (name == "large_offset")))


def test_a_filter_of_a_plugin_is_read_and_without_the_extra_that_is_named(tmp_path):
    """Each in a process of its own, since HDF5 keeps a filter once it is registered."""

    def python(code, **options):
        return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)

    write = f"import sys, pathlib; sys.path[:0] = {sys.path}; import layouts; layouts.blosc(pathlib.Path())"
    python(write, check=True)
    command = "from prelowd_hpc.cli.main import main; main('data import blosc.h5 -o out'.split())"
    assert "prelowd-hpc[files]" in python(f"import sys; sys.modules['hdf5plugin'] = None; {command}").stderr
    assert python(command).returncode == 0
    np.testing.assert_array_equal(ShardedDataset(Path("out")).read(range(3)), np.round(waves() * 16))


def test_a_repeated_end_point_is_left_out_with_or_without_the_flag(tmp_path):
    path, truth = LAYOUTS["repeated_end_point"](tmp_path)
    assert "The last point of y repeats the first" in invoke("data", "inspect", path).stdout
    for flag in ([], ["--drop-end-point"]):
        np.testing.assert_array_equal(imported(path, *flag, "--space-stride", 2), truth[..., ::2, ::2])


def test_inspect_says_what_it_took_each_axis_for_and_why(tmp_path):
    said = invoke("data", "inspect", LAYOUTS["netcdf4_time_first"](tmp_path)[0]).stdout
    assert "u is read as tnxy, because its dimensions are called time, sample, x, y" in said


def test_snapshots_that_a_dead_job_never_wrote_are_named_as_such():
    with h5py.File("dead.h5", "w") as file:
        file.create_dataset("u", (3, 10, 16, 16), "f4")[:, :6] = waves()[:, :6, 0]
    said = invoke("data", "import", "dead.h5", "-o", "out", expect=2).stderr
    assert "never written" in said
    assert "--snapshots :6" in said
    np.testing.assert_array_equal(imported("dead.h5", "--snapshots", ":6"), waves()[:, :6])


@pytest.mark.parametrize("loss", ["relative", "channels"])
def test_a_flow_that_starts_from_rest_trains_and_scores(loss, tmp_path):
    path = LAYOUTS["from_rest"](tmp_path)[0]
    dataset = json.dumps([{"target": str(path), "validation": 1}])
    run_in_process(tiny("w", f"datasets={dataset}", "grid={configs: C0, seeds: 0}", f"training.loss={loss}"))
    (result,) = results("w").values()
    assert np.isfinite([result["final_loss"], *result["errors"]["5"]["by_step_percent"]]).all()
    assert result["errors"]["1"]["no_change_percent"] > 100 / 9


@pytest.fixture
def model():
    """It knows no grid, so it takes any."""
    pl.save_model(pl.FFNO(2, width=4, layers=1, modes=3), "model.safetensors")
    return "model.safetensors"


@pytest.mark.parametrize("name", ["netcdf4_time_first", "netcdf3", "zarr_store"])
def test_a_prediction_has_the_inputs_names_coordinates_and_times(name, model, tmp_path):
    path, _ = LAYOUTS[name](tmp_path)
    for out in ("next.nc", "next.npy"):
        invoke("predict", model, path, "--start", 7, "--steps", 4, "--space-stride", 2, "-o", out)
    given = xarray.open_dataset(path, **({"consolidated": False} if name == "zarr_store" else {}))
    with xarray.open_dataset("next.nc", engine="netcdf4") as found:
        assert found["u"].dims == given["u"].dims
        assert found["time"].values.tolist() == [7, 8, 9, 10, 11]
        assert found["x"].values.tolist() == list(range(0, 16, 2))
        xarray.testing.assert_equal(found["u"].sel(time=7), given["u"].sel(time=7, x=found["x"], y=found["y"]))
        np.testing.assert_array_equal(found["u"].transpose("sample", "time", "x", "y"), np.load("next.npy")[:, :, 0])


def test_dates_and_units_come_back_and_a_bare_array_gets_plain_names(model):
    days = np.datetime64("2020-01-01T00") + np.timedelta64(6, "h") * np.arange(10)
    field = xarray.DataArray(waves()[0, :, 0], dims=("time", "lat", "lon"), coords={"time": days}, attrs={"units": "K"})
    field.to_dataset(name="t2m").to_netcdf("weather.nc")
    invoke("predict", model, "weather.nc", "--start", -1, "--steps", 2, "-o", "next.nc")
    with xarray.open_dataset("next.nc") as found:
        assert (found["t2m"].dims, found["t2m"].units) == (("time", "lat", "lon"), "K")
        assert found["time"].values[-1] == np.datetime64("2020-01-03T18")
    np.save("bare.npy", waves()[:, :, 0])
    invoke("predict", model, "bare.npy", "--steps", 2, "-o", "bare.nc")
    with xarray.open_dataset("bare.nc") as found:
        assert dict(found["u"].sizes) == {"sample": 3, "time": 3, "x": 16, "y": 16}


@pytest.mark.parametrize("name", ["netcdf4_time_first", "netcdf3"])
def test_one_trajectory_comes_back_with_time_first_and_no_dimension_that_paraview_lacks(name, model, tmp_path):
    path, truth = LAYOUTS[name](tmp_path)
    invoke("predict", model, path, "--steps", 2, "-o", "all.npy")
    for out in ("one.nc", "one.npy"):
        invoke("predict", model, path, "--steps", 2, "--trajectory", 2, "-o", out)
    np.testing.assert_array_equal(np.load("one.npy"), np.load("all.npy")[2:])
    with xarray.open_dataset("one.nc") as found:
        assert (found["u"].dims, found["time"].axis) == (("time", "y", "x"), "T")
        np.testing.assert_array_equal(found["u"][0].T, truth[2, 0, 0])
        np.testing.assert_array_equal(found["u"].transpose("time", "x", "y"), np.load("one.npy")[0, :, 0])
    assert "0 to 2" in invoke("predict", model, path, "--steps", 2, "--trajectory", 3, "-o", "a.nc", expect=2).stderr
