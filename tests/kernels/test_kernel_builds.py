"""The kernels as setup.py really builds them, on a login node whose environment asks for newer instructions."""

import os
import platform
import re
import shutil
import subprocess
import sys

import pytest
from helpers import REPOSITORY, cannot_run

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the instructions are those of x86-64")


def build(folder, name, **variables):
    """One of the builds, disassembled, or None if it was left out."""
    if not (shutil.which("gcc") and shutil.which("objdump")):
        cannot_run("needs gcc and objdump")
    only_one = f"""import runpy, setuptools
setup = setuptools.setup
setuptools.setup = lambda ext_modules, **rest: setup(
    ext_modules=[one for one in ext_modules if one.name.endswith("_{name}")], **rest
)
runpy.run_path("setup.py")"""
    command = [sys.executable, "-c", only_one, "build_ext", "--build-lib", folder, "--build-temp", folder]
    subprocess.run(command, cwd=REPOSITORY, env=os.environ | variables, check=True, capture_output=True)
    library = next(folder.rglob("*.so"), None)
    return library and subprocess.check_output(["objdump", "--disassemble", "--no-show-raw-insn", library], text=True)


def wrapper(folder, arguments):
    (path := folder / "cc").write_text(f"#!/bin/sh\nexec gcc {arguments}\n")
    path.chmod(0o755)
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "own", "newer"),
    [
        ("default", r"\tmulps ", r"\tv[a-z]|[yz]mm|\t(shlx|sarx|pshufb|ldmxcsr) "),
        ("avx2", r"\tvfmadd.*ymm", r"zmm|%k\d"),
    ],
)
def test_a_build_has_its_own_instructions_whatever_the_environment_asks_for(name, own, newer, tmp_path):
    compiler = wrapper(tmp_path, '-march=icelake-server "$@"')
    flags = {"CFLAGS": "-march=skylake-avx512 -xHost -Ofast", "CPPFLAGS": "-mavx512vl -mbmi2", "LDFLAGS": "-ffast-math"}
    code = build(tmp_path, name, CC=f"{compiler} -mavx512f", **flags)
    assert re.search(own, code)
    assert not re.search(newer, code)


def test_a_build_is_left_out_if_the_compiler_insists_on_newer_instructions(tmp_path):
    assert build(tmp_path, "default", CC=str(wrapper(tmp_path, '"$@" -march=haswell'))) is None
