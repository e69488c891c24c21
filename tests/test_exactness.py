"""Combinations in which a value could change, or memory be written, without a word."""

import datetime as dt
import pickle
from decimal import Decimal

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import tensorflow as tf
import torch

import merlin_arrow as ma
from tests.support import lists

NOON = dt.datetime(2020, 1, 1, 12)


@pytest.mark.parametrize("to", ["numpy", "torch"])
def test_offsets_and_masks_belong_to_the_caller(to):
    rows = [{"e": [{"i": 1, "p": 2}]}, {"e": [{"i": None, "p": 3}]}]
    table = ma.table(rows).to(to)
    arrays = table.to_dict(mask="e.i")
    arrays["e.i__offsets"][1], arrays["e.i__mask"][1] = 10**8, True
    assert (table.to_pylist(), arrays["e.p__offsets"].tolist()) == (rows, [0, 1, 2])
    table["e.i"].offsets[1] = 10**8
    with pytest.raises(ma.SchemaError, match="offsets"):
        table["e.i"].to_pylist()


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([{"x": np.float16(0.5)}, {"x": 0}], [{"x": 0.5}, {"x": 0}]),
        ([np.array([1.5], np.float16), [0]], [[1.5], [0]]),
        ([0, torch.tensor(1.5, dtype=torch.half)], [0, 1.5]),
        (np.array([NOON], "M8[100ms]"), [NOON]),
        (np.array([2], "m8[D]"), [dt.timedelta(2)]),
        ([np.datetime64("2020-01-01"), None], [NOON.date(), None]),
    ],
)
def test_mixed_and_odd_rows(rows, expected):
    assert ma.column(rows).to_pylist() == expected


@pytest.mark.parametrize(
    "rows",
    [
        [NOON.date(), 5],
        [NOON, float("nan")],
        [NOON, NOON.replace(tzinfo=dt.UTC)],
        [dt.time(1, tzinfo=dt.UTC)],
        ["\ud800"],
        [[0.5, np.complex64(1j)]],
        [[0.5, torch.ones((), requires_grad=True)]],
    ],
)
def test_rows_that_arrow_would_misread_raise(rows):
    with pytest.raises(ma.ConversionError, match="'x'"):
        ma.table({"x": rows})


@pytest.mark.parametrize(
    ("fits", "lost", "dtype"),
    [
        (dt.datetime(2020, 1, 1), NOON, "date32"),
        (1.25, 1.23456, pa.decimal128(5, 2)),
        ("1e30", "1e50", "float32"),
        (Decimal(7), Decimal(2**53 + 1), "float64"),
    ],
)
def test_casts_through_arrow_are_checked(fits, lost, dtype):
    assert ma.table({"x": [[fits]]}).cast(dtype).schema["x"].dtype == ma.DType(dtype)
    with pytest.raises(ma.ConversionError, match=r"'x' holds.*\(row 1\)"):
        ma.table({"x": [[fits, None], [lost]]}).cast(dtype)


def test_jax_never_rounds_an_integer():
    with pytest.raises(ma.ConversionError, match="16777217"):
        ma.table({"x": [2**24 + 1]}).to("jax").cast("float64")


def test_a_time_fills_exactly_or_not_at_all():
    days, moments = (
        ma.table({"x": pa.nulls(1, kind)}) for kind in (pa.date32(), pa.timestamp("ns"))
    )
    assert days.fill_null(np.datetime64("2020-01-01"))["x"].to_pylist() == [NOON.date()]
    assert moments.fill_null(pd.Timestamp(123))["x"].values.tolist() == [123]
    for table, value in ((days, NOON), (moments, pd.NaT), (moments, NOON.replace(tzinfo=dt.UTC))):
        with pytest.raises(ma.ConversionError, match="cannot hold"):
            table.fill_null(value)


def test_padding_stays_padding(backend):
    text = ma.table({"x": [["1", "2"], ["3"]]}).to(backend).pad(3, value="0")
    assert lists(text.cast("int64").to_keyed_jagged())["values"] == [1, 2, 3]
    for side, truncate, kept in (("right", "keep_last", 2), ("left", "keep_first", 1)):
        padded = ma.table({"x": [[1, 2], [3], []]}).to(backend).pad(3, side=side)
        assert padded.pad({"x": 1}, truncate=truncate)["x"].to_pylist() == [[kept], [3], [0]]
        assert padded.pad({"x": 2})["x"].to_pylist() == [[1, 2], [3, 0], [0, 0]]
    assert lists(ma.table({"x": [[], []]}).pad(1, value=-1).to_dict()) == {"x": [[-1], [-1]]}


def test_groups_hold_together():
    events = ma.table({"e": [[{"i": 1, "p": 2.0}], []]})
    padded = events.pad({"e": 1}, mask=True)
    assert padded["e"].to_pylist()[1] == [{"i": 0, "i__mask": False, "p": 0, "p__mask": False}]
    assert events.with_columns({"e.i": events["e.i"]}).select("e").to_pylist() == events.to_pylist()
    user = ma.table({"u": [{"x": 1, "y": 2}, None]}).fill_null({"u.x": 0})
    assert user["u"].to_polars().to_list() == [{"x": 1, "y": 2}, {"x": 0, "y": None}]
    assert len(user.filter(pc.field("u.x") > 0)) == 1


@pytest.mark.parametrize("dtype", ["float32", "Int64", "datetime64[s]"])
def test_editing_a_frame_changes_nothing_made_from_it(dtype):
    frame, series = pd.DataFrame({"a": [1, 2]}).astype(dtype), pd.Series([1, 2]).astype(dtype)
    arrays = ma.convert(frame, "numpy")["a"], ma.convert(series, "numpy")
    frame.loc[0, "a"], series[0] = frame["a"][1], series[1]
    assert [array.tolist() for array in arrays] == [[1, 2], [1, 2]]


def test_unknown_numbers_of_rows_are_checked_too():
    keep = tf.function(lambda table, flags: table[1:].filter(flags), reduce_retracing=True)
    for rows in (2, 3, 4):
        table = ma.table({"a": tf.ragged.range(range(rows))})
        assert keep(table, tf.ones(rows - 1, bool)).to_pylist() == table.to_pylist()[1:]
    with pytest.raises(tf.errors.InvalidArgumentError, match="number of rows"):
        keep(table, tf.ones(2, bool))


def test_casts_and_filters_under_transforms():
    def loss(x):
        table = ma.table({"x": x}).cast("float16")
        return table.filter(np.array([False, True]))["x"].values.sum()

    assert jax.grad(loss)(np.ones(2, "f4")).tolist() == [0, 1]
    with pytest.raises(ma.ConversionError, match="float16 cannot"):
        jax.grad(loss)(np.full(2, 1e6, "f4"))
    positive = torch.func.grad(
        lambda x: ma.table({"x": x}).cast("float16").filter(x > 0)["x"].values.sum()
    )
    assert positive(torch.tensor([-1.0, 1.0])).tolist() == [0, 1]
    halve = torch.compile(lambda t: t.cast("float16"), fullgraph=True, backend="aot_eager")
    assert halve(ma.table({"x": torch.ones(1)}))["x"].values.dtype == torch.half


def test_corners_of_jax():
    table = ma.table({"t": pa.array([5], pa.timestamp("s")), "n": [1], "x": [1.0]}).to("jax")
    assert jax.device_get(table).to_pylist() == table.to_pylist()
    assert len(jax.jit(lambda t: t.take([]))(table)) == 0
    assert table[:0].to_keyed_jagged("n")["lengths"].tolist() == []
    assert "1 row" in repr(jax.grad(lambda t: t["x"].values.sum(), allow_int=True)(table))


def test_a_table_is_never_taken_for_its_names():
    table = ma.table({"a": [1, None]})
    for misuse in (np.asarray, pd.DataFrame, lambda t: t[["a"]]):
        with pytest.raises(TypeError, match=r"to_pandas|select"):
            misuse(table)
    with pytest.raises(TypeError, match="masked"):
        table.take(np.ma.masked_equal([0, 1], 1))
    masked = lists(ma.convert([1, None], "torch", mask="column"))
    assert masked == {"column": [1, 0], "column__mask": [True, False]}


def test_pickles_hold_only_their_own_rows():
    assert len(pickle.dumps(ma.table({"s": ["text"] * 100_000})[:1])) < 3000
    record = ma.table({"u": {"x": torch.ones(1, dtype=torch.uint32), "y": [2]}})["u"]
    assert pickle.loads(pickle.dumps(record)).to_pylist() == [{"x": 1, "y": 2}]
