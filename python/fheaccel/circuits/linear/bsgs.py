"""Matrix products by diagonals, with baby steps and giant steps."""

from __future__ import annotations

from collections import defaultdict
from functools import lru_cache

import numpy as np

from fheaccel.circuits.linear import folding
from fheaccel.params.chain import Level
from fheaccel.schemes.evaluation.evaluator import Evaluator, GiantStep, Matrix, Schedule, Value
from fheaccel.support.arrays import Array

# A giant step is a whole key switch, and a baby step only its product. The time of about five
# baby steps is counted as three, because each of those also needs a key of its own.
_GIANT_COST = 3


def schedule(matrix: Matrix, recurring: bool = False, span: int = 0) -> Schedule:
    return Schedule(matrix, *split(matrix.offsets), recurring, span)


@lru_cache(maxsize=256)
def split(diagonals: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[GiantStep, ...]]:
    """Their offsets as baby steps and giant steps."""
    offsets = np.array(diagonals)

    def cost(babies: Array) -> int:
        giants = offsets - babies
        return int(
            np.count_nonzero(np.unique(babies)) + _GIANT_COST * np.count_nonzero(np.unique(giants))
        )

    widths = [1 << log for log in range(int(np.abs(offsets).max()).bit_length() + 2)]
    # Centred baby steps suit a convolution, whose offsets lie around multiples of a row's length.
    splits = [(offsets + shift) % w - shift for w in widths for shift in (0, w // 2)]
    babies = min(splits, key=cost).tolist()

    terms: dict[int, list[tuple[int, int]]] = defaultdict(list, {0: []})
    for index, (offset, baby) in enumerate(zip(diagonals, babies, strict=True)):
        terms[offset - baby].append((index, baby))
    order = sorted(terms, key=lambda rotation: (rotation < 0, rotation))
    giants = tuple(GiantStep(rotation, tuple(terms[rotation])) for rotation in order)
    return tuple(sorted({*babies} - {0})), giants


def multiply(ev: Evaluator, x: Value, plan: Schedule, level: Level) -> Value:
    """The matrix times `x`, at `level`."""
    if not isinstance(plan.matrix, folding.Folded):
        return ev.add_rotations(ev.transform(x, plan, level), plan.matrix.rows)
    both = folding.beside_rotation(ev, x, -plan.matrix.shift)
    product = folding.plus_conjugate(ev, ev.transform(both, plan, level))
    return ev.add_rotations(product, plan.matrix.rows)
