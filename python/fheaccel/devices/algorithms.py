"""The ways to take a matrix product that accelerators' papers differ in."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

# Baby steps share nothing; share one ModUp; or also put off their ModDowns until the end.
Hoisting: TypeAlias = Literal["none", "single", "double"]


@dataclass(frozen=True)
class Algorithms:
    hoisting: Hoisting | None = None  # By default the fastest.
    # ARK's two. Each baby step is made from the one before, so that they all have one key.
    minimum_keys: bool = False
    # A plaintext is kept on the fewest limbs, and extended to the others at each use.
    limb_extension: bool = False
