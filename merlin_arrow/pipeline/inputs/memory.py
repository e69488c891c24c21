"""Rows that are in memory already, or that a generator or pyarrow supplies."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from merlin_arrow.backends import HostArray
from merlin_arrow.io import Piece
from merlin_arrow.pipeline.inputs.base import ComputedInput
from merlin_arrow.schema import Schema
from merlin_arrow.schema.markup import counted
from merlin_arrow.table import Column, Table, table

# Small enough that a default window mixes many, so that a large sorted table shuffles well.
GROUP_BYTES = 16 << 20
_SAMPLED_ROWS = 256


def read_only(given: Table) -> Table:
    def view(array: HostArray) -> HostArray:
        array = array.view()
        array.flags.writeable = False
        return array

    return Table([Column(c.schema, c.layout.map(view)) for c in given.columns], given.schema)


def _nbytes(column: Column) -> int:
    opaque = column.values.nbytes if column.layout.is_opaque else 0
    return int(opaque + column.layout.array_bytes())


class MemoryInput(ComputedInput):
    is_borrowed = True

    def __init__(self, groups: Sequence[Table], schema: Schema) -> None:
        self._groups, self.schema = [group for group in groups if len(group)], schema
        self.sizes = list(map(len, self._groups))

    @classmethod
    def of(cls, given: Table) -> MemoryInput:
        host = given.to("numpy")
        row_bytes = sum(map(_nbytes, host.columns)) / max(len(host), 1)
        rows = max(1, int(GROUP_BYTES / max(row_bytes, 1)))
        return cls([host.slice(start, rows) for start in range(0, len(host), rows)], host.schema)

    def rows(self, piece: Piece, schema: Schema) -> Table:
        group = self._groups[piece.group]
        chosen = Table([group[name] for name in schema.column_names], schema)
        is_whole = piece.stop - piece.start == self.sizes[piece.group]
        return read_only(chosen if is_whole else chosen[piece.start : piece.stop])

    @cached_property
    def _weights(self) -> dict[str, float]:
        rows = max(sum(self.sizes), 1)
        names = self.schema.column_names
        return {name: sum(_nbytes(group[name]) for group in self._groups) / rows for name in names}

    def weights(self, names: Collection[str]) -> dict[str, float]:
        return {name: self._weights[name] for name in names}

    def describe(self) -> list[str]:
        return [f"read memory: {counted(sum(self.sizes), 'row')}"]

    def identity(self, is_strict: bool) -> object:
        hashed = hashlib.sha256()
        for group in self._groups:
            for column in (
                group if is_strict else group[:: -(-len(group) // _SAMPLED_ROWS)]
            ).columns:
                for array in column.layout.arrays():
                    hashed.update(np.ascontiguousarray(array).view(np.uint8).data)
                if column.layout.is_opaque:
                    hashed.update(pa.record_batch([column.values], ["x"]).serialize())
        return hashed.hexdigest(), self.sizes


class ArrowInput(ComputedInput):
    """A `pyarrow.dataset.Dataset`, by fragment, or by row group where it has them."""

    is_borrowed = True

    def __init__(self, dataset: Any) -> None:
        self._arrow, self.schema = dataset.schema, Schema.from_arrow(dataset.schema)
        fragments = [
            part
            for whole in dataset.get_fragments()
            for part in getattr(whole, "split_by_row_group", lambda whole=whole: [whole])()
        ]
        counts = [(fragment, _count(fragment)) for fragment in fragments]
        self._fragments = [fragment for fragment, rows in counts if rows]
        self.sizes = [rows for _, rows in counts if rows]

    def rows(self, piece: Piece, schema: Schema) -> Table:
        roots = list(dict.fromkeys(column.root for column in schema))
        read = self._fragments[piece.group].to_table(self._arrow, roots, use_threads=False)
        return read_only(table(read.slice(piece.start, piece.stop - piece.start)))

    def describe(self) -> list[str]:
        return [f"read a pyarrow dataset: {counted(len(self.sizes), 'fragment')}"]

    def identity(self, is_strict: bool) -> object:
        def mark(fragment: Any) -> object:
            if not hasattr(fragment, "path"):
                return MemoryInput.of(table(fragment.to_table())).identity(is_strict)
            info = fragment.filesystem.get_file_info(fragment.path)
            return (
                (info.path, info.size, info.mtime_ns) if is_strict else (info.base_name, info.size)
            )

        return list(map(mark, self._fragments)), self.sizes


def _count(fragment: Any) -> int:
    # count_rows would count the whole file of a row group.
    groups = getattr(fragment, "row_groups", None)
    return int(fragment.count_rows() if groups is None else sum(x.num_rows for x in groups))


class Held(NamedTuple):
    """A piece that brings its rows with it."""

    group: int
    start: int
    stop: int
    table: Table


class StreamInput(ComputedInput):
    """Tables of which the number is not known. `tables` gives those of an epoch."""

    sizes = ()

    def __init__(
        self, tables: Callable[[int], Iterable[Table]], schema: Schema, lines: list[str]
    ) -> None:
        self.tables, self.schema, self._lines = tables, schema, lines

    def pieces(self, epoch: int, rows: int, is_exact: bool) -> Iterator[tuple[Piece, ...]]:
        """At least `rows` rows at a time, or just so many if `is_exact`, until the last."""
        held: list[Any] = []
        missing = rows
        for given in self.tables(epoch):
            while len(given):
                part = given[:missing] if is_exact else given
                held.append(Held(0, 0, len(part), part))
                given, missing = given[len(part) :], missing - len(part)
                if missing <= 0:
                    yield tuple(held)
                    held, missing = [], rows
        if held:
            yield tuple(held)

    def rows(self, piece: Any, schema: Schema) -> Table:
        held: Table = piece.table[piece.start : piece.stop]
        return held

    def describe(self) -> list[str]:
        return self._lines

    def identity(self, is_strict: bool) -> object:
        return None

    def locate(self, group: int, row: int) -> str:
        return f"row {row} of a generated table"
