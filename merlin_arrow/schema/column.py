"""The description of one column."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from merlin_arrow.errors import SchemaError
from merlin_arrow.schema.dtype import DType
from merlin_arrow.schema.properties import freeze
from merlin_arrow.schema.shape import Dimension, Shape
from merlin_arrow.schema.tags import TagSet, TagsLike


class Domain(NamedTuple):
    """Inclusive bounds; None is unbounded."""

    min: float | None = None
    max: float | None = None
    name: str | None = None


class Parent(NamedTuple):
    """A record that a column is a field of. Each one adds `.field` to the column's name."""

    field: str
    depth: int = 0
    """The number of list levels above the record."""
    kind: str = "struct"
    """ "struct"; "map" for the entries of a map; "list" or "tuple" if it was given as one."""


@dataclass(frozen=True, init=False, repr=False)
class ColumnSchema:
    """A column's name, element type, shape, tags and properties.

    The shape is given as `dims`, or through `is_list`, `is_ragged` and `value_count`. Whatever
    is given must agree, or `SchemaError` is raised. A dtype or shape left out is read from the
    data that the schema is applied to.

    >>> history = ColumnSchema("history", dtype="int64", dims=(None, (1, 50)), tags=["item_id"])
    >>> history.is_ragged, history.value_count.max, history.tags
    (True, 50, ['id', 'item'])
    """

    name: str
    dtype: DType
    shape: Shape
    tags: TagSet
    properties: Mapping[str, Any] = field(hash=False)
    parents: tuple[Parent, ...] = field(compare=False)
    """The records around this column, outermost first, by which export rebuilds them."""
    root_kind: str = field(compare=False)
    """ "list" or "tuple" if the table itself was given as one, else "struct"."""
    doubt: str | None = field(compare=False)
    """What the file that gave the dtype could not say of it: "sign", or also "width"."""
    tfmd: bytes = field(compare=False)
    """The TensorFlow Metadata that was read with it and means nothing to us, kept for writing."""
    home: str | None = field(compare=False)
    """The folder that it was read from, near which its `cat_path` is looked for."""
    origin: pa.Field | None = field(compare=False)
    """The Arrow field that it came from, whose flavours of list and string export restores."""

    def __init__(
        self,
        name: str,
        *,
        dtype: Any = None,
        dims: Any = None,
        tags: TagsLike | None = None,
        properties: Mapping[str, Any] | None = None,
        is_list: bool | None = None,
        is_ragged: bool | None = None,
        value_count: Any = None,
    ) -> None:
        _check_name(name)
        given = dict(properties or {})
        counts = [value_count, given.pop("value_count", None)]
        try:
            vars(self).update(
                name=name,
                dtype=DType(dtype),
                shape=_resolve_shape(Shape(dims), is_list, is_ragged, counts),
                tags=TagSet(tags),
                properties=freeze(given),
                parents=(),
                root_kind="struct",
                doubt=None,
                tfmd=b"",
                home=None,
                origin=None,
            )
            _check_domain(self.properties.get("domain"))
        except SchemaError as error:
            error.place = f"column {name!r}"
            raise

    @staticmethod
    def plain(name: str, dtype: Any = None, inner: tuple[int, ...] | None = None) -> ColumnSchema:
        """Without tags or properties, and quick to make. `inner` is the shape of one row."""
        shape = Shape((None, *inner)) if inner else _BLANK.shape if inner is None else _SCALAR
        return _BLANK.evolve(name=name, dtype=DType(dtype), shape=shape)

    def evolve(self, **changes: Any) -> ColumnSchema:
        """A copy with fields replaced by finished values, unchecked. Prefer the `with_` methods."""
        changed = object.__new__(ColumnSchema)
        vars(changed).update(vars(self), **changes)
        return changed

    @property
    def is_list(self) -> bool:
        """Whether a row is a list, of fixed size or not."""
        return self.shape.is_list

    @property
    def is_ragged(self) -> bool:
        """Whether the lists at any level may differ in length."""
        return self.shape.is_ragged

    @property
    def value_count(self) -> Domain | None:
        """The bounds on a row's length, for a list column."""
        return Domain(self.shape.dims[1].min, self.shape.dims[1].max) if self.is_list else None

    @property
    def int_domain(self) -> Domain | None:
        """The `domain` property of an integer column."""
        return self._domain(int) if self.dtype.is_integer else None

    @property
    def float_domain(self) -> Domain | None:
        """The `domain` property of a float column."""
        return self._domain(float) if self.dtype.is_float else None

    def _domain(self, number: type[int | float]) -> Domain | None:
        domain = self.properties.get("domain")
        if domain is None:
            return None
        low, high = (
            None if (x := domain.get(end)) is None else number(x) for end in ("min", "max")
        )
        return Domain(low, high, domain.get("name"))

    @property
    def groups(self) -> tuple[str, ...]:
        """The full names of the records around this column, outermost first."""
        names = [self.name]
        for parent in reversed(self.parents):
            names.append(names[-1][: -len(parent.field) - 1])
        return tuple(reversed(names[1:]))

    @property
    def root(self) -> str:
        """The name of the top-level Arrow column that holds this one."""
        return self.groups[0] if self.parents else self.name

    def in_lists(self, size: int | None) -> ColumnSchema:
        """The schema of lists of this column's rows: of `size` each, or else ragged."""
        return self.evolve(
            shape=Shape((None, size, *self.shape.dims[1:])),
            parents=tuple(parent._replace(depth=parent.depth + 1) for parent in self.parents),
            origin=None,
        )

    def with_name(self, name: str) -> ColumnSchema:
        """A copy under another name, and so outside any record."""
        _check_name(name)
        return self if name == self.name else self.evolve(name=name, parents=())

    def with_dtype(self, dtype: Any) -> ColumnSchema:
        """A copy with this dtype: a name, or any framework's dtype."""
        return self.evolve(dtype=DType(dtype), doubt=None)

    def with_shape(self, dims: Any) -> ColumnSchema:
        """A copy with this shape, rows first, such as `(None, (1, 50))`."""
        return self.evolve(shape=Shape(dims))

    def with_tags(self, tags: TagsLike) -> ColumnSchema:
        """A copy with these tags added, and any that they contradict removed."""
        return self.evolve(tags=self.tags.overridden_by(tags)) if tags else self

    def with_properties(self, properties: Mapping[str, Any]) -> ColumnSchema:
        """A copy with these properties added or replaced. `value_count` changes the shape."""
        if not properties:
            return self
        added = ColumnSchema(self.name, properties=properties)
        changed = self.evolve(properties=freeze({**self.properties, **added.properties}))
        if not added.is_list:
            return changed
        return changed.with_shape((*added.shape.dims, *self.shape.dims[2:]))

    def __repr__(self) -> str:
        parts = [repr(self.name), f"dtype={self.dtype.name!r}", f"dims={self.shape.as_tuple}"]
        parts += [f"{key}={x!r}" for key in ("tags", "properties") if (x := getattr(self, key))]
        return f"ColumnSchema({', '.join(parts)})"


def _check_name(name: object) -> None:
    if not isinstance(name, str):
        raise SchemaError(f"A column's name must be a string, not {name!r}")


def _check_domain(domain: Any) -> None:
    if domain is None:
        return
    if isinstance(domain, Mapping):
        ends = [domain[end] for end in ("min", "max") if domain.get(end) is not None]
        if all(isinstance(end, int | float) for end in ends) and ends == sorted(ends):
            return
    raise SchemaError(f"{domain!r} is not a domain", "Give {'min': a, 'max': b} with a <= b.")


def _resolve_shape(
    shape: Shape, is_list: bool | None, is_ragged: bool | None, counts: list[Any]
) -> Shape:
    lengths = [_row_length(count) for count in counts if count is not None]
    if not shape.dims:
        if lengths or is_list or is_ragged:
            shape = Shape((None, lengths[0] if lengths else None))
        elif is_list is not None:
            shape = Shape((None,))
    if is_ragged is False and shape.is_ragged:
        inner = (Dimension(is_uniform=True) if d.size is None else d for d in shape.dims[1:])
        shape = Shape((shape.dims[0], *inner))
    conflicts = {
        f"is_list={is_list}": is_list not in (None, shape.is_list),
        f"is_ragged={is_ragged}": is_ragged not in (None, shape.is_ragged),
        **{f"value_count={n.size}": shape[1:2] != (n.size,) for n in lengths},
    }
    for given, conflicting in conflicts.items():
        if conflicting:
            raise SchemaError(
                f"{given} contradicts the shape {shape.as_tuple}", "Give the shape once, as dims."
            )
    return shape


def _row_length(count: Any) -> Dimension:
    if isinstance(count, Mapping):
        return Dimension.of((count.get("min"), count.get("max")))
    return Dimension.of(count[:2] if isinstance(count, Domain) else count)


_BLANK, _SCALAR = ColumnSchema(""), Shape((None,))
