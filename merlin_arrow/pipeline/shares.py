"""Dealing an epoch's positions to ranks and steps, and what is left after some of those steps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

Ranges = list[tuple[int, int]]
"""Positions in an epoch, in order."""


class Deal(NamedTuple):
    world_size: int
    batch_size: int
    even: bool
    drop_last: bool


class Phase(NamedTuple):
    """Steps that were taken under one deal."""

    deal: Deal
    steps: int


class Share(NamedTuple):
    """A rank's part of some rows: `full` batches of `size`, and then those of the sizes `tail`."""

    start: int
    stop: int
    size: int
    full: int
    tail: tuple[int, ...]

    @property
    def steps(self) -> int:
        return self.full + len(self.tail)

    def after(self, steps: int) -> int:
        """Where the batch begins that follows so many."""
        return (
            self.start
            + min(steps, self.full) * self.size
            + sum(self.tail[: max(steps - self.full, 0)])
        )


def share(rows: int, deal: Deal, rank: int) -> Share:
    world, size, even, drop_last = deal
    if even and drop_last:
        full = rows // (world * size)
        return Share(
            rank * full * size,
            (rank + 1) * full * size if rank + 1 < world else rows,
            size,
            full,
            (),
        )
    start, stop = rank * rows // world, (rank + 1) * rows // world
    full, rest = divmod(stop - start, size)
    if drop_last or rest or not even or full == -(-rows // (world * size)):
        return Share(start, stop, size, full, (rest,) * (rest > 0 and not drop_last))
    # Some other rank has one row more, and so one more step.
    return Share(start, stop, size, full - 1, (size - size // 2, size // 2))


def why_uneven(rows: int, deal: Deal) -> str | None:
    world, size, even, drop_last = deal
    if not even or drop_last or not rows % world or (size > 1 and rows > world):
        return None
    return (
        f"{rows:,} rows in batches of {size:,} cannot give {world:,} ranks the same number of steps"
    )


def most_steps(rows: int, deal: Deal) -> int:
    return share(rows, deal, deal.world_size - 1).steps  # the last rank is never a short one


def length(ranges: Ranges) -> int:
    return sum(stop - start for start, stop in ranges)


def remaining(rows: int, phases: Sequence[Phase]) -> Ranges:
    ranges = [(0, rows)]
    for deal, steps in phases:
        shares = [share(length(ranges), deal, rank) for rank in range(deal.world_size)]
        ranges = list(within(ranges, [(x.after(steps), x.stop) for x in shares]))
    return ranges


def within(ranges: Ranges, parts: Ranges) -> Iterator[tuple[int, int]]:
    """The positions of `parts`, which count along `ranges` and are in order."""
    at, passed = 0, 0
    for low, high in parts:
        while low < high:
            start, stop = ranges[at]
            if low >= passed + stop - start:
                at, passed = at + 1, passed + stop - start
                continue
            end = min(high, passed + stop - start)
            yield start + low - passed, start + end - passed
            low = end


class Cut(NamedTuple):
    """What one pass delivers."""

    ranges: Ranges
    full: float
    """The number of full batches, which is infinite if it is not known."""
    tail: tuple[int, ...] = ()


def cut(rows: int, phases: Sequence[Phase], rank: int, lane: int = 0, lanes: int = 1) -> Cut:
    """A rank's batches after `phases`, under the last one's deal: every `lanes`th, from `lane`."""
    ranges, (deal, taken) = remaining(rows, phases[:-1]), phases[-1]
    mine = share(length(ranges), deal, rank)
    steps = range(taken + lane, mine.steps, lanes)
    if lanes == 1:
        parts = [(mine.after(taken), mine.after(mine.steps))]
    else:
        parts = [(mine.after(step), mine.after(step + 1)) for step in steps]
    tail = tuple(size for step, size in enumerate(mine.tail, mine.full) if step in steps)
    return Cut(list(within(ranges, parts)), len(steps) - len(tail), tail)
