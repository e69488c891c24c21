"""`Schema.validate`, `infer_schema` and `Schema.diff`, against loops over plain Python lists."""

import math
import threading
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import merlin_arrow as ma
from merlin_arrow.table import checks
from tests.support import BACKENDS, ids, workers, write, write_ids

C = ma.ColumnSchema
SEEDED = settings(max_examples=150, deadline=None, derandomize=True, database=None)
VALUES = {
    "int64": st.sampled_from([-(2**63), -129, -1, 0, 1, 5, 128, 2**24 + 1, 2**53, 2**53 + 1]),
    "uint64": st.sampled_from([0, 3, 255, 256, 2**63, 2**64 - 1]),
    "float64": st.sampled_from([math.nan, math.inf, -math.inf, -1.0, 0.0, 0.1, 2.5, 128.0, 1e300]),
    "float32": st.sampled_from([math.nan, math.inf, -0.5, 0.0, 3.0, 2.0**24, 2.0**53]),
}
BOUNDS = st.sampled_from([-1, 0, 0.5, 3, 200, 2**24 + 1, 2**53, 2**70])


def bounded(name, low, high, **options):
    return C(name, properties={"domain": {"min": low, "max": high}}, **options)


def summary(violations):
    return [(x.column, x.kind, x.row, x.count) for x in violations]


def at_depth(row, depth):
    """The things that are not null, `depth` lists deep in a row."""
    if row is None:
        return []
    return [row] if not depth else [x for item in row for x in at_depth(item, depth - 1)]


def nearest(value, dtype):
    with np.errstate(over="ignore"):
        return np.dtype(dtype).type(float(value)).item()


def holds(dtype, value):
    if "float" in dtype:
        return value != value or nearest(value, dtype) == value
    limits = np.iinfo(dtype)
    return math.isfinite(value) and value == int(value) and limits.min <= value <= limits.max


@st.composite
def columns(draw):
    """An Arrow array of numbers in up to three levels of lists, with nulls at every level."""
    dtype = draw(st.sampled_from(list(VALUES)))
    kind, rows = pa.type_for_alias(dtype), VALUES[dtype]
    sizes = draw(st.lists(st.sampled_from([None, None, 2]), max_size=3))
    for size in sizes:
        kind = pa.list_(kind, size or -1)
        rows = st.lists(rows | st.none(), min_size=size or 0, max_size=size or 3)
    return pa.array(draw(st.lists(rows | st.none(), max_size=9)), kind), dtype, sizes[::-1]


def in_parts(array, rows):
    return iter([{"x": array[i : i + rows]} for i in range(0, len(array) or 1, rows)])


@SEEDED
@given(columns(), st.data())
def test_violations_are_those_that_a_loop_finds(column, data):
    array, _, sizes = column
    dtype = data.draw(st.sampled_from([*VALUES, "int8", "uint8", "float16"]))
    dims = [data.draw(st.sampled_from([None, 2, 1, (1, 2), (2, None)])) for _ in sizes]
    low, high = sorted([data.draw(BOUNDS), data.draw(BOUNDS)])
    schema = ma.Schema([bounded("x", low, high, dtype=dtype, dims=(None, *dims))])
    if "float" in dtype:
        low, high = nearest(low, dtype), nearest(high, dtype)

    rules = [("dtype", len(dims), lambda x: not holds(dtype, x))]
    for depth, dim in enumerate(dims):
        a, b = dim if isinstance(dim, tuple) else (dim or 0, dim)
        rules.append(("shape", depth, lambda x, a=a, b=b: not a <= len(x) <= (b or 9)))
    rules.append(("domain", len(dims), lambda x: x < low or x > high))
    expected = []
    for kind, depth, is_wrong in rules:
        rows = [
            i for i, x in enumerate(array.to_pylist()) if any(map(is_wrong, at_depth(x, depth)))
        ]
        expected += [("x", kind, rows[0], len(rows))] if rows else []

    assert summary(schema.validate({"x": array})) == expected
    assert summary(schema.validate(in_parts(array, 2))) == expected
    assert summary(schema.validate(lambda: in_parts(array, 4))) == expected


@SEEDED
@given(columns())
def test_inferred_bounds_are_those_that_a_loop_finds(tmp_path_factory, column):
    array, dtype, sizes = column
    rows, dims = array.to_pylist(), []
    for depth, size in enumerate(sizes):
        lengths = [len(x) for row in rows for x in at_depth(row, depth)]
        dims.append(size or ((min(lengths), max(lengths)) if lengths else None))
    values = [x for row in rows for x in at_depth(row, len(sizes)) if x == x]
    ends = {"min": min(values), "max": max(values)} if values else {}
    domain = {key: x for key, x in ends.items() if math.isfinite(x)}
    properties = {"domain": domain} if domain else {}
    expected = ma.Schema([C("x", dtype=dtype, dims=(None, *dims), properties=properties)])

    path = write(tmp_path_factory.getbasetemp() / "inferred", {"x": array}, row_group_size=3)
    for data in ({"x": array}, in_parts(array, 2), ma.read_parquet(path)):
        assert ma.infer_schema(data) == expected
    assert not expected.validate(ma.read_parquet(path), strict=True)


ROWS = {"id": [1, 300, 2, -4], "history": [[1], [], [2, 3, 4], [99]], "name": list("abcd")}
SCHEMA = ma.Schema(
    [
        bounded("id", 0, 10, dtype="int8"),
        bounded("history", 1, 9, dims=(None, (1, 2))),
        C("name", dtype="string"),
        C("gone"),
    ]
)
BROKEN = [
    ("id", "dtype", 1, 1),
    ("id", "domain", 1, 2),
    ("history", "shape", 1, 2),
    ("history", "domain", 3, 1),
    ("gone", "missing", None, None),
]
FORMS = {
    **{to: lambda to=to: ma.table(ROWS).to(to) for to in BACKENDS},
    **{f"{to} dict": lambda to=to: ma.convert(ROWS, to) for to in BACKENDS},
    **{to: lambda to=to: ma.convert(ROWS, to) for to in ("arrow", "pandas", "polars")},
    "native": lambda: ma.convert(ROWS, "tensorflow", ragged="native"),
    "reader": lambda: pa.table(ROWS).to_reader(3),
    "arrow dataset": lambda: pyarrow.dataset.dataset(pa.table(ROWS)),
    "batches": lambda: iter(ma.dataset(ROWS).batch(3).loader("torch")),
    "dataset": lambda: ma.dataset(ROWS).batch(3),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_gives_the_same(form):
    found = SCHEMA.validate(FORMS[form]())
    assert summary(found) == BROKEN
    assert str(found[1]) == "'id' holds 300, outside its domain of 0 to 10 (row 1), and 1 more row"
    inferred = ma.infer_schema(FORMS[form]())
    assert inferred["id"].int_domain[:2] == (-4, 300)
    assert (inferred["history"].shape, inferred["history"].int_domain.max) == ((None, (0, 3)), 99)


def test_gradients_and_half_floats():
    import torch

    values = torch.tensor([0.5, math.nan, 3.0], requires_grad=True)
    data = {"a": values, "b": values.bfloat16(), "c": values.half()}
    schema = ma.Schema(bounded(name, 0, 1, dtype="float32") for name in data)
    assert summary(schema.validate(data)) == [(name, "domain", 2, 1) for name in data]
    assert {column.float_domain[:2] for column in ma.infer_schema(data)} == {(0.5, 3.0)}
    narrow = ma.Schema([C("a", dtype="bfloat16")])
    assert summary(narrow.validate({"a": [0.5, 0.1, 257.0]})) == [("a", "dtype", 1, 2)]


@pytest.mark.parametrize(
    ("values", "dtype", "row"),
    [
        (["1"], "int64", None),
        ([1], "string", None),
        ([0.5], "timestamp[s]", None),
        ([{"a": 1}], "int64", None),
        ([1], "struct", None),
        ([1, 2], "bool", 1),
        ([1, 2**40], "date32", 1),
        (pa.array([1000, 1500], pa.timestamp("ms")), "timestamp[s]", 1),
        ([Decimal("1.0"), Decimal("1.5")], "decimal128(5, 0)", 1),
        ([b"\xff"], "string", None),
    ],
)
def test_other_dtypes_that_do_not_fit(values, dtype, row):
    [found] = ma.Schema([C("x", dtype=dtype)]).validate({"x": values})
    assert (found.kind, found.row) == ("dtype", row)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [([1], "int8"), ([2.0], "int64"), ([5], "timestamp[s]"), ([b"a"], "string")],
)
def test_another_dtype_that_changes_no_value_is_wrong_only_if_strict(values, dtype):
    schema = ma.Schema([C("x", dtype=dtype)])
    assert not schema.validate({"x": values})
    assert summary(schema.validate({"x": values}, strict=True)) == [("x", "dtype", None, None)]


def test_ranks_groups_and_columns_without_values():
    schema = ma.Schema(
        [C("a", dims=(None,)), C("b", dtype="int8", dims=(None, 2)), C("g"), bounded("g2.x", 0, 1)]
    )
    data = {"a": [[1]], "b": [None], "g": [{"x": 1}], "g2": [{"x": 2}]}
    for form in (data, ma.dataset(data)):
        assert summary(schema.validate(form)) == [
            ("a", "shape", None, None),
            ("g2.x", "domain", 0, 1),
        ]
    words = ma.Schema([C("w", dims=(None, 2))])
    assert summary(words.validate({"w": [["a", "b"], None, ["c"]]})) == [("w", "shape", 2, 1)]


def test_masked_nulls_and_padding_are_not_values():
    rows = ma.table({"a": [5, None], "b": [[5, None], [6]], "c": [[5], [6, 7]]}).pad({"c": 3})
    schema = ma.Schema(bounded(name, 5, 7) for name in "abc")
    assert not schema.validate(rows)
    assert not schema.validate(rows.to("torch").to_dict(mask=["a", "b", "c"]))
    assert [x.column for x in schema.validate(rows.to_dict(fill=0))] == ["a", "b", "c"]
    assert ma.infer_schema(rows)["c"].int_domain[:2] == (5, 7)


def test_a_size_that_is_left_open_comes_from_the_first_list():
    schema = ma.Schema([C("v", is_list=True, is_ragged=False)])
    parts = [{"v": [None]}, {"v": [None, [1, 2]]}, {"v": [[1], [3, 4], [5]]}]
    assert summary(schema.validate(iter(parts))) == [("v", "shape", 3, 2)]


PIPELINES = {
    "plain": lambda ds: ds,
    "shuffled": lambda ds: ds.shuffle(seed=3, window=25),
    "sharded": lambda ds: ds.shuffle(seed=1).shard(1, 2).batch(7, drop_last=True),
    "repeated": lambda ds: ds.shuffle(window=20).repeat(2).limit(170),
    "limited": lambda ds: ds.limit(75),
    "filtered": lambda ds: ds.filter(pc.field("id") > 33),
    "mapped batches": lambda ds: ds.shuffle(window=30).batch(8).map(lambda t: t),
    "cached": lambda ds: ds.cache(),
    "uncounted": lambda ds: ds.filter(lambda t: t["id"].values % 2 == 0).batch(9, drop_last=True),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline_is_checked_as_it_delivers_and_names_the_file(tmp_path, name):
    folder = write_ids(tmp_path / "ids", [50, 50], row_group_size=10)
    data = PIPELINES[name](ma.read_parquet(folder))
    delivered = ids(data)
    rows = [row for row, value in enumerate(delivered) if value > 61]
    [found] = ma.Schema([bounded("id", 0, 61)]).validate(data)
    assert (found.row, found.count) == (rows[0], len(rows))
    in_file = f"{folder / 'part_1.parquet'}, row {delivered[rows[0]] - 50}"
    assert found.place == in_file if name != "uncounted" else found.place == f"row {rows[0]}"
    assert ma.infer_schema(data)["id"].int_domain[:2] == (min(delivered), max(delivered))
    assert not workers()


def test_a_stored_schema_that_the_reader_would_raise_for_is_listed(tmp_path):
    write(tmp_path / "d" / "a.parquet", ROWS)
    SCHEMA.write(tmp_path / "d")
    data = ma.read_parquet(tmp_path / "d")
    with pytest.raises(ma.Error):
        data.collect()
    assert summary(data.schema.validate(data, strict=True)) == BROKEN[:-1]


def test_a_cast_that_was_asked_for_may_round(tmp_path):
    path, schema = write(tmp_path / "a", {"x": [0.1]}), ma.Schema([C("x", dtype="float32")])
    assert not schema.validate(ma.read_parquet(path, schema=schema), strict=True)
    assert summary(schema.validate(ma.read_parquet(path))) == [("x", "dtype", 0, 1)]


def test_the_name_of_a_folder_is_parsed(tmp_path):
    for value in ("0.1", "7"):
        write(tmp_path / f"d={value}" / "a", {"x": [1]})
    data = ma.read_parquet(tmp_path)
    [found] = ma.Schema([bounded("d", 0, 0.1, dtype="float32")]).validate(data)
    assert (found.kind, found.place) == ("domain", f"{tmp_path / 'd=7' / 'a'}, row 0")


@pytest.mark.parametrize("form", [ma.table, ma.dataset])
def test_large_data_is_measured_on_the_workers_and_added_up(monkeypatch, form):
    threads, check = set(), checks.check

    def noting(demands, block):
        if len(block):
            threads.add(threading.current_thread().name.partition("_")[0])
        return check(demands, block)

    monkeypatch.setattr(checks, "check", noting)
    data = form({"id": np.arange(5_000_000)})
    [found] = ma.Schema([bounded("id", 0, 2_999_999)]).validate(data)
    assert (found.row, found.count, found.place) == (3_000_000, 2_000_000, "row 3000000")
    assert threads == {"merlin-arrow"}


def test_data_without_rows_and_data_that_cannot_be_read(tmp_path):
    empty = ma.read_parquet(write(tmp_path / "a", pa.table(ROWS).slice(0, 0)))
    assert summary(SCHEMA.validate(empty)) == BROKEN[-1:]
    assert ma.infer_schema(empty) == empty.schema
    assert summary(ma.Schema(["gone"]).validate(ma.dataset(ROWS))) == BROKEN[-1:]
    for measure in (SCHEMA.validate, ma.infer_schema):
        with pytest.raises(ValueError, match="without end"):
            measure(ma.dataset(ROWS).repeat())
        with pytest.raises(TypeError, match="read_parquet"):
            measure(tmp_path)
        with pytest.raises(TypeError, match="Give its data set"):
            measure(ma.dataset(ROWS).batch(2).loader())
        data = ma.read_parquet(write(tmp_path / "b", ROWS))
        (tmp_path / "b").write_bytes(b"gone")
        with pytest.raises(ma.DataError):
            measure(data)
    assert not workers()


def test_inference_keeps_what_is_stated():
    stated = [bounded("id", -9, 999, tags="user_id"), C("history", dims=(None, (0, 50)))]
    inferred = ma.infer_schema(ma.table(ROWS, schema=stated))
    assert inferred["id"] == stated[0].with_dtype("int64").with_shape((None,))
    assert (inferred["history"].shape, inferred["history"].int_domain.max) == ((None, (0, 50)), 99)


def test_inference_over_tables_that_differ():
    found = ma.infer_schema(iter([{"a": [None]}, {"a": [[4], [5, 6]]}, {"a": [[]]}]))["a"]
    assert (found.dtype.name, found.shape, found.int_domain.min) == ("int64", (None, (0, 2)), 4)
    with pytest.raises(ma.SchemaError, match="dtype of 'a' changed from 'int64' to 'float64'"):
        ma.infer_schema(iter([{"a": [1]}, {"a": [0.5]}]))


@pytest.mark.parametrize(
    "values", [[math.inf], [-math.inf], [math.nan, 0.0], [math.nan, -2.0, 1.0]]
)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_footers_give_the_same_range_as_rows(tmp_path, values, dtype):
    rows = pa.table({"x": np.array(values, dtype)})
    ma.convert(rows, "polars").write_parquet(tmp_path / "polars")
    for path in (write(tmp_path / "arrow", rows), tmp_path / "polars"):
        assert repr(ma.infer_schema(ma.read_parquet(path))) == repr(ma.infer_schema(rows))


COLUMNS = st.builds(
    C,
    st.sampled_from("abc"),
    dtype=st.sampled_from([None, "int8"]),
    dims=st.sampled_from([None, (None,), (None, 2), (None, (1, 2))]),
    tags=st.sets(st.sampled_from("xy")),
    properties=st.dictionaries(st.sampled_from(["k", "$k"]), st.sampled_from([None, 1, [1]])),
)
SCHEMAS = st.lists(COLUMNS, unique_by=lambda column: column.name).map(ma.Schema)


@SEEDED
@given(SCHEMAS, SCHEMAS)
def test_a_diff_names_all_that_differs_and_nothing_else(old, new):
    a, b = ({column.name: column for column in schema} for schema in (old, new))
    expected = {(name, "removed" if name in a else "added") for name in a.keys() ^ b.keys()}
    for name in a.keys() & b.keys():
        x, y = a[name], b[name]
        facts = {"dtype": "dtype", "dims": "shape", "tags": "tags"}
        expected |= {(name, k) for k, fact in facts.items() if getattr(x, fact) != getattr(y, fact)}
        expected |= {
            (name, f"properties.{key}")
            for key in ("k", "$k")
            if x.properties.get(key, ...) != y.properties.get(key, ...)
        }
    if [name for name in a if name in b] != [name for name in b if name in a]:
        expected.add((None, "order"))
    found = old.diff(new)
    assert sorted((x[:2] for x in found), key=str) == sorted(expected, key=str)
    assert bool(found) == (old != new)


def test_a_diff_gives_both_values_and_takes_a_path(tmp_path):
    old = ma.Schema([C("a", dims=(None, 2), properties={"odd": math.nan})])
    assert not old.diff(old.write(tmp_path / "schema.json"))
    [found] = old.diff([old.first.with_shape((None, 3))])
    assert found == ma.Change("a", "dims", [None, 2], [None, 3])
    assert str(found) == "The dims of 'a' changed from [None, 2] to [None, 3]"
