"""Carrying in an Arrow field's metadata what its type cannot say.

It is kept by field, under names relative to the field's, so that it follows a column through
Arrow's own select and rename.
"""

from __future__ import annotations

import json
from collections.abc import Sequence

import pyarrow as pa

from merlin_arrow.schema.arrow import infer_columns
from merlin_arrow.schema.column import ColumnSchema
from merlin_arrow.schema.formats import native
from merlin_arrow.schema.formats.parsing import parsing

KEY = b"merlin_arrow.schema"
# The dtypes that Arrow or parquet lacks, and how the names of those that stand in for them start.
_STAND_INS = {
    "bfloat16": "float32",
    "date64": "date32",
    "time32[s]": "time32[ms]",
    "timestamp[s": "timestamp[ms",
}


def _stand_in(dtype: str) -> str:
    for lacked, other in _STAND_INS.items():
        if dtype.startswith(lacked):
            return other + dtype[len(lacked) :]
    return dtype


def marked(schema: pa.Schema, tfmd: bytes) -> pa.Schema:
    """`schema`, saying that its fields' metadata is complete, even where there is none."""
    return schema.with_metadata({KEY: json.dumps(native.to_document([], tfmd))})


def is_annotated(schema: pa.Schema) -> bool:
    return any(KEY in (part.metadata or ()) for part in (schema, *schema))


def described_schema(schema: pa.Schema) -> tuple[list[ColumnSchema], bytes]:
    columns = [leaf for field in schema for _, leaf in described_columns(field)]
    return columns, _stored(schema)[1]


def _stored(part: pa.Schema | pa.Field) -> tuple[list[ColumnSchema], bytes]:
    if (text := (part.metadata or {}).get(KEY)) is None:
        return [], b""
    with parsing("schema in the Arrow metadata"):
        return native.from_document(json.loads(text))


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
        or leaf.tfmd
        or _stand_in(leaf.dtype.name) != leaf.dtype.name
        or leaf.root_kind != "struct"
        or any(isinstance(size, tuple) for size in leaf.shape.as_tuple)
        or any(parent.kind in ("list", "tuple") for parent in leaf.parents)
    )


def described_columns(field: pa.Field) -> list[tuple[ColumnSchema, ColumnSchema]]:
    """For each leaf of `field`: what its type says, and that with what its metadata adds."""
    leaves = infer_columns(field)
    stored = {field.name + leaf.name: leaf for leaf in _stored(field)[0]}
    return [
        (leaf, _added(leaf, stored[leaf.name]) if leaf.name in stored else leaf) for leaf in leaves
    ]


def _added(found: ColumnSchema, stored: ColumnSchema) -> ColumnSchema:
    # Metadata outlives a cast in Arrow, so the type has the last word on all that it can say.
    merged = found.evolve(
        tags=stored.tags, properties=stored.properties, root_kind=stored.root_kind, tfmd=stored.tfmd
    )
    if found.dtype.name == _stand_in(stored.dtype.name):
        merged = merged.with_dtype(stored.dtype)
    if len(found.shape) == len(stored.shape):
        pairs = zip(found.shape.dims, stored.shape.dims, strict=True)
        merged = merged.with_shape(
            old if old.is_fixed or new.is_uniform else new for old, new in pairs
        )
    if [parent[:2] for parent in found.parents] == [parent[:2] for parent in stored.parents]:
        merged = merged.evolve(parents=stored.parents)
    return merged
