"""A PyTorch module as a graph of ATen calls, and names for them that its author would know."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from fheaccel.core.errors import CompileError


def export(model: torch.nn.Module, examples: Sequence[torch.Tensor]) -> ExportedProgram:
    """Of a copy in evaluation mode. Floating-point examples take the model's type."""
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")  # They concern PyTorch's own kernels and internals.
            private = _evaluation_copy(model)
            tensors = (*private.parameters(), *private.buffers())
            dtype = next((t.dtype for t in tensors if t.is_floating_point()), torch.float32)
            typed = tuple(x.to(dtype) if x.is_floating_point() else x for x in examples)
            exported = torch.export.export(private, typed, strict=False)
            # An empty table keeps every operation whole, but rewrites those that work in place.
            program: ExportedProgram = exported.run_decompositions({})
            return program
    except Exception as error:  # The model's own code runs here, and may raise anything.
        reason = str(error).strip().partition("\n")[0]
        shapes = " and ".join(str(tuple(x.shape[1:])) for x in examples)
        raise CompileError(
            f"torch.export cannot trace {type(model).__name__} on {len(examples[0])} samples of "
            f"shape {shapes} ({type(error).__name__}: {reason}); check that the "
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


def placeholders(program: ExportedProgram) -> tuple[list[fx.Node], dict[fx.Node, Any]]:
    """The model's inputs, and the values of its parameters and constants."""
    stored = {**program.state_dict, **program.constants}
    specs = list(zip(program.graph.nodes, program.graph_signature.input_specs, strict=False))
    inputs = [node for node, spec in specs if spec.kind == InputKind.USER_INPUT]
    return inputs, {node: stored.get(s.target or "") for node, s in specs if node not in inputs}


def results(program: ExportedProgram) -> list[Any]:
    returned = list(program.graph.nodes)[-1].args[0]
    specs = zip(returned, program.graph_signature.output_specs, strict=True)
    return [node for node, spec in specs if spec.kind == OutputKind.USER_OUTPUT]


def operation_of(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _stock_module(node: fx.Node) -> tuple[str, str | None]:
    """The path of the innermost module around a call, and its type if it is one of PyTorch's."""
    path, kind = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", ""))
    return path, kind.rpartition(".")[2] if kind.startswith("torch.nn.") else None


def name_of(node: fx.Node) -> str:
    path, kind = _stock_module(node)
    if path and kind:
        return path
    return f"{path}.{operation_of(node)}".lstrip(".")


def describe(node: fx.Node) -> str:
    return f"{name_of(node)} ({_stock_module(node)[1] or 'function ' + operation_of(node)})"
