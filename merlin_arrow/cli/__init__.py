"""The `merlin-arrow` command: how it starts, and how it ends."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from traceback import format_exception
from types import SimpleNamespace

import click

from merlin_arrow.cli.commands import command
from merlin_arrow.cli.output import FAILED, INTERRUPTED, USAGE, explained
from merlin_arrow.errors import plain


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code. A failure is one line on standard error."""
    settings = SimpleNamespace(traceback=False)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            return command.main(arguments, "merlin-arrow", standalone_mode=False, obj=settings) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return USAGE
    except click.UsageError as error:
        hint = f" See `{error.ctx.command_path} --help`." if error.ctx else ""
        message = error.format_message()
        _say(f"error: {message}{'.' * (message[-1] not in '.?)')}{hint}")
        return USAGE
    except click.Abort:
        return INTERRUPTED
    except Exception as error:
        if settings.traceback:
            _say(*"".join(format_exception(error)).splitlines())
        _say(f"error: {explained(error)}")
        return FAILED


def _say(*lines: str) -> None:
    click.echo("\n".join(map(plain, lines)), err=True)
