"""Reads a chip from TOML, checked against the fields of `chip`."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import itertools
import json
import os
import tomllib
import typing
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAlias

from fheaccel.accel import parts
from fheaccel.accel.chip import Chip
from fheaccel.accel.quantities import Dimension, Within
from fheaccel.support.errors import ChipError

Source: TypeAlias = str | os.PathLike[str] | Chip

OURS, PAPER = ALGORITHMS = "ours", "paper"
_FOLDER = Path(__file__).parent / "chips"
_LARGEST_FILE = 1 << 20


def names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))


def load(
    chip: Source,
    changes: Mapping[str, Any] | None = None,
    algorithms: str = OURS,
) -> Chip:
    """By name or from a file, with `changes` as if it were their base."""
    if isinstance(chip, Chip):
        reader, files = _Reader(chip.name), [tomllib.loads(text_of(chip))]
    else:
        path = _find(chip, Path())
        reader, files = _Reader(str(path)), _files(path, ())
    tables = list(itertools.accumulate(files, _merged))
    if algorithms not in ALGORITHMS:
        raise ChipError(f"algorithms is {algorithms!r}; use {' or '.join(map(repr, ALGORITHMS))}")
    stated = reader.chip(tables[-1])
    if algorithms == PAPER and stated.paper is None:
        raise ChipError(
            f"{stated.name} does not say what a paper ran on it; add a [paper] table to its file"
        )
    chosen = {"algorithms": tables[-1]["paper"]} if algorithms == PAPER else {}
    files.append(_merged(chosen, changes or {}))
    changed = _Reader(f"{stated.name}, as changed").chip(_merged(tables[-1], files[-1]))
    layers, pending = list[parts.Layer](), dict[str, Any]()
    for own, whole in zip(files, tables, strict=False):
        pending = _merged(pending, own.get("parts", {}))
        with suppress(ChipError):  # A base may leave keys to the files that build on it.
            layers.append(parts.Layer(pending, reader.chip(whole)))
            pending = {}
    return parts.scaled([*layers, parts.Layer(files[-1].get("parts", {}), changed)])


def nested(changes: Mapping[str, Any]) -> dict[str, Any]:
    """From keys such as "core.clock"."""
    tables: dict[str, Any] = {}
    for key, value in changes.items():
        for name in reversed(str(key).split(".")):
            value = {name: value}
        tables = _merged(tables, value)
    return tables


def text_of(chip: Chip) -> str:
    """As a file."""
    return "\n".join(_lines(chip, "")) + "\n"


def _lines(table: Any, name: str) -> Iterator[str]:
    kinds, inner = typing.get_type_hints(type(table), include_extras=True), []
    for field in dataclasses.fields(table):
        value, notes = getattr(table, field.name), getattr(kinds[field.name], "__metadata__", ())
        if dataclasses.is_dataclass(value) and value != field.default:
            inner.append((f"{name}.{field.name}".lstrip("."), value))
        elif isinstance(value, str | int | float) and value != field.default:
            dimension = next((note for note in notes if isinstance(note, Dimension)), None)
            number = float(f"{value:.4g}") if isinstance(value, float) else value
            written = dimension.written(float(value)) if dimension else number
            yield f"{field.name} = {json.dumps(written, ensure_ascii=False)}"
    for key, value in inner:
        yield from ("", f"[{key}]", *_lines(value, key))


def _find(chip: str | os.PathLike[str], folder: Path, context: str = "") -> Path:
    if isinstance(chip, str) and chip in names():
        return _FOLDER / f"{chip}.toml"
    path = folder / chip
    if not (path.suffix or os.path.isfile(path)):
        raise ChipError(
            f"{context}there is no chip {str(chip)!r}; the nearest is "
            f"{nearest(str(chip), names())!r}. Give a TOML file, or one of {', '.join(names())}"
        )
    return path


def _files(path: Path, children: tuple[Path, ...]) -> list[dict[str, Any]]:
    """Each one's own tables, from the first base to this file."""
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
        if len(content) > _LARGEST_FILE:
            raise ValueError("it is over 1 MiB")
        own = tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise ChipError(f"cannot read the chip {path}: {error.strerror}; check its path") from error
    except (ValueError, RecursionError) as error:
        raise ChipError(f"{path} is not a TOML file in UTF-8: {error}") from error
    inherited: list[dict[str, Any]] = []
    if (base := own.pop("base", None)) is not None:
        if not (isinstance(base, str) and base.isprintable()):
            raise ChipError(f"{path}: base is {base!r}; give a chip's name or file, in quotes")
        parent, family = _find(base, path.parent, f"{path}: base: "), (*children, path.resolve())
        if parent.resolve() in family:
            raise ChipError(f"{path}: base leads back to {parent}; name another")
        inherited = _files(parent, family)
        _Reader(str(parent), is_base=True).check(functools.reduce(_merged, inherited))
    return [*inherited, {"name": path.stem} | own]


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if both_tables else value
    return merged


def nearest(name: str, valid: Iterable[str]) -> str:
    """The first of those that are equally near."""
    return max(valid, key=lambda v: difflib.SequenceMatcher(None, v.lower(), name.lower()).ratio())


class _Reader:
    def __init__(self, path: str, is_base: bool = False) -> None:
        self._path, self._is_base = path, is_base

    def check(self, tables: Mapping[str, Any]) -> None:
        self._value(Chip, tables, "")

    def chip(self, tables: Mapping[str, Any]) -> Chip:
        chip: Chip = self._value(Chip, tables, "")
        for name in "ntt", "multiply":
            if name not in chip.units.present:
                raise self._error(f"units.{name}.count", "is 0; a chip needs at least one")
        if chip.is_static and "matrix" in chip.units.present:
            raise self._error("units.matrix", 'is only for core.execution = "kernels"')
        return chip

    def _refuse_unknown(self, kind: type, table: Mapping[str, Any], prefix: str) -> None:
        valid = [
            each.name for each in dataclasses.fields(kind) if each.metadata.get("is_key", True)
        ]
        valid += ["base"] * (kind is Chip and "base" not in table)
        for key in table:
            if key not in valid:
                raise self._error(
                    prefix + key,
                    f"is not a known key; the nearest is {prefix + nearest(key, valid)}",
                )

    def _value(self, kind: Any, value: Any, key: str) -> Any:
        origin, arguments = typing.get_origin(kind), typing.get_args(kind)
        if origin in (UnionType, typing.Union):
            (present,) = set(arguments) - {NoneType}
            is_removed = key.startswith("units.") and value == {"count": 0}
            return None if is_removed else self._value(present, value, key)
        if origin is Annotated:
            return self._number(arguments[0], arguments[1:], value, key)
        if origin is Literal:
            if value not in arguments:
                raise self._error(
                    key,
                    f"is {value!r}; the nearest valid name is {nearest(str(value), arguments)!r}, "
                    f"of {', '.join(arguments)}",
                )
            return value
        if kind in (str, bool):
            if not isinstance(value, kind):
                wanted = "text in quotes" if kind is str else "true or false"
                raise self._error(key, f"is {value!r}; use {wanted}")
            return value
        if not isinstance(value, dict):
            raise self._error(key, f"is {value!r}; it must be a table, [{key}]")
        if origin is Mapping:
            return {n: self._value(arguments[1], each, f"{key}.{n}") for n, each in value.items()}
        return self._table(kind, value, key and f"{key}.")

    def _table(self, kind: type, table: Mapping[str, Any], prefix: str) -> Any:
        self._refuse_unknown(kind, table, prefix)
        kinds = typing.get_type_hints(kind, include_extras=True)
        values = {n: self._value(kinds[n], each, prefix + n) for n, each in table.items()}
        if self._is_base:  # It may leave keys to the files that build on it.
            return None
        for field in dataclasses.fields(kind):
            is_required = field.default is field.default_factory is dataclasses.MISSING
            if is_required and field.name not in table:
                raise self._error(prefix + field.name, "is missing; add it, or name a base chip")
        return kind(**values)

    def _number(self, kind: type, notes: tuple[Any, ...], value: Any, key: str) -> float:
        within = next(note for note in notes if isinstance(note, Within))
        dimension = next((note for note in notes if isinstance(note, Dimension)), None)
        number, size, unit = value, 1.0, ""
        if dimension:
            number, unit = self._quantity(dimension, value, key)
            size = dimension.units[unit]
        elif isinstance(value, bool) or not isinstance(value, int | float):
            raise self._error(key, f"is {value!r}; use a plain number, without quotes")
        is_within = within.least / size <= number <= within.most / size
        if not is_within or (kind is int and number % 1):
            wanted = "a whole number" if kind is int else "a value"
            raise self._error(
                key,
                f"is {value!r}, which is impossible; use {wanted} "
                f"from {within.least / size:g} to {within.most / size:g} {unit}".rstrip(),
            )
        return int(number) if kind is int else float(number * size)

    def _quantity(self, dimension: Dimension, value: Any, key: str) -> tuple[float, str]:
        parts = dimension.split(value) if isinstance(value, str) else None
        if parts is None or not parts[1] or parts[1][0] in ",._":
            example = f'"1.5 {next(iter(dimension.units))}"'
            raise self._error(
                key, f"is {value!r}; write {dimension.name} with its unit, as {example}"
            )
        if parts[1] not in dimension.units:
            raise self._error(
                key,
                f"is {value!r}, which is not {dimension.name}; the nearest valid unit is "
                f"{nearest(parts[1], dimension.units)}, of {', '.join(dimension.units)}",
            )
        return parts

    def _error(self, key: str, problem: str) -> ChipError:
        return ChipError(f"{self._path}: {key} {problem}")
