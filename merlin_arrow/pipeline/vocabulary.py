"""Values and their ids, numbered as NVTabular's Categorify numbers them."""

from __future__ import annotations

from contextlib import closing
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from merlin_arrow.backends import NUMPY, HostArray
from merlin_arrow.backends.deferred import may_import
from merlin_arrow.backends.numpy import HOST
from merlin_arrow.errors import ConversionError, SchemaError
from merlin_arrow.io import vocabularies
from merlin_arrow.io.files import PathLike
from merlin_arrow.io.urls import local_path
from merlin_arrow.io.vocabularies import Entries, Ids
from merlin_arrow.pipeline.dataset import Dataset, whole_number
from merlin_arrow.pipeline.sinks import tables_of
from merlin_arrow.pipeline.tally import Tally, merged, ranked, tally_of, without_nan
from merlin_arrow.schema import ColumnSchema, DType, Tags
from merlin_arrow.schema.schema import Names
from merlin_arrow.schema.tags import TagSet
from merlin_arrow.table import Column, column
from merlin_arrow.table.innermost import Values
from merlin_arrow.table.layout import OWN, Layout

if TYPE_CHECKING:
    from merlin_arrow.backends.gathering import Strings
    from merlin_arrow.backends.hashing import HashTable

_NUMBERS = ("bool", "int", "uint", "float")
_TEXT = ("string", "binary")
_FEWEST_TO_MERGE = 1 << 20
# Arrow's search hashes all known values at each call, which costs as much as this many elements.
_SEARCH_COST = 8


class Vocabulary:
    """Distinct values in the order of their ids: 0 is padding, 1 null, 2 unknown, and 3 the first.

    >>> cities = Vocabulary(["Oslo", "Lima"])
    >>> cities.encode([["Lima", None], ["Pune"]]).to_pylist()
    [[4, 1], [2]]
    >>> cities.decode([3, 2]).to_pylist()
    ['Oslo', None]
    """

    def __init__(self, values: Any, *, name: str | None = None) -> None:
        given = column(values, name=name)
        if given.schema.is_list or given.schema.dtype.kind == "struct":
            raise SchemaError("A vocabulary is made of scalars", "To count lists, use fit().")
        self._adopt(Entries(given.schema.name, given, None, Ids()), None)

    def _hold(self, entries: Entries, path: Path | None) -> Vocabulary:
        """Values that are known to be distinct, and of a type that columns hold."""
        self.name, self.ids, self.path = entries.name, entries.ids, path
        self.values: pa.Array = entries.values
        self.counts: pa.Array | None = entries.counts
        """How often each value was seen, if that is known."""
        self._dtype = DType(self.values.type)
        self._table: HashTable | None = None
        return self

    @cached_property
    def _keys(self) -> pa.Array:
        return self._comparable(self.values, self.name)

    def _adopt(self, entries: Entries, path: Path | None) -> Vocabulary:
        self._hold(entries._replace(values=Values.of(column(entries.values)).to_arrow()), path)
        if self._keys.null_count or len(pc.unique(self._keys)) < len(self._keys):
            raise SchemaError(
                f"The vocabulary of {self.name!r} has a null or a repeated value",
                "Give distinct values, or use fit().",
            )
        return self

    @classmethod
    def _of(cls, entries: Entries, path: Path | None = None) -> Vocabulary:
        return cls.__new__(cls)._adopt(entries, path)

    @classmethod
    def read(cls, path: PathLike) -> Vocabulary:
        """From a `unique.*.parquet` of NVTabular's, or from `write`."""
        path = local_path(path)
        return cls._of(vocabularies.read(path), path)

    @classmethod
    def find(cls, schema: ColumnSchema, root: PathLike | None = None) -> Vocabulary:
        """The one that a column's `cat_path` means, near the column's files or in `root`.

        One whose size does not fit the column's domain is passed over, as being from another fit.
        """
        if not isinstance(schema, ColumnSchema):
            raise TypeError(f"Give one column's schema, as in schema[name], not {schema!r:.40}")
        properties, name = schema.properties, schema.name
        if not isinstance(cat_path := properties.get("cat_path"), str):
            raise SchemaError(f"{name!r} has no cat_path", "Use Vocabulary.read with a path.")
        home, base = (local_path(x) if x else None for x in (schema.home, root))
        most, start = (properties.get("domain") or {}).get("max"), properties.get("start_index")
        others = []
        for paths in vocabularies.candidates(cat_path, home, base):
            found = [cls._of(vocabularies.read(x, start or 0), x.absolute()) for x in paths]
            # Older versions of NVTabular wrote the number of ids as the domain's max.
            sizes = (0, 1) if start is not None else (1,)
            fitting = [x for x in found if most is None or x.cardinality - most in sizes]
            if any(other != fitting[0] for other in fitting):
                raise SchemaError(
                    f"{name!r} may have any of {[str(x.path) for x in fitting]}, which differ",
                    "Choose one with root=, or with Vocabulary.read.",
                )
            if fitting:
                return fitting[0]
            # The domain leaves out a shift, so searching on could find another fit of that size.
            first = Ids().oov + (properties.get("num_buckets") or 1)
            if any(x.ids.first > first and first + len(x) - 1 == most for x in found):
                raise vocabularies.single_table_error(name)
            others += found
        raise SchemaError(
            f"{name!r} has ids up to {most}, but {others[0].path} has {others[0].cardinality} ids",
            "It is from another fit. Give the right folder as root=.",
        )

    @classmethod
    def fit(
        cls, data: Any, columns: Names, *, min_count: int = 1, max_size: int | None = None
    ) -> Vocabulary:
        """The values of `columns` in a table-like or a streamed `Dataset`, the commonest first.

        Ties are ordered by value. `max_size` is the most ids, the three reserved ones included.
        """
        least = whole_number("min_count", min_count)
        first = Ids().first
        most = None if max_size is None else whole_number("max_size", max_size, first) - first
        tallies: list[Tally] = []
        unmerged = 0
        source = data.select(columns) if isinstance(data, Dataset) else data
        with closing(tables_of(source)) as tables:
            for table in tables:
                chosen = table.select(columns)
                for given in chosen.columns:
                    tallies.append(tally_of(Values.of(given)))
                    unmerged += len(tallies[-1].values) if len(tallies) > 1 else 0
                if unmerged > max(len(tallies[0].values), _FEWEST_TO_MERGE):
                    tallies, unmerged = [merged(tallies)], 0
        values, counts = ranked(merged(tallies), least, most)
        return cls.__new__(cls)._hold(Entries("_".join(chosen), values, counts, Ids()), None)

    def write(self, path: PathLike, overwrite: bool = False) -> Path:
        """Save in NVTabular's format, as `path` or as `unique.NAME.parquet` in that folder."""
        target = local_path(path)
        if target.suffix != ".parquet":
            target /= f"unique.{self.name.replace('/', '_')}.parquet"
        vocabularies.write(
            Entries(self.name, self.values, self.counts, self.ids), target, overwrite
        )
        return target

    @property
    def cardinality(self) -> int:
        """The number of ids, reserved ones included: the rows that an embedding table needs."""
        return self.ids.first + len(self)

    def __len__(self) -> int:
        return len(self.values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and (self.ids, self.values) == (
            other.ids,
            other.values,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Vocabulary._of, (Entries(self.name, self.values, self.counts, self.ids), self.path)

    def __repr__(self) -> str:
        return f"<Vocabulary {self.name!r} of {len(self):,} {self._dtype} values>"

    def encode(self, data: Any) -> Column:
        """The `int64` id of each value, in the same lists and framework. NaN counts as null."""
        given = column(data)
        values, old = Values.of(given), given.schema
        schema = _of_ids(old.name, old.tags, self.cardinality - 1, self.name, self.path)
        return _in_place_of(given, values, Layout(self.ids_of(values)), schema)

    def ids_of(self, values: Values) -> HostArray:
        """The flat ids of `encode`, in a new array."""
        ids, keys, present = self.ids, values.array, values.present
        table = self._hash_table(len(keys))
        own, found = self._dtype, values.dtype
        is_alike = found.kind == own.kind and (found.is_integer or found.name in _TEXT)
        if table is None or not is_alike:
            keys = self._comparable(values.to_arrow(), values.name)
            present = np.asarray(keys.is_valid()) if keys.null_count else None
        # Either way, what is not found gets the id before the first, which means unknown.
        if table is not None:
            result = table.positions(keys, ids.first)
        elif len(self):
            positions = np.asarray(pc.index_in(keys, self._keys).fill_null(-1))
            result = np.add(positions, ids.first, dtype=np.int64)
        else:
            result = np.full(len(keys), ids.first - 1)
        if present is not None:
            result[~present] = ids.null
        if values.padding is not None:
            result[values.padding] = 0
        if ids.first - ids.oov > 1 and (is_unknown := result == ids.first - 1).any():
            raise ConversionError(
                f"{values.name!r} holds {values.to_arrow()[int(is_unknown.argmax())]}, which "
                f"NVTabular would hash into one of {ids.first - ids.oov} buckets, differently on "
                "the CPU and the GPU",
                "Encode this column with its workflow.",
            )
        return result

    def decode(self, ids: Any) -> Column:
        """The value of each id, or null for a reserved one. An id that is not one raises."""
        given = column(ids)
        name, dtype = given.schema.name, given.schema.dtype
        if not dtype.is_integer and dtype.kind != "null":
            raise ConversionError(f"{name!r} is {dtype}, and ids are integers", "Cast it first.")
        values = Values.of(given)
        schema = _described(name, given.schema.tags, self._dtype.name)
        return _in_place_of(given, values, self._decoded(values), schema)

    def _decoded(self, given: Values) -> Layout:
        known, dtype, first, taken = self._by_id, self._dtype, self.ids.first, None
        numbers = np.zeros(len(given.array), np.int64) if given.flat.is_opaque else given.blanked()
        ids = numbers.astype(np.int64, copy=False)
        if dtype.name in ("int32", "int64") and may_import("gathering", len(ids)):
            from merlin_arrow.backends.gathering import take_numbers

            taken, are_all_known = take_numbers(known, ids, first)
            if are_all_known:
                return Layout(taken)
        if (wrong := given.outside(ids, self.cardinality)) is not None:
            raise ConversionError(
                f"{given.name!r} holds {numbers[wrong][0]}, but ids run from 0 to "
                f"{self.cardinality - 1}",
                "Use the vocabulary that encoded it.",
            )
        is_known = ids >= first
        present = None if np.count_nonzero(is_known) == len(ids) else is_known
        if not dtype.is_opaque:
            masks = {} if present is None else {(0, OWN): present}
            return Layout(HOST.take(known, ids) if taken is None else taken, (), masks)
        if dtype.name in _TEXT and may_import("gathering", len(ids)):
            return Layout(self._strings.take(ids, present))
        return Layout(known.take(ids))

    @cached_property
    def _by_id(self) -> Any:
        """The values as a layout holds them, after a null for each reserved id."""
        blanks = pa.nulls(self.ids.first, self.values.type)
        return column(pa.concat_arrays([blanks, self.values])).values

    @cached_property
    def _strings(self) -> Strings:
        from merlin_arrow.backends.gathering import Strings

        return Strings(self._by_id)

    def _comparable(self, values: pa.Array, name: str) -> pa.Array:
        """`values` in the one type that this vocabulary is searched in, with NaN as null."""
        own, found = self._dtype, DType(values.type)
        family = next((x for x in (_NUMBERS, _TEXT) if own.kind in x), (own.kind,))
        if own.kind == "null":
            return values
        if found.is_float and family is not _NUMBERS and not len(without_nan(values).drop_null()):
            values = pa.nulls(len(values))  # pandas makes floats of a column that has no value
        elif found.kind not in (*family, "null"):
            raise ConversionError(
                f"{name!r} is {found}, but the vocabulary of {self.name!r} holds {own}",
                "Cast the column first.",
            )
        if family is _TEXT:
            return values.cast(pa.large_binary())
        wide = DType(
            {"bool": "int64", "int": "int64", "uint": "uint64", "float": "float64"}.get(
                own.kind, own
            )
        )
        values = without_nan(values)
        if values.type != wide.arrow:
            values = column(values, name=name).conformed(ColumnSchema(name, dtype=wide)).to_arrow()
        return values

    def _hash_table(self, size: int) -> HashTable | None:
        """The table, once it is worth building. Until then, and for odd types, Arrow searches."""
        if (
            self._table is None
            and len(self)
            and (self._dtype.kind in _TEXT or self._keys.type.bit_width == 64)
            and may_import("hashing", _SEARCH_COST * (len(self) + size))
        ):
            from merlin_arrow.backends.hashing import HashTable

            self._table = HashTable(self._keys)
        return self._table if self._table is not None and self._table.is_usable else None


@lru_cache(maxsize=4096)
def _described(name: str, tags: TagSet, dtype: str) -> ColumnSchema:
    return ColumnSchema(name, dtype=dtype, tags=tags)


@lru_cache(maxsize=4096)
def _of_ids(name: str, tags: TagSet, most: int, domain: str, path: Path | None) -> ColumnSchema:
    properties = {"domain": {"min": 0, "max": most, "name": domain}}
    stored = {} if path is None else {"cat_path": str(path)}
    schema = ColumnSchema(name, dtype="int64", tags=tags, properties=properties | stored)
    return schema.with_tags(Tags.CATEGORICAL)


def _in_place_of(given: Column, values: Values, flat: Layout, schema: ColumnSchema) -> Column:
    made = Column(schema.evolve(shape=given.schema.shape), values.replaced(flat, same_nulls=False))
    if given.framework is NUMPY:
        return made
    return made.to(given.backend, None if given.cuda_index is None else given.device)
