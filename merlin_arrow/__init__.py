"""Columnar data into and between ML frameworks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from merlin_arrow import frames  # noqa: F401 (registers pandas and polars)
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
    StateError,
)
from merlin_arrow.schema import (
    Change,
    ColumnSchema,
    Dimension,
    Domain,
    DType,
    Schema,
    Shape,
    Tags,
    Violation,
)
from merlin_arrow.table import Column, Table, column, concat, convert, table

if TYPE_CHECKING:
    from merlin_arrow.integrations.ray import Ray
    from merlin_arrow.pipeline import (
        Dataset,
        Loader,
        Model,
        TensorSpec,
        Vocabulary,
        dataset,
        read_ipc,
        read_parquet,
        synthetic,
        write_ipc,
        write_parquet,
    )
    from merlin_arrow.pipeline.inference import infer_schema

__version__ = "0.1.0"

__all__ = [
    "Backend",
    "BackendUnavailableError",
    "Change",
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
    "Model",
    "NullError",
    "Ray",
    "Schema",
    "SchemaError",
    "Shape",
    "StateError",
    "Table",
    "Tags",
    "TensorSpec",
    "Violation",
    "Vocabulary",
    "available_backends",
    "column",
    "concat",
    "convert",
    "dataset",
    "infer_schema",
    "metrics",
    "ops",
    "read_ipc",
    "read_parquet",
    "synthetic",
    "table",
    "write_ipc",
    "write_parquet",
]


def __getattr__(name: str) -> Any:
    # The pipeline needs pyarrow's parquet and file systems, which would double the import time.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in ("metrics", "ops"):
        return import_module(f"merlin_arrow.{name}")
    module = {"Ray": "integrations.ray", "infer_schema": "pipeline.inference"}.get(name, "pipeline")
    return getattr(import_module(f"merlin_arrow.{module}"), name)


def __dir__() -> list[str]:
    return __all__
