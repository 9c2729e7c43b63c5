"""YAML as people save it, read into dicts, lists and strings that remember their lines.

Every scalar stays the text that was typed, and the schema converts it. So `1e-3`, `0123` and `1:30:00` never meet
YAML 1.1's rules for numbers.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from prelowd_hpc.errors import InputError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32

Key = tuple[str | int, ...]


class SettingError(InputError):
    """In a setting, with the place where that was typed."""

    def __init__(self, place: str, text: object) -> None:
        super().__init__(f"{place}: {text}")
        self.place, self.text = place, str(text)

    def __reduce__(self) -> tuple[Any, ...]:
        return SettingError, (self.place, self.text)


@dataclass
class Document:
    values: Any
    places: dict[Key, str] = field(default_factory=dict)  # later entries were set later

    def place(self, *keys: Key) -> str:
        """Where the last-set of these keys was typed; failing that, the section that holds the first."""
        typed = [key for key in keys if key in self.places]
        if len(typed) > 1:
            typed.sort(key=list(self.places).index)
        return self.places[typed[-1]] if typed else self.place(keys[0][:-1])


def read_file(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path} is over 1 MB, the limit for a study or site file. Is it the right file?")
    try:
        text = yaml.reader.Reader(raw).buffer.removesuffix("\0")
    except yaml.reader.ReaderError as error:
        line = raw.count(b"\n", 0, error.position) + 1
        raise InputError(f"{path}, line {line}: this is not plain text. Save the file as UTF-8.") from error
    document = parse(text, str(path))
    if document.values is None:
        document.values = {}
    if not isinstance(document.values, dict):
        raise InputError(f"{path}, line 1: expected lines of the form `key: value`.")
    return document


def parse(text: str, source: str, *, numbered: bool = True) -> Document:
    reader = _Reader(source, numbered)
    # Editors leave tabs on empty lines, and web pages a no-break space after a colon.
    text = "\n".join(line.rstrip() for line in text.replace(":\xa0", ": ").split("\n"))
    try:
        _check_nesting(text, reader)
        root = yaml.compose(text, Loader=yaml.CSafeLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        if "nesting depth" in str(error.problem):  # the library's own limit, met while it looks ahead
            reader.check_depth(MAX_DEPTH + 1, mark.line if mark else 0)
        problem = f"not valid YAML: {error.problem}. Check the indentation, brackets and quotes up to here."
        if mark and "\t" in "".join(text.split("\n")[mark.line : mark.line + 1]):
            problem = "YAML does not allow a tab here. Use spaces."
        raise InputError(f"{reader.at(mark.line if mark else 0)}: {problem}") from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position)
        raise InputError(f"{reader.at(line)}: the file holds a control character. Save it as plain text.") from error
    return Document(reader.convert(root, ()) if root else None, reader.places)


def _check_nesting(text: str, reader: "_Reader") -> None:
    """Composing is recursive, so depth is checked first, on the flat stream of events."""
    depth = 0
    for event in yaml.parse(text, Loader=yaml.CSafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        reader.check_depth(depth, event.start_mark.line if event.start_mark else 0)


class _Reader:
    def __init__(self, source: str, numbered: bool) -> None:
        self.source, self.numbered = source, numbered
        self.places: dict[Key, str] = {(): source}
        self.size = 0

    def at(self, line: int) -> str:
        return f"{self.source}, line {line + 1}" if self.numbered else self.source

    def check_depth(self, depth: int, line: int) -> None:
        if depth > MAX_DEPTH:
            raise InputError(
                f"{self.at(line)}: nested over {MAX_DEPTH} levels deep. Look for runaway brackets or aliases."
            )

    def convert(self, node: yaml.Node, key: Key) -> Any:
        line = node.start_mark.line
        self.check_depth(len(key), line)
        self.size += 2 + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
        if self.size > MAX_BYTES:
            raise InputError(f"{self.at(line)}: over 1 MB with its aliases expanded. Use fewer aliases.")
        self.places.setdefault(key, self.at(line))
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, (*key, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, key)
        return None if node.tag.endswith(":null") else node.value

    def _mapping(self, node: yaml.MappingNode, key: Key) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        values: dict[str, Any] = {}
        for name, value in node.value:
            place = self.at(name.start_mark.line)
            if not isinstance(name, yaml.ScalarNode):
                raise InputError(f"{place}: a key must be a plain word.")
            if name.tag.endswith(":merge"):
                for part in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(part, yaml.MappingNode):
                        raise InputError(f"{place}: `<<` needs a section of keys to merge.")
                    merged = self.convert(part, (*key, "<<")) | merged
            elif name.value in values:
                first = self.places[(*key, name.value)]
                raise InputError(
                    f"{place}: the key {name.value!r} is repeated (first at {first}). Keep one of the two."
                )
            else:
                self.places[(*key, name.value)] = place
                values[name.value] = self.convert(value, (*key, name.value))
        return merged | values
