"""Chooses the degrees at each function's corners, from the error that the outputs may have."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from fheaccel.circuits.approximation.fitting import FINEST_RELU, relu_stages
from fheaccel.circuits.approximation.minimax import compose
from fheaccel.frontend import approximation, evaluation, ir, sensitivity
from fheaccel.frontend.calibration import MARGIN, Ranges, channel_shares, widening
from fheaccel.frontend.traced import Traced
from fheaccel.graph.source import Tuning
from fheaccel.support.arrays import Array, Reals
from fheaccel.support.caching import cached_property

Degrees: TypeAlias = tuple[int, ...]

# Each takes a level less than the one before, and errs about twice as much.
_COARSER = FINEST_RELU, (15, 15, 15), (7, 15, 15), (7, 7, 15), (7, 7, 7)
# For a network that magnifies errors. These take a second bootstrap.
_FINER = (15,) * 4, (15,) * 5
_TRIED_ELEMENTS, _PROBED_ELEMENTS = 1 << 25, 1 << 21  # In all the layers of the samples taken.
_LEAST_SAMPLES, _MOST_SAMPLES = 4, 512
_JITTER = 0.5
_NOISE = 1e-6  # Of a layer's range.
_TABLE_POINTS = 1 << 16


@dataclass(frozen=True)
class _Corners:
    reach: Array | float
    bends: list[tuple[float, float]]  # Each one's place and change of slope.

    def errors(self, x: Array, degrees: Degrees) -> Array:
        total = np.zeros_like(x)
        for place, bend in self.bends:
            points = np.sqrt(np.fmin(np.abs(x - place) / self.reach, 1)) * _TABLE_POINTS
            total += bend * self.reach * _errors(degrees)[np.rint(points).astype(int)]
        return total


class Precision:
    """Runs the network in the clear, with each corner's error."""

    def __init__(self, traced: Traced, ranges: Sequence[Ranges], is_wide: bool) -> None:
        self._traced, self._network, self._ranges = traced, traced.network, ranges
        self._usual: dict[int, Degrees] = {}
        self._corners: dict[int, _Corners] = {}
        self._jumps: list[int] = []
        for index, layer in enumerate(self._network.layers):
            margin = MARGIN * (widening(len(traced.batches[0]), layer.size) if is_wide else 1)
            if isinstance(layer.operation, ir.Function) and (found := self._find(index, margin)):
                self._usual[index], self._corners[index] = layer.operation.degrees, found

    def degrees(self, tuning: Tuning) -> dict[int, Degrees]:
        """The layer that the outputs feel least for its size gives up a level first, and that
        which they feel most is the first to get more."""
        if not (self._usual and (errors := tuning.errors)):
            return self._usual
        is_enough = self._is_within(self._usual, errors)
        if is_enough and (self._jumps or not tuning.spends_slack):
            return self._usual
        felt, ladder = self._variances[1], _COARSER if is_enough else _FINER
        steps = {i: list(dict.fromkeys((own, *ladder))) for i, own in self._usual.items()}
        changes = sorted(
            ((felt[i][after] - felt[i][before]) / self._network.layers[i].size, i)
            for i, own in steps.items()
            for before, after in pairwise(own)
        )

        def after(count: int) -> dict[int, Degrees]:
            made = [layer for _, layer in changes[:count]]
            return {layer: own[made.count(layer)] for layer, own in steps.items()}

        same, other = 0, len(changes) + 1
        while other - same > 1:
            count = (same + other) // 2
            is_same = self._is_within(after(count), errors) == is_enough
            same, other = (count, other) if is_same else (same, count)
        return after(same if is_enough else min(other, len(changes)))

    def variances(self, degrees: Mapping[int, Degrees], tolerance: float) -> Reals:
        """An estimate of what each layer adds to the outputs' squared error."""
        (noise, smooth), felt = self._variances
        total = noise + smooth * tolerance**2
        for index, own in degrees.items():
            total[index] += felt[index][own]
        return np.asarray(total)

    def doubts(self, degrees: Mapping[int, Degrees], tolerance: float) -> dict[int, float]:
        """For each function with a jump, the most that approximations may move its input by."""
        if not self._jumps:
            return {}
        network, random = self._network, np.random.default_rng(0)
        inputs, seen = self._exact[0], dict[int, list[Array]]()

        def evaluate(is_exact: bool, index: int, operands: list[Array]) -> Array:
            if index in self._jumps:
                seen.setdefault(index, []).append(operands[0])
                operands = seen[index][:1]  # It is right, or raises.
            result = evaluation.result_of(network.layers[index], operands)
            if is_exact:
                return result
            error = tolerance * self._smooth_error(index, result) + _NOISE * np.abs(result).max()
            if index in degrees:
                result = result + self._corners[index].errors(operands[0], degrees[index])
            return np.asarray(result + error * random.uniform(-2, 2, result.shape))

        for is_exact in True, False:
            evaluation.run(network, inputs, partial(evaluate, is_exact))
        return {i: float(np.nan_to_num(np.abs(x - y)).max()) for i, (x, y) in seen.items()}

    def _smooth_error(self, index: int, result: Array) -> Array | float:
        """Its usual size."""
        operation = self._network.layers[index].operation
        if isinstance(operation, ir.Softmax | ir.Normalise):
            return np.asarray(approximation.RELATIVE_TOLERANCE * result / 2)
        is_smooth = isinstance(operation, ir.Function) and index not in self._corners
        return is_smooth * approximation.TOLERANCE * min(self._ranges[index].peak(), 1) / 2

    def _find(self, index: int, margin: float) -> _Corners | None:
        function, seen = self._network.layers[index].operation, self._ranges[index]
        assert isinstance(function, ir.Function)
        if not (reach := margin * seen.peak("input")):
            return None
        plan = approximation.around_zero(function.function, seen.span("input"), reach)
        if plan and any(corner.jump for corner in plan.corners):
            self._jumps.append(index)
        if not (plan and any(corner.bend for corner in plan.corners)):
            return None
        shares = channel_shares(self._network, self._ranges, index)
        bends = [(x.place * reach, x.bend * plan.unit / reach) for x in plan.corners]
        return _Corners(reach * plan.room * shares, bends)

    def _inputs(self, elements: int, least: int) -> list[Array]:
        """Evenly spaced rows. Too few say little of other inputs, so they come again, jittered."""
        size = sum(layer.size for layer in self._network.layers)
        count = min(max(elements // size, least), _MOST_SAMPLES)
        return self._traced.prepared(
            self._traced.strayed(count, len(self._traced.batches[0]), _JITTER)
        )

    @cached_property
    def _exact(self) -> tuple[list[Array], Mapping[int, Array]]:
        inputs = self._inputs(_TRIED_ELEMENTS, _LEAST_SAMPLES)
        return inputs, evaluation.run(self._network, inputs)

    def _is_within(self, degrees: Mapping[int, Degrees], errors: Sequence[float]) -> bool:
        def evaluate(index: int, inputs: list[Array]) -> Array:
            result = evaluation.result_of(self._network.layers[index], inputs)
            if index in degrees:
                return np.asarray(result + self._corners[index].errors(inputs[0], degrees[index]))
            return result

        inputs, exact = self._exact
        values = evaluation.run(self._network, inputs, evaluate)
        with np.errstate(invalid="ignore"):
            return not any(
                (np.abs(values[output.layer] - exact[output.layer]) > allowed).any()
                for output, allowed in zip(self._network.outputs, errors, strict=True)
            )

    @cached_property
    def _variances(self) -> tuple[Reals, dict[int, dict[Degrees, float]]]:
        """From each layer's noise and smooth polynomials, and its corners at each choice."""
        network = self._network
        values = evaluation.run(network, self._inputs(_PROBED_ELEMENTS, 1), keep_all=True)
        weights = [1 / (self._ranges[each.layer].peak() or 1) for each in network.outputs]
        others, felt = np.zeros((2, len(network.layers))), dict[int, dict[Degrees, float]]()
        for index, slope in sensitivity.slopes(network, values, weights):
            layer, peak = network.layers[index], self._ranges[index].peak()
            others[0, index] = _variance(slope, _NOISE * peak)
            if index in self._corners:
                x, corners = values[layer.inputs[0]], self._corners[index]
                choices: tuple[Degrees, ...] = *_FINER, *_COARSER
                felt[index] = {each: _variance(slope, corners.errors(x, each)) for each in choices}
            others[1, index] = _variance(slope, self._smooth_error(index, values[index]))
        return others, felt


def _variance(slope: Array, error: Array | float) -> float:
    with np.errstate(all="ignore"):
        squares = np.square(slope * error, dtype=np.float64)
    return float(squares.sum(where=np.isfinite(squares)))


@cache
def _errors(degrees: Degrees) -> Reals:
    """They are the same for x and -x, and change fastest near zero."""
    x = np.linspace(0, 1, _TABLE_POINTS + 1) ** 2
    return np.asarray(x * compose(relu_stages(degrees), x) - x)
