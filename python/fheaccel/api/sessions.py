"""Many clients' keys behind one Server. Every rank makes the same calls."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from fheaccel._native import Poly
from fheaccel.api.group import Group
from fheaccel.api.keyset import EvaluationKeys
from fheaccel.api.program import Program
from fheaccel.api.server import Server
from fheaccel.api.startup import Startup
from fheaccel.devices import backends
from fheaccel.devices.dataflows import AUTO
from fheaccel.params.chain import Basis
from fheaccel.rlwe.encryption import SEED_BYTES
from fheaccel.rlwe.keys import SwitchKey, stored_bytes
from fheaccel.schemes.evaluation.switching import HeldKeys

_MOST = 64  # Each may hold a file open.
_HOST_SHARE = 0.25  # Of the host's memory, for keys that wait to go to its GPUs.


class Session(NamedTuple):
    label: EvaluationKeys
    keys: HeldKeys


def blank_keys(program: Program) -> EvaluationKeys:
    """They take the places of the keys to come, so that a server can start without a client."""
    ring = backends.host_ring(program.params.chain)

    def zeros(digit: int, basis: Basis) -> Poly:
        return Poly(ring, basis, np.zeros((len(basis), 1 << ring.log_n), np.uint32))

    keys = {
        n: SwitchKey(shape, bytes(SEED_BYTES), zeros, True) for n, shape in program.keys.items()
    }
    return EvaluationKeys(program.params, "", keys, None, program.ranks)


class Sessions:
    """One client's keys are on the device, and the last `capacity` clients' on the host."""

    def __init__(self, server: Server, group: Group) -> None:
        self._server, self._group = server, group
        self._recent: OrderedDict[str, Session] = OrderedDict()
        self._current: str | None = None
        size = stored_bytes(server.shares[group.rank].values(), server.label.params.log_n) or 1
        if server.device == "cpu":  # There they wait expanded, and leave half the room free.
            fitting = 1 + max(server.spare_bytes, 0) // (4 * size)
        else:
            fitting = backends.host_memory(_HOST_SHARE / group.size) // size
        self.capacity = max(1, min(_MOST, *group.peers.gather("sessions", fitting)))

    @property
    def names(self) -> list[str]:
        return [*self._recent]

    def enter(self, name: str, load: Callable[[], EvaluationKeys] | None) -> None:
        """Makes a client's keys the server's. Only rank 0 has `load`, for if they are on disk."""
        if name == self._current:
            return
        self._current, session = None, self._recent.pop(name, None)
        while len(self._recent) >= self.capacity:
            self._recent.popitem(last=False)
        session = session or self._open(load)
        self._server.change_keys(name, *session)
        self._current, self._recent[name] = name, session

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            del self._recent[name]
            self._server.conversations.drop(name)
            if name == self._current:
                self._current = None

    def _open(self, load: Callable[[], EvaluationKeys] | None) -> Session:
        group = self._group
        keys = group.peers.together("sessions", lambda: load() if load else None)
        startup = Startup("sessions", keys, group, AUTO)
        return Session(startup.label, HeldKeys(startup.own_share(self._server.shares)))
