"""JSON records that carry a version and a checksum."""

import hashlib
import json
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from prelowd_hpc.errors import DamagedError, check_format
from prelowd_hpc.io.files import write_text

FORMAT_VERSION = 1
MANIFEST = "manifest.json"  # the record that lists a dataset's shards, and marks it as complete


def seal(values: dict[str, Any], version: int = FORMAT_VERSION) -> str:
    """Write values as strict JSON, with a `format_version` and a checksum."""
    values = {"format_version": version} | values
    return json.dumps(values | {"checksum": _checksum(values)}, indent=1, allow_nan=False) + "\n"


def unseal(text: str | bytes, source: Path, supported: int = FORMAT_VERSION) -> tuple[dict[str, Any], int]:
    """Undo `seal`.

    Args:
        text: The JSON.
        source: Its file, for messages.
        supported: The newest format version that the caller can read.

    Returns:
        The values, and their format version.

    Raises:
        DamagedError: If the text is cut short or does not match its checksum.
    """
    try:
        values = from_json(text)
        stated = values.pop("checksum", None)
    except (ValueError, AttributeError, TypeError) as error:
        raise DamagedError(f"{source} is damaged: it does not hold a whole JSON record.") from error
    check_format(values.get("format_version"), supported, source)
    if stated != _checksum(values):
        raise DamagedError(f"{source} is damaged: its content does not match its checksum.")
    return values, values.pop("format_version")


def write_record(path: Path, values: dict[str, Any], *, exclusive: bool = False) -> None:
    """Write a record atomically. With `exclusive`, raise FileExistsError if the file exists."""
    write_text(path, seal(values), exclusive=exclusive)


def read_record(path: Path) -> dict[str, Any]:
    """Read what `write_record` wrote, or raise a DamagedError."""
    return unseal(path.read_bytes(), path)[0]


def _checksum(values: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]
