"""Blocks: circuits that are traced and scheduled whole. A long program calls each many times."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from fheaccel import _native as native
from fheaccel.devices.dataflows import Policy
from fheaccel.devices.teams import Team
from fheaccel.graph import ops
from fheaccel.graph.executor import Execution, execute, input_forms, result_form, run_batch
from fheaccel.graph.steps import Placement, Step
from fheaccel.params.parameters import Params
from fheaccel.runtime.profiles.profiling import Profile
from fheaccel.runtime.profiles.tracks import Track
from fheaccel.schemes.evaluation.evaluator import Move, Value
from fheaccel.schemes.evaluation.recorder import Recorder
from fheaccel.schemes.evaluation.traced import TracedEvaluator, Witness

Circuit: TypeAlias = Callable[[TracedEvaluator, list[Value]], Sequence[Value]]


@dataclass(frozen=True, eq=False)
class Block:
    kind: str
    params: Params
    policy: Policy
    circuit: Circuit
    inputs: Sequence[Value]
    holders: Sequence[Team] | None = None  # Of the inputs, if not all the ranks.


@dataclass(frozen=True)
class Call:
    block: Block
    chips: Team
    name: str


@dataclass(frozen=True, eq=False)
class Trace:
    """Of a block, for each of its ranks."""

    tracks: list[Track]
    records: list[native.Record]
    results: list[Sequence[Value]]
    key_switches: int


def trace(block: Block, with_tape: bool = False, witness: Witness | None = None) -> Trace:
    params, policy = block.params, block.policy
    tracks, records, results, key_switches = [], [], [], 0
    primes = range(len(params.chain.primes))
    limb_bits = math.log2(params.chain.modulus(primes)) / len(primes)
    for rank in range(policy.ranks):
        ev = TracedEvaluator(params, policy, rank, with_tape, witness)
        holders = block.holders or [ev.team] * len(block.inputs)
        ev.record.resume()
        try:
            ev.begin_step(block.kind)
            outputs = block.circuit(ev, list(map(ev.given, block.inputs, holders)))
        finally:
            ev.record.pause()
        for half in (half for x in outputs for half in x.data or ()):
            ev.record.add_result(half)
        kernels = ev.record.kernels()
        facts = rank, policy.ranks, params.log_n, limb_bits, None, repr(params)
        tracks.append(Track(kernels, ev.steps, *facts))
        records.append(ev.record)
        results.append(outputs)
        key_switches += ev.switcher.switches
    return Trace(tracks, records, results, key_switches)


def profile_of(params: Params, placement: Placement, policy: Policy) -> Profile:
    return Profile(trace(whole_program(params, placement, policy)).tracks)


def whole_program(params: Params, placement: Placement, policy: Policy) -> Block:
    def circuit(ev: TracedEvaluator, inputs: list[Value]) -> list[Value]:
        values = iter(inputs)
        ports = [[next(values) for _ in port] for port in placement.given]
        results = execute(ev, placement, ports, lambda i, _: ev.begin_step(names[i]))
        return [x for port in results for x in port]

    names = [step.node.name for step in placement.steps]
    forms, ev = input_forms(params, placement), Recorder(params, policy)
    holders = [ev.stream_team(placement.steps[i].node.stream) for i in forms]
    return Block("program", params, policy, circuit, list(forms.values()), holders)


def step_by_step(params: Params, placement: Placement, policy: Policy) -> list[Call]:
    """A call for each step or batch, and for each move between streams."""
    outline = _Outline(params, policy)
    walk = _Walk(outline, placement)
    held = walk.hold(input_forms(params, placement).items())
    walk.run(held, range(len(placement.steps)), lambda *_: None)
    return outline.calls


class _Outline(Recorder):
    def __init__(self, params: Params, policy: Policy) -> None:
        super().__init__(params, policy)
        self.calls: list[Call] = []
        self._blocks: dict[Hashable, Block] = {}

    def call(self, shape: Hashable, block: Block, chips: Team, name: str) -> None:
        """Blocks of one shape differ only in their constants, keys and addresses."""
        shape = shape, block.policy, *((x.level.bits, x.slots) for x in block.inputs)
        self.calls.append(Call(self._blocks.setdefault(shape, block), chips, name))

    def move(self, moves: Sequence[Move]) -> list[Value]:
        if moving := [(x, source, target) for x, source, target in moves if source != target]:
            values, sources, targets = zip(*moving, strict=True)

            def circuit(ev: TracedEvaluator, inputs: list[Value]) -> list[Value]:
                return ev.move(list(zip(inputs, sources, targets, strict=True)))

            block = Block("move", self.params, self.policy, circuit, values, sources)
            self.call((sources, targets), block, self.team, "move")
        return super().move(moves)


class _Walk(Execution):
    _ev: _Outline

    def _run_on(self, team: Team, batch: Sequence[Step], operands: Sequence[Value]) -> list[Value]:
        ev, node = self._ev, batch[0].node
        inputs = list(dict.fromkeys(operands))
        places = tuple(map(inputs.index, operands))

        def circuit(traced: TracedEvaluator, given: list[Value]) -> list[Value]:
            return run_batch(traced, batch, [given[place] for place in places])

        # A team has keys that follow its own limbs.
        policy = replace(ev.policy, ranks=len(team))
        block = Block(type(node.operation).__name__.lower(), ev.params, policy, circuit, inputs)
        turns: dict[int, int] = {0: 0}
        shapes = tuple(_shape(step.node.operation, turns, ev.params.slots) for step in batch)
        ev.call((shapes, places, batch[0].level), block, team, node.name)
        return [result_form(ev.params, step) for step in batch]


def _shape(operation: ops.Operation, turns: dict[int, int], slots: int) -> Hashable:
    """`turns` numbers the rotations so far, since all that counts is which of them share a key."""

    def numbered(steps: int) -> int:
        return turns.setdefault(steps % slots, len(turns))

    detail: Any = None
    match operation:
        case ops.Add(plain) | ops.Scale(plain):
            is_whole = isinstance(plain, float) and plain.is_integer()
            detail = (
                (plain == 0, plain == 1) if is_whole else (np.shape(plain), np.iscomplexobj(plain))
            )
        case ops.Rotate(steps):
            detail = numbered(steps)
        case ops.SumRotations(counts):
            detail = tuple(map(numbered, counts))
        case ops.Linear(matrix, fold, span):
            detail = matrix.offsets, matrix.period, matrix.rows, matrix.columns, fold, span
        case ops.Correlate(skew, transposed, is_folded):
            detail = skew, transposed, is_folded
        case ops.Polynomial(stages, times_input):
            detail = times_input, *((stage != 0).tobytes() for stage in stages)
        case ops.Bootstrap(_, is_complex):
            detail = is_complex
        case ops.Watch(levels) | ops.Pack(levels):
            detail = levels
    return type(operation).__name__, detail
