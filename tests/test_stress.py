"""Fuzzing, long runs, interrupts, exits and threads, each in a process of its own."""

import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

import merlin_arrow as ma
from tests import fuzzing
from tests.support import ROOT, run_python

pytestmark = pytest.mark.slow

ROWS = 600_000


def python(code, *arguments):
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Large enough for threads and for polars, as `parquet` and as `ipc`."""
    folder, ids = tmp_path_factory.mktemp("stress"), np.arange(ROWS)
    columns = {
        "id": ids,
        "list": (np.repeat(ids, 2), np.arange(ROWS + 1) * 2),
        "text": pa.array(ids % 1000).cast("string"),
    }
    ma.write_parquet(columns, folder / "parquet", row_group_rows=ROWS // 6)
    ma.write_ipc(columns, folder / "ipc", row_group_rows=ROWS // 6)
    return folder


@pytest.mark.parametrize("target", fuzzing.TARGETS)
def test_fuzzing(target, tmp_path):
    command = [sys.executable, "-m", "tests.fuzzing", target, tmp_path, "0", "600"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=ROOT)
    last = done.stdout.splitlines()[-1:]
    assert done.returncode == 0, (last, done.stderr)
    assert json.loads(last[0]).keys() == {"read", "refused"}, done.stderr


def test_200_epochs_leave_nothing_behind(data, monkeypatch):
    # Free pages are not to count: how many the allocators keep depends on the clock, and on the
    # arenas that new threads happen to get. That moves by more than a leak would add.
    monkeypatch.setenv("_RJEM_MALLOC_CONF", "narenas:1,dirty_decay_ms:0,muzzy_decay_ms:0")
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")
    code = """
        import gc, itertools, json, os, sys, threading, merlin_arrow as ma
        from pyarrow import default_memory_pool, total_allocated_bytes as arrow
        gc.disable()  # nothing may wait for the collector
        parquet, ipc = ma.read_parquet(sys.argv[1] + "/parquet"), ma.read_ipc(sys.argv[1] + "/ipc")
        sets = [parquet, ipc.shuffle(window=200_000), parquet.shuffle(window=30_000).map(ma.table)]
        loaders, used = [x.drop("text").batch(8192).loader() for x in sets], []
        loaders.append(parquet.shuffle().limit(100_000).batch(8192).loader())
        for epoch in range(200):
            loader, stop = loaders[epoch % 4], 3 if epoch % 5 == 0 else None
            assert sum(1 for _ in itertools.islice(loader, stop)) == (stop or len(loader))
            default_memory_pool().release_unused()
            with open("/proc/self/statm") as status, open("/proc/self/maps") as maps:
                mb = int(status.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
                mapped = maps.read().count(sys.argv[1])
            threads, files = threading.active_count(), len(os.listdir("/proc/self/fd"))
            used += mb, threads, files, mapped, len(gc.get_objects()), arrow()
        print(json.dumps(used))
    """
    used = np.array(json.loads(run_python(code, data))).reshape(200, -1)
    assert used[100:, 0].max() < 1.1 * used[:100, 0].max()
    mb, _, files, mapped, objects, arrow = np.median(used[160:], 0) - np.median(used[40:80], 0)
    assert mb < 12
    assert used[:, 1].max() == 1
    assert files == mapped == arrow == 0
    assert objects < 50


@pytest.mark.parametrize("doing", ["waiting", "training", "a slow map", "collecting"])
def test_ctrl_c_exits_within_2_seconds(data, doing):
    code = """
        import itertools, os, signal, sys, time, merlin_arrow as ma
        signal.signal(signal.SIGINT, signal.default_int_handler)
        doing, calls = sys.argv[2], itertools.count()
        def function(table):
            if next(calls) == 5:
                print("running", flush=True)
                time.sleep(60 * (doing == "a slow map"))
            return table
        dataset = ma.read_parquet([sys.argv[1]] * 100).shuffle(window=500_000)
        if doing == "collecting":
            dataset.map(function).filter(lambda table: table["id"].values < 0).collect()
        dataset = dataset.map(function) if doing == "a slow map" else dataset
        for step, batch in enumerate(dataset.batch(4096).loader()):
            if step == 5 and doing != "a slow map":
                print("running", flush=True)
                time.sleep(60 * (doing == "training"))
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(python(code, data / "parquet", doing), **pipes) as process:
        try:
            assert process.stdout.readline() == "running\n"
            time.sleep(0.1)
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=2)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGINT
    assert errors.endswith("KeyboardInterrupt\n")
    assert errors.count("Traceback") == 1


def test_ctrl_c_is_not_lost_while_pyarrow_imports_pandas(data):
    code = """
        import sys, merlin_arrow as ma
        class Interrupting:
            def find_spec(self, name, *_):
                if name == "pandas":
                    sys.meta_path.remove(self)
                    raise KeyboardInterrupt
        sys.meta_path.insert(0, Interrupting())
        try:
            ma.read_ipc(sys.argv[1]).batch(8).loader().peek()
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert run_python(code, data / "ipc") == "interrupted"


def test_100_exits_with_a_live_loader_are_clean(data):
    code = """
        import sys, threading, time, merlin_arrow as ma
        number, kind = int(sys.argv[2]), ["parquet", "ipc"][int(sys.argv[2]) % 2]
        dataset = getattr(ma, "read_" + kind)([f"{sys.argv[1]}/{kind}"] * 10)
        dataset = dataset.shuffle(window=200_000) if number % 10 < 2 else dataset
        dataset = dataset.map(ma.table) if number % 3 == 0 else dataset
        batches = iter(dataset.batch(4096).prefetch(2000).loader())
        kept = next(batches)
        time.sleep(number % 7 / 500)
        if number % 11 == 0:
            sys.exit()
    """

    def exit_of(number):
        done = subprocess.run(python(code, data, number), capture_output=True, timeout=60)
        return done.returncode, done.stderr

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(exit_of, range(100))) == [(0, b"")] * 100


def test_several_loaders_at_once_on_threads(data):
    """They share their data sets, and race for the first import of numba and polars."""
    code = """
        import sys, threading, numpy as np, merlin_arrow as ma
        from concurrent.futures import ThreadPoolExecutor
        parquet, ipc = ma.read_parquet(sys.argv[1] + "/parquet"), ma.read_ipc(sys.argv[1] + "/ipc")
        sets = [parquet, ipc, parquet.cache(), parquet.map(ma.ops.HashBucket("text", 9))]
        def order(seed):
            window, seen = [None, 50_000][seed // 4], []
            for batch in sets[seed % 4].shuffle(seed, window).batch(5000).loader():
                assert (batch["list__values"] == np.repeat(batch["id"], 2)).all()
                seen.append(batch["id"])
            return np.concatenate(seen)
        with ThreadPoolExecutor(8) as pool:
            orders = list(pool.map(order, range(8)))
        for seed, found in enumerate(orders):
            assert np.array_equal(found, order(seed))
            assert np.array_equal(np.sort(found), np.arange(parquet.num_rows))
        print(threading.active_count())
    """
    assert run_python(code, data) == "1"


@pytest.mark.parametrize("kind", ["parquet", "ipc"])
@pytest.mark.parametrize("change", ["os.remove(path)", "os.truncate(path, 10)"])
def test_a_file_that_changes_in_mid_epoch(kind, change, tmp_path):
    """Mapped pages past a file's new end would kill the process."""
    code = f"""
        import os, sys, time, numpy as np, merlin_arrow as ma
        path = ma.write_{kind}({{"id": np.arange(8_000_000)}}, sys.argv[1], row_group_rows=10**6)
        seen = 0
        try:
            for batch in ma.read_{kind}([path] * 4).batch(1000).prefetch(1, threads=2).loader():
                assert batch["id"][0] == seen % 8_000_000
                if not seen:
                    time.sleep(0.5)
                    {change}
                seen += 1000
        except ma.DataError as error:
            print(error)
    """
    path = tmp_path / ("a.arrow" if kind == "ipc" else "a.parquet")
    assert str(path) in run_python(code, path)


@pytest.fixture
def read_only(tmp_path):
    """Runs code on a copy of the package in whose folders nothing can be cached, even by root."""
    package = tmp_path / "merlin_arrow"
    shutil.copytree(ROOT / "merlin_arrow", package, ignore=shutil.ignore_patterns("__pycache__"))
    for module in package.rglob("__init__.py"):
        module.with_name("__pycache__").touch()

    def run(code, home):
        kept = {x: os.environ[x] for x in os.environ.keys() - {"NUMBA_CACHE_DIR", "XDG_CACHE_HOME"}}
        settings = {"cwd": tmp_path, "env": kept | {"HOME": str(home)}, "timeout": 200}
        done = subprocess.run(python(code), capture_output=True, text=True, **settings)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.strip()

    return run


def test_kernels_work_where_nothing_is_writable(read_only, tmp_path):
    code = """
        import merlin_arrow as ma
        print(ma.dataset({"id": range(9)}).shuffle().collect()["id"].to_pylist())
    """
    (tmp_path / "file").touch()
    assert read_only(code, tmp_path / "file" / "home") == run_python(code)
    sources = (ROOT / "merlin_arrow").rglob("*.py")
    assert [x.name for x in sources if "cache=True" in x.read_text()] == ["compiling.py"]


def test_a_read_only_package_caches_kernels_in_the_users_folder(read_only, tmp_path):
    code = """
        import merlin_arrow as ma
        from merlin_arrow.backends import buckets
        kernels = [x for x in vars(buckets).values() if hasattr(x, "stats")]
        print(any(x.stats.cache_hits for x in kernels))
        print(ma.ops.HashBucket("a", 1000)(ma.table({"a": ["x", "y"]})).to_pylist())
    """
    home = tmp_path / "home"
    first, second = (read_only(code, home).splitlines() for _ in range(2))
    indexes = list(home.rglob("numba/*/buckets.*.nbi"))
    for index in indexes:
        index.write_bytes(index.read_bytes()[:40])
    assert indexes
    assert (first[0], second) == ("False", ["True", first[1]])
    assert read_only(code, home).splitlines() == first
