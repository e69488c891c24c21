"""Data as people have it."""

import array
import collections
import datetime
import sys
from decimal import Decimal

import duckdb
import jax.numpy as jnp
import nanoarrow as na
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import tensorflow as tf
import torch
from hypothesis import given

import merlin_arrow as ma
from tests import samples
from tests.oracle import rows_of
from tests.support import framework_of, lists, native, pointer

ROWS = [[1, 2], [], [3]]
DAY = datetime.date(2020, 1, 1)
NOON = datetime.datetime(2020, 1, 1, 12)


@pytest.mark.parametrize(
    ("rows", "dtype", "expected"),
    [
        ([1, None, 2**63 - 1], "int64", None),
        ([2**64 - 1, None, 0], "uint64", None),
        ([[2**64 - 1], []], "uint64", None),
        ([1, 0.5], "float64", None),
        ([[1], [0.5]], "float64", None),
        ([[0.5], [1, None]], "float64", None),
        ([np.array([1], "f2"), None], "float16", [[1], None]),
        ([np.float32(0.5), None], "float32", None),
        ([1, pd.NA], "int64", [1, None]),
        ([[1, pd.NA], pd.NA], "int64", [[1, None], None]),
        ([(1, 2), [3], np.array([4])], "int64", [[1, 2], [3], [4]]),
        ([np.array([1], "i1"), np.array([300], "i2")], "int16", [[1], [300]]),
        ([np.array([2**60]), np.array([]), None], "int64", [[2**60], [], None]),
        ([np.array([1], ">i4"), np.array([2], ">i4")], "int32", [[1], [2]]),
        ([np.arange(4)[::-2]], "int64", [[3, 1]]),
        ([np.ma.masked_array([1, 2], [False, True])], "int64", [[1, None]]),
        ([np.array(["a"]), np.array(["bcd", ""])], "string", [["a"], ["bcd", ""]]),
        ([[np.array([1]), np.array([2, 3])], []], "int64", [[[1], [2, 3]], []]),
        ([np.array(1), np.array(2)], "int64", [1, 2]),
        ([torch.tensor(1), None, 2], "int64", [1, None, 2]),
        ([torch.tensor([1]), tf.constant([2], tf.int64), [3]], "int64", [[1], [2], [3]]),
        ([tf.constant(["a"]), tf.constant(["b", "c"])], "binary", [[b"a"], [b"b", b"c"]]),
        ([[DAY], None], "date32", None),
        ([NOON, pd.Timestamp(1), pd.NaT], "timestamp[ns]", [NOON, pd.Timestamp(1), None]),
        ([{"at": NOON, "n": [1]}, None, {"at": None, "n": None}], "struct", None),
        ([{"v": np.ones((1, 2))}, None], "struct", [{"v": [[1, 1]]}, None]),
        ([Decimal("1.5")], "decimal128(2, 1)", None),
        (range(3), "int64", [0, 1, 2]),
        (collections.deque([0.5]), "float64", [0.5]),
        (array.array("h", [1, 2]), "int16", [1, 2]),
        (np.array([1], "M8[h]"), "timestamp[s]", [datetime.datetime(1970, 1, 1, 1)]),
    ],
)
def test_python_rows(rows, dtype, expected):
    column = ma.column(rows)
    assert (column.schema.dtype.name, column.to_pylist()) == (dtype, expected or rows)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([2**53 + 1, 0.5], "9007199254740993"),
        ([np.array([2**53 + 1]), np.array([0.5])], "9007199254740993"),
        ([[0.5], [2**53 + 1]], "9007199254740993"),
        ([2**64], "too large"),
        ([DAY, NOON], "dates and datetimes"),
        ([[DAY], [NOON]], "dates and datetimes"),
        ([[1], 2], "cannot be read"),
        ([np.ones((1, 2)), np.ones((1, 3))], "beyond their first axis"),
        ([torch.ones(1, requires_grad=True), np.ones(1)], "gradients"),
        (torch.eye(2).to_sparse(), "to_dense"),
        (tf.sparse.eye(2), "sparse"),
        (np.ones(2, complex), "complex128"),
        (object(), "not rows"),
    ],
)
def test_rows_that_cannot_be_kept_raise(rows, cause):
    with pytest.raises(ma.Error, match=cause) as raised:
        ma.table({"x": rows})
    assert "'x'" in str(raised.value)


def test_a_list_of_embeddings_is_ragged_with_a_fixed_width(backend):
    rows = [np.full((n, 64), n, np.float32) for n in (2, 0, 1)]
    column = ma.column([native(backend, row) for row in rows])
    assert (column.backend, column.shape) == (backend, (3, None, 64))
    assert column.to_pylist() == [row.tolist() for row in rows]


def test_embeddings_cross_into_tensorflow_with_no_reshape(monkeypatch):
    values = torch.arange(3 * 64.0).reshape(3, 64)
    monkeypatch.setattr(tf, "reshape", None)
    ragged = ma.convert((values, [0, 2, 3]), "tensorflow", ragged="native")
    assert (ragged.shape.as_list(), pointer(ragged.values)) == ([2, None, 64], values.data_ptr())


def test_equal_lengths_do_not_make_rows_fixed():
    assert ma.column([np.ones(2), np.ones(2)]).shape == ma.column([[1], [2]]).shape == (2, None)


def test_a_list_of_tensors_keeps_its_gradients():
    weights = torch.ones(3, requires_grad=True)
    ma.column([weights[:1] * 2, weights[1:] * 3]).values.sum().backward()
    assert weights.grad.tolist() == [2, 3, 3]


def test_odd_arrays(backend):
    base = np.arange(12, dtype=np.int32).reshape(4, 3)
    odd = [base[::2], base[::-1], base[:, ::-1], base.T, base.astype(">i4"), base[:1, 0][::-1]]
    for given_array in (*odd, np.broadcast_to(base[0], (2, 3)), np.matrix(base)):
        for data in (given_array, ma.column(given_array)):
            got = np.asarray(ma.convert(data, backend))
            assert (got.tolist(), got.dtype.name) == (given_array.tolist(), "int32")


def test_records_are_tables():
    expected = [{"a": 1, "b": 0.5}, {"a": 2, "b": 1.5}]
    records = np.array([(1, 0.5), (2, 1.5)], [("a", "i1"), ("b", "f8")])
    for data in (expected, records, pa.array(expected), pl.LazyFrame(expected)):
        assert ma.table(data).to_pylist() == expected
        assert lists(ma.convert(data, "torch")) == {"a": [1, 2], "b": [0.5, 1.5]}


def test_merlin_keys_pair_up(backend):
    arrays = {
        "a__offsets": [0, 2, 2],
        "a__values": [1, 2, 3],
        "a__offsets_1": [0, 1, 3],
        "lone__values": [7, 8],
    }
    data = {key: native(backend, np.array(x, np.int32)) for key, x in arrays.items()}
    assert ma.table(data).to_arrow().to_pydict() == {
        "a": [[[1], [2, 3]], []],
        "lone__values": [7, 8],
    }
    assert lists(ma.convert(data, "torch")) == arrays
    with pytest.raises(ma.SchemaError, match="Two columns are named 'a'"):
        ma.convert({**data, "a": data["lone__values"]}, "torch")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"r__offsets": np.array([0, 2, 1, 3])}, "fall from 2 to 1"),
        ({"r__offsets": np.array([0, 1, 2, 5])}, "there are 3 values"),
        ({"r__offsets": np.array([1, 1, 2, 3])}, "run from 1"),
        ({"r__offsets": np.array([0.0, 1, 2, 3])}, "float64"),
        ({"r__offsets": np.array([0, 3])}, "'a' has 3, 'r' has 1"),
        ({"b": np.zeros(2)}, "'a' has 3, 'b' has 2"),
        ({"b": np.array(1)}, "'b' is a scalar"),
        ({3: np.zeros(3)}, "must be a string"),
    ],
)
def test_plain_dicts_are_checked_too(change, cause):
    data = {"a": np.zeros(3), "r__values": np.zeros(3), "r__offsets": np.array([0, 1, 2, 3])}
    with pytest.raises(ma.Error, match=cause):
        ma.convert(data | change, "torch")


def test_convert_loses_neither_bits_nor_gradients():
    with pytest.raises(ma.ConversionError, match=r"'id' holds 4294967301.*x64"):
        ma.convert({"id": np.array([5, 2**32 + 5])}, "jax")
    scores = torch.ones(2, requires_grad=True)
    with pytest.raises(ma.ConversionError, match="detach=True"):
        ma.convert({"score": scores}, "numpy")
    assert ma.convert(scores, "numpy", detach=True).tolist() == [1, 1]
    assert ma.convert(scores, "torch") is scores


def test_convert_gives_the_kind_of_thing_that_it_was_given():
    assert ma.convert([1, 2], "torch").tolist() == [1, 2]
    assert ma.convert([1, None], "torch", fill=9).tolist() == [1, 9]
    assert [x.tolist() for x in ma.convert(ROWS, "torch")] == [[1, 2, 3], [0, 2, 2, 3]]
    deep = [ROWS, []]
    assert ma.column(ma.convert(deep, "jax")).to_pylist() == deep
    series = {to: ma.convert(pd.Series([1], name="n"), to) for to in ("arrow", "pandas", "polars")}
    assert list(map(type, series.values())) == [pa.Int64Array, pd.Series, pl.Series]
    assert series["pandas"].name == series["polars"].name == "n"
    width = ma.ColumnSchema("any", dtype="int8", dims=(None, 1))
    assert ma.convert([[1], [2]], "torch", schema=width).dtype == torch.int8
    with pytest.raises(TypeError, match="fill"):
        ma.convert([1], "pandas", fill=0)
    with pytest.raises(ma.CopyError, match="nulls"):
        ma.convert(pa.array([1.0, None]), "numpy", copy=False)


def test_tensorflow_ragged_tensors():
    ragged = tf.ragged.constant([[[1], []], [[2, 3]]], row_splits_dtype=tf.int32)
    assert ma.column(ragged).to_pylist() == ragged.to_list()
    assert ma.convert(ragged, "tensorflow").to_list() == ragged.to_list()
    uniform = tf.RaggedTensor.from_uniform_row_length(tf.ragged.constant([*ROWS, [4]]), 2)
    assert (ma.column(uniform).shape, ma.column(uniform).to_pylist()) == (
        (2, 2, None),
        uniform.to_list(),
    )
    assert ma.column(tf.ragged.constant([["a"], []])).to_pylist() == [[b"a"], []]
    jagged = ma.convert(tf.ragged.constant(ROWS), "torch")
    assert [row.tolist() for row in jagged.unbind()] == ROWS
    assert jagged.to_padded_tensor(0).tolist() == [[1, 2], [0, 0], [3, 0]]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_torch_nested_tensors(layout):
    rows = [torch.ones(2, 3), torch.zeros(0, 3), torch.full((1, 3), 2.0)]
    nested = torch.nested.nested_tensor(rows, layout=layout)
    assert ma.column(nested).shape == (3, None, 3)
    assert ma.convert(nested, "tensorflow").to_list() == [row.tolist() for row in rows]


def test_jagged_views():
    dense, starts, lengths = (
        torch.arange(8).reshape(2, 4),
        torch.tensor([1, 0]),
        torch.tensor([2, 1]),
    )
    gaps = torch.nested.narrow(dense, 1, starts, lengths, layout=torch.jagged)
    assert ma.column(gaps).to_pylist() == [[1, 2], [4]]
    jagged = torch.nested.nested_tensor([torch.ones(1, 2), torch.ones(3, 2)], layout=torch.jagged)
    with pytest.raises(ma.ConversionError, match="ragged axis"):
        ma.column(jagged.transpose(1, 2))


def test_pandas_columns():
    frame = pd.DataFrame(
        {
            "nan": [np.nan, 1.0],
            "nullable": pd.array([2**53 + 1, None], "Int64"),
            "flag": pd.array([None, True], "boolean"),
            "category": pd.Categorical(["b", None], categories=["a", "b"]),
            "lists": [[np.nan, 1.0], np.nan],
            "arrays": [np.array([1, 2], np.int8), None],
            "matrices": [np.ones((1, 2)), np.ones((0, 2))],
            "text": ["é", None],
            "sparse": pd.arrays.SparseArray([0, 5]),
            "when": pd.to_datetime([1, None], utc=True),
            7: [1, 2],
        }
    )
    assert rows_of(ma.table(frame).to_arrow()) == {
        "nan": ["NaN", 1],
        "nullable": [2**53 + 1, None],
        "flag": [None, True],
        "category": ["b", None],
        "lists": [["NaN", 1], None],
        "arrays": [[1, 2], None],
        "matrices": [[[1, 1]], []],
        "text": ["é", None],
        "sparse": [0, 5],
        "when": [1, None],
        "7": [1, 2],
    }


def test_the_columns_of_a_frame_never_pair_up():
    columns = {"a__values": [1, 2], "a__offsets": [0, 2]}
    for frame in (pd.DataFrame(columns), pl.DataFrame(columns), pa.table(columns)):
        assert (
            lists(ma.convert(frame, "torch")) == ma.table(frame).to_arrow().to_pydict() == columns
        )


def test_a_pandas_index_is_kept_only_if_it_has_a_name():
    frame = pd.DataFrame({"a": [1, 2, 3], "b": [4, 5, 6]}).iloc[[2, 0]]
    expected = [{"a": 3, "b": 6}, {"a": 1, "b": 4}]
    for indexed in (frame, frame.set_index("b"), frame.set_index(["a", "b"], drop=False)):
        assert ma.table(indexed).to_pylist() == expected
    with pytest.raises(ma.SchemaError, match="both named 'a'"):
        ma.table(frame.rename_axis("a"))
    with pytest.raises(ma.SchemaError, match="Two columns are named 'a'"):
        ma.table(frame.set_axis(["a", "a"], axis=1))


def test_series_that_pandas_would_reorder_raise():
    label, score = pd.Series([1, 0], index=[9, 4]), pd.Series([0.75, 0.25])
    assert ma.table({"label": label, "score": score}).to_pylist()[0] == {"label": 1, "score": 0.75}
    with pytest.raises(ma.SchemaError, match="different orders"):
        ma.table({"label": label, "sorted": label.sort_index()})


@pytest.mark.parametrize("make", [list, np.array, lambda row: np.array(row)[:, None]])
def test_pandas_lists_run_no_python_for_each_row(make):
    def calls(rows):
        frame = pd.DataFrame({"x": pd.Series([make([1, 2]), None, make([3])] * rows)})
        ma.convert(frame, "torch")
        lines = []
        sys.settrace(lambda *_: lambda *_: lines.append(None))
        try:
            ma.convert(frame, "torch")
        finally:
            sys.settrace(None)
        return len(lines)

    assert 0 < calls(1000) == calls(10)


def test_frames_hold_every_sample(backend):
    for name, sample in samples.SAMPLES.items():
        table = ma.table({"x": sample}).to(backend)
        assert rows_of(ma.table(table.to_pandas()).to_arrow()) == rows_of(table.to_arrow()), name
        if name != "decimal256":
            back = ma.table(table.to_polars()).cast({c.name: c.dtype for c in table.schema})
            assert rows_of(back.to_arrow()) == rows_of(table.to_arrow()), name


@given(array=samples.arrays())
def test_any_nesting_survives_pandas_and_polars(array):
    table = ma.table({"x": array})
    assert rows_of(ma.table(table.to_pandas()).to_arrow()["x"]) == rows_of(array)
    back = ma.table(table.to_polars()).cast({c.name: c.dtype for c in table.schema})
    assert rows_of(back.to_arrow()["x"]) == rows_of(array)


def test_pandas_gets_the_dtypes_that_its_users_expect():
    columns = {"n": [1, 2], "id": [2**53 + 1, None], "f": [np.nan, None], "s": ["a", None]}
    frame = ma.table({**columns, "t": [NOON, NOON], "tf": tf.constant([1, 2])}).to_pandas()
    expected = ["int64", "Int64", "Float64", "str", "datetime64[us]", "int32"]
    assert list(map(str, frame.dtypes)) == expected
    frame.loc[0, "tf"] = 5
    assert (frame["id"][0], frame["t"][0], frame["tf"].tolist()) == (2**53 + 1, NOON, [5, 2])


def test_what_polars_would_get_wrong():
    assert ma.column(pl.Series([[1], [2]], dtype=pl.Object)).to_pylist() == [[1], [2]]
    unheld = [
        pa.array([2**62], pa.timestamp("s")),
        samples.SAMPLES["decimal256"],
        pa.array([0], pa.timestamp("us", "+01:30")),
    ]
    for data in unheld:
        with pytest.raises(ma.ConversionError, match="'x'"):
            ma.table({"x": data}).to_polars()
    with pytest.raises(ma.ConversionError, match="'x'"):
        ma.table(pl.DataFrame({"x": pl.Series([1], dtype=pl.Int128)}))


@pytest.fixture
def described():
    properties = {"domain": {"min": 0, "max": 2**60}, "$n": [{"inf": float("inf")}, None]}
    columns = [
        ma.ColumnSchema("h", dims=(None, (0, 5)), tags=["item_id", "mine"], properties=properties),
        ma.ColumnSchema("g.e", dtype="bfloat16", tags="embedding"),
    ]
    return ma.table({"h": ROWS, "g": {"e": torch.full((3, 2), 0.5)}, "n": [1, 2, 3]}, columns)


@pytest.mark.parametrize(
    "through", [pa.table, pa.record_batch, na.ArrayStream, na.Array, ma.Table.to_arrow]
)
def test_the_schema_survives_arrow(described, through):
    back = ma.table(through(described.to("tensorflow")))
    assert (back.schema, back.to_pylist()) == (described.schema, described.to_pylist())
    assert ma.Schema.from_arrow(pa.schema(described)) == described.schema


def test_a_schema_follows_its_column_through_arrow(described):
    moved = described.to_arrow().rename_columns(["history", "g", "n"]).select(["history"])
    assert ma.table(moved).schema.first == described.schema["h"].with_name("history")
    assert ma.column(na.c_array(described["h"]), name="h").schema == described.schema["h"]
    assert ma.table({"n": [1]}).to_arrow().equals(pa.table({"n": [1]}), check_metadata=True)


def test_stale_metadata_changes_no_value():
    arrow = ma.table({"e": torch.ones(1, dtype=torch.bfloat16)}).to_arrow()
    edited = arrow.set_column(0, arrow.field(0), pa.array([1 + 2**-20], pa.float32()))
    assert ma.table(edited).to_pylist() == [{"e": 1 + 2**-20}]
    retyped = pa.table(
        [pa.array([["a"]])], pa.schema([arrow.field(0).with_type(pa.list_(pa.utf8()))])
    )
    assert ma.table(retyped).to_pylist() == [{"e": ["a"]}]


def test_other_libraries_read_tables_and_columns(described):
    scores = ma.table({"n": torch.tensor([1, 2]), "h": [[1, 2], [3]]})
    assert duckdb.sql("select n + list_sum(h) from scores").fetchall() == [(4,), (5,)]
    assert pl.DataFrame(scores)["h"].to_list() == [[1, 2], [3]]
    assert (
        pa.array(described["h"]).to_pylist() == pa.chunked_array(described["h"]).to_pylist() == ROWS
    )
    assert pa.array(described["n"], pa.int8()).type == pa.int8()
    assert pa.array(described["g"]).to_pylist() == [{"e": [0.5, 0.5]}] * 3


def test_dense_columns_are_arrays():
    tensor = torch.arange(6.0).reshape(3, 2)
    column = ma.column(tensor)
    capsule = tf.experimental.dlpack.from_dlpack(column.__dlpack__())
    made = [np.asarray(column), np.from_dlpack(column), torch.from_dlpack(column)]
    made += [jnp.from_dlpack(column), capsule]
    assert {pointer(x) for x in made} == {tensor.data_ptr()}
    assert list(map(framework_of, made)) == ["numpy", "numpy", "torch", "jax", "tensorflow"]
    assert pointer(np.array(column)) != tensor.data_ptr()
    assert torch.from_dlpack(ma.column(tensor.bfloat16())).tolist() == tensor.tolist()
    for consume in (np.asarray, np.from_dlpack):
        with pytest.raises(ma.ConversionError, match="not one array"):
            consume(ma.column(ROWS))
        with pytest.raises(ma.NullError):
            consume(ma.column([1, None]))


def test_dlpack_copies_what_would_harm_a_consumer():
    frozen = tf.constant([1, 2])
    torch.from_dlpack(ma.column(frozen)).zero_()
    assert frozen.numpy().tolist() == [1, 2]
    assert torch.from_dlpack(ma.column(np.arange(3)[::-1])).tolist() == [2, 1, 0]
    shifted = ma.column(torch.arange(9)[1:])
    assert pointer(tf.experimental.dlpack.from_dlpack(shifted.__dlpack__())) % 64 == 0
    with pytest.raises(BufferError, match="read-only"):
        np.from_dlpack(ma.column(frozen), copy=False)


@pytest.mark.parametrize("kind", [pa.string(), pa.binary()])
def test_strings_that_repeat_keep_their_values_and_nulls(kind):
    texts = [[None, "", "é", f"id {i % 7}"][i % 4] if i < 2000 else str(i) for i in range(3000)]
    array = pa.array(texts).cast(kind)
    found = ma.table({"x": array})[5:].to_dict()["x"]
    assert found.tolist() == array[5:].to_pylist()
    assert found.flags.writeable
