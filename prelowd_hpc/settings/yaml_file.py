"""YAML as people save it, read into dicts, lists and strings that remember their lines.

Every scalar stays the text that was typed, and the schema converts it. So `1e-3`, `0123` and `1:30:00` never meet
YAML 1.1's rules for numbers.
"""

import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from prelowd_hpc.errors import InputError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
_TOO_DEEP = f"nested over {MAX_DEPTH} levels deep. Look for runaway brackets or aliases."

Key = tuple[str | int, ...]  # the path to a value: keys of dicts and indices of lists


class SettingError(InputError):
    """A mistake in a setting. `place` is where it was typed, such as "a.yaml, line 3"."""

    def __init__(self, place: str, text: object) -> None:
        super().__init__(f"{place}: {text}")
        self.place, self.text = place, str(text)

    def __reduce__(self) -> tuple[Any, ...]:
        return SettingError, (self.place, self.text)


@dataclass
class Document:
    """Settings before validation.

    Attributes:
        values: Nested dicts and lists, whose scalars are strings or None.
        places: Where each key was typed, in the order in which they were set.
    """

    values: Any
    places: dict[Key, str] = field(default_factory=dict)

    def place(self, *keys: Key) -> str:
        """Where the last set of these keys was typed. If none is set, where the first one's section was."""
        typed = [key for key in keys if key in self.places]
        if len(typed) > 1:
            typed.sort(key=list(self.places).index)
        return self.places[typed[-1]] if typed else self.place(keys[0][:-1])


def read_file(path: Path) -> Document:
    """Read a YAML file of `key: value` lines, in UTF-8 or with a byte-order mark."""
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
    """Parse YAML into dicts, lists, strings and None, with aliases and `<<` merges expanded.

    Args:
        text: The YAML.
        source: Where it is from, for messages.
        numbered: Whether messages add the line's number to `source`.
    """

    def place(line: int) -> str:
        return f"{source}, line {line + 1}" if numbered else source

    # YAML refuses the tabs that editors leave on empty lines, which `dedent` empties, and the no-break space that web
    # pages put after a colon.
    text = textwrap.dedent(text.replace("\r\n", "\n").replace(":\xa0", ": "))
    document = Document(None, {(): place(0)})
    try:
        _check_nesting(text, place)
        if root := yaml.compose(text, Loader=yaml.CSafeLoader):
            _check_nodes(root, place)
            document.values = _values(root, (), document.places, place)
    except yaml.MarkedYAMLError as error:
        line = mark.line if (mark := error.problem_mark or error.context_mark) else 0
        problem = f"not valid YAML: {error.problem}. Check the indentation, brackets and quotes up to here."
        if "nesting depth" in str(error.problem):  # the library's own limit, met while it looks ahead
            problem = _TOO_DEEP
        elif (typed := "".join(text.split("\n")[line : line + 1])).startswith("```"):
            problem = "this is Markdown's fence, not YAML. Remove the lines of backticks."
        elif "\t" in typed:
            problem = "YAML does not allow a tab here. Use spaces."
        raise InputError(f"{place(line)}: {problem}") from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position)
        raise InputError(f"{place(line)}: the file holds a control character. Save it as plain text.") from error
    return document


def from_python(values: Mapping[Any, Any], source: str) -> Document:
    """The document that a file with these values would give. Paths, ranges and NumPy's vectors may be among them."""

    def plain(value: Any, key: tuple[str, ...]) -> Any:
        if len(key) > MAX_DEPTH:
            raise InputError(f"{source}: {_TOO_DEEP}")
        if isinstance(value, Mapping) and not hasattr(value, "dims"):  # an xarray.Dataset is a Mapping too
            return {str(name): plain(item, (*key, str(name))) for name, item in value.items()}
        if isinstance(value, list | tuple | range | set | frozenset):
            return [plain(item, (*key, "")) for item in value]
        if getattr(value, "ndim", 2) < 2 and hasattr(value, "tolist"):
            return plain(value.tolist(), key)
        if isinstance(value, str | int | float | Path | None):
            return value if value is None else str(value)
        raise InputError(
            f"{source}: {'.'.join(filter(None, key))} is a {type(value).__name__}.\nGive numbers, texts, lists and "
            "dicts. Data and models are named by their files: for those in memory use pl.train or pl.discover."
        )

    return Document(plain(values, ()), {(): source})


def _check_nesting(text: str, place: Callable[[int], str]) -> None:
    """Composing recurses in C, so the depth is checked first, on the flat stream of events."""
    depth = 0
    for event in yaml.parse(text, Loader=yaml.CSafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise InputError(f"{place(event.start_mark.line if event.start_mark else 0)}: {_TOO_DEEP}")


def _check_nodes(root: yaml.Node, place: Callable[[int], str]) -> None:
    """Refuse repeated keys, of which PyYAML would keep the last, and aliases that expand beyond the limits."""
    size, pending = 0, [(root, 0)]
    while pending:
        node, depth = pending.pop()
        size += 2 + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
        if depth > MAX_DEPTH or size > MAX_BYTES:
            problem = _TOO_DEEP if depth > MAX_DEPTH else "over 1 MB with its aliases expanded. Use fewer aliases."
            raise InputError(f"{place(node.start_mark.line)}: {problem}")
        if isinstance(node, yaml.SequenceNode):
            pending += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            seen: dict[str, str] = {}
            for name, value in node.value:
                here = place(name.start_mark.line)
                if not isinstance(name, yaml.ScalarNode):
                    raise InputError(f"{here}: a key must be a plain word.")
                if name.value in seen and name.value != "<<":
                    first = seen[name.value]
                    raise InputError(f"{here}: the key {name.value!r} is repeated (first at {first}). Keep one.")
                seen[name.value] = here
                pending.append((value, depth + 1))


def _values(node: yaml.Node, key: Key, places: dict[Key, str], place: Callable[[int], str]) -> Any:
    """Convert a node, and add to `places` where it and all within it were typed."""
    places.setdefault(key, place(node.start_mark.line))
    if isinstance(node, yaml.SequenceNode):
        return [_values(item, (*key, index), places, place) for index, item in enumerate(node.value)]
    if not isinstance(node, yaml.MappingNode):
        return None if node.tag.endswith(":null") else node.value
    yaml.constructor.SafeConstructor().flatten_mapping(node)  # expands `<<`, with the mapping's own keys last
    values = {}
    for name, value in {name.value: (name, value) for name, value in node.value}.values():
        places[(*key, name.value)] = place(name.start_mark.line)
        values[name.value] = _values(value, (*key, name.value), places, place)
    return values
