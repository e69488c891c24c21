"""The table that `compare` gives."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple
from unicodedata import combining, east_asian_width

from merlin_arrow.schema.markup import html_table
from merlin_arrow.table import Table, table


class Difference(NamedTuple):
    """A model's metric less the baseline's, and the interval around that."""

    value: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        """Whether the whole interval lies on one side of 0."""
        return self.low > 0 or self.high < 0


@dataclass(frozen=True, repr=False)
class Comparison:
    """Metrics by model and name. `comparison[model]` is what `evaluate` gives for that model."""

    values: dict[str, dict[str, float]]
    differences: dict[str, dict[str, Difference]]
    """For every model but the baseline."""
    baseline: str
    confidence: float
    resamples: int
    resampled: str
    """What was drawn, such as "943 queries"."""

    def __getitem__(self, model: str) -> dict[str, float]:
        return self.values[model]

    def __iter__(self) -> Iterator[str]:
        return iter(self.values)

    def to_table(self) -> Table:
        """A row for each model and metric. The baseline's differences are 0."""
        rows = [
            (model, name, value, *self.differences.get(model, {}).get(name, (0.0, 0.0, 0.0)))
            for model, values in self.values.items()
            for name, value in values.items()
        ]
        names = "model", "metric", "value", "difference", "low", "high"
        return table(dict(zip(names, map(list, zip(*rows, strict=True)), strict=True)))

    def to_pandas(self) -> Any:
        """`to_table`, as a pandas frame."""
        return self.to_table().to_pandas()

    def __repr__(self) -> str:
        rows = self._cells()
        widths = [max(map(_width, cells)) for cells in zip(*rows, strict=True)]
        lines = ("  ".join(map(_padded, row, widths)).rstrip() for row in rows)
        return "\n".join([*lines, self._caption()]).rstrip()

    def _repr_html_(self) -> str:
        header, *rows = self._cells()
        return html_table(self._caption(), header, rows)

    def _caption(self) -> str:
        if not self.differences:
            return ""
        return (
            f"{self.confidence * 100:g}% intervals from {self.resamples:,} paired resamples "
            f"of {self.resampled}; * excludes 0"
        )

    def _cells(self) -> list[list[str]]:
        rows = [["model", *self.values[self.baseline]]]
        for model, values in self.values.items():
            rows.append([_shown(model), *(_number(value, "") for value in values.values())])
        for model, differences in self.differences.items():
            title = f"{_shown(model)} - {_shown(self.baseline)}"
            rows.append([title, *map(_interval, differences.values())])
        return rows


def _shown(model: str) -> str:
    return model if model and model.isprintable() and model == model.strip() else repr(model)


def _width(text: str) -> int:
    """In a terminal's cells."""
    return sum(0 if combining(x) else 1 + (east_asian_width(x) in "WF") for x in text)


def _padded(text: str, width: int) -> str:
    return text + " " * (width - _width(text))


def _number(value: float, sign: str = "+") -> str:
    return format(value, f"{sign}.1e" if 0 < abs(value) < 5e-5 else f"{sign}.4f")


def _interval(difference: Difference) -> str:
    value, low, high = map(_number, difference)
    if math.isnan(difference.low):
        return value
    return f"{value} [{low}, {high}]{'*' * difference.excludes_zero}"
