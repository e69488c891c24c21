"""A dense column as one array, for `__array__` and `__dlpack__`."""

from __future__ import annotations

from typing import Any

import numpy as np

from merlin_arrow.backends import NUMPY, Array, HostArray, spans
from merlin_arrow.backends.memory import ALIGNMENT, address, aligned_copy
from merlin_arrow.errors import ConversionError, CopyError
from merlin_arrow.schema import Schema
from merlin_arrow.table.column import Column
from merlin_arrow.table.lending import compacted
from merlin_arrow.table.tensors import tensor_dict
from merlin_arrow.table.transfer import refused_copy


def host_array(column: Column, copy: bool | None) -> HostArray:
    """The array that `to_dict` would give, in numpy."""
    array: HostArray = _array(column, NUMPY.name, copy)
    return array


def _array(column: Column, backend: str, copy: bool | None) -> Array:
    schema = column.schema
    if schema.is_ragged or schema.dtype.kind == "struct":
        raise ConversionError(
            f"{schema.name!r} is {schema.dtype} with the shape {schema.shape.as_tuple}, "
            "which is not one array",
            "Pad it, or use its values and offsets.",
        )
    held = column.to(backend, copy=copy)
    return tensor_dict({schema.name: held}, Schema([schema]), shared=copy is False)[0][schema.name]


def _gpu_capsule(column: Column, copy: bool | None) -> Any:
    column.require_no_gradient()
    try:
        backend, array = column.framework, _array(column, column.backend, copy)
    except CopyError as error:
        raise BufferError(str(error)) from None
    span = spans.Span.of(backend.to_dlpack(array))
    is_regular = span.outline().flags.c_contiguous and not span.address % ALIGNMENT
    if len(column) and (backend.is_immutable(array) or not is_regular):
        if copy is False:
            reason = "its memory is read-only, not contiguous or not aligned"
            raise BufferError(str(refused_copy(column.schema.name, reason)))
        span = spans.Span.of(backend.to_dlpack(compacted(array, backend)))
    return span.__dlpack__()


def dlpack_capsule(column: Column, copy: bool | None, **options: Any) -> Any:
    """Copies memory that would harm some consumer, because it cannot know which one is asking."""
    name, dtype = column.schema.name, column.schema.dtype
    if dtype.is_opaque:
        raise BufferError(f"{name!r} is {dtype}, which DLPack cannot hold")
    if column.cuda_index is not None:
        if (options.get("dl_device") or (spans.CUDA,))[0] != spans.CPU:
            return _gpu_capsule(column, copy)
        column, options = column.to(NUMPY.name, copy=copy), options | {"stream": None}
    if dtype.name == "bfloat16":  # which numpy cannot export
        if column.framework is NUMPY or column.layout.validity or column.schema.is_ragged:
            raise BufferError(f"{name!r} is bfloat16. Convert it with .to() instead.")
        return column.to(column.backend, copy=copy).values.__dlpack__(stream=options.get("stream"))
    host = host_array(column, copy)
    # torch ignores the read-only flag, and aborts on negative strides. TensorFlow, which asks
    # for no version, aborts on misaligned memory.
    reasons = {
        "its memory is read-only": not host.flags.writeable,
        "DLPack's consumers cannot all use its strides": not host.flags.c_contiguous
        or min(host.strides) < 0,
        "its memory is not aligned": not host.flags.aligned
        or (options.get("max_version") is None and address(host) % ALIGNMENT > 0),
    }
    reason = next((text for text, applies in reasons.items() if applies), None)
    if reason and copy is False and host.size:
        raise BufferError(str(refused_copy(name, reason)))
    return np.ndarray.__dlpack__(aligned_copy(host) if reason else host, **options)
