"""A network with its ranges, from which graphs of any precision are made."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fheaccel.frontend import ir
from fheaccel.frontend.calibration import calibrate
from fheaccel.frontend.lower import write_graph
from fheaccel.frontend.lower.context import Context
from fheaccel.frontend.lower.heads import Cache
from fheaccel.frontend.precision import Precision
from fheaccel.frontend.traced import Traced
from fheaccel.graph.ops import Graph, LayerFacts
from fheaccel.graph.preparation import REAL, Argument
from fheaccel.graph.source import Tuning
from fheaccel.support.arrays import Array, Reals

_CHUNK_ELEMENTS = 1 << 22
_STRAIN = 3.0


class Calibrated:
    """A `graph.source.Source`."""

    def __init__(self, traced: Traced, max_slots: int) -> None:
        self._traced, self._max_slots = traced, max_slots
        self._ranges, self.outputs = calibrate(
            traced.network, traced.inputs, len(traced.batches[0])
        )
        self._precisions: dict[bool, Precision] = {}
        self._results: dict[bytes, list[Array]] = {}
        kinds = ir.Function | ir.Softmax | ir.Normalise
        self.approximates = any(isinstance(x.operation, kinds) for x in traced.network.layers)
        self.batches, self.compares = traced.batches, False
        self.finishes = [output.finish for output in traced.network.outputs]
        self.sizes = [math.prod(output.shape) for output in traced.network.outputs]
        self._step = traced.step and Calibrated(traced.step, max_slots)

    def graph(self, tuning: Tuning) -> Graph:
        graph = self._graph(tuning, caches := dict[int, Cache]())
        if self._step:
            graph.step = self._step._graph(tuning, caches)
        return graph

    def _graph(self, tuning: Tuning, caches: dict[int, Cache]) -> Graph:
        if tuning.is_wide not in self._precisions:
            self._precisions[tuning.is_wide] = Precision(self._traced, self._ranges, tuning.is_wide)
        precision, client = self._precisions[tuning.is_wide], self._traced.client
        degrees, rows = precision.degrees(tuning), len(self.batches[0]) if tuning.is_wide else None
        network = self._traced.network
        context = Context(
            network, self._ranges, client, self._max_slots, degrees, tuning.tolerance, rows
        )
        context.doubts = precision.doubts(degrees, tuning.tolerance)
        context.caches = caches
        graph, self.compares = write_graph(context), context.compares
        arguments = [step for step in client.steps if isinstance(step, Argument)]
        is_plain = context.port_steps == list(range(len(arguments)))
        if self._traced.has_keywords or not is_plain or any(x.kind != REAL for x in arguments):
            graph.preparation = client.preparation(context.port_steps, self._traced.absent)
        graph.layers = self._facts(precision.variances(degrees, tuning.tolerance))
        return graph

    def results(self, rows: Array) -> Sequence[Array]:
        if rows.tobytes() not in self._results:
            self._results[rows.tobytes()] = self._exactly([x[rows] for x in self.batches])
        return self._results[rows.tobytes()]

    def strained(self, count: int) -> tuple[Sequence[Array], Sequence[Array]] | None:
        if not self.approximates:
            return None
        inputs = self._traced.strayed(count, 0, _STRAIN)
        return inputs, self._exactly(inputs)

    def continued(self, rows: Array) -> tuple[Array, Sequence[Array], Array] | None:
        if not self._step:
            return None
        ids, positions, texts = self._step.batches
        is_next = (texts == rows) & (positions == self.batches[1][rows].sum(axis=1))
        steps, going = np.nonzero(is_next)
        return going, [ids[steps], positions[steps]], self._step.results(steps)[0]

    def _exactly(self, batches: Sequence[Array]) -> list[Array]:
        """In double precision, so that the reference's own rounding counts for nothing."""
        exact = replace(self._traced, network=replace(self._traced.network, dtype=np.float64))
        size = max(_CHUNK_ELEMENTS // max(layer.size for layer in exact.network.layers), 1)
        starts = range(0, len(batches[0]), size)
        parts = (
            exact.results([x[start : start + size] for x in batches], False) for start in starts
        )
        return list(map(np.concatenate, zip(*parts, strict=True)))

    def _facts(self, variances: Reals) -> tuple[LayerFacts, ...]:
        """Layers that share a name count as one, with the last one's range."""
        found: dict[str, LayerFacts] = {}
        shares = variances / (variances.sum() or 1)
        for layer, seen, share in zip(
            self._traced.network.layers, self._ranges, shares, strict=True
        ):
            low, high = seen.span()
            if isinstance(layer.operation, ir.Input) and layer.operation.scaling:
                batch = self.batches[layer.operation.step]
                low, high = float(batch.min()), float(batch.max())
            earlier = found[layer.name].error or 0 if layer.name in found else 0
            found[layer.name] = LayerFacts(layer.name, low, high, float(earlier + share))
        return tuple(found.values())
