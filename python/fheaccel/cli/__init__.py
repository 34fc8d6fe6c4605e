"""The `fheaccel` command."""

import sys

import typer

from fheaccel.cli import info, run
from fheaccel.core.errors import FheError

app = typer.Typer(
    help="Fully homomorphic encryption on CPUs and GPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(info.info)
app.add_typer(run.app, name="run")


def main() -> None:
    try:
        app(prog_name="fheaccel")
    except FheError as error:
        sys.exit(f"error: {error}")
