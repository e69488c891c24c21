"""Arrow's C Device interface: on the CPU, and for CUDA over pages that the host cannot read."""

import ctypes
import gc
import os
import threading
import weakref
from types import SimpleNamespace

import nanoarrow as na
import nanoarrow.device
import numpy as np
import psutil
import pyarrow as pa
import pytest
from hypothesis import given, settings

import merlin_arrow as ma
from tests import device_arrays, samples
from tests.device_arrays import DEVICE_TYPE, Producer, read_by_pyarrow, struct_of
from tests.oracle import rows_of
from tests.samples import SAMPLES

NOT_ON_GPU = {"string_view", "binary_view", "dictionary of views", "run-end"}
ON_GPU = [name for name in SAMPLES if name not in NOT_ON_GPU]


def only_device(producer):
    return SimpleNamespace(__arrow_c_device_array__=producer.__arrow_c_device_array__)


def batch_of(array):
    return pa.record_batch({"id": np.arange(len(array)), "x": array})


@pytest.mark.parametrize("name", SAMPLES)
def test_cpu_arrays_round_trip_with_pyarrow_and_nanoarrow(name):
    for array in (SAMPLES[name], SAMPLES[name].slice(1, 3)):
        column, table = ma.column(only_device(array)), ma.table(only_device(batch_of(array)))
        assert column.device == "cpu"
        assert rows_of(pa.array(only_device(column))) == rows_of(array)
        assert rows_of(pa.record_batch(only_device(table))["x"]) == rows_of(array)
        through = na.device.c_device_array(table)
        assert through.device_type_id == 1
        assert rows_of(ma.table(only_device(through)).to_arrow()["x"]) == rows_of(array)


def test_cpu_arrays_are_shared_and_keep_their_tags():
    values = np.arange(6)
    schema = ma.Schema([ma.ColumnSchema("x", tags="item")])
    table = ma.table(only_device(ma.table({"x": (values, [0, 2, 6])}, schema)))
    assert table["x"].values.ctypes.data == values.ctypes.data
    assert not table["x"].values.flags.writeable
    assert "item" in table.schema["x"].tags
    for producer in (table, table["x"]):
        producer.__arrow_c_device_array__(stream=None)
        with pytest.raises(NotImplementedError, match="stream"):
            producer.__arrow_c_device_array__(stream=1)


def test_the_simulated_device_cannot_be_read(simulation):
    address = ma.column(np.arange(3)).to("cupy").values.data.ptr
    reader, writer = os.pipe()
    write = ctypes.CDLL(None).write
    assert write(writer, ctypes.c_void_p(address), 1) == -1
    assert write(writer, ctypes.c_void_p(address - simulation.device + simulation.readable), 1) == 1
    os.close(reader), os.close(writer)


def check_both_ways(array, memory):
    table = ma.table(Producer(batch_of(array)))
    assert {column.backend for column in table.columns} == {"cupy"}
    assert table["id"].device == "cuda:0"
    assert rows_of(table.to_arrow()["x"]) == rows_of(array)
    assert rows_of(read_by_pyarrow(table, memory).field("x")) == rows_of(array)
    # The same masks and offsets as on the host, so that every verb can rely on them.
    names = table.schema.column_names
    want = ma.table(batch_of(array)).to_dict(mask=names)
    for key, got in table.to("numpy").to_dict(mask=names).items():
        np.testing.assert_array_equal(got, want[key], strict=True)


@pytest.mark.parametrize("name", ON_GPU)
def test_cuda_arrays_cross_both_ways_unread(name, simulation):
    for array in (SAMPLES[name], SAMPLES[name].slice(1, 3), SAMPLES[name].slice(2, 0)):
        check_both_ways(array, simulation)


def test_any_cuda_array_crosses_both_ways_unread(simulation):
    leaves = [kind for kind in samples.LEAVES if "view" not in str(kind)]

    @settings(max_examples=settings().max_examples // 2)
    @given(samples.arrays(samples.types(leaves)))
    def check(chunks):
        for array in chunks.chunks:
            check_both_ways(array, simulation)

    check()


def test_columns_records_and_tensors_cross(simulation):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(24).reshape(4, 2, 3))
    column = ma.column(Producer(tensors.slice(1)))
    assert column.values.get().tolist() == np.arange(6, 24).reshape(3, 2, 3).tolist()
    assert read_by_pyarrow(column, simulation).to_pylist() == column.values.get().tolist()
    records = ma.table({"r": SAMPLES["list of structs"]}).to("cupy")
    for column in (records["r"], records["r.n"], records.pad({"r.n": 3})["r"]):
        assert read_by_pyarrow(column, simulation).to_pylist() == column.to_pylist()


def test_fields_without_names_go_by_position(simulation):
    lists = pa.ListArray.from_arrays([0, 1], pa.StructArray.from_arrays([[2], [3]], ["", ""]))
    table = ma.table(Producer(pa.record_batch([[1], lists], ["", ""])))
    assert table.to_pylist() == [{"0": 1, "1": [{"0": 2, "1": 3}]}]


def test_numbers_are_shared_both_ways_and_never_reach_the_host(simulation):
    lists = pa.array([[1, 2], None, [3], [4, 5, 6]]).slice(1)
    producer = Producer(pa.record_batch({"x": lists}))
    schema = ma.Schema([ma.ColumnSchema("x", tags="item")])
    table = ma.table(ma.table(producer, schema))
    start = producer.buffers[lists.values.buffers()[1].address].data.ptr
    assert table["x"].values.data.ptr == start + 16
    again = ma.table(only_device(table))
    assert again["x"].values.data.ptr == start + 16
    assert "item" in again.schema["x"].tags
    assert simulation.downloads == []


def test_a_producers_memory_is_never_handed_out_to_be_written(simulation):
    table = ma.table(Producer(pa.record_batch({"x": [1, 2, 3]})))
    for array in (table[1:].to_dict()["x"], table.to("cupy")["x"].values):
        array[0] = 9
    assert table["x"].to_pylist() == [1, 2, 3]
    with pytest.raises(ma.CopyError, match="read-only"):
        ma.convert(table, "cupy", copy=False)
    with pytest.raises(BufferError, match="read-only"):
        table["x"].__dlpack__(copy=False)


def test_the_event_is_waited_for_and_exports_need_none(simulation):
    column = ma.column(Producer(pa.array([1, 2]), event=0x1234))
    assert simulation.waits == [0x1234]
    _, capsule = column.__arrow_c_device_array__()
    assert simulation.waits == [0x1234, "device"]
    assert struct_of(capsule)[device_arrays.SYNC_EVENT] == 0


def test_pinned_host_memory_is_read_as_the_cpus_after_its_event(simulation):
    capsules, event = pa.array([1, None]).__arrow_c_device_array__(), ctypes.c_void_p(7)
    struct = struct_of(capsules[1])
    struct[DEVICE_TYPE], struct[device_arrays.SYNC_EVENT] = 3, ctypes.addressof(event)
    column = ma.column(SimpleNamespace(__arrow_c_device_array__=lambda: capsules))
    assert (column.backend, column.to_pylist(), simulation.waits) == ("numpy", [1, None], [7])


def test_an_import_releases_after_its_last_view_and_after_the_gpu(simulation):
    host = np.arange(4)
    alive = weakref.ref(host)
    producer = Producer(pa.array(host))
    capsules = [producer.__arrow_c_device_array__()]
    del host, producer.data
    view = ma.column(SimpleNamespace(__arrow_c_device_array__=capsules.pop)).values[1:]
    weakref.finalize(alive(), simulation.waits.append, "released")
    assert simulation.waits == []
    del view
    assert simulation.waits == ["device", "released"]


def test_an_export_lasts_until_it_is_released_on_any_thread(simulation):
    before = simulation.used
    held = [ma.table({"x": [[1, 2], None]}).to("cupy").__arrow_c_device_array__()]
    assert simulation.used > before
    simulation.waits.clear()
    thread = threading.Thread(target=held.clear)
    thread.start()
    thread.join()
    assert (simulation.used, simulation.waits) == (before, ["device"])


@pytest.mark.parametrize(
    "backend", ["numpy", pytest.param("cupy", marks=pytest.mark.slow)], ids=["cpu", "cuda"]
)
def test_ten_thousand_round_trips_leak_nothing(backend, simulation):
    table = ma.table({"x": [[1, 2], None, [3]]}).to(backend)

    def after(trips):
        for _ in range(trips):
            ma.table(only_device(table))
        simulation.waits.clear(), simulation.uploads.clear()
        gc.collect()
        own = psutil.Process().memory_info()
        return simulation.used, pa.total_allocated_bytes(), own.rss - own.shared

    *start, memory = after(200)
    ends = [after(2000) for _ in range(5)]
    assert [end for *end, _ in ends] == [start] * 5
    # A leak shows in every stretch, where an allocator that takes a new page shows in one.
    growths = np.diff([memory, *(later for *_, later in ends)])
    assert np.median(growths) < 2000 * 64  # less than one struct a trip


def test_bad_device_arrays_are_refused(simulation):
    def lists(*offsets):
        buffer = pa.py_buffer(np.array([0, 1, 2], np.int32))
        array = pa.Array.from_buffers(pa.list_(pa.int64()), 2, [None, buffer], children=[values])
        np.frombuffer(buffer, np.int32)[:] = offsets
        return Producer(array)

    values = pa.array([1, 2])
    with pytest.raises(ma.SchemaError, match="never decrease"):
        ma.column(lists(0, 2, 1))
    with pytest.raises(ma.SchemaError, match="items 0 to 9, of 2"):
        ma.column(lists(0, 1, 9))
    with pytest.raises(ma.SchemaError, match="not in its dictionary"):
        ma.column(Producer(pa.DictionaryArray.from_arrays([0, 2], values, safe=False)))
    with pytest.raises(ma.ConversionError, match="device of Arrow's type 10"):
        ma.column(Producer(values, device_type=10))
    for name in ("string_view", "run-end"):
        with pytest.raises(ma.ConversionError, match="not read on a GPU"):
            ma.column(Producer(SAMPLES[name]))
    mixed = ma.table({"a": ma.column([1]).to("cupy"), "b": [2]})
    with pytest.raises(ma.ConversionError, match="'a' is on cuda:0, 'b' is on cpu"):
        mixed.__arrow_c_device_array__()
