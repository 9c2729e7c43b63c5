"""Outside files: each layout imports to the values that were written, and bad ones are named."""

import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import flip_byte, flip_last_value, imported, invoke, snapshot, waves

from prelowd_hpc.errors import DamagedError
from prelowd_hpc.experiments.study import contents
from prelowd_hpc.experiments.study.files import Files
from prelowd_hpc.io import read, trajectories
from prelowd_hpc.io.formats import containers
from prelowd_hpc.io.shards import ShardedDataset

LINES, FIELDS = waves(6, 5, (16,)), waves(4, 5, (8, 12), channels=3)


def hdf5(name="a.h5", **arrays):
    with h5py.File(name, "w") as file:
        for key, value in arrays.items():
            file[key] = value
    return name


def npy(array, name="a.npy"):
    np.save(name, array)
    return name


def npz(save, **arrays):
    save("a.npz", **arrays)
    return "a.npz"


def coordinates(snapshots, *grid):
    return {f"{axis}-coordinate": np.arange(size) for axis, size in zip("txyz", (snapshots, *grid), strict=False)}


def with_attributes(name, **attributes):
    with h5py.File(name, "a") as file:
        file["u"].attrs.update(attributes)
    return name


CASES = {
    "packed NetCDF": lambda: (
        [with_attributes(hdf5(u=np.int16(LINES * 64)), scale_factor=[1 / 64], add_offset=2, _FillValue=-32767)],
        np.int16(LINES * 64) / 64 + 2,
    ),
    "a link to another file": lambda: ([hdf5(u=h5py.ExternalLink(hdf5("b.h5", v=LINES), "v"))], LINES),
    "npy": lambda: ([npy(LINES[:, :, 0])], LINES),
    "npy with a channel axis of one": lambda: ([npy(LINES)], LINES),
    "npy of big-endian doubles": lambda: ([npy(FIELDS[:, :, 0].astype(">f8"))], FIELDS[:, :, :1]),
    "npy of halves": lambda: ([npy(LINES[:, :, 0].astype("f2"))], LINES.astype("f2")),
    "npy in Fortran order": lambda: ([npy(np.asfortranarray(FIELDS)), "--axes", "ntcxy"], FIELDS),
    "channels last": lambda: ([npy(np.moveaxis(FIELDS, 2, -1)), "--axes", "N,T,X,Y,C"], FIELDS),
    "time last": lambda: ([npy(FIELDS[:, :, 0].transpose(3, 0, 2, 1)), "--axes", "ynxt"], FIELDS[:, :, :1]),
    "npz": lambda: ([npz(np.savez, x=np.arange(16), u=LINES[:, :, 0])], LINES),
    "compressed npz": lambda: (
        [npz(np.savez_compressed, a=FIELDS[:, :, 0], b=FIELDS[:, :, 2]), "--fields", "b,a"],
        FIELDS[:, :, [2, 0]],
    ),
    "nested HDF5": lambda: ([hdf5(**{"run/ü": LINES[:, :, 0]})], LINES),
    "the authors'": lambda: ([hdf5(u=FIELDS[:, :, 0, :4], **coordinates(5, 4, 12))], FIELDS[:, :, :1, :4]),
    "PDEBench 1D": lambda: ([hdf5(tensor=LINES[:, :, 0], **coordinates(6, 16))], LINES),
    "PDEBench 1D by device": lambda: ([hdf5(tensor=LINES.reshape(2, 3, 5, 16), **coordinates(6, 16))], LINES),
    "PDEBench flow": lambda: (
        [hdf5(density=FIELDS[:, :, 0], Vx=FIELDS[:, :, 1], Vy=FIELDS[:, :, 2], **coordinates(6, 8, 12))],
        FIELDS,
    ),
    "PDEBench per sample": lambda: (
        [
            hdf5(
                **{
                    f"{i:04}/{k}": v
                    for i, u in enumerate(FIELDS)
                    for k, v in (("data", np.moveaxis(u, 1, -1)), ("grid/t", range(5)))
                }
            )
        ],
        FIELDS,
    ),
    "one file per trajectory": lambda: (
        [*(npy(u, f"{i}.npy") for i, u in enumerate(FIELDS)), "--axes", "tcxy"],
        FIELDS,
    ),
    "several formats": lambda: ([npy(LINES[:2, :, 0]), hdf5(u=LINES[2:, :, 0])], LINES),
    "strides": lambda: (
        [hdf5(u=FIELDS), "--axes", "ntcxy", "--space-stride", 2, "--time-stride", 2],
        FIELDS[:, ::2, :, ::2, ::2],
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("block", [2**22, 40])
def test_every_layout_imports_to_its_values_and_is_left_untouched(case, block, monkeypatch, tmp_path):
    monkeypatch.setattr(read, "_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(trajectories, "_BLOCK_VALUES", block)
    monkeypatch.setattr(containers, "_MAPPED_BYTES", block * 8)
    arguments, expected = CASES[case]()
    before = snapshot(tmp_path)
    np.testing.assert_array_equal(imported(*arguments), expected.astype(np.float32), strict=True)
    assert before.items() <= snapshot(tmp_path).items()


def test_a_file_of_the_well_imports_to_what_its_own_reader_gives():
    from the_well.data import WellDataset
    from the_well.utils.dummy_data import write_dummy_data

    Path("well").mkdir()
    write_dummy_data("well/a.hdf5")
    theirs = WellDataset(path="well", n_steps_input=9, n_steps_output=1)
    ours = np.moveaxis(imported("well/a.hdf5", "--fields", "field,constant_field"), 2, -1)
    assert len(theirs) == len(ours) == 2
    for row, trajectory in enumerate(ours):
        sample = theirs[row]
        np.testing.assert_array_equal(
            trajectory[..., :2], np.concatenate([sample["input_fields"], sample["output_fields"]])
        )
        np.testing.assert_array_equal(trajectory[7, ..., 2:], sample["constant_fields"])
    assert "channels: [field_x, field_y]" in invoke("data", "inspect", "well/a.hdf5").stdout

    with h5py.File("well/a.hdf5", "a") as file:
        file["boundary_conditions/x_periodic"].attrs["bc_type"] = "WALL"
    stated = invoke("data", "inspect", "well/a.hdf5").stdout
    assert "vectors: [[field_x, field_y]], boundaries: [open, periodic]" in stated


def changed(array, index, value):
    copy = array.astype(float)
    copy[index] = value
    return copy


def cut_short(name):
    os.truncate(name, os.path.getsize(name) * 6 // 10)
    return name


def flipped(name):
    flip_byte(Path(name), 20_000)
    return name


BAD = {
    "a.npy, trajectory 3, snapshot 2: NaN": lambda: [npy(changed(LINES, (3, 2, 0, 5), np.nan))],
    "b.npy, trajectory 1, snapshot 0: NaN or infinity": lambda: [
        npy(LINES),
        npy(changed(LINES, (1, 0), 1e300), "b.npy"),
    ],
    "a.npy, trajectory 5, snapshot 4: all zero": lambda: [npy(changed(LINES, (5, 4), 0))],
    "a.npy, trajectory 0: there is one snapshot": lambda: [npy(LINES[:, :1])],
    "b.npy, trajectory 6 of the dataset: ragged": lambda: [npy(LINES), npy(LINES[:, :3], "b.npy")],
    "b.npy, trajectory 4 of the dataset: unequal channels": lambda: [
        npy(FIELDS),
        npy(FIELDS[:, :, :2], "b.npy"),
        "--axes",
        "ntcxy",
    ],
    "a.h5, 0001/data, trajectory 1 of the dataset: ragged": lambda: [
        hdf5(**{"0000/data": FIELDS[0], "0001/data": FIELDS[0, :2]}),
        "--axes",
        "tcxy",
    ],
    "a.h5 is ragged: Vy": lambda: [hdf5(Vx=LINES, Vy=LINES[:2])],
    "a.npy is cut short, in trajectory 3": lambda: [cut_short(npy(LINES))],
    "a.h5 is cut short": lambda: [cut_short(hdf5(u=FIELDS))],
    "a.npz is cut short": lambda: [cut_short(npz(np.savez, u=LINES))],
    "a.npy is an object array": lambda: [npy(np.array([LINES[0], LINES[0, :2]], dtype=object))],
    "a.npy: u holds <U1": lambda: [npy(np.full(LINES.shape, "a"))],
    "a.npy is empty": lambda: [npy(LINES[:0])],
    "ambiguous. Settle it with --axes": lambda: [npy(np.ones((10, 21, 64, 2)))],
    "txy: 21 snapshots, on a grid of 16 x 16": lambda: [npy(np.ones((21, 16, 16)))],
    "nxyt: 3 trajectories, 20 snapshots": lambda: [npy(np.ones((3, 16, 16, 20)))],
    "MATLAB stores axes in reverse": lambda: [with_attributes(hdf5(u=LINES), MATLAB_class="single")],
    "lengths of its coordinates": lambda: [hdf5(u=LINES[:, :, 0], **coordinates(5, 17))],
    "has a group per sample": lambda: [hdf5(**{"0/data": FIELDS[0, :, 0]})],
    "It has pressure, Vx": lambda: [hdf5(density=LINES, Vx=LINES), hdf5("b.h5", pressure=LINES, Vx=LINES)],
    "a.h5, trajectory 0, snapshot 3: NaN": lambda: [
        with_attributes(hdf5(u=changed(LINES, (0, 3, 0, 1), -9)), _FillValue=-9)
    ],
    "Bad CRC-32 for file 'u.npy'": lambda: [flipped(npz(np.savez, u=waves(99)))],
    "holds no arrays": lambda: [hdf5(u=h5py.Empty("f"))],
    "does not fit the axes ntx": lambda: [npy(LINES), "--axes", "ntx"],
    "Give one letter per axis": lambda: [npy(LINES), "--axes", "ntq"],
    "stride of 3 does not divide": lambda: [npy(LINES), "--space-stride", 3],
    "Did you mean 'Vx'": lambda: [hdf5(Vx=LINES, Vy=LINES), "--fields", "vx"],
    "as channels with --fields": lambda: [hdf5(a=LINES, b=LINES)],
    "is not a NumPy or HDF5 file": lambda: [__file__],
    "none.npy cannot be read": lambda: ["none.npy"],
}


@pytest.mark.parametrize("words", BAD)
def test_a_bad_file_is_named_with_its_trajectory_and_nothing_is_left(words, tmp_path):
    arguments = BAD[words]()
    before = set(tmp_path.iterdir())
    assert words in invoke("data", "import", *arguments, "-o", "out", expect=2).stderr
    assert set(tmp_path.iterdir()) == before


def test_inspect_says_how_a_file_is_read_and_warns_if_its_stated_boundaries_do_not_fit():
    done = invoke("data", "inspect", hdf5(tensor=LINES[:, :, 0], **coordinates(6, 16)))
    assert "tensor: (6, 5, 16), float32" in done.stdout
    assert "tensor is read as ntx" in done.stdout
    assert "6 trajectories of 5 snapshots" in done.stdout
    assert "x is periodic: decided from the data" in done.stdout
    assert not done.stderr
    ramp = npy(FIELDS[:, :, 0] + np.linspace(0, 9, 12))
    assert "not look periodic along y" in invoke("data", "inspect", ramp, "--boundaries", "periodic").stderr


def contents_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_importing_again_replaces_the_earlier_import_and_keeps_the_users_files():
    imported(npy(LINES))
    first = contents_of("out")
    imported("a.npy")
    assert contents_of("out") == first
    Path("out/notes.txt").write_text("mine")
    np.testing.assert_array_equal(imported(npy(LINES[:2])), LINES[:2])
    assert sorted(contents_of("out")) == ["findings.npz", "manifest.json", "notes.txt", *sorted(first)[2:4]]


def test_an_import_is_kept_if_it_is_the_last_copy_or_the_new_files_are_bad():
    imported(npy(LINES))
    before = contents_of("out")
    npy(changed(LINES, (5, 4, 0, 0), np.nan))
    assert "NaN" in invoke("data", "import", "a.npy", "-o", "out", expect=2).stderr
    os.remove("a.npy")
    assert "the last copy" in invoke("data", "import", npy(2 * LINES, "b.npy"), "-o", "out", expect=2).stderr
    assert "would change an input" in invoke("data", "import", "out", "-o", "out", "--overwrite", expect=2).stderr
    assert contents_of("out") == before
    np.testing.assert_array_equal(imported("b.npy", "--overwrite"), 2 * LINES)
    assert "no import wrote" in invoke("data", "import", "b.npy", "-o", ".", expect=2).stderr


def test_a_damaged_import_is_not_read_and_its_shards_keep_their_names():
    imported(npy(LINES))
    assert "is imported already" in invoke("data", "inspect", "out", "--fields", "u", expect=2).stderr
    flip_last_value(Path("out/shard-00001.h5"))
    before = contents_of("out")
    assert "shard-00001.h5 is damaged" in invoke("data", "import", "out", "-o", "again", expect=1).stderr
    with pytest.raises(DamagedError):
        ShardedDataset(Path("out")).read([1])
    assert contents_of("out") == before


def test_identity_follows_the_values_and_a_large_file_is_read_once(monkeypatch):
    monkeypatch.setattr(contents, "_WORTH_REMEMBERING", 0)
    imported(npy(LINES))

    def describe(path):
        return contents.examine(Files(path=path), anew=True).content

    first = describe("a.npy")
    assert first == describe(hdf5(u=LINES[:, :, 0].astype(">f8"))) == describe("out")
    with monkeypatch.context() as patch:
        patch.setattr(contents, "OpenFiles", None)
        assert describe("a.npy") == first
    assert describe(npy(changed(LINES, (5, 4, 0, 15), 7).astype("f4"))) != first


@pytest.mark.parametrize(("shape", "fortran"), [((2, 600, 256, 256), False), ((150, 8, 256, 256), True)])
def test_memory_stays_far_below_the_files_size(shape, fortran):
    array = np.lib.format.open_memmap("big.npy", "w+", np.float32, shape, fortran_order=fortran)  # 315 MB
    array[...] = 1
    del array
    program = (
        "from prelowd_hpc.cli.main import main; main(standalone_mode=False); print(open('/proc/self/status').read())"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, "data", "import", "big.npy", "-o", "out"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert int(done.stdout.split("VmHWM:")[1].split()[0]) < 220_000
    assert ShardedDataset(Path("out")).shape == (*shape[:2], 1, *shape[2:])
