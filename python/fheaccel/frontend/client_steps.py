"""The steps that a client takes before it encrypts, as they are collected."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fheaccel.graph import preparation as steps
from fheaccel.support.arrays import Array
from fheaccel.support.digest import digest

# A score that is this far below the others counts for nothing.
HIDDEN = 9999.0
TRUTHS = "equal", "not_equal", "less", "greater", "logical"


@dataclass(frozen=True)
class Facts:
    """Of a step's result, whatever the inputs."""

    size: int
    bound: float = math.inf
    tables: frozenset[str] = frozenset()  # That it is made from.
    may_hide: bool = False  # Whether a huge constant went into it, as into an additive mask.


class ClientSteps:
    def __init__(self, arguments: Sequence[steps.Argument]) -> None:
        self.steps: list[steps.Step] = []
        self.facts: list[Facts] = []
        self._known: dict[str, int] = {}
        for argument in arguments:
            self.add(argument)

    def add(self, step: steps.Step, tables: frozenset[str] = frozenset()) -> int:
        """Equal steps are one, so that every layer of attention shares its mask."""
        if (name := digest(step)) not in self._known:
            operands = [self.facts[i] for i in step.inputs]
            size = steps.size_of(step, [each.size for each in operands])
            bound = _bound(step, [each.bound for each in operands])
            is_huge = isinstance(step, steps.Constant) and bound >= HIDDEN
            hides = is_huge or (bound > 1 and any(each.may_hide for each in operands))
            tables = tables.union(*(each.tables for each in operands))
            self._known[name] = len(self.steps)
            self.steps.append(step)
            self.facts.append(Facts(size, bound, tables, hides))
        return self._known[name]

    def extend(self, other: ClientSteps, arguments: Sequence[int]) -> list[int]:
        """Takes over its steps, with these for its arguments. Returns where each one went."""
        moved = list(arguments)
        for step, facts in list(zip(other.steps, other.facts, strict=True))[len(moved) :]:
            step = replace(step, inputs=tuple(moved[i] for i in step.inputs))
            moved.append(self.add(step, facts.tables))
        return moved

    def gathered(self, step: int, elements: Array) -> int:
        if np.array_equal(source := elements.ravel(), np.arange(self.facts[step].size)):
            return step
        return self.add(steps.Gather((step,), source.astype(np.int32)))

    def preparation(self, outputs: Sequence[int], absent: Sequence[str] = ()) -> steps.Preparation:
        """Of only the steps that lead to these."""
        used = {*outputs, *(i for i, x in enumerate(self.steps) if isinstance(x, steps.Argument))}
        for index in reversed(range(len(self.steps))):
            if index in used:
                used.update(self.steps[index].inputs)
        moved = {old: new for new, old in enumerate(sorted(used))}
        kept = (self.steps[index] for index in moved)
        return steps.Preparation(
            tuple(replace(step, inputs=tuple(moved[i] for i in step.inputs)) for step in kept),
            tuple(moved[index] for index in outputs),
            tuple(sorted({name for index in moved for name in self.facts[index].tables})),
            tuple(absent),
        )


def _bound(step: steps.Step, bounds: Sequence[float]) -> float:
    match step:
        case steps.Argument(kind=steps.MASK):
            return 1.0
        case steps.Constant(values=values) | steps.Lookup(table=values):
            return float(max(np.max(values), -np.min(values)))
        case steps.Elementwise(function=function) if function.startswith(TRUTHS):
            return 1.0
        case steps.Elementwise(function="add" | "subtract"):
            return sum(bounds)
        case steps.Elementwise(function="multiply"):
            return math.prod(bounds) if all(bounds) else 0.0
        case steps.Elementwise(function="where"):
            return max(bounds[1:])
        case steps.Gather() | steps.FillPadding():
            return bounds[0]
    return math.inf
