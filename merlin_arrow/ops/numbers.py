"""Operators on continuous values."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import closing
from numbers import Real
from typing import Any

import numpy as np

from merlin_arrow.backends import NUMPY, HostArray
from merlin_arrow.backends.casting import holds_all
from merlin_arrow.backends.memory import aligned_copy, empty
from merlin_arrow.errors import ConversionError, SchemaError
from merlin_arrow.ops.base import Operator, Step, each, succeeding
from merlin_arrow.ops.values import elementwise
from merlin_arrow.pipeline import Dataset
from merlin_arrow.pipeline.streams import tables_of
from merlin_arrow.schema import ColumnSchema, Domain, DType, Tags
from merlin_arrow.schema.dtype import NUMBER_KINDS
from merlin_arrow.schema.schema import Names
from merlin_arrow.table.innermost import Values
from merlin_arrow.table.nulls import fill_value

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


class Normalize(Operator):
    """`(x - mean) / std`. Each is a number, an array for the last axes, or a dict by column.

    A float keeps its dtype and an integer gives float32, unless `dtype` is given.

    >>> Normalize("age", mean=30, std=10)({"age": [20, None, 50]})["age"].to_pylist()
    [-1.0, None, 2.0]
    """

    def __init__(
        self, columns: Names, mean: Any, std: Any, *, dtype: Any = None, into: str | None = None
    ) -> None:
        mean = each(mean, lambda x: _statistic("mean", x, -math.inf))
        std = each(std, lambda x: _statistic("std", x, 0))
        super().__init__(columns, into, mean=mean, std=std, dtype=_float_name(dtype))

    @classmethod
    def fit(
        cls, data: Any, columns: Names, *, dtype: Any = None, into: str | None = None
    ) -> Normalize:
        """With each column's mean and deviation in a table-like or a streamed `Dataset`.

        Nulls, NaN and padding do not count. A column without spread gets a `std` of 1.
        """
        checker, moments = cls(columns, 0, 1), dict[str, _Moments]()
        source = data.select(data.schema.lookup(columns)) if isinstance(data, Dataset) else data
        with closing(tables_of(source)) as tables:
            for table in tables:
                for name in table.schema.lookup(columns):
                    checker.require(table[name].schema, NUMBER_KINDS, "numbers")
                    values = Values.of(table[name])
                    moments.setdefault(name, _Moments()).add(values)
        for name, found in moments.items():
            if not found.count:
                raise SchemaError(f"{name!r} has no values to fit", "Give its mean and std.")
        means = {name: x.mean for name, x in moments.items()}
        deviations = {name: math.sqrt(x.squares / x.count) or 1 for name, x in moments.items()}
        return cls(list(moments), means, deviations, dtype=dtype, into=into)

    def step(self, schema: ColumnSchema, **settings: Any) -> Step:
        self.require(schema, NUMBER_KINDS, "numbers")
        dtype, work = _floats(schema, settings["dtype"])
        mean, std = (x.astype(work) for x in _per_value(schema, settings["mean"], settings["std"]))

        def formula(numbers: HostArray, out: HostArray) -> None:
            rows = out.reshape(-1, mean.size)
            np.subtract(numbers.reshape(rows.shape), mean, out=rows, dtype=work)
            np.divide(rows, std, out=rows)

        return _increasing(schema, dtype, work, formula, mean.size)


class Log1p(Operator):
    """`log(1 + x)`, with the dtypes of `Normalize`. A value of -1 or less raises.

    >>> Log1p("views")({"views": [0, None]})["views"].to_pylist()
    [0.0, None]
    """

    def __init__(self, columns: Names, *, dtype: Any = None, into: str | None = None) -> None:
        super().__init__(columns, into, dtype=_float_name(dtype))

    def step(self, schema: ColumnSchema, **settings: Any) -> Step:
        self.require(schema, NUMBER_KINDS, "numbers")
        dtype, work = _floats(schema, settings["dtype"])
        return _increasing(schema, dtype, work, lambda x, out: np.log1p(x, out=out, dtype=work))


class Clip(Operator):
    """Values limited to `min` and `max`, in their own dtype. Each may be a dict by column.

    >>> Clip("age", min=0, max=99)({"age": [-1, 31, 200]})["age"].to_pylist()
    [0, 31, 99]
    """

    def __init__(
        self, columns: Names, min: Any = None, max: Any = None, *, into: str | None = None
    ) -> None:
        if min is None and max is None:
            raise ValueError("Clip needs min, max or both")
        super().__init__(columns, into, min=each(min, _bound), max=each(max, _bound))

    def step(self, schema: ColumnSchema, **settings: Any) -> Step:
        self.require(schema, ("int", "uint", "float"), "numbers")
        low, high, storage = settings["min"], settings["max"], schema.dtype.storage
        if low is not None and high is not None and low > high:
            raise SchemaError(f"{schema.name!r} has min={low} above max={high}", "Swap them.")
        least, most = -math.inf, math.inf
        if schema.dtype.is_integer:
            least, most = np.iinfo(storage).min, np.iinfo(storage).max
        # A bound beyond all that the dtype holds limits nothing.
        low = None if low is None or low <= least else fill_value(schema, NUMPY, low)
        high = None if high is None or high >= most else fill_value(schema, NUMPY, high)
        limits = [storage.type(y if x is None else x) for x, y in ((low, least), (high, most))]

        def limited(end: float | None, otherwise: float | None) -> float | None:
            if end is None:
                return otherwise
            return min(max(end, least if low is None else low), most if high is None else high)

        def compute(values: Values) -> HostArray:
            out = empty(values.array.shape, storage)
            values.array.clip(*limits, out=out)
            return out

        old = _domain(schema)
        new = succeeding(schema, schema.dtype, limited(old.min, low), limited(old.max, high))
        return elementwise(schema, new, compute, keeps_padding=True)


class _Moments:
    """Merged as Chan, Golub and LeVeque do, which stays accurate far from zero."""

    count, mean, squares = 0, 0.0, 0.0

    def add(self, values: Values) -> None:
        numbers = values.array.astype(_FLOAT64)
        if values.absent is not None:
            numbers[values.absent] = np.nan
        if (infinite := np.isinf(numbers)).any():
            raise values.refusal(infinite, "so it has no mean", "Clip it first.")
        if len(numbers := numbers[~np.isnan(numbers)]):
            # From the first value, so that a constant column has no spread from rounding.
            origin = float(numbers[0])
            numbers -= origin
            total, shift = self.count + len(numbers), origin + float(numbers.mean()) - self.mean
            self.squares += (float(numbers.var()) + shift**2 * self.count / total) * len(numbers)
            self.mean += shift * (len(numbers) / total)
            self.count = total


def _increasing(
    old: ColumnSchema,
    dtype: DType,
    work: np.dtype[Any],
    formula: Callable[[HostArray, HostArray], object],
    width: int = 1,
) -> Step:
    """The step for `formula(numbers, out)`, which increases, and takes `width` values at a time."""

    def apply(numbers: HostArray) -> HostArray:
        formula(numbers, out := empty(numbers.shape, work))
        return out if work == dtype.storage else aligned_copy(out, dtype.storage)

    strictly = np.errstate(all="raise", under="ignore")(apply)

    def compute(values: Values) -> HostArray:
        numbers = values.blanked()
        try:
            return strictly(numbers)
        except FloatingPointError:
            with np.errstate(all="ignore"):
                result = apply(numbers)
        wrong = (np.isnan(result) & ~np.isnan(numbers)) | (np.isinf(result) & ~np.isinf(numbers))
        if (wrong := wrong if values.absent is None else wrong & ~values.absent).any():
            raise values.refusal(wrong, f"which gives no finite {dtype}", "Clip it first.")
        return result

    def moved(end: float | None, pick: Callable[[HostArray], Any]) -> float | None:
        with np.errstate(all="ignore"):
            result = math.nan if end is None else float(pick(apply(np.full(width, end, work))))
        return result if math.isfinite(result) else None

    low, high, _ = _domain(old)
    new = succeeding(old, dtype, moved(low, np.min), moved(high, np.max))
    new = new if Tags.EMBEDDING in new.tags else new.with_tags(Tags.CONTINUOUS)
    return elementwise(old, new, compute, keeps_padding=True)


def _domain(schema: ColumnSchema) -> Domain:
    return schema.int_domain or schema.float_domain or Domain()


def _floats(schema: ColumnSchema, asked: str | None) -> tuple[DType, np.dtype[Any]]:
    """The result's dtype, and the one to compute in: a timestamp's digits do not fit float32."""
    dtype = DType(asked or (schema.dtype if schema.dtype.is_float else "float32"))
    is_narrow = all(holds_all(_FLOAT32, x.storage) for x in (dtype, schema.dtype))
    return dtype, _FLOAT32 if is_narrow else _FLOAT64


def _per_value(schema: ColumnSchema, *statistics: HostArray) -> list[HostArray]:
    """Each spread over all the fixed axes, because numpy is slow along a last axis of 3."""
    if not any(x.ndim for x in statistics):
        return list(statistics)
    fixed = schema.shape.as_tuple[schema.shape.ragged_rank + 1 :]
    try:
        return [np.broadcast_to(x, fixed).ravel() for x in statistics]  # type: ignore[arg-type]
    except ValueError:
        raise SchemaError(
            f"{schema.name!r} has the shape {schema.shape.as_tuple}, whose last axes do not fit "
            f"a mean and std of the shapes {[x.shape for x in statistics]}",
            "Give numbers, or arrays that broadcast against its fixed axes.",
        ) from None


def _statistic(what: str, given: Any, above: float) -> HostArray:
    array = np.array(given, _FLOAT64)
    if not array.size or not (np.isfinite(array) & (array > above)).all():
        raise ValueError(f"{what} must be finite{' and above 0' * (above == 0)}, not {given!r:.60}")
    return array


def _bound(given: Any) -> Any:
    if given is not None and (not isinstance(given, Real) or math.isnan(given)):
        raise ValueError(f"min and max must be numbers, not {given!r:.60}")
    return given.item() if isinstance(given, np.generic) else given


def _float_name(dtype: Any) -> str | None:
    if dtype is not None and not DType(dtype).is_float:
        raise ConversionError(f"{DType(dtype)} cannot hold the results", "Give a float dtype.")
    return None if dtype is None else DType(dtype).name
