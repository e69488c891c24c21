"""Time each operator against the best of numpy, pandas, polars and pyarrow for the same job."""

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
from merlin_arrow import ops

ITEMS, WIDTH, CLASSES, BUCKETS, KEPT = 100_000, 32, 10, 1_000_003, 5


def last_items(values: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    counts = np.minimum(np.diff(offsets), KEPT)
    new = np.concatenate([[0], counts.cumsum()])
    return values[np.repeat(offsets[1:] - new[1:], counts) + np.arange(new[-1])], new


def one_hot(labels: np.ndarray) -> np.ndarray:
    out = np.zeros((len(labels), CLASSES), np.float32)
    out[np.arange(len(labels)), labels] = 1
    return out


def jobs(seed: int, rows: int) -> Iterator[Job]:
    rng = np.random.default_rng(seed)
    weights = rng.random((ITEMS, WIDTH), np.float32)
    known, eye = rng.choice(2**40, ITEMS, replace=False), np.eye(CLASSES, dtype=np.float32)
    ids, labels = rng.integers(0, ITEMS, rows), rng.integers(0, CLASSES, rows)
    raw, price = known[ids], rng.random(rows, np.float32) * 100
    names = np.array([f"item-{x}" for x in known], object)
    text, index, name_index = names[ids], pd.Index(known), pd.Index(names, object)
    offsets = np.concatenate([[0], rng.integers(0, 20, rows).cumsum()])
    seen = rng.integers(0, ITEMS, offsets[-1])
    columns = {"id": ids, "raw": raw, "text": text, "price": price, "label": labels}
    table = ma.table(columns | {"seen": (seen, offsets)})
    series = {name: table[name].to_polars() for name in table}
    enum, arrow_names = pl.Enum(names.tolist()), pa.array(names, pa.large_string())
    arrow_text = table["text"].to_arrow()

    for job, operator, others in [
        (
            "Embedding by row",
            ops.Embedding("id", weights),
            {"take": lambda: weights.take(ids, 0)},
        ),
        (
            "Embedding by id list",
            ops.Embedding("raw", weights, ids=known),
            {"get_indexer, take": lambda: weights.take(index.get_indexer(raw), 0)},
        ),
        (
            "Encode strings",
            ops.Encode("text", names),
            {
                "get_indexer": lambda: name_index.get_indexer(text) + 3,
                "pyarrow": lambda: pc.index_in(arrow_text, arrow_names),
                "polars Enum": lambda: series["text"].cast(enum, strict=False),
            },
        ),
        (
            "Hash integers",
            ops.HashBucket("raw", BUCKETS),
            {
                "hash_array": lambda: pd.util.hash_array(raw) % BUCKETS,
                "polars": lambda: series["raw"].hash() % BUCKETS,
            },
        ),
        (
            "Hash strings",
            ops.HashBucket("text", BUCKETS),
            {
                "hash_array": lambda: pd.util.hash_array(text, categorize=False) % BUCKETS,
                "polars": lambda: series["text"].hash() % BUCKETS,
            },
        ),
        ("Normalize", ops.Normalize("price", 50, 29), {"numpy": lambda: (price - 50) / 29}),
        ("Clip", ops.Clip("price", 5, 95), {"clip": lambda: price.clip(5, 95)}),
        ("Log1p", ops.Log1p("price"), {"log1p": lambda: np.log1p(price)}),
        (
            "One-hot",
            ops.OneHot("label", CLASSES),
            {"eye, take": lambda: eye.take(labels, 0), "zeros, index": lambda: one_hot(labels)},
        ),
        (
            f"Last {KEPT} of each list",
            ops.ListSlice("seen", -KEPT),
            {
                "repeat, index": lambda: last_items(seen, offsets),
                "polars": lambda: series["seen"].list.tail(KEPT),
            },
        ),
    ]:
        yield job, partial(operator, table), others


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[4096, 250_000])
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    against_the_best(partial(jobs, args.seed), args.rows)
