"""From a PyTorch module to a network, through torch.export."""

from __future__ import annotations

import copy
import operator
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from fheaccel.core.errors import CompileError
from fheaccel.nn import aten
from fheaccel.nn.builder import SAMPLES, Builder, MixesSamples, Unsupported
from fheaccel.nn.network import Layer, Network, Shape, Source, Value

# The result of a refused operation that is not even a batch of real tensors.
_UNKNOWN = object()


def trace(model: torch.nn.Module, shapes: Sequence[Shape]) -> Network:
    """Raises one CompileError that lists every unsupported layer."""
    if not isinstance(model, torch.nn.Module):
        raise CompileError(f"the model is a {type(model).__name__}; pass a torch.nn.Module")
    with torch.no_grad():
        return _Importer(_export(model, shapes)).run(shapes)


def _export(model: torch.nn.Module, shapes: Sequence[Shape]) -> ExportedProgram:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They concern PyTorch's own kernels and internals.
            private = _evaluation_copy(model)
            tensors = (*private.parameters(), *private.buffers())
            dtype = next((t.dtype for t in tensors if t.is_floating_point()), torch.float32)
            examples = tuple(torch.zeros(SAMPLES, *shape, dtype=dtype) for shape in shapes)
            exported = torch.export.export(private, examples, strict=False)
            # An empty table keeps every operation whole, but rewrites those that work in place.
            program: ExportedProgram = exported.run_decompositions({})
            return program
    except Exception as error:  # The model's own code runs here, and may raise anything.
        reason = str(error).strip().partition("\n")[0]
        raise CompileError(
            f"torch.export cannot trace {type(model).__name__} on {SAMPLES} samples of shape "
            f"{' and '.join(map(str, shapes))} ({type(error).__name__}: {reason}); check that the "
            "calibration data fits the model and has a batch dimension, that the model takes any "
            "batch size, and that it never branches on a tensor's values"
        ) from error


def _evaluation_copy(model: torch.nn.Module) -> torch.nn.Module:
    # Pruning and weight_norm leave computed tensors on a module, which deepcopy refuses.
    computed = {
        id(attribute): attribute.detach().clone()
        for module in model.modules()
        for attribute in vars(module).values()
        if isinstance(attribute, torch.Tensor) and not attribute.is_leaf
    }
    private = copy.deepcopy(model, computed).cpu()
    private.eval()
    return private


class _Importer:
    """Walks an exported graph. What depends on the input is a Value; the rest is computed."""

    def __init__(self, program: ExportedProgram) -> None:
        self._program = program
        self._network = Network()
        self._results: dict[fx.Node, Any] = {}
        self._refusals: dict[str, str] = {}

    def run(self, shapes: Sequence[Shape]) -> Network:
        program, signature = self._program, self._program.graph_signature
        nodes = list(program.graph.nodes)
        stored = {**program.state_dict, **program.constants}
        for node, spec in zip(nodes, signature.input_specs, strict=False):
            if spec.kind == InputKind.USER_INPUT:
                shape = shapes[len(self._network.layers)]
                self._results[node] = self._network.add(Layer(Source(), (), shape, node.name))
            else:
                self._results[node] = stored.get(spec.target or "")
        for node in nodes:
            if node.op == "call_function":
                self._results[node] = self._call(node)
        if self._refusals:
            lines = (f"\n  {layer}: {cure}" for layer, cure in self._refusals.items())
            raise CompileError("these layers cannot run encrypted:" + "".join(lines))
        outputs: list[Any] = [
            self._results.get(result)
            for result, output in zip(nodes[-1].args[0], signature.output_specs, strict=True)
            if output.kind == OutputKind.USER_OUTPUT
        ]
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
            return whole[index] if whole is not _UNKNOWN and index < len(whole) else _UNKNOWN
        try:
            return self._convert(node, args, kwargs)
        except Unsupported as refusal:
            self._refusals.setdefault(_describe(node), str(refusal))
            # Carry on with stand-ins, to find the other refusals too.
            return fx.node.map_aggregate(node.meta.get("val"), self._stand_in) or _UNKNOWN

    def _convert(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        operation = _operation(node)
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
        build = Builder(self._network, _name(node), node.target, tuple(first.shape[1:]))
        return aten.CONVERTERS[operation](build, *args, **kwargs)

    def _stand_in(self, example: Any) -> Any:
        if not isinstance(example, torch.Tensor) or not example.is_floating_point():
            return _UNKNOWN
        if not all(type(length) is int for length in example.shape):
            return _UNKNOWN
        if example.shape[:1] != (SAMPLES,):
            return _UNKNOWN
        return self._network.add(Layer(Source(), (), tuple(example.shape[1:]), "refused"))


def _operation(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _stock_module(node: fx.Node) -> tuple[str, str | None]:
    """The path of the innermost module around a call, and its type if it is one of PyTorch's."""
    path, kind = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", ""))
    return path, kind.rpartition(".")[2] if kind.startswith("torch.nn.") else None


def _name(node: fx.Node) -> str:
    path, kind = _stock_module(node)
    if path and kind:
        return path
    return f"{path}.{_operation(node)}".lstrip(".")


def _describe(node: fx.Node) -> str:
    return f"{_name(node)} ({_stock_module(node)[1] or 'function ' + _operation(node)})"
