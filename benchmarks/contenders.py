"""One shuffled epoch from parquet to tensors, by us and by each alternative.

Run as `python -m benchmarks.contenders NAME FRAMEWORK`, it times an epoch for each request on
standard input. Each contender has its own process, so that none warms or crowds another's
allocator, and so that it can have its own environment.
"""

import json
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

Batches = Iterable[dict[str, Any]]


def arrays(table: pa.Table, wrap: Callable[[np.ndarray], Any]) -> dict[str, Any]:
    batch = {}
    for name, chunks in zip(table.column_names, table.columns, strict=True):
        column = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
        if pa.types.is_fixed_size_list(column.type):
            batch[name] = wrap(column.flatten().to_numpy().reshape(len(column), -1))
        elif pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
            offsets = column.offsets.to_numpy()
            batch[f"{name}__values"] = wrap(column.flatten().to_numpy())
            batch[f"{name}__offsets"] = wrap(offsets - offsets[0])
        else:
            batch[name] = wrap(column.to_numpy())
    return batch


def converter(framework: str) -> Callable[[pa.Table], dict[str, Any]]:
    """The quickest public way from a slice to each framework that cannot end the process."""
    if framework == "torch":
        import torch

        return partial(arrays, wrap=torch.from_numpy)
    if framework == "tensorflow":
        import tensorflow as tf

        return partial(arrays, wrap=tf.convert_to_tensor)
    if framework == "jax":
        import jax

        return lambda table: jax.device_put(arrays(table, np.asarray))
    return partial(arrays, wrap=np.asarray)


def read_ahead(
    load: Callable[[str], pa.Table], files: list[str], size: int, framework: str
) -> Iterator[dict[str, Any]]:
    convert = converter(framework)
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(load, files[0])
        for following in [*files[1:], None]:
            table = pending.result()
            if following:
                pending = pool.submit(load, following)
            for start in range(0, len(table), size):
                yield convert(table.slice(start, size))


def pyarrow_loop(files: list[str], size: int, framework: str) -> Batches:
    """What a careful engineer writes: read ahead, take a permutation, slice."""

    def load(path: str) -> pa.Table:
        table = pq.ParquetFile(path).read()
        return table.take(np.random.default_rng().permutation(len(table)))

    return read_ahead(load, files, size, framework)


def polars_loop(files: list[str], size: int, framework: str) -> Batches:
    """The same loop on the polars reader and gather."""
    import polars as pl

    def load(path: str) -> pa.Table:
        frame = pl.read_parquet(path)
        return frame[np.random.default_rng().permutation(len(frame))].to_arrow()

    return read_ahead(load, files, size, framework)


def ours(files: list[str], size: int, framework: str) -> Batches:
    """At the window of the others, which mix one file's rows."""
    import merlin_arrow as ma

    window = pq.read_metadata(files[0]).num_rows
    return ma.read_parquet(files).shuffle(seed=0, window=window).batch(size).loader(framework)


def ours_default(files: list[str], size: int, framework: str) -> Batches:
    import merlin_arrow as ma

    return ma.read_parquet(files).shuffle(seed=0).batch(size).loader(framework)


@lru_cache(maxsize=1)
def _cached(files: tuple[str, ...]) -> Any:
    import merlin_arrow as ma

    return ma.read_parquet(files).cache()


def ours_cached(files: list[str], size: int, framework: str) -> Batches:
    """Epochs after the first, which is not timed and fills the cache."""
    window = pq.read_metadata(files[0]).num_rows
    return _cached(tuple(files)).shuffle(seed=0, window=window).batch(size).loader(framework)


def merlin(files: list[str], size: int, framework: str) -> Batches:
    from merlin.dataloader.torch import Loader
    from merlin.io import Dataset

    with Loader(Dataset(files, engine="parquet", cpu=True), size, shuffle=True) as loader:
        for features, _ in loader:
            yield features


def hf_streaming(files: list[str], size: int, framework: str) -> Batches:
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    import datasets

    rows, convert = pq.read_metadata(files[0]).num_rows, converter(framework)
    stream = datasets.IterableDataset.from_parquet(files).shuffle(seed=0, buffer_size=rows)
    for table in stream.with_format("arrow").iter(size):
        yield convert(table)


def ray_data(files: list[str], size: int, framework: str) -> Batches:
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    import ray

    ray.init(ignore_reinit_error=True, include_dashboard=False, logging_level="ERROR")
    rows, convert = pq.read_metadata(files[0]).num_rows, converter(framework)
    for table in ray.data.read_parquet(files).iter_batches(
        batch_size=size, batch_format="pyarrow", local_shuffle_buffer_size=rows
    ):
        yield convert(table)


CONTENDERS = {
    contender.__name__: contender
    for contender in (
        ours,
        ours_default,
        ours_cached,
        pyarrow_loop,
        polars_loop,
        merlin,
        hf_streaming,
        ray_data,
    )
}


def serve(name: str, framework: str) -> None:
    warnings.simplefilter("ignore")
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # some libraries print to standard output
    for line in sys.stdin:
        files, size = json.loads(line)
        rows = sum(pq.read_metadata(path).num_rows for path in files)
        start = time.perf_counter()
        batches = CONTENDERS[name](files, size, framework)
        total = sum(int(np.asarray(batch["row_id"]).sum()) for batch in batches)
        seconds = time.perf_counter() - start
        if total != rows * (rows - 1) // 2:
            raise SystemExit(f"{name} lost or repeated rows")
        print(seconds, file=replies, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
