"""Steps that replace each innermost value of a column by a number or a vector."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from merlin_arrow.backends import HostArray
from merlin_arrow.ops.base import Step
from merlin_arrow.schema import ColumnSchema
from merlin_arrow.table.innermost import Values
from merlin_arrow.table.layout import OWN, Layout


def elementwise(
    old: ColumnSchema,
    new: ColumnSchema,
    compute: Callable[[Values], HostArray],
    keeps_padding: bool = False,
) -> Step:
    """The step that puts `compute`'s new array, an entry for each value, into the same lists.

    A null stays null. Padding stays padding: zeros, or with `keeps_padding` the number it was.
    """

    def run(layout: Layout) -> Layout:
        values = Values(old, layout)
        result = compute(values)
        if values.absent is not None:
            result[values.absent] = 0
        if keeps_padding and values.padding is not None:
            result[values.padding] = values.array[values.padding]
        masks: dict[tuple[int, int], Any] = {}
        if values.present is not None:  # everything inside a null vector is null too
            for depth in range(result.ndim):
                inner = result.shape[1 : depth + 1]
                flags = np.repeat(values.present, np.prod(inner, dtype=int))
                masks[depth, OWN] = flags.reshape(len(result), *inner)
        return values.replaced(Layout(result, (), masks), same_nulls=True)

    return Step(new, run)
