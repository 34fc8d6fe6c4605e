"""Runs placed steps on cleartext, and notes where a value first leaves its range."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from fheaccel.graph import integer_operations, operations
from fheaccel.graph.executor import execute
from fheaccel.graph.ops import Bootstrap, Node, Polynomial
from fheaccel.graph.steps import Placement
from fheaccel.params.parameters import Params
from fheaccel.passes.sharing import sample_at
from fheaccel.schemes.ckks.simulator import Simulator
from fheaccel.schemes.evaluation.evaluator import Value
from fheaccel.support.arrays import Array

# Samples run in groups of about this many slots, which stay in cache.
_GROUP_SLOTS = 1 << 16
# A larger program bootstraps before its polynomials, which drops the imaginary noise.
_MOST_COMPLEX_SLOTS = 1 << 19


def simulate(
    params: Params,
    placement: Placement,
    inputs: Sequence[Array],
    added: Sequence[float],
    is_noisy: bool = True,
) -> tuple[list[Array], dict[int, str]]:
    """Each output's slots, and for each sample that left a range the first layer where it did.

    Each port's slots, in and out, have the shape (ciphertexts, runs, slots), and any state is the
    last port. Decryption adds noise of the `added` deviation to each output.
    """
    if params.plain_modulus:
        return _run_exactly(params.plain_modulus, placement, inputs), {}
    slots = [step.node.slots for step in placement.steps]
    is_large = params.bootstrap and sum(slots) > _MOST_COMPLEX_SLOTS
    ev, strays = Simulator(params, is_noisy, is_large), dict[int, str]()
    size = max(1, _GROUP_SLOTS // max(slots))
    with np.errstate(all="ignore"):
        groups = [
            _run(ev, placement, [port[:, first : first + size] for port in inputs], first, strays)
            for first in range(0, inputs[0].shape[1], size)
        ]
    outputs = (np.concatenate(parts, axis=1) for parts in zip(*groups, strict=True))
    return list(map(ev.perturb, outputs, [*added, 0.0, 0.0])), strays


def _run_exactly(modulus: int, placement: Placement, inputs: Sequence[Array]) -> list[Array]:
    values = {
        index: slots.astype(np.int64)
        for port, given in zip(placement.inputs, inputs, strict=True)
        for index, slots in zip(port, given, strict=True)
    }
    for index, step in enumerate(placement.steps):
        if operands := [values[i] for i in step.node.inputs]:
            values[index] = integer_operations.evaluate(step.node.operation, operands, modulus)
    return [np.stack([values[i] % modulus for i in port]) for port in placement.outputs]


def _run(
    ev: Simulator, placement: Placement, inputs: Sequence[Array], first: int, strays: dict[int, str]
) -> list[Array]:
    def check(node: Node, index: int, x: Value, limit: float) -> None:
        if not (is_within := np.abs(x.data) <= limit).all():
            by_sample = is_within.reshape(len(is_within), -1, placement.width).all(axis=1)
            for row, slot in np.argwhere(~by_sample).tolist():
                strays.setdefault(sample_at(placement, first + row, index, slot), node.name)

    def observe(index: int, value_of: Callable[[int], Value]) -> None:
        node = placement.steps[index].node
        limit = np.inf if placement.guard else ev.params.max_value
        if isinstance(node.operation, Polynomial):
            limit = 1.0
        elif isinstance(node.operation, Bootstrap):
            limit = operations.bootstrap_limit(ev.params, node.operation.bound)
        for i in node.inputs if limit < np.inf else ():
            check(node, i, value_of(i), limit)

    levels = [[ev.params.levels[placement.steps[i].level] for i in p] for p in placement.given]
    values = [list(map(ev.encrypt, port, at)) for port, at in zip(inputs, levels, strict=True)]
    outputs = execute(ev, placement, values, observe)
    for steps, port in () if placement.guard else zip(placement.made, outputs, strict=True):
        for index, x in zip(steps, port, strict=True):
            check(placement.steps[index].node, index, x, ev.params.max_value)
    return [np.stack([x.data for x in port]) for port in outputs]
