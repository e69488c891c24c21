"""The lazy, immutable description of a stream of rows."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain, count
from typing import Any

from merlin_arrow.errors import SchemaError, whole_number
from merlin_arrow.io.urls import PathLike, local_path
from merlin_arrow.pipeline import cache_file, derived, parts, passes, ranks, scoring, shares, steps
from merlin_arrow.pipeline.assembly import writable
from merlin_arrow.pipeline.batching import Batches, joined
from merlin_arrow.pipeline.engine import Run
from merlin_arrow.pipeline.inputs.memory import MemoryInput
from merlin_arrow.pipeline.iteration import Iteration
from merlin_arrow.pipeline.loader import Loader
from merlin_arrow.pipeline.models import Model
from merlin_arrow.pipeline.order import DEFAULT_MIXED_GROUPS, Shuffle
from merlin_arrow.pipeline.plan import Limit, Plan, Repeat
from merlin_arrow.pipeline.returned import Name, inferred
from merlin_arrow.schema import Schema
from merlin_arrow.schema.markup import counted
from merlin_arrow.schema.schema import Names
from merlin_arrow.schema.tags import TagsLike
from merlin_arrow.table import Table, table
from merlin_arrow.table.conditions import is_expression
from merlin_arrow.table.empty import empty_table
from merlin_arrow.table.nulls import held_value
from merlin_arrow.table.packing import Ragged
from merlin_arrow.table.pad import Lengths, Side, Truncate

_UNCOUNTED = "A function as a filter, flat_map or a generator makes the number of rows unknown"


class Dataset:
    """A plan for reading rows. Every verb returns a new one.

    Iterating yields numpy-backed `Table`s: batches after `batch`, else up to a window each. A
    dataset keeps no state, so that is always epoch 0; `tables(epoch)` and loaders give others.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        if plan.shard and plan.shard.even and plan.shard.world_size > 1 and not plan.is_counted:
            raise ValueError(
                f"{_UNCOUNTED}, so ranks cannot take equal steps. "
                "Filter by an expression, call .cache() before .shard(), or pass even=False."
            )
        if reason := shares.why_uneven(plan.positions, plan.deal):
            raise ValueError(f"{reason}. Pass drop_last=True to batch, or even=False to shard.")

    @property
    def schema(self) -> Schema:
        """Of the columns that are delivered. Reads no rows."""
        return self._plan.schema

    @property
    def num_rows(self) -> int | None:
        """The rows that this rank gets in an epoch, or None if that is not known."""
        plan = self._plan
        return shares.length(passes.whole_cut(plan).ranges) if plan.has_length else None

    def explain(self) -> None:
        """Print the plan, in the order that it runs."""
        print("\n".join(x if x.isprintable() else repr(x) for x in self._plan.describe()))

    def select(self, *names: Names, tags: TagsLike | None = None) -> Dataset:
        """The named columns, then those with any of `tags`. No others are decoded."""
        return self._with(schema=self.schema.select(*names, tags=tags))

    def drop(self, *names: Names, tags: TagsLike | None = None) -> Dataset:
        """All but the named columns and those with any of `tags`. An unknown name raises."""
        return self._with(schema=self.schema.drop(*names, tags=tags))

    def rename(self, names: Mapping[str, str]) -> Dataset:
        """As `Table.rename`."""
        pairs = zip(self.schema, empty_table(self.schema).rename(names).schema, strict=True)
        return self._then(steps.Rename({old.name: new for old, new in pairs if new is not old}))

    def cast(self, dtypes: Any) -> Dataset:
        """As `Table.cast`."""
        wanted = empty_table(self.schema).cast(dtypes).schema
        changed = {c.name: c.dtype.name for c in wanted if c.dtype != self.schema[c.name].dtype}
        return self._then(steps.Verb("cast", changed))

    def fill_null(self, value: Any) -> Dataset:
        """As `Table.fill_null`."""
        blank = empty_table(self.schema).fill_null(value)
        if isinstance(value, Mapping):
            return self._then(steps.Verb("fill_null", self.schema.by_column(value)))
        suited = [
            name
            for name, column in blank.items()
            if (
                column.schema.is_ragged
                if isinstance(value, list)
                else held_value(column.schema, column.framework, value) is not None
            )
        ]
        return self._then(steps.Verb("fill_null", dict.fromkeys(suited, value)))

    def pad(
        self,
        lengths: Lengths = None,
        value: Any = 0,
        side: Side = "right",
        truncate: Truncate = None,
        *,
        mask: bool = False,
    ) -> Dataset:
        """As `Table.pad`."""
        schema = self.schema
        ragged = {column.name: lengths for column in schema if column.is_ragged}
        value = schema.by_column(value) if isinstance(value, Mapping) else value
        options = {"value": value, "side": side, "truncate": truncate, "mask": mask}
        by_column = schema.by_column(lengths) if isinstance(lengths, Mapping) else ragged
        return self._then(steps.Verb("pad", by_column, options))

    def map(self, fn: Callable[..., Any], schema: Any = None) -> Dataset:
        """Replace each table by the table-like of the same rows that `fn` returns for it.

        `fn` runs on several threads at once: on each batch after `batch`, else on slices of
        bounded size. It is called now on a few first rows, to find the schema, to which `schema`
        adds. If it has a parameter `rng`, that is a numpy generator which depends only on the
        seed, the epoch and the position.
        """
        return self._mapped(steps.Map, fn, schema)

    def flat_map(self, fn: Callable[..., Any], schema: Any = None) -> Dataset:
        """`map` for a function that returns any number of rows, which is then unknown."""
        self._refuse_after_batch("flat_map")
        return self._mapped(steps.FlatMap, fn, schema)

    def _mapped(self, kind: type[steps.Map], fn: Callable[..., Any], declared: Any) -> Dataset:
        sample = steps.Filter(fn).call(passes.sample(self._plan), (0,))
        schema, typed = inferred(sample, self.schema, declared, Name(fn))
        return self._then(kind(fn, schema, typed), schema)

    def predict(
        self,
        models: Mapping[str, Callable[[Any], Any] | Model],
        to: str | Mapping[str, str] = "numpy",
        *,
        keep: Names | None = None,
        **options: Any,
    ) -> Dataset:
        """The columns `keep` (names or tags; by default all), and each model's output by its name.

        Every model gets the same rows, as its own dict of the arrays of `to`, which may be a dict
        by model: each batch after `batch`, else slices of bounded size. It returns an array or
        lists with a row for each, or a dict of those. It is called now on the first rows, to find
        the schema. `options` are those of `Model`, for the models that do not give their own.

        >>> import merlin_arrow as ma
        >>> rows = ma.dataset({"id": [7, 8], "x": [1.0, 2.0]}).batch(2)
        >>> rows.predict({"half": lambda batch: batch["x"] / 2}, keep="id").collect().to_pylist()
        [{'id': 7, 'half': 0.5}, {'id': 8, 'half': 1.0}]
        """
        step = scoring.predict_step(self._plan, models, to, keep, options)
        return self._then(step, step.schema)

    def filter(self, condition: Any) -> Dataset:
        """The rows where a `pyarrow.compute` expression, or a function of a table, is true.

        An expression is evaluated now, on its own columns, skipping the partitions and row groups
        that cannot match. So the length stays known, as it does not after a function.
        """
        plan = self._plan
        if not is_expression(condition):
            if not callable(condition):
                raise TypeError(
                    f"Give a pyarrow.compute expression or a function, not {condition!r:.40}"
                )
            self._refuse_after_batch("filter with a function")
            return self._then(steps.Filter(condition), self.schema)
        is_limited = any(isinstance(change, Limit) for change in plan.passes)
        if is_limited or plan.is_random or plan.batch_steps or not plan.is_counted:
            self._refuse_after_batch("a filter on limited, random or uncounted rows")
            return self.filter(partial(steps.kept_by, condition))
        return self._with(input=derived.filtered(plan, condition), head=None)

    def zip(self, *others: Any) -> Dataset:
        """With the columns of data sets or table-likes of the same length beside these."""
        given = [
            x._plan if isinstance(x, Dataset) else Plan.of(MemoryInput.of(table(x))) for x in others
        ]
        plans = [self._plan, *given]
        if any(
            plan != derived.in_order(plan) or plan.is_random or not plan.is_counted
            for plan in plans
        ):
            raise ValueError(
                "Only data sets of known length, in their own order, can be zipped. "
                "Call .zip() before shuffle, shard, repeat, batch and random maps."
            )
        if len(lengths := {plan.positions for plan in plans}) > 1:
            raise SchemaError(f"Zipped data sets must have one length, not {sorted(lengths)}")
        return Dataset(self._plan.followed_by(Plan.of(derived.ZippedInput(plans))))

    def limit(self, rows: int) -> Dataset:
        """The first `rows` rows."""
        rows, plan = whole_number("The limit", rows, least=0), self._plan
        if plan.batch_size or plan.shard:
            raise ValueError(
                "A limit counts the rows of all ranks. Call it before shard and batch."
            )
        if not all(step.keeps_rows for step in plan.steps):
            if plan.is_endless:
                raise ValueError(f"{_UNCOUNTED}. Call .limit() before .repeat().")
            return self._with(
                most_results=min(rows, rows if plan.most_results is None else plan.most_results)
            )
        if plan.is_endless:
            again = Repeat(max(1, -(-rows // plan.positions)) if plan.positions else max(rows, 1))
            return self._with(passes=(*plan.passes, again, Limit(rows)), is_endless=False)
        if plan.shuffle or plan.passes or plan.is_stream:
            return self._with(passes=(*plan.passes, Limit(rows)))
        return self._with(head=min(rows, plan.positions))

    def repeat(self, count: int | None = None) -> Dataset:
        """`count` passes as one epoch, each shuffled anew; or with None, epochs without end."""
        if count is None:
            return self._with(is_endless=True)
        if self._plan.shard:
            raise ValueError("Ranks are dealt all the passes. Call .repeat(count) before .shard().")
        plan = derived.restarted(self._plan) if self._plan.most_results is not None else self._plan
        return Dataset(replace(plan, passes=(*plan.passes, Repeat(whole_number("count", count)))))

    def cache(self, path: PathLike | None = None, *, device: Any = None) -> Dataset:
        """Keep the rows as they now are, in memory or in a mapped file at `path`.

        Shuffling, sharding and batching still happen anew in each epoch. The file is written now,
        unless it is there and current. With `device="cuda"`, loaders also keep the rows on that
        GPU, and gather their batches there.
        """
        plan = self._plan
        if plan.batch_steps:
            raise ValueError("Call .cache() before a map that follows .batch().")
        # A limit picks rows by their order, so that order is cached too. Later repeats are not.
        limits = [i + 1 for i, change in enumerate(plan.passes) if isinstance(change, Limit)]
        fixed = len(plan.passes) if plan.most_results is not None else max(limits, default=0)
        rows = derived.in_order(plan)
        if fixed or plan.most_results is not None:
            rows = replace(rows, passes=plan.passes[:fixed], shuffle=plan.shuffle)
        if path is not None:
            held = cache_file.cached(rows, local_path(path))
        elif rows.is_counted and not fixed:
            held = Plan.of(derived.CachedInput(rows))
        else:
            held = Plan.of(MemoryInput.of(joined(list(passes.blocks(rows)))))
        held = derived.resident(held, device)
        dealt = ("shuffle", "shard", "batch_size", "drop_last")
        kept = {key: getattr(plan, key) for key in dealt}
        return Dataset(replace(plan.followed_by(held), passes=plan.passes[fixed:], **kept))

    def shuffle(self, seed: int = 0, window: int | None = None) -> Dataset:
        """Permute the row groups, then mix all rows within each `window` of rows.

        The order depends only on `seed`, the epoch and the files. The default window is the rows
        in about 512 MiB, and draws on at least 4 row groups. Memory peaks at about 3 windows.
        """
        plan, seed = self._plan, whole_number("seed", seed, least=None)
        is_fixed = any(isinstance(x, Limit) for x in plan.passes) or plan.most_results is not None
        if is_fixed or any(isinstance(step, steps.FlatMap) for step in plan.steps):
            plan = derived.restarted(plan)  # the rows to mix exist only once the steps have run
        if plan.shuffle or self._plan.batch_size:
            raise ValueError("Call .shuffle() once, and before .batch().")
        if window is None:
            shuffle = Shuffle(seed, plan.default_window(), DEFAULT_MIXED_GROUPS)
        else:
            shuffle = Shuffle(seed, whole_number("window", window))
        return Dataset(replace(plan, shuffle=shuffle, seed=seed))

    def shard(
        self, rank: int | None = None, world_size: int | None = None, even: bool = True
    ) -> Dataset:
        """This rank's contiguous part of each epoch. Every row goes to exactly one rank.

        With `even`, all ranks take the same number of steps: one that would finish early splits a
        batch. Without arguments, the rank comes from torch.distributed, JAX or the launcher.
        """
        if self._plan.shard:
            raise ValueError("Call .shard() once.")
        is_detected = rank is None and world_size is None
        rank, world_size = ranks.detected() if is_detected else (rank, world_size)
        rank, world_size = (
            whole_number("rank", rank, least=0),
            whole_number("world_size", world_size),
        )
        if rank >= world_size:
            raise ValueError(f"The rank must be below the world size: {rank}, {world_size}")
        plan = derived.restarted(self._plan) if self._plan.most_results is not None else self._plan
        return Dataset(replace(plan, shard=ranks.Shard(rank, world_size, even, is_detected)))

    def batch(self, size: int, drop_last: bool = False) -> Dataset:
        """Batches of exactly `size` rows, across file ends. The last is short, or dropped."""
        if self._plan.batch_size:
            raise ValueError("Call .batch() once.")
        return self._with(
            batch_size=whole_number("The batch size", size), drop_last=bool(drop_last)
        )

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
        plan, epoch = self._plan, whole_number("epoch", epoch, least=0)
        cut = passes.whole_cut(plan)

        def one_pass(number: int) -> tuple[Run, Iterator[Table]]:
            run = passes.start(plan, number, cut.ranges)
            if plan.batch_size is None:
                return run, filter(len, passes.results(plan, run))
            return run, chain.from_iterable(
                map(Batches.tables, passes.batches(plan, run, cut, number))
            )

        return Iteration(map(one_pass, count(epoch) if plan.is_endless else [epoch]))

    def __iter__(self) -> Iterator[Table]:
        return self.tables()

    def collect(self) -> Table:
        """All the rows of epoch 0, in memory."""
        plan, rows = self._plan, joined(list(self.blocks()))
        is_view = plan.input.is_borrowed and not (plan.steps or plan.batch_steps)
        return rows if is_view else writable(rows)

    def blocks(self) -> Generator[Table, None, None]:
        """The rows of epoch 0 in one or more tables of any size, which may be read-only."""
        return parts.blocks(finite_plan(self))

    def to_ray(self, workers: int | None = None, **options: Any) -> Any:
        """A lazy `ray.data.Dataset` of epoch 0, in order. Ray's workers run this pipeline.

        The arguments are those of `Ray`.
        """
        from merlin_arrow.integrations.ray import Ray

        return Ray(workers, **options).dataset(self)

    def __repr__(self) -> str:
        rows = counted(self.num_rows, "row")
        return f"<Dataset of {rows} and {counted(len(self.schema), 'column')}>"

    def _with(self, **changes: Any) -> Dataset:
        return Dataset(replace(self._plan, **changes))

    def _then(self, step: steps.Step, schema: Schema | None = None) -> Dataset:
        plan = self._plan
        if plan.most_results is not None and not step.keeps_rows:
            plan = derived.restarted(self._plan)
        schema = step(empty_table(self.schema), ()).schema if schema is None else schema
        added = steps.Select(self.schema.column_names), step
        if plan.batch_steps or (plan.batch_size and isinstance(step, steps.Call)):
            plan = replace(plan, batch_steps=(*plan.batch_steps, *added))
        else:
            plan = replace(plan, steps=(*plan.steps, *added))
        return Dataset(replace(plan, schema=self.schema.having(schema)))

    def _refuse_after_batch(self, verb: str) -> None:
        if self._plan.batch_size:
            raise ValueError(f"Batches have an exact size, so {verb} comes before .batch().")


def finite_plan(data: Dataset) -> Plan:
    if not isinstance(data, Dataset):
        raise TypeError(f"Give a Dataset, not a {type(data).__name__}. See merlin_arrow.dataset.")
    if data._plan.is_endless:
        raise ValueError("The data set repeats without end. Give repeat a count, or a limit.")
    return data._plan
