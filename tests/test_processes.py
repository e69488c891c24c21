"""What only a whole process shows: aborts, exits, forks and peak memory."""

import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import ROOT, run_python, write, write_ids

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Enough rows that polars decodes them and that an epoch is still running at exit."""
    return write_ids(tmp_path_factory.mktemp("large"), [500_000] * 8)


def test_tensorflow_can_compute_on_every_batch(tmp_path):
    write(tmp_path / "a", {"id": range(9), "r": [[i] * (i % 3) for i in range(9)]})
    code = """
        import sys, tensorflow as tf, merlin_arrow as ma
        table, checked = tf.range(20.0), 0
        for dataset in (ma.read_parquet(sys.argv[1]), ma.read_parquet(sys.argv[1]).shuffle(0, 4)):
            for size in (1, 3):
                tables = [t.to("tensorflow").to_dict() for t in dataset.batch(size)]
                for batch in [*dataset.batch(size).loader("tensorflow"), *tables]:
                    for tensor in batch.values():
                        found = tf.nn.embedding_lookup(table, tensor + 1)
                        assert (found - 1).numpy().tolist() == tensor.numpy().tolist()
                        checked += 1
        print(checked)
    """
    assert run_python(code, tmp_path) == str(2 * 2 * (9 + 3) * 3)


@pytest.mark.parametrize("framework", ["numpy", "torch", "tensorflow", "jax"])
def test_exit_with_a_live_loader_is_clean(large, framework):
    code = """if True:
        import sys, time, merlin_arrow as ma
        dataset = ma.read_parquet([sys.argv[1]] * 20).shuffle(window=500_000).batch(4096)
        batches = iter(dataset.prefetch(5000).loader(sys.argv[2]))
        kept = next(batches)
        time.sleep(float(sys.argv[3]))
        sys.exit(7)
    """
    for pause in ("0", "0.003", "0.01", "0.03"):
        command = [sys.executable, "-c", code, str(large), framework, pause]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert done.returncode == 7, done.stderr
        assert not re.search("Traceback|Exception|terminate", done.stderr)


def test_an_interrupt_ends_the_threads(large):
    code = """
        import signal, sys, threading, merlin_arrow as ma
        loader = ma.read_parquet([sys.argv[1]] * 500).shuffle(window=500_000).batch(4096).loader()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for delay in range(1, 20):
            try:
                for number, batch in enumerate(loader):
                    if not number:
                        signal.setitimer(signal.ITIMER_REAL, delay / 500)
            except KeyboardInterrupt:
                pass
        print(threading.active_count())
    """
    assert run_python(code, large) == "1"


@pytest.mark.parametrize("parent", ["loader", "polars before our import"])
def test_a_forked_child_reads_after_the_parent_used_polars(large, parent):
    code = """
        import os, sys, signal, polars
        def loader():
            import merlin_arrow as ma
            return ma.read_parquet(sys.argv[1]).shuffle(window=500_000).batch(4096).loader()
        polars.read_parquet(sys.argv[1])
        live = iter(loader()) if sys.argv[2] == "loader" else iter([None])
        next(live)
        if not os.fork():
            signal.alarm(60)
            print(sum(int(batch["id"].sum()) for batch in loader()), flush=True)
            if sys.argv[2] == "loader":
                try:
                    list(live)
                except RuntimeError as error:
                    print(error, flush=True)
            os._exit(0)
        assert os.wait()[1] == 0
        print(sum(1 for _ in live))
    """
    total, *rest = run_python(code, large, parent).splitlines()
    assert int(total) == sum(range(4_000_000))
    assert rest == ["0"] or ("fork" in rest[0] and rest[1] == str(4_000_000 // 4096))


@pytest.mark.parametrize("row_groups", ["of a window", "one for all"])
def test_memory_follows_the_window(tmp_path, row_groups):
    window, window_mb, rng = 40_000, 20, np.random.default_rng(0)
    rows = 10 * window
    table = pa.table(
        {
            **{f"c{i}": rng.integers(0, 2**40, rows) for i in range(8)},
            "wide": pa.FixedSizeListArray.from_arrays(rng.random(rows * 64, np.float32), 64),
            "list": pa.ListArray.from_arrays(np.arange(rows + 1) * 22, rng.random(rows * 22)),
        }
    )
    code = """
        import re, sys, time, numba, polars, pyarrow as pa, merlin_arrow as ma
        def mb(field):
            status = open("/proc/self/status").read()
            return int(re.search(field + r":\\s+(\\d+)", status)[1]) * 1024 / 1e6
        dataset = ma.read_parquet(sys.argv[1]).shuffle(window=int(sys.argv[2]))
        import merlin_arrow.backends.scatter
        before = mb("VmRSS")
        for batch in dataset.batch(4096).loader():
            time.sleep(0.005)
        print(mb("VmHWM") - before, pa.default_memory_pool().max_memory() / 1e6)
    """
    peaks = []
    for copies in (1, 10):
        whole = pa.concat_tables([table] * copies)
        size = window if row_groups == "of a window" else len(whole)
        pq.write_table(
            whole, tmp_path / "a", row_group_size=size, compression="none", use_dictionary=False
        )
        peaks.append([float(x) for x in run_python(code, tmp_path, window).split()])
    (tmp_path / "a").unlink()
    for resident, arrow in peaks:
        assert resident <= 4 * window_mb + 200
        assert arrow <= 5 * window_mb


def test_the_scheduler_under_constant_thread_switches(tmp_path):
    for part in range(6):
        rows = range(300 * part, 300 * part + 300)
        columns = {"id": rows, "list": [[i] * (i % 3) for i in rows], "text": list(map(str, rows))}
        write(tmp_path / str(part), columns, row_group_size=[300, 7, 100][part % 3])
    code = """
        import itertools, random, sys, threading, merlin_arrow as ma
        from merlin_arrow.io import reader
        from merlin_arrow.pipeline import engine
        reader.JOB_BYTES = reader._LEAST_READ_BYTES = reader._MOST_READ_BYTES = 900
        engine._TINY_BYTES = 0
        engine._BLOCK_BYTES = engine._LEAST_BLOCK_BYTES_PER_COLUMN = 100
        sys.setswitchinterval(1e-5)
        rng, dataset = random.Random(0), ma.read_parquet(sys.argv[1])
        for seed in range(120):
            engine._LARGE_WINDOW_BYTES = rng.choice([0, 2**30])
            engine._GROUPED_BYTES = rng.choice([0, 2**13])
            shuffled = dataset.shuffle(seed, rng.choice([40, 150, 700]))
            ahead = shuffled.prefetch(rng.choice([0, 1, 50]), threads=rng.choice([1, 3, 16]))
            stop, seen = rng.choice([None, rng.randrange(9)]), []
            for batch in itertools.islice(ahead.batch(rng.randrange(5, 99)).loader(), stop):
                ids = batch["id"].tolist()
                assert batch["text"].tolist() == list(map(str, ids))
                assert batch["list__values"].tolist() == [i for i in ids for _ in range(i % 3)]
                seen += ids
            assert stop is not None or sorted(seen) == list(range(1800))
        print(threading.active_count())
    """
    assert run_python(code, tmp_path) == "1"


def test_the_demo_learns():
    command = [sys.executable, str(ROOT / "examples" / "demo.py"), "--rows", "100000"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+), [\d,]+ rows/s", output)]
    assert "'embedding', dtype='float32', dims=(None, 16)" in output
    assert losses[0] > losses[1] > losses[2]


def test_the_benchmark_runs(tmp_path):
    command = [
        sys.executable,
        "-m",
        "benchmarks.epoch",
        tmp_path,
        "--scale",
        "0.002",
        "--repeats",
        "1",
    ]
    output = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT).stdout
    assert len(re.findall(r"\| (?:4096|256) \|", output)) == 6
