"""A plan's rows in an Arrow file, which is mapped while it is current and else written again."""

from __future__ import annotations

import errno
import mmap
import os
import secrets
import zlib
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from merlin_arrow.io import IpcSource, atomic
from merlin_arrow.io.writer import encode_ipc, regrouped
from merlin_arrow.pipeline import passes
from merlin_arrow.pipeline.code_version import version_of
from merlin_arrow.pipeline.inputs.base import digest
from merlin_arrow.pipeline.inputs.files import FileInput
from merlin_arrow.pipeline.plan import Plan
from merlin_arrow.pipeline.steps import Key, Step
from merlin_arrow.schema import ColumnSchema
from merlin_arrow.table import Column, Table
from merlin_arrow.table.layout import REAL, Layout

_KEY = b"merlin_arrow.cache"
_MARK = "merlin_arrow padding "
_HEAD_BYTES = 16 << 20
_BLOCK_BYTES = 1 << 20
_NO_CHECKSUM = b"00000000"


def cached(plan: Plan, path: Path) -> Plan:
    version = _version(plan).encode()
    if not _is_current(path, version):
        with atomic.new_file(path, partial(_check_is_cache, path)) as temporary:
            _write(plan, temporary, version)
    source = IpcSource(path)
    # Fields that no longer share their nulls are stored apart, and get their groups back after.
    stored = [c.evolve(parents=source.schema[c.name].parents) for c in plan.schema]
    marks = [column for column in source.schema if column.name.startswith(_MARK)]
    read = Plan.of(FileInput(source), plan.schema.having([*stored, *marks]))
    return replace(
        read, schema=plan.schema, steps=(_Padding(tuple(c.name for c in marks)),) * bool(marks)
    )


@dataclass(frozen=True)
class _Padding(Step):
    """Arrow has no place for which items are padding, so that is kept in columns of its own."""

    marks: tuple[str, ...]

    def __call__(self, given: Table, key: Key) -> Table:
        columns = {name: column for name, column in given.items() if name not in self.marks}
        for mark in filter(given.keys().__contains__, self.marks):
            real, old = given[mark].values, columns[_marked(mark)]
            depth = real.ndim - 1
            masks = {(depth, REAL): real.ravel() if len(old.layout.offsets) >= depth else real}
            layout = old.layout._replace(validity=old.layout.validity | masks)
            columns[old.schema.name] = Column(old.schema, layout)
        return Table.unchecked(list(columns.values()))

    def needs(self, names: set[str]) -> set[str]:
        return names | {mark for mark in self.marks if _marked(mark) in names}

    def __str__(self) -> str:
        return "restore padding"


def _marked(mark: str) -> str:
    return mark.removeprefix(_MARK).partition(" ")[2]


def _marks(column: Column) -> Iterator[Column]:
    for (depth, kind), real in column.layout.validity.items():
        sizes = column.schema.shape[1 : depth + 1]
        if kind == REAL and all(isinstance(size, int) for size in sizes):
            schema = ColumnSchema.plain(f"{_MARK}{depth} {column.schema.name}", "bool", sizes)
            yield Column(schema, Layout(real.reshape(len(column), *sizes)))


def _is_current(path: Path, version: bytes) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        if (start := _seek_checksum(file, version)) is None:
            return False
        return file.read(len(_NO_CHECKSUM)) == _checksum(file, start)


def _seek_checksum(file: BinaryIO, version: bytes) -> int | None:
    """It follows the version in the file's first schema. Arrow reads only the footer's copy."""
    with suppress(ValueError), mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if (found := data.find(version, 0, _HEAD_BYTES)) >= 0:
            return file.seek(found + len(version))
    return None


def _checksum(file: BinaryIO, start: int) -> bytes:
    """Of all the file but the checksum's own place, which is at `start`."""
    file.seek(0)
    total = zlib.crc32(file.read(start))
    file.seek(start + len(_NO_CHECKSUM))
    while block := file.read(_BLOCK_BYTES):
        total = zlib.crc32(block, total)
    return b"%08x" % total


def _check_is_cache(path: Path) -> None:
    if not path.exists():
        return
    if path.is_file():
        with open(path, "rb") as file:
            head = file.read(_HEAD_BYTES)
        if _KEY in head or b"ARROW1\0\0".startswith(head):
            return
    raise FileExistsError(errno.EEXIST, "This is not a cache, so it is not replaced", str(path))


def _write(plan: Plan, path: Path, version: bytes) -> None:
    def exported(table: Table) -> pa.Table:
        plain = [column.described(column.schema.evolve(origin=None)) for column in table.columns]
        return Table.unchecked([*plain, *(x for c in plain for x in _marks(c))]).to_arrow()

    with closing(passes.blocks(plan)) as tables:
        first = exported(next(tables))

        def all_tables() -> Iterator[pa.Table]:
            yield first
            yield from map(exported, tables)

        header = first.schema.with_metadata({_KEY: version + _NO_CHECKSUM})
        encode_ipc(path, header, regrouped(all_tables(), None))
    with open(path, "r+b") as file:
        if (start := _seek_checksum(file, version)) is not None:
            os.pwrite(file.fileno(), _checksum(file, start), start)


def _version(plan: Plan) -> str:
    """One that no file has, if the rows may have changed in a way that cannot be seen."""
    code = None if plan.is_stream else version_of(plan.functions)
    return digest(plan.fingerprint(is_strict=True), code or secrets.token_hex())
