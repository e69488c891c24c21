"""The parts of the GPU paths that need no GPU, run on the CPU with the real frameworks."""

import pickle
import weakref
from importlib.util import find_spec
from itertools import permutations, product
from types import SimpleNamespace

import jax
import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
import torch

import merlin_arrow as ma
from merlin_arrow.backends import get_backend
from merlin_arrow.backends.casting import kept_by_cast
from merlin_arrow.backends.numpy import HOST
from merlin_arrow.backends.spans import Span
from merlin_arrow.frames import cudf
from merlin_arrow.pipeline import chunks, derived, loader
from merlin_arrow.pipeline.batching import Batches
from merlin_arrow.pipeline.inputs.resident import ResidentInput
from merlin_arrow.table.lending import Loan
from tests import gpus, loading
from tests.conformance import DTYPES
from tests.device_arrays import Producer, read_by_pyarrow
from tests.support import framework_of, ids, run_python, workers

FRAMEWORKS = ["torch", "jax", "tensorflow"]
NUMBERS = [ma.DType(name) for name in DTYPES[:-1]]


@pytest.fixture
def cpu_as_device(monkeypatch):
    """Loaders and caches treat the CPU as they would a GPU."""

    def resident(plan, device):
        return derived.replace(plan, input=ResidentInput(plan.input, device)) if device else plan

    monkeypatch.setattr(derived, "resident", resident)
    monkeypatch.setattr(loader, "loader_device", lambda plan, backend, device: device)


def lent(column, target, copy=None):
    target = get_backend(target)
    return Loan(column.framework, target, "cpu").layout(column.layout, column.schema, copy)


@pytest.mark.parametrize(("source", "target"), list(permutations(FRAMEWORKS, 2)))
def test_loans_share_what_is_safe_to_share(source, target, x64):
    for dtype in NUMBERS:
        host = np.array([[1, 0], [0, 1], [1, 1]], dtype.storage)
        column = ma.column(host, [0, 1, 3]).to(source, copy=True)
        values, [offsets], _ = lent(column, target)
        view = get_backend(target).to_numpy(values)
        assert framework_of(values) == framework_of(offsets) == target
        np.testing.assert_array_equal(view, host, strict=True)
        assert np.asarray(offsets).tolist() == [0, 1, 3]
        is_shared = view.ctypes.data == column.on_host().values.ctypes.data
        assert is_shared == (target != "torch"), dtype
    assert lent(column.slice(0, 0), target).values.shape == (0, 2)
    copied = get_backend(target).to_numpy(lent(column, target, copy=True).values)
    assert copied.ctypes.data != column.on_host().values.ctypes.data
    if target == "torch":
        with pytest.raises(ma.CopyError, match="read-only"):
            lent(column, target, copy=False)


@pytest.mark.parametrize("target", ["jax", "tensorflow"])
def test_loans_copy_what_would_end_the_process(target):
    square = torch.arange(9.0).reshape(3, 3)
    for tensor in (square[1:], square.T, square._neg_view(), square[0].expand(2, 3)):
        values = lent(ma.column(tensor), target).values
        assert np.asarray(values + 0).tolist() == tensor.tolist()
        with pytest.raises(ma.CopyError):
            lent(ma.column(tensor), target, copy=False)


@pytest.mark.parametrize("target", ["jax", "tensorflow"])
def test_loans_ignore_the_stride_of_an_axis_of_one(target):
    block = torch.arange(6.0)
    for shape, strides in (((1, 2, 3), (1, 3, 1)), ((2, 3, 1), (3, 1, 6)), ((6, 1), (1, 0))):
        tensor = block.as_strided(shape, strides)
        values = lent(ma.column(tensor), target, copy=False).values
        assert np.asarray(values + 0).tolist() == tensor.tolist()


def test_an_empty_span_needs_no_address():
    span = Span.of(get_backend("torch").to_dlpack(torch.empty(0, 3)))
    back = get_backend("torch").from_dlpack(span)
    assert (span.address, back.data_ptr(), back.shape) == (0, 0, (0, 3))


def test_loans_narrow_with_a_check_and_widen_again():
    days = ma.column(pa.array([[3, None], []], pa.list_(pa.duration("s"))))
    layout = lent(days.to("torch"), "jax")
    assert layout.values.dtype == layout.offsets[0].dtype == np.int32
    back = lent(ma.Column(days.schema, layout, get_backend("jax")), "torch")
    assert back.values.dtype == back.offsets[0].dtype == torch.int64
    assert back.values[0] == 3
    with pytest.raises(ma.ConversionError, match=r"1099511627776.*row 1.*x64"):
        lent(ma.column(torch.tensor([1, 2**40])), "jax")


def test_a_loan_lasts_as_long_as_the_borrower():
    host = ma.backends.memory.aligned_copy(np.arange(4.0))
    alive = weakref.ref(host)
    values = lent(ma.column(torch.from_numpy(host)), "tensorflow").values
    del host
    assert alive() is not None
    del values
    assert alive() is None


def fits(value, dtype, exact):
    """Whether a Python number is one of `dtype`, or if both are floats, rounds to one."""
    if not dtype.is_float:
        limits = (
            (0, 1) if dtype.kind == "bool" else (np.iinfo(dtype.name).min, np.iinfo(dtype.name).max)
        )
        return np.isfinite(float(value)) and value == int(value) and limits[0] <= value <= limits[1]
    rounded = float(np.array(float(value)).astype(dtype.storage))
    if isinstance(value, float) and not exact:
        return bool(np.isfinite(rounded) or not np.isfinite(value))
    return rounded == value or value != value


@pytest.mark.parametrize(
    "name", ["numpy", "torch", "tensorflow", pytest.param("jax", marks=pytest.mark.slow)]
)
def test_casts_are_checked_inside_the_framework_as_on_the_host(name, x64):
    edges = [
        sign * 2**bits + step
        for sign in (1, -1)
        for bits in (0, 7, 8, 11, 15, 16, 24, 31, 32, 53, 63, 64)
        for step in (-1, 0, 1)
    ]
    edges += [0.5, 0.1, 1e300, float("inf"), float("nan")]
    backend = get_backend(name)
    ops = HOST if name == "numpy" else backend.primitives_on("cpu")
    with np.errstate(all="ignore"):
        for old, new in product(NUMBERS, repeat=2):
            held = [x for x in edges if fits(x, old, exact=True)]
            held = [float(x) if old.is_float else int(x) for x in held]
            values = backend.adopt(np.array(held, old.storage))
            for exact in (False, True)[: 1 + (old.is_float and new.is_float)]:
                kept = kept_by_cast(ops, values, ops.cast(values, new), old, new, exact)
                got = [True] * len(held) if kept is None else np.asarray(kept).tolist()
                assert got == [fits(x, new, exact) for x in held], (old, new, exact)


@pytest.mark.parametrize("is_cached", [False, True], ids=["streamed", "resident"])
@pytest.mark.parametrize("name", FRAMEWORKS)
def test_the_device_path_gives_the_same_batches(name, is_cached, cpu_as_device, x64):
    for case in loading.CASES:
        batches = loading.compared(case, name, "cpu", is_cached)
        assert framework_of(batches[0].get("id", batches[0].get("both"))) == name
    assert not workers()


def test_chunks_are_bounded_and_cover_the_batches(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1000)
    lengths = np.where(np.arange(300) == 100, 500, np.arange(300) % 3)
    table = ma.table({"id": np.arange(300), "x": (np.arange(lengths.sum()), HOST.offsets(lengths))})
    parts = [x.table for x in chunks.chunks(Batches(table, 3), 8, chunks.array_bytes)]
    assert ma.concat(parts).to_pylist() == table.to_pylist()
    assert {len(part) for part in parts} == {3, 6, 12, 24}
    assert [len(part) for part in parts if chunks.array_bytes(part) > 1000] == [3]


def test_batches_on_a_device_belong_to_the_caller(cpu_as_device):
    data = ma.dataset({"x": np.ones(8, np.float32), "y": np.ones(8, ml_dtypes.bfloat16)})
    for source in (data, data.cache(device="cpu")):
        batches = source.batch(2).loader("torch", "cpu", label="y")
        (first, _), (second, label), *_ = batches
        weight = torch.ones(2, requires_grad=True)
        loss = (first["x"] * weight).sum()
        second["x"].mul_(weight), label.zero_()
        loss.backward()
        assert weight.grad.tolist() == [1, 1]
        assert [y.tolist() for _, y in batches] == [[1, 1]] * 4


def test_a_device_loader_resumes_pickles_and_stops(cpu_as_device):
    rows = ma.dataset({"id": np.arange(100)}).cache(device="cpu")
    data = rows.shuffle().batch(7)
    want, first = ids(data.loader()), data.loader("torch", "cpu")
    batches = iter(first)
    head = ids([next(batches), next(batches)])
    second = pickle.loads(pickle.dumps(data.loader("torch", "cpu")))
    second.load_state_dict(first.state_dict())
    assert head + ids(second) == want
    first.close()
    assert not workers()
    with pytest.raises(RuntimeError, match="stopped"):
        next(batches)
    assert list(rows.limit(0).batch(1).loader("torch", "cpu")) == []


def test_loaders_of_one_cache_get_their_own_options(cpu_as_device):
    data = ma.dataset({"a": [1, None, 2**40]}).cache(device="cpu").batch(3)
    for fill in (5, 6):
        assert data.loader("torch", "cpu", fill=fill).peek()["a"].tolist() == [1, fill, 2**40]
    with jax.enable_x64(True):
        assert data.loader("jax", "cpu", fill=0).peek()["a"][2] == 2**40
    with pytest.raises(ma.ConversionError, match="x64"):
        data.loader("jax", "cpu", fill=0).peek()


def test_an_error_waits_for_the_batches_before_it(cpu_as_device):
    def rows():
        yield from ({"id": [i, i + 1]} for i in (0, 2, 4))
        yield {"id": [6, None]}

    seen = []
    with pytest.raises(ma.NullError):
        seen.extend(ma.dataset(rows).batch(2).loader("torch", "cpu"))
    assert ids(seen) == list(range(6))


def test_loaders_refuse_what_cannot_work(simulation):
    data = ma.dataset({"id": [1, 2]}).batch(1)
    with pytest.raises(ma.BackendUnavailableError, match="numpy has no arrays on"):
        data.cache(device="cuda").loader()
    with pytest.raises(ma.BackendUnavailableError, match="'gpu' is not supported"):
        data.cache(device="gpu")
    with pytest.raises(ma.BackendUnavailableError, match="no arrays on the CPU"):
        data.loader("cupy", "cpu")
    with pytest.raises(ValueError, match="workers cannot make batches on cuda:0"):
        next(data.loader("cupy").behind_wrapper(0, 1, "worker"))
    assert data.cache(device="cuda").collect().to_pylist() == [{"id": 1}, {"id": 2}]


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_asking_for_a_gpu_that_is_not_there_says_so(name):
    if not gpus.why_not(name):
        pytest.skip("there is a GPU")
    data = ma.dataset({"id": [1]}).batch(1)
    for ask in (
        lambda: ma.column([1]).to(name, "cuda"),
        lambda: data.loader(name, "cuda"),
        lambda: data.cache(device="cuda").loader(name),
    ):
        with pytest.raises(
            ma.BackendUnavailableError, match=f"{name} cannot use the device 'cuda'"
        ):
            ask()


def test_nothing_touches_cuda_until_asked():
    code = """
        import os, sys
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        import merlin_arrow as ma
        table = ma.table({"a": [[1]]})
        ma.available_backends(), table.__arrow_c_device_array__()
        print("libcuda" in open("/proc/self/maps").read(), "cupy" in sys.modules)
        try:
            table.to("cupy")
        except ma.BackendUnavailableError as error:
            print(error)
    """
    untouched, error = run_python(code).split("\n", 1)
    assert untouched == "False False"
    assert ("It needs an NVIDIA GPU" if find_spec("cupy") else "pip install cupy-cuda12x") in error


def test_what_is_offered_to_cudf_has_only_its_types(simulation, monkeypatch):
    """cuDF itself needs a GPU. Here pyarrow takes the place of pylibcudf as the consumer."""
    column = SimpleNamespace(from_arrow=lambda producer: read_by_pyarrow(producer, simulation))
    frame = SimpleNamespace(from_pylibcudf=lambda *given: given)
    lib = SimpleNamespace(Column=column, Table=list, DataFrame=frame)
    monkeypatch.setattr(cudf, "import_framework", lambda *_: lib)
    rows = {
        "fixed": pa.array([[1, 2], None], pa.list_(pa.float16(), 2)),
        "map": pa.array([[("a", 1)], []], pa.map_(pa.large_string(), pa.int8())),
    }
    (fixed, entries), names = ma.table(rows).to_cudf()
    assert fixed == pa.array([[1, 2], None], pa.list_(pa.float32()))
    assert fixed.offsets.to_pylist() == [0, 2, 2]
    assert entries.type == pa.list_(pa.struct({"key": pa.string(), "value": pa.int8()}))
    assert names["child_names"]["map"] == {"item": {"key": {}, "value": {}}}
    with pytest.raises(ma.ConversionError, match="cuDF cannot hold 'column', which is binary"):
        ma.convert([b"a"], "cudf")


def test_what_cudf_keeps_beside_its_buffers_is_put_back(simulation):
    """pylibcudf exports fields without names, times without zones, and categories as codes."""

    def series(array, dtype):
        made = SimpleNamespace(dtype=dtype, to_pylibcudf=lambda: (Producer(array), {}))
        return SimpleNamespace(dtype=dtype, copy=lambda deep: made)

    class Categories(SimpleNamespace):
        pass

    def read(array, dtype):
        lib = SimpleNamespace(CategoricalDtype=Categories)
        return ma.column(cudf._values(lib, series(array, dtype)))

    times = pa.array([5], pa.timestamp("s"))
    nameless = pa.ListArray.from_arrays([0, 1], pa.StructArray.from_arrays([[1], times], ["", ""]))
    meant = pa.list_(pa.struct({"n": pa.int64(), "t": pa.timestamp("s", "UTC")}))
    assert read(nameless, SimpleNamespace(to_arrow=lambda: meant)).to_arrow().type == meant
    coded = Categories(categories=series(pa.array(["x", "y"]), np.dtype(object)))
    assert read(pa.array([1, None, 0], pa.uint8()), coded).to_pylist() == ["y", None, "x"]
