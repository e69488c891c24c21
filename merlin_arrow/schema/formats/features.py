"""A column as a TensorFlow Metadata feature, as Merlin reads and writes one.

Merlin's "extra metadata" is a dict beside the feature, since its two formats hold that differently.
"""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from tensorflow_metadata.proto.v0 import schema_pb2

from merlin_arrow.errors import SchemaError
from merlin_arrow.schema.column import ColumnSchema
from merlin_arrow.schema.formats import merlin, native
from merlin_arrow.schema.formats.parsing import whole
from merlin_arrow.schema.properties import freeze
from merlin_arrow.schema.tags import Tags

Feature = Any
Extra = dict[str, Any]

_EXACT = "merlin_arrow"
_RESERVED = ("_dims", "is_list", "is_ragged", "dtype_item_size", "value_count", "@type", _EXACT)
_INT, _FLOAT, _BYTES = schema_pb2.INT, schema_pb2.FLOAT, schema_pb2.BYTES
_TYPES = {
    "bool": _INT,
    "int": _INT,
    "uint": _INT,
    "float": _FLOAT,
    "string": _BYTES,
    "binary": _BYTES,
}
_FAMILIES = {_INT: ("int", (8, 16, 32, 64)), _FLOAT: ("float", (16, 32, 64))}
_FLOAT_MAX = 3.4028234e38
_LIMITS: dict[int, tuple[float, float]] = {
    _INT: (-(2**63), 2**63 - 1),
    _FLOAT: (-_FLOAT_MAX, _FLOAT_MAX),
}
_DOMAINS = {_INT: "int_domain", _FLOAT: "float_domain"}


def read(feature: Feature, extra: Extra, bounds: Mapping[str, float] | None = None) -> ColumnSchema:
    """Takes what it understands out of `feature`. `bounds` are a float domain's, unrounded."""
    if not feature.HasField("name"):
        raise SchemaError("A feature has no name", "Give it its column's.")
    stored = extra.get(_EXACT)
    column = _read_plainly(feature, extra, bounds or {})
    if stored is not None:
        [exact], _ = native.from_document(json.loads(stored))
        column = _restored(column, exact, _as_read(exact, bounds is not None))
    feature.ClearField("name")
    for part in ("annotation", *_DOMAINS.values()):
        if feature.HasField(part) and not getattr(feature, part).ByteSize():
            feature.ClearField(part)
    return column.evolve(tfmd=feature.SerializeToString()) if feature.ByteSize() else column


def write(column: ColumnSchema, keeps_doubles: bool) -> tuple[Feature, Extra, dict[str, float]]:
    """The feature, with our own description in the extra metadata if it would lose anything."""
    feature, extra, bounds = _write_plainly(column)
    bare = column.evolve(tfmd=b"")
    if _text(native.describe(_as_read(bare, keeps_doubles))) != _text(native.describe(bare)):
        extra[_EXACT] = json.dumps(native.to_document([bare]))
    return feature, extra, bounds


def _as_read(column: ColumnSchema, keeps_doubles: bool) -> ColumnSchema:
    feature, extra, bounds = _write_plainly(column)
    return _read_plainly(feature, extra, bounds if keeps_doubles else {})


def _restored(found: ColumnSchema, exact: ColumnSchema, written: ColumnSchema) -> ColumnSchema:
    """`found`, with each part that is still as it was `written` made exact.

    Merlin carries our description along as a property, while its operators change the column.
    """
    column = found
    if found.dtype == written.dtype:
        column = column.with_dtype(exact.dtype)
    for part in ("shape", "tags"):
        if getattr(found, part) == getattr(written, part):
            column = column.evolve(**{part: getattr(exact, part)})
    if found.name == exact.name:
        column = column.evolve(parents=exact.parents, root_kind=exact.root_kind)
    properties = {}
    for key in {**exact.properties, **found.properties}:
        now, then = (c.properties.get(key, ...) for c in (found, written))
        is_unchanged = _rounded(now, key) == _rounded(then, key)
        if (value := exact.properties.get(key, ...) if is_unchanged else now) is not ...:
            properties[key] = value
    return column.evolve(properties=freeze(properties))


def _rounded(value: Any, key: str) -> Any:
    """Merlin, passing a schema from JSON to text, rounds a float domain."""
    if key != "domain" or not isinstance(value, dict):
        return value
    return {end: _float32(x) if isinstance(x, float) else x for end, x in value.items()}


def _text(value: Any) -> str:
    return json.dumps(value, sort_keys=True)  # in which 1, 1.0 and true differ


def _read_plainly(feature: Feature, extra: Extra, bounds: Mapping[str, float]) -> ColumnSchema:
    annotation = feature.annotation
    extra = _from_comments(annotation) | extra if annotation.comment else extra
    properties = {key: whole(x) for key, x in extra.items() if key not in _RESERVED}
    tags = merlin.tag_names(annotation.tag)
    if tags:
        annotation.ClearField("tag")
    if (part := _DOMAINS.get(feature.type)) and feature.HasField(part):
        domain = getattr(feature, part)
        if feature.type == _INT and domain.is_categorical and Tags.CONTINUOUS not in tags:
            tags += [Tags.CATEGORICAL] * (Tags.EMBEDDING not in tags)
            domain.ClearField("is_categorical")
        properties["domain"] = _read_domain(domain, bounds)
    dtype, doubt = _read_dtype(feature, extra.get("dtype_item_size"))
    dims = _read_dims(feature, extra)
    column = ColumnSchema(feature.name, dtype=dtype, dims=dims, tags=tags, properties=properties)
    return column.evolve(doubt=doubt)


def _from_comments(annotation: Any) -> Extra:
    found: Extra = {}
    for comment in list(annotation.comment):
        with contextlib.suppress(ValueError):  # then it is only a comment
            if isinstance(parsed := json.loads(comment), dict):
                found |= parsed
                annotation.comment.remove(comment)
    return found


def _float32(value: float) -> float:
    """The shortest decimal that has the same float32."""
    return float(str(np.float32(max(-_FLOAT_MAX, min(value, _FLOAT_MAX)))))


def _read_domain(domain: Any, bounds: Mapping[str, float]) -> dict[str, Any]:
    ends = {end: getattr(domain, end) for end in ("min", "max") if domain.HasField(end)}
    if isinstance(domain.min, float):
        ends = {
            end: float(bounds[end]) if end in bounds else _float32(x) for end, x in ends.items()
        }
    # Merlin leaves zeros out. So a missing min is 0 if it can be; a missing max may be no bound.
    if "min" not in ends and ends.get("max", 0) >= 0:
        ends = {"min": domain.min, **ends}
    named = {"name": domain.name} if domain.name else {}
    for part in ("min", "max", "name"):
        domain.ClearField(part)
    return ends | named


def _read_dtype(feature: Feature, bits: float | None) -> tuple[str, str | None]:
    if feature.type not in (_INT, _FLOAT, _BYTES):
        return "unknown", None
    family, widths = _FAMILIES.get(feature.type, ("string", ()))
    feature.ClearField("type")
    if bits in widths:
        return f"{family}{int(bits or 0)}", "sign"
    return f"{family}64" if widths else family, "width"


def _read_dims(feature: Feature, extra: Extra) -> list[Any]:
    counts = feature.HasField("value_count") and (feature.value_count.min, feature.value_count.max)
    if counts:
        feature.ClearField("value_count")
    if dims := extra.get("_dims"):
        return [None, *whole(dims)[1:]]
    if counts:
        return [None, (counts[0], counts[1] or None)]
    return [None, None] if extra.get("is_list") else []


def _write_plainly(column: ColumnSchema) -> tuple[Feature, Extra, dict[str, float]]:
    feature, shape, bounds = schema_pb2.Feature.FromString(column.tfmd), column.shape, {}
    feature.name = column.name
    feature.annotation.tag.extend(sorted(map(str, column.tags)))
    extra = {key: _doubles(x) for key, x in column.properties.items() if key not in _RESERVED}
    extra["_dims"] = [
        float(dim.min) if dim.is_fixed else _doubles([dim.min, dim.max]) for dim in shape.dims
    ]
    extra |= {"is_list": shape.is_list, "is_ragged": shape.is_ragged}
    if shape.is_list:
        feature.value_count.SetInParent()
        for end, size in (("min", shape.dims[1].min), ("max", shape.dims[1].max)):
            if size:
                setattr(feature.value_count, end, size)
    if column.dtype.kind in _TYPES:
        feature.type = _TYPES[column.dtype.kind]
    if feature.type in _DOMAINS:
        if column.doubt != "width":
            extra["dtype_item_size"] = float(max(column.dtype.arrow.bit_width, 8))
        if extra.pop("domain", None) is not None:
            bounds = _write_domain(feature, column)
    return feature, extra, bounds


def _write_domain(feature: Feature, column: ColumnSchema) -> dict[str, float]:
    given, domain = column.properties["domain"], getattr(feature, _DOMAINS[feature.type])
    number, (least, most) = int if feature.type == _INT else float, _LIMITS[feature.type]
    ends = {}
    for end, unbounded in (("min", least), ("max", most)):
        # Merlin reads a bound that is left out as 0.
        value = given.get(end)
        ends[end] = number(
            unbounded if value is None or value != value else max(least, min(value, most))
        )
        setattr(domain, end, ends[end])
    if isinstance(given.get("name"), str):
        domain.name = given["name"]
    if feature.type == _INT and Tags.CATEGORICAL in column.tags:
        domain.is_categorical = True
    return ends if feature.type == _FLOAT else {}


def _doubles(value: Any) -> Any:
    """`value` as a protobuf Struct that Merlin can pass through JSON would hold it."""
    if isinstance(value, dict):
        return {key: _doubles(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_doubles, value))
    if isinstance(value, bool) or not isinstance(value, int | float):
        return value
    return float(value) if abs(value) < 1e308 and math.isfinite(value) else None
