"""The lazy, immutable description of a stream of rows."""

from __future__ import annotations

import operator
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa

from merlin_arrow.pipeline.batching import table_batches, whole_batches
from merlin_arrow.pipeline.engine import Run
from merlin_arrow.pipeline.iteration import Iteration
from merlin_arrow.pipeline.loader import Loader
from merlin_arrow.pipeline.order import DEFAULT_MIXED_GROUPS, Shuffle
from merlin_arrow.pipeline.plan import Plan
from merlin_arrow.schema import Schema
from merlin_arrow.schema.schema import Names
from merlin_arrow.schema.tags import TagsLike
from merlin_arrow.table import Table, concat, table
from merlin_arrow.table.packing import Ragged


class Dataset:
    """A plan for reading rows. Every verb returns a new one, and nothing is decoded until it runs.

    Iterating yields numpy-backed `Table`s: batches after `batch`, else up to a window each. A
    dataset keeps no state, so that is always epoch 0; `tables(epoch)` and loaders give others.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    @property
    def schema(self) -> Schema:
        return self._plan.schema

    @property
    def num_rows(self) -> int:
        """The rows in an epoch, from the footers."""
        return self._plan.rows

    def select(self, *names: Names, tags: TagsLike | None = None) -> Dataset:
        """The named columns, then those with any of `tags`. No others are decoded."""
        return self._with(schema=self.schema.select(*names, tags=tags))

    def shuffle(self, seed: int = 0, window: int | None = None) -> Dataset:
        """Permute the row groups, then mix all rows within each `window` of rows.

        The order depends only on `seed`, the epoch and the files. The default window is the rows
        in about 512 MiB, and draws on at least 4 row groups. Memory peaks at about 3 windows.
        """
        if self._plan.shuffle or self._plan.batch_size:
            raise ValueError("Call .shuffle() once, and before .batch().")
        seed = whole_number("seed", seed, least=None)
        if window is None:
            return self._with(
                shuffle=Shuffle(seed, self._plan.default_window(), DEFAULT_MIXED_GROUPS)
            )
        return self._with(shuffle=Shuffle(seed, whole_number("window", window)))

    def batch(self, size: int, drop_last: bool = False) -> Dataset:
        """Batches of exactly `size` rows, across file ends. The last is short, or dropped."""
        if self._plan.batch_size:
            raise ValueError("Call .batch() once.")
        return self._with(batch_size=whole_number("The batch size", size), drop_last=drop_last)

    def prefetch(self, n: int, *, threads: int | None = None) -> Dataset:
        """Prepare at least `n` batches beyond the current window, in whole windows.

        The default is 1, so one window is read ahead; 0 reads nothing until it is needed.
        `threads` defaults to the cores that the process may use.
        """
        threads = self._plan.threads if threads is None else whole_number("threads", threads)
        return self._with(prefetch=whole_number("The prefetch", n, least=0), threads=threads)

    def loader(
        self,
        backend: str = "numpy",
        device: Any = None,
        label: Names | None = None,
        *,
        fill: Any = None,
        mask: Names = (),
        ragged: Ragged = "offsets",
        stack: Mapping[str, Names] | None = None,
        nested: bool = False,
    ) -> Loader:
        """Batches as dicts of `backend`'s arrays, with the keys and options of `Table.to_dict`.

        With `label`, a batch is `(features, label)`. The label is an array if `label` names a
        column that is one array, and a dict for a list of names, a tag, or several arrays.
        Raises `NullError` at once if the footers show nulls that no option covers.
        """
        return Loader(self._plan, backend, device, label, fill, mask, ragged, stack, nested)

    def tables(self, epoch: int = 0) -> Iterator[Table]:
        """Iterate in the order of `epoch`."""
        plan, size = self._plan, self._plan.batch_size
        run = Run(plan, plan.windows(whole_number("epoch", epoch, least=0)))
        if size is None:
            return Iteration(run, run.tables())
        tables = whole_batches(run.tables(), size, plan.drop_last)
        return Iteration(run, chain.from_iterable(map(partial(table_batches, size=size), tables)))

    def __iter__(self) -> Iterator[Table]:
        return self.tables()

    def collect(self) -> Table:
        """All the rows of epoch 0, in memory."""
        return Table(concat(self.blocks()).columns, self.schema)

    def blocks(self) -> Generator[Table, None, None]:
        """The rows of epoch 0 in tables of whatever size is quickest. There is at least one."""
        left, plan = self.num_rows, replace(self._plan, batch_size=None)
        if not left:
            nothing = pa.schema(plan.source.fields.values()).empty_table()
            yield table(nothing, self.schema).select(self.schema.column_names)
            return
        with closing(Run(plan, plan.windows(0))) as run:
            for block in run.tables():
                yield block if len(block) <= left else block.slice(0, left)
                if (left := left - len(block)) <= 0:
                    return

    def __repr__(self) -> str:
        return f"<Dataset of {self.num_rows:,} rows and {len(self.schema):,} columns>"

    def _with(self, **changes: Any) -> Dataset:
        return Dataset(replace(self._plan, **changes))


def whole_number(what: str, value: Any, least: int | None = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an integer, not {value!r}")
    if least is not None and value < least:
        raise ValueError(f"{what} must be at least {least}, not {value}")
    return operator.index(value)
