"""Merlin's way of describing a column, which its objects and all its files have in common."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from merlin_arrow.schema.column import ColumnSchema
from merlin_arrow.schema.tags import Tags

_VAGUE_DTYPES = ("object", "struct", "datetime64")
_COARSE_TIMES = tuple(f"datetime64[{unit}]" for unit in "YMhm")


def dtype_name(name: str) -> str:
    return "unknown" if name in (*_VAGUE_DTYPES, *_COARSE_TIMES) else name


def tag_names(tags: Iterable[str]) -> list[str]:
    """Merlin takes a standard tag in any case, and a workflow spells it "Tags.NAME"."""
    return [Tags.__members__.get(tag.removeprefix("Tags.").upper(), tag) for tag in tags]


def from_parts(
    name: str, dtype: str, dims: list[Any], tags: Iterable[str], properties: Mapping[str, Any]
) -> ColumnSchema:
    # Merlin repeats the shape as `value_count`, and its first dimension may count a batch's rows.
    return ColumnSchema(
        name,
        dtype=dtype_name(dtype),
        dims=dims and [None, *dims[1:]],
        tags=tag_names(tags),
        properties={key: x for key, x in properties.items() if key != "value_count" or not dims},
    )


def from_object(given: Any) -> ColumnSchema:
    """From a `merlin.schema.ColumnSchema`."""
    dims = [(dim.min, dim.max) for dim in given.dtype.shape.dims or ()]
    tags = [getattr(tag, "value", tag) for tag in given.tags]
    return from_parts(given.name, given.dtype.name, dims, tags, given.properties)
