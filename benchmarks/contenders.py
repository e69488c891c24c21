"""One epoch from parquet to tensors, by us and by each alternative.

Run as `python -m benchmarks.contenders NAME`, it times an epoch for each request on standard
input. Each contender has its own process, so that none warms or crowds another's allocator, and
so that it can have its own environment.
"""

import json
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

Batches = Iterable[dict[str, Any]]
Wrap = Callable[[np.ndarray], Any]


class Job(NamedTuple):
    files: list[str]
    size: int
    framework: str = "torch"
    shuffle: bool = True
    fill: bool = False
    """Nulls become 0."""
    pad: int = 0
    """Ragged columns are padded or cut to this length."""
    stack: bool = False
    """Scalar features of one dtype become a matrix. Only we do this."""
    lookup: str = ""
    """A column of ids below 2**20, which gets an embedding of 64 floats."""
    workers: int | None = None
    """Batches come through a torch DataLoader with this many."""
    tf_data: bool = False
    """Batches come through a tf.data.Dataset."""


@cache
def embedding_table() -> np.ndarray:
    return np.random.default_rng(0).random((1 << 20, 64), np.float32)


def arrays(table: pa.Table, wrap: Wrap, lookup: str) -> dict[str, Any]:
    batch = {}
    for name, chunks in zip(table.column_names, table.columns, strict=True):
        column = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
        level = ""
        while isinstance(column, pa.ListArray | pa.LargeListArray):
            offsets = column.offsets.to_numpy()
            batch[f"{name}__offsets{level}"] = wrap(offsets - offsets[0])
            column, level = column.flatten(), "_1"
        if isinstance(column, pa.FixedSizeListArray):
            values = column.flatten().to_numpy().reshape(len(column), -1)
        else:
            values = column.to_numpy(zero_copy_only=False)
        batch[f"{name}__values" if level else name] = (
            values if values.dtype == object else wrap(values)
        )
        if name == lookup:
            batch["embedding"] = wrap(embedding_table().take(values, axis=0))
    return batch


def converter(job: Job) -> Callable[[pa.Table], dict[str, Any]]:
    """The quickest public way from a slice to each framework that cannot end the process."""
    convert = partial(arrays, wrap=np.asarray, lookup=job.lookup)
    if job.framework == "torch":
        import torch

        return partial(convert, wrap=torch.from_numpy)
    if job.framework == "tensorflow":
        import tensorflow as tf

        return partial(convert, wrap=tf.convert_to_tensor)
    if job.framework == "jax":
        import jax

        return lambda table: jax.device_put(convert(table))
    return convert


def padded(column: pa.ChunkedArray, size: int) -> pa.Array:
    lists = column.combine_chunks()
    offsets, values = lists.offsets.to_numpy(), lists.values.to_numpy()
    positions = offsets[:-1, None] + np.arange(size)
    dense = values.take(positions, mode="clip") * (positions < offsets[1:, None])
    return pa.FixedSizeListArray.from_arrays(dense.ravel(), size)


def read_ahead(load: Callable[[str], pa.Table], job: Job) -> Iterator[dict[str, Any]]:
    convert = converter(job)
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(load, job.files[0])
        for following in [*job.files[1:], None]:
            table = pending.result()
            if following:
                pending = pool.submit(load, following)
            for start in range(0, len(table), job.size):
                yield convert(table.slice(start, job.size))


def pyarrow_loop(job: Job) -> Batches:
    """What a careful engineer writes: read ahead, take a permutation, slice."""

    def load(path: str) -> pa.Table:
        table = pq.ParquetFile(path).read()
        if job.shuffle:
            table = table.take(np.random.default_rng().permutation(len(table)))
        if job.fill or job.pad:
            columns = [x.fill_null(0) if x.null_count else x for x in table.columns]
            columns = [padded(x, job.pad) if job.pad and x.type.num_fields else x for x in columns]
            table = pa.table(columns, table.column_names)
        return table

    return read_ahead(load, job)


def polars_loop(job: Job) -> Batches:
    """The same loop on the polars reader and gather."""
    import polars as pl

    def load(path: str) -> pa.Table:
        frame = pl.read_parquet(path)
        if job.shuffle:
            frame = frame[np.random.default_rng().permutation(len(frame))]
        table = (frame.fill_null(0) if job.fill else frame).to_arrow()
        if job.pad:
            columns = [padded(x, job.pad) if x.type.num_fields else x for x in table.columns]
            table = pa.table(columns, table.column_names)
        return table

    return read_ahead(load, job)


def decoding(job: Job) -> Batches:
    """The floor: polars alone, on a file for each core, with no shuffle and no batches."""
    import polars as pl

    def load(path: str) -> dict[str, Any]:
        return {"row_id": pl.read_parquet(path)["row_id"].to_numpy()}

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        yield from pool.map(load, job.files)


def _loader(dataset: Any, job: Job, window: int | None) -> Batches:
    import merlin_arrow as ma

    dataset = dataset.shuffle(seed=0, window=window) if job.shuffle else dataset
    if job.pad:
        dataset = dataset.pad(job.pad, truncate="keep_first")
    if job.lookup:
        dataset = dataset.map(ma.ops.Embedding(job.lookup, embedding_table()))
    stack: dict[str, list[str]] = {}
    for column in dataset.schema if job.stack else ():
        if not column.is_list and column.name not in ("row_id", "label"):
            stack.setdefault(column.dtype.name, []).append(column.name)
    return dataset.batch(job.size).loader(job.framework, fill=0 if job.fill else None, stack=stack)


def ours(job: Job) -> Batches:
    """At the window of the others, which mix one file's rows."""
    import merlin_arrow as ma

    return _loader(ma.read_parquet(job.files), job, pq.read_metadata(job.files[0]).num_rows)


def ours_default(job: Job) -> Batches:
    import merlin_arrow as ma

    return _loader(ma.read_parquet(job.files), job, None)


@lru_cache(maxsize=1)
def _cached(files: tuple[str, ...]) -> Any:
    import merlin_arrow as ma

    return ma.read_parquet(files).cache()


def ours_cached(job: Job) -> Batches:
    """Epochs after the first, which is not timed and fills the cache."""
    return _loader(_cached(tuple(job.files)), job, pq.read_metadata(job.files[0]).num_rows)


def merlin(job: Job) -> Batches:
    from merlin.dataloader.torch import Loader
    from merlin.io import Dataset

    with Loader(Dataset(job.files, engine="parquet", cpu=True), job.size, shuffle=True) as loader:
        for features, _ in loader:
            yield features


def hf_streaming(job: Job) -> Batches:
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    import datasets

    rows = pq.read_metadata(job.files[0]).num_rows
    stream = datasets.IterableDataset.from_parquet(job.files).shuffle(seed=0, buffer_size=rows)
    return map(converter(job), stream.with_format("arrow").iter(job.size))


def ray_data(job: Job) -> Batches:
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    import ray

    ray.init(ignore_reinit_error=True, include_dashboard=False, logging_level="ERROR")
    rows = pq.read_metadata(job.files[0]).num_rows
    tables = ray.data.read_parquet(job.files).iter_batches(
        batch_size=job.size, batch_format="pyarrow", local_shuffle_buffer_size=rows
    )
    return map(converter(job), tables)


CONTENDERS = {
    contender.__name__: contender
    for contender in (
        ours,
        ours_default,
        ours_cached,
        pyarrow_loop,
        polars_loop,
        decoding,
        merlin,
        hf_streaming,
        ray_data,
    )
}


def through_data_loader(make: Callable[[Job], Any], job: Job) -> Batches:
    from torch.utils import data

    class FilesByWorker(data.IterableDataset):
        def __iter__(self) -> Iterator[dict[str, Any]]:
            worker = data.get_worker_info()
            files = job.files[worker.id :: worker.num_workers] if worker else job.files
            return iter(make(job._replace(files=files)))

    is_ours = make.__name__.startswith("ours")
    dataset = make(job).as_torch_dataset() if is_ours else FilesByWorker()
    return data.DataLoader(dataset, batch_size=None, num_workers=job.workers)


def through_tf_data(make: Callable[[Job], Any], job: Job) -> Batches:
    import tensorflow as tf

    if make.__name__.startswith("ours"):
        return make(job._replace(framework="tensorflow")).as_tf_dataset()
    blank = arrays(pq.read_schema(job.files[0]).empty_table(), np.asarray, "")
    specs = {key: tf.TensorSpec([None], x.dtype) for key, x in blank.items()}
    batches = partial(make, job._replace(framework="numpy"))
    return tf.data.Dataset.from_generator(batches, output_signature=specs).prefetch(8)


def timed(name: str, job: Job, rows: int) -> float:
    start, make = time.perf_counter(), CONTENDERS[name]
    if job.workers is not None:
        batches = through_data_loader(make, job)
    else:
        batches = through_tf_data(make, job) if job.tf_data else make(job)
    total = sum(int(np.asarray(batch["row_id"]).sum()) for batch in batches)
    seconds = time.perf_counter() - start
    if total != rows * (rows - 1) // 2:
        raise SystemExit(f"{name} lost or repeated rows")
    return seconds


def serve(name: str) -> None:
    warnings.simplefilter("ignore")
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # some libraries print to standard output
    for line in sys.stdin:
        job, rows = json.loads(line)
        print(timed(name, Job(*job), rows), file=replies, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
