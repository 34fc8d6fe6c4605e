"""Slots to coefficients, raise the modulus, coefficients to slots, reduce."""

from __future__ import annotations

import math
from functools import partial

from fheaccel.circuits.bootstrap import dft, reduction
from fheaccel.core import bootstrap_levels as sizes
from fheaccel.core.bootstrap_levels import MESSAGE_RATIO, UpperLevels
from fheaccel.core.chain import Level
from fheaccel.core.params import Params
from fheaccel.schemes.ckks.evaluator import Combination, Evaluator, Value

ANGLE = 2 * math.pi / MESSAGE_RATIO  # Of a message at its bound.
# sin(ANGLE * m) / GAIN is m. On [-1, 1] the line nearest to m^3 is 3m/4, so this slope leaves a
# quarter of the error that the tangent would.
GAIN = ANGLE * (1 - ANGLE * ANGLE / 8)


def bootstrap(ev: Evaluator, x: Value, level: Level, bound: float, is_complex: bool) -> Value:
    """`x`, whose parts are at most `bound`, at `level`. A real x loses its imaginary noise."""
    plan = ev.params._bootstrap_sizes.upper(ev.chain.log_n, x.slots, level.bits)
    levels = reduction_levels(ev.params, level, bound)
    coefficients = _to_coefficients(ev, x, bound)
    y = _to_slots(ev, _raise(ev, coefficients, plan), plan, levels[0])

    conjugate = ev.conjugate(y)
    units = (1.0, 1j) if is_complex else (1.0,)
    parts = []
    for unit in units:
        halves = [(y, unit.conjugate() / 2), (conjugate, unit / 2)]
        parts.append(ev.combine(Combination(terms=halves, constant=reduction.SHIFT), levels[0]))
    sines = ev.streams(partial(reduction.sine, levels=levels), parts)
    terms = [(sine.with_scale(level.scale), unit) for sine, unit in zip(sines, units, strict=True)]
    return ev.combine(Combination(terms=terms), level) if is_complex else terms[0][0]


def reduction_levels(params: Params, output: Level, bound: float) -> tuple[Level, ...]:
    """From the top. The sine's scale is the one at which the message has the output's."""
    bottom = Level(output.bits, output.scale * bound / GAIN)
    return params._chain.ladder(bottom, params._bootstrap_sizes.reduction_steps)[::-1]


def _to_coefficients(ev: Evaluator, x: Value, bound: float) -> Value:
    groups = sizes.to_coefficients_groups(x.slots)
    lowest = ev.params._levels[0]
    *inputs, bottom_bits = ev.params._bootstrap_sizes.lower
    bottom = Level(bottom_bits, _bottom_modulus(ev) / (MESSAGE_RATIO * bound))
    # The steps share the change of scale, in powers of two but for the last.
    shift = math.frexp(bottom.scale / lowest.scale)[1] // sizes.TO_COEFFICIENTS_MATRICES
    levels = [Level(bits, math.ldexp(lowest.scale, i * shift)) for i, bits in enumerate(inputs)]
    # Few slots take fewer matrices, and a constant takes the place of the others.
    first, *rest = [*levels[-len(groups) :], bottom]
    x = ev.lower(x, first)
    for group, level in zip(groups, rest, strict=True):
        x = ev.transform(x, dft.schedule(x.slots, group, False), level)
    return x


def _raise(ev: Evaluator, x: Value, plan: UpperLevels) -> Value:
    """With coefficients in [-1, 1], and back in the subring of x's slots."""
    copies = ev.params.slots // x.slots
    top = Level(plan.to_slots[0], _bottom_modulus(ev) * reduction.RADIUS * copies)
    return ev.add_rotations(ev.raise_modulus(x, top), x.slots)


def _to_slots(ev: Evaluator, x: Value, plan: UpperLevels, output: Level) -> Value:
    between = map(Level, plan.to_slots[1:], (2.0**bits for bits in plan.scale_bits))
    # Half the scale, which adding the conjugate doubles.
    levels = [*between, Level(output.bits, output.scale / 2)]
    for group, level in zip(sizes.to_slots_groups(x.slots), levels, strict=True):
        x = ev.transform(x, dft.schedule(x.slots, group, True), level)
    return x


def _bottom_modulus(ev: Evaluator) -> int:
    return ev.chain.modulus(ev.chain.basis(ev.params._bootstrap_sizes.lower[-1]))
