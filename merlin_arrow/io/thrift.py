"""Thrift's compact protocol, as far as the parquet footers that pyarrow writes use it."""

from __future__ import annotations

from typing import Any

Struct = dict[int, list[Any]]
"""By field number, a type and a value. The value of a list is its items' type, and the items."""
_BYTE, _I16, _I64, _BINARY, _LIST, STRUCT = 3, 4, 6, 8, 9, 12
_SIZES = {1: 0, 2: 0, _BYTE: 1, 7: 8}  # true, false, a byte and a double, which stay bytes


def loads(data: bytes) -> Struct:
    at = 0

    def varint() -> int:
        nonlocal at
        number = shift = 0
        while (byte := data[at]) > 127:
            number, shift, at = number | (byte & 127) << shift, shift + 7, at + 1
        at += 1
        return number | byte << shift

    def read(kind: int) -> Any:
        nonlocal at
        if _I16 <= kind <= _I64:
            zigzag = varint()
            return zigzag >> 1 ^ -(zigzag & 1)
        if kind == STRUCT:
            fields, number = {}, 0
            while head := data[at]:
                at += 1
                number = number + (head >> 4) if head >> 4 else read(_I16)
                fields[number] = [head & 15, read(head & 15)]
            at += 1
            return fields
        if kind == _LIST:
            (count, kind), at = divmod(data[at], 16), at + 1
            return kind, [read(kind) for _ in range(count if count < 15 else varint())]
        size = varint() if kind == _BINARY else _SIZES[kind]
        at += size
        return data[at - size : at]

    struct: Struct = read(STRUCT)
    return struct


def dumps(struct: Struct) -> bytearray:
    """A struct inside `struct` may be given as the result of an earlier call."""
    out = bytearray()

    def varint(number: int) -> None:
        while number > 127:
            out.append(number & 127 | 128)
            number >>= 7
        out.append(number)

    def write(kind: int, value: Any) -> None:
        if _I16 <= kind <= _I64:
            varint(value << 1 ^ value >> 63)
        elif isinstance(value, dict):
            last = 0
            for number, (kind, field) in value.items():
                step, last = number - last if 0 < number - last < 16 else 0, number
                out.append(step << 4 | kind)
                if not step:
                    write(_I16, number)
                write(kind, field)
            out.append(0)
        elif kind == _LIST:
            kind, items = value
            out.append(min(len(items), 15) << 4 | kind)
            if len(items) >= 15:
                varint(len(items))
            for item in items:
                write(kind, item)
        else:
            if kind == _BINARY:
                varint(len(value))
            out.extend(value)

    write(STRUCT, struct)
    return out
