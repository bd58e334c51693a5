"""The C library: its sources, for kits, and its search kernel.

The kernel is optional: without a compiler, the NumPy reference serves.
"""

import os
import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup

SEARCH = ["bytes", "checksum", "codebook", "search", "shortlist", "threads"]
KERNELS = ["kernel_portable", "kernel_avx2", "kernel_avx512", "kernel_neon"]

setup(
    packages=[*find_packages(include=["clipdiet*"]), "clipdiet.native"],
    package_dir={"clipdiet": "clipdiet", "clipdiet.native": "native"},
    ext_modules=[
        Extension(
            "clipdiet.runtime._native",
            ["clipdiet/runtime/_native.c", *(f"native/{name}.c" for name in SEARCH + KERNELS)],
            include_dirs=["native"],
            depends=[path.as_posix() for path in Path("native").glob("*.h")],
            extra_compile_args=["/std:c11"] if sys.platform == "win32" else ["-O3", "-g0"],
            py_limited_api=True,
            optional=not os.environ.get("CLIPDIET_REQUIRE_KERNEL"),
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
