"""The private evaluator that circuits are written against. Levels and scales are explicit.

It has three implementations: `encrypted` computes on ciphertexts, `simulator` on cleartext with
their noise, and `recorder` on nothing, to find the keys, time and memory that a circuit needs.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from fheaccel.core import keys
from fheaccel.core.arrays import Array, Plain
from fheaccel.core.chain import Basis, Level
from fheaccel.core.params import Params


@dataclass(frozen=True, eq=False)
class Value:
    data: Any  # The evaluator's own.
    level: Level
    slots: int

    def with_scale(self, scale: float) -> Value:
        """The same polynomial, read at another scale: a free product with a constant."""
        return replace(self, level=Level(self.level.bits, scale))


class Matrix(Protocol):
    """Entry p of diagonal d multiplies slot p + offsets[d] into slot p."""

    @property
    def rows(self) -> int: ...
    @property
    def columns(self) -> int: ...
    @property
    def offsets(self) -> tuple[int, ...]: ...
    @property
    def period(self) -> int:
        """The length of a diagonal, after which it repeats."""

    def diagonals(self) -> Array: ...
    def apply(self, batch: Array) -> Array: ...


@dataclass(frozen=True)
class GiantStep:
    rotation: int
    terms: tuple[tuple[int, int], ...]  # A diagonal's index, and its baby step.


@dataclass(frozen=True, eq=False)
class Schedule:
    """A matrix's diagonals, each offset split into a baby step and a giant step."""

    matrix: Matrix
    babies: tuple[int, ...]  # But for 0.
    giants: tuple[GiantStep, ...]  # The first has rotation 0.
    recurring: bool  # Whether its plaintexts are worth their memory.

    @property
    def gaps(self) -> list[int]:
        """Giant steps are taken by Horner's rule, so equal gaps between them share a key."""
        return [b.rotation - a.rotation for a, b in zip(self.giants, self.giants[1:], strict=False)]


@dataclass(frozen=True)
class Combination:
    """The sum of products of ciphertexts, of weighted ciphertexts, and of a constant."""

    products: Sequence[tuple[Value, Value]] = ()
    terms: Sequence[tuple[Value, Plain]] = ()
    constant: Plain = 0.0

    def __add__(self, other: Combination) -> Combination:
        products, terms = (*self.products, *other.products), (*self.terms, *other.terms)
        return Combination(products, terms, self.constant + other.constant)

    @property
    def operands(self) -> list[Value]:
        return [x for pair in self.products for x in pair] + [x for x, _ in self.terms]


class Evaluator(ABC):
    def __init__(self, params: Params) -> None:
        self.params = params
        self.chain = params._chain

    def combine(self, combination: Combination, level: Level) -> Value:
        """The combination at `level`, with at most one relinearisation and one rescaling.

        Weights absorb any difference of scale. Products cannot, and must rescale to the level's.
        With operands at the level's own size nothing is rescaled, so weights must be whole.
        """
        operands = combination.operands
        source = self.chain.basis(min(x.level.bits for x in operands))
        target = self.chain.basis(level.bits)
        if not combination.products:
            # Limbs beyond what the weights' precision needs are dropped for free.
            enough = max(level.scale, *(x.level.scale for x in operands))
            while self.chain.modulus(source[:-1]) >= self.chain.modulus(target) * round(enough):
                source = source[:-1]
        scale = level.scale * self.chain.ratio(source, target)
        for x, y in combination.products:
            assert math.isclose(x.level.scale * y.level.scale, scale, rel_tol=1e-14)
        slots = max(x.slots for x in operands)
        return Value(self._combine(combination, source, scale, level, slots), level, slots)

    def lower(self, x: Value, level: Level) -> Value:
        return x if x.level == level else self.combine(Combination(terms=[(x, 1.0)]), level)

    def fit(self, x: Value, level: Level) -> Value:
        """`x` on the level's primes: for free, at its own scale, if it has them all."""
        if set(self.chain.basis(level.bits)) <= set(self.chain.basis(x.level.bits)):
            return replace(x, level=Level(level.bits, x.level.scale))
        return self.lower(x, level)

    def rotate(self, x: Value, steps: int) -> Value:
        galois = keys.rotation_galois(steps, self.chain.log_n)
        return x if galois == 1 else replace(x, data=self._automorphism(x, galois, steps))

    def conjugate(self, x: Value) -> Value:
        galois = keys.conjugation_galois(self.chain.log_n)
        return replace(x, data=self._automorphism(x, galois, None))

    def transform(self, x: Value, schedule: Schedule, level: Level) -> Value:
        """The sum of each diagonal times its rotation of `x`, rescaled to `level`."""
        ratio = self.chain.ratio(self.basis_of(x), self.chain.basis(level.bits))
        data = self._transform(x, schedule, level.scale * ratio / x.level.scale, level)
        return Value(data, level, max(schedule.matrix.rows, schedule.matrix.columns))

    def raise_modulus(self, x: Value, level: Level) -> Value:
        """The message plus the old modulus times a polynomial that the ephemeral secret bounds."""
        return Value(self._raise_modulus(x, level), level, self.params.slots)

    def add_rotations(self, x: Value, slots: int) -> Value:
        """Adds up the slots that are congruent modulo `slots`."""
        while x.slots > slots:
            half = x.slots // 2
            total = Combination(terms=[(x, 1.0), (self.rotate(x, half), 1.0)])
            x = self._shorten(self.combine(total, x.level), half)
        return x

    def basis_of(self, x: Value) -> Basis:
        return self.chain.basis(x.level.bits)

    def _shorten(self, x: Value, slots: int) -> Value:
        return replace(x, slots=slots)

    @abstractmethod
    def _combine(
        self, combination: Combination, source: Basis, scale: float, level: Level, slots: int
    ) -> Any:
        """Sums over `source` at `scale`, then rescales."""

    @abstractmethod
    def _automorphism(self, x: Value, galois: int, steps: int | None) -> Any:
        """A rotation by `steps`, or without them the conjugation."""

    @abstractmethod
    def _transform(self, x: Value, schedule: Schedule, scale: float, level: Level) -> Any:
        """With the diagonals encoded at `scale`."""

    @abstractmethod
    def _raise_modulus(self, x: Value, level: Level) -> Any: ...
