"""The levels that a bootstrap passes through, which the chain has to hold.

From the bottom: a prime or two; slots to coefficients; the user's levels; the modular reduction;
and coefficients to slots. A bootstrap starts below the user's levels and then jumps to the top.
With the message in the coefficients, the reduction's error reaches the slots as it is, instead of
sqrt(N) times larger, and the first transform runs where limbs are fewest.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

from fheaccel.params.chain import MAIN_BITS, prime_counts

# FFT stages merged into each matrix.
_TO_COEFFICIENTS_STAGES = 5
_TO_SLOTS_STAGES = 4
TO_SLOTS_MATRICES = 4
DOUBLE_ANGLES = 3

# Above a lean recipe's largest value at its scale, so that an overflow cannot pass for a result.
_LEAN_SPARE_BITS = 45


@dataclass(frozen=True)
class Recipe:
    """How precise a bootstrap is, and so what its steps take."""

    bottom_bits: int
    # The bottom modulus over the largest message. The sine's error falls with its square, and all
    # other errors grow with it.
    message_ratio: float
    # From the bottom: three double angles, a polynomial of degree 15, and one squaring. The earlier
    # a step, the more its noise is amplified.
    reduction_steps: tuple[int, ...]
    matrix_bits: float  # A matrix's scale on the way up, less what its period and radix cost.
    transformed_bits: float  # About the scale of the last matrix's output.
    # A lean one is for a compiled model. It has a matrix less on the way down, and fewer keys.
    is_lean: bool = True

    @staticmethod
    def of(scale_bits: int, is_lean: bool) -> Recipe:
        return _LEAN.get(scale_bits, _FINEST_LEAN) if is_lean else PRECISE

    @property
    def lower_matrices(self) -> int:
        return 2 if self.is_lean else 3

    def lower(self, lowest_bits: int) -> tuple[int, ...]:
        """From the user's lowest level down to the bottom."""
        bottom, total = self.bottom_bits, lowest_bits - self.bottom_bits
        if not self.is_lean:
            return tuple(range(lowest_bits, bottom - 1, -(total // self.lower_matrices)))
        return lowest_bits, _possible(bottom + 5 * math.ceil(total / 10)), bottom

    def lowest_bits(self, scale_bits: int, max_value: float) -> int:
        """Between them, the matrices below it also shrink the message to fit the bottom modulus."""
        value_bits = math.log2(max(max_value, 1))
        if self.is_lean:
            matrices = 55 + 10 * (scale_bits > 35) + max(scale_bits - 40, 0)
            guarded = 5 * math.ceil((scale_bits + value_bits + _LEAN_SPARE_BITS) / 5)
            return _possible(max(self.bottom_bits + matrices, guarded))
        extra = 5 * max(0, math.ceil((scale_bits + value_bits - 48) / (5 * self.lower_matrices)))
        step = _possible(self.bottom_bits + MAIN_BITS + extra) - self.bottom_bits
        return self.bottom_bits + self.lower_matrices * step


PRECISE = Recipe(50, 2.0**11, (50, 50, 50, 60, 60, 60, 60, 60), 33.5, 58.5, is_lean=False)
# By the scale. Each adds about as much noise as a few of that scale's rescalings.
_LEAN = {
    30: Recipe(30, 2.0**7, (40, 40, 40, 40, 45, 45, 50, 40), 25.0, 43.5),
    35: Recipe(50, 2.0**8, (40, 45, 45, 45, 45, 50, 55, 45), 28.0, 47.0),
    40: Recipe(50, 2.0**8, (45, 50, 50, 50, 50, 55, 55, 50), 32.5, 52.0),
    45: Recipe(50, 2.0**9, PRECISE.reduction_steps, 36.0, 57.0),
}
_FINEST_LEAN = replace(_LEAN[45], message_ratio=PRECISE.message_ratio)


def _possible(least_bits: int) -> int:
    return next(bits for bits in itertools.count(least_bits, 5) if prime_counts(bits)[0] >= 0)


def to_slots_groups(slots: int) -> list[range]:
    return _stage_groups(slots, _TO_SLOTS_STAGES, TO_SLOTS_MATRICES)[::-1]


def _stage_groups(slots: int, size: int, most: int) -> list[range]:
    """The FFT's stages, shortest stride first, so that all slot counts share rotation keys."""
    stages = slots.bit_length() - 1
    size = max(size, math.ceil(stages / most))
    return [range(i, min(i + size, stages)) for i in range(0, max(stages, 1), size)]


@dataclass(frozen=True)
class UpperLevels:
    """Sizes in bits, from the top down to the bootstrap's output."""

    to_slots: tuple[int, ...]  # Each matrix's input.
    scale_bits: tuple[int, ...]  # Between one matrix and the next.
    reduction: tuple[int, ...]


@dataclass(frozen=True)
class BootstrapSizes:
    """The bits that each step takes of a chain."""

    lower: tuple[int, ...]  # From the user's lowest level down to the bottom.
    recipe: Recipe
    # As in most papers: slots to coefficients comes last, in the same steps, above the result.
    raises_first: bool = False

    def last_steps(self, output_bits: int) -> tuple[int, ...]:
        """From the reduction's result down to the bootstrap's."""
        steps = self.lower if self.raises_first else self.lower[-1:]
        return tuple(output_bits + bits - self.lower[-1] for bits in steps)

    def to_coefficients_groups(self, slots: int) -> list[range]:
        return _stage_groups(slots, _TO_COEFFICIENTS_STAGES, self.recipe.lower_matrices)

    def reduction(self, output_bits: int) -> tuple[int, ...]:
        return tuple(itertools.accumulate(self.recipe.reduction_steps, initial=output_bits))[::-1]

    def upper(self, log_n: int, slots: int, output_bits: int) -> UpperLevels:
        recipe, reduction, groups = self.recipe, self.reduction(output_bits), to_slots_groups(slots)
        matrix_bits = [recipe.matrix_bits + group.stop / 2 + len(group) for group in groups]
        raised_bits = recipe.bottom_bits + 4
        scale: float = raised_bits + log_n - slots.bit_length()
        needed, grain = scale + sum(matrix_bits) - recipe.transformed_bits, 10 - 5 * recipe.is_lean
        top = grain * math.ceil(needed / grain) + reduction[0]
        # Keys span the union of the levels, which is least if the top ones have the small primes
        # and differ by whole main primes. The ciphertext's scale carries what a step leaves over.
        while prime_counts(top)[1] < 4:
            top += grain
        spare = top - reduction[0] - needed
        levels, scales = [top], []
        for bits, group in zip(matrix_bits[:-1], groups, strict=False):
            scale += bits + spare / len(groups)
            # Each later stage averages half a bit of a rescaling's noise away.
            least = recipe.transformed_bits + 1 - group.start / 2 if recipe.is_lean else raised_bits
            step = int(scale - least) // MAIN_BITS * MAIN_BITS
            scale -= step
            levels.append(levels[-1] - step)
            scales.append(round(scale))
        return UpperLevels(tuple(levels), tuple(scales), reduction)
