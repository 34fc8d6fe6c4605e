"""The PyTorch front end: from a stock module and sample inputs to a ciphertext graph.

`tracing` imports the module as a `network`, `fusion` merges its linear layers, `calibration`
measures their ranges, `layout` places tensors in slots and `lowering` writes the graph.
"""

from __future__ import annotations

import torch

from fheaccel.compiler.graph import Graph
from fheaccel.core.errors import ParameterError
from fheaccel.nn.calibration import calibrate, read_batches
from fheaccel.nn.fusion import fuse
from fheaccel.nn.layout import choose_layouts
from fheaccel.nn.lowering import write_graph
from fheaccel.nn.tracing import trace

__all__ = ["lower"]


def lower(model: torch.nn.Module, calibration: object, max_slots: int = 32768) -> Graph:
    """The graph that evaluates `model`, as in evaluation mode, on one encrypted sample.

    `calibration` is a batch of typical inputs, as a tensor or an array, or a tuple of batches for
    a model of several inputs. The model is left as it was. Raises InputError for unusable
    calibration data, and CompileError for a model that cannot be exported or has unsupported
    layers.
    """
    if not isinstance(max_slots, int) or max_slots < 1 or max_slots & (max_slots - 1):
        raise ParameterError(f"max_slots must be a power of two, not {max_slots!r}")
    batches = read_batches(calibration)
    network = fuse(trace(model, [batch.shape[1:] for batch in batches]))
    return write_graph(network, choose_layouts(network, max_slots), calibrate(network, batches))
