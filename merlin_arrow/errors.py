"""The error family. Each class is also the built-in type that a caller would expect."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

MOST_LEVELS = 32
"""Of lists and records around a value. Parquet, Arrow IPC and numpy stop a little further on."""


def plain(text: str) -> str:
    """With escapes for whatever a terminal would act on: controls, line breaks, direction marks."""
    if text.isprintable():
        return text
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)


class Error(Exception):
    """Base of every error this library raises about data.

    The message is the finding, the place if one is known, and the remedy. Code that sees only
    a table gives `row`; a reader that knows where that row came from then sets `place`.
    """

    def __init__(self, finding: str, remedy: str = "", *, row: int | None = None) -> None:
        super().__init__(finding)
        self.remedy = remedy
        self.row = row
        self.place = None if row is None else f"row {row}"

    def __str__(self) -> str:
        place = f" ({self.place})" if self.place else ""
        # Paths and other libraries' messages bring text from outside.
        lines = f"{self.args[0]}{place}. {self.remedy}".rstrip().split("\n")
        return "\n".join(map(plain, lines))


class SchemaError(Error, ValueError):
    """A schema contradicts itself, or data contradicts its schema."""


def too_deep(what: str) -> SchemaError:
    return SchemaError(f"{what} is nested more than {MOST_LEVELS} levels deep", "Flatten it.")


class ColumnNotFoundError(SchemaError, KeyError):
    """No column has the name asked for."""

    @classmethod
    def among(cls, name: object, names: Iterable[str]) -> ColumnNotFoundError:
        """The error for `name`, suggesting the nearest of `names`."""
        known = list(names)
        if nearest := difflib.get_close_matches(str(name), known, n=1):
            remedy = f"Did you mean {nearest[0]!r}?"
        else:
            more = f" and {len(known) - 20} more" if len(known) > 20 else ""
            remedy = f"The columns are {known[:20]}{more}."
        return cls(f"There is no column {name!r}", remedy)


class NullError(Error, ValueError):
    """A null would have to become a number, and nothing says which."""


class CopyError(Error, ValueError):
    """`copy=False` was given, but the values cannot be shared."""


class ConversionError(Error, TypeError, ValueError):
    """The target cannot hold this type or these values unchanged."""


class BackendUnavailableError(Error, ImportError):
    """A framework or device is unknown or not installed."""


class DataError(Error, OSError, ValueError):
    """A file or folder cannot be read as data."""


class StateError(Error, ValueError):
    """A loader's state cannot be saved, or does not fit the loader."""
