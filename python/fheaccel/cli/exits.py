"""However a command ends, it ends with a line and a status, never a traceback."""

import errno
import io
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer
from typer.core import TyperGroup

from fheaccel import _interrupts
from fheaccel.cli import output
from fheaccel.support.errors import FheError

# What writing help can meet. The commands' own files raise FileError.
_STREAM_FAULTS = (errno.ENOSPC, errno.EPIPE, errno.EBADF, errno.EDQUOT, errno.EFBIG)


class Commands(TyperGroup):
    """The parser's errors quote the arguments, which are users' text too."""

    def make_context(self, *args: Any, **options: Any) -> Any:
        with _harmless_usage():
            return super().make_context(*args, **options)

    def invoke(self, ctx: Any) -> Any:
        with _harmless_usage():
            return super().invoke(ctx)


@contextmanager
def _harmless_usage() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Its class is in a package that varies with Typer's version.
        usage: Any = error
        if hasattr(usage, "format_message") and type(usage).__name__ != "NoArgsIsHelpError":
            usage.message = output.harmless(usage.message)
        raise


def run(app: typer.Typer) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A table's text may not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _interrupts.raised():
            app(prog_name="fheaccel")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except FheError as error:
        _fail(error)
    except OSError as error:
        if error.errno not in _STREAM_FAULTS or error.filename:
            raise
        _fail(output.unwritable(error))


def _fail(error: FheError) -> None:
    if not isinstance(error, output.ReaderLeft):
        first, *items = f"error: {error}".split("\n  ")  # Some list their causes, indented.
        output.tell(first, *(f"  {item}" for item in items))
    sys.exit(1)
