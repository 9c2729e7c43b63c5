"""Allen-Cahn, u_t = nu * laplace(u) + u - u^3.

Fronts are about sqrt(2 nu) wide. It is stable for solver_dt below about 0.9 / max(u^2).
"""

from prelowd_hpc.pde.problem import Array, Field, Problem
from prelowd_hpc.pde.spectral import Terms, integrate

_TERMS = Terms(lambda ks, nu: 1 - nu * sum(k**2 for k in ks), lambda ks, nu: -1.0, power=3)


def solve(initial: Field, problem: Problem) -> Array:
    return integrate(initial, problem, _TERMS)
