"""Decode, augment and normalise a folder of images through `map`, and train a small classifier.

The folder has one subfolder for each class. Without one, some pictures of shapes are drawn.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn

import merlin_arrow as ma
from merlin_arrow import ops

SIDE = 32


def draw_shapes(folder: Path) -> Path:
    rng = np.random.default_rng(0)
    for shape in ("ellipse", "line", "rectangle"):
        (folder / shape).mkdir()
        for number in range(200):
            image = Image.new("RGB", rng.integers(56, 72, 2).tolist())
            corners = [*rng.integers(6, 16, 2).tolist(), *rng.integers(40, 52, 2).tolist()]
            colour = tuple(rng.integers(100, 256, 3).tolist())
            getattr(ImageDraw.Draw(image), shape)(corners, fill=colour, width=4)
            image.save(folder / shape / f"{number}.png")
    return folder


def decode(table: ma.Table) -> ma.Table:
    pixels = np.empty((len(table), SIDE, SIDE, 3), np.uint8)
    for row, path in enumerate(table["path"].to_pylist()):
        with Image.open(path) as image:
            pixels[row] = image.convert("RGB").resize((SIDE, SIDE))
    return table.with_columns(image=pixels).drop("path")


def rotate(table: ma.Table, rng: np.random.Generator) -> ma.Table:
    """`rng` is seeded by the seed, the epoch and the position, so every run turns alike."""
    pixels = np.array(table["image"])
    for row, degrees in enumerate(rng.uniform(-20, 20, len(table))):
        pixels[row] = Image.fromarray(pixels[row]).rotate(degrees, Image.Resampling.BILINEAR)
    return table.with_columns(image=pixels)


def channels_first(table: ma.Table) -> ma.Table:
    return table.with_columns(image=np.moveaxis(np.asarray(table["image"]), -1, 1))


def images(folder: Path) -> ma.Dataset:
    paths = sorted(x for x in folder.glob("*/*") if x.suffix.lower() in (".png", ".jpg", ".jpeg"))
    classes, labels = np.unique([path.parent.name for path in paths], return_inverse=True)
    label = ma.ColumnSchema("label", properties={"domain": {"min": 0, "max": len(classes) - 1}})
    return (
        ma.dataset(ma.table({"path": list(map(str, paths)), "label": labels}, schema=[label]))
        .shuffle(seed=0)  # of paths, which is cheaper than of pixels
        .batch(32)
        .map(decode)
        .map(rotate)
        .map(ops.Normalize("image", mean=[124, 116, 104], std=[58, 57, 57]))
        .map(channels_first)
        .map(ops.OneHot("label"))
    )


def train(dataset: ma.Dataset, epochs: int) -> None:
    print(dataset.schema)
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(dataset.schema["image"].shape[1], 8, 5, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.LazyLinear(dataset.schema["label"].shape[1]),
    )
    loader = dataset.loader("torch", label="label")
    model(loader.peek()[0]["image"])  # gives the lazy layer its size
    optimiser = torch.optim.Adam(model.parameters(), lr=0.003)
    for epoch in range(1, epochs + 1):
        total = 0.0
        for features, label in loader:
            loss = nn.functional.cross_entropy(model(features["image"]), label)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(loader):.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        train(images(args.folder or draw_shapes(Path(scratch))), args.epochs)
