"""A network with what its client does first, and its calibration data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fheaccel.frontend import ends, evaluation, ir
from fheaccel.frontend.client_steps import ClientSteps
from fheaccel.frontend.fusion import fuse
from fheaccel.graph.preparation import MASK
from fheaccel.support.arrays import Array


@dataclass(frozen=True)
class Traced:
    network: ir.Network
    client: ClientSteps
    batches: list[Array]  # The calibration data, for each argument.
    has_keywords: bool = False  # Whether its arguments are given by name.
    absent: tuple[str, ...] = ()  # The model's other arguments, which a later input must not have.
    step: Traced | None = None  # A language model's, for each further token.

    @staticmethod
    def of(network: ir.Network, client: ClientSteps, batches: list[Array]) -> Traced:
        """From an importer's network."""
        scaled = ends.with_scaled_inputs(ends.with_finished_outputs(network), batches)
        return Traced(fuse(scaled), client, batches)

    def inputs(self, chosen: slice | Array) -> list[Array]:
        """Of the network's input layers, for some of the samples."""
        return self.prepared([batch[chosen] for batch in self.batches])

    def strayed(self, count: int, kept: int, most: float) -> list[Array]:
        """Evenly spaced rows, again and again. After the first `kept`, each number moves at random,
        by up to `most` of its deviations. Whole numbers may be indices, and stay in their range."""
        rows, random = len(self.batches[0]), np.random.default_rng(0)
        chosen = np.resize(np.linspace(0, rows - 1, min(count, rows)).astype(int), count)
        samples = [batch[chosen] for batch in self.batches]
        for index, argument in enumerate(self.client.preparation([]).arguments):
            if argument.kind != MASK and count > kept:
                x = samples[index] = samples[index].astype(np.float64)
                deviations = x.std(axis=0) if rows > 1 else np.abs(x[0])
                sizes = most * random.uniform(0, 1, (count - kept, *[1] * (x.ndim - 1)))
                moved = x[kept:] + sizes * deviations * random.standard_normal(x[kept:].shape)
                indices = np.clip(np.rint(moved), x.min(axis=0), x.max(axis=0))
                x[kept:] = np.where((x % 1).any(axis=0), moved, indices)
        return samples

    def results(self, batches: Sequence[Array], is_finished: bool = True) -> list[Array]:
        values = evaluation.run(self.network, self.prepared(batches))
        return [each.result(values, is_finished) for each in self.network.outputs]

    def prepared(self, batches: Sequence[Array]) -> list[Array]:
        inputs = self.network.inputs.values()
        sent = zip(
            inputs, self.client.preparation([x.step for x in inputs]).run(batches), strict=True
        )
        return [each.scaling.apply(x) if each.scaling else x for each, x in sent]
