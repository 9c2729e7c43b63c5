"""What a command has found out and could find out again, kept in the workspace to save the next one the work."""

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from prelowd_hpc.storage.files import atomic
from prelowd_hpc.storage.records import FORMAT_VERSION
from prelowd_hpc.study.tasks import short_hash
from prelowd_hpc.version import __version__
from prelowd_hpc.workspace.layout import Workspace

MANY = 256  # fewer results are read again, which costs little


def stamp(path: str | Path) -> str | None:
    """It changes whenever the file does, and a missing one has none."""
    try:
        found = os.stat(path)
    except FileNotFoundError:
        return None
    return f"{found.st_ino}-{found.st_size}-{found.st_mtime_ns}"


class Memo:
    """One that is damaged, or was made for another study, release or `key`, is empty."""

    def __init__(self, workspace: Workspace, name: str, key: str = "") -> None:
        self._path = workspace.root / "cache" / f"{name}.memo"
        self._key = short_hash([FORMAT_VERSION, __version__, workspace.study.model_dump(mode="json"), key]).encode()

    def _seal(self, content: bytes) -> bytes:
        return hashlib.sha256(self._key + content).hexdigest().encode()

    def read(self) -> dict[str, Any]:
        with contextlib.suppress(OSError):
            seal, _, content = self._path.read_bytes().partition(b"\n")
            if seal == self._seal(content):
                return json.loads(content)
        return {}

    def write(self, values: dict[str, Any]) -> None:
        """If the workspace can be written to."""
        content = json.dumps(values, separators=(",", ":")).encode()
        with contextlib.suppress(OSError), atomic(self._path) as temporary:
            temporary.write_bytes(self._seal(content) + b"\n" + content)
