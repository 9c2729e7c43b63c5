"""Requests that are refused before they cost anything."""

from collections import Counter
from pathlib import Path

from prelowd_hpc.errors import InputError
from prelowd_hpc.launch.status import Status
from prelowd_hpc.storage.files import check_room, nearest_existing
from prelowd_hpc.study.cost import disk_bytes
from prelowd_hpc.workspace.layout import MODEL
from prelowd_hpc.workspace.state import Stored


def check_no_retraining(chosen: list[Status]) -> None:
    """A new rollout length must not silently cost a finished run a second training."""
    lost = [s for s in chosen if s.task.stage == "finetune" and s.stored.record and MODEL not in s.stored.names]
    if lost:
        scored = " or ".join(filter(str.isdecimal, lost[0].stored.record["errors"])) if lost[0].stored.record else ""
        raise InputError(
            f"{len(lost)} finished runs kept no weights, so they cannot be scored in another way.\n"
            f"Set evaluation.rollout to {scored or 'what it was'} and leave their metrics and test set as they were, "
            "or pass --replace to train them again."
        )


def check_disk(unfinished: list[Stored], *, weights: bool = False) -> None:
    """Refuse data that cannot fit, or with `weights` data and models."""
    sizes: Counter[Path] = Counter()
    for stored in unfinished:
        if stored.task.stage == "generate":
            there = sum(path.stat().st_size for path in stored.folder.glob("shard-*.h5"))
            sizes[stored.folder] += disk_bytes(stored.task) - there
        elif weights:
            sizes[stored.folder.parent] += disk_bytes(stored.task)
    needs: dict[int, tuple[Path, int]] = {}
    for folder, size in sizes.items():
        place = nearest_existing(folder)
        device = place.stat().st_dev
        needs[device] = place, needs.get(device, (place, 0))[1] + size
    less = "Lower data.samples or the resolution" + ", set keep_weights to false" * weights
    for place, size in needs.values():
        what = "The study needs" if weights else "The data needs"
        check_room(place, size, f"{less}, or point `store` or --out at a larger disk.", what)
