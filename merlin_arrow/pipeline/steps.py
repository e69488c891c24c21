"""What is done to rows after they are read. Steps run on worker threads."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from merlin_arrow.backends import HostArray
from merlin_arrow.backends.memory import aligned_copy
from merlin_arrow.errors import SchemaError
from merlin_arrow.pipeline.inputs.synthetic import empty_table
from merlin_arrow.schema import ColumnSchema, Schema
from merlin_arrow.table import Column, Table, table
from merlin_arrow.table.conditions import evaluated, is_expression

Key = tuple[int, ...]
"""The seed, the epoch, the position of the first row, and the number of the step."""


class Step(ABC):
    keeps_rows: ClassVar[bool] = True
    needs_one_batch: ClassVar[bool] = False
    """Whether, after `batch`, it may not be given several batches as one table."""
    is_random = False

    @abstractmethod
    def __call__(self, given: Table, key: Key) -> Table: ...

    @abstractmethod
    def needs(self, names: set[str]) -> set[str] | None:
        """The columns that it takes to give `names`; None for all."""

    def all_given(self) -> set[str] | None:
        """The columns that it takes to give all that it can; None for all."""
        return None

    def changes(self, name: str) -> bool:
        return True


@dataclass(frozen=True)
class Select(Step):
    names: list[str]

    def __call__(self, given: Table, key: Key) -> Table:
        return given.select([name for name in self.names if name in given.schema])

    def needs(self, names: set[str]) -> set[str]:
        return names

    def all_given(self) -> set[str]:
        return set(self.names)

    def changes(self, name: str) -> bool:
        return False

    def __str__(self) -> str:
        return f"select {self.names}"


@dataclass(frozen=True)
class Rename(Step):
    schemas: Mapping[str, ColumnSchema]
    """For each column that changes, by its old name."""

    def __call__(self, given: Table, key: Key) -> Table:
        return Table.unchecked(
            [c.described(self.schemas.get(name, c.schema)) for name, c in given.items()]
        )

    def needs(self, names: set[str]) -> set[str]:
        olds = {new.name: old for old, new in self.schemas.items()}
        return {olds.get(name, name) for name in names}

    def changes(self, name: str) -> bool:
        return any(name in (old, new.name) for old, new in self.schemas.items())

    def __str__(self) -> str:
        return f"rename { {old: new.name for old, new in self.schemas.items()} }"


@dataclass(frozen=True)
class Verb(Step):
    """A method of `Table` that takes a dict by column."""

    verb: str
    by_column: Mapping[str, Any]
    options: Mapping[str, Any] = field(default_factory=dict)

    def __call__(self, given: Table, key: Key) -> Table:
        def present(values: Mapping[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in values.items() if name in given}

        options = {k: present(x) if isinstance(x, Mapping) else x for k, x in self.options.items()}
        result: Table = getattr(given, self.verb)(present(self.by_column), **options)
        return result

    def needs(self, names: set[str]) -> set[str]:
        return names | {name for name in self.by_column if f"{name}__mask" in names}

    def changes(self, name: str) -> bool:
        return name in self.by_column

    def __str__(self) -> str:
        return f"{self.verb} {self.by_column} {self.options or ''}".rstrip()


@dataclass(frozen=True)
class Call(Step):
    """A step that runs the caller's function."""

    function: Callable[..., Any]

    needs_one_batch = True

    @cached_property
    def is_random(self) -> bool:  # type: ignore[override]
        try:
            return "rng" in inspect.signature(self.function).parameters
        except (TypeError, ValueError):  # compiled code need not have a signature
            return False

    @cached_property
    def name(self) -> Name:
        return Name(self.function)

    def call(self, given: Table, key: Key) -> Any:
        if not self.is_random:
            return self.function(given)
        return self.function(given, rng=np.random.default_rng([x % 2**64 for x in key]))

    def needs(self, names: set[str]) -> None:
        return None

    def __str__(self) -> str:
        verb = {"FlatMap": "flat_map"}.get(type(self).__name__, type(self).__name__.lower())
        return f"{verb} {self.name}"


class Filter(Call):
    keeps_rows = False

    def __call__(self, given: Table, key: Key) -> Table:
        return given.filter(self.call(given, key)) if len(given) else given


@dataclass(frozen=True)
class Map(Call):
    schema: Schema
    declared: frozenset[str]
    """The columns whose dtype the caller gave, which are cast to it."""

    def __call__(self, given: Table, key: Key) -> Table:
        if not len(given):  # which an earlier filter can leave, and few functions expect
            return empty_table(self.schema)
        result = table(self.call(given, key))
        if self.keeps_rows and len(result) != len(given):
            raise SchemaError(
                f"{self.name} was given {len(given):,} rows and returned {len(result):,}",
                "Use filter or flat_map to change the number of rows.",
            )
        is_fresh = getattr(self.function, "keeps_no_results", False)
        return owned(result, self.schema, self.declared, self.name, given, is_fresh)


class FlatMap(Map):
    keeps_rows = False


def kept_by(expression: Any, given: Table) -> Any:
    return evaluated(given, expression)


@dataclass(frozen=True)
class Name:
    """`name_of` a function, put off until it is shown: an operator's digests all its weights."""

    function: Any

    def __str__(self) -> str:
        return name_of(self.function)


def name_of(function: Any) -> str:
    """The same in every process."""
    if isinstance(function, partial):
        given = [
            *map(name_of, function.args),
            *(f"{k}={name_of(x)}" for k, x in function.keywords.items()),
        ]
        return f"{name_of(function.func)}({', '.join(given)})"
    if is_expression(function):
        return str(function)
    if isinstance(function, set | frozenset):
        return repr(sorted(map(name_of, function)))
    if hasattr(function, "__qualname__"):
        return str(function.__qualname__)
    text = repr(function)
    return type(function).__qualname__ if " at 0x" in text else text


def inferred(
    sample: Any, before: Schema, declared: Any, maker: str | Name
) -> tuple[Schema, frozenset[str]]:
    """The schema of what `maker` returns, and the columns that `declared` gives a dtype."""
    declared = Schema.of(declared or ())
    columns = []
    for column in table(table(sample).to("numpy", detach=True), declared).schema:
        old = before.get(column.name)
        if column.dtype.kind == "null" and not (old and old.dtype.kind == "null"):
            raise SchemaError(
                f"{maker} returned no values for {column.name!r} at first, so its dtype is unknown",
                "Give it with schema=.",
            )
        is_bare = not column.tags and not isinstance(sample, Table)  # a Table says what it means
        columns.append(column.evolve(tags=old.tags) if old and is_bare else column)
    typed = frozenset(column.name for column in declared if column.dtype.kind != "unknown")
    return before.having(columns), typed


def owned(
    result: Table,
    schema: Schema,
    declared: frozenset[str],
    maker: str | Name,
    given: Table | None = None,
    is_fresh: bool = False,
) -> Table:
    """`result` under `schema`, in memory that its maker cannot reuse.

    If `is_fresh`, the maker keeps none of it, and only views of `given` need a copy.
    """
    if odd := sorted(result.keys() ^ set(schema.column_names)):
        raise SchemaError(
            f"{maker} returns {odd} only some of the time", "Always return the same columns."
        )
    passed_on = {} if given is None else {id(c.layout): c.layout for c in given.columns}
    taken = {_owner(x) for layout in passed_on.values() for x in layout.arrays() if is_fresh}

    def own(array: HostArray) -> HostArray:
        is_own = is_fresh and array.flags.carray and _owner(array) not in taken
        return array if is_own else aligned_copy(array)

    columns = []
    for wanted in schema:
        column = result[wanted.name]
        found = column.schema.dtype
        if (
            found != wanted.dtype
            and found.kind != "null"
            and wanted.name not in declared
            and len(column)
        ):
            raise SchemaError(
                f"{maker} returned {wanted.name!r} as {wanted.dtype} at first, and now as {found}",
                "Return one dtype, or give it with schema=.",
            )
        layout = passed_on.pop(id(column.layout), None)
        if layout is None or (found, column.schema.shape) != (wanted.dtype, wanted.shape):
            layout = (
                _deepened(column.to("numpy", detach=True), wanted).conformed(wanted).layout.map(own)
            )
        columns.append(Column(wanted, layout))
    return Table(columns, schema)


def _owner(array: HostArray) -> int:
    """The same for an array and its views."""
    return id(array.base if isinstance(array.base, np.ndarray) else array)


def _deepened(column: Column, wanted: ColumnSchema) -> Column:
    """Python rows without any values do not show how deep their lists go."""
    if column.schema.dtype.kind != "null" or len(column.schema.shape) >= len(wanted.shape):
        return column
    kind = pa.null()
    for _ in wanted.shape.dims[1:]:
        kind = pa.large_list(kind)
    return table({wanted.name: column.to_arrow().cast(kind)})[wanted.name]
