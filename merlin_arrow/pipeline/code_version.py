"""A digest of functions that changes when what they compute may have."""

from __future__ import annotations

import pickle
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from io import BytesIO
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from merlin_arrow.pipeline.inputs.base import digest

_INSTALLED = (sysconfig.get_path("stdlib"), str(Path(__file__).parent.parent))


def version_of(functions: Sequence[object]) -> str | None:
    """None if they refer to something that cannot be looked into."""
    sink = BytesIO()
    try:
        _Describer(sink).dump(functions)
    except (pickle.PicklingError, TypeError, AttributeError, ValueError, RecursionError):
        return None
    return digest(sink.getvalue())


class _Describer(pickle.Pickler):
    """Pickles the caller's own code by its content, where pickle would give its name."""

    def persistent_id(self, given: Any) -> Any:
        # The order of a set differs between processes.
        return repr(sorted(map(repr, given))) if isinstance(given, set | frozenset) else None

    def reducer_override(self, given: Any) -> Any:
        content = _content(given)
        # As the items of a list, which may lead back to `given`.
        return NotImplemented if content is None else (list, (), None, iter(content))


def _content(given: Any) -> list[Any] | None:
    if isinstance(given, CodeType):
        return [given.co_code, given.co_consts, given.co_names]
    if isinstance(given, MethodType):
        return [given.__func__, given.__self__]
    if isinstance(given, property):
        return [given.fget]
    if isinstance(given, ModuleType):
        return [given.__name__, *(_members(given) if _is_callers(given.__name__) else ())]
    if isinstance(given, type):
        return [given.__bases__, *_members(given)] if _is_callers(given.__module__) else None
    if isinstance(given, FunctionType) and _is_callers(given.__globals__.get("__name__")):
        code, cells = given.__code__, [cell.cell_contents for cell in given.__closure__ or ()]
        used = [given.__globals__[name] for name in _names(code) if name in given.__globals__]
        return [code, given.__defaults__, given.__kwdefaults__, cells, used]
    wrapped = getattr(given, "__wrapped__", None) if callable(given) else None
    wrapped = given.__func__ if isinstance(given, classmethod) else wrapped
    return [wrapped] if wrapped and _is_callers(getattr(wrapped, "__module__", None)) else None


def _is_callers(module: str | None) -> bool:
    if module == "__main__" or module not in sys.modules:
        return True
    file = getattr(sys.modules[module], "__file__", None)
    return bool(file and "-packages" not in file and not file.startswith(_INSTALLED))


def _members(owner: Any) -> Iterator[Any]:
    for name, member in vars(owner).items():
        if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_")):
            yield name, member


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names(constant) if isinstance(constant, CodeType) else ()
