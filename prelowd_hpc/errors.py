"""The errors that reach users as a message and an exit status, and wording that messages share."""


class PrelowdError(Exception):
    """Something went wrong that the message explains."""

    exit_status = 1


class InputError(PrelowdError, ValueError):
    """Bad usage or input. Nothing was written or submitted."""

    exit_status = 2


class DamagedError(PrelowdError):
    """A stored file is not what was written."""


class SchedulerError(PrelowdError):
    """Slurm refused a request, or could not be asked."""


class DivergedError(PrelowdError):
    """Training or evaluation produced no finite number."""


class StopRequested(Exception):
    """A task saved its progress and stopped, because it was asked to."""


def check_format(found: object, supported: int, path: object) -> None:
    """Refuse a stored file that this release would misread."""
    if not isinstance(found, int) or found < 1:
        raise DamagedError(f"{path} has no valid format_version: it is damaged, or was not written by prelowd.")
    if found > supported:
        raise InputError(
            f"{path} has format version {found}, but this release reads up to {supported}. Upgrade prelowd-hpc."
        )


def counted(count: int, noun: str) -> str:
    """Such as "1 task" or "1,782 tasks"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
