"""The Fourier neural operator (Li et al., 2021) of the package `neuraloperator`, as an architecture plugin."""

from typing import Any

PRELOWD = {"settings": ["width", "modes", "layers"], "continued": True}


def build(domain: Any, *, width: int, modes: int, layers: int) -> Any:
    """Build an FNO for `domain` with `layers` layers of `width` channels, which keep `modes` modes on each axis."""
    from neuralop.models import FNO

    # Its n_modes counts positive and negative wavenumbers together.
    channels = len(domain.channels)
    return FNO((2 * modes - 2,) * domain.dims, channels, channels, hidden_channels=width, n_layers=layers)
