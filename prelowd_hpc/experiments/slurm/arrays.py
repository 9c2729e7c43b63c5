"""Grouping tasks into job arrays. Each element of an array does a pack of tasks.

Slurm's dependencies and its `%N` throttle hold for a whole array. So arrays run in waves, whose throttles add up to
`max_parallel`, and each wave starts when the one before has ended, however it ended. A task checks its own inputs,
so a failed parent stops its children and no others.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from prelowd_hpc.experiments.policy import resources
from prelowd_hpc.experiments.site import Site
from prelowd_hpc.experiments.slurm.jobs import ArrayRequest
from prelowd_hpc.experiments.status import TaskStatus
from prelowd_hpc.experiments.study.tasks import STAGES

# Slots stand idle while a wave drains. Arrays this many times longer than their throttle keep that loss small.
_ROUNDS_PER_WAVE = 8


class ThrottledArray(NamedTuple):
    """A job array, with the most elements of it that may run at a time."""

    batch: ArrayRequest
    throttle: int


def pack(chosen: list[TaskStatus], site: Site) -> list[ArrayRequest]:
    """Group tasks into one array for each stage and amount of time and memory, earlier stages first."""
    groups: dict[tuple[int, int, float], list[str]] = {}
    for status in chosen:
        groups.setdefault((STAGES.index(status.task.stage), *resources(status, site)), []).append(status.task.id)
    batches, at_once = [], site.pretrain.runs_at_once * (site.pretrain.stack or 1)
    for (stage, minutes, memory), names in sorted(groups.items()):
        # Everything waits for data and pretrainings, so those are spread out rather than packed.
        size = {"generate": 1, "pretrain": at_once, "finetune": site.pack}[STAGES[stage]]
        batches.append(
            ArrayRequest(STAGES[stage], minutes, memory, [names[i : i + size] for i in range(0, len(names), size)])
        )
    return batches


def waves(batches: list[ArrayRequest], max_array_size: int, max_parallel: int | None) -> list[list[ThrottledArray]]:
    """Cut the arrays to the cluster's size limit, and order them into waves that run one after another.

    Args:
        batches: From `pack`.
        max_array_size: The most elements that an array may have.
        max_parallel: The most elements that may run at a time, or None for any number.
    """
    result = []
    for stage in STAGES:
        parts = [part for batch in batches if batch.stage == stage for part in _split(batch, max_array_size)]
        if not parts:
            continue
        cap = max_parallel or sum(len(part.elements) for part in parts)
        mean_size = sum(len(part.elements) for part in parts) / len(parts)
        width = min(cap, math.ceil(_ROUNDS_PER_WAVE * cap / mean_size))
        result += [_throttled(parts[start : start + width], cap) for start in range(0, len(parts), width)]
    return result


def _split(batch: ArrayRequest, limit: int) -> list[ArrayRequest]:
    """Cut an array into the fewest equal parts of at most `limit` elements."""
    total = len(batch.elements)
    count = math.ceil(total / limit)
    return [
        replace(batch, elements=batch.elements[i * total // count : (i + 1) * total // count]) for i in range(count)
    ]


def _throttled(parts: list[ArrayRequest], cap: int) -> list[ThrottledArray]:
    """Divide `cap` running elements among the arrays of a wave, in proportion to their sizes and at least one each."""
    sizes, slots = [len(part.elements) for part in parts], [1] * len(parts)
    if cap >= sum(sizes):
        return [ThrottledArray(part, size) for part, size in zip(parts, sizes, strict=True)]
    for _ in range(cap - len(parts)):
        slots[max(range(len(parts)), key=lambda i: sizes[i] / slots[i])] += 1
    return [ThrottledArray(part, throttle) for part, throttle in zip(parts, slots, strict=True)]
