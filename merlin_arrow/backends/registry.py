"""Finding the backend for a name or for an array."""

from __future__ import annotations

import sys
from importlib.util import find_spec
from typing import Any

from merlin_arrow.backends.base import Backend
from merlin_arrow.errors import BackendUnavailableError


def get_backend(name: str) -> Backend:
    """The backend called `name`, with its framework imported."""
    if name not in Backend.registered:
        raise BackendUnavailableError(
            f"There is no backend {name!r}", f"Choose one of {sorted(Backend.registered)}."
        )
    backend = Backend.registered[name]
    backend.lib  # noqa: B018 (imports the framework, or raises with the install command)
    return backend


def backend_of(array: Any) -> Backend | None:
    """The backend whose array this is. A framework that is not imported has no arrays."""
    for backend in Backend.registered.values():
        if sys.modules.get(backend.module) is not None and backend.owns(array):
            return backend
    return None


def available_backends() -> list[str]:
    """The names of the backends whose framework is installed. Imports none of them."""
    return sorted(
        name
        for name, backend in Backend.registered.items()
        if sys.modules.get(backend.module) or find_spec(backend.module)
    )
