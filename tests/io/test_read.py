"""`read` names the axes and fields of what people have, asks where that is ambiguous, and changes no value."""

import json
import os
import shutil
import warnings
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import torch
import xarray as xr
from helpers import DATA
from hypothesis import given
from hypothesis import strategies as st
from layouts import LAYOUTS, waves

from prelowd_hpc.errors import InputError
from prelowd_hpc.io import lazy
from prelowd_hpc.io import read as reading
from prelowd_hpc.io.axes import Expected
from prelowd_hpc.io.read import read

X, Y, T = np.arange(12) / 12, np.arange(9) / 3, 0.5 * np.arange(7)
LINE = np.sin(X[:, None] * 2 * np.pi - T)  # (x, t)
PLANE = LINE[:, None] * np.cos(Y)[:, None]  # (x, y, t)


@pytest.fixture(autouse=True)
def always_lazy(monkeypatch):
    monkeypatch.setattr(reading, "_IN_MEMORY_BYTES", 0)


def values(dataset):
    """(trajectories, snapshots, channels, *grid)."""
    array = dataset.compute().to_dataarray("channel")
    array = array.expand_dims([dim for dim in ("sample", "time") if dim not in array.dims])
    return array.transpose("sample", "time", "channel", "x", "y", "z", missing_dims="ignore").values


def refusal(*arguments, **options):
    with pytest.raises(InputError) as caught:
        read(*arguments, **options).load()
    return str(caught.value)


def hdf5(name="a.h5", **arrays):
    with h5py.File(name, "w") as file:
        file.update(arrays)
    return name


def npz(**arrays):
    np.savez("a.npz", **arrays)
    return "a.npz"


def matlab(**arrays):
    scipy.io.savemat("a.mat", arrays)
    return "a.mat"


def matlab_73(**arrays):
    """As MATLAB writes with -v7.3: axes reversed, vectors as matrices, complex as a compound, cells as references."""

    def put(file, name, value):
        if isinstance(value, np.ndarray) and value.dtype == object:
            references = [put(file, f"#refs#/{name}{place}", cell).ref for place, cell in enumerate(value.ravel())]
            item = file.create_dataset(name, data=np.array(references, h5py.ref_dtype)[:, None])
        elif np.iscomplexobj(value):
            item = file.create_dataset(name, data=np.rec.fromarrays([value.real.T, value.imag.T], names="real,imag"))
        else:
            item = file.create_dataset(name, data=np.atleast_2d(value).T)
        item.attrs["MATLAB_class"] = np.bytes_("cell" if item.dtype == object else "double")
        return item

    with h5py.File("a.mat", "w", userblock_size=512) as file:
        for name, value in arrays.items():
            put(file, name, value)
    with open("a.mat", "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    return "a.mat"


def cell(*members):
    array = np.empty(len(members), object)
    for place, member in enumerate(members):
        array[place] = member
    return array


CONTAINERS = [npz, hdf5, matlab, matlab_73]
OPTIONS = {
    "pdebench_device_axis_npy": {"axes": "nntx"},
    "time_last": {"axes": "nxyt"},
    "time_last_oblong": {"axes": "nxyt"},
    "apebench_2d": {"axes": "ntcxy"},
    "file_per_snapshot": {"file_per_snapshot": True},
    "repeated_end_point": {"drop_end_point": True},
}


@pytest.mark.parametrize("name", sorted(LAYOUTS.keys() - {"blosc"}))
def test_a_known_layout_gives_its_values_and_reading_again_changes_nothing(name, tmp_path):
    path, truth = LAYOUTS[name](tmp_path)
    dataset = read(path, **OPTIONS.get(name, {}))
    np.testing.assert_array_equal(values(dataset), truth)
    xr.testing.assert_identical(read(dataset), dataset)
    dataset.to_netcdf("again.nc")
    xr.testing.assert_identical(read("again.nc"), dataset)


@pytest.mark.parametrize("save", CONTAINERS)
@pytest.mark.parametrize("order", ["xt", "tx"])
def test_one_trajectory_is_matched_to_its_vectors_by_their_lengths(save, order):
    dataset = read(save(usol=LINE if order == "xt" else LINE.T, x=X[None], tt=T[:, None], nu=0.1, powers=np.eye(2)))
    np.testing.assert_array_equal(dataset["usol"].transpose("x", "time"), LINE)
    assert list(dataset) == ["usol"]
    assert (dataset["x"].values.tolist(), dataset["time"].values.tolist()) == (X.tolist(), T.tolist())
    assert dataset.attrs["source_dims"] == "time=tt"


@pytest.mark.parametrize("save", CONTAINERS)
def test_space_axes_of_unequal_lengths_are_found_in_any_order(save):
    dataset = read(save(u=PLANE.transpose(1, 0, 2), v=-PLANE.transpose(1, 0, 2), x=X, y=Y, t=T))
    np.testing.assert_array_equal(values(dataset)[0], np.stack([PLANE, -PLANE]).transpose(3, 0, 1, 2))


def test_a_square_trajectory_is_asked_about_unless_its_coordinates_are_a_mesh():
    u = LINE[:7]
    said = refusal(matlab(u=u, x=X[:7], t=T))
    assert "tx: 7 snapshots" in said
    assert "xt: 7 snapshots" in said
    assert read("a.mat", axes="xt")["x"].values.tolist() == X[:7].tolist()
    times, points = np.meshgrid(T, X[:7])
    dataset = read(matlab(u=u, X=points, T=times))
    assert (dataset["u"].dims, dataset["time"].values.tolist()) == (("x", "time"), T.tolist())


@pytest.mark.parametrize("save", [matlab, matlab_73])
def test_cell_arrays_hold_fields_and_coordinates_or_snapshots(save):
    square = LINE[:7]
    dataset = read(save(U_exact=cell(square, 2 * square), xs=cell(X[:7, None], T[None]), lhs=np.eye(2)))
    np.testing.assert_array_equal(dataset["u1"].transpose("x", "time"), 2 * square)
    assert dataset["time"].values.tolist() == T.tolist()
    dataset = read(save(U=cell(*PLANE.transpose(2, 0, 1)), x=X, y=Y, t=T))
    np.testing.assert_array_equal(dataset["U"].transpose("x", "y", "time"), PLANE)


def test_whole_times_that_matlab_stores_as_integers_are_times():
    assert read(matlab(u=LINE, x=X, tt=np.arange(7, dtype="u1")))["time"].dtype == float


def test_a_struct_of_matlab_is_looked_into():
    np.testing.assert_array_equal(read(matlab(run={"u": LINE, "x": X, "t": T, "note": "hello"}))["u"], LINE)


@pytest.mark.parametrize("save", CONTAINERS)
def test_an_imaginary_part_is_dropped_if_negligible_and_is_otherwise_a_field(save):
    np.testing.assert_array_equal(read(save(u=LINE + 2e-6j, x=X, t=T))["u"].transpose("x", "time"), LINE)
    dataset = read(save(u=LINE + 0.01j * T, x=X, t=T)).compute().transpose("x", "time")
    np.testing.assert_array_equal(dataset["u_re"] + 1j * dataset["u_im"], LINE + 0.01j * T)


@pytest.mark.parametrize(
    ("shape", "options", "order"),
    [
        ((5, 7, 16), {}, "ntx"),
        ((5, 7, 16, 12), {}, "ntxy"),
        ((16,), {}, "x"),
        ((16, 12), {"spacing": (0.1, 0.2)}, "xy"),
        ((16, 12), {"expected": Expected(2, (1,))}, "xy"),
        ((5, 7, 3, 16), {"expected": Expected(1, (3,))}, "ntcx"),
        ((5, 7, 16, 12, 2), {"expected": Expected(counts=(2,))}, "ntxyc"),
        ((5, 7, 16, 12), {"expected": Expected(1, (1,))}, "ntxy"),
    ],
)
def test_a_bare_array_has_the_default_order(shape, options, order):
    assert f"read as {order}," in read(np.ones(shape), **options).attrs["layout"]


@pytest.mark.parametrize(
    ("shape", "offered"),
    [((7, 16), "tx xt"), ((21, 16, 16), "ntx txy"), ((3, 16, 16, 20), "ntxy nxyt"), ((9, 21, 64, 2), "ntxy ntxc")],
)
def test_a_bare_array_with_two_readings_is_asked_about(shape, offered):
    said = refusal(np.ones(shape))
    assert [order for order in offered.split() if f"  {order}: " not in said] == []


@pytest.mark.parametrize(
    "convert",
    [np.int16, np.float16, lambda u: u.tolist(), torch.tensor, lambda u: torch.tensor(u).bfloat16().requires_grad_()],
)
def test_arrays_and_tensors_of_any_real_type_take_the_callers_steps(convert):
    u = np.arange(84.0).reshape(12, 7)
    dataset = read(convert(u), axes="xt", spacing=0.25, dt=2, time_stride=2)
    np.testing.assert_array_equal(dataset["u"], u[:, ::2])
    assert (dataset["x"].values[:2].tolist(), dataset["time"].values.tolist()) == ([0.125, 0.375], [0, 4, 8, 12])


def test_masked_values_of_an_array_become_nan():
    assert np.isnan(read(np.ma.masked_greater(LINE, 0), axes="xt")["u"]).sum() == (LINE > 0).sum()


@given(st.permutations(range(3)), st.sampled_from(["x y time", "lon lat valid_time", "X Y t", "nx ny step"]))
def test_named_dimensions_are_read_alike_in_any_order(order, names):
    dims = names.split()
    array = xr.DataArray(PLANE, dict(zip(dims, (X, Y[::-1], T), strict=True)), dims).transpose(*np.take(dims, order))
    dataset = read(array)
    assert dataset["u"].dims == tuple(np.take(["x", "y", "time"], order))
    np.testing.assert_array_equal(dataset["u"].transpose("x", "y", "time"), PLANE)
    assert dataset["y"].values.tolist() == Y[::-1].tolist()


def test_dimensions_with_other_names_are_known_by_their_units():
    coords = {"east": ("east", X, {"units": "km"}), "clock": ("clock", T, {"units": "ms"})}
    dataset = read(xr.DataArray(LINE, coords, name="salt", attrs={"units": "g/kg"}))
    assert dataset.attrs["source_dims"] == "x=east time=clock"
    assert (dataset["x"].units, dataset["time"].units, dataset["salt"].units) == ("km", "ms", "g/kg")


def test_dates_become_numbers_that_decode_to_the_same_dates():
    dates = np.datetime64("2020-01-01T00", "ns") + np.timedelta64(6, "h") * np.arange(7)
    array = xr.DataArray(LINE, {"time": dates}, ("x", "time"))
    assert read(array)["time"].values.tolist() == [0, 6, 12, 18, 24, 30, 36]
    np.testing.assert_array_equal(xr.decode_cf(read(array))["time"], dates)
    assert xr.decode_cf(read(array.isel(time=2)))["time"] == dates[2]


def basin():
    field = (("x", "y", "time"), PLANE)
    static = {"z": (("x", "y"), PLANE[..., 0]), "energy": ("time", T), "section": (("x", "time"), LINE)}
    return xr.Dataset({"h": field, "hu": field, "hv": field, **static}, {"x": X, "y": Y}, {"nu": 0.1})


def test_a_files_static_fields_and_parameters_are_read_when_asked_for():
    basin().to_netcdf("a.nc")
    assert list(read("a.nc")) == ["h", "hu", "hv"]
    dataset = read("a.nc", fields="hv,h", inputs=["nu", "z"], parameters={"g": 9.8})
    assert {name: one.ndim for name, one in dataset.items()} == {"hv": 3, "h": 3, "nu": 0, "z": 2, "g": 0}
    xr.testing.assert_identical(read(dataset), dataset)
    assert list(read(basin())) == ["h", "hu", "hv", "z"]
    assert "no array or attribute 'mu'" in refusal("a.nc", inputs="mu")


def test_boundaries_and_vectors_become_attributes_that_follow_a_selection():
    dataset = read(basin(), boundaries=["wall", {"fixed": {"h": [0, 1]}}], vectors=["hu", "hv"])
    assert (dataset.boundaries, dataset.vectors) == ("wall fixed", "hu hv")
    assert json.loads(dataset.fixed_values) == {"y": {"h": [0, 1]}}
    assert read(dataset, fields=["h", "hu"]).vectors == "hu"
    assert "Did you mean 'wall'" in refusal(basin(), boundaries="walls")
    assert "3 entries for 2 axes" in refusal(basin(), boundaries="wall wall wall")
    assert "'hw', which is no field" in refusal(basin(), vectors="hu hw")


@pytest.mark.parametrize("kind", ["NETCDF3_CLASSIC", "NETCDF4_CLASSIC", "NETCDF4"])
@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [
        ("i2", {"_Unsigned": "true", "scale_factor": 0.5, "add_offset": 3.0}),
        ("i2", {"_Unsigned": "true", "valid_range": np.array([10, 60000], "u2").view("i2")}),
        ("i2", {"valid_range": np.array([-100, 20000], "i2"), "scale_factor": 0.25}),
        ("f4", {"valid_min": np.float32(0), "missing_value": np.float32(12768)}),
        ("f4", {}),
        ("i2", {"scale_factor": 2.0}),
    ],
)
def test_netcdf_is_decoded_as_the_netcdf_library_does(kind, dtype, attributes):
    import netCDF4

    with netCDF4.Dataset("a.nc", "w", format=kind) as file:
        file.createDimension("time", 4), file.createDimension("x", 8)
        u = file.createVariable("u", dtype, ("time", "x"))
        u.setncatts(attributes)
        u.set_auto_maskandscale(False)
        u[: 4 if "_Unsigned" in attributes else 3] = np.linspace(-32000, 32000, 8).astype("i2") + 768 * (dtype == "f4")
    with netCDF4.Dataset("a.nc") as file, warnings.catch_warnings():  # which also holds the file open
        warnings.simplefilter("error", xr.SerializationWarning)
        np.testing.assert_array_equal(read("a.nc")["u"], file["u"][:].astype(float).filled(np.nan))


@pytest.mark.parametrize("version", [2, 3])
def test_packed_zarr_with_a_scalar_variable_is_decoded(version):
    import zarr

    if version > int(zarr.__version__[0]):
        pytest.skip("needs zarr 3")
    dataset = xr.Dataset({"T": (("y", "x", "time"), 290 + PLANE.transpose(1, 0, 2)), "nu": 0.1})
    packing = {"dtype": "i2", "scale_factor": 1e-3, "add_offset": 290, "_FillValue": -9999}
    dataset.to_zarr("a.zarr", zarr_format=version, consolidated=False, encoding={"T": packing})
    np.testing.assert_allclose(values(read("a.zarr"))[0, :, 0], 290 + PLANE.transpose(2, 0, 1), atol=1e-3)


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_file_may_be_open_in_the_same_process_before_and_after(mode):
    basin().to_netcdf("a.nc", engine="h5netcdf")
    for path, name, truth in ((hdf5(u=LINE, x=X, t=T), "u", LINE), ("a.nc", "h", PLANE)):
        earlier = read(path)
        with h5py.File(path, mode):
            np.testing.assert_array_equal(read(path)[name], truth)
            if mode == "r":
                np.testing.assert_array_equal(earlier[name], truth)


def test_large_data_refuses_a_file_that_has_changed_and_small_data_outlives_it(monkeypatch):
    large = read(npz(u=LINE, x=X, t=T))
    monkeypatch.setattr(reading, "_IN_MEMORY_BYTES", 2**20)
    small = read("a.npz")
    npz(u=PLANE)
    with pytest.raises(InputError, match="has changed since it was opened"):
        large.load()
    os.remove("a.npz")
    np.testing.assert_array_equal(small["u"], LINE)


def test_files_follow_each_other_with_their_fields_matched_by_name():
    basin().to_netcdf("run2.nc")
    (2 * basin().compute().transpose("time", "y", "x")).to_netcdf("run10.nc")
    hdf5("more.h5", hv=3 * PLANE, hu=PLANE, h=PLANE, x=X, y=Y, t=T)
    dataset = read(["run*.nc", "more.h5"], fields="hv,h")
    np.testing.assert_array_equal(dataset["hv"], [PLANE, 2 * PLANE, 3 * PLANE])
    assert dataset.encoding["parts"] == [("run2.nc", 1), ("run10.nc", 1), ("more.h5", 1)]


@pytest.mark.parametrize(
    ("changed", "words"),
    [({"t": 1.01 * T}, "time step of 0.505"), ({"x": X[::-1]}, "spacing along x of -0.08333")],
)
def test_files_on_other_grids_or_times_are_not_joined(changed, words):
    arrays = {"u": LINE, "x": X, "t": T}
    assert words in refusal([hdf5(**arrays), hdf5("b.h5", **arrays | changed)])


def test_uneven_times_may_be_taken_for_even():
    assert read(hdf5(u=LINE, x=X, t=T**2), uneven_times=True)["time"].values.tolist() == [0, 1.5, 3, 4.5, 6, 7.5, 9]


def test_snapshot_files_are_stacked_with_their_own_times_and_a_gap_is_noticed():
    for step in range(7):
        np.savez(f"s{step * 5}.npz", u=LINE[:, step], x=X, t=T[step])
        np.save(f"s{step * 5}.npy", LINE[:, step])
    dataset = read("s*.npz", file_per_snapshot=True)
    np.testing.assert_array_equal(dataset["u"], LINE.T)
    assert (dataset["time"].values.tolist(), dataset["x"].values.tolist()) == (T.tolist(), X.tolist())
    assert "time" not in read("s*.npy", file_per_snapshot=True).coords
    os.remove("s15.npy")
    assert "20 follows 10" in refusal("s*.npy", file_per_snapshot=True)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.data())
def test_any_slice_of_a_lazy_concatenation_is_numpys(lengths, data):
    whole = np.arange(sum(lengths) * 5.0).reshape(5, -1)
    parts = [xr.Variable(("x", "n"), one) for one in np.split(whole, np.cumsum(lengths)[:-1], axis=1)]
    joined = lazy.concatenated([parts[0], *(one.T for one in parts[1:])], "n")
    index = tuple(data.draw(st.integers(0, size - 1) | st.slices(size)) for size in whole.shape)
    if whole[index].size:
        np.testing.assert_array_equal(joined[index].values, whole[index])


# Solvers


def well(conditions):
    """`conditions` has (type, dimensions, mask) by name."""
    path, _ = LAYOUTS["the_well"](Path())
    with h5py.File(path, "a") as file:
        for name, (kind, dims, mask) in conditions.items():
            group = file.create_group(f"boundary_conditions/{name}")
            group.attrs.update(bc_type=kind, associated_dims=dims, sample_varying=False, time_varying=False)
            group["mask"] = mask
    return read(path)


def test_the_well_is_periodic_only_where_it_says_so_and_its_walls_assume_nothing():
    ends = np.isin(np.arange(16), [0, 15])
    assert well({"y": ("WALL", ["y"], ends)}).boundaries == "unknown open"
    dataset = well({"x": ("PERIODIC", ["x"], np.zeros(32, bool)), "y": ("WALL", ["x", "y"], np.tile(ends, (32, 1)))})
    assert (dataset.boundaries, dataset.vectors) == ("periodic open", "velocity_x velocity_y")


def test_an_obstacle_of_the_well_is_a_static_field():
    obstacle = np.zeros((32, 16), bool)
    obstacle[4:8, 5:9] = True
    dataset = well({"x": ("PERIODIC", ["x"], np.zeros(32, bool)), "block": ("WALL", ["x", "y"], obstacle)})
    np.testing.assert_array_equal(dataset["block_mask"], obstacle)
    assert dataset.boundaries == "periodic unknown"


@pytest.mark.parametrize(
    ("source", "names", "x", "y"),
    [
        ("dedalus/*.h5", ["b", "u_x", "u_y"], np.arange(8) / 8, np.arange(12) * np.pi / 6),
        ("pyclaw", ["q0", "q1"], (np.arange(8) + 0.5) / 8, np.arange(6) / 2 - 0.75),
        ("pyclaw/fort.*", ["q0", "q1"], (np.arange(8) + 0.5) / 8, np.arange(6) / 2 - 0.75),
        ("matlab-7.3.mat", ["u"], np.arange(8) / 8, np.arange(6) / 2),
        ("matlab-7.3-cells.mat", ["u0", "u1"], np.arange(8) / 8, np.arange(6) / 2),
    ],
)
def test_files_that_the_real_libraries_wrote(source, names, x, y):
    """data/solvers.tar.xz holds u = sin(2 pi x - t) cos(y), and -u as the last of several fields.

    Dedalus 3.0.5 solved for it, and wrote two sets with a scalar, a vector, a profile, an integral and a spectrum.
    PyClaw's `Solution.write` and hdf5storage 0.2.2 wrote the others.
    """
    shutil.unpack_archive(DATA / "solvers.tar.xz")
    dataset, t = read(f"solvers/{source}"), 0.5 * np.arange(3)
    u = np.sin(2 * np.pi * x[:, None] - t[:, None, None]) * np.cos(y)
    assert list(dataset) == names
    np.testing.assert_allclose(
        values(dataset)[0], np.stack([*[u] * len(names[1:]), -u if names[1:] else u], 1), atol=1e-6
    )
    for name, expected in {"time": t, "x": x, "y": y}.items():
        np.testing.assert_allclose(dataset[name], expected, atol=1e-12)
    assert dataset.attrs.get("vectors") == ("u_x u_y" if "b" in names else None)


def test_pdearena_has_a_velocity_and_a_row_of_coordinates_for_each_trajectory():
    u = waves(channels=3)
    arrays = {name: u[:, :, place] for place, name in enumerate(["u", "vx", "vy"])}
    arrays |= {name: np.tile(np.arange(size) / 4, (3, 1)) for name, size in {"t": 10, "x": 16, "y": 16}.items()}
    arrays |= {"buo_y": [0.2, 0.3, 0.4], "dt": [0.25] * 3}
    dataset = read(hdf5(**{f"train/{name}": one for name, one in arrays.items()}), inputs="buo_y")
    np.testing.assert_array_equal(values(dataset)[:, :, :3], u)
    assert (dataset.vectors, dataset["time"][1], dataset["y"][2]) == ("vx vy", 0.25, 0.5)
    assert dataset["buo_y"].values.tolist() == [0.2, 0.3, 0.4]


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("source", ["_output", "_output/fort.q*", "_output/fort.*"])
def test_the_frames_of_clawpack_are_one_run_on_cell_centres(binary, source):
    (folder := Path("_output")).mkdir()
    for frame, time in enumerate(T):
        q = np.stack([PLANE[..., frame], -PLANE[..., frame]])
        clock = f"{time:18.8e} time\n2 num_eqn\n1 nstates\n0 num_aux\n2 num_dim\n2 num_ghost\n"
        (folder / f"fort.t{frame:04}").write_text(clock)
        text = "1 patch_number\n1 AMR_level\n12 mx\n9 my\n-1.0D+00 xlow\n0.0e+00 ylow\n0.5 dx\n0.25 dy\n\n"
        if binary:
            (folder / f"fort.b{frame:04}").write_bytes(np.pad(q, [(0, 0), (2, 2), (2, 2)]).tobytes("F"))
        else:
            text += "\n".join("".join(f"{a:26.17e}{b:26.17e}\n" for a, b in row) for row in q.T)
        (folder / f"fort.q{frame:04}").write_text(text)
    dataset = read(source)
    np.testing.assert_array_equal(dataset["q1"], -PLANE.transpose(2, 0, 1))
    assert (dataset["x"][0], dataset["y"][1], dataset["time"].values.tolist()) == (-0.75, 0.375, T.tolist())


# Tables


def long_form():
    frame = xr.DataArray(LINE, {"x": X, "t": T}, name="u").to_dataframe().reset_index()
    return frame.sample(frac=1, random_state=0)


TABLES = {
    "plain": lambda frame: frame.to_csv(index=False).encode(),
    "with row numbers": lambda frame: frame.to_csv().encode(),
    "German spreadsheet": lambda frame: frame.to_csv(index=False, sep=";", decimal=",").encode("utf-8-sig"),
    "quoted decimal commas": lambda frame: frame.to_csv(index=False, decimal=",").encode(),
    "Unicode text": lambda frame: frame.to_csv(index=False, sep="\t", lineterminator="\r\n").encode("utf-16"),
    "a title and empty rows": lambda frame: f"Run 3, time and x,\n,,\n{frame.to_csv(index=False)},,\n\n".encode(),
    "numpy.savetxt": lambda frame: f"# u at x and t\n# {frame.to_csv(index=False, sep=' ')}".encode(),
    "a constant and a remark": lambda frame: frame.assign(nu=0.1, note="ok").to_csv(index=False).encode(),
    "a row of units": lambda frame: frame.to_csv(index=False).replace("\n", "\n[m],[s]\n", 1).encode(),
    "a column for each x": lambda frame: frame.pivot(index="t", columns="x", values="u").to_csv().encode(),
}


@pytest.mark.parametrize("form", TABLES)
def test_a_table_gives_the_same_field_however_it_is_saved(form):
    Path("a.csv").write_bytes(TABLES[form](long_form()))
    dataset = read("a.csv")
    assert list(dataset) == ["u"]
    np.testing.assert_array_equal(dataset["u"], LINE.T)
    assert (dataset["x"].values.tolist(), dataset["time"].values.tolist()) == (X.tolist(), T.tolist())


def test_a_tables_headings_give_units_trajectories_and_fields_called_like_an_axis():
    import pandas as pd

    frame = pd.concat([long_form().assign(run=name, y=lambda one, k=k: k * one.u) for k, name in enumerate("ab", 2)])
    frame.rename(columns={"t": "Time (ms)", "x": "x [m]", "u": "u(x,t)"}).to_csv("a.csv", index=False)
    dataset = read("a.csv")
    np.testing.assert_array_equal(dataset["y"], [2 * LINE.T, 3 * LINE.T])
    assert (dataset["time"].units, dataset["x"].units, dataset["u"].attrs) == ("ms", "m", {})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("x,t,u\n0,0,1\n1,0,2\n0,1,3\n", "no row for t = 1.0, x = 1.0"),
        ("x,t,u\n0,0,1\n1,0,2\n0,0,3\n", "lines 2 and 4 both hold t = 0.0, x = 0.0"),
        ("x,t,u\n0,0,1\n1,0,n/a\n", "line 3: u is 'n/a'"),
        ("x,t,u\n0,0,1\n1,0,\n", "line 3: u is empty"),
        ('x,t,u\n0,0,1.5\n1,0,"1,234"\n', "line 3: u is '1,234'"),
        ("x,t,u\n0,0,1\n1,0,2,5\n", "line 3: there are 4 cells under 3 columns"),
        ("x,t,u\n0,0,1\n#DIV/0!,0,2\n", "line 3: x is '#DIV/0!'"),
        ("x,t,u\n0,0,1\nnan,0,2\n", "line 3: x is nan"),
        ("x,t,u\n0,0,\n1,0,\n", "no column with a field's values"),
        ("1 2 3\n4 5 6\n", "tx: 2 snapshots"),
        ("Dear reader,\nthis is prose.\n", "nor a table"),
    ],
)
def test_a_bad_table_is_refused_with_its_line(text, words):
    Path("a.csv").write_text(text)
    assert words in refusal("a.csv")
