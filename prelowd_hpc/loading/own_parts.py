"""Reading the text of the user's own parts into a study. It is checked and not run: only tasks run it."""

from pathlib import Path
from typing import Any

from prelowd_hpc.config.settings import as_list, validate
from prelowd_hpc.config.yaml_file import Document, Key, Mistake
from prelowd_hpc.errors import InputError
from prelowd_hpc.specs.architecture import Architecture
from prelowd_hpc.specs.code import Code
from prelowd_hpc.specs.equation import Equation
from prelowd_hpc.specs.method import Method, built_in_configs
from prelowd_hpc.specs.metric import Metric
from prelowd_hpc.specs.parts import Part
from prelowd_hpc.study.datasets import equation_name
from prelowd_hpc.study.paths import is_name


def read_parts(document: Document) -> None:
    """The values are as typed. What is malformed is left for validation to name."""
    values = document.values
    _add_installed(values)
    places: list[tuple[type[Part], Key]] = [(Architecture, ("model", "file"))]
    places += [(Equation, ("datasets", index, "solver")) for index in range(len(values.get("datasets") or ()))]
    for name, entry in _section(values, "methods").items():
        places.append((Method, ("methods", name, "file") if isinstance(entry, dict) else ("methods", name)))
    listed = _section(values, "evaluation").get("metrics") or ()
    places += [(Metric, ("evaluation", "metrics", index)) for index, one in enumerate(listed) if not is_name(one)]
    for kind, key in places:
        parent: Any = values
        for step in key[:-1]:
            parent = parent[step] if isinstance(step, int) else _section(parent, step, (dict, list))
        if isinstance(key[-1], int) or (isinstance(parent, dict) and parent.get(key[-1])):
            given = validate(Code, document, key)
            try:
                # The text that a stored study carries stands in for a file that has gone.
                code = Code.read(given.path, given.package) if not given.code or Path(given.path).exists() else given
                kind("", code).check_text()
            except InputError as error:
                raise Mistake(document.place(key), error) from error
            parent[key[-1]] = code


def _section(values: Any, key: str, kinds: tuple[type, ...] = (dict,)) -> Any:
    return values[key] if isinstance(values, dict) and isinstance(values.get(key), kinds) else {}


def _add_installed(values: dict[str, Any]) -> None:
    """A name that is neither built in nor given a file may be an entry point's."""

    def installed(kind: type[Part], name: Any) -> Code | None:
        return kind.installed(name) if isinstance(name, str) and name.lower() not in kind.built_in() else None

    model, sweep = _section(values, "model"), _section(values, "sweep")
    swept = sweep.get("model.kind") or _section(sweep, "model").get("kind") or ()
    for kind in () if model.get("file") else (model.get("kind"), *as_list(swept)):
        if code := installed(Architecture, kind):
            values["model"] = model | {"kind": model.get("kind") or kind, "file": code}
    for entry in values.get("datasets") or ():
        if isinstance(entry, dict) and isinstance(entry.get("pde"), str) and not entry.get("solver"):
            entry["solver"] = installed(Equation, equation_name(entry["pde"]))
    for name in as_list(_section(values, "grid").get("configs") or ()):
        entry = _section(values, "methods").get(str(name)) or {}
        known = str(name).upper() in built_in_configs() or str(name) in _section(values, "configurations")
        if not known and isinstance(entry, dict) and not entry.get("file") and (code := installed(Method, name)):
            values["methods"] = _section(values, "methods") | {name: entry | {"file": code}}
    if listed := (evaluation := _section(values, "evaluation")).get("metrics"):
        evaluation["metrics"] = [(is_name(one) and installed(Metric, one)) or one for one in listed]
