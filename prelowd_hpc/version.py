"""Which code this is: the release, and a digest that also tells edited copies of one release apart."""

import functools
import hashlib
from pathlib import Path

__version__ = "0.1.0"

PACKAGE = Path(__file__).resolve().parent
NOT_CODE = ("__pycache__", "shipped")
_NUMERICAL = (
    "architectures",
    "discovery",
    "equations",
    "evaluation",
    "io",
    "kernels",
    "methods",
    "numerics",
    "operators",
    "training",
    "experiments/stages",
)


def source_files() -> list[Path]:
    """Every file of the package that a task may read, whatever its language."""
    return sorted(
        path
        for path in PACKAGE.rglob("*")
        if path.is_file() and set(NOT_CODE).isdisjoint(path.relative_to(PACKAGE).parts)
    )


def digest_of(files: list[Path]) -> str:
    """The first 12 hexadecimal digits of the SHA-256 of these files of the package, with their paths."""
    digest = hashlib.sha256()
    for path in files:
        digest.update(f"{path.relative_to(PACKAGE)}\0".encode() + path.read_bytes())
    return digest.hexdigest()[:12]


@functools.cache
def numerical_code() -> str:
    """A digest of the source files that compute data and results."""
    numerical = (path for path in source_files() if path.relative_to(PACKAGE).as_posix().startswith(_NUMERICAL))
    return digest_of([path for path in numerical if path.suffix != ".so"])
