"""Data frames. Importing this package imports none of their libraries."""

from typing import Any

from merlin_arrow.frames import pandas, polars
from merlin_arrow.table.construct import DICT_CHECKS
from merlin_arrow.table.leaves import UNWRAPPERS


def _unwrap_cudf(data: Any) -> Any:
    from merlin_arrow.frames.cudf import unwrap

    return unwrap(data)


def _unwrap_merlin(data: Any) -> Any:
    """Merlin's TensorTable, or one of its columns."""
    if hasattr(data, "offsets"):
        return data.values if data.offsets is None else (data.values, data.offsets)
    return dict(data.items()) if hasattr(data, "column_type") else data


UNWRAPPERS.update(pandas=pandas.unwrap, polars=polars.unwrap, cudf=_unwrap_cudf)
UNWRAPPERS.update(merlin=_unwrap_merlin)
DICT_CHECKS.append(pandas.check_alignment)
