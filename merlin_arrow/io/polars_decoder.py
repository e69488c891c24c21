"""Decoding with polars, which is up to twice as fast as pyarrow where it is safe to use.

It is not safe in a forked child, where it hangs, or on pages with checksums, which it ignores.
It is slow on small row groups and on parts of one. pyarrow is the reference: whatever polars
fails on, or reads as another type, is read again by pyarrow.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from merlin_arrow.io.footer import File, FileSchema, StoredColumn
from merlin_arrow.io.pages import may_have_checksums
from merlin_arrow.schema.arrow import common_type

MIN_DATASET_BYTES = 16 << 20
"""Less data than this does not repay importing polars."""
MIN_READ_BYTES = 1 << 20
# polars parses the whole footer again for each read.
_READ_BYTES_PER_FOOTER_BYTE = 100
_UNITS_POLARS_LACKS = re.compile(r"time32|time64|date64|\[s\b")
_STANDARD_LISTS = re.compile(r"(\.list\.(element|item))*")
_FORKED_WITHOUT_EXEC = 0x40


def _is_forked() -> bool:
    """Whether this process was forked before this module was imported, as Linux records it."""
    stat = Path("/proc/self/stat")
    fields = stat.read_bytes().rpartition(b")")[2].split() if stat.exists() else []
    return bool(fields) and bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)


def _after_fork() -> None:
    global _threads_lost
    _threads_lost = "polars" in sys.modules


_threads_lost = "polars" in sys.modules and _is_forked()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def load() -> bool:
    """Import polars, on the caller's thread rather than a worker. False if it must not be used."""
    if not _threads_lost:
        import polars  # noqa: F401
    return not _threads_lost


def suits(schema: FileSchema, name: str) -> bool:
    """Whether the column is numbers, in standard lists if any: where polars is known to agree."""
    if name not in schema.inferred:
        return False
    leaf = schema.inferred[name][0]
    if leaf.parents or leaf.dtype.is_opaque or _UNITS_POLARS_LACKS.search(leaf.dtype.name):
        return False
    index = schema.columns[name].leaves[name]
    return schema.physical_types[index] in (
        "BOOLEAN",
        "INT32",
        "INT64",
        "FLOAT",
        "DOUBLE",
    ) and bool(_STANDARD_LISTS.fullmatch(schema.paths[index], len(name)))


def least_read(file: File) -> int:
    return max(MIN_READ_BYTES, _READ_BYTES_PER_FOOTER_BYTE * file.footer_bytes)


def worthwhile(file: File, decoded_bytes: float) -> bool:
    return decoded_bytes >= least_read(file)


def decode(
    file: File, footer: pq.FileMetaData, groups: Sequence[int], columns: Sequence[StoredColumn]
) -> pa.Table | None:
    """Consecutive row groups of `file`, or None if pyarrow must read them."""
    import polars as pl

    assert isinstance(file.path, Path)
    if not str(file.path).isprintable():  # polars opens only names that are UTF-8
        return None
    with open(file.path, "rb", buffering=0) as stream:
        chunks = footer.row_group(groups[0])
        leaves = (index for column in columns for index in column.leaves.values())
        if any(may_have_checksums(stream, chunks.column(index)) for index in leaves):
            return None
    first = sum(file.group_rows[: groups[0]])
    rows = sum(file.group_rows[group] for group in groups)
    try:
        scan = pl.scan_parquet(file.path, glob=False, hive_partitioning=False)
        # By position, because polars reads some names as patterns.
        scan = scan.select(pl.nth([column.position for column in columns]))
        if len(groups) < len(file.group_rows):
            scan = scan.slice(first, rows)
        table = scan.collect().to_arrow()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
        return None
    agrees = len(table) == rows and all(
        got.name == column.field.name and common_type(got.type, column.field.type) is not None
        for got, column in zip(table.schema, columns, strict=True)
    )
    return table if agrees else None
