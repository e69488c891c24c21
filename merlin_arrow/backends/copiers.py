"""How a loader's arrays get to a device: many batches at once, on a thread that reads ahead."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from merlin_arrow.backends.base import Array, Backend, HostArray

# As CUDA aligns its own allocations.
_ALIGNMENT = 256


class Copier:
    """For a framework that stages its copies itself, and orders them with its own kernels."""

    most_batches = 1024
    """In one chunk."""
    takes_ragged = True
    """Whether arrays may be cut on the device into lengths that differ every time."""

    def __init__(self, backend: Backend, device: str) -> None:
        self.backend, self.device = backend, device
        self.ops = backend.primitives_on(device)

    def working(self) -> AbstractContextManager[Any]:
        """Around all that follows. What is made inside may be read on any stream afterwards."""
        return self.backend.on(self.device)

    def put(self, host: HostArray) -> Array:
        return self.backend.move(self.backend.adopt(host), self.device, False)

    def send(self, hosts: Sequence[HostArray]) -> list[Array]:
        return list(map(self.put, hosts))

    def split(self, array: Array, lengths: list[int]) -> Sequence[Array]:
        """`array` cut along its first axis."""
        return [array[start:stop] for start, stop in pairwise(accumulate(lengths, initial=0))]

    def guarded(self, arrays: Sequence[Array], batches: Iterator[Array]) -> Iterator[Array]:
        """`batches`, keeping `arrays` from reuse while the stream that takes one may read them."""
        return batches


class PackingCopier(Copier, ABC):
    """Lays all arrays side by side in one staging buffer, which crosses in one copy."""

    def send(self, hosts: Sequence[HostArray]) -> list[Array]:
        if not hosts:
            return []
        *starts, size = accumulate((x.nbytes + -x.nbytes % _ALIGNMENT for x in hosts), initial=0)
        staging = self.staging(max(size, _ALIGNMENT))
        memory = np.asarray(staging)
        for start, host in zip(starts, hosts, strict=True):
            np.ndarray(host.shape, host.dtype, memory, start)[...] = host
        slab = self.upload(staging)
        return [
            self.typed(slab[start : start + host.nbytes], host.dtype).reshape(host.shape)
            for start, host in zip(starts, hosts, strict=True)
        ]

    @abstractmethod
    def staging(self, size: int) -> Any:
        """Bytes on the host, page-locked where that helps, which numpy can view."""

    @abstractmethod
    def upload(self, staging: Any) -> Array:
        """The same bytes on the device. `staging` may be dropped as soon as this returns."""

    @abstractmethod
    def typed(self, part: Array, dtype: np.dtype[Any]) -> Array:
        """A view of bytes on the device as `dtype`."""
