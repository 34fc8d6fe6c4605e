"""Runs placed steps on any evaluator, each on the team of its stream."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias, TypeVar

from fheaccel.devices.teams import Team
from fheaccel.graph import operations
from fheaccel.graph.ops import Keep
from fheaccel.graph.steps import Placement, Step
from fheaccel.params.parameters import Params
from fheaccel.schemes.evaluation.evaluator import Evaluator, Value

_T = TypeVar("_T")
Ports: TypeAlias = Sequence[Sequence[Value]]
# Values, by the step that made them and a team that has them.
Held: TypeAlias = dict[tuple[int, Team], Value]
# Called before each step, with its index and what gives the value of any step that is alive.
Observer: TypeAlias = Callable[[int, Callable[[int], Value]], None]

# Each one in a batch of rotations is alive with all its results.
_MOST_OPERANDS = 4


def execute(ev: Evaluator, placement: Placement, inputs: Ports, observe: Observer) -> Ports:
    """From the placement's `given` to what it has `made`, on the evaluator's whole team."""
    execution = Execution(ev, placement)
    held = execution.hold(zip(_flat(placement.given), _flat(inputs), strict=True))
    execution.run(held, range(len(placement.steps)), observe)
    return execution.outputs(held)


def input_forms(params: Params, placement: Placement) -> dict[int, Value]:
    """The inputs without their data, by their steps."""
    return {i: result_form(params, placement.steps[i]) for i in _flat(placement.given)}


def result_form(params: Params, step: Step) -> Value:
    return Value(None, params.levels[step.level], step.node.slots)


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
    """It keeps no values, so a run may be cut at any of its pauses, and each part repeated."""

    def __init__(self, ev: Evaluator, placement: Placement) -> None:
        self._ev, self._placement, self._steps = ev, placement, placement.steps
        self.teams = [ev.stream_team(step.node.stream) for step in self._steps]
        self._phases = list(self._find_phases())
        self._outputs = list(_flat(placement.made))
        self._holders = {ev.team, *self.teams}
        last_use = {i: at for at, step in enumerate(self._steps) for i in (at, *step.node.inputs)}
        self._last_read: list[list[int]] = [[] for _ in self._steps]  # By each step.
        for i in last_use.keys() - self._outputs:
            self._last_read[last_use[i]].append(i)

    def hold(self, values: Iterable[tuple[int, Value]]) -> Held:
        """Each is on the team of the step that made it."""
        return {(i, self.teams[i]): x for i, x in values}

    def originals(self, held: Held) -> dict[int, Value]:
        return {i: x for (i, team), x in held.items() if team == self.teams[i]}

    def phases(self) -> Iterator[list[list[int]]]:
        """Each one's steps, by the batches in which they run."""
        return (list(self._batches(phase)) for phase in self._phases)

    def pauses(self) -> Iterator[int]:
        """The steps that a run could start from, and where a stop holds up no stream."""
        for phase in self._phases:
            for first, *_ in self._batches(phase):
                if first == phase.start or not self._steps[first].node.stream:
                    yield first

    def reads(self, span: range) -> set[int]:
        """The steps whose values a run over the span may look at."""
        read = {i for at in span for i in self._steps[at].node.inputs}
        for phase in self._phases_from(span):
            read |= {i for i, team in self._wanted(phase) if team != self.teams[i]}
        return read | {*self._outputs} if span.stop == len(self._steps) else read

    def run(self, held: Held, span: range, observe: Observer) -> None:
        """Takes `held` from the values that are alive before the span to those after it."""
        ev, end = self._ev, len(self._steps)
        for phase in self._phases_from(span):
            self._fetch(held, self._wanted(phase))
            for batch in self._batches(range(phase.start, min(phase.stop, span.stop))):
                for index in batch:
                    observe(index, lambda i: held[i, self.teams[i]])
                self._compute(held, batch)
                self.drop_dead(held, batch)
        if span.stop == end:
            self._fetch(held, ((i, ev.team) for i in self._outputs))
            # The lowest level is the smallest to send back. Results are numbered after the steps.
            for place, i in enumerate(self._outputs, end):
                x, is_kept = held[i, ev.team], isinstance(self._steps[i].node.operation, Keep)
                held[place, ev.team] = x if is_kept else operations.lower(ev, x, 0)

    def drop_dead(self, held: Held, done: Iterable[int]) -> None:
        """Those that nothing after these steps reads."""
        dead = (i for at in done for i in self._last_read[at])
        for key in itertools.product(dead, self._holders):
            held.pop(key, None)

    def live_totals(self, sizes: Sequence[int]) -> Iterator[int]:
        """Before each step, the sum of these over the steps whose values are alive."""
        total = sum(sizes[i] for i in _flat(self._placement.given))
        for batch in (batch for phase in self._phases for batch in self._batches(phase)):
            yield from [total] * len(batch)
            total += sum(sizes[at] for at in batch if self._steps[at].node.inputs)
            total -= sum(sizes[i] for at in batch for i in self._last_read[at])

    def outputs(self, held: Held) -> Ports:
        places = itertools.count(len(self._steps))
        return [[held[next(places), self._ev.team] for _ in p] for p in self._placement.made]

    def _find_phases(self) -> Iterator[range]:
        """Runs of steps in which no stream waits for another. Everything moves between them, since
        a rank that stopped to send in the middle of its stream would hold up the receiver's."""
        first, streams = 0, [step.node.stream for step in self._steps]
        for index, step in enumerate(self._steps):
            together = self._steps[index : index + 1 + operations.leads_pair(step.node.operation)]
            inputs = (i for each in together for i in each.node.inputs)
            if any(i >= first and streams[i] != streams[index] for i in inputs):
                yield range(first, index)
                first = index
        yield range(first, len(self._steps))

    def _phases_from(self, span: range) -> Iterator[range]:
        """What is left, at the span's start, of each phase that it reaches."""
        for phase in self._phases:
            if phase.start < span.stop and span.start < phase.stop:
                yield range(max(phase.start, span.start), phase.stop)

    def _wanted(self, phase: range) -> Iterator[tuple[int, Team]]:
        return ((i, self.teams[at]) for at in phase for i in self._steps[at].node.inputs)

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

    def _compute(self, held: Held, batch: list[int]) -> None:
        steps, team = [self._steps[i] for i in batch], self.teams[batch[0]]
        if steps[0].node.inputs:
            operands = [held[i, team] for step in steps for i in step.node.inputs]
            held |= self.hold(zip(batch, self._run_on(team, steps, operands), strict=True))

    def _run_on(self, team: Team, batch: Sequence[Step], operands: Sequence[Value]) -> list[Value]:
        return run_batch(self._ev.on(team), batch, operands)

    def _fetch(self, held: Held, wanted: Iterable[tuple[int, Team]]) -> None:
        missing = [
            (i, team)
            for i, team in dict.fromkeys(wanted)
            if team != self.teams[i] and (i, team) not in held
        ]
        moves = [(held[i, self.teams[i]], self.teams[i], team) for i, team in missing]
        held |= zip(missing, self._ev.move(moves), strict=True)


def _flat(ports: Sequence[Sequence[_T]]) -> Iterator[_T]:
    return (item for port in ports for item in port)
