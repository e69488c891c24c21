"""A model for `Dataset.predict`: how it is loaded, and what it is given."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

from merlin_arrow.pipeline.steps import name_of
from merlin_arrow.schema.schema import Names
from merlin_arrow.table.packing import Ragged

Function = Callable[[Any], Any]


class Model:
    """A callable for `Dataset.predict`, with options of its own.

    Give the `function`, or `load`, which returns it and is called once in each process that needs
    it. It gets the `columns` (names or tags; by default all) as a dict of the arrays of `to`, with
    the options of `Dataset.loader`. If `stack` is names or a tag, it gets that one matrix instead.

    It is called by one thread at a time, unless `concurrent=True`. A `schema` of all its outputs
    spares the call on the first batch that would otherwise find them.
    """

    def __init__(
        self,
        function: Function | None = None,
        *,
        load: Callable[[], Function] | None = None,
        to: str | None = None,
        device: Any = None,
        columns: Names | None = None,
        fill: Any = None,
        mask: Names | None = None,
        ragged: Ragged | None = None,
        stack: Mapping[str, Names] | Names | None = None,
        nested: bool | None = None,
        concurrent: bool | None = None,
        schema: Any = None,
    ) -> None:
        if (function is None) == (load is None):
            raise TypeError("Give a model's function, or load=, a function that returns it.")
        self.source = Source(_callable(load if function is None else function), function is None)
        given = {
            "to": to,
            "device": device,
            "columns": columns,
            "fill": fill,
            "mask": mask,
            "ragged": ragged,
            "stack": stack,
            "nested": nested,
            "concurrent": concurrent,
            "schema": schema,
        }
        self.options = {key: value for key, value in given.items() if value is not None}

    def __repr__(self) -> str:
        return f"<Model {self.source}>"


class Source:
    """A model's function in this process. What was loaded is left out of a pickle."""

    def __init__(self, given: Callable[..., Any], is_loader: bool) -> None:
        self._given, self._is_loader = given, is_loader
        self._function: Function | None = None if is_loader else given
        self._locks: dict[int, threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Source, (self._given, self._is_loader)

    def __str__(self) -> str:
        # Not the repr of a model, which can be pages long.
        name = name_of(self._given)
        return type(self._given).__qualname__ if "\n" in name else name

    @contextmanager
    def borrowed(self, is_shared: bool) -> Iterator[Function]:
        # By process, because a fork can happen while another thread has the lock.
        lock = self._locks.setdefault(os.getpid(), threading.Lock())
        if self._function is None:
            with lock:
                if self._function is None:
                    self._function = _callable(self._given())
        with nullcontext() if is_shared else lock:
            yield self._function


def _callable(given: Any) -> Callable[..., Any]:
    if not callable(given):
        raise TypeError(
            f"A model must be callable, and a {type(given).__name__} is not. "
            "Give a method of it, such as its predict."
        )
    function: Callable[..., Any] = given
    return function
