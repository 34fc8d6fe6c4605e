"""Runs a network in the clear on sample inputs, to find how large each tensor grows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from fheaccel.core.arrays import Array, Reals
from fheaccel.core.errors import CompileError, InputError
from fheaccel.nn.network import Activation, Affine, Layer, Network, Product

MARGIN = 1.5  # Over the largest magnitude seen in calibration.

_CHUNK_ELEMENTS = 1 << 16  # Of the largest tensor, so that a convolution's patches stay in cache.


@dataclass
class Peaks:
    """The largest magnitudes seen at one layer."""

    result: float
    terms: Reals  # Of each linear map of an affine layer; they may cancel in the result.


def read_batches(calibration: object) -> list[Array]:
    """One checked array for each of the model's inputs."""
    parts = calibration if isinstance(calibration, tuple) else (calibration,)
    batches = [_read_batch(part) for part in parts]
    if not batches or any(batch.ndim == 0 or batch.size == 0 for batch in batches):
        raise InputError(
            "the calibration data is empty or has no batch dimension; "
            "give one or more typical inputs, stacked along dimension 0"
        )
    if len({len(batch) for batch in batches}) > 1:
        raise InputError(
            f"the calibration batches have {[len(batch) for batch in batches]} samples; "
            "give the same number for each of the model's inputs"
        )
    if not all(np.isfinite(batch).all() for batch in batches):
        raise InputError("the calibration data holds NaN or infinity; remove those samples")
    return batches


def _read_batch(data: object) -> Array:
    refusal = InputError(
        f"the calibration data, a {type(data).__name__}, is not an array of real numbers; "
        "give one batch as a tensor or an array, or a tuple of them for several inputs"
    )
    if isinstance(data, torch.Tensor):
        data = data.detach().cpu()
        data = data.float() if data.dtype == torch.bfloat16 else data
    try:
        batch = np.asarray(data)
    except (TypeError, ValueError, RuntimeError) as error:
        raise refusal from error
    if batch.dtype.kind not in "biuf":
        raise refusal
    return batch


def calibrate(network: Network, batches: Sequence[Array]) -> list[Peaks]:
    layers = network.layers
    peaks = [Peaks(0.0, np.zeros(len(layer.inputs))) for layer in layers]
    last_use = network.last_uses()
    chunk = max(_CHUNK_ELEMENTS // max(layer.size for layer in layers), 1)
    for start in range(0, len(batches[0]), chunk):
        live: dict[int, Reals] = {}
        for index, (layer, peak) in enumerate(zip(layers, peaks, strict=True)):
            if layer.inputs:
                with np.errstate(over="ignore", invalid="ignore"):
                    live[index] = evaluate(layer, [live[source] for source in layer.inputs], peak)
            else:
                samples = batches[index][start : start + chunk]
                live[index] = samples.reshape(len(samples), -1).astype(np.float64)
            largest = float(np.abs(live[index]).max())
            if not np.isfinite(largest):
                raise CompileError(
                    f"layer {layer.name} overflows on the calibration data; "
                    "check the weights, and scale the data as it was scaled in training"
                )
            peak.result = max(peak.result, largest)
            for source in set(layer.inputs):
                if last_use[source] == index:
                    del live[source]
    return peaks


def evaluate(layer: Layer, inputs: list[Reals], peaks: Peaks | None = None) -> Reals:
    operation = layer.operation
    if isinstance(operation, Product):
        return inputs[0] * inputs[1]
    if isinstance(operation, Activation):
        return operation.function(inputs[0])
    assert isinstance(operation, Affine)
    terms = [linear.apply(x) for linear, x in zip(operation.maps, inputs, strict=True)]
    if peaks:
        peaks.terms = np.maximum(peaks.terms, [np.abs(term).max() for term in terms])
    return sum(terms, operation.constant)
