"""Lazy data sets, their row order, and their execution as loaders."""

from merlin_arrow.pipeline.dataset import Dataset
from merlin_arrow.pipeline.loader import Loader, TensorSpec
from merlin_arrow.pipeline.models import Model
from merlin_arrow.pipeline.sinks import write_ipc, write_parquet
from merlin_arrow.pipeline.sources import dataset, read_ipc, read_parquet, synthetic
from merlin_arrow.pipeline.vocabulary import Vocabulary

__all__ = [
    "Dataset",
    "Loader",
    "Model",
    "TensorSpec",
    "Vocabulary",
    "dataset",
    "read_ipc",
    "read_parquet",
    "synthetic",
    "write_ipc",
    "write_parquet",
]
