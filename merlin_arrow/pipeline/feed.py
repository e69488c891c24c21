"""A loader's batches on a device.

Worker threads put a chunk of batches there at a time, on a stream of their own, and wait for it.
So the caller's thread waits for no copy that was started in time, and only hands out the parts.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, NoReturn

from merlin_arrow.backends import Array, Backend
from merlin_arrow.backends.numpy import HOST
from merlin_arrow.pipeline import derived, passes
from merlin_arrow.pipeline.assembly import Finish
from merlin_arrow.pipeline.batching import Batches, joined, tensor_batches
from merlin_arrow.pipeline.chunks import Joined, array_bytes, chunks, joined_arrays
from merlin_arrow.pipeline.engine import Run
from merlin_arrow.pipeline.inputs.resident import ResidentInput, RowNumbers
from merlin_arrow.pipeline.plan import Plan
from merlin_arrow.pipeline.shares import Cut
from merlin_arrow.table import Table
from merlin_arrow.table.layout import Layout, take_rows
from merlin_arrow.table.tensors import Output

CHUNKS_AHEAD = 2

Streams = dict[str, Iterator[Array]]


def loader_device(plan: Plan, backend: Backend, device: Any) -> str | None:
    """The device to which a loader has to bring its batches. None leaves that to the framework."""
    if isinstance(plan.input, ResidentInput):
        cached = backend.check_device(plan.input.device)
        if device is not None and backend.check_device(device) != cached:
            raise ValueError(f"The data set is cached on {cached}, and not on {device}.")
        return cached
    if device is None:
        return backend.default_device() if backend.name == "cupy" else None
    name = backend.check_device(device)
    return None if name == "cpu" == backend.default_device() else name


class DeviceChunk(NamedTuple):
    """Batches that are ready."""

    wholes: list[Array]
    parts: dict[str, Sequence[Array]]
    """For each key, its array in each batch. They lie in `wholes`."""
    rest: Batches
    """The columns that are still on the host, to be cut there."""


class Resident(NamedTuple):
    """All the rows of a data set, finished."""

    layouts: list[Layout]
    rest: Table
    row_bytes: float


class DeviceFeed:
    """The batches of one iteration. `finish` makes the columns `outputs`, which `form` names."""

    def __init__(
        self,
        backend: Backend,
        device: str,
        outputs: Sequence[Output],
        finish: Finish,
        form: Hashable,
    ) -> None:
        self._copier, self._finish, self._form = backend.copier(device), finish, form
        self._sent: list[Output] = []
        self._rest: list[Output] = []
        for output in outputs:
            is_cut_there = self._copier.takes_ragged or not output.schema.is_ragged
            is_sent = is_cut_there and not output.schema.dtype.is_opaque
            (self._sent if is_sent else self._rest).append(output)

    def epoch(self, plan: Plan, cut: Cut, epoch: int) -> tuple[Run, Iterator[Streams]]:
        """The pass, which the caller must close, and each chunk's streams of arrays."""
        weigh: Callable[[Table], float] = array_bytes
        finish: Finish | None = self._finish
        prepare: Callable[[Batches], DeviceChunk] = self._copied
        if isinstance(plan.input, ResidentInput) and not (plan.steps or plan.batch_steps):
            form = self._form, self._copier.device, plan.head
            held = plan.input.kept(form, partial(self._resident, plan))
            numbers = RowNumbers(plan.input)
            plan = replace(plan, input=numbers, base=numbers.schema, schema=numbers.schema)
            finish, prepare = None, partial(self._gathered, held)
            weigh = lambda rows: len(rows) * held.row_bytes  # noqa: E731
        run = passes.start(plan, epoch, cut.ranges, finish)
        parts = partial(chunks, most=self._copier.most_batches, weigh=weigh)
        each = chain.from_iterable(map(parts, passes.batches(plan, run, cut, epoch, finish)))
        return run, map(self._streams, run.mapped(_works(prepare, each), CHUNKS_AHEAD))

    def _copied(self, batches: Batches) -> DeviceChunk:
        table, size = batches
        arrays: dict[str, Joined] = {}
        for output in self._sent:
            arrays |= joined_arrays(HOST, table[output.schema.name].layout, output, size)
        with self._copier.working():
            sent = self._copier.send([whole.array for whole in arrays.values()])
            arrays = {k: Joined(x, arrays[k].lengths) for k, x in zip(arrays, sent, strict=True)}
            return self._chunk(arrays, Batches(self._left_on_host(table), size))

    def _resident(self, plan: Plan) -> Resident:
        rows = derived.in_order(plan)
        with closing(passes.start(rows, 0, passes.whole_cut(rows).ranges, self._finish)) as run:
            blocks = list(run.tables())
        if not blocks:
            return Resident([], Table([]), 0)
        layouts = []
        with self._copier.working():
            for output in self._sent:  # one at a time, so that the host never holds all twice
                name = output.schema.name
                column = joined([Table([block[name]]) for block in blocks])[name]
                layouts.append(column.layout.map(self._copier.put))
        rest = joined(list(map(self._left_on_host, blocks)))
        return Resident(layouts, rest, sum(map(array_bytes, blocks)) / sum(map(len, blocks)))

    def _gathered(self, held: Resident, batches: Batches) -> DeviceChunk:
        numbers, size, ops = batches.table["row"].values, batches.size, self._copier.ops
        arrays: dict[str, Joined] = {}
        with self._copier.working():
            rows = ops.constant(numbers, held.layouts[0].values) if held.layouts else None
            for layout, output in zip(held.layouts, self._sent, strict=True):
                arrays |= joined_arrays(ops, take_rows(ops, layout, rows), output, size)
            rest = held.rest.take(numbers) if self._rest else held.rest
            return self._chunk(arrays, Batches(rest, size))

    def _left_on_host(self, table: Table) -> Table:
        return Table([table[output.schema.name] for output in self._rest])

    def _chunk(self, arrays: dict[str, Joined], rest: Batches) -> DeviceChunk:
        parts = {key: self._copier.split(*whole) for key, whole in arrays.items()}
        return DeviceChunk([whole.array for whole in arrays.values()], parts, rest)

    def _streams(self, chunk: DeviceChunk) -> Streams:
        streams: Streams = {key: iter(parts) for key, parts in chunk.parts.items()}
        if streams:  # every batch draws on every stream, so one can speak for all
            key = next(iter(streams))
            streams[key] = self._copier.guarded(chunk.wholes, streams[key])
        if self._rest:
            table, size = chunk.rest
            texts = {x.values_key for x in self._rest if x.schema.dtype.is_opaque}
            with self._copier.backend.on(self._copier.device):
                cut = tensor_batches(table, self._rest, self._copier.backend, size)
            streams |= {key: x if key in texts else self._moved(x) for key, x in cut.items()}
        return streams

    def _moved(self, arrays: Iterator[Array]) -> Iterator[Array]:
        backend, device = self._copier.backend, self._copier.device
        while True:
            with backend.on(device):
                array = next(arrays, None)
            if array is None:
                return
            yield backend.move(array, device, False)


def _works(
    prepare: Callable[[Batches], DeviceChunk], each: Iterator[Batches]
) -> Iterator[Callable[[], DeviceChunk]]:
    """An error in reading ahead waits its turn, so that the batches before it are delivered."""
    try:
        yield from map(partial(partial, prepare), each)
    except Exception as error:
        yield partial(_raise, error)


def _raise(error: Exception) -> NoReturn:
    raise error
