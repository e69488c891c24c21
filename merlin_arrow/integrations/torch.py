"""A loader as a torch `IterableDataset`. Importing this module imports torch."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.data import IterableDataset, get_worker_info

from merlin_arrow.backends.memory import ALIGNMENT
from merlin_arrow.pipeline import Loader


class TorchDataset(IterableDataset):  # type: ignore[misc]
    """For `DataLoader(dataset, batch_size=None)`. Workers take turns, which keeps the order."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._iterations = loader, 0

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        if worker is None:
            return self._loader.behind_wrapper()
        # The workers of one iteration have one base seed, and persistent ones count alike too.
        self._iterations += 1
        token = f"{worker.seed - worker.id}/{self._iterations}"
        return map(_shared, self._loader.behind_wrapper(worker.id, worker.num_workers, token))


def _shared(batch: Any) -> Any:
    """With the tensors of each dtype side by side in one block of shared memory.

    Each block costs a connection to the main process, which takes longer than copying it.
    """
    leaves, structure = tree_flatten(batch)
    by_dtype: dict[Any, list[int]] = {}
    for number, leaf in enumerate(leaves):
        if type(leaf) is torch.Tensor and leaf.numel():
            by_dtype.setdefault(leaf.dtype, []).append(number)
    for dtype, numbers in by_dtype.items():
        sizes = [leaves[x].nbytes + -leaves[x].nbytes % ALIGNMENT for x in numbers]
        storage = torch.UntypedStorage._new_shared(sum(sizes))
        for number, start in zip(numbers, accumulate(sizes, initial=0), strict=False):
            given = leaves[number]
            place = given.new_empty(0).set_(storage, start // dtype.itemsize, given.shape)
            leaves[number] = place.copy_(given)
    return tree_unflatten(leaves, structure)
