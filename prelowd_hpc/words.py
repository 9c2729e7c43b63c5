"""Wording that messages share."""


def counted(count: int, noun: str) -> str:
    """Such as "1 task" or "1,782 tasks"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
