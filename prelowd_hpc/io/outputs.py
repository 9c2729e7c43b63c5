"""Output among the user's own files. Only what prelowd wrote, and no one has changed since, is replaced or removed.

CSV and NumPy files have no room for a mark, so the SHA-256 of each output is appended to a record of its folder. A
record that is lost makes its files count as the user's, which costs an `--overwrite` and never a file.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from prelowd_hpc.errors import InputError
from prelowd_hpc.io.files import atomic, cache_folder, why_closed

_MOST_NAMED = 5  # files in a refusal


class InTheWayError(InputError):
    """A file of the user's lies where an output would go."""


class OutputFolder:
    """The files that a command writes into one folder.

    Args:
        folder: It need not exist yet.
        overwrite: Whether the user's files may be replaced. They are never removed.
        contents: What the command writes. Each kind has its own record, so that a report never takes the picture
            of a prediction for a figure of its own.
        record: Where the digests are kept. By default that is the user's cache, or the folder if there is no cache.
    """

    def __init__(
        self, folder: Path, overwrite: bool = False, *, contents: str = "files", record: Path | None = None
    ) -> None:
        self.folder, self.overwrite = folder, overwrite
        key = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:32]
        cached = cache_folder() / "written" / f"{contents}-{key}.sha256"
        self.record = record or (folder / f".prelowd-{contents}.sha256" if why_closed(cached.parent) else cached)

    def is_ours(self, name: str) -> bool:
        """Whether prelowd wrote this very content under this name. A symbolic link is always the user's."""
        path = self.folder / name
        return path.is_file() and not path.is_symlink() and self._has(_entry(name, path))

    def check(self, names: Iterable[str]) -> None:
        """Refuse, before any work, if one of these files cannot be written or would replace one of the user's."""
        if closed := why_closed(self.folder):
            raise InputError(f"Nothing can be written in {self.folder}: {closed} Give another path.")
        there = [path for name in names if os.path.lexists(path := self.folder / name)]
        for path in there:
            if not (path.is_file() or path.is_symlink()):
                raise InTheWayError(f"{path} is in the way, and is not a plain file. Move it, or write elsewhere.")
        if theirs := [str(path) for path in there if not (self.overwrite or self.is_ours(path.name))]:
            more = f" and {len(theirs) - _MOST_NAMED} more" if len(theirs) > _MOST_NAMED else ""
            raise InTheWayError(
                f"This would replace {', '.join(theirs[:_MOST_NAMED])}{more}, which prelowd has no record of writing, "
                "or which changed since.\nWrite elsewhere, or add --overwrite (in Python, overwrite=True)."
            )

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield a temporary path that becomes the file `name` on success."""
        with atomic(self.folder / name) as temporary:
            yield temporary
            self.check([name])  # again, since the work may have taken hours
            self.note(name, temporary)  # before the rename, so that a kill leaves no output without its record

    def write_text(self, name: str, text: str) -> None:
        with self.writing(name) as temporary:
            temporary.write_text(text, encoding="utf-8")

    def remove(self, names: Iterable[str]) -> None:
        """Delete those of these files that are prelowd's."""
        for name in filter(self.is_ours, names):
            (self.folder / name).unlink(missing_ok=True)

    def note(self, name: str, content: Path) -> None:
        """Record that prelowd wrote what `content` holds as `name`. Appending lets several commands do so at once."""
        if not self._has(entry := _entry(name, content)):
            with contextlib.suppress(OSError):  # a full home folder must not cost the output
                self.record.parent.mkdir(parents=True, exist_ok=True)
                with self.record.open("ab") as file:
                    file.write(entry)

    def _has(self, entry: bytes) -> bool:
        return self.record.is_file() and entry in self.record.read_bytes()


class OutputFile:
    """One file that the user named. Making this refuses what must not be replaced, and writes nothing.

    Args:
        path: Where to write.
        overwrite: Whether a file of the user's may be replaced.
        inputs: The files and folders that the command reads. Not even `overwrite` changes these.
    """

    def __init__(self, path: Path, overwrite: bool = False, inputs: Iterable[str | Path] = ()) -> None:
        if any(path.resolve().is_relative_to(Path(given).resolve()) for given in inputs):
            raise InputError(f"Writing {path} would change an input. Give another path.")
        self.path, self.suffix, self._folder = path, path.suffix.lower(), OutputFolder(path.parent, overwrite)
        self._folder.check([path.name])

    def writing(self) -> contextlib.AbstractContextManager[Path]:
        """Yield a temporary path that becomes the file on success."""
        return self._folder.writing(self.path.name)


def _entry(name: str, content: Path) -> bytes:
    """A line as `sha256sum` prints it."""
    digest = hashlib.sha256()
    with content.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return f"{digest.hexdigest()}  ".encode() + os.fsencode(name) + b"\n"
