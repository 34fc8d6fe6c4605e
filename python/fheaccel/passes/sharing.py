"""Several samples in one run, and two real ciphertexts in one bootstrap.

Where a sample leaves slots unused, `width` of them take turns in the slots, and every step serves
them all. Beyond that a run takes two copies of the steps, so that their bootstraps pair up.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fheaccel.circuits.linear.interleaving import Interleaved
from fheaccel.graph import ops
from fheaccel.graph.steps import Placement, Step
from fheaccel.params.parameters import Params
from fheaccel.support.arrays import Array, next_power_of_two

# A pair has the precision of its larger bound.
_WIDEST_BOUNDS = 2.0
_QUIET_SCALE_BITS = 40


def sharings(placement: Placement, params: Params, samples: int) -> Iterator[Placement]:
    """The ways to run several of so many samples at once, the widest first."""
    nodes = [step.node for step in placement.steps]
    room = params.slots // max(node.slots for node in nodes)
    width = min(next_power_of_two(max(samples, 1)), room)
    while width:
        copies = 2 if samples > width and can_pair(params) and any(map(_pairs, nodes)) else 1
        if width * copies > 1:
            yield _shared(placement, width, copies)
        width //= 2


def _shared(placement: Placement, width: int, copies: int) -> Placement:
    nodes = [step.node for step in placement.steps]
    widened = [_widened(node.operation, width) for node in nodes]

    def renamed(indices: tuple[int, ...], copy: int) -> tuple[int, ...]:
        return tuple(copies * index + copy for index in indices)

    def in_all_copies(ports: tuple[tuple[int, ...], ...]) -> tuple[tuple[int, ...], ...]:
        return tuple(sum((renamed(port, copy) for copy in range(copies)), ()) for port in ports)

    steps = tuple(
        Step(
            replace(
                node, operation=each, inputs=renamed(node.inputs, copy), slots=node.slots * width
            ),
            step.level,
        )
        for step, node, each in zip(placement.steps, nodes, widened, strict=True)
        for copy in range(copies)
    )
    ports = map(in_all_copies, (placement.inputs, placement.outputs))
    return Placement(steps, next(ports), next(ports), width, copies, placement.guard)


def _widened(operation: ops.Operation, width: int) -> ops.Operation:
    match operation:
        case ops.Add(np.ndarray() as constant):
            return ops.Add(np.repeat(constant, width))
        case ops.Scale(np.ndarray() as weight):
            return ops.Scale(np.repeat(weight, width))
        case ops.Rotate(steps):
            return ops.Rotate(steps * width)
        case ops.Pack():
            return ops.Pack(width)
        case ops.Linear(matrix) if width > 1:
            assert not isinstance(matrix, Interleaved)
            return ops.Linear(Interleaved(matrix, width))
    return operation


def interleave(packed: Array, width: int, copies: int) -> Array:
    """From (ciphertexts, samples, slots) to the same for runs. The last repeats a sample to fill
    up, since zeros might lie outside a range."""
    count, samples, slots = packed.shape
    filled = np.pad(packed, [(0, 0), (0, -samples % (width * copies)), (0, 0)], mode="edge")
    runs = filled.reshape(count, -1, copies, width, slots).transpose(2, 0, 1, 4, 3)
    return runs.reshape(copies * count, -1, slots * width)


def separate(runs: Array, width: int, copies: int) -> Array:
    count, slots = len(runs) // copies, runs.shape[2] // width
    samples = runs.reshape(copies, count, -1, slots, width).transpose(1, 2, 0, 4, 3)
    return samples.reshape(count, -1, slots)


def sample_at(placement: Placement, run: int, step: int, slot: int) -> int:
    """The one that has that slot of the step's result."""
    while inputs := placement.steps[step].node.inputs:
        step = inputs[0]
    port = next(port for port in placement.given if step in port)
    copy = port.index(step) * placement.copies // len(port)
    return run * placement.samples + copy * placement.width + slot % placement.width


def can_pair(params: Params) -> bool:
    """In a pair each gets the other's imaginary noise, unless a lean bootstrap drops that first."""
    if params.plain_modulus or not params.bootstrap or params.bootstrap_sizes.raises_first:
        return False
    is_quiet = params.scale_bits >= _QUIET_SCALE_BITS or params.bootstrap_sizes.recipe.is_lean
    return is_quiet or not params.is_own


def pair_bootstraps(placement: Placement, across_streams: bool) -> Placement:
    """Those that stand together. The second of a pair joins the stream of the first."""
    steps, index = list(placement.steps), 0
    while index + 1 < len(steps):
        first, second = steps[index : index + 2]
        a, b = first.node.operation, second.node.operation
        index += 1
        if (
            isinstance(a, ops.Bootstrap)
            and isinstance(b, ops.Bootstrap)
            and _pairs(first.node)
            and _pairs(second.node)
            and (first.level, first.node.slots) == (second.level, second.node.slots)
            and (across_streams or first.node.stream == second.node.stream)
            and index - 1 not in second.node.inputs
            and max(a.bound, b.bound) <= _WIDEST_BOUNDS * min(a.bound, b.bound)
        ):
            leader = replace(first.node, operation=replace(a, leads_pair=True))
            follower = replace(second.node, stream=first.node.stream)
            steps[index - 1 : index + 1] = Step(leader, first.level), Step(follower, first.level)
            index += 1
    return replace(placement, steps=tuple(steps))


def _pairs(node: ops.Node) -> bool:
    return isinstance(node.operation, ops.Bootstrap) and not node.operation.is_complex
