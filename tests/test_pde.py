import functools

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg

from prelowd_hpc.pde import advection, diffusion, trajectory
from prelowd_hpc.pde.initial import draw
from prelowd_hpc.pde.problem import Problem, cell_centres
from prelowd_hpc.study.tasks import Generation


def plane_wave(axes, k=(2, -1, 3)):
    points = np.meshgrid(*axes, indexing="ij")
    return np.sin(2 * np.pi * sum(wavenumber * x for wavenumber, x in zip(k, points, strict=False)) + 0.3)


@pytest.mark.parametrize("grid", [(40,), (12, 15), (6, 7, 8)])
def test_diffusion_equals_a_sparse_implicit_euler(grid):
    def second_difference(n):
        return scipy.sparse.diags([1, 1, -2, 1, 1], [1 - n, -1, 0, 1, n - 1], shape=(n, n), dtype=float) * n**2

    laplacian = functools.reduce(scipy.sparse.kronsum, [second_difference(n) for n in reversed(grid)])
    step = scipy.sparse.linalg.factorized(
        (scipy.sparse.identity(laplacian.shape[0]) - 0.004 * 0.01 * laplacian).tocsc()
    )
    u = start = np.random.default_rng(0).normal(size=grid)
    for snapshot in diffusion.solve(lambda axes: start, Problem(0.004, grid, 0.05, 4, 0.01)):
        np.testing.assert_allclose(snapshot, u.reshape(grid), atol=1e-12)
        for _ in range(5):
            u = step(u.ravel())


@pytest.mark.parametrize(("grid", "k_squared"), [((512,), 4), ((256, 255), 5)])
def test_a_wave_decays_at_the_heat_equations_rate(grid, k_squared):
    u = diffusion.solve(plane_wave, Problem(0.004, grid, 0.5, 3, 1e-5))
    exact = plane_wave(cell_centres(grid)) * np.exp(-0.004 * 4 * np.pi**2 * k_squared)
    np.testing.assert_allclose(u[2], exact, atol=1e-4)


@pytest.mark.parametrize("grid", [(40,), (12, 15), (6, 7, 8)])
def test_advection_moves_a_wave_along_the_diagonal(grid):
    u = advection.solve(plane_wave, Problem(0.4, grid, 0.05, 21, 0.05))
    np.testing.assert_allclose(u[7], plane_wave([x - 0.4 * 0.35 for x in cell_centres(grid)]), atol=1e-12)


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_advection_by_whole_cells_rolls_windowed_fields_across_the_seam(dims):
    for index in range(30 if dims == 1 else 6):
        u = trajectory(Generation("advection", 1.0, dims, 20, 99, 21, 0.05, None, 0), index)[:, 0]
        np.testing.assert_allclose(u[13], np.roll(u[0], 13, axis=tuple(range(dims))), atol=1e-6)


@pytest.mark.parametrize("dims", [1, 2])
def test_an_initial_condition_is_shared_by_equations_sizes_and_resolutions(dims):
    coarse = trajectory(Generation("diffusion", 0.004, dims, 16, 10, 2, 0.05, 0.01, 7), 3)[0, 0]
    fine = trajectory(Generation("advection", 0.4, dims, 48, 500, 5, 0.1, None, 7), 3)[0, 0]
    np.testing.assert_allclose(coarse, fine[(slice(1, None, 3),) * dims], atol=1e-6)
    assert not np.allclose(coarse, draw(8, dims, 3)(cell_centres([16] * dims)))


def test_lines_follow_the_stated_distribution():
    lines = [draw(0, 1, index) for index in range(3000)]
    assert all(sum(line.wavenumbers / np.arange(1, 5)) == 2 for line in lines)
    shares = np.mean(
        [[x.absolute, x.sign < 0, x.window_start is not None, (x.wavenumbers > 0).sum() == 1] for x in lines], 0
    )
    np.testing.assert_allclose(shares, [0.1, 0.5, 0.1, 0.25], atol=0.03)
    # Two or three of the four terms are offsets, each of variance E[A^2] E[sin^2] = 1/6.
    means = [line(cell_centres([64])).mean() for line in lines if not line.absolute and line.window_start is None]
    assert np.var(means) == pytest.approx(2.25 / 6, rel=0.1)


def test_fields_follow_the_stated_distribution():
    fields = [draw(0, 2, index) for index in range(600)]
    plain = np.array([field(cell_centres([64, 64])) for field in fields if field.window_starts is None])
    assert len(plain) == pytest.approx(300, abs=40)
    temperatures = (np.abs(plain).mean(axis=(1, 2)) / 0.2) ** 2 * 3 / 5
    assert 0.1 < temperatures.min() < 0.5
    assert 9.5 < temperatures.max() < 10
    power = (np.abs(np.fft.fft2(plain / plain.std(axis=(1, 2), keepdims=True))) ** 2).mean(0)
    assert power[1, 1] / power[4, -4] == pytest.approx(4, rel=0.2)  # amplitude |k|^(-1/2)
    assert max(power[0].max(), power[:, 0].max(), power[5:-4].max(), power[:, 5:-4].max()) < 1e-18
