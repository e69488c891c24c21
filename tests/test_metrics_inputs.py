"""Labels and scores from every framework and frame, and on to other libraries' metrics."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from sklearn.metrics import roc_auc_score

import merlin_arrow as ma
from merlin_arrow.metrics import evaluate, evaluate_topk, inputs
from tests.support import BACKENDS, framework_of, native, pointer, run_python

LABELS, SCORES = np.array([0, 1, 0, 1], "i4"), np.array([0.9, 0.8, 0.7, 0.1], "f")
NAMES = ["precision@2", "recall@2", "ndcg@2"]
HOLDERS = {name: lambda x, name=name: native(name, x) for name in BACKENDS} | {
    "list": np.ndarray.tolist,
    "column": ma.column,
    "arrow": lambda x: pa.array(list(x)),
    "pandas": lambda x: pd.Series(list(x)),
    "pandas frame": lambda x: pd.DataFrame(x).rename_axis("user"),
    "polars": pl.Series,
    "polars frame": pl.DataFrame,
    "table": lambda x: ma.table({"x": x}),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_every_holder_gives_the_same_results(holder):
    hold = HOLDERS[holder]
    expected = evaluate([LABELS], [SCORES], NAMES)
    assert list(expected.values()) == pytest.approx([0.5, 0.5, 0.38685], abs=5e-6)
    for other in HOLDERS.values():
        assert evaluate(hold(LABELS), other(SCORES), NAMES) == expected
        assert evaluate(hold(LABELS[None]), other(SCORES[None]), NAMES) == expected
    assert evaluate(LABELS, hold(SCORES[:, None]), NAMES) == expected
    tied = evaluate(hold(np.stack([LABELS, 0 * LABELS])), hold(np.ones((2, 4), "f")), NAMES)
    assert tied == pytest.approx(dict.fromkeys(NAMES, 0.5 / 2))


@pytest.mark.parametrize("source", BACKENDS)
def test_inputs_arrive_aligned_in_the_framework_asked_for(source, backend):
    labels, scores = inputs(pd.Series(LABELS), native(source, SCORES[:, None]), to=backend)
    assert framework_of(labels) == framework_of(scores) == backend
    np.testing.assert_array_equal(np.asarray(labels), LABELS, strict=True)
    np.testing.assert_array_equal(np.asarray(scores), SCORES, strict=True)


def test_other_libraries_take_the_inputs():
    import keras
    from torchmetrics.functional.classification import binary_auroc
    from torchmetrics.retrieval import RetrievalMRR

    given = native("jax", LABELS.astype("f")), torch.tensor(SCORES[:, None], requires_grad=True)
    assert roc_auc_score(*inputs(*given)) == 0.25
    assert binary_auroc(*inputs(*given, "torch", label_dtype="int64")[::-1]) == 0.25
    assert keras.metrics.AUC()(*inputs(*given, "tensorflow")) == 0.25
    found = inputs([[0, 1], [1]], [[0.5, 0.25], [0.5]], "torch")
    assert RetrievalMRR()(found.y_score, found.y_true, found.groups) == 0.75


def test_matrices_are_shared_and_get_groups_and_weights_of_their_shape():
    labels, scores = LABELS.reshape(2, 2), torch.tensor(SCORES).reshape(2, 2, 1)
    found = inputs(labels, scores, groups=["b", "a"], weights=[2, 3])
    assert (pointer(found.y_true), pointer(found.y_score)) == (pointer(labels), pointer(scores))
    assert found.y_true.shape == found.y_score.shape == (2, 2)
    assert found.groups.tolist() == [[0, 0], [1, 1]]
    assert found.weights.tolist() == [[2, 2], [3, 3]]
    assert inputs(labels, scores).groups is None
    assert inputs(LABELS, SCORES, groups=[9, 5, 9, 5]).groups.tolist() == [9, 5, 9, 5]


def test_ragged_tensors_and_sliced_lists_are_queries():
    import tensorflow as tf

    labels, scores = [[0, 1, 1], [], [1]], [[3.0, 2.0, 2.0], [], [1.0]]
    expected = evaluate(labels, scores, NAMES)
    values = torch.tensor([3.0, 2, 2, 1], requires_grad=True)
    jagged = torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 3, 3, 4]))
    assert evaluate(tf.ragged.constant(labels), jagged, NAMES) == expected
    sliced, pair = pa.array([[1], None, *labels])[2:], (values[:, None], [0, 3, 3, 4])
    assert evaluate(sliced, pair, NAMES) == expected
    assert inputs(sliced, jagged).groups.tolist() == [0, 0, 0, 2]


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_left_out(side):
    table = ma.table({"y": [[0, 1, 1], [1]], "s": [[-3.0, -2.0, -4.0], [-1.0]]})
    padded, names = table.pad({"y": 3, "s": 3}, side=side), [*NAMES, "auc", "mae"]
    dense = np.where(padded["s"].values == 0, np.nan, padded["s"].values)
    expected = evaluate(table["y"], table["s"], names, weights=[1, 2])
    for scores in (padded["s"], table["s"], dense):
        assert evaluate(padded["y"], scores, names, weights=[1, 2]) == expected
    assert evaluate(padded["y"], dense, names, weights=np.array([[1] * 3, [2] * 3])) == expected
    with pytest.raises(ma.SchemaError, match="where 'weights' has one of 1"):
        evaluate(padded["y"].values, padded["s"].values, "auc", weights=padded["y"])


@pytest.mark.parametrize(
    "groups",
    [
        pd.Series(["b", "a", "b", "a"], dtype="category"),
        pl.Series(["b", "a", "b", "a"]),
        np.array([[b"b"], [b"a"], [b"b"], [b"a"]]),
        np.array([1, 2, 1, 2], "M8[D]"),
        np.array([1, 2, 1, 2], "M8[ns]"),
        np.array([2**64 - 1, 2**64 - 2] * 2, "u8"),
        pa.array([1, 2, 1, 2], pa.decimal128(5)),
        pa.chunked_array([[1, 2], [1, 2]]),
        [True, False, True, False],
    ],
)
def test_groups_of_any_type(groups):
    assert evaluate([0, 1, 1, 1], SCORES, "mrr", groups) == {"mrr": 0.75}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_floats_are_widened(dtype):
    scores = torch.tensor(SCORES).to(dtype)
    np.testing.assert_array_equal(inputs(LABELS, scores)[1], scores.float().numpy(), strict=True)


def test_strided_and_misaligned_arrays():
    labels, scores = np.tile(LABELS, (3, 1)).astype("d"), np.tile(SCORES, (3, 1))
    shifted = np.frombuffer(b"\0" + labels.tobytes(), "d", offset=1).reshape(3, 4)
    names = [*NAMES, "auc", "log_loss"]
    assert evaluate(shifted, np.asfortranarray(scores), names) == evaluate(labels, scores, names)
    assert evaluate(LABELS[::-1], SCORES[::-1], names) == evaluate(LABELS, SCORES, names)


FRAME = pd.DataFrame({"a": [0, 1], "b": [1, 0]})


@pytest.mark.parametrize("call", [inputs, lambda *given: evaluate(*given, "mae")])
@pytest.mark.parametrize(
    ("labels", "scores", "error", "message"),
    [
        (np.ones(3), np.ones(1), ma.SchemaError, r"shape \[3\], and 'y_score' has \[1\]"),
        (np.ones(3), np.ones((3, 2)), ma.SchemaError, r"has \[3, 2\]"),
        (np.ones((3, 1)), np.ones((3, 3)), ma.SchemaError, "nothing is broadcast"),
        (np.ones((2, 3)), np.ones((3, 2)), ma.SchemaError, "nothing is broadcast"),
        (np.ones(3), np.ones((1, 3)), ma.SchemaError, "nothing is broadcast"),
        ([1, 1], [[1, 1], []], ma.SchemaError, "ragged"),
        (np.ones((2, 2, 2)), np.ones((2, 2, 2)), ma.SchemaError, "one level"),
        ([[1], [1, 0], [1]], [[1], [1], [1, 0]], ma.SchemaError, r"of 2 where .* 1 \(row 1\)"),
        ([1, None], [1, 1], ma.NullError, r"'y_true' has a null \(row 1\)"),
        ([[1, 1], [1]], [[1.0, 1.0], [None]], ma.NullError, r"'y_score' has a null \(row 1\)"),
        ([[1], []], [[1.0], None], ma.NullError, r"row 1"),
        ([None, None], [1, 1], ma.NullError, r"row 0"),
        (np.ma.masked_equal([1, 2], 2), [1, 1], ma.NullError, r"row 1"),
        (np.ones((2, 2)), np.array([[1, 1], [np.nan, 1]]), ma.SchemaError, r"nan \(row 1\)"),
        ([np.nan], [1], ma.SchemaError, "'y_true' holds nan"),
        (["yes"], [1], ma.ConversionError, "is string"),
        (1, 0.5, ma.ConversionError, "not rows"),
        (FRAME["a"], FRAME["b"][::-1], ma.SchemaError, "index labels in different orders"),
        (FRAME, FRAME[::-1], ma.SchemaError, "index labels in different orders"),
        (FRAME, FRAME[["b", "a"]], ma.SchemaError, "columns in different orders"),
        (FRAME, FRAME.set_axis(["b", "c"], axis=1), ma.SchemaError, "orders, such as 'b'"),
        (
            FRAME["a"].set_axis([5, 6]),
            FRAME.set_axis([6, 7])[["b"]],
            ma.SchemaError,
            "index labels",
        ),
        ({"u": [1, 0], "v": [1, 1]}, np.ones((2, 2)), ma.SchemaError, "'y_true' is a dict"),
        (FRAME, FRAME.assign(a=0.5), ma.SchemaError, "one column that is meant"),
    ],
)
def test_inputs_that_do_not_pair_up_are_refused(call, labels, scores, error, message):
    with pytest.raises(error, match=message):
        call(labels, scores)


def test_labels_are_never_rounded():
    with pytest.raises(ma.ConversionError, match=r"0\.5"):
        inputs([0.5], [1], label_dtype="int64")


def test_metrics_load_on_first_use_and_need_no_framework():
    code = """
        import sys
        import numpy as np, merlin_arrow as ma
        print("merlin_arrow.metrics" in sys.modules)
        ma.metrics.inputs(np.ones(1), np.ones(1))
        print({"numba", "torch", "tensorflow", "jax", "pandas"} & set(sys.modules))
    """
    assert run_python(code).split() == ["False", "set()"]


def test_labels_that_name_nothing_pair_by_position():
    labels, expected = pd.Series(LABELS, [9, 2, 1, 7]), {"auc": 0.25}
    batches = pd.concat([pd.Series(SCORES[:2]), pd.Series(SCORES[2:])])
    assert (
        evaluate(labels, pd.Series(SCORES), "auc") == evaluate(labels, batches, "auc") == expected
    )
    items, scores = pd.DataFrame([LABELS], columns=[1, 2, 3, 4]), pd.DataFrame([SCORES])
    assert (
        evaluate(items, scores, "auc") == evaluate(items, scores.add_prefix("p"), "auc") == expected
    )
    assert evaluate({"y__values": LABELS, "y__offsets": [0, 4]}, [SCORES], "auc") == expected


def test_lists_of_one_beside_a_column_of_scores_need_groups():
    labels, scores = LABELS[:, None].tolist(), SCORES[:, None]
    with pytest.raises(ma.SchemaError, match="one query or many"):
        evaluate(labels, scores, "mrr")
    assert evaluate(labels, scores, "mrr", [1, 1, 2, 2]) == {"mrr": 0.5}


@pytest.mark.parametrize(
    ("relevant", "ranked", "gains", "message"),
    [
        ({"u": [1, 2], "v": [3, 4]}, [[1, 2], [3, 4]], None, "'relevant_ids' is a dict"),
        ([[1], [3]], {"u": [1, 2], "v": [3]}, None, "'ranked_ids' is a dict"),
        (np.eye(2, dtype=bool), [[1, 0], [1, 0]], None, "booleans, not ids"),
        ([[1]], [{9, 1}], None, "'ranked_ids' holds sets"),
        ([[1]], pd.Series([{9, 1}]), None, "'ranked_ids' holds sets"),
        ([{9, 1}], [[9, 1]], [[3, 1]], "'relevant_ids' holds sets"),
    ],
)
def test_what_is_not_lists_of_ids_is_refused(relevant, ranked, gains, message):
    with pytest.raises(ma.SchemaError, match=message):
        evaluate_topk(relevant, ranked, "ndcg", gains=gains)


def test_sets_serve_where_order_does_not_count():
    for catalog in ({1, 2, 3, 4}, dict.fromkeys([1, 2, 3, 4]).keys()):
        found = evaluate_topk([{1, 2}], [[3, 2]], ["mrr", "coverage@1"], catalog=catalog)
        assert found == {"mrr": 0.5, "coverage@1": 0.25}
