"""Paths on remote storage, with the part of `pathlib.Path` that finding and reading files use."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, Self, TypeVar

from merlin_arrow.errors import DataError
from merlin_arrow.io.overlap import REQUESTS, overlapped
from merlin_arrow.io.storage import Names, Opened, Stamp, Storage

R = TypeVar("R")
T = TypeVar("T")
Range = tuple[int, int]
"""The start and stop of some bytes."""

WILDCARD = re.compile(r"[*?[]")
_RANGES_AT_ONCE = 8


@dataclass(frozen=True, repr=False)
class RemotePath:
    """Not `os.PathLike`, so that it can never be taken for a local path."""

    storage: Storage
    names: Names

    def __str__(self) -> str:
        return self.storage.naming.shown(self.names)

    def __repr__(self) -> str:
        return f"RemotePath({str(self)!r})"

    def __truediv__(self, below: str | PurePosixPath | Path) -> Self:
        return type(self)(self.storage, (*self.names, *PurePosixPath(below).parts))

    @property
    def parts(self) -> Names:
        return self.storage.naming.label, *self.names

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> Self:
        return type(self)(self.storage, self.names[:-1])

    @property
    def parents(self) -> list[Self]:
        return [type(self)(self.storage, self.names[:n]) for n in reversed(range(len(self.names)))]

    def is_dir(self) -> bool:
        return self._is_folder() is True

    def is_file(self) -> bool:
        return self._is_folder() is False

    def exists(self) -> bool:
        return self._is_folder() is not None

    def _is_folder(self) -> bool | None:
        """None if nothing is here. Costs no request if the answer has been seen."""
        listings, names = self.storage.listings, self.names
        if names and (siblings := listings.get(names[:-1])) is not None:
            return siblings.get(names[-1])
        if len(names) > 1 and names[:-2] in listings and not self.parent.is_dir():
            return None
        if names not in (kinds := self.storage.kinds):
            kinds[names] = self.storage.ask(names, lambda requests, at: requests.is_folder(at))
        return kinds[names]

    def entries(self) -> dict[str, bool]:
        """Whether each name in this folder is a folder."""
        if self.names not in self.storage.listings:
            found = self.storage.ask(self.names, lambda requests, at: requests.entries(at))
            # Sorted, so that a folder wins over a marker object of the same name.
            self.storage.listings[self.names] = dict(sorted(found))
        return self.storage.listings[self.names]

    def glob(self, pattern: str) -> list[RemotePath]:
        """As `glob.glob` matches with `recursive=True`, listing only the folders that it must."""
        matches: list[RemotePath] = [self]
        *folders, last = PurePosixPath(pattern).parts
        for part in folders:
            matches = _matching(matches, part, only_folders=True)
        return _matching(matches, last, only_folders=False)

    def open(self) -> Opened:
        return self.storage.open(self.names)

    def read(self, opened: Opened, ranges: Sequence[Range]) -> list[bytes]:
        """Several ranges at once, each retried on its own."""

        def retried(span: Range) -> bytes:
            return self.storage.ask(self.names, partial(_exactly, opened, *span))

        return list(overlapped(retried, ranges, _RANGES_AT_ONCE))

    def read_unchanged(self, stamp: Stamp, ranges: Sequence[Range]) -> list[bytes]:
        """`ranges` of the file, if it is still the one that had `stamp`."""
        opened = self.storage.reopen(self.names)
        check_stamp(opened.stamp, stamp)
        try:
            return self.read(opened, ranges)
        finally:
            # Unlike a local file, an object that is open is not kept when it is replaced.
            check_stamp(self.open().stamp, stamp)


Location = Path | RemotePath


def check_stamp(found: Stamp, expected: Stamp) -> None:
    if found != expected:
        raise DataError("The file changed after it was opened", "Call read_parquet again.")


def size_of(path: Location) -> int:
    return path.open().stamp[0] if isinstance(path, RemotePath) else path.stat().st_size


def read_start(path: Location, count: int) -> bytes:
    """The first `count` bytes of a file, or all if it has fewer."""
    if isinstance(path, RemotePath):
        opened = path.open()
        return path.read(opened, [(0, min(count, opened.stamp[0]))])[0]
    with open(path, "rb") as file:
        return file.read(count)


def for_each(work: Callable[[T], R], items: Sequence[T], paths: Iterable[Location]) -> Iterator[R]:
    """`map`, overlapped if any of the `paths` that it concerns is remote."""
    is_remote = any(isinstance(path, RemotePath) for path in paths)
    return overlapped(work, items, REQUESTS if is_remote else 1)


def descend(
    folders: Sequence[RemotePath], is_wanted: Callable[[str, bool], bool], deep: bool = True
) -> Iterator[tuple[RemotePath, bool]]:
    """Each wanted name below `folders`, and whether it is a folder. Lists a level at a time."""
    while folders:
        listed = zip(folders, overlapped(RemotePath.entries, folders), strict=True)
        found = [
            (RemotePath(folder.storage, (*folder.names, name)), is_folder)
            for folder, entries in listed
            for name, is_folder in entries.items()
            if is_wanted(name, is_folder)
        ]
        yield from found
        folders = [path for path, is_folder in found if is_folder and deep]


def _matching(folders: list[RemotePath], part: str, only_folders: bool) -> list[RemotePath]:
    if not WILDCARD.search(part):
        named = [folder / part for folder in folders]
        there = overlapped(RemotePath.is_dir if only_folders else RemotePath.exists, named)
        return [path for path, is_there in zip(named, there, strict=True) if is_there]

    def is_match(name: str, is_folder: bool) -> bool:
        is_hidden = name.startswith(".") and not part.startswith(".")
        return (is_folder or not only_folders) and not is_hidden and fnmatchcase(name, part)

    found = [path for path, _ in descend(folders, is_match, deep=part == "**")]
    return [*folders, *found] if part == "**" else found


def _exactly(opened: Opened, start: int, stop: int, *_: Any) -> bytes:
    data = opened.read(start, stop) if stop > start else b""
    if len(data) != stop - start:
        raise OSError(f"{len(data):,} bytes arrived where {stop - start:,} were asked for")
    return data
