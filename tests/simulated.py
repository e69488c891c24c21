"""A stand-in for CuPy and the CUDA driver, so that the code around them runs without a GPU.

It shows nothing about CuPy, streams or speed. What it does show is that the host never reads a
device buffer: its "device addresses" lie in pages that cannot be read, and only its own "kernels"
know a second, readable mapping of them. Like CuPy's, its arrays refuse to mix with numpy's.
It has two devices, and refuses work on any but the current one, which CuPy would not order.
"""

import ctypes
import mmap
import os
import sys
import threading
import types
import weakref
from contextlib import contextmanager, nullcontext
from functools import cache, partial

import numpy as np

import merlin_arrow as ma
from merlin_arrow.backends import cuda, spans

SIZE = 1 << 32
FUNCTIONS = """arange array_equal ascontiguousarray concatenate cumsum empty isfinite minimum
nonzero ones packbits repeat reshape searchsorted stack unpackbits zeros""".split()  # noqa: SIM905


class Memory:
    """One file, mapped twice. Addresses are never reused."""

    def __init__(self):
        file = os.memfd_create("device")
        os.ftruncate(file, SIZE)
        self.maps = mmap.mmap(file, SIZE), mmap.mmap(file, SIZE)
        os.close(file)
        self.readable, self.device = (np.frombuffer(x, np.uint8).ctypes.data for x in self.maps)
        protect = ctypes.CDLL(None).mprotect
        assert protect(ctypes.c_void_p(self.device), ctypes.c_size_t(SIZE), 0) == 0
        self.lock, self.end, self.blocks = threading.Lock(), 0, {}
        self.waits, self.downloads, self.uploads = [], [], []
        self.selected = set()  # the devices on which leaving a scope has made a context

    @property
    def used(self):
        return sum(self.blocks.copy().values())

    def allocated(self, host):
        with self.lock:
            start, self.end = self.end, self.end + host.nbytes + 256 - host.nbytes % 256
        block = Block(self.device + start, current.index)
        self.blocks[start] = host.nbytes
        weakref.finalize(block, self.blocks.pop, start)
        view = np.ndarray(host.shape, host.dtype, self.maps[0], start)
        view[...] = host
        return Array(view, block)


memory = cache(Memory)


class Current(threading.local):
    index = 0


current = Current()


class Device:
    def __init__(self, index):
        self.id = index

    def __enter__(self):
        self.before, current.index = current.index, self.id

    def __exit__(self, *_):
        current.index = self.before
        memory().selected.add(self.before)


@contextmanager
def _pushed(index):
    before, current.index = current.index, index
    yield
    current.index = before


class Block:
    def __init__(self, ptr, index):
        self.ptr, self.index, self.owner = ptr, index, None


def _require_current(given):
    for array in given if isinstance(given, list | tuple) else ():
        _require_current(array)
    if isinstance(given, Array) and given.block.index != current.index:
        raise ValueError(f"An array is on device {given.block.index}, which is not the current one")


def _inputs(given):
    if isinstance(given, list | tuple):
        return type(given)(map(_inputs, given))
    if isinstance(given, np.ndarray):
        raise TypeError("A kernel was given a numpy array")
    return given.kernel_view if isinstance(given, Array) else given


def _launched(function, *arguments, **options):
    result = function(*_inputs(arguments), **options)
    first = arguments[0] if arguments else None
    is_array = isinstance(first, Array) and isinstance(result, np.ndarray)
    if is_array and 0 <= result.ctypes.data - memory().readable < SIZE:
        return Array(result, first.block)
    _require_current(arguments)
    if isinstance(result, tuple):
        return tuple(map(memory().allocated, result))
    return memory().allocated(np.asarray(result))


def _where(keep, *choices):
    """CuPy's has no loop for bfloat16, and so takes that for float32."""
    result = np.where(keep, *choices)
    return result.astype(np.float32) if result.dtype.name == "bfloat16" else result


class Array(np.lib.mixins.NDArrayOperatorsMixin):
    __module__ = "cupy"

    def __init__(self, kernel_view, block):
        self.kernel_view, self.block, self.device = kernel_view, block, Device(block.index)
        for name in ("shape", "dtype", "size", "nbytes", "ndim"):
            setattr(self, name, getattr(kernel_view, name))

    @property
    def data(self):
        shift = memory().device - memory().readable
        return types.SimpleNamespace(ptr=self.kernel_view.ctypes.data + shift, mem=self.block)

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *inputs, out=None):
        if out is None:
            return _launched(ufunc, *inputs)
        ufunc(*_inputs(inputs), out=_inputs(out))
        return out[0]

    def __getattr__(self, name):
        if name not in ("all", "astype", "max", "min", "reshape", "sum", "view"):
            raise AttributeError(name)
        return lambda *given, **options: _launched(
            getattr(np.ndarray, name), self, *given, **options
        )

    def copy(self, order="C"):
        return memory().allocated(self.kernel_view)  # on the current device, from any

    def __getitem__(self, key):
        return _launched(np.ndarray.__getitem__, self, (key, ...) if type(key) is int else key)

    def __setitem__(self, key, value):
        self.kernel_view[_inputs(key)] = _inputs(value)

    def __len__(self):
        return len(self.kernel_view)

    def __bool__(self):
        _require_current(self)
        return bool(self.kernel_view)

    def __int__(self):
        _require_current(self)
        return int(self.kernel_view)

    def get(self):
        _require_current(self)
        memory().downloads.append(self.nbytes)
        return self.kernel_view.copy()

    def set(self, host):
        memory().uploads.append(self.nbytes)
        self.kernel_view[...] = host

    def __dlpack_device__(self):
        return spans.CUDA, self.block.index

    def __dlpack__(self, stream=None):
        lease = types.SimpleNamespace(owner=self, index=self.block.index)
        strides = self.kernel_view.strides
        return spans.Span(lease, self.data.ptr, self.shape, self.dtype, strides).__dlpack__()


def _asarray(host, dtype=None, order=None, blocking=False):
    if described := getattr(host, "__cuda_array_interface__", None):
        start = described["data"][0]
        block = Block(start, current.index)
        block.owner, start = host, start - memory().device
        view = np.ndarray(described["shape"], described["typestr"], memory().maps[0], start)
        return Array(view, block)
    host = np.asarray(host, dtype)
    memory().uploads.append(host.nbytes)
    return memory().allocated(host)


def _from_dlpack(producer):
    capsule = producer.__dlpack__(stream=1)
    tensor = spans.DLTensor.from_address(spans.capsule_pointer(capsule, b"dltensor"))
    assert (tensor.device_type, tensor.device_id) == producer.__dlpack_device__()
    assert tensor.device_type == spans.CUDA
    block, is_brain_float = Block(tensor.data, tensor.device_id), tensor.code == 4
    assert 0 <= tensor.data - memory().device < SIZE
    tensor.data += memory().readable - memory().device
    tensor.device_type, tensor.device_id = spans.CPU, 0
    tensor.code = 1 if is_brain_float else tensor.code
    block.owner = np.from_dlpack(types.SimpleNamespace(__dlpack__=lambda **_: capsule))
    host = block.owner
    dtype = ma.DType("bfloat16").storage if is_brain_float else host.dtype
    start = host.ctypes.data - memory().readable
    return Array(np.ndarray(host.shape, dtype, memory().maps[0], start, host.strides), block)


class Stream(nullcontext):
    def __init__(self, non_blocking=False):
        super().__init__(self)

    def synchronize(self):
        pass


def _modules():
    cupy, cupyx = types.ModuleType("cupy"), types.ModuleType("cupyx")
    for name in FUNCTIONS:
        setattr(cupy, name, partial(_launched, getattr(np, name)))
    cupy.ndarray, cupy.asarray, cupy.from_dlpack = Array, _asarray, _from_dlpack
    cupy.where = partial(_launched, _where)
    runtime = types.SimpleNamespace(
        getDeviceCount=lambda: 2, getDevice=lambda: current.index, CUDARuntimeError=RuntimeError
    )
    cupy.cuda = types.SimpleNamespace(
        runtime=runtime, Device=Device, Stream=Stream, get_current_stream=Stream
    )
    cupyx.empty_pinned = np.empty
    return {"cupy": cupy, "cupyx": cupyx}


@contextmanager
def installed(monkeypatch):
    """Gives the memory, with the driver's waits and the sizes of copies since now."""
    pool, backend = memory(), ma.Backend.registered["cupy"]
    pool.waits, pool.downloads, pool.uploads = [], [], []
    pool.blocks = {}
    with monkeypatch.context() as patch:
        for name, module in _modules().items():
            patch.setitem(sys.modules, name, module)
        patch.setitem(vars(backend), "lib", sys.modules["cupy"])
        patch.setattr(cuda, "synchronize", lambda index: pool.waits.append("device"))
        patch.setattr(cuda, "current", _pushed)
        patch.setattr(cuda, "wait_for", lambda event, index: pool.waits.append(event))
        yield pool
