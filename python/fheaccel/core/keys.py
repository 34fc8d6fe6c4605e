"""Public key material, and the plans that say which of it to make."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeAlias

from fheaccel import _native as native
from fheaccel.core.chain import Basis, Chain

RELINEARISE = "relinearise"
TO_EPHEMERAL = "to-ephemeral"
FROM_EPHEMERAL = "from-ephemeral"
_GALOIS_PREFIX = "galois-"


def rotation_galois(steps: int, log_n: int) -> int:
    return pow(5, steps, 2 << log_n)


def conjugation_galois(log_n: int) -> int:
    return (2 << log_n) - 1


def automorphism_key(galois: int) -> str:
    return f"{_GALOIS_PREFIX}{galois}"


def galois_of(key_name: str) -> int:
    """The automorphism that a key undoes; 1 for the keys that only change the secret."""
    return int(key_name.removeprefix(_GALOIS_PREFIX)) if key_name.startswith(_GALOIS_PREFIX) else 1


@dataclass(frozen=True)
class KeyShape:
    """The primes and digits that a key covers, which are only those of its uses."""

    basis: Basis
    digits: tuple[int, ...]

    @staticmethod
    def serving(chain: Chain, basis: Basis) -> KeyShape:
        decomposition = chain.decompose(basis)
        return KeyShape(decomposition.extended, decomposition.indices)

    def __or__(self, other: KeyShape) -> KeyShape:
        return KeyShape(
            tuple(sorted({*self.basis, *other.basis})), tuple(sorted({*self.digits, *other.digits}))
        )


KeyPlan: TypeAlias = dict[str, KeyShape]


def stored_bytes(shapes: Iterable[KeyShape], log_n: int) -> int:
    """With a seed for each uniform half. In use, keys take twice this."""
    return sum(len(shape.basis) * len(shape.digits) for shape in shapes) * 4 << log_n


@dataclass(frozen=True)
class SwitchKey:
    """Digit j is (b, a) with b + a * new = error + old on the digit's primes, + 0 elsewhere.

    `a` is stream j of the seed. `body` gives each b, from memory or from a file.
    """

    shape: KeyShape
    seed: bytes
    body: Callable[[int], native.Poly]

    def expand(self, ring: native.Ring) -> dict[int, tuple[native.Poly, native.Poly]]:
        return {
            digit: (
                self.body(digit).to(ring),
                native.sample_uniform(ring, self.shape.basis, self.seed, digit),
            )
            for digit in self.shape.digits
        }
