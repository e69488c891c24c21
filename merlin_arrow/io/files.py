"""Which files a path, glob, folder or list of those stands for."""

from __future__ import annotations

import errno
import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Any, Generic, NamedTuple, TypeVar

from merlin_arrow.errors import DataError
from merlin_arrow.io.remote_path import WILDCARD, Location, RemotePath, descend, for_each
from merlin_arrow.io.urls import Locator, local_path
from merlin_arrow.io.urls import PathLike as PathLike

Paths = PathLike | Iterable[PathLike]
L = TypeVar("L", bound=Location, covariant=True)

_NOT_DATA = re.compile(
    r"schema\.(pbtxt|json)|readme(\.(md|txt|rst))?|.*\.(crc|md5|sha\d+)(sum)?"
    r"|(md5|sha\d+|check)sums?(\.txt)?",
    re.IGNORECASE,
)
_VOCABULARY = re.compile(r"(^|/)categories/(unique|meta|cat_stats)\.[^/]+\.parquet(/|$)")


class Found(NamedTuple, Generic[L]):
    files: Sequence[L]
    root: L
    """The folder below which the files' paths may name partitions."""
    folders: frozenset[L]
    """Those that were asked for by name."""

    def homes(self, file: Location) -> Iterator[Location]:
        """The folders whose schema files would describe `file`, the nearest first."""
        for folder in file.parents:
            yield folder
            if "=" not in folder.name and self.folders.isdisjoint(folder.parents):
                return


def find_files(paths: Paths, remedy: str = "Copy the files to a local disk.") -> Found[Path]:
    """The data files. A list keeps its order; those of a folder or glob are sorted naturally.

    A URL is refused with `remedy`.
    """
    return _found([local_path(given, remedy) for given in _listed(paths)])


def find_anywhere(paths: Paths | RemotePath, filesystem: Any = None) -> Found[Location]:
    """`find_files` for URLs too, and for paths on `filesystem`."""
    locator = Locator(filesystem)
    given = [paths] if isinstance(paths, RemotePath) else map(locator.locate, _listed(paths))
    return _found(list(given))


def _listed(paths: Paths) -> list[PathLike]:
    is_one = isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable)
    given: Any = [paths] if is_one else paths
    listed = sorted(given, key=_natural) if isinstance(given, set | frozenset) else list(given)
    if not listed:
        raise ValueError("No paths were given")
    return listed


def _found(paths: Sequence[Location]) -> Found[Any]:
    files, roots, folders = [], [], set[Location]()
    for path, (found, root) in zip(paths, for_each(_expand, paths, paths), strict=True):
        if not found:
            raise DataError(
                f"There are no data files in {path}",
                "Names that start with '_' or '.' are skipped, as are schema and readme files.",
            )
        files += found
        roots.append(root)
        folders.update([path] if root == path else ())
    levels = zip(*(root.parts for root in roots), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    # Different buckets share nothing, so there every folder may name a partition.
    above = [roots[0], *roots[0].parents]
    return Found(files, above[len(above) - max(shared, 1)], frozenset(folders))


def _expand(path: Location) -> tuple[list[Location], Location]:
    if path.is_file():
        return [path], path.parent
    root, matches = (path, [path]) if path.is_dir() else _matches(path)
    found = {file for file in _files_of(matches) if not is_vocabulary(file, root)}
    folders = {file.parent for file in found}
    for folder in {above for start in folders for above in _table_roots(start, root)}:
        _refuse_table_formats(folder)
    return sorted(found, key=_natural), root


def _matches(path: Location) -> tuple[Location, list[Location]]:
    """The fixed start of a glob, and what the rest of it matches."""
    # A folder that exists is meant literally, even with brackets in its name.
    root = next((parent for parent in path.parents if parent.is_dir()), None)
    pattern = PurePosixPath(*path.parts[len(root.parts) :] if root else ())
    matches: Sequence[Location] = []
    if isinstance(root, RemotePath):
        matches = [match for match in root.glob(str(pattern)) if match != root]
    elif root:
        matches = [root / name for name in glob.glob(str(pattern), root_dir=root, recursive=True)]
    if not root or not matches:
        wanted = "Nothing matches" if WILDCARD.search(str(pattern)) else "No such file or folder"
        raise FileNotFoundError(errno.ENOENT, wanted, str(path))
    return root, [match for match in matches if not _skipped_match(root, match, pattern)]


def _files_of(matches: Sequence[Location]) -> Iterator[Location]:
    remote = []
    for match in matches:
        if not match.is_dir():
            yield regular(match)
        elif isinstance(match, RemotePath):
            remote.append(match)
        else:
            yield from _walk(match, ())
    below = descend(remote, lambda name, is_folder: not is_skipped(name, is_folder))
    yield from (path for path, is_folder in below if not is_folder)


def is_skipped(name: str, is_folder: bool) -> bool:
    if is_folder:
        return name.startswith(".") or (name.startswith("_") and "=" not in name)
    return name.startswith(("_", ".")) or bool(_NOT_DATA.fullmatch(name))


def is_vocabulary(file: Location, root: Location) -> bool:
    """Whether `file` is in a `categories` folder of NVTabular's below `root`, and so is no data."""
    below = file.parts[len(root.parts) :]
    return "categories" in below[:-1] and bool(_VOCABULARY.search("/".join(below)))


def _skipped_match(root: Location, match: Location, pattern: PurePosixPath) -> bool:
    """Whether a wildcard matched a name that a folder's listing would skip."""
    return any(
        path.name not in pattern.parts and is_skipped(path.name, path.is_dir())
        for path in _up_to(match, root)
    )


def _up_to(start: Location, root: Location) -> Iterator[Location]:
    while start != root:
        yield start
        start = start.parent


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Location]:
    real = folder.resolve()
    if real in above:
        raise DataError(f"{folder} links back to a folder that contains it", "Remove the link.")
    with os.scandir(folder) as listing:
        entries = list(listing)
    for entry in entries:
        path = folder / entry.name
        is_folder = os.path.isdir(path) if entry.is_symlink() else entry.is_dir()
        if is_skipped(entry.name, is_folder):
            continue
        if is_folder:
            yield from _walk(path, (*above, real))
        else:
            yield path if entry.is_file(follow_symlinks=False) else regular(path)


def regular(path: Location) -> Location:
    """`path`, unless it is a pipe or a device, which could keep a reader waiting for ever."""
    if isinstance(path, Path) and path.exists() and not path.is_file():
        raise DataError(f"{path} is not a regular file", "Save its contents in one.")
    return path


def _table_roots(start: Location, root: Location) -> Iterator[Location]:
    """The folders that could hold a log for `start`: up to `root`, then past its partitions."""
    yield from _up_to(start, root)
    upwards: list[Location] = [root, *root.parents]
    for above in upwards:
        yield above
        if "=" not in above.name and above.name != "data":
            return


def _refuse_table_formats(folder: Location) -> None:
    signs = {"Delta": "_delta_log", "Hudi": ".hoodie", "Iceberg": "metadata/*.metadata.json*"}
    for name, sign in signs.items():
        if any(folder.glob(sign)):
            raise DataError(
                f"{folder} holds a table in the {name} format, whose files include deleted rows",
                f"Export it to plain parquet with a {name} reader.",
            )


def _natural(path: PathLike | RemotePath) -> tuple[list[list[str | int]], str]:
    names = (path if isinstance(path, Path | RemotePath) else Path(path)).parts
    parts = (re.split(r"([0-9]+)", name) for name in names)
    return [[int(x) if i % 2 else x for i, x in enumerate(part)] for part in parts], str(path)
