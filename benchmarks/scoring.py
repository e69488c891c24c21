"""Time scoring from parquet to parquet, against hand-written loops or against plain Ray Data.

For --ray, run it through benchmarks.isolated.
"""

import argparse
import shutil
import tempfile
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import merlin_arrow as ma
from benchmarks import workloads
from benchmarks.timing import header, row

KEY = "row_id"
DENSE, SPARSE = [f"I{i}" for i in range(13)], [f"C{i}" for i in range(26)]
BUCKETS = 1 << 16


class Job(NamedTuple):
    """Every contender runs `load()` on the same tensors, and keeps the key beside its scores."""

    workload: str
    load: Callable[[], Callable[[dict[str, torch.Tensor]], torch.Tensor]]
    columns: list[str]
    stack: dict[str, list[str]]


def network(inputs: int, hidden: int) -> torch.nn.Module:
    layers = torch.nn.Linear(inputs, hidden), torch.nn.ReLU(), torch.nn.Linear(hidden, 1)
    return torch.nn.Sequential(*layers, torch.nn.Flatten(0))


def click_model(hidden: int) -> Callable[..., torch.Tensor]:
    torch.manual_seed(0)
    top, weights = network(len(DENSE), hidden), torch.randn(BUCKETS)
    return lambda x: top(x["dense"]) + weights.take(x["sparse"] & (BUCKETS - 1)).sum(1)


def history_model() -> Callable[..., torch.Tensor]:
    torch.manual_seed(0)
    bag, top = torch.nn.EmbeddingBag(BUCKETS, 16, include_last_offset=True), network(16, 16)
    return lambda x: top(bag(x["item_id__values"] & (BUCKETS - 1), x["item_id__offsets"]))


def embedding_model() -> Callable[..., torch.Tensor]:
    torch.manual_seed(0)
    top = network(256, 16)
    return lambda x: top(x["embedding"])


CLICKS = DENSE + SPARSE, {"dense": DENSE, "sparse": SPARSE}
JOBS = {
    "tabular": Job("tabular", partial(click_model, 16), *CLICKS),
    "tabular, wide model": Job("tabular", partial(click_model, 512), *CLICKS),
    "sequences": Job("sequences", history_model, ["item_id"], {}),
    "embeddings": Job("embeddings", embedding_model, ["embedding"], {}),
}


def ours(job: Job, source: Path, out: Path, size: int, **options: Any) -> None:
    schema = [ma.ColumnSchema("score", dtype="float32")]
    model = ma.Model(load=job.load, columns=job.columns, stack=job.stack, schema=schema)
    scores = ma.read_parquet(source).batch(size).predict({"score": model}, "torch", keep=KEY)
    ma.write_parquet(scores, out, **options)


def scored(job: Job, model: Callable[..., torch.Tensor], table: pa.Table, size: int) -> pa.Table:
    """By hand: the table becomes arrays once, and the model gets slices of them."""
    arrays, offsets = {}, {}
    for name, members in job.stack.items():
        arrays[name] = np.stack([table[member].to_numpy() for member in members], 1)
    for name in () if job.stack else job.columns:
        column = (
            table[name].chunk(0) if table[name].num_chunks == 1 else table[name].combine_chunks()
        )
        arrays[name] = column.flatten().to_numpy()
        if isinstance(column, pa.FixedSizeListArray):
            arrays[name] = arrays[name].reshape(len(table), -1)
        else:
            offsets[name] = column.offsets.to_numpy().astype(np.int64) - column.offsets[0].as_py()

    def batch(start: int) -> Iterator[tuple[str, np.ndarray]]:
        for name, array in arrays.items():
            if name in offsets:
                ends = offsets[name][start : start + size + 1]
                yield f"{name}__values", array[ends[0] : ends[-1]]
                yield f"{name}__offsets", ends - ends[0]
            else:
                yield name, array[start : start + size]

    with torch.no_grad():
        starts = range(0, len(table), size)
        scores = [model({k: torch.from_numpy(x) for k, x in batch(start)}) for start in starts]
    return pa.table({KEY: table[KEY], "score": torch.cat(scores).numpy()})


def loop(read: Callable[..., pa.Table], job: Job, source: Path, out: Path, size: int) -> None:
    out.mkdir()
    model = job.load()
    for path in sorted(source.glob("*.parquet")):
        table = read(path, columns=[KEY, *job.columns])
        pq.write_table(scored(job, model, table, size), out / path.name, use_dictionary=False)


def polars_table(path: Path, columns: list[str]) -> pa.Table:
    return pl.read_parquet(path, columns=columns).to_arrow()


class ByHand:
    def __init__(self, job: Job, size: int) -> None:
        self.job, self.model, self.size = job, job.load(), size

    def __call__(self, table: pa.Table) -> pa.Table:
        return scored(self.job, self.model, table, self.size)


def ray_data(is_by_block: bool, job: Job, source: Path, out: Path, size: int) -> None:
    import ray.data

    cores = int(ray.cluster_resources()["CPU"])
    ray.data.read_parquet(str(source)).select_columns([KEY, *job.columns]).map_batches(
        ByHand,
        fn_constructor_args=(job, size),
        batch_size=None if is_by_block else size,
        batch_format="pyarrow",
        num_cpus=0,  # with a CPU each, the actors would leave none for reading, and Ray would hang
        compute=ray.data.ActorPoolStrategy(size=cores),
    ).write_parquet(str(out))


def contenders(on_ray: bool) -> dict[str, Callable[..., None]]:
    if not on_ray:
        loops = {"pyarrow loop": pq.read_table, "polars loop": polars_table}
        return {"ours": ours} | {name: partial(loop, read) for name, read in loops.items()}
    import ray.data

    if not Path("~/ray_bootstrap_config.yaml").expanduser().exists():
        raise SystemExit("Run this through benchmarks.isolated")
    ray.init(include_dashboard=False, logging_level="ERROR", log_to_driver=False)
    ray.data.DataContext.get_current().enable_progress_bars = False
    return {
        "ours": partial(ours, on=ma.Ray()),
        "Ray Data by batch": partial(ray_data, False),
        "Ray Data by block": partial(ray_data, True),
    }


def time_cell(
    ways: dict[str, Callable[..., None]], job: Job, files: list[Path], size: int, rounds: int
) -> dict[str, float]:
    """Median seconds, in rotating order. Every output is checked against the first."""
    turns, seconds, expected = deque(ways), {name: [] for name in ways}, None
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder, "rows"), Path(folder, "scores")
        source.mkdir()
        for number, file in enumerate(files):
            (source / f"{number:04}.parquet").symlink_to(file)
        for _ in range(rounds):
            for name in turns:
                start = time.perf_counter()
                ways[name](job, source, out, size)
                seconds[name].append(time.perf_counter() - start)
                found = pq.read_table(list(map(str, out.glob("*.parquet")))).sort_by(KEY)
                expected = expected or found
                np.testing.assert_array_equal(found[KEY], expected[KEY])
                np.testing.assert_allclose(found["score"], expected["score"], atol=1e-4)
                shutil.rmtree(out)
            turns.rotate()
    return {name: median(times) for name, times in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="where the workloads are kept")
    parser.add_argument("--ray", action="store_true")
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--copies", type=int, default=1, help="how often each file is read")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--batches", type=int, nargs="+", default=[4096])
    parser.add_argument("--jobs", nargs="+", default=list(JOBS), choices=list(JOBS))
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    folders, ways = workloads.ensure(args.data.resolve(), args.scale), contenders(args.ray)
    header("Job", "Batch", *(f"{name}, s" for name in ways), "Best other ÷ ours")
    for name in args.jobs:
        files = sorted(folders[JOBS[name].workload].glob("*.parquet")) * args.copies
        for size in args.batches:
            took = time_cell(ways, JOBS[name], files, size, args.repeats)
            ratio = min(x for way, x in took.items() if way != "ours") / took["ours"]
            row(name, size, *(f"{x:.2f}" for x in [*took.values(), ratio]))


if __name__ == "__main__":
    main()
