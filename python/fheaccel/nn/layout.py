"""Where each element of each tensor lies in the slots.

Images are multiplexed (Lee et al., 2022): a stride leaves the remaining pixels where they were, and
other channels fill the gaps. A kernel's tap is then the same rotation at every pixel.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from fheaccel.core.arrays import Array, Reals, next_power_of_two
from fheaccel.core.caching import cached_property
from fheaccel.nn.linear_map import LinearMap
from fheaccel.nn.network import Affine, Layer, Network, Product, Shape

# An image that would take this many times the ciphertexts on its input's grid moves to its own.
_MAX_WASTE = 4


@dataclass(frozen=True)
class Grid:
    """Planes of height x width slots, both powers of two so that rotations wrap round channels.

    A channel's pixels are `gap` apart, and a plane holds as many channels as fit between them.
    An image that outgrows a ciphertext deals its rows out among `phases` planes. Unlike halves,
    those share no edge, and a stride turns them into whole channels.
    """

    height: int
    width: int
    gap: tuple[int, int] = (1, 1)
    phases: int = 1

    @staticmethod
    def around(height: int, width: int, max_slots: int) -> Grid:
        height, width = next_power_of_two(height), next_power_of_two(width)
        phases = min(max(height * width // max_slots, 1), height)
        return Grid(height // phases, width, phases=phases)

    def strided(self, stride: tuple[int, int]) -> Grid:
        dropped = math.gcd(self.phases, stride[0])
        gap = self.gap[0] * stride[0] // dropped, self.gap[1] * stride[1]
        return Grid(self.height, self.width, gap, self.phases // dropped)

    def holds(self, height: int, width: int) -> bool:
        rows = -(-height // self.phases)
        return rows * self.gap[0] <= self.height and width * self.gap[1] <= self.width

    def positions(self, channels: int, height: int, width: int) -> Array:
        channel, y, x = np.ogrid[:channels, :height, :width]
        plane, cell = np.divmod(channel, math.prod(self.gap))
        y, phase = np.divmod(y, self.phases)
        row = (plane * self.phases + phase) * self.height + y * self.gap[0] + cell // self.gap[1]
        return np.ravel(row * self.width + x * self.gap[1] + cell % self.gap[1])


@dataclass(frozen=True, eq=False)
class Layout:
    positions: Array  # Of each element, in the ciphertexts' slots laid end to end.
    slots: int
    ciphertexts: int
    grid: Grid | None

    @staticmethod
    def split(positions: Array, max_slots: int, grid: Grid | None = None) -> Layout:
        slots = min(next_power_of_two(int(positions.max()) + 1), max_slots)
        occupied, ciphertext = np.unique(positions // slots, return_inverse=True)
        return Layout(ciphertext * slots + positions % slots, slots, len(occupied), grid)

    def matches(self, other: Layout) -> bool:
        return self.slots == other.slots and np.array_equal(self.positions, other.positions)

    def place(self, values: Array, unused: float = 0.0) -> Reals:
        """A row of slots for each ciphertext."""
        slots = np.full(self.ciphertexts * self.slots, unused)
        slots[self.positions] = values
        return slots.reshape(self.ciphertexts, self.slots)

    def reader(self, ciphertext: int) -> LinearMap:
        """From one ciphertext's slots to the tensor, which is zero where it lies in another."""
        owner, slot = np.divmod(self.positions, self.slots)
        return LinearMap.gather(np.where(owner == ciphertext, slot, -1), self.slots)

    def writer(self, ciphertext: int) -> LinearMap:
        """From the tensor to one ciphertext's slots."""
        return LinearMap.gather(self._elements[ciphertext], self.positions.size)

    @cached_property
    def _elements(self) -> Array:
        return self.place(np.arange(self.positions.size), unused=-1).astype(np.int32)


def choose_layouts(network: Network, max_slots: int) -> list[Layout]:
    uses = network.count_uses()
    layouts: list[Layout] = []
    for layer in network.layers:
        if isinstance(layer.operation, Affine):
            layouts.append(_after_affine(layer, layouts, max_slots))
        elif isinstance(layer.operation, Product):
            # An operand that is about to be computed anyway can be computed in the other's layout.
            leader, follower = sorted(layer.inputs, key=lambda i: _freedom(network, i, uses[i]))
            if _freedom(network, follower, uses[follower]):
                layouts[follower] = layouts[leader]
            layouts.append(layouts[leader])
        elif layer.inputs:
            layouts.append(layouts[layer.inputs[0]])
        else:
            layouts.append(_arrange(layer.shape, None, max_slots))
    return layouts


def _freedom(network: Network, index: int, uses: int) -> int:
    """How readily a layer takes any layout: 2 if it moves elements, 1 if it mixes them, else 0."""
    operation = network.layers[index].operation
    if uses > 1 or not isinstance(operation, Affine):
        return 0
    if any(linear.is_elementwise for linear in operation.maps):
        return 0
    return 1 if any(linear.mixers for linear in operation.maps) else 2


def _after_affine(layer: Layer, layouts: list[Layout], max_slots: int) -> Layout:
    assert isinstance(layer.operation, Affine)
    terms = list(zip(layer.operation.maps, (layouts[i] for i in layer.inputs), strict=True))
    for linear, layout in terms:
        if linear.is_elementwise:
            return layout  # A residual sum's identity term then needs no rotation.
    terms.sort(key=lambda term: not term[0].mixers)
    grids = (layout.grid.strided(linear.stride) for linear, layout in terms if layout.grid)
    return _arrange(layer.shape, next(grids, None), max_slots)


def _arrange(shape: Shape, inherited: Grid | None, max_slots: int) -> Layout:
    size = math.prod(shape)
    height = shape[-2] if len(shape) > 2 else 1
    width = shape[-1] if len(shape) > 1 else 1
    if height * width == 1:
        return Layout.split(np.arange(size), max_slots)

    def on(grid: Grid) -> Layout:
        return Layout.split(
            grid.positions(size // (height * width), height, width), max_slots, grid
        )

    compact = on(Grid.around(height, width, max_slots))
    if inherited is None or not inherited.holds(height, width):
        return compact
    aligned = on(inherited)
    return aligned if aligned.ciphertexts < _MAX_WASTE * compact.ciphertexts else compact
