"""`demo`: generate clicks, and stream them into a model that needs only numpy."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from merlin_arrow.backends import HostArray
from merlin_arrow.cli.output import Grid, Report, progress
from merlin_arrow.io.urls import local_path
from merlin_arrow.pipeline import read_parquet, write_parquet
from merlin_arrow.schema import ColumnSchema, Tags
from merlin_arrow.schema.markup import counted

ITEMS, WIDTH = 1_000, 16
_BLOCK_ROWS, _BATCH_ROWS = 100_000, 4096
_SCHEMA = [
    ColumnSchema("price", tags=Tags.CONTINUOUS),
    ColumnSchema("age", tags=Tags.CONTINUOUS),
    ColumnSchema("history", tags=Tags.ITEM_ID, properties={"domain": {"min": 0, "max": ITEMS - 1}}),
    ColumnSchema("embedding", tags=Tags.EMBEDDING),
    ColumnSchema("click", tags=Tags.TARGET),
]


def write_clicks(folder: Path, rows: int) -> None:
    """A click depends on the price, on the items seen before, and on the item's embedding."""
    write_parquet(_clicks(rows), folder, schema=_SCHEMA)


def _clicks(total: int) -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng(0)
    appeal, taste = rng.normal(size=ITEMS), rng.normal(size=WIDTH) / 3
    for start in range(0, total, _BLOCK_ROWS):
        rows = min(_BLOCK_ROWS, total - start)
        offsets = np.concatenate([[0], np.cumsum(rng.integers(1, 12, rows))])
        history = rng.integers(0, ITEMS, offsets[-1])
        embedding = rng.standard_normal((rows, WIDTH), dtype=np.float32)
        price, age = rng.standard_normal((2, rows), dtype=np.float32)
        seen = _means(appeal[history], offsets)
        score = 3 * seen + embedding @ taste - price + rng.logistic(size=rows)
        yield {
            "price": price,
            "age": age,
            "history": (history, offsets),
            "embedding": embedding,
            "click": (score > 0).astype(np.float32),
        }


def _means(values: HostArray, offsets: HostArray) -> HostArray:
    means: HostArray = np.add.reduceat(values, offsets[:-1]) / np.diff(offsets)
    return means


class _Model:
    """Logistic regression on the numbers, and on the mean weight of the items seen."""

    def __init__(self) -> None:
        self.dense, self.items = np.zeros(2 + WIDTH), np.zeros(ITEMS)

    def step(self, features: dict[str, HostArray], click: HostArray) -> float:
        """Learn from a batch, and return the sum of its losses."""
        history, offsets = features["history__values"], features["history__offsets"]
        dense, lengths = np.hstack([features["dense"], features["embedding"]]), np.diff(offsets)
        score = dense @ self.dense + _means(self.items[history], offsets)
        slope = (1 / (1 + np.exp(-score)) - click) / _BATCH_ROWS
        self.dense -= slope @ dense
        self.items -= ITEMS * np.bincount(history, np.repeat(slope / lengths, lengths), ITEMS)
        return float((np.logaddexp(0, score) - click * score).sum())


def run(rows: int, epochs: int, keep: str | None) -> Report:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "clicks") if keep is None else local_path(keep, "Name a folder.")
        folder.mkdir(parents=True)
        write_clicks(folder, rows)
        dataset = read_parquet(folder).shuffle(seed=0).batch(_BATCH_ROWS)
        loader = dataset.loader("numpy", label="click", stack={"dense": Tags.CONTINUOUS})
        with progress("Starting", None):  # the first shuffle on a machine compiles its kernels
            features, _ = loader.peek()
        model, results = _Model(), []
        for epoch in range(1, epochs + 1):
            start, loss = time.perf_counter(), 0.0
            with progress(f"Epoch {epoch}", len(loader)) as advance:
                for batch in loader:
                    loss += model.step(*batch)
                    advance(1)
            speed = round(rows / (time.perf_counter() - start))
            results.append({"loss": loss / rows, "rows_per_second": speed})
    parts: list[str | Grid] = [
        f"Generated {counted(rows, 'row')} of clicks as parquet, and trained on shuffled batches.",
        Grid(("key", "dtype", "shape"), [(k, x.dtype, x.shape) for k, x in features.items()]),
        Grid(("epoch", "loss", "rows/s"), [(i, *x.values()) for i, x in enumerate(results, 1)]),
        "To keep the data, pass --keep FOLDER." if keep is None else f"The data is in {keep}",
    ]
    return Report({"rows": rows, "epochs": results}, parts)
