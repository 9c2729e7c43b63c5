"""What every architecture, method and metric must do. A new built-in one is tested here without being named."""

import ast
import dataclasses
import re
from pathlib import Path

import pytest
import torch
from helpers import REPOSITORY, blocks_of, folder_of, gradients_of, results, run_in_process, tiny, trains

import prelowd_hpc as pl
from prelowd_hpc.evaluation.errors import relative_error
from prelowd_hpc.io.shards import ShardedDataset
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.operators.building import build_operator
from prelowd_hpc.operators.transfer import freeze, groups_of
from prelowd_hpc.plugins.architecture import GROUPS, Architecture, ModelSpec
from prelowd_hpc.plugins.code import Code
from prelowd_hpc.plugins.equation import Equation
from prelowd_hpc.plugins.method import Method, built_in_configs
from prelowd_hpc.plugins.metric import Metric

SIZES = {"width": 4, "modes": 3, "layers": 3, "share_axes": False, "readout": "residual"}
MINE = Architecture("mine", Code(path="mine.py", code=blocks_of("docs/how-to/plugins.md", "python")[0]))
ARCHITECTURES = Architecture.built_in() | {"mine": MINE}
MOVING = [kind for kind, part in ARCHITECTURES.items() if part.moves]
GRIDS = [(8,), (6, 7), (4, 5, 6)]


def model_of(kind, domain, **units):
    torch.manual_seed(0)
    part = ARCHITECTURES[kind]
    options = part.options({key: SIZES[key] for key in part.traits.settings}, "options")
    return build_operator(ModelSpec(part, options, **units), domain).double()


def field(grid, batch=3, channels=2):
    return torch.randn(batch, channels, *grid, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("grid", GRIDS, ids=len)
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_an_architecture_commutes_with_shifts_keeps_samples_apart_and_trains_every_weight(kind, grid):
    model, u = model_of(kind, Domain.plain(len(grid), 2, grid)), field(grid)
    output = model(u)
    torch.testing.assert_close(model(u.roll(2, -1)), output.roll(2, -1))
    torch.testing.assert_close(model(u[1:2]), output[1:2])
    expected = torch.autograd.grad(relative_error(output, u).mean(), list(model.parameters()))
    gradients_of(model, u, u, batch_size=2)
    torch.testing.assert_close([weight.grad for weight in model.parameters()], list(expected))
    assert all(gradient.any() for gradient in expected)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_an_architecture_with_walls_and_inputs_comes_back_from_its_file(kind):
    domain = Domain(("wall", "open"), ("a", "b", "c"), (6, 7), (("a", "b"),), parameters=("c",))
    model, u = model_of(kind, domain, scale="channels", predicts="change"), field((6, 7), channels=3)
    model.channel_std.uniform_(1, 2)
    model.change_std.uniform_(1, 2)
    pl.save_model(model, "m.safetensors")
    Path("mine.py").write_text(MINE.code.code)
    loaded = pl.load_model("m.safetensors", code="mine.py")
    assert loaded.domain == domain
    assert torch.equal(loaded(u), model(u))
    assert torch.equal(loaded(u)[:, 2], u[:, 2])


@pytest.mark.parametrize("kind", MOVING)
def test_groups_are_disjoint_and_each_configuration_leaves_its_own_to_train(kind):
    model = model_of(kind, Domain.plain(2, 2, (6, 6)))
    filed = groups_of(model)
    assert {group for (group,) in filed.values()} > {"first.fourier", "first.ff", "last.fourier", "last.ff"}
    freeze(model, trains("C7"))
    for name, weight in model.network.named_parameters():
        assert weight.requires_grad == (filed[name][0] in ("first.fourier", "last.ff") or filed[name][0] not in GROUPS)


@pytest.mark.parametrize(("start", "end"), [(1, 1), (1, 2), (1, 3), (2, 3)])
@pytest.mark.parametrize("kind", MOVING)
def test_a_moved_model_depends_on_its_source_alone_and_treats_new_axes_like_the_first(kind, start, end):
    source, u = model_of(kind, Domain.plain(start, 2, (6,) * start)), field((6,) * end)
    moved = pl.transfer(source, end)
    torch.manual_seed(5)
    assert torch.equal(pl.transfer(source, end)(u), moved(u))
    if start == 1:
        torch.testing.assert_close(moved(u.transpose(2, -1)), moved(u).transpose(2, -1) if end > 1 else source(u))
    assert not {w.data_ptr() for w in source.parameters()} & {w.data_ptr() for w in moved.parameters()}


@pytest.mark.parametrize(("start", "end"), [(1, 2), (1, 3), (2, 3)])
@pytest.mark.parametrize("kind", ["attention", "resnet"])
def test_on_a_field_that_is_constant_along_the_new_axes_these_equal_their_source(kind, start, end):
    source, u = model_of(kind, Domain.plain(start, 2, (6,) * start)), field((6,) * start)
    spread = (..., *[None] * (end - start))
    shape = (3, 2, *[6] * end)
    torch.testing.assert_close(pl.transfer(source, end)(u[spread].expand(shape)), source(u)[spread].expand(shape))


def test_attention_gives_the_same_function_on_a_finer_grid():
    model = model_of("attention", Domain.plain(1, 1, (64,)))
    coarse, fine = (torch.sin(2 * torch.pi * torch.arange(n).double() / n)[None, None] for n in (64, 192))
    torch.testing.assert_close(model(fine)[..., ::3], model(coarse), atol=1e-6, rtol=0)


@pytest.mark.parametrize("kind", Architecture.built_in())
def test_an_architectures_stated_size_is_near_its_real_one(kind):
    part, domain = ARCHITECTURES[kind], Domain.plain(2, 2, (8, 8))
    options = part.options({key: (SIZES | {"width": 16})[key] for key in part.traits.settings}, "options")
    real = sum(weight.numel() for weight in build_operator(ModelSpec(part, options), domain).parameters())
    assert real / 3 < part.cost(options, domain).weights < real * 3


# Models are ordinary PyTorch modules.


@pytest.fixture(params=[(kind, grid) for kind in Architecture.built_in() for grid in GRIDS[:2]], ids=str)
def pair(request):
    kind, grid = request.param
    domain = dataclasses.replace(Domain.plain(len(grid), 2, grid), boundaries=("periodic", "wall")[: len(grid)])
    return model_of(kind, domain, scale="rms"), field(grid)


def test_hooks_fire_on_every_layer_also_in_training(pair):
    model, u = pair
    expected, seen = model(u), []
    called = [m for m in model.modules() if not isinstance(m, torch.nn.ModuleList | torch.nn.ParameterList)]
    for module in called:
        with module.register_forward_hook(lambda module, *_: seen.append(module)):
            torch.testing.assert_close(model(u), expected)
            gradients_of(model, u, u, batch_size=3)
    assert seen == [module for module in called for _ in range(2)]


def test_a_replaced_layer_and_a_parametrization_are_used(pair):
    class Doubled(torch.nn.Module):
        def forward(self, x):
            return 2 * x

    model, u = pair
    expected, readout = 2 * model(u), model.network.readout
    model.network.readout = torch.nn.Sequential(readout, Doubled())
    torch.testing.assert_close(model(u), expected)
    model.network.readout = readout
    for name in ("weight", "bias"):
        torch.nn.utils.parametrize.register_parametrization(readout, name, Doubled())
    torch.testing.assert_close(model(u), expected)
    assert gradients_of(model, u, expected.detach(), batch_size=2) < 1e-12
    with pytest.raises(pl.PrelowdError, match="differs in"):
        pl.save_model(model, "m.safetensors")


def test_vmap_gives_each_samples_gradient_and_each_members_output(pair):
    model, u = pair
    weights = dict(model.named_parameters())

    def output(weights, u):
        return torch.func.functional_call(model, weights, (u,))

    each = torch.func.vmap(torch.func.grad(lambda w, one: output(w, one[None]).sum()), (None, 0))(weights, u)
    expected = torch.autograd.grad(model(u[2:]).sum(), list(weights.values()))
    torch.testing.assert_close([gradient[2] for gradient in each.values()], list(expected))
    stacked = {name: torch.stack([0 * weight + 0.1, weight]) for name, weight in weights.items()}
    torch.testing.assert_close(torch.func.vmap(output, (0, None))(stacked, u)[1], model(u))
    torch.testing.assert_close(torch.func.vmap(model)(u[:, None])[:, 0], model(u))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_export_and_tracing_take_any_batch(pair):
    model, u = pair
    exported = torch.export.export(model, (u,), dynamic_shapes=({0: torch.export.Dim("batch")},)).module()
    traced = torch.jit.trace(model, u)
    for batch in (1, 5):
        other = field(u.shape[2:], batch)
        torch.testing.assert_close(exported(other), model(other))
        torch.testing.assert_close(traced(other), model(other))


def test_a_subclass_is_stored_only_if_it_changes_nothing_and_another_module_is_explained():
    class Named(pl.FFNO):
        def describe(self):
            return "mine"

    class Damped(pl.FFNO):
        def forward(self, u):
            return 0.5 * super().forward(u)

    for model in (Named(width=4, modes=3), torch.compile(pl.FFNO(width=4, modes=3), backend="eager")):
        pl.save_model(model, "m.safetensors")
        torch.testing.assert_close(pl.load_model("m.safetensors").lift.weight, model.lift.weight)
    for model, words in ((Damped(width=4, modes=3), "differs in forward"), (torch.nn.Linear(2, 2), "model.file")):
        with pytest.raises(pl.PrelowdError, match=words):
            pl.save_model(model, "other.safetensors")
    assert not Path("other.safetensors").exists()


@pytest.mark.parametrize("kind", [kind for kind in Architecture.built_in() if kind in MOVING])
def test_every_configuration_runs_as_its_facts_say_and_its_model_gives_its_error(kind, tmp_path):
    configs = built_in_configs()
    settings = f"grid={{configs: [{','.join(configs)}], seeds: 0}}", "training.iterations=2", "evaluation.rollout=1"
    settings += ("rate={effort: 0.01, width: 0, cross_width: 2}",)
    workspace = run_in_process(tiny(tmp_path, *settings, f"model.kind={kind}", "model.predicts=change"))
    u = torch.from_numpy(ShardedDataset(folder_of(tmp_path, "2d")).read(range(4)))
    assert [run.config.name for run in workspace.runs] == list(configs)
    for run in workspace.runs:
        result, facts = results(tmp_path)[run.id], run.config.variant
        assert (result["steps"], result["samples"]) == (2 * facts.steps, 2 * facts.samples)
        assert (run.parent is not None) == run.config.method.traits.source
        model = pl.load_model(workspace.folder(run) / "model.safetensors")
        error = relative_error(model(u[:, :-1].flatten(0, 1)), u[:, 1:].flatten(0, 1)).mean().item()
        assert result["errors"]["1"]["error_percent"] == pytest.approx(100 * error, rel=1e-3)


@pytest.mark.parametrize("grid", GRIDS, ids=len)
@pytest.mark.parametrize("name", Metric.built_in())
def test_a_metric_is_zero_for_the_truth_and_sees_only_its_own_sample_and_channel(name, grid):
    truth, domain = field(grid) + 1, Domain.plain(len(grid), 2, grid)
    prediction = truth.clone()
    prediction[1, 0] += 0.5 + field(grid)[0, 0]
    found = Metric.find(name).load().measure(prediction, truth, domain)
    for values in found.values() if isinstance(found, dict) else [found]:
        assert (values > 0).tolist() == [[False, False], [True, False], [False, False]]


def test_nothing_outside_a_part_tests_its_name():
    """The paper's claims and answers are about its own equations and configurations.

    `finetune` is also a stage, and `split` a column. The migrations know which plugins each release had.
    The classical solvers of the benchmark have problems of their own.
    """
    names = {*built_in_configs(), *(name for kind in (Architecture, Method, Equation) for name in kind.built_in())}
    found = []
    for path in REPOSITORY.glob("prelowd_hpc/**/*.py"):
        if not re.search(r"/(architectures|methods|equations|migrations)/|report/paper|bench/classical", str(path)):
            comparisons = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Compare)]
            constants = [node for one in comparisons for node in ast.walk(one) if isinstance(node, ast.Constant)]
            found += [f"{path.name}:{node.lineno}" for node in constants if node.value in names - {"finetune", "split"}]
    assert found == []
