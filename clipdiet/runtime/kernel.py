"""Load the optional C kernel, and choose among its versions for this CPU and NumPy's."""

import os
import zlib
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from clipdiet.errors import InputError

_NATIVE = "clipdiet.runtime._native"
native: Any = import_module(_NATIVE) if find_spec(_NATIVE) else None
"""The C kernel, if the package was built with a compiler."""

crc32: Callable[[bytes | memoryview], int] = getattr(native, "crc32", zlib.crc32)
"""The kernel's, where that is faster than zlib's."""

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def kernels() -> list[str]:
    """Those that run here, fastest first: `avx512`, `avx2` or `neon`, `portable`, and `numpy`."""
    return [*(native.kernels() if native else ()), "numpy"]


def kernel_name() -> str:
    """The kernel in use: `$CLIPDIET_KERNEL` if it is set, and otherwise the fastest."""
    name = os.environ.get("CLIPDIET_KERNEL") or kernels()[0]
    if name not in kernels():
        raise InputError(
            f"CLIPDIET_KERNEL is {name!r}, but here there is only {', '.join(kernels())}"
        )
    return name
