import nanoarrow as na
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import merlin_arrow as ma
from tests.support import lists, native

ROWS = [
    {"id": 1, "s": {"a": 1.5, "b": ["x"]}},
    {"id": 2, "s": None},
    {"id": 3, "s": {"a": None, "b": []}},
]


def declared(data, **schema):
    return ma.table({"x": data}, ma.Schema([ma.ColumnSchema("x", **schema)]))


@pytest.fixture
def table():
    return ma.table(pa.Table.from_pylist(ROWS))


def test_reads_like_a_mapping_but_counts_rows(table):
    assert list(table.keys()) == [name for name, _ in table.items()] == ["id", "s.a", "s.b"]
    assert (len(table), "s" in table, "a" in table) == (3, True, False)
    assert table[1:].to_pylist() == ROWS[1:]
    assert table[::-1].to_pylist() == ROWS[::-1]
    with pytest.raises(ma.SchemaError, match="Did you mean 'id'"):
        table["idd"]


def test_structs_are_groups_of_columns(table):
    assert table["s"].to_pylist() == [row["s"] for row in ROWS]
    assert table["s.a"].to_pylist() == [1.5, None, None]
    assert table.group("s").to_pylist()[0] == {"a": 1.5, "b": ["x"]}
    assert table.select("s.b", "id").to_pylist()[:2] == [
        {"s": {"b": ["x"]}, "id": 1},
        {"s": None, "id": 2},
    ]
    assert ma.table({"t": table["s"]}).to_pylist() == [{"t": row["s"]} for row in ROWS]


def test_fields_that_no_longer_line_up_keep_their_own_rows():
    table = ma.table({"s": [[{"a": 1, "b": 2}], [{"a": 3, "b": 4}, {"a": 5, "b": 6}]]})
    mixed = ma.concat([table.select("s.a"), table.select("s.b").take([1, 0])], axis="columns")
    assert mixed.to_arrow().to_pydict() == {"s.a": [[1], [3, 5]], "s.b": [[4, 6], [2]]}


@pytest.mark.parametrize("make", [pl.from_arrow, na.ArrayStream, lambda t: t.to_batches()[0]])
def test_any_arrow_producer(make):
    assert ma.table(make(pa.Table.from_pylist(ROWS))).to_pylist() == ROWS


def test_a_dict_is_a_group():
    table = ma.table({"s": {"a": np.arange(2), "t": {"b": [[1], []]}}})
    assert list(table) == ["s.a", "s.t.b"]
    assert table["s"].to_pylist() == [{"a": 0, "t": {"b": [1]}}, {"a": 1, "t": {"b": []}}]


def test_numpy_arrays_that_are_not_plain_numbers():
    table = ma.table(
        {
            "masked": np.ma.masked_array([[1, 2]], [[False, True]]),
            "bytes": np.array([b"a\0b"]),
            "text": np.array([["é", "x"]]),
            "time": np.array(["NaT"], "M8[s]"),
        }
    )
    expected = {"masked": [1, None], "bytes": b"a\0b", "text": ["é", "x"], "time": None}
    assert table.to_pylist() == [expected]


def test_writes_never_reach_a_pandas_frame():
    frame = pd.DataFrame({"a": [1, 2], "b": pd.array([3, 4], "Int64")})
    for tensor in ma.table(frame).to("torch").to_dict().values():
        tensor.zero_()
    assert frame.to_dict("list") == {"a": [1, 2], "b": [3, 4]}


def test_construction_is_checked():
    for not_rows in ("text", {1, 2}, {}, np.array(1)):
        with pytest.raises(ma.ConversionError, match="'a'"):
            ma.table({"a": not_rows})
    with pytest.raises(ma.SchemaError, match="'a' has 2, 'b' has 1"):
        ma.table({"a": [1, 2], "b": [1]})
    with pytest.raises(ma.SchemaError, match=r"Two columns are named 's\.a'"):
        ma.table({"s": [{"a": 1}], "s.a": [2]})
    with pytest.raises(ma.ConversionError, match="'a'"):
        ma.table({"a": [1, "x"]})
    with pytest.raises(TypeError, match="not a table"):
        ma.table([1, 2])


@pytest.mark.parametrize(
    ("indices", "error"), [([3], IndexError), ([-1], IndexError), ([True], TypeError)]
)
def test_take_checks_its_indices(table, indices, error):
    with pytest.raises(error):
        table.take(indices)


def test_concat_matches_by_name_and_never_promotes(backend):
    first = ma.table({"a": [1], "b": [[1.0]]}).to(backend)
    joined = ma.concat([first, ma.table({"b": [[2.0, None]], "a": [2]})])
    assert joined.to_pylist() == [{"a": 1, "b": [1.0]}, {"a": 2, "b": [2.0, None]}]
    assert joined["b"].backend == backend
    with pytest.raises(ma.SchemaError, match=r"'a' is int64 .* float64"):
        ma.concat([first, ma.table({"a": [0.5], "b": [[1.0]]})])
    with pytest.raises(ma.SchemaError, match=r"\['b'\]"):
        ma.concat([first, first.select("a")])


def test_concat_widens_length_bounds():
    parts = [declared([[1] * n], dims=(None, (n, n + 1))) for n in (1, 4)]
    assert ma.concat(parts).schema["x"].shape == (None, (1, 5))


def test_a_declared_width_makes_a_matrix(backend):
    column = ma.column([[1.0, 2.0], None, [3.0, None]]).to(backend)
    for shape in ({"dims": (None, 2)}, {"is_list": True, "is_ragged": False}):
        table = declared(column, dtype="int32", tags="mine", **shape)
        assert table.schema["x"] == ma.ColumnSchema("x", dtype="int32", dims=(None, 2), tags="mine")
        assert table["x"].to_pylist() == [[1, 2], None, [3, None]]
        assert lists(table.to_dict(fill=9)) == {"x": [[1, 2], [9, 9], [3, 9]]}


def test_a_false_width_names_the_row():
    with pytest.raises(ma.SchemaError, match=r"'x' has a list of 1 .*\(row 1\)"):
        declared([[1, 2], [3], [4, 5, 6], [7, 8]], dims=(None, 2))
    with pytest.raises(ma.SchemaError, match=r"\(row 2\)"):
        declared([[[1, 2]], [], [[3, 4], [5]]], dims=(None, None, 2))


@given(
    rows=st.lists(
        st.none()
        | st.lists(st.none() | st.sampled_from([[1, None, 3], [4, 5, 6]]), min_size=2, max_size=2)
    ),
    shapes=st.lists(st.tuples(st.sampled_from([2, None]), st.sampled_from([3, None])), max_size=3),
    dtype=st.sampled_from([pa.int8(), pa.string()]),
)
def test_changing_between_fixed_and_ragged_keeps_the_rows(rows, shapes, dtype):
    array = pa.array(rows, pa.list_(pa.list_(pa.int8()))).cast(pa.list_(pa.list_(dtype)))
    column = ma.column(array)
    for shape in shapes:
        column = declared(column, dims=(None, *shape))["x"]
        column.to_arrow().validate(full=True)
        assert (column.shape[1:], column.to_pylist()) == (shape, array.to_pylist())


@pytest.mark.parametrize(
    ("value", "source", "target"),
    [
        (128, "int64", "int8"),
        (-1, "int8", "uint64"),
        (2**63, "uint64", "int64"),
        (2**24 + 1, "int32", "float32"),
        (2**63 - 1, "int64", "float64"),
        (2.0**63, "float64", "int64"),
        (0.5, "float32", "int32"),
        (np.nan, "float64", "int64"),
        (1e200, "float64", "float32"),
        (2, "int8", "bool"),
        (257, "int16", "bfloat16"),
    ],
)
def test_casts_that_would_lose_a_value_raise(value, source, target):
    assert declared(np.array([0, 1], source), dtype=target)["x"].to_pylist() == [0, 1]
    with pytest.raises(ma.ConversionError, match=r"'x' holds .*\(row 1\)"):
        declared(np.array([0, value], source), dtype=target)


def test_casts_of_times_and_text():
    assert declared([["1"], None], dtype="int8")["x"].to_pylist() == [[1], None]
    seconds = pa.array([1, 2], pa.timestamp("s"))
    assert declared(seconds, dtype="timestamp[ms]")["x"].values.tolist() == [1000, 2000]
    with pytest.raises(ma.ConversionError, match="'x' cannot be cast"):
        declared(pa.array([1], pa.timestamp("ms")), dtype="timestamp[s]")


def test_columns_may_be_in_different_frameworks():
    names = ["torch", "tensorflow", "jax"]
    table = ma.table({name: native(name, np.arange(3, dtype=np.int32)) for name in names})
    taken = table.take([2, 0])
    assert [column.backend for column in taken.columns] == names
    assert lists(taken.to_dict()) == {name: [2, 0] for name in names}
