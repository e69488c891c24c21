"""An input whose loaders keep its rows on a device."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np

from merlin_arrow.io import Piece
from merlin_arrow.io.reader import Request
from merlin_arrow.pipeline.inputs.base import ComputedInput, Input, Reading
from merlin_arrow.schema import ColumnSchema, Schema
from merlin_arrow.table import Column, Table
from merlin_arrow.table.layout import Layout

T = TypeVar("T")


class ResidentInput(Input):
    """`host`, which is cached, and what the latest loader made of it on `device`."""

    def __init__(self, host: Input, device: Any) -> None:
        self.host, self.device = host, device
        self.schema, self.sizes = host.schema, host.sizes
        self.functions, self.is_borrowed = host.functions, host.is_borrowed
        self._kept: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ResidentInput, (self.host, self.device)

    def kept(self, form: Hashable, make: Callable[[], T]) -> T:
        """The result of `make`, until another `form` is asked for."""
        if form not in self._kept:
            self._kept.clear()  # first, so that both never take up the device at once
            self._kept[form] = make()
        made: T = self._kept[form]
        return made

    def reading(self, request: Request) -> Reading:
        return self.host.reading(request)

    def weights(self, names: Collection[str]) -> dict[str, float]:
        return self.host.weights(names)

    @property
    def row_bytes(self) -> float:
        return self.host.row_bytes

    def locate(self, group: int, row: int) -> str:
        return self.host.locate(group, row)

    def first_nulls(self, names: Collection[str]) -> tuple[str, int, str] | None:
        return self.host.first_nulls(names)

    def describe(self) -> list[str]:
        return [*self.host.describe(), f"cache on {self.device}"]

    def identity(self, is_strict: bool) -> object:
        return self.host.identity(is_strict)


class RowNumbers(ComputedInput):
    """0, 1, 2, ... in the groups of another input, so that a plan puts them in that one's order."""

    schema = Schema([ColumnSchema.plain("row", "int64", ())])

    def __init__(self, like: Input) -> None:
        self.sizes, self._starts = like.sizes, list(accumulate(like.sizes, initial=0))

    def rows(self, piece: Piece, schema: Schema) -> Table:
        first = self._starts[piece.group]
        numbers = np.arange(first + piece.start, first + piece.stop, dtype=np.int64)
        return Table([Column(self.schema.first, Layout(numbers))], self.schema)

    def describe(self) -> list[str]:
        return ["row numbers"]

    def identity(self, is_strict: bool) -> object:
        return self.sizes
