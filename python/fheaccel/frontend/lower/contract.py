"""Products of two encrypted matrices, by `circuits.correlation`.

Either both have a row for each token and the result holds pairs of tokens, as attention's scores
do, or the left one holds such pairs and the result has rows again.
"""

from __future__ import annotations

import numpy as np

from fheaccel.frontend import ir
from fheaccel.frontend.lower import cache
from fheaccel.frontend.lower.affine import Sum
from fheaccel.frontend.lower.context import Context
from fheaccel.frontend.lower.heads import Heads
from fheaccel.frontend.lower.layout import Layout, Packed
from fheaccel.graph import ops
from fheaccel.graph.builder import GraphBuilder
from fheaccel.support.arrays import next_power_of_two

_LEVELS = 2


def waits_for_softmax(context: Context, index: int) -> bool:
    """Whether these are scores, which the softmax that reads them writes in its own unit."""
    layer, reader = context.network.layers[index], context.only_reader(index)
    is_pairs = isinstance(layer.operation, ir.Contract) and index in context.tokens.pairs
    is_pairs |= isinstance(layer.operation, ir.Attend) and not layer.operation.mixes
    return is_pairs and reader is not None and isinstance(reader.operation, ir.Softmax)


def takes_unnormalised(context: Context, index: int, layout: Layout) -> bool:
    """Whether a softmax goes only into a product that can apply its rows' last factors."""
    reader = context.only_reader(index)
    if reader is None or not isinstance(reader.operation, ir.Contract) or not layout.width:
        return False
    _, m, _, k = reader.operation.sizes
    operation = context.network.layers[index].operation
    if reader.inputs[0] != index or index not in context.tokens.pairs:
        return False
    assert isinstance(operation, ir.Softmax)
    wanted = _heads(context, reader, layout.width).of_pairs(m, k)
    return operation.length == k and np.array_equal(wanted.positions, layout.positions)


def write(context: Context, index: int, unit: float = 0.0) -> Packed:
    if isinstance(context.network.layers[index].operation, ir.Attend):
        return cache.attend(context, index, unit)
    mixes = context.network.layers[index].inputs[0] in context.tokens.pairs
    return _mix(context, index) if mixes else _pair_up(context, index, unit)


def _heads(context: Context, layer: ir.Layer, features: int) -> Heads:
    assert isinstance(layer.operation, ir.Contract)
    row = context.tokens.row(rows := context.tokens.rows_of(layer))
    return Heads(layer.operation.sizes[0], rows, row, min(next_power_of_two(features), row))


def _pair_up(context: Context, index: int, unit: float) -> Packed:
    layer, build = context.network.layers[index], context.builder(index)
    assert isinstance(layer.operation, ir.Contract)
    (_, m, n, k), (left, right) = layer.operation.sizes, layer.inputs[:2]
    heads = _heads(context, layer, k)
    queries, keys = (context.sum(i, heads.of_features(t, k)) for i, t in ((left, m), (right, n)))
    layout, parts = heads.of_pairs(m, n), heads.parts(k)
    limit = context.margin(layout) * context.ranges[index].peak()
    unit = unit or context.rounded(index, max(limit, 1e-4 * queries.limit * keys.limit))
    xs = queries.write(unit / keys.limit, reserve=_LEVELS).nodes
    if layer.operation.is_centred:
        ys = _centred(build, keys, heads, n)
    else:
        ys = list(keys.write(keys.limit, reserve=_reserve(layer)).nodes)
        cache.begin(context, index, heads, ys, keys.limit)
    product, nodes = ops.Correlate(heads.skew, transposed=True), []
    for stream, group in build.each(heads.groups):
        for shift in heads.shifts(m, n):
            pairs = ((xs[i], ys[i]) for i in range(group * parts, (group + 1) * parts))
            terms = [stream.node(product, [x, stream.rotate(y, shift)], 2.0) for x, y in pairs]
            nodes.append(stream.add(terms, 2.0))
    # A head that is wider than there are rows has each diagonal several times.
    return Packed(tuple(nodes), layout, unit, 1.0, is_clean=heads.width <= heads.rows)


def _reserve(layer: ir.Layer) -> int:
    """For its right factor."""
    return max(_LEVELS, cache.LEVEL + 1) if layer.inputs[2:] else _LEVELS


def _centred(build: GraphBuilder, keys: Sum, heads: Heads, count: int) -> list[int]:
    """Less their mean. If all the rows are in use, that takes only whole factors, and no level."""
    is_full = count == heads.rows
    share = 1 / count if is_full else 1.0
    written = keys.write(keys.limit / share, reserve=_LEVELS + (not is_full))
    weight = -1.0 if is_full else np.repeat(np.arange(heads.rows) < count, heads.row) / -count
    steps = [heads.row << bit for bit in range(heads.rows.bit_length() - 1)]
    return [
        stream.add(
            [
                stream.scale(x, float(round(1 / share))),
                stream.scale(stream.fold(x, steps, count * share), weight, 1.0),
            ],
            2.0,
        )
        for stream, x in build.each(written.nodes)
    ]


def _mix(context: Context, index: int) -> Packed:
    layer, build = context.network.layers[index], context.builder(index)
    assert isinstance(layer.operation, ir.Contract)
    (_, m, n, k), (left, right) = layer.operation.sizes, layer.inputs[:2]
    heads = _heads(context, layer, context.layout_of(left).width or n)
    scales = context.pending_scales.pop(left, None)
    weights = context.tensors[left] if scales else context.sum(left, heads.of_pairs(m, k)).read()
    values = context.sum(right, heads.of_features(k, n, tokens_last=True))
    ys = values.write(values.limit, reserve=_reserve(layer)).nodes
    cache.begin(context, index, heads, ys, values.limit)
    layout, shifts, parts = heads.of_features(m, n), heads.shifts(m, k), heads.parts(n)
    unit = values.limit * float(weights.unit)
    limit = context.rounded(index, context.margin(layout) * context.ranges[index].peak())
    bound, product, nodes = max(limit / unit, 2.0), ops.Correlate(heads.skew, False), []
    for stream, group in build.each(heads.groups):
        xs = weights.nodes[group * len(shifts) : (group + 1) * len(shifts)]
        for y in ys[group * parts : (group + 1) * parts]:
            pairs = zip(xs, shifts, strict=True)
            terms = [stream.node(product, [x, stream.rotate(y, s)], bound) for x, s in pairs]
            node = stream.add(terms, bound)
            nodes.append(stream.multiply(node, scales[group], 1.0) if scales else node)
    return Packed(tuple(nodes), layout, unit, 1.0 if scales else bound)
