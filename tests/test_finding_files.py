import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import merlin_arrow as ma
from tests.support import ids, write, write_ids


def read(paths, **options):
    return ma.read_parquet(paths, **options).collect().to_arrow().to_pydict()


def test_file_list_glob_and_folder(tmp_path):
    folder = write_ids(tmp_path / "a [b] é*", [1] * 12)
    assert read(folder)["id"] == read(str(folder))["id"] == list(range(12))
    assert read(folder / "part_1?.parquet")["id"] == [10, 11]
    assert read(folder / "part_3.parquet")["id"] == [3]
    assert read([folder / "part_3.parquet", folder / "part_[12].parquet"])["id"] == [3, 1, 2]
    assert read(set(folder.iterdir()))["id"] == read(tmp_path / "**")["id"] == list(range(12))


@pytest.mark.parametrize("pattern", ["", "*", "**/*"])
def test_a_spark_folder(tmp_path, pattern):
    write(tmp_path / "000000_0", {"id": [0]})
    write(tmp_path / "part-00001-c000.snappy.parquet", {"id": [1]})
    write(tmp_path / "_temporary" / "0" / "part-00002.parquet", {"id": [2]})
    for name in ["_SUCCESS", ".000000_0.crc", "README.md", "schema.pbtxt", "SHA256SUMS", "a.md5"]:
        (tmp_path / name).write_text("# not data")
    assert read(tmp_path / pattern) == {"id": [0, 1]}


@pytest.mark.parametrize("content", [b"", b"a,b\n1,2\n", b"PAR1 and then nothing"])
def test_any_other_unreadable_file_raises(tmp_path, content):
    write_ids(tmp_path, [1])
    (tmp_path / "notes.csv").write_bytes(content)
    with pytest.raises(ma.DataError, match=r"notes\.csv cannot be read"):
        ma.read_parquet(tmp_path)


def test_nothing_to_read(tmp_path):
    for missing in (tmp_path / "absent", tmp_path / "*.parquet", ""):
        with pytest.raises(FileNotFoundError):
            ma.read_parquet(missing)
    (tmp_path / "_SUCCESS").touch()
    with pytest.raises(ma.DataError, match="no data files"):
        ma.read_parquet(tmp_path)


def test_links_are_followed_but_not_in_circles(tmp_path):
    write_ids(tmp_path / "elsewhere", [2])
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "link").symlink_to(tmp_path / "elsewhere")
    assert read(tmp_path / "data")["id"] == [0, 1]
    (tmp_path / "elsewhere" / "back").symlink_to(tmp_path / "data")
    with pytest.raises(ma.DataError, match="links back"):
        ma.read_parquet(tmp_path / "data")


@pytest.mark.parametrize(
    ("name", "log"), [("Delta", "_delta_log/0.json"), ("Iceberg", "metadata/v1.metadata.json")]
)
@pytest.mark.parametrize("path", ["", "t", "t/data", "t/data/day=1", "t/data/*/*.parquet"])
def test_table_formats_are_refused(tmp_path, name, log, path):
    file = write(tmp_path / "t/data/day=1/a.parquet", {"id": [1]})
    (tmp_path / "t" / log).parent.mkdir()
    (tmp_path / "t" / log).write_text("{}")
    with pytest.raises(ma.DataError, match=f"{name} format"):
        ma.read_parquet(tmp_path / path)
    assert read([file]) == {"id": [1]}


@pytest.mark.parametrize(
    ("folders", "values"),
    [
        (["-1", "2", "10"], [-1, 2, 10]),
        (["7", "00123"], ["7", "00123"]),
        (["1", str(2**63)], ["1", str(2**63)]),
        (["1", "__HIVE_DEFAULT_PARTITION__"], [1, None]),
        (["a%2Fb%20c", "é", ""], ["a/b c", "é", ""]),
    ],
)
def test_hive_values(tmp_path, folders, values):
    root = tmp_path / "run=3"
    for i, folder in enumerate(folders):
        write(root / f"k={folder}" / "_n=1" / "a.parquet", {"id": [i] * 3}, row_group_size=2)
    for paths in (root, root / "*/*/*.parquet", list(root.iterdir())):
        got = read(paths)
        assert list(got) == ["id", "k", "_n"]
        assert got["k"] == [values[i] for i in got["id"]]
    for window in (1, 4):
        keys = ma.read_parquet(root).select("k").shuffle(window=window).collect()["k"].to_pylist()
        assert sorted(keys, key=str) == sorted(values * 3, key=str)


def test_a_schema_makes_hive_values_integers(tmp_path):
    write(tmp_path / "month=01" / "a", {"id": [0]})
    schema = ma.Schema([ma.ColumnSchema("month", dtype="int8")])
    assert read(tmp_path, schema=schema)["month"] == [1]


def test_a_partition_column_stored_in_the_files_keeps_its_type(tmp_path):
    write(tmp_path / "k=1" / "a", {"k": ["1"], "id": [0]})
    assert read(tmp_path) == {"k": ["1"], "id": [0]}


def test_uneven_partitioning_raises(tmp_path):
    write(tmp_path / "k=1" / "a", {"id": [0]})
    write(tmp_path / "stray.parquet", {"id": [1]})
    with pytest.raises(ma.DataError, match=r"partitioned by \['k'\].*stray"):
        ma.read_parquet(tmp_path)


@pytest.mark.parametrize(
    ("index", "kept"),
    [
        (pd.Index([9, 4, 7]), {}),
        (pd.RangeIndex(3), {}),
        (pd.Index([9, 4, 7], name="key"), {"key": [9, 4, 7]}),
        (pd.RangeIndex(10, 4, -2, name="key"), {"key": [10, 8, 6]}),
    ],
)
def test_pandas_indexes(tmp_path, index, kept):
    pd.DataFrame({"id": np.arange(3)}, index=index).to_parquet(tmp_path / "a", row_group_size=2)
    assert read(tmp_path) == {"id": [0, 1, 2], **kept}
    for batch in ma.read_parquet(tmp_path).shuffle(window=1).batch(1):
        assert all(batch[k].to_pylist() == [v[ids([batch.to_dict()])[0]]] for k, v in kept.items())


def test_odd_names_are_not_patterns(tmp_path, polars_reads):
    columns = {"a.b": [1], "^a.*$": [2], "*": [[3]], "": [4], "a b é": pa.array([5.0])}
    assert read(write(tmp_path / "[x].parquet", columns)) == pa.table(columns).to_pydict()
    assert polars_reads
