"""The order of rows: reproducible, well mixed, cheap, and open to starting anywhere."""

import collections
import itertools
import time

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import merlin_arrow as ma
from merlin_arrow.backends.scatter import Permutation
from merlin_arrow.io.decoder import Decoder
from merlin_arrow.pipeline import order, passes
from tests.support import ids, write, write_ids

UNEVEN = [(i * 37) % 90 + 1 for i in range(20)]


def epoch(dataset, size=16, number=0):
    loader = dataset.batch(size).loader()
    loader.set_epoch(number)
    return ids(loader)


def test_order_depends_only_on_seed_and_epoch(tmp_path, monkeypatch):
    dataset, everything = ma.read_parquet(write_ids(tmp_path, UNEVEN)), list(range(sum(UNEVEN)))
    assert epoch(dataset) == epoch(dataset, number=1) == everything
    keys = list(itertools.product([0, 1, 7], [0, 1]))
    orders = {(s, n): epoch(dataset.shuffle(s, 150).prefetch(0, threads=1), 16, n) for s, n in keys}
    assert len({tuple(rows) for rows in [everything, *orders.values()]}) == len(keys) + 1
    assert all(sorted(rows) == everything for rows in orders.values())

    read_groups = Decoder.read_groups

    def delayed(self, groups):
        time.sleep(0.05 * any(group.file.path.name == "part_3.parquet" for group in groups))
        return read_groups(self, groups)

    monkeypatch.setattr(Decoder, "read_groups", delayed)
    for (seed, number), rows in orders.items():
        assert epoch(dataset.shuffle(seed, 150).prefetch(99, threads=8), 7, number) == rows


def reference_permutation(size, seed):
    """Inside-out Fisher-Yates on SplitMix64, in Python's unbounded integers."""
    places, word = [], 2**64
    for i in range(size):
        seed = (seed + 0x9E3779B97F4A7C15) % word
        bits = (seed ^ seed >> 30) * 0xBF58476D1CE4E5B9 % word
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % word
        j = (bits ^ bits >> 31) * (i + 1) >> 64
        places.append(i)
        places[i], places[j] = places[j], i
    return places


@pytest.mark.parametrize("size", [1, 2, 32_768, 70_001])
def test_the_permutation_is_the_documented_one(size):
    seed = 2**64 - 3
    expected = np.argsort(reference_permutation(size, seed))
    assert np.array_equal(Permutation((size, seed)).sources(), expected)


def test_all_permutations_are_equally_likely():
    windows = (next(order.shuffled_windows([4], order.Shuffle(0, 4), n)) for n in range(4800))
    counts = collections.Counter(
        tuple(Permutation((4, window.seed)).sources()) for window in windows
    )
    assert len(counts) == 24
    assert (
        sum((count - 200) ** 2 / 200 for count in counts.values()) < 49.7
    )  # chi-squared, p = 0.001


def test_the_order_is_stable_between_releases(tmp_path):
    """A seed must give the same order wherever, and with whatever versions, it is run."""
    dataset = ma.read_parquet(write_ids(tmp_path, [3, 2, 7, 2]))
    recorded = [2, 0, 1, 7, 6, 5, 8, 9, 11, 10, 13, 12, 3, 4]
    assert epoch(dataset.shuffle(seed=0, window=5), number=1) == recorded


@given(
    sizes=st.lists(st.integers(1, 60), max_size=25),
    shuffle=st.builds(order.Shuffle, st.integers(), st.integers(4, 200), st.sampled_from([1, 4])),
)
def test_windows_cover_each_row_once_and_stay_near_their_size(sizes, shuffle):
    position, read = 0, [0] * len(sizes)
    for window in order.shuffled_windows(sizes, shuffle, 3):
        assert window.start == position
        for group, start, stop in window.pieces:
            assert read[group] == start < stop
            read[group], position = stop, position + stop - start
        assert position - window.start == window.rows <= shuffle.window * 1.125 + len(window.pieces)
    assert read == sizes


def test_any_window_can_be_read_without_those_before_it(tmp_path):
    dataset = ma.read_parquet(write_ids(tmp_path, [100, 5, 5, 30])).shuffle(3, 12)
    rows, plan = epoch(dataset), dataset._plan
    for window in plan.windows(0):
        alone = passes.rows_between(plan, window.start, window.start + window.rows)
        assert ids([alone]) == rows[window.start :][: window.rows]


def test_mixing_against_cost(tmp_path, monkeypatch):
    write(tmp_path / "a", {"id": np.arange(320_000)}, row_group_size=10_000)
    loader = ma.read_parquet(tmp_path).shuffle(window=80_000).batch(512).loader()
    reads, read_groups = [], Decoder.read_groups
    monkeypatch.setattr(Decoder, "read_groups", lambda d, g: reads.extend(g) or read_groups(d, g))
    mixes = []
    for _ in range(2):
        reads.clear()
        batches = list(loader)
        assert sorted(ids(batches)) == list(range(320_000))
        assert sorted(group.number for group in reads) == list(range(32))
        labels = [frozenset(batch["id"] // 10_000) for batch in batches]
        assert min(map(len, labels)) == np.median(list(map(len, labels))) == 8
        mixes.append(set(labels))
    assert not mixes[0] & mixes[1]


@pytest.mark.parametrize("groups", [2, 4, 5, 9, 13])
@pytest.mark.parametrize("window_rows", [300, 1000, 4500])
def test_the_default_window_mixes_sorted_data(tmp_path, monkeypatch, groups, window_rows):
    monkeypatch.setattr(order, "DEFAULT_WINDOW_BYTES", 8 * window_rows)
    dataset = ma.read_parquet(write_ids(tmp_path, [1000] * groups)).shuffle()
    batches = list(dataset.batch(200).loader())
    assert sorted(ids(batches)) == list(range(1000 * groups))
    assert min(len(set(batch["id"] // 1000)) for batch in batches) >= min(groups, 4)


def test_small_data_gets_a_full_shuffle(tmp_path):
    first = ma.read_parquet(write_ids(tmp_path, [100] * 20)).shuffle().batch(400).loader().peek()
    assert len(set(first["id"] // 100)) == 20


def test_select_never_changes_the_order(tmp_path, monkeypatch):
    monkeypatch.setattr(order, "DEFAULT_WINDOW_BYTES", 20_000)
    write(tmp_path / "a", {"id": range(999), "wide": [[0] * 20] * 999}, row_group_size=20)
    whole = epoch(ma.read_parquet(tmp_path).shuffle())
    assert len({i // 20 for i in whole[:50]}) < 10
    assert epoch(ma.read_parquet(tmp_path).select("id").shuffle()) == whole
    assert epoch(ma.read_parquet(tmp_path, columns="id").shuffle()) == whole


@pytest.mark.parametrize("checksums", [False, True])
def test_the_default_window_counts_repeated_strings_at_full_size(tmp_path, checksums):
    texts = pa.array(["x" * 5000, "y" * 5000] * 500)
    write(tmp_path / "a", {"text": texts}, write_page_checksum=checksums)
    assert ma.read_parquet(tmp_path).shuffle()._plan.shuffle.window == pytest.approx(
        2**29 / 5000, 0.01
    )
