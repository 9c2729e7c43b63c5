"""The paper's nine configurations: which groups of weights train. The lift and the readout always do."""

SCRATCH = "C0"  # starts from random weights; all others start from the source model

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
