"""Whether a folder may become a workspace."""

import contextlib
import os

from prelowd_hpc.errors import InputError
from prelowd_hpc.experiments.study.documents import dump, relative_to
from prelowd_hpc.experiments.workspace import Workspace

_REWRITTEN = ("study.yaml", "site.yaml")


def check_vacant(workspace: Workspace) -> None:
    """Refuse a folder that is no workspace yet, if it holds a file of the user's that a workspace would replace."""
    root = workspace.root
    if (theirs := [name for name in _REWRITTEN if os.path.lexists(root / name)]) and not _has_begun(workspace):
        raise InputError(
            f"{root} is not a workspace, and making it one would replace its {' and '.join(theirs)}.\n"
            "Give --out another folder, such as a new one inside it."
        )


def _has_begun(workspace: Workspace) -> bool:
    root = workspace.root
    if any(any(root.glob(f"{kind}/*{'[0-9a-f]' * 12}*")) for kind in ("requests", "data", "tasks")):
        return True
    with contextlib.suppress(InputError, FileNotFoundError):  # a first command may have stored just the study
        return (root / "study.yaml").read_bytes() == dump(Workspace.open(root).study, relative_to(root)).encode()
    return False
