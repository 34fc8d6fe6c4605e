"""Ring GSW. Its rows are two switching keys, so the external product is a key switch of both halves
of a ciphertext. That adds a key switch's noise, whatever the ciphertext had, and takes no level."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import or_

from fheaccel._native import Term
from fheaccel.devices.dataflows import Flow, Work
from fheaccel.params import noise
from fheaccel.params.chain import Basis
from fheaccel.params.parameters import Params
from fheaccel.rlwe import keys
from fheaccel.schemes.evaluation.encrypted import EncryptedEvaluator
from fheaccel.schemes.evaluation.evaluator import Value
from fheaccel.schemes.evaluation.switching import Switcher
from fheaccel.schemes.integers.arithmetic import Integers

_ROWS = ("message", "message-times-secret")


def shape(params: Params) -> keys.KeyShape:
    """That which serves every level."""
    splits = (params.chain.decompose(params.chain.basis(level.bits)) for level in params.levels)
    return reduce(or_, (keys.KeyShape(split.extended, split.indices) for split in splits))


def place(ev: EncryptedEvaluator, rows: Sequence[keys.SwitchKey]) -> Switcher:
    """This rank's share, on its device."""
    flows = (_flow(ev, ev.chain.basis(level.bits)) for level in ev.params.levels)
    share = reduce(or_, (flow.key_share(ev.rank) for flow in flows))
    held = {name: row.part(share) for name, row in zip(_ROWS, rows, strict=True)}
    return Switcher(ev.ring, held, ev.switcher.link)


def select(ev: EncryptedEvaluator, bit: Switcher, x: Value, other: Value | None) -> Value:
    """other + bit * (x - other), of operands at one level. Without the other it is the external
    product. Whichever is not chosen cancels, noise and all."""
    flow, others = _flow(ev, basis := ev.basis_of(x)), [other] if other else []
    changes = ([Term(x.data[half]), *(Term(y.data[half], -1) for y in others)] for half in range(2))
    uses = [(half, name, 0) for half, name in zip(ev.lift(flow, [*changes]), _ROWS, strict=True)]
    special = ev.chain.modulus(flow.split.special)
    addends = [[Term(y.data[half], special) for y in others] for half in range(2)]
    chosen = replace(x, data=bit.switch(flow, uses, lambda: addends, basis))
    if not ev.params.plain_modulus:
        return chosen
    integers, before = Integers(ev), max(y.noise for y in (x, *others))
    return integers.checked(chosen, noise.total(before, integers.key_switch_noise(x.level) + 1))


def _flow(ev: EncryptedEvaluator, basis: Basis) -> Flow:
    """One that takes the digits of a single device."""
    return ev.policy.transform_flows(ev.chain, basis, ev.team, Work(2, 2, 2), 0)[0]
