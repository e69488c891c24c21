"""pandas, whose own way to Arrow turns NaN into null, and back, integers into floats."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa

from merlin_arrow.backends.base import import_framework
from merlin_arrow.errors import ConversionError, SchemaError
from merlin_arrow.schema.dtype import NUMBER_KINDS
from merlin_arrow.table.column import Column
from merlin_arrow.table.layout import OWN
from merlin_arrow.table.rows import Cells, Fields
from merlin_arrow.table.table import Table
from merlin_arrow.table.transfer import refused_copy

Values = Callable[[Any, Any], Any]


def unwrap(data: Any) -> Any:
    """A frame as a dict, with its index if that has a name; a series or index as an array."""
    pd = sys.modules["pandas"]
    if isinstance(data, pd.DataFrame):
        return columns_of(pd, data, _values)
    if isinstance(data, pd.MultiIndex):
        return columns_of(pd, data.to_frame(index=False), _values)
    if isinstance(data, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        return _values(pd, data.copy(deep=False) if isinstance(data, pd.Series) else data)
    return data


def columns_of(pd: Any, frame: Any, values: Values) -> dict[str, Any]:
    """For a frame of pandas, or of a library `pd` that follows it."""
    columns = Fields()
    for label, series in frame.items():
        name = ".".join(filter(None, map(str, label))) if isinstance(label, tuple) else str(label)
        if name in columns:
            raise SchemaError(f"Two columns are named {name!r}", "Rename one of them.")
        columns[name] = _named_values(pd, series, name, values)
    for level, label in enumerate(frame.index.names):
        if label is None:
            continue
        index, name = frame.index.get_level_values(level), str(label)
        if name not in columns:
            columns[name] = _named_values(pd, index, name, values)
        elif label not in frame or not index.equals(pd.Index(frame[label])):
            raise SchemaError(
                f"The index and a column are both named {name!r}, but differ", "Rename one of them."
            )
    return columns


def _named_values(pd: Any, series: Any, name: str, values: Values) -> Any:
    try:
        return values(pd, series)
    except ConversionError as error:
        error.place = f"column {name!r}"
        raise


def _values(pd: Any, series: Any) -> Any:
    """`series` is ours alone. While it is alive, pandas copies its memory before writing to it."""
    if pd.__version__.startswith(("1.", "2.")):  # which write in place
        series = series.copy()
    dtype = series.dtype
    if isinstance(dtype, np.dtype | pd.SparseDtype) and dtype.kind not in "Mm":
        host = np.asarray(getattr(series, "values", series))
        if host.dtype.kind == "O":
            rows = host.tolist()
            kinds = set(map(type, rows))
            if any(issubclass(kind, float | np.floating) for kind in kinds):
                # Among objects, NaN stands for a missing row.
                return np.where(pd.isna(host), np.array(None), host).tolist()
            return Cells(rows, kinds)
        interface = host.__array_interface__
        interface["data"] = interface["data"][0], True
        return np.asarray(SimpleNamespace(__array_interface__=interface, owners=(host, series)))
    try:
        array = pa.array(series)
    except pa.ArrowException as error:
        raise ConversionError(f"pandas' {dtype} cannot be read: {error}") from error
    if isinstance(array, pa.NumericArray):
        validity, data = array.buffers()
        claimed = pa.foreign_buffer(data.address, data.size, (data, series))
        array = pa.Array.from_buffers(
            array.type, len(array), [validity, claimed], offset=array.offset
        )
    # Through the C interface the buffers are read-only, so no write can reach the frame.
    chunks = array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])
    return SimpleNamespace(__arrow_c_stream__=chunks.__arrow_c_stream__)


def check_alignment(data: Mapping[Any, Any]) -> None:
    """Refuse series that pandas would pair by label, and we by position, with different results."""
    series = [(name, x.index) for name, x in data.items() if hasattr(x, "iloc") and x.ndim == 1]
    for name, index in series[1:]:
        first, labels = series[0]
        if len(index) == len(labels) and not index.equals(labels) and index.isin(labels).all():
            raise SchemaError(
                f"{first!r} and {name!r} have the same index labels in different orders",
                "Join them with pandas to pair rows by label, or pass .array to pair by position.",
            )


def to_frame(table: Table, copy: bool | None, detach: bool) -> Any:
    pd = import_framework("pandas")
    roots = dict.fromkeys(column.schema.root for column in table.columns)
    arrays = {name: _array(pd, table[name], copy, detach) for name in roots}
    return pd.DataFrame(arrays, copy=False)


def to_series(column: Column, copy: bool | None, detach: bool) -> Any:
    pd = import_framework("pandas")
    return pd.Series(_array(pd, column, copy, detach), name=column.schema.name, copy=False)


def _array(pd: Any, column: Column, copy: bool | None, detach: bool) -> Any:
    schema, dtype = column.schema, column.schema.dtype
    is_time = dtype.name.startswith(("timestamp", "duration"))
    if schema.is_list or not (is_time or dtype.kind in NUMBER_KINDS):
        array = column.to_arrow(copy=copy, detach=detach)
        if dtype.name == "string" and not schema.is_list:
            return pd.array(array.cast(dtype.arrow), pd.StringDtype("pyarrow", na_value=np.nan))
        return pd.arrays.ArrowExtensionArray(array)
    values, _, masks = column.to("numpy", copy=copy, detach=detach).layout
    present = masks.get((0, OWN))
    is_narrow = dtype.name == "bfloat16" or (is_time and values.itemsize < 8)
    if present is not None and (is_time or dtype.name == "float16"):
        array = column.to_arrow(copy=copy, detach=detach)
        return array.to_pandas().array if is_time else pd.arrays.ArrowExtensionArray(array)
    if is_narrow or not values.flags.writeable:
        if copy is False and len(values):
            reason = "pandas lacks its dtype" if is_narrow else "its memory is read-only"
            raise refused_copy(schema.name, reason)
        values = values.astype(np.int64 if is_time else dtype.arrow.to_pandas_dtype())
    if is_time:
        times = pd.array(
            values.view(f"{'M' if hasattr(dtype.arrow, 'tz') else 'm'}8[{dtype.arrow.unit}]"),
            copy=False,
        )
        zoned = getattr(dtype.arrow, "tz", None)
        return times.view(dtype.arrow.to_pandas_dtype()) if zoned else times
    if present is None:
        return values
    masked = {"bool": pd.arrays.BooleanArray, "float": pd.arrays.FloatingArray}
    return masked.get(dtype.kind, pd.arrays.IntegerArray)(values, ~present)
