"""A real matrix times a real vector, with two diagonals in each complex one.

With X = x + i rot(x, -k), the real part of (D_d - i D_(d-k)) rot(X, d) is the terms of both.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from fheaccel.schemes.evaluation.evaluator import Combination, Evaluator, Matrix, Value
from fheaccel.support.arrays import Array, next_power_of_two
from fheaccel.support.caching import cached_property

_TRIED_SHIFTS = 8


@dataclass(frozen=True, eq=False)
class Folded:
    """Takes X, and gives half the product as its real part."""

    matrix: Matrix
    shift: int  # More than half the span of its offsets.

    @property
    def rows(self) -> int:
        return self.matrix.rows

    @property
    def columns(self) -> int:
        return self.matrix.columns

    @property
    def period(self) -> int:
        return self.matrix.period

    @cached_property
    def offsets(self) -> tuple[int, ...]:
        return tuple(np.unique(_places(self.matrix.offsets, self.shift)).tolist())

    def diagonals(self) -> Array:
        places, real = _places(self.matrix.offsets, self.shift), self.matrix.diagonals() / 2
        rows, is_moved = np.searchsorted(self.offsets, places), places != self.matrix.offsets
        folded = np.zeros((len(self.offsets), self.period), np.complex128)
        folded.real[rows[~is_moved]] = real[~is_moved]
        folded.imag[rows[is_moved]] = -real[is_moved]
        return folded

    def apply(self, batch: Array) -> Array:
        """Only the real part, from that of X, which has taken in x's imaginary noise."""
        return self.matrix.apply(batch.real) / 2


@lru_cache(maxsize=256)
def best_shift(offsets: tuple[int, ...]) -> int:
    """The one that pairs up the most."""
    distances = np.array(offsets) - min(offsets)
    least = int(distances.max()) // 2 + 1
    shifts = [next_power_of_two(least), *np.sort(distances[distances >= least])[:_TRIED_SHIFTS]]
    return int(min(shifts, key=lambda shift: len(np.unique(_places(offsets, shift)))))


def beside_rotation(ev: Evaluator, x: Value, steps: int, unit: complex = 1j) -> Value:
    return ev.combine(Combination(terms=[(x, 1.0), (ev.rotate(x, steps), unit)]), x.level)


def joined(ev: Evaluator, real: Value, imaginary: Value) -> Value:
    return ev.combine(Combination(terms=[(real, 1.0), (imaginary, 1j)]), real.level)


def plus_conjugate(ev: Evaluator, x: Value) -> Value:
    return ev.combine(Combination(terms=[(x, 1.0), (ev.conjugate(x), 1.0)]), x.level)


def _places(offsets: tuple[int, ...], shift: int) -> Array:
    own = np.array(offsets)
    return np.where(own > own.max() - shift, own, own + shift)
