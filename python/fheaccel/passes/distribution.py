"""Gives each step its ranks, by what it and its transfers cost on the machine.

The program is cut into phases of independent strands. A strand takes one rank, or several that
share its limbs, whichever ends the phase soonest. Weights and keys go where their strand does.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from fheaccel.devices import teams
from fheaccel.devices.dataflows import Policy
from fheaccel.devices.teams import Team
from fheaccel.graph import operations
from fheaccel.graph.executor import Execution, result_form, run_batch
from fheaccel.graph.steps import Placement, Step
from fheaccel.params.parameters import Params
from fheaccel.passes.placement import kind_of
from fheaccel.schemes.evaluation.recorder import Recorder

# A branch gets a strand of its own if its work is this many times that of sending its operand.
_WORTH_MOVING = 4


class Prices:
    """Times in the units of params.cost."""

    def __init__(self, params: Params, policy: Policy) -> None:
        assert policy.machine
        self._params, self.policy, self._machine = params, policy, policy.machine
        self._known: dict[Hashable, float] = {}

    def of(self, batch: Sequence[Step], steps: Sequence[Step], size: int) -> float:
        """Of steps that run together, on so many ranks."""
        operands = {i: steps[i] for step in batch for i in step.node.inputs}
        forms = tuple((each.level, each.node.slots) for each in operands.values())
        case = kind_of(batch[0].node.operation), len(batch), batch[0].level, forms, size
        if operands and case not in self._known:
            ev = Recorder(self._params, self.policy)
            ev.team = ev.team[:size]
            values = {i: result_form(self._params, each) for i, each in operands.items()}
            run_batch(ev, batch, [values[i] for step in batch for i in step.node.inputs])
            self._known[case] = (ev.ledger.cost + ev.ledger.waste) / size
        return self._known.get(case, 0.0)

    def of_move(self, step: Step, size: int) -> float:
        """Of its result to so many ranks, less the latency."""
        limbs = len(self._params.chain.basis(self._params.levels[step.level].bits))
        return self._machine.transfer(self._params.log_n, 2 * limbs / size, 0)

    @property
    def latency(self) -> float:
        return self._machine.transfer(self._params.log_n, 0, 1)

    def total(self, placement: Placement) -> float:
        """Of a run. Each phase lasts as long as its busiest rank."""
        execution, steps = (
            Execution(Recorder(self._params, self.policy), placement),
            placement.steps,
        )
        total, moved = 0.0, set[tuple[int, Team]]()
        for batches in execution.phases():
            busy, moves = [0.0] * self.policy.ranks, len(moved)
            for batch in batches:
                team = execution.teams[batch[0]]
                time = self.of([steps[i] for i in batch], steps, len(team))
                for i in {i for at in batch for i in steps[at].node.inputs}:
                    if execution.teams[i] != team and (i, team) not in moved:
                        moved.add((i, team))
                        time += self.of_move(steps[i], len(team))
                for rank in team:
                    busy[rank] += time
            total += max(busy) + self.latency * (len(moved) > moves)
        return total


@dataclass(eq=False)
class _Unit:
    """Steps that stay together: one, a pair of bootstraps, or the rotations of one ciphertext."""

    steps: list[int]
    before: set[int] = field(default_factory=set)
    after: list[int] = field(default_factory=list)


def distribute(placement: Placement, prices: Prices) -> Placement:
    steps, order = list(placement.steps), list[int]()
    ranks, units = prices.policy.ranks, _units(placement.steps)
    sizes = [size for size in range(1, ranks + 1) if ranks % size == 0]
    times = [
        {size: prices.of([steps[i] for i in unit.steps], steps, size) for size in sizes}
        for unit in units
    ]
    holders: dict[int, Team] = {}
    for strands in _phases(units, _branches(units, steps, times, prices)):
        members = [[i for at in strand for i in units[at].steps] for strand in strands]
        moves = [
            [
                (holders[i], prices.of_move(steps[i], 1))
                for i in {i for at in own for i in steps[at].node.inputs} - {*own}
            ]
            for own in members
        ]
        totals = [{n: sum(times[at][n] for at in strand) for n in sizes} for strand in strands]
        for index, team in _pack(totals, moves, ranks):
            stream = ((team[0] // len(team), ranks // len(team)),) * (len(team) < ranks)
            for i in members[index]:
                steps[i] = replace(steps[i], node=replace(steps[i].node, stream=stream))
                holders[i] = team
            order += members[index]
    return replace(placement, steps=tuple(steps)).reordered(order)


def _units(steps: Sequence[Step]) -> list[_Unit]:
    units, unit_of = list[_Unit](), list[int]()
    for index, step in enumerate(steps):
        last = steps[index - 1]
        are_turns = operations.is_turn(step.node.operation) and operations.is_turn(
            last.node.operation
        )
        is_alike = are_turns and (last.node.inputs, last.level) == (step.node.inputs, step.level)
        if not (index and (is_alike or operations.leads_pair(last.node.operation))):
            units.append(_Unit([]))
        units[-1].steps.append(index)
        units[-1].before.update(unit_of[i] for i in step.node.inputs)
        unit_of.append(len(units) - 1)
    for index, unit in enumerate(units):
        for earlier in unit.before:
            units[earlier].after.append(index)
    return units


def _branches(
    units: Sequence[_Unit], steps: Sequence[Step], times: Sequence[dict[int, float]], prices: Prices
) -> set[int]:
    """The units that begin long work on an operand, beside others that do."""
    chains = [each[1] for each in times]
    for index, unit in reversed(list(enumerate(units))):
        chains[index] += sum(chains[i] for i in unit.after if len(units[i].before) == 1)
    found: set[int] = set()
    for unit in units:
        last = steps[unit.steps[-1]]
        least = _WORTH_MOVING * (prices.of_move(last, 1) + prices.latency)
        long = [i for i in unit.after if chains[i] >= least]
        if long[1:] or not last.node.inputs:
            found.update(long)
    return found


def _phases(units: Sequence[_Unit], branches: set[int]) -> Iterator[list[list[int]]]:
    """Each strand grows until it branches, or needs what another makes."""
    waiting = [len(unit.before) for unit in units]
    ready = [index for index, count in enumerate(waiting) if not count]
    while ready:
        strand_of, later = dict[int, int](), []
        heapq.heapify(ready)
        while ready:
            index = heapq.heappop(ready)
            owners = {strand_of[i] for i in units[index].before if i in strand_of}
            if len(owners) > (index not in branches):
                later.append(index)
                continue
            strand_of[index] = owners.pop() if owners else index
            for i in units[index].after:
                waiting[i] -= 1
                if not waiting[i]:
                    heapq.heappush(ready, i)
        strands = defaultdict(list)
        for index, strand in strand_of.items():
            strands[strand].append(index)
        yield list(strands.values())
        ready = later


def _pack(
    times: Sequence[dict[int, float]], moves: Sequence[list[tuple[Team, float]]], ranks: int
) -> list[tuple[int, Team]]:
    """Each strand's team, in their order. They start narrow, and the last to end is widened."""
    sizes, everyone = sorted(times[0]), tuple(range(ranks))
    parts = {n: [teams.part(everyone, i, ranks // n) for i in range(ranks // n)] for n in sizes}
    on = [
        {
            team: own[n] + sum(cost for holder, cost in operands if holder != team) / n
            for n in sizes
            for team in parts[n]
        }
        for own, operands in zip(times, moves, strict=True)
    ]

    def listed(widths: Sequence[int]) -> tuple[float, int, list[tuple[int, Team]]]:
        free, placed, ends = [0.0] * ranks, [], []
        for i in sorted(range(len(times)), key=lambda i: -times[i][widths[i]]):
            end, team = min((max(free[t[0] : t[-1] + 1]) + on[i][t], t) for t in parts[widths[i]])
            free[team[0] : team[-1] + 1] = [end] * len(team)
            placed.append((i, team))
            ends.append((end, i))
        can_widen = [(end, i) for end, i in ends if widths[i] < ranks]
        return max(free), max(can_widen, default=(0, -1))[1], placed

    tried = [listed([n] * len(times)) for n in reversed(sizes)]
    widths, (_, last, _) = [1] * len(times), tried[-1]
    for _ in range(ranks * len(sizes)):
        if last >= 0:
            widths[last] = sizes[sizes.index(widths[last]) + 1]
            tried.append(listed(widths))
            last = tried[-1][1]
    return min(tried, key=lambda each: each[0])[2]
