"""Sources and verbs."""

import os
import threading
import traceback
from itertools import count, islice

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import merlin_arrow as ma
from merlin_arrow.io.decoder import Decoder
from merlin_arrow.pipeline import plan
from tests import stored
from tests.support import ROOT, ids, lists, run_python, workers, write, write_ids

ROWS = [{"id": i, "h": [i] * (i % 3), "n": None if i % 5 == 0 else i} for i in range(40)]


def generate():
    for start in range(0, 40, 7):
        yield pa.Table.from_pylist(ROWS)[start : start + 7]


def source(kind, folder):
    path = write(folder / "a.parquet", pa.Table.from_pylist(ROWS), row_group_size=9)
    if kind in ("parquet", "ipc"):
        dataset = ma.read_parquet(path)
        return dataset if kind == "parquet" else ma.read_ipc(ma.write_ipc(dataset, folder / "ipc"))
    data = {
        "table": ROWS,
        "pyarrow": ds.dataset(path),
        "filtered pyarrow": ds.dataset(path).filter(pc.field("id") >= 0),
        "reader": pa.Table.from_pylist(ROWS).to_reader(6),
        "generator": generate,
    }
    return ma.dataset(data[kind])


KINDS = ["parquet", "ipc", "table", "pyarrow", "filtered pyarrow", "reader", "generator"]
# Each is what a data set does, and what that means for a list of rows.
VERBS = {
    "filter": (
        lambda d, _: d.filter(pc.field("id") > 11),
        lambda x: [r for r in x if r["id"] > 11],
    ),
    "function": (
        lambda d, _: d.filter(lambda t: t["id"].values % 2 == 0),
        lambda x: [r for r in x if r["id"] % 2 == 0],
    ),
    "map": (
        lambda d, _: d.map(lambda t: t.with_columns(id=t["id"].values + 3)),
        lambda x: [r | {"id": r["id"] + 3} for r in x],
    ),
    "flat_map": (
        lambda d, _: d.flat_map(lambda t: t.take(np.arange(len(t)).repeat(2))),
        lambda x: [r for r in x for _ in range(2)],
    ),
    "swap": (
        lambda d, _: d.fill_null(7).rename({"id": "n", "n": "id"}),
        lambda x: [r | {"id": 7 if r["n"] is None else r["n"], "n": r["id"]} for r in x],
    ),
    "cast": (lambda d, _: d.cast({"n": "int16"}).select("n", "h", "id"), lambda x: x),
    "pad": (lambda d, _: d.pad({"h": 2}), lambda x: [r | {"h": [*r["h"], 0, 0][:2]} for r in x]),
    "limit": (lambda d, _: d.limit(23), lambda x: x[:23]),
    "repeat": (lambda d, _: d.repeat(2), lambda x: x * 2),
    "cache": (lambda d, _: d.cache(), lambda x: x),
    "file": (lambda d, folder: d.cache(folder / f"cache{len(os.listdir(folder))}"), lambda x: x),
}


@settings(max_examples=4 * settings().max_examples)
@given(
    kind=st.sampled_from(KINDS),
    verbs=st.lists(st.sampled_from(list(VERBS)), max_size=5),
    size=st.integers(1, 12),
)
def test_verbs_in_any_order_against_lists(kind, verbs, size, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    dataset, rows = source(kind, folder), ROWS
    for verb in verbs:
        dataset, rows = VERBS[verb][0](dataset, folder), VERBS[verb][1](rows)
    table = dataset.collect()
    assert (table.to_pylist(), table.schema) == (rows, dataset.schema)
    assert dataset.num_rows in (None, len(rows))
    expected = [row["id"] for row in rows]
    batches = [ids([batch]) for batch in dataset.select("id").batch(size).loader()]
    assert batches == [expected[i : i + size] for i in range(0, len(rows), size)]
    assert sorted(ids(dataset.shuffle(window=10).batch(size).loader(fill=0))) == sorted(expected)


@pytest.mark.parametrize("kind", KINDS)
def test_every_source_shuffles_anew_and_gives_batches_away(kind, tmp_path):
    dataset = source(kind, tmp_path).select("id")
    for ordered in (dataset, dataset.cache(), dataset.map(lambda table: table)):
        for batch in ordered.batch(8).loader("torch"):
            batch["id"].zero_()
        assert ids(ordered) == list(range(40))
    loader = dataset.shuffle().batch(8).loader()
    first, second = ids(loader), ids(loader)
    assert (sorted(first), first == second, ids(dataset.shuffle())) == (
        list(range(40)),
        False,
        first,
    )


def test_limits_and_repeats_of_a_shuffle(tmp_path):
    shuffled = ma.read_parquet(write_ids(tmp_path, [30])).shuffle(window=8)
    epochs = [ids(shuffled.tables(epoch)) for epoch in range(4)]
    assert ids(shuffled.limit(11).repeat(2).tables(1)) == epochs[2][:11] + epochs[3][:11]
    assert ids(shuffled.repeat().limit(70)) == (epochs[0] + epochs[1] + epochs[2])[:70]
    assert (
        ids(islice(shuffled.batch(15).repeat().loader(), 5))
        == epochs[0] + epochs[1] + epochs[2][:15]
    )
    assert (ids(shuffled.limit(0).repeat()), workers()) == ([], [])
    with pytest.raises(ValueError, match="without end"):
        shuffled.repeat().collect()
    with pytest.raises(ValueError, match="before shard and batch"):
        shuffled.batch(2).limit(1)


def test_flat_map_then_shuffle_mixes_the_results():
    doubled = ma.dataset({"id": range(50)}).flat_map(lambda t: t.take(np.arange(len(t)).repeat(2)))
    rows = np.array(ids(doubled.shuffle()))
    assert (rows[::2] == rows[1::2]).sum() < 10


def test_generators_may_be_endless_and_reuse_their_buffers():
    def numbers():
        buffer = np.zeros(2, np.int64)
        for start in count(0, 2):
            buffer[:] = start, start + 1
            yield {"id": buffer}

    assert ids(list(ma.dataset(numbers).limit(9).batch(4).loader())) == list(range(9))
    assert sorted(ids(islice(ma.dataset(numbers).shuffle(window=6).batch(3), 2))) == list(range(6))
    with pytest.raises(TypeError, match="Give the function"):
        ma.dataset(numbers())
    with pytest.raises(ma.SchemaError, match="int64 at first, and now as float64"):
        ma.dataset(lambda: [{"x": [1]}, {"x": [0.5]}]).collect()
    assert ma.dataset(lambda: [{"x": [[1]]}, {"x": [None]}]).collect()["x"].to_pylist() == [
        [1],
        None,
    ]


@pytest.fixture
def reads(monkeypatch):
    """The columns and the first row of each row group that is decoded whole."""
    seen, read_groups = [], Decoder.read_groups

    def recording(decoder, groups):
        seen.extend((*decoder.names, f"{g.file.path.parent.name}:{g.first_row}") for g in groups)
        return read_groups(decoder, groups)

    monkeypatch.setattr(Decoder, "read_groups", recording)
    return seen


def test_selections_and_filters_reach_the_reader(tmp_path, reads):
    for day in (1, 2):
        write(
            tmp_path / f"day={day}" / "a",
            {"id": range(9), "x": range(9), "y": range(9)},
            row_group_size=3,
        )
    condition = (pc.field("day") == 2) & (pc.field("id") > 4)
    dataset = ma.read_parquet(tmp_path, ["x", "y"], filter=condition)
    assert (dataset.num_rows, sorted(reads)) == (
        4,
        [("id", "day", "day=2:3"), ("id", "day", "day=2:6")],
    )
    reads.clear()
    table = dataset.cast({"y": "int8"}).rename({"x": "z"}).select("z").collect()
    assert (table["z"].to_pylist(), sorted(reads)) == (
        [5, 6, 7, 8],
        [("x", "day=2:3"), ("x", "day=2:6")],
    )


EXPRESSIONS = [
    pc.field("n") > 30,
    pc.field("n").is_null(),
    ~(pc.field("id") < 9) & (pc.field("s") != "b"),
    pc.field("s").isin(["c"]) | (pc.field("id") == 3),
    pc.field("f") != 1,
    pc.field("id") > 8.5,
    pc.list_value_length(pc.field("h")) == 2,
    pc.field("id") < 0,
]


@pytest.mark.parametrize("expression", EXPRESSIONS, ids=str)
def test_filters_against_pyarrow(expression, tmp_path):
    table = pa.Table.from_pylist(ROWS).append_column("s", [list("a" * 9 + "b" * 18 + "c" * 13)])
    table = table.append_column("f", [[1, float("nan")] * 20])
    dataset = ma.read_parquet(write(tmp_path / "a", table, row_group_size=9)).filter(expression)
    expected = table.filter(expression)["id"].to_pylist()
    assert (ids(dataset), dataset.num_rows) == (expected, len(expected))
    assert sorted(ids(dataset.shuffle(window=4))) == expected


def test_an_error_after_a_filter_names_the_files_row(tmp_path):
    path = write(tmp_path / "a", {"id": [1, 300, 2, 400]})
    with pytest.raises(ma.ConversionError, match=r"400.*a, row 3"):
        ma.read_parquet(path, filter=pc.field("id") != 300).shuffle().cast("int8").collect()
    with pytest.raises(ma.SchemaError, match="idd"):
        ma.read_parquet(path, filter=pc.field("idd") > 0)


def test_map_runs_on_workers_in_order_and_sees_batches_or_slices(monkeypatch):
    monkeypatch.setattr(plan, "_MOST_SLICE_ROWS", 7)
    seen = []

    def record(table):
        seen.append((threading.current_thread().name, len(table)))
        return {"id": torch.tensor(table["id"].values), "twice": pd.Series(table["id"].values * 2)}

    dataset = ma.dataset({"id": range(50)}, [ma.ColumnSchema("id", tags="item_id")])
    for mapped, sizes in (
        (dataset.map(record).batch(20), None),
        (dataset.batch(20).map(record), [10, 20, 20]),
    ):
        seen.clear()
        batches = list(mapped.drop("id").rename({"twice": "id"}).loader())
        assert (ids(batches), [len(x["id"]) for x in batches]) == (
            list(range(0, 100, 2)),
            [20, 20, 10],
        )
        names, lengths = zip(*seen, strict=True)
        assert set(names) == {"merlin-arrow"}
        assert sorted(lengths) == sizes or (sizes is None and max(lengths) == 7)
        assert mapped.schema["id"].tags == {"item", "id"}


def test_maps_are_checked():
    def divide(table):
        return {"x": [1 / (int(i) - 30) for i in table["id"].values]}

    dataset = ma.dataset({"id": range(50)})
    for mapped in (dataset.map(divide), dataset.batch(8).map(divide)):
        with pytest.raises(ZeroDivisionError) as raised:
            mapped.collect()
        assert "divide" in [frame.name for frame in traceback.extract_tb(raised.tb)]
    with pytest.raises(ma.SchemaError, match="was given 50 rows and returned 16"):
        dataset.map(lambda table: table[:16]).collect()
    with pytest.raises(ma.SchemaError, match="dtype is unknown"):
        dataset.map(lambda table: {"x": [None] * len(table)})
    pairs = ma.ColumnSchema("x", dtype="int8", dims=(None, 2))
    assert dataset.map(lambda t: {"x": [[1, 2]] * len(t)}, [pairs]).schema.first == pairs
    assert workers() == []


def test_random_maps_depend_on_seed_epoch_and_position_alone(monkeypatch, tmp_path):
    monkeypatch.setattr(plan, "_MOST_SLICE_ROWS", 7)

    def noise(dataset, epoch=0):
        return ids(dataset.map(lambda t, rng: {"id": rng.random(len(t))}).tables(epoch))

    dataset = ma.read_parquet(write_ids(tmp_path, [20, 30]))
    base = noise(dataset)
    assert (
        base
        == noise(dataset.prefetch(0, threads=1))
        == noise(dataset.shard(0, 2)) + noise(dataset.shard(1, 2))
    )
    assert (
        len({*base, *noise(dataset, 1), *noise(dataset.shuffle(1)), *noise(dataset.batch(5))})
        == 200
    )


def test_a_map_after_batch_sees_only_real_batches(tmp_path):
    dataset = ma.read_parquet(write(tmp_path / "a", {"h": [[1]] * 50})).pad(2, mask=True)
    assert len(dataset.batch(20).loader()) == 3
    halves = dataset.batch(20, drop_last=True).map(lambda t: {"x": t["h"].values.reshape(20, 2)})
    assert [batch["x"].shape for batch in halves.loader()] == [(20, 2)] * 2


def test_operators_in_a_pipeline():
    dataset = ma.dataset({"id": [0] * 30 + [5]}, [ma.ColumnSchema("id", tags="categorical")])
    assert "categorical" not in dataset.map(ma.ops.OneHot("id", 2)).schema["id"].tags
    with pytest.raises(ma.Error, match="row 6 of the batch at position 24"):
        dataset.batch(8).map(ma.ops.OneHot("id", 2)).collect()


def test_zip(tmp_path):
    left = ma.read_parquet(write_ids(tmp_path / "a", [7, 9]))
    right = ma.read_parquet(write_ids(tmp_path / "b", [20], row_group_size=6)).filter(
        pc.field("id") > 3
    )
    zipped = left.zip(right.rename({"id": "later"}), {"text": list("abcdefghijklmnop")})
    rows = zipped.shuffle(window=5).collect().to_pylist()
    expected = [{"id": i, "later": i + 4, "text": chr(97 + i)} for i in range(16)]
    assert (rows != expected, sorted(rows, key=lambda row: row["id"])) == (True, expected)
    for other, cause in (
        (right, "named 'id'"),
        ({"x": [1]}, "one length"),
        (right.shuffle(), "before shuffle"),
    ):
        with pytest.raises(ValueError, match=cause):
            left.zip(other)


def test_a_cache_decodes_once_and_keeps_the_order(tmp_path, reads):
    dataset = ma.read_parquet(write_ids(tmp_path, [10, 20, 5]))
    loader = dataset.shuffle(window=25).cache().batch(4).loader()
    epochs = [ids(loader) for _ in range(3)]
    assert len(reads) == 3
    assert epochs == [ids(dataset.shuffle(window=25).tables(epoch)) for epoch in range(3)]


FACTOR = 2


def test_a_cache_file_is_rebuilt_when_it_must_be(tmp_path, reads, monkeypatch):
    def rows(offset=0):
        mapped = ma.read_parquet(tmp_path / "data").map(
            lambda t: {"id": t["id"].values * FACTOR + offset}
        )
        reads.clear()
        return ids(mapped.cache(path)), bool(reads)

    path = tmp_path / "cache"
    write_ids(tmp_path / "data", [2, 1])
    assert [rows(), rows()] == [([0, 2, 4], True), ([0, 2, 4], False)]
    for size in (0, 5, -20):
        path.write_bytes(path.read_bytes()[:size])
        assert rows() == ([0, 2, 4], True)
    assert rows(offset=1) == ([1, 3, 5], True)
    monkeypatch.setitem(globals(), "FACTOR", 3)
    assert rows(offset=1) == ([1, 4, 7], True)
    write(tmp_path / "data" / "part_1.parquet", {"id": [9]})
    assert rows(offset=1) == ([1, 4, 28], True)
    ma.write_ipc({"id": [1]}, tmp_path / "mine.arrow").replace(path)
    with pytest.raises(FileExistsError, match="not a cache"):
        rows()


def test_a_cache_file_keeps_schema_and_padding(tmp_path):
    dataset = ma.dataset(stored.table()).pad({"history": 3})
    cached = dataset.cache(tmp_path / "cache")
    assert stored.exactly(cached.collect().schema) == stored.exactly(dataset.schema)
    assert cached.collect().to_pylist() == dataset.collect().to_pylist()
    [batch] = cached.select("history").batch(2).loader(mask="history")
    assert lists(batch)["history__mask"] == [[True, True, False], [True, False, False]]


@pytest.mark.slow
def test_a_cache_file_serves_another_process(tmp_path):
    code = """
    import os, sys, numpy as np, merlin_arrow as ma
    WORDS = {"a", "b", "c"}
    def scale(table):
        return {"id": np.negative(table["id"].values) * len(WORDS)}
    ma.read_parquet(sys.argv[1]).map(scale).cache(sys.argv[2])
    print(os.stat(sys.argv[2]).st_mtime_ns)
    """
    arguments = write_ids(tmp_path / "data", [3]), tmp_path / "cache"
    assert run_python(code, *arguments) == run_python(code, *arguments)


@pytest.mark.parametrize("name", ["clicks", "movie_ratings", "event_sequences"])
def test_synthetic_rows_keep_to_their_schema(name):
    schema = ma.Schema.read(ROOT / "schemas" / f"{name}.json")
    dataset = ma.synthetic(schema, 500, seed=1)
    table = dataset.collect()
    assert (table.schema, len(table)) == (schema, 500)
    assert (
        ma.table(table.to_arrow(), schema).to_pylist()
        == ma.synthetic(schema, 500, 1).collect().to_pylist()
    )
    assert table.to_pylist() != ma.synthetic(schema, 500, 2).collect().to_pylist()
    assert (
        dataset.select(schema.first.name).collect().columns[0].to_pylist()
        == table.columns[0].to_pylist()
    )
    for column in table.columns:
        if domain := column.schema.properties.get("domain"):
            assert domain["min"] <= column.values.min() < column.values.max() <= domain["max"]
    sequences = [table[c.name].offsets.tolist() for c in schema.select_by_tag("sequence")]
    assert all(offsets == sequences[0] for offsets in sequences)


def test_synthetic_rows_of_every_dtype():
    dtypes = [dtype for dtype in stored.DTYPES if dtype != "unknown"]
    schema = [ma.ColumnSchema(str(i), dtype=x, dims=(None, 2, None)) for i, x in enumerate(dtypes)]
    ma.synthetic(schema, 20).collect().to_arrow().validate(full=True)
    narrow = ma.ColumnSchema(
        "x", dtype="float16", properties={"domain": {"min": 0.1, "max": 0.1001}}
    )
    assert all(0.1 <= x <= 0.1001 for x in ma.synthetic([narrow], 50).collect()["x"].to_pylist())
    with pytest.raises(ma.SchemaError, match="no dtype"):
        ma.synthetic(["x"], 1)


def test_explain(tmp_path, capsys):
    dataset = ma.read_parquet(
        write(tmp_path / "a", {"id": range(9), "x": range(9)}, row_group_size=3)
    )
    dataset.filter(pc.field("x") > 3).drop("x").cast("int8").shuffle(1, 4).shard(1, 2).batch(
        2
    ).explain()
    assert capsys.readouterr().out.splitlines() == [
        "read parquet: 1 file, 3 row groups",
        "filter (x > 3): 5 rows, in 2 of 3 groups",
        "columns ['id']",
        "shuffle with seed 1, 4 rows at a time",
        "shard: rank 1 of 2, in equal steps",
        "cast {'id': 'int8'}",
        "batch 2",
    ]


def test_a_loader_is_not_written_as_rows(tmp_path):
    with pytest.raises(TypeError, match="Give its data set"):
        ma.write_parquet(ma.dataset({"id": [1]}).batch(1).loader(), tmp_path / "a")
    frames = [pd.DataFrame({"id": [1]}), ma.table({"id": [2]})]
    assert ids(ma.read_parquet(ma.write_parquet(frames, tmp_path / "a"))) == [1, 2]


def test_verbs_over_remote_files(tmp_path):
    import fsspec

    memory, local = fsspec.filesystem("memory"), write_ids(tmp_path, [30, 20], row_group_size=25)
    memory.put(str(local), str(local), recursive=True)

    def rows(**options):
        dataset = ma.read_parquet(str(local), filter=pc.field("id") > 3, **options)
        return ids(dataset.shuffle(window=8).limit(13).repeat(3).shard(1, 2).batch(4).loader())

    assert rows(filesystem=memory) == rows() != []


@pytest.mark.parametrize("kind", ["table", "generator"])
def test_a_cache_keeps_a_random_sample(kind, tmp_path):
    shuffled = source(kind, tmp_path).shuffle(1)
    for sample in (shuffled.limit(5), VERBS["function"][0](shuffled, None).limit(5)):
        for cached in (sample.cache(), sample.cache(tmp_path / "cache")):
            assert sorted(ids(cached.tables(1))) == sorted(ids(sample)) != list(range(5))


def test_a_cached_random_map_has_numbers_of_its_own():
    def draw(name):
        return lambda table, rng: table.with_columns({name: rng.random(len(table))})

    cached = [ma.dataset({"id": [0]}).shuffle(seed).map(draw("a")).cache() for seed in (1, 2)]
    [first], [second] = (x.map(draw("b")).collect().to_pylist() for x in cached)
    assert len({first["a"], first["b"], second["a"], second["b"]}) == 4


@pytest.mark.parametrize(
    "function",
    ["Scale()", "Scale().__call__", "lambda t: scaled(t, Scale.by)", "lambda t: scaled(t, by())"],
)
def test_a_cache_file_notices_edits_to_the_callers_code(function, tmp_path):
    code = f"""
import functools
class Scale:
    by = FACTOR
    def __call__(self, table):
        return scaled(table, self.by)
@functools.cache
def by():
    return FACTOR
def scaled(table, by):
    return dict(id=table["id"].values * by)
function = {function}
"""
    stamps = []
    for factor in (2, 2, 30):
        exec(code.replace("FACTOR", str(factor)), script := {"__name__": "script"})
        assert ids(ma.dataset({"id": [1]}).map(script["function"]).cache(tmp_path / "a")) == [
            factor
        ]
        stamps.append((tmp_path / "a").stat().st_mtime_ns)
    assert stamps[0] == stamps[1] != stamps[2]


def test_corners_of_filters_and_repeats():
    signed = ma.dataset({"k": -np.arange(9), "id": np.arange(9)})
    assert ids(signed.filter((pc.field(0) > -3) & (pc.field("id") >= 0))) == [0, 1, 2]
    late = ma.dataset(generate).filter(lambda t: t["id"].values > 37)
    assert ids(late.map(lambda t: {"id": t["id"].values - t["id"].values.min()})) == [0, 1]
    sixes = signed.limit(3).repeat(4).batch(6).map(lambda t: {"id": t["id"].values.reshape(6)})
    assert ids(sixes) == [0, 1, 2] * 4
    with pytest.raises(ValueError, match=r"before \.shard"):
        signed.shard(0, 2).repeat(2)
    endless = signed.batch(9).repeat().loader()
    assert (len(list(islice(endless, 3))), endless.epoch) == (3, 3)
