"""Time an epoch from S3 with latency added to each request, and planning many local files."""

import argparse
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.fs as pafs
import pyarrow.parquet as pq

import merlin_arrow as ma
from benchmarks import workloads
from benchmarks.contenders import Batches, Job, read_ahead
from benchmarks.timing import header, interleaved, row

LATENCY = 0.02
BATCH = 4096
ROWS = 1 << 19
ENVIRONMENT = {"AWS_EC2_METADATA_DISABLED": "true"}
"""To be set before pyarrow makes an S3 client."""
KEY, SECRET, REGION = "tester", "top/Secret+1", "us-east-1"


@contextmanager
def s3_server(delay: float = 0) -> Iterator[str]:
    """The endpoint of moto's server, which waits `delay` seconds before each answer."""
    command = [sys.executable, "-c", f"from benchmarks.remote import serve; serve({delay})"]
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | ENVIRONMENT,
        cwd=Path(__file__).parent.parent,
    ) as server:
        try:
            yield f"127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def client(endpoint: str) -> pafs.S3FileSystem:
    return pafs.S3FileSystem(
        access_key=KEY,
        secret_key=SECRET,
        region=REGION,
        scheme="http",
        endpoint_override=endpoint,
        allow_bucket_creation=True,
    )


def upload(folder: Path, filesystem: pafs.FileSystem, target: str) -> None:
    """As object stores hold data: without markers for the folders."""
    filesystem.create_dir(target.partition("/")[0])
    for file in filter(Path.is_file, folder.rglob("*")):
        with filesystem.open_output_stream(f"{target}/{file.relative_to(folder)}", None) as stream:
            stream.write(file.read_bytes())


def serve(delay: float) -> None:
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    s3 = create_backend_app("s3")

    def delayed(*request: Any) -> Any:
        time.sleep(delay)
        return s3(*request)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, delayed, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()  # ends with the process that started it


def ensure(root: Path, files: int, rows: int) -> Path:
    """A folder of `files` click logs of `rows` rows each, written if it is not there yet."""
    folder = root / f"remote-{files}-files-{rows}-rows"
    if not (folder / "_complete").exists():
        folder.mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(0)
        for part in range(files):
            table = workloads.tabular(rng, part * rows, rows)
            pq.write_table(table, folder / f"part_{part}.parquet")
        (folder / "_complete").touch()
    return folder


def pyarrow_loop(s3: pafs.FileSystem, folder: str) -> Batches:
    """The loop of `contenders`, with pyarrow's own coalesced, parallel range requests."""

    def load(path: str) -> pa.Table:
        table = pq.ParquetFile(path, filesystem=s3, pre_buffer=True).read()
        return table.take(np.random.default_rng().permutation(len(table)))

    listed = s3.get_file_info(pafs.FileSelector(folder))
    files = [x.path for x in listed if x.extension == "parquet"]
    return read_ahead(load, Job(files, BATCH, "numpy"))


def ours(s3: pafs.FileSystem, folder: str, window: int | None) -> Batches:
    dataset = ma.read_parquet(folder, filesystem=s3)
    return dataset.shuffle(seed=0, window=window).batch(BATCH).loader("numpy")


def epoch_seconds(make: Callable[[], Batches], rows: int) -> float:
    """From the listing to the last batch."""
    start = time.perf_counter()
    total = sum(int(batch["row_id"].sum()) for batch in make())
    seconds = time.perf_counter() - start
    if total != rows * (rows - 1) // 2:
        raise SystemExit("Rows were lost or repeated")
    return seconds


def epochs(data: Path, scale: float) -> None:
    names = ["pyarrow loop", "Ours", "Ours, window of one file"]
    header("Files", "MB each", *(f"{name}, s" for name in names), "Loop ÷ ours", "÷ one file")
    with s3_server(LATENCY) as endpoint:
        s3 = client(endpoint)
        for files in (32, 8):
            rows = int(ROWS * scale) // files
            local, folder = ensure(data, files, rows), f"benchmark/{files}"
            upload(local, s3, folder)
            makers = [partial(pyarrow_loop, s3, folder)]
            makers += [partial(ours, s3, folder, window) for window in (None, rows)]
            timers = [partial(epoch_seconds, make, files * rows) for make in makers]
            took = [x / 1e6 for x in interleaved(dict(zip(names, timers, strict=True))).values()]
            size = (local / "part_0.parquet").stat().st_size / 1e6
            ratios = [took[0] / mine for mine in took[1:]]
            row(files, f"{size:.1f}", *(f"{x:.2f}" for x in [*took, *ratios]))


def linked(root: Path, files: int) -> Path:
    """A folder of `files` names for one small file of event histories."""
    original, folder = root / "planning.parquet", root / f"planning-{files}"
    folder.mkdir(parents=True, exist_ok=True)
    if not original.exists():
        pq.write_table(workloads.sequences(np.random.default_rng(0), 0, 100), original)
    for name in {f"part_{part}.parquet" for part in range(files)} - set(os.listdir(folder)):
        os.link(original, folder / name)
    return folder


def planning_seconds(folder: Path) -> float:
    start = time.perf_counter()
    ma.read_parquet(folder).shuffle(seed=0).batch(BATCH).loader("numpy")
    return time.perf_counter() - start


def planning(data: Path, scale: float) -> None:
    counts = [max(int(files * scale), 1) for files in (1_000, 10_000)]
    timers = {str(files): partial(planning_seconds, linked(data, files)) for files in counts}
    header("Local files", "Planning, s", "For each file, µs")
    for files, took in interleaved(timers).items():
        row(f"{int(files):,}", f"{took / 1e6:.2f}", f"{took / int(files):.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="where the files are kept")
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--only", choices=["epochs", "planning"])
    args = parser.parse_args()
    os.environ.update(ENVIRONMENT)
    for part in (epochs, planning):
        if args.only in (None, part.__name__):
            part(args.data, args.scale)


if __name__ == "__main__":
    main()
