"""Training from random weights."""

from prelowd_hpc.operators.method_context import MethodContext
from prelowd_hpc.operators.operator import Operator

PRELOWD = {
    "source": False,
    "baseline": True,
    "half_precision": True,
    "configs": {
        "C0": {"trains": ["first.fourier", "first.ff", "middle.fourier", "middle.ff", "last.fourier", "last.ff"]}
    },
}


def prepare(start: MethodContext) -> Operator:
    """Return the architecture with random weights, normalised to the training data."""
    return start.new()
