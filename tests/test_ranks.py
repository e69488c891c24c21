"""Sharding and resuming."""

import json
import pickle
from functools import partial
from itertools import islice

import numpy as np
import pyarrow.compute as pc
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import merlin_arrow as ma
from merlin_arrow.io.decoder import Decoder
from tests.stored import FORMAT_1
from tests.support import ids, write, write_ids


def steps(loader):
    return [ids([batch]) for batch in loader]


def flat(batches):
    return [row for batch in batches for row in batch]


def saved(loader, **options):
    return json.loads(json.dumps(loader.state_dict(**options)))


def noisy(table, rng):
    return {"id": table["id"].values * 1000 + rng.integers(0, 1000, len(table))}


@pytest.mark.parametrize("layout", ["files", "one group", "filtered"])
def test_ranks_take_equal_steps_over_every_row_once(layout, tmp_path):
    dataset = ma.read_parquet(write_ids(tmp_path, [103] if layout == "one group" else [70, 20, 13]))
    expected = list(range(103))
    if layout == "filtered":
        dataset, expected = dataset.filter(pc.field("id") >= 6), expected[6:]
    loaders = [dataset.shuffle().shard(rank, 4).batch(8).loader() for rank in range(4)]
    ranks = list(map(steps, loaders))
    assert {*map(len, ranks), *map(len, loaders)} == {4}
    assert sorted(flat(flat(ranks))) == expected


def test_a_rank_that_would_finish_early_splits_a_batch():
    dataset = ma.dataset({"id": range(9)})
    ranks = [steps(dataset.shard(rank, 2).batch(4).loader()) for rank in range(2)]
    assert ranks == [[[0, 1], [2, 3]], [[4, 5, 6, 7], [8]]]
    assert [len(dataset.shard(r, 2, even=False).batch(4).loader()) for r in range(2)] == [1, 2]
    assert steps(dataset.shard(1, 2).batch(4, drop_last=True).loader()) == [[4, 5, 6, 7]]
    for world, size in ((2, 1), (10, 4)):
        with pytest.raises(ValueError, match=r"drop_last=True.*even=False"):
            dataset.batch(size).shard(0, world)


@settings(max_examples=2 * settings().max_examples)
@given(data=st.data())
def test_any_layout_world_and_stopping_points(data, tmp_path_factory):
    def draw(low, high):
        return data.draw(st.integers(low, high))

    sizes = data.draw(st.lists(st.integers(0, 40), min_size=1, max_size=4))
    folder = write_ids(tmp_path_factory.mktemp("data"), sizes, row_group_size=draw(1, 40))
    dataset, even, drop_last = ma.read_parquet(folder), draw(0, 3) > 0, draw(0, 3) == 0
    dataset = dataset.shuffle(draw(0, 9), draw(1, 60)) if draw(0, 3) else dataset
    is_random = draw(0, 2) == 0
    dataset = dataset.map(noisy) if is_random else dataset
    epoch, state, delivered = draw(0, 2), None, []
    whole = ids(dataset.tables(epoch))

    def loaders(world, size, state):
        made = [dataset.shard(r, world, even).batch(size, drop_last).loader() for r in range(world)]
        for loader in made:
            loader.load_state_dict(state) if state else loader.set_epoch(epoch)
        return made

    for is_last in [False] * draw(0, 2) + [True]:
        world, size = draw(1, 4), draw(1, 9)
        left = len(whole) - len(delivered)
        assume(drop_last or not even or left % world == 0 or (size > 1 and left > world))
        unbroken = list(map(steps, loaders(world, size, state)))
        assert not even or len(set(map(len, unbroken))) == 1
        assert all(
            len(batch) == size for rank in unbroken for batch in rank[: None if drop_last else -2]
        )
        if is_last or min(map(len, unbroken)) < 2:
            break
        stop, running = draw(1, min(map(len, unbroken)) - 1), loaders(world, size, state)
        before = [steps(islice(loader, stop)) for loader in running]
        [text] = {json.dumps(loader.state_dict()) for loader in running}
        state = json.loads(text)
        after = map(steps, loaders(world, size, state))
        assert [a + b for a, b in zip(before, after, strict=True)] == unbroken
        delivered += flat(flat(before))
    delivered += flat(flat(unbroken))
    assert sorted(x // 1000 if is_random else x for x in whole) == list(range(sum(sizes)))
    assert len(set(delivered)) == len(delivered)
    assert set(delivered) <= set(whole)
    assert len(whole) - len(delivered) < (world * size if drop_last else 1)


@pytest.mark.parametrize("endless", [False, True])
def test_resuming_after_every_batch(endless, tmp_path):
    dataset = ma.read_parquet(write_ids(tmp_path, [50], row_group_size=7)).shuffle(1, 16).batch(8)
    dataset = dataset.map(noisy).repeat() if endless else dataset.map(noisy)
    loader, count = dataset.loader(), 16 if endless else 7
    states, batches = [saved(loader)], []
    for batch in islice(loader, count):
        batches.append(ids([batch]))
        states.append(saved(loader))
    for taken, state in enumerate(states[:-1]):
        again = dataset.loader()
        again.load_state_dict(state)
        assert ids([again.peek()]) == batches[taken]
        assert steps(islice(again, count - taken)) == batches[taken:]
    assert (states[7]["epoch"], states[7]["phases"]) == (1, [])


@pytest.mark.parametrize("moment", ["before", "middle", "last batch", "after"])
def test_no_epoch_is_lost_or_repeated(moment):
    dataset = ma.dataset({"id": range(6)}).shuffle().batch(2)

    def train(loader, stop=None):
        seen = []
        for epoch in range(loader.epoch, 4):
            loader.set_epoch(epoch)
            if (epoch, stop) == (1, "before"):
                return seen
            for step, batch in enumerate(loader):
                seen += ids([batch])
                if (epoch, stop) == (1, {0: "middle", 2: "last batch"}.get(step, "")):
                    return seen
            if (epoch, stop) == (1, "after"):
                return seen
        return seen

    first, second = dataset.loader(), dataset.loader()
    seen = train(first, moment)
    second.load_state_dict(saved(first))
    assert seen + train(second) == train(dataset.loader())


def test_another_world_size_reads_no_finished_window_again(tmp_path, monkeypatch):
    dataset = ma.read_parquet(write_ids(tmp_path, [240], row_group_size=6)).shuffle(0, 6)
    old = [dataset.shard(rank, 4).batch(6).loader() for rank in range(4)]
    before = flat(flat(steps(islice(loader, 3)) for loader in old))
    reads, read_groups = [], Decoder.read_groups
    monkeypatch.setattr(Decoder, "read_groups", lambda d, g: reads.extend(g) or read_groups(d, g))
    new = [dataset.shard(rank, 3).batch(8).loader() for rank in range(3)]
    after = [loader.load_state_dict(saved(old[0])) or steps(loader) for loader in new]
    assert (list(map(len, after)), sorted(before + flat(flat(after)))) == (
        [7] * 3,
        list(range(240)),
    )
    assert {group.first_row for group in reads}.isdisjoint(before)
    assert len(reads) <= 168 // 6 + 2


def test_state_from_elsewhere_is_refused(tmp_path):
    def loader(folder="a", change=lambda x: x, seed=0):
        return change(ma.read_parquet(tmp_path / folder).shuffle(seed)).batch(2).loader()

    for folder, sizes in (("a", [4, 4]), ("copy", [4, 4]), ("b", [4, 5])):
        write_ids(tmp_path / folder, sizes)
    running = loader()
    next(iter(running))
    state = saved(running)
    loader("copy").load_state_dict(state)
    changes = [
        lambda x: x.limit(7),
        lambda x: x.filter(pc.field("id") != 1),
        lambda x: x.map(noisy),
    ]
    for other in (loader("b"), loader(seed=1), *(loader(change=change) for change in changes)):
        with pytest.raises(ma.StateError, match="other data or another pipeline"):
            other.load_state_dict(state)
    phase = state["phases"][0]
    damage = [{"version": 2}, {"epoch": -1}, {"phases": [{}]}, {"phases": [phase | {"steps": 9}]}]
    for bad in ({}, None, *(state | change for change in damage)):
        with pytest.raises(ma.StateError):
            loader().load_state_dict(bad)
    with pytest.raises(ma.StateError, match="remaining 6 rows"):
        loader(change=lambda x: x.shard(0, 8)).load_state_dict(state)


def test_a_state_of_format_1_still_resumes():
    stored = json.loads((FORMAT_1 / "state.json").read_text())
    loader = ma.read_parquet(FORMAT_1 / "ids.parquet").shuffle(5, 8).batch(3).loader()
    loader.load_state_dict(stored["state"])
    assert ids(loader) == stored["rest"]


def test_what_cannot_be_promised_raises():
    unknown = ma.dataset({"id": range(9)}).filter(lambda table: table["id"].values % 3 > 0)
    with pytest.raises(ValueError, match="even=False"):
        unknown.shard(0, 2)
    with pytest.raises(ValueError, match="even=False"):
        ma.dataset({"id": range(9)}).shard(0, 2).flat_map(lambda table: table)
    assert flat(ids(unknown.shard(r, 2, even=False)) for r in range(2)) == [1, 2, 4, 5, 7, 8]
    assert len(unknown.cache().shard(0, 2).batch(2).loader()) == 2
    with pytest.raises(ma.StateError, match="cache"):
        unknown.batch(2).loader().state_dict()
    with pytest.raises(ma.StateError, match="drift"):
        unknown.cache().shard(0, 2, even=False).batch(2).repeat().loader().state_dict()
    with pytest.raises(TypeError, match="no length"):
        len(unknown.batch(2).loader())


def test_the_rank_comes_from_the_launcher(monkeypatch):
    dataset = ma.dataset({"id": range(6)})
    monkeypatch.setenv("SLURM_NTASKS", "3")
    monkeypatch.setenv("SLURM_PROCID", "1")
    early = dataset.shard().batch(2).loader()
    assert ids(early) == list(range(6))
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "3")
    assert ids(dataset.shard()) == [2, 3]
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    assert ids(dataset.shard()) == [0, 1, 2]
    with pytest.raises(ValueError, match="now rank 0 of 2"):
        iter(early)
    with pytest.raises(ValueError, match="below the world size"):
        dataset.shard(2, 2)


def test_a_pickled_loader_keeps_its_place(tmp_path):
    loader = (
        ma.read_parquet(write(tmp_path / "a", {"id": np.arange(9)}))
        .shuffle()
        .map(noisy)
        .batch(2)
        .loader()
    )
    next(iter(loader))
    loader.load_state_dict(saved(loader))
    assert steps(pickle.loads(pickle.dumps(loader))) == steps(loader)


def test_the_arguments_of_a_partial_are_part_of_the_pipeline():
    def scaled(table, by):
        return {"id": table["id"].values * by}

    dataset = ma.dataset({"id": [1]})
    two, again, three = (dataset.map(partial(scaled, by=n)).batch(1).loader() for n in (2, 2, 3))
    again.load_state_dict(saved(two))
    with pytest.raises(ma.StateError):
        three.load_state_dict(saved(two))


@pytest.mark.parametrize(("world", "size"), [(8, 4), (2, 1), (2, 3), (3, 50)])
def test_ranks_take_turns_over_a_generator(world, size):
    dataset = ma.dataset(lambda: ({"id": [i]} for i in range(120)))
    shards = [dataset.shard(rank, world, even=False).batch(size) for rank in range(world)]
    whole = steps(dataset.batch(size))
    assert list(map(steps, shards)) == [whole[rank::world] for rank in range(world)]
    assert [ids([shard.collect()]) for shard in shards] == list(map(ids, shards))


def test_a_late_worker_joins_the_iteration_that_has_begun():
    loader = ma.dataset({"id": range(24)}).shuffle().batch(3).loader()
    first = ids(loader.behind_wrapper(0, 2, "token"))
    loader.set_epoch(5)
    assert sorted(first + ids(loader.behind_wrapper(1, 2, "token"))) == list(range(24))
    assert loader.epoch == 5
