"""What a column becomes when a schema is declared for data that has its own."""

from __future__ import annotations

from merlin_arrow.errors import SchemaError
from merlin_arrow.schema.column import ColumnSchema
from merlin_arrow.schema.dtype import DType
from merlin_arrow.schema.shape import Dimension


def chosen_dtype(found: DType, declared: ColumnSchema) -> DType:
    """The declared dtype, unless the file that it came from could not have named the one found."""
    wanted = declared.dtype
    if wanted.kind in ("unknown", "struct"):
        return found
    if declared.doubt is None or found.kind == "null":
        return wanted
    if wanted.is_integer and found.is_float:  # NVTabular pads lists of ids as doubles
        return wanted
    is_signed_number = found.kind in ("int", "float") and wanted.kind in ("int", "float")
    return wanted if is_signed_number and declared.doubt == "sign" else found


def other_shape(found: ColumnSchema, declared: ColumnSchema) -> str:
    return (
        f"{found.name!r} is declared with the shape {declared.shape.as_tuple}, "
        f"but the data has {found.shape.as_tuple}"
    )


def completed(found: ColumnSchema, declared: ColumnSchema) -> ColumnSchema:
    """`declared`, with what it leaves open taken from the data's own schema."""
    dims = declared.shape.dims or found.shape.dims
    if len(dims) != len(found.shape):
        raise SchemaError(other_shape(found, declared), "Correct the shape with schema=.")
    column = found.with_shape((None, *dims[1:])).with_tags(declared.tags)
    column = column.with_dtype(chosen_dtype(found.dtype, declared))
    if [parent[:2] for parent in column.parents] == [parent[:2] for parent in declared.parents]:
        kind = found.root_kind if declared.root_kind == "struct" else declared.root_kind
        column = column.evolve(parents=declared.parents, root_kind=kind)
    column = column.evolve(tfmd=declared.tfmd or found.tfmd, home=declared.home or found.home)
    return column.with_properties(declared.properties)


def from_merlin(found: ColumnSchema, stored: ColumnSchema, is_partition: bool) -> ColumnSchema:
    """What to believe of Merlin's schema for a column of the files beside it."""
    kinds = found.dtype.kind, stored.dtype.kind
    if is_partition:  # a folder's name has no type of its own
        column = stored.evolve(doubt=None)
    elif kinds[0] == "null" or ("float" in kinds and {*kinds} <= {"int", "uint", "float"}):
        column = stored
    else:
        column = stored.with_dtype(None)
    dims, inner = stored.shape.dims, found.shape.dims
    if stored.is_list and len(dims) < len(inner):  # Merlin sees only the outermost lists
        return column.with_shape((*dims, *inner[len(dims) :]))
    if found.is_list:  # NVTabular's Groupby calls a list of timestamps a scalar
        is_mistaken = found.dtype.name.startswith("timestamp") and not stored.is_list
        return column.with_shape(None) if is_mistaken else column
    # A scalar is a list of one to TensorFlow Metadata, and of any length to NVTabular's ValueCount.
    return column.with_shape(None) if stored.shape[1:] in ((1,), (None,)) else column


def overridden(stored: ColumnSchema, given: ColumnSchema) -> ColumnSchema:
    """`given`, with what it leaves unsaid taken from `stored`."""
    says_dtype = given.dtype.kind != "unknown"
    return (given if says_dtype else stored).evolve(
        shape=given.shape if given.shape.dims else stored.shape,
        tags=given.tags or stored.tags,
        properties=given.properties or stored.properties,
        home=given.home or stored.home,
        tfmd=given.tfmd or stored.tfmd,
        parents=stored.parents,
        root_kind=stored.root_kind,
    )


def widened(a: ColumnSchema, b: ColumnSchema) -> ColumnSchema:
    """`a`, with bounds that also hold the lists of `b`, which has as many dimensions."""
    if a.shape == b.shape:
        return a
    return a.with_shape(
        Dimension(min(x.min, y.min), None if x.max is None or y.max is None else max(x.max, y.max))
        for x, y in zip(a.shape.dims, b.shape.dims, strict=True)
    )
