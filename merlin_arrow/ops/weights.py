"""The rows of an embedding table, in memory or in a mapped file."""

from __future__ import annotations

import mmap
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from merlin_arrow.backends import HostArray
from merlin_arrow.backends.deferred import may_import
from merlin_arrow.backends.numpy import HOST
from merlin_arrow.errors import DataError, SchemaError
from merlin_arrow.ops.display import digest, shown
from merlin_arrow.table import column

if TYPE_CHECKING:
    from merlin_arrow.backends.gathering import Rows

_SAMPLED_ROWS = 256
# The kernel overlaps cache misses, so a table that outgrows the cache, at 4 MiB, is worth it alone.
_COST = 8


class Weights:
    """From any framework's array, which is shared, or from a .npy, which pickles as its path."""

    def __init__(self, source: Any, expected: str | None = None) -> None:
        self.path = _path_of(source)
        self.array = _in_memory(source) if self.path is None else _mapped(self.path)
        if self.array.ndim < 2 or not self.array.size or self.array.dtype.kind in "cmMOSTU":
            raise SchemaError(
                f"The weights are {self.array.dtype} of the shape {self.array.shape}",
                "Give numbers of the shape [ids, dim].",
            )
        self._rows: Rows | None = None
        if self.array.flags.c_contiguous and may_import("gathering", _COST * self.array.nbytes):
            from merlin_arrow.backends.gathering import PIECE, Rows

            self._rows = Rows(self.array) if self.array[0].nbytes >= PIECE else None
        if expected not in (None, self._file_digest):
            raise DataError(
                f"{self.path} has changed since its operator was pickled", "Make the operator anew."
            )

    def take(self, rows: HostArray) -> HostArray:
        """A copy of `rows`. One that is out of range gives some other row."""
        if self._rows is not None:
            return self._rows.take(rows)
        if self.array.flags.c_contiguous:
            return HOST.take(self.array, rows)  # type: ignore[no-any-return]
        # numpy's take would first copy the whole table.
        return np.ascontiguousarray(self.array[rows.clip(0, len(self.array) - 1)])

    @property
    def _file_digest(self) -> str | None:
        """From a sample, because a file is mapped when it is too large to read."""
        if self.path is None:
            return None
        rows = np.arange(_SAMPLED_ROWS) * (len(self.array) - 1) // (_SAMPLED_ROWS - 1)
        return digest(np.array(self.array.shape), self.take(rows))

    def __reduce__(self) -> tuple[Any, ...]:
        return Weights, (self.path or self.array, self._file_digest)

    def __repr__(self) -> str:
        if self.path is None:
            return shown(self.array)
        return f"<{self.path.name} {self.array.dtype}{list(self.array.shape)} {self._file_digest}>"


def _path_of(source: Any) -> Path | None:
    if isinstance(source, str | os.PathLike):
        return Path(source).expanduser().absolute()
    # A view of a mapping, or a private one, need not hold what its file does.
    is_mapping = isinstance(source, np.memmap) and isinstance(source.base, mmap.mmap)
    if is_mapping and source.mode != "c" and str(source.filename).endswith(".npy"):
        whole = _mapped(path := Path(source.filename))
        is_whole = whole.size and (whole.shape, whole.strides) == (source.shape, source.strides)
        return path if is_whole and whole.dtype == source.dtype else None
    return None


def _mapped(path: Path) -> HostArray:
    try:
        array = np.asarray(np.lib.format.open_memmap(path, "r"))
    except (OSError, ValueError, EOFError) as error:
        raise DataError(f"Cannot map {path}: {error}", "Give a file from numpy.save.") from error
    if not array.dtype.isnative:
        raise DataError(f"{path} is in a foreign byte order", "Save it in this machine's.")
    return array


def _in_memory(source: Any) -> HostArray:
    given = column(np.asarray(source) if isinstance(source, list) else source, name="weights")
    if given.layout.validity or given.layout.offsets or given.layout.is_opaque:
        raise SchemaError(
            "The weights are ragged, have nulls or are not numbers",
            "Give numbers of the shape [ids, dim].",
        )
    return np.asarray(given.on_host(detach=True).values)
