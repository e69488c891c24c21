"""The six cells as a bar chart."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

BARS = {
    "pyarrow_loop": ("pyarrow loop", "#b8b8b8"),
    "polars_loop": ("polars loop", "#777777"),
    "ours": ("merlin_arrow", "#0b6bcb"),
    "ours_cached": ("merlin_arrow, cached", "#8cc4f5"),
}


def draw(cells: Mapping[tuple[str, int], Mapping[str, float]], path: Path) -> None:
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes, places, width = figure.subplots(), np.arange(len(cells)), 0.2
    for number, (name, (label, colour)) in enumerate(BARS.items()):
        heights = [took[name] for took in cells.values()]
        axes.bar(places + (number - 1.5) * width, heights, width, label=label, color=colour)
    floors = [took["decoding"] for took in cells.values()]
    axes.hlines(floors, places - 2 * width, places + 2 * width, "#d1495b", label="decoding alone")
    axes.set_xticks(places, [f"{name}\nbatch {batch}" for name, batch in cells])
    axes.set_ylabel("seconds an epoch")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with mpl.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
