"""The FFNO on a line against the whole network on the plane wave that the line stands for."""

import numpy as np
import pytest
import torch

from prelowd_hpc.architectures.ffno.ffno import FFNO
from prelowd_hpc.architectures.ffno.plane_waves import (
    ChebyshevWeights,
    PlaneWaveFFNO,
    fourier_weights,
    was_trained_on_plane_waves,
)
from prelowd_hpc.numerics.directions import rotation_in_sequence
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.operators.fast_paths import fold_all, holding

POINTS, CHANNELS = 20, ("h", "u", "v", "w")


def smooth_ffno(domain, **options):
    torch.manual_seed(0)
    model = FFNO(domain, width=8, modes=7, layers=3, scale="channels", predicts="change", **options).double()
    with torch.no_grad():
        for weight in fourier_weights(model):
            weight.copy_(3 * (weight.flatten(2) @ ChebyshevWeights(7).projection).view_as(weight))
    return model


def line_and_wave(wave_vector, **options):
    """A model, its line model for u = f(p . x), a profile f, and each grid point's place on the line."""
    dims = len(wave_vector)
    names = CHANNELS[: dims + 1]
    domain = Domain(("periodic",) * dims, names, (POINTS,) * dims, (names[1:],))
    model = smooth_ffno(domain, **options)
    # The line has a period of 1 / |p|, so that its mode j has the wave vector j p.
    length = np.linalg.norm(wave_vector)
    line = PlaneWaveFFNO(model, domain.reduced(1, names, [POINTS]), [length] * dims)
    places = np.tensordot(wave_vector, np.indices(domain.grid), 1) % POINTS
    return model, line, np.array(wave_vector) / length, torch.randn(2, dims + 1, POINTS).double(), places


@pytest.mark.parametrize("share_axes", [False, True])
@pytest.mark.parametrize("wave_vector", [(1, 0), (1, 1), (-1, 1), (1, -1, 1), (0, 1, -1)])
def test_the_line_equals_the_whole_network_on_a_plane_wave(wave_vector, share_axes):
    model, line, direction, profile, places = line_and_wave(wave_vector, share_axes=share_axes)
    line.aim(direction)
    torch.testing.assert_close(line(profile)[..., places], model(profile[..., places]))
    assert (line(profile) - profile).abs().max() > 0.1


def test_a_steep_wave_meets_each_axis_at_its_own_wavenumber():
    """Along y the wave (1, 2) has twice the wavenumbers, so that axis needs twice the points not to alias."""
    model, line, direction, profile, _ = line_and_wave((1, 2), share_axes=False)
    line.aim(direction)
    places = np.add.outer(np.arange(POINTS), np.arange(2 * POINTS)) % POINTS
    torch.testing.assert_close(line(profile)[..., places], model(profile[..., places]))


def test_vectors_turn_with_the_wave():
    model, line, direction, profile, places = line_and_wave((1, 1), share_axes=False)
    line.aim(direction, np.array([[1, -1], [1, 1]]) / np.sqrt(2))

    def on_the_axes(u):
        h, along, across = u.unbind(1)
        return torch.stack([h, (along - across) / np.sqrt(2), (along + across) / np.sqrt(2)], 1)[..., places]

    torch.testing.assert_close(on_the_axes(line(profile)), model(on_the_axes(profile)))


def test_the_kernels_give_the_whole_network_s_gradients():
    model, line, direction, profile, places = line_and_wave((1, -1), share_axes=False)
    expected = torch.autograd.grad(model(profile[..., places]).square().mean(), list(model.parameters()))
    line.float().aim(direction)
    with holding(fold_all(line, "native", None, ())):
        found = torch.autograd.grad(line(profile.float()).square().mean(), list(model.parameters()))
    for ours, whole in zip(found, expected, strict=True):
        if whole.ndim == 4:  # Fourier weights move only along their series
            whole = (whole.flatten(2) @ ChebyshevWeights(7).projection).view_as(whole)
        torch.testing.assert_close(ours.double(), whole, atol=1e-4, rtol=1e-3)


def test_a_line_between_walls_equals_the_network_in_a_basin():
    domain = Domain(("wall", "wall"), CHANNELS[:3], (12, 10), (CHANNELS[1:3],))
    model = smooth_ffno(domain, share_axes=False, images=True)
    line = PlaneWaveFFNO(model, domain.reduced(1, domain.channels, [12]), [1, 1])
    line.aim(np.array([1.0, 0.0]))
    profile = torch.randn(2, 3, 12).double() * torch.tensor([1, 1, 0])[:, None]  # no flow into the other walls
    torch.testing.assert_close(
        *(
            u.expand(-1, -1, -1, 10)
            for u in (line(profile)[..., None], model(profile[..., None].expand(-1, -1, -1, 10)))
        )
    )


def test_weights_between_the_modes_follow_a_smooth_symbol():
    def symbol(k):  # of a step of advection and diffusion
        return np.exp(-0.13j * k - 0.004 * k**2)[:, None].view(float).ravel()

    between = np.array([-14.7, -0.3, 2.5, 9.1])
    found = symbol(np.arange(16.0)) @ ChebyshevWeights(16).interpolation(between)
    np.testing.assert_allclose(found, symbol(between), atol=1e-4)


def test_only_weights_on_their_series_count_as_trained_on_plane_waves():
    assert was_trained_on_plane_waves(smooth_ffno(Domain.plain(2)).float())
    assert not was_trained_on_plane_waves(FFNO(2, width=8, modes=7))


@pytest.mark.parametrize("dims", [2, 3])
def test_rotations_are_proper_and_cover_all_directions(dims):
    rotations = np.stack([rotation_in_sequence(dims, number) for number in range(400)])
    np.testing.assert_allclose(np.linalg.det(rotations), 1)
    np.testing.assert_allclose(rotations @ rotations.swapaxes(1, 2) - np.eye(dims), 0, atol=1e-12)
    np.testing.assert_allclose(rotations.mean(0), 0, atol=0.03)
    np.testing.assert_allclose((rotations**2).mean(0), 1 / dims, atol=0.02)
