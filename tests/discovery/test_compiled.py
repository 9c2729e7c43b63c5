"""Forecasts of smooth equations: stencils, the fused spectral scheme, and the control of their errors."""

import dataclasses

import numpy as np
import pytest
import scipy.integrate
import torch
from helpers import invoke

import prelowd_hpc as pl
from prelowd_hpc.discovery.equation import Diagnosis, Discretization, Equation
from prelowd_hpc.discovery.lift import lifted
from prelowd_hpc.discovery.model import EquationModel
from prelowd_hpc.discovery.right_hand_side import RightHandSide
from prelowd_hpc.discovery.terms import Part, Term, Variable, monomial_of
from prelowd_hpc.evaluation.rollouts import predictor
from prelowd_hpc.kernels import spectral
from prelowd_hpc.kernels.stencil import StencilKernel
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.numerics.etdrk import ETDRK21, ETDRK32, ETDRK43, etdrk4_weights
from prelowd_hpc.numerics.stencils import central_weights


def model_of(domain, terms, spacing, dt, *boundaries, **settings):
    """Each term is (field, coefficient, order of the derivative, factors) on a line. It is lifted to the boundaries."""
    blank = Equation(domain, (), dict.fromkeys(domain.channels, (-1.0, 1.0)), 1.0, 1e9, **settings)
    parts = [Term((Part(field, (0,) * order, monomial_of(*factors)),)) for field, _, order, factors in terms]
    line = blank.with_terms(parts, [one[1] for one in terms])
    target = dataclasses.replace(domain.extended([8] * len(boundaries)), boundaries=boundaries)
    return EquationModel(lifted(line, target), spacing, dt).requires_grad_(False)


def growth(cells, dt, *boundaries):
    """u_t = 0.01 (Laplacian of u + |grad u|^2), whose exp(u) obeys the heat equation (Cole and Hopf)."""
    terms = [("u", 0.01, 2, "u"), ("u", 0.01, 0, [Variable("u", (0,))] * 2)]
    return model_of(Domain(("periodic",)), terms, [1 / cells] * len(boundaries), dt, *boundaries)


def grown(cells, dims, time, waves=1):
    factor = np.cos(2 * np.pi * waves * (np.arange(cells) + 0.5) / cells)
    mode = np.prod(np.meshgrid(*[factor] * dims), 0)
    return torch.from_numpy(np.log(1 + 0.5 * mode * np.exp(-0.04 * dims * (np.pi * waves) ** 2 * time))[None, None])


def refuse(*_, **__):
    raise AssertionError("This solver should not have been used.")


def test_the_stencils_have_fornbergs_weights():
    assert central_weights(1, 8) == pytest.approx([4 / 5, -1 / 5, 4 / 105, -1 / 280])
    assert central_weights(4, 4) == pytest.approx([-13 / 2, 2, -1 / 6])


@pytest.mark.parametrize("boundaries", [("periodic", "wall"), ("wall", "periodic", "wall")])
def test_stencils_solve_a_resolved_field_on_any_number_of_threads(boundaries, monkeypatch):
    monkeypatch.setattr(EquationModel, "_spectral_solver", refuse)
    model, dims = growth(70 if len(boundaries) == 2 else 36, 0.01, *boundaries), len(boundaries)
    start = grown(round(1 / model.spacing[0]), dims, 0).float().repeat(2, *[1] * (dims + 1))
    u = model(start)
    torch.testing.assert_close(u[:1], grown(u.shape[-1], dims, 0.01).float(), atol=1e-6, rtol=0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert torch.equal(model(start), u)


def test_a_field_that_stencils_do_not_resolve_is_solved_spectrally_unless_the_tolerance_allows_them(monkeypatch):
    model = growth(70, 0.01, "periodic", "wall")
    start, truth = (torch.cat([grown(70, 2, time), grown(70, 2, time, waves=7)]).float() for time in (0, 0.01))
    u, rough = model(start), model.with_tolerance(0.1)(start)
    assert torch.equal(u[:1], model(start[:1]))
    change = (truth - start)[1].norm()
    assert (u - truth)[1].norm() / change < 1e-3 < (rough - truth)[1].norm() / change < 0.1


def test_the_datas_own_central_differences_are_kept_with_vectors_at_walls(monkeypatch):
    terms = [("p", -1, 1, "u"), ("p", -0.3, 1, "pu"), ("u", -1, 1, "p"), ("u", 0.1, 2, "u"), ("p", -0.2, 0, "ppp")]
    domain, settings = Domain(("wall",), ("p", "u"), vectors=(("u",),)), {"discretization": Discretization(1.0)}
    model = model_of(domain, terms, [1, 1.5], 1.0, "wall", "wall", **settings).with_tolerance(1e-6).double()
    start = np.random.default_rng(0).normal(size=(3, 9, 7)) / 3

    def neighbours(values, axis, sign):
        lines = np.moveaxis(values, axis, 0)
        lines = np.concatenate([sign * lines[:1], lines, sign * lines[-1:]])
        return np.moveaxis(lines[:-2], 0, axis), np.moveaxis(lines[2:], 0, axis)

    def rate(_, y):
        p, *velocity = y.reshape(start.shape)
        rates = [-0.2 * p**3, 0, 0]
        for axis, h in enumerate([1, 1.5]):
            rates[0] += np.subtract(*neighbours(velocity[axis] * (1 + 0.3 * p), axis, -1)) / (2 * h)
            rates[1 + axis] += np.subtract(*neighbours(p, axis, 1)) / (2 * h)
            for place, one in enumerate(velocity):
                rates[1 + place] += 0.1 * (sum(neighbours(one, axis, 1 - 2 * (place == axis))) - 2 * one) / h**2
        return np.ravel(rates)

    expected = scipy.integrate.solve_ivp(rate, (0, 1), start.ravel(), rtol=1e-10, atol=1e-12).y[:, -1]
    monkeypatch.setattr(EquationModel, "_spectral_solver", refuse)
    np.testing.assert_allclose(model(start[None]).ravel(), expected, atol=1e-6)


def assert_the_kernel_equals_torch(model, start, monkeypatch, atol=1e-10):
    """Torch has its own FFTs, and the same steps."""
    with monkeypatch.context() as patch:
        patch.setattr(RightHandSide, "nonlinear", refuse)
        patch.setattr(StencilKernel, "begin", refuse)
        u = model(start)
        patch.setattr(spectral, "_FEWEST_SHARED_POINTS", 0)
        for threads in (2, 3):  # of a batch of three, two threads share each sample, and three take one each
            patch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
            assert torch.equal(model(start), u)
        assert torch.equal(model(start[1:2]), u[1:2])
    monkeypatch.setenv("PRELOWD_KERNELS", "off")
    torch.testing.assert_close(model(start), u, atol=atol, rtol=0)


def white_noise(*shape):
    return torch.randn(3, *shape, generator=torch.Generator().manual_seed(0)).double()


@pytest.mark.parametrize(
    ("grid", "tolerance", "vector_bytes", "dtype"),
    [
        ((16, 15), 1e-3, 64, torch.float64),
        ((62, 20), 0.1, 32, torch.float64),
        ((35, 306), 0.5, 16, torch.float64),  # three passes
        ((12, 18, 9), 0.1, 64, torch.float64),
        ((1, 2), 1e-3, 64, torch.float64),
        ((48, 40), 0.5, 64, torch.float32),
    ],
)
def test_a_stiff_equation_takes_the_compiled_spectral_scheme(grid, tolerance, vector_bytes, dtype, monkeypatch):
    forcing, saturation = Variable("sin(a0 * 0.3926990817)", arguments=("x",)), Variable("a0 / (2 + a0**2)", (), ("v",))
    terms = [("u", -1, 2, "u"), ("u", -30, 4, "u"), ("u", -0.5, 1, "uu"), ("u", 0.2, 1, "v"), ("v", 0.1, 0, [forcing])]
    terms += [("v", -0.3, 0, [saturation]), ("v", 0.1, 0, ""), ("u", 0.2, 0, [Variable("v", (0,))] * 2)]
    terms += [("v", 0.3, 3, "v")]
    settings, periodic = {"discretization": Discretization(dealias=2 / 3)}, ["periodic"] * len(grid)
    model = model_of(Domain(("periodic",), ("u", "v")), terms, [1] * len(grid), 0.5, *periodic, **settings)
    monkeypatch.setattr(spectral, "vector_bytes", lambda: vector_bytes)
    spectral.spectral_library.cache_clear()
    model, start = model.with_tolerance(tolerance).to(dtype), white_noise(2, *grid).to(dtype)
    assert_the_kernel_equals_torch(model, start, monkeypatch, 1e-10 if dtype == torch.float64 else 1e-5)


def test_the_compiled_spectral_scheme_takes_walls(monkeypatch):
    terms = [("p", -1, 1, "u"), ("u", -1, 1, "p"), ("u", -0.5, 1, "uu"), ("u", -30, 4, "u")]
    model = model_of(Domain(("wall",), ("p", "u"), vectors=(("u",),)), terms, [1, 1.5], 0.5, "wall", "periodic")
    assert_the_kernel_equals_torch(model.double(), white_noise(3, 9, 10), monkeypatch)


def test_the_compiled_spectral_scheme_takes_an_equation_without_products(monkeypatch):
    terms = [("p", -1, 1, "u"), ("u", -1, 1, "p"), ("u", -30, 4, "u")]
    model = model_of(Domain(("periodic",), ("p", "u"), vectors=(("u",),)), terms, [1, 1], 0.5, "periodic", "periodic")
    monkeypatch.setattr("prelowd_hpc.discovery.model.finite_differences", lambda *_: None)
    assert_the_kernel_equals_torch(model.double(), white_noise(3, 8, 8), monkeypatch)


def test_the_compiled_spectral_scheme_projects_incompressible_flow_and_forgives_noise(monkeypatch):
    domain, noisy = Domain(("periodic",), vectors=(("u",),)), Diagnosis(noise=0.2)
    settings = {"incompressible": ("u",), "discretization": Discretization(dealias=2 / 3), "diagnosis": noisy}
    model = model_of(domain, [("u", -1, 1, "uu"), ("u", 0.01, 2, "u")], [1] * 3, 0.5, *["periodic"] * 3, **settings)
    model = EquationModel(dataclasses.replace(model.equation(), band=1.0), model.spacing, 0.5, 1).requires_grad_(False)
    assert_the_kernel_equals_torch(model.double(), 2 * white_noise(3, 10, 8, 12), monkeypatch)


def test_a_sample_that_blows_up_harms_no_other_nor_a_later_call():
    model = model_of(Domain(("periodic",)), [("u", 1, 0, "uu"), ("u", -30, 4, "u")], [1, 1], 1.0, *["periodic"] * 2)
    predict, start = predictor(model, (10, 10)), torch.tensor([50, 0.2]).view(2, 1, 1, 1).expand(-1, -1, 10, 10)
    for u in (predict(start), predict(start)):
        assert not u[0].isfinite().any()
        torch.testing.assert_close(u[1], start[1] / (1 - start[1]), rtol=1e-4, atol=0)


def test_a_grid_with_a_large_prime_is_left_to_torch():
    model = growth(37, 0.01, "periodic", "periodic").with_tolerance(1e-6)
    torch.testing.assert_close(model(grown(37, 2, 0, waves=2)).float(), grown(37, 2, 0.01, waves=2).float())


@pytest.mark.parametrize(("pair", "order"), [(ETDRK21, 2), (ETDRK32, 3), (ETDRK43, 4)])
def test_each_embedded_pair_has_its_order_and_an_estimate_of_one_less(pair, order):
    """The logistic equation v' = 2 v - v^2, from 0.3."""

    def errors(dt):
        v = np.array([0.3])
        new, estimate, _ = pair.step(v, -(v**2), lambda v: -(v**2), etdrk4_weights(np.array([2.0]), dt, np))
        return np.abs([*new - 2 / (1 + (2 / 0.3 - 1) * np.exp(-2 * dt)), *estimate])

    assert np.log2(errors(0.02) / errors(0.01)) == pytest.approx([order + 1, order], abs=0.2)


@pytest.mark.parametrize("dims", [1, 2])
def test_a_start_that_is_stiffer_than_the_data_gets_shorter_steps_and_the_others_do_not(dims):
    """u_t = -u^3, for which the data asked for no substeps."""
    model = model_of(Domain(("periodic",)), [("u", -1, 0, "uuu")], [1] * dims, 1.0, *["periodic"] * dims)
    start = torch.tensor([0.1, 1, 3]).view(-1, *[1] * (dims + 1)).expand(-1, 1, *[8] * dims)
    u = model(start)
    torch.testing.assert_close(u, start / (1 + 2 * start**2).sqrt(), rtol=1e-4, atol=0)
    assert torch.equal(model(start[:1]), u[:1])


def test_the_gradients_path_gives_the_same_forecast():
    model, start = growth(70, 0.01, "periodic", "wall"), grown(70, 2, 0).float()
    u = model(start.clone().requires_grad_())
    assert u.requires_grad
    torch.testing.assert_close(u.detach(), model(start), atol=2e-6, rtol=0)


def test_on_a_coarser_grid_the_datas_dealiasing_removes_no_wave_that_the_data_had():
    settings = {"discretization": Discretization(dealias=0.5)}
    fine = model_of(Domain(("periodic",)), [("u", -1, 0, "uuu")], [1.0], 0.2, "periodic", **settings)
    coarse, start = (
        fine._adapted(fine.domain, [2.0], 1.0),
        torch.cos(2 * torch.pi * 5 / 16 * torch.arange(16))[None, None],
    )
    torch.testing.assert_close(coarse(start), start / (1 + 0.4 * start**2).sqrt(), atol=1e-4, rtol=0)


def test_a_tolerance_is_saved_and_a_bad_one_refused():
    model = growth(70, 0.01, "periodic", "wall")
    with pytest.raises(pl.PrelowdError, match="between 0 and 1"):
        model.with_tolerance(0)
    assert Equation.from_dict(model.with_tolerance(0.01).equation().to_dict()).step_tolerance == 0.01


def test_predict_takes_a_tolerance_for_an_equation_alone():
    np.save("start.npy", start := 4 * grown(16, 2, 0).numpy()[None])
    model = model_of(Domain(("periodic",)), [("u", -1, 0, "uuu")], [1, 1], 0.05, "periodic", "periodic")
    pl.save_model(model, "pde.safetensors")
    pl.save_model(pl.FFNO(2, width=4, modes=3), "network.safetensors")
    given = ["start.npy", "--axes", "ntcxy", "--steps", 1, "-o", "forecast.npy", "--tolerance"]
    assert "fixed steps" in invoke("predict", "network.safetensors", *given, 0.5, expect=2).stderr
    assert "between 0 and 1" in invoke("predict", "pde.safetensors", *given, 5, expect=2).stderr
    errors = []
    for tolerance in (1e-4, 0.5):
        invoke("predict", "pde.safetensors", *given, tolerance)
        errors.append(abs(np.load("forecast.npy")[:, 1:] - start / np.sqrt(1 + 0.1 * start**2)).max())
    assert errors[0] < 1e-5 < 1e-4 < errors[1] < 0.01
