"""How `read_parquet` finds a schema, and reconciles it with the files."""

import shutil
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import merlin_arrow as ma
from tests.stored import NVTABULAR
from tests.support import write


def beside(folder, format="merlin-json", **column):
    folder.mkdir(parents=True, exist_ok=True)
    return ma.Schema([ma.ColumnSchema("x", **column)]).write(folder, format)


def tags(paths, **options):
    return sorted(ma.read_parquet(paths, **options).schema["x"].tags)


def test_nvtabular_output_needs_no_arguments(backend):
    dataset = ma.read_parquet(NVTABULAR / "fixed_and_dtypes" / "data")
    [batch] = dataset.batch(300).loader(backend)
    hist, u8 = np.asarray(batch["hist"]), np.asarray(batch["u8"])
    assert (hist.dtype, hist.shape, u8.dtype, u8.sum()) == (np.int64, (300, 5), np.uint8, 38427)
    assert dataset.select(tags="embedding").schema.first.is_ragged
    ragged = ma.read_parquet(NVTABULAR / "ragged" / "data").schema["price-list"]
    assert (ragged.dtype.name, ragged.shape) == ("float32", (None, (1, 10)))


@pytest.mark.parametrize(
    ("feature", "data", "dtype"),
    [
        ('"type": "INT", "annotation": {"extraMetadata": [{"dtype_item_size": 8}]}', x, name)
        for x, name in [
            (pa.array([200], pa.uint8()), "uint8"),
            (pa.array([300], pa.int64()), "int64"),
            ([True], "bool"),
            (["a"], "string"),
            (pa.array([1], pa.timestamp("ms")), "timestamp[ms]"),
            ([3.0], "int8"),
            ([None], "int8"),
        ]
    ]
    + [
        ('"type": "INT"', pa.array([1], pa.int16()), "int16"),
        ('"type": "INT"', [3.0], "int64"),
        ('"type": "FLOAT"', pa.array([0.5], pa.float32()), "float32"),
        ('"type": "FLOAT"', [2**53 + 1], "int64"),
        ('"type": "BYTES"', [b"\xff"], "binary"),
        (
            '"type": "FLOAT", "annotation": {"extraMetadata": [{"dtype_item_size": 32}]}',
            [0.5],
            "float32",
        ),
        ('"valueCount": {"min": 1, "max": 1}', [1], "int64"),
        ('"valueCount": {}', [[[1], []]], "int64"),
    ],
)
def test_merlins_dtypes_are_reconciled(feature, data, dtype, tmp_path):
    expected = pq.read_table(write(tmp_path / "a.parquet", {"x": data})).to_pylist()
    (tmp_path / "schema.json").write_text(f'{{"feature": [{{"name": "x", {feature}}}]}}')
    table = ma.read_parquet(tmp_path).collect()
    assert (table.schema["x"].dtype.name, table.to_pylist()) == (dtype, expected)


@pytest.mark.parametrize(
    ("column", "good", "bad", "error"),
    [
        ({"dtype": "int64"}, [1.0], [0.5], ma.ConversionError),
        ({"dtype": "int64"}, [1.0], [np.nan], ma.ConversionError),
        ({"dtype": "float32"}, [0.5], [0.1], ma.ConversionError),
        ({"dims": (None, 1)}, [1], [1, 2], ma.SchemaError),
        ({"dims": (None, (1, 2))}, [1], [], ma.SchemaError),
    ],
)
def test_data_that_contradicts_the_schema_is_located(column, good, bad, error, tmp_path):
    write(tmp_path / "a.parquet", {"x": [good] * 5})
    write(tmp_path / "b.parquet", {"x": [good] * 3 + [bad]}, row_group_size=2)
    beside(tmp_path, **column)
    for dataset in (ma.read_parquet(tmp_path), ma.read_parquet(tmp_path).shuffle()):
        with pytest.raises(error, match=r"'x' .*b\.parquet, row 3\)"):
            list(dataset.batch(2).loader())
    assert len(ma.read_parquet(tmp_path, schema=False).collect()) == 9


def test_the_callers_schema_overrides(tmp_path):
    write(tmp_path / "a.parquet", {"x": [[0.1]], "y": [1]})
    path = beside(tmp_path, dtype="float32", dims=(None, None), tags="embedding")
    asked = ma.ColumnSchema("x", dtype="float32", dims=(None, 1))
    table = ma.read_parquet(tmp_path, schema=[asked]).collect()
    assert (table.schema["x"], table["x"].values) == (asked.with_tags("embedding"), np.float32(0.1))
    assert tags(tmp_path, schema=[ma.ColumnSchema("x", tags="mine")]) == ["mine"]
    assert tags(tmp_path, schema=beside(tmp_path / "_other", tags="theirs")) == ["theirs"]
    beside(tmp_path, dims=(None,))
    with pytest.raises(ma.SchemaError, match=r"'x' is declared.*a\.parquet"):
        ma.read_parquet(tmp_path)
    path.write_text("{")
    with pytest.raises(ma.SchemaError, match=r"schema\.json"):
        ma.read_parquet(tmp_path)
    assert tags(tmp_path, schema=False) == tags(tmp_path, schema=["x", "y"]) == []


def test_a_merlin_schema_given_by_hand_keeps_unsigned_columns(tmp_path):
    folder = NVTABULAR / "fixed_and_dtypes" / "data"
    path = shutil.copy(folder / "part_0.parquet", tmp_path)
    table = ma.read_parquet(path, schema=folder / "schema.pbtxt").collect()
    assert table.to_pylist() == ma.read_parquet(folder).collect().to_pylist()[:150]


def test_the_footer_comes_first_then_each_schema_file(tmp_path):
    write(tmp_path / "a.parquet", {"x": [1]})
    for format in ("pbtxt", "merlin-json", "native"):
        beside(tmp_path, format, tags=format)
        assert (
            tags(tmp_path)
            == tags(tmp_path / "a.parquet")
            == tags(tmp_path / "*.parquet")
            == [format]
        )
    (tmp_path / "schema.json").write_text('[{"name": "x", "type": "INTEGER"}]')  # another program's
    assert tags(tmp_path) == ["merlin-json"]
    ma.write_parquet({"x": [1]}, tmp_path / "a.parquet", overwrite=True)
    assert tags(tmp_path) == []


def test_a_parent_folders_schema_is_not_taken(tmp_path):
    beside(tmp_path, tags="parent")
    write(tmp_path / "unrelated" / "a.parquet", {"x": [1]})
    write(tmp_path / "day=1" / "a.parquet", {"x": [1]})
    assert (tags(tmp_path / "unrelated"), tags(tmp_path / "day=1")) == ([], ["parent"])
    shutil.rmtree(tmp_path / "day=1")
    assert tags(tmp_path) == ["parent"]


def test_partitions_have_the_schemas_dtype(tmp_path):
    write(tmp_path / "x=007" / "a.parquet", {"y": [1]})
    beside(tmp_path, dtype="int32")
    assert ma.read_parquet(tmp_path).collect().to_dict()["x"].dtype == np.int32
    (tmp_path / "x=007").rename(tmp_path / "x=7")
    beside(tmp_path, dtype="string")
    assert ma.read_parquet(tmp_path).collect().to_pylist() == [{"y": 1, "x": "7"}]


def test_a_partition_names_the_nearest_float(tmp_path):
    write(tmp_path / "x=0.1" / "a.parquet", {"y": [1]})
    beside(tmp_path, dtype="float32")
    assert ma.read_parquet(tmp_path).collect()["x"].to_pylist() == [float(np.float32(0.1))]
    (tmp_path / "x=0.1").rename(tmp_path / "x=1e300")
    with pytest.raises(ma.ConversionError, match="float32 cannot"):
        ma.read_parquet(tmp_path).collect()


def test_schemas_that_disagree_raise(tmp_path):
    def part(name, length, most):
        column = ma.ColumnSchema(
            "x", dims=(None, (1, length)), properties={"domain": {"max": most}}
        )
        return ma.write_parquet({"x": [[1] * length]}, tmp_path / name, schema=[column])

    train, valid, other = part("train", 2, 9), part("valid", 3, 9), part("other", 2, 5)
    assert ma.read_parquet([train, valid]).collect().schema["x"].shape == (None, (1, 3))
    with pytest.raises(ma.SchemaError, match=r"train.*'max': 9.*other.*'max': 5"):
        ma.read_parquet([train, other])
    settled = [ma.ColumnSchema("x", properties={"domain": {"max": 9}})]
    assert len(ma.read_parquet([train, other], schema=settled).collect()) == 2


def test_a_footer_that_outlived_an_edit_changes_no_value(tmp_path):
    path = ma.write_parquet(
        {"x": [1]}, tmp_path / "a.parquet", schema=[ma.ColumnSchema("x", tags="a")]
    )
    table = pq.read_table(path)
    pq.write_table(table.set_column(0, table.field(0).with_type(pa.float64()), [[0.5]]), path)
    assert (ma.read_parquet(path).collect().to_pylist(), tags(path)) == ([{"x": 0.5}], ["a"])


def test_a_structs_tags_hold_for_its_fields(tmp_path):
    write(tmp_path / "a.parquet", {"x": [{"a": 1, "b": 2}], "y": [3]})
    beside(tmp_path, tags="user")
    assert ma.read_parquet(tmp_path).select(tags="user").schema.column_names == ["x.a", "x.b"]


@pytest.mark.parametrize(
    ("said", "rows"), [((None, None), [1, 2]), ((None,), [[datetime(2020, 1, 2)], []])]
)
def test_nvtabular_may_mistake_scalars_and_lists(said, rows, tmp_path):
    write(tmp_path / "a.parquet", {"x": rows})
    beside(tmp_path, dims=said, tags="item")
    assert (ma.read_parquet(tmp_path).collect()["x"].to_pylist(), tags(tmp_path)) == (
        rows,
        ["item"],
    )
    beside(tmp_path, "native", dims=said)
    with pytest.raises(ma.SchemaError, match="declared with the shape"):
        ma.read_parquet(tmp_path)


def test_a_list_with_bounds_is_not_taken_for_a_scalar(tmp_path):
    write(tmp_path / "a.parquet", {"x": [1, 2]})
    beside(tmp_path, dims=(None, (2, 5)))
    with pytest.raises(ma.SchemaError, match="declared with the shape"):
        ma.read_parquet(tmp_path)
