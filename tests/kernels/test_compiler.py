"""The cache of code that is compiled at run time."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from prelowd_hpc.kernels import compiler

SOURCE = "int size(void) { return 10 * sizeof(real); }"


def size(dtype=torch.float32):
    library = compiler.compiled(SOURCE, dtype)
    return library and library.size()


@pytest.fixture
def entries(isolated, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return lambda: list(tmp_path.glob("prelowd/kernels/*"))


def test_writers_at_once_leave_one_entry_which_serves_a_node_without_a_compiler(entries, monkeypatch):
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(size, [torch.float32] * 3)) == [40] * 3
    assert len(entries()) == 1
    monkeypatch.setenv("PATH", "")
    assert size() == 40
    assert size(torch.float64) is None


def test_another_processor_gets_its_own_entry(entries, monkeypatch):
    size()
    monkeypatch.setattr(compiler, "_machine", lambda: "an older one")
    assert size() == 40
    assert len(entries()) == 2


def test_a_truncated_entry_is_built_again_and_harms_no_library_in_use(entries):
    in_use, (entry,) = compiler.compiled(SOURCE, torch.float32), entries()
    whole = entry.read_bytes()
    entry.write_bytes(whole[: len(whole) // 3])
    assert in_use.size() == size() == 40
    assert entry.stat().st_size == len(whole)


def test_a_cache_that_cannot_be_written_is_done_without(entries, tmp_path):
    shutil.rmtree(tmp_path / "prelowd", ignore_errors=True)
    (tmp_path / "prelowd").touch()
    assert size() == 40
