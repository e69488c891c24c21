"""Column properties: JSON-like values that compare as dicts and lists, but cannot be edited."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from merlin_arrow.errors import MOST_LEVELS, SchemaError, too_deep


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise TypeError("Properties are immutable. Use with_properties() for a changed copy.")


class FrozenDict(dict[str, Any]):
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


class FrozenList(list[Any]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenList, (list(self),)


def freeze(value: Any, depth: int = 0) -> Any:
    """An immutable deep copy, with numpy values as Python ones and tuples as lists."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if depth > MOST_LEVELS:
        raise too_deep("A property")
    if isinstance(value, list | tuple):
        return FrozenList([freeze(item, depth + 1) for item in value])
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return FrozenDict({key: freeze(item, depth + 1) for key, item in value.items()})
    raise SchemaError(
        f"{value!r} cannot be stored as a property",
        "Use strings, numbers, None, lists, and dicts with string keys.",
    )
