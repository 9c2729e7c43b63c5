import collections
import json
import resource
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY, invoke, prelowd, snapshot
from hypothesis import given
from hypothesis import strategies as st

from prelowd_hpc.errors import InputError
from prelowd_hpc.experiments.site import PROFILE, dump_site, load_site, parse_minutes
from prelowd_hpc.experiments.study.documents import STUDY, dump
from prelowd_hpc.experiments.study.expansion import expand, grid_runs, select
from prelowd_hpc.experiments.study.loading import load_study
from prelowd_hpc.experiments.study.schema import Study

CLEAN = """\
name: sweep
datasets:
  - {pde: diffusion, coefficients: [0.001, 0.002]}
  - {pde: advection, coefficients: [1.0]}
training:
  learning_rate: 0.001
  iterations: 100
grid:
  configs: [C0, C1]
  seeds: [0]
"""


def load(tmp_path, text, encoding="utf-8", reader=load_study):
    path = tmp_path / "sweep é.yaml"
    path.write_bytes(text.encode(encoding))
    return reader(path)


def ids(*overrides, stage=None):
    return {task.id for task in expand(load_study(TINY, overrides)) if stage in (None, task.stage)}


def test_plan_counts_the_papers_tasks_and_disk_and_writes_nothing(tmp_path):
    plan = json.loads(prelowd("plan", "paper", "--json").stdout)
    assert plan["tasks"] == {"generate": 12, "pretrain": 18, "finetune": 1782}
    assert plan["disk_gb"]["generate"] == pytest.approx(6 * 10_000 * 21 * (1024 + 64 * 64) * 4 / 1e9)
    assert plan["disk_gb"]["finetune"] == pytest.approx(1782 * 2_361_217 * 4 / 1e9)
    assert not snapshot(tmp_path)


def test_one_line_gives_the_papers_recipe_and_the_released_code_differs_in_three_settings():
    paper = load_study("paper")
    assert Study(name="paper", recipe="paper", datasets=paper.datasets) == paper
    changes = ["name=paper-released", "model.readout=branch", "training.patience=50", "data.solver_dt=0.01"]
    assert load_study("paper-released") == load_study("paper", changes)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\r\n"),
        ("\n", "  \n"),
        ("\n", "\t\n"),
        ("\n", "\n\t\n"),
        (": ", ":\xa0"),
        ("rate: 0.001", "rate: 1e-3"),
        ("rate: 0.001", "rate:\t'0.001'"),
        ("100", "1e2"),
        ("[1.0]", "1"),
        ("[C0, C1]", "[c1, C0, C1]"),
        ("diffusion", "Diffusion"),
        ("[0.001, 0.002]}", "0.002}\n  - {pde: diffusion, coefficients: [0.002, 0.001]}"),
        ("grid:", "model:\npretraining: {}\ngrid:"),
    ],
)
def test_a_file_as_people_type_it_equals_the_clean_one(tmp_path, old, new):
    assert load(tmp_path, CLEAN.replace(old, new)) == load(tmp_path, CLEAN)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_file_as_windows_saves_it_equals_the_clean_one(tmp_path, encoding):
    assert load(tmp_path, "\ufeff" + CLEAN, encoding) == load(tmp_path, CLEAN)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_another_encoding_is_refused_with_the_way_out(tmp_path, encoding):
    with pytest.raises(InputError, match=r"line 11: .*Save the file as UTF-8"):
        load(tmp_path, CLEAN + "# café\n", encoding)


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("iterations", "iteratoins", 7, "Did you mean 'iterations'"),
        ("  seeds: [0]", "  seeds: [0]\n  seeds: [1]", 11, "repeated"),
        ("  seeds", "\tseeds", 10, "tab"),
        ("name: sweep", "```yaml", 1, "Remove the lines of backticks"),
        (CLEAN, "", 1, "datasets is missing"),
        (CLEAN, "# to do\n", 1, "datasets is missing"),
        ("rate: 0.001", "rate: 0,001", 6, "with a point"),
        ("[1.0]", "[0,001]", 4, "with a point"),
        ("[1.0]", "[0,4]", 4, "point for decimals"),
        ("grid:", "model: {modes: 48}\ngrid:", 8, "holds at most 33"),
        ("  seeds: [0]", "  sample_sizes: 9000", 10, "leave 8000"),
        ("grid:", "evaluation: {rollout: 21}\ngrid:", 8, "at most 20"),
        ("grid:", "data:\n  solver_dt: 0.003\ngrid:", 9, "does not divide"),
        ("rate: 0.001", "rate: .nan", 6, "number"),
        ("rate: 0.001", "rate: inf", 6, "finite"),
        ("100", "0", 7, "greater than or equal to 1"),
        ("0.002]", "-0.002]", 3, "above 0"),
        ("C1]", "C9]", 9, "Valid: C0"),
        ("name: sweep", "extends: sweep é.yaml", 1, "never ends"),
        ("name: sweep", "extends: papr", 1, "Did you mean 'paper'"),
        ("  seeds: [0]", f"  seeds: {list(range(20_000))}", 8, "limit is 1,000,000"),
        ("[0]", "[" * 5000, 10, "32 levels"),
        ("[0]", "&a [*a]", 10, "32 levels"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_is_named_with_its_line_and_the_way_out(tmp_path, old, new, line, words):
    with pytest.raises(InputError, match=f"(?s)sweep é.yaml, line {line}: .*{words}"):
        load(tmp_path, CLEAN.replace(old, new))


PAST_THE_LIMITS = {
    "aliases": ("a0: &a0 x\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12)), "over 1 MB"),
    "merges": (
        "a0: &a0 {x: 1}\n" + "".join(f"a{i + 1}: &a{i + 1} {{<<: [{f'*a{i}, ' * 9}]}}\n" for i in range(12)),
        "over 1 MB",
    ),
    "size": (CLEAN + "#" * 1_000_000, "over 1 MB"),
    "depth": ("a: " + "[" * 900_000, "32 levels"),
    "keys": ("extends: quick\n" + "".join(f"k{i}: 1\n" for i in range(40_000)), "unknown key"),
    "tabs": ("a: b" + "\t" * 900_000 + "c", "unknown key"),
    "spaces": ("a:" + " " * 900_000 + "b", "unknown key"),
    "tasks": (
        CLEAN + "sweep: {" + "".join(f"model.{k}: {list(range(1, 999))}, " for k in ("width", "layers")) + "}",
        "limit",
    ),
}


def cap_memory_and_time():
    resource.setrlimit(resource.RLIMIT_AS, (400 * 2**20,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))


@pytest.mark.parametrize("kind", PAST_THE_LIMITS)
def test_a_file_past_the_limits_is_refused_under_a_login_nodes_caps(tmp_path, kind):
    text, words = PAST_THE_LIMITS[kind]
    (tmp_path / "a.yaml").write_text(text)
    assert words in prelowd("plan", "a.yaml", expect=2, preexec_fn=cap_memory_and_time).stderr


def test_an_endless_file_is_refused():
    assert (
        "over 1 MB" in prelowd("plan", "quick", "--site", "/dev/zero", expect=2, preexec_fn=cap_memory_and_time).stderr
    )


@pytest.mark.parametrize(
    "arguments",
    [
        ["--set", "model.modes=48"],
        ["--set", "training"],
        ["--only", "config=C9"],
        ["--only", "sed=0"],
        ["--set", "data.samples=1e9", "--set", "target.resolution=512"],
    ],
)
def test_bad_input_exits_with_2_before_anything_is_written(tmp_path, arguments):
    assert prelowd("run", "quick", *arguments, expect=2).stderr.startswith("Error: ")
    assert not list(tmp_path.iterdir())


def test_extends_merges_sections_but_not_the_name_and_anchors_paths(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "base.yaml").write_text(CLEAN + "store: shared\n")
    study = load(tmp_path, "extends: a/base.yaml\ntraining: {iterations: 7}\npretraining: {patience: 5}\ngrid:\n")
    assert (study.name, study.store) == ("sweep é", str(tmp_path / "a" / "shared"))
    assert (study.training.iterations, study.training.patience, study.grid.configs) == (7, 100, ("C0", "C1"))
    assert (study.pretraining.iterations, study.pretraining.patience) == (7, 5)


def test_an_empty_site_profile_is_refused(tmp_path):
    with pytest.raises(InputError, match="is empty"):
        load(tmp_path, "", reader=load_site)


def test_merge_keys_yield_to_own_keys_and_to_earlier_merges(tmp_path):
    text = CLEAN.replace("training:", "training: &long") + "pretraining: {iterations: 5, <<: [{patience: 1}, *long]}\n"
    pretraining = load(tmp_path, text.replace("100", "100\n  patience: 2\n  batch_size: 3")).pretraining
    assert (pretraining.iterations, pretraining.patience, pretraining.batch_size) == (5, 1, 3)


def test_a_dict_gives_the_study_that_its_file_gives_and_is_left_as_it_was(tmp_path):
    values = {
        "extends": "quick",
        "name": "sweep",
        "store": Path("shared"),
        "datasets": [{"pde": "diffusion", "coefficients": np.array([0.001, 0.002])}],
        "training": {"iterations": np.int64(100), "stop_when_stalled": False, "learning_rate": 1e-5},
        "grid": {"configs": ("C0", "C1"), "seeds": range(2)},
        "sweep": {"model.width": [4, 8]},
    }
    text = """
    extends: quick
    name: sweep
    store: shared
    datasets: [{pde: diffusion, coefficients: [0.001, 0.002]}]
    training: {iterations: 100, stop_when_stalled: false, learning_rate: 0.00001}
    grid: {configs: [C0, C1], seeds: [0, 1]}
    sweep: {model.width: [4, 8]}
    """
    before = repr(values)
    assert load_study(values) == load(tmp_path, text)
    assert repr(values) == before
    changed = load_study(values, {"training.iterations": 7, "grid.seeds": [3, 4], "name": "a: b"})
    assert (changed.training.iterations, changed.grid.seeds, changed.name) == (7, (3, 4), "a: b")


@pytest.mark.parametrize(
    ("study", "words"),
    [
        ({}, "the study: datasets is missing"),
        ({"extends": "quick", "trainig": {}}, "the study: unknown key 'trainig'.*Did you mean 'training'"),
        ({"extends": "quick", "training": {"iterations": 0.5}}, "the study: training.iterations is '0.5'"),
        ({"datasets": [{"target": np.zeros((4, 5, 8))}]}, "datasets.target is a ndarray.*pl.train"),
        ({"datasets": [{"target": "absent.npy"}]}, "the study: .*absent.npy"),
        (["quick"], "or a dict, and not a list"),
        (CLEAN, "found YAML text"),
    ],
)
def test_a_bad_study_from_python_is_refused_with_its_key(study, words):
    with pytest.raises(InputError, match=f"(?s){words}"):
        load_study(study)


def test_a_mistake_in_set_is_blamed_on_set():
    with pytest.raises(InputError, match=r"^--set model.modes=48: "):
        load_study("paper", ["model.modes=48"])
    with pytest.raises(InputError, match=r"^--set trainig.patience=4: unknown key"):
        load_study("paper", ["trainig.patience=4"])


def test_a_newer_format_is_refused_by_name(tmp_path):
    with pytest.raises(InputError, match="format version 4"):
        load(tmp_path, "format_version: 4\n" + CLEAN)


@pytest.mark.parametrize("name", STUDY.shipped())
def test_init_writes_a_commented_copy_with_the_same_tasks(tmp_path, name):
    prelowd("init", name, "mine.yaml")
    assert "# " in (tmp_path / "mine.yaml").read_text()
    if not name.startswith("apebench"):
        assert load_study("mine.yaml") == load_study(name, ["name=mine"])
    invoke("init", name, "mine.yaml")
    (tmp_path / "mine.yaml").write_text("# edited")
    invoke("init", name, "mine.yaml", expect=2)


@given(name=st.text(min_size=1, max_size=20), rate=st.floats(1e-9, 1))
def test_a_stored_study_loads_to_itself(tmp_path_factory, name, rate):
    values = load_study("quick").model_dump() | {"name": name, "training": {"learning_rate": rate}}
    study = Study.model_validate(values)
    assert load(tmp_path_factory.getbasetemp(), dump(study)) == study


@pytest.mark.parametrize(
    "change",
    [
        "name=x",
        "store=x",
        "keep_weights=no",
        "checkpoint_seconds=5",
        "training.compile=true",
        "evaluation.rollout=2",
        "evaluation.metrics=max,drift",
        "evaluation.starts=first",
        "datasets={pde: diffusion, coefficients: 0.004, channels: T}",
    ],
)
def test_where_and_how_fast_are_not_part_of_a_tasks_identity(change):
    assert ids(change) == ids()


@pytest.mark.parametrize(
    "change",
    "data.seed=1 data.samples=25 data.validation=5 data.snapshots=8 data.dt=0.1 data.solver_dt=0.01 target.dims=3 "
    "target.resolution=14 model.width=4 model.modes=4 model.layers=2 model.share_axes=no model.readout=branch "
    "training.iterations=9 training.batch_size=3 training.learning_rate=1 training.weight_decay=0 "
    "model.predicts=change training.unroll=2 training.noise=0.1 training.clip=1 training.loss=mse "
    "training.patience=9 training.stop_when_stalled=no training.precision=auto".split(),
)
def test_every_setting_that_changes_numbers_changes_every_runs_identity(change):
    assert ids(change, stage="finetune").isdisjoint(ids())


SETTINGS = st.fixed_dictionaries(
    {
        "training.learning_rate": st.sampled_from([0.001, 0.001000000001, 1.0]),
        "training.iterations": st.sampled_from([1, 10]),
        "training.batch_size": st.sampled_from([1, 10]),
    }
)


@given(one=SETTINGS, other=SETTINGS, spell=st.sampled_from(["{!r}", "'{}'", "{:.12e}"]))
def test_runs_share_an_id_exactly_when_their_settings_are_equal_however_they_are_typed(one, other, spell):
    first = ids(*(f"{key}={value}" for key, value in one.items()), stage="finetune")
    second = ids(*(f"{key}={spell.format(value)}" for key, value in reversed(other.items())), stage="finetune")
    assert first & second == (first if one == other else set())


def test_another_pretraining_leaves_c0_and_the_data_as_they_are():
    kept = {name.split("-")[2] for name in ids("pretraining.iterations=9") & ids()}
    assert kept == {"1d", "2d", "C0"}


@given(
    configs=st.sets(st.integers(0, 8), min_size=1),
    sizes=st.sets(st.integers(1, 8), min_size=1, max_size=3),
    seeds=st.sets(st.integers(0, 3), min_size=1),
)
def test_a_part_of_a_grid_has_the_whole_grids_ids_each_after_its_inputs(configs, sizes, seeds):
    def grid(configs, sizes, seeds):
        lists = {"configs": [f"C{c}" for c in configs], "sample_sizes": list(sizes), "seeds": list(seeds)}
        return expand(load_study(TINY, [f"grid={json.dumps(lists)}"]))

    tasks = grid(configs, sizes, seeds)
    order = {task.id: position for position, task in enumerate(tasks)}
    pretrains = configs != {0}
    counts = collections.Counter(task.stage for task in tasks)
    assert (counts["generate"], counts["pretrain"]) == (1 + pretrains, pretrains * len(seeds))
    assert len(order) == len(tasks) == counts["generate"] + counts["pretrain"] + len(configs) * len(sizes) * len(seeds)
    assert all(order[parent.id] < order[task.id] for task in tasks for parent in task.inputs)
    assert order.keys() <= {task.id for task in grid(range(9), range(1, 9), range(4))}


def test_only_takes_a_part_of_the_grid_with_just_the_inputs_that_it_needs():
    tasks = grid_runs(load_study("paper"))
    chosen = select(tasks, ["config=c0, C1", "seed=0", "coefficient=4e-3", "samples=8"])
    assert [task.id.rpartition("-")[0].removeprefix("diffusion-0.004-") for task in chosen] == [
        "1d",
        "2d",
        "pretrain-s0",
        "C0-n8-s0",
        "C1-n8-s0",
    ]
    assert {task.stage for task in select(tasks, ["config=C0"])} == {"generate", "finetune"}
    with pytest.raises(InputError, match="No run matches"):
        select(tasks, ["pde=advection", "coefficient=0.004"])


@pytest.mark.parametrize(
    ("text", "minutes"),
    [("90", 90), ("1:30", 2), ("1:30:00", 90), ("2-12", 3600), ("1-0:30", 1470), ("1-00:00:01", 1441)],
)
def test_slurm_times_mean_what_sbatch_documents(text, minutes):
    assert parse_minutes(text) == minutes


def test_stages_inherit_from_the_profile_and_pretrain_from_train(tmp_path):
    text = "partition: a\nsetup: x\nsbatch: {k1: 1}\ntrain: {partition: b, cpus: 4, setup: y}\npretrain: {cpus: 2}\n"
    site = load(tmp_path, text, reader=load_site)
    pretrain = site.stage("pretrain")
    assert (pretrain.partition, pretrain.cpus, pretrain.setup, pretrain.sbatch) == ("b", 2, ("x", "y"), {"k1": "1"})
    assert (site.stage("generate").partition, site.stage("finetune").cpus) == ("a", 4)
    assert load(tmp_path, dump_site(site), reader=load_site) == site


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('account: "a\\nrm -rf x"', "line break"),
        ("sbatch: {mem: 4G}", "Use memory_gb"),
        ("train: {minutes: 2h}", "Slurm time"),
        ("train: {runs_at_once: 2}", "raise cpus"),
        ("generate: {ranks: 3, nodes: 2}", "do not divide"),
    ],
)
def test_a_bad_profile_is_refused(tmp_path, text, words):
    with pytest.raises(InputError, match=f"(?s)line 1.*{words}"):
        load(tmp_path, text, reader=load_site)


@pytest.mark.parametrize("name", PROFILE.shipped())
def test_shipped_profiles_plan_the_paper(name):
    arrays = json.loads(prelowd("plan", "paper", "--site", name, "--json").stdout)["arrays"]
    assert sum(array["tasks"] for array in arrays) == 1812
