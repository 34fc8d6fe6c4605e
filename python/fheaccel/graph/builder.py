"""Writes a ciphertext graph, a node at a time."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from fheaccel.graph import operations, ops
from fheaccel.support.arrays import Array, Plain

_T = TypeVar("_T")


@dataclass(frozen=True)
class GraphBuilder:
    """Copies that differ in the name or the stream write to the same graph."""

    graph: ops.Graph = field(default_factory=ops.Graph)
    name: str = "input"
    stream: ops.Stream = ()
    depths: list[int] = field(default_factory=list)  # The levels that lead to each node.
    shared: dict[Hashable, int] = field(default_factory=dict)

    def named(self, name: str) -> GraphBuilder:
        return replace(self, name=name)

    def on(self, index: int, count: int) -> GraphBuilder:
        """For one of several streams within this one."""
        return replace(self, stream=(*self.stream, (index, count))) if count > 1 else self

    def each(self, items: Iterable[_T]) -> Iterator[tuple[GraphBuilder, _T]]:
        """Each item, with the builder of a stream of its own."""
        listed = list(items)
        return ((self.on(index, len(listed)), item) for index, item in enumerate(listed))

    def bound(self, node: int) -> float:
        return self.graph.nodes[node].bound

    def input(self, slots: int, bound: float, is_complex: bool = False) -> int:
        self.depths.append(0)
        return self.graph.add(ops.Node(ops.Input(), (), slots, bound, self.name, is_complex))

    def recall(self, kept: ops.Keep, slots: int, bound: float) -> int:
        self.depths.append(0)
        recall = ops.Recall(kept.index, kept.level)
        return self.graph.add(ops.Node(recall, (), slots, bound, self.name, stream=self.stream))

    def once(self, name: Hashable, write: Callable[[], int]) -> int:
        """A node that several layers may ask for."""
        if name not in self.shared:
            self.shared[name] = write()
        return self.shared[name]

    def node(
        self, operation: ops.Operation, inputs: Sequence[int], bound: float, reserve: int = 0
    ) -> int:
        operands = [self.graph.nodes[i] for i in inputs]
        slots = max(node.slots for node in operands)
        if isinstance(operation, ops.Linear):
            slots = operation.matrix.rows
        plain = getattr(operation, "weight", getattr(operation, "constant", 0.0))
        is_complex = np.iscomplexobj(plain) or any(node.is_complex for node in operands)
        self.depths.append(max(self.depths[i] for i in inputs) + operations.depth(operation))
        facts = slots, float(bound), self.name, is_complex, self.stream, reserve
        return self.graph.add(ops.Node(operation, tuple(inputs), *facts))

    def watch(self, node: int, usual: float, limit: float = 1.0) -> None:
        """Before a polynomial of the node, or of a value that comes from it, is written."""
        self.graph.ranges.append(ops.Range(node, float(usual), float(limit), len(self.graph.nodes)))

    def add(self, inputs: Sequence[int], bound: float, constant: Plain = 0.0) -> int:
        if len(inputs) == 1 and not np.any(constant):
            return inputs[0]
        return self.node(ops.Add(shortest(constant)), inputs, bound)

    def scale(self, node: int, weight: Plain, bound: float | None = None, reserve: int = 0) -> int:
        if not reserve and np.all(weight == 1):
            return node
        bound = bound or self.bound(node) * (float(np.abs(weight).max()) or 1.0)
        return self.node(ops.Scale(shortest(weight)), [node], bound, reserve)

    def multiply(self, left: int, right: int, bound: float) -> int:
        return self.node(ops.Multiply(), [left, right], bound)

    def rotate(self, node: int, steps: int) -> int:
        return self.node(ops.Rotate(steps), [node], self.bound(node)) if steps else node

    def fold(self, node: int, steps: Iterable[int], bound: float) -> int:
        """The sum of its rotations by every sum of some of the steps."""
        for step in steps:
            node = self.add([node, self.rotate(node, step)], bound)
        return node


def shortest(plain: Plain) -> Plain:
    """One period of it, which takes less to encode and to store."""
    if not isinstance(plain, np.ndarray):
        return plain
    values: Array = plain
    while (half := len(values) // 2) and np.array_equal(values[:half], values[half:]):
        values = values[:half]
    return values.copy() if len(values) > 1 else values.item()
