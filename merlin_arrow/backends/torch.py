"""PyTorch."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from merlin_arrow.backends.base import Array, Backend, HostArray, Level
from merlin_arrow.backends.primitives import Primitives
from merlin_arrow.errors import BackendUnavailableError, ConversionError
from merlin_arrow.schema import DType

Function = TypeVar("Function", bound=Callable[..., Any])


def constant(function: Function) -> Function:
    """Have torch.compile run a pure function of strings and numbers, rather than trace it.

    It is `torch.compiler.assume_constant_result`, without importing torch.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


class TorchPrimitives(Primitives):
    def constant(self, host: HostArray | list[int], like: Array) -> Array:
        return self.xp.tensor(host, device=None if like is None else like.device)

    def full(self, shape: Sequence[Any], value: Any, like: Array) -> Array:
        return self.xp.full(tuple(shape), value, dtype=like.dtype, device=like.device)

    def arange(self, stop: Any, like: Array) -> Array:
        return self.xp.arange(stop, dtype=like.dtype, device=like.device)

    def repeat(self, array: Array, counts: Array) -> Array:
        return array.repeat_interleave(counts)

    def take(self, array: Array, indices: Array) -> Array:
        # index_select is faster, but has no kernels for the wide unsigned types.
        return array.index_select(0, indices) if array.dtype.is_signed else array[indices]

    def cast(self, array: Array, dtype: DType) -> Array:
        name = dtype.storage.name if dtype.kind == "temporal" else dtype.name
        return array.to(getattr(self.xp, name))

    def copy(self, array: Array) -> Array:
        return array.clone()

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


class TorchBackend(Backend):
    name = module = "torch"
    takes_strides = True
    has_ragged = True

    def owns(self, array: Any) -> bool:
        return isinstance(array, self.lib.Tensor)

    def to_numpy(self, array: Array) -> HostArray:
        if not array.is_cpu:
            raise ConversionError(f"The tensor is on {array.device}", "Move it with .to('cpu').")
        # Not DLPack, which loses the sign of a negated view and lets resize_ free the memory.
        if array.dtype == self.lib.bfloat16:
            bits = array.detach().resolve_neg().view(self.lib.int16)
            return self.to_numpy(bits).view(DType("bfloat16").storage)
        host: HostArray = array.numpy(force=True)
        return host

    def why_not_exported(self, array: Array) -> str | None:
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

    def check_device(self, device: Any) -> None:
        if device is None or str(device) == "cpu":
            return
        try:
            self.lib.empty(0, device=device)
        except (RuntimeError, AssertionError, ImportError) as error:
            reason = str(error).partition("\n")[0].rstrip(".")
            raise BackendUnavailableError(
                f"torch cannot use the device {str(device)!r}: {reason}"
            ) from error

    def move(self, array: Array, device: Any, non_blocking: bool) -> Array:
        return array.to(device, non_blocking=non_blocking)

    def pin(self, array: Array) -> Array:
        # As in torch's DataLoader, there is nothing to do without an accelerator.
        return array.pin_memory() if array.is_cpu and self.lib.accelerator.is_available() else array

    def dtype_of(self, array: Array) -> DType:
        return DType(str(array.dtype).removeprefix("torch."))

    def is_plain(self, array: Array) -> bool:
        return bool(array.is_cpu and not array.is_nested and super().is_plain(array))

    def device_of(self, array: Array) -> str:
        return str(array.device)

    def has_gradient(self, array: Array) -> bool:
        return bool(array.requires_grad)

    def detach(self, array: Array) -> Array:
        return array.detach()

    def primitives(self, arrays: Iterable[Array]) -> Primitives:
        return TorchPrimitives(self.lib)

    def adopt_dense(self, blocks: Sequence[HostArray]) -> list[Iterator[Array]]:
        # Slices of one tensor would share a storage and a version counter, so editing one
        # batch would break the backward pass of another, and saving one would save them all.
        direct = self.lib.from_numpy
        return [map(self.from_numpy if b.dtype.kind == "V" else direct, b) for b in blocks]
