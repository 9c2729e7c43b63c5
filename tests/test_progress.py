"""Progress bars show on a terminal, and never in a pipe."""

import io
import itertools
import sys

import pytest
import tqdm.std

from prelowd_hpc.progress import progress_bar


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_bar_shows_only_on_a_terminal(is_terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(tqdm.std, "time", itertools.count().__next__)
    with progress_bar("Training", 8) as update:
        update(2)
        update(6)
    assert "Training  75%" in stream.getvalue() if is_terminal else not stream.getvalue()
