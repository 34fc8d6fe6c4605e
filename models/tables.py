"""CSV and TSV files as people save them, read into a header and rows of text cells."""

from __future__ import annotations

import codecs
import csv
import io
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fheaccel.core.errors import InputError
from fheaccel.models import numerals

# Among equals the first wins, since a comma may also be a decimal mark.
_DELIMITERS = "\t;|,"
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)


class Row(NamedTuple):
    number: int  # From 1, as a spreadsheet shows it.
    cells: tuple[str, ...]


@dataclass(frozen=True)
class Table:
    name: str  # For messages.
    header: tuple[str, ...]  # A column without a heading is "column 3".
    rows: tuple[Row, ...]  # Each as wide as the header.
    delimiter: str = ","
    heading: Row | None = None  # As the file has it, if it has one.
    skipped: tuple[Row, ...] = ()  # Titles, comments and totals.

    def find(self, column: str) -> int:
        """The index of a column, from its heading in any case or its position from 1."""
        wanted = column.strip()
        for same in str, str.casefold:
            found = [i for i, name in enumerate(self.header) if same(name) == same(wanted)]
            if found[1:]:
                raise InputError(
                    f"{self.name} has {len(found)} columns named {wanted!r}; give the position "
                    f"of one, such as {found[0] + 1}"
                )
            if found:
                return found[0]
        if wanted.isdecimal() and 1 <= int(wanted) <= len(self.header):
            return int(wanted) - 1
        names = ", ".join(self.header[:20]) + ", ..." * (len(self.header) > 20)
        raise InputError(f"{self.name} has no column {wanted!r}; name one of {names}")

    def fault(self, row: Row, column: int, problem: str) -> InputError:
        return InputError(f"{self.name}, row {row.number}, {self.header[column]!r}: {problem}")


def load_table(path: str | os.PathLike[str]) -> Table:
    """A table of at least two columns and one row, without its title and its empty rows.

    The first full row is the header, unless it has numbers wherever the rows below do.
    Raises InputError, with the row's number where one is at fault.
    """
    name = str(path)
    delimiter, rows = _split(read_text(Path(path)), name)
    start = _first_full(rows)
    heading = rows[start] if _is_heading(rows[start], rows[start + 1 :]) else None
    first = rows[start]
    body = [row for row in rows[start + bool(heading) :] if not _repeats(row, heading)]
    notes = {row.number for row in body if _is_comment(row)}
    while body and (body[-1].number in notes or _is_footer(body[-1], first)):
        notes.add(body.pop().number)
    body = [row for row in body if row.number not in notes]
    if not body:
        raise InputError(f"{name} has no rows below its header; add some")
    _check_widths(name, first, body, delimiter)

    used = sorted({i for row in (first, *body) for i, cell in enumerate(row.cells) if cell})

    def trimmed(row: Row) -> Row:
        return Row(row.number, tuple(row.cells[i] if i < len(row.cells) else "" for i in used))

    heading = heading and trimmed(heading)
    names = heading.cells if heading else ("",) * len(used)
    header = tuple(" ".join(each.split()) or f"column {i}" for i, each in enumerate(names, 1))
    skipped = (*rows[:start], *(row for row in rows if row.number in notes))
    return Table(name, header, tuple(map(trimmed, body)), delimiter, heading, skipped)


def read_text(path: Path) -> str:
    """In UTF-8, UTF-16 or Windows' encoding, with any line ends."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif data.count(0) > len(data) / 4:
        encodings = ["utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"]
    else:
        encodings = ["utf-8-sig", "cp1252"]
    for encoding in encodings:
        try:
            content = data.decode(encoding).rstrip("\x1a")
        except UnicodeError:
            continue
        if not re.search(r"[\0-\x08]", content):
            return re.sub(r"\r+\n|\r", "\n", content)
    raise InputError(f"{path} is not a text file; save it as plain text, CSV or TSV in UTF-8")


def records(content: str, delimiter: str, quoted: bool) -> Iterator[list[str]]:
    """Raises csv.Error at a quotation that does not end with its cell."""
    csv.field_size_limit(max(csv.field_size_limit(), len(content)))
    return csv.reader(
        io.StringIO(content),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        strict=True,
        skipinitialspace=True,
    )


def _split(content: str, name: str) -> tuple[str, list[Row]]:
    """By the delimiter that gives the most rows the same width."""
    declared = re.match(r'"?sep=(.)"?\n', content)
    content = content[declared.end() :] if declared else content
    readings = []
    for delimiter in declared[1] if declared else _DELIMITERS:
        rows, broken = _rows(content, delimiter, quoted=True)
        if broken:
            rows, _ = _rows(content, delimiter, quoted=False)
        widths = Counter(len(row.cells) for row in rows if _filled(row) > 1)
        readings.append((max(widths.values(), default=0), not broken, delimiter, rows, broken))
    count, _, delimiter, rows, broken = max(readings, key=lambda reading: reading[:2])
    if not count:
        raise InputError(
            f"found no table in {name}; give at least two columns, with commas, semicolons or tabs "
            "between them"
        )
    # Many TSV files have no quoting, and their quotation marks are text.
    if broken and delimiter != "\t":
        raise InputError(
            f"{name}, row {broken}: a quotation does not end where its cell does; close it, and "
            "double any quotation mark inside it"
        )
    return delimiter, rows


def _rows(content: str, delimiter: str, quoted: bool) -> tuple[list[Row], int | None]:
    """Those that are not empty, and the number of one that cannot be read."""
    rows, number = [], 0
    try:
        for number, cells in enumerate(records(content, delimiter, quoted), 1):
            row = Row(number, tuple(cell.replace("\ufeff", "").strip() for cell in cells))
            if _filled(row):
                rows.append(row)
    except csv.Error:
        return rows, number + 1
    return rows, None


def _filled(row: Row) -> int:
    return sum(map(bool, row.cells))


def _first_full(rows: Sequence[Row]) -> int:
    """A title fills fewer cells than a header, which may leave an index column unnamed."""
    typical = Counter(_filled(row) for row in rows if _filled(row) > 1).most_common(1)[0][0]
    full = (i for i, row in enumerate(rows) if _filled(row) >= max(typical - (not row.cells[0]), 2))
    start = next(full)
    while start + 2 < len(rows) and _is_comment(rows[start]) and _is_wordy(rows[start + 1]):
        start += 1
    # Rows of data with gaps, and a header that is too short for its rows, are not titles.
    while (
        start and _filled(rows[start - 1]) > 1 and not _is_heading(rows[start], rows[start + 1 :])
    ):
        start -= 1
    return start


def _is_wordy(row: Row) -> bool:
    return not any(map(numerals.is_number, row.cells))


def _is_heading(row: Row, below: Sequence[Row]) -> bool:
    sample = below[:100]
    numeric = [
        cell
        for i, cell in enumerate(row.cells)
        if 2 * sum(numerals.is_number("".join(each.cells[i : i + 1])) for each in sample)
        > len(sample)
    ]
    named = [cell for cell in row.cells if cell]
    is_counting = named[2:] and named == [str(i) for i in range(len(named))]  # As pandas writes.
    words = sum(bool(cell) and not numerals.is_number(cell) for cell in numeric)
    return not numeric or bool(is_counting) or words > 0


def _repeats(row: Row, heading: Row | None) -> bool:
    return heading is not None and row.cells == heading.cells


def _is_comment(row: Row) -> bool:
    return row.cells[0] == "#" or row.cells[0].startswith("# ")


def _is_footer(row: Row, first: Row) -> bool:
    text = next(cell for cell in row.cells if cell)
    is_note = _filled(row) == 1 and _filled(first) > 2 and " " in text
    return is_note or bool(_TOTAL.fullmatch(text))


def _check_widths(name: str, first: Row, body: Sequence[Row], delimiter: str) -> None:
    width = max(i for i, cell in enumerate(first.cells, 1) if cell)
    for row in body:
        if len(row.cells) < width:
            cure = "fill in those that are missing, or delete the row"
        elif any(row.cells[len(first.cells) :]):
            cure = f"put quotation marks around any cell that contains {delimiter!r}"
        else:
            continue
        raise InputError(
            f"{name}, row {row.number}: it has {len(row.cells)} cell{'s' * bool(row.cells[1:])}, "
            f"and row {first.number} has {len(first.cells)}; {cure}"
        )
