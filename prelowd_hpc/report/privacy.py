"""Tables and reports are passed on, so they must not tell where their author's files lie."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePath

from prelowd_hpc.experiments.study.documents import dump
from prelowd_hpc.experiments.workspace import Workspace

# The folders of a path. Only quotes tell where one with spaces ends.
_FOLDERS = re.compile(r"""(?<=['"])/(?:[^/'"\n\\]+/)+(?=[^/'"\n]*['"])|(?<![^\s'"`(\[{<=,:])/(?:[^\s/'"]+/)+""")


class Scrubber:
    """Cuts the absolute paths in a text down to file names, or to their part inside the workspace."""

    def __init__(self, workspace: Workspace) -> None:
        named: list[Path] = []

        def file_name(path: str) -> str:
            named.append(Path(path))
            return named[-1].name

        settings = dump(workspace.study, file_name)
        folders = {workspace.root, workspace.root.parent, *(path.parent for path in named)}
        known = sorted((str(folder) for folder in folders if len(folder.parts) > 1), key=len, reverse=True)
        self._known = re.compile(rf"(?<![\w.])(?:{'|'.join(map(re.escape, known)) or '(?!)'})/")
        self.settings = self(settings)

    def __call__(self, text: str) -> str:
        return _FOLDERS.sub("", self._known.sub("", text))


def short_names(values: Sequence[object]) -> dict[str, str]:
    """For those of a sweep's values that are absolute paths: as few of their last parts as keep the values apart."""
    paths = {value: PurePath(value).parts[1:] for value in values if isinstance(value, str) and value.startswith("/")}
    for count in range(1, max(map(len, paths.values()), default=0) + 1):
        names = {value: "/".join(parts[-count:]) for value, parts in paths.items()}
        if len({names.get(str(value), value) for value in values}) == len(values):
            return names
    return {value: f".{value}" for value in paths}
