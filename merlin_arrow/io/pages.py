"""Two facts that only a page's header holds: whether it has a checksum, and a dictionary's size.

A header is a Thrift compact struct that starts with the page type and two sizes, each a tag
byte and a varint. The checksum, if there is one, comes next.
"""

from __future__ import annotations

import re
from typing import BinaryIO

import pyarrow.parquet as pq

HEADER_BYTES = 32
_VARINT = rb"([\x80-\xff]{0,4}[\x00-\x7f])"
_START = rb"\x15" + _VARINT + rb"\x15" + _VARINT + rb"\x15" + _VARINT
_NO_CHECKSUM = re.compile(_START + rb"[\x2c\x4c\x5c]")
_DICTIONARY = re.compile(_START + rb"(?:\x4c|\x15" + _VARINT + rb"\x3c)\x15" + _VARINT)


def first_page(chunk: pq.ColumnChunkMetaData) -> int:
    """Where a chunk starts. Some writers put 0 for a page that is not there."""
    return int(min(_first_pages(chunk), default=0))


def _first_pages(chunk: pq.ColumnChunkMetaData) -> list[int]:
    """The start of the dictionary page, if there is one, and of the first data page."""
    return list(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)))


def may_have_checksums(file: BinaryIO, chunk: pq.ColumnChunkMetaData) -> bool:
    """False only if the chunk's first pages plainly have none."""
    headers = []
    for offset in _first_pages(chunk):
        file.seek(offset)
        headers.append(file.read(HEADER_BYTES))
    return not headers or not all(map(_NO_CHECKSUM.match, headers))


def mean_dictionary_entry(header: bytes) -> int:
    """The mean bytes of an entry in a dictionary page, or 0 for any other page."""
    match = _DICTIONARY.match(header)
    return _number(match[2]) // max(_number(match[5]), 1) if match else 0


def _number(varint: bytes) -> int:
    return sum((byte & 0x7F) << (7 * i) for i, byte in enumerate(varint)) >> 1
