"""The evaluator on ciphertexts. A value's data is this rank's limbs of its two polynomials, or None
on a rank outside its team."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fheaccel import _native as native
from fheaccel._native import Poly, Term
from fheaccel.devices import teams
from fheaccel.devices.dataflows import Flow, Policy
from fheaccel.devices.teams import Team
from fheaccel.params.chain import Basis, Level
from fheaccel.params.parameters import Params
from fheaccel.rlwe import keys
from fheaccel.rlwe.encryption import Pair
from fheaccel.schemes.evaluation.evaluator import (
    Combination,
    Evaluator,
    Move,
    Schedule,
    Turn,
    Value,
)
from fheaccel.schemes.evaluation.plaintexts import Plaintexts
from fheaccel.schemes.evaluation.recorder import Recorder
from fheaccel.schemes.evaluation.switching import Sums, Switcher
from fheaccel.support.arrays import Plain


def moved(x: Value, ring: native.Ring) -> Value:
    return replace(x, data=[half.to(ring) for half in x.data])


class EncryptedEvaluator(Evaluator):
    def __init__(self, params: Params, switcher: Switcher, policy: Policy | None = None) -> None:
        super().__init__(params, policy)
        self.switcher, self.ring, self.rank = switcher, switcher.ring, switcher.rank
        self.plaintexts = Plaintexts(self.ring)

    def on(self, team: Team) -> Evaluator:
        # A rank outside the team only follows the levels.
        return (
            super().on(team) if self.rank in team else Recorder(self.params, self.policy).on(team)
        )

    def move(self, moves: Sequence[Move]) -> list[Value]:
        halves = [
            native.Move(half, self.basis_of(x), source, target)
            for x, source, target in moves
            if source != target
            for half in x.data or [Poly(self.ring)] * 2
        ]
        link = self.switcher.link
        pairs = _pairs(native.redistribute(link, halves) if link and halves else [])
        results = []
        for x, source, target in moves:
            pair = x.data if source == target else next(pairs)
            results.append(replace(x, data=pair if self.rank in target else None))
        return results

    def _combine(
        self, combination: Combination, source: Basis, scale: float, level: Level, slots: int
    ) -> Pair:
        sums: list[list[Term]] = [[], [], []]  # The coefficients of 1, s and s^2.
        for x, y in combination.products:
            for i, j in np.ndindex(2, 2):
                sums[i + j].append(Term(x.data[i], y.data[j]))
        for x, weight in combination.terms:
            encoded = self._plain(weight, source, scale / x.level.scale)
            for i in range(2):
                sums[i].append(Term(x.data[i], encoded))
        target = self.chain.basis(level.bits)
        # A vector may be too large to encode at a product's scale, and can as well come after.
        add_later = np.ndim(combination.constant) > 0 and source != target
        if not add_later:
            sums[0].append(Term(None, self._plain(combination.constant, source, scale)))

        if combination.products:
            pair = self.switch_key(keys.RELINEARISE, source, sums[2], sums[:2], target)
        else:
            pair = native.sum_products(self.ring, self.own(source), sums[:2])
            if source != target:
                pair = native.mod_switch(pair, source, target, self.spread())
        if add_later:
            total = [
                Term(pair[0]),
                Term(None, self._plain(combination.constant, target, level.scale)),
            ]
            return *native.sum_products(self.ring, self.own(target), [total]), pair[1]
        return pair

    def _automorphisms(self, sums: Sequence[Sequence[Turn]]) -> list[Pair]:
        flow = self._turning_flow(sums)
        operands = dict.fromkeys(x for turns in sums for x, _ in turns)
        seconds = self.lift(flow, [[Term(x.data[1])] for x in operands])
        lifted = dict(zip(operands, seconds, strict=True))
        uses = [
            (lifted[x], self._key_for(steps), result)
            for result, turns in enumerate(sums)
            for x, steps in turns
        ]

        def addends() -> Sums:
            special = self.chain.modulus(flow.split.special)
            firsts = ([Term(x.data[0], special, self.galois(s)) for x, s in t] for t in sums)
            return [half for first in firsts for half in (first, [])]

        return list(_pairs(self.switcher.switch(flow, uses, addends, flow.split.basis)))

    def _transform(self, x: Value, schedule: Schedule, scale: float, level: Level) -> Pair:
        """Double hoisting (Bossuat et al. 2021): one ModUp serves all baby steps, and everything
        stays over the extended basis until the end but for each giant step's second half."""
        flow, aggregated = self._transform_flows(self.basis_of(x), schedule)
        target = self.chain.basis(level.bits)
        lifted = self.lift(flow, [[Term(half)] for half in x.data])
        babies: dict[int, Pair] = {0: lifted}
        for source, reached in schedule.hops.items():
            first, second = babies[source]
            start = first, self._rounded(flow, second) if source else second
            for batch in [reached] if self.policy.batching else [[b] for b in reached]:
                steps = [baby - source for baby in batch]
                babies |= zip(batch, self._baby_steps(flow, start, steps), strict=True)

        inner_sums = self._inner_sums(babies, schedule, flow.limbs(self.rank), scale)
        if aggregated:
            return self._sum_giant_steps(flow, aggregated, schedule, inner_sums, target)
        total = next(inner_sums)
        for gap in reversed(schedule.gaps):
            total = self._giant_step(flow, total, gap, inner_sums.__next__)
        return native.mod_switch(total, flow.split.extended, target, self.spread(flow.shared))

    def _baby_steps(self, flow: Flow, lifted: Pair, steps: Sequence[int]) -> Iterator[Pair]:
        uses = [(lifted[1], self._key_for(step), i) for i, step in enumerate(steps)]
        addends = [half for s in steps for half in ([Term(lifted[0], 1, self.galois(s))], [])]
        return _pairs(self.switcher.switch(flow, uses, lambda: addends, None))

    def _giant_step(self, flow: Flow, x: Pair, steps: int, inner_sum: Callable[[], Pair]) -> Pair:
        def addends() -> Sums:
            first, second = inner_sum()
            return [Term(x[0], 1, self.galois(steps)), Term(first)], [Term(second)]

        use = self._rounded(flow, x[1]), self._key_for(steps), 0
        return self.switcher.switch(flow, [use], addends, None)

    def _sum_giant_steps(
        self,
        flow: Flow,
        aggregated: Flow,
        schedule: Schedule,
        inner_sums: Iterator[Pair],
        target: Basis,
    ) -> Pair:
        uses, firsts = [], []
        for giant in reversed(schedule.giants[1:]):
            first, second = next(inner_sums)
            uses.append((self._rounded(flow, second), self._key_for(giant.rotation), 0))
            firsts.append(Term(first, 1, self.galois(giant.rotation)))
        first, second = next(inner_sums)
        addends = [*firsts, Term(first)], [Term(second)]
        return self.switcher.switch(aggregated, uses, lambda: addends, target)

    def _raise_modulus(
        self,
        x: Value,
        top: Level,
        stride: int,
        schedule: Schedule | None,
        scale: float,
        level: Level,
    ) -> Pair:
        bottom, (flow, names) = self.basis_of(x), self._raising(x, top, stride)
        limbs, special = flow.limbs(self.rank), self.chain.modulus(flow.split.special)
        switched = [Term(x.data[1])], [[Term(x.data[0])], []]
        pair = self.switch_key(keys.TO_EPHEMERAL, bottom, *switched, bottom)
        c0, c1 = native.mod_up(pair, [bottom], limbs, self.spread())
        period = schedule.matrix.rows if schedule else stride
        sums: list[list[Term]] = [[] for _ in range(2 * period // stride)]
        for steps, name in names.items():
            (b, a), galois = self.switcher.whole_key(name, flow), self.galois(steps)
            first = 2 * (steps % period // stride)
            sums[first] += Term(c0, special, galois), Term(c1, b, galois)
            sums[first + 1].append(Term(c1, a, galois))
        babies = dict(
            zip(
                range(0, period, stride),
                _pairs(native.sum_products(self.ring, limbs, sums)),
                strict=True,
            )
        )
        (total,) = self._inner_sums(babies, schedule, limbs, scale) if schedule else babies.values()
        target = self.chain.basis(level.bits)
        return native.mod_switch(total, flow.split.extended, target, self.spread())

    def _weigh(
        self, babies: Mapping[int, Value], schedule: Schedule, scale: float
    ) -> Iterator[Pair]:
        pairs = {steps: x.data for steps, x in babies.items()}
        return self._inner_sums(pairs, schedule, self.own(self.basis_of(babies[0])), scale)

    def _inner_sums(
        self, babies: Mapping[int, Pair], schedule: Schedule, limbs: Basis, scale: float
    ) -> Iterator[Pair]:
        if self.policy.algorithms.limb_extension:
            batches = self.plaintexts.extended(schedule, self.chain, limbs, scale)
        else:
            batches = self.plaintexts.batches(schedule, limbs, scale)
        for batch in batches:
            sums = [
                [
                    Term(babies[b][half], poly)
                    for (_, b), poly in zip(giant.terms, polys, strict=True)
                ]
                for giant, polys in batch
                for half in range(2)
            ]
            halves = native.sum_products(self.ring, limbs, sums)
            del sums, batch
            yield from _pairs(halves)

    def switch_key(
        self,
        name: str,
        basis: Basis,
        operand: Sequence[Term],
        rest: Sums,
        target: Basis,
        factor: int = 1,
    ) -> list[Poly]:
        flow = self._flow(basis)
        # One call reads the factors once; but between ranks, the rest hides a transfer.
        alone = len(self.team) == 1
        lifted, *early = self.lift(flow, [operand, *rest] if alone else [operand], factor)

        def addends() -> Sums:
            return [[Term(half)] for half in early or self.lift(flow, rest, factor)]

        return self.switcher.switch(flow, [(lifted, name, 0)], addends, target)

    def lift(self, flow: Flow, sums: Sums, factor: int = 1) -> list[Poly]:
        """Times the special modulus, as key switching takes its operands."""
        special = self.chain.modulus(flow.split.special)
        return native.sum_products(self.ring, flow.limbs(self.rank), sums, special * factor)

    def _rounded(self, flow: Flow, x: Poly) -> Poly:
        """The nearest multiple of the special modulus."""
        split, spread = flow.split, self.spread(flow.shared)
        special = self.chain.modulus(split.special)
        return native.mod_switch([x], split.extended, split.basis, spread, special)[0]

    def _plain(self, value: Plain, basis: Basis, scale: float) -> Poly | int:
        if isinstance(value, float | int):
            return round(value * scale)
        return self.plaintexts.vector(self.own(basis), np.atleast_1d(value), scale)

    def own(self, basis: Basis) -> Basis:
        return teams.share(basis, self.team, self.rank)

    def spread(self, shared: Basis = ()) -> native.Spread:
        return self.switcher.spread(self.team, self.policy.keyswitch, shared)


def _pairs(halves: Sequence[Poly]) -> Iterator[Pair]:
    return zip(halves[::2], halves[1::2], strict=True)
