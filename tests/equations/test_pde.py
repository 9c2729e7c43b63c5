import functools

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg

from prelowd_hpc.equations import advection, diffusion
from prelowd_hpc.equations.initial_conditions import draw
from prelowd_hpc.equations.problem import Problem, cell_centres
from prelowd_hpc.experiments.stages.generate import trajectory
from prelowd_hpc.experiments.study.tasks import Generation
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.plugins.equation import Equation


def problem(coefficient, grid, *times):
    return Problem(Domain.plain(len(grid), 1, grid), {"coefficient": coefficient}, *times)


def generation(pde, coefficient, dims, resolution, *others):
    return Generation(Equation.find(pde), coefficient, Domain.plain(dims, 1, [resolution] * dims), *others)


def plane_wave(axes, k=(2, -1, 3)):
    points = np.meshgrid(*axes, indexing="ij")
    return np.sin(2 * np.pi * sum(wavenumber * x for wavenumber, x in zip(k, points, strict=False)) + 0.3)


@pytest.mark.parametrize(
    ("grid", "boundaries"),
    [
        ((40,), ["periodic"]),
        ((12, 15), ["periodic"] * 2),
        ((6, 7, 8), ["periodic"] * 3),
        ((9,), ["wall"]),
        ((9,), ["fixed"]),
        ((7, 6), ["periodic", "wall"]),
        ((6, 7), ["fixed", "fixed"]),
        ((6, 7, 8), ["wall", "periodic", "fixed"]),
        ((6, 7, 5), ["periodic", "fixed", "periodic"]),
    ],
)
def test_diffusion_equals_a_sparse_implicit_euler(grid, boundaries):
    """The cell beyond the first holds the last one's u, or u at a wall, or 2 g - u at a fixed value g."""

    def second_difference(n, kind):
        matrix = scipy.sparse.diags([1, -2, 1], [-1, 0, 1], shape=(n, n), dtype=float).tolil()
        for end in (0, -1):
            matrix[end, ~end if kind == "periodic" else end] += -1 if kind == "fixed" else 1
        return matrix * n**2

    laplacian = functools.reduce(scipy.sparse.kronsum, map(second_difference, grid[::-1], boundaries[::-1]))
    step = scipy.sparse.linalg.factorized((scipy.sparse.identity(laplacian.shape[0]) - 0.04 * 0.01 * laplacian).tocsc())
    ends = tuple((axis, "u", 1.0 + axis, -0.5) for axis, kind in enumerate(boundaries) if kind == "fixed")
    source, cells = np.zeros(grid), np.indices(grid)
    for axis, _, low, high in ends:
        source += 2 * grid[axis] ** 2 * (low * (cells[axis] == 0) + high * (cells[axis] == grid[axis] - 1))
    u = start = np.random.default_rng(0).normal(size=grid)
    domain = Domain(tuple(boundaries), grid=grid, fixed_values=ends)
    for snapshot in diffusion.solve(lambda axes: start, Problem(domain, {"coefficient": 0.04}, 0.05, 4, 0.01)):
        np.testing.assert_allclose(snapshot, u.reshape(grid), atol=1e-12)
        for _ in range(5):
            u = step(u.ravel() + 0.04 * 0.01 * source.ravel())


def test_between_fixed_values_a_sine_decays_towards_the_straight_line():
    def exact(axes, t=0):
        x, y = np.meshgrid(*axes, indexing="ij")
        return 2 - 3 * x + np.sin(np.pi * x) * np.cos(2 * np.pi * y) * np.exp(-0.02 * 5 * np.pi**2 * t)

    domain = Domain(("fixed", "wall"), grid=(200, 256), fixed_values=((0, "u", 2.0, -1.0),))
    u = diffusion.solve(exact, Problem(domain, {"coefficient": 0.02}, 1, 2, 1e-5))
    np.testing.assert_allclose(u[1], exact(cell_centres(domain.grid), 1), atol=1e-4)


@pytest.mark.parametrize(("grid", "k_squared"), [((512,), 4), ((256, 255), 5)])
def test_a_wave_decays_at_the_heat_equations_rate(grid, k_squared):
    u = diffusion.solve(plane_wave, problem(0.004, grid, 0.5, 3, 1e-5))
    exact = plane_wave(cell_centres(grid)) * np.exp(-0.004 * 4 * np.pi**2 * k_squared)
    np.testing.assert_allclose(u[2], exact, atol=1e-4)


@pytest.mark.parametrize("grid", [(40,), (12, 15), (6, 7, 8)])
def test_advection_moves_a_wave_along_the_diagonal(grid):
    u = advection.solve(plane_wave, problem(0.4, grid, 0.05, 21, 0.05))
    np.testing.assert_allclose(u[7], plane_wave([x - 0.4 * 0.35 for x in cell_centres(grid)]), atol=1e-12)


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_advection_by_whole_cells_rolls_windowed_fields_across_the_seam(dims):
    for index in range(30 if dims == 1 else 6):
        u = trajectory(generation("advection", 1.0, dims, 20, 99, 21, 0.05, None, 0), index)[:, 0]
        np.testing.assert_allclose(u[13], np.roll(u[0], 13, axis=tuple(range(dims))), atol=1e-6)


@pytest.mark.parametrize("dims", [1, 2])
def test_an_initial_condition_is_shared_by_equations_sizes_and_resolutions(dims):
    coarse = trajectory(generation("diffusion", 0.004, dims, 16, 10, 2, 0.05, 0.01, 7), 3)[0, 0]
    fine = trajectory(generation("advection", 0.4, dims, 48, 500, 5, 0.1, None, 7), 3)[0, 0]
    np.testing.assert_allclose(coarse, fine[(slice(1, None, 3),) * dims], atol=1e-6)
    assert not np.allclose(coarse, trajectory(generation("diffusion", 0.004, dims, 16, 10, 2, 0.05, 0.01, 8), 3)[0, 0])


@pytest.mark.parametrize(
    ("pde", "dims", "lines_of", "released"),
    [
        ("diffusion", 1, None, [0.68386704, 0.69694465]),
        ("diffusion", 3, None, [0.010350712, 5.4116636e-06]),
        ("advection", 2, None, [-1.4734236e-06, 0.5380038]),
        ("burgers", 1, 2, [0.024383381, -0.25232673]),
        ("allen-cahn", 1, 3, [-0.569017, -0.14058834]),
    ],
)
def test_data_is_that_of_the_first_release(pde, dims, lines_of, released):
    """Workspaces keep data under ids that have not changed."""
    u = trajectory(generation(pde, 0.02, dims, 10, 9, 3, 0.05, 0.01, 5, 2, lines_of), 3)[-1].ravel()
    np.testing.assert_allclose(u[[len(u) // 3, len(u) // 2 + 3]], released, rtol=3e-7)


def test_lines_follow_the_stated_distribution():
    lines = [draw(np.random.default_rng(index), 1) for index in range(3000)]
    assert all(sum(line.wavenumbers / np.arange(1, 5)) == 2 for line in lines)
    shares = np.mean(
        [[x.absolute, x.sign < 0, x.window_start is not None, (x.wavenumbers > 0).sum() == 1] for x in lines], 0
    )
    np.testing.assert_allclose(shares, [0.1, 0.5, 0.1, 0.25], atol=0.03)
    # Two or three of the four terms are offsets, each of variance E[A^2] E[sin^2] = 1/6.
    means = [line(cell_centres([64])).mean() for line in lines if not line.absolute and line.window_start is None]
    assert np.var(means) == pytest.approx(2.25 / 6, rel=0.1)


def test_fields_follow_the_stated_distribution():
    fields = [draw(np.random.default_rng(index), 2) for index in range(600)]
    plain = np.array([field(cell_centres([64, 64])) for field in fields if field.window_starts is None])
    assert len(plain) == pytest.approx(300, abs=40)
    temperatures = (np.abs(plain).mean(axis=(1, 2)) / 0.2) ** 2 * 3 / 5
    assert 0.1 < temperatures.min() < 0.5
    assert 9.5 < temperatures.max() < 10
    power = (np.abs(np.fft.fft2(plain / plain.std(axis=(1, 2), keepdims=True))) ** 2).mean(0)
    assert power[1, 1] / power[4, -4] == pytest.approx(4, rel=0.2)  # amplitude |k|^(-1/2)
    assert max(power[0].max(), power[:, 0].max(), power[5:-4].max(), power[:, 5:-4].max()) < 1e-18
