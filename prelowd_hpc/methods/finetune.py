"""The paper's fine-tunings C1 to C8: the pretrained weights are copied to the target's dimension, and some train."""

from prelowd_hpc.operators.method_context import MethodContext
from prelowd_hpc.operators.operator import Operator

PRELOWD = {
    "custom": True,
    "half_precision": True,
    "configs": {
        "C1": {"trains": ["first.fourier", "first.ff", "middle.fourier", "middle.ff", "last.fourier", "last.ff"]},
        "C2": {"trains": ["first.fourier", "middle.fourier", "last.fourier"]},
        "C3": {"trains": ["first.ff", "middle.ff", "last.ff"]},
        "C4": {"trains": ["last.ff"]},
        "C5": {"trains": ["first.fourier"]},
        "C6": {"trains": ["first.fourier", "first.ff"]},
        "C7": {"trains": ["first.fourier", "last.ff"]},
        "C8": {"trains": ["last.fourier", "last.ff"]},
    },
}


def prepare(start: MethodContext) -> Operator:
    """Return the pretrained model in the target's dimension, with the configuration's other groups frozen."""
    return start.moved()
