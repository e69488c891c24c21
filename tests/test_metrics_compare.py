"""Comparisons against a bootstrap that copies the rows and asks scikit-learn."""

import math

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn import metrics as sk

import merlin_arrow as ma
from merlin_arrow.metrics import compare, compare_topk, evaluate, evaluate_topk
from tests.support import native

POOLED = {
    "auc": sk.roc_auc_score,
    "average_precision": sk.average_precision_score,
    "rmse": sk.root_mean_squared_error,
}
FEW = {"resamples": 20, "confidence": 0.8}


def sample(shape):
    rng = np.random.default_rng(1)
    labels = (rng.random(shape) < 0.3).astype(int)
    return labels, {k: (rng.random(shape) + labels * x).round(1) for k, x in (("a", 0), ("b", 0.5))}


@pytest.mark.parametrize("shape", [(80,), (25, 6)])
def test_intervals_are_those_of_a_plain_paired_bootstrap(shape):
    labels, scores = sample(shape)
    weights = np.random.default_rng(2).random(shape[0])

    def metrics(rows, model):
        y, s, w = labels[rows], scores[model][rows], weights[rows]
        each = w.repeat(y.size // len(y))
        found = [f(y.ravel(), s.ravel(), sample_weight=each) for f in POOLED.values()]
        return np.array(found + [sk.ndcg_score(y, s, k=3, sample_weight=w) for _ in shape[1:]])

    names = [*POOLED, *["ndcg@3"] * len(shape[1:])]
    found = compare(labels, scores, names, weights=weights, seed=5, **FEW)
    draws = np.random.default_rng(5).integers(shape[0], size=(20, shape[0]))
    bounds = np.quantile([metrics(x, "b") - metrics(x, "a") for x in draws], [0.1, 0.9], axis=0)
    expected = np.c_[metrics(..., "b") - metrics(..., "a"), bounds.T]
    np.testing.assert_allclose(list(found.differences["b"].values()), expected, rtol=0, atol=1e-9)
    assert found["a"] == evaluate(labels, scores["a"], names, weights=weights)


def test_groups_are_resampled_whole():
    labels, scores = sample((25, 6))
    names, users = ["auc", "mae", "mrr"], np.tile([f"u{i}" for i in range(25)], 6)
    expected = compare(labels, scores, names, empty="skip", **FEW)
    flat = {"a": native("torch", scores["a"].T.ravel()), "b": scores["b"].T.reshape(-1, 1)}
    found = compare(labels.T.ravel(), flat, names, users, empty="skip", **FEW)
    assert (found.values, found.resampled) == (expected.values, "25 queries")
    for name in names:
        assert found.differences["b"][name] == pytest.approx(expected.differences["b"][name])


def test_a_better_model_stands_out_and_an_equal_one_does_not():
    labels, scores = sample(300)
    found = compare(labels, scores | {"c": scores["b"] - 100}, "auc", baseline="b")
    assert found.differences["a"]["auc"].high < 0
    assert found.differences["c"]["auc"] == (0, 0, 0)
    assert [x["auc"].excludes_zero for x in found.differences.values()] == [True, False]


def test_resamples_with_one_class_are_left_out():
    found = compare([0, 1, 0], {"a": [1, 0, 1], "b": [0, 1, 0]}, "auc")
    assert found.differences["b"]["auc"] == (1, 1, 1)


@pytest.mark.parametrize("frame", [ma.table, pd.DataFrame, pl.DataFrame])
def test_models_may_be_the_columns_of_a_table(frame):
    labels, scores = sample(30)
    assert compare(labels, frame(scores), "auc", **FEW) == compare(labels, scores, "auc", **FEW)


def test_ranked_ids_compare_as_their_scores_do():
    labels, _ = sample((25, 6))
    scores = dict(zip("ab", np.random.default_rng(0).random((2, 25, 6)), strict=True))
    relevant = [np.flatnonzero(row).tolist() for row in labels]
    ranked, names = {k: np.argsort(-x)[:, :3] for k, x in scores.items()}, ["map@3", "coverage@1"]
    found = compare_topk(relevant, ranked, names, catalog=9, **FEW)
    assert found["b"] == evaluate_topk(relevant, ranked["b"], names, catalog=9)
    expected = compare(labels, scores, "map@3", **FEW).differences["b"]["map@3"]
    assert found.differences["b"]["map@3"] == pytest.approx(expected)
    assert math.isnan(found.differences["b"]["coverage@1"].low)
    assert "nan" not in repr(found)


def test_the_table_reads_in_a_terminal_and_a_notebook():
    found = compare([0, 1] * 20, {"old": [1, 0] * 20, "<b>\n": [0, 1] * 20}, ["auc", "mae"])
    assert repr(found).splitlines() == [
        "model          auc                          mae",
        "old            0.0000                       1.0000",
        "'<b>\\n'        1.0000                       0.0000",
        "'<b>\\n' - old  +1.0000 [+1.0000, +1.0000]*  -1.0000 [-1.0000, -1.0000]*",
        "95% intervals from 1,000 paired resamples of 40 rows; * excludes 0",
    ]
    assert "&lt;b&gt;" in found._repr_html_()
    assert "<b>" not in found._repr_html_()
    assert found.to_pandas().iloc[-1].tolist() == ["<b>\n", "mae", 0, -1, -1, -1]
    assert repr(compare([0, 1], {"a": [0, 1]}, "auc")) == "model  auc\na      1.0000"


@pytest.mark.parametrize(
    ("scores", "name", "options", "message"),
    [
        ({"a": [1, 2], "b": [1, np.nan]}, "auc", {}, r"model 'b', row 1"),
        ({"a": [1, 2]}, "ndcg@2", {}, "Pass groups="),
        ({"a": [1, 2], "b": [2, 1]}, "ndcg@2", {"groups": [1, 1]}, "two or more"),
        ({}, "auc", {}, "one or more"),
        (pd.DataFrame(np.eye(2), columns=["a", "a"]), "auc", {}, "distinct"),
        ({"a": pd.Series([1, 2]), "b": pd.Series([1, 2])[::-1]}, "auc", {}, "'a' and 'b' have"),
        ({"a": [1, 2]}, "auc", {"baseline": "z"}, "no model 'z'"),
        ({"a": [1, 2]}, "auc", {"confidence": 95}, "between 0 and 1"),
        ({"a": [1, 2]}, "auc", {"resamples": 39}, "at least 40"),
    ],
)
def test_what_cannot_be_compared_is_refused(scores, name, options, message):
    with pytest.raises(ValueError, match=message):
        compare([0, 1], scores, name, **options)


def test_models_must_score_the_same_items():
    labels, scores = np.eye(2), pl.DataFrame({"x": [1.0, 2.0], "y": [3.0, 4.0]})
    with pytest.raises(ma.SchemaError, match=r"columns in different orders.*model 'b'"):
        compare(labels, {"a": scores, "b": scores.select("y", "x")}, "mrr")
    padded = ma.table({"s": [[1.0], [2.0, 4.0]]}).pad({"s": 2})["s"]
    with pytest.raises(ma.SchemaError, match="leaves other items"):
        compare(labels, {"a": scores, "b": padded}, "mrr")
    ranked = pd.Series([[1], [2]], ["ann", "bo"])
    with pytest.raises(ma.SchemaError, match="different orders"):
        compare_topk([1, 2], {"a": ranked, "b": ranked[::-1]}, "mrr")


def test_odd_names_stay_visible_and_aligned():
    models = ["", "a ", "模型", "e\u0301"]
    found = compare([0, 1], dict.fromkeys(models, np.arange(2)), "mae", **FEW)
    assert repr(found).splitlines()[1:5] == [
        "''         0.0000",
        "'a '       0.0000",
        "模型       0.0000",
        "e\u0301          0.0000",
    ]
    assert list(found) == models
    assert "other" not in found
