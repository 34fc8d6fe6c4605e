"""Finds the tensors that should have a row of slots for each token, and which token is whose.

Products of encrypted matrices need such rows, and dense layers are cheapest on them. The need is
passed back through the network, so that a tensor takes rows where that is free: at the client, or
as some linear layer's result.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from fheaccel.frontend import ir
from fheaccel.frontend.linear_map import LinearMap
from fheaccel.frontend.lower.layout import Layout
from fheaccel.graph.matrix import Factor
from fheaccel.support.arrays import Array, next_power_of_two
from fheaccel.support.errors import CompileError


@dataclass(frozen=True, eq=False)
class Wish:
    tokens: Array  # Of each element.
    rows: int
    is_firm: bool  # If not, only the client need heed it.


class Tokens:
    def __init__(self, network: ir.Network, max_slots: int) -> None:
        self._max_slots, self._widest = max_slots, 1
        self.wishes: dict[int, Wish] = {}
        self.pairs = _pairs(network)
        for index in reversed(range(len(network.layers))):
            self._pass_back(network.layers[index], self.wishes.get(index))

    def row(self, rows: int) -> int:
        """Its length. Tensors with as many rows all have the same, and so need no moving."""
        return min(next_power_of_two(self._widest), self._max_slots // rows)

    def layout(self, wish: Wish) -> Layout:
        return Layout.by_rows(wish.tokens, wish.rows, self.row(wish.rows))

    def rows_of(self, layer: ir.Layer) -> int:
        """For a Contract."""
        assert isinstance(layer.operation, ir.Contract)
        _, m, n, k = layer.operation.sizes
        tokens = max(m, k if layer.inputs[0] in self.pairs else n)
        if tokens > self._max_slots:
            raise CompileError(
                f"{layer.name} multiplies matrices of {tokens:,} rows, and a ciphertext has "
                f"{self._max_slots:,} slots; use fewer tokens"
            )
        return next_power_of_two(tokens)

    def _pass_back(self, layer: ir.Layer, wish: Wish | None) -> None:
        match layer.operation:
            case ir.Contract((count, m, n, k)):
                rows, (left, right) = self.rows_of(layer), layer.inputs[:2]
                mixes = left in self.pairs
                self._widest = max(self._widest, count * next_power_of_two(n if mixes else k))
                tokens = np.indices((count, n, k), np.int32)[2 if mixes else 1].ravel()
                self._want(right, Wish(tokens, rows, True))
                if not mixes:
                    self._want(
                        left, Wish(np.indices((count, m, k), np.int32)[1].ravel(), rows, True)
                    )
            case ir.Affine(maps):
                for index, linear in zip(layer.inputs, maps, strict=True):
                    if len(linear.mixers) == 1 and _is_dense(mixer := linear.mixers[0]):
                        self._widest = max(self._widest, *mixer.weight.shape[1:])
                    if before := _before(linear, wish or self._for_dense(linear)):
                        self._want(index, before)
            case _ if wish:
                for index in layer.inputs:
                    self._want(index, wish)

    def _for_dense(self, linear: LinearMap) -> Wish | None:
        if len(linear.mixers) != 1 or not _is_dense(mixer := linear.mixers[0]):
            return None
        rows = next_power_of_two(count := mixer.source.shape[2])
        return Wish(linear.source % count, rows, False) if rows < self._max_slots else None

    def _want(self, index: int, wish: Wish) -> None:
        """The earliest reader has its way."""
        if wish.is_firm or not self.wishes.get(index, wish).is_firm:
            self.wishes[index] = wish


def _pairs(network: ir.Network) -> set[int]:
    """The layers that hold a number for each pair of tokens, which lie by diagonals."""
    found: set[int] = set()
    for index, layer in enumerate(network.layers):
        if isinstance(layer.operation, ir.Contract):
            is_pairs = layer.inputs[0] not in found
        else:
            maps = getattr(layer.operation, "maps", ())
            is_pairs = all(not each.mixers for each in maps) and any(
                i in found and network.layers[i].size == layer.size for i in layer.inputs
            )
        found.update([index] * is_pairs)
    return found


def _is_dense(mixer: Factor) -> bool:
    """Whether it is one matrix on many runs of neighbouring elements."""
    groups, taps, positions = mixer.source.shape
    is_alone = groups == 1 and positions > 1 and taps * positions <= mixer.columns and taps > 1
    return is_alone and bool((np.diff(mixer.source[0, :, 0]) == 1).all())


def _before(linear: LinearMap, wish: Wish | None) -> Wish | None:
    """What puts each column in the row of what it goes into, if each goes into one."""
    if wish is None or linear.is_elementwise:
        return wish
    tokens = _scattered(
        linear.source, wish.tokens, linear.mixers[-1].rows if linear.mixers else linear.columns
    )
    for mixer in reversed(linear.mixers):
        if (mixer.source >= 0).sum() > mixer.columns:
            return None
        groups, _, positions = mixer.source.shape
        by_position = tokens.reshape(groups, -1, positions).max(axis=1, keepdims=True)
        tokens = _scattered(mixer.source, by_position, mixer.columns)
    return replace(wish, tokens=tokens) if tokens.min() >= 0 else None


def _scattered(places: Array, values: Array, size: int) -> Array:
    result = np.full(size + 1, -1, np.int32)
    result[places] = values
    return result[:-1]
