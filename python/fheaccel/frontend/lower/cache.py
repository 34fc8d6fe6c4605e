"""Attention for one token, on keys and values that the server keeps.

A cache has a row of slots for each position, with the heads side by side in it. A token's vector
has only one row's slots, and so repeats beside every position for free. The client encrypts which
row is the token's, so one graph serves all positions, and the server is not told which it is.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from fheaccel.frontend import ir
from fheaccel.frontend.linear_map import LinearMap
from fheaccel.frontend.lower.affine import Sum, Term
from fheaccel.frontend.lower.context import Context
from fheaccel.frontend.lower.heads import Cache, Heads
from fheaccel.frontend.lower.layout import Layout, Packed
from fheaccel.graph import ops
from fheaccel.graph.builder import shortest
from fheaccel.support.arrays import Plain

# For a product, and a mask or a sum. A row is added without taking any, so a cache never wears out.
LEVEL = 2


def begin(context: Context, index: int, heads: Heads, nodes: Sequence[int], unit: float) -> None:
    """If that Contract's right factor begins a cache."""
    layer = context.network.layers[index]
    assert isinstance(layer.operation, ir.Contract)
    if layer.operation.cache is None:
        return
    first = sum(len(each.kept) for each in context.caches.values())
    kept = tuple(ops.Keep(first + i, LEVEL) for i in range(len(nodes)))
    context.caches[layer.operation.cache] = Cache(heads, unit, kept)
    real = _in_rows(context, layer.inputs[2], heads)
    for build, (node, keep) in context.builder(index).each(zip(nodes, kept, strict=True)):
        build.node(keep, [build.multiply(node, real, 1.0)], 1.0)


def attend(context: Context, index: int, unit: float) -> Packed:
    """`unit` is for scores, unless it is 0."""
    layer = context.network.layers[index]
    state = context.network.layers[layer.inputs[2]].operation
    assert isinstance(layer.operation, ir.Attend) and isinstance(state, ir.State)
    cache, (_, _, features) = context.caches[state.step], layer.operation.sizes
    heads, nodes = cache.heads, []
    position = _in_rows(context, layer.inputs[3], heads)
    row = context.sum(layer.inputs[1], _one_row(heads, features))
    parts = zip(row.write(cache.unit, reserve=LEVEL + 1).nodes, cache.kept, strict=True)
    for build, (node, keep) in context.builder(index).each(parts):
        old = build.recall(keep, heads.skew.rows, 1.0)
        nodes.append(build.add([old, build.multiply(node, position, 1.0)], 1.0))
        build.node(keep, nodes[-1:], 1.0)
    if layer.operation.mixes:
        return _mixed(context, index, cache, nodes)
    return _scores(context, index, cache, nodes, unit)


def _scores(context: Context, index: int, cache: Cache, keys: list[int], unit: float) -> Packed:
    layer, heads = context.network.layers[index], cache.heads
    assert isinstance(layer.operation, ir.Attend)
    _, tokens, features = layer.operation.sizes
    layout, parts = _of_scores(heads, tokens), heads.parts(features)
    query = context.sum(layer.inputs[0], _one_row(heads, features))
    unit = unit or context.margin(layout) * context.ranges[index].peak() or 1.0
    xs = query.write(unit / cache.unit, reserve=LEVEL)
    bound, sums = max(xs.bound * math.sqrt(heads.width), 2.0), []
    for build, group in context.builder(index).each(heads.groups):
        own = range(group * parts, (group + 1) * parts)
        total = build.add([build.multiply(keys[i], xs.nodes[i], xs.bound) for i in own], bound)
        total = build.fold(total, _across(heads), bound)
        masked = build.scale(total, _firsts(heads, tokens, group), 2.0)
        sums.append(build.rotate(masked, -(group % heads.width)))
    together = (sums[first : first + heads.width] for first in heads.groups[:: heads.width])
    return Packed(tuple(context.builder(index).add(x, 2.0) for x in together), layout, unit, 1.0)


def _mixed(context: Context, index: int, cache: Cache, values: list[int]) -> Packed:
    layer, heads, root = context.network.layers[index], cache.heads, context.builder(index)
    assert isinstance(layer.operation, ir.Attend)
    count, tokens, features = layer.operation.sizes
    weights = context.sum(layer.inputs[0], _of_scores(heads, tokens)).read()
    parts, products = heads.parts(features), []
    for build, group in root.each(heads.groups):
        ciphertext, place = divmod(group, heads.width)
        own = build.rotate(weights.nodes[ciphertext], place)
        if heads.groups[1:]:
            own = build.scale(own, _firsts(heads, tokens, group), reserve=LEVEL + 1)
        own = build.fold(own, [-step for step in _across(heads)], weights.bound)
        for value in values[group * parts : (group + 1) * parts]:
            products.append(build.node(ops.Multiply(), [own, value], weights.bound, LEVEL))
    unit, peak = cache.unit * float(weights.unit), context.ranges[index].peak()
    x = Packed(tuple(products), heads.of_features(tokens, features), unit, weights.bound)
    elements = np.arange(count * tokens * features).reshape(count, tokens, features)
    sums = LinearMap.sums(elements.swapaxes(1, 2).reshape(-1, tokens), elements.size)
    layout = Layout.compact(layer.shape, context.max_slots)
    return Sum(root, layout, [Term(sums, x, peak)], 0.0, peak, context.margin(layout), False).read()


def _in_rows(context: Context, index: int, heads: Heads) -> int:
    """The client's number for each position, all over that position's row."""
    source = np.repeat(np.arange(context.network.layers[index].size), heads.row)
    layout = Layout(np.arange(len(source)), heads.skew.rows, 1)
    return context.send_prepared(index, source, layout).nodes[0]


def _one_row(heads: Heads, features: int) -> Layout:
    whole = heads.of_features(1, features)
    return Layout(whole.features, heads.row, whole.ciphertexts)


def _of_scores(heads: Heads, tokens: int) -> Layout:
    """A score takes one of its head's slots, so the groups share a ciphertext and a softmax."""
    head, token = np.ogrid[: heads.count, :tokens]
    group, start = np.divmod(head * heads.width, heads.row)
    ciphertext, place = np.divmod(group, heads.width)
    positions = (ciphertext * heads.rows + token) * heads.row + start + place
    return Layout.split(positions, heads.skew.rows)


def _firsts(heads: Heads, tokens: int, group: int) -> Plain:
    """1 in the first slot of each of a group's heads."""
    mask = np.zeros((heads.rows, heads.row))
    mask[:tokens, : heads.count * heads.width - group * heads.row : heads.width] = 1
    return shortest(mask.ravel())


def _across(heads: Heads) -> list[int]:
    return [1 << bit for bit in range(heads.width.bit_length() - 1)]
