"""Finding the backend for a name or for an array."""

from __future__ import annotations

import sys
import warnings
from functools import cache
from importlib.util import find_spec
from typing import Any

from merlin_arrow.backends.base import Backend
from merlin_arrow.errors import BackendUnavailableError

ENTRY_POINTS = "merlin_arrow.backends"

_owners: dict[type, Backend] = {}


def get_backend(name: str) -> Backend:
    """The backend called `name`, with its framework imported."""
    if name not in Backend.registered:
        if failure := _load_plugins().get(name):
            raise BackendUnavailableError(failure, "Repair or reinstall its package.")
        if name not in Backend.registered:
            raise BackendUnavailableError(
                f"There is no backend {name!r}", f"Choose one of {sorted(Backend.registered)}."
            )
    backend = Backend.registered[name]
    backend.lib  # noqa: B018 (imports the framework, or raises with the install command)
    return backend


def backend_of(array: Any) -> Backend | None:
    """The backend whose array this is. Plugins are loaded only if no other owns it."""
    backend = imported_backend_of(array)
    if backend is None and not _load_plugins.cache_info().currsize:
        _load_plugins()
        backend = imported_backend_of(array)
    return backend


def imported_backend_of(array: Any) -> Backend | None:
    """A framework that is not imported has no arrays."""
    if type(array) in _owners:
        return _owners[type(array)]
    for backend in Backend.registered.values():
        if sys.modules.get(backend.module) is not None and backend.owns(array):
            _owners[type(array)] = backend
            return backend
    return None


def available_backends() -> list[str]:
    """The names of the backends whose framework is installed. Imports none of the frameworks."""
    _load_plugins()
    return sorted(
        name
        for name, backend in Backend.registered.items()
        if sys.modules.get(backend.module) or find_spec(backend.module)
    )


@cache
def _load_plugins() -> dict[str, str]:
    """Import the backends that other packages publish. Says why any could not be."""
    from importlib.metadata import entry_points

    failures = {}
    for entry in entry_points(group=ENTRY_POINTS):
        try:
            entry.load()
        except Exception as error:  # someone else's package must not break the other backends
            failures[entry.name] = f"The backend {entry.name!r} cannot be loaded: {error!r}"
            warnings.warn(failures[entry.name], stacklevel=1)
    return failures
