"""Reduction modulo 1, as sin(2 pi x) for x near an integer.

The sine is cos(2 pi (x - 1/4)): a cosine of an eighth of that angle, and three double angles.
Shifting x by the quarter first makes the cosine even, so it is a polynomial in T_2.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial

import mpmath
import numpy as np
from numpy.polynomial.chebyshev import chebval

from fheaccel.circuits import polynomial
from fheaccel.params.bootstrap_levels import DOUBLE_ANGLES, PRECISE
from fheaccel.params.chain import Level
from fheaccel.params.security import EPHEMERAL_WEIGHT
from fheaccel.schemes.evaluation.evaluator import Combination, Evaluator, Value
from fheaccel.support.arrays import Reals
from fheaccel.support.errors import ParameterError

# The integer is a rounded sum of weight + 1 values that are uniform in [-1/2, 1/2].
LARGEST_INTEGER = (EPHEMERAL_WEIGHT + 1) // 2
# The input is x / RADIUS + SHIFT, which lies in [-1, 1].
RADIUS = LARGEST_INTEGER + 0.25 + 2 / PRECISE.message_ratio
SHIFT = -0.25 / RADIUS

_DEGREE = (1 << (len(PRECISE.reduction_steps) - DOUBLE_ANGLES - 1)) - 1
_WORST_ERROR = 2.0**-18  # As a share of the bound.


def sines(
    ev: Evaluator, x: Value, units: Sequence[complex], levels: Sequence[Level]
) -> list[Value]:
    """Of the real part of x over each unit, side by side. `x` has half the first level's scale."""
    conjugate, parts = ev.conjugate(x), []
    for unit in units:
        halves = [(x, unit.conjugate() / 2), (conjugate, unit / 2)]
        parts.append(ev.combine(Combination(terms=halves, constant=SHIFT), levels[0]))
    return ev.streams(partial(sine, levels=levels), parts)


def sine(ev: Evaluator, x: Value, levels: Sequence[Level]) -> Value:
    """`levels` runs from x's own down to the result's."""
    square = polynomial.double_angle(ev, x, levels[1])
    y = polynomial.evaluate(ev, square, _checked_coefficients(), levels[1:-DOUBLE_ANGLES])
    for level in levels[-DOUBLE_ANGLES:]:
        y = polynomial.double_angle(ev, y, level)
    return y


@cache
def _checked_coefficients() -> Reals:
    """The interval follows the ephemeral secret's weight, but the levels fix the degree."""
    coefficients = cosine_coefficients()
    position = np.arange(-LARGEST_INTEGER, LARGEST_INTEGER + 1) / RADIUS + SHIFT
    zeros = chebval(2 * position**2 - 1, coefficients)
    for _ in range(DOUBLE_ANGLES):
        zeros = 2 * zeros**2 - 1
    if not np.abs(zeros).max() * PRECISE.message_ratio / (2 * np.pi) < _WORST_ERROR:
        raise ParameterError(
            f"a bootstrap's polynomial of degree {_DEGREE} is too short for an ephemeral secret of "
            f"weight {EPHEMERAL_WEIGHT}; lower the weight, or give the reduction more levels"
        )
    return coefficients


@cache
def cosine_coefficients() -> Reals:
    """Least squares at the integers, where all inputs lie, in arithmetic that every machine
    rounds alike. An error counts by how much the double angles amplify it, and for somewhat less
    at the integers that hardly ever occur."""
    exact = mpmath.MPContext()  # The global one's precision is any thread's to change.
    exact.prec = 160
    rows, targets = [], []
    for integer in range(-LARGEST_INTEGER, LARGEST_INTEGER + 1):
        shifted = integer - exact.mpf(1) / 4
        angle = 2 * exact.pi * shifted / 2**DOUBLE_ANGLES
        weight = 1 / abs(exact.sin(angle)) / (1 + (exact.mpf(integer) / 10) ** 6)
        position = 2 * exact.acos(shifted / RADIUS)
        rows.append([weight * exact.cos(k * position) for k in range(_DEGREE + 1)])
        targets.append(weight * exact.cos(angle))
    solution = exact.lu_solve(exact.matrix(rows), exact.matrix(targets))
    return np.array([float(coefficient) for coefficient in solution])
