"""Slots to coefficients, raise the modulus, coefficients to slots, reduce."""

from __future__ import annotations

from collections.abc import Sequence

from fheaccel.circuits.bootstrap import dft, raising_first, reduction
from fheaccel.circuits.bootstrap.plan import Plan
from fheaccel.circuits.linear.folding import joined
from fheaccel.params.bootstrap_levels import to_slots_groups
from fheaccel.params.chain import Level
from fheaccel.schemes.evaluation.evaluator import Combination, Evaluator, Value


def bootstrap(ev: Evaluator, x: Value, level: Level, bound: float, is_complex: bool) -> Value:
    """`x`, whose parts are at most `bound`, at `level`. A real x loses its imaginary noise."""
    if ev.params.bootstrap_sizes.raises_first:
        return raising_first.bootstrap(ev, x, level, bound)
    parts = _refreshed_parts(ev, x, level, bound, (1.0, 1j) if is_complex else (1.0,))
    return joined(ev, *parts) if is_complex else parts[0]


def bootstrap_pair(ev: Evaluator, x: Value, y: Value, level: Level, bound: float) -> list[Value]:
    """Two real values as x + iy, for one more modular reduction than either alone."""
    x, y = (ev.lower(each, ev.params.levels[0]) for each in (x, y))
    if not ev.params.bootstrap_sizes.recipe.is_lean:
        return _refreshed_parts(ev, joined(ev, x, y), level, bound, (1.0, 1j))
    # Each one's imaginary noise would reach the other, and a steep polynomial makes that large.
    mirrored = ev.conjugate(ev.combine(Combination(terms=[(x, 1.0), (y, -1j)]), x.level))
    twice = ev.combine(Combination(terms=[(x, 1.0), (y, 1j), (mirrored, 1.0)]), x.level)
    doubled = Level(level.bits, level.scale / 2)
    parts = _refreshed_parts(ev, twice, doubled, 2 * bound, (1.0, 1j))
    return [part.with_scale(level.scale) for part in parts]


def _refreshed_parts(
    ev: Evaluator, x: Value, level: Level, bound: float, units: Sequence[complex]
) -> list[Value]:
    plan = Plan.of(ev.params, x.slots, level, bound)
    y = _to_slots(ev, _to_coefficients(ev, x, plan), plan)
    sines = reduction.sines(ev, y, units, plan.reduction)
    return [sine.with_scale(level.scale) for sine in sines]


def _to_coefficients(ev: Evaluator, x: Value, plan: Plan) -> Value:
    is_lean, slots = ev.params.bootstrap_sizes.recipe.is_lean, x.slots
    x = ev.lower(x, plan.lower[0])
    for group, level in zip(plan.lower_groups, plan.lower[1:], strict=True):
        x = ev.transform(x, dft.schedule(slots, group, False, is_lean), level)
    return x


def _to_slots(ev: Evaluator, x: Value, plan: Plan) -> Value:
    is_lean, slots, top = ev.params.bootstrap_sizes.recipe.is_lean, x.slots, plan.upper[0]
    steps = list(zip(plan.upper_groups, plan.upper[1:], strict=True))
    # Raising takes the rotations of the ring's longest stages, for the first matrix or the subring.
    longest = to_slots_groups(ev.params.slots)[0].start
    if steps[0][0].start == longest:
        group, level = steps.pop(0)
        x = ev.raise_modulus(x, top, 1 << longest, (dft.flat_schedule(slots, group), level))
    else:
        x = ev.add_rotations(ev.raise_modulus(x, top, max(1 << longest, slots)), slots)
    for group, level in steps:
        x = ev.transform(x, dft.schedule(slots, group, True, is_lean), level)
    return x
