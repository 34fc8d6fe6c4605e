"""Whether a stored program, or its spec, is well formed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from fheaccel.api.legend import Columns, Pictures, Texts
from fheaccel.api.program import Program
from fheaccel.api.records.preparation_checks import check_preparation, sizes_of
from fheaccel.api.records.rules import are_indices, are_slots, require
from fheaccel.api.spec import Spec
from fheaccel.circuits.linear.correlation import Skew
from fheaccel.devices.machines import Machine
from fheaccel.graph import matrix, operations, ops
from fheaccel.graph.preparation import Preparation
from fheaccel.graph.steps import Guard, Placement
from fheaccel.params.parameters import Params
from fheaccel.rlwe import encryption
from fheaccel.support import limits
from fheaccel.support.arrays import Array, next_power_of_two

_MOST_SAMPLES = 1 << 40
_LEAST_QUIET, _MOST_WATCH_LEVELS, _MOST_GAIN = 1e-12, 32, 2.0**80


def check_program_record(record: Any, params: Params) -> None:
    match record:
        case matrix.Factor() | matrix.FactoredMatrix() | matrix.RowMatrix() | Skew():
            require(_is_matrix(record, params.slots), "a matrix is malformed")
        case matrix.HybridMatrix(weight, rows, length, columns):
            fits = all(are_slots(x, columns) for x in (rows, length)) and columns <= rows * length
            fits &= _is_real(weight, 2) and len(weight) <= rows and weight.shape[-1] <= length
            require(fits and are_slots(columns, params.slots), "a matrix is malformed")
        case ops.Node():
            require(_is_node(record, params), "a node does not fit its operation")
        case ops.Port():
            _check_port(record, params)
        case ops.Graph(nodes, inputs, outputs):
            _check_wiring(nodes, *([port.nodes for port in ports] for ports in (inputs, outputs)))
        case Preparation():
            check_preparation(record)
        case Guard(threshold, groups):
            require(threshold > 0 and 0 < len(groups) <= params.slots, "its witness is malformed")
        case Machine():
            require(record.ntt > 0 and min(vars(record).values()) >= 0, "its machine is impossible")
        case Placement():
            _check_placement(record, params)
        case Program():
            _check_program(record)
        case Spec():
            _check_spec(record)


def _is_matrix(record: Any, slots: int) -> bool:
    match record:
        case matrix.Factor(weight, source, columns):
            if not (_is_real(weight, 3) and source.ndim == 3 and source.dtype.kind == "i"):
                return False
            limits.MATRIX_SIDE.check(max(record.rows, columns))
            is_inside = _within(source, -1, columns)
            return is_inside and (weight.shape[0], weight.shape[2]) == source.shape[:2]
        case matrix.FactoredMatrix(factors):
            is_chained = all(a.rows == b.columns for a, b in pairwise(factors))
            return is_chained and are_slots(record.rows, slots) and are_slots(record.columns, slots)
        case matrix.RowMatrix(weight, period, rows):
            fits = _is_real(weight, 2) and max(weight.shape) <= period
            return fits and are_slots(period, rows) and are_slots(rows, slots)
    sizes = record.width, record.period, record.rows, slots
    return all(are_slots(part, whole) for part, whole in pairwise(sizes))


def _is_real(array: Array, dimensions: int) -> bool:
    return array.ndim == dimensions and array.size > 0 and array.dtype.kind == "f"


def _within(indices: Array, least: int, end: int) -> bool:
    return bool(indices.size and indices.min() >= least and indices.max() < end)


def _is_node(node: ops.Node, params: Params) -> bool:
    operation, count = node.operation, len(node.inputs)
    is_streamed = all(0 <= index < of for index, of in node.stream)
    if not (are_slots(node.slots, params.slots) and is_streamed and node.bound >= 0):
        return False
    match operation:
        case ops.Add(plain) | ops.Scale(plain):
            values = np.asarray(plain)
            fits = values.ndim < 2 and are_slots(values.size, node.slots)
            return fits and (count == 1 or (count > 1 and isinstance(operation, ops.Add)))
        case ops.Input():
            return count == 0
        case ops.Multiply():
            return count == 2
        case ops.Rotate() | ops.Conjugate():
            return count == 1
        case ops.SumRotations(steps):
            return count == len(steps) > 0 and all(step % params.slots for step in steps)
        case ops.Bootstrap(bound):
            return count == 1 and params.bootstrap and bound > 0
    if params.plain_modulus:
        return False
    match operation:
        case ops.Keep(_, level) | ops.Recall(_, level):
            return count == isinstance(operation, ops.Keep) and 0 <= level <= params.depth
        case ops.Watch(levels, quiet, limit, gain):
            is_finite = _LEAST_QUIET <= quiet <= limit <= 2 and 0 < levels <= _MOST_WATCH_LEVELS
            return count == 1 and is_finite and 0 < gain < _MOST_GAIN
        case ops.Probe(gain, seed):
            return count == 2 and 0 < gain < _MOST_GAIN and 0 <= seed < 1 << 32
        case ops.Pack(width):
            return count > 0 and next_power_of_two(count) * width == node.slots
        case ops.Correlate(skew):
            return count == 2 and skew.rows <= node.slots
        case ops.Linear(linear, fold, span):
            fits = linear.rows == node.slots and are_slots(linear.columns, params.slots)
            if fits and fold:
                fits = 0 <= max(linear.offsets) - min(linear.offsets) < 2 * fold <= 4 * params.slots
            return count == 1 and fits and span >= 0
        case ops.Polynomial(stages, times_input):
            are_series = all(_is_real(stage, 1) and len(stage) > 1 for stage in stages)
            return count == 1 and are_series and len(stages) > times_input
    return (
        count == 1
        and operation.stride in encryption.STRIDES
        and operation.stride * node.slots <= params.slots
    )


def _check_port(port: ops.Port, params: Params) -> None:
    limits.PORT_CIPHERTEXTS.check(len(port.nodes))
    limits.DIMENSIONS.check(len(port.shape) + 1)
    positions = port.positions
    require(
        are_slots(port.slots, params.slots)
        and min(port.shape, default=1) > 0
        and (positions.shape, positions.dtype.kind) == ((math.prod(port.shape),), "i")
        and _within(positions, 0, len(port.nodes) * port.slots)
        and 2.0**-128 < abs(port.unit) < 2.0**128
        and port.bound >= 0
        and 0 <= port.batch_axis <= len(port.shape),
        "an input or an output does not fit its slots",
    )
    if port.finish is not None:
        is_known = port.finish in ops.STEEPEST and not (port.is_complex or params.plain_modulus)
        has_axis = port.finish == ops.SIGMOID or 0 <= port.finish_axis < len(port.shape)
        require(is_known and has_axis, "an output's last function is unknown")
    if (table := port.table) is not None:
        require(_is_real(table, 2) and table.shape[1:] == port.shape[-1:], "its table does not fit")
        limits.PREPARED_VALUES.check(math.prod(port.result_shape))
    if port.scaling:
        parts = port.scaling.centres, port.scaling.spreads
        fits = all(_is_real(x, 1) and x.size == positions.size for x in parts)
        require(fits and port.scaling.spreads.min() > 0, "an input's scaling does not fit it")


def _check_wiring(
    nodes: Sequence[ops.Node], inputs: Sequence[Sequence[int]], outputs: Sequence[Sequence[int]]
) -> None:
    for index, node in enumerate(nodes):
        require(are_indices(node.inputs, index), f"node {index} reads one that is not before it")
        operation = node.operation
        slots = operation.matrix.columns if isinstance(operation, ops.Linear) else node.slots
        found = {nodes[i].slots for i in node.inputs}
        if found and isinstance(operation, ops.Add | ops.Multiply):
            found = {max(found)}  # The shorter ones repeat.
        if isinstance(operation, ops.Pack):
            found = {min(max(found), slots)} if min(found) >= operation.width else set()
            require(found, f"node {index} has other slots")
        require(found <= {slots}, f"node {index} has other slots")
    given = [index for index, node in enumerate(nodes) if isinstance(node.operation, ops.Input)]
    require(inputs and sorted(i for port in inputs for i in port) == given, "its inputs are wrong")
    has_results = outputs and all(are_indices(port, len(nodes)) for port in outputs)
    require(has_results, "its outputs are wrong")


def _check_placement(placement: Placement, params: Params) -> None:
    steps = placement.steps
    _check_wiring([step.node for step in steps], placement.inputs, placement.outputs)
    for index, step in enumerate(steps):
        operation = step.node.operation
        needed = step.level + operations.depth(operation)
        needed *= not isinstance(operation, ops.Bootstrap)
        fits = all(steps[i].level >= needed for i in step.node.inputs)
        if isinstance(operation, ops.Keep | ops.Recall):
            fits &= step.level == operation.level
        require(fits and 0 <= step.level <= params.depth, f"step {index} has an impossible level")
        if operations.leads_pair(operation):
            other = steps[index + 1]
            is_twin = (other.level, other.node.slots) == (step.level, step.node.slots)
            is_twin &= other.node.stream == step.node.stream and index not in other.node.inputs
            is_twin &= isinstance(other.node.operation, ops.Bootstrap)
            require(is_twin and not params.plain_modulus, f"step {index} leads no pair")


def _check_program(program: Program) -> None:
    placement, ports = program.placement, (*program.graph.inputs, *program.graph.outputs)
    limits.RANKS.check(program.ranks)
    require(program.ranks > 0 and 0 < program.batch < _MOST_SAMPLES, "it is for no sample")
    _check_sharing(ports, placement.width, placement.copies, program.params)
    stated = [[port.slots * placement.width] * len(port.nodes) * placement.copies for port in ports]
    if placement.guard:
        stated.append([placement.guard.slots * placement.width] * placement.copies)
    ends = placement.inputs + placement.outputs
    placed = [[placement.steps[i].node.slots for i in port] for port in ends]
    has_inputs = len(placement.inputs) == len(program.graph.inputs)
    require(has_inputs and stated == placed, "its steps do not fit its inputs and outputs")
    _check_client_side(program.graph.inputs, program.graph.preparation, program.legend.inputs)
    _check_labels(program.graph.outputs, program.legend.labels)
    if step := program.step:
        kept = _state(placement, ops.Keep)
        fits = kept and kept == _state(step.placement, ops.Keep) == _state(
            step.placement, ops.Recall
        )
        fits = fits and not (placement.state(ops.Recall) or step.step)
        is_alone = {placement.samples, step.placement.samples, program.batch} == {1}
        require(fits and is_alone and step.ranks == program.ranks, "its step does not follow it")


def _state(placement: Placement, kind: type[ops.Keep | ops.Recall]) -> list[tuple[int, int]]:
    steps = (placement.steps[i] for port in placement.state(kind) for i in port)
    return [(step.level, step.node.slots) for step in steps]


def _check_sharing(ports: Sequence[ops.Port], width: int, copies: int, params: Params) -> None:
    fits = all(are_slots(width, params.slots // port.slots) for port in ports)
    require(fits and copies in (1, 2), "its samples do not fit a run")


def _check_spec(spec: Spec) -> None:
    params, ports = spec.params, spec.inputs
    require(ports and spec.outputs, "it has no input, or no output")
    _check_sharing(ports + spec.outputs, spec.width, spec.copies, params)
    for port, levels, strides in zip(ports, spec.input_levels, spec.input_strides, strict=True):
        room = 1 if params.plain_modulus else params.slots // (port.slots * spec.width)
        require(
            len(levels) == len(strides) == len(port.nodes) * spec.copies
            and are_indices(levels, params.depth + 1)
            and all(stride in encryption.STRIDES and stride <= room for stride in strides)
            and (params.plain_modulus or port.bound <= 2 * abs(port.unit) * params.max_value),
            "an input does not fit the parameters",
        )
    is_exact = params.plain_modulus > 0
    fits = not spec.guard or (not is_exact and spec.guard.slots * spec.width <= params.slots)
    require(fits, "its witness is malformed")
    fits = len(spec.deviations) == len(spec.outputs) and min(spec.deviations) >= 0
    require(fits, "its outputs' noise is impossible")
    _check_client_side(ports, spec.preparation, spec.legend.inputs)
    _check_labels(spec.outputs, spec.legend.labels)
    if step := spec.step:
        tokens = spec.preparation and spec.preparation.tokens
        shapes = [(tokens, *port.result_shape) for port in step.outputs if len(port.shape) == 1]
        fits = len(step.outputs) == 1 and shapes == [port.result_shape for port in spec.outputs]
        require(fits and step.argument_shapes == [(1,)] * 2 and not step.step, "its step is wrong")


def _check_labels(outputs: Sequence[ops.Port], labels: Sequence[str]) -> None:
    forms = [(port.shape, port.is_complex) for port in outputs]
    require(not labels or forms == [((len(labels),), False)], "its labels do not fit its output")


def _check_client_side(
    ports: Sequence[ops.Port], preparation: Preparation | None, source: Any
) -> None:
    shapes = [each.shape for each in (preparation.arguments if preparation else ports)]
    if preparation:
        sizes = sizes_of(preparation)
        fits = [sizes[i] for i in preparation.outputs] == [port.positions.size for port in ports]
        require(fits, "its preparation does not fit its inputs")
    if isinstance(source, Pictures):
        fits = shapes == [(3, source.side, source.side)]
        require(fits and min(source.deviation) > 0, "its pictures do not fit its input")
    if isinstance(source, Columns):
        pairs = zip(source.names, shapes, strict=True)
        fits = all(not names or shape == (len({*names}),) for names, shape in pairs)
        require(fits, "its columns do not fit its inputs")
    if isinstance(source, Texts):
        is_text = source.tokenizer.dtype == np.uint8 and source.tokenizer.ndim == 1
        require(is_text and preparation and preparation.tokens, "its tokenizer is wrong")
