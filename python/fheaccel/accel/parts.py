"""Scales a chip's parts to its resources, from those that their figures were stated for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fheaccel.accel.chip import Chip, Part

_MULTIPLIERS = "ntt", "multiply", "convert"  # Which grow with the square of the word.
_CHANNELS = "memory", "link"
_FIGURES = "area", "power"
# What a part that does not say is taken for.
_BY_NAME = {"registers": "scratchpad", "sram": "scratchpad", "network": "link"}


@dataclass(frozen=True)
class Layer:
    """A file, or the changes to one."""

    parts: Mapping[str, Mapping[str, Any]]  # Its own, as written.
    chip: Chip  # With those that it builds on.


def amounts(chip: Chip) -> dict[str, float]:
    found = {name: unit.count * unit.lanes for name, unit in chip.units.present.items()}
    if (converter := chip.units.convert) and converter.count:
        found["convert"] *= converter.inputs
        found["buffers"] = converter.count * converter.inputs * converter.buffers
    found |= {"scratchpad": chip.core.scratchpad, "memory": chip.memory.bandwidth}
    return found | ({"link": chip.network.bandwidth} if chip.network else {})


def scaled(layers: Sequence[Layer]) -> Chip:
    """The last layer's chip."""
    chip = layers[-1].chip
    parts = {name: _scaled(layers, name) for name in chip.parts}
    area = sum(part.count * part.area for part in parts.values())
    for name, part in chip.parts.items():
        if part.scales == "area" and (stated := _area_at(layers, name)):
            parts[name] = replace(parts[name], power=parts[name].power * area / stated)
    remarks = []
    for figure in _FIGURES:
        if unknown := _unpriced(layers, figure):
            parts = {name: _without(part, figure) for name, part in parts.items()}
            remarks.append(f"No part says how the {figure} follows the {' or the '.join(unknown)}.")
    return replace(chip, parts=parts, remark=" ".join(remarks))


def _without(part: Part, figure: str) -> Part:
    return replace(part, area=0.0) if figure == "area" else replace(part, power=0.0)


def _resource(chip: Chip, name: str) -> str | None:
    part = chip.parts[name]
    guess = _BY_NAME.get(name, name) if _BY_NAME.get(name) not in chip.parts else name
    return part.scales or (guess if guess in amounts(chip) else part.follows)


def _stated_in(layers: Sequence[Layer], name: str, figure: str) -> int:
    """The last layer to give that figure. One that adds a part without saying what that is keeps
    its own accounts, and so stands by all of them."""

    def states(index: int) -> bool:
        own, known = layers[index].parts, layers[index - 1].chip.parts if index else {}
        keeps_accounts = any(each not in known and "scales" not in own[each] for each in own)
        return keeps_accounts or not {"count", "at", figure}.isdisjoint(own.get(name, ()))

    return max(filter(states, range(len(layers))), default=0)


def _scaled(layers: Sequence[Layer], name: str) -> Part:
    chip = layers[-1].chip
    part, resource = chip.parts[name], _resource(chip, name)

    def factor(figure: str) -> float:
        layer = layers[_stated_in(layers, name, figure)]
        then = amounts(layer.chip).get(resource or "")
        then = part.at if "at" in layer.parts.get(name, ()) else then
        size = amounts(chip).get(resource or "", 0.0) / then if then else 1.0
        if resource not in (*_CHANNELS, "scratchpad", "area", "nothing", None):
            size *= (chip.core.word / layer.chip.core.word) ** (1 + (resource in _MULTIPLIERS))
        is_clocked = figure == "power" and resource not in (*_CHANNELS, "nothing", None)
        return size * (chip.core.clock / layer.chip.core.clock if is_clocked else 1.0)

    return replace(part, area=part.area * factor("area"), power=part.power * factor("power"))


def _area_at(layers: Sequence[Layer], name: str) -> float:
    """The die's, when the part's power was stated."""
    earlier = layers[: _stated_in(layers, name, "power") + 1]
    parts = earlier[-1].chip.parts
    known = [_scaled(earlier, each) for each in parts] if earlier[1:] else parts.values()
    return sum(part.count * part.area for part in known)


def _unpriced(layers: Sequence[Layer], figure: str) -> list[str]:
    """What has changed since the parts were last stated, and is none of them."""
    chip = layers[-1].chip
    covered = {_resource(chip, name) for name, x in chip.parts.items() if getattr(x, figure)}
    if not covered or "area" in covered:
        return _unpriced(layers, "area") if covered and figure == "power" else []
    last = max(_stated_in(layers, name, figure) for name in chip.parts)
    before, now = layers[last].chip, amounts(chip)
    then = amounts(before) | {"word": before.core.word, "clock": before.core.clock}
    now |= {
        "word": chip.core.word,
        "clock": chip.core.clock if figure == "power" else then["clock"],
    }
    ratios = {name: amount / then[name] if name in then else 0.0 for name, amount in now.items()}
    if "link" not in then:  # A network's own area is outside the die.
        ratios.pop("link", None)
    if "ntt" in covered:  # A unit without a part is within the others', if it grows as they do.
        covered |= {"word", "clock", *(x for x in chip.units.present if ratios[x] == ratios["ntt"])}
    return [name for name, ratio in ratios.items() if ratio != 1 and name not in covered]
