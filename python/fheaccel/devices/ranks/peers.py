"""What the ranks tell each other besides limbs: facts to agree on, errors, keys and objects."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from fheaccel.devices.ranks import shared
from fheaccel.devices.ranks.watchdog import name_ranks
from fheaccel.support import errors
from fheaccel.support.arrays import Array
from fheaccel.support.errors import (
    DeviceError,
    FheError,
    MismatchError,
    NoiseError,
    RangeError,
    RankError,
)

if TYPE_CHECKING:
    from fheaccel.devices.ranks.gloo import Gloo, Messages

_T = TypeVar("_T")
_HEAD_BYTES = 4096
_SHARING = "sharing memory"


class Peers:
    """Every rank calls each method, in the same order. A rank alone needs no transport."""

    def __init__(self, rank: int = 0, size: int = 1, gloo: Gloo | None = None) -> None:
        self.rank, self.size, self.gloo = rank, size, gloo
        self.others = [peer for peer in range(size) if peer != rank]
        self._turn = threading.RLock()
        self._host_link: Gloo | shared.SharedMemory | None = None

    def host_link(self) -> Gloo | shared.SharedMemory:
        """For limbs in host memory. Over loopback they would cost as much as their arithmetic."""
        assert self.gloo
        if self._host_link is None:
            watchdog = self.gloo.watchdog
            self._host_link = shared.connect(partial(self.gather, _SHARING), watchdog) or self.gloo
        return self._host_link

    def exchange(self, sends: Messages, receives: Messages) -> None:
        if self.gloo:
            with self._alone(self.gloo):
                self.gloo.start(sends, receives, "control")()

    def gather(self, call: str, fact: Any) -> list[Any]:
        """Each rank's JSON. `call` names what the user is doing, which must be the same on all."""
        own = json.dumps([call, fact]).encode()
        if not self.others:
            return [json.loads(own)[1]]
        # Most facts fit the first message, beside their length.
        heads = [np.zeros(_HEAD_BYTES, np.uint8) for _ in range(self.size)]
        head = (len(own).to_bytes(8) + own)[:_HEAD_BYTES]
        heads[self.rank][: len(head)] = bytearray(head)
        self._all_gather(heads)
        texts = [np.resize(head[8:], int.from_bytes(head[:8].tobytes())) for head in heads]
        if max(map(len, texts)) + 8 > _HEAD_BYTES:
            texts[self.rank] = np.array(bytearray(own))
            self._all_gather(texts)
        calls, facts = zip(*(json.loads(text.tobytes()) for text in texts), strict=True)
        if strays := _unlike_first(calls):
            raise MismatchError(
                f"rank 0 called {calls[0]} and rank {strays[0]} called {calls[strays[0]]}; make "
                "the same calls on every rank"
            )
        return list(facts)

    def agree(self, call: str, facts: Mapping[str, Any], cure: str) -> None:
        """Refuses ranks that differ in any of the facts. None stands for one that is not known."""
        everyone = self.gather(call, facts)
        for name in facts:
            first = everyone[0][name]
            if strays := _unlike_first([first if f[name] is None else f[name] for f in everyone]):
                raise MismatchError(
                    f"rank 0 and {name_ranks(strays)} have different {name}; {cure}"
                )

    def together(self, call: str, step: Callable[[], _T]) -> _T:
        """Runs a step that does not communicate. If it fails on one rank, all raise its error."""
        try:
            result = step()
        except FheError as error:
            self.gather(call, [type(error).__name__, str(error)])
            raise
        for rank, failure in enumerate(self.gather(call, None)):
            if failure:
                raise getattr(errors, failure[0], FheError)(f"on rank {rank}: {failure[1]}")
        return result

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Around work that communicates. A rank that drops out of it stops the whole group."""
        if self.gloo is None:
            yield
            return
        watchdog = self.gloo.watchdog
        watchdog.check()
        try:
            with self._alone(self.gloo):
                yield
        except (RankError, RangeError, NoiseError):  # All the ranks raise these.
            raise
        except BaseException as error:
            if isinstance(error, DeviceError):
                watchdog.look_for_dead()
            if isinstance(error, Exception):
                watchdog.check()  # The cause may be the garbage that an abort leaves on a GPU.
            watchdog.fail(f"rank {self.rank} failed: {str(error) or type(error).__name__}")
            raise
        # An aborted GPU runs on, with whatever was in its buffers.
        watchdog.check()

    @contextmanager
    def _alone(self, gloo: Gloo) -> Iterator[None]:
        """Two threads' messages would be matched in whatever order each rank happened on."""
        if not self._turn.acquire(blocking=False):
            raise gloo.watchdog.fail(
                f"two threads of rank {self.rank} used the group at once; call it from one thread"
            )
        try:
            yield
        finally:
            self._turn.release()

    def _all_gather(self, arrays: Sequence[Array]) -> None:
        self.exchange(
            [(peer, arrays[self.rank]) for peer in self.others],
            [(peer, arrays[peer]) for peer in self.others],
        )


def _unlike_first(values: Sequence[Any]) -> list[int]:
    return [rank for rank, value in enumerate(values) if value != values[0]]
