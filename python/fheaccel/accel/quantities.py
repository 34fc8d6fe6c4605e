"""Numbers with units, as chip files write them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

_QUANTITY = re.compile(r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(\S.*?)?\s*")
_SPELLINGS = {"²": "2", "^": "", "µ": "u", "μ": "u", " ": "", "bits": "bit"}


@dataclass(frozen=True)
class Within:
    least: float
    most: float


@dataclass(frozen=True, eq=False)
class Dimension:
    name: str
    units: Mapping[str, float]  # The first is given as the example.

    def written(self, value: float) -> str:
        sizes = sorted((size, unit) for unit, size in self.units.items() if not {*unit} & {*"ib"})
        sizes = sizes or [(1, next(iter(self.units)))]
        size, unit = max((each for each in sizes if each[0] <= value), default=sizes[0])
        return f"{value / size:.4g} {unit}"

    def split(self, text: str) -> tuple[float, str] | None:
        """The number, and the unit as `units` would spell it."""
        if (match := _QUANTITY.fullmatch(text)) is None:
            return None
        unit = match[2] or ""
        for written, meant in _SPELLINGS.items():
            unit = unit.replace(written, meant)
        return float(match[1]), unit


_SIZES = {"MiB": 2**20, "B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9, "TB": 1e12}
_SIZES |= {"KiB": 2**10, "GiB": 2**30, "TiB": 2**40}

_RATES = {"GB/s": 1e9} | {f"{unit}/s": size for unit, size in _SIZES.items()}
_RATES |= {"Mb/s": 1e6 / 8, "Gb/s": 1e9 / 8, "Tb/s": 1e12 / 8}

# Held in hertz, bits, bytes, seconds, square millimetres, watts and dollars.
Frequency = Annotated[
    float,
    Dimension("a frequency", {"GHz": 1e9, "MHz": 1e6, "kHz": 1e3, "Hz": 1}),
    Within(1e3, 1e12),
]
Bits = Annotated[int, Dimension("a number of bits", {"bit": 1})]
SIZE = Dimension("a size", _SIZES)
Bytes = Annotated[float, SIZE, Within(1, 1e15)]
Bandwidth = Annotated[
    float,
    Dimension("a bandwidth", _RATES),
    Within(1e6, 1e18),
]
Amount = Annotated[
    float, Dimension("an amount", {"lanes": 1, "limbs": 1} | _SIZES | _RATES), Within(1e-3, 1e18)
]
Time = Annotated[
    float, Dimension("a time", {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1}), Within(0, 1)
]
Area = Annotated[float, Dimension("an area", {"mm2": 1, "um2": 1e-6, "cm2": 100}), Within(0, 1e5)]
Power = Annotated[float, Dimension("a power", {"W": 1, "mW": 1e-3, "kW": 1e3}), Within(0, 1e6)]
Density = Annotated[float, Dimension("a density", {"/cm2": 0.01, "/mm2": 1}), Within(0, 1)]
Price = Annotated[float, Dimension("a price", {"USD/mm2": 1, "USD/cm2": 0.01}), Within(0, 1e9)]
