"""Time a shuffled epoch from parquet to torch batches on a GPU, for us and the alternatives."""

import argparse
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import merlin_arrow as ma
from benchmarks import workloads
from benchmarks.contenders import Batches, arrays
from benchmarks.timing import header, row

Tensors = dict[str, torch.Tensor]
READERS: dict[str, Callable[[str, np.ndarray], pa.Table]] = {
    "pyarrow": lambda path, order: pq.ParquetFile(path).read().take(order),
    "polars": lambda path, order: pl.read_parquet(path)[order].to_arrow(),
}


def pinned(host: np.ndarray, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(host)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def cut(tensors: Tensors, ends: dict[str, np.ndarray], start: int, stop: int) -> Tensors:
    batch = {}
    for key, tensor in tensors.items():
        if key.endswith("__values"):
            batch[key] = tensor[ends[key][start] : ends[key][min(stop, len(ends[key]) - 1)]]
        else:
            batch[key] = tensor[start : stop + key.endswith("__offsets")]
    return batch


def loop(
    reader: str, is_whole: bool, files: list[str], size: int, device: torch.device
) -> Iterator[Tensors]:
    """Read, shuffle and pin the next file on a thread. Copy it whole, or a batch at a time."""

    def load(path: str) -> Tensors:
        order = np.random.default_rng().permutation(pq.read_metadata(path).num_rows)
        return arrays(READERS[reader](path, order), partial(pinned, device=device), "")

    def moved(tensors: Tensors) -> Tensors:
        return {key: tensor.to(device, non_blocking=True) for key, tensor in tensors.items()}

    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(load, files[0])
        for following in [*files[1:], None]:
            tensors = pending.result()
            if following:
                pending = pool.submit(load, following)
            ragged = [key for key in tensors if key.endswith("__offsets")]
            ends = {key.replace("__offsets", "__values"): tensors[key].numpy() for key in ragged}
            tensors = moved(tensors) if is_whole else tensors
            for start in range(0, len(tensors["row_id"]), size):
                batch = cut(tensors, ends, start, start + size)
                batch = batch if is_whole else moved(batch)
                yield batch | {key: batch[key] - batch[key][0] for key in ragged}


def contenders(
    files: list[str], size: int, device: torch.device
) -> dict[str, Callable[[], Batches]]:
    window = pq.read_metadata(files[0]).num_rows  # the loops mix one file's rows

    def ours(data: ma.Dataset) -> Batches:
        return data.batch(size).loader("torch", device)

    cached = ma.read_parquet(files).cache(device=device).shuffle(window=window)
    made = {
        "ours": lambda: ours(ma.read_parquet(files).shuffle(window=window)),
        "ours, unshuffled": lambda: ours(ma.read_parquet(files)),
        "ours, resident": lambda: ours(cached),
    }
    for reader in READERS:
        made[f"{reader}, by batch"] = partial(loop, reader, False, files, size, device)
        made[f"{reader}, by file"] = partial(loop, reader, True, files, size, device)
    return made


def epoch(make: Callable[[], Batches], rows: int) -> float:
    start = time.perf_counter()
    total = int(sum(batch["row_id"].sum() for batch in make()))  # which waits for the GPU
    seconds = time.perf_counter() - start
    if total != rows * (rows - 1) // 2:
        raise SystemExit("Rows were lost or repeated")
    return seconds


def bandwidth(device: torch.device) -> float:
    """Bytes a second of one large copy from pinned memory, at best."""
    host, times = pinned(np.ones(256 << 20, np.uint8), device), []
    target = torch.empty_like(host, device=device)
    for _ in range(5):
        start = time.perf_counter()
        int(target.copy_(host, non_blocking=True)[-1])
        times.append(time.perf_counter() - start)
    return host.nbytes / min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="where the workloads are kept")
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--batches", type=int, nargs="+", default=[4096, 65536])
    args = parser.parse_args()
    is_gpu = args.device.type == "cuda"
    if is_gpu and not torch.cuda.is_available():
        raise SystemExit("torch sees no GPU")
    card, most = (
        torch.cuda.get_device_name(args.device) if is_gpu else "No GPU",
        bandwidth(args.device),
    )
    print(
        f"{card}: {most / 1e9:.1f} GB/s from the host. Seconds an epoch, median of {args.repeats}"
    )
    is_first = True
    for workload, folder in workloads.ensure(args.data, args.scale).items():
        files = sorted(map(str, folder.glob("*.parquet")))
        rows = sum(pq.read_metadata(path).num_rows for path in files)
        for size in args.batches:
            made = contenders(files, size, args.device)
            sent = sum(x.nbytes for batch in made["ours"]() for x in batch.values())
            seconds: dict[str, list[float]] = {name: [] for name in made}
            turns = deque(made)
            for _ in range(args.repeats + 1):  # the first is not counted
                for name in turns:
                    seconds[name].append(epoch(made[name], rows))
                turns.rotate()
            took = {name: median(times[1:]) for name, times in seconds.items()}
            best = min(x for name, x in took.items() if not name.startswith("ours"))
            if is_first:
                header("workload", "batch", *took, "best loop / ours", "share of bandwidth")
            is_first, share = False, f"{sent / took['ours'] / most:.0%}"
            row(workload, size, *(f"{x:.2f}" for x in [*took.values(), best / took["ours"]]), share)


if __name__ == "__main__":
    main()
