"""Data and options that are unlike the three workloads."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.workloads import embeddings, sequences, skewed_ids, tabular

Make = Callable[[np.random.Generator, int, int], pa.Table]


def table_of(columns: Callable[[np.random.Generator, int], Mapping[str, Any]]) -> Make:
    def make(rng: np.random.Generator, first: int, rows: int) -> pa.Table:
        return pa.table({"row_id": np.arange(first, first + rows), **columns(rng, rows)})

    return make


def lists(lengths: np.ndarray, values: Callable[[int], Any]) -> pa.Array:
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, values(int(offsets[-1])))


def numbers(count: int, nulls: float = 0) -> Make:
    def column(rng: np.random.Generator, i: int, rows: int) -> pa.Array:
        values = rng.random(rows, np.float32) if i % 2 else skewed_ids(rng, 10 ** (2 + i % 5), rows)
        return pa.array(values, mask=rng.random(rows) < nulls)

    return table_of(lambda rng, rows: {f"x{i}": column(rng, i, rows) for i in range(count)})


@table_of
def strings(rng: np.random.Generator, rows: int) -> dict[str, Any]:
    def text(cardinality: int) -> pa.Array:
        return pa.array(skewed_ids(rng, cardinality, rows) * 7919).cast(pa.string())

    return {"country": text(200), "item": text(10**6), "user": text(10**12), "x": rng.random(rows)}


@table_of
def nested(rng: np.random.Generator, rows: int) -> dict[str, Any]:
    def sessions(count: int) -> pa.Array:
        return lists(rng.geometric(1 / 6, count), lambda n: skewed_ids(rng, 10**5, n))

    return {"sessions": lists(rng.geometric(1 / 4, rows), sessions)}


@table_of
def long_lists(rng: np.random.Generator, rows: int) -> dict[str, Any]:
    lengths = rng.integers(1000, 20_000, rows)
    return {"tokens": lists(lengths, lambda n: skewed_ids(rng, 50_000, n).astype(np.int32))}


@table_of
def empty_lists(rng: np.random.Generator, rows: int) -> dict[str, Any]:
    def column() -> pa.Array:
        return lists(3 * (rng.random(rows) < 0.03), lambda n: skewed_ids(rng, 10**5, n))

    return {f"rare{i}": column() for i in range(6)}


def by_pyarrow(**options: Any) -> Callable[[pa.Table, Path], None]:
    return lambda table, path: pq.write_table(table, path, **options)


def by_polars(table: pa.Table, path: Path) -> None:
    import polars as pl

    pl.from_arrow(table).write_parquet(path)


def by_duckdb(table: pa.Table, path: Path) -> None:
    import duckdb

    duckdb.from_arrow(table).write_parquet(str(path))


class Case(NamedTuple):
    make: Make
    files: int
    rows: int
    """In each file."""
    write: Callable[[pa.Table, Path], None] = by_pyarrow()
    options: Mapping[str, Any] = {}
    """Of a `Job`."""


CASES = {
    "1,000 columns": Case(numbers(1000), 6, 12_000),
    "5,000 tiny files": Case(numbers(10), 5000, 100),
    "one file of 1,000 rows": Case(numbers(10), 1, 1000),
    "one file of 100,000 rows": Case(sequences, 1, 100_000),
    "row groups of 1,000": Case(numbers(20), 6, 200_000, by_pyarrow(row_group_size=1000)),
    "row groups of 20 million": Case(numbers(2), 2, 20_000_000, by_pyarrow(row_group_size=10**8)),
    "zstd": Case(tabular, 6, 170_000, by_pyarrow(compression="zstd")),
    "gzip": Case(tabular, 6, 110_000, by_pyarrow(compression="gzip", compression_level=1)),
    "uncompressed": Case(sequences, 6, 130_000, by_pyarrow(compression="none")),
    "by polars": Case(tabular, 5, 400_000, by_polars),
    "by DuckDB": Case(sequences, 5, 300_000, by_duckdb),
    "version 1 pages": Case(
        embeddings, 10, 20_000, by_pyarrow(version="1.0", data_page_version="1.0")
    ),
    "nullable columns": Case(numbers(24, 0.1), 6, 300_000, options={"fill": True}),
    "strings": Case(strings, 6, 300_000),
    "nested lists": Case(nested, 6, 150_000),
    "very long lists": Case(long_lists, 6, 1000, options={"size": 32}),
    "mostly empty lists": Case(empty_lists, 6, 600_000),
    "batch 32": Case(sequences, 6, 60_000, options={"size": 32}),
    "batch 65,536": Case(tabular, 7, 300_000, options={"size": 65_536}),
    "no shuffle": Case(tabular, 7, 300_000, options={"shuffle": False}),
    "no shuffle, lists in small groups": Case(
        sequences, 6, 200_000, by_pyarrow(row_group_size=20_000), {"shuffle": False}
    ),
    "padding": Case(sequences, 6, 130_000, options={"pad": 50}),
    "embedding lookup": Case(numbers(6), 6, 400_000, options={"lookup": "x4"}),
    "DataLoader": Case(sequences, 6, 130_000, options={"workers": 0}),
    "DataLoader, 2 workers": Case(sequences, 6, 130_000, options={"workers": 2}),
    "tf.data": Case(sequences, 6, 130_000, options={"tf_data": True}),
}


def ensure(root: Path, name: str, scale: float, seed: int) -> Path:
    """The folder of a case, written if it is not there yet."""
    case = CASES[name]
    folder = root / f"scale-{scale:g}-seed-{seed}" / name.replace(",", "").replace(" ", "_")
    if not (folder / "_complete").exists():
        folder.mkdir(parents=True, exist_ok=True)
        rng, rows = np.random.default_rng(seed), int(case.rows * scale)
        for part in range(case.files):
            case.write(case.make(rng, part * rows, rows), folder / f"part_{part}.parquet")
        (folder / "_complete").touch()
    return folder
