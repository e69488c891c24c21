"""TensorFlow."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa

from merlin_arrow.backends.base import Array, Backend, HostArray
from merlin_arrow.backends.memory import ALIGNMENT, aligned_copy
from merlin_arrow.backends.primitives import Primitives
from merlin_arrow.schema import DType


class TensorFlowPrimitives(Primitives):
    def length(self, array: Array) -> Any:
        known = array.shape[0]
        return self.xp.shape(array, out_type=self.xp.int64)[0] if known is None else known

    def constant(self, host: HostArray, like: Array) -> Array:
        return self.xp.constant(host)

    def arange(self, stop: Any, like: Array) -> Array:
        return self.xp.range(stop, dtype=like.dtype)

    def take(self, array: Array, indices: Array) -> Array:
        return self.xp.gather(array, indices)

    def concat(self, arrays: Sequence[Array]) -> Array:
        return self.xp.concat(arrays, 0)

    def cast(self, array: Array, dtype: DType) -> Array:
        return self.xp.cast(array, dtype.storage.name)

    def copy(self, array: Array) -> Array:
        # tf.identity shares memory, and DeepCopy has no gradient.
        return self.xp.where(True, array, array)


class TensorFlowBackend(Backend):
    name = module = "tensorflow"
    # TensorFlow imports a misaligned tensor, then aborts the process on the first operation.
    alignment = ALIGNMENT
    writes_in_place = False
    has_strings = True

    def owns(self, array: Any) -> bool:
        return isinstance(array, self.lib.Tensor | self.lib.Variable)

    def to_numpy(self, array: Array) -> HostArray:
        # The buffer protocol gives a read-only view; .numpy() copies, and DLPack aborts on strings.
        return np.asarray(array)

    def why_not_exported(self, array: Array) -> str | None:
        return "it is a tf.Variable" if isinstance(array, self.lib.Variable) else None

    @cached_property
    def _from_dlpack(self) -> Any:
        return self.lib.experimental.dlpack.from_dlpack

    def from_numpy(self, host: HostArray) -> Array:
        if host.dtype.kind == "V":
            return self.lib.bitcast(self.from_numpy(host.view(np.uint16)), self.lib.bfloat16)
        if not host.flags.writeable:
            # The unversioned capsule that TensorFlow needs cannot say "read-only", so numpy
            # refuses to make one. TensorFlow never writes to memory that it does not own.
            interface = dict(host.__array_interface__)
            interface["data"] = (interface["data"][0], False)
            host = np.asarray(SimpleNamespace(__array_interface__=interface, owner=host))
        return self._from_dlpack(host.__dlpack__())

    def native_dtype(self, dtype: DType) -> Any:
        is_text = dtype.kind in ("string", "binary")
        return self.lib.string if is_text else super().native_dtype(dtype)

    def from_opaque(self, values: pa.Array, shape: Sequence[int], name: str) -> Array:
        kind = DType(values.type).kind
        if kind == "string":
            values = values.view(pa.large_binary())
        objects = super().from_opaque(values, shape, name)
        is_text = kind in ("string", "binary")
        return self.lib.constant(objects, self.lib.string) if is_text else objects

    def has_gradient(self, array: Array) -> bool:
        return isinstance(array, self.lib.Variable) and bool(array.trainable)

    def detach(self, array: Array) -> Array:
        return self.lib.stop_gradient(array)

    def primitives(self, arrays: Iterable[Array]) -> Primitives:
        return TensorFlowPrimitives(self.lib)

    def adopt_dense(self, blocks: Sequence[HostArray]) -> list[Iterator[Array]]:
        return [
            map(self._from_dlpack, map(np.ndarray.__dlpack__, block))
            if self.aligns_every_batch(block) and block.dtype.kind != "V"
            else map(self.from_numpy, map(aligned_copy, block))
            for block in blocks
        ]
