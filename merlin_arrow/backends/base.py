"""What a framework must supply, and the rules for handing memory to it."""

from __future__ import annotations

import importlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from merlin_arrow.backends.copiers import Copier
from merlin_arrow.backends.memory import address, aligned_copy
from merlin_arrow.errors import BackendUnavailableError, ConversionError, CopyError
from merlin_arrow.schema import DType
from merlin_arrow.schema.dtype import TEXT_KINDS

if TYPE_CHECKING:
    from merlin_arrow.backends.primitives import Primitives
    from merlin_arrow.backends.spans import Span

Array = Any
"""An array of any framework."""
HostArray = NDArray[Any]
Level = Array | int
"""A level of lists: its offsets, or the size that all its lists have."""


_DTYPES: dict[Any, DType] = {}
_SAMPLED = 128


class Backend(ABC):
    """A framework's arrays, as seen through numpy. A subclass with a `name` registers itself.

    Three methods are required: `owns`, `to_numpy` and `from_numpy`. The attributes say what
    memory `from_numpy` may be given; anything else is copied first.
    """

    registered: ClassVar[dict[str, Backend]] = {}
    on_import: ClassVar[list[Callable[[str, Any], None]]] = []
    """Called with a backend's name and module when that is first used."""

    name: ClassVar[str]
    module: ClassVar[str]
    """The framework's top-level module, imported only when its arrays are asked for."""
    package: ClassVar[str | None] = None
    """The name to install it by, if that is not the module's."""
    alignment: ClassVar[int] = 1
    """Shared memory must start at a multiple of this many bytes, at most 64."""
    takes_strides: ClassVar[bool] = False
    writes_in_place: ClassVar[bool] = True
    """Whether the framework ignores that memory is read-only."""
    has_strings: ClassVar[bool] = False
    """Whether `from_opaque` gives a string tensor, which cannot hold None."""
    has_ragged: ClassVar[bool] = False
    """Whether the framework has a ragged tensor, which `join_ragged` makes."""
    has_cuda: ClassVar[bool] = False
    """Whether its arrays can be on a GPU, where `to_dlpack` and `from_dlpack` share them."""
    narrowing_remedy: ClassVar[str] = "Cast the column first."
    narrows: ClassVar[bool] = False
    """Whether it overrides `narrowed`."""

    def __init_subclass__(cls) -> None:
        cls.narrows = cls.narrowed is not Backend.narrowed
        if "name" in vars(cls):
            Backend.registered[cls.name] = cls()

    def __reduce__(self) -> tuple[Any, ...]:
        return _registered, (type(self),)

    def __repr__(self) -> str:
        return f"<Backend {self.name!r}>"

    @cached_property
    def lib(self) -> Any:
        """The framework's module."""
        lib = import_framework(self.module, self.package)
        for listener in Backend.on_import:
            listener(self.name, lib)
        return lib

    @abstractmethod
    def owns(self, array: Any) -> bool:
        """Whether the type of `array` is one of this framework's array types."""

    @abstractmethod
    def to_numpy(self, array: Array) -> HostArray:
        """A view of the values, without gradients; read-only if the framework's arrays are.

        An array on a GPU is copied.
        """

    @abstractmethod
    def from_numpy(self, host: HostArray) -> Array:
        """An array over `host`'s memory, which satisfies the attributes above."""

    def length(self, array: Array) -> Any:
        return array.shape[0]

    def dtype_of(self, array: Array) -> DType:
        """The type of the array's elements."""
        native = array.dtype
        return _DTYPES.get(native) or _DTYPES.setdefault(native, DType(native))

    def native_dtype(self, dtype: DType) -> Any:
        """The framework's dtype for arrays of `dtype`."""
        if dtype.is_opaque:
            return dtype.storage
        return self.from_numpy(aligned_copy(np.zeros(1, self.narrowed(dtype.storage)))).dtype

    def narrowed(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        """The dtype that stands in for `dtype`, if the framework lacks it. Callers check values."""
        return dtype

    def cuda_index(self, array: Array) -> int | None:
        """The number of the GPU that holds `array`, if one does."""
        return None

    def device_of(self, array: Array) -> str:
        """Where `array` is: "cpu", or a GPU such as "cuda:0"."""
        index = self.cuda_index(array)
        return "cpu" if index is None else f"cuda:{index}"

    def default_device(self) -> str:
        """Where `from_numpy` puts arrays."""
        return "cpu"

    def check_device(self, device: Any) -> str:
        """The name that `device_of` gives to `device`. Raises unless arrays can be put there."""
        if str(device) != "cpu":
            raise BackendUnavailableError(
                f"{self.name} has no arrays on the device {str(device)!r}",
                "Name a framework that has: torch, jax, tensorflow or cupy.",
            )
        return "cpu"

    def on(self, device: str) -> AbstractContextManager[Any]:
        """A scope in which the framework makes its arrays on `device`, if it has such scopes."""
        return nullcontext()

    def move(self, array: Array, device: Any, non_blocking: bool) -> Array:
        """`array` on a device that `check_device` named; itself if it is there."""
        return array

    def is_immutable(self, array: Array) -> bool:
        """Whether other frameworks must not write to an array on a GPU."""
        return not self.writes_in_place

    def to_dlpack(self, array: Array) -> Any:
        """An unversioned capsule of the values, whose kernels are at least queued."""
        raise NotImplementedError

    def from_dlpack(self, span: Span) -> Array:
        """An array over the GPU memory that `span` describes, for a framework that `has_cuda`."""
        raise NotImplementedError

    def copier(self, device: str) -> Copier:
        """What takes a loader's batches from the host to `device`."""
        return Copier(self, device)

    def pin(self, array: Array) -> Array:
        """`array` in page-locked memory, if the framework has such a thing."""
        return array

    def is_traced(self, array: Array) -> bool:
        """Whether `array` stands for values that are not known yet."""
        return False

    def is_plain(self, array: Array) -> bool:
        """Whether `array` is dense, and `to_numpy` would be a view that loses nothing."""
        return not (
            self.is_traced(array)
            or self.split_ragged(array)
            or self.has_gradient(array)
            or self.why_not_exported(array)
            or self.cuda_index(array) is not None
        )

    def split_ragged(self, array: Array) -> tuple[Array | list[Array], list[Level]] | None:
        """The values or rows of a ragged tensor, and the levels above them, outermost first."""
        return None

    def join_ragged(self, values: Array, offsets: Sequence[Array]) -> Array:
        """The framework's ragged tensor. Only asked for when `why_not_ragged` has no reason."""
        raise NotImplementedError

    def why_not_ragged(self, dtype: DType, rank: int) -> str | None:
        """The reason that `join_ragged` cannot hold `rank` levels of lists of `dtype`."""
        if not self.has_ragged:
            return f"{self.name} has no ragged tensor"
        if dtype.is_opaque and not (self.has_strings and dtype.kind in TEXT_KINDS):
            return f"{self.name} has no {dtype} tensors"
        return None

    def has_gradient(self, array: Array) -> bool:
        """Whether gradients flow through `array`, and would be lost if it left the framework."""
        return False

    def detach(self, array: Array) -> Array:
        """`array` without its gradients, sharing its memory."""
        return array

    def primitives(self, arrays: Iterable[Array]) -> Primitives | None:
        """Operations that work on `arrays` inside the framework; None to work through numpy."""
        return None

    def primitives_on(self, device: str) -> Primitives:
        """Operations inside a framework that `has_cuda`, on arrays that are on `device`."""
        raise NotImplementedError

    def why_not_exported(self, array: Array) -> str | None:
        """The reason that `to_numpy` has to copy `array`, if it does."""
        return None

    def why_not_shared(self, host: HostArray) -> str | None:
        """The reason that `host` may not be given to `from_numpy`, if there is one."""
        flags = host.flags
        if self.writes_in_place and not flags.writeable:
            return f"its memory is read-only, and {self.name} writes in place"
        irregular = any(stride < 0 or stride % host.itemsize for stride in host.strides)
        if irregular or not (flags.c_contiguous or self.takes_strides):
            return f"{self.name} cannot use its strides"
        if not flags.aligned or (self.alignment > 1 and address(host) % self.alignment):
            return f"its memory is not aligned to {max(self.alignment, host.itemsize)} bytes"
        return None

    def adopt(self, host: HostArray, copy: bool | None = None) -> Array:
        """`host` as this framework's array: shared if that is safe and `copy` allows."""
        # The usual case first. numpy calls an axis of one entry contiguous whatever its stride.
        if (
            self.alignment == 1
            and host.flags.carray
            and not copy
            and host.size
            and 1 not in host.shape
        ):
            return self.from_numpy(host)
        reason = self.why_not_shared(host)
        if reason and copy is False and host.size:
            raise CopyError(reason)
        return self.from_numpy(aligned_copy(host) if reason or copy else host)

    def from_opaque(self, values: pa.Array, shape: Sequence[int], name: str) -> Array:
        """The strings, binary, decimals or nulls of the column `name`, as an array of `shape`."""
        if "pandas" not in sys.modules:
            pa.array(())  # imports pandas, as to_numpy would, which swallows a Ctrl-C meanwhile
        try:
            return _objects(values).reshape(shape)
        except pa.ArrowException as error:
            raise ConversionError(
                f"{name!r} holds a string that is not UTF-8", "Give it the dtype 'binary'."
            ) from error

    def adopt_dense(self, blocks: Sequence[HostArray]) -> list[Iterator[Array]]:
        """For each block of shape [batches, rows, ...], an iterator over its batches.

        The blocks are contiguous and writable, and pass to the framework for good.
        """
        return [
            map(self.from_numpy, block)
            if self.aligns_every_batch(block)
            else map(self.from_numpy, map(aligned_copy, block))
            for block in blocks
        ]

    def aligns_every_batch(self, block: HostArray) -> bool:
        return not (address(block) | block.strides[0]) % self.alignment

    def adopt_ragged(self, streams: Sequence[Iterator[HostArray]]) -> list[Iterator[Array]]:
        """The same for streams of contiguous, writable arrays of any length and alignment."""
        if self.alignment > 1:
            streams = [map(aligned_copy, stream) for stream in streams]
        return [map(self.from_numpy, stream) for stream in streams]


def _objects(values: pa.Array) -> HostArray:
    """Where values repeat, equal ones become one object, which takes half the time."""
    is_long = len(values) >= 8 * _SAMPLED and values.type in (pa.large_string(), pa.large_binary())
    if is_long and len(values[:_SAMPLED].unique()) < _SAMPLED * 2 // 3:
        encoded = values.dictionary_encode("encode")
        distinct = encoded.dictionary.to_numpy(zero_copy_only=False)
        return np.asarray(distinct.take(encoded.indices.to_numpy()))
    return np.asarray(values.to_numpy(zero_copy_only=False, writable=True))


def import_framework(module: str, package: str | None = None) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise BackendUnavailableError(
            f"{module} cannot be imported: {error}", f"Run `pip install {package or module}`."
        ) from error


def _registered(kind: type[Backend]) -> Backend:
    backend = Backend.registered[kind.name]
    backend.lib  # noqa: B018 (a table that is unpickled here must be known to its framework)
    return backend
