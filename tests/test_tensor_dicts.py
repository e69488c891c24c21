"""The null, fill, mask and stack rules, which `to_dict` and loaders share."""

import datetime

import numpy as np
import pyarrow as pa
import pytest

import merlin_arrow as ma
from tests.support import framework_of, lists, write


@pytest.fixture(params=["table", "loader"])
def tensors(request, tmp_path):
    def convert(columns, backend="numpy", schema=None, **options):
        if request.param == "table":
            return ma.table(pa.table(columns), schema).to(backend).to_dict(**options)
        dataset = ma.read_parquet(write(tmp_path / "x.parquet", columns), schema=schema)
        return dataset.batch(10**6).loader(backend, **options).peek()

    return convert


def test_nulls_that_need_no_decision(tensors, backend):
    got = tensors({"f": [1.5, None], "r": [None, [1]], "d": [None, None]}, backend)
    assert np.array_equal(got.pop("f"), [1.5, np.nan], equal_nan=True)
    assert lists(got) == {"r__values": [1], "r__offsets": [0, 0, 1], "d": [None, None]}


@pytest.mark.parametrize(
    "array",
    [
        pa.array([1, None]),
        pa.array([True, None]),
        pa.array([1, None], pa.timestamp("us")),
        pa.array([[1], [2, None]]),
        pa.array([[1], None], pa.list_(pa.int8(), 1)),
    ],
    ids=lambda array: str(array.type),
)
def test_other_nulls_raise(tensors, array, backend):
    with pytest.raises(ma.NullError, match=r"'x' has a null \(.*row (1|group 0)\).*mask=\[\"x\"\]"):
        tensors({"x": array}, backend)


def test_fill_and_mask(tensors, backend):
    columns = {"a": [2**53 + 1, None], "b": [[None, 1], []], "f": [None, 0.5], "g": [None, 1.0]}
    assert lists(tensors(columns, backend, fill={"a": -1, "g": 2}, mask=["a", "b", "f"])) == {
        "a": [2**53 + 1, -1],
        "a__mask": [True, False],
        "b__values": [0, 1],
        "b__offsets": [0, 2, 2],
        "b__mask": [False, True],
        "f": [0.0, 0.5],
        "f__mask": [False, True],
        "g": [2.0, 1.0],
    }


def test_one_fill_for_all_columns_that_can_hold_it(tensors):
    columns = {"a": [None, 1], "u": pa.array([1, 2], "uint8"), "s": ["x", None], "f": [None, 1.0]}
    assert lists(tensors(columns, fill=-1)) == {
        "a": [-1, 1],
        "u": [1, 2],
        "s": ["x", None],
        "f": [-1, 1],
    }
    with pytest.raises(ma.NullError, match="uint8, which cannot hold the fill value -1"):
        tensors({"u": pa.array([1, None], "uint8")}, fill=-1)


@pytest.mark.parametrize("value", [0.5, 2**40, "0", np.nan, [1]])
def test_a_fill_is_never_changed_to_fit(tensors, value):
    with pytest.raises(ma.ConversionError, match="'a' is int32, which cannot hold"):
        tensors({"a": pa.array([None], "int32")}, fill={"a": value})


def test_fills_of_times_and_text(tensors):
    columns = {"t": pa.array([None], pa.timestamp("ms")), "s": pa.array([None], "string")}
    fill = {"t": datetime.datetime(1970, 1, 1, 0, 0, 2), "s": "?"}
    assert lists(tensors(columns, fill=fill)) == {"t": [2000], "s": ["?"]}


def test_a_text_fill_leaves_floats_to_become_nan(tensors):
    assert np.isnan(tensors({"f": [None, 1.0]}, fill="")["f"][0])


def test_tensorflow_strings_cannot_be_none(tensors):
    with pytest.raises(ma.NullError, match="'s'"):
        tensors({"s": ["a", None]}, "tensorflow")
    strings = tensors({"s": ["é", None]}, "tensorflow", fill="")["s"]
    assert (framework_of(strings), strings.numpy().tolist()) == ("tensorflow", ["é".encode(), b""])


def test_text_that_is_not_utf8(tensors):
    columns = {"s": pa.array([b"\xff"]).view(pa.string())}
    with pytest.raises(ma.ConversionError, match="'s' holds a string that is not UTF-8"):
        tensors(columns)
    binary = ma.Schema([ma.ColumnSchema("s", dtype="binary")])
    assert lists(tensors(columns, schema=binary)) == {"s": [b"\xff"]}


def test_strings_and_times_beside_tensors(tensors):
    got = tensors(
        {"id": [1, 2], "name": ["a", "é"], "ts": pa.array([5, 6], "timestamp[us]")}, "torch"
    )
    assert [framework_of(array) for array in got.values()] == ["torch", "numpy", "torch"]
    assert lists(got) == {"id": [1, 2], "name": ["a", "é"], "ts": [5, 6]}


def test_dtypes_and_bits_are_kept(tensors, backend):
    given = {"d": np.array([1e200, 1 + 2**-40]), "h": np.float16([0.5, 1]), "b": np.int8([-3, 0])}
    for name, array in tensors(given, backend).items():
        assert (np.asarray(array).dtype, np.asarray(array).tobytes()) == (
            given[name].dtype,
            given[name].tobytes(),
        )


def test_jax_without_x64_checks_what_it_narrows(tensors):
    got = tensors({"id": [5, -(2**31)], "f": [0.1, np.inf], "r": [[1], []]}, "jax")
    assert [str(array.dtype) for array in got.values()] == ["int32", "float32", "int32", "int32"]
    assert got["id"].tolist() == [5, -(2**31)]
    for values in ([5, 2**32 + 5], [[], [2**31]], np.uint64([0, 2**32]), [0.0, 1e200]):
        with pytest.raises(ma.ConversionError, match=r"'id' holds .*row 1\).*jax_enable_x64"):
            tensors({"id": values}, "jax")


def test_what_lies_under_a_null_is_not_range_checked():
    array = pa.array(np.array([2**40, 1]), mask=np.array([True, False]))
    assert lists(ma.table({"a": array}).to("jax").to_dict(fill=7)) == {"a": [7, 1]}


def test_stack_by_names_and_by_tag(tensors, backend):
    columns = {"a": np.float32([1, 2]), "i": [7, None], "b": np.int16([3, 4]), "j": np.int8([5, 6])}
    schema = ma.Schema(ma.ColumnSchema(name, tags="categorical") for name in "ij")
    stack = {"dense": ["b", "a"], "ids": "categorical"}
    got = tensors(columns, backend, schema, stack=stack, mask="i")
    assert lists(got) == {
        "dense": [[3, 1], [4, 2]],
        "ids": [[7, 5], [0, 6]],
        "i__mask": [True, False],
    }
    assert (np.asarray(got["dense"]).dtype, np.asarray(got["ids"]).dtype) == (np.float32, np.int64)


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "int64"])
def test_a_large_stack(tensors, dtype):
    matrix = np.random.default_rng(0).integers(-99, 99, (100_003, 3)).astype(dtype)
    got = tensors(dict(zip("abc", matrix.T, strict=True)), stack={"m": list("abc")})
    assert np.array_equal(got["m"], matrix)


@pytest.mark.parametrize(
    ("a", "b", "framework"),
    [("int64", "float64", "numpy"), ("uint64", "int8", "torch"), ("int32", "float32", "jax")],
)
def test_a_stack_never_loses_precision(tensors, a, b, framework):
    columns = {"a": np.ones(1, a), "b": np.ones(1, b)}
    with pytest.raises(ma.ConversionError, match=f"'a' is {a}, 'b' is {b}"):
        tensors(columns, framework, stack={"m": ["a", "b"]})


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"a": [[1]], "a__values": [1]}, {}, "both need the key 'a__values'"),
        ({"a": [1], "a__mask": [1]}, {"mask": "a"}, "both need the key 'a__mask'"),
        ({"a": [1], "b": [1]}, {"stack": {"b": ["a"]}}, "both need the key 'b'"),
        ({"a": [[1]]}, {"stack": {"m": ["a"]}}, "takes scalar numbers"),
        ({"age": [1]}, {"fill": {"agee": 0}}, "Did you mean 'age'"),
        ({"age": [1]}, {"mask": ["agee"]}, "Did you mean 'age'"),
    ],
)
def test_bad_options_raise(tensors, columns, options, message):
    with pytest.raises(ma.SchemaError, match=message):
        tensors(columns, **options)


def test_a_stack_may_take_the_name_of_a_member(tensors):
    got = tensors({"a": [1], "b": [2], "c__values": [3]}, stack={"a": ["a", "b"]})
    assert lists(got) == {"a": [[1, 2]], "c__values": [3]}
