"""Why an attempt at a task ended."""

from enum import Enum
from typing import NamedTuple


class Cause(str, Enum):
    DONE = "done"
    INTERRUPTED = "interrupted"
    BLOCKED = "blocked by a parent"
    OUT_OF_MEMORY = "out of memory (host)"
    GPU_OUT_OF_MEMORY = "out of memory (GPU)"
    TIME_LIMIT = "time limit"
    NODE_FAILURE = "node failure"
    PREEMPTED = "preempted"
    CANCELLED = "cancelled"
    KILLED = "killed"
    DIVERGED = "diverged"
    DAMAGED = "damaged file"
    FILE_SYSTEM = "file system error"
    EXCEPTION = "exception"

    @property
    def is_failure(self) -> bool:
        return self not in (Cause.DONE, Cause.INTERRUPTED, Cause.BLOCKED)

    @property
    def uses_an_attempt(self) -> bool:
        """Whether it counts towards a profile's limits.attempts."""
        return self.is_failure and self is not Cause.CANCELLED

    @property
    def needs_a_person(self) -> bool:
        """Whether an unattended retry would fail the same way, or undo what the user did."""
        return self in (Cause.DIVERGED, Cause.EXCEPTION, Cause.CANCELLED)


class Ending(NamedTuple):
    cause: Cause
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.cause.value}: {self.detail}" if self.detail else self.cause.value
