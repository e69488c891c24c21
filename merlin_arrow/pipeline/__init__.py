"""Lazy data sets, their row order, and their execution as loaders."""

from merlin_arrow.pipeline.dataset import Dataset
from merlin_arrow.pipeline.loader import Loader, TensorSpec
from merlin_arrow.pipeline.sources import read_parquet

__all__ = ["Dataset", "Loader", "TensorSpec", "read_parquet"]
