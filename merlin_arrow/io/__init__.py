"""Finding, describing and decoding data files."""

from merlin_arrow.io.parquet import ParquetSource
from merlin_arrow.io.reader import Piece, Reader

__all__ = ["ParquetSource", "Piece", "Reader"]
