"""Parquet to shuffled batches, checked against pyarrow: `python main_job.py FRAMEWORK`.

It needs only an installed package, writes into the current folder, and prints where the package is.
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import merlin_arrow as ma

ROWS, WIDTH, BATCH = 80_000, 64, 4096  # enough bytes for polars to decode them


def clicks():
    rng = np.random.default_rng(0)
    offsets = np.concatenate([[0], np.cumsum(rng.integers(0, 9, ROWS))])
    embeddings = rng.random(ROWS * WIDTH, np.float32)
    return pa.table(
        {
            "id": np.arange(ROWS),
            "history": pa.ListArray.from_arrays(offsets, rng.integers(0, 10**6, offsets[-1])),
            "embedding": pa.FixedSizeListArray.from_arrays(embeddings, WIDTH),
        }
    )


def tensors(rows):
    rows = rows.combine_chunks().to_batches()[0]
    return {
        "id": rows["id"].to_numpy(),
        "history__values": rows["history"].flatten().to_numpy(),
        "history__offsets": np.cumsum([0, *rows["history"].value_lengths().to_pylist()]),
        "embedding": rows["embedding"].flatten().to_numpy().reshape(-1, WIDTH),
    }


def checked_order(loader, source, framework):
    order = []
    for batch in loader:
        ids = np.asarray(batch["id"])
        assert len(ids) == min(BATCH, ROWS - len(order))
        expected = tensors(source.take(ids))
        assert batch.keys() == expected.keys()
        for key, array in batch.items():
            assert type(array).__module__.startswith(framework), key
            assert np.array_equal(np.asarray(array), expected[key]), key
        order += ids.tolist()
    assert order != sorted(order) == list(range(ROWS))
    return order


def main(framework):
    source, folder = clicks(), Path("data")
    folder.mkdir()
    for start in (0, ROWS // 2):
        pq.write_table(source.slice(start, ROWS // 2), folder / f"{start}.parquet")
    # Merlin's schema file, so that protobuf and the code generated for it must work together.
    (folder / "schema.pbtxt").write_text(
        'feature { name: "id" type: INT annotation { tag: "item_id" } }'
    )
    dataset = ma.read_parquet(folder)
    assert dataset.schema.select_by_tag("item_id").column_names == ["id"]
    loader = dataset.shuffle(seed=0).batch(BATCH).loader(framework)
    assert checked_order(loader, source, framework) != checked_order(loader, source, framework)
    assert "polars" in sys.modules
    print(ma.__file__)


if __name__ == "__main__":
    main(sys.argv[1])
