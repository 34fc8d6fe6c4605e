"""The options that say how a user's table or texts were saved, and the report of what was read."""

from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from fheaccel.cli.output import tell
from fheaccel.pipelines.tabular.grid import AS_SHOWN, Form
from fheaccel.pipelines.tabular.tables import Table, load_table
from fheaccel.pipelines.texts import read_column
from fheaccel.support.arrays import Array
from fheaccel.support.errors import InputError
from fheaccel.support.text import counted

_option = partial(typer.Option, rich_help_panel="Reading a table or texts")

Encoding = Annotated[
    str | None, _option(metavar="NAME", help="Such as cp1252 or cp1250.", show_default="Unicode")
]
Separator = Annotated[
    str | None, _option(metavar="CHAR", help="Between cells; or tab, space or none.")
]
Header = Annotated[
    bool | None, _option("--header/--no-header", help="Whether the first row names the columns.")
]
SkipRow = Annotated[
    list[int] | None, _option(metavar="N", help="Leave a row out. May be repeated.")
]
KeepRow = Annotated[
    list[int] | None,
    _option(metavar="N", help="Keep a row that looks like a title or a total. May be repeated."),
]
Column = Annotated[
    str | None, _option("--column", metavar="COLUMN", help="Of the texts, by heading or position.")
]


def form(
    encoding: str | None,
    separator: str | None,
    header: bool | None,
    skip_rows: list[int] | None,
    keep_rows: list[int] | None,
) -> Form:
    return Form(encoding, separator, header, tuple(skip_rows or ()), tuple(keep_rows or ()))


def refuse_options(saved: Form, column: str | None = None) -> None:
    """Where no table and no file of texts is read."""
    names = "encoding", "separator", "header", "skip-row", "keep-row", "column"
    values = zip(names, (*astuple(saved), column), (*astuple(AS_SHOWN), None), strict=True)
    if given := [name for name, value, default in values if value != default]:
        raise InputError(
            f"--{given[0]} is for a table or a file of texts; give one, or leave the option out"
        )


def table(path: Path | None, saved: Form) -> Table | None:
    if path is None:
        refuse_options(saved)
        return None
    tell(read := load_table(path, saved))
    return read


def texts(path: Path | None, saved: Form, column: str | None) -> list[str]:
    if path is None:
        refuse_options(saved, column)
        return []
    tell(read := read_column(path, saved, column))
    return read.texts


def photos(folder: Path, side: int) -> Array:
    """Needs pillow."""
    from fheaccel.pipelines.photos import Folder

    found = Folder.of(folder)
    pixels = found.load(side)
    tell(f"Read {counted(len(pixels), 'image')} in {folder}")
    if found.others:
        tell(found.omission())
    return pixels
