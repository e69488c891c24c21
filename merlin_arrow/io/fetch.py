"""The column chunks of a remote file, fetched ahead of the decoder that reads them."""

from __future__ import annotations

import os
import threading
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from merlin_arrow.errors import DataError
from merlin_arrow.io.footer import File, Footers, open_reader
from merlin_arrow.io.overlap import request_threads
from merlin_arrow.io.pages import first_page
from merlin_arrow.io.remote_path import Range, RemotePath

# A request costs more than this many unwanted bytes between two chunks do.
_GAP_BYTES = 16 << 10
# At least a page; at most so much that a large chunk arrives over several connections.
_LEAST_BLOCK_BYTES, _MOST_BLOCK_BYTES = 1 << 20, 8 << 20
_STREAM_BUFFER_BYTES = 256 << 10


@dataclass(eq=False)
class _Block:
    """The bytes of one request."""

    start: int
    stop: int
    unread: int
    """How many of them the decoder has yet to take."""
    needed: tuple[float, float]
    """From and to which fraction of the rows, were they all of one size."""
    is_asked: bool = False
    data: Future[bytes] | None = field(default_factory=Future)
    """None once all are taken."""


class Fetch:
    """Some columns of some row groups. pyarrow reads it as a file, each byte once.

    `share` is the fraction of the rows that is decoded at a time. Memory follows it, because a
    block is fetched only when its rows are near, and dropped when it has been read.
    """

    closed = False

    def __init__(
        self, footers: Footers, file: File, groups: list[int], columns: list[int], share: float = 1
    ) -> None:
        assert isinstance(file.path, RemotePath)
        self._footers, self._file, self._path = footers, file, file.path
        self._groups, self._columns, self._share = groups, columns, share
        self._lock = threading.Lock()
        self._footer: pq.FileMetaData | None = None
        self._blocks: list[_Block] = []
        self._position = 0

    def request(self, start: float = 0, stop: float = 1) -> None:
        """Fetch what this fraction of the rows needs, unless another thread is doing so."""
        with self._lock:
            if self._footer is None:
                footer = self._footers.footer(self._file)
                self._blocks = _coalesced(self._cut(footer), self._share)
                self._footer = footer
        self._request([x for x in self._blocks if x.needed[0] <= stop and x.needed[1] >= start])

    def reader(self) -> pq.ParquetReader:
        """A reader of the file. Comes after a `request`."""
        # Unbuffered, a chunk costs one call into Python and no copy.
        buffer_size = 0 if self._share == 1 else _STREAM_BUFFER_BYTES
        return open_reader(pa.PythonFile(self, "r"), self._footer, buffer_size)

    def _cut(self, footer: pq.FileMetaData) -> Iterator[_Block]:
        for group in map(footer.row_group, self._groups):
            for chunk in map(group.column, self._columns):
                first, size = first_page(chunk), chunk.total_compressed_size
                if min(first, size) < 0 or first + size > self._file.stamp[0]:
                    raise DataError("The footer points outside the file", "Restore the file.")
                step = min(max(int(size * self._share), _LEAST_BLOCK_BYTES), _MOST_BLOCK_BYTES)
                for start in range(0, size, step):
                    stop = min(start + step, size)
                    # A block early, because the decoder reads to the end of a page.
                    needed = (start - step) / size, stop / size
                    yield _Block(first + start, first + stop, stop - start, needed)

    def _request(self, blocks: Sequence[_Block]) -> None:
        with self._lock:
            mine = {x.data: (x.start, x.stop) for x in blocks if x.data and not x.is_asked}
            for block in blocks:
                block.is_asked = True
        try:
            fetched = self._get(list(mine.values())) if mine else []
        except BaseException as error:
            for future in mine:
                future.set_exception(error)
        else:
            for future, data in zip(mine, fetched, strict=True):
                future.set_result(data)

    def _get(self, ranges: Sequence[Range]) -> list[bytes]:
        return self._path.read_unchanged(self._file.stamp, ranges)

    def read_buffer(self, count: int) -> pa.Buffer:
        start, stop = self._position, min(self._position + count, self._file.stamp[0])
        low, high = (bisect_right(self._blocks, x, key=_start) for x in (start, stop - 1))
        blocks = self._blocks[max(low - 1, 0) : high]
        self._request(blocks)
        parts = []
        for block in blocks:
            if block.data and block.stop > start:
                whole = memoryview(block.data.result())
                parts.append(whole[max(start - block.start, 0) : stop - block.start])
                block.unread -= len(parts[-1])
                if block.unread <= 0:
                    block.data = None
        data: Any = parts[0] if len(parts) == 1 else b"".join(parts)
        if len(data) != stop - start:  # pyarrow reads past the chunks of some early writers
            [data] = self._get([(start, stop)])
        self._position = stop
        return pa.py_buffer(data)

    def read(self, count: int) -> bytes:
        return bytes(self.read_buffer(count))

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        self._position = offset + (0, self._position, self._file.stamp[0])[whence]

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        self.closed = True


def _start(block: _Block) -> int:
    return block.start


def _coalesced(blocks: Iterable[_Block], share: float) -> list[_Block]:
    """Neighbours joined. In pieces, only small ones: each lives until its last column is read."""
    most = _MOST_BLOCK_BYTES if share == 1 else _LEAST_BLOCK_BYTES
    joined: list[_Block] = []
    for block in sorted(blocks, key=_start):
        last = joined[-1] if joined else None
        if last and 0 <= block.start - last.stop <= _GAP_BYTES and block.stop - last.start <= most:
            last.stop, last.unread = block.stop, last.unread + block.unread
            last.needed = min(last.needed[0], block.needed[0]), max(last.needed[1], block.needed[1])
        else:
            joined.append(block)
    return joined


class Prefetcher:
    """Threads that start fetches early. A decoder that gets there first does the work itself."""

    def __init__(self) -> None:
        self._threads, self._process = request_threads(), os.getpid()

    def start(self, fetch: Fetch | None, start: float = 0, stop: float = 1) -> None:
        if fetch:  # an error is raised again when the decoder reaches the rows concerned
            self._threads.submit(fetch.request, start, stop)

    def close(self) -> None:
        if self._process == os.getpid():  # in a forked child, the locks may be held for ever
            self._threads.shutdown(wait=False, cancel_futures=True)
