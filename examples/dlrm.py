"""Train a DLRM-style click model on several processes, and resume it in mid-epoch.

    GLOO_SOCKET_IFNAME=lo torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/dlrm.py run

Stop it at any time and run it again: it ends with the weights that an unbroken run would.
torchrun's store listens on every interface; tests/test_examples.py has ranks meet through files.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import merlin_arrow as ma
from merlin_arrow import ops

WIDTH, BATCH, STEPS_BETWEEN_SAVES = 8, 128, 25


def feature(name: str, dtype: str, tag: str, most: int) -> ma.ColumnSchema:
    domain = {"domain": {"min": 0, "max": most}}
    return ma.ColumnSchema(name, dtype=dtype, dims=(None,), tags=[tag], properties=domain)


def write_clicks(folder: Path) -> None:
    """Files of uneven sizes. A click is likelier if user and item match, and the price is low."""
    ids = [feature(name, "int64", "categorical", 49) for name in ("user", "item", "site")]
    numbers = [feature(name, "float32", "continuous", 20) for name in ("price", "views")]
    rows = ma.synthetic(ma.Schema(ids + numbers), 30_001, seed=0).collect()
    x, noise = rows.to_dict(), np.random.default_rng(0).logistic(size=len(rows))
    score = 4 * (x["user"] % 2 == x["item"] % 2) - x["price"] / 5 + noise
    rows = rows.with_columns(click=(score > 0).astype(np.float32))
    for number, part in enumerate([rows[:21_000], rows[21_000:27_500], rows[27_500:]]):
        ma.write_parquet(part, folder / f"part_{number}.parquet", overwrite=True)


class DLRM(nn.Module):
    def __init__(self, schema: ma.Schema) -> None:
        super().__init__()
        ids, numbers = schema.select_by_tag("categorical"), schema.select_by_tag("continuous")
        self.tables = nn.ModuleDict(
            {column.name: nn.Embedding(column.int_domain.max + 1, WIDTH) for column in ids}
        )
        self.bottom = nn.Sequential(nn.Linear(len(numbers), 16), nn.ReLU(), nn.Linear(16, WIDTH))
        self.pairs = torch.triu_indices(len(ids) + 1, len(ids) + 1, offset=1)
        self.top = nn.Sequential(
            nn.Linear(WIDTH + self.pairs.shape[1], 32), nn.ReLU(), nn.Linear(32, 1)
        )

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        dense = self.bottom(batch["dense"])
        vectors = torch.stack([dense, *(table(batch[x]) for x, table in self.tables.items())], 1)
        products = (vectors @ vectors.mT)[:, *self.pairs]
        return self.top(torch.cat([dense, products], 1)).squeeze(1)


def train(data: Path, checkpoint: Path, epochs: int) -> None:
    dataset = (
        ma.read_parquet(data)
        .shuffle(seed=0)
        .shard()  # by this process's rank; all take the same number of steps, so none hangs
        .batch(BATCH)
        .map(ops.Log1p("continuous"))
    )
    loader = dataset.loader("torch", label="click", stack={"dense": "continuous"})
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(DLRM(dataset.schema))
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    parts, step = {"model": model.module, "optimiser": optimiser, "loader": loader}, 0

    def report(text: str) -> None:
        if dist.get_rank() == 0:
            print(text, flush=True)

    def save() -> None:
        if dist.get_rank() == 0:  # the loader's state is equal on all ranks
            draft = checkpoint.with_suffix(".tmp")
            torch.save({name: x.state_dict() for name, x in parts.items()} | {"step": step}, draft)
            draft.replace(checkpoint)  # at once, so that a kill leaves a whole checkpoint

    report(f"{len(loader)} steps in an epoch")
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        step = saved["step"]
        report(f"resumed after step {step}")

    while loader.epoch < epochs:
        for features, click in loader:
            loss = nn.functional.binary_cross_entropy_with_logits(model(features), click)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            step += 1
            if step % STEPS_BETWEEN_SAVES == 0:
                save()
                report(f"step {step}: loss {loss.item():.4f}")
    save()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for data/, made if absent, and the checkpoint")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--init-method", default="env://", help="how the processes meet")
    args = parser.parse_args()
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", args.init_method, rank=rank, world_size=world_size)
    if rank == 0 and not (args.folder / "data").exists():
        write_clicks(args.folder / "draft")
        (args.folder / "draft").rename(args.folder / "data")
    dist.barrier()
    train(args.folder / "data", args.folder / "checkpoint.pt", args.epochs)
    dist.barrier()  # or a rank may exit while gloo's thread still frees its last work, and abort
    dist.destroy_process_group()
