"""One column of rows, held by any framework."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, SupportsIndex

import numpy as np
import pyarrow as pa

from merlin_arrow.backends import NUMPY, Array, Backend, HostArray, Primitives, spans
from merlin_arrow.backends.numpy import HOST
from merlin_arrow.errors import ConversionError
from merlin_arrow.schema import ColumnSchema, Shape
from merlin_arrow.table import transfer
from merlin_arrow.table.arrow_export import export_columns, why_copied
from merlin_arrow.table.conform import conform, declare
from merlin_arrow.table.layout import Layout, slice_rows
from merlin_arrow.table.selection import Indices


def refuse_options(options: dict[str, Any]) -> None:
    """The rule of `__arrow_c_device_array__` for keywords that a producer does not know."""
    if given := [name for name, value in options.items() if value is not None]:
        raise NotImplementedError(f"__arrow_c_device_array__ has no options {given}")


class Traceable:
    """What lets `tf.function` and `tf.nest` see the arrays inside."""

    __slots__ = ()

    def __tf_tracing_type__(self, context: Any) -> Any:
        # What TensorFlow would make of the two methods below, had it not seen `__array__` first.
        from tensorflow.core.function.trace_type import custom_nest_trace_type, from_value

        structure, arrays = self.__tf_flatten__()
        types = tuple(from_value(array, context) for array in arrays)
        return custom_nest_trace_type.CustomNestTraceType(type(self), structure, types)

    def __tf_flatten__(self) -> tuple[Any, tuple[Any, ...]]:
        from merlin_arrow.table.trees import flatten_for_tensorflow

        return flatten_for_tensorflow(self)

    @classmethod
    def __tf_unflatten__(cls, metadata: Any, components: Any) -> Any:
        from merlin_arrow.table.trees import unflatten

        return unflatten(metadata, components)


class Column(Traceable):
    """Values in one framework, the list levels above them, and a `ColumnSchema`.

    Make one with `merlin_arrow.column`.

    >>> import merlin_arrow as ma
    >>> history = ma.column([[1, 2], [], [3]])
    >>> history.values, history.offsets
    (array([1, 2, 3]), array([0, 2, 2, 3]))
    """

    __slots__ = ("copied", "framework", "layout", "schema")

    def __init__(
        self,
        schema: ColumnSchema,
        layout: Layout,
        framework: Backend = NUMPY,
        copied: str | None = None,
    ) -> None:
        self.schema = schema
        self.layout = layout
        self.framework = framework
        self.copied = copied  # why importing had to copy, which `copy=False` then reports

    @property
    def values(self) -> Array:
        """The innermost values, with trailing fixed dimensions. Those under a null are arbitrary.

        Strings, binary and decimals are a flat pyarrow array, whatever the backend.
        """
        return self.layout.values

    @property
    def offsets(self) -> Array | None:
        """Where each row starts, and the last ends, in the level below. None unless ragged."""
        return self.layout.offsets[0] if self.schema.is_ragged else None

    @property
    def shape(self) -> Shape:
        """The schema's shape, with the number of rows first. That is None where it is traced."""
        rows = self.rows
        return Shape((rows if isinstance(rows, int) else None, *self.schema.shape.dims[1:]))

    @property
    def backend(self) -> str:
        """The name of the framework that holds it, such as "torch"."""
        return self.framework.name

    @property
    def device(self) -> str:
        """Where it is: "cpu", or a GPU such as "cuda:0"."""
        array = next(self.layout.arrays(), None)
        return "cpu" if array is None else self.framework.device_of(array)

    @property
    def cuda_index(self) -> int | None:
        """The number of the GPU that it is on, if it is on one."""
        values, offsets, masks = self.layout
        if isinstance(values, pa.Array):
            values = offsets[0] if offsets else next(iter(masks.values()), None)
        return None if values is None else self.framework.cuda_index(values)

    @property
    def rows(self) -> Any:
        """`len`, or in a traced function whatever stands for it."""
        values, offsets, _ = self.layout
        if offsets:
            return self.framework.length(offsets[0]) - 1
        return len(values) if isinstance(values, pa.Array) else self.framework.length(values)

    @property
    def is_concrete(self) -> bool:
        """Whether it holds rows, and not placeholders that a framework is tracing with."""
        backend = self.framework
        return all(
            backend.owns(array) and len(array.shape) and not backend.is_traced(array)
            for array in self.layout.arrays()
        )

    def __len__(self) -> int:
        return int(self.rows)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        dtype = self.schema.dtype
        if self.backend == "torch" and dtype.kind == "uint" and dtype.name != "uint8":
            return Column.to, (
                self.to("numpy"),
                "torch",
                self.device,
            )  # torch cannot unpickle its own
        if self.layout.is_opaque:  # of which Arrow would pickle all that it is a slice of
            layout = self.layout._replace(values=pa.concat_arrays([self.values]))
            return Column, (self.schema, layout, self.framework)
        return super().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        from merlin_arrow.table import display

        return display.as_text(self.leaves(), display.title("Column", self))

    def _repr_html_(self) -> str:
        from merlin_arrow.table import display

        return display.as_html(self.leaves(), display.title("Column", self))

    def described(self, schema: ColumnSchema) -> Column:
        """The same buffers under a schema that is known to fit them."""
        return Column(schema, self.layout, self.framework, self.copied)

    def leaves(self) -> list[Column]:
        """This column, or the columns inside it if it is a struct or map."""
        return [self]

    def apply(self, operation: Callable[..., Layout], *others: Column) -> Column:
        """This column with the layout `operation(primitives, layout, *other layouts)`."""
        layouts = [self.layout, *[other.layout for other in others]]
        if self.framework is NUMPY:
            return Column(self.schema, operation(HOST, *layouts))
        result = transfer.compute(self.framework, self.schema.name, operation, *layouts)
        return Column(self.schema, result, self.framework)

    def slice(self, offset: int = 0, length: int | None = None) -> Column:
        """Up to `length` rows from `offset`, as views where the framework has them."""
        if operator.index(offset) < 0 or (length is not None and operator.index(length) < 0):
            raise IndexError(f"A slice's offset and length cannot be negative: {offset}, {length}")

        def cut(ops: Primitives, layout: Layout) -> Layout:
            rows = layout.rows(ops)
            least = min if isinstance(rows, int) else ops.minimum
            stop = rows if length is None else least(rows, offset + length)
            return slice_rows(ops, layout, least(rows, offset), stop)

        part = self.apply(cut)
        part.copied = self.copied
        return part

    def take(self, indices: Any) -> Column:
        """The rows at `indices`, copied. An index outside 0 to len - 1 raises `IndexError`."""
        return self.take_checked(self.indices(indices))

    def indices(self, given: Any) -> Indices:
        if isinstance(given, Column) and not (given.layout.validity or given.layout.offsets):
            given = given.values
        like, backend = next(self.layout.arrays(), None), self.framework
        is_traced = like is not None and backend.is_traced(like)
        # An array stays on the host if it can be checked there: JAX would wrap a large index.
        if (
            is_traced
            and (isinstance(given, list) or not isinstance(self.rows, int))
            and not backend.owns(given)
        ):
            given = (backend.primitives([like]) or HOST).constant(
                given if len(given) else np.zeros(0, np.int32), like
            )
        return Indices.checked(given, self.rows)

    def take_checked(self, indices: Indices) -> Column:
        layout = indices.take(self.layout, self.framework, self.schema.name)
        return Column(self.schema, layout, self.framework)

    def conformed(self, declared: ColumnSchema, exact: bool = False) -> Column:
        """This column with the tags, dtype and shape declared. Every value and row is checked."""
        wanted = declare(self.schema, declared, self.layout)
        layout = conform(self.layout, self.framework, self.schema, wanted, exact)
        copied = (
            self.copied if wanted.dtype == self.schema.dtype else f"it is cast to {wanted.dtype}"
        )
        return Column(
            transfer.narrowed_schema(wanted, self.framework), layout, self.framework, copied
        )

    def to(
        self,
        backend: Any = None,
        device: Any = None,
        copy: bool | None = None,
        detach: bool = False,
        *,
        non_blocking: bool = False,
    ) -> Column:
        """This column in another framework, or on another device: `.to("torch")`, `.to(device)`.

        `copy=None` shares memory when that is safe, and otherwise copies once. `copy=False`
        raises `CopyError` rather than copy values, and `copy=True` always copies. Leaving a
        framework with gradients attached raises `ConversionError` unless `detach=True`.

        `device` is "cpu", "cuda" or "cuda:1". Without it, a column on a GPU stays there, unless
        it goes to numpy.
        """
        return self.moved(*transfer.destination(backend, device), copy, detach, non_blocking)

    def moved(
        self, target: Backend | None, device: Any, copy: bool | None, detach: bool, no_wait: bool
    ) -> Column:
        holder = target or self.framework
        values, offsets, masks = self.layout
        is_plain = type(values) is np.ndarray and not (offsets or masks or holder.narrows)
        if is_plain and device is None and copy is None:  # the usual case, with nothing to decide
            return Column(self.schema, Layout(holder.adopt(values)), holder)
        if device is None:
            return self._handed_to(holder, copy, detach)
        device = holder.check_device(device)
        if copy is False and not self.layout.is_opaque and self.device != device and len(self):
            raise transfer.refused_copy(self.schema.name, f"it is not on {device}")
        with holder.on(device):
            made = self._handed_to(holder, copy, detach, by_host=device == "cpu")
        return Column(made.schema, transfer.on_device(made.layout, holder, device, no_wait), holder)

    def pin_memory(self) -> Column:
        """Torch tensors in page-locked memory, if there is an accelerator to copy them to."""
        return Column(self.schema, self.layout.map(self.framework.pin), self.framework)

    def _handed_to(
        self, target: Backend, copy: bool | None, detach: bool, by_host: bool = False
    ) -> Column:
        source, name, layout = self.framework, self.schema.name, self.layout
        if copy is False and self.copied and len(self):
            raise transfer.refused_copy(name, self.copied)
        if target is source:
            layout = layout.map(source.detach) if detach else layout
            layout = transfer.copied(layout, source, name) if copy else layout
            if spans.immutable_leases:
                from merlin_arrow.table.lending import unshared

                layout = unshared(layout, source, name, copy)
            return Column(self.schema, layout, source)
        schema = transfer.narrowed_schema(self.schema, target)
        is_on_gpu = source.has_cuda and self.cuda_index is not None
        if is_on_gpu and target.has_cuda and not by_host:
            from merlin_arrow.table.lending import Loan

            self.require_no_gradient(detach)
            loan = Loan(source, target, self.device)
            return Column(schema, loan.layout(layout, self.schema, copy), target)
        host = self.on_host(detach)
        if not host.is_opaque:
            stored = target.narrowed(self.schema.dtype.storage)
            reason = source.why_not_exported(layout.values)
            if copy is False and len(self) and (is_on_gpu or target.default_device() != "cpu"):
                reason = f"it is on {self.device}, and goes to {target.default_device()}"
            if stored != host.values.dtype:
                reason = f"{target.name} holds it as {stored}"
                host = transfer.cast_values(host, stored, name, target.narrowing_remedy)
            if reason and copy is False:
                raise transfer.refused_copy(name, reason)
        return Column(schema, transfer.from_host(host, target, name, copy), target)

    def on_host(self, detach: bool = False) -> Layout:
        """Numpy views of the layout, or copies of one that is on a GPU."""
        self.require_no_gradient(detach)
        return transfer.to_host(self.layout, self.framework)

    def require_no_gradient(self, detach: bool = False) -> None:
        """Raise `ConversionError` if gradients are attached, unless `detach`."""
        if not (detach or self.layout.is_opaque) and self.framework.has_gradient(self.values):
            raise ConversionError(
                f"{self.schema.name!r} has gradients attached, which cannot leave {self.backend}",
                "Pass detach=True to convert the values alone.",
            )

    def exportable(self, copy: bool | None, detach: bool) -> tuple[ColumnSchema, Layout]:
        if copy is None:
            return self.schema, self.on_host(detach)
        host = self._handed_to(NUMPY, copy, detach).layout
        if not copy and (reason := why_copied(self.schema, host)):
            raise transfer.refused_copy(self.schema.name, reason)
        return self.schema, host

    def exported(self, copy: bool | None = None, detach: bool = False) -> tuple[pa.Field, pa.Array]:
        schema, host = self.exportable(copy, detach)
        [result] = export_columns([(schema.evolve(parents=()), host)])
        return result

    def to_arrow(self, *, copy: bool | None = None, detach: bool = False) -> pa.Array:
        """A pyarrow array, sharing contiguous numeric values."""
        return self.exported(copy, detach)[1]

    def to_pandas(self, *, copy: bool | None = None, detach: bool = False) -> Any:
        """A pandas series, with the dtypes of `Table.to_pandas`."""
        from merlin_arrow.frames.pandas import to_series

        return to_series(self, copy, detach)

    def to_polars(self, *, copy: bool | None = None, detach: bool = False) -> Any:
        """A polars series."""
        from merlin_arrow.frames.polars import to_series

        return to_series(self, copy, detach)

    def to_cudf(self, *, copy: bool | None = None, detach: bool = False) -> Any:
        """A cuDF series, with the dtypes of `Table.to_cudf`."""
        from merlin_arrow.frames.cudf import to_series

        return to_series(self, copy, detach)

    def to_pylist(self) -> list[Any]:
        """The rows as Python objects, with None for nulls."""
        rows: list[Any] = self.to_arrow(detach=True).to_pylist()
        return rows

    def __arrow_c_schema__(self) -> Any:
        return self.exported()[0].__arrow_c_schema__()

    def __arrow_c_array__(self, requested_schema: Any = None) -> tuple[Any, Any]:
        field, array = self.exported()
        schema, data = array.__arrow_c_array__(requested_schema)
        return field.__arrow_c_schema__() if requested_schema is None else schema, data

    def __arrow_c_device_array__(self, requested_schema: Any = None, **options: Any) -> Any:
        refuse_options(options)
        if any(leaf.cuda_index is not None for leaf in self.leaves()):
            from merlin_arrow.table.device_export import column_capsules

            return column_capsules(self)
        field, array = self.exported()
        schema, data = array.__arrow_c_device_array__(requested_schema)
        return field.__arrow_c_schema__() if requested_schema is None else schema, data

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return pa.chunked_array([self.to_arrow()]).__arrow_c_stream__(requested_schema)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        from merlin_arrow.table.dense import host_array

        return np.asarray(host_array(self, copy), dtype, copy=False if copy is False else None)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        from merlin_arrow.table.dense import dlpack_capsule

        return dlpack_capsule(self, copy, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        index = self.cuda_index
        return (spans.CPU, 0) if index is None else (spans.CUDA, index)
