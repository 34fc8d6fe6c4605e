"""Runs a network of tokens in the clear, to find the range that each approximation must cover."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from fheaccel.core.arrays import Array
from fheaccel.core.errors import CompileError
from fheaccel.nn.tokens import network as layers
from fheaccel.nn.tokens.network import Layer, Network

SCORE_MARGIN = 1.5
MOST_SQUARINGS = 6

_CHUNK_ROWS = 1024


@dataclass
class Ranges:
    """The least and the greatest values seen at one layer, of each quantity by its name."""

    low: dict[str | int, Array] = field(default_factory=dict)
    high: dict[str | int, Array] = field(default_factory=dict)

    def note(self, name: str | int, values: Array) -> None:
        """For each index of the last dimension."""
        rows = values.reshape(-1, values.shape[-1])
        self.low[name] = np.minimum(rows.min(axis=0), self.low.get(name, np.inf))
        self.high[name] = np.maximum(rows.max(axis=0), self.high.get(name, -np.inf))

    def peaks(self, name: str | int) -> Array:
        return np.asarray(np.maximum(-self.low[name], self.high[name]), np.float64)

    def peak(self, name: str | int) -> float:
        return float(self.peaks(name).max()) or 1.0

    def span(self, name: str | int) -> tuple[float, float]:
        return float(self.low[name].min()), float(self.high[name].max())


def calibrate(network: Network, rows: Array, real: Array) -> list[Ranges]:
    """A layer's ranges are named by the index of a term, "result", or as in `_evaluate`."""
    ranges = [Ranges() for _ in network.layers]
    last_use = {i: at for at, layer in enumerate(network.layers) for i in layer.inputs}
    chunk = max(_CHUNK_ROWS // network.rows, 1)
    for start in range(0, len(rows), chunk):
        live = {0: rows[start : start + chunk].astype(np.float32)}
        for index, (layer, seen) in enumerate(zip(network.layers, ranges, strict=True)):
            if index:
                with np.errstate(all="ignore"):
                    live[index] = _evaluate(network, layer, live, real[start : start + chunk], seen)
            seen.note("result", live[index])
            if not np.isfinite(seen.peak("result")):
                raise CompileError(
                    f"layer {layer.name} is not finite on the calibration data; check the weights, "
                    "and scale the data as it was scaled in training"
                )
            for i in {index, *layer.inputs}:
                if last_use.get(i, index) == index:
                    del live[i]
    return ranges


def _evaluate(
    network: Network, layer: Layer, live: dict[int, Array], real: Array, seen: Ranges
) -> Array:
    terms = [term.apply(live[term.layer]) for term in layer.terms]
    for index, term in enumerate(terms):
        seen.note(index, term)
    x, counted = terms[0], np.arange(network.rows) < network.count
    match layer.operation:
        case layers.Product():
            return np.asarray(x * terms[1])
        case layers.Activation(function):
            return function(x).astype(np.float32)
        case layers.InversePower(exponent):
            return np.asarray(x**-exponent)
        case layers.Normalise(epsilon, centred):
            x = x - centred * x.mean(axis=-1, keepdims=True)
            seen.note("variance", variance := np.square(x).mean(axis=-1, keepdims=True) + epsilon)
            return np.asarray(x / np.sqrt(variance))
        case layers.Softmax():
            return _softmax(x[:, None], np.True_, seen)[:, 0]
        case layers.SumTokens():
            return np.repeat(x[:, counted].sum(axis=1, keepdims=True), network.rows, axis=1)
        case layers.Scores(width, softmax, masked):
            # Softmax is blind to a shift, and with this one no row's largest score is negative.
            key = terms[1] - softmax * terms[1].mean(axis=1, keepdims=True)
            scores = _heads(x, width) @ _heads(key, width).swapaxes(2, 3)
            if softmax:
                return _softmax(scores, real[:, None, None] if masked else counted, seen)
            return np.asarray(scores * counted)
        case layers.Mix(source):
            pairs = live[source]
            mixed = pairs @ _heads(x, layer.width // pairs.shape[1])
            return np.asarray(mixed.swapaxes(1, 2).reshape(x.shape))
    return np.asarray(sum(terms))


def _heads(x: Array, width: int) -> Array:
    return x.reshape(*x.shape[:2], -1, width).swapaxes(1, 2)


def _softmax(scores: Array, visible: Array | np.bool_, seen: Ranges) -> Array:
    """Of (samples, heads, rows, keys). For each head it notes the scores, a row's largest, and for
    each k the logarithm of a row's sum of exp(SCORE_MARGIN * score / 2^k)."""

    def note(name: str, values: Array) -> None:
        seen.note(name, np.stack([values.min(axis=(2, 3)), values.max(axis=(2, 3))]))

    note("scores", scores)
    scores = np.where(visible, scores, -np.inf)
    note("largest score", largest := scores.max(axis=-1, keepdims=True))
    scores = scores - largest
    powers = np.exp(scores * (SCORE_MARGIN / 2**MOST_SQUARINGS))
    for k in reversed(range(MOST_SQUARINGS + 1)):
        sums = powers.sum(axis=-1, keepdims=True)
        note(f"log sums {k}", np.log(sums) + largest * (SCORE_MARGIN / 2**k))
        # Denormal numbers are slow.
        powers = np.square(np.maximum(powers, 1e-15))
    weights = np.exp(scores)
    weights[weights < 1e-20] = 0
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))
