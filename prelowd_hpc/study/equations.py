"""The equations that a study may name. A new one is a module in `pde` and a line here."""

from typing import NamedTuple


class Equation(NamedTuple):
    module: str  # has `solve`; named by text, so that reading a study imports no numerical library
    stepped: bool  # whether solver_dt has an effect
    signed: bool  # whether a negative coefficient makes sense


EQUATIONS = {
    "diffusion": Equation("prelowd_hpc.pde.diffusion", stepped=True, signed=False),
    "advection": Equation("prelowd_hpc.pde.advection", stepped=False, signed=True),
}
