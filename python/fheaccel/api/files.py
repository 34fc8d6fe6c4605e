"""Saving and loading. docs/files.md describes the format."""

from __future__ import annotations

import os
from typing import Any

from fheaccel.api import records
from fheaccel.core import container
from fheaccel.core.paths import as_path
from fheaccel.core.shortage import survives_shortage


@survives_shortage
def save(obj: Any, path: str | os.PathLike[str]) -> None:
    """Writes any of the library's objects but a Context or a Server, whole or not at all.

    A file that holds a secret key is readable by its owner alone.
    """
    contents, tensors = records.encode(obj, "save")
    container.write(as_path(path), contents, tensors, private=records.holds_secret(obj))


@survives_shortage
def load(path: str | os.PathLike[str]) -> Any:
    """What `save` wrote. Evaluation keys are read as they are first used, and only in part by a
    rank that needs no more."""
    return records.decode(container.Reader(as_path(path)))
