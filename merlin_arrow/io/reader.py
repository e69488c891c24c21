"""Turning pieces of row groups into decoding jobs that can run side by side."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

from merlin_arrow.io import polars_decoder
from merlin_arrow.io.decoder import Chunk, Cursor, Decoder
from merlin_arrow.io.fetch import Prefetcher
from merlin_arrow.io.parquet import ParquetSource
from merlin_arrow.io.source import RowGroup, by_file
from merlin_arrow.schema import Schema

JOB_BYTES = 32 << 20
"""The decoded size that a job aims at: enough to hide its overhead, little enough to spread."""
_LEAST_JOB_BYTES = 1 << 20
_LEAST_READ_BYTES = 4 << 20
_MOST_READ_BYTES = 48 << 20
_CURSOR_BYTES = 4 << 20


def job_bytes(total: float, threads: int) -> float:
    """`JOB_BYTES`, or less if that would leave threads without a job."""
    return min(JOB_BYTES, max(total / (2 * threads), _LEAST_JOB_BYTES))


class Piece(NamedTuple):
    """Rows `start` to `stop` of the source's row group number `group`."""

    group: int
    start: int
    stop: int


class Job(NamedTuple):
    """Decodes some columns of some consecutive pieces."""

    run: Callable[[], Iterable[Chunk]]
    cursor: Cursor | None = None
    """Jobs with the same cursor must run one at a time, in order."""


class Request(NamedTuple):
    """What a pass wants of its input."""

    schema: Schema
    window: int | None
    """The rows that are shuffled together."""
    threads: int
    is_only_read: bool
    """Whether the rows are only looked at or copied out, and not handed on."""


class Reader:
    """Plans one pass over some columns of a source.

    The columns are split into `bundles` that are decoded apart, so that even one row group keeps
    several threads busy, and only a part of a window is ever held twice.
    """

    def __init__(self, source: ParquetSource, request: Request) -> None:
        schema, window, threads, _ = request
        self._source, self._prefetcher = source, Prefetcher()
        self._cursors: dict[tuple[int, int], Cursor] = {}
        rows = sum(group.rows for group in source.groups)
        weights: dict[str, float] = {}
        for name, weight in source.weights(schema.column_names).items():
            weights[schema[name].root] = weights.get(schema[name].root, 0) + weight
        fast = _suiting_polars(source, weights, request)
        piece_rows = min(window or rows, rows / max(len(source.groups), 1))
        window_rows = min(window or piece_rows, rows)
        self._job_bytes = job_bytes(min(window or rows, rows) * sum(weights.values()), threads)
        least = max(_LEAST_READ_BYTES, 2 * polars_decoder.least_read(source.files[0]))
        parts = min(window_rows / self._job_bytes, piece_rows / least)
        if source.is_remote:  # where the columns of a bundle share requests
            parts = piece_rows / _MOST_READ_BYTES
        self.bundles: list[Decoder] = []
        for is_fast in (True, False):
            alike = {name: w for name, w in weights.items() if (name in fast) == is_fast}
            for roots in bundled(alike, math.ceil(parts * sum(alike.values()))):
                leaves = [column.name for column in schema if column.root in roots]
                self.bundles.append(Decoder(source, leaves, sum(roots.values()), is_fast))

    def rewind(self) -> None:
        """Forget how far row groups were read, so that they can be read again."""
        self._cursors.clear()

    def close(self) -> None:
        self.rewind()
        self._prefetcher.close()

    def jobs(self, bundle: int, pieces: Sequence[Piece]) -> Iterator[Job]:
        """The jobs whose chunks, in order, are the rows of `pieces`.

        Fetching a job's remote bytes starts as it is yielded, so the caller bounds the memory
        for them by how far ahead it asks.
        """
        decoder, groups = self.bundles[bundle], self._source.groups
        most_rows = math.inf if decoder.use_polars else _MOST_READ_BYTES / decoder.row_bytes
        for at_once, run in groupby(
            pieces, lambda piece: piece.stop - piece.start == groups[piece.group].rows <= most_rows
        ):
            if at_once:
                for numbers in _packed(list(run), self._job_bytes / decoder.row_bytes):
                    chosen = [groups[number] for number in numbers]
                    yield self._whole(decoder, chosen)
                continue
            for group, start, stop in run:
                cursor, rows = self._cursors.pop((bundle, group), None), groups[group].rows
                if cursor is None:
                    step = min(stop - start, math.ceil(_CURSOR_BYTES / decoder.row_bytes))
                    fetch = decoder.fetch([groups[group]], (stop - start) / rows)
                    cursor = Cursor(decoder, groups[group], step, fetch)
                self._prefetcher.start(cursor.fetch, start / rows, stop / rows)
                if stop < rows:
                    self._cursors[bundle, group] = cursor
                yield Job(partial(cursor.read, start, stop), cursor)

    def _whole(self, decoder: Decoder, groups: list[RowGroup]) -> Job:
        if not self._source.is_remote:
            return Job(partial(decoder.read_groups, groups))
        fetches = list(map(decoder.fetch, by_file(groups)))
        for fetch in fetches:
            self._prefetcher.start(fetch)
        return Job(partial(decoder.read_groups, groups, fetches))


def _suiting_polars(source: ParquetSource, weights: dict[str, float], request: Request) -> set[str]:
    """The columns to offer to polars, which is imported only if there are any."""
    window = request.window
    whole = sum(group.rows for group in source.groups if not window or group.rows < 2 * window)
    if source.is_remote or whole * sum(weights.values()) < polars_decoder.MIN_DATASET_BYTES:
        return set()
    schemas = {file.schema for file in source.files}
    names = {name for name in weights if all(polars_decoder.suits(s, name) for s in schemas)}
    # On flat columns it gains less than is lost to read-only memory from a second allocator.
    if not request.is_only_read:
        names = {name for name in names if source.schema[name].is_list}
    return names if names and polars_decoder.load() else set()


def bundled(weights: dict[str, float], count: int) -> list[dict[str, float]]:
    """`weights` dealt into at most `count` parts of about equal weight, the heaviest first."""
    if count <= 1:
        return [weights] if weights else []
    parts: list[dict[str, float]] = [{} for _ in range(min(count, len(weights)))]
    totals = [0.0] * len(parts)
    for name in sorted(weights, key=weights.__getitem__, reverse=True):
        lightest = totals.index(min(totals))
        parts[lightest][name] = weights[name]
        totals[lightest] += max(weights[name], 1)
    return parts


def _packed(pieces: Sequence[Piece], most_rows: float) -> Iterator[list[int]]:
    numbers: list[int] = []
    rows = 0
    for piece in pieces:
        if numbers and rows + piece.stop > most_rows:
            yield numbers
            numbers, rows = [], 0
        numbers.append(piece.group)
        rows += piece.stop
    yield numbers
