"""schema.pbtxt: TensorFlow Metadata as protobuf text, with Merlin's additions in a Struct."""

from __future__ import annotations

import io
from collections.abc import Iterable
from typing import Any

from google.protobuf import descriptor_pool, json_format, message, struct_pb2, text_format
from tensorflow_metadata.proto.v0 import schema_pb2

from merlin_arrow.schema.column import ColumnSchema
from merlin_arrow.schema.formats import features
from merlin_arrow.schema.formats.parsing import parsing

_HEADER = "# proto-message: tensorflow.metadata.v0.Schema\n"


def from_text(text: str) -> tuple[list[ColumnSchema], bytes]:
    with parsing("protobuf text", text_format.ParseError, message.DecodeError):
        # The parser would spend a quarter of its time on indentation.
        lines = map(str.strip, io.StringIO(text, newline=None))
        schema = text_format.ParseLines(lines, schema_pb2.Schema())
        columns = [features.read(feature, _unpacked(feature)) for feature in schema.feature]
    schema.ClearField("feature")
    return columns, schema.SerializeToString()


def _unpacked(feature: features.Feature) -> features.Extra:
    extra: features.Extra = {}
    entries = feature.annotation.extra_metadata
    for entry in list(entries):
        if entry.Unpack(struct := struct_pb2.Struct()):
            extra |= _fields(struct)
            entries.remove(entry)
    return extra


def _fields(struct: Any) -> dict[str, Any]:
    return {key: _value(value) for key, value in sorted(struct.fields.items())}


def _value(value: Any) -> Any:
    # json_format would refuse NaN, which Merlin does write.
    kind = value.WhichOneof("kind")
    if kind == "struct_value":
        return _fields(value.struct_value)
    if kind == "list_value":
        return list(map(_value, value.list_value.values))
    return None if kind in (None, "null_value") else getattr(value, kind)


def to_text(columns: Iterable[ColumnSchema], tfmd: bytes) -> str:
    schema = schema_pb2.Schema.FromString(tfmd)
    for column in columns:
        feature, extra, _ = features.write(column, keeps_doubles=False)
        struct = json_format.ParseDict(extra, struct_pb2.Struct())
        feature.annotation.extra_metadata.add().Pack(struct, deterministic=True)
        schema.feature.append(feature)
    # With no types to look up, the Struct stays packed, as Merlin writes it.
    no_types = descriptor_pool.DescriptorPool()
    text: str = text_format.MessageToString(schema, as_utf8=False, descriptor_pool=no_types)
    return _HEADER + text
