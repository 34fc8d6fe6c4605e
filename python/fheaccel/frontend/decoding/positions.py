"""Which token each element of each layer belongs to."""

from __future__ import annotations

import numpy as np

from fheaccel.frontend import ir
from fheaccel.frontend.lower.following import anchors_of
from fheaccel.support.arrays import Array


class NotADecoder(Exception):
    """The model still compiles, but only to score a text."""


def positions_of(network: ir.Network, tokens: int) -> list[Array]:
    """A score belongs to its query. These are guesses, which a run in the clear must confirm."""
    found: list[Array] = []
    for layer in network.layers:
        match layer.operation:
            case ir.Input():
                own = np.arange(layer.size) * tokens // layer.size
            case ir.Affine(maps):
                pairs = zip(layer.inputs, maps, strict=True)
                own = np.max([np.append(found[i], -1)[anchors_of(x)] for i, x in pairs], axis=0)
            case ir.Contract((count, m, n, _)):
                own = np.indices((count, m, n))[1].ravel()
            case _:
                own = found[layer.inputs[0]]
        found.append(own.astype(np.int16))
    return found


def by_position(positions: Array, tokens: int) -> Array:
    """A row of elements for each token."""
    if positions.min() < 0 or np.ptp(np.bincount(positions, minlength=tokens)):
        raise NotADecoder("a layer has elements that belong to no one token")
    return np.argsort(positions, kind="stable").reshape(tokens, -1).astype(np.int32)
