import copy

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import DATA, flip_byte, gradients_of, trains
from hypothesis import given
from hypothesis import strategies as st

import prelowd_hpc as pl
from prelowd_hpc.architectures.ffno.reference import reference_forward
from prelowd_hpc.errors import DamagedError, InputError
from prelowd_hpc.evaluation.errors import relative_error
from prelowd_hpc.operators.fast_paths import fold_all, holding
from prelowd_hpc.operators.transfer import freeze

REFERENCES = ["1d", "1d-residual", "2d-shared", "2d-residual", "2d-per-axis-odd", "3d-nyquist"]


def load_reference(name, dtype):
    arrays = {key: torch.from_numpy(value) for key, value in np.load(DATA / "ffno" / f"{name}.npz").items()}
    weights = {key.removeprefix("weights/"): value for key, value in arrays.items() if key.startswith("weights/")}
    width, _, modes, _ = weights["layers.0.fourier.0"].shape
    model = pl.FFNO(
        arrays["input"].ndim - 2,
        width=width,
        modes=modes,
        layers=sum(key.endswith("ff1.bias") for key in weights),
        share_axes="layers.0.fourier.1" not in weights,
        readout="residual" if "residual" in name else "branch",
    ).to(dtype)
    model.load_state_dict(weights)
    return model, arrays["input"].to(dtype), arrays["target"].to(dtype), arrays


def folded(model, u, form="native"):
    with holding(fold_all(model, form, None, u.shape[2:])):
        return model(u)


def by_modules(model, u):
    calls = []
    with model.readout.register_forward_hook(lambda *_: calls.append(1)):
        output = model(u)
    assert calls
    return output


def assert_near(actual, expected, tolerance):
    assert (actual.double() - expected).abs().max() <= tolerance * expected.abs().max()


def assert_gradients_near(model, arrays, tolerance):
    for name, weight in model.named_parameters():
        assert_near(weight.grad, arrays[f"grads/{name}"], tolerance)


@pytest.mark.parametrize("name", REFERENCES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-4)])
@pytest.mark.parametrize("path", ["native", "plain", "modules", "fft"])
def test_outputs_and_gradients_match_the_authors_model(name, dtype, tolerance, path):
    model, u, target, arrays = load_reference(name, dtype)
    output = {"fft": reference_forward, "native": folded, "modules": by_modules}.get(path, pl.FFNO.forward)(model, u)
    loss = relative_error(output, target).mean()
    loss.backward()
    assert_near(output, arrays["output"], tolerance)
    assert_near(loss, arrays["loss"], tolerance)
    assert_gradients_near(model, arrays, tolerance)


@pytest.mark.parametrize("name", REFERENCES)
@pytest.mark.parametrize("piece", [1, 2, 3])
def test_a_batch_in_pieces_has_the_whole_batchs_gradients(name, piece):
    model, u, target, arrays = load_reference(name, torch.float64)
    assert_near(gradients_of(model, u, target, piece), arrays["loss"], 1e-9)
    assert_gradients_near(model, arrays, 1e-9)


@pytest.mark.parametrize("name", ["1d-residual", "2d-shared", "2d-residual"])
@pytest.mark.parametrize("config", [f"C{number}" for number in range(9)])
def test_freezing_weights_leaves_the_gradients_of_the_others(name, config):
    model, u, target, arrays = load_reference(name, torch.float64)
    freeze(model, trains(config))
    gradients_of(model, u, target, 2)
    for key, weight in model.named_parameters():
        if weight.requires_grad:
            assert_near(weight.grad, arrays[f"grads/{key}"], 1e-9)
        else:
            assert weight.grad is None


@pytest.mark.parametrize("name", REFERENCES)
def test_the_form_for_half_precision_is_the_same_function(name):
    model, u, target, arrays = load_reference(name, torch.float64)
    output = folded(model, u, "half")
    relative_error(output, target).mean().backward()
    assert_near(output, arrays["output"], 1e-9)
    assert_gradients_near(model, arrays, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["1d-residual", "2d-per-axis-odd"])
def test_compiled_and_padded_gradients_match_too(name):
    model, u, target, arrays = load_reference(name, torch.float32)
    assert_near(gradients_of(model, u, target, 16, compiled=True), arrays["loss"], 1e-4)  # 3 samples, padded to 4
    assert_gradients_near(model, arrays, 1e-4)


def test_the_public_model_is_one_graph():
    model, u, _, arrays = load_reference("2d-residual", torch.float64)
    assert_near(torch.compile(model, fullgraph=True, backend="aot_eager")(u), arrays["output"], 1e-9)


@pytest.mark.parametrize("forward", [pl.FFNO.forward, folded, by_modules])
@given(
    grid=st.lists(st.integers(4, 9), min_size=1, max_size=3),
    modes=st.integers(1, 3),
    layers=st.integers(1, 3),
    channels=st.integers(1, 3),
    batch=st.integers(1, 2),
    share_axes=st.booleans(),
    readout=st.sampled_from(["residual", "branch"]),
)
def test_any_shape_equals_the_fft_formula(forward, grid, batch, **settings):
    torch.manual_seed(0)
    model = pl.FFNO(len(grid), width=4, **settings).double()
    u = torch.randn(batch, settings["channels"], *grid, dtype=torch.float64, requires_grad=True)
    outputs = forward(model, u), reference_forward(model, u)
    torch.testing.assert_close(*outputs, rtol=0, atol=1e-12)
    with torch.no_grad():
        assert torch.equal(forward(model, u), outputs[0])
    gradients = [torch.autograd.grad(output.square().sum(), [u, *model.parameters()]) for output in outputs]
    torch.testing.assert_close(*gradients, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_the_papers_model_has_its_parameter_count_and_xaviers_spread(dims):
    model = pl.FFNO(dims)
    assert sum(weight.numel() for weight in model.parameters()) == 2_361_217
    assert model.state_dict()["layers.0.fourier.0"].std() == pytest.approx((2 / (2 * 128 * 16 * 2)) ** 0.5, rel=0.01)


@pytest.mark.parametrize("share_axes", [True, False])
def test_transfer_copies_the_weights_to_every_axis_and_shares_no_storage(share_axes):
    source = pl.FFNO(1, width=4, modes=3, layers=2, share_axes=share_axes)
    original, moved = copy.deepcopy(source.state_dict()), pl.transfer(source, dims=3)
    assert sum("fourier" in name for name in moved.state_dict()) == (2 if share_axes else 6)
    for name, weight in moved.state_dict().items():
        assert torch.equal(weight, original[name[:-1] + "0" if "fourier" in name else name])
        weight.add_(1)
    torch.testing.assert_close(source.state_dict(), original, rtol=0, atol=0)
    assert moved(torch.randn(2, 1, 5, 6, 7)).shape == (2, 1, 5, 6, 7)


def test_a_saved_model_loads_with_nothing_else_and_is_plain_safetensors():
    model = pl.FFNO(2, width=4, modes=3, layers=2, channels=2, share_axes=False, readout="branch")
    pl.save_model(model, "m.safetensors")
    u = torch.randn(2, 2, 8, 9)
    assert torch.equal(pl.load_model("m.safetensors")(u), model(u))
    assert safetensors.torch.load_file("m.safetensors").keys() == model.state_dict().keys()


@pytest.mark.parametrize("position", [0, 70, 200, -1])
def test_a_flipped_bit_in_a_model_file_is_named(tmp_path, position):
    pl.save_model(pl.FFNO(width=4, modes=3), "m.safetensors")
    flip_byte(tmp_path / "m.safetensors", position)
    with pytest.raises(DamagedError, match=r"m\.safetensors"):
        pl.load_model("m.safetensors")


def test_an_input_that_does_not_fit_is_explained():
    with pytest.raises(InputError, match="at least 30 points"):
        pl.FFNO(width=4)(torch.zeros(1, 1, 16))
    with pytest.raises(InputError, match="2 grid axes"):
        pl.FFNO(2, width=4)(torch.zeros(1, 1, 64))
