"""Batches of a data set as a framework's tensors."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice, repeat
from typing import Any, NamedTuple, Self

from merlin_arrow.backends import NUMPY, Array, get_backend
from merlin_arrow.errors import DataError, StateError
from merlin_arrow.pipeline import passes, shares
from merlin_arrow.pipeline.batching import Batches, dicts, tensor_batches
from merlin_arrow.pipeline.engine import Run, load_kernels
from merlin_arrow.pipeline.feed import DeviceFeed, loader_device
from merlin_arrow.pipeline.finishing import Finisher
from merlin_arrow.pipeline.iteration import Count, Iteration
from merlin_arrow.pipeline.plan import Plan
from merlin_arrow.pipeline.progress import Position, Progress, from_state, to_state
from merlin_arrow.pipeline.ranks import check_unchanged
from merlin_arrow.pipeline.shares import Cut
from merlin_arrow.schema import DType, Schema, Tags
from merlin_arrow.schema.schema import Names
from merlin_arrow.schema.tags import listed
from merlin_arrow.table.nulls import null_error
from merlin_arrow.table.packing import Join, Packing, Ragged
from merlin_arrow.table.tensors import Output, TensorPlan


class TensorSpec(NamedTuple):
    """An array's shape, with None where it varies by batch, and its dtype in the framework."""

    shape: tuple[int | None, ...]
    dtype: Any


class Loader:
    """An iterable of batches; each new iteration is the next epoch. Made by `Dataset.loader`.

    Batches belong to the caller: keeping or editing one changes no other. They are views of
    their window, so a tensor that is kept holds on to that column of the window.
    """

    def __init__(
        self,
        plan: Plan,
        backend: str,
        device: Any,
        label: Names | None,
        fill: Any,
        mask: Names,
        ragged: Ragged,
        stack: Mapping[str, Names] | None,
        nested: bool,
    ) -> None:
        if plan.batch_size is None:
            raise ValueError("A loader needs a batch size. Call .batch(size) before .loader().")
        self._plan, self._size, self._progress = plan, plan.batch_size, Progress()
        self._count: Count | None = Count()  # None while a wrapper, which reads ahead, iterates
        self._backend = get_backend(backend)
        self._device = loader_device(plan, self._backend, device)
        self._labels = None if label is None else plan.schema.lookup(listed(label))
        self._label_name = label if isinstance(label, str) and not isinstance(label, Tags) else None
        if not isinstance(stack, Mapping | None):
            raise TypeError(f'stack must be a dict, as in {{"dense": names}}, not {stack!r:.40}')
        self._options: dict[str, Any] = {
            "fill": dict(fill) if isinstance(fill, Mapping) else fill,
            "mask": listed(mask),
            "stack": {name: listed(members) for name, members in (stack or {}).items()},
        }
        self._live: weakref.WeakSet[Iteration[Any]] = weakref.WeakSet()
        self._ragged, self._nested = ragged, nested
        tensors = self._tensor_plan()
        self._packings(tensors.outputs)
        refused = tensors.refused
        steps, is_all = (*plan.steps, *plan.batch_steps), plan.head is None and not plan.passes
        as_read = [
            name
            for name in refused
            if is_all and plan.base.get(name) and not any(step.changes(name) for step in steps)
        ]
        if found := plan.input.first_nulls(as_read):
            name, count, place = found
            error = null_error(name, count, note=refused[name])
            error.place = place
            raise error

    @property
    def schema(self) -> Schema:
        """Of the data set's columns, labels included. `spec` describes a batch's arrays."""
        return self._plan.schema

    @property
    def epoch(self) -> int:
        """The epoch that the next iteration will be."""
        return int(self._following().epoch)

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration this epoch, from 0. One that is about to resume still does."""
        if operator.index(epoch) < 0:
            raise ValueError(f"An epoch cannot be negative: {epoch}")
        following = self._following()
        self._progress.move_to(
            following if following.epoch == epoch else Position(operator.index(epoch))
        )

    def _following(self) -> Position:
        with self._progress.record() as record:
            position: Position = record["next"]
            return position

    def __len__(self) -> int:
        """The steps in a whole epoch."""
        if not self._plan.has_length:
            raise TypeError("The number of rows is not known, so the loader has no length")
        return self._steps(Position())

    def __bool__(self) -> bool:
        return True

    def _steps(self, position: Position) -> int:
        cut = self._cut(position)
        return int(cut.full) + len(cut.tail)

    def _cut(self, position: Position, lane: int = 0, lanes: int = 1) -> Cut:
        plan = self._plan
        if not plan.is_counted:
            return passes.whole_cut(plan)
        return shares.cut(plan.positions, position.under(plan.deal), plan.rank, lane, lanes)

    def __iter__(self) -> Iteration[Any]:
        count = Count()

        def begin() -> Position:
            self._count = count
            return self._progress.begin()

        return self._start(self._plan, begin, count)

    def peek(self) -> Any:
        """The first batch of the next iteration, without using up that epoch."""
        batch = next(self._start(replace(self._plan, prefetch=0), self._following), None)
        if batch is None:
            raise DataError("There is no batch to peek at: the loader is empty")
        return batch

    def state_dict(self, steps: int | None = None) -> dict[str, Any]:
        """Where the loader is, as small JSON that is the same on all ranks.

        It counts the batches delivered. Behind `as_torch_dataset` or `as_tf_dataset`, which read
        ahead, `steps` must say how many were taken from the current iteration.
        """
        plan, count = self._plan, self._count
        self._require_length()
        with self._progress.record() as record:
            current, following, is_done = record["current"], record["next"], record.get("is_done")
        if steps is None and count is None:
            raise StateError(
                "The loader is behind a wrapper that reads ahead",
                "Pass steps=, the number of batches taken from the current iteration.",
            )
        if steps is not None and operator.index(steps) < 0:
            raise ValueError(f"steps cannot be negative: {steps}")
        if steps == 0 and current and is_done:
            raise StateError(
                f"steps=0 may mean epoch {current.epoch} or {following.epoch}",
                "Call set_epoch first, or give the steps of the epoch that has ended.",
            )
        if steps is None and count is not None:
            current, steps = (
                (None, 0) if count.is_finished or not current else (current, count.steps)
            )
        return to_state((current or following).after(operator.index(steps or 0), plan), plan)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration continue from `state`, also with other ranks or batches."""
        self._require_length()
        self._progress.move_to(from_state(state, self._plan))

    def _require_length(self) -> None:
        if not self._plan.is_counted:
            raise StateError(
                "The number of rows is not known, so there is no position to resume from",
                "Filter by an expression, or call .cache() after the function or generator.",
            )
        if self._plan.is_endless and self._plan.deal.world_size > 1 and not self._plan.deal.even:
            raise StateError(
                "Ranks that repeat without end in unequal steps drift into different epochs",
                "Leave out even=False, or give repeat a count.",
            )

    def as_torch_dataset(self) -> Any:
        """An `IterableDataset` of these batches, for `DataLoader(..., batch_size=None)`."""
        from merlin_arrow.integrations.torch import TorchDataset

        self._progress.share()
        self._plan.input.weights(())  # fills a cache, which forked workers then share
        if self._plan.shuffle:
            load_kernels()  # or else each of them would, in each epoch
        self._count = None
        return TorchDataset(self)

    def as_tf_dataset(self) -> Any:
        """A `tf.data.Dataset` of these batches. Each iteration of it is the next epoch."""
        from merlin_arrow.integrations.tensorflow import to_dataset

        if self._backend.name != "tensorflow":
            raise ValueError('as_tf_dataset needs .loader("tensorflow").')
        if self._device is not None:
            raise ValueError("tf.data works on the CPU. Leave out device=, or iterate the loader.")
        self._count, plan = None, self._plan
        return to_dataset(self, self._steps(self._following()) if plan.has_length else None)

    def behind_wrapper(
        self, lane: int = 0, lanes: int = 1, token: str | None = None, is_flat: bool = False
    ) -> Iterator[Any]:
        """Every `lanes`th batch from `lane`; if `is_flat`, as numpy arrays that `packed` takes."""
        plan, self._count = self._plan, None
        if token is not None and self._device is not None:
            raise ValueError(
                f"DataLoader's workers cannot make batches on {self._device}. "
                "Use no workers: the loader has its own threads."
            )
        if lanes > 1 and plan.is_stream:
            raise ValueError("Each worker would run the generator. Use no workers, or .cache().")
        if lanes > 1 and not plan.threads:
            plan = replace(plan, threads=max(1, plan.thread_count // lanes))
        begin = partial(self._progress.begin, lane, token)
        if plan.is_counted:
            yield from self._start(plan, begin, None, lane, lanes, is_flat)
        else:
            yield from islice(self._start(plan, begin, is_flat=is_flat), lane, None, lanes)
        with self._progress.record() as record:
            record["is_done"] = True

    @property
    def spec(self) -> Any:
        """A batch's structure, with a `TensorSpec` for each array. Reads no data."""
        return self.packed(self.flat_spec, _ragged_spec)

    @property
    def flat_spec(self) -> dict[str, TensorSpec]:
        return dict(pair for output in self._tensor_plan().outputs for pair in self._specs(output))

    @property
    def ragged_keys(self) -> list[str]:
        """Those of `flat_spec` whose length the size of a batch does not settle."""
        ragged = (output for output in self._tensor_plan().outputs if output.offsets_keys)
        return [key for x in ragged for key in (x.values_key, *x.offsets_keys[1:])]

    def packed(self, arrays: Mapping[str, Any], join: Join | None = None) -> Any:
        """A batch from the arrays of `flat_spec`."""
        streams = {key: iter([array]) for key, array in arrays.items()}
        return next(self._assembled(streams, self._packings(self._tensor_plan().outputs), join))

    def close(self) -> None:
        """Stop any unfinished iteration and free its threads and memory, as dropping it does."""
        for iteration in list(self._live):
            iteration.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_live"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _live=weakref.WeakSet())

    def __repr__(self) -> str:
        place = f" on {self._device}" if self._device else ""
        return f"<Loader of {self._backend.name} batches of {self._size:,} rows{place}>"

    def _tensor_plan(self) -> TensorPlan:
        # Made anew for each use, because JAX's x64 setting may change between epochs.
        backend, labels = self._backend, self._labels or ()
        return TensorPlan(
            self.schema, lambda _: backend, lambda _: NUMPY, labels=labels, **self._options
        )

    def _start(
        self,
        plan: Plan,
        begin: Callable[[], Position],
        count: Count | None = None,
        lane: int = 0,
        lanes: int = 1,
        is_flat: bool = False,
    ) -> Iteration[Any]:
        """`begin` is called for the first batch, so an unused iterator costs no epoch."""
        if plan.shard:
            check_unchanged(plan.shard)
        tensors, backend = self._tensor_plan(), self._backend
        finish, packings = Finisher(tensors, backend), self._packings(tensors.outputs)
        feed = None
        if self._device is not None:
            names = tuple(plan.schema.column_names)
            form = backend.name, names, repr((self._options, self._labels)), finish.dtypes
            feed = DeviceFeed(backend, self._device, tensors.outputs, finish, form)

        def one_pass(cut: Cut, epoch: int) -> tuple[Run, Iterator[Any]]:
            if feed:
                run, chunks = feed.epoch(plan, cut, epoch)
                return run, chain.from_iterable(map(self._assembled, chunks, repeat(packings)))
            run = passes.start(plan, epoch, cut.ranges, finish)
            whole = passes.batches(plan, run, cut, epoch, finish)
            return run, chain.from_iterable(map(handed_over, whole))

        def handed_over(batches: Batches) -> Iterator[Any]:
            holder = NUMPY if is_flat else backend
            streams = tensor_batches(batches.table, tensors.outputs, holder, batches.size)
            return dicts(streams, list(streams)) if is_flat else self._assembled(streams, packings)

        def epochs(lane: int) -> Iterator[tuple[Run, Iterator[Any]]]:
            position = begin()
            while True:
                cut, epoch = self._cut(position, lane, lanes), position.epoch
                if (
                    cut.full
                    or cut.tail
                    or not plan.is_endless
                    or not len(self._cut(Position()).ranges)
                ):
                    yield one_pass(cut, epoch)
                if not plan.is_endless:
                    return
                lane = (lane - self._steps(position)) % lanes if lanes > 1 else 0
                position = Position(epoch + 1)
                self._progress.reach(position.epoch)

        iteration = Iteration(epochs(lane), count)
        self._live.add(iteration)
        return iteration

    def _packings(self, outputs: Sequence[Output]) -> list[Packing]:
        """For the features, and for the labels."""
        labels = self._labels or ()
        return [
            Packing(
                self.schema,
                [output for output in outputs if (output.source in labels) == is_label],
                lambda _: self._backend,
                self._ragged,
                self._nested,
            )
            for is_label in (False, True)
        ]

    def _assembled(
        self, streams: dict[str, Iterator[Array]], packings: list[Packing], join: Join | None = None
    ) -> Iterator[Any]:
        def packed(packing: Packing) -> Iterator[Any]:
            flat = dicts(streams, packing.keys)
            return flat if packing.is_flat else map(packing, flat, repeat(join))

        features, labels = packings
        if self._labels is None:
            return packed(features)
        name = self._label_name
        if name is not None and labels.keys == [name]:
            return zip(packed(features), streams[name], strict=False)
        is_one = labels.roots == [name]
        label = map(operator.itemgetter(name), packed(labels)) if is_one else packed(labels)
        return zip(packed(features), label, strict=False)

    def _specs(self, output: Output) -> Iterator[tuple[str, TensorSpec]]:
        shape = output.schema.shape
        cuts = self._cut(Position()), self._cut(self._following())
        is_full = self._plan.is_counted and not any(cut.tail for cut in cuts)
        count = self._size if self._plan.drop_last or is_full else None
        for key, dim in zip(output.offsets_keys, shape.dims[1:], strict=False):
            length = None if count is None else count + 1
            yield key, TensorSpec((length,), self._backend.native_dtype(DType("int64")))
            count = count * dim.min if count is not None and dim.is_fixed else None
        count = None if shape.is_ragged else count
        dtype = self._backend.native_dtype(output.schema.dtype)
        yield output.values_key, TensorSpec((count, *output.trailing), dtype)


def _ragged_spec(output: Output, values: TensorSpec, offsets: list[TensorSpec]) -> TensorSpec:
    [ends] = offsets[0].shape
    inner = (dim.min if dim.is_fixed else None for dim in output.schema.shape.dims[1:])
    return TensorSpec((ends and ends - 1, *inner), values.dtype)
