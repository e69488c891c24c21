"""What a command prints. Names and values from files are shown as text, and never acted on."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import click

from merlin_arrow.errors import ColumnNotFoundError, Error, NullError
from merlin_arrow.errors import plain as plain

FOUND, USAGE, FAILED, INTERRUPTED = 1, 2, 3, 130
"""Exit codes. `FOUND` is for a check that ran, and found problems or differences."""
_OPTIONS = {"schema=False": "--no-schema", "schema=": "--schema"}
_NO_WRAPPING = 1 << 20


class Grid(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


class Report(NamedTuple):
    """A command's result, for programs and for people."""

    document: dict[str, Any]
    parts: Sequence[str | Grid]
    code: int = 0


def show(report: Report, as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(report.document, indent=2, allow_nan=False))
        return
    after_grid = False
    for number, part in enumerate(report.parts):
        gap = "\n" * (number > 0 and (after_grid or isinstance(part, Grid)))
        after_grid = isinstance(part, Grid)
        text = _drawn(part) if isinstance(part, Grid) else plain(part)
        encoding = sys.stdout.encoding
        click.echo(gap + text.encode(encoding, "backslashreplace").decode(encoding))


def _drawn(grid: Grid) -> str:
    """Wrapped to a terminal's width. Anywhere else a row is one line, for grep."""
    from rich.box import SIMPLE_HEAD
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for number, title in enumerate(grid.header):
        is_numeric = any(type(row[number]) in (int, float) for row in grid.rows)
        justify: Any = "right" if is_numeric else "left"
        table.add_column(Text(plain(title)), justify=justify, overflow="fold")
    for row in grid.rows:
        table.add_row(*(Text(plain(_cell(value))) for value in row))
    console = Console(width=None if sys.stdout.isatty() else _NO_WRAPPING)
    with console.capture() as captured:
        console.print(table)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def _cell(value: object) -> str:
    if type(value) is int:
        return f"{value:,}"
    return f"{value:,.4f}" if type(value) is float else str(value)


@contextmanager
def progress(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """A function that advances a bar on standard error, if that is a terminal."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total)
        yield lambda count: bar.advance(task, count)


def size(count: float) -> str:
    from rich.filesize import decimal

    return decimal(int(count))


def explained(error: Exception) -> str:
    """An error's message, with a remedy in the command's options rather than Python's."""
    if isinstance(error, Error):
        remedy = error.remedy
        if isinstance(error, NullError) and "fill=" in remedy:
            remedy = remedy.rpartition("Pass fill=")[0] + "Pass --fill NUMBER or --mask COLUMN."
        for ours, option in () if isinstance(error, ColumnNotFoundError) else _OPTIONS.items():
            remedy = remedy.replace(ours, option)
        return (str(error).removesuffix(error.remedy) + remedy).rstrip()
    if isinstance(error, OSError) and error.strerror and error.filename is not None:
        return f"{error.strerror}: {error.filename}"
    return str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
