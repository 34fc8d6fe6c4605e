"""Ring-LWE encryption and key generation: the only code that touches a secret."""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from fheaccel import _native as native
from fheaccel._native import Poly, Term
from fheaccel.core import keys, security
from fheaccel.core.arrays import Array
from fheaccel.core.chain import Basis, Chain

SEED_BYTES = 32

# (c0, c1), which decrypts to c0 + c1 * secret.
Pair: TypeAlias = Sequence[Poly]


def _fresh_seed() -> bytes:
    return secrets.token_bytes(SEED_BYTES)


def _error(ring: native.Ring, basis: Basis) -> Poly:
    return native.sample_small(ring, basis, _fresh_seed(), security.gaussian_thresholds())


def _ternary(ring: native.Ring, basis: Basis) -> Poly:
    return native.sample_small(ring, basis, _fresh_seed(), security.TERNARY_THRESHOLDS)


def _sum(ring: native.Ring, basis: Basis, *terms: Term) -> Poly:
    return native.sum_products(ring, basis, [terms])[0]


class Secret:
    def __init__(self, chain: Chain, ring: native.Ring, coefficients: Array) -> None:
        self.chain, self.ring, self.coefficients = chain, ring, coefficients
        basis = tuple(range(len(chain.primes)))
        (self.poly,) = native.from_coefficients(ring, basis, coefficients[None])
        self._negated = _sum(ring, basis, Term(self.poly, -1))

    @staticmethod
    def dense(chain: Chain, ring: native.Ring) -> Secret:
        residues = native.inverse_ntt(_ternary(ring, (0,))).residues()[0]
        return Secret(chain, ring, ((residues + 1) % chain.primes[0]).astype(np.int8) - 1)

    @staticmethod
    def ephemeral(chain: Chain, ring: native.Ring) -> Secret:
        system = secrets.SystemRandom()
        coefficients = np.zeros(1 << chain.log_n, np.int8)
        for position in system.sample(range(len(coefficients)), security.EPHEMERAL_WEIGHT):
            coefficients[position] = system.choice((-1, 1))
        return Secret(chain, ring, coefficients)

    def encrypt(self, basis: Basis, message: Sequence[Term], seed: bytes, stream: int) -> Pair:
        """The second half is that stream of the seed."""
        mask = native.sample_uniform(self.ring, basis, seed, stream)
        error = _error(self.ring, basis)
        return _sum(self.ring, basis, Term(mask, self._negated), Term(error), *message), mask

    def encrypt_plaintext(self, plaintext: Poly) -> Pair:
        return self.encrypt(tuple(plaintext.basis), [Term(None, plaintext)], _fresh_seed(), 0)

    def decrypt(self, pair: Pair, basis: Basis) -> Poly:
        c0, c1 = (poly.select(basis).to(self.ring) for poly in pair)
        return _sum(self.ring, basis, Term(c0), Term(c1, self.poly))

    def public_key(self, basis: Basis) -> Pair:
        """With any first special prime, which encryption divides out with most of the noise."""
        special = self.chain.special_basis(min(len(self.chain.special), 1))
        return self.encrypt(basis + special, [], _fresh_seed(), 0)

    def switch_keys(self, plan: keys.KeyPlan) -> Iterator[tuple[str, keys.SwitchKey]]:
        ephemeral = Secret.ephemeral(self.chain, self.ring)
        for name, shape in plan.items():
            purpose, ranks = keys.parse(name)
            # The secret that it is encrypted under, and the one that it replaces.
            new, old = self, Term(self.poly, 1, keys.galois_of(purpose))
            factors = [self.chain.gadget(digit, ranks) for digit in shape.digits]
            if purpose == keys.RELINEARISE:
                old = Term(self.poly, self.poly)
            elif purpose == keys.TO_EPHEMERAL:
                new = ephemeral
            elif keys.is_raising(purpose):
                old = Term(ephemeral.poly, 1, keys.galois_of(purpose))
                special = self.chain.special_basis(len(self.chain.special))
                factors = [self.chain.modulus({*shape.basis} & {*special})]
            yield name, new._switch_key(_sum(self.ring, shape.basis, old), shape, factors)

    def encrypt_gsw(self, message: int, shape: keys.KeyShape) -> list[keys.SwitchKey]:
        """The rows of a ring GSW ciphertext are keys: from the message, and it times the secret."""
        factors = [self.chain.gadget(digit, 1) for digit in shape.digits]
        rows = (_sum(self.ring, shape.basis, Term(x, message)) for x in (None, self.poly))
        return [self._switch_key(row, shape, factors) for row in rows]

    def _switch_key(
        self, old: Poly, shape: keys.KeyShape, factors: Sequence[int]
    ) -> keys.SwitchKey:
        seed = _fresh_seed()
        bodies = {
            digit: self.encrypt(shape.basis, [Term(old, factor)], seed, digit)[0]
            for digit, factor in zip(shape.digits, factors, strict=True)
        }
        return keys.SwitchKey.in_memory(shape, seed, bodies)


def encrypt_with_public_key(public_key: Pair, plaintext: Poly) -> Pair:
    ring, basis = plaintext.ring, tuple(plaintext.basis)
    extended = tuple(public_key[0].basis)
    blind = _ternary(ring, extended)
    sums = [[Term(half.to(ring), blind), Term(_error(ring, extended))] for half in public_key]
    zero = native.sum_products(ring, extended, sums)
    c0, c1 = zero if extended == basis else native.mod_switch(zero, extended, basis)
    return _sum(ring, basis, Term(c0), Term(None, plaintext)), c1
