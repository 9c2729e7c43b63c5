"""From a file or a shipped name, through `extends` and `--set`, to a Study or a Site, and back to text."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from prelowd_hpc.errors import InputError, check_format
from prelowd_hpc.study import named_files, yaml_file
from prelowd_hpc.study.checks import check
from prelowd_hpc.study.schema import FORMAT_VERSION, Study
from prelowd_hpc.study.settings import Conflict, Settings, nearest, validate
from prelowd_hpc.study.site import Site
from prelowd_hpc.study.yaml_file import Document, Key
from prelowd_hpc.version import PACKAGE

_SHIPPED = {"study": PACKAGE / "shipped" / "jobs", "site profile": PACKAGE / "shipped" / "slurm"}


def read_study(study: str | Path, overrides: Iterable[str], describe: named_files.Describe | None) -> Study:
    """Without `describe`, the files that the study names are not looked at: a stored study has described them."""
    path = locate(study, "study")
    document = _read_with_bases(path, "study")
    document.values["name"] = document.values.get("name") or path.stem
    for text in overrides:
        document = _merge(document, _anchored(_override(text), Path.cwd()))
    if describe:
        named_files.complete(document, describe)
    settings = validate(Study, document)
    try:
        check(settings)
    except Conflict as conflict:
        raise conflict.located(document) from None
    return settings


def load_site(site: str | Path) -> Site:
    """Read a site profile, or a shipped one by name."""
    return validate(Site, _read_with_bases(locate(site, "site profile"), "site profile"))


def dump(settings: Settings) -> str:
    """YAML that loads to equal settings."""
    values = {"format_version": FORMAT_VERSION} | settings.model_dump(mode="json", exclude_none=True)
    return yaml.safe_dump(values, sort_keys=False, default_flow_style=None, width=120)


def shipped(kind: str) -> dict[str, Path]:
    return {path.stem: path for path in sorted(_SHIPPED[kind].glob("*.yaml"))}


def locate(name: str | Path, kind: str, beside: Path = Path(), prefix: str = "") -> Path:
    path, known = beside / Path(name).expanduser(), shipped(kind)
    if path.exists() and not path.is_dir():
        return path
    if (stem := str(name).lower().removesuffix(".yaml")) in known:
        return known[stem]
    raise InputError(f"{prefix}{str(name)!r} is neither a file nor a shipped {kind}. {nearest(str(name), known)}")


def _read_with_bases(path: Path, kind: str, chain: tuple[Path, ...] = ()) -> Document:
    document = _anchored(yaml_file.read_file(path), path.parent)
    place = document.place(("extends",))
    version = document.values.pop("format_version", "1")
    if not str(version).isdecimal() or int(version) < 1:
        raise InputError(f"{document.place(('format_version',))}: format_version is {version!r}. Remove the line.")
    check_format(int(version), FORMAT_VERSION, path)
    base = document.values.pop("extends", None)
    if base is None:
        return document
    if not isinstance(base, str):
        raise InputError(f"{place}: extends takes one file, or the name of a shipped {kind}.")
    parent = locate(base, kind, path.parent, f"{place}: ")
    chain = (*chain, path.resolve())
    if parent.resolve() in chain or len(chain) > yaml_file.MAX_DEPTH:
        names = " -> ".join(link.name for link in (*chain, parent))
        raise InputError(f"{place}: extends never ends ({names}). Remove one of these `extends` lines.")
    inherited = _read_with_bases(parent, kind, chain)
    inherited.values.pop("name", None)
    return _merge(inherited, document)


def _anchored(document: Document, folder: Path) -> Document:
    named_files.anchor(document.values, folder)
    return document


def _override(text: str) -> Document:
    name, equals, value = text.partition("=")
    key: Key = tuple(part.strip() for part in name.split("."))
    if not equals or not all(key):
        raise InputError(f"--set {text}: expected KEY=VALUE, as in --set training.iterations=200.")
    value = value.strip()
    if key[0] in ("grid", "sweep") and "," in value and not value.startswith(("[", "{")):
        value = f"[{value}]"
    is_text = key in (("name",), ("store",)) and value not in ("", "null")
    values = value if is_text else yaml_file.parse(value, f"--set {text}", numbered=False).values
    for part in reversed(key):
        values = {part: values}
    return Document(values, {key: f"--set {text}"})


def _merge(base: Document, top: Document) -> Document:
    """Sections merge key by key; lists and single values are replaced."""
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
