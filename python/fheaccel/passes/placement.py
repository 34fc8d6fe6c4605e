"""Assigns levels and places bootstraps, by a shortest path through the graph's nodes.

A state is the level of each value that is still needed. A chain of layers or of residual blocks
has few enough states for the search to be exact, and with a few more branches it keeps the most
promising ones. Bootstrapping each value as late as it can is the plan to beat, and the only one for
a wide graph. Either way, a node gets the levels that it reserves for what follows it.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

from fheaccel.graph import operations
from fheaccel.graph.ops import (
    Bootstrap,
    Correlate,
    Graph,
    Input,
    Keep,
    Linear,
    Node,
    Operation,
    Polynomial,
    Recall,
    Watch,
)
from fheaccel.graph.steps import Placement, Step
from fheaccel.params.parameters import Params
from fheaccel.passes.splitting import split_polynomials
from fheaccel.schemes.evaluation.evaluator import Value
from fheaccel.schemes.evaluation.recorder import Recorder
from fheaccel.support.errors import CompileError

_BEAM, _DECODER_BEAM = 64, 16  # On a decoder's thousands of nodes, a wider one finds no better.
_MOST_LIVE_VALUES = 8


@dataclass(frozen=True)
class _Path:
    cost: float
    before: _Path | None = None
    refreshed: tuple[int, ...] = ()  # The latest node's inputs that are bootstrapped first.


_State: TypeAlias = tuple[tuple[int, int], ...]  # Each live node and its level.


def depths(graph: Graph) -> list[int]:
    """The levels that each node needs if the graph has no bootstraps but its own."""
    found: list[int] = []
    for node in graph.nodes:
        inputs = () if isinstance(node.operation, Bootstrap) else node.inputs
        found.append(max((found[i] for i in inputs), default=0) + operations.depth(node.operation))
    return found


def total_depth(graph: Graph) -> int:
    return max(depths(graph))


def place(graph: Graph, params: Params) -> Placement:
    graph = split_polynomials(graph, params.depth) if params.bootstrap else graph
    return _Search(graph, params).run()


class _Search:
    def __init__(self, graph: Graph, params: Params) -> None:
        self._graph, self._params = graph, params
        self._last_use = {i: at for at, node in enumerate(graph.nodes) for i in node.inputs}
        self._costs: dict[Hashable, float] = {}
        changes = [0] * len(graph.nodes)
        work = (each for each in enumerate(graph.nodes) if not _is_watch(each[1]))
        for made, last in {i: at for at, node in work for i in node.inputs}.items():
            changes[made] += 1
            changes[last] -= 1
        widest = max(itertools.accumulate(changes))
        has_state = any(isinstance(node.operation, Keep) for node in graph.nodes)
        self._beam = _DECODER_BEAM if has_state else _BEAM
        self._has_choices = params.bootstrap and widest <= _MOST_LIVE_VALUES

    def run(self) -> Placement:
        def placed(refreshed: list[tuple[int, ...]]) -> Placement:
            return _lowest_levels(*_with_bootstraps(self._graph, refreshed))

        latest = placed(self._latest())
        if not self._has_choices:
            return latest
        return min(placed(self._cheapest()), latest, key=self._total)

    def _total(self, placement: Placement) -> float:
        return sum(self._cost(step.node, step.level) for step in placement.steps)

    def _latest(self) -> list[tuple[int, ...]]:
        """For each node, the inputs to bootstrap."""
        levels: dict[int, int] = {}
        choices = []
        for index, node in enumerate(self._graph.nodes):
            for after in filter(_is_watch, self._graph.nodes[index + 1 : index + 2]):
                if after.inputs == node.inputs:  # One bootstrap is to serve both.
                    node = replace(
                        node, reserve=max(node.reserve, operations.depth(after.operation))
                    )
            if not (options := self._output_levels(node, levels, is_latest=True)):
                raise self._too_deep(node)
            choices.append(refreshed := self._stale(node, options[0], levels))
            levels |= dict.fromkeys(refreshed, self._params.depth) | {index: options[0]}
        return choices

    def _cheapest(self) -> list[tuple[int, ...]]:
        paths: dict[_State, _Path] = {(): _Path(0.0)}
        for index, node in enumerate(self._graph.nodes):
            reached: dict[_State, _Path] = {}
            for state, path in paths.items():
                for successor, longer in self._moves(index, dict(state), path):
                    if successor not in reached or longer.cost < reached[successor].cost:
                        reached[successor] = longer
            if not reached:
                raise self._too_deep(node)
            paths = self._prune(reached)
        choices, path = [], min(paths.values(), key=lambda path: path.cost)
        while path.before is not None:
            choices.append(path.refreshed)
            path = path.before
        return choices[::-1]

    def _too_deep(self, node: Node) -> CompileError:
        return CompileError(
            f"no levels left for {node.name}, which takes {operations.depth(node.operation)}, "
            f"under {self._params}; raise the depth, enable bootstrap, or let compile choose the "
            "parameters"
        )

    def _stale(self, node: Node, level: int, live: dict[int, int]) -> tuple[int, ...]:
        """The inputs that are too low for a result at that level."""
        is_bootstrap = isinstance(node.operation, Bootstrap)
        needed = 0 if is_bootstrap else level + operations.depth(node.operation)
        return tuple(i for i in dict.fromkeys(node.inputs) if live[i] < needed)

    def _moves(
        self, index: int, live: dict[int, int], path: _Path
    ) -> Iterator[tuple[_State, _Path]]:
        node, top = self._graph.nodes[index], self._params.depth
        for level in self._output_levels(node, live, is_latest=False):
            refreshed = self._stale(node, level, live)
            cost = self._cost(node, level)
            cost += sum(self._cost(_refresh(self._graph.nodes[i], i), top) for i in refreshed)
            levels = live | dict.fromkeys(refreshed, top) | {index: level}
            state = tuple((i, at) for i, at in levels.items() if self._last_use.get(i, 0) > index)
            yield state, _Path(path.cost + cost, path, refreshed)

    def _output_levels(self, node: Node, live: dict[int, int], is_latest: bool) -> range:
        top = self._params.depth
        if isinstance(node.operation, Input):
            return range(top, top + 1)
        if isinstance(node.operation, Keep | Recall):
            level = node.operation.level
            can_reach = self._params.bootstrap and level <= top
            return range(level, level + can_reach)
        if isinstance(node.operation, Bootstrap):
            top = top if node.operation.level is None else min(top, node.operation.level)
            return range(top, top + 1 if self._params.bootstrap else 0)
        depth = operations.depth(node.operation)
        if not is_latest:
            least = max(min(node.reserve, top) - depth, 0)
            return range(least, 1 if _is_watch(node) else top - depth + 1)
        available = [live[i] for i in node.inputs]
        if self._params.bootstrap:
            available = [top if level < max(depth, node.reserve) else level for level in available]
        return range(max(min(available) - depth, 0), min(available) - depth + 1)

    def _prune(self, reached: dict[_State, _Path]) -> dict[_State, _Path]:
        if len(reached) <= self._beam:
            return reached
        # A level in hand is worth its share of a bootstrap.
        sample = _refresh(max(self._graph.nodes, key=lambda node: node.slots), 0)
        credit = self._cost(sample, self._params.depth) / self._params.depth
        ranked = sorted(reached, key=lambda s: reached[s].cost - credit * sum(at for _, at in s))
        cheapest = sorted(reached, key=lambda state: reached[state].cost)
        half = self._beam // 2
        return {state: reached[state] for state in ranked[:half] + cheapest[:half]}

    def _cost(self, node: Node, level: int) -> float:
        if not node.inputs:
            return 0.0
        key = kind_of(node.operation), len(node.inputs), node.slots, level
        if key not in self._costs:
            recorder = Recorder(self._params)
            above = (
                0
                if isinstance(node.operation, Bootstrap)
                else level + operations.depth(node.operation)
            )
            x = Value(None, self._params.levels[above], node.slots)
            operations.run(recorder, node.operation, [x] * len(node.inputs), level)
            self._costs[key] = recorder.ledger.cost
        return self._costs[key]


def _is_watch(node: Node) -> bool:
    return isinstance(node.operation, Watch)


def kind_of(operation: Operation) -> Hashable:
    """Operations of one kind cost the same."""
    match operation:
        case Linear(matrix, fold, span):
            return matrix.offsets, matrix.period, matrix.rows, matrix.columns, fold, span
        case Correlate(skew, transposed, is_folded):
            return skew, transposed, is_folded
        case Polynomial(stages, times_input):
            return tuple(stage.tobytes() for stage in stages), times_input
        case Bootstrap():
            return Bootstrap, operation.is_complex
    return type(operation).__name__, operations.depth(operation)


def _refresh(node: Node, index: int) -> Node:
    return replace(node, operation=Bootstrap(node.bound, node.is_complex), inputs=(index,))


def _with_bootstraps(
    graph: Graph, refreshed: list[tuple[int, ...]]
) -> tuple[list[Node], tuple[tuple[int, ...], ...], tuple[tuple[int, ...], ...]]:
    nodes: list[Node] = []
    first: dict[int, int] = {}  # Where each of the graph's nodes is computed,
    latest: dict[int, int] = {}  # and where it was last refreshed.
    for index, (node, stale) in enumerate(zip(graph.nodes, refreshed, strict=True)):
        for i in stale:
            nodes.append(_refresh(graph.nodes[i], latest[i]))
            latest[i] = len(nodes) - 1
        nodes.append(replace(node, inputs=tuple(latest[i] for i in node.inputs)))
        first[index] = latest[index] = len(nodes) - 1
    inputs, outputs = (
        tuple(tuple(first[i] for i in port.nodes) for port in ports)
        for ports in (graph.inputs, graph.outputs)
    )
    return nodes, inputs, outputs


def _lowest_levels(
    nodes: list[Node], inputs: tuple[tuple[int, ...], ...], outputs: tuple[tuple[int, ...], ...]
) -> Placement:
    """Everything runs, and every bootstrap stops, as low as what follows allows."""
    levels = [0] * len(nodes)
    for index, node in reversed(list(enumerate(nodes))):
        if isinstance(node.operation, Keep | Recall):
            levels[index] = node.operation.level
        if not isinstance(node.operation, Bootstrap):
            for i in node.inputs:
                levels[i] = max(levels[i], levels[index] + operations.depth(node.operation))
    return Placement(
        tuple(itertools.starmap(Step, zip(nodes, levels, strict=True))), inputs, outputs
    )
