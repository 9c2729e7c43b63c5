import os
import shutil

import pytest
import torch
from cluster import Cluster
from helpers import REPOSITORY, Faults, numbers, run_in_process, tiny
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def isolated(request, tmp_path, monkeypatch):
    """Every test has its own folder and cache, and only those marked `cuda` see a GPU."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    # Importing netCDF4 sets it, which would lend its filters to the processes that later tests start.
    monkeypatch.delenv("HDF5_PLUGIN_PATH", raising=False)
    if request.node.get_closest_marker("cuda"):
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
    else:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        return run_in_process(tiny(tmp_path_factory.mktemp("undisturbed"))).root


@pytest.fixture
def expected(undisturbed):
    """The numbers of the tiny study, run with one thread and no disturbance."""
    return numbers(undisturbed)


@pytest.fixture
def finished(undisturbed, tmp_path):
    """A workspace in which the tiny study is done, moved from where it was made."""
    return shutil.copytree(undisturbed, tmp_path / "finished")


@pytest.fixture
def pretrained(finished):
    """A workspace with the tiny study's data and pretrainings, in which nothing has been asked for."""
    for folder in [*finished.glob("tasks/*-C?-*"), finished / "requests"]:
        shutil.rmtree(folder)
    return finished


@pytest.fixture
def faults(tmp_path, monkeypatch):
    (tmp_path / "faults").mkdir()
    monkeypatch.setenv("FAULTS", str(tmp_path / "faults"))
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY / "tests" / "faults"), prepend=os.pathsep)
    planted = Faults(tmp_path / "faults")
    yield planted
    planted.clear()


@pytest.fixture
def slurm(monkeypatch):
    cluster = Cluster(monkeypatch)
    yield cluster
    cluster.stop()
