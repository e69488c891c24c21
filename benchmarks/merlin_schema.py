"""Run in Merlin's environment: writes a wide schema, and then times merlin-core reading it."""

import sys
import time
from pathlib import Path

from merlin.schema import ColumnSchema, Schema
from merlin.schema.io.tensorflow_metadata import TensorflowMetadata

COLUMNS = 2000


def column(i: int) -> ColumnSchema:
    """As NVTabular describes a continuous column, an encoded one, and a list of ids."""
    if i % 3 == 0:
        return ColumnSchema(f"c{i}", ["continuous"], dtype="float32", dims=(None,))
    properties = {
        "cat_path": f".//categories/unique.c{i}.parquet",
        "domain": {"min": 0, "max": 100 + i, "name": f"c{i}"},
        "embedding_sizes": {"cardinality": 101 + i, "dimension": 16},
        "freq_threshold": 0,
        "max_size": 0,
        "num_buckets": None,
    }
    dims = (None,) if i % 3 == 1 else (None, (1, 20))
    return ColumnSchema(f"c{i}", ["categorical"], properties, "int64", dims=dims)


if __name__ == "__main__":
    folder = sys.argv[1]
    metadata = TensorflowMetadata.from_merlin_schema(Schema(list(map(column, range(COLUMNS)))))
    metadata.to_json_file(folder)
    metadata.to_proto_text_file(folder)
    print("ready", flush=True)
    for line in sys.stdin:
        is_json = Path(line.strip()).suffix == ".json"
        read = (
            TensorflowMetadata.from_json_file
            if is_json
            else TensorflowMetadata.from_proto_text_file
        )
        start = time.perf_counter()
        assert len(read(folder).to_merlin_schema()) == COLUMNS
        print(time.perf_counter() - start, flush=True)
