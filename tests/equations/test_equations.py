"""The nonlinear solvers, lines cut from fields, and the user's own equations."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import scipy.integrate
from helpers import TINY, blocks_of, folder_of, prelowd, run_in_process, tiny

import prelowd_hpc as pl
from prelowd_hpc.equations import allen_cahn, burgers
from prelowd_hpc.equations.initial_conditions import RandomStreams, draw, draw_slice
from prelowd_hpc.equations.problem import Problem, cell_centres
from prelowd_hpc.errors import DivergedError, InputError
from prelowd_hpc.experiments.study.expansion import expand
from prelowd_hpc.io.shards import ShardedDataset
from prelowd_hpc.numerics.domain import Domain


def problem(coefficient, grid, *times):
    return Problem(Domain.plain(len(grid), 1, grid), {"coefficient": coefficient}, *times)


def diagonal(axes):
    return sum(np.meshgrid(*axes, indexing="ij"))


@pytest.mark.parametrize(("grid", "refinement"), [((32,), 4), ((24, 21), 3), ((12, 12, 12), 4)])
def test_burgers_matches_the_cole_hopf_solution(grid, refinement):
    """Along s = sum x_d the equation is 1D Burgers in a time that runs `dims` times as fast."""
    nu, dims = 0.05, len(grid)

    def exact(axes, t):
        angle, decay = 2 * np.pi * diagonal(axes), np.exp(-4 * np.pi**2 * nu * dims * t)
        return 4 * np.pi * nu * decay * np.sin(angle) / (1.5 + decay * np.cos(angle))

    u = burgers.solve(lambda axes: exact(axes, 0), problem(nu, grid, 0.05, 2, 0.0025, refinement))
    np.testing.assert_allclose(u[1, 0], exact(cell_centres(grid), 0.05), atol=2e-6)


@pytest.mark.parametrize("grid", [(48,), (40, 41)])
def test_allen_cahn_matches_scipy_on_a_dense_spectral_matrix(grid):
    def initial(axes):
        return 0.2 + 0.9 * np.sin(2 * np.pi * diagonal(axes))

    n, nu = 96, 0.005
    second = np.fft.ifft(
        -((2 * np.pi * np.fft.fftfreq(n, 1 / n)) ** 2)[:, None] * np.fft.fft(np.eye(n), axis=0), axis=0
    ).real
    line = scipy.integrate.solve_ivp(
        lambda t, u: len(grid) * nu * second @ u + u - u**3,
        (0, 0.5),
        initial([np.arange(n) / n]),
        rtol=1e-10,
        atol=1e-12,
    ).y[:, -1]
    waves = np.exp(2j * np.pi * diagonal(cell_centres(grid))[..., None] * np.fft.fftfreq(n, 1 / n))
    u = allen_cahn.solve(initial, problem(nu, grid, 0.25, 3, 0.01, 2))
    np.testing.assert_allclose(u[2, 0], (waves @ np.fft.fft(line)).real / n, atol=1e-7)


@pytest.mark.parametrize(("module", "nu"), [(burgers, 0.01), (allen_cahn, 0.001)])
def test_the_solvers_converge_at_fourth_order_in_time_and_faster_in_space(module, nu):
    def final(step, refinement):
        return module.solve(
            lambda axes: 0.3 + np.sin(2 * np.pi * axes[0]), problem(nu, (16,), 0.32, 2, step, refinement)
        )[1]

    steps = [0.001, 0.0005] if module is burgers else [0.04, 0.02]
    coarse, fine = (np.abs(final(step, 8) - final(steps[1] / 8, 8)).max() for step in steps)
    assert 11 < coarse / fine < 20
    errors = [np.abs(final(0.001, refinement) - final(0.001, 32)).max() for refinement in (2, 4, 16)]
    assert errors[0] > 3 * errors[1] > 300 * errors[2]


def test_without_viscosity_the_dealiased_burgers_keeps_its_energy_past_the_shock():
    u = burgers.solve(lambda axes: np.sin(2 * np.pi * axes[0]), problem(1e-12, (32,), 0.5, 2, 0.0005, 1))
    assert np.square(u[1]).sum() == pytest.approx(np.square(u[0]).sum(), rel=1e-6)


def test_a_step_that_is_too_long_is_an_error_and_no_data(tmp_path):
    settings = "datasets={pde: burgers, coefficients: 0.001}", "data={solver_dt: 0.05, refinement: 8}"
    with pytest.raises(DivergedError, match=r"Lower data\.solver_dt"):
        run_in_process(tiny(tmp_path, *settings))


def test_cut_lines_have_the_fields_wavenumbers_are_never_empty_and_are_in_no_target():
    x = cell_centres([64])
    lines = np.array([draw_slice(RandomStreams(0, index).of_field(2, is_sliced=True), 2)(x) for index in range(200)])
    power = np.abs(np.fft.rfft(lines)) ** 2
    assert 0.35 < np.mean(power[:, 1:5].sum(1) > 0.999999 * power.sum(1)) < 0.65  # the half without a window
    assert np.abs(lines).max(1).min() > 1e-3
    for index in range(10):
        rows = draw(RandomStreams(0, index).of_field(2), 2)([x[0], np.linspace(0, 1, 2000)]).T
        assert np.linalg.norm(rows - lines[index], axis=1).min() > 0.05 * np.linalg.norm(lines[index])


def write_own_study():
    Path("kpp.py").write_text(blocks_of("docs/how-to/plugins.md", "python")[4])
    Path("own.yaml").write_text(f"extends: {TINY}\n" + blocks_of("docs/how-to/plugins.md", "yaml")[3])


def test_the_manuals_equation_runs_on_mpi_ranks_and_needs_no_file_once_stored():
    write_own_study()
    prelowd("generate", "own.yaml", "--ranks", 2, "--out", "out")
    folder = folder_of("out", "1d")
    assert json.loads((folder / "manifest.json").read_text())["ranks"] == 2
    u = ShardedDataset(folder).read(range(24))[:, :, 0]
    for trajectory in u:  # diffusion keeps the mean, so the reaction alone moves it
        for before, after in itertools.pairwise(trajectory):
            rate = np.mean([np.mean(v * (1 - v)) for v in (before, after)])
            assert after.mean() - before.mean() == pytest.approx(0.05 * rate, rel=0.02)
    Path("kpp.py").unlink()
    prelowd("resume", "out", "--all", "--only", "config=C1", "--only", "seed=0")
    assert set(pl.collate("out")["pde"]) == {"kpp"}


def test_an_own_equations_identity_is_its_text_whatever_the_line_ends():
    def ids():
        return {task.id for task in expand(pl.load_study("own.yaml"))}

    write_own_study()
    before, text = ids(), Path("kpp.py").read_text()
    Path("kpp.py").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert ids() == before
    Path("kpp.py").write_text(text.replace("1 - u", "2 - u"))
    assert ids().isdisjoint(before)


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("def solve(:", "not valid Python"),
        ("x = 1", "does not define solve"),
        ("solve = lambda f, p: f(p.axes)", "must return"),
    ],
)
def test_a_bad_solver_is_explained(code, words):
    write_own_study()
    Path("kpp.py").write_text(code)
    with pytest.raises(InputError, match=words):
        run_in_process(tiny("out", "datasets={pde: kpp, coefficients: 1, solver: kpp.py}"))
