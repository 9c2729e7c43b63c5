"""Data files as formats 1 and 2 described them, in stored studies and in the manifests of imported folders.

Both formats took a file's values as they were stored. They read no coordinates, and assumed periodic boundaries unless
a study or a file of The Well named others. Format 1 did not record a file's channels and vectors either.
"""

from typing import Any

_ROLES = ("source", "target", "validation", "test")


def upgrade_datasets(datasets: list[dict[str, Any]]) -> None:
    """Mark the files that a stored study has described as `as_stored`, in place. Its tasks then keep their ids."""
    for dataset in datasets:
        for entry in (dataset, *(dataset.get("rates") or ())):
            for files in (entry.get(role) for role in _ROLES):
                if isinstance(files, dict) and "content" in files:
                    files["as_stored"] = True


def supplied_by(manifest: dict[str, Any]) -> dict[str, Any]:
    """What a manifest says of its channels and its grid, in today's keys."""
    supplied = manifest.get("supplied") or {}
    if "info" in supplied:
        return dict(supplied)
    channels, options = manifest["shape"][2], manifest["parameters"]
    offsets = list(options.get("offset", ()))
    if len(offsets) == 1:  # it was not subtracted from the inputs, which come last
        offsets *= channels - sum(name in options.get("inputs", ()) for name in supplied.get("channels", ()))
    # These came from The Well alone, whose WALL does not state a reflecting condition, nor its silence a periodic one.
    boundaries = ["unknown" if kind == "periodic" else "open" for kind in supplied.get("boundaries", ())]
    return supplied | {"boundaries": boundaries, "info": {"offsets": offsets + [0.0] * (channels - len(offsets))}}


def continued_dataset(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any] | None:
    """Find how a dataset that an earlier format began can go on with its finished runs, where those were right.

    Args:
        old: The dataset's entry in the workspace's stored study.
        new: Its entry in the study that was just loaded, with the same files and options.

    Returns:
        The entry to use, or None to use `new`.
    """
    before, now = old.get("target") or {}, new.get("target") or {}
    if not before.get("as_stored") or now.get("as_stored"):
        return None
    supplied = now["supplied"]
    was = new.get("boundaries") or (before.get("supplied") or {}).get("boundaries") or ["periodic"]
    if not (new.get("boundaries") or set(was) == set(supplied["boundaries"]) == {"periodic"}):
        return None
    kept = new | {role: old[role] for role in _ROLES if isinstance(old.get(role), dict)}
    if before["content"] == now["content"]:
        lacked_vectors = not before.get("supplied") and supplied["vectors"] and new.get("vectors") is None
        return kept if lacked_vectors else None
    # A model that is trained from scratch does not mind which way its axes run, nor which of them is called x.
    shapes = [one["content"]["shape"] for one in (before, now)]
    is_turned = shapes[0][:3] == shapes[1][:3] and sorted(shapes[0][3:]) == sorted(shapes[1][3:])
    transfers = any(new.get(key) for key in ("source", "pde", "pretrained", "rates", "vectors", "boundaries"))
    return kept if is_turned and not (transfers or supplied["vectors"]) else None
