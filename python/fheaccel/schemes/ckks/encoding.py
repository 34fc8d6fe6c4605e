"""Between slot values and polynomials."""

from __future__ import annotations

import numpy as np

from fheaccel import _native as native
from fheaccel.core.arrays import Array
from fheaccel.core.chain import Basis, Chain, Level
from fheaccel.core.rlwe import Pair, Secret

# Decryption reads only enough limbs to tell a valid message from garbage by this many bits.
_SPARE_BITS = 60


def encode(ring: native.Ring, basis: Basis, values: Array, scale: float) -> native.Poly:
    return native.encode(ring, basis, values[None], scale)[0]


def decrypt(secret: Secret, pair: Pair, level: Level, slots: int, max_value: float) -> Array:
    chain = secret.chain
    basis = chain.basis(level.bits)
    while chain.modulus(basis[:-1]) > level.scale * max_value * 2.0**_SPARE_BITS:
        basis = basis[:-1]
    residues = native.inverse_ntt(secret.decrypt(pair, basis)).residues()
    # A message of fewer slots lies in a subring; the other coefficients hold only noise.
    residues = residues[:, :: residues.shape[1] // (2 * slots)]
    return native.coefficients_to_slots(_centred(chain, basis, residues) / level.scale)


def _centred(chain: Chain, basis: Basis, residues: Array) -> Array:
    """Garner's algorithm with signed digits, so that a small integer has zeros above it."""
    primes = [chain.primes[index] for index in basis]
    rest = list(residues.astype(np.int64))
    values, place = np.zeros(residues.shape[1]), 1.0
    for i, prime in enumerate(primes):
        digit = (rest[i] + prime // 2) % prime - prime // 2
        for j in range(i + 1, len(primes)):
            rest[j] = (rest[j] - digit) * pow(prime, -1, primes[j]) % primes[j]
        values += digit * place
        place *= prime
    return values
