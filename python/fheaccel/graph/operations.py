"""Each operation of the graph as a circuit, on values that have their level's standard scale."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from fheaccel.circuits import bootstrap, polynomial, witnesses
from fheaccel.circuits.linear import bsgs, correlation, folding
from fheaccel.graph import integer_operations, ops
from fheaccel.params.parameters import Params
from fheaccel.schemes.ckks.simulator import Simulator
from fheaccel.schemes.evaluation.evaluator import Combination, Evaluator, Schedule, Value
from fheaccel.schemes.integers.arithmetic import Integers
from fheaccel.support.arrays import Plain
from fheaccel.support.errors import RangeError

# Below this, a bootstrap's own noise outweighs what a tighter bound would gain.
_SMALLEST_BOUND = 2.0**-4
# The sine's error grows with the cube, so a bootstrap is still accurate this far beyond its bound.
_BOOTSTRAP_SLACK = 4

_schedules: WeakKeyDictionary[ops.Linear, Schedule] = WeakKeyDictionary()


def depth(operation: ops.Operation) -> int:
    """The levels that an operation takes."""
    match operation:
        case ops.Scale(weight):
            return 0 if isinstance(weight, float) and weight.is_integer() else 1
        case ops.Multiply() | ops.Linear():
            return 1
        case ops.Correlate():
            return 2
        case ops.Watch(levels):
            return levels
        case ops.Polynomial(stages):
            return sum(map(polynomial.depth, stages))
    return 0


def run(ev: Evaluator, operation: ops.Operation, inputs: Sequence[Value], level: int) -> Value:
    """The result at `level`, from inputs that are at least the operation's depth above it."""
    if ev.params.plain_modulus:
        return integer_operations.run(ev, operation, inputs, level)
    output = ev.params.levels[level]
    match operation:
        case ops.Bootstrap(bound, is_complex):
            bound = usable_bound(ev.params, bound)
            if isinstance(ev, Simulator):
                return bootstrap.simulate(ev, inputs[0], output, bound, is_complex)
            return bootstrap.bootstrap(ev, inputs[0], output, bound, is_complex)
        case ops.Scale(weight):
            _require_encodable(weight, ev.params.max_value, depth(operation))
            return ev.combine(Combination(terms=[(inputs[0], weight)]), output)

    levels = ev.params.levels[level : level + depth(operation) + 1][::-1]
    lowered = {x: ev.lower(x, levels[0]) for x in dict.fromkeys(inputs)}
    x, *others = (lowered[value] for value in inputs)
    match operation:
        case ops.Add(constant):
            return ev.combine(Combination((), [(y, 1.0) for y in (x, *others)], constant), output)
        case ops.Expand(stride):
            if isinstance(ev, Simulator):
                deviation = ev.switching_noise(output, x.slots) * math.sqrt(stride - 1)
                return replace(x, data=ev.perturb(x.data, deviation))
            total = x
            for _ in range(stride - 1):  # By Horner's rule, since a key here is a large one.
                turned = ev.rotate(total, ev.params.slots // stride)
                total = ev.combine(Combination(terms=[(x, 1.0), (turned, 1.0)]), output)
            return total
        case ops.Keep():
            return x
        case ops.Multiply():
            return ev.combine(Combination([(x, others[0])]), output)
        case ops.Rotate() | ops.Conjugate():
            return run_turns(ev, [(x, operation)], level)[0]
        case ops.SumRotations(steps):
            return ev.sum_turns(list(zip((x, *others), steps, strict=True)))
        case ops.Linear(matrix, fold, span):
            if operation not in _schedules:
                taken = folding.Folded(matrix, fold) if fold else matrix
                _schedules[operation] = bsgs.schedule(taken, span=span)
            return bsgs.multiply(ev, x, _schedules[operation], output)
        case ops.Correlate(skew, transposed, is_folded):
            if isinstance(ev, Simulator):
                return correlation.simulate(ev, x, others[0], skew, transposed, levels)
            circuit = correlation.correlate_folded if is_folded else correlation.correlate
            return circuit(ev, x, others[0], skew, transposed, levels)
        case ops.Polynomial(stages, times_input):
            return polynomial.compose(ev, x, stages, levels, times_input)
        case ops.Watch(_, quiet, limit, gain):
            return witnesses.watch(ev, x, levels, quiet, limit, gain)
        case ops.Probe(gain, seed, is_complex):
            return witnesses.probe(ev, x, others[0], gain, seed, is_complex)
        case ops.Pack(width):
            if isinstance(ev, Simulator):
                sums = witnesses.sums([y.data for y in (x, *others)], width)
                return Value(sums, output, sums.shape[1])
            return witnesses.pack(ev, (x, *others), width)
    raise AssertionError(f"{operation} has no circuit")


def lower(ev: Evaluator, x: Value, level: int) -> Value:
    arithmetic = Integers(ev) if ev.params.plain_modulus else ev
    return arithmetic.lower(x, ev.params.levels[level])


def run_pair(
    ev: Evaluator, pair: Sequence[ops.Operation], inputs: Sequence[Value], level: int
) -> list[Value]:
    """Two bootstraps of real values, as one."""
    bound = max(each.bound for each in pair if isinstance(each, ops.Bootstrap))
    if isinstance(ev, Simulator):
        return [run(ev, ops.Bootstrap(bound, False), [x], level) for x in inputs]
    x, y = inputs
    output = ev.params.levels[level]
    return bootstrap.bootstrap_pair(ev, x, y, output, usable_bound(ev.params, bound))


def bootstrap_limit(params: Params, bound: float) -> float:
    """The largest magnitude that a bootstrap with that bound is trusted with."""
    return _BOOTSTRAP_SLACK * usable_bound(params, bound)


def usable_bound(params: Params, bound: float) -> float:
    return min(max(bound, _SMALLEST_BOUND), params.max_value)


def leads_pair(operation: ops.Operation) -> bool:
    return isinstance(operation, ops.Bootstrap) and operation.leads_pair


def is_turn(operation: ops.Operation) -> bool:
    return isinstance(operation, ops.Rotate | ops.Conjugate)


def steps_of(turn: ops.Operation) -> int | None:
    return turn.steps if isinstance(turn, ops.Rotate) else None


def run_turns(
    ev: Evaluator, turns: Sequence[tuple[Value, ops.Operation]], level: int
) -> list[Value]:
    """Independent rotations and conjugations, as one batch."""
    operands = dict.fromkeys(x for x, _ in turns)
    lowered = {x: lower(ev, x, level) for x in operands}
    arithmetic = Integers(ev) if ev.params.plain_modulus else ev
    return arithmetic.turn([(lowered[x], steps_of(turn)) for x, turn in turns])


def _require_encodable(weight: Plain, max_value: float, levels: int) -> None:
    """A weight may exceed max_value as long as the product does not, but noise grows with it."""
    largest = max(max_value, 2.0**20) if levels else 2.0**53
    if np.abs(weight).max() > largest:
        raise RangeError(
            f"the factor {np.abs(weight).max():.6g} is too large; keep it within {largest:g}, or "
            "scale the data up instead"
        )
