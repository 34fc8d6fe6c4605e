"""Paths that users give, and writing to them whole or not at all."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from fheaccel.core.errors import FileError, InputError


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"the path must be a string or a Path, not {type(path).__name__}")
    return Path(path)


@contextmanager
def replacing(path: Path, private: bool = False) -> Iterator[BinaryIO]:
    """A new file, which takes the place of any old one only once it is complete."""
    target = Path(os.path.realpath(path))
    draft = target.parent / f".fheaccel-{secrets.token_hex(8)}"
    try:
        if target.exists() and not target.is_file():
            raise FileError(f"cannot write {path}: it is not a regular file; name another")
        descriptor = os.open(
            draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if private else 0o666
        )
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        draft.replace(target)
    except OSError as error:
        raise FileError(
            f"cannot write {path}: {error.strerror}; check the folder's permissions and space"
        ) from error
    finally:
        with suppress(OSError):
            draft.unlink()
