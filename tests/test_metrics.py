"""Each metric against scikit-learn, trec_eval, or the mean over every order of tied items."""

import itertools
import math

import numpy as np
import pytest
import pytrec_eval
from sklearn import metrics as sk

import merlin_arrow as ma
from merlin_arrow.metrics import evaluate, evaluate_topk

KINDS = ["precision", "recall", "hit_rate", "mrr", "map", "ndcg"]


def close(expected):
    return pytest.approx(expected, abs=1e-9, rel=0)


def at(*cuts):
    return [f"{kind}@{k}" for kind in KINDS for k in cuts]


def by_definition(ranked, labels, name):
    """A metric for one order, given as the labels from the top down."""
    kind, _, k = name.partition("@")
    k, relevant = int(k or 10**6), sum(x > 0 for x in labels)
    if not relevant:
        return 0.0
    hits = [rank for rank, x in enumerate(ranked[:k], 1) if x > 0]
    if kind == "ndcg":
        ours, best = (
            sum(x / math.log2(rank + 1) for rank, x in enumerate(order[:k], 1))
            for order in (ranked, sorted(labels, reverse=True))
        )
        return ours / best
    return {
        "precision": len(hits) / k,
        "recall": len(hits) / relevant,
        "hit_rate": float(bool(hits)),
        "mrr": 1 / hits[0] if hits else 0.0,
        "map": sum(n / rank for n, rank in enumerate(hits, 1)) / min(k, relevant),
    }[kind]


@pytest.mark.parametrize("seed", range(40))
def test_ties_count_as_the_mean_over_their_orders(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.integers(1, 7))
    labels = (rng.integers(1, 4, size) * (rng.random(size) < 0.6)).tolist()
    scores = rng.choice([-np.inf, -0.0, 0.0, 1.5][: rng.integers(1, 5)], size).tolist()
    orders = [
        [labels[i] for i in order]
        for order in itertools.permutations(range(size))
        if all(scores[i] >= scores[j] for i, j in itertools.pairwise(order))
    ]
    names = [*at(1, 2, 3, 5, 9), "mrr", "map", "ndcg"]
    expected = {x: np.mean([by_definition(order, labels, x) for order in orders]) for x in names}
    assert evaluate([labels], [scores], names) == close(expected)
    for k in (1, 2, 3):  # alone, a cut may fall inside the last block that is looked at
        assert evaluate([labels], [scores], at(k)) == close({x: expected[x] for x in at(k)})


@pytest.mark.parametrize("seed", range(10))
def test_untied_rankings_agree_with_trec_eval(seed):
    rng = np.random.default_rng(seed)
    sizes, k = rng.integers(1, 150, 30), int(rng.choice([1, 5, 10, 40, 100]))
    labels = [(rng.integers(1, 5, n) * (rng.random(n) < rng.random())).tolist() for n in sizes]
    scores = [(rng.permutation(n) - 70.0).tolist() for n in sizes]
    judged, run = (
        {str(q): {str(i): x for i, x in enumerate(row)} for q, row in enumerate(rows)}
        for rows in (labels, scores)
    )
    cut = {"precision": "P", "recall": "recall", "hit_rate": "success", "ndcg": "ndcg_cut"}
    measures = {f"{x}.{k}" for x in (*cut.values(), "map_cut")}
    measures |= {"map", "ndcg", "recip_rank", "num_rel"}
    rows = pytrec_eval.RelevanceEvaluator(judged, measures).evaluate(run).values()
    assert len(rows) == len(sizes)
    expected = {f"{ours}@{k}": [x[f"{theirs}_{k}"] for x in rows] for ours, theirs in cut.items()}
    expected |= {name: [x[name] for x in rows] for name in ("map", "ndcg")}
    expected["mrr"] = [x["recip_rank"] for x in rows]
    expected[f"mrr@{k}"] = [x * (x >= 1 / k) for x in expected["mrr"]]
    # trec_eval divides by all the relevant items.
    expected[f"map@{k}"] = [x[f"map_cut_{k}"] * max(1, x["num_rel"] / k) for x in rows]
    expected = {name: np.mean(values) for name, values in expected.items()}

    assert evaluate(labels, scores, expected) == close(expected)
    assert evaluate(labels, scores, at(k)) == close({name: expected[name] for name in at(k)})
    ranked = [np.argsort(row)[::-1] for row in scores]
    ids = [list(range(n)) for n in sizes]
    assert evaluate_topk(ids, ranked, expected, gains=labels) == close(expected)


@pytest.mark.parametrize("seed", range(20))
def test_ndcg_with_ties_agrees_with_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    shape, k = (30, int(rng.integers(2, 200))), int(rng.integers(1, 60))
    labels = rng.random(shape) * 4 * (rng.random(shape) < rng.random())
    scores = rng.normal(size=shape).round(seed % 3)
    weights = rng.random(30) if seed % 2 else None
    for name, cut in ((f"ndcg@{k}", k), ("ndcg", None)):
        expected = sk.ndcg_score(labels, scores, k=cut, sample_weight=weights)
        assert evaluate(labels, scores, name, weights=weights) == close({name: expected})


@pytest.mark.parametrize("seed", range(24))
def test_pointwise_metrics_and_curves_agree_with_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.integers(2, 3000))
    labels = np.r_[0, 1, rng.random(size) < rng.random()]
    scores = (0.7 * rng.random(size + 2) + 0.3 * labels).round([0, 1, 3, 12][seed % 4])
    scores = scores.astype("f" if seed % 5 < 2 else "d")
    weights = rng.random(size + 2) * np.r_[1, 1, rng.random(size) < 0.8] if seed % 3 else None
    wide, given = scores.astype("d"), {"sample_weight": weights}
    expected = {
        "auc": sk.roc_auc_score(labels, wide, **given),
        "average_precision": sk.average_precision_score(labels, wide, **given),
        "log_loss": sk.log_loss(labels, wide, **given),
        "accuracy": sk.accuracy_score(labels, wide > 0.5, **given),
        "rmse": sk.root_mean_squared_error(labels, wide, **given),
        "mae": sk.mean_absolute_error(labels, wide, **given),
    }
    found = evaluate(labels, scores, expected, weights=weights)
    assert found == close(expected)
    assert list(found) == list(expected)
    assert {type(value) for value in found.values()} == {float}


def test_weighted_curves_rank_negative_and_infinite_scores():
    scores = np.array([-np.inf, -2, -0.0, 0.0, -1e-40, 3, np.inf, -2], "f")
    labels, weights = [1, 0, 1, 0, 1, 0, 1, 1], np.arange(1.0, 9)
    expected = sk.roc_auc_score(labels, scores.clip(-9, 9), sample_weight=weights)
    assert evaluate(labels, scores, "auc", weights=weights) == close({"auc": expected})


@pytest.mark.parametrize("scale", [1e-300, 1e-170, 1e100])
def test_the_scale_of_the_weights_does_not_count(scale):
    labels, scores, weights = [0, 1, 0, 1], [4, 3, 2, 1], np.arange(1.0, 5)
    expected = sk.roc_auc_score(labels, scores, sample_weight=weights)
    assert evaluate(labels, scores, "auc", weights=weights * scale) == close({"auc": expected})


def test_the_worst_weighted_auc_is_not_negative():
    for weights in np.random.default_rng(0).random((50, 6)):
        found = evaluate([1, 1, 1, 0, 0, 0], np.arange(6), "auc", weights=weights)
        assert 0 <= found["auc"] < 1e-15


def test_average_precision_of_no_weight_is_undefined():
    with pytest.warns(RuntimeWarning, match="nothing is left"):
        found = evaluate([0, 1], [1, 2], "average_precision", weights=[0, 0])
    assert math.isnan(found["average_precision"])


def test_sums_are_exact():
    rng = np.random.default_rng(0)
    errors = np.r_[10.0 ** rng.uniform(-20, 20, 1022), 5e-324, 0]
    assert evaluate(np.zeros(1024), errors, "mae") == {"mae": math.fsum(errors) / 1024}
    assert evaluate([0, 0], [5e-324, 1.5e-323], "mae") == {"mae": 1e-323}
    assert evaluate([0, 0], [1.7e308, 1.7e308], "mae") == {"mae": 1.7e308}


def test_many_rows_agree_with_scikit_learn():
    labels, scores, weights = np.random.default_rng(0).normal(size=(3, 70_001)) ** 2
    expected = sk.root_mean_squared_error(labels, scores, sample_weight=weights)
    assert evaluate(labels, scores, "rmse", weights=weights) == close({"rmse": expected})


@pytest.mark.parametrize("k", [1, 7, 300])
@pytest.mark.parametrize("digits", [0, 2, 9])
def test_long_lists_with_many_relevant_items_agree_with_scikit_learn(k, digits):
    rng = np.random.default_rng(k)
    labels, scores = rng.integers(0, 3, (2, 3000)), rng.normal(size=(2, 3000)).round(digits)
    expected = {f"ndcg@{k}": sk.ndcg_score(labels, scores, k=k)}
    assert evaluate(labels, scores, expected) == close(expected)
    assert evaluate(labels, scores, "ndcg") == close({"ndcg": sk.ndcg_score(labels, scores)})


def test_negative_scores_change_no_ranking_metric():
    rng = np.random.default_rng(0)
    labels, scores = rng.random((50, 30)) < 0.2, rng.integers(0, 64, (50, 30)) / 64
    names = [*at(1, 10), "auc", "average_precision"]
    assert evaluate(labels, scores - 100, names) == evaluate(labels, scores, names)


def test_a_query_with_nothing_relevant_scores_zero_or_is_skipped():
    labels, scores = [[1, 0], [0, 0], []], [[2, 1], [2, 1], []]
    for call, given in ((evaluate, (labels, scores)), (evaluate_topk, ([[1], [], []], [[1]] * 3))):
        assert call(*given, at(1)) == close(dict.fromkeys(at(1), 1 / 3))
        assert call(*given, at(1), empty="skip") == dict.fromkeys(at(1), 1)
        assert call(*given, "mrr", weights=[2, 1, 5]) == {"mrr": 0.25}
        assert call(*given, "mrr", weights=[2, 1, 5], empty="skip") == {"mrr": 1}


@pytest.mark.parametrize(
    ("name", "options", "why"),
    [
        ("auc", {}, "one class"),
        ("mrr", {"empty": "skip"}, "nothing is left"),
        ("mae", {"weights": [0, 0]}, "nothing is left"),
    ],
)
def test_an_undefined_metric_is_nan_with_a_warning(name, options, why):
    with pytest.warns(RuntimeWarning, match=why) as warned:
        assert math.isnan(evaluate([0, 0], [0.5, 0.25], name, **options)[name])
    assert warned[0].filename == __file__


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("form", [int, "item-{}".format, lambda x: (x - 5) << 56])
def test_ranked_ids_follow_the_definitions(seed, form):
    rng = np.random.default_rng(seed)
    relevant, ranked = (
        [list(map(form, rng.integers(0, 120, rng.integers(most)).tolist())) for _ in range(20)]
        for most in (12 * (seed + 1), 30)
    )
    names = [*at(1, 4, 50), "mrr", "map", "ndcg"]
    queries = [
        ([int(x in wanted and x not in shown[:i]) for i, x in enumerate(shown)], [1] * len(wanted))
        for wanted, shown in zip(map(set, relevant), ranked, strict=True)
    ]
    expected = {x: np.mean([by_definition(*query, x) for query in queries]) for x in names}
    expected["coverage@4"] = len({x for row in ranked for x in row[:4]}) / 120
    expected["coverage"] = len({x for row in ranked for x in row}) / 120
    for catalog in (120, list(map(form, range(120)))):
        assert evaluate_topk(relevant, ranked, expected, catalog=catalog) == close(expected)


def test_ranked_ids_may_be_padded_and_the_relevant_one_single():
    names = [*at(1, 3), "coverage@3"]
    expected = evaluate_topk([[4], [9]], [[2, 4], [9]], names, catalog=5)
    assert expected["mrr@3"] == 0.75
    ranked = np.array([[2, 4, -1], [-1, -1, 9]])
    for relevant in (np.array([4, 9]), np.array([[4, -1], [9, -1]], "i2")):
        assert evaluate_topk(relevant, ranked, names, padding=-1, catalog=5) == expected
    padded = ma.table({"a": [[4], [9]], "b": [[2, 4], [9]]}).pad({"a": 2, "b": 3})
    assert evaluate_topk(padded["a"], padded["b"], names, catalog=5) == expected


def test_a_repeated_relevant_id_has_its_highest_gain():
    found = evaluate_topk([[1, 2, 1, 3]], [[2, 1]], ["ndcg", "recall@2"], gains=[[1, 2, 3, 0]])
    assert found == close({"ndcg": sk.ndcg_score([[2, 3]], [[1, 0]]), "recall@2": 1})


def test_unsigned_ids_do_not_wrap_around():
    huge = np.array([[2**64 - 1, 5]], np.uint64)
    assert evaluate_topk([[-1, 5]], huge, "mrr") == {"mrr": 0.5}


@pytest.mark.parametrize(
    ("labels", "scores", "name", "options", "message"),
    [
        ([1], [1], "ndgc@3", {}, "Did you mean 'ndcg@3'"),
        ([1], [1], "precision", {}, "needs a k"),
        ([1], [1], "ndcg@0", {}, "needs a k"),
        ([1], [1], "auc@3", {}, "does not take"),
        ([1], [1], [], {}, "No metric"),
        ([1], [1], "coverage@3", {}, "needs a catalogue"),
        ([1], [1], "mrr", {"empty": "drop"}, "empty must be"),
        ([], [], "auc", {}, "no rows"),
        ([0, 1], [0.5, -0.25], "log_loss", {}, r"holds -0.25 \(row 1\).*sigmoid"),
        ([0, 2], [0.5, 0.5], "auc", {}, r"holds 2 \(row 1\). auc takes labels of 0 and 1"),
        ([-1, 1], [0.5, 0.5], "accuracy", {}, "labels of 0 and 1"),
        ([[1], [1, -1]], [[1], [1, 2]], "ndcg", {}, r"holds -1 \(row 1\)"),
        ([1, 1], [1, np.inf], "rmse", {}, "finite"),
        ([1, 1], [1, 1e200], "rmse", {}, "overflows"),
        ([2**53 + 1], [2**53], "mae", {}, "'y_true' holds 9007199254740993"),
        ([-(2**53) - 1], [0], "rmse", {}, "'y_true' holds -9007199254740993"),
        ([0, 1], [2**53, 2**53 + 1], "auc", {}, r"9007199254740993 \(row 1\).*round"),
        ([0, 1], [1, 2], "auc", {"weights": [1, -1]}, "weights of 0 or more"),
        ([0, 1], [1, 2], "auc", {"weights": [1e200, 1e200]}, "overflow"),
        ([0, 1], [1, 2], "auc", {"weights": [1]}, "nothing is broadcast"),
        ([0, 1], [1, 2], "mrr", {"groups": [7, 7], "weights": [1, 2]}, "within a query"),
        ([0, 1, 1], [1, 2, 3], "mrr", {"groups": [7, 8, 7], "weights": [1, 1, 2]}, "within a"),
        ([0, 1], [1, 2], "mrr", {"groups": [7.0, 8.0]}, "integers or strings"),
        ([0, 1], [1, 2], "mrr", {"groups": ["a", None]}, r"'groups' has a null \(row 1\)"),
        (np.ones((3, 1)), np.ones((3, 1)), "mrr", {}, "one query or many"),
    ],
)
def test_what_a_metric_cannot_take_is_refused(labels, scores, name, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(labels, scores, name, **options)


@pytest.mark.parametrize(
    ("relevant", "ranked", "name", "options", "message"),
    [
        ([[1]], [["1"]], "mrr", {}, "int64 and text, which never match"),
        ([[1]], [[0.5]], "mrr", {}, "integers or strings"),
        ([1, 2], [1, 2], "mrr", {}, "a list of ids for each query"),
        ([[1], [2]], [[1]], "mrr", {}, "has 2 queries"),
        ([[1]], [[1]], "mrr", {"weights": [1, 2]}, "one entry for each query"),
        ([[1]], [[1]], "ndcg", {"gains": [[1, 2]]}, "same lengths"),
        ([[1]], [[1]], "auc", {}, "needs scores"),
        ([[1]], [[1, -1]], "coverage", {"catalog": [1, 2]}, "-1 is not in the catalogue"),
        ([[1]], [[1, 2, 3]], "coverage", {"catalog": 2}, "3 ids are ranked"),
        ([[1]], [[1]], "coverage", {"catalog": 0}, "no items"),
    ],
)
def test_ids_that_cannot_be_right_are_refused(relevant, ranked, name, options, message):
    with pytest.raises(ma.Error, match=message):
        evaluate_topk(relevant, ranked, name, **options)
