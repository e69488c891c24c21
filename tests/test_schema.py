import copy
import pickle

import numpy as np
import pyarrow as pa
import pytest

import merlin_arrow as ma
from merlin_arrow import ColumnSchema, DType, Schema, Shape, Tags
from tests.samples import NUMBERS, TIMES


def test_every_framework_names_the_same_dtype():
    import jax.numpy as jnp
    import pandas as pd
    import polars as pl
    import tensorflow as tf
    import torch

    groups = {
        "int32": [np.dtype(">i4"), torch.int32, tf.int32, jnp.int32, pl.Int32, pd.Int32Dtype()],
        "float32": [
            pa.float32(),
            torch.float,
            tf.float32,
            pl.Float32(),
            pd.ArrowDtype(pa.float32()),
        ],
        "float64": [float, "float", "double", pa.float64()],
        "bfloat16": [torch.bfloat16, tf.bfloat16, jnp.bfloat16],
        "bool": [bool, torch.bool, tf.bool, pl.Boolean, pd.BooleanDtype()],
        "string": [str, tf.string, pa.string_view(), pl.String, pd.StringDtype(), np.dtype("U3")],
        "timestamp[us]": [np.dtype("M8[us]"), pl.Datetime("us"), pa.timestamp("us")],
        "timestamp[ns, tz=UTC]": [pd.DatetimeTZDtype("ns", "UTC"), pa.timestamp("ns", "UTC")],
    }
    for name, specs in groups.items():
        assert [DType(spec).name for spec in specs] == [name] * len(specs)
    assert DType("int32").to("torch") is torch.int32
    assert DType("bfloat16").to("tensorflow") == tf.bfloat16
    assert DType("string").to("tensorflow") == tf.string
    assert DType("float16").to("jax") == jnp.float16


@pytest.mark.parametrize("kind", [*NUMBERS, *TIMES, pa.decimal256(40, 3), pa.binary(4)], ids=str)
def test_a_dtype_goes_back_to_arrow_through_its_name(kind):
    assert DType(DType(kind).name).to("arrow") == kind


@pytest.mark.parametrize("spec", ["flaot32", np.complex64, object, pa.list_(pa.int8()), 3])
def test_unknown_dtypes_raise(spec):
    with pytest.raises(ma.SchemaError, match="not supported"):
        DType(spec)


def test_shapes():
    import tensorflow as tf
    import torch

    shape = Shape((None, (1, 50), 64))
    assert shape.as_tuple == (None, (1, 50), 64)
    assert [(d.min, d.max) for d in shape.dims] == [(0, None), (1, 50), (64, 64)]
    assert Shape(tf.TensorShape([None, 3])) == Shape((None, (3, 3))) == (None, 3)
    assert Shape(torch.Size([2, 3])).as_tuple == (2, 3)
    assert Shape(tf.TensorShape(None)) == Shape()


@pytest.mark.parametrize("dims", [(None, (5, 2)), (None, -1), (None, 1.5), (None, "3"), 4, "ab"])
def test_bad_shapes_raise(dims):
    with pytest.raises(ma.SchemaError, match="'x'"):
        ColumnSchema("x", dims=dims)


@pytest.mark.parametrize(
    ("given", "shape", "is_ragged"),
    [
        ({}, (), False),
        ({"is_list": False}, (None,), False),
        ({"is_list": True}, (None, None), True),
        ({"is_ragged": True}, (None, None), True),
        ({"is_list": True, "is_ragged": False}, (None, None), False),
        ({"value_count": (1, 1)}, (None, 1), False),
        ({"value_count": {"min": 0, "max": 5}}, (None, (0, 5)), True),
        ({"properties": {"value_count": {"min": 3, "max": 3}}}, (None, 3), False),
        (
            {"dims": (None, (1, 9), 4), "value_count": (1, 9), "is_list": True},
            (None, (1, 9), 4),
            True,
        ),
    ],
)
def test_flags_give_the_shape(given, shape, is_ragged):
    column = ColumnSchema("x", **given)
    assert (column.shape.as_tuple, column.is_ragged) == (shape, is_ragged)
    assert column.is_list == (len(shape) > 1)
    assert column.properties == {}


@pytest.mark.parametrize(
    "given",
    [
        {"dims": (None,), "is_list": True},
        {"dims": (None, 3), "is_ragged": True},
        {"dims": (None, 3), "value_count": (1, 3)},
        {"is_list": False, "is_ragged": True},
        {"value_count": (1, 5), "is_ragged": False},
    ],
)
def test_flags_that_contradict_the_shape_raise(given):
    with pytest.raises(ma.SchemaError, match="contradicts"):
        ColumnSchema("x", **given)


def test_tags():
    column = ColumnSchema("x", tags=[Tags.ITEM_ID, "categorical", "mine"])
    assert column.tags == {"item", "id", Tags.CATEGORICAL, "mine"}
    assert "item_id" in column.tags
    assert Tags.USER_ID not in column.tags
    assert column.with_tags("continuous").tags == {"item", "continuous", "mine"}
    with pytest.raises(ma.SchemaError, match="'categorical' and 'continuous'"):
        ColumnSchema("x", tags=["continuous", Tags.CATEGORICAL])


def test_properties_are_frozen_copies():
    given = {"domain": {"min": np.int64(0), "max": 2**60 + 1}, "sizes": [1, (2, 3)]}
    column = ColumnSchema("x", dtype="int64", properties=given)
    given["sizes"].append(4)
    assert column.properties["sizes"] == [1, [2, 3]]
    assert (column.int_domain, column.float_domain) == ((0, 2**60 + 1, None), None)
    assert column.with_dtype("float32").float_domain.min == 0.0
    for edit in (lambda p: p.update(a=1), lambda p: p["sizes"].append(1)):
        with pytest.raises(TypeError, match="immutable"):
            edit(column.properties)
    with pytest.raises(ma.SchemaError, match="domain"):
        column.with_properties({"domain": {"min": 2, "max": 1}})
    with pytest.raises(ma.SchemaError, match="property"):
        column.with_properties({"a": object()})


def test_with_methods_change_one_thing():
    column = ColumnSchema("a", dtype="int8", dims=(None, None, 4), properties={"p": 1})
    changed = column.with_name("b").with_properties({"value_count": {"min": 1, "max": 9}, "q": 2})
    assert changed == ColumnSchema(
        "b", dtype="int8", dims=(None, (1, 9), 4), properties={"p": 1, "q": 2}
    )
    assert changed.value_count[:2] == (1, 9)
    assert changed.with_shape((None,)).value_count is None
    assert column.name == "a"


SCHEMA = Schema(
    [
        ColumnSchema("user", dtype="int64", tags=["user_id", "categorical"]),
        ColumnSchema("item", dtype="int64", tags=["item_id", "categorical"], properties={"a": [1]}),
        ColumnSchema("price", dtype="float32", tags=["item", "continuous"]),
    ]
)


def test_selection():
    assert SCHEMA.select_by_tag(["user", "continuous"]).column_names == ["user", "price"]
    assert SCHEMA.select_by_tag(["item", "id"], match="all").column_names == ["item"]
    assert SCHEMA.select_by_tag(Tags.ITEM_ID).first.name == "item"
    assert SCHEMA.excluding_by_tag("item").column_names == ["user"]
    assert SCHEMA.select_by_name(["price", "user"]).column_names == ["price", "user"]
    assert SCHEMA.excluding_by_name("item").column_names == ["user", "price"]
    with pytest.raises(KeyError, match="Did you mean 'price'"):
        SCHEMA["prise"]
    with pytest.raises(ma.SchemaError, match="tags in use"):
        SCHEMA.select(tags="catagorical")


def test_schema_arithmetic():
    total = SCHEMA + Schema([ColumnSchema("price", tags="target"), "new"])
    assert total.column_names == ["user", "item", "price", "new"]
    assert total["price"] == SCHEMA["price"].with_tags("target")
    assert (total - SCHEMA).column_names == ["new"]
    with pytest.raises(ma.SchemaError, match="Two columns are named 'a'"):
        Schema(["a", "a"])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_schemas_are_values(clone):
    assert {SCHEMA: 1}[clone(SCHEMA)] == 1
    assert clone(SCHEMA) != SCHEMA.excluding_by_name("user")


def test_inference_from_arrow():
    arrow = pa.schema(
        {
            "a": pa.dictionary(pa.int8(), pa.string()),
            "b": pa.large_list(pa.list_(pa.float16(), 64)),
            "c": pa.list_(pa.struct({"x": pa.date32(), "m": pa.map_(pa.int8(), pa.bool_())})),
            "d": pa.fixed_shape_tensor(pa.uint8(), [2, 3, 4], permutation=[2, 0, 1]),
        }
    )
    assert [(c.name, c.dtype.name, c.shape.as_tuple[1:]) for c in Schema.from_arrow(arrow)] == [
        ("a", "string", ()),
        ("b", "float16", (None, 64)),
        ("c.x", "date32", (None,)),
        ("c.m.key", "int8", (None, None)),
        ("c.m.value", "bool", (None, None)),
        ("d", "uint8", (4, 2, 3)),
    ]
    with pytest.raises(ma.SchemaError, match=r"interval.*column 'x'"):
        Schema.from_arrow(pa.schema({"x": pa.month_day_nano_interval()}))


@pytest.mark.parametrize("kind", [ma.DataError, ma.NullError, ma.BackendUnavailableError])
def test_errors_cross_processes_whole(kind):
    error = pickle.loads(pickle.dumps(kind("Found", "Fix it.", row=3)))
    assert (type(error), str(error)) == (kind, "Found (row 3). Fix it.")
