"""Tests on a real local Ray. To run them alone:

python -m benchmarks.isolated python -m pytest tests/ray_cases.py
"""

import glob
import os
import re
import signal
import time
from functools import partial
from ipaddress import ip_address
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import merlin_arrow as ma
from benchmarks import isolated
from merlin_arrow.pipeline import parts
from merlin_arrow.pipeline.dataset import finite_plan
from tests.support import ROOT, write

ROWS = 6000
SCORE = [ma.ColumnSchema("score", dtype="float32", dims=(None, 1))]


@pytest.fixture(scope="module", autouse=True)
def ray():
    if not Path("~/ray_bootstrap_config.yaml").expanduser().exists():
        pytest.fail("Run these through benchmarks.isolated")
    import ray.data

    with pytest.raises(RuntimeError, match=r"ray\.init"):
        ma.dataset({"id": [1]}).to_ray()
    ray.init(num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=300 << 20)
    yield ray
    ray.shutdown()


@pytest.fixture
def clicks(tmp_path, monkeypatch):
    """In uneven files, at a path that is relative to a folder which the workers are not in."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    table = pa.table(
        {
            "id": np.arange(ROWS),
            "user": rng.integers(0, 300, ROWS),
            "a": rng.random(ROWS, np.float32),
            "b": rng.random(ROWS, np.float32),
            "seen": [list(range(i % 5)) for i in range(ROWS)],
            "click": rng.integers(0, 2, ROWS),
        }
    )
    for number, (low, high) in enumerate([(0, 4100), (4100, 4111), (4111, ROWS)]):
        write(tmp_path / f"in/{number}.parquet", table[low:high], row_group_size=700)
    return ma.read_parquet("in", schema=[ma.ColumnSchema("user", tags=["user_id"])])


def stored(folder):
    return pa.concat_tables(map(pq.read_table, sorted(Path(folder).glob("*.parquet"))))


def marks(batch):
    """Differs if a row is ever in another batch."""
    return batch["id"] * 0 + batch["id"].sum()


def load_network(log, fatal_row):
    import torch

    (log / f"load {os.getpid()} {time.monotonic_ns()}").touch()
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(2, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))

    def score(batch):
        if fatal_row in batch["id"].tolist() and not (log / "killed").exists():
            # Once this attempt has left a file behind, which must not reach the data set.
            mine = f"{log.parent}/.out.*.partial/*/_*.partial"
            deadline = time.monotonic() + 60
            while not left_behind(mine, fatal_row) and time.monotonic() < deadline:
                time.sleep(0.01)
            (log / "killed").write_text(f"{os.getpid()} {left_behind(mine, fatal_row)}")
            os.kill(os.getpid(), signal.SIGKILL)
        return layers(batch["x"])

    return score


def left_behind(pattern, row):
    for path in glob.glob(pattern):
        try:
            if row - 400 in pq.read_table(path)["id"].to_pylist():
                return True
        except (pa.ArrowException, OSError):  # still being written
            pass
    return False


def test_with_a_worker_killed_in_mid_run_the_output_is_that_of_one_process(clicks, tmp_path):
    def scores(log, fatal_row):
        log.mkdir()
        network = ma.Model(
            load=partial(load_network, log, fatal_row),
            to="torch",
            columns=["id", "a", "b"],
            stack={"x": ["a", "b"]},
            schema=SCORE,
        )
        # A map after batch has the rows go one batch at a time, so files appear as a part runs.
        return (
            clicks.batch(64).map(ma.table).predict({"score": network, "mark": marks, "t": lookup})
        )

    def lookup(batch):  # large enough that a restarted worker must get it from the object store
        return weights[batch["user"]]

    log, weights = tmp_path / "log", np.random.default_rng(0).random(1 << 18)
    ma.write_parquet({"old": [1]}, "out")
    cluster = ma.Ray(2, rows_per_task=1400)
    doomed = scores(log, 2900)
    cuts = parts.split(finite_plan(doomed), 2, 1400)
    assert any(low <= 2500 and high > 2900 for cut in cuts[1:-1] for low, high in cut.ranges)
    ma.write_parquet(doomed, "out", overwrite=True, row_group_rows=100, on=cluster)
    ma.write_parquet(scores(tmp_path / "local log", None), "alone")

    victim, had_written = (log / "killed").read_text().split()
    assert had_written == "True"
    assert stored("out")["id"].to_pylist() == list(range(ROWS))
    assert stored("out").equals(stored("alone"), check_metadata=True)
    assert ma.read_parquet("out").schema == ma.read_parquet("alone").schema
    loads = [path.name.split()[1] for path in log.glob("load *")]
    assert 2 <= len(loads) == len(set(loads)) <= 3
    assert victim in loads
    assert str(os.getpid()) not in loads
    assert not list(tmp_path.glob(".*"))


def refuse(batch):
    return batch["id"][1:] if batch["id"][0] >= 3000 else batch["id"]


def test_a_run_that_fails_leaves_the_earlier_data(clicks, tmp_path, ray, monkeypatch):
    monkeypatch.setattr(ray.data.DataContext.get_current(), "max_errored_blocks", -1)
    ma.write_parquet({"old": [1]}, "out")
    scores = clicks.batch(100).predict({"m": refuse})
    with pytest.raises(ma.SchemaError, match="'m' was given 100 rows and returned 99"):
        ma.write_parquet(scores, "out", overwrite=True, on=ma.Ray())
    assert stored("out").to_pylist() == [{"old": 1}]
    assert not list(tmp_path.glob(".*"))
    with pytest.raises(FileExistsError):
        ma.write_parquet(clicks, "out", on=ma.Ray())


def jitter(table, rng):
    return table.with_columns(noise=rng.random(len(table)))


def late(table):
    return table["id"].values > 4500


@pytest.mark.parametrize(
    "pipeline",
    [
        lambda x: x.shuffle(1, window=1500).shard(1, 2).map(jitter).batch(50).predict({"m": marks}),
        lambda x: x.filter(late),
        lambda x: x.filter(pc.field("user") < 50).select("id", "seen"),
        lambda x: x.limit(0),
        lambda x: ma.dataset(x.collect()).repeat(2),
        lambda x: ma.dataset(lambda: ({"id": [i, i]} for i in range(5))),
    ],
    ids=["shuffled", "function", "expression", "no rows", "memory", "generator"],
)
def test_a_pipeline_writes_the_same_rows_on_ray(clicks, pipeline):
    data = pipeline(clicks)
    ma.write_parquet(data, "out", on=ma.Ray(1))
    assert stored("out").to_pylist() == data.collect().to_pylist()
    assert ma.read_parquet("out").schema == data.schema


def test_evaluators_merge_across_workers(clicks):
    from sklearn.metrics import ndcg_score, roc_auc_score

    models = {
        "sum": lambda x: x["a"] + x["b"],
        "knowing": lambda x: (x["a"] + x["click"] / 4)[:, None],
    }
    scores = clicks.batch(128).predict(models)
    found = ma.Ray(2).evaluate(scores, "click", list(models), ["auc", "ndcg@3"], groups="user")
    rows = {
        name: np.array(column) for name, column in stored("in").drop("seen").to_pydict().items()
    }
    rows |= {name: rows[name].astype(np.float32) for name in "ab"}
    users = [rows["user"] == user for user in np.unique(rows["user"])]
    for name, model in models.items():
        click, score = rows["click"], model(rows).ravel()
        ndcg = np.mean([ndcg_score([click[mine]], [score[mine]], k=3) for mine in users])
        expected = {"auc": roc_auc_score(click, score), "ndcg@3": ndcg}
        assert found[name] == pytest.approx(expected, abs=1e-9)


def every_kind():
    columns = {
        "id": pa.array([2**53 + 1, None, 7] * 20),
        "seen": [[1, 2], [], None] * 20,
        "deep": [[[1.0], [2.0, 3.0]], [], [[4.0]]] * 20,
        "pairs": pa.array([[1, 2]] * 60, pa.large_list(pa.int8())),
        "image": np.arange(360, dtype=np.float16).reshape(60, 2, 3),
        "name": ["a", None, "é"] * 20,
        "item": {"price": np.arange(60.0), "new": [True, False, None] * 20},
        "when": pa.array(range(60), pa.timestamp("s", "UTC")),
    }
    declared = [
        ma.ColumnSchema("id", tags=["user_id"], properties={"domain": {"min": 0, "max": 2**60}}),
        ma.ColumnSchema("seen", dims=(None, (0, 5)), tags=["item_id"]),
    ]
    return ma.table(columns, declared)


@pytest.mark.parametrize("rows", [60, 0])
def test_rows_and_schema_come_back_from_ray(rows):
    table = every_kind()[:rows]
    there = ma.dataset(table).to_ray(rows_per_task=13)
    assert there.count() == rows
    for data in (there, there.materialize(), there.iterator()) if rows else [there]:
        back = ma.dataset(data)
        assert back.schema == table.schema
        assert back.collect().to_pylist() == table.to_pylist()
    assert there.limit(20).take_all()[-1]["id"] is None if rows else there.schema().names


def slow_at_first(batch):
    time.sleep(0.5 if batch["id"][0] == 0 else 0)
    ids = batch["id"]
    lists = np.empty(len(ids), object)
    lists[:] = [np.arange(i % 3 + 1) for i in ids]
    return {"id": ids, "square": np.tile(ids[:, None, None], (1, 2, 2)), "list": lists}


def test_rays_own_tensors_keep_their_shapes_and_rows_their_order(ray):
    theirs = ray.data.range(40, override_num_blocks=4).map_batches(slow_at_first, batch_size=None)
    data = ma.dataset(theirs)
    assert [column.shape.as_tuple for column in data.schema] == [
        (None,),
        (None, 2, 2),
        (None, None),
    ]
    found = data.collect()
    assert found["square"].values.tolist() == [[[i, i], [i, i]] for i in range(40)]
    assert found["list"].to_pylist() == [list(range(i % 3 + 1)) for i in range(40)]
    assert not theirs.context.execution_options.preserve_order


def test_a_materialized_dataset_has_a_length_and_ranks_take_equal_steps(ray):
    import pandas as pd

    frames = [
        pd.DataFrame({"id": x, "name": list(map(str, x))}) for x in (range(70), range(70, 103))
    ]
    data = ma.dataset(ray.data.from_pandas(frames)).shuffle()
    loaders = [data.shard(rank, 4).batch(8).loader() for rank in range(4)]
    assert [len(list(x)) for x in loaders] == list(map(len, loaders)) == [4] * 4
    rows = [row for x in loaders for b in x for row in zip(b["id"], b["name"], strict=True)]
    assert sorted(rows) == [(i, str(i)) for i in range(103)]


@pytest.mark.parametrize("is_lazy", [True, False])
def test_a_ray_dataset_is_scored_where_it_is(ray, tmp_path, is_lazy):
    theirs = ray.data.range(40, override_num_blocks=4).map_batches(slow_at_first, batch_size=None)
    # Ray stores blocks as they are finished, unless it is told to keep their order.
    theirs.context.execution_options.preserve_order = not is_lazy
    data = ma.dataset(theirs if is_lazy else theirs.materialize())
    models = {"sum": lambda x: x["square"].sum((1, 2)), "pid": lambda x: x["id"] * 0 + os.getpid()}
    ma.write_parquet(data.batch(4).predict(models, keep="id"), tmp_path / "out", on=ma.Ray())
    found = stored(tmp_path / "out").to_pydict()
    assert (found["id"], found["sum"]) == (list(range(40)), list(range(0, 160, 4)))
    assert os.getpid() not in found["pid"]


@pytest.mark.timeout(120)
def test_models_leave_room_for_rays_own_steps_before_and_after(ray, tmp_path):
    def slow(batch):
        time.sleep(0.05)
        return batch["id"] * 2

    def apart(data):  # a step that Ray cannot fuse with its neighbours
        return data.map_batches(lambda batch: batch, batch_size=None, memory=1 << 20)

    ours = ma.dataset({"id": range(3000)}), ma.dataset(apart(ray.data.range(3000).repartition(30)))
    for number, data in enumerate(ours):
        scores = data.batch(100).predict({"twice": slow}).to_ray(2, rows_per_task=100)
        apart(scores).write_parquet(str(tmp_path / str(number)))
        assert sorted(stored(tmp_path / str(number))["twice"].to_pylist()) == list(
            range(0, 6000, 2)
        )


def test_what_a_ray_dataset_cannot_give_is_refused(ray):
    with pytest.raises(ValueError, match="materialize"):
        ma.dataset(ray.data.range(9)).limit(3).to_ray()
    with pytest.raises(ma.ConversionError, match="'thing' holds pickled"):
        ma.dataset(ray.data.from_items([{"thing": Path()}]))


def test_the_samples_of_the_guide_run(tmp_path, monkeypatch, ray):
    import torch
    from sklearn.metrics import roc_auc_score

    if not isolated.has_namespaces():
        pytest.skip("torch's store would listen on every interface, without a network namespace")
    monkeypatch.chdir(tmp_path)
    samples = re.findall(r"```py\n(.*?)```", (ROOT / "docs/ray.md").read_text("utf-8"), re.DOTALL)
    names = {"__name__": "guide"}
    exec(compile("\n".join(samples), "ray.md", "exec"), names)

    metrics, held_out = names["result"].metrics, names["rows"].collect()
    with names["result"].checkpoint.as_directory() as folder:
        saved = torch.load(Path(folder, "state.pt"))
    weights, bias = (saved["model"][key].numpy() for key in ("weight", "bias"))
    logits = np.stack([held_out["a"], held_out["b"]], 1) @ weights[0] + bias
    assert metrics["auc"] == pytest.approx(roc_auc_score(held_out["click"], logits), abs=1e-6)
    assert metrics["auc"] > 0.95
    assert saved["loader"]["epoch"] == 3

    run = Path(names["result"].path)
    resumed = names["TorchTrainer"](
        names["train"],
        train_loop_config={"data": str(tmp_path / "clicks"), "epochs": 4},
        scaling_config=ray.train.ScalingConfig(num_workers=1),
        run_config=ray.train.RunConfig(storage_path=str(run.parent), name=run.name),
    ).fit()
    states = [torch.load(Path(x.path, "state.pt")) for x, _ in resumed.best_checkpoints]
    assert sorted(state["loader"]["epoch"] for state in states) == [1, 2, 3, 4]


def test_ray_listens_on_loopback_alone():
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    pids = {process.pid for process in processes}
    bound = [ip_address(x.laddr.ip) for x in psutil.net_connections() if x.pid in pids and x.laddr]
    assert bound
    assert all((getattr(x, "ipv4_mapped", None) or x).is_loopback for x in bound)
