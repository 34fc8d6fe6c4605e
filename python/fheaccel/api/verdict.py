"""Which samples of a result are sound, and what to tell the user of the others."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fheaccel.graph.ops import THRESHOLD
from fheaccel.support.arrays import Array
from fheaccel.support.errors import RangeError

_MOST_NAMED = 8


@dataclass(frozen=True)
class Verdict:
    values: list[Array]  # Of each output, with the samples first, and before its finish.
    unsound: Array  # For each sample.
    culprits: list[int] | None = None  # Of those, the ones that did not only share a ciphertext.
    place: str = ""  # The first layer, or layers, at fault.
    state: Array | None = None  # That a simulation leaves for the next step.

    def error(self, results: Any) -> RangeError:
        where = f"at {self.place}, " if self.place else ""
        lost = np.flatnonzero(self.unsound).tolist()
        if self.culprits is None:
            who = f"at least one of {listed(lost)}, which share a ciphertext, is"
        else:
            who = f"{listed(self.culprits)} {'are' if self.culprits[1:] else 'is'}"
        mates = [each for each in lost if self.culprits and each not in self.culprits]
        spoiled = f", and {listed(mates)} shared the ciphertext" if mates else ""
        if self.place.endswith(THRESHOLD):
            cure = "compute its result in the clear, or use a smooth step such as a sigmoid"
            message = f"{where}{who} too near to be decided{spoiled}; {cure}"
            return RangeError(message, self.culprits, results)
        message = (
            f"{where}{who} outside the range that calibration found, so the result has blown up "
            f"or cannot be trusted{spoiled}; add inputs like it to the calibration data, and "
            "compile again"
        )
        return RangeError(message, self.culprits, results)


def listed(samples: Sequence[int]) -> str:
    more = f" and {len(samples) - _MOST_NAMED:,} more" * (len(samples) > _MOST_NAMED)
    return f"sample{'s' * (len(samples) > 1)} {', '.join(map(str, samples[:_MOST_NAMED]))}{more}"


def culprits(alarms: Array, width: int, copies: int) -> list[int] | None:
    """From each sample's alarm at each check in turn. An overflow raises the alarms of all that
    share its ciphertext, so from there on nothing can be told."""
    found: list[int] = []
    for first in range(0, len(alarms), width * copies):
        run = alarms[first : first + width * copies]
        sharing = [run, *(run[at : at + width] for at in range(0, len(run), width))]
        spoiled = np.any([each.all(axis=0) & (len(each) > 1) for each in sharing], axis=0)
        told = run[:, ~np.logical_or.accumulate(spoiled)].any(axis=1)
        if run.any() and not told.any():
            return None
        found += (first + np.flatnonzero(told)).tolist()
    return found
