"""The requests that reading needs, on a pyarrow or an fsspec file system."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import pyarrow.fs as pafs

from merlin_arrow.io.storage import Opened

# What file systems call a version, the most exact first. S3 keeps times only to the second.
_VERSIONS = ("etag", "generation", "mtime", "lastmodified", "last_modified", "modify", "created")


class ArrowRequests:
    def __init__(self, filesystem: pafs.FileSystem) -> None:
        self.filesystem = filesystem

    def is_folder(self, address: str) -> bool | None:
        """None if there is nothing at `address`."""
        kind = self.filesystem.get_file_info(address).type
        return None if kind == pafs.FileType.NotFound else kind == pafs.FileType.Directory

    def entries(self, address: str) -> list[tuple[str, bool]]:
        """Each name in a folder, and whether it is a folder."""
        listed = self.filesystem.get_file_info(pafs.FileSelector(address))
        return [(entry.base_name, entry.type == pafs.FileType.Directory) for entry in listed]

    def open(self, address: str) -> Opened:
        file = self.filesystem.open_input_file(address)
        etag = _version(file.metadata())  # only object stores give one
        stamp = file.size(), etag or self.filesystem.get_file_info(address).mtime_ns
        return Opened(
            stamp, lambda start, stop: file.read_at(stop - start, start), may_be_kept=bool(etag)
        )


class FsspecRequests:
    """Not through pyarrow's adapter, which hides ETags and reads megabytes ahead."""

    def __init__(self, filesystem: Any) -> None:
        self.filesystem = filesystem

    def is_folder(self, address: str) -> bool | None:
        try:
            return bool(self._info(address)["type"] == "directory")
        except FileNotFoundError:
            return None

    def entries(self, address: str) -> list[tuple[str, bool]]:
        self.filesystem.invalidate_cache(address)
        own = self.filesystem._strip_protocol(address).strip("/")  # some list a folder's marker
        return [
            (name.rpartition("/")[2], entry["type"] == "directory")
            for entry in self.filesystem.ls(address, detail=True)
            if (name := entry["name"].strip("/")) != own
        ]

    def open(self, address: str) -> Opened:
        info = self._info(address)
        if info["size"] is None:
            raise ValueError("The server does not give the file's size")
        return Opened(
            (info["size"], _version(info)),
            lambda start, stop: self.filesystem.cat_file(address, start=start, end=stop),
            may_be_kept=True,
        )

    def _info(self, address: str) -> Any:
        self.filesystem.invalidate_cache(address)
        return self.filesystem.info(address)


Requests = ArrowRequests | FsspecRequests


def requests_for(filesystem: Any) -> Requests:
    if isinstance(filesystem, pafs.FileSystem):
        return ArrowRequests(filesystem)
    if "fsspec" in sys.modules and isinstance(filesystem, sys.modules["fsspec"].AbstractFileSystem):
        return FsspecRequests(filesystem)
    raise TypeError(
        f"filesystem must be a pyarrow or fsspec file system, not a {type(filesystem).__name__}"
    )


def _version(facts: Mapping[str, object]) -> str | None:
    known = {key.lower(): value for key, value in facts.items()}
    return next((str(known[key]) for key in _VERSIONS if known.get(key)), None)
