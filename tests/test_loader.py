import gc
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import merlin_arrow as ma
from merlin_arrow.io.decoder import Decoder
from merlin_arrow.pipeline import engine
from tests.support import ids, lists, workers, write, write_ids


@pytest.fixture
def as_if_large(monkeypatch):
    """Tiny data gets threads, and each of its windows is worked on by itself."""
    monkeypatch.setattr(engine, "_TINY_BYTES", 0)
    monkeypatch.setattr(engine, "_GROUPED_BYTES", 0)


@pytest.fixture
def clicks(tmp_path):
    columns = {
        "id": np.arange(5),
        "history": [[1, 2], [3, 4], [5], [], [6]],
        "embedding": pa.array([[0.5] * 3] * 5, pa.list_(pa.float32(), 3)),
        "name": list("abcde"),
        "click": np.float32([0, 1, 0, 0, 1]),
    }
    tags = {"id": "dense", "click": ["target", "dense"]}
    schema = ma.Schema(ma.ColumnSchema(name, tags=tags[name]) for name in tags)
    return ma.read_parquet(write(tmp_path / "clicks", columns, row_group_size=2), schema=schema)


def test_batches_are_exact_across_file_ends(tmp_path):
    dataset = ma.read_parquet(write_ids(tmp_path, [7, 0, 1, 20, 2, 3]))

    @given(st.integers(1, 40), st.integers(1, 40), st.booleans(), st.integers(0, 9))
    def check(size, window, drop_last, prefetch):
        shuffled = dataset.shuffle(5, window)
        batched = shuffled.batch(size, drop_last).prefetch(prefetch)
        rows = shuffled.collect()["id"].to_pylist()[: 33 - 33 % size * drop_last]
        expected = [rows[i : i + size] for i in range(0, len(rows), size)]
        assert [batch["id"].tolist() for batch in batched.loader()] == expected
        assert [table["id"].to_pylist() for table in batched] == expected
        assert (len(batched.loader()), batched.num_rows) == (len(expected), len(rows))
        assert batched.collect()["id"].to_pylist() == rows

    check()


def test_every_batch_has_one_form(clicks, backend):
    batches = [lists(batch) for batch in clicks.select("history").batch(2).loader(backend)]
    assert batches == [
        {"history__values": [1, 2, 3, 4], "history__offsets": [0, 2, 4]},
        {"history__values": [5], "history__offsets": [0, 1, 1]},
        {"history__values": [6], "history__offsets": [0, 1]},
    ]


def test_labels(clicks):
    batched = clicks.select("id", "history", "click").batch(2)
    features, label = batched.loader(label="click", stack={"dense": "dense"}).peek()
    assert list(features) == ["dense", "history__values", "history__offsets"]
    assert (features["dense"].tolist(), label.tolist()) == ([[0], [1]], [0, 1])
    for key in (["click"], ma.Tags.TARGET, "target"):
        assert lists(batched.loader(label=key).peek()[1]) == {"click": [0, 1]}
    assert list(batched.loader(label="history").peek()[1]) == [
        "history__values",
        "history__offsets",
    ]
    features, label = batched.loader(label="click", mask="click").peek()
    assert (list(label), "click__mask" in features) == (["click", "click__mask"], False)
    assert [x for x, _ in clicks.select("click").batch(2).loader(label="click")] == [{}] * 3
    with pytest.raises(ma.SchemaError, match="Did you mean 'click'"):
        batched.loader(label="clik")


@pytest.mark.parametrize(("drop_last", "rows"), [(False, None), (True, 2)])
def test_spec_describes_every_batch(clicks, backend, drop_last, rows):
    loader = clicks.batch(2, drop_last).loader(backend, label="click", mask="history")
    features, label = loader.spec
    assert {key: spec.shape for key, spec in features.items()} == {
        "id": (rows,),
        "history__values": (None,),
        "history__offsets": (rows and 3,),
        "history__mask": (None,),
        "embedding": (rows, 3),
        "name": (rows,),
    }
    for batch, click in loader:
        assert {k: x.dtype for k, x in batch.items()} == {k: x.dtype for k, x in features.items()}
        assert click.dtype == label.dtype


def test_epochs(tmp_path):
    dataset = ma.read_parquet(write_ids(tmp_path, [30, 30])).shuffle().batch(8)
    loader = dataset.loader()
    peeked = loader.peek()["id"].tolist()
    first, second = ids(loader), ids(loader)
    assert first[:8] == peeked
    assert first != second == ids(table.to_dict() for table in dataset.tables(1))
    loader.set_epoch(1)
    assert ids(pickle.loads(pickle.dumps(loader))) == ids(loader) == second
    assert loader.epoch == 2


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.batch(4),
        lambda data: data.shuffle().batch(4),
        lambda data: data.cast({"id": "int64"}).batch(4),
        lambda data: data.cache().batch(4),
        lambda data: data.batch(4).predict({"score": lambda x: x["id"] * 2}),
        lambda data: data.map(lambda table: table).batch(4),
    ],
    ids=["in order", "shuffled", "a verb", "cached", "scored", "mapped"],
)
def test_batches_belong_to_the_caller(tmp_path, polars_reads, framework, change):
    write(tmp_path / "a", {"id": np.arange(20), "a": [[1]] * 20, "r": [{"x": 1, "y": 2}] * 20})
    loader = change(ma.read_parquet(tmp_path)).loader(framework)
    kept = list(loader)
    expected = [lists(batch) for batch in kept]
    loader.set_epoch(0)
    for batch, want in zip(loader, expected, strict=True):
        for key, array in batch.items():
            assert array.tolist() == want[key]
            array[...] = -1
    assert [lists(batch) for batch in kept] == expected
    assert polars_reads


def test_tables_and_stacks_from_polars_are_writable(tmp_path, polars_reads):
    write(tmp_path / "a", {"id": np.arange(20), "x": np.arange(20), "a": [[1]] * 20})
    data, flags = ma.read_parquet(tmp_path), []

    def look(table):
        flags.extend(column.values.flags.writeable for column in table.columns)
        return table

    look(data.collect())
    look(next(iter(data)))
    data.map(look).collect()
    for batch in data.batch(4).loader(stack={"s": ["x"]}):
        flags.extend(array.flags.writeable for array in batch.values())
    assert polars_reads
    assert set(flags) == {True}


def test_editing_a_torch_batch_leaves_anothers_gradient_alone(tmp_path):
    import torch

    path = write(tmp_path / "a", {"x": np.arange(9.0)})
    first, second, *_ = ma.read_parquet(path).batch(2).loader("torch")
    weight = torch.ones(2, dtype=torch.float64, requires_grad=True)
    loss = (weight * first["x"]).sum()
    second["x"].zero_()
    loss.backward()
    assert weight.grad.tolist() == [0, 1]
    assert first["x"].untyped_storage().nbytes() == 16


def test_jax_x64_is_checked_when_it_changes(tmp_path):
    import jax

    loader = ma.read_parquet(write(tmp_path / "a", {"id": [2**32 + 5] * 9})).batch(1).loader("jax")
    with jax.enable_x64(True):
        batches = iter(loader)
        assert ids([next(batches)]) == [2**32 + 5]
    with pytest.raises(ma.ConversionError, match="x64"):
        next(batches)


@pytest.mark.usefixtures("as_if_large")
def test_a_workers_error_reaches_the_caller_after_the_rows_before_it(tmp_path, monkeypatch):
    loader = ma.read_parquet(write_ids(tmp_path, [4] * 5)).shuffle(window=4).batch(2).loader()
    rows, read_groups = ids(loader), Decoder.read_groups

    def failing(self, groups):
        assert threading.current_thread() is not threading.main_thread()
        if groups[0].file.path.name == f"part_{rows[8] // 4}.parquet":
            raise ZeroDivisionError("from a worker")
        return read_groups(self, groups)

    monkeypatch.setattr(Decoder, "read_groups", failing)
    loader.set_epoch(0)
    batches = iter(loader)
    assert ids(next(batches) for _ in range(4)) == rows[:8]
    with pytest.raises(ZeroDivisionError, match="from a worker"):
        next(batches)
    assert not workers()
    with pytest.raises(ma.Error, match="stopped"):
        next(batches)


@pytest.mark.parametrize("ending", ["finish", "drop", "close", "with"])
@pytest.mark.parametrize("window", [10_000, 50_000])
def test_threads_files_and_memory_are_freed_without_the_collector(tmp_path, ending, window):
    import psutil

    loader = (
        ma.read_parquet(write_ids(tmp_path, [50_000] * 6))
        .shuffle(window=window)
        .batch(999)
        .loader()
    )
    gc.collect()
    before = pa.total_allocated_bytes(), psutil.Process().num_fds()
    gc.disable()
    try:
        batches = iter(loader)
        next(batches)
        assert workers()
        assert pa.total_allocated_bytes() > before[0]
        if ending == "finish":
            assert sum(1 for _ in batches) == len(loader) - 1
        elif ending == "drop":
            del batches
        elif ending == "close":
            loader.close()
        else:
            with loader:
                pass
        assert not workers()
        assert (pa.total_allocated_bytes(), psutil.Process().num_fds()) == before
    finally:
        gc.enable()
    assert len(ids(loader)) == 300_000


@pytest.mark.usefixtures("as_if_large")
def test_close_wakes_a_consumer_on_another_thread(tmp_path, monkeypatch):
    loader = ma.read_parquet(write_ids(tmp_path, [4])).batch(2).loader()
    reading, go_on, read_groups = threading.Event(), threading.Event(), Decoder.read_groups
    monkeypatch.setattr(
        Decoder, "read_groups", lambda *a: reading.set() or (go_on.wait(30) and read_groups(*a))
    )
    with ThreadPoolExecutor(2) as pool:
        consumer = pool.submit(list, loader)
        assert reading.wait(30)
        pool.submit(loader.close)
        error = consumer.exception(30)
        go_on.set()
    assert "stopped" in str(error)


@pytest.mark.parametrize(("prefetch", "windows"), [(0, 1), (1, 2), (5, 2), (6, 3), (11, 4)])
@pytest.mark.usefixtures("as_if_large")
def test_prefetch_reads_ahead_in_whole_windows(tmp_path, monkeypatch, prefetch, windows):
    dataset = ma.read_parquet(write_ids(tmp_path, [10] * 8)).shuffle(window=10).batch(2)
    reads, read_groups = threading.Semaphore(0), Decoder.read_groups
    monkeypatch.setattr(Decoder, "read_groups", lambda *a: reads.release() or read_groups(*a))
    batches = iter(dataset.prefetch(prefetch).loader())
    next(batches)
    assert all(reads.acquire(timeout=30) for _ in range(windows))
    assert not reads.acquire(timeout=0.1)


def test_loaders_on_several_threads(tmp_path):
    dataset = ma.read_parquet(write_ids(tmp_path, [500] * 9)).shuffle(window=300).batch(64)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(ids, [dataset.loader() for _ in range(8)]))
    assert results == [dataset.collect()["id"].to_pylist()] * 8


@pytest.mark.parametrize(
    ("misuse", "error"),
    [
        (lambda ds: ds.batch(0), ValueError),
        (lambda ds: ds.batch(1.5), TypeError),
        (lambda ds: ds.shuffle(seed=None), TypeError),
        (lambda ds: ds.shuffle(window=0), ValueError),
        (lambda ds: ds.batch(2).shuffle(), ValueError),
        (lambda ds: ds.prefetch(-1), ValueError),
        (lambda ds: ds.loader(), ValueError),
        (lambda ds: ds.select(), ma.SchemaError),
        (lambda ds: ds.select("id").select("click"), ma.SchemaError),
        (lambda ds: ds.batch(2).loader().set_epoch(-1), ValueError),
    ],
)
def test_misuse_raises_when_the_pipeline_is_built(clicks, misuse, error):
    with pytest.raises(error):
        misuse(clicks)
