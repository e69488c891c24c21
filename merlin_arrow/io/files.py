"""Which files a path, glob, folder or list of those stands for."""

from __future__ import annotations

import errno
import glob
import os
import re
from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from merlin_arrow.errors import DataError

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]

_NOT_DATA = re.compile(
    r"schema\.(pbtxt|json)|readme(\.(md|txt|rst))?|.*\.(crc|md5|sha\d+)(sum)?"
    r"|(md5|sha\d+|check)sums?(\.txt)?",
    re.IGNORECASE,
)
_WILDCARD = re.compile(r"[*?[]")


class Found(NamedTuple):
    files: list[Path]
    root: Path
    """The folder below which the files' paths may name partitions."""
    folders: frozenset[Path]
    """Those that were asked for by name."""

    def homes(self, file: Path) -> Iterator[Path]:
        """The folders whose schema files would describe `file`, the nearest first."""
        for folder in file.parents:
            yield folder
            if "=" not in folder.name and self.folders.isdisjoint(folder.parents):
                return


def find_files(paths: Paths) -> Found:
    """The data files. A list keeps its order; those of a folder or glob are sorted naturally."""
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    listed = sorted(given, key=_natural) if isinstance(given, set | frozenset) else list(given)
    if not listed:
        raise ValueError("No paths were given")
    files, roots, folders = [], [], set[Path]()
    for text in listed:
        if not os.fspath(text):
            raise FileNotFoundError(errno.ENOENT, "The path is empty", text)
        path = Path(text).expanduser().absolute()
        found, root = _expand(path)
        if not found:
            raise DataError(
                f"There are no data files in {path}",
                "Names that start with '_' or '.' are skipped, as are schema and readme files.",
            )
        files += found
        roots.append(root)
        folders.update([path] if root == path else ())
    return Found(files, Path(os.path.commonpath(roots)), frozenset(folders))


def _expand(path: Path) -> tuple[list[Path], Path]:
    if path.is_file():
        return [path], path.parent
    if path.is_dir():
        root, matches = path, [path]
    else:
        # A folder that exists is meant literally, even with brackets in its name.
        root = next(parent for parent in path.parents if parent.is_dir())
        pattern = path.relative_to(root)
        names = glob.glob(str(pattern), root_dir=root, recursive=True)
        if not names:
            wanted = (
                "Nothing matches" if _WILDCARD.search(str(pattern)) else "No such file or folder"
            )
            raise FileNotFoundError(errno.ENOENT, wanted, str(path))
        matches = [root / name for name in names if not _skipped_match(root, Path(name), pattern)]
    found: set[Path] = set()
    for match in matches:
        found.update(_walk(match, ()) if match.is_dir() else [match])
    folders = {file.parent for file in found}
    for folder in {above for start in folders for above in _table_roots(start, root)}:
        _refuse_table_formats(folder)
    return sorted(found, key=_natural), root


def is_skipped(name: str, is_folder: bool) -> bool:
    if is_folder:
        return name.startswith(".") or (name.startswith("_") and "=" not in name)
    return name.startswith(("_", ".")) or bool(_NOT_DATA.fullmatch(name))


def _skipped_match(root: Path, match: Path, pattern: Path) -> bool:
    """Whether a wildcard matched a name that a folder's listing would skip."""
    return any(
        path.name not in pattern.parts and is_skipped(path.name, (root / path).is_dir())
        for path in (match, *match.parents[:-1])
    )


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    real = folder.resolve()
    if real in above:
        raise DataError(f"{folder} links back to a folder that contains it", "Remove the link.")
    with os.scandir(folder) as listing:
        entries = [(entry.name, entry.is_dir()) for entry in listing]
    for name, is_folder in entries:
        if not is_skipped(name, is_folder):
            yield from _walk(folder / name, (*above, real)) if is_folder else [folder / name]


def _table_roots(start: Path, root: Path) -> Iterator[Path]:
    """The folders that could hold a log for `start`: up to `root`, then past its partitions."""
    yield from takewhile(lambda folder: folder != root, (start, *start.parents))
    for above in (root, *root.parents):
        yield above
        if "=" not in above.name and above.name != "data":
            return


def _refuse_table_formats(folder: Path) -> None:
    signs = {"Delta": "_delta_log", "Hudi": ".hoodie", "Iceberg": "metadata/*.metadata.json*"}
    for name, sign in signs.items():
        if any(folder.glob(sign)):
            raise DataError(
                f"{folder} holds a table in the {name} format, whose files include deleted rows",
                f"Export it to plain parquet with a {name} reader.",
            )


def _natural(path: PathLike) -> tuple[list[list[str | int]], str]:
    parts = (re.split(r"([0-9]+)", part) for part in Path(path).parts)
    return [[int(x) if i % 2 else x for i, x in enumerate(part)] for part in parts], str(path)
