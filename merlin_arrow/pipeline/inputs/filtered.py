"""The rows of another input that an expression keeps, counted before they are read."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from merlin_arrow.backends import HostArray
from merlin_arrow.backends.numpy import HOST
from merlin_arrow.io import Piece
from merlin_arrow.io.decoder import Chunk
from merlin_arrow.io.reader import Job, Request
from merlin_arrow.pipeline.inputs.base import Input, Reading, digest
from merlin_arrow.table.layout import take_rows


class FilteredInput(Input):
    def __init__(self, inner: Input, masks: Iterable[tuple[int, HostArray]], label: str) -> None:
        """`masks` has, for groups of `inner` in order, whether each of their first rows is kept."""
        self._inner, self._label = inner, label
        self.schema, self.is_borrowed = inner.schema, inner.is_borrowed
        self.functions = inner.functions
        self._groups: list[tuple[int, HostArray]] = []
        sizes = []
        for group, mask in masks:
            if count := int(np.count_nonzero(mask)):
                self._groups.append((group, np.packbits(mask)))
                sizes.append(count)
        self.sizes = sizes

    def _kept(self, group: int) -> HostArray:
        return np.flatnonzero(np.unpackbits(self._groups[group][1]))

    def reading(self, request: Request) -> Reading:
        inner = self._inner.reading(request)

        def jobs(bundle: int, pieces: Sequence[Piece]) -> Iterator[Job]:
            for group, start, stop in pieces:
                number, kept = self._groups[group][0], self._kept(group)
                # To the group's ends where they are near, since whole groups decode quickest.
                first = int(kept[start]) if start else 0
                last = int(kept[stop]) if stop < len(kept) else self._inner.sizes[number]
                [job] = inner.jobs(bundle, [Piece(number, first, last)])
                is_all = stop - start == last - first
                yield (
                    job
                    if is_all
                    else job._replace(run=partial(_taken, job, kept[start:stop] - first))
                )

        return inner._replace(jobs=jobs)

    def describe(self) -> list[str]:
        groups = f"{len(self.sizes):,} of {len(self._inner.sizes):,} groups"
        return [
            *self._inner.describe(),
            f"filter {self._label}: {sum(self.sizes):,} rows, in {groups}",
        ]

    def identity(self, is_strict: bool) -> object:
        masks = [(group, digest(mask.tobytes())) for group, mask in self._groups]
        return self._inner.identity(is_strict), masks

    def weights(self, names: Collection[str]) -> dict[str, float]:
        return self._inner.weights(names)

    @property
    def row_bytes(self) -> float:
        return self._inner.row_bytes

    def locate(self, group: int, row: int) -> str:
        return self._inner.locate(self._groups[group][0], int(self._kept(group)[row]))


def _taken(job: Job, kept: HostArray) -> Iterator[Chunk]:
    """Chunk by chunk, so that the rows which are dropped are never all in memory."""
    first = 0
    for chunk in job.run():
        rows = next(iter(chunk.values())).rows(HOST)
        low, high = np.searchsorted(kept, (first, first + rows))
        if high > low:
            indices = kept[low:high] - first
            yield {name: take_rows(HOST, layout, indices) for name, layout in chunk.items()}
        first += rows
