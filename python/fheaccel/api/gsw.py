"""Encrypted bits that choose between ciphertexts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from fheaccel.api import witness
from fheaccel.api.ciphertext import Ciphertext, common_context, require_context, with_noise
from fheaccel.api.engine import Engine
from fheaccel.api.keyset import require_same_secret
from fheaccel.api.values import require_type
from fheaccel.graph import operations, ops
from fheaccel.params.parameters import Params
from fheaccel.passes import deviations
from fheaccel.passes.deviations import Noise
from fheaccel.rlwe import keys
from fheaccel.schemes import gsw
from fheaccel.schemes.evaluation.switching import Switcher
from fheaccel.support.digest import digest
from fheaccel.support.errors import InputError
from fheaccel.support.interface import interface
from fheaccel.support.shortage import survives_shortage

if TYPE_CHECKING:
    from fheaccel.api.context import Context


@interface("params select to")
@dataclass(frozen=True, eq=False, repr=False)
@survives_shortage
class GswCiphertext:
    """A bit, made by `SecretKey.encrypt_gsw`. Its products with ciphertexts take no level.

    `bit * x` is `x` if the bit is 1, and otherwise zeros.

    Attributes:
        params: Its encryption parameters.
    """

    __array_ufunc__ = None  # It makes its own products.

    params: Params
    secret_id: str
    rows: tuple[keys.SwitchKey, ...]
    _placed: tuple[Engine, Switcher] | None = field(default=None, metadata={"stored": False})

    def to(self, context: Context) -> GswCiphertext:
        """Keeps it on a context's device, instead of copying it there at each use.

        Args:
            context: One with the same secret's keys.

        Returns:
            The same bit.

        Raises:
            FheError: If the context has another secret's keys.
        """
        return self.placed_in(require_context(context))

    def __mul__(self, x: Ciphertext) -> Ciphertext:
        """The external product: `x` if the bit is 1, and otherwise zeros."""
        require_type(x, Ciphertext, "what a GSW ciphertext multiplies")
        require_same_secret(self, x, "the operands")
        placed = self.placed_in(common_context([x], self._placed and self._placed[0]))
        return x.with_parts([placed._select([part]) for part in x.parts()])

    __rmul__ = __mul__

    def select(self, if_one: Ciphertext, if_zero: Ciphertext) -> Ciphertext:
        """Chooses between two arrays, as a multiplexer does.

        Args:
            if_one: The result if the bit is 1.
            if_zero: The result if it is 0.

        Returns:
            One of the two, at the lower of their levels.

        Raises:
            FheError: If they are of another secret, or their shapes do not broadcast.
        """
        for name, x in ("if_one", if_one), ("if_zero", if_zero):
            require_type(x, Ciphertext, name)
        require_same_secret(self, if_one, "the operands")
        context = common_context([if_one, if_zero], self._placed and self._placed[0])
        placed = self.placed_in(context)
        return if_one.placed_in(context).paired(if_zero, lambda *x: placed._select(x), pads=True)

    def __bool__(self) -> bool:
        raise InputError("an encrypted bit cannot decide a branch; use its select method")

    def __repr__(self) -> str:
        return f"GswCiphertext({self._placed[0].device if self._placed else 'no context'})"

    @property
    def fingerprint(self) -> str:
        return digest([row.seed for row in self.rows])

    def _select(self, operands: Sequence[Ciphertext]) -> Ciphertext:
        assert self._placed
        context, rows = self._placed
        ev = context.evaluator
        operands, level = [x.placed_in(context) for x in operands], min(x.level for x in operands)
        with context.working("select"):
            first, *rest = (operations.lower(ev, x.value, level) for x in operands)
            value = gsw.select(ev, rows, first, rest[0] if rest else None)
        histories = [x.history for x in operands]
        return replace(
            operands[0],
            value=value,
            length=max(map(len, operands)),
            is_clean=all(x.is_clean for x in operands),
            is_complex=any(x.is_complex for x in operands),
            limit=with_noise(max(x.limit for x in operands), value, self.params),
            history=digest([self.fingerprint, histories]) if context.keeps_histories else "",
            noise=self._noise_after(operands, level),
            witnesses=witness.merged(x.witnesses for x in operands),
        )

    def _noise_after(self, operands: Sequence[Ciphertext], level: int) -> Noise:
        """That of a sum, and of a key switch."""
        if self.params.plain_modulus:
            return operands[0].noise
        noises = [(x.noise, x.level) for x in operands]
        return deviations.after(self.params, ops.Conjugate(), noises, level, operands[0].slots)

    def placed_in(self, context: Engine) -> GswCiphertext:
        if self._placed and self._placed[0] is context:
            return self
        peers, what = context.peers, "the GSW ciphertext and the context's keys"
        peers.together("to", lambda: require_same_secret(self, context.label, what))
        cure = "encrypt once, then load one file on every rank or use group.broadcast"
        peers.agree("to", {"ciphertexts": self.fingerprint}, cure)
        return replace(self, _placed=(context, gsw.place(context.evaluator, self.rows)))
