"""Every Arrow layout, through every framework and row operation, against plain lists."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import merlin_arrow as ma
from tests import oracle, samples
from tests.oracle import rows_of
from tests.support import lists

FORMS = {
    "whole": lambda a: pa.chunked_array([a]),
    "sliced": lambda a: pa.chunked_array([a.slice(1, 3)]),
    "chunked": lambda a: pa.chunked_array([a.slice(2), a.slice(0, 0), a.slice(0, 1), a]),
    "empty": lambda a: pa.chunked_array([a.slice(2, 0)]),
    "no chunks": lambda a: pa.chunked_array([], a.type),
}


def exported(table):
    arrow = table.to_arrow()
    arrow.validate(full=True)
    return rows_of(arrow["x"])


@pytest.mark.parametrize("name", samples.SAMPLES)
def test_samples(name, backend):
    for form in FORMS.values():
        source = pa.table({"x": form(samples.SAMPLES[name])})
        table = ma.table(source).to(backend)
        assert exported(table) == rows_of(source["x"])
        oracle.assert_tensors(table.to_dict(mask="x"), source, backend)


@pytest.mark.parametrize("name", samples.SAMPLES)
def test_samples_as_columns_keep_their_arrow_type(name):
    array = samples.SAMPLES[name]
    column, rows = ma.column(array), array.to_pylist() if "ns" not in name else None
    is_encoded = name.startswith(("dictionary", "run-end"))
    assert is_encoded or column.to_arrow().type == array.type
    assert rows is None or column.to_pylist() == rows
    picked = column.to("torch").take([4, 1, 0]).slice(1)
    assert rows_of(picked.to_arrow()) == [rows_of(array)[i] for i in (1, 0)]


@given(array=samples.arrays(), data=st.data())
def test_any_nesting(array, data, backend):
    source, rows = pa.table({"x": array}), rows_of(array)
    table = ma.table(source).to(backend)
    assert exported(table) == rows
    oracle.assert_tensors(table.to_dict(mask="x"), source, backend)

    start, length = data.draw(st.tuples(st.integers(0, 9), st.integers(0, 9)))
    picks = data.draw(st.lists(st.sampled_from(range(len(rows))), max_size=6)) if rows else []
    joined = ma.concat([table.slice(start, length), table.take(picks), ma.table(source)])
    assert exported(joined) == rows[start : start + length] + [rows[i] for i in picks] + rows


def test_slices_do_not_lose_their_offset(backend):
    fixed = pa.array([[10, 11], [20, 21], [30, 31]], pa.list_(pa.int64(), 2))
    table = ma.table(pa.table({"f": fixed, "r": [[1], [2, 3], [4, 5, 6]]}).slice(1, 2))
    assert lists(table.to(backend).to_dict()) == {
        "f": [[20, 21], [30, 31]],
        "r__values": [2, 3, 4, 5, 6],
        "r__offsets": [0, 2, 5],
    }


def test_bit_packed_booleans(backend):
    bits, expected = pa.array([i % 3 == 0 for i in range(11)]), [i % 3 == 0 for i in range(3, 10)]
    for array in (bits.slice(3, 7), pa.ListArray.from_arrays([3, 10], bits)):
        column = ma.column(array)
        values = np.asarray(column.to(backend).values)
        assert (values.tolist(), values.dtype) == (expected, np.bool_)
        assert column.to(backend).to_arrow() == array
        with pytest.raises(ma.CopyError, match="bits"):
            column.to(backend, copy=False)


def test_nested_lists_keep_every_level(backend):
    pairs = pa.array([[[1, 2]], [[3, 4], [5, 6]]], pa.list_(pa.list_(pa.float32(), 2)))
    assert lists(ma.table({"a": [[[1], [2, 3]], [], [[4]]]}).to(backend).to_dict()) == {
        "a__values": [1, 2, 3, 4],
        "a__offsets": [0, 2, 2, 3],
        "a__offsets_1": [0, 1, 3, 4],
    }
    column = ma.column(pairs).to(backend)
    assert (tuple(column.values.shape), np.asarray(column.offsets).tolist()) == ((3, 2), [0, 1, 3])
    assert column.shape == (2, None, 2)


@pytest.mark.parametrize("permutation", [None, [0, 2, 1], [2, 0, 1], [1, 2, 0]])
def test_fixed_shape_tensors_have_their_logical_shape(permutation, backend):
    stored = np.arange(4 * 24, dtype=np.int32).reshape(4, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.int32(), [2, 3, 4], permutation=permutation)
    storage = pa.FixedSizeListArray.from_arrays(
        stored.ravel(), 24, mask=pa.array([0, 0, 1, 0]).cast("bool")
    )
    array = kind.wrap_array(storage).slice(1)
    logical = stored[1:].transpose(0, *(axis + 1 for axis in permutation or range(3))).copy()
    logical[1] = -1
    table = ma.table({"x": array}).to(backend)
    assert lists(table.to_dict(fill=-1)) == {"x": logical.tolist()}
    assert table["x"].to_arrow() == array


def test_an_empty_list_array_may_have_no_offsets():
    array = pa.Array.from_buffers(
        pa.list_(pa.int8()), 0, [None, None], children=[pa.array([], "int8")]
    )
    assert ma.column(array).offsets.tolist() == [0]


@pytest.mark.parametrize("offsets", [[0, 2, 5], [0, 2, 1, 3], [1, 3], [0, 2], [], [0.0, 3.0]])
def test_bad_offsets_raise_at_construction(offsets):
    with pytest.raises(ma.SchemaError, match="offsets of 'a'"):
        ma.table({"a": (np.arange(3), np.array(offsets))})


def test_arrow_offsets_that_decrease_raise():
    with pytest.raises(ma.SchemaError, match=r"fall from 2 to 1 \(row 1\)"):
        ma.column(pa.ListArray.from_arrays([0, 2, 1, 3], [1, 2, 3]))


def test_offsets_widen_and_never_wrap():
    # Lists of empty rows have long offsets and no memory behind them.
    column = ma.column(np.empty((2**31, 0), np.int8), [0, 2**31])
    with pytest.raises(ma.ConversionError, match=r"2,147,483,648 values.*x64"):
        column.to("jax")
    half = ma.table({"x": pa.ListArray.from_arrays([0, 1_100_000_000], pa.nulls(1_100_000_000))})
    both = ma.concat([half, half])["x"]
    assert both.offsets.tolist() == [0, 1_100_000_000, 2_200_000_000]
    assert both.to_arrow().offsets.to_pylist() == [0, 1_100_000_000, 2_200_000_000]
