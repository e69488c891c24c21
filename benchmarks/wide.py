"""Time an epoch on data and options that are unlike the three workloads."""

import argparse

from benchmarks import shapes
from benchmarks.contenders import Job
from benchmarks.race import LOOPS, files_in, race, serving
from benchmarks.timing import data_options, header, row

OURS = ["ours", "ours_default"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, parents=[data_options(repeats=5)])
    parser.add_argument("--cases", nargs="+", default=[""], help="parts of their names")
    args = parser.parse_args()
    names = [name for name in shapes.CASES if any(part in name for part in args.cases)]
    folders = {name: shapes.ensure(args.data, name, args.scale, args.seed) for name in names}
    header("Case", "Ours, ms", "Default window", "Best loop", "Best loop ÷ ours", "÷ default")
    with serving(OURS + LOOPS) as servers:
        for name, folder in folders.items():
            job = Job(files_in(folder), 4096)._replace(**shapes.CASES[name].options)
            loops = ["pyarrow_loop"] if job.workers else LOOPS  # polars hangs in a forked worker
            took = race({x: servers[x] for x in OURS + loops}, job, args.repeats)
            times = [*(took[x] for x in OURS), best := min(took[x] for x in loops)]
            row(
                name,
                *(f"{x * 1000:,.{int(x < 0.01)}f}" for x in times),
                *(f"{best / took[x]:.2f}" for x in OURS),
            )


if __name__ == "__main__":
    main()
