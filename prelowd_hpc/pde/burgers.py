"""Viscous Burgers, u_t + u * sum_d u_{x_d} = nu * laplace(u).

Fronts are about nu / |u| wide, and the solver's grid must resolve them. With n of its points per axis, it is stable for
solver_dt below about 1.3 / (dims * n * max|u|).
"""

from prelowd_hpc.pde.problem import Array, Field, Problem
from prelowd_hpc.pde.spectral import Terms, integrate

_TERMS = Terms(lambda ks, nu: -nu * sum(k**2 for k in ks), lambda ks, nu: -0.5j * sum(ks), power=2)


def solve(initial: Field, problem: Problem) -> Array:
    return integrate(initial, problem, _TERMS)
