"""Memory on a GPU that one library lends to another, by DLPack.

A framework reuses freed memory in the order of its own streams, and knows nothing of another's.
So a loan starts when the GPU has finished writing, and ends when it has finished reading.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from merlin_arrow.backends import cuda
from merlin_arrow.backends.memory import ALIGNMENT
from merlin_arrow.errors import ConversionError
from merlin_arrow.schema import DType

# DLPack and Arrow number the kinds of device alike.
CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
ON_GPU = (CUDA, CUDA_MANAGED)
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 6: "bool"}
_BFLOAT = 4

capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class Lease:
    """Keeps `owner` alive, and when it is dropped, until the GPU `index` has caught up."""

    def __init__(self, owner: object, index: int | None) -> None:
        self.index = index
        self.immutable: set[int] = set()
        weakref.finalize(self, _release, owner, index, cuda.synchronize).atexit = False


def _release(owner: object, index: int | None, wait: Callable[[int], None]) -> None:
    if index is not None:
        wait(index)


immutable_leases: weakref.WeakValueDictionary[int, Lease] = weakref.WeakValueDictionary()


def is_immutable(address: int) -> bool:
    """Whether a span that starts at `address` must not be written. CUDA arrays cannot say so."""
    leases = (reference() for reference in immutable_leases.valuerefs())
    return any(lease is not None and address in lease.immutable for lease in leases)


class Span:
    """An array in leased memory that is ready to be read on any stream. A DLPack producer."""

    def __init__(
        self,
        lease: Lease,
        address: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        strides: tuple[int, ...] | None = None,
    ) -> None:
        self.lease, self.address, self.dtype = lease, address, dtype
        interface = {
            "version": 3,
            # An empty array may have no address, which numpy before 2.4 takes for no array.
            "data": (address or ALIGNMENT, False),
            "shape": shape,
            "strides": strides,
            "typestr": "<u2" if dtype.kind == "V" else dtype.str,
        }
        self._description = SimpleNamespace(__array_interface__=interface, lease=lease)

    @classmethod
    def of(cls, capsule: Any) -> Span:
        """The tensor in an unversioned DLPack capsule, once all work on its GPU is done."""
        tensor = DLTensor.from_address(capsule_pointer(capsule, b"dltensor"))
        if tensor.code not in _KINDS or tensor.lanes != 1:
            raise ConversionError(f"DLPack's type {tensor.code} is no number that a column holds")
        kind = _KINDS[tensor.code]
        dtype = DType(kind if kind == "bool" else f"{kind}{tensor.bits}").storage
        index = tensor.device_id if tensor.device_type in ON_GPU else None
        if index is not None:
            cuda.synchronize(index)
        steps = tensor.strides[: tensor.ndim] if tensor.strides else ()
        strides = tuple(step * dtype.itemsize for step in steps) or None
        address = (tensor.data or 0) + tensor.byte_offset
        shape = tuple(tensor.shape[: tensor.ndim])
        return cls(Lease(capsule, index), address, shape, dtype, strides)

    def protect(self) -> Span:
        """Have `is_immutable` say yes for as long as the lease lasts."""
        self.lease.immutable.add(self.address)
        immutable_leases[id(self.lease)] = self.lease
        return self

    def outline(self) -> Any:
        """A numpy array with this address, shape and strides. Reading it ends the process."""
        return np.asarray(self._description)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (CPU, 0) if self.lease.index is None else (CUDA, self.lease.index)

    def __dlpack__(self, **_: Any) -> Any:
        # numpy's capsule has a native deleter, which may run on any thread and at any time.
        capsule = self.outline().__dlpack__()
        tensor = DLTensor.from_address(capsule_pointer(capsule, b"dltensor"))
        tensor.data = self.address
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        if self.dtype.kind == "V":
            tensor.code = _BFLOAT
        return capsule
