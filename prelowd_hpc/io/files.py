"""Atomic writes, checks for disk space and permission, and reads that allow for a missing file."""

import contextlib
import os
import resource
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from prelowd_hpc.errors import InputError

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
    """Write UTF-8 text atomically; see `atomic`."""
    with atomic(path, exclusive=exclusive) as temporary:
        temporary.write_text(text, encoding="utf-8")


def check_room(folder: Path, size: int, way_out: str, what: str = "The data needs") -> None:
    """Raise an InputError if `size` bytes would not fit in `folder`. The message begins `what` and ends `way_out`."""
    if size > (free := shutil.disk_usage(folder).free):
        raise InputError(f"{what} {size / 1e9:,.1f} GB, but {folder} has {free / 1e9:,.1f} GB free.\n{way_out}")


def check_room_for_file(path: Path, size: int, way_out: str) -> None:
    """Refuse one file of `size` bytes that the disk, or this process's limit on a file's size, would cut short."""
    check_room(nearest_existing(path.parent), size, way_out, f"{path} would need")
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    if limit != resource.RLIM_INFINITY and size > limit:
        raise InputError(f"{path} would need {size:,} bytes, but `ulimit -f` allows {limit:,}.\n{way_out}")


def nearest_existing(folder: Path) -> Path:
    """The folder itself, or its nearest ancestor that exists."""
    return next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))


def why_closed(folder: Path) -> str | None:
    """Why this user cannot write in the folder or create it, as a sentence. None if they can."""
    if not (nearest := nearest_existing(folder)).is_dir():
        return f"{nearest} is a file."
    return None if os.access(nearest, os.W_OK | os.X_OK) else f"you cannot write to {nearest}."


def set_aside(path: Path) -> None:
    """Rename a damaged file to `*.damaged`, so that it counts as missing and is made again."""
    with contextlib.suppress(OSError):
        path.replace(path.with_name(path.name + ".damaged"))


def cache_folder() -> Path:
    """The user's cache for prelowd, by default ~/.cache/prelowd."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "prelowd"


def names_in(folder: str | Path) -> list[str]:
    """The names in a folder, or none if it does not exist."""
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return []


def tail(path: Path, size: int = 16384) -> str:
    """The last `size` bytes of a file as text, or "" if it does not exist."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - size))
            return file.read().decode(errors="replace")
    except FileNotFoundError:
        return ""
