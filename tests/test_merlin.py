"""Both directions with NVTabular and merlin-core 23.8 themselves. Run by `make test-merlin`."""

import json
import os
import subprocess
import sys
import textwrap

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import merlin_arrow as ma
from tests import stored
from tests.stored import exactly
from tests.support import ROOT

pytestmark = pytest.mark.merlin

ENVIRONMENT = ROOT / ".venv-merlin"
PREAMBLE = """
import json, warnings
warnings.simplefilter("ignore")
import merlin.io
from merlin.schema.io.tensorflow_metadata import TensorflowMetadata

def describe(schema):
    return {
        c.name: [c.dtype.name, c.shape.as_tuple, sorted(getattr(t, "value", t) for t in c.tags),
                 c.properties.get("domain")]
        for c in schema
    }
"""


def run(command, code, folder, **variables):
    """The JSON on the last line that `code` prints."""
    done = subprocess.run(
        [command, "-c", code],
        cwd=folder,
        capture_output=True,
        text=True,
        env=os.environ | variables,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def in_merlin(code, folder):
    return run(ENVIRONMENT / "bin" / "python", PREAMBLE + textwrap.dedent(code), folder)


def test_a_workflows_output_into_our_loader(tmp_path):
    rng = np.random.default_rng(0)
    raw = {
        "row": np.arange(500),
        "city": rng.choice(["Oslo", "Lima", "Åre", None], 500).tolist(),
        "rare": rng.zipf(1.5, 500),
        "history": [rng.integers(100, 140, n).tolist() for n in rng.integers(1, 9, 500)],
        "price": rng.random(500),
        "click": rng.integers(0, 2, 500).astype(np.uint8),
    }
    (tmp_path / "fit").mkdir()
    raw |= {"recent": raw["history"], "unpadded": raw["history"]}
    pq.write_table(pa.table(raw), tmp_path / "fit" / "raw.parquet")
    code = """
    import nvtabular as nvt, pandas as pd
    from nvtabular import ops
    frame = pd.read_parquet("raw.parquet")
    frame["recent"] = frame["recent"].map(lambda row: row.tolist())
    graph = (
        (["city"] >> ops.Categorify())
        + (["rare"] >> ops.Categorify(freq_threshold=3))
        + (["history"] >> ops.Categorify())
        + (["recent"] >> ops.ListSlice(0, 5, pad=True))
        + (["unpadded"] >> ops.Categorify() >> ops.ListSlice(0, 5, pad=True))
        + (["price"] >> ops.Normalize())
        + (["click"] >> ops.AddTags(["target"]))
        + ["row"]
    )
    result = nvt.Workflow(graph).fit_transform(nvt.Dataset(frame, cpu=True))
    result.to_parquet("out", out_files_per_proc=2)
    print(result.compute().sort_values("row").to_json(orient="records", double_precision=15))
    """
    expected = in_merlin(code, tmp_path / "fit")
    dataset = ma.read_parquet((tmp_path / "fit").rename(tmp_path / "moved") / "out")
    # On the CPU, ListSlice leaves rows that are arrays unpadded, and still calls them fixed.
    with pytest.raises(ma.SchemaError, match=r"'unpadded' has a list of .*part_0\.parquet, row"):
        dataset.collect()
    chosen = dataset.select(
        "row", "recent", "history", "city", "rare", tags=["continuous", "target"]
    )
    [(features, click)] = chosen.shuffle().batch(500).loader("torch", label="click")
    assert (features["recent"].shape, features["recent"].dtype) == ((500, 5), torch.int64)
    assert click.dtype == torch.uint8
    got = ma.table({**features, "click": click}).take(features["row"].argsort())
    assert got["price"].to_pylist() == pytest.approx([row["price"] for row in expected], abs=1e-12)
    for name in ("city", "rare", "history", "recent", "click"):
        assert got[name].to_pylist() == [row[name] for row in expected]
    for name in dataset.select(tags="categorical").schema.drop("unpadded").column_names:
        vocabulary = ma.Vocabulary.find(dataset.schema[name])
        assert vocabulary.encode(raw[name]).to_pylist() == got[name].to_pylist()


def test_our_output_into_merlins_dataset_and_loader(tmp_path):
    schema = [
        ma.ColumnSchema(
            "item", tags=["item_id", "categorical"], properties={"domain": {"min": 0, "max": 99}}
        ),
        ma.ColumnSchema("history", dims=(None, (1, 3)), tags="sequence"),
        ma.ColumnSchema("click", tags="target"),
    ]
    data = {
        "item": np.arange(100, dtype=np.int32),
        "history": [[i] * (1 + i % 3) for i in range(100)],
        "embedding": np.arange(400, dtype=np.float32).reshape(100, 4),
        "click": np.arange(100, dtype=np.int8) % 2,
    }
    ma.write_parquet(data, tmp_path / "data", schema=schema, row_group_rows=4)
    code = """
    from merlin.dataloader.torch import Loader
    dataset = merlin.io.Dataset("data", engine="parquet", cpu=True)
    with Loader(dataset, batch_size=100, shuffle=False) as loader:
        [(features, label)] = list(loader)
    arrays = {key: x.tolist() for key, x in {**features, "click": label}.items()}
    print(json.dumps([describe(dataset.schema), arrays]))
    """
    described, arrays = in_merlin(code, tmp_path)
    assert arrays == {key: x.tolist() for key, x in ma.convert(data, "numpy").items()}
    assert described == {
        "item": ["int32", [[0, None]], ["categorical", "id", "item"], {"min": 0, "max": 99}],
        "history": ["int64", [[0, None], [1, 3]], ["sequence"], None],
        "embedding": ["float32", [[0, None], 4], [], None],
        "click": ["int8", [[0, None]], ["target"], None],
    }


def test_merlin_reads_our_schemas_and_hands_them_back_whole(tmp_path):
    counts = {"one": (1, 1), "bounded": (0, 5), "three": (3, 3), "any": None}
    lists = [ma.ColumnSchema(name, dtype="int16", dims=(None, x)) for name, x in counts.items()]
    cube = ma.ColumnSchema(
        "cube",
        dtype="float16",
        dims=(None, None, 2, 3),
        properties={"domain": {"min": -0.5, "max": 0.1}},
    )
    schema = stored.table().schema + ma.Schema([*lists, cube, ma.ColumnSchema("bare")])
    schema.write(tmp_path / "ours.json", "merlin-json")
    schema.write(tmp_path / "schema.pbtxt")
    code = """
    schemas = [
        TensorflowMetadata.from_json_file("ours.json").to_merlin_schema(),
        TensorflowMetadata.from_proto_text_file(".").to_merlin_schema(),
    ]
    TensorflowMetadata.from_merlin_schema(schemas[0]).to_json_file(".", "back.json")
    TensorflowMetadata.from_merlin_schema(schemas[1]).to_proto_text_file(".", "back.pbtxt")
    print(json.dumps(list(map(describe, schemas))))
    """
    rows = [0, None]
    for described in in_merlin(code, tmp_path):
        assert described.pop("pair.1")[:3] == ["float64", [rows], []]
        assert described == {
            "item": ["int64", [rows], ["categorical", "id", "item"], {"min": 1, "max": 2**63 - 1}],
            "history": ["int64", [rows, [1, 50]], ["Mine", "sequence"], None],
            "embedding": ["float32", [rows, 2], ["embedding"], None],
            "seen": ["unknown", [rows], [], None],
            "price": ["unknown", [rows], [], None],
            "flag": ["int8", [rows], [], None],
            "pair.0": ["int8", [rows], [], None],
            "user.city": ["str", [rows], [], None],
            "one": ["int16", [rows, 1], [], None],
            "bounded": ["int16", [rows, [0, 5]], [], None],
            "three": ["int16", [rows, 3], [], None],
            "any": ["int16", [rows, rows], [], None],
            "cube": ["float16", [rows, rows, 2, 3], [], {"min": -0.5, "max": 0.1}],
            "bare": ["unknown", None, [], None],
        }
    for name in ("back.json", "back.pbtxt"):
        back = ma.Schema.read(tmp_path / name)
        # Merlin writes a string column without its type.
        assert exactly(back.drop("user")) == exactly(schema.drop("user"))


def test_nvtabular_encodes_with_our_vocabulary(tmp_path):
    vocabulary = ma.Vocabulary.fit({"city": ["Åre", "Lima", "Lima"]}, "city")
    vocabulary.write(tmp_path)
    code = """
    import nvtabular as nvt, pandas as pd
    encode = ["city"] >> nvt.ops.Categorify(vocabs={"city": "unique.city.parquet"})
    data = nvt.Dataset(pd.DataFrame({"city": ["Åre", None, "Pune", "Lima"]}), cpu=True)
    print(nvt.Workflow(encode).fit_transform(data).compute()["city"].tolist())
    """
    expected = vocabulary.encode(["Åre", None, "Pune", "Lima"]).to_pylist()
    assert in_merlin(code, tmp_path) == expected == [4, 1, 2, 3]


def test_a_table_does_not_follow_edits_to_a_frame_of_merlins_pandas(tmp_path):
    code = """
    import json, pandas as pd, merlin_arrow as ma
    frame = pd.DataFrame({"a": [1, 2], "b": pd.array([3, None], "Int64")})
    table = ma.table(frame)
    frame.iloc[0] = 9
    print(json.dumps([pd.__version__[0], table.to_pylist()]))
    """
    overlay = str(ENVIRONMENT / "overlay")
    found = run(sys.executable, textwrap.dedent(code), tmp_path, PYTHONPATH=overlay)
    assert found == ["2", [{"a": 1, "b": 3}, {"a": 2, "b": None}]]


def test_merlins_objects_are_taken_as_they_are(tmp_path):
    code = """
    import json, numpy as np, torch, merlin_arrow as ma
    from merlin.schema import ColumnSchema, Schema, Tags
    from merlin.table import TensorTable
    arrays = {"a": np.arange(2), "h__values": np.arange(3), "h__offsets": np.array([0, 1, 3])}
    schema = Schema([
        ColumnSchema("h", [Tags.ITEM_ID, "my"], {"domain": {"max": 4}}, "int32", dims=(2, (1, 4))),
        ColumnSchema("a", dtype=np.dtype(object)),
    ])
    tensors = TensorTable(arrays).as_tensor_type(torch.Tensor)
    table = ma.table(tensors, schema)
    shared = ma.convert(tensors, "numpy")["a"].ctypes.data == arrays["a"].ctypes.data
    print(json.dumps([table.to_pylist(), repr(table.schema["h"]), table["h"].backend, shared]))
    """
    overlay = {
        "PYTHONPATH": str(ENVIRONMENT / "overlay"),
        "DASK_DATAFRAME__QUERY_PLANNING": "False",
    }
    expected = ma.ColumnSchema(
        "h",
        dtype="int32",
        dims=(None, (1, 4)),
        tags=["item_id", "my"],
        properties={"domain": {"max": 4}},
    )
    assert run(sys.executable, textwrap.dedent(code), tmp_path, **overlay) == [
        [{"a": 0, "h": [0]}, {"a": 1, "h": [1, 2]}],
        repr(expected),
        "torch",
        True,
    ]
