"""The names of CUDA devices, and the two waits that order work between libraries.

They go straight to the driver, because no framework can wait for another's streams or events
unless it is installed itself. The driver is loaded when it is first needed.
"""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from merlin_arrow.errors import BackendUnavailableError

_NAME = re.compile(r"cuda(?::(\d+))?")


def index_in(device: Any, default: int = 0) -> int | None:
    """The 1 of "cuda:1", `default` for "cuda", and None for "cpu". Any other name raises."""
    if str(device) == "cpu":
        return None
    if match := _NAME.fullmatch(str(device)):
        return int(match[1] or default)
    raise BackendUnavailableError(
        f"The device {str(device)!r} is not supported", "Give 'cpu', 'cuda' or 'cuda:1'."
    )


def missing(framework: str, device: Any, count: int) -> BackendUnavailableError:
    return BackendUnavailableError(
        f"{framework} cannot use the device {str(device)!r}: it sees {count} CUDA devices",
        f"Check the driver, CUDA_VISIBLE_DEVICES, and that {framework} is built for CUDA.",
    )


def synchronize(index: int) -> None:
    """Wait, without the GIL, for all that any library has queued on the GPU `index`."""
    with current(index):
        _call("cuCtxSynchronize")


def wait_for(event: int, index: int) -> None:
    """Wait for a `cudaEvent_t`, which is also the driver's `CUevent`."""
    with current(index):
        _call("cuEventSynchronize", ctypes.c_void_p(event))


@contextmanager
def current(index: int) -> Iterator[None]:
    """Makes the GPU `index` this thread's for every library, and touches no other."""
    _call("cuCtxPushCurrent_v2", _primary_context(index))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


@cache
def _primary_context(index: int) -> ctypes.c_void_p:
    """The one context that all the frameworks use on a GPU."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _call("cuInit", 0)
    _call("cuDeviceGet", ctypes.byref(device), index)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_driver(), function)(*arguments):
        name = ctypes.c_char_p(b"an unknown error")
        _driver().cuGetErrorName(status, ctypes.byref(name))
        reason = (name.value or b"").decode()
        raise BackendUnavailableError(f"CUDA's {function} failed with {reason} ({status})")


@cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise BackendUnavailableError(
            f"The CUDA driver cannot be loaded: {error}", "Install NVIDIA's driver."
        ) from error
