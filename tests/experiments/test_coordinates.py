"""Coordinates, units and boundaries in studies: the exact answer, or a refusal with the two values."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from exact_cases import CELLS, NODES, TIMES, cases, runs, two_fields, write_case
from helpers import flip_last_value, folder_of, invoke, results, run_in_process, snapshot

import prelowd_hpc as pl
from prelowd_hpc.errors import InputError
from prelowd_hpc.experiments.stages.importing import run_import
from prelowd_hpc.experiments.study.checks import limitations
from prelowd_hpc.experiments.study.data_notes import data_rows
from prelowd_hpc.experiments.workspace import Workspace

ZERO_SHOT = {"grid": {"configs": ["R0"], "seeds": [0]}, "rate": {"degree": 1, "width": 0, "effort": 0.1}}
NETWORK = {"model": {"width": 4, "layers": 1, "modes": 3}, "training": {"iterations": 2, "batch_size": 2}}


def study(dataset, settings=ZERO_SHOT, root="out", **more):
    Path("study.yaml").write_text(json.dumps({"datasets": [dataset], **settings, **more}))
    return Workspace.of(pl.load_study("study.yaml"), root)


def saved(data, name):
    data.to_netcdf(name)
    return name


def assert_reproduces(path, truth):
    """To 0.1% of each field's variation, with its names, axes, coordinates and units."""
    truth = truth if isinstance(truth, xr.Dataset) else truth.to_dataset()
    with xr.open_dataset(path, decode_timedelta=False) as forecast:
        for name, field in truth.items():
            assert forecast[name].dims == field.dims
            assert float((forecast[name].values - field).std()) < 1e-3 * float(field.std())
        for name, coordinate in truth.coords.items():
            np.testing.assert_allclose(forecast[name], coordinate, atol=1e-9)
            assert forecast[name].units == coordinate.units


@pytest.mark.parametrize("name", cases())
def test_a_study_gives_the_exact_answer(name, tmp_path, tmp_path_factory):
    """Cases with the same lines share their fit through the store."""
    lines, truth = write_case(name, tmp_path)
    dataset = {"source": str(lines), "target": str(truth), "validation": 3, "start": {"path": str(truth), "steps": 20}}
    store = tmp_path_factory.getbasetemp() / "fits-of-exact-cases"
    workspace = run_in_process(study(dataset, store=str(store), evaluation={"rollout": 20}))
    (result,) = results("out").values()
    assert result["errors"]["20"]["error_percent"] < 0.1
    assert_reproduces(workspace.folder(workspace.runs[0]) / "forecast.nc", cases()[name][1])


def test_a_source_and_a_start_give_a_forecast_and_another_start_fits_nothing_again():
    truth = runs(2, NODES, walls="neumann")
    saved(truth.isel(time=0), "start.nc")
    dataset = {"source": saved(runs(1, NODES, walls="neumann"), "lines.nc"), "start": {"path": "start.nc", "steps": 20}}
    workspace = run_in_process(study(dataset, {"rate": ZERO_SHOT["rate"]}))
    assert_reproduces(path := folder_of("out", "R0") / "forecast.nc", truth)
    assert str(path) in invoke("run", "study.yaml", "--out", "out").output
    assert Workspace.open("out").study == workspace.study

    models = snapshot("out", "tasks/*/model.safetensors")
    saved(2 * truth.isel(time=0), "start.nc")
    run_in_process(study(dataset, {"rate": ZERO_SHOT["rate"]}))
    assert_reproduces(path, 2 * truth)
    assert snapshot("out", "tasks/*/model.safetensors") == models
    with pytest.raises(InputError, match="only R0 and S0 can run where a dataset has no target"):
        study(dataset, grid={"configs": ["C1"]})


@pytest.mark.parametrize(
    ("target", "words"),
    [
        (runs(2, t=1.08 * TIMES), "time step of 0.054 s, and the source (lines.nc) of 0.05 s"),
        (runs(2, 1.06 * CELLS, length=1.06), "box of 1.06 m along x, and the source (lines.nc) of 1 m"),
    ],
)
def test_a_network_is_not_used_zero_shot_on_another_step_or_box_and_fine_tuning_says_so(target, words):
    dataset = {"source": saved(runs(1), "lines.nc"), "target": saved(target, "a.nc")}
    with pytest.raises(InputError) as refusal:
        study(dataset, grid={"configs": ["S0"]})
    assert words in str(refusal.value)
    assert any(words in note for note in limitations(study(dataset, grid={"configs": ["C1"]}).study))


def test_held_out_files_are_matched_by_name_converted_and_refused_on_another_step():
    fields = two_fields(2)
    fields["heat"].attrs["units"] = "K"
    other = 2 * fields
    np.savez("order.npz", salt=other["salt"], heat=other["heat"])
    other["heat"] = (1000 * other["heat"]).assign_attrs(units="mK")
    target = saved(fields, "a.nc")
    for validation in ("order.npz", saved(other, "units.nc")):
        workspace = study({"target": target, "validation": validation}, NETWORK, grid={"configs": ["C0"]})
        run_in_process(workspace, workspace.tasks[:1])
        held = pl.read(workspace.folder(workspace.tasks[0])).isel(sample=slice(3))
        np.testing.assert_allclose(held["heat"], 2 * fields["heat"], atol=1e-6)
    with pytest.raises(InputError, match=r"time step of 0\.1 s, and the target \(a\.nc\) of 0\.05 s"):
        study(
            {"target": target, "test": saved(other.assign_coords(time=other.time.copy(data=2 * TIMES)), "slow.nc")},
            NETWORK,
        )
    renamed = saved(two_fields(1).rename(heat="T", salt="S"), "lines.nc")
    with pytest.raises(InputError, match="which is which cannot be known"):
        study({"source": renamed, "target": target})


def test_grid_units_offset_and_decisions_travel_through_an_import_into_the_model_and_the_tables():
    field = (300 + runs(2, NODES, walls="dirichlet")).assign_attrs(units="K")
    invoke("data", "import", saved(field, "a.nc"), "--offset", 300, "-o", "shards")
    back = pl.read("shards")
    assert (back["u"].units, back["x"].units, back.boundaries) == ("K", "m", "fixed fixed")
    np.testing.assert_allclose(back["u"], 300 + runs(2, walls="dirichlet"), atol=1e-6)

    grid = {"configs": ["C0"], "seeds": [0], "sample_sizes": [2]}
    workspace = run_in_process(study({"target": "shards", "validation": 1}, NETWORK, grid=grid))
    assert (workspace.folder(workspace.tasks[0]) / "shard-00000.h5").samefile("shards/shard-00000.h5")
    info = (model := pl.load_model(folder_of("out", "C0") / "model.safetensors")).data_info
    assert (info.spacing, info.dt, info.time_units, info.field_units) == ((1 / 32, 1 / 32), 0.05, "s", ("K",))
    assert info.value_range[0] == pytest.approx((back["u"].values[1:].min(), back["u"].values[1:].max()))
    assert abs(float(pl.rollout(model, field, 1)["u"].mean()) - 300) < 1
    (row,) = data_rows(workspace.study)
    assert (row["time_step"], row["fields"]) == ("0.05 s", "u (K, less 300)")
    assert "Dirichlet, u at 300 and 300" in row["decided"]


def test_splitting_forecasts_from_a_start_too():
    dataset = {"source": saved(runs(1), "lines.nc"), "start": saved(runs(2).isel(time=0), "start.nc")}
    run_in_process(study(dataset, NETWORK, grid={"configs": ["S0"], "seeds": [0]}))
    with xr.open_dataset(folder_of("out", "S0") / "forecast.nc", decode_timedelta=False) as forecast:
        np.testing.assert_allclose(forecast["time"], TIMES[:6])
        assert forecast["u"].shape == (3, 6, 32, 32)


def test_an_import_leaves_unclear_boundaries_to_the_study():
    water = xr.Dataset({"h": runs(1, walls="neumann"), "hu": runs(1, walls="dirichlet")})
    assert "boundaries: [unknown]" in invoke("data", "import", saved(water, "a.nc"), "-o", "shards").stdout
    with pytest.raises(InputError, match="boundaries along x are unclear"):
        study({"target": "shards"}, NETWORK)
    assert study({"target": "shards", "vectors": [["hu"]]}, NETWORK).runs[0].domain.boundaries == ("wall",)


def test_a_stated_time_step_does_not_hide_uneven_times():
    with pytest.raises(InputError, match="not evenly spaced"):
        study({"target": {"path": saved(runs(1, t=TIMES**2), "a.nc"), "dt": 0.05}}, NETWORK)


def test_good_shards_outlive_an_import_whose_file_has_changed():
    workspace = study({"target": saved(runs(1), "a.nc")}, NETWORK)
    task = run_in_process(workspace, workspace.tasks[:1]).tasks[0]
    flip_last_value(workspace.folder(task) / "shard-00007.h5")
    before = snapshot(workspace.folder(task))
    saved(2 * runs(1), "a.nc")
    with pytest.raises(InputError, match="has changed"):
        run_import(task, workspace.folder(task), lambda share: True)
    assert snapshot(workspace.folder(task)) == before


def test_a_study_whose_files_have_gone_keeps_what_was_decided():
    Path("data").mkdir()
    workspace = study({"target": saved(runs(1, NODES, walls="neumann"), "data/a.nc")}, NETWORK)
    workspace.remember([])
    shutil.rmtree("data")
    assert [run.id for run in Workspace(pl.load_study("out/study.yaml"), "out").runs] == [r.id for r in workspace.runs]
