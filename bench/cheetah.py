"""Cheetah's studies, from the tuner's count of multiplications and from its chip's lanes."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import replace

from bench.studies import Study, Table, Workbench
from fheaccel.accel import chip_file, lanes
from fheaccel.circuits.cheetah.estimates import Alignment
from fheaccel.circuits.cheetah.packing import Dense, Shape
from fheaccel.circuits.cheetah.tuner import MOST_WINDOWS, tune
from fheaccel.models import published
from fheaccel.models.cheetah import layer_shapes, lenet
from fheaccel.params.chain import LEAST_BASE_BITS
from fheaccel.support.arrays import next_power_of_two

_IMAGENET = ("resnet50", "vgg16", "alexnet")
_SHOWN_LANES = range(1 << 9, 1 << 15)


def cheetah_speedups(_: Workbench) -> Study:
    platform, rows = lanes.platform(chip_file.load("cheetah")), {}

    def work(name: str, alignment: Alignment, per_layer: bool) -> float:
        tuned = tune(layer_shapes.layers(name), platform, alignment, per_layer)
        return sum(layer.multiplications for layer in tuned)

    for name in layer_shapes.NAMES:
        one_set, tuned = (work(name, "input", per_layer) for per_layer in (False, True))
        both = work(name, "partial", True)
        rows[name] = {"HE-PTune": one_set / tuned, "Sched-PA": tuned / both, "both": one_set / both}
        # The paper does not give its baseline's digits, so these are as many as the tuner tries.
        split = (
            replace(x, setting=replace(x.setting, base_bits=LEAST_BASE_BITS, windows=MOST_WINDOWS))
            for x in tune(layer_shapes.layers(name), platform, "input", per_layer=False)
        )
        rows[name]["both, at most"] = sum(layer.multiplications for layer in split) / both
    large = [name for name in rows if name not in lenet.NAMES]
    for label, names in ("harmonic mean", [*rows]), ("the same without MNIST", large):
        rows[label] = {
            column: statistics.harmonic_mean([rows[name][column] for name in names])
            for column in rows[names[0]]
        }
    unit = "Times fewer integer multiplications than input-aligned with one set of parameters"
    return Study("Cheetah: speed-ups (Figure 6)", unit, rows, published.CHEETAH_SPEEDUPS)


def cheetah_designs(_: Workbench) -> Study:
    chip = chip_file.load("cheetah")
    ours: Table = {}
    theirs: Table = {}
    for name, engines, count, milliseconds, area in published.CHEETAH_DESIGNS:
        tuned = tune(layer_shapes.layers(name), lanes.platform(chip))
        result = lanes.run(name, tuned, lanes.resized(chip, engines, count))
        words = sum(layer.work.products << layer.setting.log_n for layer in tuned)
        theirs_by_formula = sum(_slots(each.layer.shape, chip.core.largest_log_n) for each in tuned)
        ours[row := f"{name} on {engines} x {count}"] = {
            "ms": 1e3 * result.seconds,
            "mm2": result.area_mm2 or 0,
            "ms, least": 1e3 * result.bound_seconds,
            "ms, most": 1e3 * result.seconds * theirs_by_formula / words,
            "ms to load weights": 1e3 * words * chip.word_bytes / chip.memory.bandwidth,
        }
        theirs[row] = {"ms": milliseconds, "mm2": area}
    return Study("Cheetah: design points (Table VI)", "On engines x lanes", ours, theirs)


def _slots(shape: Shape, log_n: int) -> int:
    """Of all a layer's products, by the paper's Table IV. That has no stride, and its example in
    VIII.B rounds an image's side up to a power of two."""
    weights = shape.fan_in * shape.outputs
    if isinstance(shape, Dense):
        return weights
    pixels = next_power_of_two(shape.side) ** 2
    return weights * max(pixels, 2 * pixels - (1 << log_n))


def cheetah_sweep(_: Workbench) -> Study:
    chip = chip_file.load("cheetah")
    rows: Table = {}
    for name in _IMAGENET:
        for (engines, count), result in lanes.sweep(name, layer_shapes.layers(name), chip).items():
            if (total := engines * count) in _SHOWN_LANES:
                label = f"{total:,} lanes, {result.area_mm2:,.0f} mm2, {result.power_watts:.0f} W"
                row = rows.setdefault(label, {})
                row |= {f"{name}, ms": 1e3 * result.seconds, f"{name}, engines": engines}
    unit = "The fastest division of the lanes into engines"
    return Study("Cheetah: the sweep (Figure 11)", unit, rows)


STUDIES: dict[str, Callable[[Workbench], Study]] = {
    study.__name__.replace("_", "-"): study
    for study in (cheetah_speedups, cheetah_designs, cheetah_sweep)
}
