"""JAX."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, cached_property
from itertools import tee
from operator import attrgetter, itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from merlin_arrow.backends import cuda
from merlin_arrow.backends.base import Array, Backend, HostArray
from merlin_arrow.backends.copiers import Copier
from merlin_arrow.backends.memory import ALIGNMENT
from merlin_arrow.backends.primitives import Primitives, Scope
from merlin_arrow.errors import ConversionError
from merlin_arrow.schema import DType

if TYPE_CHECKING:
    from merlin_arrow.backends.spans import Span


class JaxPrimitives(Primitives):
    def __init__(self, jax: Any, scope: Scope | None = None) -> None:
        super().__init__(jax.numpy, scope)
        self._jax = jax

    def _known(self, array: Array) -> Array:
        if isinstance(array, self._jax.core.Tracer):
            raise ConversionError(
                "The result's size depends on the values, which jax.jit does not allow",
                "Pad ragged columns before taking or slicing rows, and filter outside.",
            )
        return array

    def bound(self, scalar: Array) -> Any:
        return int(self._known(scalar))

    def repeat(self, array: Array, counts: Array) -> Array:
        return super().repeat(array, self._known(counts))

    def nonzero(self, keep: Array) -> Array:
        return super().nonzero(self._known(keep))

    def cast(self, array: Array, dtype: DType) -> Array:
        return array.astype(self._jax.dtypes.canonicalize_dtype(dtype.storage))

    def holds(self, condition: Array, message: str) -> bool:
        if not isinstance(condition, self._jax.core.Tracer):
            return bool(condition.all())

        def check(passed: Array) -> None:
            if not np.all(passed):
                raise ValueError(message)

        self._jax.debug.callback(check, condition.all())
        return True


class JaxCopier(Copier):
    # JAX compiles a cut for each shape, so there must be few shapes.
    most_batches = 64
    takes_ragged = False

    def __init__(self, backend: Backend, device: str) -> None:
        super().__init__(backend, device)
        self._x64 = backend.lib.config.jax_enable_x64  # which may be set for this thread alone

    @contextmanager
    def working(self) -> Iterator[None]:
        with super().working(), self.backend.lib.enable_x64(self._x64):
            yield

    def split(self, array: Array, lengths: list[int]) -> Sequence[Array]:
        parts: Sequence[Array] = _even_split(self.backend.lib)(array, len(lengths))
        return parts


@cache
def _even_split(jax: Any) -> Any:
    return jax.jit(lambda array, count: jax.numpy.split(array, count), static_argnums=1)


class JaxBackend(Backend):
    name = module = "jax"
    alignment = ALIGNMENT
    writes_in_place = False
    has_cuda = True
    narrowing_remedy = (
        'Turn on 64-bit types with jax.config.update("jax_enable_x64", True), or JAX_ENABLE_X64=1.'
    )

    def owns(self, array: Any) -> bool:
        return isinstance(array, self.lib.Array)

    def to_numpy(self, array: Array) -> HostArray:
        return np.asarray(self.detach(array))

    def from_numpy(self, host: HostArray) -> Array:
        self._refuse_narrowing(host.dtype)
        # Unlike DLPack, this leaves the array uncommitted, free to follow a jitted function.
        return self.lib.device_put(host)

    def narrowed(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        if dtype.itemsize < 8 or self.lib.config.jax_enable_x64:
            return dtype
        return np.dtype(f"{dtype.kind}4")

    def _refuse_narrowing(self, dtype: np.dtype[Any]) -> None:
        # JAX would keep the low 32 bits. Callers narrow first, with a check, so this is reached
        # only when the setting is turned off in the middle of an epoch.
        if self.narrowed(dtype) != dtype:
            raise ConversionError(f"jax has no {dtype} while x64 is off", self.narrowing_remedy)

    @cached_property
    def _gpus(self) -> dict[int, Any]:
        """By the numbers that CUDA gives them."""
        try:
            return {gpu.local_hardware_id: gpu for gpu in self.lib.local_devices(backend="cuda")}
        except RuntimeError:  # JAX has no such backend
            return {}

    def _device(self, name: str) -> Any:
        index = cuda.index_in(name)
        return self.lib.local_devices(backend="cpu")[0] if index is None else self._gpus[index]

    def _name(self, device: Any) -> str:
        is_cuda = device in self._gpus.values()
        return f"cuda:{device.local_hardware_id}" if is_cuda else str(device.platform)

    def default_device(self) -> str:
        chosen = self.lib.config.jax_default_device  # a device, a platform's name, or None
        if isinstance(chosen, str | None):
            chosen = self.lib.local_devices(backend=chosen)[0]
        return self._name(chosen)

    def check_device(self, device: Any) -> str:
        name = self._name(device) if isinstance(device, self.lib.Device) else device
        default = self.default_device()
        index = cuda.index_in(name, int(default[5:]) if default.startswith("cuda:") else 0)
        if index is None:
            return "cpu"
        if index in self._gpus:
            return f"cuda:{index}"
        raise cuda.missing(self.name, name, len(self._gpus))

    def on(self, device: str) -> AbstractContextManager[Any]:
        scope: AbstractContextManager[Any] = self.lib.default_device(self._device(device))
        return scope

    def move(self, array: Array, device: Any, non_blocking: bool) -> Array:
        # An array that is not committed would go back to the default device when it is used.
        is_there = self.device_of(array) == device and (not self._gpus or array.committed)
        return array if is_there else self.lib.device_put(array, self._device(device))

    def cuda_index(self, array: Array) -> int | None:
        if not self._gpus or not (name := self.device_of(array)).startswith("cuda:"):
            return None
        return cuda.index_in(name)

    def device_of(self, array: Array) -> str:
        if self.has_gradient(array):
            return "traced"
        first, *others = array.devices()
        return str(first.platform) if others or not self._gpus else self._name(first)

    def to_dlpack(self, array: Array) -> Any:
        return array.block_until_ready().__dlpack__()

    def from_dlpack(self, span: Span) -> Array:
        self._refuse_narrowing(span.dtype)
        return self.lib.dlpack.from_dlpack(span)

    def copier(self, device: str) -> Copier:
        return JaxCopier(self, device)

    def has_gradient(self, array: Array) -> bool:
        return isinstance(array, self.lib.core.Tracer)

    def is_traced(self, array: Array) -> bool:
        return self.has_gradient(array)

    def detach(self, array: Array) -> Array:
        return self.lib.lax.stop_gradient(array) if self.has_gradient(array) else array

    def primitives(self, arrays: Iterable[Array]) -> Primitives | None:
        # Outside a trace JAX compiles each operation anew for each shape; numpy is far quicker.
        devices = set(map(self.device_of, arrays))
        if devices <= {"cpu"} and not (self._gpus and devices):
            return None
        device = devices.pop()
        is_named = not devices and device.startswith(("cpu", "cuda"))
        return self.primitives_on(device) if is_named else JaxPrimitives(self.lib)

    def primitives_on(self, device: str) -> Primitives:
        return JaxPrimitives(self.lib, lambda: self.on(device))

    @cached_property
    def _put_all(self) -> Any:
        return self.lib.jit(lambda arrays: arrays)

    def adopt_dense(self, blocks: Sequence[HostArray]) -> list[Iterator[Array]]:
        if not blocks or len(blocks[0]) == 1:
            return super().adopt_dense(blocks)
        # One call of a compiled identity costs a third of a device_put per array.
        return self._in_one_call(self._put_all, blocks)

    def adopt_ragged(self, streams: Sequence[Iterator[HostArray]]) -> list[Iterator[Array]]:
        # device_put copies misaligned memory by itself.
        return self._in_one_call(self.lib.device_put, streams) if streams else []

    def _in_one_call(
        self, put: Callable[[Any], Any], streams: Sequence[Iterable[HostArray]]
    ) -> list[Iterator[Array]]:
        def checked(*arrays: HostArray) -> Any:
            self._refuse_narrowing(max(arrays, key=attrgetter("itemsize")).dtype)
            return put(arrays)

        batches = tee(map(checked, *streams), len(streams))
        return [map(itemgetter(i), batch) for i, batch in enumerate(batches)]
