"""What the readers of all formats share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from merlin_arrow.errors import Error, SchemaError


@contextmanager
def parsing(what: str, *failures: type[Exception]) -> Iterator[None]:
    """Report a document that has the wrong form as a `SchemaError`."""
    malformed: tuple[type[Exception], ...] = (
        ValueError,
        TypeError,
        AttributeError,
        OverflowError,
        *failures,
    )
    try:
        yield
    except Error:
        raise
    except KeyError as error:
        raise SchemaError(f"The {what} lacks the key {error}", "Restore it.") from error
    except RecursionError as error:
        raise SchemaError(f"The {what} is nested too deeply") from error
    except malformed as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise SchemaError(f"The {what} cannot be read: {reason:.300}", "Correct it.") from error


def whole(value: Any) -> Any:
    """`value` with whole floats as integers. Some formats do not tell them apart."""
    if isinstance(value, float):
        return int(value) if value.is_integer() and abs(value) <= 2**53 else value
    if isinstance(value, dict):
        return {key: whole(item) for key, item in value.items()}
    return list(map(whole, value)) if isinstance(value, list) else value
