"""Plugins that were written for release 0.1.0."""

import importlib

import pytest

from prelowd_hpc.errors import InputError
from prelowd_hpc.migrations.plugins import _MOVED
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.plugins.code import Code


@pytest.mark.parametrize("module", _MOVED)
def test_every_name_of_a_former_module_can_be_imported(module):
    plugin = Code(path="mine.py", code=f"from prelowd_hpc.{module} import *").run()
    assert set(_MOVED[module]) <= set(vars(plugin))


@pytest.mark.parametrize(
    "text",
    [
        "from prelowd_hpc.pde.spectral import Terms as found",
        "from prelowd_hpc.pde import spectral\nfound = spectral.Terms",
        "import prelowd_hpc.pde.spectral as solver\nfound = solver.Terms",
        "import prelowd_hpc.pde.spectral\nfound = prelowd_hpc.pde.spectral.Terms",
    ],
)
def test_each_way_of_importing_gives_the_class_of_today(text):
    today = importlib.import_module("prelowd_hpc.equations.pseudospectral").SemilinearTerms
    assert Code(path="mine.py", code=text).run().found is today


@pytest.mark.parametrize("text", ["import prelowd_hpc.pde.streams", "from prelowd_hpc.pde.spectral import _factors"])
def test_an_import_that_is_gone_names_the_file_and_the_way_out(text):
    with pytest.raises(InputError, match=r"(?s)mine\.py imports something .*(streams|_factors).*Copy that code"):
        Code(path="mine.py", code=text).run()


def test_a_solver_has_the_signs_that_the_manual_describes():
    basin = Domain(("wall", "wall"), ("h", "hu", "hv"), vectors=(("hu", "hv"),))
    assert [basin.signs(axis) for axis in (0, 1)] == [(1, -1, 1), (1, 1, -1)]
