"""Time a shuffled epoch of the three workloads, for us and the alternatives in one run."""

import argparse
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from statistics import geometric_mean

from benchmarks import workloads
from benchmarks.contenders import Job
from benchmarks.race import LOOPS, Servers, files_in, race, serving
from benchmarks.timing import data_options, header, row

OURS = ["ours", "ours_default", "ours_cached"]
Times = Mapping[str, float]
Cells = dict[tuple[str, int], Times]
Ratios = Mapping[str, Callable[[Times], float]]


def measure(
    servers: Servers, args: argparse.Namespace, batches: Iterable[int], **options: object
) -> Cells:
    return {
        (name, batch): race(servers, Job(files_in(folder), batch, **options), args.repeats)
        for name, folder in workloads.ensure(args.data, args.scale, args.seed).items()
        for batch in batches
    }


def show(cells: Cells, ratios: Ratios) -> None:
    """Seconds an epoch, then `ratios`."""
    names = list(next(iter(cells.values())))
    header("Workload", "Batch", *names, *ratios)
    for cell, took in cells.items():
        row(*cell, *(f"{x:.2f}" for x in [*took.values(), *(f(took) for f in ratios.values())]))
    means = (geometric_mean(map(ratio, cells.values())) for ratio in ratios.values())
    row("geometric mean", *[""] * (1 + len(names)), *(f"{x:.2f}" for x in means))


def ratio(over: Iterable[str], under: str) -> Callable[[Times], float]:
    return lambda took: min(took[name] for name in over) / took[under]


def loops(args: argparse.Namespace) -> None:
    with serving([*OURS, *LOOPS, "decoding"]) as servers:
        cells = measure(servers, args, args.batches, framework=args.framework)
    versus = {f"best loop ÷ {name}": ratio(LOOPS, name) for name in OURS}
    show(cells, versus | {"ours ÷ decoding": ratio(["ours"], "decoding")})
    if args.chart:
        from benchmarks.chart import draw

        draw(cells, args.chart)


def frameworks(args: argparse.Namespace) -> None:
    for others, batches, options in [
        (["numpy", "tensorflow"], args.batches, {}),
        (["jax"], [4096], {"stack": True, "pad": 50}),
    ]:
        with serving([f"ours:{name}" for name in ["torch", *others]]) as servers:
            cells = measure(servers, args, batches, **options)
        show(cells, {f"{name} ÷ torch": ratio([f"ours:{name}"], "ours:torch") for name in others})


def peers(args: argparse.Namespace) -> None:
    pythons = dict(peer.split("=", 1) for peer in args.peer)
    with serving(["ours", *pythons], pythons) as servers:
        cells = measure(servers, args, [4096])
    show(cells, {f"{name} ÷ ours": ratio([name], "ours") for name in pythons})


def main() -> None:
    against = {compare.__name__: compare for compare in (loops, frameworks, peers)}
    parser = argparse.ArgumentParser(description=__doc__, parents=[data_options(repeats=7)])
    parser.add_argument("--against", choices=against, default="loops")
    parser.add_argument("--batches", type=int, nargs="+", default=[4096, 256])
    parser.add_argument("--framework", default="torch", help="of the comparison with the loops")
    parser.add_argument("--chart", type=Path, help="where to draw that comparison, as SVG")
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=PYTHON")
    args = parser.parse_args()
    against[args.against](args)


if __name__ == "__main__":
    main()
