"""A Python file as text: what can be told of it without running it, running it, and which texts the user trusts.

A model's file holds no code, only a digest of it. The model opens without being told the file if it lies in a
workspace for which the user named that very text. The record is in the user's cache, where no one else's files land.
"""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import linecache
import os
import sys
import types
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from prelowd_hpc.errors import DamagedError, InputError
from prelowd_hpc.io.files import cache_folder
from prelowd_hpc.io.records import read_record, write_record
from prelowd_hpc.migrations.plugins import provide_former_modules
from prelowd_hpc.settings.validation import AtPath
from prelowd_hpc.version import PACKAGE

TRAITS = "PRELOWD"  # the name of the literal in which a file states traits about itself


class Code(AtPath):
    """A plugin's source text. It is stored in the study, so queued jobs and other nodes need no copy of the file."""

    path: str
    code: Annotated[str, Field(repr=False)] = ""
    package: str | None = None  # of an installed file, for its relative imports

    @classmethod
    def read(cls, path: str | Path, package: str | None = None) -> "Code":
        try:
            text = importlib.util.decode_source(Path(path).read_bytes())
            compile(text, path, "exec")
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from error
        except (SyntaxError, ValueError) as error:
            raise InputError(f"{path} is not valid Python: {error}.") from error
        return cls(path=str(path), code=text, package=package)

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.code.encode()).hexdigest()

    @property
    def outline(self) -> "Outline":
        return _outline(self.code, self.path)

    def run(self) -> types.ModuleType:
        """Execute the text as a module, once per process, and return that module."""
        name = f"{self.package + '.' if self.package else ''}_prelowd_{self.sha256[:12]}"
        if name not in sys.modules:
            label = f"{Path(self.path).name} (as stored, {self.sha256[:6]})"
            linecache.cache[label] = (len(self.code), None, self.code.splitlines(keepends=True), label)  # tracebacks
            module = sys.modules[name] = types.ModuleType(name)
            module.__package__ = self.package or ""
            provide_former_modules()
            try:
                exec(compile(self.code, label, "exec"), vars(module))
            except BaseException as error:
                del sys.modules[name]
                if isinstance(error, ImportError) and (error.name or "").startswith(f"{PACKAGE.name}."):
                    raise InputError(
                        f"{self.path} imports something that this release does not have: {error.msg}.\n"
                        "Copy that code into the file, or take the import from the built-in plugin that the file began "
                        "as. An edited plugin makes new tasks."
                    ) from error
                raise
        return sys.modules[name]


@dataclass(frozen=True)
class Signature:
    """The arguments that a function takes by keyword."""

    names: tuple[str, ...] = ()
    required: tuple[str, ...] = ()
    defaults: tuple[tuple[str, Any], ...] = ()  # those that are literals
    takes_any: bool = True


@dataclass(frozen=True)
class Outline:
    """What parsing a file tells without running it: its top-level names, its functions and its `PRELOWD` literal."""

    names: frozenset[str]  # that the top level binds
    functions: dict[str, ast.arguments]
    traits: Any

    def signature(self, function: str, after: int) -> Signature:
        """A function's arguments after the first `after`.

        One that no plain `def` defines is taken to accept anything.
        """
        if (given := self.functions.get(function)) is None:
            return Signature()
        positional = [*given.posonlyargs, *given.args]
        padded = [None] * (len(positional) - len(given.defaults)) + list(given.defaults)
        pairs = [*zip(positional, padded, strict=True)][after:]
        pairs += [*zip(given.kwonlyargs, given.kw_defaults, strict=True)]
        defaults = {}
        for argument, default in pairs:
            with contextlib.suppress(ValueError, TypeError):
                defaults[argument.arg] = ast.literal_eval(default or ast.Name(""))
        required = tuple(argument.arg for argument, default in pairs if default is None)
        return Signature(tuple(a.arg for a, _ in pairs), required, tuple(defaults.items()), given.kwarg is not None)


@functools.lru_cache(maxsize=64)
def _outline(text: str, path: str) -> Outline:
    tree, traits = ast.parse(text, path), {}
    for node in tree.body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            if any(isinstance(target, ast.Name) and target.id == TRAITS for target in targets):
                try:
                    traits = ast.literal_eval(node.value)
                except (ValueError, TypeError):
                    raise InputError(
                        f"{path}, line {node.lineno}: {TRAITS} is read without running the file. "
                        "Write it with plain numbers, texts, lists and dicts."
                    ) from None
    functions = {node.name: node.args for node in tree.body if isinstance(node, ast.FunctionDef)}
    return Outline(frozenset(compile(tree, path, "exec").co_names), functions, traits)


def _place(workspace: Path, sha256: str) -> Path:
    key = hashlib.sha256(os.fsencode(workspace.resolve()) + sha256.encode()).hexdigest()
    return cache_folder() / "named" / f"{key[:32]}.json"


def trust_code(workspace: Path, sha256: str, code: dict[str, Any]) -> None:
    """Note in the user's cache that they ran this text in this workspace, so its models open without `--code`."""
    with contextlib.suppress(OSError):
        if not _place(workspace, sha256).exists():
            write_record(_place(workspace, sha256), code)


def trusted_code(model: Path, sha256: str) -> dict[str, Any] | None:
    """The text with this digest, if the user ran it in the workspace that holds `model`, as DIR/tasks/ID/FILE."""
    with contextlib.suppress(OSError, DamagedError):
        return read_record(_place(model.resolve().parent.parent.parent, sha256))
    return None
