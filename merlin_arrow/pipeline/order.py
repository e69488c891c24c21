"""The order of an epoch's rows: a function of the seed, the epoch and the row groups' sizes.

An epoch is a list of windows, planned without reading any data. Each window knows its first
position in the epoch, its pieces and its own seed, so any range of positions can be produced
without the ones before it. A rank's share, or what is left after a checkpoint, is such a range.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from merlin_arrow.io import Piece

DEFAULT_WINDOW_BYTES = 512 << 20
DEFAULT_MIXED_GROUPS = 4
# Whole row groups decode faster than pieces, so a window may be this much over its size.
_SLACK = 1.125


class Shuffle(NamedTuple):
    seed: int
    window: int
    """About how many rows are mixed together."""
    mixed_groups: int = 1
    """Each window draws on at least this many row groups, where there are that many."""


class Window(NamedTuple):
    """Rows that are decoded together, and delivered from position `start` of the epoch."""

    start: int
    rows: int
    pieces: tuple[Piece, ...]
    seed: int | None
    """Of the permutation of the pieces' rows; None leaves them in order."""

    def origin(self, row: int) -> tuple[int, int]:
        """The group, and the row in it, of a row of the pieces laid end to end."""
        for piece in self.pieces:
            if row < piece.stop - piece.start:
                break
            row -= piece.stop - piece.start
        return piece.group, piece.start + row


def shuffled_windows(sizes: Sequence[int], shuffle: Shuffle, epoch: int) -> Iterator[Window]:
    """Permute the row groups, pack them into windows, and give each window a seed."""
    key = f"{shuffle.seed}/{epoch}"
    order = sorted(range(len(sizes)), key=lambda group: _hash(f"{key}/group/{group}"))
    rounds = _pack(order, sizes, shuffle.window, shuffle.mixed_groups)
    _balance_last(rounds, sizes, shuffle.mixed_groups)
    parts = (
        pieces
        for groups in rounds
        for pieces in _split(sorted(groups), sizes, shuffle.window, shuffle.window * _SLACK)
    )
    return seeded(positioned(parts), shuffle, epoch)


def seeded(windows: Iterable[Window], shuffle: Shuffle | None, epoch: int) -> Iterator[Window]:
    for number, window in enumerate(windows):
        yield window._replace(seed=shuffle and _hash(f"{shuffle.seed}/{epoch}/window/{number}"))


def sequential_windows(sizes: Sequence[int], rows: int, most_whole: int) -> Iterator[Window]:
    """File order, about `rows` at a time. A row group of up to `most_whole` rows stays whole."""
    rounds = _pack(range(len(sizes)), sizes, rows, 1)
    return positioned(p for groups in rounds for p in _split(groups, sizes, rows, most_whole))


def _hash(text: str) -> int:
    # Not numpy's generators, whose streams may change between its versions.
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def _pack(order: Iterable[int], sizes: Sequence[int], rows: int, least: int) -> list[list[int]]:
    """Consecutive runs of `order` with at most `rows` rows, but at least `least` groups."""
    rounds: list[list[int]] = []
    total = 0
    for group in order:
        if not rounds or (total + sizes[group] > rows and len(rounds[-1]) >= least):
            rounds.append([])
            total = 0
        rounds[-1].append(group)
        total += sizes[group]
    return rounds


def _balance_last(rounds: list[list[int]], sizes: Sequence[int], least: int) -> None:
    """Even out the last two rounds, so that the epoch does not end on a few unmixed groups."""
    if len(rounds) < 2:
        return
    before, last = rounds[-2:]
    if len(before) + len(last) < 2 * least:
        before += rounds.pop()
        return
    surplus = sum(sizes[group] for group in before) - sum(sizes[group] for group in last)
    while len(before) > least and (len(last) < least or surplus >= 2 * sizes[before[-1]]):
        surplus -= 2 * sizes[before[-1]]
        last.append(before.pop())


def _split(
    groups: list[int], sizes: Sequence[int], rows: int, most_whole: float
) -> Iterator[tuple[Piece, ...]]:
    """A round as one window, or as several that each take an equal share of every group."""
    total = sum(sizes[group] for group in groups)
    count = 1 if total <= most_whole else math.ceil(total / rows)
    for i in range(count):
        pieces = (Piece(g, sizes[g] * i // count, sizes[g] * (i + 1) // count) for g in groups)
        yield tuple(piece for piece in pieces if piece.stop > piece.start)


def positioned(parts: Iterable[tuple[Piece, ...]]) -> Iterator[Window]:
    start = 0
    for pieces in filter(None, parts):
        rows = sum(piece.stop - piece.start for piece in pieces)
        yield Window(start, rows, pieces, None)
        start += rows
