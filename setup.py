"""The kernels, built once for each set of instructions. All else is in setup.cfg."""

import platform
from pathlib import Path

from setuptools import Extension, setup

BUILDS = {"default": ["-DLANES=4"]}
if platform.machine() == "x86_64":
    BUILDS["avx2"] = ["-DLANES=8", "-mavx2", "-mfma"]
    BUILDS["avx512"] = ["-DLANES=16", "-mavx512f", "-mavx512dq", "-mfma", "-mprefer-vector-width=512"]
    BUILDS["bf16"] = [*BUILDS["avx512"], "-mavx512bw", "-mavx512bf16"]
    BUILDS["amx"] = [*BUILDS["bf16"], "-mamx-tile", "-mamx-bf16"]
FOLDER = Path("prelowd_hpc/kernels")

setup(
    ext_modules=[
        Extension(
            f"prelowd_hpc.kernels._{name}",
            sorted(map(str, FOLDER.glob("*.c"))),
            depends=sorted(map(str, FOLDER.glob("*.h"))),
            extra_compile_args=["-O3", "-g0", "-fvisibility=hidden", "-ffp-contract=fast", "-fopenmp", *flags],
            extra_link_args=["-fopenmp"],
            py_limited_api=True,
            optional=True,
        )
        for name, flags in BUILDS.items()
    ],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
