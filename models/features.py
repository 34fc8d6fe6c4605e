"""A table's columns as numbers to learn from."""

from __future__ import annotations

import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fheaccel.core.arrays import Array, Reals
from fheaccel.core.errors import InputError
from fheaccel.models import numerals
from fheaccel.models.tables import Table

_MOST_CATEGORIES, _MOST_CLASSES = 32, 10
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "?", "-"}
# Beyond this a square overflows.
_LARGEST = 1e100


@dataclass(frozen=True)
class Dataset:
    names: tuple[str, ...]  # A text column has a feature "column=value" for each value but one.
    features: Reals  # A row for each sample.
    target_name: str
    targets: Reals  # Numbers, or indices into the classes.
    classes: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # What was left out, and why.
    shares_units: bool = False  # As pixels do, whose differences in spread then mean something.

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, rows: Array | slice) -> Dataset:
        return replace(self, features=self.features[rows], targets=self.targets[rows])

    def split(self, share: float) -> tuple[Dataset, Dataset]:
        """The rows to train on, and that share from the end to hold out."""
        if not 0 <= share < 1:
            raise InputError(f"--holdout is {share:g}; use a share from 0 to below 1, such as 0.2")
        end = len(self) - int(share * len(self))
        return self.take(slice(end)), self.take(slice(end, None))

    def only(self, classes: Sequence[str]) -> Dataset:
        """The rows of these classes, which are then numbered in this order."""
        known, codes = list(map(_folded, self.classes)), np.full(len(self.classes), -1.0)
        for code, name in enumerate(classes):
            if _folded(name) not in known or codes[known.index(_folded(name))] >= 0:
                raise InputError(
                    f"{self.target_name!r} has no {'other ' * bool(code)}class {name!r}; choose "
                    f"from {', '.join(self.classes[:20])}"
                )
            codes[known.index(_folded(name))] = code
        targets = codes[self.targets.astype(int)]
        return replace(self, targets=targets, classes=tuple(classes)).take(targets >= 0)

    def standardisation(self) -> tuple[Reals, Reals]:
        """Each feature's centre and unit."""
        varies = np.ptp(self.features, axis=0) > 0
        units = np.where(varies, self.features.std(axis=0), 1)
        if self.shares_units and varies.any():
            units[:] = units[varies].max()
        return self.features.mean(axis=0), units


def dataset(
    table: Table,
    target: str | None = None,
    ignored: Sequence[str] = (),
    decimal: str | None = None,
    classify: bool | None = False,
) -> Dataset:
    """The `target` column, by default the last, and all others that could predict it.

    With `classify=None` the target has classes if it is text, or takes only a few values. A column
    is numeric if most of its cells are. Raises InputError for a cell that is then no number, is
    empty, or could be read with either decimal mark.
    """
    if decimal not in (None, *numerals.MARKS):
        raise InputError(f"the decimal mark is {decimal!r}; use '.' or ','")
    unwanted = {table.find(name) for name in ignored}
    kept = [i for i in range(len(table.header)) if i not in unwanted]
    goal = max(kept, default=0) if target is None else table.find(target)
    columns = _Columns(table, {*kept, goal}, decimal)
    notes = [f"row {row.number}, which is no row of data" for row in table.skipped]
    features: dict[str, Reals] = {}
    for index in (i for i in kept if i != goal):
        if reason := columns.flaw(index):
            notes.append(f"the column {table.header[index]!r}, which {reason}")
            continue
        for name, values in columns.features(index).items():
            features[f"{name} ({index + 1})" if name in features else name] = values
    if not features:
        raise InputError(
            f"{table.name} has no column to predict {table.header[goal]!r} from; add some with "
            "numbers or a few categories, and enough rows for them to vary"
        )
    if classify is None:
        classify = columns.is_categorical(goal)
    classes, targets = columns.classes(goal) if classify else ((), columns.numbers(goal))
    if np.ptp(targets) == 0:
        raise InputError(
            f"{table.header[goal]!r} is the same in every row of {table.name}; name another "
            "column with --target"
        )
    values = np.stack(list(features.values()), axis=1)
    return Dataset(tuple(features), values, table.header[goal], targets, classes, tuple(notes))


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".")


class _Columns:
    def __init__(self, table: Table, used: set[int], decimal: str | None) -> None:
        self._table, self._marks = table, (decimal,) if decimal else numerals.MARKS
        self._cells = {i: [row.cells[i] for row in table.rows] for i in used}
        self._parsed = {
            cell: {
                mark: value
                for mark in self._marks
                if (value := numerals.parse(cell, mark)) is not None
            }
            for cell in set().union(*self._cells.values())
        }
        self._numeric = {i for i, cells in self._cells.items() if self._mostly_numbers(cells)}
        self._evident = Counter(mark for i in self._numeric for mark in self._evidence(i))

    def flaw(self, index: int) -> str | None:
        """Why nothing can be learnt from a column."""
        cells, heading = self._cells[index], self._table.heading
        distinct = len(set(map(_folded, cells)))
        if distinct == 1:
            return "never changes"
        if index in self._numeric:
            name = heading.cells[index].casefold() if heading else "?"
            is_index = name in ("", "#", "id", "index", "row", "unnamed: 0")
            return "only numbers the rows" if is_index and distinct == len(cells) else None
        if distinct > min(_MOST_CATEGORIES, max(len(cells) // 2, 2)):
            return f"has {distinct} different texts"
        return None

    def is_categorical(self, index: int) -> bool:
        if index not in self._numeric:
            return True
        values = self.numbers(index)
        return len(set(values)) <= min(_MOST_CLASSES, len(values) / 2)

    def features(self, index: int) -> dict[str, Reals]:
        name = self._table.header[index]
        if index in self._numeric:
            return {name: self.numbers(index)}
        labels, codes = self._categories(index)
        return {f"{name}={label}": 1.0 * (codes == i) for i, label in enumerate(labels) if i}

    def numbers(self, index: int) -> Reals:
        mark, values = self._mark(index), []
        for row, cell in zip(self._table.rows, self._cells[index], strict=True):
            value = self._parsed[cell].get(mark)
            if value is None or abs(value) > _LARGEST:
                raise self._table.fault(row, index, self._problem(index, cell, mark))
            values.append(value)
        return np.array(values)

    def classes(self, index: int) -> tuple[tuple[str, ...], Reals]:
        if index in self._numeric:
            values, codes = np.unique(self.numbers(index), return_inverse=True)
            return tuple(f"{value:.12g}" for value in values), codes.astype(np.float64)
        for row, cell in zip(self._table.rows, self._cells[index], strict=True):
            if not cell:
                raise self._table.fault(row, index, self._problem(index, cell, "."))
        return self._categories(index)

    def _categories(self, index: int) -> tuple[tuple[str, ...], Reals]:
        """In alphabetical order, whatever their case, each as it is first spelled."""
        cells = self._cells[index]
        folded = list(map(_folded, cells))
        _, first, codes = np.unique(folded, return_index=True, return_inverse=True)
        return tuple(cells[i] for i in first), codes.astype(np.float64)

    def _mostly_numbers(self, cells: Sequence[str]) -> bool:
        given = [cell for cell in cells if cell.casefold() not in _MISSING]
        return 2 * sum(map(numerals.is_number, given)) > len(given)

    def _evidence(self, index: int) -> list[str]:
        """The mark of each cell that can have only one."""
        readings = (self._parsed[cell] for cell in self._cells[index])
        return [mark for each in readings if len(each) == 1 for mark in each]

    def _mark(self, index: int) -> str:
        """As the column's own cells show it, or else the other columns'."""
        if own := self._evidence(index):
            return max(self._marks, key=lambda mark: (own.count(mark), self._evident[mark]))
        if len(self._evident) == 1:
            return min(self._evident)
        for row, cell in zip(self._table.rows, self._cells[index], strict=True):
            readings = sorted(set(self._parsed[cell].values()))
            # Only where semicolons divide the cells is a point likely to set thousands apart.
            if readings[1:] and ("," in cell or self._table.delimiter == ";"):
                problem = f"{cell!r} could be {readings[0]:g} or {readings[1]:g}"
                cure = "give the decimal mark, as --decimal . or --decimal ,"
                raise self._table.fault(row, index, f"{problem}; {cure}")
        return self._marks[0]

    def _problem(self, index: int, cell: str, mark: str) -> str:
        if cell.casefold() in _MISSING:
            return "the value is missing; fill it in, delete the row, or --ignore the column"
        if mark in self._parsed[cell]:
            return f"{cell!r} is too large; correct it, or change the column's unit"
        if numerals.is_number(cell):
            return f"{cell!r} does not have the decimal mark {mark!r}; use one mark throughout"
        if index not in self._numeric:
            return f"{cell!r} is not a number; name a column of numbers with --target"
        return f"{cell!r} is not a number; correct it, delete the row, or --ignore the column"
