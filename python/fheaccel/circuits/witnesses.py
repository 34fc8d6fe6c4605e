"""Encrypted evidence that values stayed in range. docs/reference/precision.md has the method.

Each witness is a sum over slots that is near zero for a sound run, and large otherwise.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fheaccel.params.chain import Level
from fheaccel.schemes.evaluation.evaluator import Combination, Evaluator, Value
from fheaccel.support.arrays import Array, next_power_of_two

WEIGHT_SPREAD = 1.25


def watch(
    ev: Evaluator, x: Value, levels: Sequence[Level], quiet: float, limit: float, gain: float
) -> Value:
    """T_m(x / quiet)^2, scaled to be `gain` at the limit. Of all polynomials of its degree, it
    grows the fastest outside [-quiet, quiet]. `levels` runs from x's own to the result's.

    Slots hold unit * T_k, with whole factors that keep them about 1 at the limit.
    """
    unit, edge = quiet, limit / quiet
    for level in levels[1:-1]:
        edge = 2 * edge * edge - 1
        factor = max(round(2 / (unit * unit * edge)), 1)
        unit *= factor * unit / 2
        x = ev.combine(Combination([(x, _times(ev, x, factor))], constant=-unit), level)
    factor = max(round(gain / (unit * edge) ** 2), 1)
    return ev.combine(Combination([(x, _times(ev, x, factor))]), levels[-1])


def probe(
    ev: Evaluator, after: Value, before: Value, gain: float, seed: int, is_complex: bool
) -> Value:
    """What a bootstrap changed, with a random weight in each slot so that no errors cancel. The
    weights are encoded as a polynomial of whole numbers, which takes no level."""
    random = np.random.RandomState(seed)
    turns = random.uniform(size=after.slots)
    # A real bootstrap drops the imaginary noise, which must not reach the sum's real part.
    phases = np.exp(2j * np.pi * turns) if is_complex else np.where(turns < 0.5, 1.0, -1.0)
    weights = gain * phases * random.uniform(1, WEIGHT_SPREAD, after.slots)
    change = ev.combine(Combination(terms=[(after, 1.0), (before, -1.0)]), after.level)
    return ev.combine(Combination(terms=[(change, weights)]), after.level)


def pack(ev: Evaluator, values: Sequence[Value], width: int) -> Value:
    """Each value's sum over each of `width` samples' slots, in coefficients of its own (Chen, Dai,
    Kim and Song 2021). One that has overflowed therefore leaves the others readable."""
    slots, groups = max(x.slots for x in values), next_power_of_two(len(values))

    def merged(parts: Sequence[Value], period: int) -> Value:
        if period == width:
            return replace(parts[0], slots=slots)
        plus = minus = merged(parts[::2], period // 2)
        if parts[1:]:
            odd = merged(parts[1::2], period // 2)
            odd = ev.combine(Combination(terms=[(odd, _monomial(period))]), odd.level)
            plus, minus = (_sum(ev, minus, odd, sign) for sign in (1.0, -1.0))
        return _sum(ev, plus, ev.rotate(minus, period // 2))

    return ev.add_rotations(merged(values, groups * width), groups * width)


def unpack(slots: Array, width: int) -> Array:
    """From `pack`'s decrypted slots to each value's sums, one after another."""
    groups = len(slots) // width
    powers = _monomial(len(slots)) ** -np.arange(groups)[:, None]
    return np.asarray((powers * slots).reshape(groups, groups, width).mean(axis=1).ravel())


def sums(values: Sequence[Array], width: int) -> Array:
    """What `pack` and `unpack` give, for each row of cleartext slots."""
    slots, rows = max(x.shape[1] for x in values), len(values[0])
    totals = [x.reshape(rows, -1, width).sum(axis=1) * (slots // x.shape[1]) for x in values]
    return np.pad(
        np.hstack(totals), [(0, 0), (0, (next_power_of_two(len(totals)) - len(totals)) * width)]
    )


def levels_for(quiet: float, limit: float, contrast: float) -> int:
    """That `watch` needs for T_m to be `contrast` times as large at the limit as where quiet."""
    return 1 + max(math.ceil(math.log2(math.acosh(contrast) / math.acosh(limit / quiet))), 0)


def _monomial(period: int) -> Array:
    """The slots of the subring's variable, which a rotation by half the period negates."""
    exponents = [pow(5, j, 4 * period) for j in range(period)]
    return np.asarray(np.exp(0.5j * np.pi * np.array(exponents) / period))


def _times(ev: Evaluator, x: Value, factor: int) -> Value:
    return x if factor == 1 else ev.combine(Combination(terms=[(x, float(factor))]), x.level)


def _sum(ev: Evaluator, x: Value, y: Value, sign: float = 1.0) -> Value:
    return ev.combine(Combination(terms=[(x, 1.0), (y, sign)]), x.level)
