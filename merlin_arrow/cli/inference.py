"""`schema infer`: fill in, from all the rows, what the stored schema leaves open."""

from __future__ import annotations

from typing import Any

from merlin_arrow.cli.data import Data
from merlin_arrow.cli.output import Report, progress
from merlin_arrow.cli.schemas import destination, shown
from merlin_arrow.pipeline.inference import inferred


def infer(output: str | None, format: str | None, overwrite: bool, **opening: Any) -> Report:
    path = None if output is None else destination(output, format, overwrite)
    data = Data(**opening)
    with progress("Inferring", data.rows) as advance:
        schema = inferred(data.dataset, advance)
    return shown(schema) if path is None else shown(schema, f"Wrote {schema.write(path, format)}")
