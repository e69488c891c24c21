"""NVTabular's `unique.*.parquet` files: reading their ids, writing them, and finding them."""

from __future__ import annotations

import errno
import json
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from merlin_arrow.errors import DataError
from merlin_arrow.io import atomic, overwriting
from merlin_arrow.io.decoder import miscounted
from merlin_arrow.io.files import find_files
from merlin_arrow.io.footer import Footers, reading
from merlin_arrow.schema.formats.native import check_version
from merlin_arrow.schema.formats.parsing import parsing

_KEY = b"merlin_arrow.vocabulary"
_VERSION = 1
_INDEX = "__index_level_0__"
_LEVELS_ABOVE = 2
_FOLDERS = ("categories", "*/categories", "artifacts/*/categories", "*/artifacts/*/categories")


class Ids(NamedTuple):
    """Unknown values get the ids from `oov` up to `first`, or share `null` if that is `oov`."""

    null: int = 1
    oov: int = 2
    first: int = 3


class Entries(NamedTuple):
    name: str
    values: pa.Array
    counts: pa.Array | None
    ids: Ids


def read(path: Path, start_index: int = 0) -> Entries:
    """A file, or the folder of parts that a large vocabulary is."""
    parts = list(map(_rows, find_files(path).files))
    with reading(path), parsing("vocabulary"):
        if len({frozenset(part.column_names) - {_INDEX} for part in parts}) > 1:
            raise DataError(
                "The folder's files are not the parts of one vocabulary",
                "Give the path of one unique.*.parquet.",
            )
        table = pa.concat_tables(parts, promote_options="permissive")
        name, ids = _values_name(table.column_names), [_stored_ids(part) for part in parts]
        values = table[name].combine_chunks()
        counts = (
            table[f"{name}_size"].combine_chunks() if f"{name}_size" in table.schema.names else None
        )
        if ours := (parts[0].schema.metadata or {}).get(_KEY):
            stored = json.loads(ours)
            check_version(stored["version"], _VERSION, "vocabulary")
            return Entries(name, values, counts, Ids(**stored["ids"]))
        first = _first_id(ids)
        if not first and len(values) and values.is_null(nan_is_null=True)[0].as_py():
            # Until 23.04 the first row was null, and its id stood for unknown values too.
            reserved = Ids(start_index, start_index, start_index + 1)
            return Entries(name, values[1:], counts and counts[1:], reserved)
        noted = _first_in_summary(path)
        if first and noted and first > noted:
            raise single_table_error(name)
        return Entries(name, values, counts, Ids(first=first or noted or Ids().first))


def _rows(file: Path) -> pa.Table:
    footers = Footers()
    [described] = footers.describe([file])
    with reading(file):
        table = footers.open(described).read_all()
        table.validate(full=True)
        if len(table) != sum(described.group_rows):
            raise miscounted(sum(described.group_rows), len(table))
    return table


def single_table_error(name: str) -> DataError:
    return DataError(
        f"The ids of {name!r} were shifted by Categorify(single_table=True), which gives nulls and "
        "unknown values the ids of the two commonest values",
        "Encode this column with its workflow, or fit that without single_table.",
    )


def _values_name(names: list[str]) -> str:
    names = [name for name in names if name != _INDEX]
    if "labels_size" not in names:  # else it is the column that was counted, not one of ids
        names = [name for name in names if name != "labels"] or names
    keys = [name for name in names if not name.endswith("_size")] or names[:1]
    if len(keys) != 1:
        raise DataError(
            f"A vocabulary has one column of values, and this has {keys}",
            "Vocabularies of combined columns are not supported.",
        )
    return keys[0]


def _stored_ids(table: pa.Table) -> np.ndarray | None:
    """pandas' index, which is where NVTabular keeps the ids."""
    [index] = (table.schema.pandas_metadata or {}).get("index_columns") or [None]
    if isinstance(index, dict):
        ids = np.arange(index["start"], index["stop"], index["step"])
        if len(ids) != len(table):
            raise DataError(
                f"The vocabulary has {len(table):,} rows, but ids for {len(ids):,}",
                "Rows were added or removed, so restore the file.",
            )
        return ids
    return None if index is None else np.asarray(table[index])


def _first_id(parts: list[np.ndarray | None]) -> int | None:
    known = [ids for ids in parts if ids is not None]
    if len(known) < len(parts) or not len(ids := np.concatenate(known)):
        return None
    if ids[0] in (1, 2) or (np.diff(ids) != 1).any():
        raise DataError("The vocabulary's ids are not consecutive from 3 on", "Restore the file.")
    return int(ids[0])


def _first_in_summary(path: Path) -> int | None:
    """NVTabular also notes the first id in `meta.*.parquet`, as it was before any shift."""
    summary = path.with_name(path.name.replace("unique.", "meta.", 1))
    if summary == path or not summary.is_file():
        return None
    rows = _rows(summary).to_pydict()
    return int(rows["offset"][rows["kind"].index("unique")])


def write(entries: Entries, path: Path, overwrite: bool) -> None:
    name, values, counts, ids = entries
    index = {
        "kind": "range",
        "name": None,
        "start": ids.first,
        "stop": ids.first + len(values),
        "step": 1,
    }
    metadata = {
        _KEY: json.dumps({"version": _VERSION, "ids": ids._asdict()}),
        b"pandas": json.dumps({"index_columns": [index], "column_indexes": [], "columns": []}),
    }
    columns = {name: values} | ({} if counts is None else {f"{name}_size": counts})
    with (
        atomic.new_file(path, partial(overwriting.check_file, path, overwrite)) as temporary,
        pa.OSFile(os.fsencode(temporary), "wb") as file,
    ):
        pq.write_table(pa.table(columns, metadata=metadata), file, write_page_checksum=True)


def candidates(cat_path: str, home: Path | None, root: Path | None) -> Iterator[list[Path]]:
    """The files that `cat_path` may mean, the likeliest first; those in one list are as likely.

    It is relative to the folder that the fit ran in, which is not recorded.
    """
    steps = [step for step in PureWindowsPath(cat_path).parts if step not in ("\\", "..")]
    tails = [Path(*steps[i:]) for i in range(len(steps))]
    bases = [root] if root else [home, *home.parents[:_LEVELS_ABOVE]] if home else []
    seen: set[Path] = set()
    # Either may be right: the data may have been copied with its vocabulary, or beside another.
    named = [Path(cat_path)] if root is None and Path(cat_path).is_absolute() else []
    for base in bases:
        exact = [base / tail for tail in tails]
        saved = [x / steps[-1] for pattern in _FOLDERS for x in sorted(base.glob(pattern))]
        for group in (exact, saved):
            found = [path for path in dict.fromkeys(group) if path.exists() and path not in seen]
            seen.update(found)
            yield found and found + [x for x in named if x.exists() and x not in found]
    if root is None and Path(cat_path).exists():
        yield [Path(cat_path)]
    elif not seen:
        places = " or ".join(map(str, bases)) or "the working folder"
        raise FileNotFoundError(
            errno.ENOENT, f"No vocabulary was found near {places}. Pass root=", cat_path
        )
