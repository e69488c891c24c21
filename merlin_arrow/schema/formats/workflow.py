"""The graph.json of a saved NVTabular workflow. Only its output schema is looked at."""

from __future__ import annotations

from typing import Any

from merlin_arrow.errors import SchemaError
from merlin_arrow.schema.column import ColumnSchema
from merlin_arrow.schema.formats import merlin
from merlin_arrow.schema.formats.parsing import whole


def from_document(graph: dict[str, Any]) -> list[ColumnSchema]:
    if graph["format_version"] != 1:
        raise SchemaError(
            f"The workflow has format version {graph['format_version']!r}, and only 1 is known",
            "Read the schema from the folder of the data that it transformed.",
        )
    outputs = [node for node in graph["nodes"] if node["id"] == graph["output_node_id"]]
    if not outputs or outputs[0].get("output_schema") is None:
        raise SchemaError("The workflow has no output schema", "Fit it before saving it.")
    return list(map(_column, outputs[0]["output_schema"]))


def _column(entry: dict[str, Any]) -> ColumnSchema:
    dtype = entry.get("dtype") or {}
    dims: list[Any] = [(dim["min"], dim["max"]) for dim in whole(dtype.get("shape") or [])]
    properties = whole(entry.get("properties") or {})
    if not dims and entry.get("is_list") and "value_count" not in properties:
        dims = [None, None]
    name = dtype.get("name", "unknown")
    return merlin.from_parts(entry["name"], name, dims, entry.get("tags") or (), properties)
