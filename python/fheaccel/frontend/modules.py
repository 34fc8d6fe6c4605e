"""A stock module as a source of graphs. Only this way in needs PyTorch."""

from __future__ import annotations

import torch

from fheaccel.frontend import samples, tracing
from fheaccel.frontend.calibrated import Calibrated
from fheaccel.frontend.decoding import detection
from fheaccel.frontend.importer import exported
from fheaccel.graph.ops import Graph
from fheaccel.graph.source import Tuning
from fheaccel.support.errors import CompileError, ParameterError


def calibrated(
    model: object, calibration: object, max_slots: int, may_generate: bool = False
) -> Calibrated:
    """As in evaluation mode. The model is left as it was. If it `may_generate`, a causal language
    model's graphs have a step.

    Raises InputError for unusable calibration data, and CompileError for a model that cannot be
    exported or has parts that cannot run encrypted.
    """
    if not isinstance(max_slots, int) or max_slots < 1 or max_slots & (max_slots - 1):
        raise ParameterError(f"max_slots must be a power of two, not {max_slots!r}")
    if isinstance(model, torch.export.ExportedProgram):
        calibration = tuple(samples.read(None, calibration).batches.values())
        model = exported.as_module(model, calibration)
    if not isinstance(model, torch.nn.Module):
        raise CompileError(f"the model is a {type(model).__name__}; pass a torch.nn.Module")
    read = samples.read(model, calibration)
    decoder = detection.traced(model, read) if may_generate else None
    return Calibrated(decoder or tracing.trace(model, read), max_slots)


def to_graph(model: object, calibration: object, max_slots: int = 32768) -> Graph:
    """With the usual precision, and no check of it."""
    return calibrated(model, calibration, max_slots, True).graph(Tuning())
