"""Operators that turn values into ids, and ids into indicators."""

from __future__ import annotations

from collections.abc import Mapping
from threading import current_thread, main_thread
from typing import Any

import numpy as np
import pyarrow as pa

from merlin_arrow.backends.memory import empty
from merlin_arrow.errors import ConversionError, SchemaError, whole_number
from merlin_arrow.ops.base import Operator, Step, each, succeeding
from merlin_arrow.ops.values import elementwise
from merlin_arrow.ops.weights import Weights
from merlin_arrow.pipeline import Vocabulary
from merlin_arrow.schema import ColumnSchema, DType, Tags
from merlin_arrow.schema.dtype import NUMBER_KINDS
from merlin_arrow.schema.schema import Names
from merlin_arrow.schema.tags import TagSet
from merlin_arrow.table import column
from merlin_arrow.table.innermost import Values
from merlin_arrow.table.layout import Layout

Sizes = int | Mapping[str, int]
# Up to this size, copying rows of the identity matrix beats clearing memory and setting ones.
_MOST_COPIED = 32


class Encode(Operator):
    """`Vocabulary.encode` of each column, by one vocabulary or by a dict of them by column.

    >>> Encode("city", Vocabulary(["Oslo"]))({"city": ["Oslo", None, "Lima"]})["city"].to_pylist()
    [3, 1, 2]
    """

    def __init__(self, columns: Names, vocabulary: Any, *, into: str | None = None) -> None:
        super().__init__(columns, into, vocabulary=each(vocabulary, searchable))

    def step(self, schema: ColumnSchema, **settings: Any) -> Step:
        vocabulary: Vocabulary = settings["vocabulary"]
        properties = encoded_schema(vocabulary, schema).properties
        new = succeeding(schema, "int64").with_tags(Tags.CATEGORICAL).with_properties(properties)

        def run(layout: Layout) -> Layout:
            values = Values(schema, layout)
            return values.replaced(Layout(vocabulary.ids_of(values)), same_nulls=False)

        return Step(new, run)


class HashBucket(Operator):
    """An `int64` id from `first` to `first + buckets - 1` for each integer, string or binary.

    The hash never changes, and is equal for equal integers of any width. `first=1` leaves the id 0
    to padding.

    >>> HashBucket("city", 1000)({"city": ["Oslo", None]})["city"].to_pylist()
    [18, None]
    """

    def __init__(
        self, columns: Names, buckets: Sizes, *, first: int = 0, into: str | None = None
    ) -> None:
        buckets = each(buckets, lambda x: whole_number("buckets", x))
        super().__init__(columns, into, buckets=buckets, first=whole_number("first", first, 0))
        from merlin_arrow.backends.buckets import buckets_of  # here, so that no worker has to

        self._buckets_of = buckets_of

    def step(self, schema: ColumnSchema, **settings: Any) -> Step:
        self.require(schema, ("int", "uint", "string", "binary"), "integers, strings and binary")
        count, first = settings["buckets"], settings["first"]
        if first + count >= 2**63:
            raise SchemaError(f"The ids of {schema.name!r} would not fit int64", "Use fewer.")
        new = succeeding(schema, "int64", 0, first + count - 1).with_tags(Tags.CATEGORICAL)
        return elementwise(schema, new, lambda values: self._buckets_of(values.array, count, first))


class OneHot(Operator):
    """A last axis of `size`, with 1 at each id. By default `size` comes from the column's domain.

    >>> OneHot("label", 3)({"label": [2, 0]})["label"].to_pylist()
    [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]
    """

    def __init__(
        self,
        columns: Names,
        size: Sizes | None = None,
        *,
        dtype: Any = "float32",
        into: str | None = None,
    ) -> None:
        if DType(dtype).kind not in NUMBER_KINDS:
            raise ConversionError(f"{DType(dtype)} cannot hold 0 and 1", "Give a numeric dtype.")
        size = each(size, lambda x: None if x is None else whole_number("size", x))
        super().__init__(columns, into, size=size, dtype=DType(dtype).name)

    def step(self, schema: ColumnSchema, **settings: Any) -> Step:
        self.require(schema, ("bool", "int", "uint"), "integer ids")
        size, dtype = settings["size"] or _classes(schema), DType(settings["dtype"])
        identity = Weights(np.eye(size, dtype=dtype.storage)) if size <= _MOST_COPIED else None

        def compute(values: Values) -> Any:
            ids = values.blanked().astype(np.int64, copy=False)
            if (wrong := values.outside(ids, size)) is not None:
                reason = f"but ids run from 0 to {size - 1}"
                raise values.refusal(wrong, reason, "Give a greater size, or encode it first.")
            if identity is not None:
                return identity.take(ids)
            out = empty((len(ids), size), dtype.storage)
            out.view(np.uint8).fill(0)
            out.reshape(-1)[np.arange(0, out.size, size) + ids] = 1
            return out

        new = succeeding(schema, dtype, 0, 1).with_shape((*schema.shape.dims, size))
        # Whoever picks categorical columns wants ids to look up, which these no longer are.
        new = new.evolve(tags=TagSet(new.tags - {Tags.CATEGORICAL, Tags.ID}))
        return elementwise(schema, new, compute)


def _classes(schema: ColumnSchema) -> int:
    if schema.dtype.kind == "bool":
        return 2
    if schema.int_domain is None or schema.int_domain.max is None or schema.int_domain.max < 0:
        raise SchemaError(f"{schema.name!r} has no domain to take the size from", "Give size=.")
    return int(schema.int_domain.max) + 1


def searchable(given: Any) -> Vocabulary:
    """A vocabulary, or distinct values as one, that workers can search by its hash table."""
    if current_thread() is main_thread():  # a worker uses the kernels, but never imports them
        import merlin_arrow.backends.scatter  # noqa: F401
    return given if isinstance(given, Vocabulary) else Vocabulary(given)


def encoded_schema(vocabulary: Vocabulary, schema: ColumnSchema) -> ColumnSchema:
    """That of the ids of such values. Raises if the vocabulary holds another kind."""
    return vocabulary.encode(column(pa.array([], schema.dtype.arrow), name=schema.name)).schema
