"""Bad files, paths and arguments give an error that names the cause, and never skipped rows."""

import json
import os
import re
from functools import reduce

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import merlin_arrow as ma
from merlin_arrow.cli import main
from merlin_arrow.errors import MOST_LEVELS
from merlin_arrow.io import decoder
from tests import nonsense
from tests.support import ids, write

ROWS = {"id": np.arange(100)}
READERS = {"parquet": ma.read_parquet, "ipc": ma.read_ipc}


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def encoded(kind, columns=ROWS, **options):
    """The bytes of a file with ten rows in a group."""
    table, sink = pa.table(columns), pa.BufferOutputStream()
    if kind == "parquet":
        pq.write_table(table, sink, row_group_size=10, **options)
    else:
        with (pa.ipc.new_file if kind == "ipc" else pa.ipc.new_stream)(sink, table.schema) as file:
            file.write_table(table, max_chunksize=10)
    return sink.getvalue().to_pybytes()


def saved(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def replaced(data, old, new, nth=0):
    at = [match.start() for match in re.finditer(re.escape(old), data)][nth]
    return data[:at] + new + data[at + len(old) :]


def without_last_batch(stream):
    messages = list(pa.ipc.MessageReader.open_stream(stream))[:-1]
    return b"".join(message.serialize().to_pybytes() for message in messages)


def refusal(capsys, *arguments):
    """The command's one line of error."""
    assert main(list(map(str, arguments))) == 3
    [line] = capsys.readouterr().err.splitlines()
    return line


PARQUET, IPC, STREAM = map(encoded, ("parquet", "ipc", "stream"))
FIRST_BATCH = np.int64(8 + len(pa.ipc.read_message(STREAM).serialize())).tobytes()
# In the footer's Thrift, a tag byte comes before each field, and an integer is stored doubled.
DAMAGED = {
    "empty": ("parquet", b"", "it is empty"),
    "text": ("parquet", b"id\n1\n2\n3\n4\n", "does not start as that format does"),
    "pointer": ("parquet", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "cut": ("parquet", PARQUET[:-100], "magic bytes not found in footer"),
    "no middle": ("parquet", PARQUET[:4] + PARQUET[1000:], "cannot be read as parquet"),
    "zeroed": ("parquet", PARQUET[:4] + bytes(500) + PARQUET[504:], "page header"),
    "lost group": ("parquet", replaced(PARQUET, b"\x16\x14\x26", b"\x16\0\x26", -1), "add up"),
    "type": ("parquet", replaced(PARQUET, b"\x1c\x15\x04\x19", b"\x1c\x15\x02\x19"), "two types"),
    "levels": ("parquet", replaced(PARQUET, b"\x15\x04\x25\x02", b"\x15\x04\x25\0"), "histogram"),
    "cut file": ("ipc", IPC[:-100], "Not an Arrow file"),
    "lost batch": (
        "ipc",
        replaced(IPC, b"\x0a\0\0\0" + FIRST_BATCH, b"\x09\0\0\0" + FIRST_BATCH),
        "leaves out",
    ),
    "cut in a batch": ("ipc", STREAM[:-20], "cannot be read as Arrow IPC"),
    "cut after a batch": ("ipc", without_last_batch(STREAM), "no end marker"),
    "two streams": ("ipc", STREAM * 2, "more after its end marker"),
}


@pytest.mark.parametrize("case", DAMAGED)
def test_a_damaged_file_is_named_with_the_cause(case, tmp_path, capsys):
    kind, data, cause = DAMAGED[case]
    saved(tmp_path / "data" / "a", encoded(kind))
    path = saved(tmp_path / "data" / "b", data)
    with pytest.raises(ma.DataError, match=cause) as raised:
        list(READERS[kind]("data").batch(8).loader())
    assert str(path) in str(raised.value)
    assert refusal(capsys, "load", "data", "--to", "numpy").startswith("error: ")


@pytest.mark.parametrize(
    ("read", "data", "advice"),
    [
        (ma.read_parquet, IPC, "it is Arrow IPC. Use read_ipc"),
        (ma.read_parquet, STREAM, "it is Arrow IPC. Use read_ipc"),
        (ma.read_ipc, PARQUET, "it is parquet. Use read_parquet"),
    ],
    ids=["file", "stream", "parquet"],
)
def test_the_other_reader_is_named(read, data, advice, tmp_path):
    with pytest.raises(ma.DataError, match=advice):
        read(saved(tmp_path / "a", data))


@pytest.mark.parametrize("write", [pl.DataFrame.write_ipc, pl.DataFrame.write_ipc_stream])
@pytest.mark.parametrize("compression", ["uncompressed", "zstd"])
@pytest.mark.parametrize("rows", [0, 3])
def test_another_writers_ipc_is_not_taken_for_damaged(write, compression, rows):
    write(pl.DataFrame({"id": np.arange(rows), "x": np.ones(rows)}), "a", compression=compression)
    assert ids(ma.read_ipc("a")) == list(range(rows))


@pytest.mark.timeout(20)
@pytest.mark.parametrize("read", [*READERS.values(), ma.Schema.read, ma.Vocabulary.read])
def test_paths_that_hold_no_data(read, tmp_path, capsys):
    for missing in ("nowhere", "", "~nobody of that name"):
        with pytest.raises(FileNotFoundError):
            read(missing)
    with pytest.raises(ma.DataError, match="no data files"):
        read(".")
    os.mkfifo("pipe")
    for path in ("pipe", "."):
        with pytest.raises(ma.DataError, match="pipe is not a regular file"):
            read(path)
    assert "not a regular file" in refusal(capsys, "inspect", "pipe")


@pytest.mark.parametrize("kind", READERS)
@pytest.mark.parametrize("name", ["a b [1] (2) {3}", "dé 数据 #%20", "~draft", "latin-1 \udce9"])
def test_odd_paths_work(kind, name, polars_reads, capsys):
    getattr(ma, f"write_{kind}")(ROWS, name)
    assert ids(READERS[kind](name).cache(f"{name}.cache")) == list(range(100))
    assert ma.Schema.read(name).column_names == ["id"]
    assert len(ma.Vocabulary.read(ma.Vocabulary([5, 6]).write(f"{name}.words"))) == 2
    assert main(["inspect", name, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["rows"] == 100


def test_no_url_or_empty_path_is_taken_for_a_local_folder():
    schema = ma.Schema(["id"])
    for store in (ma.dataset(ROWS).cache, ma.Vocabulary([1]).write, schema.write):
        with pytest.raises(ma.DataError, match="not a local path"):
            store("memory://bucket/name")
        with pytest.raises(FileNotFoundError, match="empty"):
            store("")
    assert not os.listdir()


@pytest.mark.parametrize(("folder", "cause"), [("k=%E9", "not UTF-8"), ("k=1/k=2", "two values")])
def test_partitions_that_have_no_one_value(folder, cause, tmp_path):
    write(tmp_path / folder / "a", ROWS)
    with pytest.raises(ma.DataError, match=cause):
        ma.read_parquet(tmp_path)


@pytest.mark.parametrize("kind", READERS)
def test_odd_column_names_work(kind, tmp_path):
    names = ["a.b", "a", "a b", "x__values", "y__values", "y__offsets", "", "é\x1b[31m", "^.*$"]
    columns = {name: [i, -1] for i, name in enumerate(names)}
    dataset = READERS[kind](saved(tmp_path / "a", encoded(kind, columns)))
    [batch] = dataset.filter(pc.field("a b") > 0).shuffle().batch(2).loader()
    assert {name: x.tolist() for name, x in batch.items()} == {x: columns[x][:1] for x in names}
    assert pq.read_table(ma.write_parquet(dataset, "b.parquet")).to_pydict() == columns


@pytest.mark.parametrize(
    "columns", [{"a": [[1]], "a__values": [1]}, {"a": [{"b": 1}], "a.b": [1]}], ids=["key", "field"]
)
def test_names_that_collide_raise(columns, tmp_path):
    with pytest.raises(ma.SchemaError, match="Rename one"):
        ma.read_parquet(write(tmp_path / "a", columns)).batch(1).loader()


def test_names_and_properties_stay_text():
    text = "<script>\x1b[2J\u202e"
    described = ma.ColumnSchema(text, tags=text, properties={text: text})
    table = ma.table({text: [text]}, [described])
    for shown in (described, table.schema, table, table[text], ma.Vocabulary([1], name=text)):
        assert repr(shown).replace("\n", "").isprintable()
        assert "<script" not in getattr(shown, "_repr_html_", str)()
    with pytest.raises(ma.Error) as raised:
        table.cast("int8")
    assert str(raised.value).isprintable()


@pytest.mark.parametrize("window", [None, 4])
def test_a_file_that_is_rewritten_while_it_is_decoded(window, tmp_path, monkeypatch):
    path, completed = saved(tmp_path / "a", PARQUET), decoder.Decoder.completed

    def rewriting(*arguments):
        os.utime(path, (1, 1))
        return completed(*arguments)

    monkeypatch.setattr(decoder.Decoder, "completed", rewriting)
    with pytest.raises(ma.DataError, match="changed"):
        ma.read_parquet(path).shuffle(window=window).limit(1).collect()


def test_a_damaged_cache_is_written_again(tmp_path):
    path, dataset = tmp_path / "cache", ma.dataset(ROWS)
    dataset.cache(path)
    good, before = path.read_bytes(), path.stat()
    dataset.cache(path)
    assert path.stat().st_ino == before.st_ino
    path.write_bytes(replaced(good, np.int64([76, 77]).tobytes(), bytes(16)))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert ids(dataset.cache(path)) == list(range(100))


@pytest.mark.parametrize(
    "change", [{"steps": 3}, {"steps": 2.5}, {"batch_size": 20}, {"even": "no"}, {"steps": "2"}]
)
def test_a_damaged_state_skips_no_rows(change):
    loader = ma.dataset(ROWS).batch(10).loader()
    state = loader.state_dict(steps=2)
    with pytest.raises(ma.StateError, match="damaged"):
        loader.load_state_dict(state | {"phases": [state["phases"][0] | change]})
    assert ids(loader) == list(range(100))


@pytest.mark.parametrize("number", [float, np.int64, np.array])
def test_a_state_resumes_however_its_numbers_were_stored(number):
    loader = ma.dataset(ROWS).batch(10).loader()
    text = json.dumps(loader.state_dict(steps=2))
    loader.load_state_dict(json.loads(text, parse_int=lambda digits: number(int(digits))))
    assert ids(loader) == list(range(20, 100))


@pytest.mark.parametrize("ending", [b"\r", b"\r\n"])
def test_a_comment_in_a_schema_ends_with_its_line(ending):
    path = ma.Schema(["a", "b"]).write("schema.pbtxt")
    path.write_bytes(path.read_bytes().replace(b"\n", ending))
    assert ma.Schema.read(path).column_names == ["a", "b"]


def test_damaged_vocabularies(tmp_path):
    good = ma.Vocabulary([1234567, 7654321]).write("good").read_bytes()
    text = encoded("parquet", {"word": ["abcd"]}, compression="none", write_statistics=False)
    for data, cause in (
        (good[:-50], "magic bytes"),
        (replaced(good, b"\x87\xd6\x12", b"\x88\xd6\x12"), "checksum"),
        (replaced(text, b"abcd", b"abc\xff"), "UTF8"),
        (encoded("parquet", {"word": [5, 5]}), "repeated"),
    ):
        with pytest.raises(ma.Error, match=cause):
            ma.Vocabulary.read(saved(tmp_path / "unique.word.parquet", data))


WRAPPERS = {
    "lists": lambda x: [x],
    "records": lambda x: {"a": x},
    "both": lambda x: {"a": x} if isinstance(x, list) else [x],
}


def nested(kind, levels):
    return reduce(lambda inner, _: WRAPPERS[kind](inner), range(levels), 1)


@pytest.mark.parametrize("kind", WRAPPERS)
def test_the_deepest_nesting_survives_both_formats(kind):
    rows = [nested(kind, MOST_LEVELS)]
    described = ma.ColumnSchema("b", properties={"p": rows[0]})
    table = ma.table({"a": rows, "b": [1]}, [described])
    for format, read in READERS.items():
        stored = read(getattr(ma, f"write_{format}")(table, format, sidecars="native")).shuffle()
        assert stored.collect().to_pylist() == [{"a": rows[0], "b": 1}]
        assert stored.schema["b"].properties == described.properties


@pytest.mark.parametrize("kind", WRAPPERS)
@pytest.mark.parametrize("levels", [MOST_LEVELS + 1, 5000])
def test_deeper_nesting_is_refused(kind, levels, tmp_path):
    value = nested(kind, levels)
    makers = [
        lambda: ma.table({"a": [value]}),
        lambda: ma.column([value]),
        lambda: ma.ColumnSchema("a", properties={"p": value}),
        lambda: ma.Shape([None] * (1 + levels)),
    ]
    if levels == MOST_LEVELS + 1:
        makers.append(lambda: ma.table(pa.table({"a": [value]})))
        makers.append(lambda: ma.read_parquet(write(tmp_path / "a", {"a": [value]})))
    for make in makers:
        with pytest.raises(ma.SchemaError, match="more than 32 levels"):
            make()


@pytest.mark.parametrize(
    ("array", "buffer"),
    [
        (pa.array(["a", "b", "c"]), 1),
        (pa.array(["a", "b", "c"]).dictionary_encode(), 1),
        (pa.array([[1], [2], [3]]), 1),
        (pa.array([[1], [2], [3]], pa.list_view(pa.int8())), 1),
        (pa.array([["a"], ["b"], ["c"]]), 3),
    ],
    ids=["strings", "codes", "lists", "views", "inner strings"],
)
def test_arrow_data_that_points_outside_itself_is_refused(array, buffer):
    np.frombuffer(array.buffers()[buffer], np.int32, 2)[1] = 2**30
    with pytest.raises(ma.SchemaError, match="'bad'"):
        ma.table({"bad": array})


def test_a_number_is_not_taken_for_offsets():
    with pytest.raises(ma.SchemaError, match="offsets of 'a'"):
        ma.table({"a__values": [1, 2, 3, 4], "a__offsets": 2})


@pytest.mark.timeout(120)
def test_nonsense_arguments(tmp_path):
    """They may be taken for what Python takes them for, but raise nothing that is unusual."""
    usual = (ma.Error, TypeError, ValueError, OverflowError, FileNotFoundError, FileExistsError)
    unusual, tried = [], set()
    for name, function, given, use in nonsense.calls(tmp_path):
        use(function(*given))
        refused = 0
        for parameter, label, call in nonsense.spoiled(function, given):
            try:
                use(call())
            except usual:
                refused += 1
            except Exception as error:
                if isinstance(error, IndexError) and name.endswith((".slice", ".take", "__")):
                    continue
                unusual.append(f"{name}({parameter}={label}): {error!r}")
        assert refused or name.endswith(("to_arrow", "to_pandas", "to_polars", "__")), name
        tried.add(function)
    assert not unusual
    public = [getattr(module, x) for module in (ma, ma.metrics, ma.ops) for x in module.__all__]
    functions = {x for x in public if callable(x) and not isinstance(x, type)}
    assert functions - tried == {ma.available_backends}
