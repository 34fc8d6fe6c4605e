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
    with_holes = torch.arange(count) % 3 != 0
    return torch.stack([torch.ones(count, dtype=torch.bool), with_holes]).to(dtype)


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

    from_mask = set(masks)
    unread = {node: len(node.users) for node in program.graph.nodes}
    for node in program.graph.nodes:
        try:
            if node.op == "call_function":
                if not from_mask.isdisjoint(node.all_input_nodes):
                    _follow_mask(node, values, from_mask)
                name = export.name_of(node).removeprefix(prefix)
                with torch.no_grad():
                    values[node] = _run(node, Call(network, name, node.target, probe), values)
            elif node.op == "output":
                results: list[Any] = [values.get(result) for result in export.results(program)]
                if not results or not all(isinstance(result, View) for result in results):
                    raise Unsupported("it is not a tensor computed from the input")
                network.outputs += [views.output(result, network) for result in results]
        except (Unsupported, RuntimeError, IndexError) as refusal:  # PyTorch runs the constants.
            layer = "the result" if node.op == "output" else export.describe(node)
            raise CompileError(
                f"{layer.removeprefix(prefix)} cannot run encrypted: {refusal}"
            ) from None
        for operand in node.all_input_nodes:
            unread[operand] -= 1
            if not unread[operand]:
                values.pop(operand, None)
    return network


def _follow_mask(node: fx.Node, values: dict[fx.Node, Any], from_mask: set[fx.Node]) -> None:
    """What is computed from the probe holds only for the probe, and so may reach nothing but
    attention, which checks it."""
    operands = [values.get(operand) for operand in node.all_input_nodes]
    operation = export.operation_of(node)
    if operation == "type_as" and isinstance(operands[0], View):
        return
    if operation == "type_as" or not any(isinstance(operand, View) for operand in operands):
        from_mask.add(node)
    elif operation not in ("scaled_dot_product_attention", "baddbmm") and not (
        operation in ("add", "masked_fill") and any(isinstance(x, views.Pairs) for x in operands)
    ):
        raise Unsupported("it uses the mask, which may only hide tokens from attention")


def _run(node: fx.Node, call: Call, values: dict[fx.Node, Any]) -> Any:
    arguments: Any = fx.map_arg((node.args, node.kwargs), values.get)
    args, kwargs = arguments
    operation, example = export.operation_of(node), node.meta.get("val")
    if operation.startswith("_assert"):
        return None
    if operation in FACTORIES and isinstance(args[0], View):
        template = node.all_input_nodes[0].meta["val"]
        return call.target(torch.zeros(template.shape, dtype=template.dtype), *args[1:], **kwargs)
    if operation == "type_as" and isinstance(args[0], torch.Tensor):
        return args[0].to(node.meta["val"].dtype)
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
