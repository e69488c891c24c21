"""Arrays on a GPU, made and read by their own libraries."""

import importlib
from functools import cache
from importlib.util import find_spec

import numpy as np

from tests.support import framework_of

FRAMEWORKS = ["cupy", "torch", "jax", "tensorflow"]


@cache
def why_not(name):
    """The reason that a library's GPU tests cannot run here, or None."""
    if find_spec(name) is None:
        return f"{name} is not installed"
    if name == "cudf":
        return why_not("cupy")
    lib = importlib.import_module(name)
    if name == "jax":
        is_seen = lib.default_backend() == "gpu"
    elif name == "tensorflow":
        is_seen = lib.config.list_physical_devices("GPU")
    else:
        is_seen = lib.cuda.is_available()
    return None if is_seen else f"{name} sees no GPU"


def uploaded(name, host):
    lib = importlib.import_module(name)
    if name == "tensorflow":
        with lib.device("/GPU:0"):
            return lib.identity(lib.constant(host))
    if name == "torch":
        return lib.as_tensor(host).cuda()
    return lib.asarray(host) if name == "cupy" else lib.device_put(host, lib.devices("gpu")[0])


def is_on_gpu(array):
    name = framework_of(array)
    if name == "jax":
        return next(iter(array.devices())).platform == "gpu"
    if name == "tensorflow":
        return "GPU" in array.device
    return array.is_cuda if name == "torch" else name in ("cupy", "cudf")


def downloaded(array):
    """Something that numpy can read."""
    name = framework_of(array)
    if name == "cupy":
        with array.device:
            return array.get()
    return array.detach().cpu() if name == "torch" else array


def listed(array):
    return np.asarray(downloaded(array)).tolist()


def address(array):
    name = framework_of(array)
    if name == "cudf":
        column, _ = array.to_pylibcudf()
        while column.type().id().name == "LIST":
            column = column.list_view().child()
        return None if column.data() is None else column.data().ptr
    if name == "tensorflow":  # which has no other way to say
        from merlin_arrow.backends.spans import DLTensor, capsule_pointer

        capsule = array.__dlpack__()
        return DLTensor.from_address(capsule_pointer(capsule, b"dltensor")).data
    if name == "jax":
        return array.unsafe_buffer_pointer()
    return array.data_ptr() if name == "torch" else array.data.ptr
