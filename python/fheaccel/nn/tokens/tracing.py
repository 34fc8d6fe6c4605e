"""From an exported module to a network of tokens."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.export import ExportedProgram

from fheaccel.core.errors import CompileError
from fheaccel.nn import export
from fheaccel.nn.aten import FACTORIES, NOT_REAL, RANDOM, cure
from fheaccel.nn.builder import SAMPLES, Unsupported
from fheaccel.nn.tokens import views
from fheaccel.nn.tokens.aten import CONVERTERS, Call, View
from fheaccel.nn.tokens.network import Layer, Network, Source, Term


def probe_mask(count: int, dtype: torch.dtype) -> torch.Tensor:
    """Stands in for a mask. What a model computes from it shows which tokens attention hides."""
    lengths = torch.tensor([[count], [count // 2]])
    return (torch.arange(count) < lengths).to(dtype)


def trace(program: ExportedProgram, prefix: str = "") -> Network:
    """The inputs are (samples, tokens, features) or (samples, features), and perhaps a mask."""
    (source, *masks), values = export.placeholders(program)
    *shape, width = source.meta["val"].shape
    network = Network(count=int(np.prod(shape)) // SAMPLES)
    network.layers.append(Layer(Source(), (), width, "input"))
    rows = np.arange(SAMPLES * network.count).reshape(*shape, 1)
    values[source] = views.whole_rows(Term.of(0, width, "input"), rows)
    values |= {mask: probe_mask(network.count, mask.meta["val"].dtype) for mask in masks}
    probe = values[masks[0]].numpy() if masks else None

    unread = {node: len(node.users) for node in program.graph.nodes}
    for node in program.graph.nodes:
        try:
            if node.op == "call_function":
                name = export.name_of(node).removeprefix(prefix)
                with torch.no_grad():
                    values[node] = _run(node, Call(network, name, node.target, probe), values)
            elif node.op == "output":
                results: list[Any] = [values.get(result) for result in export.results(program)]
                if not results or not all(isinstance(result, View) for result in results):
                    raise Unsupported("it is not a tensor computed from the input")
                network.outputs += [views.output(result, network) for result in results]
        except Unsupported as refusal:
            layer = "the result" if node.op == "output" else export.describe(node)
            raise CompileError(
                f"{layer.removeprefix(prefix)} cannot run encrypted: {refusal}"
            ) from None
        for operand in node.all_input_nodes:
            unread[operand] -= 1
            if not unread[operand]:
                values.pop(operand, None)
    return network


def _run(node: fx.Node, call: Call, values: dict[fx.Node, Any]) -> Any:
    arguments: Any = fx.map_arg((node.args, node.kwargs), values.get)
    args, kwargs = arguments
    operation, example = export.operation_of(node), node.meta.get("val")
    if operation.startswith("_assert"):
        return None
    if operation in FACTORIES and isinstance(args[0], View):
        template = node.all_input_nodes[0].meta["val"]
        return call.target(torch.zeros(template.shape, dtype=template.dtype), *args[1:], **kwargs)
    traced = any(isinstance(values.get(operand), View) for operand in node.all_input_nodes)
    if node.target is operator.getitem or not traced:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            raise Unsupported(RANDOM)
        if any(operand.op == "get_attr" for operand in node.all_input_nodes):
            raise Unsupported(cure(operation))
        return call.target(*args, **kwargs)
    if operation not in CONVERTERS:
        raise Unsupported(cure(operation))
    if isinstance(example, torch.Tensor) and not example.is_floating_point():
        raise Unsupported(NOT_REAL)
    return CONVERTERS[operation](call, *args, **kwargs)
