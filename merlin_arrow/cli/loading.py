"""`load`: how fast a loader runs when nothing waits for it, and how much memory it takes."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from merlin_arrow.cli.data import Data
from merlin_arrow.cli.output import Grid, Report, progress, size
from merlin_arrow.pipeline import Loader
from merlin_arrow.schema.markup import counted


def load(
    to: str,
    batch_size: int,
    shuffle: bool,
    seed: int,
    window: int | None,
    epochs: int,
    threads: int | None,
    fill: float | None,
    mask: Sequence[str],
    **opening: Any,
) -> Report:
    data = Data(**opening)
    dataset = data.dataset.shuffle(seed, window) if shuffle else data.dataset
    with (
        dataset.batch(batch_size)
        .prefetch(1, threads=threads)
        .loader(to, fill=fill, mask=mask) as loader
    ):
        before = _peak_memory()
        timings = [_epoch(loader, data.rows) for _ in range(epochs)]
    peak = max(before, _peak_memory())  # Linux counts resident pages only roughly
    document = {
        "backend": to,
        "rows": data.rows,
        "epochs": timings,
        "memory_before_bytes": before,
        "memory_peak_bytes": peak,
    }
    rows = [
        (
            number,
            x["batches"],
            x["seconds"],
            x["first_batch_seconds"],
            round(x["rows_per_second"]),
        )
        for number, x in enumerate(timings, 1)
    ]
    order = "shuffled" if shuffle else "in order"
    parts: list[str | Grid] = [
        f"{counted(data.rows, 'row')} into {to}, {order}, {batch_size:,} at a time",
        Grid(("epoch", "batches", "seconds", "to first batch", "rows/s"), rows),
        f"Peak memory {size(peak)}, of which {size(before)} before the first epoch",
    ]
    return Report(document, parts)


def _epoch(loader: Loader, rows: int) -> dict[str, float]:
    batches, first = 0, 0.0
    with progress(f"Epoch {loader.epoch + 1}", len(loader)) as advance:
        start = time.perf_counter()
        for _ in loader:
            first = first or time.perf_counter() - start
            batches += 1
            advance(1)
        seconds = time.perf_counter() - start
    return {
        "batches": batches,
        "seconds": seconds,
        "first_batch_seconds": first,
        "rows_per_second": rows / seconds,
    }


def _peak_memory() -> int:
    """Resident bytes. On Linux, `getrusage` would count the peak of the parent process too."""
    if sys.platform == "linux":
        return int(re.findall(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())[0]) << 10
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
