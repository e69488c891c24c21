import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import tensorflow as tf
import torch
from hypothesis import given
from hypothesis import strategies as st

import merlin_arrow as ma
from merlin_arrow.backends import numpy as numpy_backend
from tests import samples
from tests.oracle import rows_of
from tests.support import framework_of, lists, native, write


@pytest.fixture
def table():
    schema = [
        ma.ColumnSchema("id", tags="categorical", properties={"domain": {"min": 0, "max": 3}}),
        ma.ColumnSchema("h", dims=(None, (0, 3)), tags=["categorical", "sequence"]),
    ]
    user = {"age": [30, None, 50], "city": ["a", "b", None]}
    return ma.table({"id": [1, 2, 3], "h": [[1, None], None, [3]], "user": user}, schema)


def test_drop(table):
    assert list(table.drop("user", "id")) == ["h"]
    assert list(table.drop("user.age", tags="categorical")) == ["user.city"]
    with pytest.raises(ma.ColumnNotFoundError, match="Did you mean 'id'"):
        table.drop("idd")
    with pytest.raises(ma.SchemaError, match="Every column"):
        table.drop(list(table))


def test_rename(table):
    swapped = table.rename({"id": "h", "h": "id", "user": "u"})
    assert swapped.to_pylist()[0] == {"h": 1, "id": [1, None], "u": {"age": 30, "city": "a"}}
    assert swapped.schema["h"] == table.schema["id"].with_name("h")
    moved = table.select("user").rename({"user.age": "age", "user.city": "user.town"})
    assert moved.to_pylist()[0] == {"age": 30, "user": {"town": "a"}}
    for names in ({"id": "h"}, {"id": "user"}, {"nope": "a"}, {"id": 1}):
        with pytest.raises(ma.SchemaError):
            table.rename(names)


def test_with_columns(table):
    changed = table.with_columns({"user.age": [1, 2, 3]}, id=torch.tensor([7, 8, 9]), z=["a"] * 3)
    assert changed.to_pylist()[0] == {
        "id": 7,
        "h": [1, None],
        "user": {"age": 1, "city": "a"},
        "z": "a",
    }
    assert list(changed) == [*table, "z"]
    assert changed.schema["id"] == ma.ColumnSchema(
        "id", dtype="int64", dims=(None,), tags="categorical"
    )
    assert list(table.with_columns(user=[1, 2, 3])) == ["id", "h", "user"]
    assert table.with_columns({"user.n": [4, 5, 6]}).group("user")["n"].to_pylist() == [4, 5, 6]
    with pytest.raises(ma.SchemaError, match="'z' has 1"):
        table.with_columns(z=[1])
    with pytest.raises(ma.SchemaError, match="'id' has 1"):
        table.select("id").with_columns(id=[1])


def test_cast(table, backend):
    cast = table.to(backend).cast({ma.Tags.CATEGORICAL: "int8", "id": torch.float32})
    assert [cast.schema[name].dtype.name for name in ("id", "h")] == ["float32", "int8"]
    assert (cast.to_pylist(), cast["h"].backend) == (table.to_pylist(), backend)
    assert cast.schema["h"] == table.schema["h"].with_dtype("int8")
    with pytest.raises(ma.ConversionError, match=r"'a' holds 300.*row 1"):
        ma.table({"a": [1, 300]}).to(backend).cast("int8")


def test_fill_null(table, backend):
    table = table.to(backend)
    assert table.fill_null(0).to_arrow().to_pydict() == {
        "id": [1, 2, 3],
        "h": [[1, 0], None, [3]],
        "user": [{"age": 30, "city": "a"}, {"age": 0, "city": "b"}, {"age": 50, "city": None}],
    }
    filled = table.fill_null({"h": [], "user.city": "?"})
    assert filled["h"].to_pylist() == [[1, None], [], [3]]
    assert filled["user.city"].to_pylist() == ["a", "b", "?"]
    assert rows_of(ma.table({"f": [np.nan, None]}).fill_null(1).to_arrow()) == {"f": ["NaN", 1]}
    for value in ({"user.age": 0.5}, 0.5):
        with pytest.raises(ma.ConversionError, match=r"cannot hold 0\.5"):
            table.fill_null(value)


def test_filter(table, backend):
    flagged = table.to(backend).with_columns(ok=[True, None, True])
    conditions = [
        "ok",
        [True, False, True],
        native(backend, np.array([True, False, True])),
        pc.field("user", "age") > 0,
        lambda t: t["id"].values != 2,
    ]
    for condition in conditions:
        assert flagged.filter(condition).drop("ok").to_pylist() == table.to_pylist()[::2]
    assert flagged.slice(0, 0).filter([]).to_pylist() == []
    with pytest.raises(TypeError, match="one boolean for each row"):
        table.filter([1, 0, 1])
    with pytest.raises(ma.SchemaError, match="2 rows"):
        table.filter([True, False])
    with pytest.raises(ma.SchemaError, match="nope"):
        table.filter(pc.field("nope") > 0)


def test_take_by_any_framework(table, backend):
    indices = native(backend, np.array([2, 0], np.uint8))
    for given_indices in (indices, ma.column(indices)):
        assert table.to("torch").take(given_indices)["id"].to_pylist() == [3, 1]


@pytest.mark.parametrize(("dtype", "base"), [("int32", 0), ("int64", 2**53), ("uint64", 2**63)])
def test_long_rows_do_not_leak_into_the_next(dtype, base, backend):
    rows = [[base + n for n in row] for row in ([1, 2, 3, 4, 5], [6], [7, 8])]
    table = ma.table({"x": pa.array(rows, pa.list_(pa.type_for_alias(dtype)))}).to(backend)
    padded = np.asarray(table.pad({"x": 3}, truncate="keep_first").to_dict()["x"])
    assert padded.dtype == dtype
    assert padded.tolist() == [rows[0][:3], [*rows[1], 0, 0], [*rows[2], 0]]
    assert table.pad(6, value=base + 9)["x"].to_pylist()[0] == [*rows[0], base + 9]
    with pytest.raises(ma.SchemaError, match=r"'x' has a list of 5.*\(row 0\).*truncate="):
        table.pad({"x": 3})


def blank(kind):
    if pa.types.is_fixed_size_list(kind):
        return [blank(kind.value_type)] * kind.list_size
    return [] if kind.num_fields else "" if kind == pa.string() else 0


def padded_rows(rows, kind, sizes, side, truncate):
    """The rows, and their mask."""
    size, inner = sizes[0], kind.value_type
    results = []
    for row in rows:
        kept = (row or [])[:size] if truncate == "keep_first" else (row or [])[::-1][:size][::-1]
        if len(sizes) > 1:
            items = padded_rows(kept, inner, sizes[1:], side, truncate)
            [spare] = padded_rows([[]], inner, sizes[1:], side, truncate)
        else:
            items, spare = [(item, item is not None) for item in kept], (blank(inner), False)
        padding = [spare] * (size - len(items))
        pairs = items + padding if side == "right" else padding + items
        results.append(([pair[0] for pair in pairs], [pair[1] for pair in pairs]))
    return results


PADDABLE = samples.types([pa.int16(), pa.string(), pa.bool_()], ["list", "fixed"], [pa.list_])


@given(
    array=samples.arrays(PADDABLE.filter(lambda kind: kind.num_fields)),
    sizes=st.lists(st.integers(0, 4), min_size=1, max_size=2),
    side=st.sampled_from(["right", "left"]),
    truncate=st.sampled_from(["keep_first", "keep_last"]),
)
def test_padding_any_nesting(array, sizes, side, truncate, backend):
    sizes = tuple(sizes if array.type.value_type.num_fields else sizes[:1])
    expected = padded_rows(array.to_pylist(), array.type, sizes, side, truncate)
    padded = ma.table({"x": array}).to(backend).pad({"x": sizes}, 0, side, truncate, mask=True)
    padded.to_arrow().validate(full=True)
    assert list(zip(*padded.to_arrow().to_pydict().values(), strict=True)) == expected


@pytest.mark.parametrize("side", ["right", "left"])
def test_padding_is_the_same_with_and_without_the_kernel(side, monkeypatch):
    rng = np.random.default_rng(0)
    rows = [rng.random((n, 2), np.float32) for n in rng.integers(0, 9, 50)]
    kind = pa.list_(pa.list_(pa.float32(), 2))
    for size in (4, 8):
        expected = padded_rows([row.tolist() for row in rows], kind, [size], side, "keep_last")
        for use_kernel in (True, False):
            monkeypatch.setattr(numpy_backend, "worth_a_kernel", lambda _, use=use_kernel: use)
            padded = ma.table({"x": rows}).pad(size, side=side, truncate="keep_last")
            assert padded["x"].to_pylist() == [row for row, _ in expected]


def test_a_tensor_mask_knows_the_padding(backend):
    data = {"id": [[0, None], None], "word": [["a"], []], "e": [np.ones((1, 2)), np.ones((2, 2))]}
    padded = ma.table(data).pad(2, value={"id": -1}).to(backend)
    arrays = lists(ma.concat([padded, padded]).take([3, 0]).to_dict(mask=list(data)))
    assert (arrays["id"], arrays["id__mask"]) == (
        [[-1, -1], [0, 0]],
        [[False, False], [True, False]],
    )
    assert arrays["word__mask"] == [[False, False], [True, False]]
    assert arrays["e__mask"] == [[[True] * 2] * 2, [[True] * 2, [False] * 2]]
    again = padded.fill_null(5).pad({"id": 3}, side="left", mask=True)
    assert again["id__mask"].to_pylist() == [[False, True, True], [False] * 3]


def test_pad_reads_lengths_from_the_schema(table):
    padded = table.pad()
    assert padded.schema["h"] == table.schema["h"].with_shape((None, 3))
    assert table.pad({"sequence": 2})["h"].to_pylist() == [[1, None], [0, 0], [3, 0]]
    with pytest.raises(ma.SchemaError, match="no greatest length"):
        ma.table({"x": [[1]]}).pad()
    with pytest.raises(ma.SchemaError, match="'id' has the shape"):
        table.pad({"id": 2})
    with pytest.raises(ma.ConversionError, match="cannot hold nan"):
        table.pad(value=np.nan)
    for options in ({"side": "up"}, {"truncate": True}, {"lengths": -1}):
        with pytest.raises(ValueError, match=r"must be|cannot be padded"):
            table.pad(**options)


def structure(tree):
    if isinstance(tree, dict):
        return {key: structure(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(map(structure, tree))
    if isinstance(tree, tf.RaggedTensor):
        return "ragged", tree.to_list()
    return "array", np.asarray(tree).tolist()


def question_answering(answers):
    ids = np.arange(8, dtype=np.int32).reshape(2, 4)
    spans = [{"start": answers(n), "end": answers(n + 1)} for n in (0, 2)]
    return {"inputs": [ids, ids > 2, ids % 2], "label": tuple(spans)}


def test_a_grouped_record_comes_back_in_its_structure(backend):
    record = question_answering(lambda n: np.array([[n, 5, 6], [n, 7, 8]], np.int32))
    table = ma.table(record, nested=True)
    assert list(table)[2:4] == ["inputs.2", "label.0.start"]
    for again in (table, ma.table(table.to_arrow()), ma.concat([table[:1], table[1:]])):
        assert structure(again.to(backend).to_dict(nested=True)) == structure(record)
    assert structure(table.group("label").to_dict(nested=True)) == structure(record["label"])
    assert list(table.group("label.1")) == ["start", "end"]
    pair = record["inputs"], record["label"]
    converted = ma.convert(pair, backend, nested=True)
    assert (structure(converted), framework_of(converted[0][0])) == (structure(pair), backend)


def test_a_grouped_record_with_any_number_of_answers():
    record = question_answering(lambda n: tf.ragged.constant([[n, 5], [n]]))
    record["inputs"].append(tf.ragged.constant([[1], []]))
    in_jax = ma.convert(record, "jax", nested=True)
    assert list(in_jax["label"][0]) == [
        f"{x}__{y}" for x in ("start", "end") for y in ("values", "offsets")
    ]
    back = ma.convert(in_jax, "tensorflow", nested=True, ragged="native")
    assert structure(back) == structure(record)


def test_a_list_with_a_member_missing_keeps_its_positions():
    table = ma.table({"x": [np.zeros(1), np.ones(1)]}, nested=True)
    assert structure(table.drop("x.0").to_dict(nested=True)) == {"x": {"1": ("array", [1])}}
    assert list(table.to_dict(mask="x.0", nested=True)["x"]) == ["0", "0__mask", "1"]
    assert ma.table({"x": [[1], [2, 3]]}, nested=True)["x"].shape == (2, None)


@pytest.mark.parametrize(
    "data",
    [
        {"a": {"b": [1]}, "a.b": [1]},
        {"a": {"b.c": [1], "b": {"c": [1]}}},
        {"a": [np.ones(1)], "a.0": [1]},
        {"a": {0: [1], "0": [1]}},
    ],
)
def test_name_collisions_raise(data):
    with pytest.raises(ma.SchemaError, match=r"Two columns are named 'a\."):
        ma.table(data, nested=True)


def test_native_ragged_tensors():
    table = ma.table({"a": [[1.0, None], None], "deep": [[["x"]], []], "n": [1, 2]})
    arrays = table.to("tensorflow").to_dict(fill={"a": 0}, ragged="native")
    assert structure(arrays) == {
        "a": ("ragged", [[1, 0], []]),
        "deep": ("ragged", [[[b"x"]], []]),
        "n": ("array", [1, 2]),
    }
    with pytest.raises(ma.ConversionError, match=r"'deep'.*2 levels"):
        table.to("torch").to_dict(ragged="native")
    with pytest.raises(ma.ConversionError, match="jax has no ragged tensor"):
        table.to("jax").to_dict(ragged="native")
    with pytest.raises(ValueError, match="'offsets' or 'native'"):
        table.to_dict(ragged="padded")


def test_loaders_take_the_same_options(tmp_path):
    rows = {"user": [{"h": [1, 2], "n": 1}, {"h": [], "n": 2}], "y": [[1], [0, 1]]}
    batches = ma.read_parquet(write(tmp_path / "a.parquet", rows)).batch(2)
    loader = batches.loader("tensorflow", label="y", ragged="native", nested=True)
    [(features, label)] = loader
    assert structure(features) == {"user": {"h": ("ragged", [[1, 2], []]), "n": ("array", [1, 2])}}
    assert label.to_list() == rows["y"]
    assert loader.spec[0]["user"]["h"] == loader.spec[1] == ((2, None), tf.int64)
    [(_, user)] = batches.loader("numpy", label="user", nested=True)
    assert list(user) == ["h__values", "h__offsets", "n"]
    with pytest.raises(ma.ConversionError, match="numpy has no ragged"):
        batches.loader("numpy", ragged="native")


def test_keyed_jagged_layout(backend):
    def layout(table, *names):
        jagged = table.to(backend).to_keyed_jagged(*names)
        assert {framework_of(jagged[key]) for key in ("values", "lengths")} == {backend}
        return lists(jagged)

    assert layout(ma.table({"a": [[1], []], "b": [[2, 3], [4]]})) == {
        "keys": ["a", "b"],
        "values": [1, 2, 3, 4],
        "lengths": [1, 0, 2, 1],
    }
    odd = {"id": [None, 2**40], "pair": np.array([[1, 2], [3, 4]], np.int8), "h": [[5, None], None]}
    assert layout(ma.table(odd).pad({"h": 3}), "h", "id", "pair") == {
        "keys": ["h", "id", "pair"],
        "values": [5, 2**40, 1, 2, 3, 4],
        "lengths": [1, 0, 0, 1, 2, 2],
    }
    with pytest.raises(ma.SchemaError, match="integer ids"):
        layout(ma.table({"a": [[0.5]]}))
