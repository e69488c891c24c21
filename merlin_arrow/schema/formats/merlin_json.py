"""Merlin's schema.json: TensorFlow Metadata as JSON, but for a bare object as extra metadata."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from google.protobuf import json_format
from tensorflow_metadata.proto.v0 import schema_pb2

from merlin_arrow.schema.column import ColumnSchema
from merlin_arrow.schema.formats import features
from merlin_arrow.schema.formats.parsing import parsing

_FLAGS = ("is_list", "is_ragged")
_STRUCT = "google.protobuf.Struct"


def from_document(document: dict[str, Any]) -> tuple[list[ColumnSchema], bytes]:
    # protobuf raises SystemError for half of a surrogate pair.
    with parsing("Merlin schema", json_format.ParseError, SystemError):
        beside = list(map(_taken_out, document["feature"]))
        schema = json_format.ParseDict(document, schema_pb2.Schema())
        pairs = zip(schema.feature, beside, strict=True)
        columns = [features.read(feature, *parts) for feature, parts in pairs]
    schema.ClearField("feature")
    return columns, schema.SerializeToString()


def _taken_out(feature: dict[str, Any]) -> tuple[features.Extra, dict[str, float]]:
    """Remove what protobuf's parser would refuse, and note what it would round."""
    floats = feature.get("floatDomain") or feature.get("float_domain") or {}
    integers = feature.get("intDomain") or feature.get("int_domain") or {}
    # Hand-edited files have Merlin's flags in all these places.
    extra = {x: part.pop(x) for part in (feature, floats, integers) for x in _FLAGS if x in part}
    annotation = feature.get("annotation") or {}
    for key in annotation.keys() & {"extraMetadata", "extra_metadata"}:
        entries, annotation[key] = annotation[key] or [], []
        for entry in entries:
            if "@type" not in entry:
                extra |= entry
            elif entry["@type"].endswith(_STRUCT):
                extra |= entry["value"]
            else:
                annotation[key].append(entry)
    return extra, {end: floats[end] for end in ("min", "max") if floats.get(end) is not None}


def to_document(columns: Iterable[ColumnSchema], tfmd: bytes) -> dict[str, Any]:
    entries = []
    for column in columns:
        feature, extra, bounds = features.write(column, keeps_doubles=True)
        with parsing(f"extra metadata of {column.name!r}, which only pbtxt can hold,"):
            entry = json_format.MessageToDict(feature)
        entry.setdefault("annotation", {}).setdefault("extraMetadata", []).append(extra)
        if bounds:
            entry["floatDomain"] |= bounds
        entries.append(entry)
    return {"feature": entries, **json_format.MessageToDict(schema_pb2.Schema.FromString(tfmd))}
