"""How kernels are compiled and cached. Imports numba."""

from __future__ import annotations

from collections.abc import Callable
from pickle import UnpicklingError
from typing import Any

import numba


def kernel(signatures: Any, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit`, cached beside the package or else in the user's cache folder.

    Where neither can be written, or the cache is damaged, each process compiles for itself.
    """

    def compiled(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(signatures, cache=True, **options)(function)
        except (RuntimeError, OSError, EOFError, UnpicklingError):
            return numba.njit(signatures, **options)(function)

    return compiled
