"""Clients' keys on disk. The files' names hold all the state, so a kill loses none of it.

CLIENT.keys is complete and checked. CLIENT.FINGERPRINT.SIZE.part is an upload under way, which
counts as its full size.
"""

from __future__ import annotations

import fcntl
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import BinaryIO

from fheaccel.api import files, origins
from fheaccel.api.keyset import EvaluationKeys
from fheaccel.api.program import Program
from fheaccel.formats import container
from fheaccel.serve import protocol
from fheaccel.support.digest import digest
from fheaccel.support.errors import DeviceError, FheError, FileError, MismatchError, ServiceError
from fheaccel.support.text import format_bytes

_ABANDONED_SECONDS = 3600
_LEAST_BYTES = 1 << 16  # That a client counts as, or tiny keys could use up the inodes.


class KeyStore:
    """When it is full, keys that have been idle for `keep` seconds make way, and no others."""

    def __init__(self, root: Path, program: Program, limit: int, keep: float) -> None:
        self._root, self._folder = root, root / digest(program.program_id)
        self._program, self._limit, self._keep = program, limit, keep
        self._lock = threading.Lock()
        if program.key_bytes > limit:
            raise FileError(
                f"one client's keys take {format_bytes(program.key_bytes)}; raise --disk"
            )
        try:
            root.mkdir(0o700, parents=True, exist_ok=True)
            self._folder.mkdir(0o700, exist_ok=True)
        except OSError as error:
            raise FileError(
                f"cannot keep keys in {root}: {error.strerror}; name another folder with --store"
            ) from None

    @property
    def used_bytes(self) -> int:
        return sum(size for _, size, _ in self._entries())

    def has(self, client: str) -> bool:
        return self._keys(client).exists()

    def require(self, client: str) -> None:
        """This counts as a use of them."""
        try:
            os.utime(self._keys(client))
        except FileNotFoundError:
            message = "the server has no keys of this client; upload them first"
            raise ServiceError(message, HTTPStatus.PRECONDITION_REQUIRED) from None

    def load(self, client: str) -> EvaluationKeys:
        self.require(client)
        return _read(self._keys(client))

    def reserve(self, client: str, offer: protocol.Offer) -> protocol.Upload:
        """Begins an upload, or says how far the same one has come."""
        if offer.size > self._program.key_bytes + protocol.HEADER_BYTES:
            raise ServiceError(
                f"the keys take {format_bytes(offer.size)}, and this program's take "
                f"{format_bytes(self._program.key_bytes)}; make them from its spec",
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
            )
        part = self._folder / f"{client}.{offer.fingerprint}.{offer.size}.part"
        with self._lock:
            if self.has(client):
                return protocol.Upload(True)
            if not part.exists():
                self._unlink(client)
                self._make_room(max(offer.size, _LEAST_BYTES))
            part.touch(0o600)
            return protocol.Upload(False, part.stat().st_size)

    @contextmanager
    def appending(self, client: str, offset: int) -> Iterator[tuple[Path, BinaryIO, int]]:
        """The upload's path and file, and the bytes that it lacks."""
        try:
            part = next(self._folder.glob(f"{client}.*.part"))
            descriptor = os.open(part, os.O_WRONLY | os.O_APPEND)
        except (StopIteration, FileNotFoundError):
            message = "this client has no upload under way; begin one"
            raise ServiceError(message, HTTPStatus.CONFLICT) from None
        with open(descriptor, "ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                message = "another connection is uploading this client's keys; wait for it"
                raise ServiceError(message, HTTPStatus.CONFLICT) from None
            if offset != (held := os.fstat(descriptor).st_size):
                message = f"the upload stands at byte {held}, not {offset}; go on from there"
                raise ServiceError(message, HTTPStatus.CONFLICT)
            yield part, file, _declared_size(part) - held

    def finish(self, client: str, part: Path, file: BinaryIO) -> None:
        """Reads every limb now, so that bad keys cannot fail later, in the middle of the ranks'
        work."""
        file.flush()
        os.fsync(file.fileno())
        if fault := self._drop_if_bad(part):
            message = fault.replace(str(part), "the upload")
            raise ServiceError(message, HTTPStatus.UNPROCESSABLE_ENTITY)
        with self._lock, suppress(FileNotFoundError):  # The client may have begun another.
            part.replace(self._keys(client))

    def after_failure(self, client: str) -> ServiceError:
        """What to tell a client whose keys could not be read."""
        try:
            if not self._drop_if_bad(self._keys(client)):
                return _unreadable()
        except ServiceError as error:
            return error
        message = "the stored keys are damaged; upload them again"
        return ServiceError(message, HTTPStatus.PRECONDITION_REQUIRED)

    def delete(self, client: str) -> None:
        with self._lock:
            self._unlink(client)

    def _keys(self, client: str) -> Path:
        return self._folder / f"{client}.keys"

    def _unlink(self, client: str) -> None:
        for path in self._folder.glob(f"{client}.*"):
            path.unlink(missing_ok=True)

    def _drop_if_bad(self, path: Path) -> str | None:
        """Says what was wrong. A failure of the system, such as too many open files, drops none."""
        try:
            self._check(_read(path))
        except FheError as error:
            if isinstance(error, DeviceError) or isinstance(error.__cause__, OSError):
                raise _unreadable() from error
            path.unlink(missing_ok=True)
            return str(error)
        return None

    def _check(self, keys: EvaluationKeys) -> None:
        if keys.params != self._program.params:
            raise MismatchError("the keys are for another program; make them from this one's spec")
        keys.require(self._program.keys)
        for key in keys.keys.values():
            for digit in key.shape.digits:
                key.body(digit, key.shape.basis)

    def _entries(self) -> Iterator[tuple[float, int, Path]]:
        """When each file may make way, and its size. Earlier programs' files count too."""
        ours = f"{'[0-9a-f]' * 32}/{'[0-9a-f]' * 64}"
        for path in [*self._root.glob(f"{ours}.keys"), *self._root.glob(f"{ours}.*.*.part")]:
            with suppress(FileNotFoundError):
                stat, is_part = path.stat(), path.suffix == ".part"
                size = max(_declared_size(path) if is_part else stat.st_size, _LEAST_BYTES)
                yield stat.st_mtime + (_ABANDONED_SECONDS if is_part else self._keep), size, path

    def _make_room(self, wanted: int) -> None:
        entries = sorted(self._entries())
        lacking = sum(size for _, size, _ in entries) + wanted - self._limit
        expired = [(size, path) for until, size, path in entries if until < time.time()]
        if lacking > sum(size for size, _ in expired):
            raise ServiceError(
                "the server has no room for more keys; ask its operator to raise --disk",
                HTTPStatus.INSUFFICIENT_STORAGE,
            )
        for size, path in expired:
            if lacking > 0:
                path.unlink(missing_ok=True)
                lacking -= size


def _unreadable() -> ServiceError:
    message = "the server could not read the keys just now, and has kept them; try again"
    return ServiceError(message, HTTPStatus.INTERNAL_SERVER_ERROR)


def _declared_size(part: Path) -> int:
    return int(part.stem.rpartition(".")[2])


def _read(path: Path) -> EvaluationKeys:
    file = container.Reader(path)
    if file.kind != EvaluationKeys.__name__:  # It is not read further, since it may be a secret.
        raise FileError(f"{path} does not hold evaluation keys; send client.evaluation_keys()")
    keys: EvaluationKeys = files.read(file)
    origins.forget(keys)  # Errors go to the client, who has no business with the server's paths.
    return keys
