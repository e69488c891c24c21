"""Running a pipeline on a Ray cluster. Ray Data schedules its parts, and retries them."""

from __future__ import annotations

import math
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa

from merlin_arrow.backends.base import import_framework
from merlin_arrow.metrics.evaluator import Empty, Evaluator
from merlin_arrow.pipeline import parts
from merlin_arrow.pipeline.dataset import Dataset, finite_plan, whole_number
from merlin_arrow.pipeline.inputs.memory import MemoryInput
from merlin_arrow.pipeline.inputs.ray_data import Form, RayStream, in_order
from merlin_arrow.pipeline.inputs.synthetic import empty_table
from merlin_arrow.pipeline.plan import Plan
from merlin_arrow.pipeline.shares import Cut
from merlin_arrow.pipeline.steps import Call
from merlin_arrow.schema.schema import Names
from merlin_arrow.schema.tags import listed
from merlin_arrow.table import Table

T = TypeVar("T")
Job = Callable[[Iterator[Table]], Iterator[pa.Table]]


class Ray:
    """The workers of the cluster that `ray.init` has joined, as a place to run a `Dataset`.

    There are at most `workers`, by default as many as fit. Each reads parts of about
    `rows_per_task` rows for itself, and loads each model once. `options` go to Ray for each worker:
    `num_cpus`, `num_gpus`, `memory`, `resources`, `runtime_env` and the like.
    """

    def __init__(
        self, workers: int | None = None, *, rows_per_task: int | None = None, **options: Any
    ) -> None:
        self._workers = None if workers is None else whole_number("workers", workers)
        self._rows = None if rows_per_task is None else whole_number("rows_per_task", rows_per_task)
        self._options = {"num_cpus": 1} | options

    def dataset(self, data: Dataset) -> Any:
        """A lazy `ray.data.Dataset` of the rows of `data`, in order."""
        plan = finite_plan(data)
        if data.num_rows == 0:  # Ray would lose the columns
            return _ray().data.from_arrow(empty_table(data.schema).to_arrow())
        return self._spread(plan, _as_blocks, is_last=False)

    def each(self, data: Dataset, job: Callable[[Iterator[Table]], T]) -> Iterator[T]:
        """For each part of `data` in order, what `job` returns on a worker, given its tables.

        `job` may run more than once for a part, but only one of its results arrives.
        """
        results = self._spread(finite_plan(data), partial(_as_result, job), is_last=True)
        for block in results.iter_batches(batch_size=None, batch_format="pyarrow"):
            yield from map(pickle.loads, block["result"].to_pylist())

    def evaluate(
        self,
        data: Dataset,
        label: str,
        scores: Names,
        names: str | Iterable[str],
        *,
        groups: str | None = None,
        weights: str | None = None,
        empty: Empty = "zero",
    ) -> dict[str, dict[str, float]]:
        """`metrics.evaluate` for each of the columns `scores`. Columns are given by name.

        The workers' evaluators are merged here, so a group may lie in any number of parts.
        """
        names = Evaluator(names).names
        totals = {score: Evaluator(names, empty=empty) for score in listed(scores)}
        if not totals:
            raise ValueError("Name at least one column of scores.")
        data = data.select([*totals, label, *filter(None, [groups, weights])])
        new = partial(Evaluator, names, empty=empty)
        job = partial(_evaluated, list(totals), new, label, groups, weights)
        for evaluators in self.each(data, job):
            for total, evaluator in zip(totals.values(), evaluators, strict=True):
                total.merge(evaluator)
        return {score: total.compute() for score, total in totals.items()}

    def _spread(self, plan: Plan, job: Job, is_last: bool) -> Any:
        """With steps of Ray's before or after, one actor starts, and Ray adds those that fit.

        Actors that held every CPU from the start would leave those steps waiting for ever.
        """
        ray, options = _ray(), self._options
        plan = replace(plan, threads=plan.threads or max(1, math.ceil(options["num_cpus"])))
        if isinstance(plan.input, RayStream) and isinstance(plan.input.data, ray.data.Dataset):
            if plan.shuffle or plan.passes or plan.shard or parts.counts_on_earlier_rows(plan):
                raise ValueError(
                    "The blocks of a lazy Ray dataset go to the workers as they come, so they "
                    "cannot be shuffled, limited, repeated, sharded, mapped at random or cut with "
                    "drop_last. Do that in Ray, or call .materialize() on the Ray dataset."
                )
            source, first = plan.input.data, 1
            reader: Any = plan.input.form
            plan = replace(plan, input=MemoryInput([], plan.input.schema))
        else:
            room = self._workers or _room(ray.cluster_resources(), options)
            reader = parts.split(plan, room, self._rows)
            numbers = list(range(len(reader)))
            source = ray.data.from_items(numbers, override_num_blocks=len(numbers))
            first = min(room, len(numbers)) if is_last else 1
        source, arguments = in_order(source), (plan, reader, job)
        if is_last:  # the caller may have let Ray skip blocks that fail, which would lose rows
            source.context.max_errored_blocks = 0
        by_block = partial(source.map_batches, batch_size=None, batch_format="pyarrow")
        if not (plan.functions or any(isinstance(step, Call) for step in plan.batch_steps)):
            tasks = ray.data.TaskPoolStrategy(self._workers)
            return by_block(_run_part, fn_args=arguments, compute=tasks, **options)
        # Actors keep what they have loaded from one part to the next, and free it at the end.
        actors = ray.data.ActorPoolStrategy(min_size=1, max_size=self._workers, initial_size=first)
        return by_block(Pipeline, fn_constructor_args=arguments, compute=actors, **options)


class Pipeline:
    """What an actor holds. Ray shows the name in its progress bars."""

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        yield from _run_part(block, *self._arguments)


def _run_part(
    block: pa.Table, plan: Plan, reader: Form | list[Cut], job: Job
) -> Iterator[pa.Table]:
    """`block` holds the rows that the plan is to read, or else the numbers of its parts."""
    if isinstance(reader, Form):
        given = MemoryInput([reader(block)] if len(block) else [], reader.schema)
        each = [parts.blocks(replace(plan, input=given))]
    else:
        each = [parts.blocks(plan, reader[number]) for number in block["item"].to_pylist()]
    for tables in each:
        with closing(tables):
            yield from job(tables)


def _as_blocks(tables: Iterator[Table]) -> Iterator[pa.Table]:
    return map(Table.to_arrow, tables)


def _as_result(job: Callable[..., Any], tables: Iterator[Table]) -> Iterator[pa.Table]:
    yield pa.table({"result": pa.array([_ray().cloudpickle.dumps(job(tables))], pa.large_binary())})


def _evaluated(
    scores: list[str],
    new: Callable[[], Evaluator],
    label: str,
    groups: str | None,
    weights: str | None,
    tables: Iterator[Table],
) -> list[Evaluator]:
    evaluators = [new() for _ in scores]
    for table in filter(len, tables):
        others = [None if name is None else table[name] for name in (groups, weights)]
        for score, evaluator in zip(scores, evaluators, strict=True):
            evaluator.update(table[label], table[score], *others)
    return evaluators


def _room(cluster: dict[str, float], options: dict[str, Any]) -> int:
    """How many workers the cluster has resources for, as it is now."""
    named = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
    needs = {name: options.get(key) for name, key in named.items()} | options.get("resources", {})
    fits = (cluster.get(name, 0) / need for name, need in needs.items() if need)
    return max(1, int(min(fits, default=1)))


def _ray() -> Any:
    import_framework("ray.data", "'merlin-arrow[ray]'")
    ray = import_framework("ray")
    if not ray.is_initialized():
        # Ray would start a cluster of this one machine, with open ports, and say little of it.
        raise RuntimeError("Ray is not running in this process. Call ray.init() first.")
    return ray
