"""`prelowd bench forecast`. Of its classical solvers only SciPy's is installed with the tests."""

import contextlib
import dataclasses
import io
import json
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import TINY, invoke

from prelowd_hpc.bench import classical, forecast
from prelowd_hpc.cli import machine


def test_the_time_at_equal_error_is_interpolated_along_the_best_runs():
    runs = pd.DataFrame({"seconds": [1, 2, 100, 0.1], "error": [1e-1, 0.5, 1e-3, np.inf]})
    assert forecast.seconds_to_reach(runs, 1e-2) == pytest.approx(10)
    assert forecast.seconds_to_reach(runs, 1.0) == pytest.approx(1)
    assert forecast.seconds_to_reach(runs, 1e-4) is None


@pytest.mark.parametrize("cells", [12, 18])
def test_a_finer_result_is_compared_at_the_same_places(cells):
    x, expected = ((np.arange(n) + 0.5) / n for n in (cells, 4))
    np.testing.assert_allclose(classical.resampled(x + 2 * x[:, None], 4, 2), expected + 2 * expected[:, None])


def test_the_command_offers_every_problem():
    assert tuple(classical.PROBLEMS) == machine._PROBLEMS


def test_a_missing_peer_is_named_with_the_way_out(tmp_path):
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')
    python.chmod(0o700)
    output = invoke("bench", "forecast", "--study", TINY, "--problem", "euler", "--peers", python).stdout
    assert "PyClaw did not run" in output
    assert "--peers" in output


def test_an_equation_from_lines_is_as_exact_as_the_solver_of_a_small_problem(tmp_path, monkeypatch):
    name = "diffusion-reaction"
    small = dataclasses.replace(classical.PROBLEMS[name], length=0.5, cells=16, fine=32, steps=10)
    monkeypatch.setitem(classical.PROBLEMS, name, small)
    monkeypatch.setattr(forecast, "_NETWORK", {"width": 4, "modes": 4, "iterations": 2})

    def peer(python, action, name, path):
        """In this process, which has the smaller problem."""
        with contextlib.redirect_stdout(io.StringIO()) as output:
            {"data": classical.write_data, "time": classical.print_times}[action](name, str(path))
        return output.getvalue()

    monkeypatch.setattr(forecast, "_run_peer", peer)
    rows = json.loads(invoke("bench", "forecast", "--study", TINY, "--problem", name, "--threads", 1, "--json").stdout)
    assert next(row for row in rows["rows"] if row["what"].endswith("usual error"))["speedup"] > 0
    usual = pd.read_csv("runs/bench-forecast/records.csv").query("usual").set_index("solver")
    assert usual.error["our equation"] == pytest.approx(usual.error["SciPy"], rel=0.02)
    assert usual.departure["our equation"] < 1e-3 < usual.departure["our network"]
    assert (tmp_path / "runs/bench-forecast/forecast.png").read_bytes().startswith(b"\x89PNG")
