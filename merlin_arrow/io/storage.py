"""Requests to a remote file system: retried, safe after a fork, and silent about credentials."""

from __future__ import annotations

import copy
import os
import random
import re
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from merlin_arrow.errors import DataError
from merlin_arrow.io.forking import no_fork

if TYPE_CHECKING:
    from merlin_arrow.io.filesystems import Requests

R = TypeVar("R")
Names = tuple[str, ...]
Stamp = tuple[int, int | str | None]
"""A file's size in bytes, and something that changes when it is rewritten."""

PAUSES = (0.2, 0.4, 0.8, 1.6, 3.2)
"""The most seconds before each further attempt."""
_LASTING = (
    FileNotFoundError,
    PermissionError,
    IsADirectoryError,
    NotADirectoryError,
    ImportError,
    NotImplementedError,
    TypeError,
    ValueError,
)
# pyarrow raises a plain OSError for whatever a server answers.
_REFUSED = re.compile(
    r"ACCESS_DENIED|PERMISSION_DENIED|UNAUTHENTICATED|NO_SUCH_|INVALID_ACCESS_KEY"
    r"|SIGNATURE_DOES_NOT_MATCH|HTTP status (301|40[0134]|416)"
)


class Opened(NamedTuple):
    stamp: Stamp
    read: Callable[[int, int], bytes]
    """The bytes from a start to a stop. Safe on several threads at once."""
    may_be_kept: bool
    """Whether it holds no descriptor or connection."""


class Naming(NamedTuple):
    """What surrounds the names of a path."""

    label: str
    """Before them in messages."""
    prefix: str
    """Before them in requests, as `suffix` is after them. Both may hold credentials."""
    suffix: str = ""
    secrets: tuple[str, ...] = ()

    def shown(self, names: Names) -> str:
        return _joined(self.label, names)

    def address(self, names: Names) -> str:
        return _joined(self.prefix, names) + self.suffix

    def explain(self, error: Exception) -> str:
        """The text of another library's error, which may quote the URL."""
        text = str(error).strip().rstrip(".") or type(error).__name__
        for secret in sorted(self.secrets, key=len, reverse=True):
            text = text.replace(secret, "***")
        return text


def _joined(start: str, names: Names) -> str:
    return start + "/".join(names) if names else start.removesuffix("/") or start


class Storage:
    """A file system, or a bucket of one, as one call of `read_parquet` sees it."""

    def __init__(self, requests: Requests, naming: Naming) -> None:
        self.naming = naming
        self.listings: dict[Names, dict[str, bool]] = {}
        """The folders listed so far: whether each name in one is a folder."""
        self.kinds: dict[Names, bool | None] = {}
        """The paths asked about so far: whether each is a folder, or None if it is absent."""
        self._original = requests
        self._by_process = {os.getpid(): requests}
        self._kept: dict[tuple[int, Names], Opened] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (self._original, self.naming)

    def _requests(self) -> Requests:
        # A forked child must neither use nor close the connections that its parent still has.
        if (process := os.getpid()) not in self._by_process:
            self._by_process.setdefault(process, copy.deepcopy(self._original))
        return self._by_process[process]

    def open(self, names: Names) -> Opened:
        """The file as it is now."""
        opened = self.ask(names, lambda requests, address: requests.open(address))
        if opened.may_be_kept:
            self._kept[os.getpid(), names] = opened
        return opened

    def reopen(self, names: Names) -> Opened:
        """`open`, without a request where possible. The stamp may then be out of date."""
        return self._kept.get((os.getpid(), names)) or self.open(names)

    def ask(self, names: Names, request: Callable[[Requests, str], R]) -> R:
        """The answer to `request` about a path, or `DataError` once it cannot be had."""
        remaining = list(PAUSES)
        while True:
            try:
                with no_fork():
                    return request(self._requests(), self.naming.address(names))
            except MemoryError:
                raise
            except Exception as error:  # each fsspec file system has error classes of its own
                is_lasting = isinstance(error, _LASTING) or _REFUSED.search(str(error))
                reason = f"{type(error).__name__}: {self.naming.explain(error)}"
            # Raised out here, so that the original, which may quote credentials, is not attached.
            if is_lasting:
                raise DataError(
                    f"{self.naming.shown(names)} cannot be read: {reason}",
                    "Check that it exists, and that the credentials may list and read it.",
                )
            if not remaining:
                raise DataError(
                    f"{self.naming.shown(names)} could not be read in {len(PAUSES) + 1} "
                    f"attempts: {reason}",
                    "Check the endpoint and the connection.",
                )
            # At random, so that ranks do not all return at once; the caller's seed is left alone.
            time.sleep(remaining.pop(0) * random.SystemRandom().uniform(0.5, 1))
