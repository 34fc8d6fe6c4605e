"""Where each element of a tensor lies in the slots."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fheaccel.frontend.linear_map import LinearMap
from fheaccel.support.arrays import Array, next_power_of_two
from fheaccel.support.caching import cached_property


@dataclass(frozen=True, eq=False)
class Layout:
    positions: Array  # Of each element, in the ciphertexts' slots laid end to end.
    slots: int
    ciphertexts: int
    row: int = 0  # If each token has a row of so many slots, at the same place in every ciphertext.
    width: int = 0  # If it holds pairs of tokens by diagonals, so many of those for each head.

    @staticmethod
    def split(positions: Array, slots: int, row: int = 0, width: int = 0) -> Layout:
        """Without the ciphertexts that would stay empty."""
        owner, slot = np.divmod(positions.ravel(), slots)
        is_occupied = np.bincount(owner) > 0
        placed = ((np.cumsum(is_occupied) - 1)[owner] * slots + slot).astype(np.int32)
        return Layout(placed, slots, int(is_occupied.sum()), row, width)

    @staticmethod
    def fitted(positions: Array, max_slots: int) -> Layout:
        """In as few slots as hold them."""
        return Layout.split(positions, min(next_power_of_two(int(positions.max()) + 1), max_slots))

    @staticmethod
    def compact(shape: Sequence[int], max_slots: int) -> Layout:
        """Planes whose sides are powers of two, so that rotations wrap round the channels.

        A plane that outgrows a ciphertext deals its rows out among several. Unlike halves, those
        share no edge, and a stride turns them into whole channels.
        """
        height = shape[-2] if len(shape) > 2 else 1
        width = shape[-1] if len(shape) > 1 else 1
        channel, y, x = np.ogrid[: math.prod(shape) // (height * width), :height, :width]
        height, width = next_power_of_two(height), next_power_of_two(width)
        phases = min(max(height * width // max_slots, 1), height)
        y, phase = np.divmod(y, phases)
        return Layout.fitted(
            ((channel * phases + phase) * (height // phases) + y) * width + x, max_slots
        )

    @staticmethod
    def by_rows(tokens: Array, rows: int, row: int) -> Layout:
        """Each element in the row of its token, after the earlier ones of that token."""
        order, counts = np.argsort(tokens, kind="stable"), np.bincount(tokens)
        feature = np.empty(len(tokens), np.int64)
        feature[order] = np.arange(len(tokens)) - np.repeat(np.cumsum(counts) - counts, counts)
        ciphertext, place = np.divmod(feature, row)
        return Layout.split((ciphertext * rows + tokens) * row + place, rows * row, row)

    @cached_property
    def owners(self) -> Array:
        """Each element's ciphertext."""
        return np.asarray(self.positions // self.slots)

    @cached_property
    def places(self) -> Array:
        """Each element's slot."""
        return np.asarray(self.positions % self.slots)

    @property
    def tokens(self) -> Array:
        """Each element's row."""
        return np.asarray(self.places // self.row)

    @property
    def features(self) -> Array:
        """Each element's place in its token's rows, laid end to end."""
        return np.asarray(self.owners * self.row + self.places % self.row)

    @property
    def is_full(self) -> bool:
        return self.positions.size == self.ciphertexts * self.slots

    def picked(self, source: Array) -> Layout:
        """Of some of the elements, which stay where they are."""
        return Layout.split(self.positions[source], self.slots, self.row, self.width)

    def sorted_by(self, sizes: Array) -> Layout:
        """With the features that have the largest sizes first."""
        largest = np.full(self.ciphertexts * self.row, -1.0)
        np.maximum.at(largest, self.features, sizes)
        rank = np.argsort(np.argsort(-largest, kind="stable"))
        ciphertext, place = np.divmod(rank[self.features], self.row)
        positions = ciphertext * self.slots + self.tokens * self.row + place
        return replace(Layout.split(positions, self.slots), row=self.row)

    def place(self, values: Array | float, unused: float = 0.0) -> Array:
        """A row of slots for each ciphertext."""
        slots = np.full(self.ciphertexts * self.slots, unused, np.result_type(values, 1.0))
        slots[self.positions] = values
        return slots.reshape(self.ciphertexts, self.slots)

    def elements(self, ciphertext: int) -> Array:
        """The element in each slot, or -1."""
        return np.asarray(self._elements[ciphertext])

    def reader(self, ciphertext: int) -> LinearMap:
        """From one ciphertext's slots to the tensor, which is zero where it lies in another."""
        return LinearMap.gather(np.where(self.owners == ciphertext, self.places, -1), self.slots)

    def writer(self, ciphertext: int) -> LinearMap:
        """From the tensor to one ciphertext's slots."""
        return LinearMap.gather(self.elements(ciphertext), self.positions.size)

    @cached_property
    def _elements(self) -> Array:
        return self.place(np.arange(self.positions.size), unused=-1).astype(np.int32)


@dataclass(frozen=True, eq=False)
class Packed:
    """A tensor in ciphertexts."""

    nodes: tuple[int, ...]
    layout: Layout
    unit: float | Array  # An element is its slot times this. Only an affine layer reads an array.
    bound: float  # In slots, as is the error.
    error: float = 1e-6
    is_clean: bool = True  # Whether the unused slots hold zero.
    is_certain: bool = False  # Whether the bound holds for every input that does not raise.


def deposited(numbers: Array, bits: int) -> Array:
    """With their bits moved to the places of those that are set in `bits`, lowest first."""
    result, rest = np.zeros_like(numbers, np.int64), numbers.astype(np.int64)
    while rest.any():
        lowest = bits & -bits
        result, rest, bits = result | (rest & 1) * lowest, rest >> 1, bits ^ lowest
    return result
