import errno
import os
import shutil
import subprocess
import sys
import textwrap

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given

import merlin_arrow as ma
from merlin_arrow.io import atomic, encoder, writer
from merlin_arrow.pipeline import sinks
from tests import samples, stored
from tests.oracle import rows_of
from tests.stored import FORMAT_1, NVTABULAR, exactly
from tests.support import ROOT, ids, run_python, write

FORMATS = {"parquet": (ma.write_parquet, ma.read_parquet), "arrow": (ma.write_ipc, ma.read_ipc)}
ORACLES = {"parquet": pq.read_table, "arrow": lambda path: pa.ipc.open_file(path).read_all()}


@pytest.fixture(params=FORMATS)
def suffix(request):
    return request.param


def contents(folder):
    return {
        path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def numbered(start, stop):
    return {"id": np.arange(start, stop)}


@pytest.mark.parametrize("name", ["a.{}", "folder"])
def test_the_schema_and_the_rows_come_back(suffix, name, backend, tmp_path):
    save, load = FORMATS[suffix]
    table = stored.table()
    path = save(table.to(backend), tmp_path / name.format(suffix))
    back = load(path).collect()
    assert (exactly(back.schema), back.to_pylist()) == (exactly(table.schema), table.to_pylist())
    assert exactly(ma.Schema.read(path)) == exactly(table.schema)


def test_files_of_format_1_still_read(suffix):
    back, table = FORMATS[suffix][1](FORMAT_1 / f"table.{suffix}").collect(), stored.table()
    assert (exactly(back.schema), back.to_pylist()) == (exactly(table.schema), table.to_pylist())


def test_every_sample(suffix, tmp_path):
    save, load = FORMATS[suffix]
    for name, sample in samples.SAMPLES.items():
        table = ma.table({"x": sample})
        if (suffix, name) == ("parquet", "fixed of nothing"):
            with pytest.raises(ma.ConversionError, match="parquet cannot hold"):
                save(table, tmp_path / name)
            continue
        back = load(save(table, tmp_path / f"{name}.{suffix}")).collect()
        assert (back.schema, rows_of(back.to_arrow()["x"])) == (table.schema, rows_of(sample)), name


@given(array=samples.arrays())
def test_any_nesting(array, suffix, tmp_path_factory):
    save, load = FORMATS[suffix]
    path = save({"x": array}, tmp_path_factory.mktemp("x") / f"a.{suffix}", row_group_rows=4)
    assert rows_of(ORACLES[suffix](path)["x"]) == rows_of(array)
    assert rows_of(load(path).collect().to_arrow()["x"]) == rows_of(array)


@pytest.fixture
def split(monkeypatch):
    """Every column of every row group is encoded apart, and then joined."""
    monkeypatch.setattr(encoder, "_TASK_BYTES", 0)
    monkeypatch.setattr(encoder, "_CHUNK_BYTES", 0)
    monkeypatch.setattr(sinks, "usable_cores", lambda: 3)


@pytest.mark.parametrize("rows", [None, 1])
def test_a_file_joined_from_threads_is_the_file_of_one(rows, tmp_path, request):
    tables = [ma.table({"n": np.arange(len(x)), "x": x}) for x in samples.SAMPLES.values()]
    tables = [x for x in tables if not any(0 in column.shape[1:] for column in x.schema)]
    tables += [stored.table(), ma.table({f"c{i}": np.arange(17) % 2 for i in range(20)})]

    def written():
        for table in tables:
            yield ma.write_parquet(table, tmp_path / "a.pq", True, row_group_rows=rows).read_bytes()

    alone = list(written())
    request.getfixturevalue("split")
    assert list(written()) == alone


@pytest.mark.usefixtures("split")
@pytest.mark.parametrize("name", ["a.parquet", "folder"])
def test_an_error_on_an_encoding_thread_leaves_nothing(name, tmp_path, monkeypatch):
    def refuse(*_):
        raise MemoryError

    monkeypatch.setattr(encoder, "_leaves", refuse)
    with pytest.raises(MemoryError):
        ma.write_parquet(numbered(0, 30), tmp_path / name, row_group_rows=2)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.usefixtures("split")
def test_only_basic_encodings_are_used_and_all_readers_agree(tmp_path):
    rng, rows = np.random.default_rng(0), 20_000
    item = rng.integers(0, 10**6, rows)
    distinct = {
        "ends_wildly": np.append(item[4:], [-(2**63), 2**63 - 1, 0, -(2**63)]),
        "unsigned": item.astype(np.uint64) + 2**63,
        "time": item.astype("M8[us]"),
        "nullable": pa.array(item, mask=item % 3 == 0),
        "record": pa.StructArray.from_arrays([pa.array(item)], ["id"]),
        "history": pa.array(item[:, None].tolist()),
    }
    others = {
        "few": item % 100,
        "cycle": np.resize(item[:2000], rows),
        "hash": rng.integers(0, 2**63, rows),
        "float": rng.random(rows),
    }
    table = pa.table(distinct | others)
    path = ma.write_parquet(table, tmp_path / "a.parquet")
    chunks = pq.read_metadata(path).to_dict()["row_groups"][0]["columns"]
    assert {name for x in chunks for name in x["encodings"]} == {"PLAIN", "RLE", "RLE_DICTIONARY"}
    assert [x["path_in_schema"] for x in chunks if not x["has_dictionary_page"]] == ["float"]
    for back in (
        pq.read_table(path),
        pl.read_parquet(path).to_arrow(),
        duckdb.read_parquet(str(path)).to_arrow_table(),
        ma.read_parquet(path).collect().to_arrow(),
    ):
        assert back.cast(table.schema).equals(table)


def test_other_readers(tmp_path):
    rows = [{"e": [0.5, 1.5], "h": [1], "s": "a"}, {"e": [2.5, 3.5], "h": [], "s": None}]
    table = ma.table(rows, [ma.ColumnSchema("e", dims=(None, 2), tags="embedding")])
    folder = ma.write_parquet(table, tmp_path / "data", sidecars=["merlin-json"])
    assert (
        pl.read_parquet(folder / "*.parquet").to_dicts()
        == pq.read_table(folder).to_pylist()
        == rows
    )
    assert pd.read_parquet(folder)["e"][1].tolist() == rows[1]["e"]
    assert duckdb.read_parquet(f"{folder}/*.parquet").to_arrow_table().to_pylist() == rows
    assert ma.table(pq.read_table(folder)).schema == table.schema


def test_streams_are_regrouped_in_order(suffix, tmp_path):
    save, load = FORMATS[suffix]
    parts = (numbered(a, b) for a, b in [(0, 3), (3, 3), (3, 4), (4, 50)])
    folder = save(parts, tmp_path / "data", row_group_rows=2)
    names = sorted(path.name for path in folder.iterdir())
    assert names == [".merlin", *(f"part_{i:02}.{suffix}" for i in range(13)), "schema.pbtxt"]
    shuffled = load(folder).shuffle(seed=1, window=8).batch(7, drop_last=True)
    expected = ids(shuffled.loader())
    assert (len(set(expected)), expected == sorted(expected)) == (49, False)
    assert ids([load(save(shuffled, folder, overwrite=True)).collect()]) == expected
    reader = pa.table(numbered(0, 9)).to_reader(4)
    assert ids([load(save(reader, tmp_path / "reader")).collect()]) == list(range(9))


def test_row_groups_have_a_size_in_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "GROUP_BYTES", 4000)
    parts = ({"x": (np.zeros(30 * n, np.int8), np.arange(31) * n)} for n in [92] * 4 + [392] * 2)
    footer = pq.read_metadata(ma.write_parquet(parts, tmp_path / "a.parquet"))
    sizes = [footer.row_group(i).num_rows for i in range(footer.num_row_groups)]
    assert sizes == [40] * 3 + [10] * 6


def test_no_rows(suffix, tmp_path):
    save, load = FORMATS[suffix]
    empty = stored.table().slice(0, 0)
    again = load(save(load(save(empty, tmp_path / "a")), tmp_path / f"b.{suffix}"))
    assert (again.num_rows, exactly(again.collect().schema)) == (0, exactly(empty.schema))


@pytest.mark.parametrize(
    ("parts", "error", "cause"),
    [
        ([], ma.SchemaError, "no table"),
        ([{}], ma.SchemaError, "without columns"),
        ([{"a": [1]}, {"a": [0.5]}], ma.SchemaError, "a later one"),
        ([{"a": [1]}, {"a": [1], "b": [1]}], ma.SchemaError, "a later one"),
        ([{"a": torch.ones(1, requires_grad=True)}], ma.ConversionError, "detach=True"),
        (
            [ma.table({"a": [[1]]}, [ma.ColumnSchema("a", dims=(None, (0, 1)))]), {"a": [[1, 2]]}],
            ma.SchemaError,
            "list of 2",
        ),
    ],
)
def test_what_cannot_be_written_leaves_nothing(parts, error, cause, tmp_path):
    with pytest.raises(error, match=cause):
        ma.write_parquet(iter(parts), tmp_path / "data")
    assert list(tmp_path.iterdir()) == []


def failing():
    yield from (numbered(0, 10) for _ in range(3))
    raise ZeroDivisionError


@pytest.mark.parametrize("name", ["a.{}", "folder"])
@pytest.mark.parametrize("fault", ["source", "disk"])
def test_a_failed_write_leaves_the_earlier_data(suffix, name, fault, tmp_path, monkeypatch):
    def full(path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    save = FORMATS[suffix][0]
    path = save(numbered(0, 3), tmp_path / name.format(suffix))
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        save(numbered(0, 1), path)
    if fault == "disk":
        monkeypatch.setattr(atomic, "sync", full)
    with pytest.raises(OSError if fault == "disk" else ZeroDivisionError):
        save(numbered(0, 30) if fault == "disk" else failing(), path, True, row_group_rows=2)
    assert (contents(tmp_path), list(tmp_path.iterdir())) == (before, [path])


@pytest.mark.parametrize("can_exchange", [True, False])
def test_overwriting_replaces_the_data_set_and_nothing_else(can_exchange, tmp_path, monkeypatch):
    if not can_exchange:
        monkeypatch.setattr(atomic, "_RENAME_EXCHANGE", 0xFFFF)  # which the kernel refuses
    folder = shutil.copytree(NVTABULAR / "partitioned" / "data", tmp_path / "data")
    unrelated = ["README.md", "notes/a.txt", "day=1/_notes", ".merlin/mine", "_old/a.parquet"]
    for name in unrelated:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    (tmp_path / "link").symlink_to(folder)
    ma.write_parquet(numbered(0, 2), tmp_path / "link", overwrite=True)
    ours = [".merlin/schema.json", "part_0.parquet", "schema.pbtxt"]
    assert sorted(map(str, contents(folder))) == sorted(ours + unrelated)
    assert [(folder / name).read_text() for name in unrelated] == unrelated
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "link"]
    assert not (folder / "day=2").exists()


@pytest.mark.parametrize("name", ["users.parquet", "train/part_0.parquet", "_delta_log/0.json"])
def test_other_data_in_the_folder_is_never_replaced(name, tmp_path):
    write(tmp_path / "data" / name, {"a": [1]})
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=r"no part of the data set|with a log"):
        ma.write_parquet(numbered(0, 2), tmp_path / "data", overwrite=True)
    assert contents(tmp_path) == before


def test_other_files_are_never_replaced(tmp_path, monkeypatch):
    for name in ("notes.parquet", "notes"):
        (tmp_path / name).write_text("mine")
        with pytest.raises(FileExistsError, match="Move it away"):
            ma.write_parquet(numbered(0, 2), tmp_path / name, overwrite=True)
        assert (tmp_path / name).read_text() == "mine"
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    with pytest.raises(OSError, match="working folder"):
        ma.write_parquet(numbered(0, 2), ".")
    with pytest.raises(ValueError, match="local file system"):
        ma.write_parquet(numbered(0, 2), "s3://bucket/data")


def test_data_that_appears_during_a_write_is_not_replaced(tmp_path):
    def parts():
        yield numbered(0, 1)
        ma.write_parquet(numbered(5, 6), tmp_path / "data")

    with pytest.raises(FileExistsError):
        ma.write_parquet(parts(), tmp_path / "data")
    assert ids(ma.read_parquet(tmp_path / "data")) == [5]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.parquet", "folder"])
def test_a_crash_leaves_the_earlier_data_and_nothing_that_reads(name, tmp_path):
    path = ma.write_parquet(numbered(0, 3), tmp_path / name)
    code = """
    import os, sys, numpy as np, merlin_arrow as ma
    def parts():
        yield from ({"id": np.arange(10)} for _ in range(20))
        os.kill(os.getpid(), 9)
    ma.write_parquet(parts(), sys.argv[1], overwrite=True, row_group_rows=10)
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(code), path], cwd=ROOT)
    assert done.returncode == -9
    assert ids(ma.read_parquet(path)) == ids(ma.read_parquet(tmp_path)) == [0, 1, 2]
    [left] = set(tmp_path.iterdir()) - {path}
    with pytest.raises(ma.DataError):
        ma.read_parquet(left)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.parquet", "folder"])
def test_a_disk_that_takes_no_more(name, tmp_path):
    path = ma.write_parquet(numbered(0, 3), tmp_path / name)
    before = contents(tmp_path)
    code = """
    import resource, sys, numpy as np, merlin_arrow as ma
    ma.write_parquet
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    try:
        ma.write_parquet({"id": np.random.rand(100_000)}, sys.argv[1], overwrite=True)
    except OSError as error:
        print(error.errno)
    """
    assert (run_python(code, path), contents(tmp_path)) == (str(errno.EFBIG), before)


def test_ipc_is_mapped_and_batches_are_still_the_callers(tmp_path):
    path = ma.write_ipc({"id": np.arange(100_000)}, tmp_path / "a.arrow")
    dataset = ma.read_ipc(path)
    values = next(iter(dataset))["id"].values
    [mapped] = [line for line in open("/proc/self/maps") if str(path) in line]  # noqa: SIM115
    start, stop = (int(x, 16) for x in mapped.split()[0].split("-"))
    assert (start <= values.ctypes.data < stop, values.flags.writeable) == (True, False)
    for batch in dataset.batch(1000).loader("torch"):
        batch["id"].zero_()
    assert ids(dataset) == list(range(100_000))
    path.write_bytes(b"")
    with pytest.raises(ma.DataError, match="changed"):
        dataset.collect()


def test_ipc_files_of_other_programs(tmp_path):
    frame = pd.DataFrame({"id": [0, 1], "s": pd.Categorical(["a", "b"])}, index=[7, 3])
    for day in "123":
        (tmp_path / f"day={day}").mkdir()
    feather.write_feather(pa.table(frame), tmp_path / "day=1" / "lz4.feather", chunksize=1)
    pl.DataFrame({"s": ["c"], "id": [2]}).write_ipc_stream(tmp_path / "day=2" / "a.arrow")
    pl.DataFrame({"id": [3], "s": [None]}).write_ipc(tmp_path / "day=3" / "a.arrow")
    expected = {"id": [0, 1, 2, 3], "s": ["a", "b", "c", None], "day": [1, 1, 2, 3]}
    assert ma.read_ipc(tmp_path).collect().to_arrow().to_pydict() == expected
    assert (
        sorted(ma.read_ipc(tmp_path, "day").shuffle().collect()["day"].to_pylist())
        == expected["day"]
    )
    write(tmp_path / "day=3" / "b.arrow", {"id": [4]})
    with pytest.raises(ma.DataError, match=r"b\.arrow cannot be read as Arrow IPC"):
        ma.read_ipc(tmp_path)


def test_damaged_ipc_buffers_raise(tmp_path):
    path = ma.write_ipc({"s": ["a" * 77, "b" * 11]}, tmp_path / "a.arrow")
    good, bad = (np.array([0, middle, 88]).tobytes() for middle in (77, 2**40))
    path.write_bytes(path.read_bytes().replace(good, bad))
    with pytest.raises(ma.DataError, match=r"a\.arrow"):
        ma.read_ipc(path).collect()


@pytest.mark.parametrize(
    "name", ["2023.parquet", "data_2023.parquet", "part_0.backup.parquet", "part_1_labels.parquet"]
)
def test_a_name_that_only_resembles_a_parts_is_not_replaced(name, tmp_path):
    for x in ("0.parquet", "data_0.parquet", name):
        write(tmp_path / "data" / x, {"a": [1]})
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=f"no part of the data set.*{name}"):
        ma.write_parquet(numbered(0, 2), tmp_path / "data", overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "pattern",
    [
        "{}.parquet",
        "0000000{}.parquet",
        "data_{}.parquet",
        "part.{}.parquet",
        "part-{}.arrow",
        "part-0000{}-3f2a9c1e-77b0-4c1d-9e55-0a1b2c3d4e5f-c000.snappy.parquet",
        "part-0000{}-3f2a9c1e-77b0-4c1d-9e55-0a1b2c3d4e5f.c000.gz.parquet",
        "0123456789abcdef0123456789abcdef-{}.parquet",
        "{}.0123456789abcdef0123456789abcdef.parquet",
    ],
)
def test_other_writers_parts_are_replaced(pattern, tmp_path):
    for number in range(2):
        write(tmp_path / "data" / pattern.format(number), {"a": [1]})
    ma.write_parquet(numbered(0, 2), tmp_path / "data", overwrite=True, sidecars=[])
    assert os.listdir(tmp_path / "data") == ["part_0.parquet"]


@pytest.mark.parametrize("name", ["a.parquet", "folder"])
def test_a_schema_in_the_place_of_overwrite_replaces_nothing(name, tmp_path):
    path = ma.write_parquet(numbered(0, 2), tmp_path / name)
    with pytest.raises(TypeError, match="True or False, not a Schema"):
        ma.write_parquet(numbered(5, 6), path, ma.Schema([ma.ColumnSchema("id")]))
    assert ids(ma.read_parquet(path)) == [0, 1]


def test_later_tables_are_held_to_the_first_ones_dtypes(suffix, tmp_path):
    save, load = FORMATS[suffix]
    rows = [{"n": 1, "s": "a", "l": [1.5]}, {"n": None, "s": None, "l": []}]
    assert load(save(([row] for row in rows), tmp_path / "a")).collect().to_pylist() == rows
    parts = [{"a": torch.ones(1, dtype=torch.bfloat16)}, {"a": torch.tensor([1.2345])}]
    with pytest.raises(ma.SchemaError, match="a later one"):
        save(iter(parts), tmp_path / "b")


@pytest.mark.parametrize("codec", ["bz2", "uncompressed"])
def test_an_unknown_compression_is_refused_with_the_known_ones(codec, tmp_path):
    with pytest.raises(ValueError, match=f"one of .*'zstd'.*, not '{codec}'"):
        ma.write_parquet(numbered(0, 2), tmp_path / "data", compression=codec)
