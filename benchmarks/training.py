"""What starting, resuming, ranks and Keras cost."""

import argparse
import subprocess
import sys
import time
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from unittest import mock

import numpy as np
import pyarrow.parquet as pq

import merlin_arrow as ma
from benchmarks import workloads
from benchmarks.timing import data_options, header, interleaved, row
from merlin_arrow.io.decoder import Decoder


def shuffled(folder: Path) -> tuple[ma.Dataset, int]:
    window = pq.read_metadata(next(folder.glob("*.parquet"))).num_rows
    return ma.read_parquet(folder).shuffle(seed=0, window=window), window


def resuming(folders: dict[str, Path]) -> None:
    def first_batch(folder: Path, state: dict[str, object] | None) -> float:
        start = time.perf_counter()
        with shuffled(folder)[0].batch(4096).loader() as loader:
            if state:
                loader.load_state_dict(state)
            batches = iter(loader)
            next(batches)
            return time.perf_counter() - start

    header("To the first batch", "From the start, ms", "From 90%, ms", "Ratio")
    for name, folder in folders.items():
        loader = shuffled(folder)[0].batch(4096).loader()
        for _ in islice(loader, len(loader) * 9 // 10):
            pass
        states = {"start": None, "resume": loader.state_dict()}
        took = interleaved({key: partial(first_batch, folder, x) for key, x in states.items()})
        row(
            name,
            *(f"{x / 1000:.0f}" for x in took.values()),
            f"{took['resume'] / took['start']:.2f}",
        )


FIRST_BATCH = """
import sys, time, {framework}
start = time.perf_counter()
import merlin_arrow as ma
next(iter(ma.read_parquet(sys.argv[1]).shuffle().batch(256).loader("{framework}")))
print(time.perf_counter() - start)
"""


def starting(data: Path) -> None:
    path = data / "small.parquet"
    pq.write_table(workloads.sequences(np.random.default_rng(0), 0, 10_000), path)
    header("From importing", "To the first batch of a small file, ms")
    for framework in ("numpy", "torch", "tensorflow", "jax"):
        command = [sys.executable, "-c", FIRST_BATCH.format(framework=framework), path]
        runs = [subprocess.run(command, capture_output=True, check=True) for _ in range(4)]
        row(framework, f"{median(float(run.stdout) for run in runs[1:]) * 1000:.0f}")


def ranks(folder: Path) -> None:
    header("Ranks", "Rows decoded beyond the data, in windows a rank")
    dataset, window = shuffled(folder)
    dataset, read_groups = dataset.select("row_id"), Decoder.read_groups
    for world in (2, 3, 7, 32):
        with mock.patch.object(
            Decoder, "read_groups", autospec=True, side_effect=read_groups
        ) as spy:
            rows = sum(
                len(x) for rank in range(world) for x in dataset.shard(rank, world).batch(4096)
            )
        decoded = sum(group.rows for call in spy.call_args_list for group in call.args[1])
        assert rows == dataset.num_rows <= decoded
        row(world, f"{(decoded - rows) / window / world:.2f}")


def keras_steps(data: Path, steps: int = 1500, size: int = 1024) -> None:
    import keras
    import tensorflow as tf

    rng = np.random.default_rng(0)
    columns = {f"x{i}": rng.random(steps * size, np.float32) for i in range(10)}
    columns |= {f"id{i}": rng.integers(0, 1000, steps * size) for i in range(10)}
    path = ma.write_parquet(columns | {"y": columns["x0"]}, data / "keras", overwrite=True)
    loader = ma.read_parquet(path).shuffle().batch(size).loader("tensorflow", label="y")
    inputs = {name: keras.Input((), dtype=x.dtype.name, name=name) for name, x in columns.items()}
    parts = [
        keras.layers.Embedding(1000, 8)(x) if name.startswith("id") else x[:, None]
        for name, x in inputs.items()
    ]
    hidden = keras.layers.Dense(64, "relu")(keras.layers.Concatenate()(parts))
    model = keras.Model(inputs, keras.layers.Dense(1)(hidden))
    model.compile("sgd", "mse")

    def fit(dataset: tf.data.Dataset) -> float:
        start = time.perf_counter()
        model.fit(dataset, verbose=0, shuffle=False)
        return (time.perf_counter() - start) / steps * 1000

    feeds = tf.data.Dataset.from_tensors(loader.peek()).repeat(steps), loader.as_tf_dataset()
    rounds = [list(map(fit, feeds)) for _ in range(6)][1:]
    constant, ours = map(median, zip(*rounds, strict=True))
    header("Keras step on a constant batch, ms", "On `as_tf_dataset()`, ms", "Ratio")
    row(f"{constant:.2f}", f"{ours:.2f}", f"{ours / constant:.2f}")


if __name__ == "__main__":
    args = argparse.ArgumentParser(description=__doc__, parents=[data_options()]).parse_args()
    folders = workloads.ensure(args.data, args.scale, args.seed)
    starting(args.data)
    resuming(folders)
    ranks(folders["tabular"])
    keras_steps(args.data)
