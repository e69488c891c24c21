"""Reconciling and decoding files."""

import os
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow.parquet import encryption

import merlin_arrow as ma
from tests import oracle, samples
from tests.support import ids, workers, write, write_ids

PLAIN_LISTS = [pa.list_, pa.large_list]
STORABLE = [kind for kind in samples.LEAVES if "view" not in str(kind)]


def check_shuffled_read(array, data, backend):
    """Write `array` in files, and read it shuffled, against pyarrow's reading of those files."""
    group, window, size = data.draw(st.tuples(*[st.integers(1, 9)] * 3))
    with tempfile.TemporaryDirectory() as folder:
        first, files = 0, []
        for i, chunk in enumerate(array.chunks or [pa.array([], array.type)]):
            columns = {"id": np.arange(first, first + len(chunk)), "x": chunk}
            files.append(write(Path(folder) / f"{i}.parquet", columns, row_group_size=group))
            first += len(chunk)
        stored = pa.concat_tables(pq.ParquetFile(file).read() for file in files)
        dataset = ma.read_parquet(folder)
        dataset = dataset.shuffle(1, window) if data.draw(st.booleans()) else dataset
        collected = dataset.collect().to_arrow()
        order = collected["id"].to_pylist()
        assert sorted(order) == list(range(len(array)))
        expected = stored.take(pa.array(order, "int64"))
        assert oracle.rows_of(collected) == oracle.rows_of(expected)
        batches = list(dataset.batch(size).loader(backend, mask=["id", "x"]))
        assert len(batches) == -(-len(array) // size)
        for i, batch in enumerate(batches):
            oracle.assert_tensors(batch, expected.slice(i * size, size), backend)


@given(array=samples.arrays(samples.types(STORABLE, lists=PLAIN_LISTS)), data=st.data())
def test_any_nesting(array, data, backend):
    check_shuffled_read(array, data, backend)


def test_every_sample_side_by_side(tmp_path, backend):
    unstorable = ("run-end", "dictionary of views", "fixed of nothing")
    path = write(tmp_path / "a", {k: x for k, x in samples.SAMPLES.items() if k not in unstorable})
    stored = pq.read_table(path)
    batches = ma.read_parquet(path).batch(2).loader(backend, mask=stored.column_names)
    for start, batch in zip((0, 2, 4), batches, strict=True):
        oracle.assert_tensors(batch, stored.slice(start, 2), backend)


def test_polars_agrees_with_pyarrow(polars_reads):
    leaves = [*samples.NUMBERS, *samples.TIMES, pa.bool_()]

    @given(samples.arrays(samples.types(leaves, ("list", "fixed"), PLAIN_LISTS)), st.data())
    def check(array, data):
        check_shuffled_read(array, data, "torch")

    check()
    assert len(polars_reads) > 50


@pytest.mark.parametrize(
    "options",
    [
        {"version": "1.0"},
        {"version": "2.4"},
        {"coerce_timestamps": "ms"},
        {"use_deprecated_int96_timestamps": True},
        {"store_schema": False},
        {"use_compliant_nested_type": False},
    ],
    ids=str,
)
def test_polars_agrees_where_the_stored_type_differs(tmp_path, polars_reads, options):
    times = [pa.timestamp(unit, zone) for unit in ("s", "ns") for zone in (None, "+02:00")]
    for kind in [*times, pa.duration("s"), pa.duration("us"), pa.uint32(), pa.uint64()]:
        column = pa.array([3 * 10**9, None], kind)
        for array in (column, pa.FixedSizeListArray.from_arrays(column, 1)):
            path = write(tmp_path / "a", {"x": array}, **options)
            expected = pq.read_table(path, coerce_int96_timestamp_unit="us")
            assert ma.read_parquet(path).collect().to_arrow().equals(expected)
    assert polars_reads


@pytest.mark.parametrize("window", [None, 70_000, 9_000])
@pytest.mark.parametrize("size", [4096, 50_001])
def test_many_blocks_and_buckets(tmp_path, window, size):
    rng, rows = np.random.default_rng(0), 140_000
    offsets = np.concatenate([[0], np.cumsum(rng.integers(0, 9, rows))])
    source = pa.table(
        {
            "id": np.arange(rows),
            "byte": pa.array(rng.integers(0, 9, rows, np.int8), mask=rng.random(rows) < 0.1),
            "triple": pa.FixedSizeListArray.from_arrays(rng.integers(0, 9, rows * 3, np.int8), 3),
            "wide": pa.FixedSizeListArray.from_arrays(rng.random(rows * 40, np.float32), 40),
            "short": pa.ListArray.from_arrays(offsets, np.arange(offsets[-1])),
            "long": pa.ListArray.from_arrays(offsets * 9, np.arange(offsets[-1] * 9)),
            "text": pa.array(np.arange(rows)).cast("string"),
        }
    )
    path = write(tmp_path / "a", source, row_group_size=70_000, compression="none")
    dataset = ma.read_parquet(path)
    batches = list((dataset.shuffle(window=window) if window else dataset).batch(size))
    assert [len(batch) for batch in batches] == [size] * (rows // size) + [rows % size]
    got = ma.concat(batches).to_arrow().cast(source.schema)
    assert got.sort_by("id").equals(source)
    assert got.equals(source) == (window is None)


def test_harmless_differences_between_files(tmp_path):
    strict = pa.schema([("id", "int64", False), ("s", "string"), ("l", pa.list_(pa.int8()))])
    files = [
        pa.table({"id": [0], "s": [None], "l": [[]], "r": [None]}),
        pa.table({"id": [1], "s": ["a"], "l": [[1]]}, strict).append_column(
            "r", [[{"a": 1, "b": "x"}]]
        ),
        pa.table(
            {
                "r": [{"b": "y", "a": 2}],
                "l": pa.array([[2]], pa.large_list(pa.int8())),
                "s": pa.array(["b"]).dictionary_encode(),
                "id": [2],
            }
        ),
        pa.table(
            {
                "id": [3],
                "s": pa.array(["c"], "large_string"),
                "l": [None],
                "r": [{"a": 3, "b": None}],
            }
        ),
        pa.table({"id": pa.array([], "double")}),
    ]
    for i, table in enumerate(files):
        write(tmp_path / f"{i}.parquet", table)
    expected = [row for table in files for row in table.to_pylist()]
    dataset = ma.read_parquet(tmp_path)
    assert dataset.collect().to_pylist() == expected
    assert sorted(dataset.shuffle().collect().to_pylist(), key=lambda row: row["id"]) == expected
    assert dataset.select("r.b").collect()["r.b"].to_pylist() == [None, "x", "y", None]
    assert ma.read_parquet(tmp_path, "r.a").collect()["r.a"].to_pylist() == [None, 1, 2, 3]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"x": pa.array([1], "int32")}, r"'x' is int64 in .*0\.parquet, but int32 in .*1\.parquet"),
        ({"x": [[1]]}, r"int64 in .*, but list<\w+: int64> in"),
        ({}, r"'x' is int64 in .*0\.parquet, but is missing from .*1\.parquet"),
        ({"x": [1], "y": [1]}, r"'y' is int64 in .*1\.parquet, but is missing from .*0\.parquet"),
    ],
)
def test_real_conflicts_are_reported_at_once(tmp_path, other, message):
    write(tmp_path / "0.parquet", {"id": [0], "x": [1]})
    write(tmp_path / "1.parquet", {"id": [1], **other})
    with pytest.raises(ma.SchemaError, match=message):
        ma.read_parquet(tmp_path)
    assert ids(ma.read_parquet(tmp_path, columns=["id"]).batch(2).loader()) == [0, 1]


def overwrite_chunk(path, column, junk, skip=0):
    chunk = pq.read_metadata(path).row_group(0).column(column)
    with open(path, "r+b") as file:
        file.seek(chunk.data_page_offset + skip)
        file.write(junk)


@pytest.mark.parametrize("window", [2, 100])
def test_only_selected_columns_are_decoded(tmp_path, window, polars_reads):
    path = write(tmp_path / "a", {"bad": range(9), "s": [{"bad": 1, "id": i} for i in range(9)]})
    for column in (0, 1):
        overwrite_chunk(path, column, b"\xff" * 12)
    dataset = ma.read_parquet(path).shuffle(window=window)
    assert sorted(dataset.select("s.id").collect()["s.id"].to_pylist()) == list(range(9))
    for name in ("bad", "s"):
        with pytest.raises(ma.DataError, match=str(path)):
            dataset.select(name).collect()
    assert not workers()


def test_one_side_of_a_map(tmp_path):
    path = write(tmp_path / "a", {"m": samples.SAMPLES["map"]})
    values = ma.read_parquet(path).select("m.value").collect()["m.value"]
    assert values.to_pylist() == [[1, None], None, [], [3], [4]]


@pytest.mark.parametrize("window", [100, 1000])
@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("use_dictionary", [False, True])
def test_page_checksums_are_verified(tmp_path, polars_reads, window, version, use_dictionary):
    options = {
        "compression": "none",
        "data_page_version": version,
        "use_dictionary": use_dictionary,
    }
    plain = write(tmp_path / "plain", {"id": np.arange(1000)}, **options)
    summed = write(
        tmp_path / "summed", {"id": np.arange(1000)}, write_page_checksum=True, **options
    )
    assert len(ma.read_parquet([plain, summed]).collect()) == 2000
    assert polars_reads == [plain]
    overwrite_chunk(summed, 0, b"\1", skip=500)
    with pytest.raises(ma.DataError, match=r"summed.*checksum"):
        ma.read_parquet(summed).shuffle(window=window).collect()


@pytest.mark.parametrize("change", [os.remove, lambda path: write(path, {"id": range(50, 99)})])
def test_a_file_that_changes_raises(tmp_path, change):
    loader = ma.read_parquet(write_ids(tmp_path, [4, 4])).batch(4).loader()
    change(tmp_path / "part_1.parquet")
    with pytest.raises(ma.DataError, match=r"part_1\.parquet"):
        list(loader)


@pytest.mark.parametrize("plaintext_footer", [False, True])
def test_encrypted_files_raise(tmp_path, plaintext_footer):
    class Keys(encryption.KmsClient):
        def wrap_key(self, key, master):
            return key.hex()

    settings = encryption.EncryptionConfiguration(
        "footer", column_keys={"key": ["b"]}, plaintext_footer=plaintext_footer
    )
    factory = encryption.CryptoFactory(lambda _: Keys())
    properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), settings)
    path = write(tmp_path / "a", {"a": [1], "b": [2]}, encryption_properties=properties)
    with pytest.raises(ma.DataError, match="encrypted"):
        ma.read_parquet(path)


def test_a_declared_schema_is_applied_and_checked(tmp_path):
    write(tmp_path / "0.parquet", {"h": [[1.0, 2.0]] * 3, "id": range(3)})
    history = ma.ColumnSchema("h", dtype="int64", is_list=True, is_ragged=False, tags="sequence")
    dataset = ma.read_parquet(tmp_path, schema=ma.Schema([history])).select(tags="sequence")
    batch = dataset.batch(2).loader().peek()
    assert (batch["h"].tolist(), batch["h"].dtype) == ([[1, 2]] * 2, np.int64)
    for row, error in [([3.0], ma.SchemaError), ([3.0, 0.5], ma.ConversionError)]:
        write(
            tmp_path / "1.parquet",
            {"h": [[1.0, 2.0]] * 5 + [row], "id": range(6)},
            row_group_size=2,
        )
        with pytest.raises(error, match=r"'h' .*1\.parquet, row 5\)"):
            ma.read_parquet(tmp_path, schema=ma.Schema([history])).shuffle().collect()
    with pytest.raises(ma.SchemaError, match="Did you mean 'id'"):
        ma.read_parquet(tmp_path, schema=ma.Schema(["idd"]))


def test_null_rows_empty_rows_and_null_elements_stay_distinct(tmp_path):
    fixed = pa.array([None, [1, 2, 3], None], pa.list_(pa.float32(), 3))
    source = pa.table({"fixed": fixed, "ragged": [None, [], [5, None]]})
    path = write(tmp_path / "a", ma.table(source).to("torch").to_arrow())
    assert ma.read_parquet(path).collect().to_pylist() == source.to_pylist()


@pytest.mark.parametrize("statistics", [True, False])
def test_a_null_in_a_later_row_group(tmp_path, backend, statistics):
    path = write(
        tmp_path / "a", {"id": [2**53 + 1, None, 7]}, row_group_size=1, write_statistics=statistics
    )
    dataset = ma.read_parquet(path).batch(1)
    batches = list(dataset.loader(backend, mask="id"))
    assert [np.asarray(batch["id"]).dtype for batch in batches] == [np.int64] * 3
    assert ids(batches) == [2**53 + 1, 0, 7]
    assert ids(dataset.loader(backend, fill=-1)) == [2**53 + 1, -1, 7]
    if statistics:
        with pytest.raises(ma.NullError, match=r"'id' has a null \(.*a, row group 1\)"):
            dataset.loader(backend)
    else:
        loader = dataset.loader(backend)
        with pytest.raises(ma.NullError, match=r"'id' has a null \(.*a, row 1\)"):
            list(loader)


def test_a_file_without_rows(tmp_path, backend):
    dataset = ma.read_parquet(write(tmp_path / "a", {"x": pa.array([], pa.list_(pa.int8(), 2))}))
    assert dataset.shuffle().collect().to(backend).to_dict()["x"].shape == (0, 2)
    loader = dataset.shuffle().batch(4).loader(backend)
    assert (len(loader), list(loader)) == (0, [])
    with pytest.raises(ma.DataError, match="empty"):
        loader.peek()
