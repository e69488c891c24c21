"""What `Schema.validate` and `Schema.diff` find."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from merlin_arrow.schema.column import ColumnSchema
from merlin_arrow.schema.formats import native

if TYPE_CHECKING:
    from merlin_arrow.schema.schema import Schema

Kind = Literal["missing", "dtype", "shape", "domain"]


@dataclass(frozen=True)
class Violation:
    """One rule of a schema that a column breaks, in any number of rows. It prints as one line."""

    column: str
    kind: Kind
    """One of "missing", "dtype", "shape" and "domain"."""
    finding: str
    """What is wrong, in the first row that breaks the rule."""
    row: int | None = None
    """That row's number among all the rows given. None if the column is wrong as a whole."""
    count: int | None = None
    """The number of rows that break the rule, where it is known."""
    place: str | None = None
    """The file and its row where they are known, else the row."""

    def __str__(self) -> str:
        others = (self.count or 1) - 1
        more = f", and {others:,} more row{'s' * (others > 1)}" if others else ""
        return f"{self.finding} ({self.place}){more}" if self.place else self.finding


class Change(NamedTuple):
    """One change from a schema to another. Values are as a schema file has them."""

    column: str | None
    """None for the order of the columns."""
    what: str
    """One of "removed", "added", "dtype", "dims", "tags", "properties.KEY" and "order"."""
    old: Any
    new: Any

    def __str__(self) -> str:
        if self.what in ("added", "removed"):
            return f"{self.column!r} was {self.what}"
        owner = "the columns" if self.column is None else repr(self.column)
        return f"The {self.what} of {owner} changed from {self.old!r} to {self.new!r}"


def differences(old: Schema, new: Schema) -> Iterator[Change]:
    yield from (Change(c.name, "removed", c.dtype.name, None) for c in old - new)
    yield from (Change(c.name, "added", None, c.dtype.name) for c in new - old)
    first, second = ([c.name for c in a if b.get(c.name)] for a, b in ((old, new), (new, old)))
    for name in first:
        if old[name] == new[name]:
            continue
        a, b = _facts(old[name]), _facts(new[name])
        for key in a | b:
            if (key in a, a.get(key)) != (key in b, b.get(key)):
                yield Change(name, key, a.get(key), b.get(key))
    if first != second:
        yield Change(None, "order", first, second)


def _facts(column: ColumnSchema) -> dict[str, Any]:
    """What equality compares, in the stored form, where NaN equals NaN."""
    entry = native.describe(column)
    properties = {f"properties.{key}": native.encoded(x) for key, x in column.properties.items()}
    return {key: entry.get(key, []) for key in ("dtype", "dims", "tags")} | properties
