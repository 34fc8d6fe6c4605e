"""Transfers between ranks on one Linux host, through shared memory.

Each rank has a ring of slots for each peer. A socket carries only notices: the size of a message
for each slot that is filled with a part of it, and zero for each that is free again.
"""

from __future__ import annotations

import mmap
import os
import select
import socket
import struct
import tempfile
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from fheaccel.devices.ranks.watchdog import Watchdog
from fheaccel.support.arrays import Array

if TYPE_CHECKING:
    from fheaccel.devices.ranks.gloo import Messages

_SLOT_BYTES, _SLOTS, _LEAST_SLOTS = 1 << 20, 16, 4  # The slots are divided among the peers.
_NOTICE = struct.Struct("Q")


@dataclass
class _Message:
    data: Array  # As bytes.
    moved: int = 0

    @property
    def is_done(self) -> bool:
        return self.moved == len(self.data)

    def next_part(self) -> Array:
        part = self.data[self.moved :][:_SLOT_BYTES]
        self.moved += len(part)
        return part


class _Channel:
    """To and from one peer. Messages meet in the order in which they were posted."""

    def __init__(self, notices: socket.socket, outward: Array, inward: Array) -> None:
        self.notices, self._outward, self._inward = notices, outward, inward
        self.sends, self.receives = deque[_Message](), deque[_Message]()
        self._arrived, self._free = deque[int](), len(outward)
        self._filled = self._emptied = 0

    def listen(self) -> None:
        try:
            notices = self.notices.recv(1 << 12, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        if not notices:
            raise ConnectionError
        for (size,) in _NOTICE.iter_unpack(notices):
            if size:
                self._arrived.append(size)
            else:
                self._free += 1

    def send(self) -> None:
        while self.sends and self._free:
            part = (message := self.sends[0]).next_part()
            self._outward[self._filled % len(self._outward), : len(part)] = part
            self._filled, self._free = self._filled + 1, self._free - 1
            self.notices.sendall(_NOTICE.pack(len(message.data)))
            if message.is_done:
                self.sends.popleft()

    def receive(self) -> None:
        """Sizes that differ never meet, and the watchdog finds the ranks out of step."""
        while self.receives and self._arrived and self._arrived[0] == len(self.receives[0].data):
            part = (message := self.receives[0]).next_part()
            part[:] = self._inward[self._emptied % len(self._inward), : len(part)]
            self._emptied += 1
            self._arrived.popleft()
            if message.is_done:
                self.receives.popleft()
            with suppress(ConnectionError):  # It may have sent all that it had, and ended.
                self.notices.sendall(_NOTICE.pack(0))


class SharedMemory:
    """Data moves only while a transfer starts or is waited for, so it takes no thread."""

    def __init__(self, channels: dict[int, _Channel], watchdog: Watchdog) -> None:
        self._channels, self._watchdog = channels, watchdog
        self._started = self._finished = 0
        watchdog.watch(self)

    def start(self, sends: Messages, receives: Messages) -> Callable[[], None]:
        """Returns a function that waits. The arrays are contiguous."""
        self._watchdog.check()
        own: list[_Message] = []
        for is_send, messages in (True, sends), (False, receives):
            for peer, array in messages:
                own.append(_Message(array.reshape(-1).view(np.uint8)))
                channel = self._channels[peer]
                (channel.sends if is_send else channel.receives).append(own[-1])
        self._advance()
        return lambda: self._wait(own)

    def progress(self) -> tuple[int, int]:
        return self._started, self._finished

    def abort(self) -> None:
        """Waits look for a failure themselves."""

    def _wait(self, messages: list[_Message]) -> None:
        self._started += 1  # Only now, or the watchdog would take work for waiting.
        awaited = self._advance()
        while not all(each.is_done for each in messages):
            awaited.poll(100)
            self._watchdog.check()
            awaited = self._advance()
        self._finished += 1
        messages.clear()  # Their memory goes back to the pool.

    def _advance(self) -> select.poll:
        """Moves what it can, and returns what to poll for more."""
        awaited = select.poll()
        for peer, channel in self._channels.items():
            try:
                channel.receive()
                if channel.sends or channel.receives:
                    channel.listen()
                    channel.send()
                    channel.receive()
            except ConnectionError:
                raise self._watchdog.lose([peer]) from None
            if channel.sends or channel.receives:
                awaited.register(channel.notices, select.POLLIN)
        return awaited


def connect(gather: Callable[[Any], list[Any]], watchdog: Watchdog) -> SharedMemory | None:
    """None unless every rank can reach every other's socket, which shows that they share a host."""
    with ExitStack() as stack:
        try:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="fheaccel-"))
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(path := os.path.join(folder, "socket"))
            listener.listen(watchdog.size)
        except OSError:
            path = ""
        paths, sockets = gather(path * hasattr(os, "memfd_create")), dict[int, socket.socket]()
        try:
            for peer in range(watchdog.rank) if all(paths) else ():
                sockets[peer] = socket.socket(socket.AF_UNIX)
                sockets[peer].connect(paths[peer])
                sockets[peer].sendall(_NOTICE.pack(watchdog.rank))
        except OSError:
            paths = [""]
        if not all(gather(all(paths))):
            for each in sockets.values():
                each.close()
            return None
        for _ in range(watchdog.rank + 1, watchdog.size):
            accepted, _ = listener.accept()
            sockets[_NOTICE.unpack(accepted.recv(_NOTICE.size))[0]] = accepted
    slots = max(_SLOTS // len(sockets), _LEAST_SLOTS)
    outward = {peer: _offered(each, slots) for peer, each in sockets.items()}
    gather(None)  # So that none blocks on a rank that has died.
    channels = {
        peer: _Channel(each, outward[peer], _mapped(socket.recv_fds(each, 1, 1)[1][0]))
        for peer, each in sockets.items()
    }
    return SharedMemory(channels, watchdog)


def _offered(to: socket.socket, slots: int) -> Array:
    os.ftruncate(descriptor := os.memfd_create("fheaccel"), slots * _SLOT_BYTES)
    socket.send_fds(to, [b"\0"], [descriptor])
    return _mapped(descriptor)


def _mapped(descriptor: int) -> Array:
    with open(descriptor, "rb"):  # Closes it.
        return np.frombuffer(mmap.mmap(descriptor, 0), np.uint8).reshape(-1, _SLOT_BYTES)
