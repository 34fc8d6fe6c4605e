"""Ranges of its own for the first token.

Decoders park a few huge values there, up to hundreds of times any other token's (Sun et al. 2024).
Those would set every range, and leave the other tokens little precision. So the first token's
values are divided by a power of two, wherever a linear layer can undo that or a norm ignores it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fheaccel.frontend import evaluation, ir
from fheaccel.frontend.decoding.positions import positions_of
from fheaccel.frontend.traced import Traced
from fheaccel.support.arrays import Array

_LEAST_FACTOR = 4
_TRIED_TEXTS, _USUAL_PERCENT = 16, 85
_LEAST_VARIANCE = 1e4  # Over a norm's epsilon, which is not divided with it.


def balanced(prompt: Traced, tokens: int) -> tuple[Traced, Array]:
    """And which texts it has left out: a few may have such values at a later token too, as after
    an end-of-text mark. Texts like those will raise, and the others keep their precision."""
    network, count = prompt.network, len(prompt.batches[0])
    is_first = [each == 0 for each in positions_of(network, tokens)]
    some = prompt.inputs(np.linspace(0, count - 1, _TRIED_TEXTS).astype(int))
    factors, is_stray = _factors(network, some, is_first), np.zeros(count, bool)
    if max(factors) > 1:
        loudest = int(np.argmax(factors))
        peaks = _peaks(prompt, loudest, ~is_first[loudest])
        is_stray = peaks > _LEAST_FACTOR * np.percentile(peaks, _USUAL_PERCENT)
    batches = [each[~is_stray] for each in prompt.batches]
    return replace(prompt, network=_divided(network, factors, is_first), batches=batches), is_stray


def _peaks(prompt: Traced, index: int, elements: Array) -> Array:
    """Of some of a layer's elements, in each text."""
    part = replace(prompt.network, layers=prompt.network.layers[: index + 1])
    part.outputs = [ir.Output(index, ())]
    chunks = (prompt.inputs(slice(i, i + 4)) for i in range(0, len(prompt.batches[0]), 4))
    return np.concatenate(
        [np.abs(evaluation.run(part, x)[index][:, elements]).max(1) for x in chunks]
    )


def _divided(
    network: ir.Network, factors: Sequence[float], is_first: Sequence[Array]
) -> ir.Network:
    layers = list(network.layers)
    for index, layer in enumerate(layers):
        ratios = [factors[i] / factors[index] for i in layer.inputs]
        if isinstance(affine := layer.operation, ir.Affine) and {*ratios, factors[index]} != {1}:
            gains = (np.where(is_first[index], ratio, 1) for ratio in ratios)
            maps = tuple(x.scaled(gain) for x, gain in zip(affine.maps, gains, strict=True))
            constant = affine.constant / np.where(is_first[index], factors[index], 1)
            layers[index] = replace(layer, operation=ir.Affine(maps, constant))
    return replace(network, layers=layers)


def _factors(
    network: ir.Network, inputs: Sequence[Array], is_first: Sequence[Array]
) -> list[float]:
    layers, readers, uses = network.layers, network.readers(), network.count_uses()
    factors = [1.0] * len(layers)

    def evaluate(index: int, operands: list[Array]) -> Array:
        layer = layers[index]
        result = evaluation.result_of(layer, operands)
        first, rest = result[:, is_first[index]], result[:, ~is_first[index]]
        if not (first.size and rest.any()) or uses[index] > len(readers[index]):
            return result
        usual = np.percentile(np.abs(rest).max(axis=1), _USUAL_PERCENT)
        ratio = float(np.abs(first).max(axis=1).min() / usual)
        if not _LEAST_FACTOR <= ratio < np.inf:
            return result
        factor = float(2 ** np.floor(np.log2(ratio)))
        variance = float(first.var(axis=1).min()) / factor**2
        if all(_is_blind(reader.operation, variance) for reader in readers[index]):
            free = [i for i in layer.inputs if uses[i] == 1 and _is_affine(layers[i])]
            if _is_affine(layer):
                factors[index] = factor
            elif isinstance(layer.operation, ir.Product) and free:
                factors[index] = factors[free[-1]] = factor
        return result

    evaluation.run(network, inputs, evaluate)
    return factors


def _is_blind(reader: ir.Operation, variance: float) -> bool:
    if isinstance(reader, ir.Normalise):
        return variance > _LEAST_VARIANCE * reader.epsilon
    return isinstance(reader, ir.Affine)


def _is_affine(layer: ir.Layer) -> bool:
    return isinstance(layer.operation, ir.Affine)
