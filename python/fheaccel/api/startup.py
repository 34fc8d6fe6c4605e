"""Starts an engine: the ranks agree on their keys, take devices, and each gets its share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fheaccel.api import origins
from fheaccel.api.group import Group
from fheaccel.api.keyset import EvaluationKeys
from fheaccel.api.values import require_type
from fheaccel.devices import backends, dataflows, machines
from fheaccel.devices.dataflows import Policy
from fheaccel.devices.ranks import scatter, seating
from fheaccel.devices.ranks.peers import Peers
from fheaccel.rlwe import keys
from fheaccel.schemes.evaluation.encrypted import EncryptedEvaluator
from fheaccel.schemes.evaluation.switching import Switcher
from fheaccel.support.digest import digest
from fheaccel.support.errors import MismatchError

MAKE_ONCE = "make them once, then load one file on every rank or pass None on all but rank 0"


def resolve_group(group: Group | None) -> Group:
    if group is None:
        return Group(Peers())
    require_type(group, Group, "group")
    return group


def require_on_rank_0(group: Group, value: Any, kind: type, what: str) -> None:
    if value is not None or group.rank == 0:
        require_type(value, kind, what)


def everywhere(group: Group, call: str, own: Any) -> Any:
    """`own`, or on the ranks that have none, rank 0's."""
    if not any(group.peers.gather(call, own is None)):
        return own
    received = group.broadcast(own)
    return received if own is None else own


class Startup:
    def __init__(
        self,
        call: str,
        own: EvaluationKeys | None,
        group: Group,
        keyswitch: str,
        kernels: str = backends.DEFAULT_KERNELS,
    ) -> None:
        self._call, self._keys, self.peers = call, own, group.peers
        self._kernels = kernels

        def check() -> None:
            require_on_rank_0(group, own, EvaluationKeys, "keys")
            dataflows.check_keyswitch(keyswitch)
            backends.check_kernels(kernels)

        self.peers.together(call, check)
        self.peers.agree(call, {"dataflows": keyswitch}, "give them all the same keyswitch")
        self.peers.agree(call, {"kernels": kernels}, "give them all the same kernels")
        facts = {"parameters": own and digest(own.params), "keys": own and own.fingerprint}
        self.peers.agree(call, facts, MAKE_ONCE)
        self.label: EvaluationKeys = everywhere(group, call, own and own.label())
        self.policy = Policy(
            group.size, keyswitch, machine=machines.CPUS if group.size > 1 else None
        )

    def require_ranks(self, remake: str) -> None:
        made_for, policy = self.label.ranks, self.policy
        if policy.may_aggregate and made_for != policy.ranks:
            raise MismatchError(
                f"the keys{origins.cite(self.label)} were made for {made_for} "
                f"rank{'s' * (made_for > 1)}, and keyswitch={policy.keyswitch!r} needs them for "
                f"this group's {policy.ranks}; {remake} with ranks={policy.ranks}, or choose "
                "keyswitch='input-broadcast'"
            )

    def evaluator(self, seat: seating.Seat, shares: Sequence[keys.KeyPlan]) -> EncryptedEvaluator:
        """`shares` has each rank's keys."""
        peers, params = self.peers, self.label.params
        ring = peers.together(
            self._call,
            lambda: backends.make_ring(params.chain, seat.device, seat.threads, self._kernels),
        )
        held = self.own_share(shares)
        with peers.in_step():
            switcher = Switcher(ring, held, seating.link(peers, ring))
        return EncryptedEvaluator(params, switcher, self.policy)

    def own_share(self, shares: Sequence[keys.KeyPlan]) -> dict[str, keys.SwitchKey]:
        peers, own = self.peers, self._keys
        plan = keys.merged(item for share in shares for item in share.items())
        peers.together(self._call, lambda: own.require(plan) if own else None)
        lacking = [r for r, none in enumerate(peers.gather(self._call, own is None)) if none]
        with peers.in_step():
            if own is None:
                host = backends.host_ring(self.label.params.chain)
                return scatter.receive(peers, host, [*plan], shares[peers.rank])
            receivers = lacking if peers.rank == 0 else []
            return scatter.share_out(peers, own.supply(plan), shares, receivers)
