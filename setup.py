"""Builds the C kernel where there is a compiler. Everything else is in pyproject.toml."""

import sys

from setuptools import Extension, setup

KERNEL = Extension(
    "trainvet.stats._kernel",
    sources=["src/trainvet/stats/_kernel.c"],
    depends=[
        "src/trainvet/stats/_loops.h",
        "src/trainvet/stats/_rows.h",
        "src/trainvet/stats/_distance.h",
    ],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    # No -ffast-math (it assumes NaN away) and no -march=native (wheels run on other machines).
    extra_compile_args=["/O2"] if sys.platform == "win32" else ["-O3"],
    optional=True,
)

setup(ext_modules=[KERNEL], options={"bdist_wheel": {"py_limited_api": "cp311"}})
