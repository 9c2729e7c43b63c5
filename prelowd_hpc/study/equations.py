"""The equations that a study may name. A new one is a module in `pde` and a line here."""

from typing import NamedTuple

from prelowd_hpc.study.settings import Conflict


class Equation(NamedTuple):
    module: str  # has `solve`; named by text, so that reading a study imports no numerical library
    stepped: bool = True  # whether solver_dt has an effect
    signed: bool = False  # whether a negative coefficient makes sense
    linear: bool = False
    refined: bool = False  # whether data.refinement has an effect

    def check_coefficient(self, name: str, value: float, key: str) -> None:
        if value == 0 or (value < 0 and not self.signed):
            raise Conflict(
                f"a coefficient of {name} is {value:g}.\n"
                f"Use a number {'other than' if self.signed else 'above'} 0, with a point for decimals.",
                key,
            )


EQUATIONS = {
    "diffusion": Equation("prelowd_hpc.pde.diffusion", linear=True),
    "advection": Equation("prelowd_hpc.pde.advection", stepped=False, signed=True, linear=True),
    "burgers": Equation("prelowd_hpc.pde.burgers", refined=True),
    "allen-cahn": Equation("prelowd_hpc.pde.allen_cahn", refined=True),
}
