"""From an exported module to a network."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from fheaccel.core.errors import CompileError
from fheaccel.nn import aten, export
from fheaccel.nn.builder import SAMPLES, Builder, MixesSamples, Unsupported
from fheaccel.nn.network import Layer, Network, Shape, Source, Value

# The result of a refused operation that is not even a batch of real tensors.
_UNKNOWN = object()


def trace(program: ExportedProgram, shapes: Sequence[Shape]) -> Network:
    """Raises one CompileError that lists every unsupported layer."""
    with torch.no_grad():
        return _Importer(program).run(shapes)


class _Importer:
    """Walks an exported graph. What depends on the input is a Value; the rest is computed."""

    def __init__(self, program: ExportedProgram) -> None:
        self._program = program
        self._network = Network()
        self._results: dict[fx.Node, Any] = {}
        self._refusals: dict[str, str] = {}

    def run(self, shapes: Sequence[Shape]) -> Network:
        inputs, self._results = export.placeholders(self._program)
        for node, shape in zip(inputs, shapes, strict=True):
            self._results[node] = self._network.add(Layer(Source(), (), shape, node.name))
        for node in self._program.graph.nodes:
            if node.op == "call_function":
                self._results[node] = self._call(node)
        if self._refusals:
            lines = (f"\n  {layer}: {cure}" for layer, cure in self._refusals.items())
            raise CompileError("these layers cannot run encrypted:" + "".join(lines))
        outputs: list[Any] = [self._results.get(node) for node in export.results(self._program)]
        if not outputs or not all(isinstance(output, Value) for output in outputs):
            raise CompileError(
                "the model returns something that is not a tensor computed from its input; "
                "return only such tensors"
            )
        return Network(self._network.layers, outputs)

    def _call(self, node: fx.Node) -> Any:
        arguments: Any = fx.map_arg((node.args, node.kwargs), self._results.get)
        args, kwargs = arguments
        if node.target is operator.getitem:
            whole, index = args
            if whole is _UNKNOWN:
                return _UNKNOWN
            results = [whole] if isinstance(whole, Value) else whole
            if index < len(results):
                return results[index]
            if node.users:
                self._refusals.setdefault(
                    export.describe(node.all_input_nodes[0]), aten.ONLY_VALUES
                )
            return _UNKNOWN
        try:
            return self._convert(node, args, kwargs)
        except Unsupported as refusal:
            self._refusals.setdefault(export.describe(node), str(refusal))
            # Carry on with stand-ins, to find the other refusals too.
            return fx.node.map_aggregate(node.meta.get("val"), self._stand_in) or _UNKNOWN

    def _convert(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        operation = export.operation_of(node)
        example: Any = node.meta.get("val")
        if operation.startswith("_assert"):
            return None
        assert callable(node.target)
        if operation in aten.FACTORIES:
            template = node.all_input_nodes[0].meta["val"]
            if all(type(length) is int for length in template.shape):
                blank = torch.zeros(template.shape, dtype=template.dtype)
                return node.target(blank, *args[1:], **kwargs)
        if operation == "type_as" and isinstance(args[0], torch.Tensor):
            return args[0].to(example.dtype)
        operands = [self._results.get(source) for source in node.all_input_nodes]
        unknown = any(operand is _UNKNOWN for operand in operands)
        if not unknown and not any(isinstance(operand, Value) for operand in operands):
            if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
                raise Unsupported(aten.RANDOM)
            if any(source.op == "get_attr" for source in node.all_input_nodes):
                raise Unsupported(aten.cure(operation))
            return node.target(*args, **kwargs)
        if unknown and not isinstance(example, torch.Tensor | list | tuple):
            return _UNKNOWN  # Arithmetic on the size of a refused result, not a layer.
        if operation not in aten.CONVERTERS:
            raise Unsupported(aten.cure(operation))
        if unknown:
            return fx.node.map_aggregate(example, self._stand_in)
        first = example if isinstance(example, torch.Tensor) else example[0]
        if not first.is_floating_point():
            raise Unsupported(aten.NOT_REAL)
        if first.shape[:1] != (SAMPLES,):
            raise MixesSamples
        build = Builder(self._network, export.name_of(node), node.target, tuple(first.shape[1:]))
        return aten.CONVERTERS[operation](build, *args, **kwargs)

    def _stand_in(self, example: Any) -> Any:
        if not isinstance(example, torch.Tensor) or not example.is_floating_point():
            return _UNKNOWN
        if not all(type(length) is int for length in example.shape):
            return _UNKNOWN
        if example.shape[:1] != (SAMPLES,):
            return _UNKNOWN
        return self._network.add(Layer(Source(), (), tuple(example.shape[1:]), "refused"))
