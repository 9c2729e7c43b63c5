"""The exponential integrator against SciPy's."""

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

from prelowd_hpc.numerics.etdrk import etdrk_stepper


@pytest.mark.parametrize("xp", [np, torch])
@pytest.mark.parametrize(("order", "linear"), [(2, -3 + 2j), (4, -3 + 2j), (4, 1e-3), (2, 0)])
def test_etdrk_converges_at_its_order(order, linear, xp):
    exact = solve_ivp(lambda t, v: linear * v - v**2, (0, 1), [1 + 0j], rtol=1e-13, atol=1e-14).y[0, -1]

    def error(steps):
        v, symbol = xp.ones(1, dtype=xp.complex128), xp.asarray([linear], dtype=xp.complex128)
        step = etdrk_stepper(symbol, lambda v: -(v**2), order, 1 / steps, xp)
        for _ in range(steps):
            v = step(v)
        return abs(v.item() - exact)

    assert np.log2(error(16) / error(32)) == pytest.approx(order, abs=0.3)
