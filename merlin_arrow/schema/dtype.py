"""The type of a column's innermost values, under one name for every framework."""

from __future__ import annotations

import re
import sys
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from merlin_arrow.errors import BackendUnavailableError, SchemaError

_SIMPLE: dict[str, tuple[str, pa.DataType]] = {
    "bool": ("bool", pa.bool_()),
    **{
        f"{kind}{bits}": (kind, pa.type_for_alias(f"{kind}{bits}"))
        for kind in ("int", "uint", "float")
        for bits in (8, 16, 32, 64)
        if (kind, bits) != ("float", 8)
    },
    # Arrow has no bfloat16, and float32 holds every one exactly.
    "bfloat16": ("float", pa.float32()),
    "date32": ("temporal", pa.date32()),
    "date64": ("temporal", pa.date64()),
    "string": ("string", pa.large_string()),
    "binary": ("binary", pa.large_binary()),
    "null": ("null", pa.null()),
    "struct": ("struct", None),
    "unknown": ("unknown", None),
}
_ALIASES = {
    "boolean": "bool",
    "halffloat": "float16",
    "double": "float64",
    "str": "string",
    "utf8": "string",
    "large_string": "string",
    "string_view": "string",
    "bytes": "binary",
    "large_binary": "binary",
    "binary_view": "binary",
    "date32[day]": "date32",
    "date64[ms]": "date64",
    "datetime64[D]": "date32",
}
_TEMPORAL = re.compile(
    r"(timestamp|datetime64|duration|timedelta64|time32|time64)\[(s|ms|us|ns)(?:, *(?:tz=)?(.+))?\]"
)
_DECIMAL = re.compile(r"(decimal(?:32|64|128|256))\((\d+), *(-?\d+)\)")
_FIXED_BINARY = re.compile(r"fixed_size_binary\[(\d+)\]")


@dataclass(frozen=True, init=False, repr=False)
class DType:
    """An element type, made from a name or from any framework's dtype.

    Raises `SchemaError` for a type that no column can hold.

    >>> DType(pa.float32()) == DType(np.float32) == DType("float32")
    True
    >>> DType("timestamp[us]").to("numpy")
    dtype('int64')
    """

    name: str
    kind: str = field(compare=False)
    """One of bool, int, uint, float, temporal, string, binary, decimal, null, struct, unknown."""
    arrow: pa.DataType = field(compare=False)
    is_opaque: bool = field(compare=False)
    """Whether the values stay in an Arrow array on the host, because they are not numbers."""

    def __new__(cls, spec: Any = None) -> DType:
        if isinstance(spec, DType):
            return spec
        name = _name_of(spec)
        return _KNOWN[name] if name in _KNOWN else _KNOWN.setdefault(name, _named(name))

    def __reduce__(self) -> tuple[Any, ...]:
        return DType, (self.name,)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"DType({self.name!r})"

    @property
    def is_integer(self) -> bool:
        """Whether it is a signed or unsigned integer. Booleans and times are not."""
        return self.kind in ("int", "uint")

    @property
    def is_float(self) -> bool:
        """Whether it is a float of any width, bfloat16 included."""
        return self.kind == "float"

    @cached_property
    def storage(self) -> np.dtype[Any]:
        """The numpy dtype of this column's tensors: integers for times, object for strings."""
        return _storage(self)

    def to(self, framework: str) -> Any:
        """The dtype that arrays of this type have in `framework`, or in "arrow"."""
        from merlin_arrow.backends import get_backend

        return self.arrow if framework == "arrow" else get_backend(framework).native_dtype(self)


def _storage(dtype: DType) -> np.dtype[Any]:
    if dtype.name == "bfloat16":
        try:
            import ml_dtypes
        except ImportError as error:
            raise BackendUnavailableError(
                "bfloat16 needs the ml_dtypes package", "Run `pip install ml-dtypes`."
            ) from error
        brain_float: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return brain_float
    if dtype.kind == "temporal":
        return np.dtype(f"int{dtype.arrow.bit_width}")
    if dtype.arrow is None:
        raise SchemaError(f"The dtype {dtype} has no array type")
    return np.dtype(object if dtype.is_opaque else dtype.name)


def _named(name: str) -> DType:
    name = _ALIASES.get(name, name)
    if name in _SIMPLE:
        kind, arrow = _SIMPLE[name]
    else:
        try:
            kind, arrow = _parametrised(name)
        except (ValueError, TypeError) as error:
            raise SchemaError(
                f"The dtype {name!r} is not supported",
                "Use a bool, integer, float, time, string, binary or decimal type, "
                "such as 'float32' or 'timestamp[us]'.",
            ) from error
        name = str(arrow)
    dtype = object.__new__(DType)
    is_opaque = kind in ("string", "binary", "decimal", "null")
    vars(dtype).update(name=name, kind=kind, arrow=arrow, is_opaque=is_opaque)
    return dtype


_KNOWN = {name: _named(name) for name in _SIMPLE}


def _parametrised(name: str) -> tuple[str, pa.DataType]:
    if match := _TEMPORAL.fullmatch(name):
        family = {"datetime64": "timestamp", "timedelta64": "duration"}.get(match[1], match[1])
        return "temporal", getattr(pa, family)(*filter(None, match.groups()[1:]))
    if match := _DECIMAL.fullmatch(name):
        return "decimal", getattr(pa, match[1])(int(match[2]), int(match[3]))
    if match := _FIXED_BINARY.fullmatch(name):
        return "binary", pa.binary(int(match[1]))
    raise ValueError(name)


def _name_of(spec: Any) -> str:
    if spec is None:
        return "unknown"
    if isinstance(spec, str):
        return {"int": "int64", "float": "float64"}.get(spec, spec)
    if isinstance(spec, np.dtype):
        return {"U": "string", "T": "string", "S": "binary"}.get(spec.kind) or spec.name
    if isinstance(spec, pa.DataType):
        if pa.types.is_dictionary(spec):
            return _name_of(spec.value_type)
        return "float32" if pa.types.is_float32(spec) else str(spec)
    library = (spec if isinstance(spec, type) else type(spec)).__module__.partition(".")[0]
    if library == "torch":
        return str(spec).removeprefix("torch.")
    if library == "polars":
        return _name_of(sys.modules["polars"].Series(dtype=spec).to_arrow().type)
    if library == "pandas":
        return _name_of(pa.array(sys.modules["pandas"].array([], dtype=spec)).type)
    if isinstance(spec, type):
        return _name_of(np.dtype(spec))
    return str(getattr(spec, "name", spec))
