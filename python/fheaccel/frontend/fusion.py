"""Merges neighbouring affine layers, since each one that remains costs a level."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import numpy as np

from fheaccel.frontend.ir import Affine, Contract, Layer, Network, Softmax
from fheaccel.frontend.linear_map import LinearMap, is_uniform

_PROBES = 48
_PROBED_ELEMENTS = 1 << 22
_TIE = 1.15  # Costs are estimates, and at equal cost merging saves a level.
_MOST_PARTS = 3  # Queries, keys and values.


def fuse(network: Network) -> Network:
    network = network.pruned()
    uses, readers = network.count_uses(), network.readers()
    shared = {i for i in uses if uses[i] > 1 and not _is_cut_up(network, i, readers[i], uses[i])}
    fused = replace(network, layers=[])
    for layer in network.layers:
        fused.add(_absorb_inputs(layer, fused.layers, shared))
    return _with_distinct_names(_with_centred_keys(fused.pruned()))


def _absorb_inputs(layer: Layer, earlier: list[Layer], shared: set[int]) -> Layer:
    if not isinstance(layer.operation, Affine):
        return layer
    inputs: list[int] = []
    maps: list[LinearMap] = []
    constant, shape, parts = layer.operation.constant, layer.shape, [layer]
    for index, after in zip(layer.inputs, layer.operation.maps, strict=True):
        before = earlier[index]
        if isinstance(inner := before.operation, Affine) and _merges(inner, after, index in shared):
            inputs += before.inputs
            maps += [_composed(linear, after) for linear in inner.maps]
            if not is_uniform(inner.constant) or inner.constant[0]:
                constant = constant + after.apply(np.array(inner.constant)[None])[0]
            parts.append(before)
            if after.is_elementwise and len(before.shape) > len(shape):
                shape = before.shape  # A flattened image is still best laid out as an image.
            if index in shared:
                shared.update(before.inputs)
        else:
            inputs.append(index)
            maps.append(after)
    name = max(parts, key=_prominence).name
    inputs, maps = _with_gathers_joined(inputs, maps)
    return Layer(Affine(tuple(maps), constant), tuple(inputs), shape, name)


def _with_gathers_joined(
    inputs: list[int], maps: list[LinearMap]
) -> tuple[list[int], list[LinearMap]]:
    """Pieces of one tensor that lie side by side, as in circular padding, are one gather."""
    terms: list[tuple[int, LinearMap]] = []
    for index, linear in zip(inputs, maps, strict=True):
        for place, (other, earlier) in enumerate(terms):
            if other == index and (joined := earlier.beside(linear)):
                terms[place] = index, joined
                break
        else:
            terms.append((index, linear))
    return [index for index, _ in terms], [linear for _, linear in terms]


def _composed(before: LinearMap, after: LinearMap) -> LinearMap:
    if after.is_elementwise:
        return before if after.only_gain == 1 else before.then(after)
    return before.then(after).trimmed()


def _is_cut_up(network: Network, index: int, readers: list[Layer], uses: int) -> bool:
    """Whether each of a few readers picks its own part of a layer that acts on many rows."""
    layer = network.layers[index]
    if not (isinstance(layer.operation, Affine) and len(readers) == uses <= _MOST_PARTS):
        return False
    mixers = [mixer for linear in layer.operation.maps for mixer in linear.mixers]
    picks = [
        linear
        for reader in dict.fromkeys(readers)
        if isinstance(reader.operation, Affine)
        for source, linear in zip(reader.inputs, reader.operation.maps, strict=True)
        if source == index and not linear.mixers
    ]
    are_parts = len(picks) == uses and sum((x.source >= 0).sum() for x in picks) <= layer.size
    return are_parts and len(mixers) == 1 and mixers[0].source.shape[2] > 1


def _merges(before: Affine, after: LinearMap, is_shared: bool) -> bool:
    if len(before.maps) == 1 and not before.maps[0].mixers:
        return True
    if is_shared:
        return False
    if not after.mixers:
        return True
    merged = sum(_cost(linear.then(after)) for linear in before.maps)
    return merged <= _TIE * sum(_cost(linear) for linear in (*before.maps, after))


def _cost(linear: LinearMap) -> float:
    """About how many diagonals the entries fill in a good layout, from a sample of columns."""
    positive, size = linear.magnitudes(), max(linear.rows, linear.columns)
    probes = min(_PROBES, max(_PROBED_ELEMENTS // size, 8))
    columns = np.random.default_rng(0).permutation(linear.columns)[:probes]
    heights = [np.count_nonzero(positive.apply(np.eye(1, linear.columns, k))) for k in columns]
    return float(np.mean(heights)) * linear.columns / size


def _prominence(layer: Layer) -> int:
    """Merged layers are named after a layer with weights, or failing that a pooling layer."""
    assert isinstance(layer.operation, Affine)
    samples = (each.weight.flat[:4096] for linear in layer.operation.maps for each in linear.mixers)
    return max((1 if np.ptp(weights) == 0 else 2 for weights in samples), default=0)


def _with_centred_keys(network: Network) -> Network:
    """Centred keys leave no row's largest score negative, which narrows a softmax's range.
    A decoder's rows do not see all the keys, and it would only widen theirs."""
    uses, layers = network.count_uses(), network.layers
    for layer in layers:
        if isinstance(softmax := layer.operation, Softmax):
            index = layer.inputs[0]
            if isinstance(affine := layers[index].operation, Affine) and uses[index] == 1:
                terms = zip(layers[index].inputs, affine.maps, strict=True)
                scaled = (i for i, x in terms if x.is_elementwise and x.only_gain is not None)
                index = next(scaled, index)
            scores = layers[index].operation
            is_own = uses[index] == 1
            if not isinstance(scores, Contract) or scores.cache is not None:
                continue
            if is_own and scores.sizes[2] == softmax.length:
                layers[index] = replace(layers[index], operation=replace(scores, is_centred=True))
    return network


def _with_distinct_names(network: Network) -> Network:
    """A block that calls relu twice gets `block.relu` and `block.relu#2`."""
    seen: Counter[tuple[str, type]] = Counter()
    renamed = replace(network, layers=[])
    for layer in network.layers:
        seen[use := (layer.name, type(layer.operation))] += 1
        count = seen[use]
        renamed.add(layer if count == 1 else replace(layer, name=f"{layer.name}#{count}"))
    return renamed
