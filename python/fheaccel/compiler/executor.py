"""Runs placed steps on any evaluator."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias, TypeVar

from fheaccel.compiler import operations
from fheaccel.compiler.graph import Input
from fheaccel.compiler.placement import Placement
from fheaccel.schemes.ckks.evaluator import Evaluator, Value

_T = TypeVar("_T")
Ports: TypeAlias = Sequence[Sequence[Value]]
# Called before each step, with its index and the values that are alive.
Observer: TypeAlias = Callable[[int, Mapping[int, Value]], None]


def execute(ev: Evaluator, placement: Placement, inputs: Ports, observe: Observer) -> Ports:
    values = dict(zip(_flat(placement.inputs), _flat(inputs), strict=True))
    last_use = {i: at for at, step in enumerate(placement.steps) for i in step.node.inputs}
    last_use |= dict.fromkeys(_flat(placement.outputs), len(placement.steps))
    for index, step in enumerate(placement.steps):
        observe(index, values)
        if not isinstance(step.node.operation, Input):
            operands = [values[i] for i in step.node.inputs]
            values[index] = operations.run(ev, step.node.operation, operands, step.level)
        for i in {index, *step.node.inputs}:
            if last_use.get(i, index) <= index:
                del values[i]
    # The lowest level is the smallest to send back.
    lowest = ev.params._levels[0]
    return [[ev.lower(values[i], lowest) for i in port] for port in placement.outputs]


def _flat(ports: Sequence[Sequence[_T]]) -> Iterator[_T]:
    return (item for port in ports for item in port)
