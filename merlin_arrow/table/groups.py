"""The structure of a dict of columns: which keys pair up, and which values are groups."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from merlin_arrow.backends import backend_of
from merlin_arrow.table.rows import Cells, Fields, Lists, Records
from merlin_arrow.table.tensors import offsets_key


def pairing(keys: Mapping[Any, Any]) -> tuple[dict[str, tuple[str, tuple[str, ...]]], set[str]]:
    """The name and the offsets' keys for each key of ragged values; and all keys of offsets."""
    levels, used = {}, set()
    for key in () if isinstance(keys, Fields) else keys:
        if isinstance(key, str) and key.endswith("__values"):
            name = key.removesuffix("__values")
            found: tuple[str, ...] = ()
            while (level := offsets_key(name, len(found))) in keys:
                found += (level,)
                used.add(level)
            if found:
                levels[key] = name, found
                # A mask is shaped like the values, so it lies under the same offsets.
                levels[f"{name}__mask"] = f"{name}__mask", found
    return levels, used


def paired(data: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
    """The columns of `data` by name, with `name__values` and `name__offsets` as one."""
    (levels, used), columns = pairing(data), []
    if not used:
        return list(data.items())
    for key, value in data.items():
        name, offsets = levels.get(key, (key, ()))
        for level in reversed(offsets):
            value = Lists(value, as_offsets(data[level]))
        if key not in used:
            columns.append((name, value))
    return columns


def as_offsets(given: Any) -> Any:
    return np.asarray(given) if isinstance(given, int) else given  # an int would be a fixed size


def grouped(data: Any) -> Any:
    """`data` with each list or tuple of arrays, at any depth, marked as a group."""
    if isinstance(data, Mapping) and not isinstance(data, Fields):
        return {key: grouped(value) for key, value in data.items()}
    if isinstance(data, Cells) or not isinstance(data, list | tuple) or not _holds_columns(data):
        return data
    if hasattr(data, "_asdict"):
        return grouped(data._asdict())
    kind = "list" if isinstance(data, list) else "tuple"
    return Records({str(i): grouped(item) for i, item in enumerate(data)}, kind)


def is_arrow_producer(data: Any) -> bool:
    return (
        hasattr(data, "__arrow_c_stream__")
        or hasattr(data, "__arrow_c_array__")
        or hasattr(data, "__arrow_c_device_array__")
    )


def _holds_columns(data: Any) -> bool:
    if isinstance(data, Mapping | list | tuple):
        members = data.values() if isinstance(data, Mapping) else data
        return bool(data) and all(map(_holds_columns, members))
    if data is None or isinstance(data, int | float | str | bytes):
        return False
    if is_arrow_producer(data):
        return True
    return backend_of(data) is not None and len(data.shape) > 0
