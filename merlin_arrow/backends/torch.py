"""PyTorch."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from merlin_arrow.backends.base import Array, Backend, HostArray, Level
from merlin_arrow.backends.copiers import Copier, PackingCopier
from merlin_arrow.backends.primitives import Primitives
from merlin_arrow.errors import BackendUnavailableError, ConversionError
from merlin_arrow.schema import DType

if TYPE_CHECKING:
    from merlin_arrow.backends.spans import Span

_CHUNKS_IN_USE = 2

Function = TypeVar("Function", bound=Callable[..., Any])


def constant(function: Function) -> Function:
    """Have torch.compile run a pure function of strings and numbers, rather than trace it.

    It is `torch.compiler.assume_constant_result`, without importing torch.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


class TorchPrimitives(Primitives):
    def __init__(self, torch: Any, device: Any = None) -> None:
        super().__init__(torch)
        self._device = device  # for the offsets of strings, which have no tensor to lie beside

    def to_host(self, array: Array) -> HostArray:
        return np.asarray(array.cpu())

    def constant(self, host: HostArray | list[int], like: Array) -> Array:
        return self.xp.tensor(host, device=self._device if like is None else like.device)

    def full(self, shape: Sequence[Any], value: Any, like: Array) -> Array:
        return self.xp.full(tuple(shape), value, dtype=like.dtype, device=like.device)

    def arange(self, stop: Any, like: Array) -> Array:
        return self.xp.arange(stop, dtype=like.dtype, device=like.device)

    def repeat(self, array: Array, counts: Array) -> Array:
        return array.repeat_interleave(counts)

    def take(self, array: Array, indices: Array) -> Array:
        if array.dtype.is_signed:
            return array.index_select(0, indices)
        # index_select is faster, but has no kernels for the wide unsigned types.
        return self._signed(array)[indices].view(array.dtype) if array.is_cuda else array[indices]

    def where(self, keep: Array, array: Array, other: Any) -> Array:
        if array.dtype.is_signed or not array.is_cuda:
            return super().where(keep, array, other)
        choices = map(self._signed, (array, self.full((), other, array)))
        return self.xp.where(keep, *choices).view(array.dtype)

    def _signed(self, array: Array) -> Array:
        """The same bits as a type for which CUDA has every kernel."""
        size = array.element_size()
        return array if size == 1 else array.view(getattr(self.xp, f"int{8 * size}"))

    def cast(self, array: Array, dtype: DType) -> Array:
        name = dtype.storage.name if dtype.kind == "temporal" else dtype.name
        return array.to(getattr(self.xp, name))

    def copy(self, array: Array) -> Array:
        return array.clone()

    def compact(self, array: Array) -> Array:
        return array.clone(memory_format=self.xp.contiguous_format)

    def trues(self, shape: Sequence[Any], like: Array) -> Array:
        return self.xp.ones(tuple(shape), dtype=self.xp.bool, device=like.device)

    def minimum(self, array: Array, most: int) -> Array:
        return array.clamp(max=most)

    def nonzero(self, keep: Array) -> Array:
        return keep.nonzero()[:, 0]

    def holds(self, condition: Array, message: str) -> bool:
        if not _is_traced(self.xp, condition):
            return bool(condition.all())
        self.xp._assert_async(condition.all(), _as_c_literal(message))
        return True


@constant
def _as_c_literal(message: str) -> str:
    """Inductor pastes a message into C++ source unescaped, and ours hold users' column names."""
    return re.sub(r"[^A-Za-z0-9 '.,=_()\[\]:-]", "_", message.replace('"', "'"))


def _is_traced(torch: Any, array: Array) -> bool:
    return bool(torch.compiler.is_compiling() or array.is_meta)


class TorchCopier(PackingCopier):
    def staging(self, size: int) -> Any:
        return self.backend.lib.empty(size, dtype=self.backend.lib.uint8, device="cpu")

    def upload(self, staging: Any) -> Array:
        return staging.to(self.device)

    def typed(self, part: Array, dtype: np.dtype[Any]) -> Array:
        return part.view(getattr(self.backend.lib, dtype.name))

    def split(self, array: Array, lengths: list[int]) -> Sequence[Array]:
        # Unlike views, these parts count their edits apart: editing one batch does not break the
        # backward pass of another. That is only unsafe if `array` itself is edited.
        parts: Sequence[Array] = array.unsafe_split_with_sizes(lengths)
        return parts


class TorchCudaCopier(TorchCopier):
    def __init__(self, backend: Backend, device: str) -> None:
        super().__init__(backend, device)
        self._starts: deque[Any] = deque()

    @contextmanager
    def working(self) -> Iterator[None]:
        torch = self.backend.lib
        stream = _side_stream(torch, self.device)
        with torch.cuda.device(self.device), torch.cuda.stream(stream):
            yield
            stream.synchronize()

    def staging(self, size: int) -> Any:
        torch = self.backend.lib
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def upload(self, staging: Any) -> Array:
        # torch's pool of pinned memory keeps a block from reuse until its copy is done.
        return staging.to(self.device, non_blocking=True)

    def guarded(self, arrays: Sequence[Array], batches: Iterator[Array]) -> Iterator[Array]:
        torch, told = self.backend.lib, None
        device = torch.device(self.device)
        # Memory is free only once the GPU is done with it, so the host must not run far ahead.
        self._starts.append(torch.cuda.current_stream(device).record_event())
        if len(self._starts) > _CHUNKS_IN_USE:
            self._starts.popleft().synchronize()
        for batch in batches:
            stream = torch.cuda.current_stream(device)
            if stream.cuda_stream != told:
                told = stream.cuda_stream
                for array in arrays:
                    array.record_stream(stream)
            yield batch


@cache
def _side_stream(torch: Any, device: str) -> Any:
    """One for each device, because torch's allocator keeps freed memory by stream."""
    return torch.cuda.Stream(device)


class TorchBackend(Backend):
    name = module = "torch"
    takes_strides = True
    has_ragged = True
    has_cuda = True

    def owns(self, array: Any) -> bool:
        return isinstance(array, self.lib.Tensor)

    def to_numpy(self, array: Array) -> HostArray:
        if array.is_meta:
            raise ConversionError("The tensor is on meta, and so has no values")
        # Not DLPack, which loses the sign of a negated view and lets resize_ free the memory.
        if array.dtype == self.lib.bfloat16:
            bits = array.detach().resolve_neg().view(self.lib.int16)
            return self.to_numpy(bits).view(DType("bfloat16").storage)
        host: HostArray = array.numpy(force=True)
        return host

    def why_not_exported(self, array: Array) -> str | None:
        if not (array.is_cpu or array.is_cuda):
            return f"it is on {array.device}"
        return "it is a lazily negated view" if array.is_neg() else None

    def from_numpy(self, host: HostArray) -> Array:
        # Never DLPack: it aborts on negative strides, where this raises.
        if host.dtype.kind == "V":
            return self.lib.from_numpy(host.view(np.int16)).view(self.lib.bfloat16)
        return self.lib.from_numpy(host)

    def is_traced(self, array: Array) -> bool:
        # Inside torch.func's transforms a tensor has values, but no memory to show for them.
        return _is_traced(self.lib, array) or bool(self.lib._C._are_functorch_transforms_active())

    def split_ragged(self, array: Array) -> tuple[Array | list[Array], list[Level]] | None:
        torch = self.lib
        if not array.is_nested:
            if array.layout != torch.strided:
                raise ConversionError(f"The tensor is {array.layout}", "Call .to_dense() on it.")
            return None
        if array.layout != torch.jagged:
            return list(array.unbind()), []
        if isinstance(array.shape[1], int):
            raise ConversionError("The tensor's ragged axis is not axis 1", "Transpose it back.")
        values, offsets = array.values(), array.offsets()
        if array.lengths() is not None:  # a view, with gaps between its rows
            ops = TorchPrimitives(torch)
            starts, offsets = offsets[:-1], ops.offsets(array.lengths())
            values = ops.take_runs(values, starts, offsets)
        return values, [offsets]

    def join_ragged(self, values: Array, offsets: Sequence[Array]) -> Array:
        # Left without the longest row's length, torch pads every row to the total length.
        known = {}
        if not self.is_traced(values) and len(lengths := offsets[0].diff()):
            known = dict(
                zip(("min_seqlen", "max_seqlen"), map(int, lengths.aminmax()), strict=True)
            )
        return self.lib.nested.nested_tensor_from_jagged(values, offsets[0], **known)

    def why_not_ragged(self, dtype: DType, rank: int) -> str | None:
        if rank > 1:
            return f"it has {rank} levels of offsets, and torch's jagged tensors have one"
        return super().why_not_ragged(dtype, rank)

    def check_device(self, device: Any) -> str:
        if str(device) == "cpu":
            return "cpu"
        try:
            return str(self.lib.empty(0, device=device).device)
        except (RuntimeError, AssertionError, ImportError) as error:
            reason = str(error).partition("\n")[0].rstrip(".")
            raise BackendUnavailableError(
                f"torch cannot use the device {str(device)!r}: {reason}"
            ) from error

    def move(self, array: Array, device: Any, non_blocking: bool) -> Array:
        # A copy to the host must be over before numpy or Arrow, which know no streams, can see it.
        return array.to(device, non_blocking=non_blocking and device != "cpu")

    def cuda_index(self, array: Array) -> int | None:
        return int(array.device.index) if array.is_cuda else None

    def to_dlpack(self, array: Array) -> Any:
        # Unlike __dlpack__, this takes tensors from a device that is not the current one.
        return self.lib.utils.dlpack.to_dlpack(array.detach().resolve_neg())

    def from_dlpack(self, span: Span) -> Array:
        return self.lib.from_dlpack(span.__dlpack__())

    def copier(self, device: str) -> Copier:
        return (TorchCudaCopier if device.startswith("cuda") else TorchCopier)(self, device)

    def pin(self, array: Array) -> Array:
        # As in torch's DataLoader, there is nothing to do without an accelerator.
        return array.pin_memory() if array.is_cpu and self.lib.accelerator.is_available() else array

    def dtype_of(self, array: Array) -> DType:
        return DType(str(array.dtype).removeprefix("torch."))

    def is_plain(self, array: Array) -> bool:
        return bool(
            array.is_cpu
            and array.layout == self.lib.strided
            and not (array.is_nested or array.requires_grad or array.is_neg())
            and not self.is_traced(array)
        )

    def device_of(self, array: Array) -> str:
        return str(array.device)

    def has_gradient(self, array: Array) -> bool:
        return bool(array.requires_grad)

    def detach(self, array: Array) -> Array:
        return array.detach()

    def primitives(self, arrays: Iterable[Array]) -> Primitives:
        first = next(iter(arrays), None)
        return TorchPrimitives(self.lib, None if first is None else first.device)

    def primitives_on(self, device: str) -> Primitives:
        return TorchPrimitives(self.lib, device)

    def adopt_dense(self, blocks: Sequence[HostArray]) -> list[Iterator[Array]]:
        # Slices of one tensor would share a storage and a version counter, so editing one
        # batch would break the backward pass of another, and saving one would save them all.
        direct = self.lib.from_numpy
        return [map(self.from_numpy if b.dtype.kind == "V" else direct, b) for b in blocks]
