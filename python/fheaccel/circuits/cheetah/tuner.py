"""HE-PTune: the parameters with the least work whose noise still decrypts, at 128-bit security."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from fheaccel.circuits.cheetah import estimates
from fheaccel.circuits.cheetah.estimates import Alignment, Setting
from fheaccel.circuits.cheetah.packing import Packing, Shape, pack
from fheaccel.params.chain import LEAST_BASE_BITS, MAIN_BITS, SMALL_BITS, primes_from
from fheaccel.params.security import MAX_LOG_PQ
from fheaccel.support.errors import ParameterError

# Of the estimated budget, as Cheetah leaves.
SPARE_BITS = 1.0
MOST_WINDOWS = 6


@dataclass(frozen=True)
class Layer:
    name: str
    shape: Shape
    largest: int  # The magnitude of its results, which sets the plaintext modulus.


@dataclass(frozen=True)
class Platform:
    """What runs the layers. By default, our own kernels."""

    word_bits: int = MAIN_BITS
    most_limbs: int = 4
    largest_log_n: int = 14
    shares_rotations: bool = True


@dataclass(frozen=True)
class Tuned:
    layer: Layer
    setting: Setting
    packing: Packing
    shares_rotations: bool

    @property
    def work(self) -> estimates.Work:
        return estimates.work(self.packing, self.setting, self.shares_rotations)

    @property
    def multiplications(self) -> float:
        return self.work.multiplications(self.setting)

    @property
    def noise(self) -> float:
        return estimates.noise(self.packing, self.setting, self.shares_rotations)

    @property
    def budget(self) -> float:
        return estimates.budget(self.packing, self.setting, self.shares_rotations)


def tune(
    layers: Sequence[Layer],
    platform: Platform | None = None,
    alignment: Alignment = "partial",
    per_layer: bool = True,
) -> list[Tuned]:
    """Without `per_layer`, the best one setting that serves them all."""
    platform = platform or Platform()
    if per_layer:
        return [_best([layer], platform, alignment)[0] for layer in layers]
    return _best(layers, platform, alignment)


def describe(network: Sequence[Tuned]) -> str:
    def span(values: list[int], form: str = "{}") -> str:
        return " to ".join(map(form.format, dict.fromkeys([min(values), max(values)])))

    settings = [layer.setting for layer in network]
    return (
        f"BFV for each of {len(network)} layers: N = {span([s.log_n for s in settings], '2^{}')}, "
        f"log t = {span([s.plain_modulus.bit_length() for s in settings])}, "
        f"log q = {span([sum(s.limb_bits) for s in settings])}, "
        f"{span([s.digits for s in settings])} digits, 128-bit security"
    )


def _best(layers: Sequence[Layer], platform: Platform, alignment: Alignment) -> list[Tuned]:
    def under(setting: Setting) -> Iterator[Tuned]:
        for layer in layers:
            packing = pack(layer.shape, setting.log_n)
            assert packing
            yield Tuned(layer, setting, packing, platform.shares_rotations)

    def decrypts(setting: Setting) -> bool:
        return all(each.budget >= SPARE_BITS for each in under(setting))

    def cost(setting: Setting) -> float:
        return sum(each.multiplications for each in under(setting))

    best = min(filter(decrypts, _settings(layers, platform, alignment)), key=cost, default=None)
    if best is None:
        worst = max(layers, key=lambda layer: layer.largest)
        raise ParameterError(
            f"no secure parameters decrypt the layer {worst.name} ({worst.shape}), whose results "
            f"reach {worst.largest}, with {platform.most_limbs * platform.word_bits} bits of "
            f"modulus in a ring of at most 2^{platform.largest_log_n}; allow more of either, or "
            "use fewer bits for weights and activations"
        )
    # The same work with a smaller modulus makes smaller ciphertexts.
    limbs, count = len(best.limb_bits), math.ceil(best.limb_bits[0] / best.base_bits)
    sizes = range(limbs * min(SMALL_BITS, platform.word_bits), sum(best.limb_bits) + 1)
    moduli = (_spread(bits, limbs) for bits in sizes)
    smaller = (replace(best, limb_bits=q, base_bits=math.ceil(q[0] / count)) for q in moduli)
    return list(under(next(filter(decrypts, smaller))))


def _settings(
    layers: Sequence[Layer], platform: Platform, alignment: Alignment
) -> Iterator[Setting]:
    """For each count of limbs the largest modulus, and for each count of digits the least base."""
    largest = max(layer.largest for layer in layers)
    for log_n, secure_bits in MAX_LOG_PQ.items():
        if log_n > platform.largest_log_n or not all(pack(each.shape, log_n) for each in layers):
            continue
        step = 2 << log_n
        plain_modulus = next(primes_from(max(math.ceil(2 * largest / step), 1) * step, step))
        if plain_modulus.bit_length() > MAIN_BITS:
            continue
        for limbs in range(1, min(platform.most_limbs, secure_bits // SMALL_BITS) + 1):
            limb_bits = _spread(min(limbs * platform.word_bits, secure_bits), limbs)
            counts = range(1, limb_bits[0] // LEAST_BASE_BITS + 1)
            bases = sorted({math.ceil(limb_bits[0] / count) for count in counts}, reverse=True)
            for base_bits, windows in itertools.product(bases, range(1, MOST_WINDOWS + 1)):
                setting = Setting(log_n, plain_modulus, limb_bits, base_bits, windows, alignment)
                if (windows - 1) * setting.window_bits < plain_modulus.bit_length():
                    yield setting


def _spread(bits: int, limbs: int) -> tuple[int, ...]:
    return tuple((bits + limbs - 1 - index) // limbs for index in range(limbs))
