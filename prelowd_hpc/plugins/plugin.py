"""What all plugins share. A plugin is a Python file: one of the package's, the user's own, or an installed package's.

Its functions, their options and its traits are read from its text, and only `load` runs it. Where checking or planning
a built-in plugin needs code, that is a subclass in `SPECS` of the file `specs.py` beside it.
"""

import functools
import importlib
import importlib.machinery
import importlib.util
import json
import types
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from prelowd_hpc.errors import InputError
from prelowd_hpc.plugins.code import TRAITS, Code, Signature
from prelowd_hpc.settings.validation import S, SettingsConflict, did_you_mean, validate
from prelowd_hpc.settings.yaml_file import Document
from prelowd_hpc.version import PACKAGE

P = TypeVar("P", bound="Plugin")


@dataclass(frozen=True)
class Plugin:
    """An architecture, method, equation or metric.

    Attributes:
        name: By which a study refers to it.
        code: The text of its file.
        module: Its import path if it is built in, and else None.
    """

    name: str
    code: Code
    module: str | None = None  # of a built-in plugin

    package: ClassVar[str]  # of the built-in ones
    folder: ClassVar[str]  # installed ones are in the entry point group prelowd.<folder>
    function: ClassVar[str]  # that every such file defines
    example: ClassVar[str]  # its signature

    @classmethod
    def built_in(cls: type[P]) -> dict[str, P]:
        """The package's own plugins of this kind, by name."""
        return _built_in(cls)  # type: ignore[arg-type, return-value]

    @classmethod
    def find(cls: type[P], name: str, code: Code | None = None) -> P:
        """The plugin that `code` defines, or without any code the built-in one of this name."""
        return cls(name, code) if code else cls.built_in()[name]

    @classmethod
    def installed(cls, name: str) -> Code | None:
        """The file of the module that an installed package registers under this name, if any. Nothing is imported."""
        from importlib.metadata import entry_points

        point = next(iter(entry_points(group=f"prelowd.{cls.folder}", name=name)), None)
        if point is None:
            return None
        first, *others = point.module.split(".")
        spec = importlib.util.find_spec(first)
        for other in others:
            spec = spec and importlib.machinery.PathFinder.find_spec(other, spec.submodule_search_locations or [])
        if not (spec and spec.origin):
            raise InputError(f"{name} is registered as {point.module}, which is missing. Install its package again.")
        is_package = spec.submodule_search_locations is not None
        return Code.read(spec.origin, point.module if is_package else point.module.rpartition(".")[0] or None)

    def load(self) -> types.ModuleType:
        """Run its file, once per process, and return the module."""
        return importlib.import_module(self.module) if self.module else self.code.run()

    @property
    def digest(self) -> str | None:
        """The SHA-256 of a user's plugin, which enters task ids.

        None for a built-in one, which is known by its name.
        """
        return None if self.module else self.code.sha256

    @property
    def mark(self) -> dict[str, str] | None:
        """How a model file refers to a user's plugin: by its kind, its file's name and its digest."""
        return (
            {"folder": self.folder, "file": Path(self.code.path).name, "sha256": self.digest} if self.digest else None
        )

    def defines(self, function: str) -> bool:
        """Whether the top level of its file binds this name."""
        return function in self.code.outline.names

    def check_text(self) -> None:
        """Raise an InputError if the file lacks the required function, or if its `PRELOWD` is not valid."""
        if not self.defines(self.function):
            raise InputError(f"{self.code.path} does not define {self.example}. docs/how-to/plugins.md has examples.")
        _ = self.traits

    @property
    def traits(self) -> object:
        return None

    def _stated(self, schema: type[S]) -> S:
        """The file's literal `PRELOWD`, validated as this kind's traits."""
        return validate(schema, Document({TRAITS: self.code.outline.traits}, {(): self.code.path}), (TRAITS,))

    @cached_property
    def signature(self) -> Signature:
        """The options that its required function takes after the first argument."""
        return self.code.outline.signature(self.function, after=1)

    def takes(self, option: str) -> bool:
        """Whether its required function accepts this keyword."""
        return self.signature.takes_any or option in self.signature.names

    def options(self, given: Mapping[str, Any], key: str) -> dict[str, Any]:
        """Check the options that a user gave, and add the defaults, so that spelling a default out changes no id.

        Args:
            given: The user's options.
            key: Their place in the study, for messages.
        """
        for name in given:
            if not self.takes(name):
                hint = did_you_mean(name, self.signature.names) if self.signature.names else "It takes none."
                raise SettingsConflict(f"{self.name} has no option {name!r}.\n{hint}", f"{key}.{name}", key)
        for name in self.signature.required:
            if name not in given:
                raise SettingsConflict(f"{self.name} needs the option {name!r}.\nAdd it to {key}.", key)
        return {name: value for name, value in self.signature.defaults if _survives_json(value)} | dict(given)


def _survives_json(value: object) -> bool:
    try:
        return bool(json.loads(json.dumps(value, allow_nan=False)) == value)
    except (TypeError, ValueError):
        return False


@functools.cache
def _built_in(kind: type[Plugin]) -> dict[str, Plugin]:
    """The files NAME.py and NAME/NAME.py in the kind's package that define its function, by name."""
    folder = PACKAGE.joinpath(*kind.package.split("."))
    has_specs = (folder / "specs.py").exists()
    specs = importlib.import_module(f"{PACKAGE.name}.{kind.package}.specs").SPECS if has_specs else {}
    found = {}
    for path in sorted(
        [*folder.glob("*.py"), *(path for path in folder.glob("*/*.py") if path.stem == path.parent.name)]
    ):
        if f"\ndef {kind.function}(" in (text := path.read_text(encoding="utf-8")):
            name, module = (
                path.stem.replace("_", "-"),
                ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts),
            )
            found[name] = specs.get(name, kind)(name, Code(path=str(path), code=text), module)
    return found
