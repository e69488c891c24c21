"""What `filter` takes, as the indices of the rows to keep."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from merlin_arrow.errors import SchemaError
from merlin_arrow.table.construct import column
from merlin_arrow.table.layout import OWN, Layout
from merlin_arrow.table.selection import Indices
from merlin_arrow.table.table import Table


def is_expression(given: Any) -> bool:
    return type(given).__module__.startswith("pyarrow") and hasattr(given, "to_substrait")


def kept_rows(table: Table, condition: Any) -> Indices:
    if isinstance(condition, str):
        condition = table[condition]
    elif is_expression(condition):
        condition = evaluated(table, condition)
    elif callable(condition):
        condition = condition(table)
    flags = column(condition, name="condition")
    if flags.schema.dtype.kind == "null" and not flags.schema.is_list:
        flags = column(np.zeros(len(flags), np.bool_))
    if flags.schema.dtype.kind != "bool" or flags.schema.is_list:
        raise TypeError(
            "A condition must be one boolean for each row, "
            f"not {flags.schema.dtype} {flags.schema.shape.as_tuple}"
        )
    if (0, OWN) in flags.layout.validity:
        flags = flags.apply(lambda _, x: Layout(x.values & x.validity[0, OWN]))
    return Indices.where(flags.values, flags.framework, table.rows)


def evaluated(table: Table, expression: Any) -> pa.ChunkedArray:
    from pyarrow import acero

    arrow = table.to_arrow(detach=True)
    for name in table.keys() - arrow.column_names:  # so that fields go by their dotted names too
        if name in str(expression):
            arrow = arrow.append_column(name, table[name].to_arrow(detach=True))
    source = acero.Declaration("table_source", acero.TableSourceNodeOptions(arrow))
    project = acero.Declaration("project", acero.ProjectNodeOptions([expression]), [source])
    try:
        flags = project.to_table(use_threads=False).column(0)
    except pa.ArrowException as error:
        reason = str(error).partition("\n")[0]
        raise SchemaError(f"The condition {expression} does not fit the table: {reason}") from error
    if flags.type != pa.bool_():
        raise TypeError(f"The condition {expression} gives {flags.type}, not booleans")
    return flags
