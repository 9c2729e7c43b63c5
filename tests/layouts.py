"""Tiny files in the layouts that people who train neural PDE solvers have.

Each function writes into the folder it is given and returns (path, truth), where truth has the axes
(trajectories, snapshots, channels, *grid). For a layout of several files, path is a pattern.
NumPy and h5py are always needed; any other package is imported by the function that uses it.
"""

import h5py
import numpy as np

LAYOUTS = {}


def layout(function):
    LAYOUTS[function.__name__] = function
    return function


def waves(count=3, snapshots=10, channels=1, grid=(16, 16), times=None, endpoint=False):
    """Smooth periodic waves that drift and decay, and differ along every axis."""
    rng = np.random.default_rng(0)
    times = np.arange(snapshots) * 0.1 if times is None else np.asarray(times)
    t = times.reshape(1, -1, 1, *[1] * len(grid))
    total = 0.0
    for x in np.meshgrid(*[np.linspace(0, 2 * np.pi, size, endpoint=endpoint) for size in grid], indexing="ij"):
        for k in (1, 2):
            size, phase = rng.uniform(0.5, 6, (2, count, 1, channels, *[1] * len(grid)))
            total = total + size * np.exp(-0.2 * k * k * t) * np.sin(k * (x - t) + phase) / 6
    return total.astype("f4")


def _hdf5(path, arrays, **options):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, **options)
    return path


def _npy(path, array):
    np.save(path, array)
    return path


def _centres(size):
    return (np.arange(size) + 0.5) / size


@layout
def pdebench_1d(folder):
    """`tensor` (n, t, x), with x in (-1, 1) as in PDEBench issue 51, and one time more than snapshots."""
    u = waves(grid=(32,))
    arrays = {"tensor": u[:, :, 0], "x-coordinate": 2 * _centres(32) - 1, "t-coordinate": np.arange(11) * 0.1}
    return _hdf5(folder / "pdebench_1d.hdf5", arrays), u


@layout
def pdebench_device_axis(folder):
    """`tensor` (devices, n, t, x), as in PDEBench issues 56 and 57."""
    u = waves(count=4, grid=(32,))
    arrays = {"tensor": u.reshape(2, 2, 10, 32), "x-coordinate": _centres(32), "t-coordinate": np.arange(11) * 0.1}
    return _hdf5(folder / "pdebench_device_axis.hdf5", arrays), u


@layout
def pdebench_device_axis_npy(folder):
    """The same before merging, from one device: a bare (1, n, t, x) array, as in PDEBench issue 56."""
    u = waves(count=10, snapshots=21, grid=(32,))
    return _npy(folder / "pdebench_device_axis.npy", u[None, :, :, 0]), u


@layout
def pdebench_compressible(folder):
    """One (n, t, x, y) array for each of density, pressure, Vx and Vy."""
    u = waves(channels=4)
    arrays = {name: u[:, :, i] for i, name in enumerate(["density", "pressure", "Vx", "Vy"])}
    arrays |= {"x-coordinate": _centres(16), "y-coordinate": _centres(16), "t-coordinate": np.arange(11) * 0.1}
    return _hdf5(folder / "pdebench_compressible.hdf5", arrays), u


def _per_sample(path, u):
    arrays = {}
    for i, sample in enumerate(u):
        arrays[f"{i:04}/data"] = np.moveaxis(sample, 1, -1)
        arrays |= {f"{i:04}/grid/{k}": v for k, v in {"x": _centres(16), "y": _centres(16), "t": range(10)}.items()}
    return _hdf5(path, arrays), u


@layout
def pdebench_diffusion_reaction(folder):
    """A group per sample, with `data` (t, x, y, 2) and `grid`."""
    return _per_sample(folder / "pdebench_diffusion_reaction.h5", waves(channels=2))


@layout
def pdebench_shallow_water(folder):
    """A group per sample, with `data` (t, x, y, 1) and `grid`."""
    return _per_sample(folder / "pdebench_shallow_water.h5", waves() + 3)


@layout
def pdebench_incompressible(folder):
    """`force`, `particles`, `t` and `velocity`, as in PDEBench issue 40. The truth is velocity, then particles."""
    u = waves(count=4, channels=3)
    last = np.moveaxis(u, 2, -1)
    arrays = {"velocity": last[..., :2], "particles": last[..., 2:], "force": last[:, 0, ..., :2]}
    return _hdf5(folder / "pdebench_incompressible.h5", arrays | {"t": np.tile(np.arange(10.0), (4, 1))}), u


def _fno_arrays(u):
    return {"a": u[:, 0, 0], "u": np.moveaxis(u[:, :, 0], 1, -1), "t": np.arange(u.shape[1], dtype="f4")[None]}


@layout
def fno_matlab_5(folder):
    """`a` (n, x, y), `u` (n, x, y, t) and `t` (1, t), as in neuraloperator issue 123. Needs SciPy."""
    import scipy.io

    u, path = waves(), folder / "fno_v5.mat"
    scipy.io.savemat(path, _fno_arrays(u))
    return path, u


@layout
def time_last(folder):
    """That `u` as a bare (n, x, y, t) array."""
    u = waves()
    return _npy(folder / "time_last.npy", _fno_arrays(u)["u"]), u


@layout
def time_last_oblong(folder):
    """(n, x, y, t) on a grid that is not square."""
    u = waves(grid=(32, 16))
    return _npy(folder / "time_last_oblong.npy", _fno_arrays(u)["u"]), u


@layout
def torch_dict(folder):
    """A dict of tensors `x` (the start) and `y` (n, t, x, y) from torch.save. Needs torch."""
    import torch

    u, path = waves(), folder / "torch_dict.pt"
    torch.save({"x": torch.tensor(u[:, 0, 0]), "y": torch.tensor(u[:, :, 0])}, path)
    return path, u


@layout
def apebench_1d(folder):
    """(n, t, 1, x)."""
    u = waves(grid=(32,))
    return _npy(folder / "apebench_1d.npy", u), u


@layout
def apebench_2d(folder):
    """(n, t, 2, x, y)."""
    u = waves(channels=2)
    return _npy(folder / "apebench_2d.npy", u), u


@layout
def blosc(folder):
    """HDF5 with a filter that needs a plugin, as in h5py issues 611 and 2294. Needs hdf5plugin.

    Write it before the NetCDF layouts: after them, in one process, it fails.
    """
    import hdf5plugin

    u = np.round(waves() * 16)  # a chunk that does not shrink would be stored without the filter
    return _hdf5(folder / "blosc.h5", {"u": u[:, :, 0]}, **hdf5plugin.Blosc()), u


def _xarray(u, dims):
    import xarray

    names = ("sample", "time", "x", "y")
    field = xarray.DataArray(u[:, :, 0], dims=names, name="u")
    field = field.assign_coords({name: np.arange(size, dtype="f8") for name, size in field.sizes.items()})
    return field.isel({name: 0 for name in names if name not in dims}, drop=True).transpose(*dims).to_dataset()


@layout
def netcdf4(folder):
    """Named dimensions (sample, time, x, y). Needs xarray and netCDF4, as do the next two."""
    u, path = waves(), folder / "netcdf4.nc"
    _xarray(u, ("sample", "time", "x", "y")).to_netcdf(path)
    return path, u


@layout
def netcdf4_time_first(folder):
    """Named dimensions (time, sample, x, y), as from joining an ensemble's snapshots along time."""
    u, path = waves(), folder / "netcdf4_time_first.nc"
    _xarray(u, ("time", "sample", "x", "y")).to_netcdf(path)
    return path, u


@layout
def netcdf3(folder):
    """The classic format, which is not HDF5."""
    u, path = waves(), folder / "netcdf3.nc"
    _xarray(u, ("sample", "time", "x", "y")).to_netcdf(path, format="NETCDF3_64BIT")
    return path, u


@layout
def zarr_store(folder):
    """A Zarr folder. Needs xarray and zarr."""
    u, path = waves(), folder / "store.zarr"
    _xarray(u, ("sample", "time", "x", "y")).to_zarr(path, mode="w", consolidated=False)
    return path, u


def _py_pde(path, u):
    import pde

    grid, storage = pde.UnitGrid(u.shape[3:], periodic=True), pde.FileStorage(path, write_mode="truncate")
    for step, snapshot in enumerate(u[0]):
        fields = [pde.ScalarField(grid, channel) for channel in snapshot]
        state = fields[0] if len(fields) == 1 else pde.FieldCollection(fields)
        if step == 0:
            storage.start_writing(state)
        storage.append(state, 0.1 * step)
    storage.end_writing()
    storage.close()
    return path, u


@layout
def py_pde_scalar(folder):
    """FileStorage of one field: `data` (t, x, y) and `times`. Needs py-pde, as does the next."""
    return _py_pde(folder / "py_pde_scalar.h5", waves(count=1))


@layout
def py_pde_two_fields(folder):
    """FileStorage of two fields: `data` (t, 2, x, y) and `times`."""
    return _py_pde(folder / "py_pde_two_fields.h5", waves(count=1, channels=2))


@layout
def the_well(folder):
    """An imitation of The Well, with a scalar and a vector field."""
    u = waves(channels=3, grid=(32, 16))
    arrays = {"t0_fields/pressure": u[:, :, 0], "t1_fields/velocity": np.moveaxis(u[:, :, 1:], 2, -1)}
    arrays |= {"dimensions/time": np.arange(10) * 0.1, "dimensions/x": _centres(32), "dimensions/y": _centres(16)}
    with h5py.File(path := _hdf5(folder / "the_well.hdf5", arrays), "a") as file:
        file.attrs.update(n_trajectories=3, n_spatial_dims=2, grid_type="cartesian")
        file["dimensions"].attrs["spatial_dims"] = ["x", "y"]
        for order in range(3):
            group = file.require_group(f"t{order}_fields")
            group.attrs["field_names"] = list(group)
            for field in group.values():
                field.attrs.update(sample_varying=True, time_varying=True, dim_varying=[True, True])
    return path, u


@layout
def lzf(folder):
    """HDF5 with the LZF filter that h5py brings."""
    u = waves()
    return _hdf5(folder / "lzf.h5", {"u": u[:, :, 0]}, compression="lzf"), u


@layout
def repeated_end_point(folder):
    """A periodic grid of 17 x 17 whose last row and column repeat the first. The truth leaves them out."""
    u = waves(grid=(17, 17), endpoint=True)
    return _npy(folder / "repeated_end_point.npy", u[:, :, 0]), u[..., :-1, :-1]


@layout
def uneven_times(folder):
    """Snapshots at growing intervals, which `t-coordinate` records."""
    times = np.geomspace(0.01, 3, 10)
    u = waves(grid=(32,), times=times)
    arrays = {"tensor": u[:, :, 0], "x-coordinate": _centres(32), "t-coordinate": times}
    return _hdf5(folder / "uneven_times.h5", arrays), u


@layout
def from_rest(folder):
    """The first snapshot is all zero."""
    u = waves() * np.arange(10, dtype="f4").reshape(-1, 1, 1, 1)
    return _npy(folder / "from_rest.npy", u[:, :, 0]), u


@layout
def large_offset(folder):
    """A float64 pressure of 1e5 that varies by about 0.01, which float32 can hardly resolve."""
    u = 1e5 + 0.01 * waves().astype("f8")
    return _npy(folder / "large_offset.npy", u[:, :, 0]), u


@layout
def file_per_snapshot(folder):
    """One run as step_0.npy to step_11.npy, each (x, y)."""
    u = waves(count=1, snapshots=12)
    for step, snapshot in enumerate(u[0, :, 0]):
        np.save(folder / f"step_{step}.npy", snapshot)
    return folder / "step_*.npy", u
