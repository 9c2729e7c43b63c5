"""The modules that a plugin of format 2 may import, and where their names are now.

A study stores the text of its plugins, and their digests are part of its task ids. Editing an import would therefore
train every run again, so the text stays as it is, and the modules that it names are provided. They are those that the
built-in equations, metrics and simple architectures and methods imported, since users began with copies of these.
"""

import functools
import importlib
import sys
import types
from typing import Any

_PACKAGE = "prelowd_hpc"

# For each former module: its names, each with the module that has it now, and its new name if that differs.
_MOVED = {
    "pde.problem": dict.fromkeys(
        ("Doubles", "Initial", "Problem", "SpatialFunction", "cell_centres"), "equations.problem"
    ),
    "pde.fourier": dict.fromkeys(("FourierGrid", "Modes", "wavenumbers"), "equations.pseudospectral"),
    "pde.spectral": {
        **dict.fromkeys(("Factor", "Parameters", "integrate"), "equations.pseudospectral"),
        "Terms": "equations.pseudospectral:SemilinearTerms",
        "rate_of": "equations.pseudospectral:right_hand_side",
    },
    "specs.domain": {"Domain": "numerics.domain"},
    "models.fourier": {
        "check_modes": "numerics.fourier",
        "mode_weights": "numerics.fourier",
        "real_values": "numerics.fourier:inverse_real_fft",
    },
    "models.operator": dict.fromkeys(("Operator", "check_sizes"), "operators.operator"),
    "models.shortcuts": {"autocast": "operators.fast_paths", "is_watched": "operators.fast_paths:is_traced"},
    "models.spectra": {"power": "numerics.spectral:power_spectrum"},
    "models.start": {"Start": "operators.method_context:MethodContext"},
}


@functools.cache
def provide_former_modules() -> None:
    """Make the former modules importable in this process. Each name is imported only when it is used."""
    for former, names in _MOVED.items():
        module = sys.modules[_PACKAGE]
        for part in former.split("."):
            name = f"{module.__name__}.{part}"
            vars(module)[part] = sys.modules.setdefault(name, types.ModuleType(name))
            module = sys.modules[name]
        vars(module).update(__all__=list(names), __getattr__=functools.partial(_moved, former))


def _moved(former: str, name: str) -> Any:
    if name not in _MOVED[former]:
        raise AttributeError(f"module '{_PACKAGE}.{former}' has no attribute {name!r}")
    module, _, new_name = _MOVED[former][name].partition(":")
    return getattr(importlib.import_module(f"{_PACKAGE}.{module}"), new_name or name)
