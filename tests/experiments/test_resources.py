"""A run takes what it was given, and says when that is of no use. GPUs are stood in for by what their tools print."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from helpers import (
    ONE,
    TINY,
    invoke,
    log_of,
    numbers,
    prelowd,
    results,
    run_in_process,
    site,
    start,
    statuses,
    tiny,
    wait_for,
)
from same import assert_equal_to_rounding

from prelowd_hpc.architectures.ffno.reference import reference_forward
from prelowd_hpc.bench import readiness, whole_runs
from prelowd_hpc.experiments.claims import Cause
from prelowd_hpc.experiments.local import resources
from prelowd_hpc.experiments.local.pool import Pool
from prelowd_hpc.experiments.local.resources import Resources, divide_resources
from prelowd_hpc.experiments.slurm.cluster import STARTED, QueueSnapshot
from prelowd_hpc.experiments.slurm.jobs import ArrayRequest, Job, Submission
from prelowd_hpc.experiments.stages import compile_cache
from prelowd_hpc.hardware import devices, host
from prelowd_hpc.operators.building import build_operator


@pytest.fixture
def card(tmp_path, monkeypatch):
    def put_in(**facts):
        answers = "".join(f"*={name}*) echo {value};; " for name, value in facts.items())
        (tool := tmp_path / "nvidia-smi").write_text(f'#!/bin/sh\ncase "$*" in {answers}esac\n')
        tool.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    return put_in


def test_a_driver_that_is_older_than_the_wheel_is_named_with_the_build(card, monkeypatch):
    card(driver_version="535.104.05")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert "built for CUDA 13.0, sees no GPU, and NVIDIA's driver is 535.104.05. That build needs driver 580" in (
        devices.why_gpu_is_unusable()
    )


def test_doctor_says_which_build_an_older_card_needs(card):
    card(compute_cap="7.0")
    assert ["cu126" in finding.text for finding in readiness.check_gpus()] == [True]
    card(compute_cap="9.0")
    assert not list(readiness.check_gpus())


def test_runs_share_one_process_on_a_card_that_takes_only_one(card, pretrained, faults, expected, monkeypatch):
    card(compute_mode="Exclusive_Process")
    assert "one process each" in next(readiness.check_gpus(runs_at_once=2)).text
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("PRETEND_THE_GPU_WORKS", "1")
    assert "2 runs share" in prelowd("run", TINY, "--out", pretrained, "--workers", 2, "--threads", 1).stderr
    names = ("C0-n2-s0", "C0-n2-s1", "C1-n2-s0", "C1-n2-s1")
    assert len({log_of(pretrained, name).split("in process ")[1].split()[0] for name in names}) == 1
    assert_equal_to_rounding(pretrained, expected)


CUDA, ROCR, HIP = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"


def cards_seen(variables, rocm):
    """Of a node's eight, by the vendors' manuals: ROCm filters twice, and HIP's variable overrides CUDA's."""
    seen = list(range(8))
    for name in (ROCR, HIP if HIP in variables else CUDA) if rocm else (CUDA,):
        if name in variables:
            seen = [seen[int(place)] for place in variables[name].split(",") if place and int(place) < len(seen)]
    return seen


def cards_of_workers_and_ranks(variables, rocm, monkeypatch):
    monkeypatch.setattr(resources, "_torch_is_for_rocm", lambda: rocm)
    monkeypatch.setattr(os, "environ", variables)
    names = resources.visible_gpus()
    of_workers = [cards_seen(variables | resources.visible_device_variables([name]), rocm) for name in names]
    return of_workers, cards_seen(variables | resources.visible_device_variables(names), rocm)


@pytest.mark.parametrize(
    ("rocm", "variables", "given"),
    [
        (False, {CUDA: "2,5"}, [2, 5]),
        (False, {CUDA: "5", ROCR: "2,5", HIP: "0"}, [5]),
        (False, {"SLURM_JOB_ID": "1"}, []),
        (True, {"SLURM_JOB_ID": "1"}, []),
        (True, {ROCR: "2,5"}, [2, 5]),
        (True, {HIP: "2,5"}, [2, 5]),
        (True, {CUDA: "2,5"}, [2, 5]),
        (True, {ROCR: "2,5", HIP: "1"}, [5]),
    ],
)
def test_only_the_devices_that_were_given_count(rocm, variables, given, monkeypatch):
    assert cards_of_workers_and_ranks(variables, rocm, monkeypatch) == ([[card] for card in given], given)


def test_without_any_variable_the_cards_are_those_of_the_vendors_tool(card, monkeypatch):
    card(uuid="GPU-a")
    monkeypatch.delenv(CUDA)
    assert resources.visible_gpus() == ["GPU-a"]
    assert resources._torch_is_for_rocm() == bool(torch.version.hip)


def test_a_job_keeps_to_its_own_cards_with_the_variables_of_a_real_slurmd(slurm, monkeypatch):
    slurm.start("--gpus", 4)
    slurm.call("sbatch", "--gres=gpu:2", "--wrap", "sleep 600")
    wait_for(lambda: slurm.queue("--states=RUNNING"))
    lines = slurm.call("srun", "--gres=gpu:2", "env", "--null").split("\0")
    variables = dict(line.split("=", 1) for line in lines if line)
    assert variables[CUDA] == variables[ROCR] == "2,3"
    for rocm in (False, True):
        with monkeypatch.context() as patch:
            assert cards_of_workers_and_ranks(variables, rocm, patch) == ([[2], [3]], [2, 3])


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/job/step", {"job/memory.max": 2**30, "job/step/memory.max": "max", "job/cpu.max": "300000 100000"}),
        (
            "4:memory:/job\n3:cpu:/job",
            {"memory/job/memory.limit_in_bytes": 2**30, "cpu/job/cpu.cfs_quota_us": 3, "cpu/job/cpu.cfs_period_us": 1},
        ),
    ],
)
def test_the_pool_fits_its_control_group(line, files, tmp_path, monkeypatch):
    for name, value in (files | {"groups": line}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(host, "_GROUPS", tmp_path / "groups")
    monkeypatch.setattr(host, "_MOUNT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    assert (host.available_cores(), host.available_memory()) == (3, 2**30)
    assert divide_resources(tiny("w").tasks) == Resources(2, 1)  # a process with torch takes 0.4 GB


def test_the_users_limit_on_threads_holds_and_waiting_threads_do_not_spin(pretrained, faults, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)  # torch sets it in the process of the tests
    monkeypatch.setenv("TRITON_CACHE_DIR", "my-triton-cache")
    monkeypatch.setattr(resources, "available_cores", lambda: 8)
    assert divide_resources(tiny("w").tasks, workers=1) == Resources(1, 1)
    faults.plant("C0-n2-s0", "step 2", "hold")
    process = start("run", TINY, "--out", pretrained, "--workers", 1, "--only", "config=C0", "--only", "seed=0")
    variables = psutil.Process(faults.wait()[0]).environ()
    faults.clear()
    process.communicate()
    assert int(variables["GOMP_SPINCOUNT"]) < 10_000  # against 300,000 by default
    assert variables["TRITON_CACHE_DIR"] == "my-triton-cache"
    compiled = Path(variables["TORCHINDUCTOR_CACHE_DIR"])  # on the node, and not on the shared file system
    assert (compiled.name, compiled.parent.name[:8]) == ("inductor", "prelowd-")
    assert not compiled.is_relative_to(pretrained)
    assert {result["threads"] for result in results(pretrained).values()} == {"1"}


def test_compiled_code_reaches_other_nodes_as_whole_archives_only(tmp_path, monkeypatch):
    def on_node(name, compiles=()):
        monkeypatch.setenv("PRELOWD_CACHE", str(tmp_path / name))
        monkeypatch.setattr(compile_cache, "_unpacked", set())
        with compile_cache.compile_cache(tmp_path / "w"):
            found = sorted(path.name for path in (tmp_path / name).rglob("*.so"))
            for file in compiles:
                (tmp_path / name / "ab").mkdir(parents=True, exist_ok=True)
                (tmp_path / name / "ab" / file).write_text(file * 100)
        return found

    assert on_node("a", ["one.so"]) == []
    (first,) = tmp_path.glob("w/cache/*/*")
    assert on_node("b", ["two.so"]) == ["one.so"]
    assert on_node("c") == ["one.so", "two.so"]
    assert all(map(zipfile.is_zipfile, tmp_path.glob("w/cache/*/*")))
    first.write_bytes(first.read_bytes()[:-30])
    assert on_node("d") == ["two.so"]


def test_a_gpus_memory_is_told_from_the_hosts_and_cured_with_smaller_pieces(pretrained, faults, expected, tmp_path):
    faults.plant("C0-n2-s0", "step 2", "gpu memory")
    prelowd("run", TINY, "--out", pretrained, "--only", "config=C0", "--only", "seed=0", *ONE, expect=1)
    assert statuses(pretrained)["C0-n2-s0"]["cause"] == "gpu_out_of_memory"
    faults.clear()
    prelowd("resume", pretrained, "--watch")
    assert "pieces of 1" in log_of(pretrained, "C0-n2-s0")
    assert_equal_to_rounding(pretrained, expected)

    job = Job.new(tmp_path, 1, ArrayRequest("finetune", 5, 2, [["a"]]), Submission(1, {"name": "x"}, {}, "", {}))
    job.job_id = "5"
    job.save()
    job.log(0).write_text(f"{STARTED}\ntorch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n")
    assert QueueSnapshot(tmp_path).outcome_from_slurm(job, 0).cause is Cause.GPU_OUT_OF_MEMORY


@pytest.mark.parametrize("kind", ["fno", "ffno"])
@pytest.mark.parametrize(("dims", "points"), [(1, 8), (2, 8), (2, 9), (3, 8)])
def test_every_inverse_transform_gets_a_hermitian_spectrum(kind, dims, points, monkeypatch):
    run = tiny("w", f"model.kind={kind}", f"target={{dims: {dims}, resolution: {points}}}", "grid.configs=C0").tasks[-1]
    model, gaps = build_operator(run.model, run.domain).double(), []

    inverse = torch.fft.irfft

    def checking(spectrum, n, dim):
        values = inverse(spectrum, n, dim)
        gaps.append((torch.fft.rfft(values, n, dim) - spectrum).abs().max() / spectrum.abs().max())
        return values

    monkeypatch.setattr(torch.fft, "irfft", checking)
    monkeypatch.delattr(torch.fft, "irfftn")
    u = torch.randn(2, 1, *[points] * dims, dtype=torch.float64)
    model(u) if kind == "fno" else reference_forward(model, u)
    assert max(gaps) < 1e-12


@pytest.mark.parametrize("change", ["name=a", "training={unroll: 2, noise: 0.1, loss: channels}"])
def test_samples_that_do_not_fit_stream_from_the_shards_with_the_same_numbers(change, monkeypatch, caplog):
    settings = [change, "grid.seeds=0", "model={scale: channels, predicts: change}"]
    held = run_in_process(tiny("held", *settings))
    monkeypatch.setenv("PRELOWD_MEMORY_GB", "1e-6")
    with caplog.at_level("INFO", "prelowd_hpc"):
        streamed = run_in_process(tiny("streamed", *settings))
    assert caplog.text.count("batches are read from the shards") == 3
    assert numbers(streamed.root) == numbers(held.root)


@pytest.mark.slow
def test_under_torchrun_two_processes_give_the_numbers_of_one(expected):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    command = ["-m", "prelowd_hpc", "run", str(TINY), "--only", "seed=0", "--out", "w", "--threads", "1"]
    done = subprocess.run(
        [*launcher, "--local-addr", "127.0.0.1", *command], capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("persistence") == 2  # one table with its legend
    assert [one["engine"] for one in results("w").values()] == ["2 ranks"] * 3
    assert_equal_to_rounding("w", expected)


@pytest.mark.slow
@pytest.mark.parametrize("change", ["model.width=8", "target.resolution=192", "model={kind: attention, width: 64}"])
def test_plan_predicts_memory_and_disk_within_30_percent(change, tmp_path):
    settings = [
        "data={samples: 300, validation: 1, snapshots: 4}",
        "training={iterations: 2, batch_size: 8, compile: false}",
        "grid={configs: C0, sample_sizes: 8, seeds: 0}",
        "model={width: 128, modes: 16, layers: 4}",
        "target.resolution=64",
        "evaluation.rollout=2",
        change,
    ]
    plan = json.loads(invoke("plan", TINY, *[word for one in settings for word in ("--set", one)], "--json").stdout)
    workspace, observer = tiny("w", *settings), whole_runs._Observer()
    Pool(workspace, Resources(1, 1), observer, {}).run(workspace.tasks, [], 0)
    assert plan["memory_gb"]["finetune"] == pytest.approx(observer.peak / 1e9, rel=0.3)
    on_disk = np.sum([path.stat().st_size for path in tmp_path.glob("w/*/*/*")])
    assert sum(plan["disk_gb"].values()) == pytest.approx(on_disk / 1e9, rel=0.3)


def test_plan_says_what_the_disk_and_the_profile_cannot_hold():
    said = invoke("plan", "paper", "--set", "data.samples=1e9", *site(train={"memory_gb": 0.5})).stderr
    assert "The study needs 2,580," in said  # 6 x 4 bytes x 21 x (1024 + 64 x 64) x 1e9
    assert "The largest finetune run takes about 1.0 GB of memory on a CPU, and the profile gives it 0.5 GB" in said
