import pickle
import threading
import time
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import merlin_arrow as ma
from merlin_arrow.pipeline import parts
from merlin_arrow.pipeline.dataset import finite_plan
from tests.support import BACKENDS, framework_of, write, write_ids

ROWS = 50
COLUMNS = {
    "id": np.arange(ROWS),
    "x": np.arange(ROWS, dtype=np.float32) / 4,
    "y": np.ones(ROWS, np.float32),
    "seen": [list(range(i % 4)) for i in range(ROWS)],
    "name": [f"n{i}" for i in range(ROWS)],
}


@pytest.fixture
def rows():
    return ma.dataset(COLUMNS)


def values(data, name):
    return data.collect()[name].to_pylist()


def test_models_of_every_framework_score_the_same_rows_into_parquet(tmp_path):
    write(tmp_path / "in/0.parquet", COLUMNS, row_group_size=7)
    given = {}

    def model(name):
        def score(batch):
            given[name] = framework_of(batch["x"]), list(batch)
            return batch["x"] * 2 + batch["y"]

        return score

    models = {name: model(name) for name in BACKENDS}
    scores = ma.read_parquet(tmp_path / "in").batch(16)
    scores = scores.predict(models, {x: x for x in BACKENDS}, keep="name", columns=["x", "y"])
    ma.write_parquet(scores, tmp_path / "out.parquet")

    assert given == {name: (name, ["x", "y"]) for name in BACKENDS}
    expected = {"name": COLUMNS["name"]} | {x: [i / 2 + 1 for i in range(ROWS)] for x in BACKENDS}
    assert pq.read_table(tmp_path / "out.parquet").to_pydict() == expected
    assert finite_plan(scores).read.column_names == ["x", "y", "name"]


def test_scores_embeddings_lists_and_dicts_become_columns(rows, tmp_path):
    import torch

    def similar(batch):
        return batch["x"][:, None] * torch.tensor([1.0, 3.0, 2.0]) + torch.tensor([0, 2, 1])

    models = {
        "embedding": similar,
        "top": lambda batch: similar(batch).topk(2),
        "ragged": lambda batch: (batch["seen__values"] + 1, batch["seen__offsets"]),
        "heads": lambda batch: {"big": batch["x"] > 5, "text": [x.upper() for x in batch["name"]]},
    }
    ma.write_parquet(rows.batch(8).predict(models, "torch", keep="id"), tmp_path / "out")

    assert ma.read_parquet(tmp_path / "out").schema["embedding"].shape == (None, 3)
    assert pq.read_table(tmp_path / "out/part_0.parquet").to_pylist() == [
        {
            "id": i,
            "embedding": [i / 4, 3 * i / 4 + 2, i / 2 + 1],
            "top": {"values": [3 * i / 4 + 2, i / 2 + 1], "indices": [1, 2]},
            "ragged": list(range(1, i % 4 + 1)),
            "heads": {"big": i > 20, "text": f"N{i}"},
        }
        for i in range(ROWS)
    ]


@pytest.mark.parametrize("options", [{}, {"to": "torch"}, {"stack": {"x": "x"}}, {"to": "pandas"}])
def test_a_model_that_edits_its_batch_changes_nothing_else(rows, options):
    def vandal(batch):
        batch["x"] *= 0
        if "seen__values" in batch:
            batch["seen__values"] += 9
            batch["seen__offsets"] *= 0
        return batch["y"]

    def reader(batch):
        return batch["x"] + np.diff(batch["seen__offsets"])

    scores = rows.batch(8).predict({"vandal": ma.Model(vandal, **options), "after": reader})
    for _ in range(2):
        found = scores.collect()
        assert found["after"].to_pylist() == [i / 4 + i % 4 for i in range(ROWS)]
        assert found["x"].to_pylist() == [i / 4 for i in range(ROWS)]
        assert found["seen"].to_pylist() == COLUMNS["seen"]


def test_a_model_is_called_by_one_thread_at_a_time_and_may_reuse_its_output(rows):
    out = np.empty(2, np.int64)

    def model(batch):
        out[:] = batch["id"]
        time.sleep(0.001)
        return out

    scores = rows.batch(2).prefetch(4, threads=4).predict({"same": model})
    assert [x for table in scores for x in table["same"].to_pylist()] == list(range(ROWS))
    assert values(scores, "same") == list(range(ROWS))


def test_a_concurrent_model_is_called_by_several_threads(rows):
    meeting = threading.Barrier(2, timeout=20)

    def model(batch):
        meeting.wait()
        return batch["id"]

    declared = [ma.ColumnSchema("same", dtype="int64")]
    both = ma.Model(model, concurrent=True, schema=declared)
    scores = rows.batch(25).prefetch(2, threads=2).predict({"same": both})
    assert [x for table in scores for x in table["same"].to_pylist()] == list(range(ROWS))


def batch_marks(batch):
    """Shows which batch a row was in."""
    return np.full(len(batch["id"]), batch["id"][0] * 1000 + len(batch["id"]))


PIPELINES = {
    "plain": lambda x: x.batch(8),
    "drop_last": lambda x: x.batch(8, drop_last=True),
    "shuffled": lambda x: x.shuffle(3, window=30).batch(7),
    "a split batch": lambda x: x.limit(97).shard(0, 2).batch(8),
    "a later rank": lambda x: x.shuffle().shard(2, 3).batch(5),
    "repeated": lambda x: x.repeat(2).batch(9),
    "filtered": lambda x: x.filter(pc.field("id") > 11).batch(6),
    "one batch": lambda x: x.batch(1000),
    "no rows": lambda x: x.limit(0).batch(4),
    "uncounted": lambda x: x.filter(lambda t: t["id"].values % 3 > 0).batch(8, drop_last=True),
}


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_models_see_the_batches_of_a_loader_whole_and_in_parts(pipeline, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "_MOST_BLOCK_ROWS", 20)
    data = PIPELINES[pipeline](
        ma.read_parquet(write_ids(tmp_path, [70, 20, 13], row_group_size=16))
    )
    expected = [
        {"id": i, "mark": mark}
        for batch in data.loader()
        for i, mark in zip(batch["id"], batch_marks(batch), strict=True)
    ]
    model = ma.Model(batch_marks, schema=[ma.ColumnSchema("mark", dtype="int64")])
    scores = data.predict({"mark": model})
    assert scores.collect().to_pylist() == expected
    assert [row for table in scores for row in table.to_pylist()] == expected

    plan = finite_plan(scores)
    for workers, size in [(1, None), (3, None), (50, None), (1, 1), (1, 17)]:
        cuts = parts.split(plan, workers, size)
        tables = [table for cut in cuts for table in parts.blocks(plan, cut)]
        assert [row for table in tables for row in table.to_pylist()] == expected
        assert (len(cuts) == 1) == (pipeline in ("one batch", "no rows", "uncounted"))


def test_parts_begin_at_the_first_batch_of_a_row_group(tmp_path):
    data = ma.read_parquet(write_ids(tmp_path, [1100, 900, 1030, 970])).batch(8)
    edges = [0, 1104, 2000, 3032, 4000]
    assert [cut.ranges for cut in parts.split(finite_plan(data), 1)] == [
        [x] for x in pairwise(edges)
    ]


@pytest.mark.parametrize("after_batch", [False, True])
def test_random_maps_give_the_same_rows_in_parts(after_batch):
    def noisy(table, rng):
        return table.with_columns(noise=rng.random(len(table)))

    data = ma.dataset({"id": np.arange(100)})
    data = data.batch(8).map(noisy) if after_batch else data.map(noisy).batch(8)
    scores = data.predict({"twice": lambda batch: batch["noise"] * 2})
    plan = finite_plan(scores)
    tables = [table for cut in parts.split(plan, 2) for table in parts.blocks(plan, cut)]
    expected = [2 * x for table in data for x in table["noise"].to_pylist()]
    assert ma.concat(tables)["twice"].to_pylist() == values(scores, "twice") == expected


def test_before_batch_the_scores_can_be_filtered_and_loaded(rows):
    scores = rows.predict({"odd": lambda batch: batch["id"] % 2}, keep=["id", "x"])
    loader = scores.filter(pc.field("odd") == 1).select("id").batch(10).loader("torch")
    assert len(loader) == 3
    assert [i for batch in loader for i in batch["id"].tolist()] == list(range(1, ROWS, 2))


def test_a_model_can_read_the_scores_of_an_earlier_one(rows):
    first = rows.batch(8).predict({"a": lambda batch: batch["id"] + 1}, keep=[])
    assert first.schema.column_names == ["a"]
    second = first.predict({"b": lambda batch: batch["a"] * 2}).select("b")
    assert values(second, "b") == [2 * i + 2 for i in range(ROWS)]


def test_tags_choose_the_matrix_and_the_kept_columns():
    from sklearn.linear_model import LinearRegression

    schema = [ma.ColumnSchema(x, tags=["continuous"]) for x in "xy"]
    rows = ma.dataset(COLUMNS, [*schema, ma.ColumnSchema("id", tags=["user_id"])])
    matrix = np.stack([COLUMNS["x"], COLUMNS["y"]], 1)
    fitted = LinearRegression().fit(matrix, COLUMNS["id"])
    scores = rows.predict({"fit": fitted.predict}, stack=ma.Tags.CONTINUOUS, keep=ma.Tags.USER_ID)
    assert scores.schema.column_names == ["id", "fit"]
    assert scores.schema["id"] == rows.schema["id"]
    assert values(scores, "fit") == fitted.predict(matrix).tolist()


def test_native_ragged_tensors_go_in_and_come_out(rows):
    model = ma.Model(lambda batch: batch["seen"] * 2, columns="seen", ragged="native")
    scores = rows.batch(16).predict({"twice": model}, "tensorflow")
    assert values(scores, "twice") == [[2 * x for x in row] for row in COLUMNS["seen"]]


def test_nulls_reach_a_model_only_by_its_rule_and_stay_in_kept_columns():
    rows = ma.dataset({"n": pa.array([1, None, 3])})
    with pytest.raises(ma.NullError, match="'n'") as raised:
        rows.predict({"a": lambda batch: batch["n"]})
    assert "'a'" in raised.value.__notes__[0]
    masked = ma.Model(lambda batch: batch["n__mask"], mask="n")
    scores = rows.predict({"a": lambda batch: batch["n"], "b": masked}, fill=-1)
    assert scores.collect().to_arrow().to_pydict() == {
        "n": [1, None, 3],
        "a": [1, -1, 3],
        "b": [True, False, True],
    }


def test_jax_gets_no_id_that_it_would_wrap():
    rows = ma.dataset({"id": [5, 6, 2**32 + 5]}).batch(2)
    with pytest.raises(ma.ConversionError, match=r"'id' holds 4294967301"):
        rows.predict({"a": lambda batch: batch["id"]}, "jax").collect()


def test_torch_modules_run_without_gradients_and_never_in_training_mode(rows):
    import torch

    module = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(2, 1))
    with pytest.raises(ValueError, match=r"training mode.*\.eval\(\)"):
        rows.predict({"a": module}, "torch", stack=["x", "y"])
    tracked = []
    module.eval().register_forward_hook(lambda _, __, out: tracked.append(out.requires_grad))
    scores = rows.batch(ROWS).predict({"a": module}, "torch", stack=["x", "y"])
    found = values(scores, "a")
    assert tracked == [False, False]
    assert found == module(torch.tensor(np.stack([COLUMNS["x"], COLUMNS["y"]], 1))).tolist()
    module.train()
    with pytest.raises(ValueError, match="training mode"):
        scores.collect()


LOADS = []


def load():
    LOADS.append(threading.Lock())  # which no pickle could hold
    return lambda batch, lock=LOADS[-1]: {"half": batch["id"] / 2}


def test_a_model_is_loaded_once_and_not_before_it_is_needed(rows):
    LOADS.clear()
    declared = [ma.ColumnSchema("m.half", dtype="float32", tags=["score"])]
    scores = (
        rows.batch(4).prefetch(4, threads=4).predict({"m": ma.Model(load=load, schema=declared)})
    )
    assert not LOADS
    assert sum(map(len, scores)) == ROWS
    assert len(LOADS) == 1
    copy = pickle.loads(pickle.dumps(scores))
    assert copy.collect().to_arrow()["m"].to_pylist() == [{"half": i / 2} for i in range(ROWS)]
    assert len(LOADS) == 2
    assert (copy.schema["m.half"].dtype.name, "score" in copy.schema["m.half"].tags) == (
        "float32",
        True,
    )


def test_no_rows_still_have_the_columns_of_the_scores(rows, backend):
    scores = rows.limit(0).predict({"a": lambda x: x * 2}, backend, stack=["x", "y"], keep="id")
    assert [(c.name, c.shape.as_tuple) for c in scores.collect().schema] == [
        ("id", (None,)),
        ("a", (None, 2)),
    ]


def test_a_cache_file_notices_another_model(rows, tmp_path):
    for factor in (2, 3):
        scores = rows.predict({"a": lambda batch, by=factor: batch["id"] * by}, keep="id")
        assert values(scores.cache(tmp_path / "cache"), "a") == [factor * i for i in range(ROWS)]


@pytest.mark.parametrize(
    ("later", "error", "message"),
    [
        (lambda x: x[1:], ma.SchemaError, "'m' was given 8 rows and returned 7"),
        (lambda x: x / 2, ma.SchemaError, "as int64 at first, and now as float64"),
        (lambda x: np.stack([x, x], 1), ma.SchemaError, "'m'"),
        (lambda x: None, ma.ConversionError, "'m' is None, not rows"),
        (lambda x: {}["key"], KeyError, "Raised while scoring with the model 'm'"),
    ],
)
def test_a_model_that_goes_wrong_leaves_the_earlier_output(rows, tmp_path, later, error, message):
    ma.write_parquet({"old": [1]}, tmp_path / "out")
    scores = rows.batch(8).predict({"m": lambda x: later(x["id"]) if x["id"][0] else x["id"]})
    with pytest.raises(error, match=message):
        ma.write_parquet(scores, tmp_path / "out", overwrite=True)
    assert ma.read_parquet(tmp_path / "out").collect().to_pylist() == [{"old": 1}]


@pytest.mark.parametrize(
    ("models", "options", "error", "message"),
    [
        (len, {}, TypeError, "dict by name"),
        ({}, {}, TypeError, "dict by name"),
        ({"m": 3}, {}, TypeError, "must be callable"),
        ({"x": len}, {}, ma.SchemaError, "has the name of a column"),
        ({"m": len}, {"to": {"n": "torch"}}, ValueError, r"to= names \['n'\]"),
        ({"m": len}, {"to": "toch"}, ma.BackendUnavailableError, "no backend"),
        ({"m": len}, {"keep": "idd"}, ma.ColumnNotFoundError, "Did you mean 'id'"),
        ({"m": len}, {"colums": "id"}, TypeError, "no options"),
        ({"m": len}, {"to": "pandas", "fill": 0}, TypeError, "cannot be used with 'pandas'"),
        ({"m": len}, {"stack": "x", "mask": "x"}, TypeError, "no place for a mask"),
        ({"m": ma.Model(len, schema=["m"])}, {}, ma.SchemaError, "needs a dtype"),
        ({"m": ma.Model(len, schema=["n"])}, {}, ma.SchemaError, "Name its output 'm'"),
        ({"m": ma.Model(load=list)}, {}, TypeError, "must be callable"),
    ],
)
def test_bad_arguments_are_refused_as_the_pipeline_is_built(rows, models, options, error, message):
    with pytest.raises(error, match=message):
        rows.predict(models, **options)
