"""The papers' order: raise the modulus, coefficients to slots, reduce, slots to coefficients.

Both transforms then run on many limbs, and the last one magnifies the reduction's error by the root
of the slots. Nothing chooses it but a chip's file.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np

from fheaccel.circuits.bootstrap import dft, reduction
from fheaccel.circuits.bootstrap.plan import Plan
from fheaccel.circuits.linear import bsgs, folding
from fheaccel.params.chain import Level
from fheaccel.schemes.evaluation.evaluator import Evaluator, Schedule, Value
from fheaccel.support.arrays import Array


def bootstrap(ev: Evaluator, x: Value, level: Level, bound: float) -> Value:
    """Of complex values. If half of the slots are free, both parts share one reduction there."""
    slots, is_packed = x.slots, x.slots < ev.params.slots
    *above, _ = ev.params.bootstrap_sizes.last_steps(level.bits)
    plan = Plan.of(ev.params, slots, Level(above[0], level.scale), 2 * bound)
    raised = ev.raise_modulus(ev.lower(x, plan.lower[-1]), plan.upper[0], ev.params.slots)
    y = ev.add_rotations(raised, slots)
    for group, after in zip(plan.upper_groups, plan.upper[1:], strict=True):
        is_last = group is plan.upper_groups[-1]
        y = ev.transform(y, _schedule(slots, group, True, is_packed and is_last), after)

    units = (1.0,) if is_packed else (1.0, 1j)
    parts = reduction.sines(ev, y, units, plan.reduction)
    y, *imaginary = (part.with_scale(level.scale) for part in parts)
    y = folding.joined(ev, y, *imaginary) if imaginary else y

    groups = plan.lower_groups
    levels = [*(Level(bits, level.scale) for bits in above[1 : len(groups)]), level]
    for group, after in zip(groups, levels, strict=True):
        y = ev.transform(y, _schedule(slots, group, False, is_packed and group is groups[0]), after)
        y = ev.add_rotations(y, slots)
    return y


@dataclass(frozen=True)
class _Halves:
    """Stages on two runs of the slots, with the second's results times `unit`."""

    stages: dft.Stages
    unit: complex

    @property
    def rows(self) -> int:
        return self.stages.slots

    columns = period = rows

    @property
    def offsets(self) -> tuple[int, ...]:
        return self.stages.offsets

    def diagonals(self) -> Array:
        whole = np.tile(self.stages.diagonals(), self.rows // self.stages.period)
        return np.asarray(whole * self._units)

    def apply(self, batch: Array) -> Array:
        return np.asarray(self.stages.apply(batch) * self._units)

    @property
    def _units(self) -> Array:
        return np.repeat([1, self.unit], self.rows // 2)


@cache
def _schedule(slots: int, stages: range, inverse: bool, is_packed: bool) -> Schedule:
    if not is_packed:
        return dft.schedule(slots, stages, inverse, False)
    matrix = _Halves(dft.Stages(2 * slots, stages, inverse), -1j if inverse else 1j)
    return bsgs.schedule(matrix, recurring=True)
