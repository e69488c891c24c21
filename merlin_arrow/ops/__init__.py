"""Operators for `Dataset.map`: callables from a `Table` to a `Table` with the same rows."""

from merlin_arrow.ops.categories import Encode, HashBucket, OneHot
from merlin_arrow.ops.embedding import Embedding
from merlin_arrow.ops.lists import ListSlice
from merlin_arrow.ops.numbers import Clip, Log1p, Normalize

__all__ = ["Clip", "Embedding", "Encode", "HashBucket", "ListSlice", "Log1p", "Normalize", "OneHot"]
