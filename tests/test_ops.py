import math
import pickle
import statistics
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import merlin_arrow as ma
from merlin_arrow import ops
from merlin_arrow.backends import deferred
from tests.support import run_python

WEIGHTS = np.arange(1, 21, dtype=np.float32).reshape(10, 2)
INT = pa.int32()


def splitmix64(seed):
    z = (seed + 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def fnv1a(data):
    state = 0xCBF29CE484222325
    for byte in data:
        state = (state ^ byte) * 0x100000001B3 % 2**64
    return state


def bucket(value, buckets):
    value = value.encode() if isinstance(value, str) else value
    return splitmix64(fnv1a(value) if isinstance(value, bytes) else value) % buckets


def deep(change, item):
    if isinstance(item, list):
        return [deep(change, x) for x in item]
    if isinstance(item, dict):
        return {key: deep(change, x) for key, x in item.items()}
    return None if item is None else change(item)


def described(values, **schema):
    return ma.table({"x": values}, schema=[ma.ColumnSchema("x", **schema)])


ELEMENTWISE = {
    "embedding": (lambda: ops.Embedding("x", WEIGHTS, into=None), lambda v: WEIGHTS[v].tolist()),
    "id list": (
        lambda: ops.Embedding("x", WEIGHTS, ids=range(9, -1, -1), into=None),
        lambda v: WEIGHTS[9 - v].tolist(),
    ),
    "hash": (lambda: ops.HashBucket("x", 97, first=1), lambda v: bucket(v, 97) + 1),
    "normalize": (lambda: ops.Normalize("x", 3, 4), lambda v: (v - 3) / 4),
    "log1p": (lambda: ops.Log1p("x"), lambda v: float(np.float32(math.log1p(v)))),
    "clip": (lambda: ops.Clip("x", 2, 6), lambda v: min(max(v, 2), 6)),
    "one-hot": (lambda: ops.OneHot("x", 10), lambda v: [float(v == i) for i in range(10)]),
}
ALL = {name: make for name, (make, _) in ELEMENTWISE.items()} | {
    "encode": lambda: ops.Encode("x", ma.Vocabulary([9, 5, 1])),
    "slice": lambda: ops.ListSlice("x", -1),
}
LAYOUTS = {
    "scalar": pa.array([0, 9, None, 4], INT),
    "fixed": pa.array([[0, 0], [1, 9], None, [None, 3]], pa.list_(INT, 2)),
    "ragged": pa.array([[7], [1, 9, None], None, [], [3]], pa.list_(INT)),
    "nested": pa.array([[[7]], [[1], None, [], [2, None]], None], pa.list_(pa.list_(INT))),
    "ragged of fixed": pa.array([[], [[1, 2], None], [[3, None]]], pa.list_(pa.list_(INT, 2))),
    "fixed of ragged": pa.array([[[], [1]], [[2, 3], None]], pa.list_(pa.list_(INT), 2)),
    "struct": pa.array([{"a": 1, "b": [2]}, None, {"a": None, "b": [3, 4]}]),
    "structs": pa.array([[{"a": 1}], [None, {"a": None}, {"a": 5}], None]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_each_value_changes_and_lists_and_nulls_stay(name, layout):
    make, oracle = ELEMENTWISE[name]
    operator, schemas = make(), []
    for array in (LAYOUTS[layout], LAYOUTS[layout][1:], LAYOUTS[layout][:0]):
        table = ma.table({"x": array, "other": np.arange(len(array))})
        result = operator(table)
        assert result["x"].to_pylist() == deep(oracle, array.to_pylist())
        assert table["x"].to_pylist() == array.to_pylist()
        assert result["other"] is table["other"]
        result.to_arrow().validate(full=True)
        schemas.append(result.schema)
    assert schemas[0] == schemas[1] == schemas[2]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_padding_is_not_taken_for_a_value(name, side):
    make, oracle = ELEMENTWISE[name]
    padded = ma.table({"x": [[5, 1], [], [3]]}).pad({"x": 2}, value=-7, side=side)
    result = make()(padded)
    blank = -7 if name in ("normalize", "log1p", "clip") else deep(lambda _: 0, oracle(0))
    order = -1 if side == "left" else 1
    expected = [[oracle(5), oracle(1)], [blank, blank], [oracle(3), blank][::order]]
    assert result["x"].to_pylist() == expected
    mask = result.to_dict(mask="x")["x__mask"].reshape(3, 2, -1)
    real = [[True, True], [False, False], [True, False][::order]]
    assert mask.all(2).tolist() == mask.any(2).tolist() == real


@pytest.mark.parametrize("name", ALL)
def test_the_result_is_in_the_framework_of_the_input(name, backend):
    table = ma.table({"x": [[1, 5], [], [9]]})
    result = ALL[name]()(table.to(backend))
    assert result["x"].backend == backend
    assert result.to_pylist() == ALL[name]()(table).to_pylist()


@pytest.mark.parametrize("name", ALL)
def test_an_operator_pickles_and_serves_threads_with_different_schemas(name):
    operator = ALL[name]()
    tables = [ma.table({"x": np.full((50, i + 1), i)}) for i in range(8)]
    expected = [operator(table).to_pylist() for table in tables]
    copy = pickle.loads(pickle.dumps(operator))
    assert repr(copy) == repr(operator) == repr(ALL[name]())
    with ThreadPoolExecutor(4) as pool:
        assert [x.to_pylist() for x in pool.map(copy, tables * 10)] == expected * 10


def test_repr_shows_every_setting():
    assert repr(ops.Clip(ma.Tags.CONTINUOUS, max={"a": np.int8(3)}, into="{}_c")) == (
        "Clip([Tags.CONTINUOUS], max={'a': 3}, into='{}_c')"
    )
    assert repr(ops.Normalize("x", [1, 2], 3)) == "Normalize(['x'], mean=[1.0, 2.0], std=3.0)"
    other = WEIGHTS.copy()
    other[5, 1] = 0
    assert repr(ops.Embedding("x", WEIGHTS)) != repr(ops.Embedding("x", other))
    assert repr(ops.Embedding("x", WEIGHTS)) == repr(ops.Embedding("x", np.asfortranarray(WEIGHTS)))
    lists = [["ab", "c"], ["a", "bc"], ["c", "ab"], [1, 2], [2, 1], pa.array(["z", "ab", "c"])[1:]]
    texts = [repr(ops.Encode("x", values)) for values in lists]
    assert len(set(texts)) == 5
    assert texts[0] == texts[-1]


def test_columns_are_chosen_by_name_group_or_tag():
    data = {"a": [9], "user": {"b": [9], "c": [9]}, "d": [9]}
    table = ma.table(data, schema=[ma.ColumnSchema("d", tags=["mine"])])
    assert ops.Clip(["user", "mine"], max={"user": 1, "user.c": 2, "mine": 3})(
        table
    ).to_pylist() == [{"a": 9, "user": {"b": 1, "c": 2}, "d": 3}]
    assert ops.Clip(["a", "user.b"], max=1, into="{}2")(table).to_pylist() == [
        {"a": 9, "a2": 1, "user": {"b": 9, "b2": 1, "c": 9}, "d": 9}
    ]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ops.Log1p("agee"), "Did you mean 'age'"),
        (lambda: ops.Log1p(ma.Tags.TARGET), "No column has"),
        (lambda: ops.Log1p([]), "Give a name"),
        (lambda: ops.Log1p("city"), "'city' is string, but Log1p takes numbers"),
        (lambda: ops.Log1p("age", dtype="int32"), "float dtype"),
        (lambda: ops.Log1p("age", into="city"), "Two columns are named 'city'.*into="),
        (lambda: ops.Log1p("price"), r"'price' holds -1.0.*\(row 1\)"),
        (lambda: ops.Normalize("age", 0, 1e-40), "'age' holds 31, which gives no finite float32"),
        (lambda: ops.Normalize("age", [1, 2], 1), "'age' has the shape"),
        (lambda: ops.Normalize(["age", "price"], {"age": 1}, 1), "no mean for 'price'"),
        (lambda: ops.Clip("age", 0.5), "'age' is int64, which cannot hold 0.5"),
        (lambda: ops.Clip("age", 5, 1), "min=5 above max=1"),
        (lambda: ops.HashBucket("price", 5), "'price' is float64"),
        (lambda: ops.OneHot("age"), "'age' has no domain"),
        (lambda: ops.ListSlice("age", 1), "'age' holds no lists"),
        (lambda: ops.Encode("city", [1, 2]), "'city' is string"),
        (lambda: ops.Embedding("city", WEIGHTS), "ids="),
        (lambda: ops.Embedding("age", WEIGHTS[0]), r"\[ids, dim\]"),
        (lambda: ops.Embedding("age", WEIGHTS, ids=range(7)), "10 rows, but the ids need 7"),
        (lambda: ops.Embedding("age", WEIGHTS, ids=[1] * 10), "repeated"),
        (lambda: ops.Embedding("age", WEIGHTS, default=[1, 2, 3]), "no row of float32"),
        (lambda: ops.Embedding("age", "absent.npy"), "Cannot map .*absent.npy"),
    ],
)
def test_bad_input_is_explained(make, message):
    with pytest.raises(ma.Error, match=message):
        make()({"age": [31, 5], "price": [0.5, -1.0], "city": ["Oslo", "Lima"]})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ops.Normalize("x", 0, 0), "std must be finite and above 0"),
        (lambda: ops.Normalize("x", math.nan, 1), "mean must be finite"),
        (lambda: ops.Clip("x"), "min, max or both"),
        (lambda: ops.Clip("x", math.nan), "must be numbers"),
        (lambda: ops.HashBucket("x", 0), "at least 1"),
        (lambda: ops.Embedding("x", WEIGHTS, default_row=10), "below 10"),
        (lambda: ops.Embedding("x", WEIGHTS, default=0, default_row=0), "not both"),
    ],
)
def test_bad_settings_raise_at_once(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("wrong", [np.int8(-2), np.int64(-2), np.int64(10), np.uint64(2**64 - 2)])
@pytest.mark.parametrize("name", ["embedding", "one-hot"])
def test_an_id_out_of_range_is_named(name, wrong):
    ids = np.array([1, 2, 3, wrong], wrong.dtype)
    with pytest.raises(ma.ConversionError, match=rf"'x' holds {wrong},.* 0 to 9 \(row 1\)"):
        ALL[name]()({"x": (ids, [0, 2, 4])})


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_the_number_under_a_null_is_ignored(name):
    make, oracle = ELEMENTWISE[name]
    ids = pa.array(np.array([-2, 3]), mask=np.array([True, False]))
    assert make()({"x": ids})["x"].to_pylist() == [None, oracle(3)]


@pytest.mark.parametrize(
    ("default", "vector"),
    [({"default": 0}, [0, 0]), ({"default": [7, 8]}, [7, 8]), ({"default_row": 1}, [3, 4])],
)
def test_a_default_stands_in_for_missing_ids_alone(default, vector):
    result = ops.Embedding("x", WEIGHTS, **default)({"x": [-2, 0, 10, None]})
    assert result["x_embedding"].to_pylist() == [vector, [1, 2], vector, None]


@pytest.mark.parametrize(("rows", "oslo"), [(2, 1), (5, 4)])
def test_a_vocabulary_finds_rows_with_or_without_the_reserved_ones(rows, oslo):
    vocabulary, data = ma.Vocabulary(["Lima", "Oslo"]), {"x": [["Oslo", None], ["Pune"]]}
    with pytest.raises(ma.ConversionError, match=r"'x' holds 'Pune'.*\(row 1\)"):
        ops.Embedding("x", WEIGHTS[:rows], ids=vocabulary)(data)
    result = ops.Embedding("x", WEIGHTS[:rows], ids=vocabulary, default=-1)(data)
    assert result["x_embedding"].to_pylist() == [[WEIGHTS[oslo].tolist(), None], [[-1, -1]]]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("opened", [str, lambda path: np.load(path, mmap_mode="r")])
def test_a_mapped_file_pickles_by_path(tmp_path, opened, order):
    weights, path = np.arange(80_000.0).reshape(-1, 8), tmp_path / "items.npy"
    np.save(path, np.asarray(weights, order=order))
    stored = pickle.dumps(ops.Embedding("x", opened(path), default=0))
    assert len(stored) < 1000
    vectors = pickle.loads(stored)({"x": [9_999, 3, 10_000]}).to_dict()["x_embedding"]
    assert vectors.tolist() == [*weights[[9_999, 3]].tolist(), [0] * 8]
    assert vectors.flags.writeable
    np.save(path, weights + 1)
    with pytest.raises(ma.DataError, match="has changed"):
        pickle.loads(stored)


@pytest.mark.parametrize("shape", [(7, 31), (7, 32), (7, 33), (1, 64), (7, 5, 20)])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_rows_of_any_width_come_through_the_kernel(shape, dtype, monkeypatch):
    monkeypatch.setattr(deferred, "worth_a_kernel", lambda _: True)
    weights = np.random.default_rng(0).integers(1, 256, shape).astype(dtype)
    lookup, ids = ops.Embedding("x", weights, default=0), np.arange(-20, 20, dtype=np.int32)
    expected = [weights[i] if 0 <= i < len(weights) else 0 * weights[0] for i in ids]
    np.testing.assert_array_equal(lookup({"x": ids})["x_embedding"].values, expected)
    assert lookup({"x": ids[:0]})["x_embedding"].values.shape == (0, *shape[1:])


def test_part_of_a_mapped_file_is_not_taken_for_the_whole(tmp_path):
    np.save(tmp_path / "items.npy", WEIGHTS)
    lookup = ops.Embedding("x", np.load(tmp_path / "items.npy", mmap_mode="r")[4:])
    assert pickle.loads(pickle.dumps(lookup))({"x": [0]})["x_embedding"].to_pylist() == [[9, 10]]


def test_hashes_are_fixed_for_ever():
    # The published test vectors of both functions.
    assert (splitmix64(0), fnv1a(b"foobar")) == (0xE220A8397B1DCDAF, 0x85944171F73967E8)
    hashed = ops.HashBucket(["n", "s"], 1_000_003)({"n": [0, 1, -1], "s": ["", "Oslo", "é"]})
    assert hashed["n"].to_pylist() == [4995, 745530, 55612]
    assert hashed["s"].to_pylist() == [832924, 863228, 743607]


@given(st.data(), st.sampled_from([f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)]))
def test_integers_hash_by_value_at_any_width(data, dtype):
    numbers = data.draw(st.lists(st.integers(np.iinfo(dtype).min, np.iinfo(dtype).max)))
    buckets = data.draw(st.integers(1, 2**62))
    result = ops.HashBucket("x", buckets)({"x": np.array(numbers, dtype)[::-1]})
    assert result["x"].to_pylist() == [bucket(x, buckets) for x in numbers[::-1]]


@given(
    st.lists(st.none() | st.lists(st.none() | st.text(), min_size=2, max_size=2)),
    st.sampled_from([pa.string(), pa.large_string(), pa.string_view(), pa.binary()]),
    st.sampled_from([-1, 2]),
)
def test_strings_hash_by_their_bytes(rows, kind, size):
    result = ops.HashBucket("x", 1009)({"x": pa.array(rows, pa.list_(kind, size))[1:]})
    assert result["x"].to_pylist() == deep(lambda x: bucket(x, 1009), rows[1:])


def test_encode_gives_the_reserved_ids():
    table = ma.table({"a": [["x", None], ["?"]], "b": [7, 8]}).pad({"a": 2})
    result = ops.Encode(["a", "b"], {"a": ["y", "x"], "b": ma.Vocabulary([8])})(table)
    assert result.to_pylist() == [{"a": [4, 1], "b": 2}, {"a": [2, 0], "b": 3}]
    assert [column.int_domain.max for column in result.schema] == [4, 3]


@pytest.mark.parametrize(
    ("name", "dtype", "inner", "tags", "domain"),
    [
        ("embedding", "float32", ((1, 4), 2), {"item", "embedding"}, None),
        ("hash", "int64", ((1, 4),), {"item", "id", "categorical"}, (0, 97)),
        ("encode", "int64", ((1, 4),), {"item", "id", "categorical"}, (0, 5)),
        ("normalize", "float32", ((1, 4),), {"item", "continuous"}, (-0.75, 1.5)),
        ("log1p", "float32", ((1, 4),), {"item", "continuous"}, (0, math.log(10))),
        ("clip", "int64", ((1, 4),), {"item", "id", "categorical"}, (2, 6)),
        ("one-hot", "float32", ((1, 4), 10), {"item"}, (0, 1)),
        ("slice", "int64", ((0, 1),), {"item", "id", "categorical"}, (0, 9)),
    ],
)
def test_the_schema_describes_the_result(name, dtype, inner, tags, domain):
    properties = {"domain": {"min": 0, "max": 9}, "cat_path": "unique.x.parquet"}
    table = described(
        [[4]], dims=(None, (1, 4)), tags=["item_id", "categorical"], properties=properties
    )
    made = ALL[name]()(table).schema["x"]
    assert (made.dtype.name, made.shape[1:], set(made.tags)) == (dtype, inner, tags)
    found = made.int_domain or made.float_domain
    assert (found and found[:2]) == (domain and pytest.approx(domain))
    assert ("cat_path" in made.properties) == (name == "slice")


@pytest.mark.parametrize("most", [2, 200])
def test_one_hot_takes_its_size_from_the_domain(most):
    table = described([most, 0, 1], properties={"domain": {"min": 0, "max": most}})
    expected = [[i == x for i in range(most + 1)] for x in (most, 0, 1)]
    assert ops.OneHot("x", dtype=bool)(table)["x"].to_pylist() == expected
    assert ops.OneHot("x")(table[:0])["x"].values.shape == (0, most + 1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_floats_keep_their_dtype_and_nan(dtype):
    table = ma.table({"x": [0.0, math.nan, math.inf]}).cast(dtype)
    for operator, first, last in [
        (ops.Normalize("x", 1, 2), -0.5, math.inf),
        (ops.Log1p("x"), 0, math.inf),
        (ops.Clip("x", 1, 2), 1, 2),
    ]:
        result = operator(table)["x"]
        assert result.schema.dtype.name == result.values.dtype.name == dtype
        np.testing.assert_equal(result.to_pylist(), [first, math.nan, last])


def test_large_integers_keep_their_digits():
    times = [1_700_000_000, 1_700_000_001]
    assert ops.Normalize("x", times[0], 1)({"x": times})["x"].to_pylist() == [0, 1]
    assert ops.Clip("x", 2**53 + 1)({"x": [0]})["x"].to_pylist() == [2**53 + 1]
    assert ops.Clip("x", -5, 300)({"x": np.uint8([0, 255])})["x"].to_pylist() == [0, 255]


@pytest.mark.parametrize("shape", [(3,), (3, 1, 1)])
def test_normalize_broadcasts_over_channels(shape):
    images = np.arange(54, dtype=np.uint8).reshape(2, 3, 3, 3)
    mean, std = np.reshape([1, 2, 3], shape), np.reshape([2, 4, 8], shape)
    result = ops.Normalize("x", mean, std)({"x": images})
    assert result["x"].to_pylist() == ((images - mean) / std).tolist()


def test_fit_streams_and_skips_what_is_no_value(tmp_path):
    numbers = (1e9 + np.random.default_rng(0).normal(size=99)).tolist()
    data = pa.table({"x": [[x, None, math.nan] for x in numbers], "same": [0.1] * 99})
    pq.write_table(data, tmp_path / "part.parquet", row_group_size=10)
    for source in (ma.read_parquet(tmp_path).batch(7), ma.table(data).pad({"x": 5})):
        mean, std, _ = ops.Normalize.fit(source, ["x", "same"]).settings.values()
        assert mean["x"] == pytest.approx(statistics.fmean(numbers), abs=1e-5)
        assert std["x"] == pytest.approx(statistics.pstdev(numbers), rel=1e-6)
        assert (mean["same"], std["same"]) == (0.1, 1)
    with pytest.raises(ma.SchemaError, match="'x' has no values"):
        ops.Normalize.fit({"x": [math.nan]}, "x")


@given(st.integers(-6, 6), st.none() | st.integers(-6, 6))
def test_list_slices_are_pythons(start, stop):
    operator = ops.ListSlice("x", start, stop)
    text = pa.array([["a", None, "b"], None, ["c", "d", "e"]], pa.list_(pa.string(), 3))
    for array in [text, *(x for key, x in LAYOUTS.items() if key not in ("scalar", "struct"))]:
        table = ma.table({"x": array})
        result = operator(table)
        assert result["x"].to_pylist() == [x and x[start:stop] for x in array.to_pylist()]
        assert result.schema.first.is_ragged == table.schema.first.is_ragged
    rows = [list(range(n)) for n in range(2, 9)]
    lengths = [len(row[start:stop]) for row in rows]
    bounds = operator(described(rows, dims=(None, (2, 8)))).schema["x"].value_count
    assert bounds.min <= min(lengths)
    assert bounds.max == max(*lengths, 1)


def test_a_slice_keeps_the_marks_of_padding():
    padded = ma.table({"x": [[1, 2, 3], [4]]}).pad({"x": 3}, side="left")
    arrays = ops.ListSlice("x", -2)(padded).to_dict(mask="x")
    assert arrays["x"].tolist() == [[2, 3], [0, 4]]
    assert arrays["x__mask"].tolist() == [[True, True], [False, True]]


def test_a_group_is_not_taken_for_an_equal_dotted_name():
    operator = ops.Clip("a.b", max=1)
    assert operator({"a": {"b": [5]}}).to_pylist() == [{"a": {"b": 1}}]
    assert operator({"a.b": [5]}).to_pylist() == [{"a.b": 1}]


@pytest.mark.parametrize("name", ALL)
def test_a_data_set_maps_as_a_table_does(name):
    rows = [[i % 10, None][: i % 3] if i % 7 else None for i in range(100)]
    table, operator = described(rows, tags=["item"]), ALL[name]()
    expected = operator(table)
    for dataset in (ma.dataset(table).map(operator), ma.dataset(table).batch(8).map(operator)):
        assert dataset.schema == expected.schema
        assert pickle.loads(pickle.dumps(dataset)).collect().to_pylist() == expected.to_pylist()


def test_a_checkpoint_knows_the_settings():
    def loader(buckets):
        dataset = ma.dataset({"x": [1, 2]}).batch(1).map(ops.HashBucket("x", buckets))
        return dataset.loader("numpy")

    state = loader(10).state_dict()
    loader(10).load_state_dict(state)
    with pytest.raises(ma.StateError):
        loader(11).load_state_dict(state)


@pytest.mark.slow
def test_numba_is_imported_by_construction_alone():
    code = """
import sys
from merlin_arrow import ops
ops.Log1p("x")({"x": [1]})
print("numba" in sys.modules)
operator = ops.HashBucket("x", 5)
print("numba" in sys.modules, repr(ops.Encode("x", ["a", "b"])))
"""
    assert run_python(code).splitlines() == ["False", f"True {ops.Encode('x', ['a', 'b'])!r}"]
