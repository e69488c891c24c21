"""What is shared, what is copied, and what must never reach a framework."""

import gc
import itertools

import jax
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
import torch

import merlin_arrow as ma
from tests.support import BACKENDS, framework_of, native, pointer, run_python


def aligned(values):
    array = np.frombuffer(pa.allocate_buffer(values.nbytes), values.dtype).reshape(values.shape)
    array[...] = values
    return array


@pytest.mark.parametrize(("source", "target"), list(itertools.product(BACKENDS, repeat=2)))
@pytest.mark.parametrize("dtype", ["float32", "uint16", "bool"])
def test_memory_is_shared_exactly_when_safe(source, target, dtype):
    host = aligned(np.arange(12).reshape(6, 2).astype(dtype))
    array = host if source == "numpy" else native(source, host)
    column = ma.column(array)
    shared, copied = column.to(target).values, column.to(target, copy=True).values
    for result in (shared, copied):
        assert (framework_of(result), np.asarray(result).tolist()) == (target, host.tolist())
    assert pointer(copied) != pointer(array)
    if target == "torch" and source in ("tensorflow", "jax"):
        assert pointer(shared) != pointer(array)
        with pytest.raises(ma.CopyError, match="read-only"):
            column.to(target, copy=False)
    else:
        assert pointer(shared) == pointer(column.to(target, copy=False).values) == pointer(array)


@pytest.mark.parametrize("width", [8, 8192])
def test_embeddings_share_the_arrow_buffer(width, backend):
    values = aligned(np.ones(2000 * width, np.float32))
    table = ma.table({"e": pa.FixedSizeListArray.from_arrays(values, width)}).to(
        backend, copy=False
    )
    assert pointer(table.to_dict()["e"]) == pointer(values)
    assert table["e"].to_arrow().values.buffers()[1].address == pointer(values)


def test_writes_show_through_only_mutable_arrow_memory(tmp_path):
    mutable = pa.array([1, 2])
    ma.column(mutable).to("torch").values[0] = 9
    assert mutable.to_pylist() == [9, 2]

    np.arange(8).tofile(tmp_path / "raw")
    buffer = pa.memory_map(str(tmp_path / "raw")).read_buffer()
    mapped = ma.column(pa.Array.from_buffers(pa.int64(), 8, [None, buffer]))
    mapped.to("torch").values.add_(1)
    assert mapped.to_pylist() == list(range(8))
    assert pointer(mapped.to("tensorflow", copy=False).values) == buffer.address


VIEWS = {
    "misaligned": lambda a: a[1:],
    "strided": lambda a: a[::2],
    "reversed": lambda a: a[::-1],
    "transposed": lambda a: a.reshape(3, 4).T,
    "broadcast": lambda a: np.broadcast_to(a[:1], (4,)),
    "big-endian": lambda a: a.astype(">f4"),
    "off its own size": lambda a: np.frombuffer(bytearray(b"\0" + a.tobytes()), a.dtype, offset=1),
    "one reversed row": lambda a: a[:1][::-1],
    "empty": lambda a: a[3:3],
}


@pytest.mark.parametrize("view", VIEWS)
def test_awkward_memory_arrives_whole_and_usable(view, backend):
    host = VIEWS[view](aligned(np.arange(12, dtype=np.float32)))
    column = ma.column(host).to(backend)
    assert np.asarray(column.values * 2).tolist() == (host * 2).tolist()
    assert ma.column(host).to_pylist() == host.tolist()


@pytest.mark.parametrize(
    ("view", "target", "reason"),
    [
        ("misaligned", "tensorflow", "aligned to 64"),
        ("misaligned", "jax", "aligned to 64"),
        ("strided", "tensorflow", "strides"),
        ("reversed", "torch", "strides"),
        ("big-endian", "numpy", "byte order"),
    ],
)
def test_copy_false_gives_the_reason(view, target, reason):
    column = ma.column(VIEWS[view](aligned(np.arange(12, dtype=np.float32))), name="x")
    with pytest.raises(ma.CopyError, match=f"'x' cannot be shared: .*{reason}"):
        column.to(target, copy=False)


def test_copy_false_refuses_hidden_copies():
    for data, target in [
        (pa.chunked_array([[1.0], [2.0]]), "numpy"),
        (pa.array([1, 1]).dictionary_encode(), "numpy"),
        (aligned(np.arange(2)), "jax"),
    ]:
        with pytest.raises(ma.CopyError):
            ma.column(data).to(target, copy=False)


@pytest.mark.parametrize("target", BACKENDS)
def test_bfloat16_crosses_bit_for_bit(target):
    tensor = torch.tensor([1.5, -3e38], dtype=torch.bfloat16)
    column = ma.column(tensor).to(target)
    assert column.schema.dtype.name == "bfloat16"
    assert torch.equal(column.take([0, 1]).to("torch").values, tensor)
    assert column.to_pylist() == tensor.tolist()


def test_a_negated_torch_view_keeps_its_sign(backend):
    tensor = torch.tensor([1 + 2j]).conj().imag
    assert tensor.is_neg()
    assert ma.column(tensor).to(backend).to_pylist() == [-2.0]


def test_views_outlive_their_producer_and_lock_its_storage(backend):
    tensor = torch.arange(1000, dtype=torch.int32)
    values = ma.column(tensor).to("tensorflow").to(backend).values
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.resize_(10**6)
    del tensor
    gc.collect()
    assert np.asarray(values).tolist() == list(range(1000))


def test_tensorflow_strings_cross(backend):
    column = ma.column(tf.constant([["a", "é"]])).to(backend)
    assert column.to_pylist() == [[b"a", "é".encode()]]


@pytest.mark.parametrize(
    "make", [lambda: torch.ones(2, requires_grad=True), lambda: tf.Variable([1.0, 1.0])]
)
def test_gradients_do_not_leave_unasked(make):
    column = ma.column(make(), name="w")
    with pytest.raises(ma.ConversionError, match=r"'w' has gradients.*detach=True"):
        column.to("numpy")
    assert column.to("jax", detach=True).values.tolist() == [1, 1]


def test_row_operations_are_differentiable():
    def total(values):
        table = ma.table({"x": (values, [0, 1, 3])})
        return sum(ma.concat([table.take([1, 1]), table.slice(0, 1)])["x"].values)

    leaf, variable = torch.ones(3, requires_grad=True), tf.Variable([1.0] * 3)
    total(leaf).backward()
    with tf.GradientTape() as tape:
        result = total(variable)
    assert leaf.grad.tolist() == jax.grad(total)(jax.numpy.ones(3)).tolist() == [1, 2, 2]
    assert tf.convert_to_tensor(tape.gradient(result, variable)).numpy().tolist() == [1, 2, 2]


def test_narrowed_times_come_back_from_jax_whole():
    days = pa.array([3, None], pa.duration("s"))
    column = ma.column(days).to("jax")
    assert column.take([0, 1]).to_arrow() == column.to("torch").to_arrow() == days
    assert column.to("numpy").values.dtype == np.int64


def test_unknown_backends_and_devices_raise():
    column = ma.column([1])
    assert set(BACKENDS) <= set(ma.available_backends())
    assert column.to("torch", device="cpu").device == "cpu"
    with pytest.raises(ma.BackendUnavailableError, match="'torch'"):
        column.to("pytorch")
    with pytest.raises(ma.BackendUnavailableError, match="'cuda'"):
        column.to("torch", device="cuda")


def test_importing_loads_no_framework_and_a_missing_one_says_how_to_install():
    output = run_python("""
        import sys
        import merlin_arrow as ma
        ma.available_backends()
        heavy = {"torch", "tensorflow", "jax", "pandas", "polars", "numba"}
        print(heavy & sys.modules.keys())
        sys.modules["torch"] = None
        print("torch" in ma.available_backends())
        try:
            ma.column([1]).to("torch")
        except ImportError as error:
            print(error)
    """)
    assert output.splitlines()[:2] == ["set()", "False"]
    assert "pip install torch" in output
