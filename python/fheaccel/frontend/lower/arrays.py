"""Array operations one at a time, on slots that hold the elements themselves.

An array stays where it is for as long as it can, so reshaping and transposing are free. Everything
here is written with rotations and products with vectors, and so serves exact integers too.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from fheaccel.circuits.linear import bsgs
from fheaccel.frontend.lower.cells import Cells
from fheaccel.frontend.lower.layout import Layout, Packed, deposited
from fheaccel.graph.builder import GraphBuilder
from fheaccel.support import limits
from fheaccel.support.arrays import Array, next_power_of_two
from fheaccel.support.errors import InputError

_MOST_MASK_SLOTS = 1 << 28
# Up to here a matrix goes by its diagonals, in one level. A larger one takes a product and a sum.
_MOST_ENTRIES, _MOST_DIAGONALS = 1 << 22, 1 << 12


def fresh(shape: Sequence[int], slots: int) -> Layout:
    """Each axis has bits of the positions to itself, so that rotations sum along it."""
    _require_room(shape, -(-math.prod(map(next_power_of_two, shape)) // slots) >> len(shape))
    return _split(_padded(shape), slots)


def widened(x: Layout, own: Sequence[int], shape: Sequence[int]) -> Layout:
    """For its broadcast from one shape to the other. The new axes take bits that are free."""
    origins = x.positions.reshape(own).astype(np.int64)
    padded = (1,) * (len(shape) - len(own)) + tuple(own)
    added = _padded([n if length == 1 else 1 for n, length in zip(shape, padded, strict=True)])
    positions = origins | deposited(added, ~int(np.bitwise_or.reduce(origins, axis=None)))
    return _split(positions, x.slots) if positions.max() < 1 << 31 else fresh(shape, x.slots)


def picked(build: GraphBuilder, x: Packed, elements: Array) -> Packed:
    """Each element stays where it is, unless some are repeated or are -1, for zero."""
    flat = elements.ravel()
    if flat.min() < 0 or np.bincount(flat).max() > 1:
        return placed(build, x, flat, fresh(elements.shape, x.layout.slots))
    if len(flat) == x.layout.positions.size:
        return replace(x, layout=x.layout.picked(flat))
    return placed(build, x, flat, x.layout.picked(flat))


def placed(build: GraphBuilder, x: Packed, elements: Array, layout: Layout) -> Packed:
    """Those elements in that layout. Each moves once, and its copies then spread by doubling."""
    mover, nodes, present = _Mover(build, x), [], np.flatnonzero(elements >= 0)
    chosen = dict(_grouped(layout.owners[present], present))
    for ciphertext in range(layout.ciphertexts):
        own = chosen.get(ciphertext, present[:0])
        sources, places, shifts = _repetition(elements[own], layout.places[own])
        nodes.append(_spread(build, mover.gathered(sources, places), shifts))
    return Packed(tuple(nodes), layout, 1.0, 1.0)


def totals(build: GraphBuilder, x: Packed, length: int, gain: float) -> Packed:
    """Of each run of `length` elements."""
    size, slots = x.layout.positions.size, x.layout.slots
    if not (Cells.within(x.layout, length) and x.is_clean):
        roomy = fresh((size // length, length), slots)
        x = placed(build, x, np.arange(size), x.layout if Cells.within(x.layout, length) else roomy)
    cells = Cells.within(x.layout, length)
    assert cells
    nodes = []
    for number, group in enumerate(cells.groups):
        total = build.fold(build.add([x.nodes[i] for i in group], 1.0), cells.steps, 1.0)
        # The other slots have partial sums, which are not for whoever decrypts.
        nodes.append(build.scale(total, cells.at_origins(number, gain) if cells.steps else gain))
    positions = cells.group_of.astype(np.int64) * slots + cells.origins
    return Packed(tuple(nodes), _split(positions, slots), 1.0, 1.0)


def total_everywhere(build: GraphBuilder, x: Packed) -> Packed:
    """The sum of all the elements in every slot, which takes no level."""
    slots = x.layout.slots
    steps = [1 << bit for bit in range(slots.bit_length() - 1)]
    node = build.fold(build.add(x.nodes, 1.0), steps, 1.0)
    return Packed((node,), fresh((), slots), 1.0, 1.0, is_clean=False)


def by_diagonals(x: Layout, matrix: Array) -> Callable[[GraphBuilder, Packed], Packed] | None:
    """What takes an (n, k) matrix times each run of k elements, unless that is too large."""
    n, k = matrix.shape
    if (rows := x.positions.size // k) * matrix.size > _MOST_ENTRIES:
        return None
    layout = widened(x.picked(np.arange(0, rows * k, k)), (rows, 1), (rows, n))
    row, output, tap = np.nonzero(np.broadcast_to(matrix != 0, (rows, n, k)))
    targets, sources = row * n + output, row * k + tap
    pairs = layout.owners[targets].astype(np.int64) * x.ciphertexts + x.owners[sources]
    count = len(np.unique(pairs * x.slots + (x.places[sources] - layout.places[targets]) % x.slots))
    if count > min(_MOST_DIAGONALS, _MOST_MASK_SLOTS // x.slots):
        return None

    def write(build: GraphBuilder, packed: Packed) -> Packed:
        mover, chosen = (
            _Mover(build, packed),
            dict(_grouped(layout.owners[targets], targets * k + tap)),
        )
        nodes = []
        for ciphertext in range(layout.ciphertexts):
            own, taps = np.divmod(chosen.get(ciphertext, tap[:0]), k)
            nodes.append(
                mover.gathered(own // n * k + taps, layout.places[own], matrix[own % n, taps])
            )
        return Packed(tuple(nodes), layout, 1.0, 1.0)

    return write


class _Mover:
    """Makes ciphertexts of one array's elements. They share its rotations."""

    def __init__(self, build: GraphBuilder, x: Packed) -> None:
        self._build, self._x, self._sizes = build, x, np.bincount(x.layout.owners)
        self._rotated, self._masks = cache(build.rotate), 0
        self._made: dict[tuple[bytes, bytes], int] = {}

    def gathered(self, sources: Array, places: Array, weights: Array | None = None) -> int:
        if weights is not None:
            return self._sum(sources, places, weights)
        if (name := (sources.tobytes(), places.tobytes())) not in self._made:
            self._made[name] = self._sum(sources, places, np.ones(len(sources)))
        return self._made[name]

    def _sum(self, sources: Array, places: Array, weights: Array) -> int:
        layout, terms = self._x.layout, []
        half = layout.slots // 2
        offsets = (layout.places[sources] - places + half) % layout.slots - half
        for owner, own in _grouped(layout.owners[sources], np.arange(len(sources))):
            node, is_whole = self._x.nodes[owner], len(own) == self._sizes[owner]
            if (
                is_whole
                and self._x.is_clean
                and not np.ptp(offsets[own])
                and (weights[own] == 1).all()
            ):
                terms.append(self._rotated(node, int(offsets[own[0]])))
            else:
                terms.append(self._diagonals(node, offsets[own], places[own], weights[own]))
        return self._build.add(terms or [self._build.scale(self._x.nodes[0], 0.0)], 1.0)

    def _diagonals(self, node: int, offsets: Array, places: Array, weights: Array) -> int:
        """Each baby step comes from the one before, and each giant step goes on to the next."""
        build, slots = self._build, self._x.layout.slots
        distinct, entries = zip(*_grouped(offsets, np.arange(len(offsets))), strict=True)
        self._masks += len(distinct)
        if self._masks * slots > _MOST_MASK_SLOTS:
            raise InputError(
                f"this moves elements by over {_MOST_MASK_SLOTS // slots:,} different distances; "
                "encrypt the operands in the order and the shape in which they are combined"
            )
        steps, giants = bsgs.split(distinct)
        babies = {0: node}
        for side in [b for b in steps if b > 0], [b for b in reversed(steps) if b < 0]:
            for before, baby in itertools.pairwise([0, *side]):
                babies[baby] = self._rotated(babies[before], baby - before)
        total, at = list[int](), 0
        for giant in reversed(giants):
            terms = [build.rotate(each, at - giant.rotation) for each in total]
            for index, baby in giant.terms:
                diagonal, own = np.zeros(slots, weights.dtype), entries[index]
                diagonal[(places[own] + giant.rotation) % slots] = weights[own]
                terms.append(build.scale(babies[baby], diagonal))
            total, at = [build.add(terms, 1.0)], giant.rotation
        return total[0]


def _repetition(elements: Array, places: Array) -> tuple[Array, Array, tuple[int, ...]]:
    """Each element with its first place, and the distances of its copies, if all have the same."""
    order = np.lexsort([places, elements])
    distinct = len(np.unique(elements))
    if distinct and not len(elements) % distinct:
        sources, spots = (each[order].reshape(distinct, -1) for each in (elements, places))
        shifts = spots - spots[:, :1]
        if (sources == sources[:, :1]).all() and (shifts == shifts[0]).all():
            return sources[:, 0], spots[:, 0], tuple(shifts[0].tolist())
    return elements, places, (0,)


def _spread(build: GraphBuilder, node: int, shifts: tuple[int, ...]) -> int:
    """The sum of its rotations to the right by each shift. Halves that are alike are made once."""

    @cache
    def spread(own: tuple[int, ...]) -> int:
        if own == (0,):
            return node
        top = 1 << own[-1].bit_length() - 1
        low, high = tuple(s for s in own if s < top), tuple(s - top for s in own if s >= top)
        return build.add([*([spread(low)] if low else []), build.rotate(spread(high), -top)], 1.0)

    return spread(shifts)


def _grouped(keys: Array, items: Array) -> Iterator[tuple[int, Array]]:
    order = np.argsort(keys, kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    return zip(distinct.tolist(), np.split(items[order], starts[1:]), strict=False)


def _padded(shape: Sequence[int]) -> Array:
    positions = np.zeros((), np.int64)
    for length in shape:
        positions = positions[..., None] * next_power_of_two(length) + np.arange(length)
    return positions


def _split(positions: Array, slots: int) -> Layout:
    layout = Layout.split(positions, slots)
    _require_room(positions.shape, layout.ciphertexts)
    return layout


def _require_room(shape: Sequence[int], ciphertexts: int) -> None:
    if ciphertexts > (most := limits.PORT_CIPHERTEXTS.most):
        raise InputError(
            f"an array of shape {tuple(shape)} would take over {most:,} ciphertexts; use more "
            "slots or a larger log_n, or work on a part at a time"
        )
