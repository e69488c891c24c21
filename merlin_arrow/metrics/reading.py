"""One argument from any framework, as flat values on the host and the lists that they form."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from merlin_arrow.backends import HostArray
from merlin_arrow.backends.casting import checked_cast
from merlin_arrow.backends.numpy import HOST
from merlin_arrow.errors import ConversionError, NullError, SchemaError
from merlin_arrow.schema import DType
from merlin_arrow.table import Column, column
from merlin_arrow.table.construct import DICT_CHECKS
from merlin_arrow.table.layout import REAL, Layout, row_above

_NUMBERS = ("bool", "int", "uint", "float")
_FLOAT64 = np.dtype(np.float64)


class Values(NamedTuple):
    """One value or one list for each row. No value is null."""

    name: str
    dtype: DType
    flat: Any
    """A numpy vector, or an Arrow array for text."""
    offsets: HostArray | None = None
    width: int | None = None
    """The size of every list, if they came as a matrix."""
    real: HostArray | None = None
    """False where `Table.pad` put padding."""
    fields: tuple[str, ...] = ()
    """The columns of the frame that a matrix came from."""

    @property
    def rows(self) -> int:
        return len(self.flat) if self.offsets is None else len(self.offsets) - 1

    @property
    def shape(self) -> str:
        inner = "" if self.offsets is None else f", {self.width or 'ragged'}"
        return f"[{self.rows}{inner}]"

    @property
    def has_one_a_row(self) -> bool:
        if self.offsets is None:
            return True
        return len(self.flat) == self.rows and bool((np.diff(self.offsets) == 1).all())

    def kept(self, keep: HostArray | None) -> Values:
        """Only the values where `keep` is true, in lists that may be shorter."""
        if keep is None:
            return self
        before = HOST.offsets(keep)
        offsets = before if self.offsets is None else before[self.offsets]
        flat = self.flat.filter(keep) if self.dtype.is_opaque else self.flat[keep]
        return Values(self.name, self.dtype, flat, offsets)

    def refuse(self, wrong: HostArray, remedy: str) -> None:
        """Raise for the first value that is `wrong`, if there is one."""
        if wrong.any():
            at = int(wrong.argmax())
            row = row_above(() if self.offsets is None else (self.offsets,), at)
            raise SchemaError(f"{self.name!r} holds {self.flat[at]}", remedy, row=row)

    def numbers(self) -> Values:
        """These values, which must be numbers and not NaN. Half floats become float32."""
        if self.dtype.kind not in _NUMBERS:
            raise ConversionError(f"{self.name!r} is {self.dtype}", "Give numbers or booleans.")
        if not self.dtype.is_float:
            return self
        if self.flat.itemsize < 4:
            return self._replace(dtype=DType("float32"), flat=self.flat.astype("f")).numbers()
        self.refuse(np.isnan(self.flat), "Drop or fill those rows: NaN has no rank and no error.")
        return self

    def floats(self, keep_float32: bool = False) -> Values:
        """These numbers, unchanged, as a vector of floats that a kernel can take."""
        flat = self.flat
        if flat.dtype.kind in "iu" and flat.size and max(-int(flat.min()), int(flat.max())) > 2**53:
            flat, lost = checked_cast(flat, _FLOAT64)
            self.refuse(np.arange(len(flat)) == lost, "Metrics use float64, which would round it.")
        dtype = flat.dtype if keep_float32 and flat.dtype == np.float32 else _FLOAT64
        return self._replace(flat=packed(flat.astype(dtype, copy=False)))


def packed(array: HostArray) -> HostArray:
    """Contiguous and aligned, as kernels need it."""
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy()


def read(name: str, data: Any) -> Values:
    """`data` as a vector, a matrix or ragged lists. A frame's columns are those of a matrix."""
    if _is_pandas_frame(data):
        data = data.reset_index(drop=True)  # a named index would count as a column
    if isinstance(data, dict) and len(data) > 1 and not _is_flat_pair(data):
        raise SchemaError(
            f"{name!r} is a dict, whose keys could be queries, items or tasks",
            "Give a list with an entry for each query, in the order of the other arguments.",
        )
    leaves = column(data, name=name).leaves()
    parts = [_on_host(name, leaf) for leaf in leaves]
    if len(parts) == 1:
        return parts[0]
    fields = tuple(leaf.schema.name[len(name) + 1 :] for leaf in leaves)
    if any(part.offsets is not None or part.dtype != parts[0].dtype for part in parts) or (
        parts[0].dtype.is_opaque
    ):
        raise SchemaError(
            f"{name!r} has the columns {list(fields[:20])}, which are not numbers of one dtype",
            "Give the one column that is meant.",
        )
    matrix = HOST.stack([part.flat for part in parts])
    return read(name, matrix)._replace(fields=fields)


def _is_flat_pair(data: dict[Any, Any]) -> bool:
    return sorted(str(key).rpartition("__")[2] for key in data) == ["offsets", "values"]


def _is_pandas_frame(data: Any) -> bool:
    return hasattr(data, "iloc") and data.ndim == 2


def _on_host(name: str, leaf: Column) -> Values:
    layout, dtype = leaf.to("numpy", device="cpu", detach=True).layout, leaf.schema.dtype
    values, levels, masks = layout
    _refuse_nulls(name, layout)
    if dtype.kind == "null":  # an empty Python list has no type
        values, dtype = np.zeros(0, np.int64), DType("int64")
    shape: tuple[int, ...] = (len(values),) if dtype.is_opaque else values.shape
    if len(levels) == 2 and (np.diff(levels[1]) == 1).all():
        levels = levels[:1]
    if len(levels) > 1 or any(size != 1 for size in shape[2 - len(levels) :]):
        raise SchemaError(
            f"{name!r} has the shape {leaf.shape.as_tuple}",
            "Give [rows], [queries, items] or one level of ragged lists.",
        )
    flat = values if dtype.is_opaque else values.reshape(-1)
    real = masks[1, REAL].reshape(-1) if (1, REAL) in masks else None
    if levels or len(shape) == 1:
        return Values(name, dtype, flat, levels[0] if levels else None, None, real)
    return Values(name, dtype, flat, np.arange(shape[0] + 1) * shape[1], shape[1], real)


def _refuse_nulls(name: str, layout: Layout) -> None:
    values, levels, masks = layout
    present = [(depth, mask) for (depth, kind), mask in masks.items() if kind != REAL]
    if isinstance(values, pa.Array) and values.null_count:
        present.append((len(levels), values.is_valid().to_numpy(zero_copy_only=False)))
    for depth, mask in present:
        if not mask.all():
            at = int(np.unravel_index(mask.argmin(), mask.shape)[0])
            raise NullError(
                f"{name!r} has a null",
                "Drop or fill those rows.",
                row=row_above(levels[:depth], at),
            )


def check_pairing(given: Mapping[str, Any]) -> None:
    """Refuse pandas objects whose labels would pair their rows otherwise than their order does."""
    vectors = {k: x.index.to_series() if _is_pandas_frame(x) else x for k, x in given.items()}
    for check in DICT_CHECKS:
        check(vectors)
    indexes = [(name, x.index) for name, x in vectors.items() if hasattr(x, "iloc")]
    for (name, ours), (other, theirs) in combinations(indexes, 2):
        differ = len(ours) == len(theirs) and not ours.equals(theirs)
        if differ and _names_rows(ours) and _names_rows(theirs):
            raise SchemaError(
                f"{name!r} and {other!r} have different index labels",
                "Join them with pandas to pair rows by label, or pass .values to pair by position.",
            )


def _names_rows(index: Any) -> bool:
    """False for the positions that pandas gives by default, and for several of those joined."""
    return bool(index.is_unique) and not np.array_equal(index, np.arange(len(index)))


def check_columns(a: Values, b: Values) -> None:
    """Refuse frames whose names would pair their columns otherwise than their order does."""
    if a.fields == b.fields or len(a.fields) != len(b.fields):
        return
    moved = {x for x, y in zip(a.fields, b.fields, strict=True) if x != y} & set(b.fields)
    are_positions = tuple(map(str, range(len(a.fields)))) in (a.fields, b.fields)
    if moved and (not are_positions or set(a.fields) == set(b.fields)):
        raise SchemaError(
            f"{a.name!r} and {b.name!r} have columns in different orders, such as {min(moved)!r}",
            "Select the same ones, in one order.",
        )


def aligned(a: Values, b: Values) -> tuple[Values, Values]:
    """Both without padding, and with the same lists. Padding in one hides the other's values."""
    check_columns(a, b)
    if a.real is not None or b.real is not None:
        a, b = a.kept(_real(a, b)), b.kept(_real(b, a))
    if a.rows == b.rows and a.offsets is not None and b.offsets is not None:
        if np.array_equal(a.offsets, b.offsets):
            return a, b
        if a.width is None or b.width is None:
            row = int((a.offsets != b.offsets).argmax()) - 1
            ours, theirs = (np.diff(offsets)[row] for offsets in (a.offsets, b.offsets))
            raise SchemaError(
                f"{a.name!r} has a list of {ours} where {b.name!r} has one of {theirs}",
                "Give lists of the same lengths.",
                row=row,
            )
    elif a.rows == b.rows and a.has_one_a_row and b.has_one_a_row:
        return a._replace(offsets=None, width=None), b._replace(offsets=None, width=None)
    raise SchemaError(
        f"{a.name!r} has the shape {a.shape}, and {b.name!r} has {b.shape}",
        "Give them one shape: nothing is broadcast.",
    )


def _real(own: Values, other: Values) -> HostArray | None:
    if own.real is not None or own.offsets is None or other.offsets is None:
        return own.real
    return other.real if np.array_equal(own.offsets, other.offsets) else None
