"""The configurations. The paper's nine say which groups of weights train; the lift and the readout always do."""

SCRATCH = "C0"  # starts from random weights; the other eight start from the source model
SPLIT = "S0"  # the source model applied axis by axis, with no target samples
TUNED_SPLIT = "S1"
LEAST_SQUARES = "LS"  # one multiplier per Fourier mode

WITHOUT_SOURCE = (SCRATCH, LEAST_SQUARES)

GROUPS = ("first.fourier", "first.ff", "middle.fourier", "middle.ff", "last.fourier", "last.ff")

CONFIGS: dict[str, tuple[str, ...]] = {
    "C0": GROUPS,
    "C1": GROUPS,
    "C2": ("first.fourier", "middle.fourier", "last.fourier"),
    "C3": ("first.ff", "middle.ff", "last.ff"),
    "C4": ("last.ff",),
    "C5": ("first.fourier",),
    "C6": ("first.fourier", "first.ff"),
    "C7": ("first.fourier", "last.ff"),
    "C8": ("last.fourier", "last.ff"),
}

BUILT_IN = (*CONFIGS, SPLIT, TUNED_SPLIT, LEAST_SQUARES)
