"""When long work saves its progress, and when it stops."""

import time
from collections.abc import Callable, Sequence

from prelowd_hpc.errors import StopRequested

KeepGoing = Callable[[float], bool]  # hears the share of the task that is done; False asks for a stop


class CheckpointPolicy:
    """Decides when long work saves a checkpoint, and stops it when that is asked for.

    Args:
        keep_going: Is told the fraction that is done, and returns False to ask for a stop.
        checkpoint_seconds: The time between two checkpoints.
        agree: Combines this rank's wishes to stop and to save with those of the other ranks.
    """

    def __init__(
        self, keep_going: KeepGoing, checkpoint_seconds: float, agree: Callable[..., Sequence[bool]] = lambda *so: so
    ) -> None:
        self._keep_going, self._period, self._agree = keep_going, checkpoint_seconds, agree
        self._saved = time.monotonic()

    def between_steps(self, share: float, save: Callable[[], None], position: str) -> None:
        """Call this wherever `save` would write a consistent state. It raises StopRequested after saving for a stop."""
        stop, is_due = self._agree(not self._keep_going(share), time.monotonic() - self._saved >= self._period)
        if stop or is_due:
            save()
            self._saved = time.monotonic()
        if stop:
            raise StopRequested(f"saved at {position}")
