"""Values and their ids, numbered as NVTabular's Categorify numbers them."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from merlin_arrow.backends import HostArray
from merlin_arrow.backends.numpy import worth_a_kernel
from merlin_arrow.errors import ConversionError, SchemaError
from merlin_arrow.io import vocabularies
from merlin_arrow.io.files import PathLike
from merlin_arrow.io.vocabularies import Entries, Ids
from merlin_arrow.pipeline.dataset import Dataset, whole_number
from merlin_arrow.pipeline.sinks import tables_of
from merlin_arrow.schema import ColumnSchema, DType, Tags
from merlin_arrow.schema.schema import Names
from merlin_arrow.table import Column, column
from merlin_arrow.table.elementwise import flat_values, padding, with_values

if TYPE_CHECKING:
    from merlin_arrow.backends.scatter import HashTable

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
        self._adopt(Entries(given.schema.name, flat_values(given), None, Ids()), None)

    def _adopt(self, entries: Entries, path: Path | None) -> Vocabulary:
        self.name, self.ids, self.path = entries.name, entries.ids, path
        self.values: pa.Array = flat_values(column(entries.values))
        self.counts: pa.Array | None = entries.counts
        """How often each value was seen, if that is known."""
        self._dtype = DType(self.values.type)
        self._table: HashTable | None = None
        self._keys = self._comparable(self.values, self.name)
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
        path = Path(path).expanduser().absolute()
        return cls._of(vocabularies.read(path), path)

    @classmethod
    def find(cls, schema: ColumnSchema, root: PathLike | None = None) -> Vocabulary:
        """The one that a column's `cat_path` means, near the column's files or in `root`.

        One whose size does not fit the column's domain is passed over, as being from another fit.
        """
        properties, name = schema.properties, schema.name
        if not isinstance(cat_path := properties.get("cat_path"), str):
            raise SchemaError(f"{name!r} has no cat_path", "Use Vocabulary.read with a path.")
        home, base = (Path(x).expanduser().absolute() if x else None for x in (schema.home, root))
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
        tallies: list[pa.Table] = []
        source = data.select(columns) if isinstance(data, Dataset) else data
        with closing(tables_of(source)) as tables:
            for table in tables:
                chosen = table.select(columns)
                tallies += map(_tally, chosen.columns)
                if sum(map(len, tallies[1:])) > max(len(tallies[0]), _FEWEST_TO_MERGE):
                    tallies = [_merged(tallies)]
        tally = _merged(tallies)
        tally = tally.filter(pc.greater_equal(tally["counts"], least))
        tally = tally.sort_by([("counts", "descending"), ("values", "ascending")])
        values, counts = (part[:most].combine_chunks() for part in tally.columns)
        return cls._of(Entries("_".join(chosen), values, counts, Ids()))

    def write(self, path: PathLike, overwrite: bool = False) -> Path:
        """Save in NVTabular's format, as `path` or as `unique.NAME.parquet` in that folder."""
        target = Path(path).expanduser().absolute()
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
        name, ids = given.schema.name, self.ids
        values = flat_values(given)
        keys = self._comparable(values, name)
        positions = self._positions(keys)
        is_unknown = positions < 0 if ids.first - ids.oov > 1 else None
        result = np.add(positions, ids.first, out=positions)  # the id before the first is unknown
        is_null = np.asarray(keys.is_null()) if keys.null_count else None
        for flags, reserved in ((is_null, ids.null), (padding(given), 0)):
            if flags is not None:
                result[flags] = reserved
                is_unknown = None if is_unknown is None else is_unknown & ~flags
        if is_unknown is not None and is_unknown.any():
            raise ConversionError(
                f"{name!r} holds {values[int(is_unknown.argmax())]}, which NVTabular would hash "
                f"into one of {ids.first - ids.oov} buckets, differently on the CPU and the GPU",
                "Encode this column with its workflow.",
            )
        properties = {"domain": {"min": 0, "max": self.cardinality - 1, "name": self.name}}
        stored = {} if self.path is None else {"cat_path": str(self.path)}
        schema = ColumnSchema(name, tags=given.schema.tags, properties=properties | stored)
        return with_values(given, result, schema.with_tags(Tags.CATEGORICAL))

    def decode(self, ids: Any) -> Column:
        """The value of each id, or null for a reserved one. An id that is not one raises."""
        given = column(ids)
        name, dtype = given.schema.name, given.schema.dtype
        if not dtype.is_integer and dtype.kind != "null":
            raise ConversionError(f"{name!r} is {dtype}, and ids are integers", "Cast it first.")
        numbers = flat_values(given.conformed(ColumnSchema(name, dtype="int64")))
        numbers = np.asarray(numbers.fill_null(0))
        if (is_padding := padding(given)) is not None:
            numbers = np.where(is_padding, 0, numbers)
        if (wrong := (numbers < 0) | (numbers >= self.cardinality)).any():
            raise ConversionError(
                f"{name!r} holds {numbers[wrong][0]}, but ids run from 0 to {self.cardinality - 1}",
                "Use the vocabulary that encoded it.",
            )
        positions = pa.array(numbers - self.ids.first, mask=numbers < self.ids.first)
        schema = ColumnSchema(name, tags=given.schema.tags)
        return with_values(given, self.values.take(positions), schema)

    def _comparable(self, values: pa.Array, name: str) -> pa.Array:
        """`values` in the one type that this vocabulary is searched in, with NaN as null."""
        own, found = self._dtype, DType(values.type)
        family = next((x for x in (_NUMBERS, _TEXT) if own.kind in x), (own.kind,))
        if own.kind == "null":
            return values
        if found.is_float and family is not _NUMBERS and not len(_without_nan(values).drop_null()):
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
        values = _without_nan(values)
        if values.type != wide.arrow:
            values = column(values, name=name).conformed(ColumnSchema(name, dtype=wide)).to_arrow()
        return values

    def _positions(self, keys: pa.Array) -> HostArray:
        if not len(self):
            return np.full(len(keys), -1)
        is_hashable = self._dtype.kind in _TEXT or keys.type.bit_width == 64
        if (
            self._table is None
            and is_hashable
            and worth_a_kernel(_SEARCH_COST * (len(self) + len(keys)))
        ):
            from merlin_arrow.backends.scatter import HashTable

            self._table = HashTable(self._keys)
        if self._table is not None:
            return self._table.positions(keys)
        return np.array(pc.index_in(keys, self._keys).fill_null(-1), np.int64)


def _without_nan(values: pa.Array) -> pa.Array:
    if not pa.types.is_floating(values.type):
        return values
    wide = pc.add(values.cast(pa.float64()), 0.0)  # which makes -0.0 the same as 0.0
    return pc.if_else(pc.is_nan(wide), None, wide)


def _tally(given: Column) -> pa.Table:
    values = _without_nan(flat_values(given))
    if (is_padding := padding(given)) is not None:
        values = values.filter(~is_padding)
    return pa.Table.from_struct_array(pc.value_counts(values.drop_null()))


def _merged(tallies: list[pa.Table]) -> pa.Table:
    tallies = [tally for tally in tallies if len(tally)] or tallies[:1]
    kinds = {tally["values"].type for tally in tallies}
    error = SchemaError(f"One vocabulary cannot hold {sorted(map(str, kinds))}", "Cast them first.")
    is_whole = any(map(pa.types.is_integer, kinds))
    # pandas makes floats of the integers in any chunk that has a null.
    widened = {pa.float64(): pa.int64()} if is_whole else {}
    if len({"int" if pa.types.is_integer(widened.get(x, x)) else x for x in kinds}) > 1:
        raise error
    try:
        alike = [
            x.set_column(0, "values", x[0].cast(widened.get(x[0].type, x[0].type))) for x in tallies
        ]
        joined = pa.concat_tables(alike, promote_options="permissive")
    except pa.ArrowInvalid as cause:
        raise error from cause
    if len(tallies) == 1:
        return joined
    summed = joined.group_by("values").aggregate([("counts", "sum")])
    return pa.table({"values": summed["values"], "counts": summed["counts_sum"]})
