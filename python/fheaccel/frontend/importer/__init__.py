"""From an exported PyTorch module to the tensor IR.

PyTorch decomposes the model into its core operations, and each of those has a converter here. To
add one, write a module with `@converts("its ATen name")`, and import it below.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fheaccel.frontend import ir
from fheaccel.frontend.importer import (
    elementwise,
    export,
    linear,
    maxima,
    moves,
    normalisation,
    preparing,
    refusals,
)
from fheaccel.frontend.importer.builder import CONVERTERS, Builder
from fheaccel.frontend.importer.client import ClientViews
from fheaccel.frontend.importer.values import (
    SAMPLES,
    Batch,
    MixesSamples,
    Unknown,
    Unsupported,
    View,
)
from fheaccel.graph.preparation import Argument
from fheaccel.support.errors import CompileError

__all__ = ["KEPT", "import_network", "linear", "maxima", "moves", "normalisation"]

# Those that PyTorch would take apart, and that convert better whole.
KEPT = frozenset(
    name
    for name in CONVERTERS
    if name.startswith(("upsample", "_upsample", "pixel", "channel"))
    or name in ("linear", "rms_norm", "baddbmm", "roll", "select_scatter", "_safe_softmax")
) | {"nan_to_num"}
# Constants that take only their shape or type from an argument.
_FACTORIES = "full_like", "empty_like"


def import_network(
    exported: export.Exported, arguments: Sequence[Argument], client: ClientViews, dtype: Any
) -> ir.Network:
    """Raises one CompileError that lists every part that cannot run encrypted."""
    with torch.no_grad():
        network = _Importer(exported.program, Builder(ir.Network(dtype=dtype), client)).run(
            arguments
        )
    network = network.pruned()
    causes = dict.fromkeys(exported.branches, refusals.BRANCH)
    for layer in network.layers:
        if isinstance(layer.operation, ir.Refused) and layer.operation.cause:
            causes.setdefault(layer.name, layer.operation.cause)
    if causes:
        raise refusals.error(causes)
    return network


class _Importer:
    """Walks an exported graph. What depends on the input is a View; the rest is computed."""

    def __init__(self, program: torch.export.ExportedProgram, build: Builder) -> None:
        self._program, self._build = program, build
        self._inputs, self._values = export.placeholders(program)
        # For each constant, the learned tensors that it comes from,
        self._sources = {node: frozenset([name]) for node, name in export.learned(program).items()}
        self._looked_up: set[fx.Node] = set()  # and whether only by way of embeddings.

    def run(self, arguments: Sequence[Argument]) -> ir.Network:
        for index, (node, argument) in enumerate(zip(self._inputs, arguments, strict=True)):
            self._values[node] = self._build.argument(index, argument, node.meta["val"].dtype)
        unread = {node: len(node.users) for node in self._program.graph.nodes}
        for node in self._program.graph.nodes:
            if node.op == "call_function":
                self._values[node] = self._call(node)
                for operand in node.all_input_nodes:
                    unread[operand] -= 1
                    if not unread[operand]:
                        self._values.pop(operand, None)
        results = [self._values.get(node) for node in export.results(self._program)]
        if not results or not all(isinstance(each, View | Unknown) for each in results):
            raise CompileError(
                "the model returns something that is not a tensor computed from its input; "
                "return only such tensors"
            )
        self._build.network.outputs += map(self._output, results)
        return self._build.network

    def _output(self, result: Any) -> ir.Output:
        build = replace(self._build, name="the result")
        try:
            if isinstance(result, Unknown):
                return ir.Output(result.layer, ())
            if result.shape[axis := result.batch.axis] > SAMPLES:
                raise Unsupported("it has no dimension for the batch alone; reshape it to have one")
            if result.batch.sample[0]:
                raise MixesSamples
            shape = tuple(n for index, n in enumerate(result.shape) if index != axis)
            return ir.Output(build.whole(result), shape, axis)
        except Unsupported as refusal:
            return ir.Output(self._refused(build.name, str(refusal), [result]), ())

    def _call(self, node: fx.Node) -> Any:
        arguments: Any = fx.map_arg((node.args, node.kwargs), self._values.get)
        args, kwargs = arguments
        leaves: list[Any] = []
        fx.node.map_aggregate(arguments, leaves.append)
        traced = [each for each in leaves if isinstance(each, View | Unknown)]
        name, example = export.operation_of(node), node.meta.get("val")
        try:
            if node.target is operator.getitem and traced:
                if isinstance(args[0], Unknown):
                    return self._stand_in(args[0].layer, example)
                if args[1] >= len(args[0]):
                    node = node.all_input_nodes[0]
                    raise Unsupported(refusals.ONLY_VALUES)
                return _typed(args[0][args[1]], example)
            if name.startswith(("_assert", "sym_constrain")):
                return None
            if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
                raise Unsupported(refusals.RANDOM)
            if any(source.op == "get_attr" for source in node.all_input_nodes):
                raise Unsupported(refusals.cause_of(name))
            if not traced or (name in _FACTORIES and _is_sized(example)):
                return self._constant(node, args, kwargs)
            is_known = name in CONVERTERS or _is_pointwise(node.target)
            if any(isinstance(each, Unknown) for each in traced):
                is_blamed = not is_known and isinstance(example, torch.Tensor | list | tuple)
                raise Unsupported(refusals.cause_of(name) if is_blamed else "")
            return _typed(self._convert(node, name, args, kwargs), example)
        except Unsupported as refusal:
            # It goes on with stand-ins, to find the other refusals too.
            return self._stand_in(
                self._refused(export.describe(node), str(refusal), traced), example
            )

    def _constant(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        assert callable(node.target)
        if args and isinstance(args[0], View | Unknown):
            template = node.all_input_nodes[0].meta["val"]
            args = torch.zeros(template.shape, dtype=template.dtype), *args[1:]
        elif secret := [x for x in node.all_input_nodes if x in self._sources]:
            self._sources[node] = frozenset().union(*(self._sources[x] for x in secret))
            if export.operation_of(node) == "embedding" or self._looked_up.issuperset(secret):
                self._looked_up.add(node)
        result = node.target(*args, **kwargs)
        return result.zero_() if export.operation_of(node).startswith("empty") else result

    def _convert(self, node: fx.Node, name: str, args: Any, kwargs: Any) -> Any:
        example = node.meta.get("val")
        first = example[0] if isinstance(example, list | tuple) else example
        if not _is_sized(first):
            raise Unsupported(refusals.cause_of("nonzero" if name in CONVERTERS else name))
        assert callable(node.target) and first is not None
        secret = [x for x in node.all_input_nodes if x in self._sources]
        tables = frozenset[str]().union(*(self._sources[x] for x in secret))
        facts = {"target": node.target, "shape": tuple(first.shape), "tables": tables}
        build = replace(self._build, name=export.name_of(node), **facts)  # type: ignore[arg-type]
        # The client adds positions' embeddings to those that it has looked up.
        may_reveal = name == "add" and self._looked_up.issuperset(secret) and self._has_rows(args)
        if (may_reveal or not secret) and (found := preparing.prepared(build, name, args, kwargs)):
            return found
        if _is_pointwise(node.target) and name != "clone":
            return elementwise.convert(build, name, args, kwargs)
        if name not in CONVERTERS:
            raise Unsupported(refusals.cause_of(name))
        return CONVERTERS[name](build, *args, **kwargs)

    def _has_rows(self, args: Sequence[Any]) -> bool:
        views = (x for x in args if isinstance(x, View) and x.at_client)
        return any(self._build.client.facts[x.source].tables for x in views)

    def _refused(self, place: str, cause: str, operands: Sequence[View | Unknown]) -> int:
        inputs = [
            x.layer if isinstance(x, Unknown) else x.source
            for x in operands
            if not getattr(x, "at_client", False)
        ]
        return self._build.network.add(
            ir.Layer(ir.Refused(cause or None), tuple(inputs), (), place)
        )

    def _stand_in(self, layer: int, example: Any) -> Any:
        if not _is_sized(example) or example.shape[:1] != (SAMPLES,) or not example.numel():
            return Unknown(layer)
        shape = 1, *example.shape[1:]
        return _typed(self._build.layer(ir.Refused(None), [layer], Batch.first(), shape), example)


def _is_pointwise(target: Any) -> bool:
    is_tagged = torch.Tag.pointwise in getattr(target, "tags", ())
    return is_tagged or target is torch.ops.aten.leaky_relu.default  # PyTorch 2.11 forgets it.


def _is_sized(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and all(type(n) is int for n in example.shape)


def _typed(result: Any, example: Any) -> Any:
    if isinstance(result, View):
        return result if result.dtype == example.dtype else replace(result, dtype=example.dtype)
    if isinstance(result, torch.Tensor):
        return result.to(example.dtype).expand(example.shape)
    return result
