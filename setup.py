"""The kernels, built once for each set of instructions. All else is in setup.cfg."""

import platform
import re
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

BUILDS = {"default": ["-DLANES=4"]}
if platform.machine() == "x86_64":
    BUILDS["avx2"] = ["-DLANES=8", "-mavx2", "-mfma"]
    BUILDS["avx512"] = ["-DLANES=16", "-mavx512f", "-mavx512dq", "-mfma", "-mprefer-vector-width=512"]
    BUILDS["bf16"] = [*BUILDS["avx512"], "-mavx512bw", "-mavx512bf16"]
    BUILDS["amx"] = [*BUILDS["bf16"], "-mamx-tile", "-mamx-bf16"]
FOLDER = Path("prelowd_hpc/kernels")

# Said outright, since a compiler may have been configured, or wrapped, to build for the machine that it runs on.
BASELINE = {"x86_64": ["-march=x86-64"], "aarch64": ["-march=armv8-a"]}.get(platform.machine(), [])
# Flags that choose instructions: every -m but those of the binary interface, and Intel's -xHost and its kin.
# With them goes fast math, whose library would flush denormal numbers to zero in the whole process.
UNWANTED = re.compile(
    r"-m(?!32$|64$|x32$|abi=|cmodel=|tls|llvm$|macos|branch-protection).+|-a?x([A-Z].*|host)"
    r"|-fast|-Ofast|-ffast-math|-funsafe-math-optimizations|-ffinite-math-only"
)


class BuildForEveryNode(build_ext):
    """Gives each build its own instructions alone, whatever CC, CFLAGS, CPPFLAGS, LDFLAGS or Python itself ask for.

    Module systems set -march for the login node, and the builds for older compute nodes would crash there.
    """

    def build_extensions(self) -> None:
        for command in ("compiler_so", "linker_so"):
            if words := getattr(self.compiler, command, None):
                self.compiler.set_executable(command, [word for word in words if not UNWANTED.fullmatch(word)])
        super().build_extensions()


setup(
    ext_modules=[
        Extension(
            f"prelowd_hpc.kernels._{name}",
            sorted(map(str, FOLDER.glob("*.c"))),
            depends=[*sorted(map(str, FOLDER.glob("*.h"))), "setup.py"],
            extra_compile_args=[
                "-O3",
                "-g0",
                "-fvisibility=hidden",
                "-ffp-contract=fast",
                "-fopenmp",
                *BASELINE,
                *flags,
            ],
            extra_link_args=["-fopenmp"],
            py_limited_api=True,
            optional=True,
        )
        for name, flags in BUILDS.items()
    ],
    cmdclass={"build_ext": BuildForEveryNode},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
