"""Running models over batches: each gets tensors of its own, and its outputs become columns."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from merlin_arrow.backends import NUMPY, Array, HostArray, get_backend
from merlin_arrow.backends.memory import aligned_copy
from merlin_arrow.backends.numpy import HOST
from merlin_arrow.backends.registry import imported_backend_of
from merlin_arrow.errors import Error, SchemaError
from merlin_arrow.pipeline import passes
from merlin_arrow.pipeline.batching import Batches, dicts, tensor_batches
from merlin_arrow.pipeline.engine import load_kernels
from merlin_arrow.pipeline.models import Function, Model, ModelSource
from merlin_arrow.pipeline.plan import Plan
from merlin_arrow.pipeline.returned import inferred, owned
from merlin_arrow.pipeline.steps import Key, Map
from merlin_arrow.schema import Schema
from merlin_arrow.schema.schema import Names
from merlin_arrow.table import Column, Table, convert, table
from merlin_arrow.table.empty import empty_table
from merlin_arrow.table.layout import Layout, concat_rows
from merlin_arrow.table.packing import Packing
from merlin_arrow.table.tensors import Output, TensorPlan
from merlin_arrow.table.transfer import FRAMES, cast_values

T = TypeVar("T")
SHARED_OPTIONS = ["device", "columns", "fill", "mask", "ragged", "stack", "nested", "concurrent"]
_MATRIX = "matrix of features"


class ModelFeed:
    """How rows become a model's batches. Planned once; nothing in a batch is shared."""

    def __init__(self, schema: Schema, options: Mapping[str, Any]) -> None:
        self._arguments = schema, options
        self.to, self._device = options["to"], options.get("device")
        stack, columns = options.get("stack"), options.get("columns")
        self._is_matrix = not isinstance(stack, Mapping | None)
        if self._is_matrix:
            columns, stack = stack, {_MATRIX: stack}
        self.schema = schema if columns is None else schema.select(schema.lookup(columns))
        if self.to in FRAMES:
            if odd := options.keys() & {"device", "fill", "mask", "ragged", "stack", "nested"}:
                raise TypeError(f"{sorted(odd)} cannot be used with {self.to!r}")
            return
        backend = self._backend = get_backend(self.to)
        self._device = None if self._device is None else backend.check_device(self._device)
        self._rules = {"fill": options.get("fill"), "mask": options.get("mask", ()), "stack": stack}
        self._tensors = TensorPlan(self.schema, lambda _: backend, lambda _: NUMPY, **self._rules)
        outputs = self._tensors.outputs
        self._flat = Schema(output.schema.evolve(parents=()) for output in outputs)
        ragged, nested = options.get("ragged", "offsets"), options.get("nested", False)
        self._packing = Packing(self.schema, outputs, lambda _: backend, ragged, nested)
        if self._is_matrix and len(outputs) > 1:
            raise TypeError("One matrix has no place for a mask. Give stack as a dict.")
        if stack:
            load_kernels()

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelFeed, self._arguments

    def batches(self, given: Table, size: int) -> Iterator[Any]:
        """`given` holds a whole number of batches, or no rows."""
        rows = Table([given[name] for name in self.schema.column_names], self.schema)
        if self.to in FRAMES:
            parts = Batches(rows, size).tables() if size else [rows]
            return (convert(part, self.to, copy=True) for part in parts)
        outputs, backend = self._tensors.outputs, self._backend
        if size:
            solid = map(self._own, outputs, self._tensors.apply(dict(rows.items())))
            streams = tensor_batches(Table(solid, self._flat), outputs, backend, size)
        else:
            arrays = rows.to(self.to).to_dict(**self._rules)
            streams = {key: iter([array]) for key, array in arrays.items()}
        if self._device is not None:
            streams = {key: map(self._moved, arrays) for key, arrays in streams.items()}
        flat = dicts(streams, self._packing.keys)
        return map(operator.itemgetter(_MATRIX) if self._is_matrix else self._packing, flat)

    def _own(self, output: Output, column: Column) -> Column:
        layout, backend = column.layout, self._backend
        if not output.is_stack:
            layout = layout.map(aligned_copy)
        if backend.narrows and not layout.is_opaque:
            dtype = backend.narrowed(layout.values.dtype)
            layout = cast_values(layout, dtype, output.source, backend.narrowing_remedy)
        return Column(column.schema, layout)

    def _moved(self, array: Array) -> Array:
        backend = self._backend
        return backend.move(array, self._device, False) if backend.owns(array) else array


class Scorer:
    """One model over tables that have its columns."""

    def __init__(self, name: str, source: ModelSource, schema: Schema, options: Mapping[str, Any]):
        self.name, self._source, self.feed = name, source, ModelFeed(schema, options)
        self._is_shared = bool(options.get("concurrent"))
        self._maker = f"The model {name!r}"
        self.schema = Schema.of(options.get("schema", ()))
        self._declared = frozenset(self.schema.column_names)

    def find_schema(self, first: Callable[[], Table]) -> None:
        if not self.schema:
            [result] = self._results(first(), len(first()), self._columns)
            self.schema, _ = inferred(result, Schema(), None, self._maker)
            return
        for column in self.schema:
            if not f"{column.name}.".startswith(f"{self.name}."):
                raise SchemaError(
                    f"The schema of the model {self.name!r} has a column {column.name!r}",
                    f"Name its output {self.name!r}, or the outputs in a dict '{self.name}.key'.",
                )
            if column.dtype.kind == "unknown":
                raise SchemaError(f"The schema of {column.name!r} needs a dtype")
        blank = table(empty_table(self.schema).to_arrow(), self.schema)
        fields = {name.removeprefix(f"{self.name}."): column for name, column in blank.items()}
        self.schema = (blank if blank.schema.get(self.name) else table({self.name: fields})).schema

    def __call__(self, given: Table, size: int) -> list[Column]:
        whole = len(given) // size * size
        parts = [given[:whole], given[whole:]] if 0 < whole < len(given) else [given]
        results = [
            layouts
            for part in parts
            for layouts in self._results(part, min(size, len(part)), self._layouts)
        ]
        by_column = zip(self.schema, *results, strict=True)
        return [Column(column, concat_rows(HOST, *layouts)) for column, *layouts in by_column]

    def _results(self, given: Table, size: int, keep: Callable[[Any, int], T]) -> list[T]:
        """`keep` copies a result while the model, which may reuse its memory, is still ours."""
        try:
            batches = self.feed.batches(given, size)
            with self._source.borrowed(self._is_shared) as function, _inference(function):
                return [keep(function(batch), size) for batch in batches]
        except Exception as error:
            error.add_note(f"Raised while scoring with the model {self.name!r}.")
            raise

    @cached_property
    def _dense(self) -> tuple[object, ...] | None:
        """The dtype and the shape of a row, if the output is one array of numbers."""
        column = self.schema.get(self.name)
        if column is None or column.is_ragged or column.dtype.kind not in ("float", "int", "uint"):
            return None
        return column.dtype.storage, *column.shape.as_tuple[1:]

    def _layouts(self, result: Any, rows: int) -> list[Layout]:
        # Making a table of it would take longer than a small model does.
        host = _dense_view(result) if self._dense else None
        is_same = host is not None and (host.dtype, *host.shape[1:]) == self._dense
        if host is not None and is_same and host.shape[:1] == (rows,):
            return [Layout(host.copy())]
        checked = owned(self._columns(result, rows), self.schema, self._declared, self._maker)
        return [column.layout for column in checked.columns]

    def _columns(self, result: Any, rows: int) -> Table:
        if isinstance(result, tuple) and hasattr(result, "__match_args__"):  # such as torch.topk's
            result = dict(zip(result.__match_args__, result, strict=True))
        try:
            made = table({self.name: result}).to("numpy", detach=True)
        except Error as error:
            error.row = None  # which counts from this batch, not from the rows that were given
            raise
        if len(made) != rows:
            raise SchemaError(
                f"{self._maker} was given {rows:,} rows and returned {len(made):,}",
                "Return one score, embedding or list for each row.",
            )
        return made

    def __str__(self) -> str:
        return f"{self.name} = {self._source} in {self.feed.to}"


def _dense_view(array: Any) -> HostArray | None:
    if type(array) is np.ndarray:
        return array
    backend = imported_backend_of(array)
    is_plain = backend is not None and backend is not NUMPY and backend.is_plain(array)
    return backend.to_numpy(array) if backend and is_plain else None


def _inference(function: Function) -> AbstractContextManager[Any]:
    """torch keeps its mode by thread, so the caller's own `no_grad` would not reach a model."""
    if sys.modules.get("torch") is None:
        return nullcontext()
    torch = get_backend("torch").lib  # which waits, if another model is still importing it
    module = getattr(function, "__self__", function)
    if isinstance(module, torch.nn.Module) and getattr(module, "training", False):
        raise ValueError(
            "The torch module is in training mode, in which dropout and batch norm would change "
            "its scores. Call .eval() on it."
        )
    context: AbstractContextManager[Any] = torch.no_grad()
    return context


@dataclass(frozen=True)
class Scorers:
    """A function from rows to the outputs of every model."""

    each: tuple[Scorer, ...]
    size: int | None
    """The most rows that a model gets at once."""

    def __call__(self, given: Table) -> list[Column]:
        size = self.size or len(given)
        return [column for scorer in self.each for column in scorer(given, size)]


@dataclass(frozen=True)
class Predict(Map):
    """Its `schema` is the columns `kept`, and then the outputs."""

    function: Scorers
    kept: tuple[str, ...]

    is_random = False
    needs_one_batch = shows_table = False

    def __call__(self, given: Table, key: Key) -> Table:
        if not len(given):
            return empty_table(self.schema)
        kept = [given[name] for name in self.kept if name in given]
        is_whole = len(kept) == len(self.kept)
        return Table([*kept, *self.function(given)], self.schema if is_whole else None)

    def needs(self, names: set[str]) -> set[str]:  # type: ignore[override]
        fed = (scorer.feed.schema.column_names for scorer in self.function.each)
        return names.intersection(self.kept).union(*fed)

    def all_given(self) -> set[str]:
        return self.needs(set(self.kept))

    def changes(self, name: str) -> bool:
        return name not in self.kept

    def __str__(self) -> str:
        return f"predict {', '.join(map(str, self.function.each))}"


def predict_step(
    plan: Plan, models: Any, to: Any, keep: Names | None, options: Mapping[str, Any]
) -> Predict:
    if not isinstance(models, Mapping) or not models or {type(x) for x in models} != {str}:
        raise TypeError('Give the models as a dict by name, such as {"score": model}.')
    targets = to if isinstance(to, Mapping) else dict.fromkeys(models, to)
    if unknown := targets.keys() - models.keys():
        raise ValueError(f"to= names {sorted(unknown)}, but the models are {list(models)}")
    if unknown := options.keys() - SHARED_OPTIONS:
        raise TypeError(f"predict has no options {sorted(unknown)}, only {SHARED_OPTIONS}")
    options = {key: value for key, value in options.items() if value is not None}
    kept = plan.schema.select_by_name(
        plan.schema.column_names if keep is None else plan.schema.lookup(keep)
    )
    scorers = []
    for name, given in models.items():
        if name in kept:
            raise SchemaError(
                f"The model {name!r} has the name of a column",
                "Name it otherwise, or leave the column out of keep=.",
            )
        model = given if isinstance(given, Model) else Model(given)
        chosen = {"to": targets.get(name, "numpy"), **options, **model.options}
        scorers.append(Scorer(name, model.source, plan.schema, chosen))
    first = cache(lambda: passes.sample(plan))
    for scorer in scorers:
        scorer.find_schema(first)
    schema = plan.schema.having(chain(kept, *(scorer.schema for scorer in scorers)))
    function = Scorers(tuple(scorers), plan.batch_size)
    return Predict(function, schema, frozenset(), tuple(kept.column_names))
