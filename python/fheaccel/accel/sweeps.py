"""A workload on every combination of some values of a chip's keys."""

from __future__ import annotations

import itertools
import math
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fheaccel.accel import chip_file
from fheaccel.accel.chip import Chip
from fheaccel.accel.report import Projection
from fheaccel.support.errors import InputError

MOST_POINTS = 256


@dataclass(eq=False)
class Point:
    values: dict[str, Any]
    chip: Chip
    result: Projection | None = None
    error: str = "not reached"


def axes(settings: Sequence[str]) -> dict[str, list[Any]]:
    """From texts such as "core.scratchpad=128MiB,256MiB"."""
    found: dict[str, list[Any]] = {}
    for setting in settings:
        key, _, listed = (part.strip() for part in setting.partition("="))
        texts = [text.strip() for text in listed.split(",")]
        if not (key and all(texts)):
            raise InputError(f"--set {setting} lacks a key or a value; write KEY=VALUE,VALUE")
        if key in found:
            raise InputError(f"--set names {key} twice; list its values once, between commas")
        found[key] = [*map(_value, dict.fromkeys(texts))]
    if (count := math.prod(map(len, found.values()))) > MOST_POINTS:
        raise InputError(f"the sweep has {count:,} points; list values for at most {MOST_POINTS}")
    return found


def points(
    chip: chip_file.Source, axes: Mapping[str, Sequence[Any]], algorithms: str
) -> list[Point]:
    """Raises if any of them is no chip."""
    chosen = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    return [Point(x, chip_file.load(chip, chip_file.nested(x), algorithms)) for x in chosen]


def pareto_front(points: Sequence[Point]) -> Iterator[Point]:
    """Those that no other beats in both area and time, from the smallest."""
    known = [
        (x.result.area_mm2, x.result.seconds, x) for x in points if x.result and x.result.area_mm2
    ]
    best = math.inf, 0.0
    for area, seconds, point in sorted(known, key=lambda each: each[:2]):
        if seconds < best[0] or (seconds, area) == best:
            best = seconds, area
            yield point


def _value(text: str) -> Any:
    """As in a file, but text needs no quotes."""
    try:
        value = tomllib.loads(f"x = {text.lower() if text.isalpha() else text}")["x"]
    except (ValueError, RecursionError):
        return text
    return value if isinstance(value, str | int | float) else text
