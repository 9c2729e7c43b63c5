"""Compiled code lives on the node's own disk, since the compilers' caches are not safe on a network file system.

The workspace keeps what was compiled as archives that never change, and a process starts from those.
"""

import contextlib
import logging
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path

import torch

from prelowd_hpc.experiments.study.tasks import short_hash
from prelowd_hpc.hardware.devices import default_device, device_name
from prelowd_hpc.io.files import atomic

log = logging.getLogger(__name__)

_unpacked: set[Path] = set()
_archived: set[tuple[Path, str]] = set()  # the runs of a stack all see the same new files
_KINDS_LEFT_OUT = (".lock", ".tmp", ".gch", ".pch")


@contextlib.contextmanager
def compile_cache(root: Path) -> Iterator[None]:
    """A block that starts from the compiled code archived in the workspace `root`, and archives what it adds.

    It does nothing unless PRELOWD_CACHE names a local folder for this process.
    """
    if not (given := os.environ.get("PRELOWD_CACHE")):
        yield
        return
    local, shared = Path(given), root / "cache" / short_hash([str(torch.__version__), device_name(default_device())])
    for path in sorted(set(shared.glob("*.zip")) - _unpacked):
        _unpacked.add(path)
        _unpack(path, local)
    before = _files_in(local)
    try:
        yield
    finally:
        if new := sorted(name for name in _files_in(local) - before if (shared, name) not in _archived):
            _archived.update((shared, name) for name in new)
            _unpacked.add(path := shared / f"{short_hash(new)}.zip")
            with contextlib.suppress(OSError), atomic(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
                for name in new:
                    archive.write(local / name, name, zipfile.ZIP_DEFLATED)


def _unpack(path: Path, local: Path) -> None:
    """Extract an archive into the local cache. Files that are there may be in use, and are left alone."""
    try:
        with zipfile.ZipFile(path) as archive:
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(damaged)
            archive.extractall(local, [name for name in archive.namelist() if not (local / name).exists()])
    except Exception as error:
        log.info("%s cannot be read, so its code is compiled again. (%s)", path, error)


def _files_in(folder: Path) -> set[str]:
    kept = (path for path in folder.rglob("*") if path.is_file() and path.suffix not in _KINDS_LEFT_OUT)
    return {str(path.relative_to(folder)) for path in kept}
