"""Labels and scores made ready for another library's metrics."""

from __future__ import annotations

from typing import Any

import numpy as np

from merlin_arrow.backends import Array, HostArray
from merlin_arrow.metrics.ids import ids_of, numbered
from merlin_arrow.metrics.scored import Scored
from merlin_arrow.table import Table, column


class Inputs(tuple[Array, Array]):
    """The pair `(y_true, y_score)`. `groups` and `weights` have their shape, or are None."""

    groups: Array | None = None
    weights: Array | None = None

    @property
    def y_true(self) -> Array:
        """The labels."""
        return self[0]

    @property
    def y_score(self) -> Array:
        """The scores."""
        return self[1]


def inputs(
    y_true: Any,
    y_score: Any,
    to: str = "numpy",
    *,
    groups: Any = None,
    weights: Any = None,
    label_dtype: Any = None,
    device: Any = None,
) -> Inputs:
    """Labels and scores of one shape in the framework `to`, without gradients.

    Matrices stay matrices, and [n, 1] becomes [n]. Ragged lists become flat, and `groups` then
    holds the row of each value. Groups that were given as integers stay as they are; others are
    numbered from 0 within this call. Memory is shared where that is safe.

    Shapes that differ and NaN raise `SchemaError`, and nulls raise `NullError`.

    >>> found = inputs([[1, 0], [1]], [[0.5, 0.25], [0.75]])
    >>> found, found.groups
    ((array([1, 0, 1]), array([0.5 , 0.25, 0.75])), array([0, 0, 1]))
    """
    scored = Scored.of(y_true, y_score, groups, weights)
    labels = scored.labels
    width = labels.width if labels.width == scored.scores.width else None

    def handed(name: str, flat: HostArray, dtype: Any = None) -> Array:
        made = column(flat.reshape(-1, width) if width and width > 1 else flat, name=name)
        made = made if dtype is None else Table([made]).cast(dtype)[name]
        return made.to(to, device).values

    found = Inputs(
        (handed("y_true", labels.flat, label_dtype), handed("y_score", scored.scores.flat))
    )
    if scored.groups is not None:
        ids = ids_of(scored.groups)
        numbers = ids.to_numpy() if ids.type == "int64" else numbered(ids)[0]
        found.groups = handed("groups", scored.for_each_item(scored.groups, numbers))
    elif labels.offsets is not None and not width:
        found.groups = handed("groups", np.arange(labels.rows).repeat(np.diff(labels.offsets)))
    if (each := scored.item_weights()) is not None:
        found.weights = handed("weights", each)
    return found
