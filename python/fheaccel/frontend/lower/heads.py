"""Where attention's heads lie in the slots."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fheaccel.circuits.linear.correlation import Skew
from fheaccel.frontend.lower.layout import Layout
from fheaccel.graph import ops


@dataclass(frozen=True)
class Heads:
    """Each row holds several heads side by side, and a group of ciphertexts has the same heads."""

    count: int
    rows: int
    row: int
    width: int

    @property
    def skew(self) -> Skew:
        return Skew(self.rows * self.row, self.row, self.width)

    @property
    def groups(self) -> range:
        return range(-(-self.count * self.width // self.row))

    def parts(self, features: int) -> int:
        """The ciphertexts in a group."""
        return -(-features // self.width)

    def of_features(self, tokens: int, features: int, tokens_last: bool = False) -> Layout:
        head, token, feature = np.ogrid[: self.count, :tokens, :features]
        positions = self._positions(head, token, feature, self.parts(features))
        positions = positions.swapaxes(1, 2) if tokens_last else positions
        return Layout.split(positions, self.rows * self.row, self.row)

    def of_pairs(self, tokens: int, others: int) -> Layout:
        head, token, other = np.ogrid[: self.count, :tokens, :others]
        positions = self._positions(head, token, (other - token) % self.rows, self.parts(self.rows))
        return Layout.split(positions, self.rows * self.row, self.row, self.width)

    def shifts(self, tokens: int, others: int) -> list[int]:
        """The rotation at which each ciphertext of a group's diagonals begins."""
        blocks = np.unique(np.arange(1 - tokens, others) % self.rows // self.width)
        return [int(block) * self.width * self.row for block in blocks]

    def _positions(
        self, head: np.ndarray, token: np.ndarray, place: np.ndarray, parts: int
    ) -> np.ndarray:
        group, start = np.divmod(head * self.width, self.row)
        part, place = np.divmod(place, self.width)
        return np.asarray(((group * parts + part) * self.rows + token) * self.row + start + place)


@dataclass(frozen=True)
class Cache:
    """Keys or values as a prompt leaves them: in `heads.of_features`, and zero after its end."""

    heads: Heads
    unit: float
    kept: tuple[ops.Keep, ...]  # For each ciphertext.
