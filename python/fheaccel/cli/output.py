"""All that the commands print. Results go to standard output, and all else to error.

Names, texts and labels come from users and from the other party, so nothing here is markup, and
nothing reaches a terminal that it would obey.
"""

import errno
import json
import os
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

from fheaccel.support.errors import FileError
from fheaccel.support.text import printable

# Controls, bytes that did not decode, and line ends. Joiners and spaces are part of words.
_OBEYED = ("Cc", "Cs", "Zl", "Zp")
_REORDERING = ("LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI")


class ReaderLeft(FileError):
    """As `head` does once it has enough."""


def show(*lines: object) -> None:
    """Results: each a table, or one line of text."""
    try:
        _write(sys.stdout, lines)
    except OSError as error:
        raise unwritable(error) from None


def show_json(report: object) -> None:
    show(*lines_of(json.dumps(report, indent=2)))


def tell(*lines: object) -> None:
    """Messages, without which the work can go on."""
    try:
        _write(sys.stderr, lines)
    except OSError:
        discard(sys.stderr)


def lines_of(value: object) -> list[str]:
    """For what has line ends of our own."""
    return str(value).split("\n")


def table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], title: str = "", **style: Any
) -> Table:
    made = Table(title=Text(harmless(title), "table.title") if title else None, **style)
    for heading in headings:
        made.add_column(Text(harmless(heading)), overflow="fold")
    for row in rows:
        made.add_row(*(Text(harmless(str(cell))) for cell in row))
    return made


def harmless(text: str) -> str:
    def is_obeyed(each: str) -> bool:
        category, direction = unicodedata.category(each), unicodedata.bidirectional(each)
        return category in _OBEYED or direction in _REORDERING

    if text.isprintable():
        return text
    return "".join(printable(each) if is_obeyed(each) else each for each in text)


def console(stream: TextIO) -> Console:
    return Console(file=stream, markup=False, emoji=False, highlight=False)


def unwritable(error: OSError) -> FileError:
    """For a failure of standard output, which then takes nothing more."""
    discard(sys.stdout)
    kind = ReaderLeft if error.errno == errno.EPIPE else FileError
    return kind(f"cannot write to standard output: {error.strerror}; send it somewhere else")


def discard(stream: TextIO | None) -> None:
    """Or Python would try the rest of its buffer again as it exits, and complain."""
    if stream is not None:
        with suppress(OSError, ValueError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def _write(stream: TextIO | None, lines: Iterable[object]) -> None:
    if stream is None:
        raise OSError(errno.EBADF, "it is closed")
    for line in lines:
        if isinstance(line, Table):
            with (screen := console(stream)).capture() as drawn:
                screen.print(line)
            stream.write(drawn.get())
        else:
            stream.write(f"{harmless(str(line))}\n")
    stream.flush()
