"""Finds sums of rotations, the second pattern of Cinnamon's key-switch pass (4.3.1).

Such a sum takes one ModDown, and between ranks two aggregations, however many terms it has. The
first pattern, many rotations of one ciphertext, is a matter of `ordering`.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from fheaccel.compiler.graph import Add, Rotate, SumRotations
from fheaccel.compiler.placement import Placement, Step
from fheaccel.core.arrays import Plain


def fuse_rotation_sums(placement: Placement, ring_slots: int) -> Placement:
    steps = list(placement.steps)
    uses = Counter(i for step in steps for i in step.node.inputs)
    uses.update(i for port in placement.outputs for i in port)
    seen: set[int] = set()
    absorbed: set[int] = set()
    for root in reversed(range(len(steps))):
        if root in seen or not isinstance(steps[root].node.operation, Add):
            continue
        node, level = steps[root].node, steps[root].level
        constant: Plain = 0.0
        sums, rotations, others, pending = [], {}, [], [root]
        while pending:
            term = steps[index := pending.pop()].node
            only_here = index == root or (uses[index] == 1 and term.stream == node.stream)
            match term.operation:
                case Add(addend) if only_here:
                    sums.append(index)
                    constant = constant + addend
                    pending += reversed(term.inputs)
                case Rotate(count) if only_here and count % ring_slots:
                    rotations[index] = count
                case _:
                    others.append(index)
        seen.update(sums)
        if len(rotations) < 2:
            continue
        operands = tuple(steps[i].node.inputs[0] for i in rotations)
        fused = replace(node, operation=SumRotations((*rotations.values(),)), inputs=operands)
        # Every operand is ready by the last rotation, so the sum takes its place.
        last = max(rotations)
        steps[last] = Step(fused, level)
        steps[root] = Step(replace(node, operation=Add(constant), inputs=(last, *others)), level)
        absorbed |= {*sums, *rotations} - {root, last}
    kept = [index for index in range(len(steps)) if index not in absorbed]
    return replace(placement, steps=tuple(steps)).reordered(kept)
