"""Peak memory and time of an epoch, on the workloads and on ten times their rows. Linux only.

Peaks are above the process with torch, merlin_arrow, numba and polars imported. The last two are
imported on first use, so their size is shown as well. Each figure is a median of fresh processes.
"""

import argparse
import re
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import workloads
from benchmarks.timing import row

MB = 1e6


def status_mb(field: str) -> float:
    return (
        int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / MB
    )


def peak_mb(files: list[Path], window: int | None, pause: float) -> tuple[float, float, float]:
    import torch  # noqa: F401

    import merlin_arrow as ma

    eager = status_mb("VmRSS")
    import polars  # noqa: F401

    import merlin_arrow.backends.scatter

    baseline = status_mb("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    start = time.perf_counter()
    for _batch in ma.read_parquet(files).shuffle(0, window).batch(4096).loader("torch"):
        time.sleep(pause)
    return status_mb("VmHWM") - baseline, baseline - eager, time.perf_counter() - start


def measure(files: list[Path], window: int | None, pause: float, repeats: int) -> list[float]:
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        runs = [pool.submit(peak_mb, files, window, pause).result() for _ in range(repeats)]
    return [median(figures) for figures in zip(*runs, strict=True)]


def one_row_group(files: list[Path], target: Path) -> Path:
    if not target.exists():
        table = pa.concat_tables(map(pq.read_table, files))
        pq.write_table(table, target, row_group_size=len(table))
    return target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="where the workloads are kept")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    header = ["workload", "window", "consumer", "window MB", "limit MB", "peak MB"]
    row(*header, "on 10x the data", "growth", "times as long", "numba and polars MB")
    row(*["---"] * (len(header) + 4))
    for name, folder in workloads.ensure(args.data, seed=args.seed).items():
        files = sorted(folder.glob("*.parquet"))
        first = pq.read_table(files[0])
        huge = one_row_group(files, folder.with_name(f"{name}-one-group.parquet"))
        file_mb = first.nbytes / MB
        cases = [
            ("one file", "fast", files, len(first), file_mb, 0),
            ("one file", "slow", files, len(first), file_mb, 0.002),
            # Listed three times, or there would be only one or two windows.
            ("default", "fast", files * 3, None, 2**29 / MB, 0),
            ("1/16 of one row group", "fast", [huge], len(first) // 2, file_mb / 2, 0),
        ]
        for label, consumer, paths, window, size, pause in cases:
            peak, imports, took = measure(paths, window, pause, args.repeats)
            tenfold, _, longer = measure(paths * 10, window, pause, args.repeats)
            figures = (f"{x:.0f}" for x in (size, 4 * size + 200, peak, tenfold))
            growth = f"{tenfold / peak - 1:+.0%}", f"{longer / took:.1f}"
            row(name, label, consumer, *figures, *growth, f"{imports:.0f}")


if __name__ == "__main__":
    main()
