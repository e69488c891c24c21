"""Schema files: which format one is in, where a folder keeps its own, and writing them."""

from __future__ import annotations

import errno
import json
from pathlib import Path
from typing import Any, NamedTuple

from merlin_arrow.errors import Error, SchemaError
from merlin_arrow.io.atomic import new_file
from merlin_arrow.io.files import PathLike, regular
from merlin_arrow.io.formats import format_of
from merlin_arrow.io.remote_path import Location, read_start, size_of
from merlin_arrow.io.urls import Locator, local_path
from merlin_arrow.schema import ColumnSchema, Schema
from merlin_arrow.schema.formats import native, workflow
from merlin_arrow.schema.formats.parsing import parsing

SIDECARS = {"native": "schema.json", "merlin-json": ".merlin/schema.json", "pbtxt": "schema.pbtxt"}
"""A folder's schema files by format, the most trusted first."""
MOST_BYTES = 256 << 20

_PICKLE_REMEDY = (
    "Loading one can run any code, so read the schema from the folder of the data "
    "that the workflow transformed."
)


class Stored(NamedTuple):
    schema: Schema
    path: Location
    is_merlins: bool
    is_workflow: bool = False


class _NotASchema(SchemaError):
    pass


def read_file(path: Location, home: Location) -> Stored:
    """A schema in any text format. `home` is where the paths in it are looked for."""
    try:
        if (size := size_of(path)) > MOST_BYTES:
            raise SchemaError(f"A schema file cannot be larger than {MOST_BYTES >> 20} MiB")
        if path.suffix in (".pkl", ".pickle"):
            raise SchemaError("The file is a pickle", _PICKLE_REMEDY)
        columns, tfmd, format = _parse(read_start(path, size))
        columns = list(dict.fromkeys(columns))  # a column that is repeated exactly does no harm
        placed = [c.evolve(home=str(home)) if "cat_path" in c.properties else c for c in columns]
        return Stored(Schema(placed, tfmd=tfmd), path, format != "native", format == "workflow")
    except Error as error:
        error.place = f"{path}, {error.place}" if error.place else str(path)
        raise


def _parse(data: bytes) -> tuple[list[ColumnSchema], bytes, str]:
    with parsing("file, which should be UTF-8 text,"):
        text = data.decode(json.detect_encoding(data))
    if not text.strip():
        raise SchemaError("The schema file is empty", "Restore it, or delete it.")
    if not text.lstrip().startswith(("{", "[")):
        from merlin_arrow.schema.formats import pbtxt

        return *pbtxt.from_text(text), "pbtxt"
    with parsing("JSON"):
        document = json.loads(text)
        keys = document.keys() if isinstance(document, dict) else ()
        if "format" in keys and document["format"] == native.FORMAT:
            return *native.from_document(document), "native"
        if "output_node_id" in keys:
            return workflow.from_document(document), b"", "workflow"
    if "feature" not in keys:
        raise _NotASchema(
            "The JSON is not a schema of ours, of Merlin or of a workflow",
            'It should have "format", "feature" or "output_node_id".',
        )
    from merlin_arrow.schema.formats import merlin_json

    return *merlin_json.from_document(document), "merlin-json"


def sidecar(folder: Location) -> Stored | None:
    """The schema that `folder` itself holds. A parent's may describe other data."""
    for name in SIDECARS.values():
        if (folder / name).is_file():
            try:
                return read_file(folder / name, folder)
            except _NotASchema:
                if name != SIDECARS["native"]:  # a name that many programs use
                    raise
    return None


def is_schema(path: Path) -> bool:
    """Whether the file holds a schema and nothing else."""
    try:
        return not read_file(path, path.parent).is_workflow
    except SchemaError:
        return False


def read_schema(given: PathLike) -> Schema:
    from merlin_arrow.io import described

    path = Locator().locate(given)
    if path.is_dir():
        if stored := sidecar(path):
            return described.refined(stored, path)
        if (path / "graph.json").is_file():
            return read_file(path / "graph.json", path).schema
        if (path / "workflow.pkl").exists():
            raise SchemaError(f"{path} has its schema only in a pickle", _PICKLE_REMEDY)
        return described.schema_of_data(path)
    if format_of(regular(path)):
        return described.schema_of_data(path)
    return read_file(
        path, path.parent.parent if path.parent.name == ".merlin" else path.parent
    ).schema


def write_schema(schema: Schema, given: PathLike, format: str | None) -> Path:
    path = local_path(given, "Write the schema to a local disk, then copy it.")
    if format is not None and format not in SIDECARS:
        raise ValueError(f"format must be one of {list(SIDECARS)}, not {format!r}")
    if path.is_dir() or str(given).endswith("/"):
        path = path / SIDECARS[format or "native"]
    if format is None:
        is_merlins = path.parent.name == ".merlin"
        format = "pbtxt" if path.suffix == ".pbtxt" else "merlin-json" if is_merlins else "native"
    data = _serialised(schema, format).encode()
    if path.exists() and path.stat().st_size and not is_schema(path):
        raise FileExistsError(
            errno.EEXIST, "The file is no schema, so it is not replaced", str(path)
        )
    with new_file(path) as temporary:
        temporary.write_bytes(data)
    return path


def _serialised(schema: Schema, format: str) -> str:
    document: dict[str, Any]
    if format == "native":
        document = native.to_document(schema, schema.tfmd)
        lines = ",".join(f"\n    {json.dumps(column)}" for column in document.pop("columns"))
        head = json.dumps(document, indent=2).removesuffix("\n}")
        return f'{head},\n  "columns": [{lines}\n  ]\n}}\n'
    from merlin_arrow.schema.formats import merlin_json, pbtxt

    if format == "pbtxt":
        return pbtxt.to_text(schema, schema.tfmd)
    return json.dumps(merlin_json.to_document(schema, schema.tfmd)) + "\n"
