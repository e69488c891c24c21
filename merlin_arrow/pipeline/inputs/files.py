"""Parquet and IPC files."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from merlin_arrow.io import IpcReader, IpcSource, ParquetSource, Piece, Reader, Source
from merlin_arrow.io.reader import Job, Request
from merlin_arrow.pipeline.inputs.base import Input, Reading
from merlin_arrow.schema.markup import counted

# Small windows would each wait for their own requests.
_REMOTE_BYTES_AHEAD = 64 << 20


class FileInput(Input):
    def __init__(self, source: Source) -> None:
        self.source, self.schema, self.is_borrowed = source, source.schema, source.is_mapped
        self.sizes = [group.rows for group in source.groups]

    def reading(self, request: Request) -> Reading:
        if isinstance(self.source, IpcSource):
            mapped = IpcReader(self.source, request.schema)
            return Reading([mapped], mapped.jobs, check=mapped.check_unchanged)
        assert isinstance(self.source, ParquetSource)
        reader = Reader(self.source, request)
        reached: dict[tuple[int, int], int] = {}

        def jobs(bundle: int, pieces: Sequence[Piece]) -> Iterator[Job]:
            # A row group is read forwards only, so to repeat one that was left in the middle,
            # the reader must start afresh.
            if any(piece.start < reached.get((bundle, piece.group), 0) for piece in pieces):
                reader.rewind()
                reached.clear()
            for group, _, stop in pieces:
                reached[bundle, group] = stop % self.sizes[group]
            return reader.jobs(bundle, pieces)

        ahead = _REMOTE_BYTES_AHEAD * self.source.is_remote
        return Reading(reader.bundles, jobs, reader.close, ahead)

    def describe(self) -> list[str]:
        kind = "Arrow IPC" if self.source.is_mapped else "parquet"
        files = counted(len({id(group.file) for group in self.source.groups}), "file")
        return [f"read {kind}: {files}, {counted(len(self.sizes), 'row group')}"]

    def identity(self, is_strict: bool) -> object:
        return [
            (str(file.path), file.stamp, rows)
            if is_strict
            else (file.path.name, file.stamp[0], rows)
            for file, _, _, rows in self.source.groups
        ]

    def weights(self, names: Collection[str]) -> dict[str, float]:
        return self.source.weights(names)

    @property
    def row_bytes(self) -> float:
        return sum(self.source.row_bytes.values())

    def locate(self, group: int, row: int) -> str:
        found = self.source.groups[group]
        return f"{found.file.path}, row {found.first_row + row}"

    def first_nulls(self, names: Collection[str]) -> tuple[str, int, str] | None:
        return self.source.first_nulls(names)
