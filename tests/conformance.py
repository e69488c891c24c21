"""Every source, target, layout and dtype, built and read by the libraries themselves.

`python -m tests.conformance` rewrites the tables in docs/support.md.
"""

import re
from functools import cache
from importlib.util import find_spec
from itertools import chain, pairwise, product

import nanoarrow as na
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

import merlin_arrow as ma
from tests import gpus
from tests.support import BACKENDS, ROOT, framework_of

PAGE = ROOT / "docs" / "support.md"
FRAMES = ["pyarrow", "pandas", "polars"]
TARGETS = [*BACKENDS, *FRAMES]
SOURCES = [*TARGETS, "DLPack", "nanoarrow", "DuckDB", "Python lists"]
# Sources and targets on a GPU, with their libraries. The tests of these need one.
ON_GPU = {f"{name} on CUDA": name for name in gpus.FRAMEWORKS} | {"cudf": "cudf"}
# The sizes of a row's levels, outermost first. None is ragged.
LAYOUTS = {
    "scalar": (),
    "fixed": (3,),
    "fixed of fixed": (2, 3),
    "ragged": (None,),
    "ragged of fixed": (None, 3),
    "ragged of ragged": (None, None),
}
INTEGERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
DTYPES = ["bool", *INTEGERS, "float16", "bfloat16", "float32", "float64", "string"]


@cache
def _duckdb():
    import duckdb

    return duckdb.connect()


def exists(source, layout, dtype):
    """Whether the library has such data at all."""
    if dtype == "bfloat16" and find_spec("ml_dtypes") is None:
        return False
    if source == "cudf":
        return "float16" not in dtype and not any(LAYOUTS[layout])
    if source in ON_GPU:
        return dtype != "string"
    if source == "Python lists":
        return dtype in ("bool", "int64", "float64", "string") and not any(LAYOUTS[layout])
    if dtype == "string":
        return source not in ("torch", "jax", "DLPack")
    if dtype == "bfloat16":
        return source in BACKENDS
    return (source, dtype) != ("DuckDB", "float16")


def example(layout, dtype):
    values = {"bool": [True, False, False], "string": ["a", "é", ""]}.get(dtype)
    values = values or ([0.5, 0.0, -100.0] if "float" in dtype else [1, 0, 100])

    def rows(sizes, count, seed):
        if not sizes:
            return [values[(seed + i) % 3] for i in range(count)]
        return [rows(sizes[1:], sizes[0] or (2, 0, 3)[i % 3], seed + i) for i in range(count)]

    return rows(LAYOUTS[layout], 4, 0)


def _storage(dtype):
    if dtype == "bfloat16":
        import ml_dtypes

        return ml_dtypes.bfloat16
    return object if dtype == "string" else dtype


def _aligned(host):
    """numpy aligns to 16 bytes, so whether it also does to 64 would be luck."""
    if host.dtype == object:
        return host
    block = np.zeros(host.nbytes + 64, np.uint8)
    copy = np.ndarray(host.shape, host.dtype, block, -block.ctypes.data % 64)
    copy[...] = host
    return copy


class OnlyDLPack:
    def __init__(self, array):
        self.array = array
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def _tensor(source, host):
    if source in ON_GPU:
        name = ON_GPU[source]
        return gpus.uploaded(name, _tensor(name if name == "torch" else "numpy", host))
    if source == "torch":
        import torch

        if host.dtype.name == "bfloat16":
            return torch.tensor(host.astype(np.float32)).bfloat16()
        return torch.tensor(host)
    if source == "tensorflow":
        import tensorflow as tf

        return tf.constant(host, tf.string if host.dtype == object else None)
    if source == "jax":
        import jax.numpy as jnp

        return jnp.array(host)
    return OnlyDLPack(_aligned(host)) if source == "DLPack" else _aligned(host)


def build(source, layout, dtype, rows):
    """A table of the one column "x" as `source` holds it, and the address of its values."""
    sizes = LAYOUTS[layout]
    if source == "Python lists":
        return {"x": rows}, None
    flat, levels = rows, []
    for size in sizes:
        levels.append(size or np.cumsum([0, *map(len, flat)]))
        flat = list(chain.from_iterable(flat))
    host = np.array(flat, _storage(dtype))
    if source in (*BACKENDS, "DLPack", *ON_GPU) and source != "cudf":
        ragged = sizes.count(None)
        data = tensor = _tensor(source, host.reshape(-1, *sizes[ragged:]))
        for offsets in reversed(levels[:ragged]):
            data = data, offsets
        return {"x": data}, _address(getattr(tensor, "array", tensor))
    array = pa.array(_aligned(host), pa.type_for_alias(dtype))
    for size, level in zip(reversed(sizes), reversed(levels), strict=True):
        ragged = pa.ListArray if source == "cudf" else pa.LargeListArray
        lists = pa.FixedSizeListArray if size else ragged
        array = lists.from_arrays(array, size) if size else lists.from_arrays(level, array)
    table = pa.table({"x": array})
    if source == "pandas":
        is_plain = not sizes and dtype != "string"
        column = _aligned(host) if is_plain else pd.arrays.ArrowExtensionArray(array)
        table = pd.DataFrame({"x": column}, copy=False)
    elif source == "polars":
        table = pl.DataFrame(table)
    elif source == "cudf":
        import cudf

        table = cudf.DataFrame.from_arrow(table)
    elif source == "DuckDB":
        return _duckdb().from_arrow(table), None
    address = _address(table["x"])
    return na.ArrayStream(table) if source == "nanoarrow" else table, address


def _host(array):
    array = gpus.downloaded(array)
    if framework_of(array) == "torch" and str(array.dtype) == "torch.bfloat16":
        import torch

        return array.view(torch.int16).numpy().view(_storage("bfloat16"))
    return np.asarray(array)


def _arrow(column):
    if isinstance(column, pd.Series):
        column = pa.array(column, from_pandas=False) if column.dtype != "str" else pa.array(column)
    elif isinstance(column, pl.Series) or framework_of(column) == "cudf":
        column = column.to_arrow()
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column


def _address(array):
    if gpus.is_on_gpu(array):
        return gpus.address(array)
    if isinstance(array, pd.Series) and isinstance(array.dtype, np.dtype):
        array = array.to_numpy()
    if framework_of(array) not in FRAMES:
        return _host(array).ctypes.data
    buffer = _arrow(array).buffers()[-1]
    return None if buffer is None else buffer.address


def read(target, result):
    """The rows, dtype and layout of the column "x", and the address of its values."""
    is_on_gpu, target = target in ON_GPU, ON_GPU.get(target, target)
    if target in (*FRAMES, "cudf"):
        assert framework_of(result) == target
        array, sizes = _arrow(result["x"]), ()
        # cuDF gives lists that happen to hold nothing the null type, but its dtype knows better.
        is_cudf_list = target == "cudf" and hasattr(result["x"].dtype, "element_type")
        kind = result["x"].dtype.to_arrow() if is_cudf_list else array.type
        while kind.num_fields:
            kind, sizes = kind.value_type, (*sizes, getattr(kind, "list_size", None))
        text = re.search("string|binary", str(kind))
        dtype = text[0] if text else np.dtype(kind.to_pandas_dtype()).name
        return array.to_pylist(), dtype, sizes, _address(result["x"])
    tensor, *levels = result.values()
    expected = ["x__values", "x__offsets", "x__offsets_1"][: len(result)] if levels else ["x"]
    assert list(result) == expected
    host = _host(tensor)
    is_text = host.dtype == object
    assert framework_of(tensor) == ("numpy" if is_text and target != "tensorflow" else target)
    if is_text and target == "tensorflow":
        host = np.frompyfunc(bytes.decode, 1, 1)(host)
    assert all(gpus.is_on_gpu(x) == is_on_gpu for x in [*levels, *[tensor] * (not is_text)])
    rows = host.tolist()
    for offsets in reversed(levels):
        assert framework_of(offsets) == target
        rows = [rows[start:stop] for start, stop in pairwise(_host(offsets).tolist())]
    sizes = (None,) * len(levels) + host.shape[1:]
    address = gpus.address(tensor) if is_on_gpu and not is_text else host.ctypes.data
    return rows, "string" if is_text else host.dtype.name, sizes, address


def convert(source, target, layout, dtype, rows, **options):
    """Checks a conversion, and says whether it shared the values' memory."""
    data, before = build(source, layout, dtype, rows)
    library = ON_GPU.get(target, target)
    if library not in (*FRAMES, "cudf") and (source in ON_GPU) != (target in ON_GPU):
        options["device"] = "cuda" if target in ON_GPU else "cpu"
    got, got_dtype, sizes, after = read(target, ma.convert(data, library, **options))
    case = source, target, layout, dtype
    if (source, dtype) == ("tensorflow", "string") and target != source:  # tf.string is bytes
        got, got_dtype = _decoded(got), {"binary": "string"}.get(got_dtype, got_dtype)
    is_widened = (
        "float16" in dtype if target == "cudf" else dtype == "bfloat16" and target in FRAMES
    )
    assert got_dtype == ("float32" if is_widened else dtype), case
    assert sizes == ((None,) * len(LAYOUTS[layout]) if target == "cudf" else LAYOUTS[layout]), case
    assert _comparable(got) == _comparable(rows), case
    return before is not None and before == after


def _decoded(value):
    return list(map(_decoded, value)) if isinstance(value, list) else value.decode()


def _comparable(value):
    if isinstance(value, list):
        return [_comparable(item) for item in value]
    return (
        float(value).hex() if isinstance(value, int | float) and abs(value) < 2**53 else str(value)
    )


def sharing(source, target):
    """Whether each layout and dtype of numbers is shared."""
    return {
        (layout, dtype): convert(source, target, layout, dtype, example(layout, dtype))
        for layout, dtype in product(LAYOUTS, DTYPES[:-1])
        if exists(source, layout, dtype)
    }


def _cell(shared):
    """The general answer, and the marks of the exceptions to it."""
    usual = {key: x for key, x in shared.items() if key[1] not in ("bool", "bfloat16")}
    scalars = {x for (layout, _), x in usual.items() if layout == "scalar"}
    lists = {x for (layout, _), x in usual.items() if layout != "scalar"}
    assert len(scalars) == len(lists) == 1
    word = {(1, 1): "shared", (0, 0): "copied", (0, 1): "lists shared"}[*scalars, *lists]
    marks = [
        mark
        for dtype, mark in (("bool", "¹"), ("bfloat16", "²"))
        if any(x != usual[key[0], "int64"] for key, x in shared.items() if key[1] == dtype)
    ]
    return f"{word} {''.join(marks)}".strip()


def support_table():
    lines = [["From \\ to", *TARGETS], ["---"] * (len(TARGETS) + 1)]
    lines += [
        [source, *(_cell(sharing(source, target)) for target in TARGETS)] for source in SOURCES
    ]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def page_with(table):
    return re.sub(r"(?m)^\| From .*\n(\|.*\n)*", lambda _: table, PAGE.read_text(encoding="utf-8"))


if __name__ == "__main__":
    import jax

    with jax.enable_x64(True):
        PAGE.write_text(page_with(support_table()), encoding="utf-8")
