"""The CPU's kernels against the FFT formula and the plain modules, in double precision."""

import copy
import ctypes
import gc
import os
import platform
import subprocess
import sys

import pytest
import torch
from helpers import cannot_run, gradients_of
from hypothesis import given
from hypothesis import strategies as st

import prelowd_hpc as pl
from prelowd_hpc import kernels
from prelowd_hpc.architectures.ffno.reference import reference_forward
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.operators.fast_paths import fold_all, holding


@pytest.fixture
def calls(monkeypatch):
    if not kernels.library():
        cannot_run("the kernels were not built")
    names, call = [], kernels.call
    monkeypatch.setattr(kernels, "call", lambda name, *given: names.append(name) or call(name, *given))
    return names


def with_gradients(forward, model, u):
    output = forward(u := u.clone().requires_grad_())
    return [output, *torch.autograd.grad(output.sin().sum(), [u, *model.parameters()])]


def errors(found, expected):
    return [((a.double() - b).norm() / b.norm().clamp_min(1e-6)).item() for a, b in zip(found, expected, strict=True)]


def by_formula(model, u):
    double = copy.deepcopy(model).double()
    return with_gradients(lambda u: reference_forward(double, u), double, u.double())


@given(
    grid=st.lists(st.sampled_from([4, 7, 8, 10, 12]), min_size=1, max_size=3)
    | st.lists(st.sampled_from([68, 75, 132]), min_size=1, max_size=1),
    width=st.sampled_from([3, 16, 20, 72]),
    modes=st.integers(1, 3),
    layers=st.integers(1, 3),
    channels=st.integers(1, 3),
    batch=st.integers(1, 3),
    share_axes=st.booleans(),
    readout=st.sampled_from(["residual", "branch"]),
    threads=st.integers(1, 2),
)
def test_any_shape_equals_the_fft_formula(grid, batch, threads, **settings):
    torch.manual_seed(0)
    model, u = pl.FFNO(len(grid), **settings), torch.randn(batch, settings["channels"], *grid)
    torch.set_num_threads(threads)
    try:
        output, *gradients = errors(with_gradients(model, model, u), by_formula(model, u))
    finally:
        torch.set_num_threads(1)
    assert output < 1e-5
    assert max(gradients) < 5e-3  # a value at the ReLU's kink may fall on either side


@given(
    m=st.sampled_from([1, 5, 8, 33, 257, 300]),
    n=st.sampled_from([16, 32, 48, 112, 288]),
    k=st.sampled_from([1, 7, 32, 47, 256, 301]),
    switches=st.lists(st.booleans(), min_size=5, max_size=5),
)
def test_a_product_of_small_whole_numbers_is_exact_in_either_precision(m, n, k, switches):
    if not kernels.library():
        cannot_run("the kernels were not built")
    by_rows, has_start, has_bias, has_gate, relu = switches
    torch.manual_seed(0)
    a, b, start, gate, bias = (torch.randint(-9, 10, size).float() for size in [(m, k), (k, n), (m, n), (m, n), (n,)])
    expected = a @ b + start * has_start + bias * has_bias
    expected = (expected.relu() if relu else expected) * (gate > 0 if has_gate else 1)
    a, strides = (a, (k, 1)) if by_rows else (a.T.contiguous(), (1, m))
    for rounds in (False, True):
        c = start.clone()
        optional = [one if is_so else None for one, is_so in [(c, has_start), (bias, has_bias), (gate, has_gate)]]
        product = kernels.words(m, n, k, a, *strides, b, n, c, n, *optional, relu, rounds)
        kernels.call("product", ctypes.addressof(product))
        assert torch.equal(c, expected)


def test_large_room_is_lent_again_only_once_nothing_holds_it():
    gc.collect()  # of earlier rooms
    floats = 2**23
    first = kernels.room(floats).fill_(1)
    place, view = first.data_ptr(), first[1:]
    del first
    second = kernels.room(floats).fill_(2)
    assert view.min() == view.max() == 1
    del view
    third = kernels.room(floats - 1)
    assert third.data_ptr() == place
    del third
    assert len(kernels.room(4 * floats).fill_(3)) == 4 * floats
    assert second.min() == second.max() == 2


def test_room_beyond_any_memory_is_a_shortage_of_memory():
    with pytest.raises(MemoryError):
        kernels.room(2**50)


@pytest.mark.parametrize("boundaries", [("wall",), ("wall", "periodic"), ("fixed", "wall"), ("open", "wall", "fixed")])
def test_boundaries_equal_the_modules_called_one_by_one(boundaries, calls):
    torch.manual_seed(0)
    names = ("h", "u", "v", "w")[: 1 + len(boundaries)]
    model = pl.FFNO(Domain(boundaries, names, vectors=(names[1:],)), width=20, modes=4, layers=3, share_axes=False)
    double, u = copy.deepcopy(model).double(), torch.randn(2, len(names), *(8, 9, 12)[: len(boundaries)])
    double.readout.register_forward_hook(lambda *_: None)
    assert max(errors(with_gradients(model, model, u), with_gradients(double, double, u.double()))) < 1e-4
    assert "grid_backward" in calls


@given(
    axes=st.lists(
        st.tuples(st.sampled_from(["wall", "fixed", "periodic"]), st.sampled_from([8, 9, 10, 70])),
        min_size=1,
        max_size=2,
    ),
    has_vector=st.booleans(),
    width=st.sampled_from([3, 16, 72]),
    modes=st.sampled_from([1, 2, 5]),
    share_axes=st.booleans(),
)
def test_cosines_and_sines_of_any_shape_equal_the_modules(axes, has_vector, **settings):
    torch.manual_seed(0)
    boundaries, grid = zip(*axes, strict=True)
    vector = ("u", "v")[: len(grid) * has_vector]
    model = pl.FFNO(Domain(boundaries, ("h", *vector), vectors=(vector,) * has_vector), layers=2, **settings)
    double, u = copy.deepcopy(model).double(), torch.randn(2, 1 + len(vector), *grid)
    double.readout.register_forward_hook(lambda *_: None)
    output, *gradients = errors(with_gradients(model, model, u), with_gradients(double, double, u.double()))
    assert output < 1e-5
    assert max(gradients) < 5e-3


@pytest.mark.parametrize("threads", [1, 2])
def test_the_operations_of_the_products_are_counted_on_all_threads(threads, calls, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    points, width, modes, lanes = 24, 16, 12, kernels.lanes()
    model = pl.FFNO(2, width=width, modes=modes, layers=1, readout="branch").requires_grad_(False)
    kernels.call("operations_done")
    model(torch.randn(1, 1, points, points))
    of_an_axis = 2 * points**2 * width * 2 * modes // 4 + points * modes * 3 * width**2
    pointwise = points**2 * (width + width * 2 * width + 2 * width * lanes)
    assert kernels.call("operations_done") == 2 * (2 * of_an_axis + pointwise)


@pytest.mark.parametrize(("dims", "kernel"), [(1, "line_backward"), (2, "grid_backward")])
def test_a_users_own_loop_and_the_trainer_take_the_kernels_unless_a_layer_is_watched(dims, kernel, calls):
    model, u = pl.FFNO(dims, width=4, modes=3), torch.randn(2, 1, *[8] * dims)
    model(u).sum().backward()
    gradients_of(model, u, u, 2)
    assert calls.count(kernel) == 2
    calls.clear()
    model.layers[1].ff1.register_forward_hook(lambda *_: None)
    model(u).sum().backward()
    assert not calls


@pytest.mark.parametrize("dims", [1, 2])
def test_a_gradient_can_be_differentiated_again(dims, calls):
    torch.manual_seed(0)
    model, u = pl.FFNO(dims, width=4, modes=3, layers=2), torch.randn(2, 1, *[8] * dims, requires_grad=True)

    def penalty(output):
        slope = torch.autograd.grad(output.square().sum(), u, create_graph=True)[0]
        return torch.autograd.grad(slope.square().sum(), list(model.parameters()))

    assert max(errors(penalty(model(u)), penalty(reference_forward(model, u)))) < 1e-4
    assert calls


@pytest.mark.parametrize(("grid", "width"), [((40,), 32), ((12, 9), 48), ((10, 7), 150), ((5, 4, 6), 64)])
def test_products_in_bf16_are_as_near_as_its_eight_bits_allow(grid, width, calls):
    torch.manual_seed(0)
    model, u = pl.FFNO(len(grid), width=width, modes=3, layers=3), torch.randn(5, 1, *grid)
    expected = by_formula(model, u)
    with holding(fold_all(model, "native", torch.bfloat16, grid)):
        output, *gradients = errors(with_gradients(model, model, u), expected)
    assert output < 2**-8
    assert max(gradients) < 0.06
    assert (output > 1e-5) == kernels.has_bf16()


@pytest.mark.slow
@pytest.mark.parametrize("build", ["avx2", "default"] if platform.machine() == "x86_64" else [])
def test_the_builds_for_lesser_processors_pass_these_tests(build):
    environment = os.environ | {"ATEN_CPU_CAPABILITY": build}
    check = f"from prelowd_hpc import kernels; assert kernels.library().name == {build!r}; import pytest, sys"
    chosen = [__file__, "-m", "not slow", "-p", "no:cacheprovider"]
    done = subprocess.run(
        [sys.executable, "-c", f"{check}; sys.exit(pytest.main({chosen}))"], env=environment, capture_output=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_without_the_kernels_torch_computes_the_same(monkeypatch, calls):
    torch.manual_seed(0)
    model, u = pl.FFNO(2, width=8, modes=3), torch.randn(2, 1, 8, 8)
    monkeypatch.setenv("PRELOWD_KERNELS", "off")
    monkeypatch.setattr(kernels, "library", kernels.library.__wrapped__)
    assert max(errors(with_gradients(model, model, u), by_formula(model, u))) < 1e-4
    assert not calls
