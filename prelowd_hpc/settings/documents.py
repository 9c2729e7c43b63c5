"""Settings files: finding one by path or shipped name, applying its `extends` and any `--set`, and writing one."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from prelowd_hpc.errors import InputError, check_format
from prelowd_hpc.settings import yaml_file
from prelowd_hpc.settings.validation import did_you_mean
from prelowd_hpc.settings.yaml_file import Document, Key
from prelowd_hpc.version import PACKAGE


class DocumentType(NamedTuple):
    """A kind of settings file: a study, or a site profile.

    Attributes:
        noun: Its name in messages.
        shipped_as: Patterns of the paths in the package's folder `shipped`, whose * is the name.
        format_version: The format that this release writes.
        anchor: Makes the paths in a file's values absolute, in place, given the file.
        upgrade: Brings the values of a stated format up to the current one, in place.
    """

    noun: str
    shipped_as: tuple[str, ...]
    format_version: int
    anchor: Callable[[dict[str, Any], Path], None] = lambda values, file: None
    upgrade: Callable[[dict[str, Any], int], None] = lambda values, version: None

    def shipped(self) -> dict[str, Path]:
        """The files of this kind that come with the package, by name."""
        folder = PACKAGE / "shipped"
        return {
            Path(path.relative_to(folder).parts[1]).stem: path
            for pattern in self.shipped_as
            for path in sorted(folder.glob(pattern))
        }

    def locate(self, name: str | Path, beside: Path = Path(), prefix: str = "") -> Path:
        """The file `name`, relative to the folder `beside`, or else the shipped one. `prefix` starts any error."""
        path, known = beside / Path(name).expanduser(), self.shipped()
        if os.path.exists(path) and not path.is_dir():
            return path
        if (stem := str(name).lower().removesuffix(".yaml")) in known:
            return known[stem]
        if "\n" in str(name):
            raise InputError(f"{prefix}Expected the name of a {self.noun}, and found YAML text. Save it as a file.")
        raise InputError(
            f"{prefix}{str(name)!r} is neither a file nor a shipped {self.noun}. {did_you_mean(str(name), known)}"
        )

    def read(self, path: Path, chain: tuple[Path, ...] = ()) -> Document:
        """Read a file, and merge it into all that it extends. `chain` holds the files that extend it."""
        return self.resolve(yaml_file.read_file(path), path, chain)

    def resolve(self, document: Document, path: Path, chain: tuple[Path, ...] = ()) -> Document:
        """Upgrade a document, make its paths absolute and apply its `extends`, as if it were the file `path`."""
        place = document.place(("extends",))
        version = document.values.pop("format_version", self.format_version)
        if not str(version).isdecimal() or int(version) < 1:
            raise InputError(f"{document.place(('format_version',))}: format_version is {version!r}. Remove the line.")
        check_format(int(version), self.format_version, path)
        self.upgrade(document.values, int(version))
        self.anchor(document.values, path)
        base = document.values.pop("extends", None)
        if base is None:
            return document
        if not isinstance(base, str):
            raise InputError(f"{place}: extends takes one file, or the name of a shipped {self.noun}.")
        parent = self.locate(base, path.parent, f"{place}: ")
        chain = (*chain, path.resolve())
        if parent.resolve() in chain or len(chain) > yaml_file.MAX_DEPTH:
            names = " -> ".join(link.name for link in (*chain, parent))
            raise InputError(f"{place}: extends never ends ({names}). Remove one of these `extends` lines.")
        inherited = self.read(parent, chain)
        inherited.values.pop("name", None)
        return merge(inherited, document)

    def text(self, values: dict[str, Any]) -> str:
        """The values as YAML, under the current format version."""
        versioned = {"format_version": self.format_version} | values
        return yaml.safe_dump(versioned, sort_keys=False, default_flow_style=None, width=120)


def override(text: str, *, lists: tuple[str, ...], texts: tuple[str, ...]) -> Document:
    """Parse one `--set KEY=VALUE` into a document to merge.

    Args:
        text: Such as `training.iterations=200`.
        lists: The sections and keys in which `a,b` means `[a, b]`.
        texts: The keys whose value is taken as typed, and not as YAML.
    """
    name, equals, value = text.partition("=")
    key: Key = tuple(part.strip() for part in name.split("."))
    if not equals or not all(key):
        raise InputError(f"--set {text}: expected KEY=VALUE, as in --set training.iterations=200.")
    value, dotted = value.strip(), ".".join(map(str, key))
    if (key[0] in lists or dotted in lists) and "," in value and not value.startswith(("[", "{")):
        value = f"[{value}]"
    is_text = dotted in texts and value not in ("", "null")
    values = value if is_text else yaml_file.parse(value, f"--set {text}", numbered=False).values
    for part in reversed(key):
        values = {part: values}
    return Document(values, {key: f"--set {text}"})


def merge(base: Document, top: Document) -> Document:
    """Lay `top` over `base`. Sections merge key by key, while lists and single values are replaced."""
    replaced: dict[Key, str] = {}

    def merged(old: Any, new: Any, key: Key) -> Any:
        if isinstance(old, dict) and new is None:
            return old
        if isinstance(old, dict) and isinstance(new, dict):
            return old | {name: merged(old.get(name), value, (*key, name)) for name, value in new.items()}
        replaced[key] = top.place(key) if () in top.places else next(iter(top.places.values()))
        return new

    values = merged(base.values, top.values, ())
    kept = {k: place for k, place in base.places.items() if not any(k[:n] in replaced for n in range(len(k) + 1))}
    return Document(values, {k: place for k, place in (kept | replaced).items() if k not in top.places} | top.places)
