"""Looking up pretrained vectors by id."""

from __future__ import annotations

from typing import Any

import numpy as np

from merlin_arrow.backends import HostArray
from merlin_arrow.backends.casting import checked_cast
from merlin_arrow.errors import ConversionError, SchemaError, whole_number
from merlin_arrow.ops.base import Operator, Step, succeeding
from merlin_arrow.ops.categories import encoded_schema, searchable
from merlin_arrow.ops.values import elementwise
from merlin_arrow.ops.weights import Weights
from merlin_arrow.pipeline import Vocabulary
from merlin_arrow.schema import ColumnSchema, Tags
from merlin_arrow.schema.schema import Names
from merlin_arrow.table.innermost import Values

_REMEDY = "Pass default= a vector or default_row= a row for such ids."


class Embedding(Operator):
    """Adds each id's row of `weights`, an array or the path of a .npy, as `NAME_embedding`.

    An id is a row's number, unless `ids` lists the id of each row or is a `Vocabulary`. One that
    has no row raises `ConversionError`, unless `default` (a number or a vector) or `default_row`
    is given. A null id gives a null vector, and padding gives zeros.

    >>> lookup = Embedding("seen", np.array([[0.0, 0.5], [1.0, 1.5]]), ids=["a", "b"])
    >>> lookup({"seen": [["b", "a"], []]})["seen_embedding"].to_pylist()
    [[[1.0, 1.5], [0.0, 0.5]], []]
    """

    def __init__(
        self,
        columns: Names,
        weights: Any,
        *,
        ids: Any = None,
        default: Any = None,
        default_row: int | None = None,
        into: str | None = "{}_embedding",
    ) -> None:
        self._weights = weights if isinstance(weights, Weights) else Weights(weights)
        table = self._weights.array
        self._vocabulary = None if ids is None else searchable(ids)
        if self._vocabulary is not None:
            fitting = {len(self._vocabulary), getattr(ids, "cardinality", len(self._vocabulary))}
            if len(table) not in fitting:
                raise SchemaError(
                    f"The weights have {len(table):,} rows, but the ids need "
                    + " or ".join(f"{size:,}" for size in sorted(fitting)),
                    "Give one row for each id.",
                )
        if default is not None and default_row is not None:
            raise ValueError("Give default or default_row, not both")
        self._default = None if default is None else _vector(default, table)
        if default_row is not None:
            if (default_row := whole_number("default_row", default_row, 0)) >= len(table):
                raise ValueError(f"default_row must be below {len(table)}, not {default_row}")
            self._default = table[default_row]
        super().__init__(
            columns,
            into,
            weights=self._weights,
            ids=self._vocabulary,
            default=None if default is None else np.array(default),
            default_row=default_row,
        )

    def step(self, schema: ColumnSchema, **settings: Any) -> Step:
        table, vocabulary = self._weights.array, self._vocabulary
        if vocabulary is None:
            self.require(schema, ("int", "uint"), "row numbers, unless it is given ids=")
        else:
            encoded_schema(vocabulary, schema)

        def compute(values: Values) -> HostArray:
            if vocabulary is None:
                rows = values.array.astype(np.int64, copy=False)
                reason = f"but the weights have the rows 0 to {len(table) - 1}"
            else:
                rows = self._rows_of(vocabulary, values)
                reason = "which is not among the ids"
            missing = values.outside(rows, len(table))
            if missing is not None and self._default is None:
                raise values.refusal(missing, reason, _REMEDY)
            vectors = self._weights.take(rows)
            if missing is not None:
                vectors[missing] = self._default
            return vectors

        new = succeeding(schema, table.dtype).with_shape((*schema.shape.dims, *table.shape[1:]))
        return elementwise(schema, new.with_tags(Tags.EMBEDDING), compute)

    def _rows_of(self, vocabulary: Vocabulary, values: Values) -> HostArray:
        """The row for each value, which is negative for one that is unknown."""
        ids = vocabulary.ids_of(values)
        if len(self._weights.array) == len(vocabulary):
            return np.subtract(ids, vocabulary.ids.first, out=ids)
        return np.where(ids < vocabulary.ids.first, -1, ids)


def _vector(default: Any, table: HostArray) -> HostArray:
    given = np.asarray(default)
    if given.dtype.kind in "biuf" and given.shape in ((), table.shape[1:]):
        vector, lost = checked_cast(given.reshape(given.shape or (1,)), table.dtype)
        if lost is None:
            return vector
    raise ConversionError(
        f"The default {default!r:.60} is no row of {table.dtype}{list(table.shape[1:])}",
        "Give one number, or a vector like the others.",
    )
