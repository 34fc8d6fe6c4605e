"""Encrypted evidence that a ciphertext's bootstraps and polynomials got values that they can take.

A bootstrap is right only for values within its bound, and the server cannot see them. But it can
subtract the input from the output, and the client can then check that nothing is left. Beside a
polynomial it computes another, which is small on the interval and grows fast outside it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from fheaccel.circuits import witnesses as circuits
from fheaccel.graph import ops
from fheaccel.schemes.evaluation.evaluator import Combination, Evaluator, Value
from fheaccel.support.arrays import Array
from fheaccel.support.caching import cached_property

# As shares of the bound: what the sine loses of one value that is four times too large, which is
# still taken for right, and of each that is within it.
_OUTLIER_ERROR, _SINE_ERROR = 2.0**-12.5, 2.0**-20
# Noise is a product of Gaussians, whose tail is long.
_DEVIATIONS = 32
# Sums of witnesses have factors from this up to twice this, so that their errors cannot cancel.
_LEAST_FACTOR = 2.0**20
# Each bootstrap in a sum raises its tolerance.
_MOST_IN_A_SUM = 1024
MOST_APART = 16
# A watch is at most a quarter of its gain on the interval.
_WATCH_GAIN, _WATCH_CONTRAST = 64.0, 2.0


@dataclass(frozen=True, eq=False)
class Witness:
    """Outputs less inputs, at the lowest level: of one bootstrap, or a sum over several."""

    value: Value
    bootstraps: tuple[str, ...]  # The histories of their results.
    generation: int  # The most bootstraps in a row that lead to any of them.
    is_complex: bool  # A real bootstrap drops the imaginary noise, which then stays in here.
    bound: float  # The largest of theirs, times its factor.
    deviation: float
    ceiling: float = 0.0  # If it is a watch instead, its tolerance. That is not summed.

    @staticmethod
    def of_watch(value: Value, name: str) -> Witness:
        return Witness(value, (name,), 0, False, 0.0, 0.0, _WATCH_GAIN / 2)

    @cached_property
    def covered(self) -> frozenset[str]:
        return frozenset(self.bootstraps)

    @property
    def tolerance(self) -> float:
        share = _OUTLIER_ERROR + len(self.bootstraps) * _SINE_ERROR
        return self.ceiling or float(share * self.bound + _DEVIATIONS * self.deviation)

    def holds(self, slots: Array) -> bool:
        parts = (slots.real, slots.imag) if self.is_complex else (slots.real,)
        return all(np.abs(part).max() <= self.tolerance for part in parts)


def watch_for(limits: ops.Range, available: int) -> ops.Watch:
    """With too few levels, its alarm is farther out than the limit."""
    levels = min(circuits.levels_for(limits.usual, limits.limit, _WATCH_CONTRAST), available)
    edge = math.cosh(math.acosh(_WATCH_CONTRAST) / 2 ** (levels - 1))
    return ops.Watch(levels, limits.usual, limits.usual * edge, _WATCH_GAIN)


def merged(operands: Iterable[tuple[Witness, ...]]) -> tuple[Witness, ...]:
    """Without those whose bootstraps others cover."""
    distinct = {each for each in operands if each}
    if len(distinct) < 2:
        return distinct.pop() if distinct else ()
    kept, covered = [], set[str]()
    for witness in sorted(set[Witness]().union(*distinct), key=_precedence):
        if not witness.covered <= covered:
            kept.append(witness)
            covered |= witness.covered
    return tuple(kept)


def summed(ev: Evaluator, witnesses: Sequence[Witness], apart: int) -> tuple[Witness, ...]:
    """Fewer, but with the latest left `apart`, which other ciphertexts may not have.

    No sum has a bootstrap twice. In a loop its weight would keep doubling, and drown the others.
    """
    watches = [each for each in witnesses if each.ceiling]
    by_age = sorted(
        {*witnesses}.difference(watches), key=lambda each: (each.generation, _precedence(each))
    )
    older = max(len(by_age) - apart, 0)
    sums: list[tuple[list[Witness], set[str]]] = []
    for witness in by_age[:older]:
        for terms, covered in sums:
            if (
                terms[0].is_complex == witness.is_complex
                and covered.isdisjoint(witness.covered)
                and len(covered) + len(witness.covered) <= _MOST_IN_A_SUM
            ):
                terms.append(witness)
                covered |= witness.covered
                break
        else:
            sums.append(([witness], set(witness.covered)))
    return *(_sum(ev, terms) for terms, _ in sums), *by_age[older:], *watches


def _precedence(witness: Witness) -> tuple[int, tuple[str, ...]]:
    """The same on every rank."""
    return -len(witness.bootstraps), witness.bootstraps


def _sum(ev: Evaluator, terms: Sequence[Witness]) -> Witness:
    if not terms[1:]:
        return terms[0]
    weighted = [(term, _factor(term, ev.params.max_value)) for term in terms]
    total = Combination(terms=[(term.value, factor) for term, factor in weighted])
    return Witness(
        ev.combine(total, ev.params.levels[0]),
        tuple(name for term in terms for name in term.bootstraps),
        max(term.generation for term in terms),
        terms[0].is_complex,
        max(factor * term.bound for term, factor in weighted),
        math.hypot(*(factor * term.deviation for term, factor in weighted)),
    )


def _factor(witness: Witness, max_value: float) -> float:
    """It gives every bootstrap about the same share of the tolerance, whatever its bound."""
    if witness.bootstraps[1:]:
        return 1.0
    chance = int(witness.bootstraps[0][:8], 16) / 16**8
    return float(round(_LEAST_FACTOR * (1 + chance) * max_value / witness.bound))
