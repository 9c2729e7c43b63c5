"""Runs whose sums were taken in another order."""

import numpy as np
import pytest
from helpers import numbers


def assert_equal_to_rounding(root, expected):
    found = {name: values for name, values in numbers(root).items() if "pretrain" not in name}
    assert found
    for name, (errors, steps, loss, _) in found.items():
        assert [steps, loss] == pytest.approx(expected[name][1:3], rel=1e-3)
        for key, entry in errors.items():
            np.testing.assert_allclose(entry["by_step_percent"], expected[name][0][key]["by_step_percent"], rtol=2e-3)
