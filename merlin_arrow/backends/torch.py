"""PyTorch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from merlin_arrow.backends.base import Array, Backend, HostArray
from merlin_arrow.backends.primitives import Primitives
from merlin_arrow.errors import ConversionError
from merlin_arrow.schema import DType


def _from_numpy(torch: Any, host: HostArray) -> Array:
    # Never DLPack: it aborts on negative strides, where this raises.
    if host.dtype.kind == "V":
        return torch.from_numpy(host.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(host)


class TorchPrimitives(Primitives):
    def constant(self, host: HostArray, like: Array) -> Array:
        return _from_numpy(self.xp, np.array(host)).to(like.device)

    def arange(self, stop: Any, like: Array) -> Array:
        return self.xp.arange(stop, dtype=like.dtype, device=like.device)

    def repeat(self, array: Array, counts: Array) -> Array:
        return array.repeat_interleave(counts)

    def take(self, array: Array, indices: Array) -> Array:
        # index_select is faster, but has no kernels for the wide unsigned types.
        return array.index_select(0, indices) if array.dtype.is_signed else array[indices]

    def cast(self, array: Array, dtype: DType) -> Array:
        return array.to(getattr(self.xp, dtype.storage.name))

    def copy(self, array: Array) -> Array:
        return array.clone()

    def trues(self, shape: Sequence[Any], like: Array) -> Array:
        return self.xp.ones(tuple(shape), dtype=self.xp.bool, device=like.device)


class TorchBackend(Backend):
    name = module = "torch"
    takes_strides = True

    def owns(self, array: Any) -> bool:
        return isinstance(array, self.lib.Tensor)

    def to_numpy(self, array: Array) -> HostArray:
        if not array.is_cpu:
            raise ConversionError(f"The tensor is on {array.device}", "Call .cpu() on it first.")
        # Not DLPack, which loses the sign of a negated view and lets resize_ free the memory.
        if array.dtype == self.lib.bfloat16:
            bits = array.detach().resolve_neg().view(self.lib.int16)
            return self.to_numpy(bits).view(DType("bfloat16").storage)
        host: HostArray = array.numpy(force=True)
        return host

    def why_not_exported(self, array: Array) -> str | None:
        return "it is a lazily negated view" if array.is_neg() else None

    def from_numpy(self, host: HostArray) -> Array:
        return _from_numpy(self.lib, host)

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
