"""TensorFlow."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from itertools import repeat
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from merlin_arrow.backends import cuda
from merlin_arrow.backends.base import Array, Backend, HostArray, Level
from merlin_arrow.backends.copiers import Copier
from merlin_arrow.backends.memory import ALIGNMENT, aligned_copy
from merlin_arrow.backends.primitives import Primitives
from merlin_arrow.errors import ConversionError
from merlin_arrow.schema import DType
from merlin_arrow.schema.dtype import TEXT_KINDS

if TYPE_CHECKING:
    from merlin_arrow.backends.spans import Span


class TensorFlowPrimitives(Primitives):
    def length(self, array: Array) -> Any:
        known = array.shape[0]
        return self.xp.shape(array, out_type=self.xp.int64)[0] if known is None else known

    def bound(self, scalar: Array) -> Any:
        return scalar if self.xp.is_symbolic_tensor(scalar) else int(scalar)

    def constant(self, host: HostArray | list[int], like: Array) -> Array:
        return self.xp.constant(host)

    def full(self, shape: Sequence[Any], value: Any, like: Array) -> Array:
        return self.xp.constant(np.full(shape, value, like.dtype.as_numpy_dtype))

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

    def choose(self, keep: Array, array: Array, other: Any) -> Array:
        return self.xp.where(keep, array, self.xp.cast(other, array.dtype))

    def nonzero(self, keep: Array) -> Array:
        return self.xp.where(keep)[:, 0]

    def is_finite(self, array: Array) -> Array:
        return self.xp.math.is_finite(array)

    def holds(self, condition: Array, message: str) -> bool:
        if not self.xp.is_symbolic_tensor(condition):
            return bool(np.asarray(condition).all())
        self.xp.debugging.Assert(self.xp.reduce_all(condition), [message])
        return True


class TensorFlowCopier(Copier):
    def split(self, array: Array, lengths: list[int]) -> Sequence[Array]:
        parts: Sequence[Array] = self.backend.lib.split(array, np.array(lengths, np.int64))
        return parts


class TensorFlowBackend(Backend):
    name = module = "tensorflow"
    # TensorFlow imports a misaligned tensor, then aborts the process on the first operation.
    alignment = ALIGNMENT
    writes_in_place = False
    has_strings = True
    has_ragged = True
    has_cuda = True

    def owns(self, array: Any) -> bool:
        tf = self.lib
        return isinstance(array, tf.Tensor | tf.Variable | tf.RaggedTensor | tf.SparseTensor)

    def length(self, array: Array) -> Any:
        return TensorFlowPrimitives(self.lib).length(array)

    def is_traced(self, array: Array) -> bool:
        return not self.lib.executing_eagerly()

    def split_ragged(self, array: Array) -> tuple[Array | list[Array], list[Level]] | None:
        if isinstance(array, self.lib.SparseTensor):
            raise ConversionError(
                "The tensor is sparse", "Use tf.sparse.to_dense or tf.RaggedTensor.from_sparse."
            )
        levels = []
        while isinstance(array, self.lib.RaggedTensor):
            levels.append(array.shape[1] or array.row_splits)
            array = array.values
        return (array, levels) if levels else None

    def join_ragged(self, values: Array, offsets: Sequence[Array]) -> Array:
        for splits in reversed(offsets):
            values = self.lib.RaggedTensor.from_row_splits(values, splits, validate=False)
        return values

    def to_numpy(self, array: Array) -> HostArray:
        # The buffer protocol gives a view; .numpy() copies, and DLPack aborts on strings.
        host = np.asarray(array)
        if not isinstance(array, self.lib.Variable):
            host.flags.writeable = False  # which a view of bfloat16 is not by itself
        return host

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

    @cached_property
    def _gpus(self) -> list[Any]:
        return list(self.lib.config.list_physical_devices("GPU"))

    def cuda_index(self, array: Array) -> int | None:
        if not self._gpus or self.lib.is_symbolic_tensor(array):
            return None
        _, is_gpu, index = array.device.rpartition("GPU:")
        return int(index) if is_gpu else None

    def check_device(self, device: Any) -> str:
        if (index := cuda.index_in(device)) is None:
            return "cpu"
        if index >= (count := len(self.lib.config.list_logical_devices("GPU"))):
            raise cuda.missing(self.name, device, count)
        return f"cuda:{index}"

    def on(self, device: str) -> AbstractContextManager[Any]:
        index = cuda.index_in(device)
        scope: AbstractContextManager[Any] = self.lib.device(
            "/CPU:0" if index is None else f"/GPU:{index}"
        )
        return scope

    def move(self, array: Array, device: Any, non_blocking: bool) -> Array:
        if self.device_of(array) == device:
            return array
        with self.on(device):
            return self.lib.identity(array)

    def _require_cuda_numbering(self) -> None:
        config = self.lib.config
        visible = config.get_visible_devices("GPU")
        is_split = len(config.list_logical_devices("GPU")) != len(visible)
        if is_split or visible != self._gpus[: len(visible)]:
            raise ConversionError(
                "TensorFlow numbers the GPUs otherwise than CUDA, so they cannot share memory",
                "Choose GPUs with CUDA_VISIBLE_DEVICES, not tf.config, or pass device='cpu'.",
            )

    def to_dlpack(self, array: Array) -> Any:
        self._require_cuda_numbering()
        return self.lib.experimental.dlpack.to_dlpack(self.lib.convert_to_tensor(array))

    def from_dlpack(self, span: Span) -> Array:
        self._require_cuda_numbering()
        return self._from_dlpack(span.__dlpack__())

    def copier(self, device: str) -> Copier:
        return TensorFlowCopier(self, device)

    def native_dtype(self, dtype: DType) -> Any:
        is_text = dtype.kind in TEXT_KINDS
        return self.lib.string if is_text else super().native_dtype(dtype)

    def from_opaque(self, values: pa.Array, shape: Sequence[int], name: str) -> Array:
        kind = DType(values.type).kind
        if kind == "string":
            values = values.view(pa.large_binary())
        objects = super().from_opaque(values, shape, name)
        is_text = kind in TEXT_KINDS
        return self.lib.constant(objects, self.lib.string) if is_text else objects

    def has_gradient(self, array: Array) -> bool:
        return isinstance(array, self.lib.Variable) and bool(array.trainable)

    def detach(self, array: Array) -> Array:
        return self.lib.stop_gradient(array)

    def primitives(self, arrays: Iterable[Array]) -> Primitives | None:
        if self._gpus and self.lib.executing_eagerly() and (arrays := list(arrays)):
            # Left to itself, TensorFlow would run every operation on the first GPU.
            return self.primitives_on(self.device_of(arrays[0]))
        # An eager operation costs as much as fifty of numpy's, but a tape may be watching floats.
        on_host = self.lib.executing_eagerly() and all(
            "CPU" in array.device and not array.dtype.is_floating for array in arrays
        )
        return None if on_host else TensorFlowPrimitives(self.lib)

    def primitives_on(self, device: str) -> Primitives:
        return TensorFlowPrimitives(self.lib, lambda: self.on(device))

    def adopt_dense(self, blocks: Sequence[HostArray]) -> list[Iterator[Array]]:
        # What from_dlpack calls. Its own Python adds half to the cost of a small tensor.
        from tensorflow.python.eager.context import context
        from tensorflow.python.pywrap_tfe import TFE_FromDlpackCapsule

        context().ensure_initialized()
        return [
            map(TFE_FromDlpackCapsule, map(np.ndarray.__dlpack__, block), repeat(context()._handle))
            if self.aligns_every_batch(block) and block.dtype.kind != "V"
            else map(self.from_numpy, map(aligned_copy, block))
            for block in blocks
        ]
