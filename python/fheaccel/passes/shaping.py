"""Chooses how each matrix product is taken, by its work and by the keys that it adds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from itertools import product

from fheaccel.circuits.linear import folding
from fheaccel.devices.dataflows import BROADCAST, Policy
from fheaccel.graph import operations, ops
from fheaccel.graph.executor import result_form
from fheaccel.graph.steps import Placement
from fheaccel.params import cost
from fheaccel.params.parameters import Params
from fheaccel.rlwe import keys
from fheaccel.schemes.evaluation.evaluator import Value
from fheaccel.schemes.evaluation.recorder import Ledger, Recorder

_SPANS = (0, 8, 4, 2, 1)
# Below these, folding may take more rotations than it saves.
_LEAST_FOLDED_WIDTH, _LEAST_FOLDED_DIAGONALS = 8, 64
_LEAST_BETWEEN_RANKS = 512  # Diagonals, where each of those rotations is a transfer.


def fold_products(graph: ops.Graph, ranks: int) -> ops.Graph:
    """Where it is sure to pay, so that placement sees what they will cost."""
    least = _LEAST_BETWEEN_RANKS if ranks > 1 else _LEAST_FOLDED_DIAGONALS

    def folded(node: ops.Node) -> ops.Operation:
        match operation := node.operation:
            case ops.Linear(matrix) if len(matrix.offsets) >= least:
                return replace(operation, fold=folding.best_shift(matrix.offsets))
            case ops.Correlate(skew):
                return replace(operation, is_folded=skew.width >= _LEAST_FOLDED_WIDTH)
        return operation

    nodes = [x if x.is_complex else replace(x, operation=folded(x)) for x in graph.nodes]
    return replace(graph, nodes=nodes)


def shape_products(placement: Placement, params: Params, policy: Policy) -> Placement:
    """Between ranks, every hop is another transfer."""
    steps, alike = list(placement.steps), defaultdict[Hashable, list[int]](list)
    for index, step in enumerate(steps):
        if isinstance(step.node.operation, ops.Linear):
            matrix = step.node.operation.matrix
            form = matrix.offsets, matrix.period, matrix.rows, matrix.columns
            alike[form, step.level, step.node.is_complex].append(index)
    made = _other_keys(placement, params) if alike else {}
    # A key for a high level serves the lower ones too.
    for group in sorted(alike.values(), key=lambda group: (-steps[group[0]].level, -len(group))):
        first = steps[group[0]]
        options = _options(first.node, first.level, params, policy)
        with_keys = {
            each: keys.merged([*made.items(), *ledger.all_keys.items()])
            for each, ledger in options.items()
        }
        totals = {
            each: len(group) * (options[each].cost + options[each].waste)
            + cost.KEY_LIMB * _limbs(plan)
            for each, plan in with_keys.items()
        }
        best = min(totals, key=totals.__getitem__)
        made = with_keys[best]
        for index in group:
            node = steps[index].node
            assert isinstance(node.operation, ops.Linear)
            shaped = replace(node.operation, fold=best.fold, span=best.span)
            steps[index] = replace(steps[index], node=replace(node, operation=shaped))
    return replace(placement, steps=tuple(steps))


def _other_keys(placement: Placement, params: Params) -> keys.KeyPlan:
    """Those of the rotations, and of the highest bootstrap."""
    recorder = Recorder(params)
    turns = {
        (step.level, operations.steps_of(step.node.operation)): step
        for step in placement.steps
        if operations.is_turn(step.node.operation)
    }
    refreshes = [x for x in placement.steps if isinstance(x.node.operation, ops.Bootstrap)]
    for step in *turns.values(), *sorted(refreshes, key=lambda x: (x.level, x.node.slots))[-1:]:
        operations.run(recorder, step.node.operation, [result_form(params, step)], step.level)
    return recorder.ledger.all_keys


def _options(
    node: ops.Node, level: int, params: Params, policy: Policy
) -> dict[ops.Linear, Ledger]:
    assert isinstance(node.operation, ops.Linear)
    matrix, options = node.operation.matrix, {}
    can_fold = not node.is_complex and len(matrix.offsets) > 2
    x = Value(None, params.levels[level + 1], matrix.columns)
    exact = replace(policy, keyswitch=BROADCAST)  # Its keys are those of one device.
    for fold, span in product([0, *[folding.best_shift(matrix.offsets)] * can_fold], _SPANS):
        option, recorder = ops.Linear(matrix, fold, span), Recorder(params, exact)
        operations.run(recorder, option, [x], level)
        options[option] = recorder.ledger
    return options


def _limbs(plan: keys.KeyPlan) -> int:
    return keys.stored_bytes(plan.values(), 0) // 4
