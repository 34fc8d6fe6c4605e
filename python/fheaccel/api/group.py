"""The ranks that torchrun started."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fheaccel.api import records
from fheaccel.api.secret import PublicKey
from fheaccel.devices.ranks.peers import Peers
from fheaccel.formats.container import FORMAT_VERSION
from fheaccel.params.parameters import Params
from fheaccel.support import limits
from fheaccel.support.arrays import Array
from fheaccel.support.errors import FheError, InputError, RankError
from fheaccel.support.extras import require_packages
from fheaccel.support.interface import interface
from fheaccel.support.shortage import survives_shortage

DEFAULT_TIMEOUT = 60.0

_group: Group | None = None


@interface("broadcast rank size")
@survives_shortage
class Group:
    """All the ranks. Made by `init`.

    Attributes:
        rank: This process's number, from 0.
        size: The number of ranks.
    """

    def __init__(self, peers: Peers) -> None:
        self.peers = peers

    @property
    def rank(self) -> int:
        return self.peers.rank

    @property
    def size(self) -> int:
        return self.peers.size

    def __repr__(self) -> str:
        return f"Group(rank {self.rank} of {self.size})"

    def broadcast(self, obj: Any = None) -> Any:
        """Gives every rank an object of rank 0's. All of them call this.

        Args:
            obj: On rank 0, anything that can be saved and holds no secret.

        Returns:
            That object.

        Raises:
            FheError: If it holds a secret, or a rank has failed.
        """
        peers, call = self.peers, "broadcast"
        encoded = peers.together(call, lambda: _encode(obj) if self.rank == 0 else None)
        if encoded is not None:
            kind, contents, tensors = encoded
            layouts = [(name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()]
            peers.gather(call, [kind, contents, layouts])
            with peers.in_step():
                for tensor in tensors.values() if peers.others else ():
                    array = np.array(tensor.make(), tensor.dtype, order="C")
                    peers.exchange([(peer, array) for peer in peers.others if array.size], [])
            return obj
        kind, contents, layouts = peers.gather(call, None)[0]
        arrays = {name: np.empty(shape, dtype) for name, dtype, shape in layouts}
        peers.exchange([], [(0, array) for array in arrays.values() if array.size])
        return _trusted(records.decode(_Received(kind, contents, arrays)))


def _trusted(obj: Any) -> Any:
    """Rank 0 runs the same script, which asks for any consent there."""
    if isinstance(obj, PublicKey):
        return replace(obj, _is_own=True)
    return replace(obj, is_foreign=False) if isinstance(obj, Params) else obj


def init(timeout: float = DEFAULT_TIMEOUT) -> Group:
    """Joins the processes that torchrun started. Without torchrun, the group is this one alone.

    Args:
        timeout: Seconds for which a rank may be missing, dead or idle while another waits. Then all
            of them raise.

    Returns:
        The group. Later calls return the same one.

    Raises:
        FheError: If `timeout` is not a positive number, or a rank does not arrive.
    """
    global _group
    if not (isinstance(timeout, numbers.Real) and 0 < timeout < math.inf):
        raise InputError(f"timeout is {timeout!r}; use a positive number of seconds")
    if _group is None:
        _group = Group(_join(min(float(timeout), 1e8)))
    return _group


def _join(timeout: float) -> Peers:
    if os.environ.get("WORLD_SIZE", "1") == "1":
        return Peers()
    try:
        rank, size, port = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
        master = os.environ["MASTER_ADDR"], port
        if rank not in range(size) or port not in range(1, 1 << 16):
            raise ValueError
    except (KeyError, ValueError):
        raise RankError(
            "RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT do not describe a rank; start the "
            "program with torchrun, or unset WORLD_SIZE"
        ) from None
    require_packages("models", "torch")
    from fheaccel.devices.ranks.gloo import Gloo

    peers = Peers(rank, size, Gloo(rank, size, master, timeout))
    peers.gather("init", None)  # Or a quick rank could end while another is still connecting to it.
    return peers


def _encode(obj: Any) -> records.Encoded:
    if records.holds_secret(obj):
        raise InputError("ranks talk in the clear, so a secret key is not sent; keep it on rank 0")
    try:
        return records.encode(obj, "broadcast")
    except limits.Exceeded as error:
        raise InputError(f"cannot broadcast this: {error}; send something smaller") from None


class _Received:
    version = FORMAT_VERSION

    def __init__(self, kind: str, contents: Any, arrays: dict[str, Array]) -> None:
        self.kind, self.contents, self._arrays = kind, contents, arrays

    def layout(self, name: str) -> tuple[str, tuple[int, ...]]:
        return self._arrays[name].dtype.name, self._arrays[name].shape

    def tensor(self, name: str, rows: Sequence[int] | None = None) -> Array:
        return self._arrays[name] if rows is None else self._arrays[name][[*rows]]

    def damaged(self, cause: str) -> FheError:
        return RankError(f"rank 0's object is unusable: {cause}; install one release on every host")
