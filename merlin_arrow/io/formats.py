"""Telling formats apart by their first bytes, and saying why a file is not what it was read as."""

from __future__ import annotations

from contextlib import suppress

from merlin_arrow.errors import DataError
from merlin_arrow.io.remote_path import Location, read_start

_MAGIC = {b"PAR1": "parquet", b"PARE": "parquet", b"ARRO": "ipc", b"\xff\xff\xff\xff": "ipc"}
_TITLES = {"parquet": "parquet", "ipc": "Arrow IPC"}
_LFS = b"version https://git-lfs"
_RESTORE = "Restore the file, or move it out of the data set."


def format_of(path: Location) -> str | None:
    """ "parquet" or "ipc"."""
    return _MAGIC.get(read_start(path, 4))


def unreadable(path: Location, format: str, error: Exception) -> DataError:
    reason, remedy = _diagnosis(path, format) or (str(error).strip().rstrip("."), _RESTORE)
    return DataError(f"{path} cannot be read as {_TITLES[format]}: {reason}", remedy)


def _diagnosis(path: Location, format: str) -> tuple[str, str] | None:
    """The reason and the remedy, if the start of the file shows them."""
    with suppress(OSError):
        start = read_start(path, len(_LFS))
        found = _MAGIC.get(start[:4])
        if not start:
            return "it is empty", _RESTORE
        if start == _LFS:
            return "it is a Git LFS pointer", "Run `git lfs pull`."
        if found is None:
            return "it does not start as that format does", _RESTORE
        if found != format:
            return f"it is {_TITLES[found]}", f"Use read_{found}."
    return None
