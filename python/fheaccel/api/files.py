"""Saving and loading. docs/files.md describes the format."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from fheaccel.api import records
from fheaccel.core import container
from fheaccel.core.errors import InputError


def save(obj: Any, path: str | os.PathLike[str]) -> None:
    """Writes any of the library's objects but a Context or a Server, whole or not at all.

    A file that holds a secret key is readable by its owner alone.
    """
    contents, tensors = records.encode(obj, "save")
    container.write(_as_path(path), contents, tensors, private=records.holds_secret(obj))


def load(path: str | os.PathLike[str]) -> Any:
    """What `save` wrote. Evaluation keys are read as they are first used, and only in part by a
    rank that needs no more."""
    return records.decode(container.Reader(_as_path(path)))


def _as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"the path must be a string or a Path, not {type(path).__name__}")
    return Path(path)
