"""JAX."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import tee
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from merlin_arrow.backends.base import Array, Backend, HostArray
from merlin_arrow.backends.memory import ALIGNMENT
from merlin_arrow.backends.primitives import Primitives
from merlin_arrow.errors import BackendUnavailableError, ConversionError
from merlin_arrow.schema import DType


class JaxPrimitives(Primitives):
    def __init__(self, jax: Any) -> None:
        super().__init__(jax.numpy)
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


class JaxBackend(Backend):
    name = module = "jax"
    alignment = ALIGNMENT
    writes_in_place = False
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

    def check_device(self, device: Any) -> None:
        super().check_device(device)
        if device is not None and self.lib.default_backend() != "cpu":
            raise BackendUnavailableError(
                "JAX arrays are made on JAX's default device, which is not the CPU here",
                "Leave device= out, or set JAX_PLATFORMS=cpu.",
            )

    def device_of(self, array: Array) -> str:
        return "traced" if self.has_gradient(array) else str(next(iter(array.devices())).platform)

    def has_gradient(self, array: Array) -> bool:
        return isinstance(array, self.lib.core.Tracer)

    def is_traced(self, array: Array) -> bool:
        return self.has_gradient(array)

    def detach(self, array: Array) -> Array:
        return self.lib.lax.stop_gradient(array) if self.has_gradient(array) else array

    def primitives(self, arrays: Iterable[Array]) -> Primitives | None:
        # Outside a trace JAX compiles each operation anew for each shape; numpy is far quicker.
        on_host = all(self.device_of(array) == "cpu" for array in arrays)
        return None if on_host else JaxPrimitives(self.lib)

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
