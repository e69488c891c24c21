"""What all operators share: choosing columns, planning once per schema, pickling and printing."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from merlin_arrow.backends import NUMPY
from merlin_arrow.errors import ConversionError, SchemaError
from merlin_arrow.ops.display import shown
from merlin_arrow.schema import ColumnSchema, Schema
from merlin_arrow.schema.schema import Names
from merlin_arrow.schema.tags import listed
from merlin_arrow.table import Column, Table, table
from merlin_arrow.table.edits import renamed
from merlin_arrow.table.layout import Layout


class Step(NamedTuple):
    """The column that an operator makes of another, and how, from one host layout to the next."""

    schema: ColumnSchema
    run: Callable[[Layout], Layout]


class _Plan(NamedTuple):
    given: Schema
    made: Schema
    steps: dict[str, Step]


class Operator(ABC):
    """Changes each chosen column apart. The output's schema is settled before any row is seen.

    `settings` are the subclass's own arguments by name. They are what is pickled and printed.
    """

    keeps_no_results = True  # which spares `map` a copy of them

    def __init__(self, columns: Names, into: str | None, **settings: Any) -> None:
        self.columns = sorted(columns) if isinstance(columns, set | frozenset) else listed(columns)
        if not self.columns or not all(isinstance(key, str) for key in self.columns):
            raise SchemaError(
                f"{type(self).__name__} was given {columns!r:.60} as its columns",
                "Give a name, a tag, or a list of those.",
            )
        if not isinstance(into, str | None):
            raise TypeError(f"into must be a name such as '{{}}_new', or None, not {into!r}")
        self.into = into
        self.settings = settings
        self._plan: _Plan | None = None
        self._text: str | None = None

    @abstractmethod
    def step(self, schema: ColumnSchema, **settings: Any) -> Step:
        """The plan for one column. `settings` that were dicts by column hold that column's."""

    def __call__(self, data: Any) -> Table:
        given = data if isinstance(data, Table) else table(data)
        plan = self._plan  # read once, because another thread may put in the plan of another schema
        if plan is None or not _is_same(plan.given, given.schema):
            plan = self._plan = self._planned(given.schema)
        columns: dict[str, Any] = dict.fromkeys(plan.made.column_names)  # for their order
        is_as_planned = True
        columns.update(given.items())
        for name, (schema, run) in plan.steps.items():
            source = given[name]
            if source.framework is NUMPY:
                columns[schema.name] = Column(schema, run(source.layout))
                continue
            device = None if source.device == "cpu" else source.device
            columns[schema.name] = Column(schema, run(source.on_host())).to(source.backend, device)
            is_as_planned = False  # JAX may have narrowed it
        if is_as_planned:
            return Table(columns.values(), plan.made)
        return Table.unchecked(list(columns.values()))

    def _planned(self, given: Schema) -> _Plan:
        by_column = {
            key: given.by_column(x) for key, x in self.settings.items() if isinstance(x, Mapping)
        }
        chosen, steps, made = set(given.lookup(self.columns)), {}, []
        for old in given:
            if old.name not in chosen:
                made.append(old)
                continue
            for key, values in by_column.items():
                if old.name not in values:
                    raise SchemaError(
                        f"{type(self).__name__} has no {key} for {old.name!r}",
                        f"Add it to {key}=, or leave the column out.",
                    )
            own = self.settings | {key: values[old.name] for key, values in by_column.items()}
            new, run = self.step(old, **own)
            if self.into is not None and (name := self.into.replace("{}", old.name)) != old.name:
                made.append(old)
                [new] = renamed(Schema([new]), {old.name: name})
            made.append(new)
            steps[old.name] = Step(new, run)
        try:
            return _Plan(given, given.having(made), steps)
        except SchemaError as error:
            error.remedy = "Give into= a new name, in which {} stands for each column's own."
            raise

    def require(self, schema: ColumnSchema, kinds: Iterable[str], wanted: str) -> None:
        if schema.dtype.kind not in kinds:
            raise ConversionError(
                f"{schema.name!r} is {schema.dtype}, but {type(self).__name__} takes {wanted}",
                "Convert it first, or leave it out.",
            )

    def __reduce__(self) -> tuple[Any, ...]:
        # Through the constructor, so that the new process imports any kernel there too.
        return partial(type(self), into=self.into, **self.settings), (self.columns,)

    def __repr__(self) -> str:
        if self._text is None:  # a digest reads every value
            given = self.settings | {"into": self.into}
            parts = [f"{key}={shown(x)}" for key, x in given.items() if x is not None]
            self._text = f"{type(self).__name__}({', '.join([shown(self.columns), *parts])})"
        return self._text


def _is_same(one: Schema, other: Schema) -> bool:
    """Unlike `==`, this also compares what export needs, such as the groups around a column."""
    return one is other or (
        one.tfmd == other.tfmd and list(map(vars, one)) == list(map(vars, other))
    )


def succeeding(old: ColumnSchema, dtype: Any, low: Any = None, high: Any = None) -> ColumnSchema:
    """`old` for new values from `low` to `high`, without the properties that described the old."""
    domain = {end: x for end, x in (("min", low), ("max", high)) if x is not None}
    new = ColumnSchema(
        old.name,
        dtype=dtype,
        dims=old.shape,
        tags=old.tags,
        properties={"domain": domain} if domain else None,
    )
    return new.evolve(parents=old.parents, root_kind=old.root_kind)


def each(setting: Any, check: Callable[[Any], Any]) -> Any:
    """`check` applied to a setting, or to each value if it is a dict by column."""
    if isinstance(setting, Mapping):
        return {key: check(value) for key, value in setting.items()}
    return check(setting)
