"""Texts from a file of lines, or from a column of a CSV or TSV file."""

from __future__ import annotations

import csv
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

from fheaccel.core.errors import InputError
from fheaccel.models.tables import read_text, records

_Table: TypeAlias = list[list[str]]

_HEADINGS = ("text", "sentence", "review", "content", "comment", "message", "body", "tweet")
_DELIMITERS = "\t,;|"
_TITLE_ROWS = 10
# The share of the rows that must have the same number of cells.
_REGULAR = 0.8


def load_texts(path: str | os.PathLike[str]) -> list[str]:
    """A table's texts are in the column with a heading such as "text" or "sentence", and otherwise
    in its longest. A file is a table if it is named .csv or .tsv, or has such a heading or tabs."""
    content = re.sub(r"\Asep=.\n", "", read_text(Path(path)))
    named_table = Path(path).suffix.lower() in (".csv", ".tsv", ".tab")
    tables = [table for delimiter in _DELIMITERS for table in _readings(content, delimiter)]
    regular = [table for table in tables if _width(table) > 1 and _regularity(table) >= _REGULAR]
    headed = [table for table in regular if _heading(table)]
    tabbed = (
        regular if named_table or content.count("\t") >= content.strip().count("\n") > 0 else []
    )
    if _is_heading(content.partition("\n")[0], alone=True):
        headed = tabbed = []
    if candidates := headed or tabbed:
        texts = _column(max(candidates, key=_regularity))
    else:
        one_column = next(iter(_readings(content, "\0")), []) if named_table else []
        texts = _column(one_column or [[line] for line in content.split("\n")])
    texts = [text.strip() for text in texts if text.strip()]
    if not any(letter.isalpha() for text in texts for letter in text):
        raise InputError(f"found no text in {path}; give a line, or a row of a table, for each")
    return texts


def _readings(content: str, delimiter: str) -> list[_Table]:
    """With quoting if that parses, and without: many TSV files have stray quotation marks."""
    tables = []
    for quoted in True, False:
        reader = records(content, delimiter, quoted)
        try:
            tables.append([row for row in reader if "".join(row).strip()])
        except csv.Error:
            continue
    return [table for table in tables if table]


def _width(table: _Table) -> int:
    return Counter(map(len, table)).most_common(1)[0][0]


def _regularity(table: _Table) -> float:
    """Of the rows after any title."""
    width = _width(table)
    start = next(index for index, row in enumerate(table) if len(row) == width)
    rows = table[start if start < min(_TITLE_ROWS, len(table) / 2) else 0 :]
    return sum(len(row) == width for row in rows) / len(rows)


def _is_heading(cell: str, alone: bool = False) -> bool:
    words = [word.removesuffix("s") for word in re.split(r"[\s_-]+", cell.strip().lower())]
    return len(words) <= (1 if alone else 2) and words[-1] in _HEADINGS


def _heading(table: _Table) -> tuple[int, int] | None:
    """Its row and its column. A label that recurs is no heading."""
    for index, row in enumerate(table[:_TITLE_ROWS]):
        named = [column for column, cell in enumerate(row) if _is_heading(cell)]
        if len(row) == _width(table) and named:
            column = max(named, key=lambda each: _wordiness(table, each))
            is_prose = any(len(cell.split()) > 3 for cell in row)
            recurs = sum(other[column : column + 1] == [row[column]] for other in table) > 1
            if not (is_prose or recurs):
                return index, column
    return None


def _wordiness(table: _Table, column: int) -> tuple[int, int]:
    cells = [row[column] for row in table if len(row) > column]
    return sum(len(cell.split()) for cell in cells), sum(map(str.isalpha, "".join(cells)))


def _column(table: _Table) -> Sequence[str]:
    longest = max(range(_width(table)), key=lambda column: _wordiness(table, column))
    heading, column = _heading(table) or (-1, longest)
    return [row[column] for row in table[heading + 1 :] if len(row) > column]
