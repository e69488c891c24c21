"""Hive partitions: columns whose values are in the names of folders."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from urllib.parse import unquote, unquote_to_bytes

import pyarrow as pa

from merlin_arrow.errors import DataError
from merlin_arrow.io.remote_path import Location

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")


def partition_columns(
    files: Sequence[Location], root: Location, stored: Collection[str]
) -> dict[str, pa.Array]:
    """For each `key=value` folder below `root` whose key is not `stored`: a value per file.

    The values are integers only if every one of them is written as an integer would be.
    """
    depth = len(root.parts)
    found = [_pairs(file.parts[depth:-1], stored) for file in files]
    for file, pairs in zip(files, found, strict=True):
        if pairs.keys() != found[0].keys():
            raise DataError(
                f"{files[0]} is partitioned by {list(found[0])}, but {file} by {list(pairs)}",
                "Read the two parts separately.",
            )
    columns = {}
    for key in found[0]:
        texts = [pairs[key] for pairs in found]
        present = {text for text in texts if text is not None}
        is_integer = all(_INTEGER.fullmatch(x) and -(2**63) <= int(x) < 2**63 for x in present)
        values = pa.array(texts, pa.string())
        columns[key] = values.cast(pa.int64()) if present and is_integer else values
    return columns


def _pairs(folders: Sequence[str], stored: Collection[str]) -> dict[str, str | None]:
    pairs: dict[str, str | None] = {}
    for folder in folders:
        key, equals, value = folder.partition("=")
        if not (key and equals) or unquote(key) in stored:
            continue
        try:
            key, value = (unquote_to_bytes(x).decode() for x in (key, value))
        except UnicodeError:
            raise DataError(f"The partition {folder!r} is not UTF-8", "Rename it.") from None
        text = None if value == _NULL else value
        if pairs.setdefault(key, text) != text:
            raise DataError(f"{'/'.join(folders)} gives {key!r} two values", "Rename a folder.")
    return pairs
