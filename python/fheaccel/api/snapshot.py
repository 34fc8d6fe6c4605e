"""Where a long evaluation stands."""

from __future__ import annotations

from dataclasses import dataclass

from fheaccel.compiler.executor import Ports
from fheaccel.core.params import Params
from fheaccel.schemes.evaluation.evaluator import Value


@dataclass(frozen=True, eq=False)
class Snapshot:
    params: Params
    inputs: str  # The digest of the batch.
    results: tuple[Ports, ...] = ()  # Of the samples that are finished.
    step: int = 0  # The next, in the sample after those.
    live: tuple[tuple[int, Value], ...] = ()  # Each with the step that made it.
