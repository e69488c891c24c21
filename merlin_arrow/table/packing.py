"""The final form of a tensor dict: native ragged tensors, and groups as they were given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Literal

from merlin_arrow.backends import Array, Backend
from merlin_arrow.errors import ConversionError
from merlin_arrow.schema import Schema
from merlin_arrow.table.tensors import Output

Ragged = Literal["offsets", "native"]
Join = Callable[[Output, Array, list[Array]], Any]
_SEQUENCES = {"list": list, "tuple": tuple}


class Packing:
    """Rearranges flat dicts that have the keys of `outputs`. Decided once, from the schema."""

    def __init__(
        self,
        schema: Schema,
        outputs: Sequence[Output],
        target: Callable[[str], Backend],
        ragged: Ragged,
        nested: bool,
    ) -> None:
        if ragged not in ("offsets", "native"):
            raise ValueError(f"ragged must be 'offsets' or 'native', not {ragged!r}")
        self._outputs, self._target, self._schema = outputs, target, schema
        self._native, self._nested = ragged == "native", nested
        self.is_flat = not (self._native or nested)
        for output in outputs if self._native else ():
            rank = len(output.offsets_keys)
            if rank and (reason := target(output.source).why_not_ragged(output.schema.dtype, rank)):
                raise ConversionError(
                    f"{output.source!r} cannot be a native ragged tensor: {reason}",
                    'Leave out ragged="native", or pad the column.',
                )

    @cached_property
    def keys(self) -> list[str]:
        """Those of the flat dicts."""
        return [key for x in self._outputs for key in (x.values_key, *x.offsets_keys)]

    @cached_property
    def roots(self) -> list[str]:
        """The outermost keys of the result, if that is a dict."""
        result = self(dict.fromkeys(self.keys), lambda *_: None)
        return list(result) if isinstance(result, dict) else []

    def __call__(self, arrays: dict[str, Array], join: Join | None = None) -> Any:
        if self.is_flat:
            return arrays
        root = _Group()
        for output in self._outputs:
            keys = [output.values_key, *output.offsets_keys]
            if self._native and output.offsets_keys:
                offsets = [arrays[key] for key in output.offsets_keys]
                made = {output.source: (join or self._join)(output, arrays[keys[0]], offsets)}
            else:
                made = {key: arrays[key] for key in keys}
            group, skip = self._group_of(output, root)
            group.update({key[skip:]: array for key, array in made.items()})
        return root.finished()

    def _join(self, output: Output, values: Array, offsets: list[Array]) -> Array:
        return self._target(output.source).join_ragged(values, offsets)

    def _group_of(self, output: Output, root: _Group) -> tuple[_Group, int]:
        """Where the arrays of `output` belong, and how much of their keys that accounts for."""
        if not self._nested or output.is_stack:
            return root, 0
        column, group = self._schema[output.source], root
        root.kind = column.root_kind
        names = [column.root, *(parent.field for parent in column.parents)]
        for name, parent in zip(names, column.parents, strict=False):
            group = group.setdefault(name, _Group())
            group.kind = parent.kind
        return group, len(column.name) - len(names[-1])


class _Group(dict[str, Any]):
    kind = "struct"

    def finished(self) -> Any:
        members = {key: x.finished() if isinstance(x, _Group) else x for key, x in self.items()}
        if self.kind not in _SEQUENCES:
            return members
        places: dict[str, dict[str, Any]] = {}
        for key, member in members.items():
            place, mark, part = key.partition("__")
            places.setdefault(place, {})[mark + part] = member
        # With a member missing, positions would shift; and a mask has no position at all.
        if places.keys() != set(map(str, range(len(places)))) or any(
            "__mask" in parts for parts in places.values()
        ):
            return members
        ordered = (places[str(i)] for i in range(len(places)))
        return _SEQUENCES[self.kind](parts.get("", parts) for parts in ordered)
