"""Time schema files against merlin-core, and writing against plain code."""

import argparse
import os
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow.parquet as pq

import merlin_arrow as ma
from benchmarks.merlin_table import numpy_dict
from benchmarks.timing import Job, against_the_best, header, interleaved, row, seconds


def schemas(python: str, folder: Path) -> None:
    header("Reading 2,000 columns from", "Ours, ms", "merlin-core, ms", "Merlin ÷ ours")
    command = [python, "-m", "benchmarks.merlin_schema", folder]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:

        def merlin(name: str) -> float:
            print(name, file=peer.stdin, flush=True)
            return float(peer.stdout.readline())

        peer.stdout.readline()
        ma.Schema.read(folder / "schema.json").write(folder / "ours.json")
        for label, name in [
            ("Merlin's JSON", "schema.json"),
            ("pbtxt", "schema.pbtxt"),
            ("our format, against its JSON", "ours.json"),
        ]:
            ours = partial(seconds, partial(ma.Schema.read, folder / name))
            took = interleaved({"ours": ours, "merlin": partial(merlin, name)})
            row(
                label,
                *(f"{x / 1000:.0f}" for x in took.values()),
                f"{took['merlin'] / took['ours']:.1f}",
            )


def shapes(seed: int, rows: int) -> dict[str, dict[str, object]]:
    """Other kinds of tables. The widest has a fiftieth of the rows."""
    rng = np.random.default_rng(seed)
    words = ma.column(np.char.add("item-", np.arange(50_000).astype(str)))
    return {
        "skewed ids": {f"c{i}": rng.zipf(1.1 + i / 20, rows) % 10**7 for i in range(10)},
        "strings": {f"c{i}": words.take(rng.integers(0, 5 * 10**i, rows)) for i in range(5)},
        "embeddings": {"id": np.arange(rows), "vector": rng.random((rows, 32), np.float32)},
        "1,000 columns": {f"c{i}": rng.random(rows // 50, np.float32) for i in range(1000)},
    }


def jobs(folder: Path, seed: int, rows: int) -> Iterator[Job]:
    def durably(write: Callable[[Path], object]) -> None:
        """As ours are, so that all wait for the disk."""
        write(folder / "other")
        with open(folder / "other") as file:
            os.fsync(file.fileno())

    table = ma.table(numpy_dict(1, rows, flat=20))
    arrow, frame = table.to_arrow(), table.to_polars()
    parquet = {
        "pyarrow": partial(pq.write_table, arrow),
        "polars": partial(frame.write_parquet, compression="snappy"),
    }
    for what, save, suffix, others in [
        ("parquet", ma.write_parquet, "parquet", parquet),
        ("IPC", ma.write_ipc, "arrow", {"polars": frame.write_ipc}),
    ]:
        plain = {name: partial(durably, write) for name, write in others.items()}
        yield f"write {what}, one file", partial(save, table, folder / f"a.{suffix}", True), plain
        yield f"write {what}, folder", partial(save, table, folder / suffix, True), plain
    for what, data in shapes(seed, rows).items():
        table = ma.table(data)
        write = partial(table.to_polars().write_parquet, compression="snappy")
        ours = partial(ma.write_parquet, table, folder / "a.parquet", True)
        yield f"write parquet, {what}", ours, {"polars": partial(durably, write)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="where to write")
    parser.add_argument("merlin", help="the Python of an environment that has merlin-core")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    args.data.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=args.data) as scratch:
        schemas(args.merlin, Path(scratch))
        against_the_best(partial(jobs, Path(scratch), args.seed), (4096, 1_000_000))
