"""cuDF, through pylibcudf and Arrow's C Device interface. Its own Arrow stream copies to host."""

from __future__ import annotations

import sys
from types import SimpleNamespace
from typing import Any

import pyarrow as pa

from merlin_arrow.backends import get_backend
from merlin_arrow.backends.base import import_framework
from merlin_arrow.errors import ConversionError
from merlin_arrow.frames.pandas import columns_of
from merlin_arrow.schema import ColumnSchema
from merlin_arrow.table import device_export
from merlin_arrow.table.column import Column
from merlin_arrow.table.conform import conform
from merlin_arrow.table.construct import as_one
from merlin_arrow.table.device_import import DeviceArray, received
from merlin_arrow.table.leaves import from_arrow
from merlin_arrow.table.table import Record, Table
from merlin_arrow.table.transfer import refused_copy

# cuDF lacks these dtypes. The others hold all their values.
_WIDER = {"float16": "float32", "bfloat16": "float32"}


def unwrap(data: Any) -> Any:
    """A frame as a dict, with its index if that has a name; a series or index as an array."""
    cudf = sys.modules["cudf"]
    if isinstance(data, cudf.MultiIndex):
        data = data.to_frame(index=False)
    if isinstance(data, cudf.DataFrame):
        return columns_of(cudf, data, _values)
    return _values(cudf, data) if isinstance(data, cudf.Series | cudf.Index) else data


def _values(cudf: Any, series: Any) -> Column:
    array = _array(cudf, series)
    return as_one("column", from_arrow(pa.field("column", array.type), array))


def _array(cudf: Any, series: Any) -> DeviceArray:
    # While this copy is alive, cuDF copies the memory before it writes to it.
    series, dtype = series.copy(deep=False), series.dtype
    column, _ = series.to_pylibcudf()
    is_coded = isinstance(dtype, cudf.CategoricalDtype)
    meant = None if is_coded else _arrow_type(dtype)
    if "bool" in str(meant or dtype):
        column = column.copy()  # so that the bits, which are packed anew, have no offset to mind
    producer = SimpleNamespace(__arrow_c_device_array__=column.__arrow_c_device_array__, of=series)
    _, array = received("column", producer)
    assert isinstance(array, DeviceArray)
    if is_coded:  # of which pylibcudf has only the codes
        array.dictionary = _array(cudf, dtype.categories)
        array.type = pa.dictionary(array.type, array.dictionary.type)
    else:
        array.type = _named(array.type, meant)
    return array


def _arrow_type(dtype: Any) -> pa.DataType | None:
    if hasattr(dtype, "tz"):
        return pa.timestamp(dtype.unit, str(dtype.tz))
    return dtype.to_arrow() if hasattr(dtype, "to_arrow") else getattr(dtype, "pyarrow_dtype", None)


def _named(held: pa.DataType, meant: pa.DataType | None) -> pa.DataType:
    """`held` with what libcudf does not keep: the names of fields, time zones and precision."""
    meant = getattr(meant, "storage_type", meant)
    if meant is None or meant.num_fields != held.num_fields:
        return held
    if pa.types.is_struct(held):
        pairs = zip(held, meant, strict=True)
        return pa.struct([(new.name, _named(old.type, new.type)) for old, new in pairs])
    if held.num_fields:
        lists = pa.large_list if pa.types.is_large_list(held) else pa.list_
        return lists(_named(held.value_type, meant.value_type))
    if pa.types.is_timestamp(held) and pa.types.is_timestamp(meant):
        return pa.timestamp(held.unit, meant.tz)
    return meant if pa.types.is_decimal(held) and held.id == meant.id else held


def to_frame(table: Table, copy: bool | None, detach: bool) -> Any:
    cudf, plc = (import_framework(name, "cudf-cu12") for name in ("cudf", "pylibcudf"))
    device = get_backend("cupy").default_device()  # which is cuDF's too
    held = [_held(column, device, copy, detach) for column in table.columns]
    columns, fields = [], []
    for field, node in device_export.exported(held, device):
        try:
            columns.append(plc.Column.from_arrow(device_export.Offer(field, node, device)))
        except (TypeError, ValueError, RuntimeError) as error:
            raise ConversionError(f"cuDF cannot hold {field.name!r}: {error}") from error
        fields.append(field)
    names = _child_names(pa.struct(fields))
    frame = cudf.DataFrame.from_pylibcudf(
        plc.Table(columns), {"columns": list(names), "child_names": names}
    )
    for field in fields:
        if zone := getattr(field.type, "tz", None):
            frame[field.name] = frame[field.name].dt.tz_localize("UTC").dt.tz_convert(zone)
    return frame


def to_series(column: Column, copy: bool | None, detach: bool) -> Any:
    name = column.schema.name
    alone = [column.described(column.schema.evolve(parents=()))]
    frame = to_frame(Table(column.leaves() if isinstance(column, Record) else alone), copy, detach)
    return frame[name] if name in frame.columns else frame.to_struct(name)


def _child_names(kind: pa.DataType) -> dict[str, Any]:
    return {
        field.name: _child_names(field.type) for field in map(kind.field, range(kind.num_fields))
    }


def _held(column: Column, device: str, copy: bool | None, detach: bool) -> Column:
    """`column` in CuPy, with a dtype that cuDF has, and with no fixed lists and no maps."""
    schema, name = column.schema, column.schema.name
    if schema.dtype.kind == "binary" or schema.dtype.name.startswith(
        ("time32", "time64", "date64")
    ):
        raise ConversionError(f"cuDF cannot hold {name!r}, which is {schema.dtype}", "Cast it.")
    if getattr(schema.dtype.arrow, "tz", None) and (schema.is_list or schema.parents):
        raise ConversionError(
            f"cuDF has no time zones inside lists or records, as {name!r} has",
            "Cast it to a timestamp without a zone.",
        )
    if copy is False and len(column) and (schema.dtype.name in (*_WIDER, "bool", "date32")):
        raise refused_copy(name, f"{schema.dtype} is converted on the way to cuDF")
    if schema.dtype.name in _WIDER:
        wide = ColumnSchema.plain(name, _WIDER[schema.dtype.name])
        column = column.to(detach=detach).conformed(wide)
    column = column.to("cupy", device, copy, detach)
    found = column.schema
    parents = tuple(parent._replace(kind="struct") for parent in found.parents)
    wanted = found.with_shape((None,) * len(found.shape)).evolve(parents=parents, origin=None)
    return Column(wanted, conform(column.layout, column.framework, found, wanted), column.framework)
