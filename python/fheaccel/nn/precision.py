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
from fheaccel.nn.network import Activation, Network, relu

Degrees: TypeAlias = tuple[int, ...]

# Each takes a level less than the one before, and errs about twice as much.
_CHOICES = (FINEST_RELU, (15, 15, 15), (7, 15, 15), (7, 7, 15), (7, 7, 7))
_PROBED_SAMPLES, _CHECKED_SAMPLES = 4, 32
_TABLE_POINTS = 1 << 16


def choose_degrees(
    network: Network, batches: Sequence[Array], peaks: Sequence[Peaks], max_error: float
) -> dict[int, Degrees]:
    """By layer. The one that the outputs feel least gives up a level first."""
    choices = {
        i: list(dict.fromkeys((layer.operation.degrees, *_CHOICES)))
        for i, layer in enumerate(network.layers)
        if isinstance(layer.operation, Activation) and layer.operation.function is relu
    }
    if not choices:
        return {}
    probe = _Trial(network, batches, peaks, _PROBED_SAMPLES, resumes=True)
    check = _Trial(network, batches, peaks, _CHECKED_SAMPLES, resumes=False)
    felt = {i: probe.error({i: _CHOICES[-1]}) for i in choices}
    cuts = sorted((felt[i] * 2 ** _CHOICES.index(c), i) for i in choices for c in choices[i][1:])

    def after(count: int) -> dict[int, Degrees]:
        made = [layer for _, layer in cuts[:count]]
        return {layer: choices[layer][made.count(layer)] for layer in choices}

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
    """On evenly spaced samples of the calibration data. One that `resumes` keeps every layer's
    exact values, to start at the first layer that differs."""

    def __init__(
        self,
        network: Network,
        batches: Sequence[Array],
        peaks: Sequence[Peaks],
        count: int,
        resumes: bool,
    ) -> None:
        self._network, self._peaks, self._resumes = network, peaks, resumes
        self._outputs = [output.layer for output in network.outputs]
        chosen = np.unique(np.linspace(0, len(batches[0]) - 1, count).astype(int))
        self._inputs = [batch[chosen].reshape(len(chosen), -1) * 1.0 for batch in batches]
        self._exact = self._run({}, self._inputs, keep_all=resumes)

    def error(self, degrees: Mapping[int, Degrees]) -> float:
        known = [self._exact[i] for i in range(min(degrees))] if self._resumes else self._inputs
        values = self._run(degrees, known)
        return max(float(np.abs(values[i] - self._exact[i]).max()) for i in self._outputs)

    def _run(
        self, degrees: Mapping[int, Degrees], known: Sequence[Reals], keep_all: bool = False
    ) -> dict[int, Reals]:
        values, last_use = dict(enumerate(known)), self._network.last_uses()
        for index, layer in enumerate(self._network.layers[len(known) :], len(known)):
            inputs = [values[source] for source in layer.inputs]
            values[index] = evaluate(layer, inputs)
            if index in degrees:
                reach = MARGIN * self._peaks[layer.inputs[0]].result or 1.0
                places = np.sqrt(np.minimum(np.abs(inputs[0]) / reach, 1)) * _TABLE_POINTS
                errors = _errors(degrees[index])
                values[index] = values[index] + reach * errors[np.rint(places).astype(int)]
            for source in set(layer.inputs):
                if last_use[source] == index and not keep_all:
                    del values[source]
        return values


@cache
def _errors(degrees: Degrees) -> Reals:
    """They are the same for x and -x, and change fastest near zero."""
    x = np.linspace(0, 1, _TABLE_POINTS + 1) ** 2
    return np.asarray(x * compose(relu_stages(degrees), x) - x)
