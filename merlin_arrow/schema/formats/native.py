"""Our own format: versioned JSON that loses nothing. schemas/ has its JSON Schema."""

from __future__ import annotations

import base64
import math
from collections.abc import Collection, Iterable
from typing import Any

from merlin_arrow.errors import SchemaError
from merlin_arrow.schema.column import ColumnSchema, Parent
from merlin_arrow.schema.formats.parsing import whole
from merlin_arrow.schema.shape import Dimension

FORMAT = "merlin-arrow-schema"
VERSION = 1

_COLUMN_KEYS = {"name", "dtype", "dims", "tags", "properties", "parents", "root_kind", "tfmd"}
_KINDS = ("struct", "list", "tuple")


def to_document(columns: Iterable[ColumnSchema], tfmd: bytes = b"") -> dict[str, Any]:
    document = {"format": FORMAT, "version": VERSION, "columns": list(map(describe, columns))}
    return document | ({"tfmd": base64.b64encode(tfmd).decode()} if tfmd else {})


def from_document(document: dict[str, Any]) -> tuple[list[ColumnSchema], bytes]:
    """The columns, and what TensorFlow Metadata said of the schema as a whole."""
    check_version(whole(document["version"]), VERSION, "schema")
    _check_keys(document, {"$schema", "format", "version", "columns", "tfmd"})
    return list(map(_column, _listed(document["columns"]))), _bytes(document)


def check_version(found: Any, known: int, what: str) -> None:
    if type(found) is not int or found < 1:
        raise SchemaError(f"{found!r} is not a format version")
    if found > known:
        raise SchemaError(
            f"The {what} has format version {found}, and this release reads up to {known}",
            "Run `pip install --upgrade merlin-arrow`.",
        )


def describe(column: ColumnSchema) -> dict[str, Any]:
    optional = {
        "dims": list(map(_describe_dimension, column.shape.dims)),
        "tags": sorted(map(str, column.tags)),
        "properties": encoded(column.properties),
        "parents": [parent._asdict() for parent in column.parents],
        "root_kind": None if column.root_kind == "struct" else column.root_kind,
        "tfmd": base64.b64encode(column.tfmd).decode(),
    }
    stated = {key: value for key, value in optional.items() if value}
    return {"name": column.name, "dtype": column.dtype.name, **stated}


def _describe_dimension(dim: Dimension) -> Any:
    if dim.is_fixed or dim == Dimension():
        return dim.size
    return {"min": dim.min, "max": dim.max, **({"uniform": True} if dim.is_uniform else {})}


def _column(entry: dict[str, Any]) -> ColumnSchema:
    _check_keys(entry, _COLUMN_KEYS)
    column = ColumnSchema(
        entry["name"],
        dtype=entry.get("dtype"),
        dims=list(map(_dimension, _listed(whole(entry.get("dims", []))))),
        tags=_listed(entry.get("tags", [])),
        properties=_decoded(entry.get("properties")),
    )
    parents = tuple(Parent(**parent) for parent in _listed(whole(entry.get("parents", []))))
    root_kind, depths = entry.get("root_kind", "struct"), [parent.depth for parent in parents]
    if (
        not column.name.endswith("".join(f".{parent.field}" for parent in parents))
        or [0, *depths] != sorted([0, *depths])
        or root_kind not in _KINDS
        or any(parent.kind not in (*_KINDS, "map") for parent in parents)
    ):
        raise SchemaError(f"The groups around {column.name!r} are not described rightly")
    return column.evolve(parents=parents, root_kind=root_kind, tfmd=_bytes(entry))


def _dimension(entry: Any) -> Any:
    if not isinstance(entry, dict):
        return entry
    _check_keys(entry, {"min", "max", "uniform"})
    return Dimension(entry.get("min", 0), entry.get("max"), entry.get("uniform", False))


def _check_keys(entry: dict[str, Any], known: Collection[str]) -> None:
    if unknown := sorted(entry.keys() - known):
        raise SchemaError(f"The schema has the unknown key {unknown[0]!r}", f"Use {sorted(known)}.")


def _listed(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise SchemaError(f"The schema has {value!r:.40} where a list belongs")
    return value


def _bytes(entry: dict[str, Any]) -> bytes:
    return base64.b64decode(entry.get("tfmd", ""), validate=True)


def encoded(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are {"$float": text}, and a key's own "$" is doubled."""
    if isinstance(value, dict):
        return {"$" * key.startswith("$") + key: encoded(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(encoded, value))
    is_odd = isinstance(value, float) and not math.isfinite(value)
    return {"$float": str(value)} if is_odd else value


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_decoded, value))
    if not isinstance(value, dict):
        return value
    if value.keys() == {"$float"}:
        return float(value["$float"])
    return {key[key.startswith("$$") :]: _decoded(item) for key, item in value.items()}
