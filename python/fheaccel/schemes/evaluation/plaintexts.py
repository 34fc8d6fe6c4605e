"""A matrix's diagonals as plaintexts: encoded as they are needed, and kept if they will recur."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from typing import TypeAlias

import numpy as np

from fheaccel import _native as native
from fheaccel._native import Lifetime
from fheaccel.params.chain import Basis, Chain
from fheaccel.schemes.evaluation.evaluator import GiantStep, Schedule
from fheaccel.support.arrays import Array
from fheaccel.support.errors import RangeError

# Giant steps are summed in batches with about this much plaintext, each reading the babies once.
BATCH_BYTES = 256 << 20
# Enough for the bootstraps of a few slot counts.
DEFAULT_BUDGET = 2 << 30
_SHORTEST_LIMB = 1024
# Twice the largest entry of a bootstrap's matrices, and of any other that is extended.
_RECURRING_ROOM, _WEIGHT_ROOM = 4, 1 << 8

Batch: TypeAlias = list[tuple[GiantStep, list[native.Poly]]]
Encoder: TypeAlias = Callable[[GiantStep], list[native.Poly]]


def diagonal_bytes(schedule: Schedule, basis: Basis) -> int:
    return 4 * max(2 * schedule.matrix.period, _SHORTEST_LIMB) * len(basis)


def matrix_bytes(schedule: Schedule, basis: Basis) -> int:
    return diagonal_bytes(schedule, basis) * len(schedule.matrix.offsets)


class Plaintexts:
    """`budget` is for the matrices that recur, and those of the `weights` that it is given.

    A graph keeps the plaintexts that are kept here, and unless memory `is_short` its vectors too.
    It streams in the slots of the others, and encodes them in each run.
    """

    def __init__(
        self,
        ring: native.Ring,
        budget: int = DEFAULT_BUDGET,
        weights: Container[Schedule] = (),
        is_short: bool = False,
    ) -> None:
        self._ring, self._budget, self._weights = ring, budget, weights
        self._vectors = Lifetime.passing if is_short else Lifetime.constant
        self._kept: OrderedDict[tuple[Schedule, Basis, float], list[Batch]] = OrderedDict()

    def vector(self, basis: Basis, values: Array, scale: float) -> native.Poly:
        return native.encode(self._ring, basis, values[None], scale, self._vectors)[0]

    def polynomial(self, basis: Basis, coefficients: Array) -> native.Poly:
        return native.from_coefficients(self._ring, basis, coefficients[None])[0]

    def batches(self, schedule: Schedule, basis: Basis, scale: float) -> Iterator[Batch]:
        """The giant steps from last to first, each with a plaintext for each of its terms."""
        if not self._keeps(schedule):
            return self._encode(schedule, basis, scale)
        key = schedule, basis, scale
        batches = self._kept.get(key) or list(self._encode(schedule, basis, scale))
        self._kept[key] = batches
        with suppress(KeyError):  # Another thread has made room first.
            self._kept.move_to_end(key)
            while sum(matrix_bytes(s, b) for s, b, _ in list(self._kept)) > self._budget:
                self._kept.popitem(last=False)
        return iter(batches)

    def extended(
        self, schedule: Schedule, chain: Chain, basis: Basis, scale: float
    ) -> Iterator[Batch]:
        """ARK's on-the-fly limb extension: as `batches`, from the fewest limbs that hold them."""
        room, count = _RECURRING_ROOM if schedule.recurring else _WEIGHT_ROOM, 1
        main = range(len(chain.small), len(chain.small) + len(chain.main))
        while chain.modulus(few := tuple(main[:count])) < room * abs(scale) and count < len(main):
            count += 1
        self.require_within(schedule, chain.modulus(few) / abs(scale) / 2)
        for batch in self.batches(schedule, few, scale):
            for giant, polys in batch:
                whole = native.sum_products(
                    self._ring, few, [[native.Term(None, x)] for x in polys]
                )
                yield [(giant, whole and native.mod_up(whole, [few], basis))]

    def require_within(self, schedule: Schedule, largest: float) -> None:
        if np.abs(schedule.matrix.diagonals()).max() >= largest:
            raise RangeError(
                f"a weight is {largest:.3g} or more, too large to extend; scale it down"
            )

    def encoder(self, schedule: Schedule, basis: Basis, scale: float) -> Encoder:
        diagonals = schedule.matrix.diagonals()
        lifetime = Lifetime.constant if self._keeps(schedule) else Lifetime.passing

        def plaintexts_of(giant: GiantStep) -> list[native.Poly]:
            rows = np.roll(diagonals[[index for index, _ in giant.terms]], giant.rotation, axis=1)
            return native.encode(self._ring, basis, rows, scale, lifetime)

        return plaintexts_of

    def _keeps(self, schedule: Schedule) -> bool:
        return schedule.recurring or schedule in self._weights

    def _encode(self, schedule: Schedule, basis: Basis, scale: float) -> Iterator[Batch]:
        plaintexts_of = self.encoder(schedule, basis, scale)
        batch: Batch = []
        for giant in reversed(schedule.giants):
            batch.append((giant, plaintexts_of(giant)))
            if (
                sum(len(polys) for _, polys in batch) * diagonal_bytes(schedule, basis)
                > BATCH_BYTES
            ):
                yield batch
                batch = []
        if batch:
            yield batch
