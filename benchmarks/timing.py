"""Timing calls side by side, and printing the results as tables."""

import argparse
import timeit
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from statistics import median

Call = Callable[[], object]
Job = tuple[str, Call, dict[str, Call]]
"""What is done, our call, and the other ways to do it."""
REPEATS = 7


def data_options(repeats: int | None = None) -> argparse.ArgumentParser:
    """A parent for the parser of a benchmark that writes data."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("data", type=Path, help="where the workloads are kept")
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--seed", type=int, default=0)
    if repeats:
        parser.add_argument("--repeats", type=int, default=repeats)
    return parser


def seconds(call: Call, budget: float = 0.03) -> float:
    """The mean time of a call, over about `budget` seconds, after one that is not timed."""
    number = max(1, int(budget / timeit.timeit(call, number=1)))
    return timeit.timeit(call, number=number) / number


def interleaved(timers: dict[str, Callable[[], float]]) -> dict[str, float]:
    """Median microseconds."""
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(REPEATS)]
    return {name: median(times[name] for times in rounds) * 1e6 for name in timers}


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))


def against_the_best(jobs: Callable[[int], Iterable[Job]], sizes: Iterable[int]) -> None:
    header("Job", "Rows", "Ours, ms", "Best other way", "Its ms", "Other ÷ ours")
    for rows in sizes:
        for job, ours, others in jobs(rows):
            took = interleaved({k: partial(seconds, x) for k, x in ({"": ours} | others).items()})
            best = min(others, key=took.__getitem__)
            mine, theirs = (
                f"{took[name] / 1000:,.{2 if took[name] < 10**4 else 0}f}" for name in ("", best)
            )
            row(job, f"{rows:,}", mine, best, theirs, f"{took[best] / took['']:.2f}")
