"""Turns a wait that would never end into an error that names the rank at fault.

Each rank keeps telling torchrun's store whether it is working, waiting for a transfer, or idle. A
wait may last as long as some rank works, so no time-out has to allow for a long computation.
Time is counted in ticks, so that suspending the whole job does no harm.
"""

from __future__ import annotations

import atexit
import itertools
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, Protocol
from weakref import WeakSet

from fheaccel.support.errors import DeviceError, RankError

_WORKING, _WAITING, _IDLE = "working", "waiting", "idle"
_BUSY_SHARE = 0.03  # Of one core. Keeping watch takes far less.
_FAULT = "fault"
# When a link breaks, a rank that has missed this many beats is taken for the cause.
_SUSPICIOUS_TICKS = 4


class Link(Protocol):
    def progress(self) -> tuple[int, int]:
        """The transfers that have started, and those that have finished."""

    def abort(self) -> None:
        """Ends every wait."""


def name_ranks(ranks: Sequence[int]) -> str:
    *others, last = ranks
    return f"ranks {', '.join(map(str, others))} and {last}" if others else f"rank {last}"


def _died(ranks: Sequence[int]) -> str:
    return f"{name_ranks(ranks)} died, or left while still needed; see the log on that host"


class Watchdog:
    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size, self.timeout, self._store = rank, size, timeout, store
        self._tick = min(timeout / 10, 0.5)
        self._links: WeakSet[Link] = WeakSet()
        self._lock = threading.Lock()
        self._state, self._finished, self._clock = _WORKING, 0, time.process_time()
        self._beats, self._silence = [""] * size, [0] * size
        self._complaint = self._failure = ""
        self._has_store, self._failed_at = True, 0.0
        self._failed, self._stopped, self._urgent = (threading.Event() for _ in range(3))
        store.compare_set(_FAULT, "", "")
        store.set(f"beat/{rank}", _WORKING)

    def absent(self) -> list[int]:
        return [rank for rank in range(self.size) if not self._store.check([f"beat/{rank}"])]

    def start(self) -> None:
        """Once every rank has arrived. A store may stop answering, so one thread only talks."""
        threads = [threading.Thread(target=run, daemon=True) for run in (self._talk, self._judge)]
        for thread in threads:
            thread.start()
        atexit.register(self._stop, threads)

    def watch(self, link: Link) -> None:
        with self._lock:
            self._links.add(link)

    def check(self) -> None:
        if self._failure:
            raise self._error()

    def fail(self, cause: str, without_store: str = "") -> RankError:
        """Stops the group. The first cause that any rank gave is the one that all of them report,
        since the ranks that it stopped look dead too."""
        if not self._failure:
            self._complaint = self._complaint or cause
            self._urgent.set()
            if not self._failed.wait(4 * self._tick):
                self._abort(cause if self._has_store else without_store or cause)
        return self._error()

    def lose(self, ranks: Sequence[int]) -> RankError:
        """Fails because these ranks have gone. If the store has too, it began with rank 0."""
        return self.fail(_died(ranks), without_store=_died([0]))

    def look_for_dead(self) -> None:
        """NCCL's errors name no peer. Raises if one has fallen silent."""
        self._failed.wait((_SUSPICIOUS_TICKS + 2) * self._tick)
        if dead := self._silent(_SUSPICIOUS_TICKS):
            self.lose(dead)
        self.check()

    def _error(self) -> RankError:
        """Once the others have had time to read the cause: the store may end with this process."""
        time.sleep(max(self._failed_at + 3 * self._tick - time.monotonic(), 0))
        return RankError(self._failure)

    def _abort(self, failure: str) -> None:
        self._failed_at = self._failed_at or time.monotonic()
        self._failure = self._failure or failure
        self._failed.set()
        for link in self._current_links():
            link.abort()

    def _current_links(self) -> list[Link]:
        with self._lock:
            return list(self._links)

    def _ticks(self, alarm: threading.Event) -> Iterator[int]:
        for count in itertools.count():
            alarm.wait(self._tick)
            if self._stopped.is_set() or self._failure:
                return
            yield count

    def _talk(self) -> None:
        names = [_FAULT, *(f"beat/{rank}" for rank in range(self.size))]
        try:
            for count in self._ticks(self._urgent):
                self._store.set(f"beat/{self.rank}", f"{count} {self._state}")
                if self._complaint:
                    self._store.compare_set(_FAULT, "", self._complaint)
                fault, *self._beats = (value.decode() for value in self._store.multi_get(names))
                if fault:
                    self._abort(fault)
        except RuntimeError:
            self._has_store = False

    def _judge(self) -> None:
        limit, beats = round(self.timeout / self._tick), self._beats
        waited = stalled = broken = 0
        for _ in self._ticks(self._stopped):
            before, beats = beats, self._beats
            fresh = [new != old for new, old in zip(beats, before, strict=True)]
            self._silence = [0 if f else t + 1 for f, t in zip(fresh, self._silence, strict=True)]
            try:
                self._state = self._own_state()
            except DeviceError as error:
                self._state, broken = _WAITING, broken + 1
                if dead := self._silent(_SUSPICIOUS_TICKS):
                    self.lose(dead)
                elif broken > _SUSPICIOUS_TICKS + 2:
                    self.fail(f"rank {self.rank} failed: {error}")
            working = any(beat.endswith(_WORKING) for beat in itertools.compress(beats, fresh))
            waited = waited + 1 if self._state == _WAITING else 0
            stalled = stalled + 1 if waited and not working else 0
            if stalled >= limit or (waited >= limit and self._silent(limit)):
                self.fail(self._blame(self._silent(limit // 2)))

    def _own_state(self) -> str:
        counts = [link.progress() for link in self._current_links()]
        finished, clock = sum(done for _, done in counts), time.process_time()
        moved, busy = finished != self._finished, clock - self._clock > _BUSY_SHARE * self._tick
        self._finished, self._clock = finished, clock
        if not moved and any(done < started for started, done in counts):
            return _WAITING
        return _WORKING if moved or busy else _IDLE

    def _silent(self, ticks: int) -> list[int]:
        silent = [rank for rank, silence in enumerate(self._silence) if silence >= ticks]
        # If even this rank's beats do not come back, the store has gone, and it is with rank 0.
        return [0] if self.rank in silent else silent

    def _blame(self, silent: Sequence[int]) -> str:
        limit = f"{self.timeout:g} s"
        if silent:
            return (
                f"{name_ranks(silent)} gave no sign of life for {limit}; check the log, the host "
                "and the network there"
            )
        if idle := [rank for rank, beat in enumerate(self._beats) if not beat.endswith(_WAITING)]:
            return (
                f"{name_ranks(idle)} sat idle for {limit} while the others waited; make the same "
                "calls on every rank, or raise the timeout"
            )
        return f"the ranks have waited {limit} for each other; make the same calls on every rank"

    def _stop(self, threads: Sequence[threading.Thread]) -> None:
        """A thread that is inside PyTorch when the interpreter ends would crash it."""
        self._stopped.set()
        self._urgent.set()
        for thread in threads:
            thread.join(4 * self._tick)
