"""Saving and loading. docs/internals/files.md describes the format."""

from __future__ import annotations

import copyreg
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NoReturn, cast

from fheaccel.api import origins, records
from fheaccel.api.client import Client
from fheaccel.api.context import Context
from fheaccel.api.secret import SecretKey
from fheaccel.api.server import Server
from fheaccel.formats import container
from fheaccel.support import limits
from fheaccel.support.errors import DeviceError, FileError, InputError
from fheaccel.support.paths import SECRET_KINDS, as_path, stored_kind
from fheaccel.support.shortage import survives_shortage
from fheaccel.support.wiping import wiping


@survives_shortage
def save(obj: Any, path: str | os.PathLike[str] | IO[bytes], *, overwrite: bool = False) -> None:
    """Writes an object to a file. A named file is replaced whole or not at all.

    Args:
        obj: Any of the library's objects but a Context or a Server.
        path: A file's name, or a binary file that is open for writing. A named file that holds a
            secret key is readable by its owner alone.
        overwrite: Whether something else may replace a file that holds a secret key.

    Raises:
        FheError: If the object is of another kind, or the file cannot be written.
    """
    if hasattr(path, "write"):
        with _file_errors("write"):
            for whole in pieces(obj, "save")[1]:
                piece = memoryview(whole)
                while piece:  # A raw file may take only a part.
                    count = cast(IO[bytes], path).write(piece)
                    piece = piece[len(piece) if count is None else count :]
        return
    target = as_path(path)
    try:
        encoded = records.encode(obj, "save")
        container.write(target, *encoded, overwrite is True or _already_holds(target, obj))
    except limits.Exceeded as error:
        raise FileError(f"cannot write {path}: {error}; save something smaller") from None


@survives_shortage
def load(path: str | os.PathLike[str] | IO[bytes]) -> Any:
    """Reads what `save` wrote. Nothing in a file is ever run.

    Args:
        path: A file's name, or an open binary file, of which the next object is read. By name,
            evaluation keys are read as they are first used, and only as far as they are needed.

    Returns:
        The object.

    Raises:
        FheError: If the file is missing, damaged, or from a later release.
    """
    if not hasattr(path, "read"):
        return read(container.Reader(as_path(path)))
    with _file_errors("read"):
        data = container.next_in(cast(IO[bytes], path).read)
    return read(container.Reader(data))


@survives_shortage
def dumps(obj: Any) -> bytes:
    """The bytes that `save` would write. Those of a SecretKey or a Client hold its secret.

    Args:
        obj: Any of the library's objects but a Context or a Server.

    Returns:
        The bytes.

    Raises:
        FheError: If the object is of another kind.
    """
    save(obj, file := io.BytesIO())
    return file.getvalue()


@survives_shortage
def loads(data: bytes | bytearray | memoryview) -> Any:
    """Reads what `dumps` gave.

    Args:
        data: The bytes of one object.

    Returns:
        The object.

    Raises:
        FheError: If the bytes are damaged, or from a later release.
    """
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InputError(f"loads takes bytes, not {type(data).__name__}; for a file use load")
    return read(container.Reader(bytes(data)))


def pieces(obj: Any, verb: str) -> tuple[int, Iterator[container.Buffer]]:
    """The size of its file, and the bytes of that a tensor at a time."""
    try:
        return container.pieces(*records.encode(obj, verb))
    except limits.Exceeded as error:
        raise FileError(f"cannot {verb} it: {error}; {verb} something smaller") from None


@contextmanager
def _file_errors(verb: str) -> Iterator[None]:
    try:
        yield
    except (OSError, TypeError, ValueError) as error:
        mode = "rb" if verb == "read" else "wb"
        raise FileError(f"cannot {verb} the file ({error}); open it with mode {mode!r}") from error


def read(file: container.Reader) -> Any:
    try:
        obj = (wiping(records.decode) if file.kind in SECRET_KINDS else records.decode)(file)
    except MemoryError:
        raise DeviceError(
            f"cannot load {file.name}: this process is out of memory; free some"
        ) from None
    if isinstance(obj, Client):
        origins.note(obj.key, file.path)
    return origins.note(obj, file.path)


def _already_holds(path: Path, obj: Any) -> bool:
    def identity(holder: Any) -> str:
        return str((holder.key if isinstance(holder, Client) else holder).secret_id)

    if records.holds_secret(obj) and stored_kind(path) == type(obj).__name__:
        with suppress(FileError):
            return identity(load(path)) == identity(obj)
    return False


def _pickled(obj: Any) -> tuple[Any, tuple[bytes]]:
    return loads, (dumps(obj),)


def _refuse_pickling(_: object) -> NoReturn:
    raise InputError(
        "a secret key, a Client, a Context or a Server cannot be pickled or copied deeply; share "
        "the one object, or move a secret on purpose with fheaccel.save and fheaccel.load"
    )


for _kind in records.PICKLED:
    copyreg.pickle(_kind, _pickled)
for _kind in SecretKey, Client, Context, Server:
    copyreg.pickle(_kind, _refuse_pickling)
