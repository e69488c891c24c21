"""A loader as a `tf.data.Dataset`. Importing this module imports TensorFlow.

A call into a Python generator costs as much as a small model's step. So batches cross in chunks,
stacked along a new first axis, which `unbatch` takes off again without ever merging two.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from merlin_arrow.backends import HostArray
from merlin_arrow.backends.memory import empty
from merlin_arrow.errors import ConversionError
from merlin_arrow.pipeline import Loader

_MOST_BATCHES = 32
_MOST_BYTES = 16 << 20

Arrays = dict[str, HostArray]


def to_dataset(loader: Loader, steps: int | None) -> Any:
    specs = loader.flat_spec
    for key, spec in specs.items():
        if not isinstance(spec.dtype, tf.DType):
            raise ConversionError(
                f"TensorFlow has no dtype for {key!r}", "Cast or drop the column."
            )
    stacked = {key: tf.TensorSpec((None, *spec.shape), spec.dtype) for key, spec in specs.items()}
    varying = [key for key in loader.ragged_keys if specs[key].shape[0] is None]
    sized = next((key for key in specs if key not in varying), "")
    lengths = dict.fromkeys(varying, tf.TensorSpec((None,), tf.int64))

    def chunks() -> Iterator[tuple[Arrays, Arrays]]:
        held: list[Arrays] = []
        size = 0
        for batch in loader.behind_wrapper(is_flat=True):
            if held and len(batch[sized]) != len(held[0][sized]):
                yield _stacked(held, varying)
                held, size = [], 0
            held.append(batch)
            size += sum(array.nbytes for array in batch.values())
            if len(held) == _MOST_BATCHES or size >= _MOST_BYTES:
                yield _stacked(held, varying)
                held, size = [], 0
        if held:
            yield _stacked(held, varying)

    def unpacked(arrays: dict[str, Any], used: dict[str, Any]) -> Any:
        return loader.packed(
            {key: x[: used[key]] if key in used else x for key, x in arrays.items()}
        )

    dataset = tf.data.Dataset.from_generator(chunks, output_signature=(stacked, lengths))
    unpack = tf.autograph.experimental.do_not_convert(unpacked)
    # With nothing to trim, a whole chunk is given its structure at once.
    if varying:
        dataset = dataset.prefetch(2).unbatch().map(unpack)
    else:
        dataset = dataset.map(unpack).prefetch(2).unbatch()
    if steps is not None:
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(steps))
    return dataset.prefetch(_MOST_BATCHES)


def _stacked(batches: list[Arrays], varying: list[str]) -> tuple[Arrays, Arrays]:
    """Batches of one size. Ragged arrays are padded to the longest, and their lengths go along."""
    chunk, lengths = {}, {}
    for key, first in batches[0].items():
        arrays = [batch[key] for batch in batches]
        sizes = list(map(len, arrays))
        shape = (len(arrays), max(sizes), *first.shape[1:])
        chunk[key] = (
            np.full(shape, b"", object) if first.dtype == object else empty(shape, first.dtype)
        )
        for row, array in zip(chunk[key], arrays, strict=True):
            row[: len(array)] = array
        if key in varying:
            lengths[key] = np.array(sizes, np.int64)
    return chunk, lengths
