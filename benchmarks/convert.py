"""Time conversions and table verbs against Merlin's TensorTable and against plain code."""

import argparse
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

import merlin_arrow as ma
from benchmarks.merlin_table import numpy_dict
from benchmarks.timing import Job, against_the_best, header, interleaved, row, seconds


def against_merlin(python: str) -> None:
    header("Columns", "Call", "µs", "Merlin ÷ this", "This ÷ `from_numpy`")
    command = [python, "-m", "benchmarks.merlin_table"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:

        def merlin(ragged: int) -> float:
            print(ragged, file=peer.stdin, flush=True)
            return float(peer.stdout.readline())

        for ragged in (0, 3):
            data = numpy_dict(ragged)
            calls = {
                "`from_numpy` alone": lambda d: {k: torch.from_numpy(x) for k, x in d.items()},
                "`ma.convert`": lambda d: ma.convert(d, "torch"),
                "`ma.table(…).to(…).to_dict()`": lambda d: ma.table(d).to("torch").to_dict(),
            }
            timers = {name: partial(seconds, partial(call, data)) for name, call in calls.items()}
            took = interleaved(timers | {"Merlin": partial(merlin, ragged)})
            for name, time in took.items():
                ratios = took["Merlin"] / time, time / took["`from_numpy` alone"]
                label = "40 flat" + f", {ragged} ragged" * bool(ragged)
                row(label, name, f"{time:.0f}", *(f"{x:.1f}" for x in ratios))


def sharing() -> None:
    header("Sharing a column, µs", "1 MB", "1 GB")
    tensors = [torch.zeros(size // 4) for size in (10**6, 10**9)]
    pairs = [("numpy", "torch"), ("arrow", "torch")]
    for source, target in pairs + [
        ("torch", to) for to in ("tensorflow", "jax", "pandas", "polars")
    ]:
        given = [ma.convert(tensor, source) for tensor in tensors]
        timers = {i: partial(seconds, partial(ma.convert, x, target)) for i, x in enumerate(given)}
        row(f"{source} to {target}", *(f"{x:.1f}" for x in interleaved(timers).values()))


def jobs(seed: int, rows: int) -> Iterator[Job]:
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, 50, rows)
    offsets = np.append(0, lengths.cumsum())
    values = rng.integers(0, 10**6, offsets[-1])
    arrays = [part.copy() for part in np.split(values, offsets[1:-1])]
    nested = [part.tolist() for part in arrays]

    def by_arrow(series: pd.Series) -> object:
        array = pa.array(series)
        return [torch.tensor(x.to_numpy()) for x in (array.values, array.offsets)]

    def by_numpy(flatten: Callable[[pd.Series], np.ndarray], series: pd.Series) -> object:
        ends = np.cumsum([0, *map(len, series)])
        return torch.from_numpy(flatten(series)), torch.from_numpy(ends)

    for kind, cells, flatten in (
        ("arrays", arrays, lambda series: np.concatenate(series.to_numpy())),
        ("lists", nested, lambda series: np.fromiter(chain.from_iterable(series), np.int64)),
    ):
        frame = pd.DataFrame({"x": cells})
        plain = {
            "pyarrow": partial(by_arrow, frame["x"]),
            "numpy": partial(by_numpy, flatten, frame["x"]),
        }
        yield f"pandas {kind} to torch", partial(ma.convert, frame, "torch"), plain

    def assign_by_mask() -> np.ndarray:
        out = np.zeros((rows, 50), values.dtype)
        out[np.arange(50) < np.diff(offsets)[:, None]] = values
        return out

    table = ma.table({"x": (values, offsets)})
    in_torch, in_tf = table.to("torch"), table.to("tensorflow")
    jagged, ragged = (t.to_dict(ragged="native")["x"] for t in (in_torch, in_tf))
    yield "pad, numpy", partial(table.pad, 50), {"mask assignment": assign_by_mask}
    plain = {"to_padded_tensor": partial(jagged.to_padded_tensor, 0, (rows, 50))}
    yield "pad, torch", partial(in_torch.pad, 50), plain
    yield (
        "pad, TensorFlow",
        partial(in_tf.pad, 50),
        {"to_tensor": partial(ragged.to_tensor, shape=(None, 50))},
    )

    wide = ma.table(numpy_dict(3, rows, flat=10))
    arrow, order, keep = wide.to_arrow(), rng.permutation(rows), rng.random(rows) < 0.5
    yield "take", partial(wide.take, order), {"pyarrow": partial(arrow.take, order)}
    yield "filter", partial(wide.filter, keep), {"pyarrow": partial(arrow.filter, keep)}
    yield (
        "concat",
        partial(ma.concat, [wide] * 4),
        {"pyarrow": lambda: pa.concat_tables([arrow] * 4).combine_chunks()},
    )
    yield "to pandas", wide.to_pandas, {"pyarrow": arrow.to_pandas}
    frame = pd.DataFrame(numpy_dict(0, rows))
    plain = {"torch.tensor": lambda: {k: torch.tensor(x.to_numpy()) for k, x in frame.items()}}
    yield "pandas numbers to torch", partial(ma.convert, frame, "torch"), plain


def import_time() -> None:
    code = "import pyarrow; from time import time; t = time(); import merlin_arrow; print(time()-t)"
    with TemporaryDirectory() as cache:  # for the bytecode that an installed package has
        command = [sys.executable, "-E", "-X", f"pycache_prefix={cache}", "-c", code]
        took = interleaved({"": lambda: float(subprocess.check_output(command))})
    print(f"\nimport merlin_arrow, after pyarrow: {took[''] / 1000:.0f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("merlin", help="the Python of an environment that has merlin-core")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    against_merlin(args.merlin)
    sharing()
    against_the_best(partial(jobs, args.seed), (256, 200_000))
    import_time()
