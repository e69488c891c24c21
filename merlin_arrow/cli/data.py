"""Opening the paths that a command is given, whether they hold parquet or Arrow IPC."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing

import click

from merlin_arrow.cli.output import progress
from merlin_arrow.errors import Error
from merlin_arrow.io.files import find_anywhere
from merlin_arrow.io.formats import format_of
from merlin_arrow.pipeline import Dataset, read_ipc, read_parquet
from merlin_arrow.pipeline.inputs.files import FileInput
from merlin_arrow.pipeline.plan import Plan
from merlin_arrow.pipeline.survey import locate
from merlin_arrow.table import Table


class Data:
    """A data set, and the files behind it."""

    def __init__(
        self,
        paths: Sequence[str],
        columns: Sequence[str] = (),
        schema: str | None = None,
        no_schema: bool = False,
    ) -> None:
        if no_schema and schema is not None:
            raise click.UsageError("Give --schema or --no-schema, not both.")
        self.format = format_of(find_anywhere(paths[:1]).files[0]) or "parquet"
        read = read_ipc if self.format == "ipc" else read_parquet
        self.dataset = read(paths, columns or None, schema=False if no_schema else schema)
        self.plan = self.dataset._plan
        assert isinstance(self.plan.input, FileInput)
        self.source, self.schema = self.plan.input.source, self.dataset.schema
        self.rows = self.plan.positions

    @property
    def as_stored(self) -> Dataset:
        """With the files' own types, which no schema has cast or checked."""
        return Dataset(Plan.of(self.plan.input))

    def scan(self, dataset: Dataset, title: str) -> Iterator[tuple[int, Table]]:
        """All rows in order under a progress bar: blocks, each with its first row's number."""
        with progress(title, self.rows) as advance, closing(dataset.blocks()) as blocks:
            start = 0
            for block in blocks:
                yield start, block
                start += len(block)
                advance(len(block))

    def place(self, error: Error, start: int) -> None:
        """Turn the error's row, in a block from row `start`, into a file and its row."""
        if error.row is not None:
            error.place = locate(self.plan, start + error.row)
