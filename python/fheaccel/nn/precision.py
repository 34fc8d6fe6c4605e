"""Chooses each ReLU's degrees from the error that the model's outputs may have."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import TypeAlias

import numpy as np

from fheaccel.circuits.approximations import FINEST_RELU, relu_stages
from fheaccel.circuits.minimax import compose
from fheaccel.core.arrays import Array, Reals
from fheaccel.core.errors import CompileError
from fheaccel.nn.calibration import MARGIN, Peaks, evaluate
from fheaccel.nn.network import Network, relu

Degrees: TypeAlias = tuple[int, ...]

# Each takes a level less than the one before, and errs about twice as much.
_CHOICES = (FINEST_RELU, (15, 15, 15), (7, 15, 15), (7, 7, 15), (7, 7, 7))
_PROBED_SAMPLES, _CHECKED_SAMPLES = 4, 32
_TABLE_POINTS = 1 << 16


def choose_degrees(
    network: Network, batches: Sequence[Array], peaks: Sequence[Peaks], max_error: float
) -> dict[int, Degrees]:
    """By layer. The one that the outputs feel least gives up a level first."""
    layers = [
        i
        for i, layer in enumerate(network.layers)
        if getattr(layer.operation, "function", None) is relu
    ]
    if not layers:
        return {}
    probe, check = (_Trial(network, batches, peaks, n) for n in (_PROBED_SAMPLES, _CHECKED_SAMPLES))
    felt = {i: probe.error({i: _CHOICES[-1]}) for i in layers}
    cuts = sorted((felt[i] * 2**choice, i) for i in layers for choice in range(1, len(_CHOICES)))

    def after(count: int) -> dict[int, Degrees]:
        made = [layer for _, layer in cuts[:count]]
        return {layer: _CHOICES[made.count(layer)] for layer in layers}

    enough, too_many = 0, len(cuts) + 1
    while too_many - enough > 1:
        count = (enough + too_many) // 2
        enough, too_many = (
            (count, too_many) if check.error(after(count)) <= max_error else (enough, count)
        )
    if enough == 0 and (least := check.error(after(0))) > max_error:
        raise CompileError(
            f"even the finest ReLUs err by {least:.2g} on the calibration data, over max_error="
            f"{max_error:g}; allow more, or leave it out"
        )
    return after(enough)


class _Trial:
    """On evenly spaced samples of the calibration data."""

    def __init__(
        self, network: Network, batches: Sequence[Array], peaks: Sequence[Peaks], count: int
    ) -> None:
        self._network, self._peaks = network, peaks
        chosen = np.unique(np.linspace(0, len(batches[0]) - 1, count).astype(int))
        self._exact = [batch[chosen].reshape(len(chosen), -1) * 1.0 for batch in batches]
        self._exact = self._run({}, len(batches))

    def error(self, degrees: Mapping[int, Degrees]) -> float:
        values, outputs = self._run(degrees, min(degrees)), self._network.outputs
        return max(float(np.abs(values[o.layer] - self._exact[o.layer]).max()) for o in outputs)

    def _run(self, degrees: Mapping[int, Degrees], first: int) -> list[Reals]:
        values = self._exact[:first]
        for index, layer in enumerate(self._network.layers[first:], first):
            inputs = [values[source] for source in layer.inputs]
            values.append(evaluate(layer, inputs))
            if index in degrees:
                reach = MARGIN * self._peaks[layer.inputs[0]].result or 1.0
                places = np.sqrt(np.minimum(np.abs(inputs[0]) / reach, 1)) * _TABLE_POINTS
                values[-1] = (
                    values[-1] + reach * _errors(degrees[index])[np.rint(places).astype(int)]
                )
        return values


@cache
def _errors(degrees: Degrees) -> Reals:
    """They are the same for x and -x, and change fastest near zero."""
    x = np.linspace(0, 1, _TABLE_POINTS + 1) ** 2
    return np.asarray(x * compose(relu_stages(degrees), x) - x)
