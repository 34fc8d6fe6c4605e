"""Writes a fused, calibrated network as a graph of ciphertext operations.

Each kind of layer has a module with a `write`, which gets its inputs from the `Context`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from fheaccel.frontend import ir
from fheaccel.frontend.lower import contract, function, normalise, product, softmax
from fheaccel.frontend.lower.context import Context, port
from fheaccel.frontend.lower.layout import Packed
from fheaccel.graph import ops
from fheaccel.graph.ops import Graph

# The scales to try first. The noise of the least is about a ReLU's own error.
_RELU_SCALE_BITS, _SMOOTH_SCALE_BITS = 30, 35


def _affine(context: Context, index: int) -> Packed:
    """For several readers, in the unit that suits the most particular."""
    readers = [type(reader.operation) for reader in context.readers[index]]
    if ir.Function in readers:
        return context.sum(index).read(ceiling=1.0)
    return context.sum(index).read(bound=normalise.INPUT_BOUND if ir.Normalise in readers else 1.0)


_WRITERS: dict[type, Callable[[Context, int], Packed]] = {
    ir.Input: Context.send,
    ir.Affine: _affine,
    ir.Product: product.write,
    ir.Function: function.write,
    ir.Contract: contract.write,
    ir.Attend: contract.write,
    ir.Softmax: softmax.write,
    ir.Normalise: normalise.write,
}


def write_graph(context: Context) -> Graph:
    network = context.network
    for index, layer in enumerate(network.layers):
        if not (context.is_deferred(index) or contract.waits_for_softmax(context, index)):
            context.tensors[index] = _WRITERS[type(layer.operation)](context, index)
    graph = context.graph
    graph.is_model = True
    for output in network.outputs:
        x = context.tensors.get(output.layer)
        x = x if x and x.is_clean else context.sum(output.layer).read()
        own = port(x, output.shape, output.batch_axis)
        own = replace(own, finish=output.finish, finish_axis=output.finish_axis)
        graph.outputs.append(replace(own, table=output.table))
    # An inverse magnifies noise, and a comparison's gap leaves no room for it.
    if not (context.compares or any(node.reserve for node in graph.nodes)):
        graph.scale_bits = _RELU_SCALE_BITS if _has_only_relus(graph) else _SMOOTH_SCALE_BITS
    return graph


def _has_only_relus(graph: Graph) -> bool:
    kinds = ops.Polynomial | ops.Multiply | ops.Correlate
    found = [node.operation for node in graph.nodes if isinstance(node.operation, kinds)]
    return bool(found) and all(getattr(each, "times_input", False) for each in found)
