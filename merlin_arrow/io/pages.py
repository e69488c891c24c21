"""Two facts that only a page's header holds: whether it has a checksum, and a dictionary's size.

A header is a Thrift compact struct that starts with the page type and two sizes, each a tag
byte and a varint. The checksum, if there is one, comes next.
"""

from __future__ import annotations

import re
from typing import BinaryIO

import pyarrow.parquet as pq

_VARINT = rb"([\x80-\xff]{0,4}[\x00-\x7f])"
_START = rb"\x15" + _VARINT + rb"\x15" + _VARINT + rb"\x15" + _VARINT
_NO_CHECKSUM = re.compile(_START + rb"[\x2c\x4c\x5c]")
_DICTIONARY = re.compile(_START + rb"(?:\x4c|\x15" + _VARINT + rb"\x3c)\x15" + _VARINT)


def _headers(file: BinaryIO, chunk: pq.ColumnChunkMetaData) -> list[bytes]:
    """The start of the dictionary page, if there is one, and of the first data page."""
    headers = []
    for offset in filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)):
        file.seek(offset)
        headers.append(file.read(32))
    return headers


def may_have_checksums(file: BinaryIO, chunk: pq.ColumnChunkMetaData) -> bool:
    """False only if the chunk's first pages plainly have none."""
    headers = _headers(file, chunk)
    return not headers or not all(map(_NO_CHECKSUM.match, headers))


def mean_dictionary_entry(file: BinaryIO, chunk: pq.ColumnChunkMetaData) -> int:
    """The mean bytes of an entry in the chunk's dictionary, or 0 if it has none."""
    for match in filter(None, map(_DICTIONARY.match, _headers(file, chunk))):
        return _number(match[2]) // max(_number(match[5]), 1)
    return 0


def _number(varint: bytes) -> int:
    return sum((byte & 0x7F) << (7 * i) for i, byte in enumerate(varint)) >> 1
