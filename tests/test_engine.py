"""The parts of the engine that exist for speed: none may change a result or trust its input."""

import os

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import merlin_arrow as ma
from merlin_arrow.backends import cores, memory
from merlin_arrow.backends.kernels import CHUNK_SHIFT
from merlin_arrow.backends.scatter import Chunks
from merlin_arrow.pipeline import engine
from tests import oracle, samples
from tests.support import ids, workers, write_ids


@given(array=samples.arrays(), window=st.integers(1, 9), start=st.integers(0, 3))
def test_a_shuffle_moves_any_column_with_its_row(array, window, start):
    source = pa.table({"id": np.arange(len(array)), "x": array})
    dataset = ma.dataset(source.slice(start)).shuffle(0, window)
    got = dataset.collect().to_arrow()
    order = got["id"].to_pylist()
    assert sorted(order) == list(range(start, len(array)))
    expected = {name: [rows[i] for i in order] for name, rows in oracle.rows_of(source).items()}
    assert oracle.rows_of(got) == expected


@pytest.mark.parametrize("window", [3, 40])
def test_small_windows_together_keep_their_order(tmp_path, monkeypatch, window):
    dataset = ma.read_parquet(write_ids(tmp_path, [7, 100, 2, 2, 31] * 3)).shuffle(5, window)
    pipelines = [dataset, dataset.repeat(2), dataset.limit(300), dataset.shard(1, 3)]
    together = [(ids(x.batch(8).loader()), len(list(x))) for x in pipelines]
    monkeypatch.setattr(engine, "_GROUPED_BYTES", 0)
    for pipeline, (rows, tables) in zip(pipelines, together, strict=True):
        assert ids(pipeline.batch(8).loader()) == rows
        assert len(list(pipeline)) > tables


def test_tiny_data_needs_no_threads(tmp_path, monkeypatch):
    loader = ma.read_parquet(write_ids(tmp_path, [50] * 4)).shuffle(0, 60).batch(8).loader()
    alone = [(batch["id"].tolist(), bool(workers())) for batch in loader]
    monkeypatch.setattr(engine, "_TINY_BYTES", 0)
    loader.set_epoch(0)
    threaded = [(batch["id"].tolist(), not workers()) for batch in loader]
    assert alone == threaded
    assert not any(flag for _, flag in alone)


@pytest.mark.parametrize(
    ("starts", "bounds"),
    [
        ([3], [0, 2]),
        ([-1], [0, 1]),
        ([0, 0], [0, 3, 2]),
        ([0], [2, 0]),
        ([0], [0, 1, 2]),
        ([1 << CHUNK_SHIFT], [0, 3]),
        ([2 << CHUNK_SHIFT], [0, 1]),
    ],
)
def test_kernels_refuse_runs_that_are_out_of_range(starts, bounds):
    chunks = Chunks([np.arange(4), np.arange(2)])
    for pick in (chunks.gather, chunks.descend):
        with pytest.raises(ValueError, match="outside"):
            pick(np.array(starts), np.array(bounds))


@pytest.mark.parametrize("offsets", [[0, 3, 2], [-1, 0, 1], [0, 1, 2**41]])
def test_kernels_refuse_bad_offsets(offsets):
    with pytest.raises(ValueError, match="outside"):
        Chunks([np.array(offsets)]).descend(np.array([0]), np.array([0, 2]))


@pytest.mark.parametrize(
    ("allowed", "environment", "quota", "expected"),
    [
        (64, {}, "max 100000", 64),
        (16, {}, "max 100000", 16),
        (64, {}, "250000 100000", 3),
        (64, {"LOCAL_WORLD_SIZE": "8"}, "max 100000", 8),
        (8, {"LOCAL_WORLD_SIZE": "4"}, "max 100000", 2),
        (64, {"LOCAL_WORLD_SIZE": "8"}, "1600000 100000", 2),
        (2, {"LOCAL_WORLD_SIZE": "8"}, "max 100000", 1),
        (64, {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, "max 100000", 16),
        (8, {"SLURM_STEP_TASKS_PER_NODE": "8(x2)"}, "max 100000", 8),
    ],
)
def test_threads_follow_the_cores(tmp_path, monkeypatch, allowed, environment, quota, expected):
    (tmp_path / "cpu.max").write_text(quota + "\n")
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(allowed)))
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "_quota", cores._quota.__wrapped__)
    assert cores.usable_cores() == expected


def test_the_pool_is_trimmed_only_after_a_new_peak(monkeypatch):
    peak = [100]
    monkeypatch.setattr(memory, "_peak", lambda: peak[0])
    trimmer = memory.Trimmer()
    assert not trimmer.is_due(2**30)
    peak[0] += 1
    assert trimmer.is_due(1)
    trimmer.trim()
    assert not trimmer.is_due(2**20)
    peak[0] += 1
    assert [trimmer.is_due(2**20), trimmer.is_due(2**30)] == [False, True]


@pytest.mark.parametrize("longest", [1, 32, 33, 70])
def test_short_and_long_runs_are_gathered_to_the_ends_of_their_chunks(longest):
    rng = np.random.default_rng(longest)
    chunks = [rng.integers(0, 256, size, np.uint8) for size in (100_000, 90)]
    numbers = (np.arange(9000) > 7000) * rng.integers(0, 2, 9000)
    lengths = rng.integers(0, longest + 1, 9000)
    firsts = rng.integers(0, np.where(numbers, 90, 100_000) - lengths + 1)
    found = Chunks(chunks).gather(numbers << CHUNK_SHIFT | firsts, np.r_[0, lengths.cumsum()])
    runs = [chunks[x][at : at + n] for x, at, n in zip(numbers, firsts, lengths, strict=True)]
    assert np.array_equal(found, np.concatenate(runs))
