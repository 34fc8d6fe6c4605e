"""One token's part of a decoder's network, with caches in place of the other tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fheaccel.frontend import ir
from fheaccel.frontend.client_steps import ClientSteps
from fheaccel.frontend.decoding.positions import NotADecoder, by_position, positions_of
from fheaccel.frontend.linear_map import LinearMap, is_uniform, uniform
from fheaccel.graph import preparation as steps
from fheaccel.support.arrays import Array

_TOKEN, _POSITION = range(2)


def sliced(network: ir.Network, client: ClientSteps, tokens: int) -> tuple[ir.Network, ClientSteps]:
    """From a network that is not yet fused, and whose client has only the ids for an argument.
    The caches are numbered as its Contracts are."""
    step = _Slicer(network, client, tokens)
    for index, layer in enumerate(network.layers):
        step.moved.append(step.layer(index, layer))
    (output,) = network.outputs
    step.network.outputs = [replace(output, layer=step.moved[output.layer], shape=output.shape[1:])]
    return step.network, step.client


class _Slicer:
    def __init__(self, whole: ir.Network, client: ClientSteps, tokens: int) -> None:
        self.network, self.moved = ir.Network(dtype=whole.dtype), list[int]()
        self._tokens, self._positions, self._caches = tokens, positions_of(whole, tokens), 0
        self._inputs: dict[int, int] = {}
        self.client = ClientSteps(
            [steps.Argument(x, (1,), steps.WHOLE) for x in ("id", "position")]
        )
        counting = self.client.add(steps.Constant(np.arange(tokens, dtype=np.float64)))
        self._here = self.client.add(steps.Elementwise((counting, _POSITION), "equal"))
        # The client prepares a text of nothing but this token, and takes one position of that.
        self._prepared = self.client.extend(
            client, [self.client.gathered(_TOKEN, np.zeros(tokens))]
        )

    def layer(self, index: int, layer: ir.Layer) -> int:
        elements, inputs = self._elements(index), [self.moved[i] for i in layer.inputs]
        size, operation = elements.shape[1], layer.operation
        match operation:
            case ir.Input(step):
                return self._picked(self._prepared[step], elements)
            case ir.Affine():
                return self._affine(layer, operation, elements)
            case ir.Contract():
                return self._attend(layer, operation, inputs)
            case ir.Softmax(length, heads, visible):
                if visible is None or size != heads * length:
                    raise NotADecoder(f"{layer.name} is no causal attention")
                inputs.append(self._looked_up(visible[elements], ""))
                operation = ir.Softmax(length, heads)
        return self._add(operation, inputs, size, layer.name)

    def _elements(self, index: int) -> Array:
        return by_position(self._positions[index], self._tokens)

    def _add(self, operation: ir.Operation, inputs: Sequence[int], size: int, name: str) -> int:
        return self.network.add(ir.Layer(operation, tuple(inputs), (size,), name))

    def _input(self, step: int) -> int:
        if step not in self._inputs:
            size = self.client.facts[step].size
            self._inputs[step] = self._add(ir.Input(step, False), (), size, "input")
        return self._inputs[step]

    def _picked(self, step: int, elements: Array) -> int:
        client = self.client
        chosen = steps.Elementwise((client.gathered(step, elements.T), self._here), "multiply")
        total = client.add(steps.Reduce((client.add(chosen),), "sum", self._tokens))
        client.facts[total] = replace(client.facts[total], bound=client.facts[step].bound)
        return self._input(total)

    def _looked_up(self, table: Array, name: str) -> int:
        """What depends on the position, such as a rotary embedding. The spec lists the name."""
        lookup = steps.Lookup((_POSITION,), table.astype(self.network.dtype), "the context")
        return self._input(self.client.add(lookup, frozenset([name] if name else [])))

    def _affine(self, layer: ir.Layer, affine: ir.Affine, elements: Array) -> int:
        size, inputs, maps = elements.shape[1], [], []
        identity, zero = LinearMap.identity(size), uniform(0.0, size)
        for index, linear in zip(layer.inputs, affine.maps, strict=True):
            gains = None if is_uniform(linear.gain) else linear.gain[elements]
            varies = gains is not None and (gains != gains[0]).any()
            plain = replace(linear, gain=uniform(1.0, linear.rows)) if varies else linear
            source, own = self.moved[index], self._of_one_token(plain, index, elements[-1])
            if gains is not None and varies:
                factors = [self._add(ir.Affine((own,), zero), [source], size, layer.name)]
                factors.append(self._looked_up(gains, "positions' factors"))
                source, own = self._add(ir.Product(), factors, size, layer.name), identity
            inputs.append(source)
            maps.append(own)
        constants = affine.constant[elements]
        if varies := (constants != constants[0]).any():
            inputs.append(self._looked_up(constants, "positions' biases"))
            maps.append(identity)
        operation = ir.Affine(tuple(maps), zero if varies else constants[0])
        return self._add(operation, inputs, size, layer.name)

    def _of_one_token(self, linear: LinearMap, source: int, rows: Array) -> LinearMap:
        columns, places = self._elements(source)[-1], np.full(linear.columns, -1)
        places[columns] = np.arange(len(columns))
        own = linear.then(LinearMap.gather(rows, linear.rows)).trimmed()
        return LinearMap.gather(places, len(columns)).then(own)

    def _attend(self, layer: ir.Layer, contract: ir.Contract, inputs: list[int]) -> int:
        heads, queries, n, k = contract.sizes
        tokens, mixes = self._tokens, _has_tokens_last(self._positions[layer.inputs[1]], contract)
        features = n if mixes else k
        if queries != tokens or n * k != tokens * features:
            raise NotADecoder(f"{layer.name} is not one of attention's two products")
        state = self._add(ir.State(self._caches, False), (), heads * tokens * features, "cache")
        self._caches += 1
        operation = ir.Attend((heads, tokens, features), mixes)
        return self._add(
            operation, [*inputs, state, self._input(self._here)], heads * n, layer.name
        )


def _has_tokens_last(positions: Array, contract: ir.Contract) -> bool:
    """Of its right factor: values have, and keys have not."""
    return bool(np.ptp(positions[: contract.sizes[3]]))
