"""Carrying in an Arrow field's metadata what its type cannot say.

It is kept by field, under names relative to the field's, so that it follows a column through
Arrow's own select and rename.
"""

from __future__ import annotations

import json
from collections.abc import Sequence

import pyarrow as pa

from merlin_arrow.schema import native
from merlin_arrow.schema.arrow import infer_columns
from merlin_arrow.schema.column import ColumnSchema

KEY = b"merlin_arrow.schema"


def annotated(field: pa.Field, leaves: Sequence[ColumnSchema]) -> pa.Field:
    """`field`, describing its `leaves` unless its type says everything."""
    metadata = field.metadata or {}
    if not any(map(_says_more_than_arrow, leaves)):
        if metadata.pop(KEY, None) is None:
            return field
    else:
        relative = (leaf.evolve(name=leaf.name[len(field.name) :]) for leaf in leaves)
        metadata[KEY] = json.dumps(native.to_document(relative))
    return field.with_metadata(metadata) if metadata else field.remove_metadata()


def _says_more_than_arrow(leaf: ColumnSchema) -> bool:
    return bool(
        leaf.tags
        or leaf.properties
        or leaf.dtype.name == "bfloat16"
        or leaf.root_kind != "struct"
        or any(isinstance(size, tuple) for size in leaf.shape.as_tuple)
        or any(parent.kind in ("list", "tuple") for parent in leaf.parents)
    )


def described_columns(field: pa.Field) -> list[tuple[ColumnSchema, ColumnSchema]]:
    """For each leaf of `field`: what its type says, and that with what its metadata adds."""
    leaves = infer_columns(field)
    text = (field.metadata or {}).get(KEY)
    stored = {field.name + leaf.name: leaf for leaf in native.from_json(text)} if text else {}
    return [
        (leaf, _added(leaf, stored[leaf.name]) if leaf.name in stored else leaf) for leaf in leaves
    ]


def _added(found: ColumnSchema, stored: ColumnSchema) -> ColumnSchema:
    # Metadata outlives a cast in Arrow, so the type has the last word on all that it can say.
    merged = found.evolve(
        tags=stored.tags, properties=stored.properties, root_kind=stored.root_kind
    )
    if (found.dtype.name, stored.dtype.name) == ("float32", "bfloat16"):
        merged = merged.with_dtype(stored.dtype)
    if len(found.shape) == len(stored.shape):
        pairs = zip(found.shape.dims, stored.shape.dims, strict=True)
        merged = merged.with_shape(
            old if old.is_fixed or new.is_uniform else new for old, new in pairs
        )
    if [parent[:2] for parent in found.parents] == [parent[:2] for parent in stored.parents]:
        merged = merged.evolve(parents=stored.parents)
    return merged
