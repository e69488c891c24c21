"""Write a small click data set, then stream it into a tiny torch model."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from tqdm import tqdm

import merlin_arrow as ma

ITEMS, WIDTH, FILES = 1_000, 16, 4


def write_clicks(folder: Path, rows: int) -> None:
    """A click depends on the price, on the items seen before, and on the item's embedding."""
    rng = np.random.default_rng(0)
    appeal, taste = rng.normal(size=ITEMS), rng.normal(size=WIDTH) / 3
    rows //= FILES
    for part in range(FILES):
        offsets = np.concatenate([[0], np.cumsum(rng.integers(1, 12, rows))])
        history = rng.integers(0, ITEMS, offsets[-1])
        embedding = rng.standard_normal((rows, WIDTH), dtype=np.float32)
        price, age = rng.standard_normal((2, rows), dtype=np.float32)
        seen = np.add.reduceat(appeal[history], offsets[:-1]) / np.diff(offsets)
        score = 3 * seen + embedding @ taste - price + rng.logistic(size=rows)
        table = {
            "price": price,
            "age": age,
            "history": pa.LargeListArray.from_arrays(offsets, history),
            "embedding": pa.FixedSizeListArray.from_arrays(embedding.ravel(), WIDTH),
            "click": (score > 0).astype(np.float32),
        }
        pq.write_table(pa.table(table), folder / f"part_{part}.parquet")


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.history = torch.nn.EmbeddingBag(ITEMS, 8, include_last_offset=True)
        self.head = torch.nn.Linear(2 + WIDTH + 8, 1)

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        seen = self.history(batch["history__values"], batch["history__offsets"])
        return self.head(torch.cat([batch["dense"], batch["embedding"], seen], 1)).squeeze(1)


def train(folder: Path, epochs: int) -> None:
    dataset = ma.read_parquet(folder)
    print(dataset.schema)
    loader = (
        dataset.shuffle(seed=0)
        .batch(4096)
        .loader("torch", label="click", stack={"dense": ["price", "age"]})
    )
    loader.peek()  # the first shuffle on a machine compiles its kernels
    torch.manual_seed(0)
    model = Model()
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(1, epochs + 1):
        start, total = time.perf_counter(), 0.0
        for features, click in tqdm(loader, desc=f"epoch {epoch}", unit="batch", leave=False):
            loss = torch.nn.functional.binary_cross_entropy_with_logits(model(features), click)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            total += loss.item() * len(click)
        speed = dataset.num_rows / (time.perf_counter() - start)
        print(f"epoch {epoch}: loss {total / dataset.num_rows:.4f}, {speed:,.0f} rows/s trained")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=400_000)
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_clicks(Path(folder), args.rows)
        train(Path(folder), args.epochs)


if __name__ == "__main__":
    main()
