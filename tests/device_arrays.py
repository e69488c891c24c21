"""A producer and a consumer of Arrow device arrays that use none of the package's Arrow code."""

import ctypes
import sys
from types import SimpleNamespace

import nanoarrow.device
import numpy as np
import pyarrow as pa

_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
# The places of the members of ArrowDeviceArray, in words of 8 bytes, from Arrow's abi.h.
LENGTH, NULLS, OFFSET, N_BUFFERS, N_CHILDREN, BUFFERS, CHILDREN, DICTIONARY, RELEASE = range(9)
DEVICE_ID, DEVICE_TYPE, SYNC_EVENT = 10, 11, 12


def words(address, count=16):
    return (ctypes.c_int64 * count).from_address(address) if count else []


def struct_of(capsule):
    return words(_pointer(capsule, b"arrow_device_array"))


def _buffer_lists(struct):
    yield words(struct[BUFFERS], struct[N_BUFFERS])
    for child in [*words(struct[CHILDREN], struct[N_CHILDREN]), struct[DICTIONARY]]:
        if child:
            yield from _buffer_lists(words(child))


def _host_buffers(array):
    yield from array.buffers()
    if isinstance(array, pa.DictionaryArray):
        yield from _host_buffers(array.dictionary)
    for child in array.flatten() if isinstance(array, pa.StructArray) else ():
        if isinstance(child, pa.DictionaryArray):
            yield from _host_buffers(child.dictionary)


class Producer:
    """An Arrow array or batch in CuPy's memory. `event` is the handle of a CUDA event."""

    def __init__(self, data, event=None, device_type=2):
        array = data.to_struct_array() if isinstance(data, pa.RecordBatch) else data
        self.data, self.event, self.device_type = data, ctypes.c_void_p(event), device_type
        # Two buffers that start alike are slices of one, so the longer does for both.
        hosts = sorted(filter(None, _host_buffers(array)), key=len)
        upload = sys.modules["cupy"].asarray
        self.buffers = {x.address: upload(np.frombuffer(x, np.uint8)) for x in hosts}

    def __arrow_c_device_array__(self, requested_schema=None):
        schema, capsule = self.data.__arrow_c_device_array__()
        struct = struct_of(capsule)
        for pointers in _buffer_lists(struct):
            pointers[:] = [self.buffers[x].data.ptr if x in self.buffers else 0 for x in pointers]
        struct[DEVICE_ID], struct[DEVICE_TYPE] = 0, self.device_type
        struct[SYNC_EVENT] = ctypes.addressof(self.event) if self.event else 0
        return schema, capsule


def read_by_pyarrow(producer, memory):
    """What a producer has in the simulation, as pyarrow reads it through the readable mapping."""
    seen = nanoarrow.device.c_device_array(producer)
    assert (seen.device_type_id, seen.device_id) == (2, 0)
    schema, capsule = producer.__arrow_c_device_array__()
    struct = struct_of(capsule)
    for pointers in _buffer_lists(struct):
        assert all(0 <= x - memory.device < memory.end for x in pointers if x)
        pointers[:] = [x and x - memory.device + memory.readable for x in pointers]
    struct[DEVICE_ID], struct[DEVICE_TYPE] = -1, 1
    array = pa.array(SimpleNamespace(__arrow_c_device_array__=lambda *_: (schema, capsule)))
    array.validate(full=True)
    return array
