"""Tables and loaders on a GPU. `make test-gpu` runs these; without a GPU they skip.

The cases called "simulated" run anywhere, and say nothing about hardware: see `simulated.py`.
"""

import gc
import importlib
import pickle
from decimal import Decimal
from itertools import product
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

import merlin_arrow as ma
from merlin_arrow.pipeline import chunks, feed
from tests import gpus, loading
from tests.device_arrays import Producer
from tests.gpus import FRAMEWORKS, is_on_gpu, listed
from tests.oracle import rows_of
from tests.samples import SAMPLES
from tests.support import framework_of

pytestmark = pytest.mark.usefixtures("x64")
needs = pytest.mark.gpu
ROWS = 1 << 20
TEXT = ("string", "list of structs", "map", "words")


@pytest.fixture(params=["simulated", *(pytest.param(x, marks=needs(x)) for x in FRAMEWORKS)])
def gpu(request):
    """The name of a framework that can use `device="cuda"`."""
    if request.param != "simulated":
        return request.param
    request.getfixturevalue("simulation")
    return "cupy"


@pytest.fixture(
    params=["simulated", "simulated torch", *(pytest.param(x, marks=needs(x)) for x in FRAMEWORKS)]
)
def placed(request):
    """The same, for tests that need no more of a GPU than that arrays are on it or not."""
    if request.param == "simulated torch":
        with importlib.import_module("tests.simulated_torch").Labelling():
            yield "torch"
        return
    if request.param == "simulated":
        request.getfixturevalue("simulation")
    yield request.param.replace("simulated", "cupy")


def holds_all_on_gpu(table):
    return all(is_on_gpu(array) for column in table.columns for array in column.layout.arrays())


def sample():
    names = ["int64", "uint32", "float", "bool", "string", "list_", "fixed", "list of fixed"]
    names += ["three deep", "list of structs", "map", "timestamp[us]"]
    words = pa.array([["a"], None, [], [None], ["b", "c"]])
    return ma.table({name: SAMPLES[name] for name in names} | {"words": words})


VERBS = {
    "take": lambda t: t.take([4, 0, 0, 2]),
    "take nothing": lambda t: t.take([]),
    "take by a column": lambda t: t.take(t.fill_null({"uint32": 1}).take([0, 1, 2])["uint32"]),
    "slice": lambda t: t[1:4],
    "filter": lambda t: t.filter("bool"),
    "concat": lambda t: ma.concat([t, t[3:], sample()[:2]]),
    "pad": lambda t: t.pad({"list_": 3, "list of fixed": 2, "map": 2}, side="left", mask=True),
    "pad deep": lambda t: t.pad({"three deep": (1, 2)}, truncate="keep_last"),
    "pad strings": lambda t: t.pad({"list of structs.words": (2, 2), "words": 2}, mask=True),
    "reshape": lambda t: ma.table(
        t.take([0, 3]), ma.Schema([ma.ColumnSchema("words", dims=(None, 1))])
    ),
    "cast": lambda t: t.cast({"int64": "int8", "float": "int32", "list_": "float32"}),
    "cast in Arrow": lambda t: t.cast({"list_": "string", "timestamp[us]": "timestamp[ns]"}),
    "fill": lambda t: t.fill_null({"int64": 7, "uint32": 2**32 - 1, "fixed": 0.5, "string": ""}),
}


@pytest.mark.parametrize("verb", VERBS)
def test_verbs_stay_on_the_gpu_and_agree_with_the_cpu(placed, verb):
    made = VERBS[verb](sample().to(placed, "cuda"))
    assert holds_all_on_gpu(made)
    assert rows_of(made.to_arrow()) == rows_of(VERBS[verb](sample()).to_arrow())


def test_take_concat_pad_and_cast_bring_no_array_to_the_host(simulation):
    table = sample().drop(*TEXT).to("cupy")
    for verb in ("take", "take by a column", "slice", "filter"):
        VERBS[verb](table)
    ma.concat([table, table]).pad({"list_": 3}, mask=True).cast({"int64": "int8"})
    table.to_dict(mask=table.schema.column_names)
    assert simulation.downloads == []


def test_tensor_dicts(placed):
    table = sample().drop(*TEXT)
    options = {"mask": table.schema.column_names, "stack": {"ids": ["int64", "uint32"]}}
    want, got = table.to_dict(**options), table.to(placed, "cuda").to_dict(**options)
    assert {key: listed(x) for key, x in got.items()} == {k: x.tolist() for k, x in want.items()}
    assert all(map(is_on_gpu, got.values()))


def test_errors_name_the_row(placed):
    table = ma.table({"a": [1, 300, None], "b": [[1], [2, 3], []]}).to(placed, "cuda")
    with pytest.raises(ma.ConversionError, match=r"300.*row 1"):
        table.cast({"a": "int8"})
    with pytest.raises(ma.NullError, match="row 2"):
        table.to_dict()
    with pytest.raises(ma.SchemaError, match="row 1"):
        table.pad({"b": 1})
    with pytest.raises(ma.SchemaError, match="row 1"):
        ma.table(table, ma.Schema([ma.ColumnSchema("b", is_list=True, is_ragged=False)]))
    with pytest.raises(IndexError, match="3"):
        table.take(gpus.uploaded(placed, np.array([3])))
    with pytest.raises(ma.SchemaError, match="fall"):
        ma.column(table["b"].values, gpus.uploaded(placed, np.array([0, 2, 1, 3])))
    with pytest.raises(ma.BackendUnavailableError, match="cuda:99"):
        table.to(placed, "cuda:99")


def test_devices(placed):
    column = ma.column([[1, 2], [3]]).to(placed, "cuda")
    assert column.device == "cuda:0" == column.to("cuda:0").device
    assert "(cuda:0)" in repr(column)
    assert column.to(placed, "cuda:0", copy=False).values is column.values
    assert column.to("numpy").values.tolist() == [1, 2, 3]
    with pytest.raises(ma.CopyError):
        column.to("numpy", copy=False)
    with pytest.raises(ma.CopyError):
        ma.convert(np.arange(3), placed, device="cuda", copy=False)
    if placed != "cupy":
        back = column.to("cpu")
        assert (back.device, back.take([1]).device) == ("cpu", "cpu")
        assert back.to_pylist() == [[1, 2], [3]]


def on_second(name, table):
    try:
        return table.to(name, "cuda").to("cuda:1")
    except ma.BackendUnavailableError:
        pytest.skip("there is one GPU")


def devices_of(arrays):
    return {ma.column(array).device for array in arrays}


@pytest.mark.parametrize("verb", VERBS)
def test_verbs_on_a_second_gpu(placed, verb):
    made = VERBS[verb](on_second(placed, sample()))
    assert devices_of(x for column in made.columns for x in column.layout.arrays()) == {"cuda:1"}
    assert rows_of(made.to_arrow()) == rows_of(VERBS[verb](sample()).to_arrow())


def test_arrays_in_and_out_on_a_second_gpu(placed):
    table = on_second(placed, sample().select("int64", "list_"))
    arrays, jagged = table.to_dict(fill=0), table.to_keyed_jagged()
    assert listed(jagged["lengths"]) == [1, 0, 1, 1, 1, 1, 0, 0, 1, 1]
    assert devices_of([*arrays.values(), jagged["values"], jagged["lengths"]]) == {"cuda:1"}
    with pytest.raises(ma.NullError, match="row 1"):
        table.to_dict()
    rows = ma.column([arrays["int64"], arrays["int64"]])
    assert (rows.device, rows.to_pylist()) == ("cuda:1", [[1, 0, 0, 100, 7]] * 2)


@pytest.mark.parametrize("is_cached", [False, True], ids=["streamed", "resident"])
def test_a_loader_on_a_second_gpu(gpu, is_cached):
    on_second(gpu, sample())
    for batch in loading.compared("every layout", gpu, "cuda:1", is_cached):
        assert devices_of(x for key, x in batch.items() if "word" not in key) == {"cuda:1"}


def test_a_loaders_threads_leave_the_other_gpus_alone(simulation):
    data = ma.dataset({"id": np.arange(ROWS)}).batch(1 << 18)
    with importlib.import_module("cupy").cuda.Device(1):
        simulation.selected.clear()
        for source in (data, data.cache(device="cuda")):
            assert devices_of(batch["id"] for batch in source.loader("cupy")) == {"cuda:1"}
        assert 0 not in simulation.selected


@pytest.mark.parametrize("is_read_only", [False, True])
def test_the_cuda_array_interface_is_a_loan(simulation, is_read_only):
    array = gpus.uploaded("cupy", np.arange(3))
    interface = {"shape": (3,), "typestr": "<i8", "data": (array.data.ptr, is_read_only)}
    table = ma.table({"x": SimpleNamespace(__cuda_array_interface__=interface | {"version": 3})})
    assert simulation.waits == ["device"]
    table.to_dict()["x"][0] = 9
    assert listed(array) == [0 if is_read_only else 9, 1, 2]
    del table
    assert simulation.waits == ["device", "device"]


def test_a_fill_keeps_bfloat16(placed):
    pytest.importorskip("ml_dtypes")
    table = ma.table({"x": [1.5, None]}).to(placed, "cuda").cast("bfloat16")
    filled = ma.column(table.to_dict(fill=2)["x"])
    assert (filled.schema.dtype.name, filled.to_pylist()) == ("bfloat16", [1.5, 2])


def test_dlpack_both_ways(gpu):
    if gpu != "cupy" and gpus.why_not("cupy"):
        pytest.skip(gpus.why_not("cupy"))
    column = ma.column(np.arange(12).reshape(4, 3)).to(gpu, "cuda")
    assert column.__dlpack_device__() == (2, 0)
    for part, want in ((column, column.to_pylist()), (column.slice(1), column.to_pylist()[1:])):
        only = SimpleNamespace(__dlpack__=part.__dlpack__, __dlpack_device__=part.__dlpack_device__)
        back = ma.column(only)
        assert (back.backend, back.to_pylist()) == ("cupy", want)


def test_the_device_interface_both_ways(gpu):
    if gpu != "cupy" and gpus.why_not("cupy"):
        pytest.skip(gpus.why_not("cupy"))
    table = sample().to(gpu, "cuda")
    back = ma.table(SimpleNamespace(__arrow_c_device_array__=table.__arrow_c_device_array__))
    assert holds_all_on_gpu(back)
    assert rows_of(back.to(gpu).to_arrow()) == rows_of(sample().to_arrow())


@pytest.mark.parametrize("case", loading.CASES)
@pytest.mark.parametrize("is_cached", [False, True], ids=["streamed", "resident"])
def test_a_loader_gives_the_batches_of_the_cpu(gpu, is_cached, case):
    for batch in loading.compared(case, gpu, "cuda", is_cached):
        numbers = [
            x for x in batch.values() if framework_of(x) == gpu and "string" not in str(x.dtype)
        ]
        assert numbers
        assert all(map(is_on_gpu, numbers))


def allocated(name):
    """The bytes in use on the GPU, by the framework's own count."""
    lib = importlib.import_module(name)
    if name == "torch":
        return lib.cuda.memory_allocated()
    if name == "jax":
        return sum(array.nbytes for array in lib.live_arrays())
    if name == "tensorflow":
        return lib.config.experimental.get_memory_info("GPU:0")["current"]
    if hasattr(lib, "get_default_memory_pool"):
        return lib.get_default_memory_pool().used_bytes()
    return importlib.import_module("tests.simulated").memory().used


def test_a_loaders_memory_is_bounded_and_returned(gpu, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1 << 18)
    data = ma.dataset({"id": np.arange(ROWS)}).batch(1 << 12)
    gc.collect()
    before = allocated(gpu)
    batches = iter(data.loader(gpu, "cuda"))
    for step in range(100):
        batch = next(batches)
        if step % 33 == 0:
            assert 0 < allocated(gpu) - before <= (feed.CHUNKS_AHEAD + 3) << 18
    del batch, batches
    assert allocated(gpu) == before
    cached = data.cache(device="cuda")
    cached.loader(gpu).peek()
    assert ROWS * 8 <= allocated(gpu) - before < ROWS * 16
    del cached
    assert allocated(gpu) == before


def test_a_chunk_crosses_in_one_copy_and_a_resident_epoch_sends_only_row_numbers(simulation):
    data = ma.dataset({f"c{i}": np.arange(4096) for i in range(20)}).shuffle().batch(64)
    assert len(list(data.loader("cupy"))) == 64
    assert len(simulation.uploads) <= 8 < 20
    assert sum(simulation.uploads) == 20 * 4096 * 8
    cached = data.cache(device="cuda")
    list(cached.loader("cupy"))
    simulation.uploads.clear()
    list(cached.loader("cupy"))
    assert sum(simulation.uploads) == 4096 * 8


@needs("torch")
def test_gradients_survive_the_verbs():
    import torch

    values = torch.ones(3, device="cuda", requires_grad=True)
    table = ma.table({"x": (values, [0, 2, 3])}).take([1, 1, 0]).pad(2).cast("float16")
    table["x"].values.sum().backward()
    assert values.grad.tolist() == [1, 1, 2]
    with pytest.raises(ma.ConversionError, match="detach"):
        table.to("numpy")
    assert holds_all_on_gpu(pickle.loads(pickle.dumps(sample().to("torch", "cuda"))))


def stall(cycles=200_000_000):
    """Keeps torch's current stream busy for about a tenth of a second."""
    importlib.import_module("torch").cuda._sleep(cycles)


def on_cupys_stream(stream):
    return importlib.import_module("cupy").cuda.ExternalStream(stream.cuda_stream)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        pytest.param(*pair, marks=needs("torch", *pair))
        for pair in product(["torch", "cupy"], [*FRAMEWORKS, "cudf"])
        if pair[0] != pair[1]
    ],
)
def test_a_slow_producer_on_a_side_stream_is_waited_for(source, target):
    import torch

    ma.convert(gpus.uploaded(source, np.arange(4)), target)  # compiling would hide the race
    array, side = gpus.uploaded(source, np.zeros(ROWS, np.int64)), torch.cuda.Stream()
    array += 1
    torch.cuda.synchronize()
    with torch.cuda.stream(side), on_cupys_stream(side) if source == "cupy" else torch.no_grad():
        stall()
        array += 1
    assert not side.query()
    got = ma.convert(array, target)
    assert set(got.to_arrow().to_pylist() if target == "cudf" else listed(got)) == {2}


@needs("torch", "cupy")
def test_lent_memory_is_not_reused_while_a_slow_consumer_reads_it():
    import cupy
    import torch

    side, out = torch.cuda.Stream(), torch.zeros(ROWS, dtype=torch.int64, device="cuda")
    cupy.full(ROWS, 2, np.int64)  # compiles
    lent = ma.convert(cupy.full(ROWS, 1, np.int64), "torch")
    with torch.cuda.stream(side):
        stall()
        out.copy_(lent)
    assert not side.query()
    del lent
    reused = [cupy.full(ROWS, 2, np.int64) for _ in range(4)]
    torch.cuda.synchronize()
    assert (out.unique().tolist(), int(reused[0][0])) == ([1], 2)


@needs("torch", "cupy")
def test_a_producers_event_is_waited_for():
    import torch

    producer, side = Producer(pa.array(np.zeros(ROWS, np.uint8))), torch.cuda.Stream()
    [buffer], event = producer.buffers.values(), torch.cuda.Event()
    buffer += 1
    ma.column(producer)
    torch.cuda.synchronize()
    with torch.cuda.stream(side), on_cupys_stream(side):
        stall()
        buffer += 1
        event.record()
    producer.event.value = event.cuda_event
    assert not event.query()
    assert set(listed(ma.column(producer).values)) == {2}


@pytest.mark.parametrize("is_cached", [False, True], ids=["streamed", "resident"])
@pytest.mark.parametrize("name", [pytest.param(x, marks=needs("torch", x)) for x in FRAMEWORKS[:2]])
def test_batches_outlive_a_slow_training_step(name, is_cached, monkeypatch):
    import torch

    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1 << 16)
    data = ma.dataset({"id": np.arange(ROWS)}).batch(1 << 13)
    loader = (data.cache(device="cuda") if is_cached else data).loader(name, "cuda")
    side, copies = torch.cuda.Stream(), []
    with torch.cuda.stream(side), on_cupys_stream(side) if name == "cupy" else torch.no_grad():
        for batch in loader:
            stall(10_000_000)
            copies.append(batch["id"] + 0)
    torch.cuda.synchronize()
    assert [i for copy in copies for i in listed(copy)] == list(range(ROWS))


FOR_CUDF = {
    "id": pa.array([1, None, 3, 4]),
    "flag": pa.array([True, False, None, True]),
    "word": pa.array(["a", None, "", "é"]),
    "price": pa.array([Decimal("1.25"), None, 0, 1], pa.decimal128(7, 2)),
    "when": pa.array([0, 1, None, 3], pa.timestamp("us", "Europe/Paris")),
    "history": pa.array([[1, None], None, [], [4]]),
    "deep": pa.array([[[1.5], []], [None], None, [[2.5, 3.5]]]),
    "event": pa.array([{"n": 1, "tags": ["a"]}, None, {"tags": []}, {"n": 2}]),
}


@needs("cudf")
@pytest.mark.parametrize("rows", [slice(None), slice(1, 3), slice(0, 0)], ids=str)
def test_cudf_frames_both_ways(rows):
    import cudf

    arrow = pa.table(FOR_CUDF)
    table = ma.table(cudf.DataFrame.from_arrow(arrow).iloc[rows])
    assert holds_all_on_gpu(table)
    assert table.schema == ma.table(arrow).schema
    assert rows_of(table.to_arrow()) == rows_of(arrow[rows])
    for given in (table, ma.table(arrow[rows])):
        assert rows_of(given.to_cudf().to_arrow()) == rows_of(arrow[rows])


@needs("cudf")
def test_cudf_categories_indexes_series_and_fixed_shapes():
    import cudf

    frame = cudf.DataFrame({"k": [7, 8, 9], "c": ["x", None, "x"], "n": [5, None, 6]})
    frame = frame.astype({"c": "category", "n": "category"}).set_index("k")
    assert ma.table(frame).to_pylist()[1] == {"c": None, "n": None, "k": 8}
    assert ma.column(frame["c"]).to_cudf().to_arrow().to_pylist() == ["x", None, "x"]
    table = ma.table({"e": np.arange(6, dtype=np.float16).reshape(3, 2)})
    back = ma.table(table.to_cudf(), table.schema)
    assert (back.schema, back["e"].values.shape) == (table.schema, (3, 2))
    assert back.to_pylist() == table.to_pylist()


@needs("cudf")
def test_a_cudf_frame_and_its_table_do_not_change_each_other():
    import cudf

    frame = cudf.DataFrame({"a": [1, 2, 3]})
    table = ma.table(frame)
    table.to_dict()["a"][0] = 9
    assert frame["a"].to_arrow().to_pylist() == [1, 2, 3]
    frame.iloc[1, 0] = 9
    assert table["a"].to_pylist() == [1, 2, 3]
