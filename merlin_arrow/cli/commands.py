"""The commands and their options. Each imports its work when it runs, so that others start fast."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from merlin_arrow import __version__
from merlin_arrow.cli.output import Report, show

_POSITIVE = click.IntRange(min=1)
_FORMATS = click.Choice(["native", "merlin-json", "pbtxt"])


def _number(text: str) -> int | float:
    """Not always a float, which would round a large id."""
    try:
        return int(text)
    except ValueError:
        return float(text)


def _reporting(work: Callable[..., Report]) -> Callable[..., int]:
    @wraps(work)
    def run(as_json: bool, **options: Any) -> int:
        report = work(**options)
        show(report, as_json)
        return report.code

    return click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")(run)


_paths = click.argument("paths", nargs=-1, required=True, metavar="PATH...")
_schema = click.option("--schema", metavar="PATH", help="A schema that overrides the stored one.")
_no_schema = click.option("--no-schema", is_flag=True, help="Ignore the stored schema.")
_columns = click.option(
    "-c", "--column", "columns", multiple=True, metavar="NAME", help="Only this. Repeat for more."
)
_to = click.option("--to", default="numpy", metavar="BACKEND", help="The framework.")
_batch_size = click.option("--batch-size", type=_POSITIVE, default=4096, help="Rows in a batch.")
_window = click.option(
    "--window", type=_POSITIVE, help="Rows that are shuffled together.  [default: 512 MiB of them]"
)
_format = click.option("--format", type=_FORMATS, help="By default, what the path suggests.")
_overwrite = click.option("--overwrite", is_flag=True, help="Replace a schema file that exists.")


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(__version__, message="%(prog)s %(version)s")
@click.option("--traceback", is_flag=True, help="Show where an error was raised.")
@click.pass_obj
def command(settings: Any, traceback: bool) -> None:
    """Look at, check and load parquet and Arrow IPC data.

    A PATH is a file, a folder, a glob or a URL. The exit code is 1 if a check finds problems or
    differences, 2 for wrong usage, and 3 for any other error.
    """
    settings.traceback = traceback


@command.command()
@_paths
@_schema
@_no_schema
@_columns
@_to
@_batch_size
@_window
@click.option("--scan", is_flag=True, help="Read rows to count nulls that the footers do not.")
@_reporting
def inspect(**options: Any) -> Report:
    """Show the schema, layout, nulls and a batch's tensors."""
    from merlin_arrow.cli import inspection

    return inspection.inspect(**options)


@command.command()
@_paths
@_schema
@_no_schema
@_columns
@_to
@_batch_size
@click.option("--shuffle/--no-shuffle", default=True, help="Whether rows are shuffled.")
@click.option("--seed", default=0, help="Of the shuffle.")
@_window
@click.option("--epochs", type=_POSITIVE, default=1, help="The first includes one-off costs.")
@click.option("--threads", type=_POSITIVE, help="That decode.  [default: the usable cores]")
@click.option("--fill", type=_number, metavar="NUMBER", help="The value for nulls.")
@click.option("--mask", multiple=True, metavar="COLUMN", help="Mask its nulls. Repeat for more.")
@_reporting
def load(**options: Any) -> Report:
    """Run an epoch, and report its speed and memory."""
    from merlin_arrow.cli import loading

    if options["window"] and not options["shuffle"]:
        raise click.UsageError("--window has no meaning with --no-shuffle.")
    return loading.load(**options)


@command.command()
@_paths
@click.option("--schema", metavar="PATH", help="Check against this, not the stored schema.")
@_columns
@click.option("--strict", is_flag=True, help="Report another dtype even if no value would change.")
@_reporting
def validate(**options: Any) -> Report:
    """Check every row against its dtype, shape and domain."""
    from merlin_arrow.cli import validation

    return validation.validate(**options)


@command.group()
def schema() -> None:
    """Show, convert, compare and infer schemas.

    A schema is read from a file of ours or Merlin's, a workflow's graph.json, data, or a folder.
    """


@schema.command("show")
@click.argument("path")
@_reporting
def show_schema(path: str) -> Report:
    """Show each column's dtype, shape, tags and properties."""
    from merlin_arrow.cli import schemas

    return schemas.show(path)


@schema.command()
@click.argument("source")
@click.argument("output")
@_format
@_overwrite
@_reporting
def convert(**options: Any) -> Report:
    """Write a schema in another format, losing nothing."""
    from merlin_arrow.cli import schemas

    return schemas.convert(**options)


@schema.command()
@click.argument("old")
@click.argument("new")
@_reporting
def diff(old: str, new: str) -> Report:
    """List what differs between two schemas."""
    from merlin_arrow.cli import schemas

    return schemas.diff(old, new)


@schema.command()
@_paths
@_no_schema
@_columns
@click.option("-o", "--output", metavar="PATH", help="The file or folder to write the schema to.")
@_format
@_overwrite
@_reporting
def infer(**options: Any) -> Report:
    """Find list lengths and number ranges from all the rows."""
    from merlin_arrow.cli import inference

    if options["format"] and options["output"] is None:
        raise click.UsageError("--format needs --output.")
    return inference.infer(**options)


@command.command()
@_paths
@click.option("--label", required=True, metavar="COLUMN", help="The true labels.")
@click.option(
    "--score",
    "scores",
    required=True,
    multiple=True,
    metavar="COLUMN",
    help="A model's scores. Repeat for more.",
)
@click.option(
    "--metrics", required=True, multiple=True, metavar="NAMES", help="Such as auc,ndcg@10."
)
@click.option("--group", metavar="COLUMN", help="Rows that share its value are one query.")
@click.option("--weight", metavar="COLUMN", help="Each row's weight.")
@click.option(
    "--empty",
    type=click.Choice(["zero", "skip"]),
    default="zero",
    help="For a query with nothing relevant.",
)
@_schema
@_no_schema
@_reporting
def evaluate(**options: Any) -> Report:
    """Compute metrics for columns of scores."""
    from merlin_arrow.cli import evaluation

    return evaluation.evaluate(**options)


@command.command()
@click.option("--check", is_flag=True, help="Import each one, and send an array through it.")
@_reporting
def backends(check: bool) -> Report:
    """List the frameworks, and which are installed."""
    from merlin_arrow.cli import frameworks

    return frameworks.backends(check)


@command.command()
@click.option("--rows", type=_POSITIVE, default=400_000, help="To generate.")
@click.option("--epochs", type=_POSITIVE, default=3, help="To train for.")
@click.option("--keep", metavar="FOLDER", help="A new folder to leave the data in.")
@_reporting
def demo(**options: Any) -> Report:
    """Generate clicks, and train a tiny numpy model on them."""
    from merlin_arrow.cli import demo

    return demo.run(**options)
