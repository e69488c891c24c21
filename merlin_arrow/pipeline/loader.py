"""Batches of a data set as a framework's tensors."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, repeat
from typing import Any, NamedTuple, Self

import numpy as np

from merlin_arrow.backends import NUMPY, Array, get_backend
from merlin_arrow.backends.base import require_cpu
from merlin_arrow.errors import DataError
from merlin_arrow.pipeline.batching import dicts, tensor_batches, whole_batches
from merlin_arrow.pipeline.engine import Run, load_kernels
from merlin_arrow.pipeline.iteration import Iteration
from merlin_arrow.pipeline.plan import Plan
from merlin_arrow.schema import DType, Schema, Tags
from merlin_arrow.schema.schema import Names
from merlin_arrow.schema.tags import listed
from merlin_arrow.table import Column, Table
from merlin_arrow.table.nulls import null_error
from merlin_arrow.table.packing import Join, Packing, Ragged
from merlin_arrow.table.tensors import Output, TensorPlan
from merlin_arrow.table.transfer import cast_values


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
        self._plan, self._size, self._epoch = plan, plan.batch_size, 0
        self._backend = get_backend(backend)
        self._backend.check_device(device)
        require_cpu(device, backend)
        self._labels = None if label is None else plan.schema.lookup(listed(label))
        self._label_name = label if isinstance(label, str) and not isinstance(label, Tags) else None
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
        if found := plan.source.first_nulls(refused):
            name, count, place = found
            error = null_error(name, count, note=refused[name])
            error.place = place
            raise error

    @property
    def schema(self) -> Schema:
        return self._plan.schema

    @property
    def epoch(self) -> int:
        """The epoch that the next iteration will be."""
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration this epoch, counted from 0."""
        if operator.index(epoch) < 0:
            raise ValueError(f"An epoch cannot be negative: {epoch}")
        self._epoch = operator.index(epoch)

    def __len__(self) -> int:
        return -(-self._plan.rows // self._size)

    def __iter__(self) -> Iteration[Any]:
        iteration = self._start(self._plan)
        self._epoch += 1
        return iteration

    def peek(self) -> Any:
        """The first batch of the next iteration, without using up that epoch."""
        if not len(self):
            raise DataError("There is no batch to peek at: the loader is empty")
        return next(self._start(replace(self._plan, prefetch=0)))

    @property
    def spec(self) -> Any:
        """A batch's structure, with a `TensorSpec` for each array. Reads no data."""
        outputs = self._tensor_plan().outputs
        streams = {key: iter([spec]) for output in outputs for key, spec in self._specs(output)}
        return next(self._assembled(streams, self._packings(outputs), _ragged_spec))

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
        return f"<Loader of {len(self):,} {self._backend.name} batches of {self._size:,} rows>"

    def _tensor_plan(self) -> TensorPlan:
        # Made anew for each use, because JAX's x64 setting may change between epochs.
        backend, labels = self._backend, self._labels or ()
        return TensorPlan(
            self.schema, lambda _: backend, lambda _: NUMPY, labels=labels, **self._options
        )

    def _start(self, plan: Plan) -> Iteration[Any]:
        tensors, backend, size = self._tensor_plan(), self._backend, self._size
        schema = Schema(output.schema.evolve(parents=()) for output in tensors.outputs)
        # Asked on this thread: JAX's setting may be local to it.
        dtypes = [
            backend.narrowed(c.dtype.storage) if not c.dtype.is_opaque else None for c in schema
        ]
        if self._options["stack"]:
            load_kernels()

        packings = self._packings(tensors.outputs)

        def narrowed(column: Column, dtype: np.dtype[Any] | None) -> Column:
            if dtype is None:
                return column
            name, remedy = column.schema.name, backend.narrowing_remedy
            return Column(column.schema, cast_values(column.layout, dtype, name, remedy))

        def finish(table: Table) -> Table:
            return Table(map(narrowed, tensors.apply(dict(table.items())), dtypes), schema)

        def batches(table: Table) -> Iterator[Any]:
            streams = tensor_batches(table, tensors.outputs, backend, size)
            return self._assembled(streams, packings)

        run = Run(plan, plan.windows(self._epoch), finish)
        tables = whole_batches(run.tables(), size, plan.drop_last)
        iteration = Iteration(run, chain.from_iterable(map(batches, tables)))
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
        count = self._size if self._plan.drop_last or not self._plan.rows % self._size else None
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
