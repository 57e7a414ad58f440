"""Builds the C extensions where there is a compiler. Everything else is in pyproject.toml."""

import sys
from glob import glob

from setuptools import Extension, setup


def extension(name: str, *headers: str) -> Extension:
    return Extension(
        name,
        sources=[f"src/{name.replace('.', '/')}.c"],
        depends=list(headers),
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        py_limited_api=True,
        # No -ffast-math (it assumes NaN away) and no -march=native (wheels run on other machines).
        extra_compile_args=["/O2"] if sys.platform == "win32" else ["-O3"],
        optional=True,
    )


KERNEL = extension("trainvet.stats._kernel", *sorted(glob("src/trainvet/stats/*.h")))
GATHER = extension("trainvet.core.tensor_data._gather")
OPCODES = extension("trainvet.sources.pickles._opcodes")

setup(ext_modules=[KERNEL, GATHER, OPCODES], options={"bdist_wheel": {"py_limited_api": "cp311"}})
