"""The operation counts and memory of the built-in architectures, for planning without torch."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.plugins.architecture import Architecture, Cost


class FFNOSpec(Architecture):
    """The cost of the FFNO."""

    trains_on_plane_waves = True

    def cost(self, options: Mapping[str, Any], domain: Domain) -> Cost:
        """Count the matrix products of the folded pass.

        A training step does each product with weights three times, and each Fourier transform twice.
        """
        width, modes, layers = options["width"], options["modes"], options["layers"]
        grid, channels = domain.unmirrored().padded_shape(domain.grid), len(domain.channels)
        forward = _forward(width, 2 * modes, layers, grid)
        transforms = 2 * layers - 1 if len(grid) == 1 else len(grid) * (layers - 1)
        fourier = 2 * modes * width**2 * (1 if options["share_axes"] else len(grid))
        weights = layers * (fourier + 4 * width**2 + 3 * width) + (2 * width + 1) * channels + width
        return Cost(forward, 3 * forward - 8.0 * transforms * math.prod(grid) * modes * width, weights)

    def kept(self, options: Mapping[str, Any], domain: Domain) -> float:
        if domain.dims == 1 and domain.is_periodic:
            return 12 * options["modes"] / domain.grid[0]
        return 2.25 + sum(2 * options["modes"] / points for points in domain.padded_shape(domain.grid))


def _forward(width: int, rows: int, layers: int, grid: Sequence[int]) -> float:
    """The floating-point operations of a folded forward pass on one sample. `rows` is 2 * modes, the DFT's rows."""
    points = math.prod(grid)
    if len(grid) == 1:
        return 2.0 * rows * (points * 2 * width * (2 * layers - 1) + 6 * width**2 * (layers - 1))
    spectral = sum(2 * rows * width + 2 * width**2 * rows / size for size in grid)
    return 2.0 * points * (rows * 2 * width + (layers - 1) * (spectral + 4 * width**2))


class FNOSpec(Architecture):
    """The cost of the FNO."""

    def cost(self, options: Mapping[str, Any], domain: Domain) -> Cost:
        width, modes, layers = options["width"], options["modes"], options["layers"]
        points = math.prod(domain.padded_shape(domain.grid))
        fourier = 2 * modes * (2 * modes - 1) ** (domain.dims - 1) * width**2
        forward = layers * (points * width * (2 * width + 5 * math.log2(points)) + 4 * fourier)
        ends = (2 * width + 1) * len(domain.channels) + width
        return Cost(forward, 3 * forward, layers * (fourier + width**2 + width) + ends)


class AttentionSpec(Architecture):
    """The memory of axial attention, whose matrices grow with the square of each axis."""

    def kept(self, options: Mapping[str, Any], domain: Domain) -> float:
        heads = options.get("heads", 2)
        pairs = sum(domain.padded_shape(domain.grid)) * (heads if isinstance(heads, int) else 2) / options["width"]
        return 24 + 1.4 * pairs


SPECS = {"ffno": FFNOSpec, "fno": FNOSpec, "attention": AttentionSpec}
