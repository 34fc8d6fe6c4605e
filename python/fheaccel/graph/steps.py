"""A graph with its levels and bootstraps in place, ready to run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fheaccel.graph.ops import Keep, Node, Recall
from fheaccel.support.arrays import Array, next_power_of_two

_IMAGINARY_ROOM = 2.0**10


@dataclass(frozen=True, eq=False)
class Step:
    node: Node  # Its inputs name steps.
    level: int  # Of its result.


@dataclass(frozen=True)
class Guard:
    """How to read a witness: a sum for each group of layers, and each sample."""

    threshold: float
    groups: tuple[str, ...]
    approximates: bool  # Whether it watches any polynomial, and not only bootstraps.

    @property
    def slots(self) -> int:
        return next_power_of_two(len(self.groups))

    def alarms(self, sums: Array) -> Array:
        """The imaginary parts hold only noise, unless they have overflowed."""
        parts = np.abs(sums.real), np.abs(sums.imag) / _IMAGINARY_ROOM
        return np.asarray(~(np.maximum(*parts) <= self.threshold))[:, : len(self.groups)]


@dataclass(frozen=True, eq=False)
class Placement:
    steps: tuple[Step, ...]
    inputs: tuple[tuple[int, ...], ...]  # The steps of each port's ciphertexts.
    outputs: tuple[tuple[int, ...], ...]
    # One run takes `copies` sets of ciphertexts, in each of which `width` samples share the slots.
    width: int = 1
    copies: int = 1
    guard: Guard | None = None  # With one, the last of the outputs is the witness.

    @property
    def samples(self) -> int:
        return self.width * self.copies

    @property
    def given(self) -> tuple[tuple[int, ...], ...]:
        """The inputs, and as one more port any state that is recalled."""
        return self.inputs + self.state(Recall)

    @property
    def made(self) -> tuple[tuple[int, ...], ...]:
        """The outputs, and as one more port any state that is kept."""
        return self.outputs + self.state(Keep)

    def state(self, kind: type[Keep | Recall]) -> tuple[tuple[int, ...], ...]:
        """No port, or one."""
        steps = enumerate(step.node.operation for step in self.steps)
        found = sorted((each.index, at) for at, each in steps if isinstance(each, kind))
        return (tuple(at for _, at in found),) if found else ()

    def reordered(self, order: Sequence[int]) -> Placement:
        """Only these steps, in this order."""
        position = {old: new for new, old in enumerate(order)}

        def renamed(indices: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(position[i] for i in indices)

        steps = (self.steps[i] for i in order)
        return Placement(
            tuple(Step(replace(s.node, inputs=renamed(s.node.inputs)), s.level) for s in steps),
            tuple(map(renamed, self.inputs)),
            tuple(map(renamed, self.outputs)),
            self.width,
            self.copies,
            self.guard,
        )
