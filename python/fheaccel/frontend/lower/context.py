"""What has been written so far, and how one layer gets another's result."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fheaccel.frontend import ir
from fheaccel.frontend.calibration import INPUT_MARGIN, MARGIN, TOKEN_MARGIN, Ranges, widening
from fheaccel.frontend.client_steps import ClientSteps
from fheaccel.frontend.ends import SCALED_BOUND
from fheaccel.frontend.linear_map import LinearMap
from fheaccel.frontend.lower import following
from fheaccel.frontend.lower.affine import Sum, Term
from fheaccel.frontend.lower.heads import Cache
from fheaccel.frontend.lower.layout import Layout, Packed
from fheaccel.frontend.lower.tokens import Tokens
from fheaccel.graph import ops
from fheaccel.graph.builder import GraphBuilder
from fheaccel.support.arrays import Array, rounded_up
from fheaccel.support.digest import digest

# A bound that holds for any input is taken, unless it is this many times what calibration saw.
_MOST_UNSEEN = 64
# A matrix that also moves its result in more ways than this is split in two, if it is not small.
_MOST_SHIFTS, _SMALL_ELEMENTS = 4, 1 << 11


class Context:
    """An affine layer with one reader is written only when that reads it. Any layout and unit are
    then free, since they become part of its weights."""

    def __init__(
        self,
        network: ir.Network,
        ranges: Sequence[Ranges],
        client: ClientSteps,
        max_slots: int,
        degrees: Mapping[int, tuple[int, ...]],
        looseness: float,
        rows: int | None,
    ) -> None:
        """`looseness` multiplies smooth polynomials' errors. With `rows`, the count of calibration
        samples, margins are wider where those give few values."""
        self.network, self.ranges, self.max_slots = network, ranges, max_slots
        self.degrees, self.looseness, self._rows = degrees, looseness, rows
        self.compares = False
        self.doubts: Mapping[int, float] = {}  # How far each comparison's input may err.
        self.tokens = Tokens(network, max_slots)
        self.readers, self.uses = network.readers(), network.count_uses()
        self.tensors: dict[int, Packed] = {}
        # The factors that a softmax has left to its reader, one for each group of heads.
        self.pending_scales: dict[int, list[int]] = {}
        self.caches: dict[int, Cache] = {}
        self.is_one_token = any(isinstance(x, ir.State) for x in network.inputs.values())
        self.port_steps: list[int] = []  # The client's step for each input port.
        self._root, self._client, self._shown = GraphBuilder(), client, _shown(network)
        self._layouts: dict[int, Layout] = {}
        self._sent: dict[str, int] = {}

    @property
    def graph(self) -> ops.Graph:
        return self._root.graph

    def builder(self, index: int) -> GraphBuilder:
        return self._root.named(self.network.layers[index].name)

    def only_reader(self, index: int) -> ir.Layer | None:
        return self.readers[index][0] if self.uses[index] == len(self.readers[index]) == 1 else None

    def is_deferred(self, index: int) -> bool:
        operation = self.network.layers[index].operation
        if isinstance(operation, ir.Input):
            return not operation.is_argument
        reader = self.only_reader(index)
        return isinstance(operation, ir.Affine) and bool(reader) and not _is_affine(reader)

    def margin(self, layout: Layout) -> float:
        usual = TOKEN_MARGIN if self.has_tokens(layout) else MARGIN
        return usual * self.widening(layout.positions.size)

    def has_tokens(self, layout: Layout) -> bool:
        return bool(layout.row) or self.is_one_token

    def widening(self, size: int) -> float:
        return widening(self._rows, size) if self._rows else 1.0

    def rounded(self, index: int, size: float) -> float:
        """If the spec shows it. An exact range would give one of the calibration's values away."""
        return math.copysign(rounded_up(abs(size)), size) if index in self._shown else size

    def layout_of(self, index: int) -> Layout:
        """That it has, or would take if its reader had no wish."""
        if index in self.tensors:
            return self.tensors[index].layout
        if index not in self._layouts:
            self._layouts[index] = self._chosen_layout(index)
        return self._layouts[index]

    def is_from_client(self, index: int) -> bool:
        """Whether the client can send it in any layout."""
        layer = self.network.layers[index]
        if isinstance(layer.operation, ir.Affine):
            terms = zip(layer.inputs, layer.operation.maps, strict=True)
            return all(not x.mixers and self._is_sent(i) for i, x in terms)
        return self._is_sent(index)

    def sum(self, index: int, layout: Layout | None = None) -> Sum:
        """The layer, ready to be written or read in that layout."""
        layer, seen = self.network.layers[index], self.ranges[index]
        layout, build = layout or self.layout_of(index), self.builder(index)
        peak, margin, constant = seen.peak(), self.margin(layout), np.zeros(())
        if isinstance(layer.operation, ir.Affine) and index not in self.tensors:
            maps, constant = layer.operation.maps, layer.operation.constant
            parts = zip(layer.inputs, maps, map(seen.peak, range(len(maps))), strict=True)
            terms = [self._term(*part, layout, build, layer.shape) for part in parts]
        else:
            terms = [self._term(index, LinearMap.identity(layer.size), peak, layout, build, ())]
            if isinstance(layer.operation, ir.Affine | ir.Product):  # Its range has its errors too.
                peak = terms[0].x.bound * float(terms[0].x.unit) / margin / (1 + 1e-12)
        room = self.max_slots * self.is_one_token
        return Sum(build, layout, terms, constant, peak, margin, index in self._shown, room)

    def send(self, index: int) -> Packed:
        """One of the model's arguments, as the program's next port."""
        layer, layout = self.network.layers[index], self.layout_of(index)
        assert isinstance(layer.operation, ir.Input)
        unit = (
            rounded_up(
                INPUT_MARGIN * self.widening(layout.positions.size) * self.ranges[index].peak()
            )
            or 1.0
        )
        unit = SCALED_BOUND if layer.operation.scaling else unit
        nodes = tuple(
            self.builder(index).input(layout.slots, 1.0) for _ in range(layout.ciphertexts)
        )
        x = Packed(nodes, layout, unit, 1.0, is_certain=True)
        self.graph.inputs.append(replace(port(x, layer.shape), scaling=layer.operation.scaling))
        self.port_steps.append(layer.operation.step)
        return x

    def _is_sent(self, index: int) -> bool:
        operation = self.network.layers[index].operation
        return isinstance(operation, ir.Input) and not operation.is_argument

    def _chosen_layout(self, index: int) -> Layout:
        layer, wish = self.network.layers[index], self.tokens.wishes.get(index)
        if isinstance(layer.operation, ir.Affine):
            terms = list(zip(layer.operation.maps, layer.inputs, strict=True))
            leaders = [(x, i) for x, i in terms if x.mixers or not self._is_sent(i)] or terms
            laid = [(linear, self.layout_of(i)) for linear, i in leaders]
            own = following.after(laid, layer.shape, self.max_slots)
            if not (wish and wish.is_firm) or own.width:
                return own
            if own.row and own.slots == own.row * wish.rows and (own.tokens == wish.tokens).all():
                return own
        else:
            own = Layout.compact(layer.shape, self.max_slots)
        wanted = self.tokens.layout(wish) if wish else own
        return own if following.is_wasteful(wanted, layer.shape, self.max_slots) else wanted

    def _term(
        self,
        index: int,
        linear: LinearMap,
        peak: float,
        layout: Layout,
        build: GraphBuilder,
        shape: ir.Shape,
    ) -> Term:
        if self._is_sent(index) and not linear.mixers:
            gains = LinearMap.identity(linear.rows).scaled(linear.gain)
            return Term(gains, self.send_prepared(index, linear.source, layout), peak)
        if self._is_sent(index):
            everything = np.arange(linear.columns)
            x = self.send_prepared(index, everything, self.layout_of(index))
        else:
            x = self.tensors[index]
        if isinstance(x.unit, np.ndarray):
            largest = float(x.unit.max())
            linear = LinearMap.identity(linear.columns).scaled(x.unit / largest).then(linear)
            x = replace(x, unit=largest)
        term = Term(linear, x, peak)
        if linear.mixers and linear.rows > _SMALL_ELEMENTS and not self.is_one_token:
            own = following.following(linear, x.layout, shape, self.max_slots)
            if (
                own
                and not following.is_wasteful(own, shape, self.max_slots)
                and _is_far(linear, own, layout)
            ):
                near = Sum(build, own, [term], 0.0, peak, self.margin(own), False).read()
                return Term(LinearMap.identity(linear.rows), near, peak)
        return term

    def send_prepared(self, index: int, source: Array, layout: Layout) -> Packed:
        """The client gathers each ciphertext's slots. Those that would be equal are sent once."""
        operation = self.network.layers[index].operation
        assert isinstance(operation, ir.Input)
        peak, unit = self.ranges[index].peak(), self._client.facts[operation.step].bound
        if not 0 < unit <= max(_MOST_UNSEEN * peak, 1):
            unit = rounded_up(INPUT_MARGIN * self.widening(layout.positions.size) * peak) or 1.0
        nodes = (self._send_slots(operation.step, x, unit) for x in _elements(layout, source))
        return Packed(tuple(nodes), layout, unit, 1.0, is_certain=True)

    def _send_slots(self, step: int, elements: Array, unit: float) -> int:
        if (name := digest([step, elements])) not in self._sent:
            self._sent[name] = node = self._root.input(len(elements), 1.0)
            used = np.flatnonzero(elements >= 0) if elements.max() >= 0 else np.zeros(1, int)
            layout = Layout(used.astype(np.int32), len(elements), 1)
            self.graph.inputs.append(port(Packed((node,), layout, unit, 1.0), used.shape))
            self.port_steps.append(self._client.gathered(step, elements[used]))
        return self._sent[name]


def port(x: Packed, shape: ir.Shape, batch_axis: int = 0) -> ops.Port:
    unit, layout = float(x.unit), x.layout
    sizes = layout.slots, layout.positions, unit, abs(unit) * x.bound
    return ops.Port(shape, x.nodes, *sizes, batch_axis=batch_axis)


def _elements(layout: Layout, source: Array) -> Iterator[Array]:
    padded = np.append(source, -1)
    return (padded[layout.elements(each)] for each in range(layout.ciphertexts))


def _is_affine(layer: ir.Layer | None) -> bool:
    return layer is not None and isinstance(layer.operation, ir.Affine)


def _is_far(linear: LinearMap, own: Layout, wanted: Layout) -> bool:
    """Whether one channel's positions would move by many different distances."""
    positions = linear.mixers[-1].source.shape[2]
    channel = linear.source // positions == linear.source[0] // positions
    shifts = (wanted.places[channel] - own.places[channel]) % min(own.slots, wanted.slots)
    return len(np.unique(shifts)) > _MOST_SHIFTS


def _shown(network: ir.Network) -> set[int]:
    """The layers whose ranges make up an output's unit."""
    shown = {output.layer for output in network.outputs}
    for index, layer in reversed(list(enumerate(network.layers))):
        has_own_unit = isinstance(layer.operation, ir.Softmax | ir.Normalise) or any(
            linear.mixers for linear in getattr(layer.operation, "maps", ())
        )
        if index in shown and not has_own_unit:
            shown.update(layer.inputs)
    return shown
