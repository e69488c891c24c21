"""The benchmark data. Files use pyarrow's default writer settings, as users' files do."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FILES = 8
CARDINALITIES = [4, 14, 36, 63, 108, 155, 976, 1543, 2208, 7120, 7420, 11938, 12972]
CARDINALITIES += [17289, 20263, 39043, 403346, 585935, 2953546, 10, 3, 25641295]
CARDINALITIES += [38532951, 39664984, 39884406, 39979771]


def skewed_ids(rng: np.random.Generator, cardinality: int, size: int) -> np.ndarray:
    return (cardinality ** rng.random(size)).astype(np.int64) - 1


def tabular(rng: np.random.Generator, first: int, rows: int) -> pa.Table:
    """Click log shaped like Criteo: 13 floats, 26 ids, a label."""
    columns = {"row_id": np.arange(first, first + rows)}
    for i in range(13):
        columns[f"I{i}"] = np.log1p(skewed_ids(rng, 10 ** (2 + i % 4), rows)).astype(np.float32)
    for i, cardinality in enumerate(CARDINALITIES):
        columns[f"C{i}"] = skewed_ids(rng, cardinality, rows)
    columns["label"] = (rng.random(rows) < 0.03).astype(np.float32)
    return pa.table(columns)


def sequences(rng: np.random.Generator, first: int, rows: int) -> pa.Table:
    """Event histories: three ragged columns, about 20 events a row."""
    lengths = np.minimum(rng.geometric(1 / 20, rows), 200)
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    events = int(offsets[-1])
    ragged = {
        "item_id": skewed_ids(rng, 1_000_000, events),
        "category": skewed_ids(rng, 300, events).astype(np.int32),
        "dwell": rng.random(events, dtype=np.float32),
    }
    return pa.table(
        {"row_id": np.arange(first, first + rows), "user_id": skewed_ids(rng, 5_000_000, rows)}
        | {name: pa.ListArray.from_arrays(offsets, values) for name, values in ragged.items()}
        | {"label": (rng.random(rows) < 0.2).astype(np.float32)}
    )


def embeddings(rng: np.random.Generator, first: int, rows: int) -> pa.Table:
    """One 256-wide float32 embedding a row."""
    values = rng.standard_normal(rows * 256, dtype=np.float32)
    return pa.table(
        {
            "row_id": np.arange(first, first + rows),
            "embedding": pa.FixedSizeListArray.from_arrays(values, 256),
            "label": rng.integers(0, 100, rows),
        }
    )


WORKLOADS: dict[Callable[[np.random.Generator, int, int], pa.Table], int] = {
    tabular: 4_000_000,
    sequences: 2_000_000,
    embeddings: 600_000,
}


def ensure(root: Path, scale: float = 1.0, seed: int = 0) -> dict[str, Path]:
    """The folder of each workload, written if it is not there yet."""
    base = root / f"scale-{scale:g}-seed-{seed}"
    folders = {make.__name__: base / make.__name__ for make in WORKLOADS}
    if (base / "complete").exists():
        return folders
    rng = np.random.default_rng(seed)
    for make, total in WORKLOADS.items():
        folder = folders[make.__name__]
        folder.mkdir(parents=True, exist_ok=True)
        rows = int(total * scale) // FILES
        for part in range(FILES):
            pq.write_table(make(rng, part * rows, rows), folder / f"part_{part}.parquet")
    (base / "complete").touch()
    return folders
