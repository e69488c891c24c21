"""Rows in groups, of which any piece can be read."""

from __future__ import annotations

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from merlin_arrow.io import Piece
from merlin_arrow.io.decoder import Chunk
from merlin_arrow.io.reader import Job, Request
from merlin_arrow.schema import ColumnSchema, Schema
from merlin_arrow.table import Table

_TYPICAL_LENGTH = 32


class Bundle(Protocol):
    """Columns that are read together."""

    @property
    def names(self) -> list[str]: ...
    @property
    def row_bytes(self) -> float: ...


class Reading(NamedTuple):
    """One pass over some columns of an input."""

    bundles: Sequence[Bundle]
    jobs: Callable[[int, Sequence[Piece]], Iterator[Job]]
    """For a bundle and some pieces: the jobs whose chunks, in order, are their rows."""
    close: Callable[[], None] = lambda: None
    bytes_ahead: int = 0
    """How much to start beyond the current window, if windows are small and prefetch is on."""
    check: Callable[[], None] = lambda: None
    """Raises if the chunks that were given can no longer be used."""


class _Whole(NamedTuple):
    names: list[str]
    row_bytes: float


class Input(ABC):
    schema: Schema
    """Of the rows as they are read."""
    sizes: Sequence[int]
    """The rows in each group. None is empty."""
    functions: Sequence[object] = ()
    """The caller's, which had a hand in making the rows."""
    is_borrowed = False
    """Whether rows are read-only views of memory that outlives the pass."""

    @abstractmethod
    def reading(self, request: Request) -> Reading: ...

    @abstractmethod
    def describe(self) -> list[str]:
        """Lines for `explain`."""

    @abstractmethod
    def identity(self, is_strict: bool) -> object:
        """What tells this data from other data. Unless `is_strict`, a copy is the same data."""

    def weights(self, names: Collection[str]) -> dict[str, float]:
        """About how many bytes a row of each column takes."""
        return {name: typical_bytes(self.schema[name]) for name in names}

    @property
    def row_bytes(self) -> float:
        """Over all columns. The default window, and so the order, depends on it."""
        return sum(self.weights(self.schema.column_names).values())

    def locate(self, group: int, row: int) -> str:
        return f"row {sum(self.sizes[:group]) + row}"

    def first_nulls(self, names: Collection[str]) -> tuple[str, int, str] | None:
        return None


class ComputedInput(Input):
    """One whose pieces are made as tables."""

    @abstractmethod
    def rows(self, piece: Piece, schema: Schema) -> Table:
        """At least the columns `schema`, in numpy. Called on a worker thread."""

    def reading(self, request: Request) -> Reading:
        schema, names = request.schema, request.schema.column_names

        def read(piece: Piece) -> list[Chunk]:
            table = self.rows(piece, schema)
            return [{name: table[name].layout for name in names}]

        def jobs(_: int, pieces: Sequence[Piece]) -> Iterator[Job]:
            return (Job(partial(read, piece)) for piece in pieces)

        return Reading([_Whole(names, max(sum(self.weights(names).values()), 1))], jobs)


def typical_bytes(column: ColumnSchema) -> float:
    """A guess at the size of a row, from the schema alone."""
    lengths = (
        max(dim.min, _TYPICAL_LENGTH) if dim.max is None else (dim.min + dim.max) / 2
        for dim in column.shape.dims[1:]
    )
    width = _TYPICAL_LENGTH if column.dtype.is_opaque else max(column.dtype.arrow.bit_width / 8, 1)
    return float(math.prod(lengths) * width + 8 * column.is_ragged)


def digest(*parts: object) -> str:
    hashed = hashlib.blake2b(digest_size=12)
    for part in parts:
        hashed.update(part if isinstance(part, bytes) else repr(part).encode())
    return hashed.hexdigest()


def form(schema: Schema) -> list[object]:
    return [(c.name, c.dtype.name, c.shape.as_tuple) for c in schema]
