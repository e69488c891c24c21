"""The footer's column chunks, asked about safely. pyarrow ends the process over a damaged one."""

from __future__ import annotations

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from merlin_arrow.errors import DataError


def check_chunks(footer: pq.FileMetaData, file_bytes: int) -> None:
    """Raise for any chunk that `RowGroupMetaData.column` would abort on, or that is out of range.

    Only a read turns that failure into an exception. One that buffers ahead looks at every chunk
    before it touches the file, so it is given a closed stand-in of the file's size.
    """
    stand_in, reader = pa.BufferReader(pa.foreign_buffer(1, file_bytes)), pq.ParquetReader()
    reader.open(stand_in, metadata=footer, pre_buffer=True)
    stand_in.close()
    try:
        reader.read_all(use_threads=False)
    except pa.ArrowInvalid as error:
        if "closed" not in str(error):
            raise


def statistics(
    chunks: pq.RowGroupMetaData, index: int, physical_types: Sequence[str]
) -> pq.Statistics | None:
    """Those of a chunk of a checked footer."""
    chunk = chunks.column(index)
    if chunk.physical_type != physical_types[index]:
        raise DataError("The footer gives a column two types", "Restore the file.")
    return chunk.statistics
