"""Results are equal, to the bit, however the rows are cut up and merged."""

import copy
import math
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

import merlin_arrow as ma
from merlin_arrow.metrics import Evaluator, evaluate, evaluate_topk
from merlin_arrow.metrics.means import Mean
from tests.support import native

AT_K = ["precision@3", "recall@3", "hit_rate@1", "mrr@4", "map@5", "ndcg@5", "ndcg"]
ALL = [*AT_K, "auc", "average_precision", "log_loss", "accuracy", "rmse", "mae"]


def sample(seed, shape):
    rng = np.random.default_rng(seed)
    return rng, (rng.random(shape) < 0.2).astype("i1"), rng.random(shape).round(1).astype("f")


def merged(rng, evaluators):
    """Pickled, and merged in a random tree."""
    left = [pickle.loads(pickle.dumps(each)) for each in evaluators]
    while len(left) > 1:
        rng.shuffle(left)
        left[0].merge(left.pop())
    return left[0]


@pytest.mark.parametrize("size", [1, 7, 64])
@pytest.mark.parametrize("form", ["integers", "strings", "sorted", "weighted", "one list"])
def test_groups_may_span_batches_and_ranks(size, form):
    rng, labels, scores = sample(size, 150)
    users = rng.integers(0, 20, 150)
    users = np.sort(users) if form == "sorted" else users * (form != "one list")
    groups = {"strings": np.char.add("ü", users.astype(str)), "one list": None}.get(form, users)
    weights = rng.random(20, "f")[users] if form == "weighted" else None
    ranks = [Evaluator(ALL, empty="skip") for _ in range(4)]
    for start in range(0, 150, size):
        batch = [x if x is None else x[start:][:size] for x in (labels, scores, groups, weights)]
        ranks[rng.integers(3)].update(*batch)

    lists = [[x[users == user] for user in np.unique(users)] for x in (labels, scores)]
    each = None if weights is None else weights[np.unique(users, return_index=True)[1]]
    expected = evaluate(*lists, ALL, weights=each, empty="skip")
    assert evaluate(labels, scores, ALL, groups, weights, "skip") == expected
    assert merged(rng, ranks).compute() == merged(rng, ranks).compute() == expected


@pytest.mark.parametrize("size", [1, 9])
def test_whole_queries_stream_in_constant_memory(size):
    rng, labels, scores = sample(0, (60, 12))
    names, weights = [*AT_K, "log_loss"], rng.random(60)
    ranks = [Evaluator(names) for _ in range(3)]
    for start in range(0, 60, size):
        rows = slice(start, start + size)
        ranks[start % 3].update(labels[rows], scores[rows], weights=weights[rows])
    whole = merged(rng, ranks)
    assert whole.compute() == evaluate(labels, scores, names, weights=weights)
    assert len(pickle.dumps(whole)) < 4000


def test_rows_of_a_matrix_may_be_parts_of_groups():
    _, labels, scores = sample(1, (8, 12))
    expected, users = evaluate(labels, scores, ALL), np.arange(8)
    parts = labels.reshape(24, 4), scores.reshape(24, 4)
    assert evaluate(*parts, ALL, groups=users.repeat(3)) == expected
    assert evaluate(labels.T, scores.T, ALL, groups=np.tile(users, (12, 1))) == expected


def test_auc_keeps_four_bytes_a_score():
    _, labels, scores = sample(0, 100_000)
    evaluator = Evaluator(["auc", "average_precision"])
    evaluator.update(labels, scores)
    assert 400_000 < len(pickle.dumps(evaluator)) < 402_000


def test_batches_may_differ_in_framework_dtype_and_weights(backend):
    _, labels, scores = sample(2, 40)
    users = np.arange(40) % 5
    evaluator = Evaluator(ALL)
    evaluator.update(*(native(backend, x[:20]) for x in (labels, scores, users.astype("i4"))))
    evaluator.update([], [], [])
    evaluator.update(labels[20:] > 0, scores[20:].tolist(), users[20:].astype("u8"), [1] * 20)
    assert evaluator.compute() == evaluate(labels, scores, ALL, users)


def test_strings_match_tensorflows_bytes():
    evaluator = Evaluator("mrr")
    evaluator.update([1], [1], ["é"])
    evaluator.update([0], [2], native("tensorflow", ["é"]))
    assert evaluator.compute() == {"mrr": 0.5}


def test_a_buffer_may_be_reused():
    _, labels, scores = sample(3, (6, 5))
    given = [labels.astype("d"), scores.astype("d"), np.arange(6), np.arange(6.0)]
    evaluator, expected = Evaluator(ALL), evaluate(*given[:2], ALL, *given[2:])
    evaluator.update(*given)
    for array in given:
        array[:] = 0
    assert evaluator.compute() == expected


def test_read_only_state_computes():
    _, labels, scores = sample(3, 30)
    evaluator, buffers = Evaluator(ALL), []
    evaluator.update(labels, scores, np.arange(30) // 4)
    pickled = pickle.dumps(evaluator, 5, buffer_callback=buffers.append)
    assert pickle.loads(pickled, buffers=map(bytes, buffers)).compute() == evaluator.compute()


def test_updates_may_follow_compute_merge_and_reset():
    first, second = Evaluator(["mae", "auc", "mrr"]), Evaluator(["mrr", "auc", "mae"])
    second.update([1, 0], [1, 0], [1, 1])
    assert first.merge(second).compute() == {"mae": 0, "auc": 1, "mrr": 1}
    first.update([0], [3], [1])
    assert first.compute() == {"mae": 1, "auc": 0.5, "mrr": 0.5}
    first.reset()
    with pytest.raises(ma.StateError, match="no rows"):
        first.compute()
    assert second.compute() == {"mae": 0, "auc": 1, "mrr": 1}


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (([2], [1], [1]), "labels of 0 and 1"),
        (([1], [1], ["a"]), "never match"),
        (([1], [1]), "Some rows have groups"),
    ],
)
def test_a_refused_update_changes_nothing(batch, message):
    evaluator = Evaluator(ALL)
    evaluator.update([1, 0], [0.25, 0.5], [1, 1])
    before = evaluator.compute()
    with pytest.raises(ma.Error, match=message):
        evaluator.update(*batch)
    assert evaluator.compute() == before


def test_only_like_evaluators_merge():
    ours = Evaluator("mrr", catalog=[1, 2])
    for other, message in [
        (Evaluator("map", catalog=[1, 2]), "metrics"),
        (Evaluator("mrr", catalog=[1, 2], empty="skip"), "empty"),
        (Evaluator("mrr", catalog=[1, 3]), "catalogues"),
        (Evaluator("mrr", catalog=2), "catalogues"),
        (ours, "itself"),
    ]:
        with pytest.raises(ma.StateError, match=message):
            ours.merge(other)
    assert ours.merge(Evaluator("mrr", catalog=[2, 1])) is ours


def test_ranked_ids_and_coverage_stream():
    rng = np.random.default_rng(0)
    relevant, ranked = rng.integers(0, 300, (90, 9)), rng.integers(0, 300, (90, 6))
    names = [*AT_K, "coverage@2"]
    ranks = [Evaluator(names, catalog=300) for _ in range(4)]
    for start in range(0, 90, 4):
        ranks[start % 3].update_topk(relevant[start : start + 4], ranked[start : start + 4])
    assert merged(rng, ranks).compute() == evaluate_topk(relevant, ranked, names, catalog=300)


def test_threads_may_share_an_evaluator(monkeypatch):
    plus, evaluator = Mean.plus, Evaluator(["mae", "accuracy"])
    monkeypatch.setattr(Mean, "plus", lambda *both: time.sleep(1e-4) or plus(*both))

    def work(score):
        for _ in range(25):
            evaluator.update([0], [score])
            assert sum(evaluator.compute().values()) == pytest.approx(1, abs=1e-12)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [0, 1, 1, 1]))
    evaluator.update([0], [0])
    assert evaluator.compute() == {"mae": 75 / 101, "accuracy": 26 / 101}


def test_a_copy_goes_its_own_way():
    _, labels, scores = sample(0, 30)
    evaluator, users = Evaluator(ALL), np.arange(30) % 4
    evaluator.update(labels, scores, users)
    copy.copy(evaluator).update(1 - labels, scores, users)
    assert evaluator.compute() == evaluate(labels, scores, ALL, users)


@pytest.mark.parametrize(
    "groups",
    [
        [Decimal(7), Decimal(100)],
        [Decimal("7.0"), Decimal("7.5")],
        [7, 2**63],
        pa.array([7, 8], pa.decimal64(9)),
        pa.array([7, 10**49], pa.decimal256(50)),
    ],
)
def test_decimal_groups_match_whatever_precision_a_batch_has(groups):
    evaluator = Evaluator("mrr")
    evaluator.update([1], [1], [Decimal(7)])
    evaluator.update([0, 1], [2, 3], groups)
    assert evaluator.compute() == {"mrr": 0.75}


@pytest.mark.parametrize("dtype", ["?", "u1", "i8", "u8", "f", "d"])
def test_errors_are_exact_across_slices_and_batches(dtype):
    rng, size = np.random.default_rng(0), 1 << 17
    labels, scores = (
        rng.uniform(0, 9, 2 * size).astype(dtype)[::2],
        rng.normal(size=size).astype("f"),
    )
    errors, evaluator = labels.astype("d") - scores.astype("d"), Evaluator(["mae", "rmse"])
    expected = {"mae": math.fsum(abs(errors)) / size, "rmse": (math.fsum(errors**2) / size) ** 0.5}
    for part in np.split(np.arange(size), [1, 50_001]):
        evaluator.update(labels[part], scores[part])
    assert evaluate(labels, scores, expected) == evaluator.compute() == expected
    scores[[0, -1]] = 2**60, -np.inf
    with pytest.raises(ma.SchemaError, match=r"holds -inf \(row 131,?071\)"):
        evaluate(labels, scores, "mae")
