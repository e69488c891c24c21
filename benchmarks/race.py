"""Contenders in processes of their own, which take turns."""

import json
import subprocess
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import pyarrow.parquet as pq

from benchmarks.contenders import Job

LOOPS = ["pyarrow_loop", "polars_loop"]
Servers = Mapping[str, subprocess.Popen[str]]


def files_in(folder: Path) -> list[str]:
    return sorted(map(str, folder.glob("*.parquet")))


@contextmanager
def serving(names: list[str], pythons: Mapping[str, str] = {}) -> Iterator[Servers]:
    """A name is a contender's, or that and a framework, as in `ours:jax`."""
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(
                subprocess.Popen(
                    [
                        pythons.get(name, sys.executable),
                        *("-m", "benchmarks.contenders", name.partition(":")[0]),
                    ],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            for name in names
        }


def race(servers: Servers, job: Job, repeats: int) -> dict[str, float]:
    """Each contender's median seconds, in rotating order, after an epoch that is not timed."""
    rows = sum(pq.read_metadata(path).num_rows for path in job.files)
    turns = deque(servers)
    seconds: dict[str, list[float]] = {name: [] for name in servers}
    for _ in range(repeats + 1):
        for name in turns:
            request = job._replace(framework=name.partition(":")[2] or job.framework), rows
            print(json.dumps(request), file=servers[name].stdin, flush=True)
            reply = servers[name].stdout.readline()
            if not reply:
                raise SystemExit(f"{name} failed")
            seconds[name].append(float(reply))
        turns.rotate()
    return {name: median(times[1:]) for name, times in seconds.items()}
