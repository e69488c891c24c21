"""The structs of Arrow's C Device interface, which pyarrow handles only for the CPU."""

from __future__ import annotations

import ctypes
from typing import Any

from merlin_arrow.backends.spans import capsule_pointer


class ArrowArray(ctypes.Structure):
    pass


ArrowArray._fields_ = (
    ("length", ctypes.c_int64),
    ("null_count", ctypes.c_int64),
    ("offset", ctypes.c_int64),
    ("n_buffers", ctypes.c_int64),
    ("n_children", ctypes.c_int64),
    ("buffers", ctypes.POINTER(ctypes.c_void_p)),
    ("children", ctypes.POINTER(ctypes.POINTER(ArrowArray))),
    ("dictionary", ctypes.POINTER(ArrowArray)),
    ("release", ctypes.c_void_p),
    ("private_data", ctypes.c_void_p),
)


class ArrowDeviceArray(ctypes.Structure):
    _fields_ = (
        ("array", ArrowArray),
        ("device_id", ctypes.c_int64),
        ("device_type", ctypes.c_int32),
        ("sync_event", ctypes.POINTER(ctypes.c_void_p)),
        ("reserved", ctypes.c_int64 * 3),
    )


def opened(capsule: Any) -> ArrowDeviceArray:
    """The struct in a capsule, which must be kept alive, and which releases it when dropped."""
    return ArrowDeviceArray.from_address(capsule_pointer(capsule, b"arrow_device_array"))
