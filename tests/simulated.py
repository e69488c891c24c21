"""A stand-in for CuPy and the CUDA driver, so that the code around them runs without a GPU.

It shows nothing about CuPy, streams or speed. What it does show is that the host never reads a
device buffer: its "device addresses" lie in pages that cannot be read, and only its own "kernels"
know a second, readable mapping of them. Like CuPy's, its arrays refuse to mix with numpy's.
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
nonzero ones packbits repeat reshape searchsorted stack unpackbits where zeros""".split()  # noqa: SIM905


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

    @property
    def used(self):
        return sum(self.blocks.copy().values())

    def allocated(self, host):
        with self.lock:
            start, self.end = self.end, self.end + host.nbytes + 256 - host.nbytes % 256
        block = Block(self.device + start)
        self.blocks[start] = host.nbytes
        weakref.finalize(block, self.blocks.pop, start)
        view = np.ndarray(host.shape, host.dtype, self.maps[0], start)
        view[...] = host
        return Array(view, block)


memory = cache(Memory)


class Block:
    def __init__(self, ptr, owner=None):
        self.ptr, self.owner = ptr, owner


def _inputs(given):
    if isinstance(given, list | tuple):
        return type(given)(map(_inputs, given))
    if isinstance(given, np.ndarray):
        raise TypeError("A kernel was given a numpy array")
    return given.kernel_view if isinstance(given, Array) else given


def _launched(function, *arguments, **options):
    result = function(*_inputs(arguments), **options)
    if isinstance(result, tuple):
        return tuple(map(memory().allocated, result))
    first, result = arguments[0] if arguments else None, np.asarray(result)
    is_view = isinstance(first, Array) and 0 <= result.ctypes.data - memory().readable < SIZE
    return Array(result, first.block) if is_view else memory().allocated(result)


class Array(np.lib.mixins.NDArrayOperatorsMixin):
    __module__ = "cupy"
    device = types.SimpleNamespace(id=0)

    def __init__(self, kernel_view, block):
        self.kernel_view, self.block = kernel_view, block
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
        if name not in ("all", "astype", "copy", "max", "min", "reshape", "sum", "view"):
            raise AttributeError(name)
        return lambda *given, **options: _launched(
            getattr(np.ndarray, name), self, *given, **options
        )

    def __getitem__(self, key):
        return _launched(np.ndarray.__getitem__, self, key)

    def __setitem__(self, key, value):
        self.kernel_view[_inputs(key)] = _inputs(value)

    def __len__(self):
        return len(self.kernel_view)

    def __bool__(self):
        return bool(self.kernel_view)

    def __int__(self):
        return int(self.kernel_view)

    def get(self):
        memory().downloads.append(self.nbytes)
        return self.kernel_view.copy()

    def set(self, host):
        memory().uploads.append(self.nbytes)
        self.kernel_view[...] = host

    def __dlpack_device__(self):
        return spans.CUDA, 0

    def __dlpack__(self, stream=None):
        lease, strides = types.SimpleNamespace(owner=self, index=0), self.kernel_view.strides
        return spans.Span(lease, self.data.ptr, self.shape, self.dtype, strides).__dlpack__()


def _asarray(host, dtype=None, order=None, blocking=False):
    host = np.asarray(host, dtype)
    memory().uploads.append(host.nbytes)
    return memory().allocated(host)


def _from_dlpack(producer):
    capsule = producer.__dlpack__(stream=1)
    tensor = spans.DLTensor.from_address(spans.capsule_pointer(capsule, b"dltensor"))
    assert (tensor.device_type, tensor.device_id) == (spans.CUDA, 0) == producer.__dlpack_device__()
    block, is_brain_float = Block(tensor.data), tensor.code == 4
    assert 0 <= tensor.data - memory().device < SIZE
    tensor.data += memory().readable - memory().device
    tensor.device_type, tensor.code = spans.CPU, 1 if is_brain_float else tensor.code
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
    runtime = types.SimpleNamespace(
        getDeviceCount=lambda: 1, getDevice=lambda: 0, CUDARuntimeError=RuntimeError
    )
    cupy.cuda = types.SimpleNamespace(
        runtime=runtime, Device=nullcontext, Stream=Stream, get_current_stream=Stream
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
        patch.setattr(cuda, "wait_for", lambda event, index: pool.waits.append(event))
        yield pool
