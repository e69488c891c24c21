"""Pipelines whose batches must be the same on any device as numpy's are."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import merlin_arrow as ma
from tests.gpus import downloaded

ROWS = 50
DATA = pa.table(
    {
        "id": np.arange(ROWS),
        "small": pa.array([None if i % 7 == 0 else i for i in range(ROWS)], pa.uint16()),
        "flag": np.arange(ROWS) % 3 == 0,
        "vector": pa.FixedSizeListArray.from_arrays(np.arange(ROWS * 3, dtype=np.float16), 3),
        "history": [[i, None, -i][: i % 4] for i in range(ROWS)],
        "deep": [[[i] * (i % 3)] * (i % 4) for i in range(ROWS)],
        "nothing": pa.array([[]] * ROWS, pa.list_(pa.int8())),
        "word": [f"w{i}" for i in range(ROWS)],
        "words": [[f"w{i}"] * (i % 3) for i in range(ROWS)],
    }
)
MASKED = {"mask": ["small", "history", "words"]}
FEW = ("id", "small", "flag", "vector")
# Each is the verbs that follow the cache, and the options of the loader.
CASES = {
    "every layout": (lambda x: x.shuffle(seed=1).batch(12), MASKED),
    "a rank": (lambda x: x.select(FEW).shuffle(window=9).shard(1, 3).batch(4), {"fill": 9}),
    "stacked": (
        lambda x: x.select(FEW).limit(41).repeat(2).batch(8, drop_last=True),
        {"stack": {"both": ["id", "small"]}, "fill": 0},
    ),
    "steps": (
        lambda x: x.select("id", "history").filter(pc.field("id") > 5).pad(3).batch(16),
        {"fill": 0},
    ),
    "a map of batches": (lambda x: x.select("id").batch(16).map(lambda t: t), {}),
}


def compared(case, backend, device, is_cached):
    """The batches of two epochs, which have been checked."""
    verbs, options = CASES[case]
    data = ma.dataset(DATA)
    want = verbs(data).loader("numpy", **options)
    got = verbs(data.cache(device=device) if is_cached else data).loader(backend, device, **options)
    pairs = [pair for _ in range(2) for pair in zip(got, want, strict=True)]
    assert pairs
    for batch, expected in pairs:
        assert list(batch) == list(expected)
        for key, array in batch.items():
            host = np.asarray(downloaded(array))
            if host.dtype == object:
                host, expected[key] = host.astype(bytes), expected[key].astype(bytes)
            np.testing.assert_array_equal(host, expected[key], key, strict=True)
    return [batch for batch, _ in pairs]
