"""An operator's settings as text that is the same in every process."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from merlin_arrow.backends import HostArray
from merlin_arrow.pipeline import Vocabulary
from merlin_arrow.schema import DType, Tags
from merlin_arrow.schema.dtype import TEXT_KINDS

_MOST_SHOWN = 8


def shown(setting: Any) -> str:
    if isinstance(setting, Tags):
        return f"Tags.{setting.name}"
    if isinstance(setting, list):
        return f"[{', '.join(map(shown, setting))}]"
    if isinstance(setting, Mapping):
        return "{" + ", ".join(f"{shown(key)}: {shown(x)}" for key, x in setting.items()) + "}"
    if isinstance(setting, Vocabulary):
        parts = [np.array(setting.ids), *_buffers(setting.values)]
        return f"<{len(setting):,} {DType(setting.values.type)} values {digest(*parts)}>"
    if isinstance(setting, np.ndarray):
        if setting.size <= _MOST_SHOWN:
            return repr(setting.tolist())
        return f"<{setting.dtype}{list(setting.shape)} {digest(setting)}>"
    return repr(setting)


def digest(*arrays: HostArray) -> str:
    state = hashlib.sha256()
    for array in arrays:
        state.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return state.hexdigest()[:16]


def _buffers(values: pa.Array) -> list[HostArray]:
    """Equal for equal values, however Arrow happens to have sliced or padded them."""
    if not len(values):
        return []
    if DType(values.type).kind not in TEXT_KINDS:
        values = values.cast(pa.large_string())
    values = values.cast(pa.large_binary())
    _, bounds, data = values.buffers()
    offsets = np.frombuffer(bounds, np.int64, len(values) + 1, values.offset * 8)
    return [np.diff(offsets), np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]]
