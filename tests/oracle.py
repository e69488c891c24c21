"""What a tensor dict must hold, worked out from plain Python lists. Uses none of the package."""

import math

import numpy as np
import pyarrow as pa

T = pa.types


def plain_type(kind):
    """Times as integers, dictionaries decoded, extensions as their storage."""
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    if T.is_dictionary(kind) or T.is_run_end_encoded(kind):
        return plain_type(kind.value_type)
    return kind


def python_value(scalar):
    """Like as_py(), but with times as integers and map entries as dicts."""
    if not scalar.is_valid:
        return None
    kind = scalar.type
    if kind != plain_type(kind):
        return python_value(scalar.value)
    if T.is_map(kind):
        return [{"key": python_value(e[0]), "value": python_value(e[1])} for e in scalar.values]
    if T.is_struct(kind):
        return {field.name: python_value(scalar[i]) for i, field in enumerate(kind)}
    if T.is_nested(kind):
        return [python_value(item) for item in scalar.values]
    return scalar.value if T.is_temporal(kind) else scalar.as_py()


def leaves(name, kind, steps=()):
    """(name, type, steps): a step is a field name, a fixed size, or None for a ragged list."""
    kind = plain_type(kind)
    if T.is_map(kind):
        kind = pa.list_(pa.struct({"key": kind.key_type, "value": kind.item_type}))
    if T.is_struct(kind):
        for field in kind:
            yield from leaves(f"{name}.{field.name}", field.type, (*steps, field.name))
    elif T.is_nested(kind):
        yield from leaves(name, kind.value_type, (*steps, getattr(kind, "list_size", None)))
    else:
        yield name, kind, steps


def is_text(kind):
    return "string" in str(kind) or "binary" in str(kind)


def numpy_dtype(kind):
    if is_text(kind) or T.is_decimal(kind) or T.is_null(kind):
        return np.dtype(object)
    return np.dtype(f"int{kind.bit_width}" if T.is_temporal(kind) else kind.to_pandas_dtype())


def masked_tensors(table, backend):
    """The dict for `table` when every column is in `mask=`, as numpy arrays."""
    expected = {}
    for field, column in zip(table.schema, table.columns, strict=True):
        rows = [python_value(scalar) for scalar in column]
        for name, kind, steps in leaves(field.name, field.type):
            ragged = max((i + 1 for i, step in enumerate(steps) if step is None), default=0)
            flat, levels, shape = rows, 0, [len(rows)]
            for i, step in enumerate(steps):
                if isinstance(step, str):
                    flat = [None if record is None else record[step] for record in flat]
                    continue
                flat = [[None] * (step or 0) if row is None else row for row in flat]
                if i < ragged:
                    offsets = np.cumsum([0, *map(len, flat)], dtype=np.int64)
                    expected[f"{name}__offsets" + (f"_{levels}" if levels else "")] = offsets
                    levels, shape = levels + 1, [offsets[-1]]
                else:
                    shape.append(step)
                flat = [item for row in flat for item in row]
            dtype = numpy_dtype(kind)
            values = np.empty(len(flat), dtype)
            values[:] = [_element(item, kind, dtype, backend) for item in flat]
            expected[f"{name}__values" if ragged else name] = values.reshape(shape)
            present = np.array([item is not None for item in flat], bool)
            expected[f"{name}__mask"] = present.reshape(shape)
    return expected


def _element(item, kind, dtype, backend):
    if backend == "tensorflow" and is_text(kind):
        blank = bytes(kind.byte_width if T.is_fixed_size_binary(kind) else 0)
        return blank if item is None else item.encode() if isinstance(item, str) else item
    return 0 if item is None and dtype.kind != "O" else item


def assert_tensors(got, table, backend):
    expected = masked_tensors(table, backend)
    assert got.keys() == expected.keys()
    for key, want in expected.items():
        have = np.asarray(got[key])
        assert (key, have.dtype, have.shape) == (key, want.dtype, want.shape)
        if want.dtype.kind == "f":
            assert np.array_equal(have, want, equal_nan=True), key
            assert np.array_equal(np.signbit(have[have == 0]), np.signbit(want[want == 0])), key
        else:
            assert have.tolist() == want.tolist(), key
        if want.dtype.kind != "O":
            assert type(got[key]).__module__.startswith(backend), key


def rows_of(data):
    """Comparable rows of an Arrow array or table: exact for times, and with NaN equal to NaN."""
    if isinstance(data, pa.Table):
        return {name: rows_of(data[name]) for name in data.column_names}
    return [_comparable(python_value(scalar)) for scalar in data]


def _comparable(value):
    if isinstance(value, list):
        return [_comparable(item) for item in value]
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    return "NaN" if isinstance(value, float) and math.isnan(value) else value
