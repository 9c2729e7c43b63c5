"""The FNO of `neuraloperator`, as an architecture of one's own."""

from typing import Any

PRELOWD = {"settings": ["width", "modes", "layers"], "continued": True}


def build(domain: Any, *, width: int, modes: int, layers: int) -> Any:
    from neuralop.models import FNO

    # Its n_modes counts positive and negative wavenumbers together.
    channels = len(domain.channels)
    return FNO((2 * modes - 2,) * domain.dims, channels, channels, hidden_channels=width, n_layers=layers)
