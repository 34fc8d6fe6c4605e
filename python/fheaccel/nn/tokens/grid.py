"""Writes graph nodes on slots that form a grid: slot = token * row + feature.

A tensor wider than a row takes several ciphertexts, and each of them is a stream.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from fheaccel.compiler import graph as ir
from fheaccel.compiler.matrix import RowMatrix
from fheaccel.core.arrays import Array, Plain
from fheaccel.nn.tokens.network import Term

_T = TypeVar("_T")


@dataclass(frozen=True, eq=False)
class Packed:
    """A tensor in ciphertexts. Place p of a row holds feature order[p], over units[p]."""

    nodes: tuple[int, ...]
    units: Array
    order: Array | None = None
    is_clean: bool = True  # Whether the places after the last feature hold zero.


@dataclass(frozen=True)
class Grid:
    graph: ir.Graph
    rows: int
    row: int
    name: str = ""
    stream: ir.Stream = ()

    @property
    def slots(self) -> int:
        return self.rows * self.row

    def each(self, items: Sequence[_T]) -> Iterator[tuple[Grid, _T]]:
        """Each item, with the grid of its own stream."""
        for index, item in enumerate(items):
            yield replace(self, stream=((index, len(items)),) if items[1:] else ()), item

    def bound(self, node: int) -> float:
        return self.graph.nodes[node].bound

    def node(
        self, operation: ir.Operation, inputs: Sequence[int], bound: float, reserve: int = 0
    ) -> int:
        node = ir.Node(operation, tuple(inputs), self.slots, float(bound), self.name)
        return self.graph.add(replace(node, stream=self.stream if inputs else (), reserve=reserve))

    def add(self, inputs: Sequence[int], bound: float, constant: Plain = 0.0) -> int:
        if len(inputs) == 1 and not np.any(constant):
            return inputs[0]
        return self.node(ir.Add(constant), inputs, bound)

    def scale(self, node: int, weight: Plain, bound: float | None = None, reserve: int = 0) -> int:
        bound = bound or self.bound(node) * (float(np.abs(weight).max()) or 1.0)
        return self.node(ir.Scale(weight), [node], bound, reserve)

    def rotate(self, node: int, steps: int) -> int:
        return self.node(ir.Rotate(steps), [node], self.bound(node)) if steps else node

    def fold(self, node: int, count: int, step: int, bound: float) -> int:
        """The sum of `count` rotations, a power of two, by multiples of `step`."""
        for doubling in range(count.bit_length() - 1):
            node = self.add([node, self.rotate(node, step << doubling)], bound)
        return node

    def split(self, values: Array) -> list[Array]:
        """The slots of each ciphertext, from values for one row of features or for each row."""
        values = np.atleast_2d(values).astype(np.float64)
        padded = np.pad(values, [(0, 0), (0, -values.shape[1] % self.row)])
        return [part.ravel() for part in np.hsplit(padded, padded.shape[1] // self.row)]

    def place(self, term: Term, x: Packed, bound: float, reserve: int = 0) -> list[int]:
        """The term of x, in one level. `reserve` is the levels that the result should have."""
        grid = replace(self, name=term.name)
        constants = self.split(term.constant)
        if not term.is_dense and x.order is None:
            gains = zip(x.nodes, self.split(term.weight * x.units), constants, strict=True)
            return [
                g.add([g.scale(node, gain, bound, reserve + 1)], bound, constant)
                for g, (node, gain, constant) in grid.each(list(gains))
            ]
        matrix = term.matrix if x.order is None else term.matrix[:, x.order]
        matrix = matrix * x.units.astype(np.float32)
        results = []
        for index, (g, constant) in enumerate(grid.each(constants)):
            band = matrix[index * self.row : (index + 1) * self.row]
            blocks = zip(
                x.nodes, np.hsplit(band, range(self.row, band.shape[1], self.row)), strict=True
            )
            parts = [
                g.node(
                    ir.Linear(RowMatrix(block, self.row, self.slots)), [node], bound, reserve + 1
                )
                for node, block in blocks
                if block.any()
            ]
            results.append(g.add(parts or [g.scale(x.nodes[0], 0.0)], bound, constant))
        return results

    def ciphertexts(self, width: int) -> int:
        return math.ceil(width / self.row)
