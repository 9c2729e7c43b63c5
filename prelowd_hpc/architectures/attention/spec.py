"""The memory of axial attention, which grows with the length of the axes."""

from collections.abc import Mapping
from typing import Any

from prelowd_hpc.specs.architecture import Architecture
from prelowd_hpc.specs.domain import Domain


class Spec(Architecture):
    def kept(self, options: Mapping[str, Any], domain: Domain) -> float:
        heads = options.get("heads", 2)
        pairs = sum(domain.period(domain.grid)) * (heads if isinstance(heads, int) else 2) / options["width"]
        return 24 + 1.4 * pairs
