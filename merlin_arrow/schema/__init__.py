"""Immutable, hashable descriptions of columns."""

from merlin_arrow.schema.column import ColumnSchema, Domain, Parent
from merlin_arrow.schema.dtype import DType
from merlin_arrow.schema.findings import Change, Violation
from merlin_arrow.schema.schema import Schema
from merlin_arrow.schema.shape import Dimension, Shape
from merlin_arrow.schema.tags import Tags, TagSet

__all__ = [
    "Change",
    "ColumnSchema",
    "DType",
    "Dimension",
    "Domain",
    "Parent",
    "Schema",
    "Shape",
    "TagSet",
    "Tags",
    "Violation",
]
