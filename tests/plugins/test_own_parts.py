"""The user's own architectures, methods, equations and metrics, with the manual's examples."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY, blocks_of, folder_of, invoke, numbers, prelowd, results, run_in_process, site, waves

import prelowd_hpc as pl
from prelowd_hpc.errors import InputError, StopRequested
from prelowd_hpc.experiments.stages.run import execute
from prelowd_hpc.experiments.study.expansion import expand
from prelowd_hpc.experiments.workspace import Workspace

PAGE = "docs/how-to/plugins.md"
EXAMPLES = ("shrink", "decay", "kpp", "nerve", "energy")
CODE = dict(zip(("mine", "neuralop_fno", *EXAMPLES), blocks_of(PAGE, "python"), strict=True))
YAML = dict(zip(("mine", *EXAMPLES), blocks_of(PAGE, "yaml"), strict=True))
LEAST = "import torch\n\ndef build(domain, **options):\n    return torch.nn.Conv2d(1, 1, 3, padding=1)\n"


@pytest.fixture(autouse=True)
def files():
    for name, code in CODE.items():
        Path(f"{name}.py").write_text(code)


def study(text="", *overrides, out="out"):
    Path("own.yaml").write_text(f"extends: {TINY}\n{text}")
    return Workspace(pl.load_study("own.yaml", ["grid.seeds=0", *overrides]), out)


def ids(*arguments):
    return {task.id for task in study(*arguments).tasks if task.stage != "generate"}


def test_each_example_is_under_30_lines():
    assert max(len(code.splitlines()) for code in CODE.values()) < 30


def test_an_own_architecture_is_swept_fine_tuned_ranked_and_used_with_its_file_gone():
    study(YAML["mine"])
    prelowd("run", "own.yaml", "--out", "out", "--set", "grid={configs: [C0, C4], seeds: 0}", "--workers", 1)
    Path("mine.py").unlink()
    frame = pl.collate("out").query("rollout == 1").set_index(["config", "model.options.width"])
    # Each layer has 3 w^2 + 2 w weights, of which C4 trains the last one's w^2 + w. The ends have 3 w + 1.
    assert frame["trainable_parameters"].to_dict() == {
        (config, w): 3 * w + 1 + (3 * (3 * w**2 + 2 * w) if config == "C0" else w**2 + w)
        for config in ("C0", "C4")
        for w in (8, 16)
    }
    np.save("u.npy", u := waves(2, 3, (12, 12))[:, :, 0])
    path = invoke("best", "out").stdout.strip()
    invoke("predict", path, "u.npy", "--steps", 1, "-o", "p.npy")
    expected = pl.load_model(path).net(torch.from_numpy(u[:, :1])).detach()
    np.testing.assert_allclose(np.load("p.npy")[:, 1], expected, atol=1e-6)
    invoke("report", "out")


def test_own_parts_run_on_compute_nodes_from_their_stored_text(slurm):
    slurm.start()
    study("model: {kind: mine, file: mine.py}\n" + YAML["decay"] + YAML["energy"] + "methods: {shrink: shrink.py}")
    profile = site(
        generate={"ranks": 2, "memory_gb": 1}, train={"memory_gb": 2, "setup": "cd /"}, collate={"memory_gb": 1}
    )
    prelowd("submit", "own.yaml", "--out", "out", "--set", "grid={configs: shrink, seeds: 0}", *profile)
    for name in CODE:
        Path(f"{name}.py").unlink()
    slurm.drain()
    assert json.loads((folder_of("out", "2d") / "manifest.json").read_text())["ranks"] == 2
    assert "energy" in results("out")[folder_of("out", "shrink").name]["errors"]["5"]["metrics"]


def test_neither_the_login_node_nor_opening_a_strangers_model_runs_code(tmp_path, monkeypatch):
    Path("loud.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n{LEAST}")
    run_in_process(study("model: {kind: loud, file: loud.py}", "grid.configs=C0"))
    shutil.copytree("out", "theirs")
    Path("ran").unlink()
    np.save("u.npy", waves(2, 3, (12, 12))[:, :, 0])
    predict = ["predict", folder_of("theirs", "C0") / "model.safetensors", "u.npy", "--steps", 1, "-o", "p.npy"]
    for command in (["plan", "own.yaml"], ["status", "theirs"], ["best", "theirs"]):
        prelowd(*command)
    assert "--code loud.py" in prelowd(*predict, expect=2).stderr
    with monkeypatch.context() as patch:  # another user, at the place where it was made
        patch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
        with pytest.raises(InputError, match="runs none that you have not named"):
            pl.load_model(folder_of("out", "C0") / "model.safetensors")
    assert not Path("ran").exists()
    Path("loud.py").write_text(Path("loud.py").read_text() + "# edited\n")
    assert "not the text" in invoke(*predict, "--code", "loud.py").stderr
    assert Path("ran").exists()


AWKWARD = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.LazyConv2d(4, 1), nn.BatchNorm2d(4), nn.Dropout(0.3), nn.Conv2d(4, 4, 1))
        self.again, self.unused, self.out = self.body[3], nn.Linear(2, 2), nn.Conv2d(4, 1, 1)
        self.factor = nn.Parameter(torch.ones(12, 7, dtype=torch.cfloat))

    def forward(self, u):
        return self.out(self.again(self.body(torch.fft.irfft2(torch.fft.rfft2(u) * self.factor))))

def build(domain):
    return Net()
"""


@pytest.mark.parametrize("name", ["awkward", "neuralop_fno"])
def test_a_model_with_state_and_randomness_of_its_own_resumes_bit_for_bit(name):
    Path("awkward.py").write_text(AWKWARD)
    text = f"model: {{kind: {name}, file: {name}.py, predicts: change}}"
    settings = "grid.configs=C0", "training={iterations: 12, noise: 0.01, clip: 0.1, unroll: 2}"
    whole, broken = run_in_process(study(text, *settings, out="a")), study(text, *settings, out="b")
    run_in_process(broken, broken.tasks[:1])
    with pytest.raises(StopRequested, match="step 11"):
        execute(broken, broken.tasks[-1], lambda share: share < 0.8)
    assert numbers(run_in_process(broken).root) == numbers(whole.root)
    curves = [np.load(folder_of(root, "C0") / "history.npz")["validation"] for root in ("a", "b")]
    assert curves[0] == curves[1] > 0
    assert pl.load_model(folder_of("b", "C0") / "model.safetensors")(torch.ones(1, 1, 12, 12)).isfinite().all()


def test_an_own_method_is_a_configuration_whose_options_are_swept():
    run_in_process(study(YAML["shrink"]))
    errors = pl.collate("out").query("rollout == 1").set_index(["config", "methods.shrink.options.keep"])
    assert errors["id"].nunique() == 4
    assert errors["error_percent"]["shrink", 1] == errors["error_percent"]["C1", 1]
    assert errors["error_percent"]["shrink", 0.5] != errors["error_percent"]["C1", 1]


MEAN_OF_AXES = """
import torch

PRELOWD = {"samples": False, "steps": False}

class Mean(torch.nn.Module):
    def __init__(self, line, gain):
        super().__init__()
        self.line, self.gain = line, gain

    def forward(self, u):
        rows, columns = (self.line(v.reshape(-1, 1, v.shape[-1])).view(v.shape) for v in (u, u.mT))
        return self.gain * (rows + columns.mT)

def build(domain, source, gain):
    return Mean(source, gain)

def prepare(start):
    return start.own(gain=0.5)
"""


def test_an_own_method_may_have_a_model_of_its_own_around_an_own_architecture():
    Path("mean.py").write_text(MEAN_OF_AXES)
    run_in_process(study("model: {kind: mine, file: mine.py}\nmethods: {mean: mean.py}", "grid.configs=mean"))
    line, u = pl.load_model(folder_of("out", "pretrain") / "model.safetensors"), torch.rand(12, 1, 12)
    shutil.copy(folder_of("out", "mean-n0") / "model.safetensors", "m.safetensors")
    model = pl.load_model("m.safetensors", code=["mine.py", "mean.py"])
    expected = (line(u)[:, 0] + line(u.transpose(0, 2))[:, 0].T) / 2
    torch.testing.assert_close(model(u[None, None, :, 0])[0, 0], expected)


def test_a_methods_own_model_hands_parameters_on_unchanged():
    code = "import torch\nPRELOWD = {'source': False}\nbuild = lambda domain, source: torch.nn.Conv2d(2, 2, 1)\n"
    Path("conv.py").write_text(code + "prepare = lambda start: start.own()")
    dataset = "datasets: [{pde: diffusion, parameters: {coefficient: [0.001, 0.01]}}]"
    run_in_process(study(f"{dataset}\nmethods: {{conv: conv.py}}", "grid.configs=conv"))
    u = torch.rand(1, 2, 12, 12)
    assert torch.equal(pl.load_model(folder_of("out", "conv") / "model.safetensors")(u)[:, 1], u[:, 1])


def test_a_key_of_model_that_looks_like_an_option_is_pointed_out():
    study("model: {kind: mine, file: mine.py}")
    assert "model.width has no effect on mine. Set model.options.width" in invoke("plan", "own.yaml").stderr


def test_an_own_metric_is_scored_on_saved_models_and_again_when_it_is_edited():
    run_in_process(study(YAML["decay"], "grid.configs=C0"))
    (before,) = results("out").values()
    for factor, code in ((1, CODE["energy"]), (2, CODE["energy"].replace("return (", "return 2 * ("))):
        Path("energy.py").write_text(code)
        run_in_process(study(YAML["decay"] + YAML["energy"], "grid.configs=C0"))
        (result,) = results("out").values()
        # With u_t = -2 u, no change has exp(4 t) times the true energy.
        expected = factor * (np.exp(4 * 0.05 * np.arange(1, 6)) - 1)
        assert result["errors"]["5"]["metrics"]["energy"]["no_change"] == [pytest.approx(expected, rel=1e-5)]
        assert result["train_seconds"] == before["train_seconds"]


def test_an_id_follows_the_text_and_the_options_that_have_an_effect():
    mine = "model: {kind: mine, file: mine.py%s}"
    assert ids(mine % "") == ids(mine % ", options: {depth: 2}, width: 9") == ids(mine % "", "sweep.model.modes=2,3")
    before = ids(mine % "")
    assert before.isdisjoint(ids(mine % ", options: {depth: 3}"))
    Path("mine.py").write_text(CODE["mine"].replace("GELU", "ReLU"))
    assert before.isdisjoint(ids(mine % ""))
    sweep = "sweep.model={readout: [residual, branch], share_axes: [true, false]}"
    assert ids("model: {kind: fno}", sweep) == ids("model: {kind: fno}")


def test_options_arrive_typed_and_survive_being_stored():
    Path("least.py").write_text(LEAST)
    options = "{a: 3, b: 1e-3, c: True, d: relu, e: [1, 2.5], channels: 8, f: null}"
    workspace = study(f"model: {{kind: least, file: least.py, options: {options}}}")
    workspace.remember([])
    expected = {"a": 3, "b": 0.001, "c": True, "d": "relu", "e": [1, 2.5], "channels": 8, "f": None}
    assert repr(Workspace.open("out").runs[0].model.options) == repr(expected)
    assert Workspace.open("out").runs[0].id == workspace.runs[0].id


def test_an_installed_package_offers_parts_by_entry_points(monkeypatch):
    Path("site/lab").mkdir(parents=True)
    Path("site/lab/__init__.py").write_text("")
    Path("site/lab/layers.py").write_text(CODE["mine"])
    Path("site/lab/net.py").write_text("from .layers import build, transfer\n")
    for name in ("shrink", "decay", "energy"):
        shutil.copy(f"{name}.py", "site/lab")
    Path("site/lab-1.dist-info").mkdir()
    Path("site/lab-1.dist-info/METADATA").write_text("Name: lab\nVersion: 1\n")
    points = {"architectures": "net", "methods": "shrink", "equations": "decay", "metrics": "energy"}
    lines = [f"[prelowd.{group}]\n{name} = lab.{name}\n" for group, name in points.items()]
    Path("site/lab-1.dist-info/entry_points.txt").write_text("".join(lines))
    monkeypatch.syspath_prepend("site")
    text = "model: {kind: net}\ndatasets: {pde: decay, coefficients: 1}\nevaluation: {metrics: energy}"
    workspace = study(text, "grid.configs=shrink")
    assert "lab" not in sys.modules
    run_in_process(workspace)
    assert "energy" in results("out")[workspace.runs[0].id]["errors"]["5"]["metrics"]
    shutil.copy(workspace.folder(workspace.runs[0]) / "model.safetensors", ".")
    assert pl.load_model("model.safetensors").kind == "net"


@pytest.mark.parametrize(
    ("text", "code", "words"),
    [
        ("model: {kind: mien}", "", "needs model.file"),
        ("model: {kind: mine, file: gone.py}", "", "gone.py cannot be read"),
        ("model: {kind: ffno, file: mine.py}", "", "would not be used"),
        ("model: {kind: mine, file: mine.py, options: {dept: 1}}", "", "Did you mean 'depth'"),
        ("model: {kind: resnet, options: {width: 1}}", "", "from model.width"),
        ("model: {kind: bad, file: bad.py}", "x = 1", "does not define build"),
        ("model: {kind: bad, file: bad.py}", "def build(domain, depth): ...", "needs the option 'depth'"),
        ("model: {kind: bad, file: bad.py}", f"PRELOWD = {{'contined': True}}\n{LEAST}", "Did you mean 'continued'"),
        ("model: {kind: bad, file: bad.py}", f"PRELOWD = dict()\n{LEAST}", "without running"),
        ("model: {kind: bad, file: bad.py}", "build = lambda domain: 3", "must return a torch.nn.Module"),
        ("model: {kind: bad, file: bad.py}", LEAST.replace("padding=1", "padding=0"), "same shape"),
        ("model: {kind: bad, file: bad.py}\ngrid: {configs: C8}", f"{LEAST}transfer = 1", "does not define groups"),
        ("methods: {bad: bad.py}\ngrid: {configs: bad}", "prepare = lambda start: None", "must return start.new"),
        ("methods: {C1: shrink.py}", "", "is taken"),
        ("sweep: {methods.a.options.b: [1]}", "", "methods has no 'a'"),
        ("evaluation: {metrics: bad.py}", "measure = lambda p, t, d: 1.0", r"must return a tensor \(batch, channels"),
        ("evaluation: {metrics: nrms}", "", "Did you mean 'nrmse'"),
    ],
)
def test_a_part_that_cannot_work_is_explained(text, code, words):
    Path("bad.py").write_text(code)
    with pytest.raises(InputError, match=words):
        run_in_process(study(text, "training.iterations=1"))


def test_bench_builds_the_studys_own_architecture():
    from prelowd_hpc.bench import workloads

    run = expand(study("model: {kind: fno}").study)[-1]
    assert workloads.fast_step(run).call.__self__.model.kind == "fno"


TWO_RANKS = """
import sys, torch, prelowd_hpc as pl
from prelowd_hpc.methods.split import Split
from prelowd_hpc.evaluation.errors import relative_error
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.training.execution import Execution
from prelowd_hpc.training.gradients import Gradients
from prelowd_hpc.training.losses import Objective

rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", "file://" + sys.argv[2], world_size=2, rank=rank)
torch.manual_seed(0)
sizes, u = {"width": 4, "modes": 3}, torch.randn(6, 1, 6, 6).double()
for model in (pl.FFNO(2, **sizes).double(), Split(Domain.plain(2), pl.FFNO(1, **sizes), True, 2).double()):
    expected = torch.autograd.grad(relative_error(model(u), u).mean(), list(model.parameters()))
    shared, mine = torch.nn.parallel.DistributedDataParallel(model), u[rank::2]
    relative_error(shared(mine), mine).mean().backward()
    torch.testing.assert_close([weight.grad for weight in model.parameters()], list(expected))
    for piece in (1, 3):
        gradients = Gradients(shared, (6, 6), piece, Execution(u.device, "fp32", False, False), Objective())
        gradients(mine, mine[:, None], lambda loss: loss)
        torch.testing.assert_close([weight.grad for weight in model.parameters()], list(expected))
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


def test_two_ranks_of_distributed_data_parallel_get_the_whole_batchs_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ranks = [subprocess.Popen([sys.executable, "-c", TWO_RANKS, rank, tmp_path / "meet"]) for rank in "01"]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
