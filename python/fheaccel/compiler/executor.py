"""Runs placed steps on any evaluator, each on the team of its stream."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias, TypeVar

from fheaccel.compiler import operations
from fheaccel.compiler.graph import Input
from fheaccel.compiler.placement import Placement, Step
from fheaccel.core.teams import Team
from fheaccel.schemes.evaluation.evaluator import Evaluator, Value

_T = TypeVar("_T")
Ports: TypeAlias = Sequence[Sequence[Value]]
# Called before each step, with its index and the values that are alive.
Observer: TypeAlias = Callable[[int, Mapping[int, Value]], None]

# Each one in a batch of rotations is alive with all its results.
_MOST_OPERANDS = 4


def execute(ev: Evaluator, placement: Placement, inputs: Ports, observe: Observer) -> Ports:
    """The inputs and the results are on the evaluator's whole team."""
    values = dict(zip(_flat(placement.inputs), _flat(inputs), strict=True))
    return Execution(ev, placement).run(values, observe)


def run_batch(ev: Evaluator, batch: Sequence[Step], operands: Sequence[Value]) -> list[Value]:
    """One step, several rotations or a pair of bootstraps, from the operands of each in turn."""
    operation, level = batch[0].node.operation, batch[0].level
    if operations.is_turn(operation):
        turns = [(x, step.node.operation) for x, step in zip(operands, batch, strict=True)]
        return operations.run_turns(ev, turns, level)
    if batch[1:]:
        return operations.run_pair(ev, [step.node.operation for step in batch], operands, level)
    return [operations.run(ev, operation, operands, level)]


class Execution:
    def __init__(self, ev: Evaluator, placement: Placement) -> None:
        self._ev, self._placement, self._steps = ev, placement, placement.steps
        self.teams = [ev.stream_team(step.node.stream) for step in self._steps]
        self._values: dict[int, Value] = {}  # On the teams that made them,
        self._copies: dict[int, dict[Team, Value]] = defaultdict(dict)  # and on others.

    def run(
        self,
        values: Mapping[int, Value],
        observe: Observer,
        start: int = 0,
        pause: Observer | None = None,
    ) -> Ports:
        """From step `start`, with the values that are alive there. `pause` is called at the steps
        that a run could start from, and where stopping all the ranks holds up no stream."""
        ev, placement, steps = self._ev, self._placement, self._steps
        self._values |= values
        last_use = {i: at for at, step in enumerate(steps) for i in step.node.inputs}
        last_use |= dict.fromkeys(_flat(placement.outputs), len(steps))
        for phase in self._phases(start):
            self._fetch((i, self.teams[at]) for at in phase for i in steps[at].node.inputs)
            for batch in self._batches(phase):
                if pause and (batch[0] == phase.start or not steps[batch[0]].node.stream):
                    pause(batch[0], self._values)
                for index in batch:
                    observe(index, self._values)
                self._compute(batch)
                for i in {*batch, *(i for at in batch for i in steps[at].node.inputs)}:
                    if last_use.get(i, 0) <= batch[-1]:
                        del self._values[i]
                        self._copies.pop(i, None)
        self._fetch((i, ev.team) for i in _flat(placement.outputs))
        # The lowest level is the smallest to send back.
        return [
            [operations.lower(ev, self._on(i, ev.team), 0) for i in p] for p in placement.outputs
        ]

    def _phases(self, first: int) -> Iterator[range]:
        """Runs of steps in which no stream waits for another. Everything moves between them, since
        a rank that stopped to send in the middle of its stream would hold up the receiver's."""
        streams = [step.node.stream for step in self._steps]
        for index, step in enumerate(self._steps[first:], first):
            together = self._steps[index : index + 1 + operations.leads_pair(step.node.operation)]
            inputs = (i for each in together for i in each.node.inputs)
            if any(i >= first and streams[i] != streams[index] for i in inputs):
                yield range(first, index)
                first = index
        yield range(first, len(self._steps))

    def _batches(self, phase: range) -> Iterator[list[int]]:
        """Single steps, runs of independent rotations, and pairs of bootstraps."""
        batch: list[int] = []
        for index in phase:
            if batch and not self._joins(batch, index):
                yield batch
                batch = []
            batch.append(index)
        yield batch

    def _joins(self, batch: list[int], index: int) -> bool:
        first, step = self._steps[batch[0]], self._steps[index]
        if operations.leads_pair(first.node.operation):
            return len(batch) == 1
        return (
            self._ev.policy.batching
            and all(operations.is_turn(each.node.operation) for each in (first, step))
            and (first.level, self.teams[batch[0]]) == (step.level, self.teams[index])
            and step.node.inputs[0] not in batch
            and len({self._steps[i].node.inputs for i in (*batch, index)}) <= _MOST_OPERANDS
        )

    def _compute(self, batch: list[int]) -> None:
        steps, team = [self._steps[i] for i in batch], self.teams[batch[0]]
        if not isinstance(steps[0].node.operation, Input):
            operands = [self._on(i, team) for step in steps for i in step.node.inputs]
            self._values |= zip(batch, self._run_on(team, steps, operands), strict=True)

    def _run_on(self, team: Team, batch: Sequence[Step], operands: Sequence[Value]) -> list[Value]:
        return run_batch(self._ev.on(team), batch, operands)

    def _fetch(self, wanted: Iterable[tuple[int, Team]]) -> None:
        missing = [
            (i, team)
            for i, team in dict.fromkeys(wanted)
            if team != self.teams[i] and team not in self._copies[i]
        ]
        arrived = self._ev.move([(self._values[i], self.teams[i], team) for i, team in missing])
        for (i, team), value in zip(missing, arrived, strict=True):
            self._copies[i][team] = value

    def _on(self, index: int, team: Team) -> Value:
        return self._values[index] if team == self.teams[index] else self._copies[index][team]


def _flat(ports: Sequence[Sequence[_T]]) -> Iterator[_T]:
    return (item for port in ports for item in port)
