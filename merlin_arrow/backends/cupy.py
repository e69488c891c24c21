"""CuPy, whose arrays are always on a GPU."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import numpy as np

from merlin_arrow.backends import cuda, spans
from merlin_arrow.backends.base import Array, Backend, HostArray
from merlin_arrow.backends.copiers import Copier, PackingCopier
from merlin_arrow.backends.primitives import Primitives
from merlin_arrow.errors import BackendUnavailableError, CopyError
from merlin_arrow.schema import DType


def _downloaded(array: Array) -> HostArray:
    with array.device:  # or CuPy would wait for a stream of the current GPU instead
        host: HostArray = array.get()
    return host


class CupyPrimitives(Primitives):
    def to_host(self, array: Array) -> HostArray:
        return _downloaded(array)

    def holds(self, condition: Array, message: str) -> bool:
        with condition.device:
            return super().holds(condition, message)

    def where(self, keep: Array, array: Array, other: Any) -> Array:
        # cupy.where gives float32 for bfloat16.
        return super().where(keep, array, other).astype(array.dtype, copy=False)

    def repeat(self, array: Array, counts: Array) -> Array:
        # Not every version of cupy.repeat takes counts that are on the device.
        offsets = self.offsets(counts)
        places = self.arange(int(offsets[-1]), offsets)
        return array[self.xp.searchsorted(offsets[1:], places, side="right")]

    def take(self, array: Array, indices: Array) -> Array:
        return array[indices]

    def copy(self, array: Array) -> Array:
        return array.copy(order="C")


class CupyCopier(PackingCopier):
    @contextmanager
    def working(self) -> Iterator[None]:
        # CuPy's own scope ends by selecting a new thread's GPU 0, which makes a context there.
        scope = cuda.current(cuda.index_in(self.device) or 0)
        with scope, _side_stream(self.backend.lib, self.device) as stream:
            yield
            stream.synchronize()

    def staging(self, size: int) -> Any:
        return importlib.import_module("cupyx").empty_pinned(size, np.uint8)

    def upload(self, staging: Any) -> Array:
        cupy = self.backend.lib
        slab = cupy.empty(len(staging), np.uint8)
        slab.set(staging)
        cupy.cuda.get_current_stream().synchronize()  # CuPy does not hold on to `staging`
        return slab

    def typed(self, part: Array, dtype: np.dtype[Any]) -> Array:
        return part.view(dtype)

    def split(self, array: Array, lengths: list[int]) -> Sequence[Array]:
        # CuPy would reuse the memory on the side stream while the caller's stream still reads it.
        if array.size:
            array = self.backend.lib.ascontiguousarray(array)
            lease = spans.Lease(array, array.device.id)
            array = self.backend.from_dlpack(
                spans.Span(lease, array.data.ptr, array.shape, array.dtype)
            )
        return super().split(array, lengths)


@cache
def _side_stream(cupy: Any, device: str) -> Any:
    """One for each device, because CuPy's pool keeps freed memory by stream."""
    return cupy.cuda.Stream(non_blocking=True)


class CupyBackend(Backend):
    name = module = "cupy"
    package = "cupy-cuda12x"
    takes_strides = True
    has_cuda = True

    def owns(self, array: Any) -> bool:
        return isinstance(array, self.lib.ndarray)

    def to_numpy(self, array: Array) -> HostArray:
        return _downloaded(array)

    def from_numpy(self, host: HostArray) -> Array:
        self.default_device()  # which explains it if there is none
        return self.lib.asarray(host, order="C", blocking=True)

    def adopt(self, host: HostArray, copy: bool | None = None) -> Array:
        if copy is False and host.size:
            raise CopyError("it is on the CPU, and cupy's arrays are on a GPU")
        return self.from_numpy(host)

    def native_dtype(self, dtype: DType) -> Any:
        return dtype.storage

    def cuda_index(self, array: Array) -> int:
        return int(array.device.id)

    def default_device(self) -> str:
        return self.check_device("cuda")

    def check_device(self, device: Any) -> str:
        runtime = self.lib.cuda.runtime
        if cuda.index_in(device) is None:
            raise BackendUnavailableError("cupy has no arrays on the CPU", 'Use .to("numpy").')
        try:
            count, current = runtime.getDeviceCount(), runtime.getDevice()
        except runtime.CUDARuntimeError as error:
            raise BackendUnavailableError(
                f"cupy cannot use the device {str(device)!r}: {error}",
                "It needs an NVIDIA GPU, and a driver for the CUDA version that it was built for.",
            ) from error
        if (index := cuda.index_in(device, current)) not in range(count):
            raise cuda.missing(self.name, device, count)
        return f"cuda:{index}"

    def on(self, device: str) -> AbstractContextManager[Any]:
        scope: AbstractContextManager[Any] = self.lib.cuda.Device(cuda.index_in(device))
        return scope

    def move(self, array: Array, device: Any, non_blocking: bool) -> Array:
        if self.device_of(array) == device:
            return array
        cuda.synchronize(array.device.id)
        with self.on(device):
            moved = array.copy()  # which goes to the current device
        cuda.synchronize(moved.device.id)
        return moved

    def is_immutable(self, array: Array) -> bool:
        return spans.is_immutable(array.data.mem.ptr)

    def to_dlpack(self, array: Array) -> Any:
        return array.__dlpack__(stream=-1)

    def from_dlpack(self, span: spans.Span) -> Array:
        with self.on(f"cuda:{span.lease.index}"):
            return self.lib.from_dlpack(span)

    def primitives(self, arrays: Iterable[Array]) -> Primitives:
        first = next(iter(arrays), None)
        return self.primitives_on(self.default_device() if first is None else self.device_of(first))

    def primitives_on(self, device: str) -> Primitives:
        return CupyPrimitives(self.lib, lambda: self.on(device))

    def copier(self, device: str) -> Copier:
        return CupyCopier(self, device)
