"""The record of one rank's work, from a real run or from a trace."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fheaccel.support.arrays import Array

# In the order of the runtime's KernelKind.
KERNELS = ("ntt", "inverse_ntt", "convert", "products", "encode", "sample")
COLLECTIVES = ("broadcast", "ring", "aggregate", "move")
KINDS = KERNELS + COLLECTIVES


@dataclass(frozen=True, eq=False)
class Track:
    kernels: Array  # Rows of the runtime's Kernel.
    steps: Sequence[str]
    rank: int
    ranks: int
    log_n: int
    limb_bits: float  # Of the modulus, on average.
    measured_on: str | None  # None for a trace.
    parameters: str  # In words.

    def of_kind(self, *kinds: str) -> Array:
        """A mask of the kernels."""
        return np.isin(self.kernels["kind"], [KINDS.index(kind) for kind in kinds])

    def without(self, *kinds: str) -> Track:
        return replace(self, kernels=self.kernels[~self.of_kind(*kinds)])

    @property
    def words_written(self) -> Array:
        kernels = self.kernels
        limbs = np.where(self.of_kind(*COLLECTIVES), kernels["received"], kernels["limbs"])
        return np.asarray(limbs.astype(np.int64) << kernels["log_size"])
