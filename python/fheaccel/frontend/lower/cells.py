"""Sums over each run of a tensor's elements, by rotations."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from fheaccel.frontend.lower.layout import Layout, deposited
from fheaccel.support.arrays import Array, Reals, next_power_of_two


@dataclass(frozen=True, eq=False)
class Cells:
    """Each run has a cell: the slots that differ only in some bits, in a group of ciphertexts."""

    layout: Layout
    bits: int
    groups: list[list[int]]
    group_of: Array  # Each run's,
    origins: Array  # and its cell's first slot.

    @staticmethod
    def of(layout: Layout, length: int, max_slots: int) -> Cells:
        """In that layout if its runs have cells of their own, or else in one where they do."""
        if cells := Cells.within(layout, length):
            return cells
        runs = np.arange(layout.positions.size // length)[:, None] * next_power_of_two(length)
        cells = Cells.within(Layout.fitted(runs + np.arange(length), max_slots), length)
        assert cells is not None
        return cells

    @staticmethod
    def within(layout: Layout, length: int) -> Cells | None:
        places, owners = (each.reshape(-1, length) for each in (layout.places, layout.owners))
        bits = int(np.bitwise_or.reduce(places ^ places[:, :1], axis=None)) | max(
            layout.width - 1, 0
        )
        count = layout.ciphertexts
        links = np.unique(owners[:, :1].astype(np.int64) * count + owners)
        shared = sparse.coo_array((np.ones(len(links)), np.divmod(links, count)), (count, count))
        total, labels = sparse.csgraph.connected_components(shared, directed=False)
        group_of, origins = labels[owners[:, 0]], places[:, 0] & ~bits
        if len(np.unique(group_of.astype(np.int64) * layout.slots + origins)) < len(origins):
            return None
        groups = [np.flatnonzero(labels == group).tolist() for group in range(total)]
        return Cells(layout, bits, groups, group_of, origins)

    @property
    def steps(self) -> list[int]:
        """Folding by these sums a cell into its first slot, and by their negatives spreads that."""
        return [1 << bit for bit in range(self.bits.bit_length()) if self.bits >> bit & 1]

    @property
    def size(self) -> int:
        return 1 << self.bits.bit_count()

    def offset(self, place: int) -> int:
        """Of a cell's slot, from its first."""
        return int(deposited(np.array(place), self.bits))

    def at_origins(self, group: int, values: Array | float) -> Reals:
        """Slots with each run's value in its cell's first."""
        slots, own = np.zeros(self.layout.slots), self.group_of == group
        slots[self.origins[own]] = np.broadcast_to(values, own.shape)[own]
        return slots

    def filled(self, group: int, values: Array | float) -> Reals:
        """Slots with each run's value all over its cell."""
        return np.asarray(self.at_origins(group, values)[np.arange(self.layout.slots) & ~self.bits])

    def leading(self, group: int, ciphertext: int) -> int | None:
        """How many of each cell's first slots hold its elements, if no others do."""
        used = self.layout.elements(ciphertext) >= 0
        origins = self.origins[self.group_of == group]
        count = int(used.sum()) // len(origins)
        firsts = origins[:, None] + deposited(np.arange(count), self.bits)
        return count if firsts.size == used.sum() and used[firsts].all() else None
