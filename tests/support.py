"""Small helpers shared by the tests."""

import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

BACKENDS = ["numpy", "torch", "tensorflow", "jax"]
ROOT = Path(__file__).parent.parent


def write(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def write_ids(folder, sizes, **options):
    """A file for each size, holding consecutive ids from 0."""
    ends = np.cumsum(sizes)
    for number, (size, end) in enumerate(zip(sizes, ends, strict=True)):
        write(folder / f"part_{number}.parquet", {"id": np.arange(end - size, end)}, **options)
    return folder


def ids(batches):
    return [i for batch in batches for i in np.asarray(batch["id"]).tolist()]


def lists(arrays):
    return {key: np.asarray(array).tolist() for key, array in arrays.items()}


def pointer(array):
    return np.asarray(array).ctypes.data


def framework_of(array):
    module = type(array).__module__.partition(".")[0]
    return {"jaxlib": "jax"}.get(module, module)


def native(backend, host):
    """`host` as a framework's array, made by the framework itself."""
    lib = __import__(backend)
    make = {"numpy": "array", "torch": "tensor", "tensorflow": "constant"}
    return lib.numpy.array(host) if backend == "jax" else getattr(lib, make[backend])(host)


def workers():
    return [thread for thread in threading.enumerate() if thread.name == "merlin-arrow"]


def run_python(code, *args, timeout=120):
    """The standard output of `code` in a fresh interpreter, which must exit with 0."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
