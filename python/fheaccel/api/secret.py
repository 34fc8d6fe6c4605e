"""The keys that encrypt and decrypt."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fheaccel import _native as native
from fheaccel.api.ciphertext import Ciphertext
from fheaccel.api.keyset import EvaluationKeys, general_plan, require_same_secret
from fheaccel.api.values import (
    Progress,
    as_integer,
    as_ranks,
    as_vector,
    no_progress,
    padded,
    require_type,
    require_within,
)
from fheaccel.core import devices, keygen, keys, rlwe
from fheaccel.core.arrays import Array, next_power_of_two
from fheaccel.core.errors import InputError, RangeError
from fheaccel.core.params import Params
from fheaccel.schemes.ckks import encoding
from fheaccel.schemes.evaluation.evaluator import Value

# Noise may take a value that is at its limit this far past it, as a share of the limit.
_TOLERANCE = 2.0**-6


class SecretKey:
    """A fresh secret, drawn from the operating system's randomness."""

    def __init__(self, params: Params) -> None:
        require_type(params, Params, "params")
        self.params = params
        self._secret_id = secrets.token_hex(16)
        self._secret = rlwe.Secret.dense(params._chain, devices.host_ring(params._chain))

    @classmethod
    def _restore(cls, params: Params, secret_id: str, coefficients: Array) -> SecretKey:
        key = cls.__new__(cls)
        key.params, key._secret_id = params, secret_id
        key._secret = rlwe.Secret(params._chain, devices.host_ring(params._chain), coefficients)
        return key

    def __repr__(self) -> str:
        return f"SecretKey({self.params})"

    def encrypt(self, values: Any, slots: int | None = None) -> Ciphertext:
        """Real or complex values, padded with zeros to `slots`: a power of two, by default all."""
        return _encrypt(self, self._secret.ring, self._secret.encrypt_plaintext, values, slots)

    def decrypt(self, ciphertext: Ciphertext) -> Array:
        """The values, real unless something complex went in."""
        require_type(ciphertext, Ciphertext, "the argument of decrypt")
        require_same_secret(ciphertext, self, "the ciphertext and this key")
        slots = self._decrypt_slots(ciphertext._whole()._value)
        largest, max_value = np.abs(slots).max(), self.params.max_value
        if not largest <= max_value * (1 + _TOLERANCE):
            padding = np.abs(slots[: len(ciphertext)]).max() <= max_value
            raise RangeError(
                f"the result {'in the unused slots ' if padding else ''}reaches {largest:.6g}, "
                f"too large for max_value={max_value:g}, so it cannot be trusted; raise max_value, "
                "or scale the values down"
            )
        if largest > ciphertext._limit * (1 + _TOLERANCE):
            raise RangeError(
                "the result is larger than the bound of an earlier bootstrap allows, so it cannot "
                "be trusted; pass the largest magnitude as bootstrap(bound=...)"
            )
        values = slots[: len(ciphertext)]
        return values.copy() if ciphertext._is_complex else values.real.copy()

    def public_key(self) -> PublicKey:
        top = self.params._chain.basis(self.params._levels[-1].bits)
        return PublicKey(self.params, self._secret_id, self._secret.public_key(top))

    def evaluation_keys(self, rotations: Iterable[int] = (), ranks: int = 1) -> EvaluationKeys:
        """Keys for products, conjugation, these rotations and, if enabled, bootstrapping.

        They serve one device, and with `ranks` also every dataflow in a group of that size.
        """
        if not isinstance(rotations, Iterable):
            raise InputError(f"rotations must be a list, such as [1, -3], not {rotations!r}")
        steps = tuple(dict.fromkeys(as_integer(step, "a rotation") for step in rotations))
        ranks = as_ranks(ranks)
        made = self._switch_keys(general_plan(self.params, steps, ranks), no_progress)
        return EvaluationKeys(self.params, self._secret_id, made, steps, ranks)

    def _switch_keys(
        self, plan: keys.KeyPlan, progress: Progress, device: str = "cpu"
    ) -> dict[str, keys.SwitchKey]:
        total = keys.stored_bytes(plan.values(), self.params.log_n)
        devices.require_memory("cpu", total, "the keys")
        return dict(self._make_keys(plan, progress, device))

    def _make_keys(
        self, plan: keys.KeyPlan, progress: Progress, device: str
    ) -> Iterator[tuple[str, keys.SwitchKey]]:
        done, total = 0, keys.stored_bytes(plan.values(), self.params.log_n)
        for count, (name, key) in enumerate(keygen.switch_keys(self._secret, plan, device), 1):
            done += keys.stored_bytes([key.shape], self.params.log_n)
            progress(done / total, f"key {count} of {len(plan)}")
            yield name, key

    def _decrypt_slots(self, x: Value) -> Array:
        return encoding.decrypt(self._secret, x.data, x.level, x.slots, self.params.max_value)


@dataclass(frozen=True, eq=False, repr=False)
class PublicKey:
    """Encrypts, and can do nothing else. Made by `SecretKey.public_key`."""

    params: Params
    _secret_id: str
    _pair: rlwe.Pair

    def __repr__(self) -> str:
        return f"PublicKey({self.params})"

    def encrypt(self, values: Any, slots: int | None = None) -> Ciphertext:
        """As `SecretKey.encrypt`."""

        def encrypt_plaintext(plaintext: native.Poly) -> rlwe.Pair:
            return rlwe.encrypt_with_public_key(self._pair, plaintext)

        return _encrypt(self, self._pair[0].ring, encrypt_plaintext, values, slots)


def _encrypt(
    key: SecretKey | PublicKey,
    ring: native.Ring,
    encrypt_plaintext: Callable[[native.Poly], rlwe.Pair],
    values: Any,
    slots: int | None,
) -> Ciphertext:
    params = key.params
    slots = params.slots if slots is None else as_integer(slots, "slots")
    if slots != next_power_of_two(slots) or slots > params.slots:
        raise InputError(f"slots is {slots}; use a power of two from 1 to {params.slots}")
    vector = as_vector(values, slots, "the input")
    require_within(vector, params.max_value, "the input")
    level = params._levels[-1]
    basis = params._chain.basis(level.bits)
    pair = encrypt_plaintext(encoding.encode(ring, basis, padded(vector, slots), level.scale))
    value, is_complex = Value(pair, level, slots), np.iscomplexobj(vector)
    return Ciphertext(params, key._secret_id, value, vector.size, is_complex, params.max_value)
