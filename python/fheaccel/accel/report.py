"""The result of a projection."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any

from fheaccel.accel import economics
from fheaccel.accel.chip import Chip
from fheaccel.support.arrays import Array
from fheaccel.support.interface import interface
from fheaccel.support.text import format_bytes, printable

TIMELINE_PARTS = 200


@interface(
    "area_mm2 bootstraps bottleneck bound_seconds chip chips cost_dollars die_area_mm2 die_yield "
    "energy_joules kernels key_switches method parameters power_watts rates seconds "
    "seconds_by_operation traffic_bytes utilisation workload"
)
@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Projection:
    """Made by `project`. None stands for what the chip or the workload does not determine.

    Attributes:
        workload: What was projected.
        chip: The chip's name.
        chips: The number of them.
        parameters: The encryption parameters that it used, and whose they are.
        method: How the time was found, and which of its inputs were measured, and where.
        seconds: The time.
        bound_seconds: The time that no schedule beats, in which all that can overlap does.
        bottleneck: The resource whose busiest chip or link is the busiest of all.
        utilisation: The share of the time for which each resource is busy, on average over the
            chips.
        traffic_bytes: Of all the chips: inputs, plaintexts, keys, spills, outputs and links.
        seconds_by_operation: Averaged over the chips. Idle ones are the rest.
        bootstraps: The number of them.
        key_switches: The number of them.
        rates: For a measured profile, each kernel's limbs a second: `achieved`, in its best call
            (`peak`), and on one `chip`.
        kernels: For a measured profile, each kernel's measured and projected seconds, and its
            speed-up.
        area_mm2: Of all the chips.
        die_area_mm2: Of one.
        die_yield: Of one.
        cost_dollars: Of all the dies.
        power_watts: Of all the chips.
        energy_joules: Of all the chips.
        timeline: Each resource's utilisation, in equal parts of the time.
    """

    workload: str
    chip: str
    chips: int
    parameters: str
    method: str
    seconds: float
    bound_seconds: float
    bottleneck: str
    utilisation: dict[str, float]
    traffic_bytes: dict[str, float]
    seconds_by_operation: dict[str, float]
    bootstraps: int | None
    key_switches: int | None
    rates: dict[str, dict[str, float]] = field(default_factory=dict)
    kernels: dict[str, dict[str, float]] = field(default_factory=dict)
    area_mm2: float | None
    die_area_mm2: float | None
    die_yield: float | None
    cost_dollars: float | None
    power_watts: float | None
    energy_joules: float | None
    timeline: dict[str, Array] = field(default_factory=dict)

    def as_dict(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name != "timeline"}

    def rows(self) -> dict[str, str]:
        def shown(value: float | None, form: str) -> str:
            return "not determined" if value is None else form.format(value)

        each = (
            f", {self.chips} of {self.die_area_mm2:.1f}" if self.chips > 1 and self.area_mm2 else ""
        )
        energy = f", {format_si(self.energy_joules, 'J')}" if self.energy_joules else ""
        rows = {
            "workload": printable(f"{self.workload} on {self.chip}"),
            "parameters": self.parameters,
            "time": format_si(self.seconds, "s"),
            "bound": format_si(self.bound_seconds, "s"),
            "bootstraps": f"{self.bootstraps or ''}",
            "key switches": f"{self.key_switches or ''}",
            "area": shown(self.area_mm2, "{:.1f} mm2") + each,
            "power": shown(self.power_watts, "{:.1f} W") + energy,
            "yield": shown(self.die_yield, "{:.0%}"),
            "cost": shown(self.cost_dollars and self.cost_dollars / 1e6, "{:.1f} million USD"),
            "bottleneck": self.bottleneck,
            "use": ", ".join(f"{name} {use:.0%}" for name, use in self.utilisation.items()),
            "traffic": ", ".join(
                f"{n} {format_bytes(b)}" for n, b in self.traffic_bytes.items() if b
            ),
        }
        if len(self.seconds_by_operation) > 1:
            shares = self.seconds_by_operation.items()
            rows["time in"] = ", ".join(f"{n} {s / self.seconds:.0%}" for n, s in shares)
        for kind, times in self.kernels.items():
            here, there = (format_si(times[each], "s") for each in ("measured", "projected"))
            faster = f", {times['speedup']:.3g} times as fast" if "speedup" in times else ""
            rows[kind] = f"measured {here}, projected {there}{faster}"
        for kind, rates in self.rates.items():
            rows[f"{kind} limbs"] = ", ".join(f"{n} {format_si(r, '/s')}" for n, r in rates.items())
        return {name: text for name, text in (rows | {"method": self.method}).items() if text}

    def __repr__(self) -> str:
        return "\n".join(f"{name:<14} {text}" for name, text in self.rows().items())


def outcome(
    chip: Chip, seconds: float, busy: dict[str, float], busiest: dict[str, float]
) -> dict[str, Any]:
    """The fields that follow from the time, and from each resource's busy time: on all the chips,
    and on the chip or the link that has the most."""
    utilisation = {
        name: each / chip.count / seconds if seconds else 0.0 for name, each in busy.items()
    }
    area, power = economics.die_area(chip), economics.power(chip, utilisation)
    return {
        "chip": chip.name,
        "chips": chip.count,
        "seconds": seconds,
        "bottleneck": max(utilisation, key=lambda name: busiest.get(name, 0.0)),
        "utilisation": utilisation,
        "area_mm2": area and area * chip.count,
        "die_area_mm2": area,
        "die_yield": economics.die_yield(chip),
        "cost_dollars": economics.cost(chip),
        "power_watts": power,
        "energy_joules": power and power * seconds,
    }


def format_si(value: float, unit: str) -> str:
    prefixes = {"G": 1e9, "M": 1e6, "k": 1e3} if unit == "/s" else {}
    prefixes |= {"": 1, "m": 1e-3, "u": 1e-6, "n": 1e-9}
    prefix = next((name for name, size in prefixes.items() if value >= size * 0.9995), "n")
    number = value / prefixes[prefix]
    return f"{number:.3g} {prefix}{unit}" if number < 999.5 else f"{number:.0f} {prefix}{unit}"
