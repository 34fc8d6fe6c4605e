"""A CSV or TSV file as a header and rows of data. What could be either is asked about."""

from __future__ import annotations

import itertools
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from fheaccel.pipelines.tabular import headers, numerals, totals
from fheaccel.pipelines.tabular.grid import AS_SHOWN, Form, Row, Source
from fheaccel.support.errors import InputError
from fheaccel.support.text import counted

HeaderTest: TypeAlias = Callable[[Row, Sequence[Row]], bool | None]

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", "": "one column"}
_MOST_NAMED, _MOST_TITLES = 8, 10


@dataclass(frozen=True)
class Table:
    name: str  # For messages.
    header: tuple[str, ...]  # A column without a heading is "column 3".
    rows: tuple[Row, ...]  # Each as wide as the header.
    separator: str = ","
    heading: Row | None = None  # As the file has it, if it has one.
    skipped: tuple[Row, ...] = ()  # Titles, comments and totals.
    encoding: str = "utf-8"
    form: Form = AS_SHOWN

    def __str__(self) -> str:
        """How the file was read."""
        parts = [self.encoding, _SEPARATORS.get(self.separator, f"split at {self.separator!r}")]
        parts += [f"the header in row {self.heading.number}" if self.heading else "no header"]
        text = f"Read {counted(len(self.rows), 'row')} of {self.name} ({', '.join(parts)})"
        named = [f"row {row.number} ({row.label[:30]!r})" for row in self.skipped[:_MOST_NAMED]]
        more = f" and {len(self.skipped) - len(named)} more" * (len(self.skipped) > len(named))
        return f"{text}, leaving out {', '.join(named)}{more}" if named else text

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


def load_table(path: str | os.PathLike[str], form: Form = AS_SHOWN) -> Table:
    """A table of at least two columns and one row.

    Raises InputError with the row that is at fault, or the option that decides between readings.
    """
    source = Source.read(path, form)
    separator = source.separator()
    rows = source.rows(separator) if separator else []
    if not (separator and any(row.filled > 1 for row in rows)):
        raise InputError(
            f"found no table in {path}; give at least two columns, and with --separator what "
            "stands between them"
        )
    return arrange(source, separator, rows, headers.is_header)


def arrange(source: Source, separator: str, every: Sequence[Row], test: HeaderTest) -> Table:
    """Sets the header and the data apart from titles, comments and totals."""
    form = source.form
    if absent := {*form.skip_rows, *form.keep_rows} - {row.number for row in every}:
        raise InputError(f"{source.name} has nothing in row {min(absent)}; name another row")
    rows = [row for row in every if row.number not in form.skip_rows]
    if not rows:
        raise InputError(f"{source.name} has no rows to read; add some")
    if separator:
        rows = rows[_start(source, rows, test) :]
    first = rows[0]
    has_header = test(first, rows[1:]) if form.header is None else form.header
    if has_header is None:
        shown = ", ".join(first.cells[:_MOST_NAMED])[:60]
        raise InputError(
            f"{source.name}, row {first.number}: {shown!r} could be a header or data; give "
            "--header or --no-header"
        )
    body = rows[has_header:]
    if separator and body:
        body = _data(source, first if has_header else None, body, len(first.cells))
        _check_widths(source.name, first, body, separator)
    if not body:
        raise InputError(f"{source.name} has no rows below its header; add some")

    used = sorted({i for row in (first, *body) for i, cell in enumerate(row.cells) if cell}) or [0]
    top, *data = (Row(row.number, tuple(map(row.cell, used))) for row in (first, *body))
    names = top.cells if has_header else ("",) * len(used)
    header = tuple(" ".join(each.split()) or f"column {i}" for i, each in enumerate(names, 1))
    taken = {row.number for row in body} | ({first.number} if has_header else set())
    skipped = tuple(row for row in every if row.number not in taken)
    heading = top if has_header else None
    return Table(
        source.name, header, tuple(data), separator, heading, skipped, source.encoding, form
    )


def doubt(name: str, row: Row, suspicion: str) -> InputError:
    return InputError(
        f"{name}, row {row.number}: {row.label[:60]!r} {suspicion}; leave it out with --skip-row "
        f"{row.number}, or keep it with --keep-row {row.number}"
    )


def breaks(rows: Sequence[Row]) -> set[int]:
    """The indices of the rows that have more blank ones before them than others have."""
    gaps = [after.number - before.number for before, after in itertools.pairwise(rows)]
    least = min(gaps, default=0)
    return {index for index, gap in enumerate(gaps, 1) if gap > least}


def _start(source: Source, rows: Sequence[Row], test: HeaderTest) -> int:
    """A title fills fewer cells than a header, which may leave an index column unnamed."""
    form, counts = source.form, Counter(row.filled for row in rows if row.filled > 1)
    usual = max(counts, key=counts.__getitem__, default=1)
    start = next(
        index
        for index, row in enumerate(rows)
        if row.filled >= max(usual - (not row.cells[0]), min(usual, 2))
        or row.number in form.keep_rows
    )
    # NumPy writes its header as a comment, with the numbers right below it.
    while (
        start + 2 < len(rows)
        and is_comment(rows[start])
        and rows[start].number not in form.keep_rows
        and not any(map(numerals.is_number, rows[start + 1].cells))
    ):
        start += 1
    apart, numeric = breaks(rows), headers.numeric_columns(rows[start + 1 :])
    # A title may fill as many cells as the header, and then stands apart from it.
    for index, row in enumerate(rows[start : start + _MOST_TITLES], start):
        tops = [row.cell(i) for i in numeric]
        is_data = row.number in form.keep_rows or any(map(numerals.is_number, tops))
        if is_data or form.header is False or not tops:
            break
        if index in apart and row.filled >= usual and not any(map(numerals.is_missing, tops)):
            start = index
            break
    width = len(rows[start].cells)
    if form.header is False or test(rows[start], rows[start + 1 :]) is False:
        # Above data, a thin row is data with gaps, or a header that is too short for its rows.
        while start and start not in apart and not _is_title(rows[start - 1], width, numeric):
            start -= 1
    elif start and start not in apart and not numeric:
        above = rows[start - 1]
        if 1 < above.filled <= len(above.cells) < width and not is_comment(above):
            raise doubt(source.name, above, "could start a title, or a header that is too short")
    return start


def _data(source: Source, heading: Row | None, rows: Sequence[Row], width: int) -> list[Row]:
    """Without repeated headers, comments, notes at the end, and rows that are called totals."""
    kept, numeric = source.form.keep_rows, headers.numeric_columns(rows)
    apart, end = breaks(rows), len(rows)
    while end > 1 and rows[end - 1].filled == 1:
        end -= 1
    while end < len(rows) and not (
        _is_note(rows[end], width, numeric) or (end in apart and _is_wordy(rows[end]))
    ):
        end += 1
    unwanted = {row.number for row in rows[end:]}
    for row in rows:
        is_aside = len(row.cells) != width or _is_note(row, width, numeric)
        if (heading and row.cells == heading.cells) or (is_comment(row) and is_aside):
            unwanted.add(row.number)
    unwanted |= totals.labelled([row for row in rows if row.number not in unwanted])
    data = [row for row in rows if row.number in kept or row.number not in unwanted]
    if numeric and data and data[-1].number not in kept and totals.is_called_summary(data[-1]):
        raise doubt(source.name, data[-1], "could sum up the other rows")
    return data


def is_comment(row: Row) -> bool:
    return row.cells[0] == "#" or row.cells[0].startswith("# ")


def _is_wordy(row: Row) -> bool:
    return not (numerals.is_number(row.label) or numerals.is_missing(row.label))


def _is_title(row: Row, width: int, numeric: Sequence[int]) -> bool:
    return (len(row.cells) == 1 and _is_wordy(row)) or _is_note(row, width, numeric)


def _is_note(row: Row, width: int, numeric: Sequence[int]) -> bool:
    """Words alone in their row, where data could not have them."""
    if row.filled > 1 or not (row.cells[0] and _is_wordy(row)):
        return False
    return 0 in numeric or (len(row.cells) == 1 and (width > 2 or is_comment(row)))


def _check_widths(name: str, first: Row, body: Sequence[Row], separator: str) -> None:
    width = max(i for i, cell in enumerate(first.cells, 1) if cell)
    for row in body:
        if len(row.cells) < width:
            cure = "fill in those that are missing"
        elif any(row.cells[len(first.cells) :]):
            cure = f"put quotation marks around any cell that contains {separator!r}"
        else:
            continue
        raise InputError(
            f"{name}, row {row.number}: it has {counted(len(row.cells), 'cell')}, and row "
            f"{first.number} has {len(first.cells)}; {cure}, or leave one out with --skip-row"
        )
