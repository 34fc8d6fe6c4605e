"""Finds an RMSNorm that a model spells out, whose ranges a Normalise holds with more care."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fheaccel.frontend import evaluation, ir
from fheaccel.support.arrays import Array


def with_rms_norms(network: ir.Network) -> ir.Network:
    layers = list(network.layers)
    for index, layer in enumerate(network.layers):
        orders = (layer.inputs, layer.inputs[::-1]) * isinstance(layer.operation, ir.Product)
        for x, factor in orders:
            if norm := _as_norm(network, x, factor):
                layers[index] = replace(layer, operation=norm, inputs=(x,))
    return replace(network, layers=layers).pruned()


def _as_norm(network: ir.Network, x: int, factor: int) -> ir.Normalise | None:
    """It is held to the chain from x to the factor, on values of many sizes."""
    chain = [network.layers[factor]]
    while len(chain[0].inputs) == 1 and isinstance(chain[0].operation, ir.Affine | ir.Function):
        chain.insert(0, network.layers[chain[0].inputs[0]])
    functions = [i for i, each in enumerate(chain) if isinstance(each.operation, ir.Function)]
    if chain[0].inputs != (x, x) or not isinstance(chain[0].operation, ir.Product) or not functions:
        return None
    size, runs = chain[0].size, chain[functions[0]].size
    if size % runs or size == runs:
        return None

    def factor_for(values: Array) -> Array:
        for layer in chain:
            values = evaluation.result_of(layer, [values] * len(layer.inputs))
        return values

    probes = np.random.default_rng(0).normal(size=(3, size)) * np.array([[1e-3], [1], [1e3]])
    with np.errstate(all="ignore"):
        norm = ir.Normalise(size // runs, float(factor_for(0 * probes[:1])[0, 0] ** -2.0), False)
        expected = evaluation.result_of(replace(chain[0], operation=norm), [probes])
        return norm if np.allclose(probes * factor_for(probes), expected, 1e-6, 1e-9) else None
