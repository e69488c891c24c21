"""What the pipeline needs to know of a set of files, whatever their format."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import pyarrow as pa

from merlin_arrow.io.files import Found
from merlin_arrow.io.remote_path import Location
from merlin_arrow.schema import Schema

_SAMPLED_GROUPS = 8


class RowGroup(NamedTuple):
    """Rows that are stored together: a parquet row group, or a record batch."""

    file: Any
    number: int
    first_row: int
    rows: int


def row_groups(file: Any, sizes: Sequence[int]) -> list[RowGroup]:
    """Those of `file` that have rows."""
    spans = enumerate(zip(accumulate(sizes, initial=0), sizes, strict=False))
    return [RowGroup(file, number, first, rows) for number, (first, rows) in spans if rows]


def by_file(groups: Sequence[RowGroup]) -> list[list[RowGroup]]:
    """The runs of `groups` that are in one file."""
    return [list(run) for _, run in groupby(groups, lambda group: group.file)]


class Source(ABC):
    found: Found[Location]
    groups: Sequence[RowGroup]
    """Those that have rows."""
    fields: dict[str, pa.Field]
    """The type that each selected top-level column has across all files."""
    schema: Schema
    """The selected leaves, as the files' types alone describe them."""
    partitions: Collection[str] = ()
    is_mapped = False
    """Whether rows are views of the files."""

    @property
    @abstractmethod
    def row_bytes(self) -> dict[str, float]:
        """Estimated decoded bytes a row for every leaf, selected or not.

        The default window, and so the row order, depends on this: it must stay a function of
        the files alone.
        """

    @abstractmethod
    def headers(self) -> Iterator[tuple[Location, pa.Schema]]:
        """Each file's Arrow schema, with metadata. Files that are alike share one object."""

    def sampled_groups(self) -> Sequence[RowGroup]:
        return self.groups[:: max(1, -(-len(self.groups) // _SAMPLED_GROUPS))]

    def weights(self, names: Collection[str]) -> dict[str, float]:
        """`row_bytes` of `names`, with a guess for any that the sampled files lack."""
        return {name: self.row_bytes.get(name, 8) for name in names}

    def first_nulls(self, names: Collection[str]) -> tuple[str, int, str] | None:
        """(column, count, place) of nulls in `names` that are known without reading any rows."""
        return None
