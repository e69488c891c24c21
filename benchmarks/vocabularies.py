"""Time encoding, decoding and fitting against the best of numpy, pandas, polars and pyarrow."""

import argparse
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

import merlin_arrow as ma
from benchmarks.timing import Job, against_the_best


def by_numpy(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distinct, counts = np.unique(values, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    return distinct[order], counts[order]


def by_pyarrow(values: pa.Array) -> pa.Array:
    return pc.value_counts(values).sort("descending", by="counts")


def jobs(args: argparse.Namespace, rows: int) -> Iterator[Job]:
    """Of the other ways to fit, only numpy's orders ties by value, as ours does."""
    rng = np.random.default_rng(args.seed)
    known = rng.choice(10**12, args.known, replace=False)
    picks = rng.zipf(args.zipf, rows) % args.known if args.zipf else rng.choice(args.known, rows)
    for kind in args.kinds:
        values = pa.array(known)
        if kind == "strings":
            values = pa.array([args.pattern.format(x) for x in known], pa.large_string())
        data, vocabulary, ids = values.take(picks), ma.Vocabulary(values), picks + 3
        vocabulary.encode(values.take(np.zeros(1 << 22, int)))  # as much work as loads the kernels
        series, column, listed = data.to_pandas(), pl.Series(data), pl.Series(values)
        index = pd.Index(values.to_pandas())
        encode = {
            "pandas Index": partial(index.get_indexer, series),
            "pyarrow": partial(pc.index_in, data, values),
        }
        decode = {"pyarrow": partial(values.take, picks), "polars": partial(listed.gather, picks)}
        fit = {
            "pandas": series.value_counts,
            "polars": partial(column.value_counts, sort=True),
            "pyarrow": partial(by_pyarrow, data),
        }
        if kind == "strings":
            encode["polars Enum"] = partial(column.cast, pl.Enum(listed), strict=False)
        else:
            decode["numpy"] = partial(known.take, picks)
            fit["numpy"] = partial(by_numpy, known[picks])
        for verb, ours, others in [
            ("encode", partial(vocabulary.encode, data), encode),
            ("decode", partial(vocabulary.decode, ids), decode),
            ("fit", partial(ma.Vocabulary.fit, {"x": data}, "x"), fit),
        ]:
            if verb in args.verbs:
                yield f"{verb} {kind}", ours, others


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[4096, 1_000_000])
    parser.add_argument("--known", type=int, default=200_000, help="distinct values")
    parser.add_argument("--zipf", type=float, default=1.1, help="their skew, or 0 for none")
    parser.add_argument("--pattern", default="{}", help="of the strings, such as item-{:x}")
    parser.add_argument("--kinds", nargs="+", default=["integers", "strings"])
    parser.add_argument("--verbs", nargs="+", default=["encode", "decode", "fit"])
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    against_the_best(partial(jobs, args), args.rows)
