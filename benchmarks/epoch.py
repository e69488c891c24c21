"""Time a shuffled epoch for us and the alternatives, interleaved in one run."""

import argparse
import json
import subprocess
import sys
from collections import deque
from contextlib import ExitStack
from pathlib import Path
from statistics import geometric_mean, median

from benchmarks import workloads
from benchmarks.timing import row

OURS = ["ours", "ours_default", "ours_cached"]
LOOPS = ["pyarrow_loop", "polars_loop"]


def time_cell(
    servers: dict[str, subprocess.Popen[str]], folder: Path, batch: int, repeats: int
) -> dict[str, float]:
    """Each contender's median seconds, in rotating order, after an epoch that is not timed."""
    request = json.dumps([sorted(map(str, folder.glob("*.parquet"))), batch])
    turns = deque(servers)
    seconds: dict[str, list[float]] = {name: [] for name in servers}
    for _ in range(repeats + 1):
        for name in turns:
            print(request, file=servers[name].stdin, flush=True)
            reply = servers[name].stdout.readline()
            if not reply:
                raise SystemExit(f"{name} failed")
            seconds[name].append(float(reply))
        turns.rotate()
    return {name: median(times[1:]) for name, times in seconds.items()}


def compare(framework: str, folders: dict[str, Path], args: argparse.Namespace) -> None:
    peers = dict(peer.split("=", 1) for peer in args.peer)
    pythons = dict.fromkeys(OURS + LOOPS, sys.executable) | peers
    versus = [*(f"best loop / {name}" for name in OURS), *(f"{peer} / ours" for peer in peers)]
    print(f"\n{framework}: seconds an epoch, median of {args.repeats}\n")
    row("workload", "batch", *pythons, *versus)
    row(*["---"] * (2 + len(pythons) + len(versus)))
    all_ratios = []
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(
                subprocess.Popen(
                    [python, "-m", "benchmarks.contenders", name, framework],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            for name, python in pythons.items()
        }
        for workload, folder in folders.items():
            for batch in args.batches:
                took = time_cell(servers, folder, batch, args.repeats)
                best = min(took[name] for name in LOOPS)
                ratios = [best / took[name] for name in OURS]
                ratios += [took[peer] / took["ours"] for peer in peers]
                all_ratios.append(ratios)
                row(workload, batch, *(f"{x:.2f}" for x in [*took.values(), *ratios]))
    means = (f"{geometric_mean(column):.2f}" for column in zip(*all_ratios, strict=True))
    row("geometric mean", *[""] * (1 + len(pythons)), *means)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="where the workloads are kept")
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--batches", type=int, nargs="+", default=[4096, 256])
    parser.add_argument("--frameworks", nargs="+", default=["torch"])
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=PYTHON")
    args = parser.parse_args()
    folders = workloads.ensure(args.data, args.scale, args.seed)
    for framework in args.frameworks:
        compare(framework, folders, args)


if __name__ == "__main__":
    main()
