"""How much the outputs feel each layer: a network's derivatives, by one backward pass."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fheaccel.frontend import evaluation, ir
from fheaccel.support.arrays import Array

_STEP = 1e-4  # Of a function's inputs' size, for its slope.


def slopes(
    network: ir.Network, values: Mapping[int, Array], weights: Sequence[float]
) -> Iterator[tuple[int, Array]]:
    """By each layer's elements, last layer first: of a sum of the outputs with random signs.

    The square of a slope is then, on average, the sum of its squares for all the outputs.
    """
    random, found = np.random.default_rng(0), dict[int, Array]()
    for output, weight in zip(network.outputs, weights, strict=True):
        signs = random.choice([-weight, weight], values[output.layer].shape)
        found[output.layer] = found.get(output.layer, 0) + signs.astype(network.dtype)
    for index, layer in reversed(list(enumerate(network.layers))):
        if index in found:
            yield index, (slope := found.pop(index))
            inputs = [values[source] for source in layer.inputs]
            with np.errstate(all="ignore"):
                parts = _passed_back(layer, inputs, values[index], slope) if inputs else []
            for source, part in zip(layer.inputs, parts, strict=False):
                found[source] = found.get(source, 0) + np.nan_to_num(part.reshape(len(slope), -1))


def _passed_back(layer: ir.Layer, inputs: Sequence[Array], y: Array, slope: Array) -> list[Array]:
    x, samples = inputs[0], len(slope)
    match layer.operation:
        case ir.Affine(maps):
            return [linear.transposed(slope) for linear in maps]
        case ir.Product():
            return [slope * inputs[1], slope * x]
        case ir.Function():
            step = _STEP * (np.abs(x).max() or 1)
            return [slope * (evaluation.result_of(layer, [x + step]) - y) / step]
        case ir.Contract((count, m, n, k), is_centred):
            left, right = (each.reshape(samples, count, -1, k) for each in inputs[:2])
            slope = slope.reshape(samples, count, m, n)
            slope = slope - slope.mean(axis=3, keepdims=True) if is_centred else slope
            return [slope @ right, slope.swapaxes(2, 3) @ left]
        case ir.Attend((heads, _, _), mixes):
            left, row, cache, position = evaluation.attended(layer.operation, inputs)
            cache, slope = (
                cache + position.swapaxes(2, 3) * row,
                slope.reshape(samples, heads, 1, -1),
            )
            own, other = (left, slope) if mixes else (slope, left)
            by_left = slope @ (cache.swapaxes(2, 3) if mixes else cache)
            return [by_left, (own * position).sum(axis=3, keepdims=True) * other]
        case ir.Normalise(length, epsilon, is_centred):
            x, y, slope = (each.reshape(samples, -1, length) for each in (x, y, slope))
            if is_centred:
                x, slope = (each - each.mean(axis=2, keepdims=True) for each in (x, slope))
            deviation = np.sqrt(np.square(x).mean(axis=2, keepdims=True) + epsilon)
            return [(slope - y * (slope * y).mean(axis=2, keepdims=True)) / deviation]
        case ir.Softmax(length):
            y, slope = (each.reshape(samples, -1, length) for each in (y, slope))
            return [y * (slope - (slope * y).sum(axis=2, keepdims=True))]
    raise AssertionError(f"{layer.name} has no derivative")
