"""What a data set has been asked to do."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from merlin_arrow.io import IpcReader, IpcSource, ParquetSource, Reader, Source
from merlin_arrow.pipeline import order
from merlin_arrow.pipeline.arrange import moves_whole
from merlin_arrow.pipeline.order import Shuffle, Window
from merlin_arrow.pipeline.workers import usable_cores
from merlin_arrow.schema import Schema

# Without a shuffle, a window need only be large enough to keep the threads busy.
_SEQUENTIAL_BYTES_PER_THREAD = 16 << 20


@dataclass(frozen=True)
class Plan:
    source: Source
    schema: Schema
    """The selected columns, as they are delivered."""
    exact: frozenset[str] = frozenset()
    """Those whose dtype comes from a stored schema, and so may not round a value."""
    shuffle: Shuffle | None = None
    batch_size: int | None = None
    drop_last: bool = False
    prefetch: int = 1
    threads: int | None = None

    @property
    def source_rows(self) -> int:
        return sum(group.rows for group in self.source.groups)

    @property
    def rows(self) -> int:
        """The rows that an epoch delivers."""
        dropped = self.source_rows % self.batch_size if self.batch_size and self.drop_last else 0
        return self.source_rows - dropped

    @property
    def thread_count(self) -> int:
        return self.threads or usable_cores()

    @cached_property
    def moved_whole(self) -> frozenset[str]:
        """The columns that are put in order a window at a time, not a block at a time."""
        weights = self.source.weights(self.schema.column_names if self.shuffle else ())
        return frozenset(
            n for n, size in weights.items() if moves_whole(self.source.schema[n], size)
        )

    def reader(self) -> Reader | IpcReader:
        if isinstance(self.source, IpcSource):
            return IpcReader(self.source, self.schema)
        assert isinstance(self.source, ParquetSource)
        return Reader(self.source, self.schema, self.shuffle and self.shuffle.window)

    def default_window(self) -> int:
        """Over all columns of the files, so that selecting some never changes the order."""
        return _rows_in(order.DEFAULT_WINDOW_BYTES, sum(self.source.row_bytes.values()))

    def windows(self, epoch: int) -> Iterator[Window]:
        sizes = [group.rows for group in self.source.groups]
        if self.shuffle:
            return order.shuffled_windows(sizes, self.shuffle, epoch)
        row_bytes = sum(self.source.weights(self.schema.column_names).values())
        most = order.DEFAULT_WINDOW_BYTES // 2
        wanted = min(_SEQUENTIAL_BYTES_PER_THREAD * self.thread_count, most)
        return order.sequential_windows(
            sizes, _rows_in(wanted, row_bytes), _rows_in(most, row_bytes)
        )


def _rows_in(size: int, row_bytes: float) -> int:
    # A row also costs 4 bytes in the permutation, so narrower ones count as that.
    return max(1, int(size / max(row_bytes, 4)))
