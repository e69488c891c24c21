"""The last work on a block before it is cut into batches: fills, masks, stacks and narrowing."""

from __future__ import annotations

from typing import Any

import numpy as np

from merlin_arrow.backends import Backend
from merlin_arrow.pipeline.engine import load_kernels
from merlin_arrow.schema import Schema
from merlin_arrow.table import Column, Table
from merlin_arrow.table.tensors import TensorPlan
from merlin_arrow.table.transfer import cast_values


class Finisher:
    """Turns a numpy table into one column for each of the plan's outputs, fit for `backend`.

    Make it on the caller's thread, to which JAX's setting for 64-bit types may be local.
    """

    def __init__(self, tensors: TensorPlan, backend: Backend) -> None:
        self._tensors, self._remedy = tensors, backend.narrowing_remedy
        columns = [output.schema for output in tensors.outputs]
        self._schema = Schema(c.evolve(parents=()) if c.parents else c for c in columns)
        self.dtypes: tuple[np.dtype[Any] | None, ...] = tuple(
            None if c.dtype.is_opaque else backend.narrowed(c.dtype.storage)
            for c in (columns if backend.narrows else ())
        )
        """Of the values of each output, if the backend narrows any."""
        stacks = any(output.is_stack for output in tensors.outputs)
        self.copies = stacks or backend.narrows
        if stacks:
            load_kernels()

    def __call__(self, table: Table) -> Table:
        columns = self._tensors.apply(dict(table.items()))
        narrowed = map(self._narrowed, columns, self.dtypes) if self.dtypes else columns
        return Table(narrowed, self._schema)

    def _narrowed(self, column: Column, dtype: np.dtype[Any] | None) -> Column:
        if dtype is None:
            return column
        name = column.schema.name
        return Column(column.schema, cast_values(column.layout, dtype, name, self._remedy))
