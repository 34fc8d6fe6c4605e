"""The evaluator that computes nothing, and notes the keys, time and memory that a circuit needs."""

from __future__ import annotations

from fheaccel.core import cost, keys
from fheaccel.core.chain import Basis, Level
from fheaccel.core.params import Params
from fheaccel.schemes.ckks import plaintexts
from fheaccel.schemes.ckks.evaluator import Combination, Evaluator, Schedule, Value


class Recorder(Evaluator):
    def __init__(self, params: Params) -> None:
        super().__init__(params)
        self.keys: keys.KeyPlan = {}
        self.cost = 0.0  # In the units of core.cost.
        self.scratch_bytes = 0  # The most that one operation needs beside its operands.
        self.encoded: dict[tuple[Schedule, Basis, float], int] = {}  # Each matrix's bytes.
        self._limb_bytes = 4 << params.log_n
        self._shapes: dict[Basis, keys.KeyShape] = {}

    def _combine(
        self, combination: Combination, source: Basis, scale: float, level: Level, slots: int
    ) -> None:
        target = self.chain.basis(level.bits)
        self.cost += cost.PRODUCT * 2 * len(combination.operands) * len(source)
        if combination.products:
            self._key_switch(keys.RELINEARISE, source)
        elif source != target:
            self.cost += 2 * cost.conversion_cost(len({*source} - {*target}), len(target))

    def _automorphism(self, x: Value, galois: int, steps: int | None) -> None:
        self._key_switch(keys.automorphism_key(galois), self.basis_of(x))

    def _transform(self, x: Value, schedule: Schedule, scale: float, level: Level) -> None:
        basis = self.basis_of(x)
        for steps in (*schedule.babies, *schedule.gaps):
            galois = keys.rotation_galois(steps, self.chain.log_n)
            self._need(keys.automorphism_key(galois), basis)
        sizes = self._sizes(basis)
        extended = self._shape(basis).basis
        encoded = plaintexts.matrix_bytes(schedule, extended)
        self.encoded[schedule, extended, scale] = encoded

        self.cost += len(schedule.giants) * cost.key_switch_cost(*sizes)
        self.cost += len(schedule.babies) * cost.key_product_cost(*sizes)
        self.cost += 2 * cost.CONVERSION * len(schedule.matrix.offsets) * len(extended)
        held = 0
        if not schedule.recurring:
            self.cost += encoded / self._limb_bytes
            largest = max(len(giant.terms) for giant in schedule.giants)
            batch = plaintexts.BATCH_BYTES + largest * plaintexts.diagonal_bytes(schedule, extended)
            # Until they are encoded, the diagonals are also there as numbers and sparse entries.
            held = min(encoded, batch) + 40 * len(schedule.matrix.offsets) * schedule.matrix.period
        self._hold(basis, 2 * (len(schedule.babies) + len(schedule.giants)), held)

    def _raise_modulus(self, x: Value, level: Level) -> None:
        self._key_switch(keys.TO_EPHEMERAL, self.basis_of(x))
        self._key_switch(keys.FROM_EPHEMERAL, self.chain.basis(level.bits))

    def _key_switch(self, name: str, basis: Basis) -> None:
        self._need(name, basis)
        self.cost += cost.key_switch_cost(*self._sizes(basis))
        self._hold(basis, 0, 0)

    def _need(self, name: str, basis: Basis) -> None:
        shape = self._shape(basis)
        self.keys[name] = self.keys.get(name, shape) | shape

    def _hold(self, basis: Basis, polys: int, other_bytes: int) -> None:
        """Beside these, a key switch holds its digits, its operands and its results."""
        shape = self._shape(basis)
        limbs = (polys + len(shape.digits) + 8) * len(shape.basis)
        self.scratch_bytes = max(self.scratch_bytes, limbs * self._limb_bytes + other_bytes)

    def _shape(self, basis: Basis) -> keys.KeyShape:
        if basis not in self._shapes:
            self._shapes[basis] = keys.KeyShape.serving(self.chain, basis)
        return self._shapes[basis]

    def _sizes(self, basis: Basis) -> tuple[int, int, int]:
        shape = self._shape(basis)
        return len(basis), len(shape.digits), len(shape.basis) - len(basis)
