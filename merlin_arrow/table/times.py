"""Times from numpy and Python, some of which Arrow would misread without a word."""

from __future__ import annotations

import datetime
from collections.abc import Collection
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa

from merlin_arrow.backends import HostArray

TYPES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)
_FAMILIES = (datetime.datetime, datetime.date, datetime.time, datetime.timedelta)
_FINER = {"MY": "D", "MM": "D", "MW": "D", "Mh": "s", "Mm": "s"} | {f"m{x}": "s" for x in "WDhm"}


def from_numpy(times: HostArray) -> pa.Array:
    kind, (unit, _) = times.dtype.kind, np.datetime_data(times.dtype)
    # Also without the multiple in a unit such as [10s], which Arrow ignores.
    return pa.array(times.astype(f"{kind}8[{_FINER.get(kind + unit, unit)}]", copy=False))


def from_objects(rows: list[Any], kinds: Collection[type]) -> pa.Array:
    """`kinds` are the types in `rows`, apart from None. Raises `ValueError` for a mixture."""
    families = {next((x for x in _FAMILIES if issubclass(kind, x)), kind) for kind in kinds}
    if len(families) > 1:
        raise ValueError(f"it mixes {' and '.join(sorted(f'{x.__name__}s' for x in families))}")
    [family] = families
    if family not in _FAMILIES:
        return from_numpy(np.array(rows, family))
    zones = list(map(getattr, rows, repeat("tzinfo"), repeat(None)))
    zoned = len(zones) - zones.count(None)
    if zoned and (family is datetime.time or zoned < len(rows) - rows.count(None)):
        raise ValueError("time zones must be on all of its datetimes or none, and on no time")
    array = pa.array(rows)
    if family is datetime.datetime and any(map(getattr, rows, repeat("nanosecond"), repeat(0))):
        return pa.array(rows, pa.timestamp("ns", array.type.tz))
    if family is datetime.timedelta and any(map(getattr, rows, repeat("nanoseconds"), repeat(0))):
        return pa.array(rows, pa.duration("ns"))
    return array
