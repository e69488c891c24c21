"""What is done to rows after they are read. Steps run on worker threads."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from merlin_arrow.errors import SchemaError
from merlin_arrow.pipeline.returned import Name, owned
from merlin_arrow.schema import ColumnSchema, Schema
from merlin_arrow.table import Table, table
from merlin_arrow.table.conditions import evaluated
from merlin_arrow.table.empty import empty_table

Key = tuple[int, ...]
"""The seed, the epoch, the position of the first row, and the number of the step."""


class Step(ABC):
    keeps_rows: ClassVar[bool] = True
    needs_one_batch: ClassVar[bool] = False
    """Whether, after `batch`, it may not be given several batches as one table."""
    shows_table: ClassVar[bool] = False
    """Whether the caller's code gets the table's own arrays."""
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

    needs_one_batch = shows_table = True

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
