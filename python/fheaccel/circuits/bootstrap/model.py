"""What a bootstrap does to a message, without its matrices: a sine, and noise."""

from __future__ import annotations

import math

import numpy as np

from fheaccel.circuits.bootstrap.circuit import ANGLE, GAIN, reduction_levels
from fheaccel.core.bootstrap_levels import DOUBLE_ANGLES
from fheaccel.core.chain import Level
from fheaccel.schemes.ckks.simulator import Simulator
from fheaccel.schemes.evaluation.evaluator import Value


def simulate(ev: Simulator, x: Value, level: Level, bound: float, is_complex: bool) -> Value:
    y = np.sin(ANGLE / bound * x.data.real)
    if is_complex:
        y = y + 1j * np.sin(ANGLE / bound * x.data.imag)

    # Each double angle amplifies the rescaling before it; k of them by 2^k / sin(a), for an angle
    # a that is an odd multiple of pi / 2^(k + 1), which is 2^k * sqrt(2^k) in the mean square.
    tail = reduction_levels(ev.params, level, bound)[: -DOUBLE_ANGLES - 2 : -1]
    reduction = math.hypot(
        *(ev.rescaling_noise(at, x.slots) * 8 ** (k / 2) for k, at in enumerate(tail))
    )
    first_rotations = ev.switching_noise(ev.params._levels[0], x.slots)
    noise = math.hypot(reduction * bound / GAIN, first_rotations)
    return Value(ev.perturb(y * (bound / GAIN), noise), level, x.slots)
