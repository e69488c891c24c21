"""The rows of a Ray dataset. Nothing here imports Ray before the caller has."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

import pyarrow as pa

from merlin_arrow.errors import ConversionError, SchemaError
from merlin_arrow.io import Piece
from merlin_arrow.pipeline.inputs.base import ComputedInput, Input
from merlin_arrow.pipeline.inputs.memory import StreamInput
from merlin_arrow.pipeline.steps import inferred, owned
from merlin_arrow.schema import Schema
from merlin_arrow.schema.markup import counted
from merlin_arrow.table import Table, table

_NAME = "The Ray dataset"


def is_ray_data(data: Any) -> bool:
    module = sys.modules.get("ray.data")
    return module is not None and isinstance(data, module.Dataset | module.DataIterator)


def input_of(data: Any, declared: Any) -> Input:
    from ray.data import Dataset
    from ray.data.dataset import MaterializedDataset

    if isinstance(data, MaterializedDataset):
        return RayBlocks(data, _form(data, declared))
    data = in_order(data) if isinstance(data, Dataset) else data
    return RayStream(data, _form(data, declared))


def in_order(data: Any) -> Any:
    """A copy that gives its blocks in their order, which Ray does not by default."""
    copy = type(data).copy(data, _deep_copy=True)
    copy.context.execution_options.preserve_order = True
    return copy


class Form(NamedTuple):
    """Turns Ray's blocks into tables of one schema, outside its read-only object store."""

    schema: Schema
    typed: frozenset[str]

    def __call__(self, block: pa.Table, wanted: Schema | None = None) -> Table:
        if wanted is not None:
            roots = {name for column in wanted for name in (column.root, column.name)}
            block = block.select([name for name in block.column_names if name in roots])
        found = table(_plain(block))
        found = found if wanted is None else found.select(wanted.column_names)
        return owned(found, wanted or self.schema, self.typed, _NAME)


def _form(data: Any, declared: Any) -> Form:
    arrow = getattr(data.schema(), "base_schema", None)
    if isinstance(arrow, pa.Schema):
        first = arrow.empty_table()
    else:  # pandas blocks, whose objects show their types only as Arrow
        with closing(_blocks(data)) as blocks:
            first = next(blocks, None)
    if first is None or not first.num_columns:
        raise SchemaError(f"{_NAME} has no rows, so its columns are unknown")
    return Form(*inferred(_plain(first), Schema(), declared, _NAME))


def _blocks(data: Any) -> Any:
    return (x for x in data.iter_batches(batch_size=None, batch_format="pyarrow") if len(x))


def _plain(block: pa.Table) -> pa.Table:
    """With Arrow's own types in place of Ray's."""
    for number, field in enumerate(block.schema):
        name = getattr(field.type, "extension_name", "")
        if not name.startswith("ray.data."):
            continue
        if "tensor" not in name:
            raise ConversionError(
                f"{field.name!r} holds pickled Python objects", "Drop or convert it in Ray first."
            )
        kind, stored = field.type, block.column(number).combine_chunks().storage
        if "variable" not in name:
            flat = stored.cast(pa.list_(kind.value_type, math.prod(kind.shape)))
            stored = pa.fixed_shape_tensor(kind.value_type, kind.shape).wrap_array(flat)
        elif kind.ndim == 1:
            stored = stored.flatten()[0]
        block = block.set_column(number, field.with_type(stored.type), stored)
    return block


class RayStream(StreamInput):
    """A lazy dataset, or an iterator of one, which Ray runs anew in each epoch."""

    def __init__(self, data: Any, form: Form) -> None:
        self.data, self.form = data, form
        super().__init__(self._tables, form.schema, ["read a Ray dataset"])

    def _tables(self, epoch: int) -> Iterator[Table]:
        return (self.form(block) for block in _blocks(self.data))


class RayBlocks(ComputedInput):
    """A materialized dataset, whose blocks have known sizes and can be fetched in any order."""

    def __init__(self, data: Any, form: Form) -> None:
        blocks = [
            (reference, facts.num_rows)
            for bundle in in_order(data).iter_internal_ref_bundles()
            for reference, facts in zip(bundle.block_refs, bundle.metadata, strict=True)
            if facts.num_rows
        ]
        self._references, self.sizes = [x for x, _ in blocks], [rows for _, rows in blocks]
        self._form, self.schema = form, form.schema

    def rows(self, piece: Piece, schema: Schema) -> Table:
        import ray
        from ray.data.block import BlockAccessor

        block = BlockAccessor.for_block(ray.get(self._references[piece.group])).to_arrow()
        stored = self.schema.select_by_name(schema.column_names)
        return self._form(block.slice(piece.start, piece.stop - piece.start), stored)

    def describe(self) -> list[str]:
        return [f"read a Ray dataset: {counted(len(self.sizes), 'block')}"]

    def identity(self, is_strict: bool) -> object:
        return [reference.hex() for reference in self._references]
