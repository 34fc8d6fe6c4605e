"""The PyTorch front end: from a stock module and sample inputs to a ciphertext graph.

`tracing` imports the module as a `network`, `fusion` merges its linear layers, `calibration`
measures their ranges, `layout` places tensors in slots and `lowering` writes the graph.
Transformers, whose tensors are rows of tokens, take the same steps in `tokens`.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch

from fheaccel.compiler.graph import Graph
from fheaccel.core.errors import CompileError, InputError, ParameterError
from fheaccel.nn import export, exported, tokens
from fheaccel.nn.calibration import calibrate, read_batches
from fheaccel.nn.fusion import fuse
from fheaccel.nn.layout import choose_layouts
from fheaccel.nn.lowering import write_graph
from fheaccel.nn.precision import choose_degrees
from fheaccel.nn.tracing import trace

__all__ = ["lower"]


def lower(
    model: torch.nn.Module | torch.export.ExportedProgram,
    calibration: object,
    max_slots: int = 32768,
    max_error: float | None = None,
) -> Graph:
    """The graph that evaluates `model`, as in evaluation mode, on one encrypted sample.

    `calibration` is a batch of typical inputs, as a tensor or an array, or a tuple of batches for
    a model of several inputs. The model is left as it was. Raises InputError for unusable
    calibration data, and CompileError for a model that cannot be exported or has unsupported
    layers.
    """
    if not isinstance(max_slots, int) or max_slots < 1 or max_slots & (max_slots - 1):
        raise ParameterError(f"max_slots must be a power of two, not {max_slots!r}")
    if isinstance(model, torch.export.ExportedProgram):
        model = exported.as_module(model, read_batches(calibration))
    if not isinstance(model, torch.nn.Module):
        raise CompileError(f"the model is a {type(model).__name__}; pass a torch.nn.Module")
    if isinstance(calibration, Mapping) and "pixel_values" in calibration:
        raise InputError('the calibration data is a mapping; give its "pixel_values"')
    if tokens.is_hugging_face(model, calibration):
        return tokens.lower_encoder(model, calibration, max_slots)
    batches = read_batches(calibration)
    model, examples = tokens.with_mask_argument(model, batches), tokens.examples(batches)
    program = export.export(model, examples)
    if tokens.suits(program, batches):
        return tokens.lower(program, batches, max_slots)
    if not all(example.is_floating_point() for example in examples):
        program = export.export(model, [example.float() for example in examples])
    network = fuse(trace(program, [batch.shape[1:] for batch in batches]))
    peaks = calibrate(network, batches)
    degrees = choose_degrees(network, batches, peaks, max_error) if max_error else {}
    return write_graph(network, choose_layouts(network, max_slots), peaks, degrees)
