"""`evaluate`: metrics for columns of scores, against a column of labels."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from merlin_arrow.cli.data import Data
from merlin_arrow.cli.output import Grid, Report
from merlin_arrow.errors import Error
from merlin_arrow.metrics import Evaluator
from merlin_arrow.metrics.evaluator import Empty
from merlin_arrow.metrics.names import parsed
from merlin_arrow.schema.markup import counted

_ARGUMENT = re.compile("'(y_true|y_score|groups|weights)'")


def evaluate(
    label: str,
    scores: Sequence[str],
    metrics: Sequence[str],
    group: str | None,
    weight: str | None,
    empty: Empty,
    **opening: Any,
) -> Report:
    names = [name.strip() for given in metrics for name in given.split(",")]
    evaluators = {score: Evaluator(names, empty=empty) for score in scores}
    shared = {"y_true": label, "groups": group, "weights": weight}
    given = {argument: name for argument, name in shared.items() if name is not None}
    data = Data(columns=list(dict.fromkeys([*given.values(), *scores])), **opening)
    for start, block in data.scan(data.dataset, "Evaluating"):
        for score, evaluator in evaluators.items():
            columns = given | {"y_score": score}
            with _in_terms_of(columns, data, start):
                evaluator.update(**{argument: block[name] for argument, name in columns.items()})
    results = {score: evaluator.compute() for score, evaluator in evaluators.items()}

    summary = f"{counted(data.rows, 'row')} against {label!r}"
    if parsed(names).ranking and group is None and not data.schema[label].is_list:
        summary += ", all ranked as one query because there is no --group"
    header = ("score", *dict.fromkeys(names))
    grid = Grid(header, [(score, *found.values()) for score, found in results.items()])
    finite = {
        score: {name: x if math.isfinite(x) else None for name, x in found.items()}
        for score, found in results.items()
    }
    return Report({"rows": data.rows, "scores": finite}, [summary, grid])


@contextmanager
def _in_terms_of(columns: Mapping[str, str], data: Data, start: int) -> Iterator[None]:
    """An error names the columns and the file, not the arguments and the block."""
    try:
        yield
    except Error as error:
        data.place(error, start)
        error.args = (_ARGUMENT.sub(lambda x: repr(columns.get(x[1], x[1])), error.args[0]),)
        raise
