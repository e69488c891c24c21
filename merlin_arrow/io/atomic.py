"""Files and folders that appear whole or not at all."""

from __future__ import annotations

import ctypes
import errno
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def _beside(path: Path, role: str) -> Path:
    """A name that readers skip, on the same file system."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.{role}")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def new_file(given: Path, check: Callable[[], object] = lambda: None) -> Iterator[Path]:
    """A path to write to, which then takes the place of `given`. `check` runs first and last."""
    check()
    path = given.resolve()
    temporary = _beside(path, "partial")
    try:
        yield temporary
        sync(temporary)
        check()
        if path.exists():
            shutil.copymode(path, temporary)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def new_folder(given: Path, replaced: Callable[[], set[Path]]) -> Iterator[Path]:
    """A folder to fill, which then takes the place of `given` in one step.

    It inherits all of the old folder but the files `replaced()`, which is asked first and last.
    """
    path = given.resolve()
    replaced()
    if path.is_mount() or Path.cwd().is_relative_to(path):
        raise OSError(
            errno.EBUSY,
            "A mount point or the working folder cannot be replaced in one step. "
            "Write to a folder inside it",
            str(given),
        )
    with scratch(path) as staging:
        yield staging
        if not path.exists():
            sync(staging)
            os.rename(staging, path)
        else:
            _inherit(path, staging, {path / file.relative_to(given) for file in replaced()})
            sync(staging)
            _exchange(staging, path)
        sync(path.parent)


@contextmanager
def scratch(given: Path) -> Iterator[Path]:
    """A folder beside `given`, from which files can be moved into it. It is then removed."""
    folder = _beside(given.resolve(), "partial")
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _inherit(old: Path, new: Path, replaced: set[Path]) -> None:
    for entry in set(old.iterdir()) - replaced:
        target = new / entry.name
        if entry.is_dir() and not entry.is_symlink():
            target.mkdir(exist_ok=True)
            _inherit(entry, target, replaced)
            if any(entry.iterdir()) and not any(target.iterdir()):
                target.rmdir()  # it held only the old data
            continue
        try:
            os.link(entry, target, follow_symlinks=False)
        except FileExistsError:
            raise FileExistsError(
                errno.EEXIST, "An unrelated file is in the way", str(entry)
            ) from None
        except OSError:  # a file system without hard links
            shutil.copy2(entry, target, follow_symlinks=False)
    shutil.copymode(old, new)


def _exchange(new: Path, old: Path) -> None:
    """Swap two folders: in one step on Linux's own file systems, else in two."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    if swap and not swap(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(old), _RENAME_EXCHANGE):
        return
    aside = _beside(old, "earlier")
    os.rename(old, aside)
    try:
        os.rename(new, old)
    except BaseException:
        os.rename(aside, old)
        raise
    os.rename(aside, new)
