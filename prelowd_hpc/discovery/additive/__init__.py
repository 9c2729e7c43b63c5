"""The model that release 0.1.0 stored for R0 and R1: a right-hand side on a line, summed over the axes.

Its networks have no counterpart among an equation's terms, so it cannot be converted. It is loaded, lifted and run
here, and nothing fits one any more.
"""

from collections.abc import Sequence
from typing import Any

from prelowd_hpc.discovery.additive.lifting import lift
from prelowd_hpc.discovery.additive.pde import AdditivePDE, AxisBinding, Cross
from prelowd_hpc.discovery.additive.rhs import AxisRHS, RHSConfig
from prelowd_hpc.numerics.domain import Domain

__all__ = ["build", "lift"]


def build(
    domain: Domain,
    *,
    rates: Sequence[dict[str, Any]],
    uses: Sequence[dict[str, Any]],
    steps: Sequence[int] | None,
    conserved: Sequence[str],
    cross: int | None,
) -> AdditivePDE:
    """Make the model again from its stored options."""
    each = [AxisRHS(RHSConfig.of(form)) for form in rates]
    scheme, across = (steps[0], steps[1]) if steps else None, None if cross is None else Cross(domain, cross)
    return AdditivePDE(domain, each, [AxisBinding(**use) for use in uses], scheme, conserved, across).settled()
