"""Every source to every target, in every layout and dtype."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import merlin_arrow as ma
from tests import conformance
from tests.conformance import (
    DTYPES,
    FRAMES,
    LAYOUTS,
    ON_GPU,
    SOURCES,
    TARGETS,
    convert,
    example,
    exists,
)
from tests.gpus import why_not

IMMUTABLE = ("tensorflow", "jax", "pandas", "polars", "nanoarrow")

pytestmark = pytest.mark.usefixtures("x64")


def on_gpu(*names):
    """The arguments of a test, which needs a GPU and the libraries of those that are on one."""
    needed = [ON_GPU[name] for name in names if name in ON_GPU]
    return pytest.param(*names, marks=pytest.mark.gpu(*needed))


BESIDE_GPU = ["numpy", "pyarrow"]
GPU_PAIRS = [pair for pair in product([*BESIDE_GPU, *ON_GPU], repeat=2) if ON_GPU.keys() & pair]
PAIRS = [*product(SOURCES, TARGETS), *(on_gpu(*pair) for pair in GPU_PAIRS)]


def is_shared_on_gpu(source, target, dtype):
    if source not in ON_GPU or target not in ON_GPU:
        return False
    source, target = ON_GPU[source], ON_GPU[target]
    if "cudf" in (source, target) and dtype in ("bool", "float16", "bfloat16"):
        return False
    return not (target in ("torch", "cupy", "cudf") and source in (*IMMUTABLE, "cudf"))


def is_shared(source, target, layout, dtype):
    """The rules in the manual."""
    if source in ON_GPU or target in ON_GPU:
        return is_shared_on_gpu(source, target, dtype)
    if source in ("DuckDB", "Python lists"):
        return False
    in_numpy = layout == "scalar"  # which is how pandas holds scalars
    from_arrow = source in ("pyarrow", "polars", "nanoarrow") or (
        source == "pandas" and not in_numpy
    )
    to_arrow = target in ("pyarrow", "polars") or (target == "pandas" and not in_numpy)
    if dtype == "bool" and (from_arrow or to_arrow):
        return False
    if dtype == "bfloat16" and target in FRAMES:
        return False
    writes = target == "torch" or (target == "pandas" and in_numpy)
    return not (writes and source in IMMUTABLE)


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_values_and_memory(source, target):
    for layout, dtype in product(LAYOUTS, DTYPES):
        if not exists(source, layout, dtype):
            continue
        case = source, target, layout, dtype, example(layout, dtype)
        shared = convert(*case)
        # TensorFlow may keep a GPU's int32 tensors on the host.
        if dtype == "string" or (dtype == "int32" and "tensorflow on CUDA" in case[:2]):
            continue
        assert shared == is_shared(*case[:4]), case
        assert not convert(*case, copy=True), case
        if shared:
            assert convert(*case, copy=False), case
        elif source not in ("DuckDB", "Python lists"):  # which have no memory to share
            with pytest.raises(ma.CopyError, match="'x' cannot be shared"):
                convert(*case, copy=False)


@pytest.mark.parametrize("pair", [x for x in GPU_PAIRS if {*x} <= {*BESIDE_GPU, "cupy on CUDA"}])
def test_values_and_memory_in_the_simulation(pair, simulation):
    test_values_and_memory(*pair)


@pytest.mark.parametrize("pair", [x for x in GPU_PAIRS if {*x} <= {*BESIDE_GPU, "torch on CUDA"}])
def test_values_and_memory_in_simulated_torch(pair):
    from tests.simulated_torch import Labelling

    with Labelling():
        test_values_and_memory(*pair)


def values_of(dtype):
    if dtype == "bfloat16":
        import ml_dtypes

        return st.floats(width=16).map(lambda x: float(ml_dtypes.bfloat16(x)))
    if dtype.startswith("float"):
        return st.floats(width=int(dtype[5:]))
    if dtype in ("bool", "string"):
        return st.booleans() if dtype == "bool" else st.text(max_size=14)
    return st.integers(np.iinfo(dtype).min, np.iinfo(dtype).max)


@st.composite
def cases(draw, source):
    possible = [pair for pair in product(LAYOUTS, DTYPES) if exists(source, *pair)]
    layout, dtype = draw(st.sampled_from(possible))
    # Empty Python lists and object arrays have no type.
    row, least = (
        values_of(dtype),
        int(source == "Python lists" or (source, dtype) == ("numpy", "string")),
    )
    for size in reversed(LAYOUTS[layout]):
        row = st.lists(row, min_size=size or least, max_size=size or 3)
    return layout, dtype, draw(st.lists(row, min_size=least, max_size=5))


@pytest.mark.parametrize("source", [*SOURCES, *map(on_gpu, ON_GPU)])
@given(data=st.data())
def test_any_values(source, data):
    case = data.draw(cases(source))
    usable = [*BESIDE_GPU, *(x for x in ON_GPU if source in ON_GPU and not why_not(ON_GPU[x]))]
    for target in usable if source in ON_GPU else TARGETS:
        convert(source, target, *case)


@settings(max_examples=3 * settings().max_examples)
@given(case=cases("pyarrow"), route=st.lists(st.sampled_from(TARGETS), min_size=2, max_size=5))
def test_conversions_chain(case, route):
    layout, dtype, rows = case
    data, _ = conformance.build("pyarrow", layout, dtype, rows)
    if dtype == "string":
        route = [target for target in route if target != "tensorflow"] or ["pandas"]
        route = route if any(np.size(np.array(row, object)) for row in rows) else FRAMES
    for target in route:
        data = ma.convert(data, target)
    got, got_dtype, sizes, _ = conformance.read(route[-1], data)
    assert (conformance._comparable(got), sizes) == (conformance._comparable(rows), LAYOUTS[layout])
    assert got_dtype == dtype


def test_the_support_table_is_current():
    expected = conformance.page_with(conformance.support_table())
    assert conformance.PAGE.read_text(encoding="utf-8") == expected, "Run `make support-table`."
    assert "| numpy | shared |" in expected
