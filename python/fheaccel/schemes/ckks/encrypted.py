"""The evaluator on ciphertexts. A value's data is its pair of polynomials."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fheaccel import _native as native
from fheaccel._native import Poly, Term
from fheaccel.core import keys
from fheaccel.core.arrays import Plain
from fheaccel.core.chain import Basis, Decomposition, Level
from fheaccel.core.params import Params
from fheaccel.core.rlwe import Pair
from fheaccel.schemes.ckks.encoding import encode
from fheaccel.schemes.ckks.evaluator import Combination, Evaluator, Schedule, Value
from fheaccel.schemes.ckks.plaintexts import Plaintexts


def moved(x: Value, ring: native.Ring) -> Value:
    return replace(x, data=[half.to(ring) for half in x.data])


class EncryptedEvaluator(Evaluator):
    def __init__(
        self, params: Params, switch_keys: Mapping[str, keys.SwitchKey], ring: native.Ring
    ) -> None:
        super().__init__(params)
        self.ring = ring
        self.plaintexts = Plaintexts(ring)
        self._keys = switch_keys
        self._expanded: dict[str, dict[int, tuple[Poly, Poly]]] = {}

    def load_key(self, name: str) -> dict[int, tuple[Poly, Poly]]:
        if name not in self._expanded:
            self._expanded[name] = self._keys[name].expand(self.ring)
        return self._expanded[name]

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
            split = self.chain.decompose(source)
            c0, c1, c2 = self._lift(split, sums)
            use = self._use(keys.RELINEARISE, split, [Term(c0)], [Term(c1)])
            (pair,) = self._switch(c2, split, [use])
        else:
            pair = native.sum_products(self.ring, source, sums[:2])
        if source != target:
            pair = native.mod_switch(pair, target)
        if add_later:
            constant = Term(None, self._plain(combination.constant, target, level.scale))
            return *native.sum_products(self.ring, target, [[Term(pair[0]), constant]]), pair[1]
        return pair

    def _automorphism(self, x: Value, galois: int, steps: int | None) -> Pair:
        return self._change_key(x.data, self.basis_of(x), keys.automorphism_key(galois))

    def _transform(self, x: Value, schedule: Schedule, scale: float, level: Level) -> Pair:
        """Double hoisting (Bossuat et al. 2021): one ModUp serves all baby steps, and everything
        stays over the extended basis until the end but for each giant step's second half."""
        basis = self.basis_of(x)
        split = self.chain.decompose(basis)
        lifted = self._lift(split, [[Term(half)] for half in x.data])
        babies: dict[int, Pair] = {0: lifted}
        if schedule.babies:
            uses = [self._rotation(steps, split, lifted[0]) for steps in schedule.babies]
            babies |= zip(schedule.babies, self._switch(lifted[1], split, uses), strict=True)

        inner_sums = self._inner_sums(babies, schedule, split.extended, scale)
        total = next(inner_sums)
        special = self.chain.modulus(split.special)
        for gap, inner in zip(reversed(schedule.gaps), inner_sums, strict=True):
            (rounded,) = native.mod_switch([total[1]], basis, special)
            (total,) = self._switch(rounded, split, [self._rotation(gap, split, total[0], inner)])
        return native.mod_switch(total, self.chain.basis(level.bits))

    def _raise_modulus(self, x: Value, level: Level) -> Pair:
        bottom, top = self.basis_of(x), self.chain.basis(level.bits)
        pair = self._change_key(x.data, bottom, keys.TO_EPHEMERAL)
        raised = [native.mod_up(half, [bottom], top)[0] for half in pair]
        return self._change_key(raised, top, keys.FROM_EPHEMERAL)

    def _inner_sums(
        self, babies: Mapping[int, Pair], schedule: Schedule, basis: Basis, scale: float
    ) -> Iterator[Pair]:
        for batch in self.plaintexts.batches(schedule, basis, scale):
            sums = [
                [
                    Term(babies[b][half], poly)
                    for (_, b), poly in zip(giant.terms, polys, strict=True)
                ]
                for giant, polys in batch
                for half in range(2)
            ]
            halves = native.sum_products(self.ring, basis, sums)
            del sums, batch
            yield from zip(halves[::2], halves[1::2], strict=True)

    def _change_key(self, pair: Pair, basis: Basis, name: str) -> Pair:
        split = self.chain.decompose(basis)
        c0, c1 = self._lift(split, [[Term(half)] for half in pair])
        use = self._use(name, split, [Term(c0, 1, keys.galois_of(name))], [])
        return native.mod_switch(self._switch(c1, split, [use])[0], basis)

    def _lift(self, split: Decomposition, sums: Sequence[Sequence[Term]]) -> list[Poly]:
        """Times the special modulus, as key switching takes its operands."""
        special = self.chain.modulus(split.special)
        return native.sum_products(self.ring, split.extended, sums, special)

    def _switch(self, x: Poly, split: Decomposition, uses: list[native.KeyUse]) -> list[list[Poly]]:
        return native.switch_keys(x, split.digits, split.extended, uses)

    def _rotation(
        self, steps: int, split: Decomposition, c0: Poly, plus: Pair | None = None
    ) -> native.KeyUse:
        galois = keys.rotation_galois(steps, self.chain.log_n)
        first, second = ([Term(half)] for half in plus) if plus else ([], [])
        return self._use(
            keys.automorphism_key(galois), split, [Term(c0, 1, galois), *first], second
        )

    def _use(self, name: str, split: Decomposition, *addends: list[Term]) -> native.KeyUse:
        key = self.load_key(name)
        return native.KeyUse([key[digit] for digit in split.indices], keys.galois_of(name), addends)

    def _plain(self, value: Plain, basis: Basis, scale: float) -> Poly | int:
        if isinstance(value, float | int):
            return round(value * scale)
        return encode(self.ring, basis, np.atleast_1d(value), scale)
