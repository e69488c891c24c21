"""Our own schema format: versioned JSON that loses nothing."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from typing import Any

from merlin_arrow.errors import SchemaError
from merlin_arrow.schema.column import ColumnSchema, Parent
from merlin_arrow.schema.shape import Dimension

FORMAT = "merlin-arrow-schema"
VERSION = 1


def to_document(columns: Iterable[ColumnSchema]) -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION, "columns": list(map(_describe, columns))}


def from_json(text: str | bytes) -> list[ColumnSchema]:
    try:
        document = json.loads(text)
        if document["version"] > VERSION:
            raise SchemaError(
                f"The schema has format version {document['version']}, "
                f"and this release reads up to {VERSION}",
                "Run `pip install --upgrade merlin-arrow`.",
            )
        return list(map(_column, document["columns"]))
    except SchemaError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise SchemaError(f"The stored schema is damaged: {error!r}") from error


def _describe(column: ColumnSchema) -> dict[str, Any]:
    optional = {
        "dims": list(map(_describe_dimension, column.shape.dims)),
        "tags": sorted(map(str, column.tags)),
        "properties": _encoded(column.properties),
        "parents": [parent._asdict() for parent in column.parents],
        "root_kind": None if column.root_kind == "struct" else column.root_kind,
    }
    stated = {key: value for key, value in optional.items() if value}
    return {"name": column.name, "dtype": column.dtype.name, **stated}


def _describe_dimension(dim: Dimension) -> Any:
    if dim.is_fixed or dim == Dimension():
        return dim.size
    return {"min": dim.min, "max": dim.max, **({"uniform": True} if dim.is_uniform else {})}


def _column(entry: dict[str, Any]) -> ColumnSchema:
    dims = [
        Dimension(dim.get("min", 0), dim.get("max"), dim.get("uniform", False))
        if isinstance(dim, dict)
        else dim
        for dim in entry.get("dims", ())
    ]
    column = ColumnSchema(
        entry["name"],
        dtype=entry.get("dtype"),
        dims=dims,
        tags=entry.get("tags"),
        properties=_decoded(entry.get("properties")),
    )
    parents = tuple(Parent(**parent) for parent in entry.get("parents", ()))
    return column.evolve(parents=parents, root_kind=entry.get("root_kind", "struct"))


def _encoded(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are {"$float": text}, and a key's own "$" is doubled."""
    if isinstance(value, dict):
        return {"$" * key.startswith("$") + key: _encoded(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_encoded, value))
    return (
        {"$float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value
    )


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_decoded, value))
    if not isinstance(value, dict):
        return value
    if value.keys() == {"$float"}:
        return float(value["$float"])
    return {key[key.startswith("$$") :]: _decoded(item) for key, item in value.items()}
