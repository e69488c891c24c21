"""A loader as a torch `IterableDataset`. Importing this module imports torch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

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
        return self._loader.behind_wrapper(worker.id, worker.num_workers, token)
