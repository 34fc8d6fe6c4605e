"""Writes an affine layer, in the layout and the unit that its reader wants."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fheaccel.frontend.linear_map import LinearMap
from fheaccel.frontend.lower.blocks import blocks, is_in_place, largest_image
from fheaccel.frontend.lower.layout import Layout, Packed
from fheaccel.graph import ops
from fheaccel.graph.builder import GraphBuilder
from fheaccel.graph.matrix import Factor, FactoredMatrix, HybridMatrix
from fheaccel.support.arrays import Array, rounded_up
from fheaccel.support.caching import cached_property

MAX_DRIFT = 16.0  # How far above 1 slots may grow where that saves a level.
# Terms that cancel by more would overflow, and their noise outweighs what a tighter range gains.
_MAX_CANCELLATION = 256.0
_ROUNDING = 1 + 1e-9
_PROOF_ROOM = 1.02  # For the inputs' errors.


@dataclass(frozen=True, eq=False)
class Term:
    linear: LinearMap
    x: Packed  # With one unit for all its elements.
    peak: float

    @cached_property
    def error(self) -> float:
        return largest_image(self.linear, self.x.error * self.x.unit)


@dataclass(frozen=True, eq=False)
class Sum:
    build: GraphBuilder
    layout: Layout
    terms: Sequence[Term]
    constant: Array | float
    peak: float
    margin: float
    is_shown: bool  # Whether the spec shows its range.
    room: int = 0  # The slots that a dense product may spread a short vector over, for a level.

    @cached_property
    def limit(self) -> float:
        """Its elements' range. One that is silent in calibration still has its inputs' errors."""
        least = max(term.peak for term in self.terms) / _MAX_CANCELLATION
        limit = self.margin * max(self.peak, least, sum(term.error for term in self.terms))
        return (rounded_up(limit) if self.is_shown else limit) or 1.0

    @cached_property
    def proved(self) -> float:
        """A range that holds for any input, by interval arithmetic."""
        if not all(term.x.is_certain for term in self.terms):
            return math.inf
        images = (largest_image(x.linear, x.x.bound * np.abs(x.x.unit)) for x in self.terms)
        return _PROOF_ROOM * (sum(images) + float(np.abs(self.constant).max()))

    def unit(self, ceiling: float = MAX_DRIFT, bound: float = 1.0) -> float:
        """One that takes no level and keeps the slots below the ceiling, or else gives `bound`."""
        last = max(self.terms, key=lambda term: self.build.depths[term.x.nodes[0]])
        are_in_place = all(is_in_place(x.linear, x.x.layout, self.layout) for x in self.terms)
        if are_in_place and last.linear.is_permutation and last.x.is_clean:
            unit = abs(last.linear.only_gain or 0) * float(last.x.unit)
            if self.limit <= ceiling * unit * _ROUNDING:
                return unit / max(math.floor(unit / self.limit), 1)
        return self.limit / bound

    def read(self, ceiling: float = MAX_DRIFT, bound: float = 1.0) -> Packed:
        return self.write(self.unit(ceiling, bound))

    def write(
        self, unit: float | Array, bound: float = 0.0, centre: float = 0.0, reserve: int = 0
    ) -> Packed:
        """Slots of (element - centre) / unit, with `reserve` levels left."""
        bound = bound or self.limit / float(np.min(unit))
        summands: list[list[int]] = [[] for _ in range(self.layout.ciphertexts)]
        for term in self.terms:
            largest = self.margin * max(term.peak, term.error) / float(np.max(unit))
            self._write_term(term, unit, max(largest, bound), reserve, summands)
        constants = self.layout.place((self.constant - centre) / unit)
        nodes = tuple(
            build.add(parts or [self._zero(build, bound)], bound, constant)
            for build, (parts, constant) in self.build.each(zip(summands, constants, strict=True))
        )
        if self.terms[1:] or self.terms[0].linear.mixers:  # The errors of many average out.
            return Packed(nodes, self.layout, unit, bound)
        return Packed(nodes, self.layout, unit, bound, self.terms[0].error / float(np.min(unit)))

    def _write_term(
        self, term: Term, unit: float | Array, bound: float, reserve: int, summands: list[list[int]]
    ) -> None:
        x, masked = term.x, dict[int, int]()
        for block in blocks(term.linear.scaled(x.unit / unit), x, self.layout, self.room):
            build, node = self.build.on(block.target, len(summands)), x.nodes[block.source]
            if block.mask is not None:
                if node not in masked:
                    source = self.build.on(block.source, len(x.nodes))
                    masked[node] = source.scale(node, block.mask, reserve=reserve and reserve + 2)
                node = masked[node]
            if isinstance(matrix := getattr(block.operation, "matrix", None), HybridMatrix):
                node = self._spread(node, matrix, reserve + 2)
            levels = reserve and reserve + 1
            if isinstance(block.operation, ops.Scale):
                node = build.scale(node, block.operation.weight, bound, levels)
            else:
                node = build.node(block.operation, [node], max(bound, block.gain * x.bound), levels)
            summands[block.target].append(node)

    def _spread(self, node: int, matrix: HybridMatrix, reserve: int) -> int:
        """Queries, keys and values share it."""

        def write() -> int:
            spreading = ops.Linear(matrix.spreading)
            return self.build.node(spreading, [node], self.build.bound(node), reserve)

        return self.build.once((node, matrix.rows, matrix.columns), write)

    def _zero(self, build: GraphBuilder, bound: float) -> int:
        x = self.terms[0].x
        node = build.scale(x.nodes[0], 0.0, bound)
        if x.layout.slots == self.layout.slots:
            return node
        # Only a matrix changes the number of slots, and it needs a diagonal.
        resize = Factor.gather(np.arange(self.layout.slots) % x.layout.slots, x.layout.slots)
        return build.node(ops.Linear(FactoredMatrix((resize,))), [node], bound)
