"""What was decided in reading a user's file is told wherever its errors are."""

from pathlib import Path

import numpy as np
import xarray as xr
from helpers import invoke, tiny
from made_up import Page, unpadded


def test_a_dropped_end_point_and_the_files_grid_are_in_the_tables_and_the_report():
    x, time = np.linspace(0, 1, 17), 0.25 * np.arange(7)
    phase = np.random.default_rng(0).uniform(0, 6, (8, 1, 1, 1))
    u = np.exp(-time)[:, None, None] * np.sin(2 * np.pi * x[:, None] + phase) * np.cos(2 * np.pi * x - 2 * phase)
    file = xr.Dataset({"u": (("sample", "time", "x", "y"), u)}, {"time": time, "x": x, "y": x})
    file.to_netcdf("ring.nc", engine="h5netcdf")
    tiny("out", "datasets=[{name: ring, target: ring.nc, validation: 2}]").remember([])

    printed = " ".join(invoke("collate", "out").stdout.split())
    invoke("report", "out")
    markdown, latex = (Path("out/tables", name).read_text() for name in ("tables.md", "tables.tex"))
    assert "| target | ring.nc | 16 x 16 | 0.0625 x 0.0625 | 0.25 | periodic, periodic | u |" in unpadded(markdown)
    for text in (printed, markdown, latex, Page("out").text):
        assert "repeats the first" in text
        assert str(Path.cwd()) not in text
