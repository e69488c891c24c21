"""Time `Schema.validate` and `infer_schema` against polars and pyarrow, in one process."""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

import merlin_arrow as ma
from benchmarks import workloads
from benchmarks.timing import Job, against_the_best, data_options


def polars_ranges(frame: pl.LazyFrame) -> object:
    """Checking bounds takes the same pass as finding them."""
    wanted = {}
    for name, dtype in frame.collect_schema().items():
        values = pl.col(name)
        if dtype == pl.List:
            wanted[name + " lengths"] = values.list.len()
        wanted[name] = values.explode() if dtype.is_nested() else values
    ends = [pl.struct(a=x.min(), b=x.max()).alias(name) for name, x in wanted.items()]
    return frame.select(ends).collect(engine="streaming")


def arrow_ranges(table: pa.Table) -> object:
    lengths = [pc.list_value_length(x) for x in table.columns if pa.types.is_list(x.type)]
    values = [pc.list_flatten(x) if x.type.num_fields else x for x in table.columns]
    return list(map(pc.min_max, lengths + values))


def in_memory(rows: int) -> Iterator[Job]:
    for make in workloads.WORKLOADS:
        table = make(np.random.default_rng(0), 0, rows)
        schema, frame = ma.infer_schema(table), pl.from_arrow(table).lazy()
        others = {"polars": partial(polars_ranges, frame), "pyarrow": partial(arrow_ranges, table)}
        yield f"`validate`, {make.__name__} in memory", partial(schema.validate, table), others
        yield f"`infer_schema`, {make.__name__} in memory", partial(ma.infer_schema, table), others


def on_disk(folder: Path, _: int) -> Iterator[Job]:
    schema = ma.infer_schema(ma.read_parquet(folder))
    others = {"polars": lambda: polars_ranges(pl.scan_parquet(folder / "*.parquet"))}
    yield f"`validate`, {folder.name}", lambda: schema.validate(ma.read_parquet(folder)), others
    yield f"`infer_schema`, {folder.name}", lambda: ma.infer_schema(ma.read_parquet(folder)), others


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, parents=[data_options()])
    parser.add_argument("--only", nargs="+", help='workloads, or "memory"')
    args = parser.parse_args()
    if not args.only or "memory" in args.only:
        against_the_best(in_memory, (4096, 400_000))
    for name, folder in workloads.ensure(args.data, args.scale, args.seed).items():
        if not args.only or name in args.only:
            against_the_best(partial(on_disk, folder), [ma.read_parquet(folder).num_rows])


if __name__ == "__main__":
    main()
