"""What a data set has been asked to do."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from merlin_arrow.backends.cores import usable_cores
from merlin_arrow.pipeline import order
from merlin_arrow.pipeline.arrange import moves_whole
from merlin_arrow.pipeline.inputs.base import Input, digest, form, typical_bytes
from merlin_arrow.pipeline.inputs.memory import StreamInput
from merlin_arrow.pipeline.order import Shuffle, Window
from merlin_arrow.pipeline.ranks import Shard
from merlin_arrow.pipeline.shares import Deal
from merlin_arrow.pipeline.steps import Call, Map, Select, Step
from merlin_arrow.schema import ColumnSchema, Schema

# Without a shuffle, a window need only be large enough to keep the threads busy.
_SEQUENTIAL_BYTES_PER_THREAD = 16 << 20
_SLICE_BYTES = 8 << 20
_MOST_SLICE_ROWS = 1 << 15


class Limit(NamedTuple):
    rows: int


class Repeat(NamedTuple):
    times: int


class Stretch(NamedTuple):
    """The first `rows` of a window, which lie from the position `start` of the epoch."""

    window: Window
    start: int
    rows: int


@dataclass(frozen=True)
class Plan:
    """Rows are read, put in order, dealt to ranks, changed by `steps`, and cut into batches."""

    input: Input
    base: Schema
    """The columns that can be read, with the dtypes and shapes that they are given."""
    schema: Schema
    """The columns that are delivered."""
    exact: frozenset[str] = frozenset()
    """Those whose dtype comes from a stored schema, and so may not round a value."""
    head: int | None = None
    """Only so many of the input's first rows are read."""
    shuffle: Shuffle | None = None
    passes: tuple[Limit | Repeat, ...] = ()
    is_endless: bool = False
    shard: Shard | None = None
    steps: tuple[Step, ...] = ()
    most_results: int | None = None
    """A limit that follows a step which changes the number of rows."""
    batch_size: int | None = None
    drop_last: bool = False
    batch_steps: tuple[Step, ...] = ()
    seed: int = 0
    earlier_steps: int = 0
    """Those that made the input, which must not share their random numbers with later ones."""
    prefetch: int = 1
    threads: int | None = None
    is_only_read: bool = False
    """Whether its tables go to code of ours that never edits them, and so may be read-only."""

    @classmethod
    def of(
        cls, given: Input, schema: Schema | None = None, exact: frozenset[str] = frozenset()
    ) -> Plan:
        schema = given.schema if schema is None else schema
        return cls(given, schema, schema, exact)

    def followed_by(self, plan: Plan) -> Plan:
        """`plan`, which reads the results of this one, with this one's settings."""
        return replace(
            plan,
            is_endless=self.is_endless,
            seed=self.seed,
            earlier_steps=self.earlier_steps + len(self.steps),
            prefetch=self.prefetch,
            threads=self.threads,
        )

    @cached_property
    def read(self) -> Schema:
        """The columns of `base` that it takes to deliver `schema`."""
        names: set[str] | None = set(self.schema.column_names)
        for step in reversed((*self.steps, *self.batch_steps)):
            names = step.needs(names) if names is not None else step.all_given()
        read = self.base.having([c for c in self.base if names is None or c.name in names])
        is_same = len(read) == len(self.schema) and all(read.get(c.name) is c for c in self.schema)
        return self.schema if is_same else read

    @cached_property
    def stored(self) -> list[tuple[ColumnSchema, ColumnSchema]]:
        """Each column of `read`, and the same as the input gives it."""
        return [(column, self.input.schema[column.name]) for column in self.read]

    @cached_property
    def weights(self) -> dict[str, float]:
        """About how many bytes a row takes in each column of `read`."""
        return self.input.weights(self.read.column_names)

    @cached_property
    def sizes(self) -> Sequence[int]:
        if self.head is None:
            return self.input.sizes
        pairs = zip(accumulate(self.input.sizes, initial=0), self.input.sizes, strict=False)
        return [min(size, self.head - start) for start, size in pairs if start < self.head]

    @cached_property
    def positions(self) -> int:
        """The rows of an epoch over all ranks, before any step."""
        rows = sum(self.sizes)
        for change in self.passes:
            rows = min(rows, change.rows) if isinstance(change, Limit) else rows * change.times
        return rows

    @property
    def is_stream(self) -> bool:
        return isinstance(self.input, StreamInput)

    @property
    def is_counted(self) -> bool:
        """Whether the number of rows is known."""
        return not self.is_stream and all(step.keeps_rows for step in self.steps)

    @property
    def has_length(self) -> bool:
        return self.is_counted and not self.is_endless

    @property
    def is_random(self) -> bool:
        return any(step.is_random for step in self.steps)

    @cached_property
    def shows_tables(self) -> bool:
        """Whether a function of the caller's is given the tables themselves."""
        return any(step.shows_table for step in (*self.steps, *self.batch_steps))

    @property
    def functions(self) -> list[object]:
        return [*self.input.functions, *(x.function for x in self.steps if isinstance(x, Call))]

    @property
    def rank(self) -> int:
        return self.shard.rank if self.shard else 0

    @property
    def deal(self) -> Deal:
        _, world_size, even, _ = self.shard or Shard()
        if self.batch_size and self.is_counted:
            return Deal(world_size, self.batch_size, even, self.drop_last)
        return Deal(world_size, 1, False, False)

    @property
    def thread_count(self) -> int:
        return self.threads or usable_cores()

    @cached_property
    def moved_whole(self) -> frozenset[str]:
        """The columns that are put in order a window at a time, not a block at a time."""
        if not self.shuffle:
            return frozenset()
        rows = min(self.shuffle.window, sum(self.sizes) or self.shuffle.window)
        return frozenset(
            c.name for _, c in self.stored if moves_whole(c, self.weights[c.name], rows)
        )

    @cached_property
    def slice_rows(self) -> float:
        """The most rows that the caller's functions see at once. Random numbers depend on it."""
        if not any(isinstance(step, Call) for step in self.steps):
            return math.inf
        made = [sum(map(typical_bytes, x.schema)) for x in self.steps if isinstance(x, Map)]
        return min(_rows_in(_SLICE_BYTES, max([self.input.row_bytes, *made])), _MOST_SLICE_ROWS)

    def default_window(self) -> int:
        """Over all columns of the files, so that selecting some never changes the order."""
        return _rows_in(order.DEFAULT_WINDOW_BYTES, self.input.row_bytes)

    def windows(self, epoch: int) -> Iterator[Window]:
        if isinstance(self.input, StreamInput):
            rows = self.shuffle.window if self.shuffle else self.batch_size or 1
            pieces = self.input.pieces(epoch, rows, is_exact=self.shuffle is not None)
            return order.seeded(order.positioned(pieces), self.shuffle, epoch)
        if self.shuffle:
            return order.shuffled_windows(self.sizes, self.shuffle, epoch)
        if self.is_random:  # slices end where windows do, so those must not vary with the machine
            row_bytes, threads = self.input.row_bytes, 4
        else:
            row_bytes = sum(self.weights.values())
            threads = self.thread_count
        most = order.DEFAULT_WINDOW_BYTES // 2
        wanted = min(_SEQUENTIAL_BYTES_PER_THREAD * threads, most)
        return order.sequential_windows(
            self.sizes, _rows_in(wanted, row_bytes), _rows_in(most, row_bytes)
        )

    def stretches(self, epoch: int, passes: int | None = None) -> Iterator[Stretch]:
        """An epoch's windows after the first so many `passes`, or all."""
        passes = len(self.passes) if passes is None else passes
        if not passes:
            yield from (
                Stretch(window, window.start, window.rows) for window in self.windows(epoch)
            )
            return
        change, start = self.passes[passes - 1], 0
        count, most = (1, change.rows) if isinstance(change, Limit) else (change.times, math.inf)
        for again in range(count if most else 0):
            for window, _, rows in self.stretches(epoch * count + again, passes - 1):
                yield Stretch(window, start, int(min(rows, most - start)))
                if (start := start + rows) >= most:
                    return

    def describe(self) -> list[str]:
        lines = self.input.describe()
        lines += [f"limit {self.head:,}"] if self.head is not None else []
        lines.append(f"columns {self.read.column_names}")
        if self.shuffle:
            lines.append(
                f"shuffle with seed {self.shuffle.seed}, {self.shuffle.window:,} rows at a time"
            )
        lines += [f"{type(change).__name__.lower()} {change[0]:,}" for change in self.passes]
        if self.shard:
            steps = "equal" if self.shard.even else "any"
            lines.append(f"shard: rank {self.rank} of {self.shard.world_size}, in {steps} steps")
        lines += _shown(self.steps)
        lines += [f"limit {self.most_results:,}"] if self.most_results is not None else []
        if self.batch_size:
            lines.append(f"batch {self.batch_size:,}" + ", dropping the last" * self.drop_last)
        return [*lines, *_shown(self.batch_steps), *["repeat without end"] * self.is_endless]

    def fingerprint(self, is_strict: bool = False) -> str:
        """Of all that decides which rows an epoch has, in what order and form."""
        passes = [(type(change).__name__, *change) for change in self.passes]
        steps = list(map(str, (*self.steps, *self.batch_steps)))
        shuffle = tuple(self.shuffle) if self.shuffle else self.seed
        data = self.input.identity(is_strict)
        return digest(data, self.head, shuffle, passes, steps, self.most_results, form(self.schema))


def _shown(steps: Sequence[Step]) -> list[str]:
    return [str(step) for step in steps if not isinstance(step, Select)]


def _rows_in(size: int, row_bytes: float) -> int:
    # A row also costs 4 bytes in the permutation, so narrower ones count as that.
    return max(1, int(size / max(row_bytes, 4)))
