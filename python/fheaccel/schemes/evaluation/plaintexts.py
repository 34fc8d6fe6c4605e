"""A matrix's diagonals as plaintexts: encoded as they are needed, and kept if they will recur."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TypeAlias

import numpy as np

from fheaccel import _native as native
from fheaccel.core.arrays import Array
from fheaccel.core.chain import Basis
from fheaccel.schemes.evaluation.evaluator import GiantStep, Schedule

# Giant steps are summed in batches with about this much plaintext, each reading the babies once.
BATCH_BYTES = 256 << 20
# Enough for the bootstraps of a few slot counts.
DEFAULT_BUDGET = 2 << 30
_SHORTEST_LIMB = 1024

Batch: TypeAlias = list[tuple[GiantStep, list[native.Poly]]]
Encoder: TypeAlias = Callable[[GiantStep], list[native.Poly]]


def diagonal_bytes(schedule: Schedule, basis: Basis) -> int:
    return 4 * max(2 * schedule.matrix.period, _SHORTEST_LIMB) * len(basis)


def matrix_bytes(schedule: Schedule, basis: Basis) -> int:
    return diagonal_bytes(schedule, basis) * len(schedule.matrix.offsets)


class Plaintexts:
    def __init__(self, ring: native.Ring, budget: int = DEFAULT_BUDGET, keep_all: bool = False):
        self._ring, self._budget, self._keep_all = ring, budget, keep_all
        self._kept: OrderedDict[tuple[Schedule, Basis, float], list[Batch]] = OrderedDict()

    def vector(self, basis: Basis, values: Array, scale: float) -> native.Poly:
        return native.encode(self._ring, basis, values[None], scale)[0]

    def polynomial(self, basis: Basis, coefficients: Array) -> native.Poly:
        return native.from_coefficients(self._ring, basis, coefficients[None])[0]

    def batches(self, schedule: Schedule, basis: Basis, scale: float) -> Iterator[Batch]:
        """The giant steps from last to first, each with a plaintext for each of its terms."""
        if not (schedule.recurring or self._keep_all):
            return self._encode(schedule, basis, scale)
        key = schedule, basis, scale
        batches = self._kept.get(key) or list(self._encode(schedule, basis, scale))
        self._kept[key] = batches
        with suppress(KeyError):  # Another thread has made room first.
            self._kept.move_to_end(key)
            while sum(matrix_bytes(s, b) for s, b, _ in list(self._kept)) > self._budget:
                self._kept.popitem(last=False)
        return iter(batches)

    def encoder(self, schedule: Schedule, basis: Basis, scale: float) -> Encoder:
        diagonals = schedule.matrix.diagonals()

        def plaintexts_of(giant: GiantStep) -> list[native.Poly]:
            rows = np.roll(diagonals[[index for index, _ in giant.terms]], giant.rotation, axis=1)
            return native.encode(self._ring, basis, rows, scale)

        return plaintexts_of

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
