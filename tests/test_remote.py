"""Remote storage. The oracle is the same files on a local disk, read by pyarrow or by us."""

import itertools
import os
import pickle
import threading
import time
import traceback
import uuid
from types import SimpleNamespace

import fsspec
import numpy as np
import pyarrow.fs as pafs
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.local import LocalFileSystem

import merlin_arrow as ma
from benchmarks.remote import ENVIRONMENT, KEY, REGION, SECRET, client, s3_server, upload
from merlin_arrow.io import footer, storage
from merlin_arrow.io.urls import Locator
from tests.support import ids, run_python, write, write_ids


class Watched(LocalFileSystem):
    """Local files taken for remote ones. Records each range, and lets `on_read` alter it."""

    cachable = False

    def __init__(self):
        super().__init__()
        self.ranges, self.listed, self.on_read = [], [], lambda data: data

    def cat_file(self, path, start=None, end=None):
        self.ranges.append((os.path.basename(path), start, end))
        return self.on_read(super().cat_file(path, start, end))

    def ls(self, path, **options):
        self.listed.append(os.path.basename(path))
        return super().ls(path, **options)

    def fetched(self):
        return sum(stop - start for _, start, stop in self.ranges)


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(storage, "PAUSES", (0.001,) * len(storage.PAUSES))


@pytest.fixture(scope="module")
def endpoint():
    with pytest.MonkeyPatch.context() as patch, s3_server() as address:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        yield address


def s3_url(endpoint, path):
    user = f"{KEY}:{SECRET}"
    return f"s3://{user}@{path}?scheme=http&endpoint_override={endpoint}&region={REGION}"


@pytest.fixture(
    params=[
        "memory URL",
        "pyarrow",
        pytest.param("S3 URL", marks=pytest.mark.slow),
        pytest.param("S3", marks=pytest.mark.slow),
    ]
)
def remote(request, tmp_path, tmp_path_factory):
    """`push()` copies `tmp_path` to remote storage, and `open(path)` reads a part of the copy."""
    top, name, filesystem = f"bucket-{uuid.uuid4().hex}", str, None
    if request.param == "memory URL":
        target = pafs.PyFileSystem(pafs.FSSpecHandler(fsspec.filesystem("memory")))
        name = "memory://{}".format
    elif request.param == "pyarrow":
        mirror = tmp_path_factory.mktemp("mirror")
        writer = fsspec.filesystem("dir", path=str(mirror), fs=LocalFileSystem(auto_mkdir=True))
        target = pafs.PyFileSystem(pafs.FSSpecHandler(writer))
        filesystem = pafs.SubTreeFileSystem(str(mirror), pafs.LocalFileSystem())
    else:
        address = request.getfixturevalue("endpoint")
        target = client(address)
        if request.param == "S3":
            filesystem = target
        else:
            name = lambda path: s3_url(address, path)  # noqa: E731

    def open_(*paths, **options):
        named = [name(f"{top}/set/{path}") for path in paths or [""]]
        return ma.read_parquet(named, filesystem=filesystem, **options)

    return SimpleNamespace(push=lambda: upload(tmp_path, target, f"{top}/set"), open=open_)


def rows(dataset):
    return dataset.collect().to_arrow().to_pydict()


def test_files_lists_globs_and_folders(tmp_path, remote):
    write_ids(tmp_path / "a [b] é", [1] * 12)
    write(tmp_path / "a [b] é" / "_temporary" / "0" / "part.parquet", {"id": [-1]})
    write(tmp_path / "a [b] é" / ".hidden" / "part.parquet", {"id": [-1]})
    for name in ["_SUCCESS", ".part_0.crc", "README.md"]:
        (tmp_path / "a [b] é" / name).write_text("# not data")
    remote.push()
    for path in ["", "a [b] é", "*", "**", "**/*", "*/part_*"]:
        assert rows(remote.open(path))["id"] == list(range(12)), path
    assert rows(remote.open("a [b] é/part_1?.parquet"))["id"] == [10, 11]
    assert rows(remote.open("a [b] é/part_3.parquet", "*/part_[12].parquet"))["id"] == [3, 1, 2]
    assert rows(remote.open("*/_temporary/*/*"))["id"] == [-1]
    for missing in ("absent", "absent/below", "*.csv"):
        with pytest.raises(FileNotFoundError, match="set/"):
            remote.open(missing)


def test_partitions_and_schema_files(tmp_path, remote):
    for i, value in enumerate(["a%2Fb", "c d", "__HIVE_DEFAULT_PARTITION__"]):
        write(tmp_path / f"k={value}" / f"n={i}" / "part", {"id": [i] * 3}, row_group_size=2)
    ma.Schema([ma.ColumnSchema("id", dtype="int16", tags=["item"])]).write(
        tmp_path, format="merlin-json"
    )
    remote.push()
    for path in ("", "*/*/part"):
        dataset = remote.open(path)
        got = rows(dataset)
        assert got["k"] == [["a/b", "c d", None][i] for i in got["id"]]
        assert got["n"] == got["id"] == rows(ma.read_parquet(tmp_path))["id"]
        assert dataset.schema.select_by_tag("item").column_names == ["id"]
    assert sorted(remote.open().select("n").shuffle(window=1).collect()["n"].to_pylist()) == sorted(
        got["n"]
    )


@pytest.mark.parametrize(
    ("name", "log"), [("Delta", "_delta_log/0.json"), ("Iceberg", "metadata/v1.metadata.json")]
)
def test_table_formats_are_refused(tmp_path, remote, name, log):
    write(tmp_path / "t/data/day=1/a.parquet", {"id": [1]})
    write(tmp_path / "t" / log, {"id": [1]})
    remote.push()
    for path in ["", "t", "t/data/day=1", "t/data/*/*.parquet"]:
        with pytest.raises(ma.DataError, match=f"{name} format"):
            remote.open(path)
    assert rows(remote.open("t/data/day=1/a.parquet")) == {"id": [1]}


@pytest.mark.parametrize("content", [b"", b"a,b\n1,2\n", b"\xff" * 20 + b"PAR1"])
def test_a_file_that_is_not_parquet(tmp_path, remote, content):
    write_ids(tmp_path, [1])
    (tmp_path / "notes.csv").write_bytes(content)
    remote.push()
    with pytest.raises(ma.DataError, match=r"set/notes\.csv cannot be read"):
        remote.open()


def test_the_order_is_that_of_local_files(tmp_path, remote):
    for part in range(3):
        numbers = range(500 * part, 500 * part + 500)
        columns = {
            "id": numbers,
            "text": [f"{i % 7}" * 90 for i in numbers],
            "list": [[i] * (i % 3) for i in numbers],
        }
        write(tmp_path / f"{part}.parquet", columns, row_group_size=200)
    remote.push()
    far, near = remote.open(), ma.read_parquet(tmp_path)
    assert rows(far) == pq.read_table(tmp_path).to_pydict()
    assert (
        far._plan.input.source.row_bytes == near._plan.input.source.row_bytes
    )  # sets the default window
    for window in (None, 70, 450):
        assert rows(far.shuffle(3, window)) == rows(near.shuffle(3, window))


@pytest.mark.parametrize("window", [100, 30])
def test_a_file_that_changes_during_an_epoch(tmp_path, remote, window):
    options = {"compression": "none", "use_dictionary": False}
    write_ids(tmp_path, [100] * 3, **options)
    remote.push()
    batches = iter(remote.open().shuffle(window=window).batch(10).prefetch(0).loader("numpy"))
    next(batches)
    for file in tmp_path.iterdir():
        size = file.stat().st_size
        assert write(file, {"id": np.arange(100) + 1000}, **options).stat().st_size == size
    remote.push()
    with pytest.raises(ma.DataError, match=r"changed after.*set/part_\d"):
        list(batches)


def test_a_file_that_changes_between_the_check_and_the_read(tmp_path):
    filesystem = Watched()
    dataset = ma.read_parquet(write_ids(tmp_path, [10]), filesystem=filesystem)
    filesystem.on_read = lambda data: os.utime(tmp_path / "part_0.parquet", (1, 1)) or data
    with pytest.raises(ma.DataError, match="changed after"):
        dataset.collect()


def test_pickling(tmp_path, remote):
    write_ids(tmp_path, [20] * 3)
    remote.push()
    loaders = [
        x.shuffle(1).batch(7).loader("numpy") for x in (remote.open(), ma.read_parquet(tmp_path))
    ]
    assert ids(pickle.loads(pickle.dumps(loaders[0]))) == ids(loaders[1])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_child_processes(tmp_path, endpoint, method):
    upload(write_ids(tmp_path, [50] * 6), client(endpoint), f"{method}/set")
    code = """
        import multiprocessing, sys
        import merlin_arrow as ma
        from tests.support import ids

        loader = ma.read_parquet(sys.argv[1]).shuffle(window=50).batch(10).loader("numpy")
        unfinished = iter(loader)
        first = next(unfinished)
        with multiprocessing.get_context(sys.argv[2]).Pool(2) as pool:
            epochs = pool.map_async(ids, [loader, loader])
            assert sorted(ids([first, *unfinished])) == list(range(300))
            print(*(sorted(epoch) == list(range(300)) for epoch in epochs.get(60)))
        inheriting = multiprocessing.get_context("fork").Process(target=lambda: ids(loader)[299])
        inheriting.start()
        inheriting.join(60)
        print(inheriting.exitcode)
        unfinished = iter(loader)
        next(unfinished)
    """
    assert run_python(code, s3_url(endpoint, f"{method}/set"), method) == "True True\n0"


@pytest.mark.slow
def test_forking_while_requests_are_under_way(tmp_path, endpoint):
    upload(write_ids(tmp_path, [50] * 6), client(endpoint), "forks/set")
    code = """
        import os, signal, sys, merlin_arrow as ma
        from tests.support import ids

        loader = ma.read_parquet(sys.argv[1]).shuffle(window=50).batch(10).loader("numpy")
        for _ in range(20):
            unfinished = iter(loader)
            next(unfinished)
            if not os.fork():
                signal.alarm(30)
                os._exit(sorted(ids(loader)) != list(range(300)))
            assert len(ids(unfinished)) == 290
            print(os.wait()[1], end="")
    """
    assert run_python(code, s3_url(endpoint, "forks/set")) == "0" * 20


def test_local_urls_and_file_systems(tmp_path, polars_reads):
    folder = write_ids(tmp_path / "a b", [2])
    assert rows(ma.read_parquet(folder.as_uri())) == {"id": [0, 1]}
    for filesystem in (pafs.LocalFileSystem(), LocalFileSystem()):
        assert rows(ma.read_parquet(folder, filesystem=filesystem)) == {"id": [0, 1]}
    assert len(polars_reads) == 3


def test_a_list_may_mix_storages(tmp_path):
    write_ids(tmp_path, [2, 2])
    url = f"memory://{uuid.uuid4().hex}/a.parquet"
    fsspec.filesystem("memory").pipe(url, (tmp_path / "part_1.parquet").read_bytes())
    assert rows(ma.read_parquet([url, tmp_path / "part_0.parquet"]))["id"] == [2, 3, 0, 1]


def test_a_schema_at_a_url(tmp_path):
    schema = ma.Schema([ma.ColumnSchema("id", dtype="int8")])
    url = f"memory://{uuid.uuid4().hex}/given.json"
    schema.write(tmp_path / "given.json")
    fsspec.filesystem("memory").pipe(url, (tmp_path / "given.json").read_bytes())
    assert (
        ma.read_parquet(write_ids(tmp_path / "set", [1]), schema=url).schema["id"].dtype.name
        == "int8"
    )
    with pytest.raises(ma.DataError, match="not a local path"):
        schema.write(url)


def wide(path, count, group_rows):
    rng = np.random.default_rng(0)
    columns = {name: rng.random(count) for name in "abcd"}
    return write(path, columns, row_group_size=group_rows, use_dictionary=False)


@pytest.mark.parametrize("window", [None, 7000])
def test_only_the_selected_chunks_are_fetched_and_each_once(tmp_path, window):
    path, filesystem = wide(tmp_path / "a", 60_000, 20_000), Watched()
    dataset = ma.read_parquet(path, filesystem=filesystem).select("a", "b", "d")
    assert filesystem.ranges == [("a", path.stat().st_size - (64 << 10), path.stat().st_size)]
    filesystem.ranges.clear()
    got = dataset.shuffle(window=window).collect()["d"].to_pylist()
    assert sorted(got) == sorted(pq.read_table(path)["d"].to_pylist())
    stored = pq.read_metadata(path)
    chunks = [stored.row_group(g).column(c) for g in range(3) for c in (0, 1, 3)]
    assert filesystem.fetched() == sum(chunk.total_compressed_size for chunk in chunks)
    assert len(filesystem.ranges) <= 6  # neighbours are joined


def test_a_large_row_group_is_fetched_as_it_is_read(tmp_path):
    path, filesystem = wide(tmp_path / "a", 1_500_000, 1_500_000), Watched()
    near, far = (
        ma.read_parquet(path, ["b"], filesystem=x).shuffle(window=50_000).batch(50_000)
        for x in (None, filesystem)
    )
    assert pq.read_metadata(path).num_row_groups == 1
    chunk = pq.read_metadata(path).row_group(0).column(1).total_compressed_size
    filesystem.ranges.clear()
    for number, (got, wanted) in enumerate(zip(far, near, strict=True), 1):
        assert np.array_equal(got["b"].values, wanted["b"].values)
        assert filesystem.fetched() <= chunk * (number + 1) / 30 + (3 << 20)
    assert filesystem.fetched() == chunk


def test_footers_that_are_long_or_forgotten(tmp_path, monkeypatch):
    monkeypatch.setattr(footer, "_KEPT_FOOTER_BYTES", 0)
    write_ids(tmp_path, [1000, 1000], row_group_size=1)
    assert pq.read_metadata(tmp_path / "part_0.parquet").serialized_size > 64 << 10
    assert rows(ma.read_parquet(tmp_path, filesystem=Watched()))["id"] == list(range(2000))


def test_skipped_and_unmatched_folders_are_not_listed(tmp_path):
    for folder in ("day=1", "day=2", "_temporary", "other"):
        write(tmp_path / folder / "a", {"id": [0]})
    filesystem = Watched()
    assert ma.read_parquet(tmp_path / "day=*", filesystem=filesystem).num_rows == 2
    assert sorted(filesystem.listed) == sorted([tmp_path.name, "day=1", "day=2"])


def test_requests_overlap_beyond_the_decoding_threads(tmp_path):
    filesystem, together = Watched(), threading.Barrier(12, timeout=20)
    filesystem.on_read = lambda data: (together.wait(), data)[1]
    dataset = ma.read_parquet(write_ids(tmp_path, [5] * 12), filesystem=filesystem)
    assert rows(dataset.prefetch(1, threads=1))["id"] == list(range(60))
    assert len(filesystem.ranges) == 24


def test_fetching_stays_near_the_consumer_and_stops_with_it(tmp_path):
    filesystem = Watched()
    dataset = ma.read_parquet(write_ids(tmp_path, [5] * 100), filesystem=filesystem)
    filesystem.ranges.clear()
    with dataset.shuffle(window=5).batch(5).loader("numpy") as loader:
        batches = iter(loader)
        next(batches)
        time.sleep(0.2)
    for thread in threading.enumerate():
        if thread.name.startswith("merlin-arrow-request"):
            thread.join(10)
            assert not thread.is_alive()
    assert len(filesystem.ranges) < 50


def failing(error):
    def fail(data):
        raise error

    return fail


@pytest.mark.parametrize(
    "fault",
    [failing(ConnectionResetError()), failing(RuntimeError("503")), lambda data: data[:-1]],
    ids=["reset", "another library's error", "cut short"],
)
def test_transient_errors_are_retried(tmp_path, fault):
    filesystem, calls = Watched(), itertools.count(1)
    filesystem.on_read = lambda data: fault(data) if next(calls) % 3 else data
    assert rows(ma.read_parquet(write_ids(tmp_path, [5]), filesystem=filesystem))["id"] == [
        *range(5)
    ]
    assert len(filesystem.ranges) == 6


@pytest.mark.parametrize("window", [5, 2])
@pytest.mark.parametrize(
    ("error", "attempts", "message"),
    [
        (TimeoutError("too slow"), 6, "in 6 attempts: TimeoutError: too slow"),
        (PermissionError("no"), 1, "PermissionError: no.*credentials"),
        (OSError("AWS Error ACCESS_DENIED during GetObject"), 1, "ACCESS_DENIED.*credentials"),
    ],
)
def test_lasting_errors_name_the_file_and_the_cause(tmp_path, window, error, attempts, message):
    filesystem = Watched()
    dataset = ma.read_parquet(write_ids(tmp_path, [5]), filesystem=filesystem)
    filesystem.ranges.clear()
    filesystem.on_read = failing(error)
    with pytest.raises(ma.DataError, match=rf"part_0\.parquet .*{message}") as caught:
        dataset.shuffle(window=window).collect()
    assert len(filesystem.ranges) == attempts
    assert str(caught.value).count("part_0") == 1


class Indiscreet(fsspec.AbstractFileSystem):
    protocol = "indiscreet"

    def info(self, path, **options):
        raise OSError(f"Could not reach {path}")


def everything_said(call, *args):
    with pytest.raises((OSError, ValueError, ImportError)) as caught:
        call(*args)
    assert caught.value.__context__ is None
    return "".join(traceback.format_exception_only(caught.value))


@pytest.mark.parametrize("user", ["", "me:hunter2@", "me:a/hunter2@", "me:a@hunter2@", "hunter2@"])
def test_credentials_are_never_shown(user):
    fsspec.register_implementation("indiscreet", Indiscreet, clobber=True)
    for call, scheme, message in [
        (ma.read_parquet, "indiscreet", "indiscreet://host/a could not be read"),
        (ma.Schema.read, "indiscreet", "indiscreet://host/a could not be read"),
        (ma.read_parquet, "unheard", "Protocol not known: unheard"),
        (ma.read_parquet, "simplecache::memory", "Chained URLs"),
        (ma.read_ipc, "s3", "s3://host/a is not a local path. read_ipc maps files into memory"),
    ]:
        said = everything_said(call, f"{scheme}://{user}host/a?signature=hunter2")
        assert message in said
        assert "hunter2" not in said


@pytest.mark.slow
def test_s3_errors_are_clear_and_without_credentials(endpoint):
    for url, message in [
        (s3_url(endpoint, "no-bucket/a"), "No such file or folder: 's3://no-bucket/a'"),
        (s3_url(endpoint, "bucket/a") + "&colour=red", "s3://bucket cannot be opened.*colour"),
    ]:
        with pytest.raises(OSError, match=message):
            ma.read_parquet(url)
        assert "Secret" not in everything_said(ma.read_parquet, url)


@pytest.mark.slow
def test_a_secret_reaches_the_client_as_it_was_written(endpoint):
    # moto accepts any signature, so only the client can show this.
    for url in (s3_url(endpoint, "b/a"), s3_url(endpoint, "b/a").replace("top/", "top%2F")):
        _, [options] = Locator().locate(url).storage._original.filesystem.__reduce__()
        assert (options["access_key"], options["secret_key"]) == (KEY, SECRET)


@pytest.mark.slow
def test_a_url_with_a_file_system(tmp_path, endpoint):
    s3 = client(endpoint)
    upload(write_ids(tmp_path, [2]), s3, "both")
    assert rows(ma.read_parquet("s3://both", filesystem=s3)) == {"id": [0, 1]}


def test_something_else_as_a_file_system(tmp_path):
    with pytest.raises(TypeError, match="pyarrow or fsspec file system, not a str"):
        ma.read_parquet(tmp_path, filesystem="s3")
