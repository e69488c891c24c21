"""When to import a module of kernels, which compiles them or reads them from the cache."""

from __future__ import annotations

import sys
from threading import current_thread, main_thread

from merlin_arrow.backends.numpy import worth_a_kernel


def may_import(module: str, size: int) -> bool:
    """Whether to use that module of this package for `size` elements. Workers never start one."""
    return worth_a_kernel(size) and (
        f"{__package__}.{module}" in sys.modules or current_thread() is main_thread()
    )
