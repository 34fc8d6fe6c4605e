"""What the training commands learn from: a user's table or digits, or a generated example."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fheaccel.models import digits
from fheaccel.models.training.features import Dataset, dataset
from fheaccel.pipelines.tabular.grid import Row
from fheaccel.pipelines.tabular.tables import Table


def from_table(
    table: Table | None,
    target: str | None,
    ignored: Sequence[str],
    decimal: str | None,
    classify: bool | None,
) -> Dataset:
    """Shuffled, always in the same way, since tables are often sorted."""
    data = dataset(table or _flats(), target, ignored, decimal, classify)
    return data.take(np.random.RandomState(0).permutation(len(data)))


def from_digits(path: Path | None, side: int, labels: Sequence[int] = range(10)) -> Dataset:
    """Averaged down to that side. Without a file, drawn ones with those labels."""
    images, found = digits.load_npz(path) if path else digits.examples(640, labels=labels)
    step = digits.SIDE // side
    pixels = images.reshape(-1, side, step, side, step).mean(axis=(2, 4)).reshape(len(images), -1)
    classes, targets = np.unique(found, return_inverse=True)
    names = tuple(f"pixel {row},{column}" for row in range(side) for column in range(side))
    codes, shown = targets.astype(np.float64), tuple(map(str, classes))
    return Dataset(names, pixels / 255, "digit", codes, shown, shares_units=True)


def _flats() -> Table:
    """Made-up rents, whose true coefficients can be read here."""
    random, rows = np.random.RandomState(0), []
    districts = {"centre": 300, "harbour": 120, "suburb": 0}
    for number in range(2, 202):
        area, age, lift = random.randint(25, 140), random.randint(90), random.randint(2)
        district = list(districts)[random.randint(3)]
        rent = 250 + 9 * area - 2 * age + 60 * lift + districts[district] + random.normal(0, 80)
        rows.append(
            Row(number, (f"{area}", f"{age}", ("no", "yes")[lift], district, f"{rent:.0f}"))
        )
    return Table("the example", ("area", "age", "lift", "district", "rent"), tuple(rows))
