"""Columnar data into and between ML frameworks."""

from merlin_arrow.backends import Backend, available_backends
from merlin_arrow.errors import (
    BackendUnavailableError,
    ColumnNotFoundError,
    ConversionError,
    CopyError,
    DataError,
    Error,
    NullError,
    SchemaError,
)
from merlin_arrow.pipeline import Dataset, Loader, TensorSpec, read_parquet
from merlin_arrow.schema import ColumnSchema, Dimension, Domain, DType, Schema, Shape, Tags
from merlin_arrow.table import Column, Table, column, concat, table

__version__ = "0.1.0"

__all__ = [
    "Backend",
    "BackendUnavailableError",
    "Column",
    "ColumnNotFoundError",
    "ColumnSchema",
    "ConversionError",
    "CopyError",
    "DType",
    "DataError",
    "Dataset",
    "Dimension",
    "Domain",
    "Error",
    "Loader",
    "NullError",
    "Schema",
    "SchemaError",
    "Shape",
    "Table",
    "Tags",
    "TensorSpec",
    "available_backends",
    "column",
    "concat",
    "read_parquet",
    "table",
]
