"""Shapes whose dimensions may be fixed, bounded or unknown."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import FrozenInstanceError, dataclass
from typing import Any, NoReturn

from merlin_arrow.errors import MOST_LEVELS, SchemaError, too_deep

Size = int | tuple[int, int | None] | None


class _Frozen:
    """In place of `frozen=True`, whose instances torch.compile can make but not return."""

    def __setattr__(self, name: str, *_: object) -> NoReturn:
        raise FrozenInstanceError(f"cannot change the field {name!r}")

    __delattr__ = __setattr__


@dataclass(init=False, unsafe_hash=True)
class Dimension(_Frozen):
    """The lengths that one axis may have: `min` to `max`, where None is unbounded.

    `is_uniform` says that all rows have the same length, whether or not it is known.
    """

    min: int
    max: int | None
    is_uniform: bool

    def __init__(self, min: int = 0, max: int | None = None, is_uniform: bool = False) -> None:
        low, high = _length(min), None if max is None else _length(max)
        if high is not None and high < low:
            raise SchemaError(f"A dimension's min ({low}) is greater than its max ({high})")
        vars(self).update(min=low, max=high, is_uniform=bool(is_uniform) or low == high)

    @classmethod
    def of(cls, size: Any) -> Dimension:
        """From an int (fixed), None (unknown) or a (min, max) pair."""
        if isinstance(size, Dimension):
            return size
        if size is None:
            return _UNKNOWN
        if isinstance(size, tuple | list) and len(size) == 2:
            return cls(0 if size[0] is None else size[0], size[1])
        return cls(size, size)

    @property
    def is_fixed(self) -> bool:
        """Whether it has one length, which is known."""
        return self.min == self.max

    @property
    def is_ragged(self) -> bool:
        """Whether lengths may differ from one list to the next."""
        return not self.is_uniform

    @property
    def size(self) -> Size:
        """The short form that `of` accepts."""
        if self.is_fixed:
            return self.min
        return None if (self.min, self.max) == (0, None) else (self.min, self.max)


def _length(value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 0:
        raise SchemaError(
            f"{value!r} is not a dimension",
            "Give a whole number from 0, None for unknown, or a (min, max) pair.",
        )
    return operator.index(value)


_UNKNOWN = Dimension()


class Shape(_Frozen):
    """A column's dimensions, rows first. `Shape()` is a shape of which nothing is known.

    Accepts any sequence of sizes, `tf.TensorShape` and `torch.Size` included, and compares
    equal to its `as_tuple`.

    >>> shape = Shape((None, (1, 50), 64))
    >>> shape.is_list, shape.is_ragged, shape.as_tuple
    (True, True, (None, (1, 50), 64))
    """

    dims: tuple[Dimension, ...]
    as_tuple: tuple[Size, ...]
    ragged_rank: int
    """The number of list levels down to the last ragged one: its tensors' offset arrays."""

    def __init__(self, dims: Any = None) -> None:
        if isinstance(dims, Shape):
            dims = dims.dims
        elif dims is None or getattr(dims, "rank", 0) is None:
            dims = ()
        elif isinstance(dims, str | bytes) or not hasattr(dims, "__iter__"):
            raise SchemaError(f"{dims!r} is not a shape", "Give a tuple, such as (None, 64).")
        dims = tuple([Dimension.of(size) for size in dims])
        if len(dims) > 1 + MOST_LEVELS:
            raise too_deep("The shape")
        ragged = [depth for depth, dim in enumerate(dims) if dim.is_ragged]
        sizes = tuple([dim.size for dim in dims])
        vars(self).update(dims=dims, as_tuple=sizes, ragged_rank=ragged[-1] if ragged else 0)

    @property
    def is_list(self) -> bool:
        """Whether it has a dimension after the rows."""
        return len(self.dims) > 1

    @property
    def is_ragged(self) -> bool:
        """Whether any dimension after the rows is ragged."""
        return self.ragged_rank > 0

    def __len__(self) -> int:
        return len(self.dims)

    def __iter__(self) -> Iterator[Size]:
        return iter(self.as_tuple)

    def __getitem__(self, index: int | slice) -> Any:
        return self.as_tuple[index]

    def __eq__(self, other: object) -> bool:
        return self.dims == other.dims if isinstance(other, Shape) else self.as_tuple == other

    def __hash__(self) -> int:
        return hash(self.as_tuple)

    def __repr__(self) -> str:
        return f"Shape({self.as_tuple})"
