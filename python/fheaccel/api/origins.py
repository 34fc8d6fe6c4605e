"""The files that objects were loaded from, so that an error about one can name it."""

from __future__ import annotations

from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from fheaccel.params.parameters import Params

_T = TypeVar("_T")
_paths: WeakKeyDictionary[Any, Path] = WeakKeyDictionary()


def note(obj: _T, path: Path | None) -> _T:
    # Equal parameters are one object here, wherever each came from.
    if path is not None and not isinstance(obj, Params):
        _paths[obj] = path
    return obj


def forget(obj: Any) -> None:
    _paths.pop(obj, None)


def of(obj: Any) -> Path | None:
    return next((path for known, path in [*_paths.items()] if known is obj), None)


def cite(*objects: Any) -> str:
    """To follow the words for them: the files of those that have one."""
    paths = dict.fromkeys(str(path) for path in map(of, objects) if path)
    return f" (from {' and '.join(paths)})" if paths else ""
