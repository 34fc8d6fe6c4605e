"""Texts from a file of lines, or from a column of a CSV or TSV file: one for each row."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fheaccel.pipelines.tabular import headers, numerals, tables
from fheaccel.pipelines.tabular.grid import AS_SHOWN, Form, Row, Source, has_letters
from fheaccel.pipelines.tabular.tables import Table
from fheaccel.support.errors import InputError
from fheaccel.support.text import counted

_HEADINGS = {
    *("text", "sentence", "review", "content", "comment", "message", "body", "tweet", "feedback")
}
_TITLE_ROWS, _SAMPLE = 10, 100
_SENTENCE_WORDS = 3


@dataclass(frozen=True)
class TextColumn:
    table: Table
    index: int

    @property
    def texts(self) -> list[str]:
        return [row.cells[self.index] for row in self.table.rows]

    def __str__(self) -> str:
        """How the file was read."""
        count, name = counted(len(self.table.rows), "text"), self.table.header[self.index]
        empty = f", {self.texts.count('')} of them empty" * ("" in self.texts)
        return f"{self.table}: {count} from {name!r}{empty}"


def load_texts(path: str | os.PathLike[str]) -> list[str]:
    return read_column(path).texts


def read_column(
    path: str | os.PathLike[str], form: Form = AS_SHOWN, column: str | None = None
) -> TextColumn:
    """Raises InputError with the row that is at fault, or the option that decides."""
    source = Source.read(path, form)
    if not _is_text(source.text):
        raise InputError(f"found no text in {path}; give a line, or a row of a table, for each")
    is_csv = source.name.lower().endswith((".csv", ".tsv", ".tab"))
    separator = source.separator()
    if separator is None and is_csv:
        raise InputError(
            f"the columns of {path} can be told apart in several ways; give --separator, or "
            "--separator none for whole lines"
        )
    if separator and (source.stated or _has_columns(source, separator, is_csv or bool(column))):
        table = _columns(source, separator)
    else:
        table = _columns(source, "") if is_csv else _lines(source)
    return TextColumn(table, table.find(column) if column else _text_column(table))


def _has_columns(source: Source, separator: str, is_table: bool) -> bool:
    """A sentence has commas and semicolons too."""
    try:
        rows = source.rows(separator)
    except InputError:
        rows = [Row(row.number, (*row.label.split(separator),)) for row in source.lines()]
    run_on = source.run_on_rows(separator)
    for index, row in enumerate(rows[:_TITLE_ROWS]):
        is_named = row.filled > 1 and any(map(_is_heading, row.cells)) and row.number not in run_on
        if is_named and _is_header(row, rows[index + 1 :]) and _are_wide(rows[index:]):
            return True
    is_headed = len(rows[0].cells) == 1 and _is_heading(rows[0].label)
    if is_headed and 1 not in tables.breaks(rows) and not _heads_numbers(rows[1:]):
        return False
    return _are_wide(rows) and (is_table or separator == "\t")


def _heads_numbers(rows: Sequence[Row]) -> bool:
    tops = headers.over_numbers(rows[0], rows[1:]) if rows else []
    return bool(tops) and rows[0].filled > 1 and not any(map(numerals.is_number, tops))


def _are_wide(rows: Sequence[Row]) -> bool:
    return 2 * sum(len(row.cells) > 1 for row in rows) > len(rows)


def _columns(source: Source, separator: str) -> Table:
    """A row's width may be right although a comma has cut its text, if a cell was left off."""
    is_doubtful = separator in (",", ";") and source.form.separator is None
    run_on = source.run_on_rows(separator) if is_doubtful else set()
    rows = source.rows(separator)

    def cut(number: int) -> InputError:
        return InputError(
            f"{source.name}, row {number}: {separator!r} could end a cell or be part of the text; "
            f"put quotation marks around the text, or give --separator '{separator}' for columns "
            "or --separator none for whole lines"
        )

    source = _without_titles(source, rows, run_on)
    top, *below = [row for row in rows if row.number not in source.form.skip_rows] or rows
    if top.number in run_on and _is_header(top, below) is None:
        raise cut(top.number)
    table = tables.arrange(source, separator, rows, _is_header)
    is_padded = table.heading and table.heading.number in run_on
    if not is_padded and (found := run_on & {row.number for row in table.rows}):
        raise cut(min(found))
    return table


def _without_titles(source: Source, every: Sequence[Row], run_on: set[int]) -> Source:
    """Those that are as wide as the header, which only its headings then tell from them."""
    form = source.form
    rows = [row for row in every if row.number not in form.skip_rows]
    named = (i for i, row in enumerate(rows[:_TITLE_ROWS]) if _is_named(row, rows))
    start = next(named, 0)
    if not start or form.header is False:
        return source
    above, row, below = rows[:start], rows[start], rows[start + 1 :]
    is_apart = start in tables.breaks(rows) or not above[-1].filled
    has_numbers = any(numerals.is_number(c) for r in above for c in headers.over_numbers(r, below))
    if not _is_header(row, below) or (row.number in run_on and not is_apart):
        return source
    is_thin = all(each.filled < row.filled or tables.is_comment(each) for each in above)
    if is_apart or is_thin or (headers.over_numbers(row, below) and not has_numbers):
        titles = {each.number for each in above} - {*form.keep_rows}
        return replace(source, form=replace(form, skip_rows={*form.skip_rows, *titles}))
    if form.header is None:
        raise InputError(
            f"{source.name}, row {row.number}: {', '.join(row.cells)[:60]!r} could be a header "
            "below a title, or data; leave a title out with --skip-row, or give --header or "
            f"--no-header for row {above[0].number}"
        )
    return source


def _lines(source: Source) -> Table:
    return tables.arrange(
        source, "", source.lines(), lambda row, _: None if _is_heading(row.label) else False
    )


def _is_header(row: Row, below: Sequence[Row]) -> bool | None:
    is_named, tops = _is_named(row, below), headers.over_numbers(row, below)
    if tops and not any(map(numerals.is_number, tops)):
        return True
    if tops:
        return headers.is_header(row, below) or (None if is_named else False)
    if is_named:
        return True
    return False if headers.recurs(row, below) or any(map(_is_sentence, row.cells)) else None


def _is_named(row: Row, rows: Sequence[Row]) -> bool:
    """A label such as "comment" recurs, and a heading does not."""
    headings = Row(row.number, tuple(cell * _is_heading(cell) for cell in row.cells))
    others = [other for other in rows[:_SAMPLE] if other.cells != row.cells]
    return bool(headings.filled) and not headers.recurs(headings, others)


def _words(cell: str) -> list[str]:
    return [word.removesuffix("s") for word in re.split(r"[\s_-]+", cell.lower())]


def _is_heading(cell: str) -> bool:
    """As "review_text" and "Review Text" are, and "Great content" is not."""
    return {*_words(cell)[0 if " " in cell else -1 :]} <= _HEADINGS


def _is_sentence(cell: str) -> bool:
    """A survey's question may head its answers."""
    is_long = len(cell.split()) >= _SENTENCE_WORDS or cell.endswith((".", "!"))
    return is_long and not cell.endswith(("?", ":")) and _words(cell)[-1] not in _HEADINGS


def _is_text(cell: str) -> bool:
    """Emoji are, and dates are not."""
    return has_letters(cell) or not (cell.isascii() or numerals.is_number(cell))


def _are_labels(cells: Sequence[str]) -> bool:
    return len({*cells}) < len(cells) and not any(" " in cell for cell in cells)


def _text_column(table: Table) -> int:
    """The only one with such a heading, with words, with sentences, or with more than labels."""
    columns = {i: [row.cells[i] for row in table.rows] for i in range(len(table.header))}
    plain = [i for i, cells in columns.items() if not numerals.are_most(cells)]
    headed = [i for i in plain if table.heading and _words(table.header[i])[-1] in _HEADINGS]
    choices = [i for i in headed or plain or columns if any(map(_is_text, columns[i]))]
    if not choices:
        raise InputError(f"found no text in {table.name}; name its column with --column")
    if choices[1:]:
        prose = [i for i in choices if any(len(c.split()) > _SENTENCE_WORDS for c in columns[i])]
        choices = prose or [i for i in choices if not _are_labels(columns[i])] or choices
    if choices[1:]:
        names = " or ".join(repr(table.header[i]) for i in choices)
        raise InputError(
            f"the texts of {table.name} could be in {names}; give the heading or the position of "
            "one with --column"
        )
    return choices[0]
