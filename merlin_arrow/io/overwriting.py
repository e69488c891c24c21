"""Which existing files a write may replace."""

from __future__ import annotations

import errno
import re
from pathlib import Path

from merlin_arrow.io import schemas
from merlin_arrow.io.files import is_skipped, is_vocabulary
from merlin_arrow.io.formats import format_of

# As we, NVTabular, Spark, Dask, pyarrow, DuckDB and polars name them.
_PART = re.compile(
    r"(part[-_.]\d+|part-\d{5}-(tid-)?[-_0-9a-f]+(\.c\d+)?|[0-9a-f]{32}-\d+|\d+\.[0-9a-f]{32}"
    r"|(?P<series>data_|)(?P<number>\d+))"
    r"(\.(snappy|gz|gzip|zstd?|lz4\w*|br|brotli))?(\.(parquet|parq|pq|arrow|feather|ipc))?"
)
_SUMMARIES = re.compile(
    r"_(common_)?metadata|_metadata\.json|_file_list\.txt|_SUCCESS|\.(_SUCCESS|part.*)\.crc"
)
_DATA_SUFFIXES = (".parquet", ".arrow")


def _refusal(reason: str, path: Path) -> FileExistsError:
    return FileExistsError(errno.EEXIST, reason, str(path))


def _is_data(path: Path) -> bool:
    return path.is_file() and (format_of(path) is not None or path.suffix in _DATA_SUFFIXES)


def _check_flag(overwrite: object) -> None:
    # Other libraries take a schema or a codec in this position, and either would count as true.
    if not isinstance(overwrite, bool):
        raise TypeError(f"overwrite must be True or False, not a {type(overwrite).__name__}")


def check_file(path: Path, overwrite: bool) -> None:
    _check_flag(overwrite)
    if not path.exists():
        return
    if not overwrite:
        raise _refusal("The file exists. Pass overwrite=True to replace it", path)
    if not path.is_file() or (path.stat().st_size and format_of(path) is None):
        raise _refusal("This is not a data file, so it is not replaced. Move it away", path)


def earlier_data(folder: Path, overwrite: bool) -> set[Path]:
    """The files of the data set in `folder`, if they may be replaced."""
    _check_flag(overwrite)
    if not folder.exists():
        return set()
    if not folder.is_dir():
        raise _refusal("A file is where the folder should be. Move it away", folder)
    earlier = _parts(folder, folder, is_own=True)
    earlier |= {entry for entry in folder.iterdir() if _SUMMARIES.fullmatch(entry.name)}
    sidecars = (folder / name for name in schemas.SIDECARS.values())
    earlier |= {
        x
        for x in sidecars
        if x.is_file() and (x.name != "schema.json" or x.parent != folder or schemas.is_schema(x))
    }
    if earlier and not overwrite:
        raise _refusal("The folder holds a data set. Pass overwrite=True to replace it", folder)
    return earlier


def _part_names(entries: list[Path]) -> set[str]:
    matches = [match for entry in entries if (match := _PART.fullmatch(entry.name))]
    # Writers count from 0, which tells their parts from a `2023.parquet` or a `data_2023.parquet`.
    numbers = [(x["series"], int(x["number"]), x.string) for x in matches if x["number"]]
    counted = {(series, number) for series, number, _ in numbers}
    strays = {name for series, n, name in numbers if n and (series, n - 1) not in counted}
    return {match.string for match in matches} - strays


def _parts(folder: Path, root: Path, is_own: bool) -> set[Path]:
    parts, entries = set(), list(folder.iterdir())
    names = _part_names(entries) if is_own else set()
    for entry in entries:
        if entry.name in ("_delta_log", ".hoodie"):
            raise _refusal("The folder holds a table with a log, so it is not replaced", folder)
        if is_own and entry.name.endswith(".crc") and _SUMMARIES.fullmatch(entry.name):
            parts.add(entry)
        if is_skipped(entry.name, entry.is_dir()):
            continue
        if entry.is_dir():
            parts |= _parts(entry, root, is_own and "=" in entry.name and not entry.is_symlink())
        elif _is_data(entry) and not is_vocabulary(entry, root):
            if entry.name not in names:
                raise _refusal(
                    "This file is no part of the data set, but would be read with it. "
                    "Move it away, or write to another folder",
                    entry,
                )
            parts.add(entry)
    return parts
