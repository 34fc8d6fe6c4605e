"""Runs a network in the clear."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from fheaccel.frontend import ir
from fheaccel.frontend.linear_map import is_uniform
from fheaccel.support.arrays import Array

# Is shown what a layer computes on its way, by name.
Note: TypeAlias = Callable[[str | int, Array], None]
# Gives a layer's result, from its index and its inputs.
Evaluate: TypeAlias = Callable[[int, list[Array]], Array]


def run(
    network: ir.Network,
    known: Sequence[Array],
    evaluate: Evaluate | None = None,
    keep_all: bool = False,
) -> Mapping[int, Array]:
    """The outputs' layers, from the first layers' batches: at least those of the inputs."""
    values = {index: np.asarray(x, network.dtype) for index, x in enumerate(known)}
    last_use = network.last_uses()
    for index, layer in enumerate(network.layers[len(known) :], len(known)):
        inputs = [values[source] for source in layer.inputs]
        with np.errstate(all="ignore"):
            values[index] = evaluate(index, inputs) if evaluate else result_of(layer, inputs)
        for source in set(layer.inputs):
            if last_use[source] == index and not keep_all:
                del values[source]
    return values


def result_of(layer: ir.Layer, inputs: Sequence[Array], note: Note = lambda *_: None) -> Array:
    x, samples = inputs[0], len(inputs[0])
    match layer.operation:
        case ir.Affine(maps, constant):
            total = (constant[:1] if is_uniform(constant) else constant).astype(x.dtype)
            for index, (linear, operand) in enumerate(zip(maps, inputs, strict=True)):
                note(index, term := linear.apply(operand))
                total = total + term
            return total
        case ir.Product():
            return np.asarray(x * inputs[1])
        case ir.Function(function):
            note("input", x)
            return function(x)
        case ir.Contract((count, _, _, depth), is_centred):
            left, right = (each.reshape(samples, count, -1, depth) for each in inputs[:2])
            right = right - right.mean(axis=2, keepdims=True) if is_centred else right
            return np.asarray(left @ right.swapaxes(2, 3)).reshape(samples, -1)
        case ir.Attend(_, mixes):
            left, row, cache, position = attended(layer.operation, inputs)
            if mixes:
                cache, row, position = cache.swapaxes(2, 3), position, row
            own = (left * row).sum(axis=3, keepdims=True) * position
            return np.asarray(left @ cache.swapaxes(2, 3) + own).reshape(samples, -1)
        case ir.Normalise(length, epsilon, is_centred):
            x = x.reshape(samples, -1, length)
            x = x - x.mean(axis=-1, keepdims=True) if is_centred else x
            note("variance", variance := np.square(x).mean(axis=-1, keepdims=True) + epsilon)
            return np.asarray(x / np.sqrt(variance)).reshape(samples, -1)
        case ir.Softmax(length, heads, visible):
            shape = -1, heads, layer.size // (heads * length), length
            note("scores", scores := x.reshape(shape))
            if (visible := inputs[1] != 0 if inputs[1:] else visible) is not None:
                scores = np.where(visible.reshape(shape), scores, -np.inf)
            note("visible scores", scores)
            weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
            weights[weights < 1e-20] = 0  # Denormal numbers are slow.
            return np.asarray(weights / weights.sum(axis=-1, keepdims=True)).reshape(samples, -1)
    raise AssertionError(f"{layer.name} cannot be evaluated")


def attended(operation: ir.Attend, inputs: Sequence[Array]) -> tuple[Array, Array, Array, Array]:
    """Its inputs, as a matrix or a row for each sample and head."""
    (left, row, cache, position), heads = inputs, operation.sizes[0]
    left, row = (x.reshape(len(x), heads, 1, -1) for x in (left, row))
    return left, row, cache.reshape(-1, *operation.sizes), position[:, None, None]
