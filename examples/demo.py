"""The clicks of `merlin-arrow demo`, streamed into a tiny torch model."""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from tqdm import tqdm

import merlin_arrow as ma
from merlin_arrow.cli.demo import ITEMS, WIDTH, write_clicks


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
