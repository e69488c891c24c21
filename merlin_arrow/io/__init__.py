"""Finding, describing, decoding and writing files."""

from merlin_arrow.io.ipc import IpcReader, IpcSource
from merlin_arrow.io.parquet import ParquetSource
from merlin_arrow.io.reader import Piece, Reader
from merlin_arrow.io.source import Source

__all__ = ["IpcReader", "IpcSource", "ParquetSource", "Piece", "Reader", "Source"]
