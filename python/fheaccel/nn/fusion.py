"""Merges neighbouring affine layers, since each one that remains costs a level."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import numpy as np

from fheaccel.nn.linear_map import LinearMap
from fheaccel.nn.network import Affine, Layer, Network, Source, Value

_PROBES = 48
_TIE = 1.15  # Costs are estimates, and at equal cost merging saves a level.


def fuse(network: Network) -> Network:
    network = _without_unused_layers(network)
    uses = network.count_uses()
    fused = Network(outputs=network.outputs)
    for layer in network.layers:
        fused.add(_absorb_inputs(layer, fused.layers, uses))
    return _with_distinct_names(_without_unused_layers(fused))


def _absorb_inputs(layer: Layer, earlier: list[Layer], uses: Counter[int]) -> Layer:
    if not isinstance(layer.operation, Affine):
        return layer
    inputs: list[int] = []
    maps: list[LinearMap] = []
    constant, shape, parts = layer.operation.constant, layer.shape, [layer]
    for index, after in zip(layer.inputs, layer.operation.maps, strict=True):
        before = earlier[index]
        if isinstance(before.operation, Affine) and _merges(before.operation, after, uses[index]):
            inputs += before.inputs
            maps += [linear.then(after) for linear in before.operation.maps]
            constant = constant + after.apply(before.operation.constant[None])[0]
            parts.append(before)
            if after.is_elementwise and len(before.shape) > len(shape):
                shape = before.shape  # A flattened image is still best laid out as an image.
            if uses[index] > 1:
                uses.update(before.inputs)
        else:
            inputs.append(index)
            maps.append(after)
    name = max(parts, key=_prominence).name
    return Layer(Affine(tuple(maps), constant), tuple(inputs), shape, name)


def _merges(before: Affine, after: LinearMap, uses: int) -> bool:
    if len(before.maps) == 1 and not before.maps[0].mixers:
        return True
    if uses > 1:
        return False
    if not after.mixers:
        return True
    merged = sum(_cost(linear.then(after)) for linear in before.maps)
    return merged <= _TIE * sum(_cost(linear) for linear in (*before.maps, after))


def _cost(linear: LinearMap) -> float:
    """About how many diagonals the entries fill in a good layout, from a sample of columns."""
    positive = linear.magnitudes()
    columns = np.random.default_rng(0).permutation(linear.columns)[:_PROBES]
    heights = [np.count_nonzero(positive.apply(np.eye(1, linear.columns, k))) for k in columns]
    return float(np.mean(heights)) * linear.columns / max(linear.rows, linear.columns)


def _prominence(layer: Layer) -> int:
    """Merged layers are named after a layer with weights, or failing that a pooling layer."""
    assert isinstance(layer.operation, Affine)
    mixers = [mixer for linear in layer.operation.maps for mixer in linear.mixers]
    return max((1 if np.ptp(mixer.weight) == 0 else 2 for mixer in mixers), default=0)


def _without_unused_layers(network: Network) -> Network:
    used = {output.layer for output in network.outputs}
    for index, layer in reversed(list(enumerate(network.layers))):
        if index in used or isinstance(layer.operation, Source):
            used.update((index, *layer.inputs))
    moved = {old: new for new, old in enumerate(sorted(used))}
    kept = (network.layers[index] for index in moved)
    return Network(
        [replace(layer, inputs=tuple(moved[index] for index in layer.inputs)) for layer in kept],
        [Value(moved[output.layer], output.shape) for output in network.outputs],
    )


def _with_distinct_names(network: Network) -> Network:
    """A block that calls relu twice gets `block.relu` and `block.relu#2`."""
    seen: Counter[str] = Counter()
    renamed = Network(outputs=network.outputs)
    for layer in network.layers:
        seen[layer.name] += 1
        count = seen[layer.name]
        renamed.add(layer if count == 1 else replace(layer, name=f"{layer.name}#{count}"))
    return renamed
