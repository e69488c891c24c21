"""Time whole commands, start-up included, against plain scripts that do the same job."""

import argparse
import compileall
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow.parquet as pq

import merlin_arrow as ma
from benchmarks import workloads
from benchmarks.timing import header, row

COMMAND = [sys.executable, "-m", "merlin_arrow"]
_START = "import glob, json, sys; files = sorted(glob.glob(sys.argv[1] + '/*.parquet'))\n"
_LOAD = """
import warnings; warnings.simplefilter("ignore")
from benchmarks import contenders
for batch in contenders.{}(contenders.Job(files, 4096)): pass
"""
_POLARS_RANGES = """
import polars as pl
frame, wanted = pl.scan_parquet(files), {}
for name, dtype in frame.collect_schema().items():
    values = pl.col(name)
    if dtype == pl.List:
        wanted[name + " lengths"] = values.list.len()
    wanted[name] = values.explode() if dtype.is_nested() else values
ends = [pl.struct(a=x.min(), b=x.max()).alias(name) for name, x in wanted.items()]
print(frame.select(ends).collect(engine="streaming").to_dicts())
"""
_ARROW_RANGES = """
import pyarrow as pa, pyarrow.compute as pc, pyarrow.parquet as pq
for file in files:
    for values in pq.ParquetFile(file).read().columns:
        if pa.types.is_list(values.type):
            print(pc.min_max(pc.list_value_length(values)))
        print(pc.min_max(pc.list_flatten(values) if values.type.num_fields else values))
"""
_SCIKIT_LEARN = """
import polars as pl
from sklearn.metrics import log_loss, roc_auc_score
frame = pl.read_parquet(files, columns=["label", "score"])
label, score = frame["label"].to_numpy(), frame["score"].to_numpy()
print(roc_auc_score(label, score), log_loss(label, score))
"""
_POLARS_METRICS = """
import polars as pl
label, score = pl.col("label").cast(pl.Float64), pl.col("score").cast(pl.Float64)
hits = label.sum()
auc = ((pl.col("score").rank() * label).sum() - hits * (hits + 1) / 2) / hits / (pl.len() - hits)
loss = -pl.when(label == 1).then(score).otherwise(1 - score).log().mean()
print(pl.scan_parquet(files).select(auc=auc, log_loss=loss).collect())
"""
_RANGES = {"polars": _POLARS_RANGES, "pyarrow": _ARROW_RANGES}


def seconds(command: list[object]) -> float:
    start = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def prepared(root: Path, scale: float) -> dict[str, Path]:
    """The workloads with a schema beside each that bounds every column, and scores."""
    folders = workloads.ensure(root, scale)
    scores = folders["tabular"].with_name("scores")
    if not scores.exists():
        for folder in folders.values():
            seconds([*COMMAND, "schema", "infer", folder, "-o", f"{folder}.json", "--overwrite"])
        rng = np.random.default_rng(0)
        score = rng.uniform(0.01, 0.99, int(10_000_000 * scale)).astype(np.float32)
        ma.write_parquet(
            {"label": np.float32(rng.random(len(score)) < score), "score": score}, scores
        )
    return folders | {"scores": scores}


def jobs(name: str, folder: Path) -> dict[str, tuple[list[object], dict[str, str]]]:
    """Our arguments, and the scripts. Checking bounds takes the same pass as finding them."""
    if name == "scores":
        options = ["--label", "label", "--score", "score", "--metrics", "auc,log_loss"]
        return {"evaluate": (options, {"scikit-learn": _SCIKIT_LEARN, "polars": _POLARS_METRICS})}
    window = pq.read_metadata(folder / "part_0.parquet").num_rows  # the loops mix one file
    loops = {x: _LOAD.format(f"{x}_loop") for x in ("polars", "pyarrow")}
    return {
        "load": (["--to", "torch", "--window", window], loops),
        "validate": (["--schema", f"{folder}.json"], _RANGES),
        "schema infer": ([], _RANGES),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", help="commands")
    args = parser.parse_args()
    compileall.compile_dir(Path(ma.__file__).parent, quiet=1)  # as installing it does
    header("Command", "Data", "Ours, s", "Scripts, s", "Best script ÷ ours")
    for name, folder in prepared(args.data, args.scale).items():
        for job, (options, scripts) in jobs(name, folder).items():
            if args.only and job not in args.only:
                continue
            commands = {k: [sys.executable, "-c", _START + x, folder] for k, x in scripts.items()}
            commands[""] = [*COMMAND, *job.split(), folder, *options]
            rounds = [{k: seconds(x) for k, x in commands.items()} for _ in range(args.repeats)]
            took = {k: median(times[k] for times in rounds) for k in commands}
            ours, shown = took.pop(""), ", ".join(f"{k} {took[k]:.2f}" for k in scripts)
            row(f"`{job}`", name, f"{ours:.2f}", shown, f"{min(took.values()) / ours:.2f}")


if __name__ == "__main__":
    main()
