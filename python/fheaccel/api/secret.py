"""The keys that encrypt and decrypt."""

from __future__ import annotations

import numbers
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fheaccel import _native as native
from fheaccel.api import origins
from fheaccel.api.ciphertext import Ciphertext
from fheaccel.api.gsw import GswCiphertext
from fheaccel.api.keyset import EvaluationKeys, any_rotations, general_plan, require_same_secret
from fheaccel.api.operators import Arrangement
from fheaccel.api.values import (
    Progress,
    as_integer,
    as_ranks,
    no_progress,
    require_type,
    require_within,
)
from fheaccel.devices import backends, keygen
from fheaccel.frontend.lower import arrays
from fheaccel.params import noise
from fheaccel.params.chain import Level
from fheaccel.params.parameters import Params
from fheaccel.passes.deviations import Noise
from fheaccel.rlwe import consent, encryption, flooding, keys
from fheaccel.schemes import gsw
from fheaccel.schemes.ckks import encoding
from fheaccel.schemes.ckks.noise import fresh, rescaling
from fheaccel.schemes.evaluation.evaluator import Value
from fheaccel.schemes.integers import encoding as integers
from fheaccel.support.arrays import (
    Array,
    as_numbers,
    as_residues,
    centred,
    checked_size,
    next_power_of_two,
)
from fheaccel.support.errors import InputError, ParameterError, RangeError
from fheaccel.support.interface import interface
from fheaccel.support.shortage import survives_shortage
from fheaccel.support.wiping import wiping

# Noise may take a value that is at its limit this far past it, as a share of the limit.
_TOLERANCE = 2.0**-6


@interface("decrypt encrypt encrypt_gsw evaluation_keys noise_budget params public_key")
@survives_shortage
class SecretKey:
    """A fresh secret, drawn from the operating system's randomness.

    Args:
        params: The encryption parameters.
        insecure: Consents to parameters from a file that are below 128-bit security.

    Attributes:
        params: Its encryption parameters.

    Raises:
        FheError: If that consent is needed, and not given.
    """

    def __init__(self, params: Params, *, insecure: bool = False) -> None:
        require_type(params, Params, "params")
        if params.is_foreign:
            cure = "make them with Params, or for a test pass insecure=True to SecretKey"
            consent.require_secure(params, insecure, "the file", cure)
        self.params = params
        self.secret_id = secrets.token_hex(16)
        self.secret = encryption.Secret.dense(params.chain, backends.host_ring(params.chain))

    @classmethod
    def restore(cls, params: Params, secret_id: str, coefficients: Array) -> SecretKey:
        key = cls.__new__(cls)
        key.params, key.secret_id = params, secret_id
        key.secret = encryption.Secret(params.chain, backends.host_ring(params.chain), coefficients)
        return key

    def __repr__(self) -> str:
        return f"SecretKey({self.params})"

    def encrypt(self, values: Any, slots: int | None = None) -> Ciphertext:
        """Encrypts an array, in as many ciphertexts as it needs.

        Args:
            values: Numbers in any shape. One number alone is a vector of one.
            slots: A power of two, by default the parameters'. Fewer bootstrap faster.

        Returns:
            The encrypted array, in no context yet.

        Raises:
            FheError: If a value is not finite, or is beyond `max_value` or `plain_modulus`.
        """
        return _encrypt(self, values, slots)

    def encrypt_gsw(self, bit: int) -> GswCiphertext:
        """Encrypts a bit in the ring GSW scheme, which is as large as two evaluation keys.

        Args:
            bit: 0 or 1.

        Returns:
            The encrypted bit.

        Raises:
            FheError: If it is anything else.
        """
        if not (isinstance(bit, numbers.Real | np.bool_) and bit in (0, 1)):
            raise InputError(f"a GSW ciphertext holds one bit; give 0 or 1, not {bit!r}")
        rows = self.secret.encrypt_gsw(int(bit == 1), gsw.shape(self.params))
        return GswCiphertext(self.params, self.secret_id, tuple(rows))

    @wiping
    def decrypt(
        self, ciphertext: Ciphertext, *, flood: float | None = None, signed: bool = False
    ) -> Any:
        """Decrypts an array. CKKS values get noise about as large as their own, without which one
        result would give the key away.

        Args:
            ciphertext: One of this key's.
            flood: For values that the server may come to see, the standard deviation of fresh noise
                to add. It hides the key only if it is far above the values' own error.
            signed: Whether exact integers are given nearest to zero, and not from 0 upward.

        Returns:
            A NumPy array of its shape, which is real unless something complex went in.

        Raises:
            RangeError: If a value was larger than declared, or outside the interval of `apply`.
            FheError: If the ciphertext is another key's, or its noise budget is exhausted.
        """
        x = self._own_value(ciphertext, "decrypt")
        deviation = self.deviation(x.level, x.slots, ciphertext.noise.deviation)
        flooding.check(flood, self.params, deviation)
        parts = [self.decrypt_slots(each) for each in (x, *ciphertext.others)]
        slots, positions = (
            np.concatenate(parts),
            ciphertext.layout.positions.reshape(ciphertext.shape),
        )
        if modulus := self.params.plain_modulus:
            return centred(slots[positions], modulus) if signed else slots[positions]
        largest, max_value = np.abs(slots).max(), self.params.max_value
        witnesses = ciphertext.witnesses
        failed = [y for y in witnesses if not y.holds(self.decrypt_slots(y.value, y.bound))]
        if any(each.ceiling for each in failed):
            raise RangeError(
                "the result cannot be trusted, because a value lay outside the interval of a "
                "function, or too near its threshold; give apply a wider interval"
            )
        if not largest <= max_value * (1 + _TOLERANCE):
            padding = np.abs(slots[positions]).max() <= max_value
            raise RangeError(
                f"the result {'in the unused slots ' if padding else ''}is too large for "
                f"max_value={max_value:g}, so it cannot be trusted; raise max_value, or scale the "
                "values down"
            )
        if largest > ciphertext.limit * (1 + _TOLERANCE) or failed:
            raise RangeError(
                "the result cannot be trusted, because an earlier value was larger than declared; "
                "raise max_value, or pass the largest magnitude as bootstrap(bound=...)"
            )
        covered = np.concatenate([flooding.covered(each, deviation, self.secret) for each in parts])
        values = covered[positions.ravel()]
        values = values if ciphertext.is_complex else values.real.copy()
        return flooding.flooded(values, flood, self.secret.ring).reshape(ciphertext.shape)[()]

    def noise_budget(self, ciphertext: Ciphertext) -> int:
        """Measures the noise of encrypted integers.

        Args:
            ciphertext: One of this key's.

        Returns:
            The bits by which the noise may still grow. At 0 the integers are lost.

        Raises:
            FheError: In CKKS, which has no budget.
        """
        x = self._own_value(ciphertext, "noise_budget")
        if not self.params.plain_modulus:
            raise ParameterError("CKKS has no noise budget, only precision; use Params.bgv or bfv")
        modulus, parts = self.params.plain_modulus, (x, *ciphertext.others)
        return max(int(min(integers.open_up(self.secret, y, modulus)[1] for y in parts)), 0)

    def public_key(self) -> PublicKey:
        """Makes a key with which others can encrypt for this one.

        Returns:
            The public key.
        """
        top = self.params.chain.basis(self.params.levels[-1].bits)
        return PublicKey(self.params, self.secret_id, self.secret.public_key(top), _is_own=True)

    def evaluation_keys(
        self, rotations: Iterable[int] | str = (), ranks: int = 1
    ) -> EvaluationKeys:
        """Makes keys for products, conjugation, rotations and, if it is enabled, bootstrapping.

        Args:
            rotations: Those to make keys for, or "any" for a small set that serves every rotation
                and every array operation.
            ranks: They serve one device, and also every dataflow in a group of this size.

        Returns:
            The keys, for a `Context`.

        Raises:
            FheError: If they would not fit the memory.
        """
        if isinstance(rotations, str) and rotations == "any":
            rotations = any_rotations(self.params)
        if isinstance(rotations, str) or not isinstance(rotations, Iterable):
            raise InputError(f'rotations is {rotations!r}; give "any", or a list such as [1, -3]')
        steps = tuple(dict.fromkeys(as_integer(step, "a rotation") for step in rotations))
        ranks = as_ranks(ranks)
        made = self.switch_keys(general_plan(self.params, steps, ranks), no_progress)
        return EvaluationKeys(self.params, self.secret_id, made, steps, ranks)

    def switch_keys(
        self, plan: keys.KeyPlan, progress: Progress, device: str = "cpu"
    ) -> dict[str, keys.SwitchKey]:
        total = keys.stored_bytes(plan.values(), self.params.log_n)
        backends.require_memory("cpu", total, "the keys")
        return dict(self.make_keys(plan, progress, device))

    def make_keys(
        self, plan: keys.KeyPlan, progress: Progress, device: str
    ) -> Iterator[tuple[str, keys.SwitchKey]]:
        consent.require_safe_keys(plan, self.params, "the spec")
        done, total = 0, keys.stored_bytes(plan.values(), self.params.log_n)
        for count, (name, key) in enumerate(keygen.switch_keys(self.secret, plan, device), 1):
            done += keys.stored_bytes([key.shape], self.params.log_n)
            progress(done / total, f"key {count} of {len(plan)}")
            yield name, key

    def _own_value(self, ciphertext: Ciphertext, call: str) -> Value:
        require_type(ciphertext, Ciphertext, f"the argument of {call}")
        require_same_secret(ciphertext, self, "the ciphertext and this key")
        return ciphertext.whole().value

    def encrypt_slots(self, slots: Array, level: Level, stride: int = 1) -> Value:
        """Expanding a ciphertext that has a stride multiplies its values by that."""
        plaintext = _encode(self.params, self.secret.ring, slots / stride, level)
        return Value(
            self.secret.encrypt_plaintext(plaintext, stride), level, len(slots), noise.FRESH
        )

    @wiping
    def decrypt_slots(self, x: Value, largest: float = 0.0) -> Array:
        if self.params.plain_modulus:
            return integers.decrypt(self.secret, x, self.params.plain_modulus)
        largest = max(largest, self.params.max_value)
        return encoding.decrypt(self.secret, x.data, x.level, x.slots, largest)

    def deviation(self, level: Level, slots: int, stated: float) -> float:
        """Of a result's noise. Whatever is stated, there is that of getting to the level."""
        if self.params.plain_modulus:
            return 0.0
        if level == self.params.levels[-1]:
            return max(stated, fresh(level, slots))
        return max(stated, rescaling(self.params, level, slots))


@interface("encrypt params")
@dataclass(frozen=True, eq=False, repr=False)
@survives_shortage
class PublicKey:
    """Encrypts, and can do nothing else. Made by `SecretKey.public_key`.

    Attributes:
        params: Its encryption parameters.
    """

    params: Params
    secret_id: str
    pair: encryption.Pair
    _is_own: bool = field(default=False, metadata={"stored": False})  # Not from a file.

    def __repr__(self) -> str:
        return f"PublicKey({self.params})"

    def encrypt(
        self, values: Any, slots: int | None = None, *, insecure: bool = False
    ) -> Ciphertext:
        """Encrypts an array, as `SecretKey.encrypt` does.

        Args:
            values: Numbers in any shape.
            slots: A power of two, by default the parameters'.
            insecure: Consents to a key from a file that is below 128-bit security.

        Returns:
            The encrypted array.

        Raises:
            FheError: If a value is out of range, or that consent is needed and not given.
        """
        if not self._is_own:
            cure = "ask for a secure one, or for a test pass insecure=True to encrypt"
            consent.require_secure(self.params, insecure, f"the key{origins.cite(self)}", cure)
        return _encrypt(self, values, slots)

    def encrypt_slots(self, slots: Array, level: Level) -> Value:
        plaintext = _encode(self.params, self.pair[0].ring, slots, level)
        pair = encryption.encrypt_with_public_key(self.pair, plaintext)
        bits = noise.public_key(self.params.log_n, bool(self.params.chain.special))
        return Value(pair, level, len(slots), bits)


def _encrypt(key: SecretKey | PublicKey, values: Any, slots: int | None) -> Ciphertext:
    params = key.params
    slots = params.slots if slots is None else as_integer(slots, "slots")
    # Integers have a second row.
    most = params.slots << (params.plain_modulus > 2)
    if slots != next_power_of_two(slots) or slots > most:
        raise InputError(f"slots is {slots}; use a power of two from 1 to {most}")
    modulus, top = params.plain_modulus, params.levels[-1]
    array = np.atleast_1d(
        as_residues(values, modulus, "the input", False)
        if modulus
        else as_numbers(values, "the input")
    )
    require_within(array, params.max_value, "the input")
    layout, arrangement = arrays.fresh(checked_size(array.shape), slots), None
    if array.ndim > 1 or layout.ciphertexts > 1:
        arrangement = Arrangement(array.shape, layout.positions)
        needed = 8 * layout.ciphertexts * len(params.chain.basis(top.bits)) << params.log_n
        backends.require_memory("cpu", needed, "the encrypted array")
    value, *others = (key.encrypt_slots(row, top) for row in layout.place(array.ravel()))
    deviation = 0.0
    if not params.plain_modulus:
        is_public = isinstance(key, PublicKey)
        deviation = (
            rescaling(params, value.level, slots) if is_public else fresh(value.level, slots)
        )
    own = Noise(deviation, deviation, secrets.randbits(62))
    facts = min(array.size, slots), np.iscomplexobj(array), params.max_value, own
    return Ciphertext(params, key.secret_id, value, *facts, (), True, arrangement, tuple(others))


def _encode(params: Params, ring: native.Ring, slots: Array, level: Level) -> native.Poly:
    if params.plain_modulus:
        return integers.encode(params, ring, slots, level)
    return encoding.encode(ring, params.chain.basis(level.bits), slots, level.scale)
