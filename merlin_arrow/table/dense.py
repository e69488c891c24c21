"""A dense column as one array, for `__array__` and `__dlpack__`."""

from __future__ import annotations

from typing import Any

import numpy as np

from merlin_arrow.backends import NUMPY, HostArray
from merlin_arrow.backends.memory import ALIGNMENT, address, aligned_copy
from merlin_arrow.errors import ConversionError
from merlin_arrow.schema import Schema
from merlin_arrow.table.column import Column
from merlin_arrow.table.tensors import tensor_dict
from merlin_arrow.table.transfer import refused_copy


def host_array(column: Column, copy: bool | None) -> HostArray:
    """The array that `to_dict` would give, in numpy."""
    schema = column.schema
    if schema.is_ragged or schema.dtype.kind == "struct":
        raise ConversionError(
            f"{schema.name!r} is {schema.dtype} with the shape {schema.shape.as_tuple}, "
            "which is not one array",
            "Pad it, or use its values and offsets.",
        )
    host = column.to(NUMPY.name, copy=copy)
    arrays, _ = tensor_dict({schema.name: host}, Schema([schema]), shared=copy is False)
    array: HostArray = arrays[schema.name]
    return array


def dlpack_capsule(column: Column, copy: bool | None, **options: Any) -> Any:
    """Copies memory that would harm some consumer, because it cannot know which one is asking."""
    name, dtype = column.schema.name, column.schema.dtype
    if dtype.is_opaque:
        raise BufferError(f"{name!r} is {dtype}, which DLPack cannot hold")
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
