"""`backends`: which frameworks are installed, and whether they work."""

from __future__ import annotations

from typing import Any

import numpy as np

from merlin_arrow.backends import Backend, available_backends, get_backend
from merlin_arrow.cli.output import FOUND, Grid, Report
from merlin_arrow.table import column


def backends(check: bool) -> Report:
    installed = available_backends()
    found: list[dict[str, Any]] = []
    rows = []
    for name, backend in sorted(Backend.registered.items()):
        entry: dict[str, Any] = {"name": name, "installed": name in installed}
        status = "installed"
        if name not in installed:
            status = f"not installed: pip install {backend.package or backend.module}"
        elif check:
            entry |= _tried(name)
            status = f"broken: {entry['error']}" if entry["error"] else f"{entry['version']} works"
        found.append(entry)
        rows.append((name, status))
    code = FOUND if any(entry.get("error") for entry in found) else 0
    return Report({"backends": found}, [Grid(("backend", "status"), rows)], code)


def _tried(name: str) -> dict[str, str | None]:
    try:
        version = str(getattr(get_backend(name).lib, "__version__", "?"))
        back = column(np.arange(3, dtype=np.int32)).to(name).to_pylist()
    except Exception as error:  # a framework that is badly installed may raise anything
        return {"version": None, "error": str(error) or type(error).__name__}
    return {"version": version, "error": None if back == [0, 1, 2] else f"0, 1, 2 became {back}"}
