"""An ordered set of column descriptions."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

import pyarrow as pa

from merlin_arrow.errors import ColumnNotFoundError, SchemaError
from merlin_arrow.schema.column import ColumnSchema
from merlin_arrow.schema.findings import Change, Violation, differences
from merlin_arrow.schema.formats import arrow_field, merlin
from merlin_arrow.schema.markup import counted, html_table
from merlin_arrow.schema.tags import Tags, TagsLike, listed

Names = str | Iterable[str]
T = TypeVar("T")
Match = Literal["any", "all"]


class Schema:
    """Column schemas in order, under unique names. Immutable and hashable.

    Takes `ColumnSchema`s or bare names, and also Merlin's `Schema` and `ColumnSchema` objects.

    >>> schema = Schema([ColumnSchema("user", tags=["user_id"]), ColumnSchema("age")])
    >>> schema.select_by_tag(Tags.USER_ID).column_names
    ['user']
    """

    def __init__(self, columns: Iterable[ColumnSchema | str] = (), *, tfmd: bytes = b"") -> None:
        self.tfmd = tfmd
        """The TensorFlow Metadata that was read with it and is about no one column."""
        self._columns: dict[str, ColumnSchema] = {}
        self._groups: dict[str, list[str]] = {}
        self._hash: int | None = None
        for given in columns.values() if isinstance(columns, Mapping) else columns:
            column = given if isinstance(given, ColumnSchema) else _foreign(given)
            if column.name in self._columns:
                raise _collision(column.name)
            self._columns[column.name] = column
            for group in column.groups if column.parents else ():
                self._groups.setdefault(group, []).append(column.name)
        for group in self._groups:
            if group in self._columns:
                raise _collision(group)

    @classmethod
    def from_arrow(cls, schema: Any) -> Schema:
        """From an Arrow schema, with any tags, properties and bounds that we left in it.

        Struct and map fields become columns with dotted names.
        """
        columns, tfmd = arrow_field.described_schema(pa.schema(schema))
        return cls(columns, tfmd=tfmd)

    @staticmethod
    def read(path: str | os.PathLike[str]) -> Schema:
        """From a schema file of ours or Merlin's, a workflow's graph.json, data, or a folder.

        The format is told by the content. A pickle is never loaded.
        """
        from merlin_arrow.io.schemas import read_schema

        return read_schema(path)

    def write(self, path: str | os.PathLike[str], format: str | None = None) -> Path:
        """Write as "native", "merlin-json" or "pbtxt", to a file or into a folder, losing nothing.

        By default a .pbtxt file is "pbtxt", a file in .merlin/ is "merlin-json", and any other
        is "native". An existing schema file is replaced. Returns the file's path.
        """
        from merlin_arrow.io.schemas import write_schema

        return write_schema(self, path, format)

    def validate(self, data: Any, *, strict: bool = False) -> list[Violation]:
        """Every rule that `data` breaks: missing columns, dtypes, shapes and domains.

        `data` is a table-like of any framework, a `Dataset`, or an iterator of table-likes, and is
        streamed once. Each violation has its first row, that row's file where it is known, and
        the number of rows. Nulls, NaN and columns that the schema lacks break no rule. Numbers
        may have another dtype if the schema's holds each exactly, unless `strict`.

        >>> age = ColumnSchema("age", properties={"domain": {"min": 0, "max": 120}})
        >>> print(*Schema([age]).validate({"age": [31, 200, -1]}))
        'age' holds 200, outside its domain of 0 to 120 (row 1), and 1 more row
        """
        from merlin_arrow.pipeline.validation import validate

        return validate(self, data, strict)

    def diff(self, other: Any) -> list[Change]:
        """What changes from this schema to `other`, which is anything that `Schema.of` takes.

        >>> print(*Schema(["age"]).diff([ColumnSchema("age", dtype="int8"), "city"]), sep="; ")
        'city' was added; The dtype of 'age' changed from 'unknown' to 'int8'
        """
        return list(differences(self, Schema.of(other)))

    @classmethod
    def of(cls, given: Any) -> Schema:
        """`given` as a schema: ours, Merlin's, Arrow's, a list of columns, or a file's path."""
        if isinstance(given, Schema):
            return given
        if isinstance(given, str | os.PathLike):
            return cls.read(given)
        return cls.from_arrow(given) if hasattr(given, "__arrow_c_schema__") else cls(given)

    @property
    def column_names(self) -> list[str]:
        """The names in order. A struct's fields have dotted names."""
        return list(self._columns)

    @property
    def first(self) -> ColumnSchema:
        """The first column. An empty schema raises `SchemaError`."""
        if not self._columns:
            raise SchemaError("The schema has no columns, so it has no first")
        return next(iter(self))

    def having(self, columns: Iterable[ColumnSchema]) -> Schema:
        """Other columns, with what this schema says of itself as a whole."""
        return Schema(columns, tfmd=self.tfmd)

    def get(self, name: str) -> ColumnSchema | None:
        """The column of this name, or None. A struct's name is no column's."""
        return self._columns.get(name)

    def expand(self, names: Names) -> list[str]:
        """The columns that `names` stand for, once each: a struct or map stands for its fields."""
        found = [self._groups.get(name) or [self[name].name] for name in listed(names)]
        return list(dict.fromkeys([name for members in found for name in members]))

    def select(self, *names: Names, tags: TagsLike | None = None) -> Schema:
        """The named columns in the order given, then the others that have any of `tags`.

        Unlike `select_by_tag`, it raises `SchemaError` rather than select nothing.
        """
        chosen = self.select_by_name([name for part in names for name in listed(part)])
        if tags is not None:
            tags = listed(tags)
            tagged = self.select_by_tag(tags)
            if not tagged:
                present = sorted({str(tag) for column in self for tag in column.tags})
                raise SchemaError(
                    f"No column has any of the tags {list(map(str, tags))}",
                    f"The tags in use are {present}.",
                )
            chosen += tagged
        if not chosen:
            raise SchemaError("No columns were selected", "Give at least one name, or tags=.")
        return chosen

    def drop(self, *names: Names, tags: TagsLike | None = None) -> Schema:
        """All but the named columns and those with any of `tags`. Dropping all raises."""
        kept = self.excluding_by_name([name for part in names for name in listed(part)])
        kept = kept if tags is None else kept.excluding_by_tag(tags)
        if not kept:
            raise SchemaError("Every column would be dropped", "Keep at least one.")
        return kept

    def select_by_name(self, names: Names) -> Schema:
        """The named columns, in the order given. An unknown name raises."""
        return self.having([self._columns[name] for name in self.expand(names)])

    def excluding_by_name(self, names: Names) -> Schema:
        """All but the named columns. An unknown name raises."""
        return self - self.select_by_name(names)

    def select_by_tag(self, tags: TagsLike, match: Match = "any") -> Schema:
        """The columns that have any of `tags`, or all of them with `match="all"`."""
        if match not in ("any", "all"):
            raise ValueError(f"match must be 'any' or 'all', not {match!r}")
        test, wanted = any if match == "any" else all, listed(tags)
        return self.having([c for c in self if test(tag in c.tags for tag in wanted)])

    def excluding_by_tag(self, tags: TagsLike, match: Match = "any") -> Schema:
        """The columns that `select_by_tag` would leave out."""
        return self - self.select_by_tag(tags, match)

    def lookup(self, key: Names) -> list[str]:
        """The columns meant by an option that takes a name, a tag, or a list of those."""
        found: list[str] = []
        for item in listed(key):
            is_tag = isinstance(item, Tags) or (item not in self and self.select_by_tag(item))
            found += self.select(tags=item).column_names if is_tag else self.expand(item)
        return list(dict.fromkeys(found))

    def by_column(self, options: Mapping[str, T]) -> dict[str, T]:
        """`options` by name, group or tag, for each column. A column's own name wins."""
        spread = {name: value for key, value in options.items() for name in self.lookup([key])}
        return spread | {key: x for key, x in options.items() if key in spread and type(key) is str}

    def __getitem__(self, name: str) -> ColumnSchema:
        try:
            return self._columns[name]
        except KeyError:
            raise ColumnNotFoundError.among(name, self._groups.get(name, self._columns)) from None

    def __contains__(self, name: object) -> bool:
        return name in self._columns or name in self._groups

    def __iter__(self) -> Iterator[ColumnSchema]:
        return iter(self._columns.values())

    def __len__(self) -> int:
        return len(self._columns)

    def __add__(self, other: Schema) -> Schema:
        """The columns of both. One in both keeps its place and is overlaid by `other`'s."""
        if not isinstance(other, Schema):
            return NotImplemented
        merged = dict(self._columns)
        for new in other:
            old = merged.get(new.name)
            merged[new.name] = new if old is None else _overlay(old, new)
        return Schema(merged.values(), tfmd=self.tfmd or other.tfmd)

    def __sub__(self, other: Schema) -> Schema:
        if not isinstance(other, Schema):
            return NotImplemented
        return self.having([column for column in self if column.name not in other._columns])

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Schema) and list(self) == list(other))

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(tuple(self))
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        # Without the hash, which differs between processes.
        return partial(Schema, tfmd=self.tfmd), (list(self),)

    def __repr__(self) -> str:
        lines = "".join(f"\n    {column!r}," for column in self)
        return f"Schema([{lines}\n])" if lines else "Schema([])"

    def _repr_html_(self) -> str:
        header = ("name", "dtype", "shape", "tags", "properties")
        rows = ((c.name, c.dtype, c.shape.as_tuple, c.tags or "", c.properties or "") for c in self)
        return html_table(f"Schema of {counted(len(self), 'column')}", header, rows)


def _foreign(given: Any) -> ColumnSchema:
    return merlin.from_object(given) if hasattr(given, "properties") else ColumnSchema(given)


def _overlay(old: ColumnSchema, new: ColumnSchema) -> ColumnSchema:
    merged = old.with_tags(new.tags).with_properties(new.properties)
    merged = merged if new.dtype.kind == "unknown" else merged.with_dtype(new.dtype)
    merged = merged.evolve(tfmd=new.tfmd or old.tfmd, home=new.home or old.home)
    return merged.with_shape(new.shape) if new.shape.dims else merged


def _collision(name: str) -> SchemaError:
    return SchemaError(
        f"Two columns are named {name!r}",
        "Rename one of them. A field of a struct or group is named 'parent.field'.",
    )
