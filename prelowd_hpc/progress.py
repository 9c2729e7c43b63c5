"""Progress bars for work that someone waits for."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(description: str, total: float) -> Iterator[Callable[[float], None]]:
    """Show a bar in a terminal or a notebook while the block runs, and nothing in a pipe or a log file.

    Work that ends within half a second shows none, and the bar is removed at the end. TQDM_DISABLE=1 hides all.

    Args:
        description: The text before the bar.
        total: The amount of work, in any unit.

    Yields:
        A function that takes the amount done so far.
    """
    from tqdm import tqdm

    # The text bar redraws in Jupyter too, where widgets would need an extension.
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    with tqdm(
        desc=description,
        total=total,
        file=sys.stdout if is_notebook else sys.stderr,  # Jupyter paints stderr red
        disable=True if os.environ.get("TQDM_DISABLE") else False if is_notebook else None,  # None: unless a terminal
        leave=False,
        delay=0.5,
        miniters=0,
        bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left",
    ) as bar:

        def update(done: float) -> None:
            bar.update(min(done, total) - bar.n)

        yield update
