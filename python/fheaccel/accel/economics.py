"""Area, power, yield and cost. Each is None for a chip whose file does not determine it."""

from __future__ import annotations

from collections.abc import Mapping

from fheaccel.accel.chip import Chip


def die_area(chip: Chip) -> float | None:
    return sum(part.count * part.area for part in chip.parts.values()) or None


def power(chip: Chip, utilisation: Mapping[str, float]) -> float | None:
    """Of all the chips, on average."""
    if not any(part.power for part in chip.parts.values()):
        return None
    return chip.count * sum(
        part.count * part.power * (utilisation.get(part.follows, 0.0) if part.follows else 1.0)
        for part in chip.parts.values()
    )


def die_yield(chip: Chip) -> float | None:
    """The negative binomial model, as in Cinnamon 7.2."""
    area, process = die_area(chip), chip.process
    if area is None or process is None:
        return None
    return float((1 + area * process.defect_density / process.clustering) ** -process.clustering)


def cost(chip: Chip) -> float | None:
    """Of all the dies, over their yield."""
    area, good = die_area(chip), die_yield(chip)
    if not (area and good and chip.process and chip.process.price):
        return None
    return chip.count * area * chip.process.price / good
