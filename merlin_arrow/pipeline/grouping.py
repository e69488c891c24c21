"""Small shuffled windows as one piece of work, in which each keeps its own permutation."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from merlin_arrow.io import Piece
from merlin_arrow.pipeline.assembly import Visit
from merlin_arrow.pipeline.shares import Ranges


def together(visits: Iterable[Visit], most_rows: float) -> Iterator[Visit]:
    """Small windows that follow each other, as one. The groups grow, so the first comes soon."""
    group: list[Visit] = []
    rows = done = 0
    for visit in visits:
        if group and (
            rows + visit.window.rows > min(most_rows, done)
            or visit.window.start != group[0].window.start + rows
            or visit.position != group[0].position + rows
        ):
            yield _as_one(group)
            group, rows, done = [], 0, done + rows
        group.append(visit)
        rows += visit.window.rows
    if group:
        yield _as_one(group)


def _as_one(visits: list[Visit]) -> Visit:
    first = visits[0]
    pieces: list[Piece] = []
    spans: Ranges = []
    for visit in visits:
        for piece in visit.window.pieces:
            continues = bool(pieces) and (pieces[-1].group, pieces[-1].stop) == piece[:2]
            pieces.append(piece._replace(start=pieces.pop().start) if continues else piece)
        shift = visit.position - first.position
        for low, high in visit.spans:
            continues = bool(spans) and spans[-1][1] == low + shift
            spans.append((spans.pop()[0] if continues else low + shift, high + shift))
    rows = sum(visit.window.rows for visit in visits)
    window = first.window._replace(rows=rows, pieces=tuple(pieces))
    return first._replace(window=window, spans=spans, mixes=tuple(x.mixes[0] for x in visits))
