"""The private evaluator that circuits are written against. Levels and scales are explicit.

It has three implementations: `encrypted` computes on ciphertexts, `simulator` on cleartext with
their noise, and `recorder` on nothing, to find the keys, time and memory that a circuit needs.

Every rank runs the same circuit. An evaluator works on the values that its team holds.
"""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias

from fheaccel.devices import teams
from fheaccel.devices.algorithms import Hoisting
from fheaccel.devices.dataflows import BROADCAST, Flow, Policy, Work
from fheaccel.devices.teams import Team
from fheaccel.params.chain import Basis, Level
from fheaccel.params.parameters import Params
from fheaccel.rlwe import keys
from fheaccel.support.arrays import Array, Plain
from fheaccel.support.caching import cached_property

# A bootstrap of huge values takes their scale down to about 1, and a weight's must not follow it.
_LEAST_WEIGHT_SCALE = 2.0**28


@dataclass(frozen=True, eq=False)
class Value:
    data: Any  # The evaluator's own.
    level: Level
    slots: int
    noise: float = 0.0  # Of integers, as params.noise estimates it.

    def with_scale(self, scale: float) -> Value:
        """The same polynomial, read at another scale: a free product with a constant."""
        return replace(self, level=Level(self.level.bits, scale))


# A value rotated by some steps, or without them conjugated.
Turn: TypeAlias = tuple[Value, int | None]
# A value, the team that holds it, and the team that needs it.
Move: TypeAlias = tuple[Value, Team, Team]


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
    span: int = 0  # Unless 0, the most baby steps in one direction that share a ModUp.

    @cached_property
    def hops(self) -> dict[int, list[int]]:
        """The baby steps that are made from each earlier one. Evenly spaced ones share keys."""
        hops: dict[int, list[int]] = {}
        for side in [b for b in self.babies if b < 0][::-1], [b for b in self.babies if b > 0]:
            for place, baby in enumerate(side):
                first = place - place % self.span if self.span else 0
                hops.setdefault(side[first - 1] if first else 0, []).append(baby)
        return {source: sorted(babies) for source, babies in hops.items()}

    @cached_property
    def with_minimum_keys(self) -> Schedule:
        return replace(self, span=1)

    @cached_property
    def work(self) -> Work:
        """Hoisted twice. A hop or giant step lowers one half and raises it. The end lowers both."""
        giants = len(self.giants) - 1
        raisings = len(self.hops.keys() | {0}) + giants
        products = len(self.babies) + giants
        return Work(raisings, products, raisings + 1, raisings, len(self.matrix.offsets))

    @property
    def gaps(self) -> list[int]:
        """Taken by Horner's rule, giant steps with equal gaps between them share a key."""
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
    def __init__(self, params: Params, policy: Policy | None = None) -> None:
        self.params = params
        self.chain = params.chain
        self.policy = policy or Policy()
        self.team: Team = tuple(range(self.policy.ranks))

    def on(self, team: Team) -> Evaluator:
        view = copy.copy(self)
        view.team = team
        return view

    def stream_team(self, stream: Sequence[tuple[int, int]]) -> Team:
        """Each pair is an index and a count, of a stream within the one before."""
        team = self.team
        for index, count in stream if self.policy.streams else ():
            team = teams.part(team, index, count)
        return team

    def move(self, moves: Sequence[Move]) -> list[Value]:
        """All in one transfer."""
        return [x for x, _, _ in moves]

    def streams(
        self, circuit: Callable[[Evaluator, Value], Value], inputs: Sequence[Value]
    ) -> list[Value]:
        """The circuit at each input, side by side on parts of the team."""
        parts = [self.stream_team([(i, len(inputs))]) for i in range(len(inputs))]
        there = self.move([(x, self.team, part) for x, part in zip(inputs, parts, strict=True)])
        results = [(circuit(self.on(part), x), part) for x, part in zip(there, parts, strict=True)]
        return self.move([(y, part, self.team) for y, part in results])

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
            largest = max(x.level.scale for x in operands)
            enough = max(level.scale, largest, _LEAST_WEIGHT_SCALE * largest / level.scale)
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
        return self.turn([(x, steps)])[0]

    def conjugate(self, x: Value) -> Value:
        return self.turn([(x, None)])[0]

    def turn(self, turns: Sequence[Turn]) -> list[Value]:
        """Rotations at one level, as a batch: each operand is raised, and sent, only once."""
        moving = [(x, steps) for x, steps in turns if self.galois(steps) != 1]
        results = self._automorphisms([[turn] for turn in moving]) if moving else []
        data = dict(zip(moving, results, strict=True))
        return [replace(x, data=data.get((x, steps), x.data)) for x, steps in turns]

    def sum_turns(self, turns: Sequence[Turn]) -> Value:
        """The sum of rotations at one level, none the identity, with one ModDown."""
        return replace(turns[0][0], data=self._automorphisms([turns])[0])

    def transform(self, x: Value, schedule: Schedule, level: Level) -> Value:
        """The sum of each diagonal times its rotation of `x`, rescaled to `level`."""
        ratio = self.chain.ratio(self.basis_of(x), self.chain.basis(level.bits))
        scale, policy = level.scale * ratio / x.level.scale, self.policy
        schedule = schedule.with_minimum_keys if policy.algorithms.minimum_keys else schedule
        hoisting = policy.hoisting(self.chain, self.basis_of(x), self.team, schedule.work)
        # A lean bootstrap has no room for the noise of more ModDowns.
        if hoisting == "double" or (schedule.recurring and self.params.is_lean):
            data = self._transform(x, schedule, scale, level)
        else:
            data = self.lower(self._rotated_sum(x, schedule, scale, hoisting), level).data
        return Value(data, level, max(schedule.matrix.rows, schedule.matrix.columns))

    def _rotated_sum(self, x: Value, schedule: Schedule, scale: float, hoisting: Hoisting) -> Value:
        """A transform of whole rotations, before its rescaling."""
        flow, aggregated = self._transform_flows(self.basis_of(x), schedule)
        exact, babies = copy.copy(self), {0: x}
        exact.policy = replace(self.policy, keyswitch=flow.dataflow)
        is_shared = hoisting == "single" and self.policy.batching
        for source, reached in schedule.hops.items():
            for batch in [reached] if is_shared else [[baby] for baby in reached]:
                turns = [(babies[source], baby - source) for baby in batch]
                babies |= zip(batch, exact.turn(turns), strict=True)
        level = Level(x.level.bits, x.level.scale * scale)
        sums = (Value(each, level, x.slots) for each in self._weigh(babies, schedule, scale))

        def plus(a: Value, b: Value) -> Value:
            return self.combine(Combination(terms=[(a, 1.0), (b, 1.0)]), level)

        if aggregated:
            summing = copy.copy(self)
            summing.policy = replace(self.policy, keyswitch=aggregated.dataflow)
            turns = [(next(sums), giant.rotation) for giant in reversed(schedule.giants[1:])]
            return plus(summing.sum_turns(turns), next(sums))
        total = next(sums)
        for gap in reversed(schedule.gaps):
            total = plus(exact.rotate(total, gap), next(sums))
        return total

    def raise_modulus(
        self, x: Value, top: Level, stride: int, then: tuple[Schedule, Level] | None = None
    ) -> Value:
        """The message plus the old modulus times a polynomial that the ephemeral secret bounds, and
        the sum of its rotations by all multiples of `stride`. Those need no ModUp, and little key.

        `then` weighs them by a matrix's diagonals, all baby steps, and rescales to a level.
        """
        if then is None:
            return Value(self._raise_modulus(x, top, stride, None, 1.0, top), top, stride)
        schedule, level = then
        ratio = self.chain.ratio(self.chain.basis(top.bits), self.chain.basis(level.bits))
        data = self._raise_modulus(x, top, stride, schedule, level.scale * ratio / top.scale, level)
        return Value(data, level, schedule.matrix.rows)

    def add_rotations(self, x: Value, slots: int) -> Value:
        """Adds up the slots that are congruent modulo `slots`."""
        while x.slots > slots:
            half = x.slots // 2
            total = Combination(terms=[(x, 1.0), (self.rotate(x, half), 1.0)])
            x = self._shorten(self.combine(total, x.level), half)
        return x

    def basis_of(self, x: Value) -> Basis:
        return self.chain.basis(x.level.bits)

    def galois(self, steps: int | None) -> int:
        log_n = self.chain.log_n
        return (
            keys.conjugation_galois(log_n) if steps is None else keys.rotation_galois(steps, log_n)
        )

    def _key_for(self, steps: int | None) -> str:
        return keys.automorphism_key(self.galois(steps))

    def _flow(self, basis: Basis, operands: int = 1, results: int = 1) -> Flow:
        return self.policy.flow(self.chain, basis, self.team, operands, results)

    def _raising(self, x: Value, top: Level, stride: int) -> tuple[Flow, dict[int, str]]:
        """The flow, and the key for each rotation."""
        steps = range(0, self.params.slots, stride)
        split = self.chain.whole_digit(self.basis_of(x), self.chain.basis(top.bits))
        return Flow(BROADCAST, self.team, split), {
            s: keys.raising_key(self.galois(s)) for s in steps
        }

    def _turning_flow(self, sums: Sequence[Sequence[Turn]]) -> Flow:
        operands = {x for turns in sums for x, _ in turns}
        return self._flow(self.basis_of(sums[0][0][0]), len(operands), len(sums))

    def _transform_flows(self, basis: Basis, schedule: Schedule) -> tuple[Flow, Flow | None]:
        giants = len(schedule.gaps) * (not self.policy.algorithms.minimum_keys)
        return self.policy.transform_flows(self.chain, basis, self.team, schedule.work, giants)

    def _shorten(self, x: Value, slots: int) -> Value:
        return replace(x, slots=slots)

    @abstractmethod
    def _combine(
        self, combination: Combination, source: Basis, scale: float, level: Level, slots: int
    ) -> Any:
        """Sums over `source` at `scale`, then rescales."""

    @abstractmethod
    def _automorphisms(self, sums: Sequence[Sequence[Turn]]) -> list[Any]: ...

    @abstractmethod
    def _transform(self, x: Value, schedule: Schedule, scale: float, level: Level) -> Any:
        """With the diagonals encoded at `scale`."""

    def _weigh(
        self, babies: Mapping[int, Value], schedule: Schedule, scale: float
    ) -> Iterator[Any]:
        """Each giant step's sum, from the last. A simulator takes its matrices whole."""
        raise NotImplementedError

    @abstractmethod
    def _raise_modulus(
        self,
        x: Value,
        top: Level,
        stride: int,
        schedule: Schedule | None,
        scale: float,
        level: Level,
    ) -> Any: ...
