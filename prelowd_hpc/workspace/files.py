"""Writes that a reader sees whole or not at all, and JSON records that carry a version and a checksum."""

import contextlib
import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prelowd_hpc.errors import DamagedError, check_format

FORMAT_VERSION = 1
TEMPORARY = ".*.tmp"


@contextlib.contextmanager
def atomic(path: Path, *, exclusive: bool = False) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` on success.

    With `exclusive`, raise FileExistsError if `path` exists. That takes a hard link, which is atomic on NFS and Lustre.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}.tmp")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        if not exclusive:
            temporary.replace(path)
            return
        try:
            os.link(temporary, path)
        except FileExistsError:
            if temporary.stat().st_nlink < 2:  # NFS reports a link as failed when it had to repeat the request
                raise
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str, *, exclusive: bool = False) -> None:
    with atomic(path, exclusive=exclusive) as temporary:
        temporary.write_text(text, encoding="utf-8")


def seal(values: dict[str, Any]) -> str:
    """Strict JSON with `format_version` and a checksum of the values."""
    values = {"format_version": FORMAT_VERSION} | values
    return json.dumps(values | {"checksum": _checksum(values)}, indent=1, allow_nan=False) + "\n"


def unseal(text: str | bytes, source: Path) -> dict[str, Any]:
    try:
        values = json.loads(text)
        stated = values.pop("checksum", None)
    except (ValueError, AttributeError, TypeError) as error:
        raise DamagedError(f"{source} is damaged: it does not hold a whole JSON record.") from error
    check_format(values.get("format_version"), FORMAT_VERSION, source)
    if stated != _checksum(values):
        raise DamagedError(f"{source} is damaged: its content does not match its checksum.")
    del values["format_version"]
    return values


def write_record(path: Path, values: dict[str, Any], *, exclusive: bool = False) -> None:
    write_text(path, seal(values), exclusive=exclusive)


def read_record(path: Path) -> dict[str, Any]:
    return unseal(path.read_bytes(), path)


def set_aside(path: Path) -> None:
    """Keep a damaged file under another name, so that it counts as missing and is made again."""
    with contextlib.suppress(OSError):
        path.replace(path.with_name(path.name + ".damaged"))


def cache_folder() -> Path:
    """For what can be found out again, and is not tied to one workspace."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "prelowd"


def names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return []


def tail(path: Path, size: int = 16384) -> str:
    """The end of a log, or nothing if there is none."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - size))
            return file.read().decode(errors="replace")
    except FileNotFoundError:
        return ""


def _checksum(values: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]
